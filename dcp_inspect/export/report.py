"""What a finished export has to say: what it wrote, what it lost, and what it left behind."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from dcp_inspect.display.frames import TEXT, rows_frame
from dcp_inspect.display.page import MAX_ROWS, Page, Table
from dcp_inspect.display.report import Report, abridged_page
from dcp_inspect.export.codes import CODES
from dcp_inspect.export.selection.contents import ExportContents, damage_code
from dcp_inspect.export.selection.misfits import misfits
from dcp_inspect.export.writers.copying import Output
from dcp_inspect.findings import Aspect, Finding, Outcome
from dcp_inspect.formats import seal_file as seal
from dcp_inspect.hints import DataFrame
from dcp_inspect.keys.roles import share_by_role
from dcp_inspect.keys.scales import scales
from dcp_inspect.wording import byte_size, counted, quoted, some

_KEYS = {"key": TEXT, "new_key": TEXT, "shape": "object", "dtype": TEXT}
_LEFT_OUT = dict.fromkeys(("key", "kind", "code", "reason"), TEXT)
_SUFFIX_FORMATS = {".safetensors": "safetensors", ".pt": "torch", ".pth": "torch", ".bin": "torch"}
_CHECKED = (
    Aspect("coverage", "that chunks fill each exported tensor exactly once"),
    Aspect("checksums", "each checksum"),
)


class ExportReport(Report):
    """What `Checkpoint.export` wrote, and what it left out.

    report = ckpt.export("rescued", format="dcp", salvage=True)
    report.complete, report.left_out, report.path
    """

    def __init__(
        self,
        contents: ExportContents,
        output: Output,
        path: Path,
        label: str,
        leftovers: Sequence[Path],
    ) -> None:
        reader, survey = contents.reader, contents.survey
        files = sorted(filter(Path.is_file, path.rglob("*"))) if path.is_dir() else [path]
        folder = path if path.is_dir() else path.parent
        self._path = path
        self._files = {str(file.relative_to(folder)): file.stat().st_size for file in files}
        kinds = {tensor.key: (tensor.shape, tensor.dtype) for tensor in contents.tensors()}
        self._keys = [
            (key, name, *kinds.get(key, (None, None)))
            for key, name in contents.names.items()
            if key not in contents.errors
        ]
        # A seal is of the source's bytes, and so of no use beside the copy.
        side_files = [
            name for name in reader.side_files() if name != seal.NAME and not contents.base
        ]
        self._left_out = list(_left_out(contents, side_files))
        self._complete = not (contents.errors or survey.blind_spots)
        self._kept = "" if self._complete else share_by_role(reader.index, contents.names, kinds)

        findings = (
            *_losses(contents),
            *_casts(contents, output),
            *_unscaled(contents),
            *contents.optimizers.findings,
            *misfits(contents.optimizers, {key: shape for key, (shape, _) in kinds.items()}),
            *(contents.base.findings if contents.base else ()),
            *output.findings,
            *_omissions(contents, side_files),
            *survey.findings,
            *_surroundings(contents.options.output_format, path, label, leftovers),
        )
        written = counted(len(kinds), "tensor")
        if objects := len(self._keys) - len(kinds):
            written += f" and {counted(objects, 'object')}"
        size = f"{byte_size(sum(self._files.values()))} in {counted(len(files), 'file')}"
        bare = f"the bytes of {counted(output.unverified, 'stored item')} without a checksum"
        unverified = [Aspect("no-checksums", bare)] if output.unverified else []
        outcome = Outcome(
            f"exported {written} to {quoted(label)}",
            findings,
            (*_CHECKED, *survey.checked),
            (*unverified, *survey.not_checked),
            (("source", reader.label), ("format", contents.options.output_format), ("size", size)),
        )
        super().__init__(outcome)

    @property
    def path(self) -> Path:
        """The new file or folder, as an absolute path."""
        return self._path

    @property
    def complete(self) -> bool:
        """False if a salvage had to leave out something that was asked for."""
        return self._complete

    @property
    def keys(self) -> DataFrame:
        """A row for each exported key: key, new_key and, for a tensor, its new shape and dtype."""
        return rows_frame(_KEYS, self._keys)

    @property
    def left_out(self) -> DataFrame:
        """A row for each selected key, and each file, not carried over: key, kind, code, reason."""
        return rows_frame(_LEFT_OUT, self._left_out)

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {
            "path": str(self._path),
            "complete": self._complete,
            "files": dict(self._files),
            "keys": [dict(zip(_KEYS, row, strict=True)) for row in self._keys],
            "left_out": [dict(zip(_LEFT_OUT, row, strict=True)) for row in self._left_out],
        }

    def _page(self) -> Page:
        rows = [row[:3] for row in self._left_out[:MAX_ROWS]]
        omitted = len(self._left_out) - len(rows)
        table = Table("Left out", ("key", "kind", "code"), rows, omitted, folded=self._complete)
        page = abridged_page(self._outcome, [table] if rows else [])
        if self._complete:
            return page
        kept = [("kept", self._kept)] if self._kept else []
        headline = f"INCOMPLETE: {self._outcome.title}"
        return replace(page, headline=headline, facts=[*kept, *page.facts])


def _left_out(contents: ExportContents, side_files: Sequence[str]) -> Iterator[tuple[str, ...]]:
    for key in contents.names:
        if error := contents.errors.get(key):
            kind = "object" if key in contents.reader.index.objects else "tensor"
            yield key, kind, damage_code(error), str(error)
    for name, error in contents.survey.blind_spots.items():
        yield name, "file", error.code, str(error)
    for key in contents.not_carried:
        yield key, "object", "objects-left-out", "safetensors holds only tensors."
    for name in side_files:
        yield name, "file", "side-files-left-out", "It lies beside the checkpoint's own files."


def _losses(contents: ExportContents) -> Iterator[Finding]:
    for key in contents.names:
        if error := contents.errors.get(key):
            fix = "Take this key from another checkpoint, or initialise it afresh."
            yield CODES.finding("key-left-out", f"Left out of the export. {error}", fix, key)
    for name, error in contents.survey.blind_spots.items():
        yield CODES.finding(
            "keys-unknown",
            f"Keys that only {quoted(name)} describes are missing, and cannot be listed. {error}",
            "Compare the export's keys with your model's, using preflight().",
            file=name,
        )


def _casts(contents: ExportContents, output: Output) -> Iterator[Finding]:
    cast = [tensor for tensor in contents.tensors() if tensor.dtype != tensor.source.dtype]
    for tensor in cast:
        if count := output.overflows[tensor.key]:
            yield CODES.finding(
                "cast-overflow",
                f"The cast of {quoted(tensor.key)} to {tensor.dtype} overflowed: "
                f"{counted(count, 'value')} became infinite, NaN or the largest that it has.",
                "Choose a dtype with a wider range, such as bfloat16, or leave this key out.",
                tensor.key,
            )
    if counters := [t.key for t in cast if t.key.endswith(".step") and t.nbytes < 4]:
        yield CODES.finding(
            "step-counter-cast",
            f"{some(counters, 2)} look like an optimizer's step counters. They were cast to "
            f"{contents.options.cast_dtype}, in which large counts are rounded and stop growing.",
            "Export the optimizer's state without `dtype` if you will resume from it.",
        )


def _unscaled(contents: ExportContents) -> Iterator[Finding]:
    exported = {tensor.key: tensor for tensor in contents.tensors()}

    def is_changed(key: str) -> bool:
        return key not in exported or exported[key].dtype != exported[key].source.dtype

    for key, scale in scales(contents.reader.index.tensors).items():
        if key in exported and (is_changed(key) or is_changed(scale)):
            fate = "was cast" if scale in exported else "is not in the export"
            what = f"It was cast to {exported[key].dtype} without that" if is_changed(key) else ""
            yield CODES.finding(
                "scale-not-applied",
                f"{quoted(key)} is quantized: its true values are the stored ones times the scale "
                f"{quoted(scale)}. {what or f'The scale {fate}'}, so the export lacks them.",
                "Export both as they are, without `dtype`. Or dequantize the weight first: take "
                "state_dict(lazy=True), multiply each block by its scale, and export open(state).",
                key,
            )


def _omissions(contents: ExportContents, side_files: Sequence[str]) -> Iterator[Finding]:
    if objects := contents.not_carried:
        yield CODES.finding(
            "objects-left-out",
            f"safetensors holds only tensors, so these objects were left out: {some(objects, 20)}.",
            'Use format="torch" or "dcp" to keep them. `.left_out` lists them all.',
        )
    if side_files:
        yield CODES.finding(
            "side-files-left-out",
            f"The files beside the checkpoint were not copied: {some(side_files, 10)}.",
            "Copy those that your loader needs.",
        )
    fields = contents.reader.index.attributes.get("fields")
    if (
        contents.options.output_format == "dcp"
        and isinstance(fields, frozenset)
        and "mcore_data" in fields
    ):
        yield CODES.finding(
            "framework-metadata-left-out",
            "Megatron's own additions to `.metadata` (mcore_data) were not carried over.",
            "Load the export with dcp.load. Megatron's loader may need the original.",
        )


def _surroundings(
    format: str, path: Path, label: str, leftovers: Sequence[Path]
) -> Iterator[Finding]:
    if (usual := _SUFFIX_FORMATS.get(path.suffix, format)) != format:
        yield CODES.finding(
            "misleading-name",
            f"{quoted(label)} is named like the {usual} format, but has the {format} format.",
            f'Pass format="{usual}" if you meant that.',
        )
    if leftovers:
        yield CODES.finding(
            "unfinished-export",
            f"{some([folder.name for folder in leftovers])} beside the destination is from an "
            "export that was killed, or is still running.",
            "Delete it once that export has ended.",
        )
