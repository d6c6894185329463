"""`Checkpoint.export` and its report."""

from __future__ import annotations

import warnings
from concurrent.futures import Executor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dcp_inspect.display.frames import TEXT, rows_frame
from dcp_inspect.display.page import MAX_ROWS, Page, Table
from dcp_inspect.display.report import Report, abridged_page
from dcp_inspect.export import notes
from dcp_inspect.export.casting import target_dtype
from dcp_inspect.export.options import Options
from dcp_inspect.export.run import Exported, run_export
from dcp_inspect.export.survey import survey
from dcp_inspect.formats.index import Index
from dcp_inspect.geometry.mesh import MeshSpec
from dcp_inspect.geometry.placements import PlacementsSpec
from dcp_inspect.keys.roles import share_by_role
from dcp_inspect.keys.selecting import Keys, Rename
from dcp_inspect.storage.paths import PathLike
from dcp_inspect.storage.store import Store
from dcp_inspect.values.reader import Reader
from dcp_inspect.wording import some

if TYPE_CHECKING:
    import pandas as pd

_KEYS = {"key": TEXT, "new_key": TEXT, "shape": "object", "dtype": TEXT}
_LEFT_OUT = dict.fromkeys(notes.LeftOut._fields, TEXT)


class ExportReport(Report):
    """What an export wrote, and what it left out."""

    def __init__(self, reader: Reader, done: Exported) -> None:
        super().__init__(notes.outcome(reader, done))
        self._path, self._files = done.path, done.files
        self._left_out = notes.left_out(reader, done)
        kinds = {tensor.key: (tensor.shape, tensor.dtype) for tensor in done.job.tensors}
        self._keys = [
            (key, name, *kinds.get(key, (None, None)))
            for key, name in done.contents.names.items()
            if key not in done.contents.losses.errors
        ]
        self._complete = not (done.contents.losses.errors or done.contents.survey.blind_spots)
        self._kept = (
            "" if self._complete else share_by_role(reader.index, done.contents.names, kinds)
        )

    @property
    def path(self) -> Path:
        """The new file or folder, as an absolute path."""
        return self._path

    @property
    def complete(self) -> bool:
        """False if a salvage had to leave out something that was asked for."""
        return self._complete

    @property
    def keys(self) -> pd.DataFrame:
        """A row for each exported key: key, new_key and, for a tensor, its new shape and dtype."""
        return rows_frame(_KEYS, self._keys)

    @property
    def left_out(self) -> pd.DataFrame:
        """A row for each selected key, and each file, not carried over: key, kind, code, reason."""
        return rows_frame(_LEFT_OUT, self._left_out)

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {
            "path": str(self._path),
            "complete": self._complete,
            "files": dict(self._files),
            "keys": [dict(zip(_KEYS, row, strict=True)) for row in self._keys],
            "left_out": [row._asdict() for row in self._left_out],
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


def export(
    store: Store,
    index: Index,
    dest: PathLike,
    format: str = "safetensors",
    keys: Keys = None,
    rename: Rename = None,
    dtype: object = None,
    *,
    exclude: Keys = None,
    salvage: bool = False,
    rank: int | None = None,
    max_shard_size: int | str | None = None,
    mesh: MeshSpec | None = None,
    placements: PlacementsSpec | None = None,
    weights_only: bool = True,
    sync: bool = False,
    executor: Executor | None = None,
) -> ExportReport:
    options = Options(
        format,
        keys=keys,
        exclude=exclude,
        rename=rename,
        dtype=target_dtype(dtype),
        salvage=salvage,
        rank=rank,
        max_shard_size=max_shard_size,
        mesh=mesh,
        placements=placements,
        weights_only=weights_only,
        sync=sync,
    )
    reader = Reader(store, index)
    done = run_export(reader, dest, options, partial(survey, reader, options, executor), executor)
    # A script may never look at the report, and these values are wrong.
    if overflowed := [key for key, count in done.job.overflows.items() if count]:
        message = f"The cast to {options.dtype} overflowed in {some(overflowed)}. See the report."
        warnings.warn(message, RuntimeWarning, stacklevel=3)
    return ExportReport(reader, done)
