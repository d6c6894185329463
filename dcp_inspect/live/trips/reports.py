"""The results of round trips."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from dcp_inspect.display.frames import RANK, TEXT, rows_frame
from dcp_inspect.display.page import Page, Table
from dcp_inspect.display.report import Report, outcome_page
from dcp_inspect.errors import UsageError
from dcp_inspect.live.trips.matrix import PairRow, overall
from dcp_inspect.live.trips.matrix_plot import Cell, heat_map
from dcp_inspect.live.trips.resume import LossRow
from dcp_inspect.live.trips.verdict import Judged
from dcp_inspect.wording import byte_size, shape_text

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

_KEYS = {
    "key": TEXT,
    "status": TEXT,
    "shape": "object",
    "dtype": TEXT,
    "saved_as": TEXT,
    "loaded_as": TEXT,
    "wrong": "Int64",
    "max_abs": "float64",
    "wrong_ranks": "object",
    "proven": "bool",
}
_RANKS = {
    "phase": TEXT,
    "rank": RANK,
    "device": TEXT,
    "seconds": "float64",
    "nbytes": "int64",
    "file_bytes": "Int64",
}
_LOSSES = {
    "step": "int64",
    "uninterrupted": "float64",
    "resumed": "float64",
    "difference": "float64",
    "close": "bool",
}
_PAIRS = {
    "save": TEXT,
    "load": TEXT,
    "ok": "bool",
    "keys": "int64",
    "wrong_keys": "int64",
    "codes": "object",
    "save_seconds": "float64",
    "load_seconds": "float64",
    "bytes_read": "Int64",
}
_SHOWN_KEYS = 10


class RoundTripReport(Report):
    """`checkpoint` is the saved checkpoint, opened, or None if there is none to open."""

    def __init__(self, judged: Judged, checkpoint: Any) -> None:
        super().__init__(judged.outcome)
        self._judged, self.checkpoint = judged, checkpoint

    @property
    def keys(self) -> pd.DataFrame:
        """One row for each key of either side: its status, both layouts and how wrong it is."""
        return rows_frame(_KEYS, self._judged.keys)

    @property
    def ranks(self) -> pd.DataFrame:
        """For each phase and rank: seconds in DCP, tensor bytes held, bytes written or read."""
        return rows_frame(_RANKS, self._judged.ranks)

    def to_dict(self) -> dict[str, Any]:
        judged = self._judged
        return super().to_dict() | {"keys": _dicts(judged.keys), "ranks": _dicts(judged.ranks)}

    def _tables(self) -> list[Table]:
        worst_first = sorted(self._judged.keys, key=lambda row: row.status == "equal")
        rows = [
            (
                r.key,
                r.status,
                None if r.shape is None else shape_text(r.shape),
                r.saved_as,
                r.loaded_as,
            )
            for r in worst_first[:_SHOWN_KEYS]
        ]
        columns = ("key", "status", "shape", "saved as", "loaded as")
        return [Table("Keys", columns, rows, len(worst_first) - len(rows), self.ok)] if rows else []

    def _page(self) -> Page:
        return outcome_page(self._outcome, self._tables())


class ResumeReport(RoundTripReport):
    def __init__(self, judged: Judged, checkpoint: Any, losses: Sequence[LossRow]) -> None:
        super().__init__(judged, checkpoint)
        self._losses = losses

    @property
    def losses(self) -> pd.DataFrame:
        """One row for each step after the save: step, uninterrupted, resumed, difference, close."""
        return rows_frame(_LOSSES, self._losses)

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {"losses": _dicts(self._losses)}

    def _tables(self) -> list[Table]:
        rows = [(row.step, row.uninterrupted, row.resumed, row.close) for row in self._losses]
        return (
            [Table("Losses", ("step", "uninterrupted", "resumed", "close"), rows)] if rows else []
        )


class MatrixReport(Report):
    """`reports` has each pair's own report, in the order of `pairs`."""

    def __init__(self, pairs: Sequence[PairRow], reports: Sequence[RoundTripReport]) -> None:
        super().__init__(overall(pairs, [report._judged for report in reports]))
        self._pairs, self.reports = pairs, tuple(reports)

    @property
    def pairs(self) -> pd.DataFrame:
        """One row for each save and load: its verdict, codes, times and the bytes read."""
        return rows_frame(_PAIRS, self._pairs)

    def plot(self, value: str = "bytes_read") -> Figure:
        """A heat map of "bytes_read", "load_seconds" or just "ok". Failed pairs are red."""
        legends = {"bytes_read": "bytes read by all ranks", "load_seconds": "seconds", "ok": None}
        if value not in legends:
            raise UsageError(f"value must be one of {', '.join(legends)}, not {value!r}.")
        cells = []
        for pair in self._pairs:
            number = getattr(pair, value)
            spell = byte_size if value == "bytes_read" else "{:.2g}".format
            text = "✓" if value == "ok" or number is None else spell(number)
            cells.append(Cell(pair.save, pair.load, pair.ok, number, text))
        return heat_map(cells, self._outcome.title, legends[value])

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {"pairs": _dicts(self._pairs)}


def _dicts(rows: Sequence[Any]) -> list[dict[str, Any]]:
    return [row._asdict() for row in rows]
