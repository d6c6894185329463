"""A load plan's totals, and its page."""

from __future__ import annotations

from math import nan

from dcp_inspect.catalog.load_plan.hazards import hazards
from dcp_inspect.catalog.load_plan.planning import Plan, TensorPlan
from dcp_inspect.display.page import Note, Page, Paged, Table
from dcp_inspect.wording import byte_size, counted

_SHOWN_ROWS = 8
_WORTH_RESHARDING = 1.5  # whole chunks' bytes over those needed


class LoadSummary(Paged):
    """A load plan in a few figures."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan

    @property
    def bytes_needed(self) -> int:
        """The size of all ranks' local tensors together."""
        return _needed(list(self._plan.tensors.values()))

    @property
    def bytes_read(self) -> int:
        return int(self._plan.read_by_rank.sum())

    @property
    def reads(self) -> int:
        return sum(int(plan.reads.counts.sum()) for plan in self._plan.tensors.values())

    @property
    def amplification(self) -> float:
        """Bytes read for each byte needed. NaN if nothing is needed."""
        return _ratio(self.bytes_read, self.bytes_needed)

    @property
    def imbalance(self) -> float:
        """What the busiest rank reads, over the mean. NaN if nothing is read."""
        return _ratio(int(self._plan.read_by_rank.max()) * self._plan.mesh.size, self.bytes_read)

    @property
    def warnings(self) -> tuple[str, ...]:
        """Reasons why the real load would fail or give wrong data."""
        return tuple(hazards(self._plan))

    @property
    def advice(self) -> str | None:
        """How to read less, if ranks read far more than they need."""
        if self._plan.index.dialect.loads_by_slices:
            return None
        if self._chunk_bytes <= _WORTH_RESHARDING * self.bytes_needed:
            return None
        return (
            "torch reads the whole of each chunk that a rank touches. If you load this more than "
            'once, cut it for the new mesh first: export(dest, format="dcp", mesh=job), or with '
            "mesh= and placements=."
        )

    @property
    def _chunk_bytes(self) -> int:
        return sum(int(one.chunk_bytes.sum()) for one in self._plan.tensors.values())

    def _page(self) -> Page:
        plan, warnings = self._plan, self.warnings
        headline = (
            f"Loading {counted(len(plan.tensors), 'tensor')} onto "
            f"{counted(plan.mesh.size, 'rank')} reads "
            f"{byte_size(self.bytes_read)} for the {byte_size(self.bytes_needed)} needed"
        )
        notes = [Note("warning", warning, "warning") for warning in warnings]
        if self.advice:
            notes.append(Note("To read less", self.advice))
        tables = [_by_placements(plan), _most_wasteful(plan)] if plan.tensors else []
        return Page(headline, "warning" if warnings else "plain", self._facts(), [*notes, *tables])

    def _facts(self) -> list[tuple[str, str]]:
        plan = self._plan
        facts = [("mesh", str(plan.mesh)), ("reads", f"{self.reads:,}")]
        if self.bytes_needed and self.bytes_read:
            whole = self._chunk_bytes
            cause = f"whole chunks alone make it {whole / self.bytes_needed:,.2f}×"
            detail = (
                f" ({cause}; the rest is item headers)" if whole < 0.99 * self.bytes_read else ""
            )
            busiest = int(plan.read_by_rank.argmax())
            rank, most = plan.ranks[busiest], byte_size(plan.read_by_rank[busiest])
            facts += [
                ("amplification", f"{self.amplification:,.2f}×{detail}"),
                ("imbalance", f"{self.imbalance:,.2f}× the mean (rank {rank} reads {most})"),
            ]
        if plan.index.objects:
            facts.append(("not counted", counted(len(plan.index.objects), "non-tensor item")))
        if plan.destinations.derived_ranks:
            derived = counted(plan.destinations.derived_ranks, "rank")
            facts.append(("derived", f"{derived} of the simulated job; see job.not_checked"))
        return facts


def _ratio(part: int, whole: int) -> float:
    return part / whole if whole else nan


def _needed(plans: list[TensorPlan]) -> int:
    return sum(int(plan.bytes_needed.sum()) for plan in plans)


def _read(plans: list[TensorPlan]) -> int:
    return sum(int(plan.bytes_read.sum()) for plan in plans)


def _costs(plans: list[TensorPlan]) -> tuple[str, str, str]:
    return plans[0].destination.placements, byte_size(_needed(plans)), byte_size(_read(plans))


def _by_placements(plan: Plan) -> Table:
    groups: dict[object, list[TensorPlan]] = {}
    for one in plan.tensors.values():
        groups.setdefault((one.destination.placements, one.destination.mesh), []).append(one)
    largest = sorted(groups.values(), key=_read, reverse=True)[:_SHOWN_ROWS]
    rows = [(*_costs(plans), len(plans), plans[0].tensor.key) for plans in largest]
    columns = ("placements", "needed", "read", "tensors", "such as")
    return Table("By placements", columns, rows, len(groups) - len(rows))


def _most_wasteful(plan: Plan) -> Table:
    worst = sorted(plan.tensors.values(), key=lambda one: _needed([one]) - _read([one]))[:3]
    rows = [(one.tensor.key, *_costs([one])) for one in worst]
    return Table("Most bytes read in excess", ("key", "placements", "needed", "read"), rows)
