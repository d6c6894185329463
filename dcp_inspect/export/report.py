"""The report of a finished export: what it wrote, what it lost, and what it left behind."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

from dcp_inspect.display.frames import TEXT, rows_frame
from dcp_inspect.display.page import MAX_ROWS, Page, Table
from dcp_inspect.display.report import Report, abridged_page
from dcp_inspect.export.findings import content_findings, destination_findings
from dcp_inspect.export.lightning import META_FILE
from dcp_inspect.export.selection.contents import ExportContents, damage_code
from dcp_inspect.export.writers.output import Output
from dcp_inspect.findings import Aspect, Outcome
from dcp_inspect.formats.seal_file import is_seal
from dcp_inspect.hints import DataFrame
from dcp_inspect.keys.roles import share_by_role
from dcp_inspect.wording import byte_size, counted, quoted
from dcp_inspect.writing.destination import Destination

_KEYS = {"key": TEXT, "new_key": TEXT, "shape": "object", "dtype": TEXT}
_LEFT_OUT = dict.fromkeys(("key", "kind", "code", "reason"), TEXT)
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
        destination: Destination,
        file_sizes: dict[str, int],
        leftovers: Sequence[Path],
    ) -> None:
        label = destination.label
        self._path, self._files = destination.path, file_sizes
        self._keys = _key_rows(contents)
        side_files = _side_files_left_out(contents)
        self._left_out = list(_left_out(contents, side_files))
        self._complete = not (contents.errors or contents.blind_spots)
        self._kept = ""
        if not self._complete:
            kept = {tensor.key for tensor in contents.tensors()}
            self._kept = share_by_role(contents.reader.index, contents.names, kept)

        format = contents.options.output_format
        findings = (
            *content_findings(contents, output, side_files),
            *destination_findings(format, Path(destination.name), label, leftovers),
        )
        written = counted(len(contents.tensors()), "tensor")
        objects = contents.objects()
        if objects:
            written += f" and {counted(len(objects), 'object')}"
        size = f"{byte_size(sum(self._files.values()))} in {counted(len(file_sizes), 'file')}"
        outcome = Outcome(
            f"exported {written} to {quoted(label)}",
            findings,
            (*_CHECKED, *contents.survey.checked),
            tuple(_not_checked(contents, output)),
            (("source", contents.reader.label), ("format", format), ("size", size)),
        )
        super().__init__(outcome)

    @property
    def path(self) -> Path | str:
        """The new file or folder, as an absolute `Path`. For a URL, it is that text."""
        return self._path

    @property
    def complete(self) -> bool:
        """False if a salvage had to leave out something that was asked for."""
        return self._complete

    @property
    def keys(self) -> DataFrame:
        """A row for each exported key: key, new_key and, for a tensor, its new shape and dtype.

        A key that `like` splits has a row for each part.
        """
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


def _key_rows(contents: ExportContents) -> list[tuple[object, ...]]:
    """In saved order."""
    by_key: dict[str, list[tuple[object, ...]]] = {key: [] for key in contents.names}
    for tensor in contents.tensors():
        for key in (tensor.key, *tensor.other_keys):
            by_key.setdefault(key, []).append((key, tensor.name, tensor.shape, tensor.dtype))
    for key in contents.objects():
        by_key[key].append((key, contents.names[key], None, None))
    return list(chain.from_iterable(by_key.values()))


def _side_files_left_out(contents: ExportContents) -> list[str]:
    if contents.base:
        return []  # only the model was asked for
    # A seal is of the source's bytes, and so of no use beside the copy.
    accounted_for = {*filter(is_seal, contents.reader.side_files()), *contents.blind_spots}
    if contents.lightning:
        accounted_for.add(META_FILE)
    return [name for name in contents.reader.side_files() if name not in accounted_for]


def _not_checked(contents: ExportContents, output: Output) -> Iterator[Aspect]:
    if output.unverified:
        items = counted(output.unverified, "stored item")
        yield Aspect("no-checksums", f"the bytes of {items} without a checksum")
    yield from contents.survey.not_checked
    if contents.base:
        yield from contents.base.not_checked()


def _left_out(contents: ExportContents, side_files: Sequence[str]) -> Iterator[tuple[str, ...]]:
    for key in contents.names:
        if key in contents.errors:
            error = contents.errors[key]
            kind = "object" if key in contents.reader.index.objects else "tensor"
            yield key, kind, damage_code(error), str(error)
    for name, error in contents.blind_spots.items():
        yield name, "file", error.code, str(error)
    for key in contents.not_carried:
        yield key, "object", "objects-left-out", "safetensors holds only tensors."
    for name in side_files:
        yield name, "file", "side-files-left-out", "It lies beside the checkpoint's own files."
