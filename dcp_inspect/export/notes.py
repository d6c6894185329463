"""What a finished export has to say: losses, overflow, and all that was not carried over."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from dcp_inspect.check import seal_file as seal
from dcp_inspect.export.job import damage_code
from dcp_inspect.export.run import Exported
from dcp_inspect.findings import Finding, Outcome
from dcp_inspect.values.reader import Reader
from dcp_inspect.wording import byte_size, counted, quoted, some

_SUFFIX_FORMATS = {".safetensors": "safetensors", ".pt": "torch", ".pth": "torch", ".bin": "torch"}


class LeftOut(NamedTuple):
    key: str
    kind: str  # "tensor", "object" or "file"
    code: str
    reason: str


def left_out(reader: Reader, done: Exported) -> list[LeftOut]:
    contents = done.contents
    rows = [
        LeftOut(key, "object" if key in reader.index.objects else "tensor", damage_code(e), str(e))
        for key in contents.names
        if (e := contents.losses.errors.get(key))
    ]
    rows += [
        LeftOut(name, "file", e.code, str(e)) for name, e in contents.survey.blind_spots.items()
    ]
    rows += [
        LeftOut(key, "object", "objects-left-out", "safetensors holds only tensors.")
        for key in contents.not_carried
    ]
    return rows + [
        LeftOut(name, "file", "side-files-left-out", "It lies beside the checkpoint's own files.")
        for name in _side_files(reader)
    ]


def _side_files(reader: Reader) -> list[str]:
    """A seal is of the source's bytes, and so of no use beside the copy."""
    return [name for name in reader.side_files() if name != seal.NAME]


def outcome(reader: Reader, done: Exported) -> Outcome:
    job, survey = done.job, done.contents.survey
    objects = [entry for entry in job.objects if entry.key not in job.losses.errors]
    findings = (*_losses(done), *_casts(done), *job.findings, *_omissions(reader, done))
    written = counted(len(job.tensors), "tensor")
    written += f" and {counted(len(objects), 'object')}" if objects else ""
    size = f"{byte_size(sum(done.files.values()))} in {counted(len(done.files), 'file')}"
    facts = [("source", reader.store.label), ("format", job.options.format), ("size", size)]
    unverified = f"the bytes of {counted(job.unverified, 'stored item')} without a checksum"
    return Outcome(
        f"exported {written} to {quoted(done.label)}",
        (*findings, *survey.findings, *_surroundings(done)),
        ("that chunks fill each exported tensor exactly once", "each checksum", *survey.checked),
        (*[unverified] * bool(job.unverified), *survey.not_checked),
        tuple(facts),
    )


def _losses(done: Exported) -> Iterator[Finding]:
    errors = done.contents.losses.errors
    for key in done.contents.names:
        if key in errors:
            message = f"Left out of the export. {errors[key]}"
            fix = "Take this key from another checkpoint, or initialise it afresh."
            yield Finding("warning", "key-left-out", message, fix, key=key)
    for name, error in done.contents.survey.blind_spots.items():
        yield Finding(
            "warning",
            "keys-unknown",
            f"Keys that only {quoted(name)} describes are missing, and cannot be listed. {error}",
            "Compare the export's keys with your model's, using preflight().",
            file=name,
        )


def _casts(done: Exported) -> Iterator[Finding]:
    counters = []
    for tensor in done.job.tensors:
        if count := done.job.overflows[tensor.key]:
            yield Finding(
                "warning",
                "cast-overflow",
                f"The cast of {quoted(tensor.key)} to {tensor.dtype} overflowed: "
                f"{counted(count, 'value')} became infinite, NaN or the largest that it has.",
                "Choose a dtype with a wider range, such as bfloat16, or leave this key out.",
                key=tensor.key,
            )
        narrowed = tensor.nbytes < min(4, tensor.index.tensors[tensor.key].nbytes)
        if narrowed and tensor.key.endswith(".step"):
            counters.append(tensor.key)
    if counters:
        yield Finding(
            "warning",
            "step-counter-cast",
            f"{some(counters, 2)} look like an optimizer's step counters. They were cast to "
            f"{done.job.options.dtype}, in which large counts are rounded and stop growing.",
            "Export the optimizer's state without `dtype` if you will resume from it.",
        )


def _omissions(reader: Reader, done: Exported) -> Iterator[Finding]:
    if objects := done.contents.not_carried:
        yield Finding(
            "info",
            "objects-left-out",
            f"safetensors holds only tensors, so these objects were left out: {some(objects, 20)}.",
            'Use format="torch" or "dcp" to keep them. `.left_out` lists them all.',
        )
    if files := _side_files(reader):
        yield Finding(
            "info",
            "side-files-left-out",
            f"The files beside the checkpoint were not copied: {some(files, 10)}.",
            "Copy those that your loader needs.",
        )
    fields = reader.index.attributes.get("fields")
    if (
        done.job.options.format == "dcp"
        and isinstance(fields, frozenset)
        and "mcore_data" in fields
    ):
        yield Finding(
            "warning",
            "framework-metadata-left-out",
            "Megatron's own additions to `.metadata` (mcore_data) were not carried over.",
            "Load the export with dcp.load. Megatron's loader may need the original.",
        )


def _surroundings(done: Exported) -> Iterator[Finding]:
    format = done.job.options.format
    if (usual := _SUFFIX_FORMATS.get(done.path.suffix, format)) != format:
        yield Finding(
            "warning",
            "misleading-name",
            f"{quoted(done.label)} is named like the {usual} format, but has the {format} format.",
            f'Pass format="{usual}" if you meant that.',
        )
    if done.leftovers:
        yield Finding(
            "info",
            "unfinished-export",
            f"{some([path.name for path in done.leftovers])} beside the destination is from an "
            "export that was killed, or is still running.",
            "Delete it once that export has ended.",
        )
