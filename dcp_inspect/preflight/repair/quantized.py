"""Float8 and int8 weights that would be loaded without their scale."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from dcp_inspect.formats.index import TensorEntry
from dcp_inspect.keys.matching import Shape
from dcp_inspect.keys.scales import is_plain_factor, scales
from dcp_inspect.preflight.load import Load
from dcp_inspect.preflight.repair.script import Edit, Statement
from dcp_inspect.wording import printable, quoted

_USUAL_BLOCK = 128


def scale_edits(load: Load, destinations: Mapping[str, str]) -> Iterator[Edit]:
    """`destinations` has the key of the target that each saved key's values would go to."""
    tensors = load.index.tensors
    found = scales(tensors)
    names = {saved: key for key, saved in load.source.items()} if found else {}
    for weight, scale in found.items():
        if names[weight] in destinations and names[scale] not in destinations:
            key = destinations[names[weight]]
            reason = (
                f"{quoted(weight)} is quantized to {printable(tensors[weight].dtype)}, and needs "
                f"its scale {quoted(scale)}, which nothing reads. {quoted(key)} would get the "
                "unscaled numbers."
            )
            cure = _dequantizing(load, tensors[weight], tensors[scale], key)
            yield Edit("scale-needed", [key], [names[scale]], reason, *cure)
    yield from _only_the_target_is_quantized(load, destinations)


def _dequantizing(
    load: Load, weight: TensorEntry, scale: TensorEntry, key: str
) -> tuple[str, Statement | None]:
    blocks = _blocks(weight.shape, scale.shape)
    is_integer = scale.dtype.startswith(("int", "uint"))
    if blocks is None or is_integer or not is_plain_factor(scale.key, load.index.tensors):
        return "Dequantize it with the library that wrote it, or give the target the scale.", None
    spread = "scale = state.pop({1}).float()"
    if blocks and len(scale.shape) != len(weight.shape):
        spread += f".reshape({scale.shape + (1,) * (len(blocks) - len(scale.shape))})"
    for dim, block in enumerate(blocks):
        if 1 < block < weight.shape[dim]:
            spread += f".repeat_interleave({block}, {dim})[{':, ' * dim}:{weight.shape[dim]}]"
    dtype = load.wanted[key].dtype
    cast = f".to(torch.{dtype})" if dtype in ("bfloat16", "float16") else ""
    advice = "They dequantize by multiplying with the scale."
    if (
        len(blocks) > 1
        and blocks == [min(size, _USUAL_BLOCK) for size in weight.shape]
        and scale.key.endswith(".weight_scale_inv")
        and load.index.metadata_files == ("model.safetensors.index.json",)
    ):
        advice += " dcp.QuantizedHuggingFaceStorageReader(path) does that while it loads."
    code = f"{spread}\nstate[{{0}}] = (state[{{0}}].float() * scale){cast}"
    return advice, Statement(code, [weight.key, scale.key])


def _blocks(weight: Shape, scale: Shape) -> list[int] | None:
    """How many elements share a scale, along each dimension. Empty for a single number."""
    if scale in ((), (1,)):
        return []
    if len(scale) > len(weight) or not all(scale):
        return None
    blocks = []
    for size, count in zip(weight, scale + (1,) * len(weight), strict=False):
        even = [size // count] if size % count == 0 else []
        sizes = [*even, _USUAL_BLOCK] if count == 1 else [_USUAL_BLOCK, *even]
        sizes += [2**bits for bits in range(size.bit_length())]
        if not (fitting := [block for block in sizes if block and -(-size // block) == count]):
            return None
        blocks.append(fitting[0])
    return blocks


def _only_the_target_is_quantized(load: Load, destinations: Mapping[str, str]) -> Iterator[Edit]:
    if not load.missing:
        return
    filled = set(destinations.values())
    tensors = {key: entry for key, entry in load.wanted.items() if entry.dtype}
    for weight, scale in scales(tensors).items():
        if weight in filled and scale not in filled:
            reason = (
                f"The target's {quoted(weight)} is quantized, and the checkpoint has no "
                f"{quoted(scale)} for it. torch would cast the saved values without scaling them."
            )
            advice = "Load into the model before it is quantized, and quantize it afterwards."
            yield Edit("scale-needed", [scale], [], reason, advice)
