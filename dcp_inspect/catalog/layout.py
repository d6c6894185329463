"""One tensor's layout, and the sentences that say how it is known or why a mesh does not fit.

`layouts.py` concludes a `TensorLayout` for each tensor. `Layout` is the view of it that
`ckpt.layout(key)` returns.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from math import prod
from numbers import Integral
from typing import Any, Literal

import numpy as np

from dcp_inspect import mention
from dcp_inspect.display.frames import RANK, make_frame, shared_tuples
from dcp_inspect.display.page import MAX_ROWS, Note, Page, Paged, Table, Tone
from dcp_inspect.errors import UsageError
from dcp_inspect.geometry.boxes import coverage
from dcp_inspect.geometry.candidates import (
    Candidate,
    HeldBoxes,
    JobMesh,
    Observation,
    distinct,
    written_boxes,
)
from dcp_inspect.geometry.grid import Grid, Shape
from dcp_inspect.geometry.mesh import Mesh
from dcp_inspect.geometry.placements import shard_boxes
from dcp_inspect.hints import DataFrame
from dcp_inspect.wording import counted, number_runs, rank_list, region, shape_text

Evidence = Literal["recorded", "declared", "inferred", "ambiguous", "irregular", "unsharded"]
_HOLDERS = {"rank": RANK, "offsets": "object", "sizes": "object", "wrote": "bool"}
_MAX_CANDIDATES = 12
_MAX_COMPARED = 24
_MAX_SPELLED_RANKS = 32


@dataclass(frozen=True, eq=False)
class TensorLayout:
    """What is concluded from one observation. Tensors that look alike share it."""

    observation: Observation
    evidence: Evidence
    likeliest: Candidate | None
    # These are functions because they are costly, and most callers need none of them.
    search: Callable[[], Iterable[Candidate]]  # all candidates, likeliest first
    explain: Callable[[TensorLayout], str]  # the note
    suggest: Callable[[], Mesh | None]  # a mesh with permuted ranks that explains all tensors

    @cached_property
    def ambiguity_matters(self) -> bool:
        """Whether the candidates differ in who held what, and not only in how they group ranks."""
        observation, likeliest = self.observation, self.likeliest
        if self.evidence != "ambiguous" or likeliest is None or observation.every_holder_wrote:
            return False
        if len(observation.known_writers) < len(observation.writers):
            return True
        # If every axis shards, a rank that wrote nothing had an empty shard, and hides no replica.
        every_axis_shards = all(placement.dim is not None for placement in likeliest.job_placements)
        if every_axis_shards or observation.writer_count == likeliest.job.mesh.size:
            return False
        others = islice(distinct(self.search()), 1, _MAX_COMPARED)
        held = likeliest.holder_signature()
        return any(other.holder_signature() != held for other in others)

    @cached_property
    def _distinct_candidates(self) -> list[Candidate]:
        return list(distinct(self.search()))

    @property
    def candidates(self) -> list[tuple[Shape, tuple[str, ...]]]:
        return [candidate.pair for candidate in self._distinct_candidates]

    @property
    def pair(self) -> tuple[Shape | None, tuple[str, ...] | None]:
        """The likeliest mesh shape and placements, which cost no search."""
        return self.likeliest.pair if self.likeliest else (None, None)

    @property
    def grid(self) -> Shape | None:
        return self.observation.grid.shape if self.observation.grid else None

    @property
    def note(self) -> str:
        return self.explain(self)

    def candidate(self, number: int) -> Candidate | None:
        if not isinstance(number, Integral):
            raise UsageError("`candidate` is a position in layout(key).candidates, counted from 0.")
        if number == 0:
            return self.likeliest  # which needs no search
        count = len(self._distinct_candidates)
        if not -count <= number < count:
            raise UsageError(
                f"The tensor has {counted(count, 'candidate')}, so there "
                f"is no candidate {number}. They are counted from 0."
            )
        return self._distinct_candidates[number]

    def held_boxes(self, number: int = 0) -> HeldBoxes:
        """Which ranks hold which box under a candidate. With none, just the writers."""
        candidate = self.candidate(number)
        return candidate.held_boxes() if candidate else written_boxes(self.observation)


class Layout(Paged):
    """How one tensor was spread over ranks, and how well that is known.

    mesh_shape, placements = ckpt.layout("model.embed.weight").candidates[0]
    """

    def __init__(self, key: str, record: TensorLayout) -> None:
        self.key, self._record = key, record

    @property
    def evidence(self) -> Evidence:
        """`recorded`, `declared`, `inferred`, `ambiguous`, `irregular` or `unsharded`."""
        return self._record.evidence

    @property
    def candidates(self) -> list[tuple[tuple[int, ...], tuple[str, ...]]]:
        """Each (mesh shape, placements) that reproduces the stored chunks, likeliest first."""
        return self._record.candidates

    @property
    def ambiguity_matters(self) -> bool:
        """Whether the candidates disagree about who held what, or how many ranks there were.

        False where they only group the same ranks differently, as 8 and 2×4 do.
        """
        return self._record.ambiguity_matters

    @property
    def suggested_mesh(self) -> list[Any] | None:
        """Ranks for `open(mesh=...)`, where all tensors fit a mesh only with its ranks permuted."""
        mesh = self._record.suggest()
        return mesh.ranks.tolist() if mesh else None

    @property
    def note(self) -> str:
        """What is known about this layout, and what is not."""
        return self._record.note

    def holders(self, candidate: int = 0) -> DataFrame:
        """Which ranks hold which box under a candidate: rank, offsets, sizes, wrote.

        `candidate` is a position in `candidates`. Rows with `wrote` are facts. The others are
        replicas that the candidate implies. A rank has a row for each stored chunk of its part.

            ckpt.layout(key).holders().query("rank == 3")
        """
        held = self._record.held_boxes(candidate)
        columns = {
            "rank": held.ranks.copy(),
            "offsets": shared_tuples([held.boxes.offsets]),
            "sizes": shared_tuples([held.boxes.sizes]),
            "wrote": held.wrote,
        }
        return make_frame(_HOLDERS, columns)

    def _page(self) -> Page:
        record = self._record
        facts = [("shape", shape_text(record.observation.shape))]
        if record.likeliest:
            _, placements = record.likeliest.pair
            facts += [("mesh", str(record.likeliest.mesh)), ("placements", ", ".join(placements))]
        parts: list[Table | Note] = [
            Note(self.evidence, self.note),
            _box_table(record.held_boxes()),
        ]
        candidates = self.candidates
        if len(candidates) > 1:
            rows = [(shape_text(shape), ", ".join(p)) for shape, p in candidates[:_MAX_CANDIDATES]]
            omitted = len(candidates) - len(rows)
            parts.append(Table("Candidates", ("mesh", "placements"), rows, omitted, folded=True))
        tone: Tone = "warning" if self.evidence == "irregular" else "plain"
        return Page(f"Layout of {self.key}", tone, facts, parts)


def _box_table(held: HeldBoxes) -> Table:
    by_box: dict[tuple[tuple[int, ...], tuple[int, ...]], tuple[list[int], list[int]]] = {}
    for box, rank, wrote in zip(held.boxes, held.ranks.tolist(), held.wrote.tolist(), strict=True):
        writers, replicas = by_box.setdefault(box, ([], []))
        if rank < 0:
            continue
        if wrote:
            writers.append(rank)
        else:
            replicas.append(rank)
    rows = []
    for box in sorted(by_box)[:MAX_ROWS]:
        writers, replicas = by_box[box]
        rows.append((region(*box), number_runs(writers) or None, number_runs(replicas) or None))
    return Table(
        "Boxes", ("box", "written by", "presumably held by"), rows, len(by_box) - len(rows)
    )


def whole_note(observation: Observation, world_size: int) -> str:
    """What can be said of a tensor that is stored whole."""
    writers = observation.known_writers.tolist()
    if observation.some_wrote_several:
        return f"Rank {writers[0]} wrote all of it, in {counted(len(writers), 'chunk')}."
    if not writers:
        return "It is stored whole. If it was merged from shards, no trace of them is left."
    if world_size == 1:
        return "It is stored whole, and there is no trace of a second rank."
    if observation.every_holder_wrote:
        return (
            f"It is stored whole, by {rank_list(writers)}. In a rank-local save all holders write."
        )
    return (
        f"It is stored whole, by {rank_list(writers)}. A tensor that all ranks replicate and one "
        "that a single rank owns look alike."
    )


def candidate_note(likeliest: Candidate, support: str) -> Iterator[str]:
    """`support`, then sentences on how sure it is which rank held what."""
    yield support
    observation, job_size = likeliest.observation, likeliest.job.mesh.size
    if observation.some_wrote_several:
        yield "Chunks that one rank held are taken together."
    if len(observation.known_writers) < len(observation.writers):
        yield "Not every chunk's writer is known, so which rank held which box is a guess."
    elif observation.every_holder_wrote or observation.writer_count == job_size:
        yield "Which rank held which box is certain, since each wrote its own."
    else:
        yield "Only the writers are certain: a rank whose box another wrote leaves no trace."
    if likeliest.slice_ranks.size < job_size:
        yield f"It seems to live on {rank_list(likeliest.slice_ranks.ravel().tolist())} alone."


def mesh_offer(mesh: Mesh) -> str:
    """A clause that offers the user a mesh with permuted ranks."""
    if mesh.size <= _MAX_SPELLED_RANKS:
        offer = mention.option("mesh", mesh.ranks.tolist(), of="open")
    else:
        offer = "mesh=layout(key).suggested_mesh"
    return f"all tensors fit a mesh of {mesh} with permuted ranks: pass {offer}"


def why_irregular(observation: Observation, jobs: Sequence[JobMesh]) -> str:
    """For a tensor that fits none of `jobs`, which are all the row-major meshes."""
    grid = observation.grid
    if grid is None or not observation.could_be_dtensor:
        return _why_no_dtensor(observation)
    if grid.is_whole:
        return "It is stored whole, by ranks that form no slice of a mesh."
    if not any(grid.arrangements(job.shape) for job in jobs):
        return (
            f"Its chunks form {_grid_text(grid)}, but DTensor does not cut a tensor of this shape "
            f"that way on any mesh of {counted(jobs[0].mesh.size, 'rank')} that was tried."
        )
    return (
        f"Its chunks form {_grid_text(grid)}, as a DTensor's would, but their writers follow no "
        "row-major mesh. If its ranks were permuted, pass them as "
        f"{mention.option('mesh', of='open')}."
    )


def why_not_on(observation: Observation, job: JobMesh) -> str:
    """A clause that says why a tensor does not fit one mesh."""
    if observation.grid is None or not observation.could_be_dtensor:
        return "it is not laid out as a DTensor"
    arrangements = observation.grid.arrangements(job.shape)
    if arrangements:
        placements = arrangements[0].placements
        boxes = shard_boxes(observation.shape, job.shape, placements)
        held = boxes[job.positions(observation.known_writers)]
        written = observation.chunks[observation.known]
        moved = (held.offsets != written.offsets) & (held.sizes > 0)
        wrong_rows = np.flatnonzero((moved | (held.sizes != written.sizes)).any(axis=1))
        if len(wrong_rows):
            row = wrong_rows[0]
            rank = observation.known_writers[row]
            return (
                f"[{', '.join(map(str, placements))}] gives the right chunks, but rank "
                f"{rank} wrote {region(*written.box(row))} and would hold "
                f"{region(*held.box(row))}; the order of the dimensions or of the ranks may differ"
            )
    return (
        f"its chunks form {_grid_text(observation.grid)}, and no placements on that mesh cut the "
        f"shape {observation.shape} at the same offsets"
    )


def _why_no_dtensor(observation: Observation) -> str:
    if len(observation.chunks) == 0:
        return "It has no chunks."
    if observation.grid is not None:
        counts = np.bincount(observation.known_writers)
        return (
            f"Its chunks form {_grid_text(observation.grid)}, but rank {counts.argmax()} wrote "
            f"{counts.max()} of them, and no placements give the ranks those parts. "
            "LocalShardsWrapper, ShardedTensor and Megatron's distributed optimizer save like this."
        )
    if not _tiles(observation):
        return (
            f"Its chunks leave gaps, overlap or pass its bounds; {mention.call('check')} says "
            "where."
        )
    return (
        "Its chunks cover it but form no grid, which a ShardedTensor allows and DTensor does not."
    )


def _tiles(observation: Observation) -> bool:
    chunks = observation.chunks
    if chunks.ndim != len(observation.shape):
        return False
    if (
        (chunks.offsets < 0).any()
        or (chunks.sizes < 0).any()
        or (chunks.ends > observation.shape).any()
    ):
        return False
    if observation.every_holder_wrote:
        chunks = chunks[chunks.distinct()]
    gaps, overlaps = coverage(chunks, [0] * chunks.ndim, observation.shape)
    return len(gaps) == 0 and len(overlaps) == 0


def _grid_text(grid: Grid) -> str:
    if len(grid.shape) > 1:
        return f"a {shape_text(grid.shape)} grid"
    return counted(prod(grid.shape), "piece")
