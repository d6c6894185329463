"""Each tensor's mesh and placements, with an honest word on how they are known."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property, partial
from itertools import chain, islice
from math import prod

import numpy as np

from dcp_inspect.catalog.known_meshes import confirmed_records, declared_job, whole_recorded_job
from dcp_inspect.catalog.layout import (
    Evidence,
    TensorLayout,
    candidate_note,
    whole_note,
    why_irregular,
    why_not_on,
)
from dcp_inspect.errors import UsageError
from dcp_inspect.formats.index import UNKNOWN, Index
from dcp_inspect.geometry.candidates import (
    Candidate,
    JobMesh,
    Observation,
    candidates_on,
    distinct,
)
from dcp_inspect.geometry.inference import MeshSearch, flattenings, observe
from dcp_inspect.geometry.mesh import MAX_RANKS, Mesh, MeshSpec
from dcp_inspect.wording import counted, quoted

_GUESSED = ("inferred", "ambiguous", "irregular")


class Layouts(Mapping[str, TensorLayout]):
    """The layout of every tensor, and the mesh of the job as a whole."""

    def __init__(self, index: Index, declared: MeshSpec | None = None) -> None:
        """Raises UsageError if a declared mesh has the wrong ranks or fits no sharded tensor."""
        self._index = index
        self._seen = _observations(index)
        self._search = MeshSearch(self._seen, _world_size(index, self._seen.values()))
        self._known: dict[Observation | Candidate, TensorLayout] = {}
        self._recorded, self._record_problem = confirmed_records(index, self._seen)
        self._declared: JobMesh | None = None
        if declared is not None:
            self._declared = declared_job(Mesh.parse(declared), index, self._search)
            self._require_some_fit(self._declared)

    def __getitem__(self, key: str) -> TensorLayout:
        self._index.tensor(key)
        source = self._recorded.get(key) or self._seen[key]
        if source not in self._known:
            self._known[source] = self._conclude(source)
        return self._known[source]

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
        if not self._search.sharded:
            return "unsharded"
        if 2 * self._tally["irregular"] > self._search.sharded.total():
            return "irregular"
        return "ambiguous" if len(list(islice(self._search.best_meshes(), 2))) > 1 else "inferred"

    @property
    def mesh(self) -> Mesh | None:
        return self._job.mesh if self._job else None

    def describe(self) -> str:
        """One line for a summary."""
        return "; ".join([self._headline(), *self._caveats()])

    @cached_property
    def _recorded_job(self) -> JobMesh | None:
        return whole_recorded_job(self._recorded.values(), self._search.world_size)

    @cached_property
    def _job(self) -> JobMesh | None:
        if self._recorded_job or self._declared:
            return self._recorded_job or self._declared
        ranks_unknown = self.evidence == "unsharded" and self._index.world_size is None
        return None if ranks_unknown or self.evidence == "irregular" else self._search.ranking[0]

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
        if not fits and len(job.shape) == 1 and self._search.omits_empty:
            fits = seen.fits(job, omits_empty=True)
        yield from candidates_on(seen, job, fits)
        if not fits or len(job.shape) > 3 or "cp" in (job.mesh.names or ()):
            for flattened in self._flattenings:
                yield from candidates_on(seen, flattened, seen.fits(flattened))

    def _searched(self, seen: Observation) -> Iterator[Candidate]:
        job = self._recorded_job
        on_recorded = candidates_on(seen, job, seen.fits(job)) if job else ()
        return chain(on_recorded, self._search.candidates(seen))

    def _conclude(self, seen: Observation | Candidate) -> TensorLayout:
        if isinstance(seen, Candidate):
            return TensorLayout(seen.seen, "recorded", seen, partial(list, [seen]), self._note)
        if declared := next(self._on_declared(seen), None):
            evidence: Evidence = "unsharded" if seen.is_whole else "declared"
            return TensorLayout(
                seen, evidence, declared, partial(self._on_declared, seen), self._note
            )
        found = list(islice(distinct(self._searched(seen)), 1 if seen.is_whole else 2))
        evidence = ("irregular", "inferred", "ambiguous")[len(found)]
        if seen.is_whole and seen.could_be_dtensor:
            evidence = "unsharded"
        search = partial(self._searched, seen)
        return TensorLayout(seen, evidence, next(iter(found), None), search, self._note)

    def _require_some_fit(self, job: JobMesh) -> None:
        testable = {k: s for k, s in self._seen.items() if s.could_be_dtensor and not s.is_whole}
        if not testable or any(next(self._on_declared(seen), None) for seen in testable.values()):
            return
        key, seen = next(iter(testable.items()))
        likeliest = next(self._search.candidates(seen), None)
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
        other = next(islice(self._search.best_meshes(), 1, None))
        return f"{self._job.mesh} (likeliest; the files also fit others, such as {other.mesh})"

    def _caveats(self) -> Iterator[str]:
        job = self._job
        if job and job.stage_axes and not job.mesh.names and not self._is_stitched:
            yield f"key names suggest {job.shape[0]} pipeline stages"
        if self._index.world_size is None and self._search.sharded:
            yield "the writing ranks are unknown"
        if job and self._declared and job.mesh.size > (self._index.world_size or MAX_RANKS):
            yield f"only {counted(self._search.world_size, 'rank')} left files"
        if job and (others := sum(self._is_elsewhere(layout, job) for layout in self.values())):
            yield f"{counted(others, 'tensor')} on other meshes"
        if self._tally["irregular"]:
            yield f"{counted(self._tally['irregular'], 'tensor')} irregular"
        if self._record_problem:
            yield self._record_problem

    def _is_elsewhere(self, layout: TensorLayout, job: JobMesh) -> bool:
        likeliest = layout.likeliest
        return layout.evidence in _GUESSED and likeliest is not None and likeliest.job is not job

    def _note(self, layout: TensorLayout) -> str:
        seen, evidence = layout.seen, layout.evidence
        sentences = []
        if self._declared and evidence in _GUESSED and seen.could_be_dtensor:
            sentences.append(f"The declared mesh does not fit: {why_not_on(seen, self._declared)}.")
        if evidence == "unsharded":
            sentences.append(whole_note(seen, self._search.world_size))
        elif layout.likeliest is None:
            sentences.append(why_irregular(seen, self._search.ranking))
        else:
            sentences += candidate_note(layout.likeliest, evidence)
        return " ".join(sentences)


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
