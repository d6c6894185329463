"""What torch's dtypes are called in each kind of file, and their sizes, without importing torch."""

# name: (bytes, legacy storage class, safetensors tag)
_DTYPES: dict[str, tuple[int, str | None, str | None]] = {
    "bool": (1, "BoolStorage", "BOOL"),
    "uint8": (1, "ByteStorage", "U8"),
    "uint16": (2, None, "U16"),
    "uint32": (4, None, "U32"),
    "uint64": (8, None, "U64"),
    "int8": (1, "CharStorage", "I8"),
    "int16": (2, "ShortStorage", "I16"),
    "int32": (4, "IntStorage", "I32"),
    "int64": (8, "LongStorage", "I64"),
    "float16": (2, "HalfStorage", "F16"),
    "bfloat16": (2, "BFloat16Storage", "BF16"),
    "float32": (4, "FloatStorage", "F32"),
    "float64": (8, "DoubleStorage", "F64"),
    "complex32": (4, None, None),
    "complex64": (8, "ComplexFloatStorage", "C64"),
    "complex128": (16, "ComplexDoubleStorage", None),
    "float8_e4m3fn": (1, None, "F8_E4M3"),
    "float8_e4m3fnuz": (1, None, "F8_E4M3FNUZ"),
    "float8_e5m2": (1, None, "F8_E5M2"),
    "float8_e5m2fnuz": (1, None, "F8_E5M2FNUZ"),
    "float8_e8m0fnu": (1, None, "F8_E8M0"),
    "float4_e2m1fn_x2": (1, None, "F4"),
    "qint8": (1, "QInt8Storage", None),
    "quint8": (1, "QUInt8Storage", None),
    "qint32": (4, "QInt32Storage", None),
    "quint4x2": (1, "QUInt4x2Storage", None),
    "quint2x4": (1, "QUInt2x4Storage", None),
    "bits16": (2, None, None),
    **dict.fromkeys(("bits8", "bits1x8", "bits2x4", "bits4x2"), (1, None, None)),
    **{f"{sign}int{bits}": (1, None, None) for sign in ("", "u") for bits in range(1, 8)},
}

NAMES = frozenset(_DTYPES)
BY_STORAGE_CLASS = {storage: name for name, (_, storage, _) in _DTYPES.items() if storage}
BY_SAFETENSORS_TAG = {tag: name for name, (_, _, tag) in _DTYPES.items() if tag}
_KINDS = (
    {name for name in NAMES if "float" in name and not name.endswith("_x2")},
    {name for name in NAMES if "complex" in name},
    {f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)},
)


def item_size(dtype: str) -> int:
    """Bytes for each element, or 0 for a dtype that this release does not know."""
    return _DTYPES[dtype][0] if dtype in _DTYPES else 0


def are_one_kind(first: str, second: str) -> bool:
    """Whether both are floats, both complex or both integers, with one number in each element."""
    return any(first in kind and second in kind for kind in _KINDS)


def dtype_name(dtype: object) -> str:
    """The name of a `torch.dtype`, such as "float32"."""
    return str(dtype).removeprefix("torch.")
