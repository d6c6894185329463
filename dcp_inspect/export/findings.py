"""Works out the findings of a finished export, for its report. `codes` lists them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path

from dcp_inspect import mention
from dcp_inspect.export.codes import CODES
from dcp_inspect.export.selection.contents import ExportContents
from dcp_inspect.export.selection.misfits import misfits
from dcp_inspect.export.writers.output import Output
from dcp_inspect.findings import Finding
from dcp_inspect.keys.scales import scales
from dcp_inspect.wording import counted, quoted, some

_SUFFIX_FORMATS = {".safetensors": "safetensors", ".pt": "torch", ".pth": "torch", ".bin": "torch"}


def content_findings(
    contents: ExportContents, output: Output, side_files: Sequence[str]
) -> Iterator[Finding]:
    yield from _losses(contents)
    yield from _harmful_casts(contents, output)
    yield from _scales_not_applied(contents)
    yield from contents.optimizers.findings
    if contents.base:
        yield from contents.base.findings
    else:
        shapes = {tensor.key: tensor.shape for tensor in contents.tensors()}
        yield from misfits(contents.optimizers, shapes)
    yield from output.findings
    yield from _omissions(contents, side_files)
    yield from contents.survey.findings


def destination_findings(
    format: str, path: Path, label: str, leftovers: Sequence[Path]
) -> Iterator[Finding]:
    usual = _SUFFIX_FORMATS.get(path.suffix, format)
    if usual != format:
        yield CODES.finding(
            "misleading-name",
            f"{quoted(label)} is named like the {usual} format, but has the {format} format.",
            f"Pass {mention.option('format', usual)} if you meant that.",
        )
    if leftovers:
        yield CODES.finding(
            "unfinished-export",
            f"{some([folder.name for folder in leftovers])} beside the destination is from an "
            "export that was killed, or is still running.",
            "Delete it once that export has ended.",
        )


def _losses(contents: ExportContents) -> Iterator[Finding]:
    for key in contents.names:
        if key in contents.errors:
            message = f"Left out of the export. {contents.errors[key]}"
            fix = "Take this key from another checkpoint, or initialise it afresh."
            yield CODES.finding("key-left-out", message, fix, key)
    for name, error in contents.blind_spots.items():
        yield CODES.finding(
            "keys-unknown",
            f"Keys that only {quoted(name)} describes are missing, and cannot be listed. {error}",
            "Compare the export's keys with your model's, using preflight().",
            file=name,
        )


def _harmful_casts(contents: ExportContents, output: Output) -> Iterator[Finding]:
    cast = {t.key: t for t in contents.tensors() if t.dtype != t.source.dtype}
    for key, tensor in cast.items():
        if output.overflows[key]:
            values = counted(output.overflows[key], "value")
            yield CODES.finding(
                "cast-overflow",
                f"The cast of {quoted(key)} to {tensor.dtype} overflowed: {values} became "
                "infinite, NaN or the largest that it has.",
                "Choose a dtype with a wider range, such as bfloat16, or leave this key out.",
                key,
            )
    counters = [key for key, tensor in cast.items() if key.endswith(".step") and tensor.nbytes < 4]
    if counters:
        yield CODES.finding(
            "step-counter-cast",
            f"{some(counters, 2)} look like an optimizer's step counters. They were cast to "
            f"{contents.options.cast_dtype}, in which large counts are rounded and stop growing.",
            f"Export the optimizer's state without {mention.parameter('dtype')} if you will "
            "resume from it.",
        )


def _scales_not_applied(contents: ExportContents) -> Iterator[Finding]:
    exported = {tensor.key: tensor for tensor in contents.tensors()}
    cast = {key for key, tensor in exported.items() if tensor.dtype != tensor.source.dtype}
    for key, scale in scales(contents.reader.index.tensors).items():
        if key not in exported:
            continue
        if key in cast:
            cause = f"It was cast to {exported[key].dtype} without that"
        elif scale in cast:
            cause = "The scale was cast"
        elif scale not in exported:
            cause = "The scale is not in the export"
        else:
            continue
        yield CODES.finding(
            "scale-not-applied",
            f"{quoted(key)} is quantized: its true values are the stored ones times the scale "
            f"{quoted(scale)}. {cause}, so the export lacks them.",
            f"Export both as they are, without {mention.parameter('dtype')}. Or dequantize the "
            "weight first: take state_dict(lazy=True), multiply each block by its scale, and "
            "export open(state).",
            key,
        )


def _omissions(contents: ExportContents, side_files: Sequence[str]) -> Iterator[Finding]:
    if contents.not_carried:
        objects = some(contents.not_carried, 20)
        yield CODES.finding(
            "objects-left-out",
            f"safetensors holds only tensors, so these objects were left out: {objects}.",
            f'Use {mention.option("format", "torch")} or "dcp" to keep them. '
            f"All are listed in {mention.attribute('left_out')}.",
        )
    if side_files:
        yield CODES.finding(
            "side-files-left-out",
            f"The files beside the checkpoint were not copied: {some(side_files, 10)}.",
            "Copy those that your loader needs.",
        )
    fields = contents.reader.index.attributes.get("fields")
    is_from_megatron = isinstance(fields, frozenset) and "mcore_data" in fields
    if is_from_megatron and contents.options.output_format == "dcp":
        yield CODES.finding(
            "framework-metadata-left-out",
            "Megatron's own additions to `.metadata` (mcore_data) were not carried over.",
            "Load the export with dcp.load. Megatron's loader may need the original.",
        )
