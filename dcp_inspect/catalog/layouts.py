"""Each tensor's mesh and placements, with an honest word on how they are known."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, islice
from math import prod
from typing import Literal

import numpy as np

from dcp_inspect.catalog import known_meshes
from dcp_inspect.catalog.layout_notes import candidate_note, whole_note, why_irregular, why_not_on
from dcp_inspect.errors import UsageError
from dcp_inspect.formats.index import UNKNOWN, Index
from dcp_inspect.geometry.candidates import (
    Candidate,
    Holdings,
    JobMesh,
    Observation,
    candidates_on,
    writer_holdings,
)
from dcp_inspect.geometry.grid import Shape
from dcp_inspect.geometry.inference import Survey, flattenings, observe
from dcp_inspect.geometry.mesh import MAX_RANKS, Mesh, MeshSpec
from dcp_inspect.wording import counted, quoted

Evidence = Literal["recorded", "declared", "inferred", "ambiguous", "irregular", "unsharded"]
_GUESSED = ("inferred", "ambiguous", "irregular")


@dataclass(frozen=True, eq=False)
class _Conclusion:
    """What is concluded from one observation. Tensors that look alike share it."""

    seen: Observation
    evidence: Evidence
    likeliest: Candidate | None
    search: Callable[[], Iterable[Candidate]]

    @cached_property
    def candidates(self) -> list[Candidate]:
        return list(_distinct(self.search()))


@dataclass(frozen=True, eq=False)
class TensorLayout:
    """One tensor's layout. Only `candidates` and a later candidate's details cost a search."""

    key: str
    _conclusion: _Conclusion
    _layouts: Layouts

    @property
    def shape(self) -> Shape:
        return self._conclusion.seen.shape

    @property
    def evidence(self) -> Evidence:
        return self._conclusion.evidence

    @property
    def candidates(self) -> list[tuple[Shape, tuple[str, ...]]]:
        return [candidate.pair for candidate in self._conclusion.candidates]

    @property
    def mesh(self) -> Mesh | None:
        return self.candidate_mesh(0)

    @property
    def mesh_shape(self) -> Shape | None:
        return self._conclusion.likeliest.pair[0] if self._conclusion.likeliest else None

    @property
    def placements(self) -> tuple[str, ...] | None:
        return self._conclusion.likeliest.pair[1] if self._conclusion.likeliest else None

    @property
    def grid(self) -> Shape | None:
        return self._conclusion.seen.grid.shape if self._conclusion.seen.grid else None

    @property
    def note(self) -> str:
        return self._layouts._note(self._conclusion)

    def candidate_mesh(self, number: int) -> Mesh | None:
        """With global ranks. Where several slices hold the tensor, the first of them."""
        candidate = self._candidate(number)
        return candidate.mesh if candidate else None

    def holdings(self, number: int = 0) -> Holdings:
        """Which ranks hold which box under a candidate. With none, just the writers."""
        candidate = self._candidate(number)
        return candidate.holdings() if candidate else writer_holdings(self._conclusion.seen)

    def _candidate(self, number: int) -> Candidate | None:
        if number == 0:
            return self._conclusion.likeliest
        candidates = self._conclusion.candidates
        if not -len(candidates) <= number < len(candidates):
            raise UsageError(
                f"{quoted(self.key)} has {counted(len(candidates), 'candidate')}, so there is no "
                f"candidate {number}. They are counted from 0."
            )
        return candidates[number]


class Layouts(Mapping[str, TensorLayout]):
    """The layout of every tensor, and the mesh of the job as a whole."""

    def __init__(self, index: Index, declared: Mesh | None) -> None:
        self._index = index
        self._seen = _observations(index)
        self._survey = Survey(self._seen, _world_size(index, self._seen.values()))
        self._conclusions: dict[Observation, _Conclusion] = {}
        self._recorded, self._record_problem = known_meshes.confirmed_records(index, self._seen)
        self._declared: JobMesh | None = None
        if declared is not None:
            self._declared = known_meshes.declared_job(declared, index, self._survey)
            self._require_some_fit(self._declared)

    def __getitem__(self, key: str) -> TensorLayout:
        self._index.tensor(key)
        if recorded := self._recorded.get(key):
            conclusion = _Conclusion(recorded.seen, "recorded", recorded, lambda: [recorded])
            return TensorLayout(key, conclusion, self)
        return TensorLayout(key, self._find(self._seen[key]), self)

    def __contains__(self, key: object) -> bool:
        return key in self._seen

    def __iter__(self) -> Iterator[str]:
        return iter(self._seen)

    def __len__(self) -> int:
        return len(self._seen)

    @cached_property
    def evidence(self) -> Evidence:
        if self._recorded_job or self._declared:
            return "recorded" if self._recorded_job else "declared"
        if not self._survey.sharded:
            return "unsharded"
        if 2 * self._tally["irregular"] > self._survey.sharded.total():
            return "irregular"
        return "ambiguous" if len(list(islice(self._survey.best_meshes(), 2))) > 1 else "inferred"

    @property
    def mesh(self) -> Mesh | None:
        return self._job.mesh if self._job else None

    @cached_property
    def meshes(self) -> list[Mesh]:
        """Every mesh that explains as much as the likeliest does, which comes first."""
        if self.evidence == "ambiguous":
            return [job.mesh for job in self._survey.best_meshes()]
        return [self._job.mesh] if self._job else []

    def describe(self) -> str:
        """One line for a summary."""
        return "; ".join([self._headline(), *self._caveats()])

    @cached_property
    def _recorded_job(self) -> JobMesh | None:
        return known_meshes.whole_recorded_job(self._recorded.values(), self._survey.world_size)

    @cached_property
    def _job(self) -> JobMesh | None:
        if self._recorded_job or self._declared:
            return self._recorded_job or self._declared
        ranks_unknown = self.evidence == "unsharded" and self._index.world_size is None
        return None if ranks_unknown or self.evidence == "irregular" else self._survey.ranking[0]

    @cached_property
    def _tally(self) -> Counter[Evidence]:
        return Counter(layout.evidence for layout in self.values())

    @cached_property
    def _flattenings(self) -> list[JobMesh]:
        return flattenings(self._declared) if self._declared else []

    def _on_declared(self, seen: Observation) -> Iterator[Candidate]:
        """Flattened dimensions are a last resort, except in meshes that usually have them."""
        if self._declared is None:
            return
        job, fits = self._declared, seen.fits(self._declared)
        if not fits and len(job.shape) == 1 and self._survey.omits_empty:
            fits = seen.fits(job, omits_empty=True)
        yield from candidates_on(seen, job, fits)
        if not fits or len(job.shape) > 3 or "cp" in (job.mesh.names or ()):
            for flattened in self._flattenings:
                yield from candidates_on(seen, flattened, seen.fits(flattened))

    def _searched(self, seen: Observation) -> Iterator[Candidate]:
        job = self._recorded_job
        on_recorded = candidates_on(seen, job, seen.fits(job)) if job else ()
        return chain(on_recorded, self._survey.candidates(seen))

    def _find(self, seen: Observation) -> _Conclusion:
        if seen not in self._conclusions:
            self._conclusions[seen] = self._conclude(seen)
        return self._conclusions[seen]

    def _conclude(self, seen: Observation) -> _Conclusion:
        if declared := next(self._on_declared(seen), None):
            evidence: Evidence = "unsharded" if seen.is_whole else "declared"
            return _Conclusion(seen, evidence, declared, lambda: self._on_declared(seen))
        found = list(islice(_distinct(self._searched(seen)), 1 if seen.is_whole else 2))
        evidence = ("irregular", "inferred", "ambiguous")[len(found)]
        if seen.is_whole and seen.could_be_dtensor:
            evidence = "unsharded"
        return _Conclusion(seen, evidence, next(iter(found), None), lambda: self._searched(seen))

    def _require_some_fit(self, job: JobMesh) -> None:
        testable = {k: s for k, s in self._seen.items() if s.could_be_dtensor and not s.is_whole}
        if not testable or any(next(self._on_declared(seen), None) for seen in testable.values()):
            return
        key, seen = next(iter(testable.items()))
        likeliest = next(self._survey.candidates(seen), None)
        offer = f", which finds {likeliest.job.mesh}" if likeliest else ""
        raise UsageError(
            f"The mesh {job.mesh} fits none of the sharded tensors. For {quoted(key)}, "
            f"{why_not_on(seen, job)}. Correct the mesh, or leave mesh= out to infer it{offer}."
        )

    @property
    def _is_stitched(self) -> bool:
        """Whether the job's first dimension is our own, added to line up the known sub-meshes."""
        if job := self._recorded_job:
            return all(prod(one.pair[0]) < job.mesh.size for one in self._recorded.values())
        return self._declared is not None and self._declared.stacked

    def _headline(self) -> str:
        if self.evidence == "unsharded":
            return "none can be told: every tensor is stored whole"
        if self._job is None:
            return "none: no row-major mesh explains most of the sharded tensors"
        if self._is_stitched:
            mesh = self._job.mesh
            part = Mesh(mesh.ranks[0], mesh.names and mesh.names[1:])
            return f"{part} ({self.evidence}), on each of {mesh.shape[0]} groups of ranks"
        if self.evidence != "ambiguous":
            return f"{self._job.mesh} ({self.evidence})"
        other = next(islice(self._survey.best_meshes(), 1, None))
        return f"{self._job.mesh} (likeliest; the files also fit others, such as {other.mesh})"

    def _caveats(self) -> Iterator[str]:
        job = self._job
        if job and job.stage_axes and not job.mesh.names and not self._is_stitched:
            yield f"key names suggest {job.shape[0]} pipeline stages"
        if self._index.world_size is None and self._survey.sharded:
            yield "the writing ranks are unknown"
        if job and self._declared and job.mesh.size > (self._index.world_size or MAX_RANKS):
            yield f"only {counted(self._survey.world_size, 'rank')} left files"
        if job and (others := sum(self._is_elsewhere(layout, job) for layout in self.values())):
            yield f"{counted(others, 'tensor')} on other meshes"
        if self._tally["irregular"]:
            yield f"{counted(self._tally['irregular'], 'tensor')} irregular"
        if self._record_problem:
            yield self._record_problem

    def _is_elsewhere(self, layout: TensorLayout, job: JobMesh) -> bool:
        likeliest = layout._conclusion.likeliest
        return layout.evidence in _GUESSED and likeliest is not None and likeliest.job is not job

    def _note(self, conclusion: _Conclusion) -> str:
        seen, evidence = conclusion.seen, conclusion.evidence
        sentences = []
        if self._declared and evidence in _GUESSED and seen.could_be_dtensor:
            sentences.append(f"The declared mesh does not fit: {why_not_on(seen, self._declared)}.")
        if evidence == "unsharded":
            sentences.append(whole_note(seen, self._survey.world_size))
        elif conclusion.likeliest is None:
            sentences.append(why_irregular(seen, self._survey.ranking))
        else:
            sentences += candidate_note(conclusion.likeliest, evidence)
        return " ".join(sentences)


