"""The rows of `report.keys`, and the totals that the report shows. For `report.py`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from math import prod
from typing import NamedTuple

from dcp_inspect.display.frames import TEXT
from dcp_inspect.formats.dtypes import item_size
from dcp_inspect.keys.matching import Shape
from dcp_inspect.preflight.load import Load, Status
from dcp_inspect.preflight.matched import MatchedKeys
from dcp_inspect.preflight.repair.search import Repair
from dcp_inspect.values.reader import Reader
from dcp_inspect.wording import byte_size, counted

COLUMNS = {
    "key": TEXT,
    "status": TEXT,
    "loads": "bool",
    "nbytes": "int64",
    "saved_key": TEXT,
    "saved_shape": "object",
    "target_shape": "object",
    "saved_dtype": TEXT,
    "target_dtype": TEXT,
}


class KeyRow(NamedTuple):
    key: str
    status: Status
    loads: bool
    nbytes: int
    saved_key: str | None
    saved_shape: Shape | None
    target_shape: Shape | None
    saved_dtype: str | None
    target_dtype: str | None


def key_rows(load: Load, matched: MatchedKeys, repair: Repair) -> list[KeyRow]:
    """The target's keys, and then the saved ones that it does not ask for."""
    likely_sources = {key: edit.used[0] for key, edit in repair.by_key.items() if edit.used}
    likely_sources |= {new: old for old, new in repair.matches.rename.items()}
    rows = []
    for key in load.wanted:
        if key in matched.statuses:
            rows.append(_row(load, key, matched.statuses[key], key, key not in matched.failed))
        else:
            rows.append(_row(load, key, "missing", likely_sources.get(key)))
    rows += [_row(load, key, "unread", key) for key in load.unread]
    if load.everything is not load.index:
        seen = {*load.index.keys, *load.wanted, *load.source}
        of_other_ranks = {key: key for key in load.everything.keys if key not in seen}
        reader = Reader(load.reader.store, load.everything)
        whole = replace(load, reader=reader, source=of_other_ranks)
        rows += [_row(whole, key, "unread", key) for key in of_other_ranks]
    return rows


def _row(load: Load, key: str, status: Status, source: str | None, loads: bool = False) -> KeyRow:
    shape, dtype = None, None
    if status != "unread":
        shape, dtype = load.wanted[key].shape, load.wanted[key].dtype
    if source is None:
        nbytes = prod(shape or ()) * item_size(dtype or "")
        return KeyRow(key, status, loads, nbytes, None, None, shape, None, dtype)
    tensor = load.tensor(source)
    saved_shape, saved_dtype = (tensor.shape, tensor.dtype) if tensor else (None, None)
    nbytes, saved_key = load.nbytes(source), load.source[source]
    return KeyRow(key, status, loads, nbytes, saved_key, saved_shape, shape, saved_dtype, dtype)


def totals(rows: Sequence[KeyRow]) -> tuple[tuple[str, str], ...]:
    sizes: dict[str, list[int]] = {"loaded": [], "skipped": [], "missing": [], "failing": []}
    for row in rows:
        sizes[_fate(row)].append(row.nbytes)
    facts = []
    for fate, nbytes in sizes.items():
        if nbytes or fate in ("loaded", "skipped"):
            facts.append((fate, f"{counted(len(nbytes), 'key')}, {byte_size(sum(nbytes))}"))
    return tuple(facts)


def _fate(row: KeyRow) -> str:
    if row.loads:
        return "loaded"
    if row.status == "unread":
        return "skipped"
    return "missing" if row.status == "missing" else "failing"
