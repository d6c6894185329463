"""One safetensors file, or a folder of them in Hugging Face's sharded layout."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from math import prod
from pathlib import Path

from dcp_inspect import limits, mention
from dcp_inspect.errors import UnsupportedError, UsageError
from dcp_inspect.export.exported_tensor import ExportedTensor
from dcp_inspect.export.options import VERSION, VERSION_NAME
from dcp_inspect.export.selection.contents import ExportContents
from dcp_inspect.export.writers.bands import Targets
from dcp_inspect.export.writers.output import Output
from dcp_inspect.formats import dtypes, names
from dcp_inspect.formats.safetensors_checksums import METADATA_KEY, header_with_crcs
from dcp_inspect.tasks import batched_by_weight
from dcp_inspect.wording import byte_size, quoted, some

_TAGS = {dtype: tag for tag, dtype in dtypes.BY_SAFETENSORS_TAG.items()}
_LARGEST_HEADER = min(100_000_000, limits.HEADER_BYTES)  # the first is the library's limit


def write(contents: ExportContents, output: Output) -> Path:
    tensors = contents.tensors()
    _require_storable(tensors)
    if output.name.lower().endswith(".safetensors"):
        if contents.base or contents.options.max_shard_size is not None:
            raise UsageError(
                f"`{'like' if contents.base else 'max_shard_size'}` is for a folder, and a name "
                "that ends in .safetensors is one file."
            )
        _write_files({"model.safetensors": tensors}, output)
        return output.folder / "model.safetensors"
    limit = contents.options.shard_bytes()
    groups = list(batched_by_weight(tensors, lambda tensor: tensor.nbytes, limit, 100_000))
    files = {
        f"model-{number:05}-of-{len(groups):05}.safetensors": group
        for number, group in enumerate(groups, 1)
    }
    if contents.base and len(groups) == 1:
        files = {"model.safetensors": tensors}  # as `save_pretrained` calls it
    _write_files(files, output)
    totals = {
        "total_parameters": sum(prod(tensor.shape) for tensor in tensors),
        "total_size": sum(tensor.nbytes for tensor in tensors),
        VERSION_NAME: VERSION,
    }
    weight_map = {tensor.name: file for file, group in files.items() for tensor in group}
    text = json.dumps({"metadata": totals, "weight_map": weight_map}, indent=2)
    (output.folder / f"model{names.SAFETENSORS_INDEX}").write_text(text + "\n", "ascii")
    if contents.base:
        for name, data in contents.base.companions(tensors):
            (output.folder / name).parent.mkdir(exist_ok=True)
            (output.folder / name).write_bytes(data)
    return output.folder


def _write_files(files: Mapping[str, Sequence[ExportedTensor]], output: Output) -> None:
    # The format allows no padding. Widest first, every tensor is aligned without it.
    ordered = {
        file: sorted(tensors, key=lambda tensor: -dtypes.item_size(tensor.dtype))
        for file, tensors in files.items()
    }
    targets = {}
    for file, tensors in ordered.items():
        # The CRCs are not known yet, but a header's length does not depend on them.
        end = len(_header(tensors, [0] * len(tensors)))
        for tensor in tensors:
            targets[tensor.name] = Targets.whole(tensor.shape, file, end)
            end += tensor.nbytes
        output.create(file)
        output.allocate(file, end)
    crcs = output.copy_tensors(targets)
    # Written last, so that what a killed export leaves behind does not open.
    for file, tensors in ordered.items():
        output.write(file, 0, _header(tensors, [crcs[tensor.name][0] for tensor in tensors]))


def _header(tensors: Sequence[ExportedTensor], crcs: Sequence[int]) -> bytes:
    """The bytes before the data of these tensors, which follow in this order."""
    entries = {}
    start = 0
    for tensor in tensors:
        tag, shape = _TAGS[tensor.dtype], list(tensor.shape)
        if tag == "F4":  # safetensors counts values, torch counts pairs
            shape[-1] *= 2
        end = start + tensor.nbytes
        entries[tensor.name] = {"dtype": tag, "shape": shape, "data_offsets": [start, end]}
        start = end
    text = header_with_crcs({"format": "pt", VERSION_NAME: str(VERSION)}, entries, crcs)
    if len(text) > _LARGEST_HEADER:
        raise UnsupportedError(
            f"The safetensors header of {len(tensors):,} tensors would be past the format's limit "
            f"of {byte_size(_LARGEST_HEADER)}. Export to a folder, with a small "
            f"{mention.parameter('max_shard_size')}."
        )
    return len(text).to_bytes(8, "little") + text


def _require_storable(tensors: Sequence[ExportedTensor]) -> None:
    odd = [tensor for tensor in tensors if not _has_tag(tensor)]
    if odd:
        raise UsageError(
            f"safetensors cannot hold {some([tensor.key for tensor in odd])}: it has no dtype "
            f"{', '.join(sorted({tensor.dtype for tensor in odd}))}. Leave those out with "
            f'{mention.parameter("exclude")}, or use {mention.option("format", "torch")} or "dcp".'
        )
    for tensor in tensors:
        if tensor.name == METADATA_KEY or any("\ud800" <= c <= "\udfff" for c in tensor.name):
            raise UsageError(
                f"safetensors cannot name a tensor {quoted(tensor.name)}: the name is reserved, "
                f"or is not valid Unicode. Give it another with {mention.parameter('rename')}."
            )


def _has_tag(tensor: ExportedTensor) -> bool:
    return tensor.dtype in _TAGS and (_TAGS[tensor.dtype] != "F4" or bool(tensor.shape))
