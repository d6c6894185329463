"""The public view of one tensor's layout."""

from __future__ import annotations

from typing import TYPE_CHECKING

from dcp_inspect.catalog.layouts import Evidence, TensorLayout
from dcp_inspect.display.frames import RANK, make_frame, shared_tuples
from dcp_inspect.display.page import MAX_ROWS, Note, Page, Paged, Table, Tone
from dcp_inspect.geometry.candidates import Holdings
from dcp_inspect.wording import number_runs, region, shape_text

if TYPE_CHECKING:
    import pandas as pd

_HOLDERS = {"rank": RANK, "offsets": "object", "sizes": "object", "wrote": "bool"}
_MAX_CANDIDATES = 12


class Layout(Paged):
    """How one tensor was spread over ranks, and how well that is known."""

    def __init__(self, record: TensorLayout) -> None:
        self._record = record

    @property
    def key(self) -> str:
        return self._record.key

    @property
    def evidence(self) -> Evidence:
        """`recorded`, `declared`, `inferred`, `ambiguous`, `irregular` or `unsharded`."""
        return self._record.evidence

    @property
    def candidates(self) -> list[tuple[tuple[int, ...], tuple[str, ...]]]:
        """Each (mesh shape, placements) that reproduces the stored chunks, likeliest first."""
        return self._record.candidates

    @property
    def note(self) -> str:
        """What is known about this layout, and what is not."""
        return self._record.note

    def holders(self, candidate: int = 0) -> pd.DataFrame:
        """Which ranks hold which box under a candidate: rank, offsets, sizes, wrote.

        Rows with `wrote` are facts. The others are replicas that the candidate implies. With no
        candidates, there is a row for each stored chunk.
        """
        held = self._record.holdings(candidate)
        columns = {
            "rank": held.ranks.copy(),
            "offsets": shared_tuples([held.boxes.offsets]),
            "sizes": shared_tuples([held.boxes.sizes]),
            "wrote": held.wrote,
        }
        return make_frame(_HOLDERS, columns)

    def _page(self) -> Page:
        record = self._record
        facts = [("shape", shape_text(record.shape))]
        if record.mesh is not None and record.placements is not None:
            facts += [("mesh", str(record.mesh)), ("placements", ", ".join(record.placements))]
        parts: list[Table | Note] = [Note(self.evidence, self.note), _boxes(record.holdings())]
        if len(candidates := self.candidates) > 1:
            rows = [(shape_text(shape), ", ".join(p)) for shape, p in candidates[:_MAX_CANDIDATES]]
            omitted = len(candidates) - len(rows)
            parts.append(Table("Candidates", ("mesh", "placements"), rows, omitted, folded=True))
        tone: Tone = "warning" if self.evidence == "irregular" else "plain"
        return Page(f"Layout of {self.key}", tone, facts, parts)


def _boxes(held: Holdings) -> Table:
    by_box: dict[tuple[tuple[int, ...], tuple[int, ...]], tuple[list[int], list[int]]] = {}
    for box, rank, wrote in zip(held.boxes, held.ranks.tolist(), held.wrote.tolist(), strict=True):
        writers, replicas = by_box.setdefault(box, ([], []))
        if rank >= 0:
            (writers if wrote else replicas).append(rank)
    rows = [
        (region(*box), *(number_runs(ranks) or None for ranks in by_box[box]))
        for box in sorted(by_box)[:MAX_ROWS]
    ]
    return Table(
        "Boxes", ("box", "written by", "presumably held by"), rows, len(by_box) - len(rows)
    )