def infer_layouts(index: Index, mesh: MeshSpec | None = None) -> Layouts:
    """Raises UsageError if a declared mesh has the wrong ranks or fits no sharded tensor."""
    return Layouts(index, None if mesh is None else Mesh.parse(mesh))


def _observations(index: Index) -> dict[str, Observation]:
    writers = index.rank
    if writers.max(initial=0) >= MAX_RANKS:
        writers = np.full_like(writers, UNKNOWN)
    tensors = ((t.shape, t.chunks, writers[t.rows]) for t in index.tensors.values())
    observations = observe(tensors, deduplicated=index.dialect.deduplicated)
    if not index.dialect.repeats_replicas:
        # Here a repeated chunk is no replica: torch refuses to write one.
        repeating = {seen for seen in observations if seen.grid and seen.grid.has_repeats}
        gridless = {seen: replace(seen, grid=None) for seen in repeating}
        observations = [gridless.get(seen, seen) for seen in observations]
    return dict(zip(index.tensors, observations, strict=True))


def _world_size(index: Index, observations: Iterable[Observation]) -> int:
    if index.world_size is not None and index.world_size <= MAX_RANKS:
        return max(index.world_size, 1)
    return min(max((len(seen.chunks) for seen in observations), default=1) or 1, MAX_RANKS)


def _distinct(candidates: Iterable[Candidate]) -> Iterator[Candidate]:
    pairs = set()
    for candidate in candidates:
        if candidate.pair not in pairs:
            pairs.add(candidate.pair)
            yield candidate
