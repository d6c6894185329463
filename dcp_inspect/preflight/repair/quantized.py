"""Float8 and int8 weights that would be loaded without their scale. For `search.py`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from dcp_inspect.formats.index import TensorEntry
from dcp_inspect.keys.matching import Shape
from dcp_inspect.keys.scales import is_plain_factor, scales
from dcp_inspect.preflight.load import Load
from dcp_inspect.preflight.repair.factors import read_factors
from dcp_inspect.preflight.repair.operations import Dequantize, Edit, Step
from dcp_inspect.wording import printable, quoted

_USUAL_BLOCK = 128
_USE_ITS_LIBRARY = "Dequantize it with the library that wrote it, or give the target the scale."


def scale_edits(load: Load, destinations: Mapping[str, str]) -> Iterator[Edit]:
    """`destinations` has the key of the target that each saved key's values would go to."""
    yield from _only_the_checkpoint_is_quantized(load, destinations)
    yield from _only_the_target_is_quantized(load, destinations)


def _only_the_checkpoint_is_quantized(
    load: Load, destinations: Mapping[str, str]
) -> Iterator[Edit]:
    tensors = load.index.tensors
    unscaled: dict[str, str] = {}
    operations: dict[str, Dequantize] = {}
    for weight, scale in scales(tensors).items():
        key = destinations.get(load.planner_names[weight])
        if key is None or load.planner_names[scale] in destinations:
            continue
        unscaled[weight] = scale
        operation = _dequantization(load, tensors[weight], tensors[scale], key)
        if operation:
            operations[weight] = operation
    factors = read_factors(load, [unscaled[weight] for weight in operations])

    for weight, scale in unscaled.items():
        key = destinations[load.planner_names[weight]]
        reason = (
            f"{quoted(weight)} is quantized to {printable(tensors[weight].dtype)}, and needs its "
            f"scale {quoted(scale)}, which nothing reads. {quoted(key)} would get the unscaled "
            "numbers."
        )
        step = None
        if weight not in operations:
            advice = _USE_ITS_LIBRARY
        elif factors[scale].fault:
            advice = (
                f"That scale {factors[scale].fault}, so it cannot restore the weight. Use the "
                "checkpoint from before the quantization."
            )
        else:
            step = Step(operations[weight], [weight, scale])
            advice = _advice(load, operations[weight], scale)
        yield Edit("scale-needed", [key], [load.planner_names[scale]], reason, advice, step)


def _dequantization(
    load: Load, weight: TensorEntry, scale: TensorEntry, key: str
) -> Dequantize | None:
    """None unless the weight is simply multiplied with its scale."""
    blocks = _blocks(weight.shape, scale.shape)
    is_integer = scale.dtype.startswith(("int", "uint", "bool"))
    if blocks is None or is_integer or not is_plain_factor(scale.key, load.index.tensors):
        return None
    dtype = load.wanted[key].dtype
    if dtype not in ("bfloat16", "float16"):
        dtype = None
    return Dequantize(weight.shape, scale.shape, blocks, dtype)


def _advice(load: Load, operation: Dequantize, scale: str) -> str:
    advice = "They dequantize by multiplying with the scale."
    usual_blocks = tuple(min(length, _USUAL_BLOCK) for length in operation.weight_shape)
    if (
        len(operation.blocks) > 1
        and operation.blocks == usual_blocks
        and scale.endswith(".weight_scale_inv")
        and load.index.metadata_files == ("model.safetensors.index.json",)
    ):
        advice += " dcp.QuantizedHuggingFaceStorageReader(path) does that while it loads."
    return advice


def _blocks(weight: Shape, scale: Shape) -> tuple[int, ...] | None:
    """How many elements share a scale, along each dimension. Empty for a single number."""
    if scale in ((), (1,)):
        return ()
    if len(scale) > len(weight) or 0 in scale:
        return None
    counts = scale + (1,) * (len(weight) - len(scale))
    blocks = []
    for length, count in zip(weight, counts, strict=True):
        block = _block(length, count)
        if block is None:
            return None
        blocks.append(block)
    return tuple(blocks)


def _block(length: int, count: int) -> int | None:
    """The likeliest size of `count` blocks that cover `length`. The last one may be short."""
    even = [length // count] if length % count == 0 else []
    likeliest = [*even, _USUAL_BLOCK] if count == 1 else [_USUAL_BLOCK, *even]
    powers_of_two = [2**bits for bits in range(length.bit_length())]
    for block in likeliest + powers_of_two:
        if (count - 1) * block < length <= count * block:
            return block
    return None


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
