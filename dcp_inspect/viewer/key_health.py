"""A check's findings, looked up by key and by box, so that they can be drawn where they apply."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from dcp_inspect.check import Diagnosis
from dcp_inspect.findings import Finding, Severity
from dcp_inspect.formats.index import Index
from dcp_inspect.geometry.boxes import Box, Ints


class Harm(NamedTuple):
    code: str
    lost: bool  # False if the box is empty, or another copy of it is sound


@dataclass(frozen=True, eq=False)
class KeyHealth:
    index: Index
    diagnosis: Diagnosis

    @cached_property
    def marks(self) -> dict[str, Severity]:
        """The keys that an error or a warning touches, with the worse of the two."""
        marks: dict[str, Severity] = {}
        for finding in reversed(self.diagnosis.outcome.worst_first()):
            if finding.key is not None and finding.severity != "info":
                marks[finding.key] = finding.severity
        if not self.diagnosis.outcome.ok:
            intact = set(self.diagnosis.intact_keys())
            for key in (*self.index.keys, *self.index.lost_keys):
                if key not in intact:
                    marks[key] = "error"
                elif len(self._damaged_rows(key)):
                    marks.setdefault(key, "warning")
        return marks

    def findings(self, key: str) -> list[Finding]:
        """Those about the key, then those about the files in which it has damaged items."""
        names, files = self.index.file_names, np.unique(self.index.file[self._damaged_rows(key)])
        subjects = [(key, None), *((None, names[file]) for file in files.tolist() if file >= 0)]
        found = (one for subject in subjects for one in self._by_subject.get(subject, ()))
        return list(dict.fromkeys(found))

    def harms(self, key: str) -> dict[Box, Harm]:
        tensor, rows = self.index.tensors[key], self._damaged_rows(key)
        if not len(rows):
            return {}
        sound = set(tensor.chunks[~self.diagnosis.damaged[tensor.rows]])
        damaged = zip(
            tensor.chunks[rows - tensor.first_row], self.diagnosis.codes[rows], strict=True
        )
        return {box: Harm(code, all(box[1]) and box not in sound) for box, code in damaged}

    @cached_property
    def _by_subject(self) -> dict[tuple[str | None, str | None], list[Finding]]:
        found: dict[tuple[str | None, str | None], list[Finding]] = {}
        for finding in self.diagnosis.outcome.worst_first():
            for subject in {(finding.key, None), (None, finding.file)}:
                found.setdefault(subject, []).append(finding)
        return found

    def _damaged_rows(self, key: str) -> Ints:
        tensor = self.index.tensors.get(key)
        rows = tensor.rows if tensor else self.index.objects.get(key, range(0))
        damaged: Ints = rows.start + np.flatnonzero(self.diagnosis.damaged[rows.start : rows.stop])
        return damaged
