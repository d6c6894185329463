"""What each rank would read if the checkpoint were loaded onto another mesh."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from math import nan
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from dcp_inspect.display.frames import RANK, TEXT, make_frame, objects
from dcp_inspect.display.page import Note, Page, Paged, Table
from dcp_inspect.errors import MissingKeyError, UnsupportedError
from dcp_inspect.formats.dtypes import item_size
from dcp_inspect.formats.index import IN_SAFETENSORS, UNKNOWN, Index, TensorEntry
from dcp_inspect.geometry.boxes import Ints
from dcp_inspect.geometry.mesh import Mesh, MeshSpec
from dcp_inspect.geometry.placements import (
    Placements,
    PlacementsSpec,
    is_scattered,
    resolve_placements,
    shard_boxes,
)
from dcp_inspect.geometry.reads import ReadFinder, Reads, transfers
from dcp_inspect.hints import Axes, Figure
from dcp_inspect.keys.selecting import Keys, select
from dcp_inspect.progress import progress
from dcp_inspect.wording import byte_size, counted, quoted, some

_MAX_PLAN_ROWS = 100_000_000
COLUMNS = {
    "rank": RANK,
    "key": TEXT,
    "bytes_needed": "int64",
    "bytes_read": "int64",
    "reads": "int64",
    "chunk_bytes": "int64",
    "files": "object",
}
_TRAFFIC = {"saving_rank": RANK, "loading_rank": RANK, "bytes_read": "int64"}
_MAX_TRAFFIC_PAIRS = 2**25
_MAX_PLOTTED_RANKS = 128
_SHOWN_ROWS = 8


@dataclass(frozen=True, eq=False)
class TensorPlan:
    """Each array has one entry for each place in the loading mesh, in row-major order."""

    tensor: TensorEntry
    placements: Placements
    reads: Reads
    bytes_needed: Ints
    bytes_read: Ints
    chunk_bytes: Ints
    is_scattered: bool


class Traffic(NamedTuple):
    """Bytes read, by saving rank and loading rank. The last row is for unknown writers."""

    matrix: Ints
    steps: tuple[int, int]  # how many ranks a row and a column stand for


@dataclass(frozen=True, eq=False)
class Plan:
    index: Index
    mesh: Mesh
    tensors: Mapping[str, TensorPlan]

    def frame(self) -> pd.DataFrame:
        """A row for each rank and key, sorted by rank."""
        plans, ranks = self.tensors.values(), self.mesh.ranks.ravel()
        order = np.argsort(ranks)

        def column(parts: Iterator[NDArray[np.generic]], dtype: type = np.int64) -> object:
            table: NDArray[np.generic] = np.empty((len(ranks), len(plans)), dtype)
            for number, part in enumerate(parts):
                table[:, number] = part[order]
            return table.ravel()

        files = _FileLists(self.index)
        columns = {
            "rank": ranks[order].repeat(len(plans)),
            "key": np.tile(objects(self.tensors), len(ranks)),
            "bytes_needed": column(plan.bytes_needed for plan in plans),
            "bytes_read": column(plan.bytes_read for plan in plans),
            "reads": column(plan.reads.counts for plan in plans),
            "chunk_bytes": column(plan.chunk_bytes for plan in plans),
            "files": column(map(files.of, plans), object),
        }
        return make_frame(COLUMNS, columns)

    @cached_property
    def read_by_rank(self) -> Ints:
        zeros = np.zeros(self.mesh.size, np.int64)
        return sum((plan.bytes_read for plan in self.tensors.values()), zeros)

    @property
    def rank_counts(self) -> tuple[int, int]:
        """Of the saving job, as far as it wrote anything, and of the loading job."""
        return int(self.index.file_ranks.max(initial=UNKNOWN)) + 1, int(self.mesh.ranks.max()) + 1

    def traffic(self, max_side: int | None = None) -> Traffic:
        """With `max_side`, runs of ranks are summed so that neither side is longer."""
        savers, loaders = self.rank_counts
        steps = [max(1, -(-count // max_side)) if max_side else 1 for count in (savers, loaders)]
        matrix = np.zeros((-(-savers // steps[0]) + 1, -(-loaders // steps[1])), np.int64)
        traffic = Traffic(matrix, (steps[0], steps[1]))
        (_add_parts if self.index.dialect.loads_by_slices else _add_items)(traffic, self)
        return traffic

    def warnings(self) -> Iterator[str]:
        """Reasons why the real load would not go as the figures suggest."""
        index, plans = self.index, self.tensors
        if scattered := [key for key, plan in plans.items() if plan.is_scattered]:
            yield (
                f"The placements of {some(scattered, 3)} give some ranks elements that are not "
                "contiguous. torch reads one box for each all the same, and silently loads wrong "
                "data. A StridedShard needs later Shards of the same dimension, whose mesh sizes "
                "multiply to its split factor, and a length that they divide nearly evenly."
            )
        if holed := [key for key, plan in plans.items() if plan.reads.has_gaps]:
            yield f"No chunk covers parts of {some(holed, 3)}; torch leaves those unfilled."
        absent = np.array([*(name not in index.listing for name in index.file_names), True])
        if lost := [k for k, plan in plans.items() if absent[index.file[plan.tensor.rows]].any()]:
            yield f"Data for {some(lost, 3)} is missing, so the load would fail. Run check()."
        if index.dialect.metadata_per_rank:
            yield (
                "torch loads a rank-local checkpoint only onto the layout that saved it. These "
                "figures take the ranks' metadata as merged; export(format='dcp') can reshard it."
            )
        if any(IN_SAFETENSORS in transforms for transforms in index.transform_sets):
            yield (
                "torch's FileSystemReader cannot read tensors that were saved with "
                "SerializationFormat.SAFETENSORS. Convert them with export(format='dcp')."
            )


def plan_load(
    index: Index, mesh: MeshSpec, placements: PlacementsSpec, *, keys: Keys = None
) -> LoadPlan:
    parsed = Mesh.parse(mesh)
    chosen = select(list(index.tensors), keys)
    if len(chosen) * parsed.size > _MAX_PLAN_ROWS:
        raise UnsupportedError(
            f"A plan for {counted(len(chosen), 'tensor')} on {counted(parsed.size, 'rank')} is "
            f"past the limit of {_MAX_PLAN_ROWS:,} rows. Plan a part of the checkpoint, with keys=."
        )
    shapes = {key: tensor.shape for key, tensor in index.tensors.items()}
    resolved = resolve_placements(placements, shapes, parsed)
    planner, tensors = _Planner(index, parsed), {}
    with progress("Planning", len(chosen), "tensor") as advance:
        for key in chosen:
            tensors[key] = planner.plan(index.tensors[key], resolved[key])
            advance(1)
    plan = Plan(index, parsed, tensors)
    result = LoadPlan(plan.frame(), copy=False)
    object.__setattr__(result, "_plan", plan)
    return result


def _stored_lengths(index: Index, tensor: TensorEntry) -> Ints:
    return np.where(index.file[tensor.rows] == UNKNOWN, 0, index.file_length[tensor.rows])


def _add_parts(traffic: Traffic, plan: Plan) -> None:
    for one in plan.tensors.values():
        tensor, writers = one.tensor, plan.index.rank[one.tensor.rows]
        moved = transfers(tensor.shape, tensor.chunks, writers, plan.mesh, one.placements)
        cells = (moved.saving_ranks // traffic.steps[0], moved.loading_ranks // traffic.steps[1])
        np.add.at(traffic.matrix, cells, moved.parts.numel * item_size(tensor.dtype))


def _add_items(traffic: Traffic, plan: Plan) -> None:
    """Tensors with the same reads and writers are summed before any pair is looked at."""
    sources: dict[Reads, dict[bytes, tuple[Ints, Ints]]] = {}
    for one in plan.tensors.values():
        writers = plan.index.rank[one.tensor.rows] // traffic.steps[0]
        by_writers = sources.setdefault(one.reads, {})
        _, lengths = by_writers.setdefault(writers.tobytes(), (writers, np.zeros_like(writers)))
        lengths += _stored_lengths(plan.index, one.tensor)
    loaders = plan.mesh.ranks.ravel() // traffic.steps[1]
    for reads, by_writers in sources.items():
        by_group = np.zeros((len(reads.bounds) - 1, len(traffic.matrix)), np.int64)
        for writers, lengths in by_writers.values():
            np.add.at(by_group, (reads.groups, writers[reads.chunks]), lengths[reads.chunks])
        np.add.at(traffic.matrix.T, loaders, by_group[reads.group_of_box])


class _Planner:
    """Does the work once for tensors that are alike, as the layers of a model are."""

    def __init__(self, index: Index, mesh: Mesh) -> None:
        self._index, self._mesh = index, mesh
        self._finder = ReadFinder()
        self._shapes: dict[tuple[object, ...], tuple[Reads, Ints, Ints, bool]] = {}
        self._totals: dict[tuple[Reads, bytes], Ints] = {}

    def plan(self, tensor: TensorEntry, placements: Placements) -> TensorPlan:
        chunks, width = tensor.chunks, item_size(tensor.dtype)
        signature = (tensor.shape, width, placements, *chunks.signature)
        if signature not in self._shapes:
            wanted = shard_boxes(tensor.shape, self._mesh.shape, placements)
            reads = self._finder.find(tensor.shape, chunks, wanted)
            scattered = is_scattered(tensor.shape, self._mesh.shape, placements)
            whole = reads.total(chunks.numel * width)
            self._shapes[signature] = (reads, wanted.numel * width, whole, scattered)
        reads, needed, whole, scattered = self._shapes[signature]
        read = needed if self._index.dialect.loads_by_slices else self._stored_bytes(tensor, reads)
        return TensorPlan(tensor, placements, reads, needed, read, whole, scattered)

    def _stored_bytes(self, tensor: TensorEntry, reads: Reads) -> Ints:
        lengths = _stored_lengths(self._index, tensor)
        signature = (reads, lengths.tobytes())
        if signature not in self._totals:
            self._totals[signature] = reads.total(lengths)
        return self._totals[signature]


class _FileLists:
    """The names of the files that each rank touches, as tuples that rows share."""

    def __init__(self, index: Index) -> None:
        self._index = index
        self._columns: dict[tuple[Reads, bytes], NDArray[np.object_]] = {}
        self._tuples: dict[bytes, tuple[str, ...]] = {}

    def of(self, plan: TensorPlan) -> NDArray[np.object_]:
        reads, files = plan.reads, self._index.file[plan.tensor.rows]
        signature = (reads, files.tobytes())
        if signature not in self._columns:
            touched, bounds = files[reads.chunks], reads.bounds.tolist()
            by_group = objects(self._named(touched[a:b]) for a, b in pairwise(bounds))
            self._columns[signature] = by_group[reads.group_of_box]
        return self._columns[signature]

    def _named(self, files: Ints) -> tuple[str, ...]:
        signature = files.tobytes()
        if signature not in self._tuples:
            numbers = sorted(set(files.tolist()) - {UNKNOWN})
            self._tuples[signature] = tuple(self._index.file_names[number] for number in numbers)
        return self._tuples[signature]


class LoadPlan(pd.DataFrame):
    """What each rank would read: rank, key, bytes_needed, bytes_read, reads, chunk_bytes, files.

    Frames derived from it are plain DataFrames. Its own methods always describe the whole plan.

        ckpt.plan_load({"dp": 8}, ["Shard(0)"]).groupby("rank").bytes_read.sum()
    """

    __no_type_check__ = True  # `get_type_hints` fails on pandas' own class annotations
    _plan: Plan

    def summary(self) -> LoadSummary:
        """The totals: `bytes_needed`, `bytes_read`, `reads` and `warnings`.

        Also `amplification`, the bytes read over those needed, and `imbalance`, the busiest
        rank's bytes over the mean.
        """
        return LoadSummary(self._plan)

    def traffic(self) -> pd.DataFrame:
        """saving_rank, loading_rank and bytes_read, for each pair between which bytes move."""
        savers, loaders = self._plan.rank_counts
        if savers * loaders > _MAX_TRAFFIC_PAIRS:
            raise UnsupportedError(
                f"{savers:,} saving by {loaders:,} loading ranks is past the limit of "
                f"{_MAX_TRAFFIC_PAIRS:,} pairs. plot_traffic() groups ranks, and has no limit."
            )
        matrix = self._plan.traffic().matrix
        saving, loading = np.nonzero(matrix)
        columns = (np.where(saving == savers, UNKNOWN, saving), loading, matrix[saving, loading])
        return make_frame(_TRAFFIC, dict(zip(_TRAFFIC, columns, strict=True)))

    def plot_traffic(self, *, ax: Axes | None = None) -> Figure:
        """Draw the bytes that go from each saving rank's files to each loading rank.

        `ax` is the matplotlib axes to draw in. By default there is a new figure. Above 128 ranks,
        neighbouring ranks are summed.

            plan.plot_traffic().savefig("traffic.png")
        """
        from dcp_inspect.catalog.plots.load_plan import traffic_figure

        return traffic_figure(self._plan.traffic(_MAX_PLOTTED_RANKS), ax)

    def plot_layout(self, key: str) -> Figure:
        """Draw the saved chunks of the tensor `key` over the boxes that the loading ranks want.

        plan.plot_layout("model.embed.weight")
        """
        from dcp_inspect.catalog.plots.load_plan import layout_figure

        plan = self._plan
        writers = plan.index.rank[plan.index.tensor(key).rows]
        if key not in plan.tensors:
            raise MissingKeyError(
                f"{quoted(key)} is not in this plan, which has {some(plan.tensors)}. "
                "Plan again with other keys=."
            )
        return layout_figure(plan.tensors[key], writers, plan.mesh)

    def _page(self) -> Page:
        page = self.summary()._page()
        head = self.head(_SHOWN_ROWS).map(_abridged)
        rows = replace(Table.of("Rows", head), omitted=len(self) - len(head))
        return replace(page, parts=[*page.parts, rows])

    def __repr__(self) -> str:
        return self._page().text()

    def _repr_html_(self) -> str:
        return self._page().html()

    def __reduce_ex__(self, protocol: Any) -> Any:
        # The plan refers to the whole index, which a saved table should not drag along.
        return pd.DataFrame, (pd.DataFrame(self),)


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
        return tuple(self._plan.warnings())

    def _page(self) -> Page:
        plan, warnings = self._plan, self.warnings
        headline = (
            f"Loading {counted(len(plan.tensors), 'tensor')} onto "
            f"{counted(plan.mesh.size, 'rank')} reads "
            f"{byte_size(self.bytes_read)} for the {byte_size(self.bytes_needed)} needed"
        )
        notes = [Note("warning", warning, "warning") for warning in warnings]
        tables = [_by_placements(plan), _most_wasteful(plan)] if plan.tensors else []
        return Page(headline, "warning" if warnings else "plain", self._facts(), [*notes, *tables])

    def _facts(self) -> list[tuple[str, str]]:
        plan = self._plan
        facts = [("mesh", str(plan.mesh)), ("reads", f"{self.reads:,}")]
        if self.bytes_needed and self.bytes_read:
            whole = sum(int(one.chunk_bytes.sum()) for one in plan.tensors.values())
            cause = f"whole chunks alone make it {whole / self.bytes_needed:,.2f}×"
            detail = (
                f" ({cause}; the rest is item headers)" if whole < 0.99 * self.bytes_read else ""
            )
            busiest = int(plan.read_by_rank.argmax())
            rank, most = plan.mesh.ranks.flat[busiest], byte_size(plan.read_by_rank[busiest])
            facts += [
                ("amplification", f"{self.amplification:,.2f}×{detail}"),
                ("imbalance", f"{self.imbalance:,.2f}× the mean (rank {rank} reads {most})"),
            ]
        if plan.index.objects:
            facts.append(("not counted", counted(len(plan.index.objects), "non-tensor item")))
        return facts


def _abridged(value: object) -> object:
    """A rank can touch thousands of files."""
    return some(value, 1) if isinstance(value, tuple) else value


def _ratio(part: int, whole: int) -> float:
    return part / whole if whole else nan


def _needed(plans: list[TensorPlan]) -> int:
    return sum(int(plan.bytes_needed.sum()) for plan in plans)


def _read(plans: list[TensorPlan]) -> int:
    return sum(int(plan.bytes_read.sum()) for plan in plans)


def _costs(plans: list[TensorPlan]) -> tuple[str, str, str]:
    placements = ", ".join(map(str, plans[0].placements))
    return placements, byte_size(_needed(plans)), byte_size(_read(plans))


def _by_placements(plan: Plan) -> Table:
    groups: dict[object, list[TensorPlan]] = {}
    for one in plan.tensors.values():
        groups.setdefault(one.placements, []).append(one)
    largest = sorted(groups.values(), key=_read, reverse=True)[:_SHOWN_ROWS]
    rows = [(*_costs(plans), len(plans), plans[0].tensor.key) for plans in largest]
    columns = ("placements", "needed", "read", "tensors", "such as")
    return Table("By placements", columns, rows, len(groups) - len(rows))


def _most_wasteful(plan: Plan) -> Table:
    worst = sorted(plan.tensors.values(), key=lambda one: _needed([one]) - _read([one]))[:3]
    rows = [(one.tensor.key, *_costs([one])) for one in worst]
    return Table("Most bytes read in excess", ("key", "placements", "needed", "read"), rows)
