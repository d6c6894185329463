"""Each tensor's mesh and placements, with an honest word on how they are known."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property, partial
from itertools import chain, islice
from math import prod
from typing import Any

import numpy as np

from dcp_inspect import mention
from dcp_inspect.catalog.known_meshes import (
    confirmed_records,
    declared_job,
    job_with_stages,
    whole_recorded_job,
)
from dcp_inspect.catalog.layout import (
    Evidence,
    TensorLayout,
    candidate_note,
    mesh_offer,
    whole_note,
    why_irregular,
    why_not_on,
)
from dcp_inspect.catalog.megatron import megatron_layouts, megatron_trace
from dcp_inspect.errors import UsageError
from dcp_inspect.formats.index import UNKNOWN, Index
from dcp_inspect.geometry.boxes import Ints
from dcp_inspect.geometry.candidates import (
    Candidate,
    JobMesh,
    Observation,
    candidates_on,
    distinct,
)
from dcp_inspect.geometry.inference import MeshSearch, flattenings, observe
from dcp_inspect.geometry.mesh import MAX_RANKS, Mesh, MeshSpec
from dcp_inspect.geometry.stages import find_stages
from dcp_inspect.keys.roles import tensor_roles
from dcp_inspect.wording import counted, quoted

_EXPERT_NUMBER = re.compile(r"experts?[._](\d{1,9})[._]")
_GUESSED = ("inferred", "ambiguous", "irregular")
_SUPPORT = {
    "declared": "These placements on the declared mesh reproduce the chunks.",
    "inferred": (
        "Only this layout reproduces the chunks, among row-major meshes of up to three "
        "dimensions. A mesh with permuted ranks could look the same."
    ),
    "ambiguous": (
        "Several layouts reproduce the chunks; the first is the plainest that agrees with the "
        "other tensors."
    ),
}
_REGROUPED = "Other meshes that reproduce the chunks only group the same ranks differently."
_MAX_DOUBTED = 16


class Layouts(Mapping[str, TensorLayout]):
    """The layout of every tensor, and the mesh of the job as a whole."""

    def __init__(
        self,
        index: Index,
        declared: MeshSpec | None = None,
        roles: Mapping[str, str] | None = None,
        megatron_arguments: Mapping[str, Any] | None = None,
    ) -> None:
        """Raises UsageError if a declared mesh has the wrong ranks or fits no sharded tensor."""
        self._index, self._seen = index, _observations(index)
        known_mesh = index.attributes.get("job_mesh")  # only a simulated job states its own
        self._job_mesh = known_mesh if isinstance(known_mesh, Mesh) else None
        self._roles = roles = tensor_roles(index) if roles is None else roles
        world, by_megatron = _world_size(index, self._seen.values()), bool(megatron_trace(index))
        stages = find_stages(self._seen, roles, world, by_megatron)
        self._search = search = MeshSearch(self._seen, world, stages)
        self._known: dict[Observation | Candidate, TensorLayout] = {}
        self._recorded, self._record_problem = confirmed_records(index, self._seen)
        self._declared: JobMesh | None = None
        if declared is not None:
            self._declared = declared_job(Mesh.parse(declared), index, search)
            self._require_some_fit(self._declared)
        self._megatron = None
        if by_megatron and index.world_size and not self._recorded:
            arguments = megatron_arguments or {}
            self._megatron = megatron_layouts(search, roles, arguments, self._declared)
        self._settled = self._megatron.candidates if self._megatron else self._recorded

    def __getitem__(self, key: str) -> TensorLayout:
        if not (isinstance(key, str) and key in self._seen):
            self._index.tensor(key)
        source = self._settled.get(key) or self._seen[key]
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
        if self._megatron and self._megatron.is_recorded:
            return "recorded"
        if not self._search.sharded:
            return "unsharded"
        if self._megatron:
            return "inferred"
        sharded = [key for key, seen in self._seen.items() if not seen.is_whole]
        judged = [key for key in sharded if self._roles[key] == "model"] or sharded
        if 2 * sum(self[key].evidence == "irregular" for key in judged) > len(judged):
            return "irregular"
        return "ambiguous" if len(list(islice(self._search.best_meshes(), 2))) > 1 else "inferred"

    @cached_property
    def ambiguity_matters(self) -> bool:
        """Whether it is open who held most of the sharded tensors."""
        if self.evidence not in ("inferred", "ambiguous"):
            return False
        sharded = [layout for layout in self.values() if layout.evidence != "unsharded"]
        world = self._search.world_size
        doubted = Counter(
            layout
            for layout in sharded
            if layout.evidence == "ambiguous" and layout.seen.writer_count < world
        )
        commonest = (layout for layout, _ in doubted.most_common(_MAX_DOUBTED))
        return 2 * doubted.total() > len(sharded) and any(
            one.ambiguity_matters for one in commonest
        )

    @property
    def mesh(self) -> Mesh | None:
        return self.job.mesh if self.job else None

    def suggested_mesh(self) -> Mesh | None:
        """One that explains all tensors with its ranks permuted, where nothing else does."""
        is_open = self.evidence in _GUESSED and self._index.world_size and not self._settled
        return self._search.permuted_mesh if is_open else None

    @cached_property
    def parts_experts(self) -> bool:
        """Whether experts with keys of their own were written by different ranks."""
        numbered: dict[int, list[Ints]] = {}
        for key, seen in self._seen.items():
            if "expert" in key and (found := _EXPERT_NUMBER.search(key)):
                numbered.setdefault(int(found[1]), []).append(seen.known_writers)
        if len(numbered) < 2:
            return False
        chunks = [np.concatenate(numbered[number]) for number in (min(numbered), max(numbered))]
        first, last = (set(writers.tolist()) for writers in chunks)
        # Deduplication would have spread a replicated expert's chunks over many ranks.
        return 0 < 2 * len(first) <= len(chunks[0]) and first.isdisjoint(last)

    def describe(self) -> str:
        """One line for a summary."""
        return "; ".join([self._headline(), *self._caveats()])

    @cached_property
    def _recorded_job(self) -> JobMesh | None:
        if self._job_mesh is not None:
            return job_with_stages(self._job_mesh, self._recorded.values())
        return whole_recorded_job(self._recorded.values(), self._search.world_size)

    @cached_property
    def job(self) -> JobMesh | None:
        if self._recorded_job or self._declared:
            return self._recorded_job or self._declared
        if self._megatron:
            return self._megatron.job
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
        yield from candidates_on(seen, job, self._search.usual_first(fits, job))
        if not fits or len(job.shape) > 3 or "cp" in (job.mesh.names or ()):
            for flattened in self._flattenings:
                yield from candidates_on(seen, flattened, seen.fits(flattened))

    def _searched(self, seen: Observation) -> Iterator[Candidate]:
        job = self._recorded_job
        on_recorded = candidates_on(seen, job, seen.fits(job)) if job else ()
        searched = self._search.candidates(seen)
        if seen in self._own_experts:
            # Ranks that hold other experts look like replicas of this one.
            first = sorted(islice(searched, 4), key=lambda candidate: candidate.copies.size)
            searched = chain(first, searched)
        return chain(on_recorded, searched)

    @cached_property
    def _own_experts(self) -> set[Observation]:
        keys = self._seen.items() if self.parts_experts else ()
        return {seen for key, seen in keys if _EXPERT_NUMBER.search(key)}

    def _conclude(self, source: Observation | Candidate) -> TensorLayout:
        evidence: Evidence
        search: Callable[[], Iterable[Candidate]]
        if isinstance(source, Candidate):
            seen, found, search = source.seen, [source], partial(list, [source])
            evidence = self.evidence if self._megatron else "recorded"
        elif found := list(islice(self._on_declared(seen := source), 1)):
            evidence, search = "declared", partial(self._on_declared, seen)
        else:
            search = partial(self._searched, seen)
            found = list(islice(distinct(search()), 1 if seen.is_whole else 2))
            evidence = ("irregular", "inferred", "ambiguous")[len(found)]
        if seen.is_whole and (self._megatron or isinstance(source, Observation)):
            evidence = "unsharded"
        likeliest = next(iter(found), None)
        return TensorLayout(seen, evidence, likeliest, search, self._note, self.suggested_mesh)

    def _require_some_fit(self, job: JobMesh) -> None:
        testable = {k: s for k, s in self._seen.items() if s.could_be_dtensor and not s.is_whole}
        if not testable or any(next(self._on_declared(seen), None) for seen in testable.values()):
            return
        key, seen = next(iter(testable.items()))
        likeliest = next(self._search.candidates(seen), None)
        offer = f", which finds {likeliest.job.mesh}" if likeliest else ""
        raise UsageError(
            f"The mesh {job.mesh} fits none of the sharded tensors. For {quoted(key)}, "
            f"{why_not_on(seen, job)}. Correct the mesh, or leave "
            f"{mention.option('mesh', of='open')} out to infer it{offer}."
        )

    @property
    def _is_stitched(self) -> bool:
        """Whether the job's first dimension is our own, added to line up the known sub-meshes."""
        if self._job_mesh is not None:
            return False
        if job := self._recorded_job:
            return all(prod(one.pair[0]) < job.mesh.size for one in self._recorded.values())
        return self._declared is not None and self._declared.stacked

    def _headline(self) -> str:
        if self.evidence == "unsharded":
            return "none can be told: every tensor is stored whole"
        if self.job is None:
            return "none: no row-major mesh explains most of the sharded tensors"
        if self._is_stitched:
            mesh = self.job.mesh
            part = Mesh(mesh.ranks[0], mesh.names and mesh.names[1:])
            return f"{part} ({self.evidence}), on each of {mesh.shape[0]} groups of ranks"
        if self.ambiguity_matters:
            return (
                f"{self.job.mesh} (likeliest, but ambiguous: a rank that wrote no part of a tensor "
                "may or may not have held one)"
            )
        return f"{self.job.mesh} ({'inferred' if self.evidence == 'ambiguous' else self.evidence})"

    def _caveats(self) -> Iterator[str]:
        job = self.job
        if job and job.stage_axes and not job.mesh.names and not self._is_stitched:
            yield f"key names suggest {job.shape[job.stage_axes[0]]} pipeline stages"
        if self._megatron and self._megatron.contradicted:
            yield "the sizes in Megatron's saved arguments do not fit the chunks"
        if self._index.world_size is None and self._search.sharded:
            yield "the writing ranks are unknown"
        if job and self._declared and job.mesh.size > (self._index.world_size or MAX_RANKS):
            yield f"only {counted(self._search.world_size, 'rank')} left files"
        if job and (others := sum(self._is_elsewhere(layout, job) for layout in self.values())):
            yield f"{counted(others, 'tensor')} on other meshes"
        if self._tally["irregular"]:
            yield f"{counted(self._tally['irregular'], 'tensor')} irregular"
        if mesh := self.suggested_mesh():
            yield mesh_offer(mesh)
        if self._record_problem:
            yield self._record_problem

    def _is_elsewhere(self, layout: TensorLayout, job: JobMesh) -> bool:
        likeliest = layout.likeliest
        if layout.evidence not in _GUESSED or likeliest is None:
            return False
        return likeliest.job is not job and not self._megatron

    def _note(self, layout: TensorLayout) -> str:
        seen, evidence = layout.seen, layout.evidence
        sentences = []
        if self._declared and evidence in _GUESSED and seen.could_be_dtensor:
            sentences.append(f"The declared mesh does not fit: {why_not_on(seen, self._declared)}.")
        if evidence == "unsharded":
            sentences.append(whole_note(seen, self._search.world_size))
        elif layout.likeliest is None and (sharding := self._index.dialect.sharding):
            sentences.append(f"No mesh describes how it was saved ({sharding}).")
        elif layout.likeliest is None:
            sentences.append(why_irregular(seen, self._search.ranking))
        elif evidence == "recorded" and not self._megatron:
            sentences.append("The save recorded this layout, and it reproduces the chunks.")
        else:
            sentences += candidate_note(layout.likeliest, self._support(layout))
        if evidence != "unsharded" and (mesh := self.suggested_mesh()):
            sentences.append(f"In this checkpoint, {mesh_offer(mesh)}.")
        return " ".join(sentences)

    def _support(self, layout: TensorLayout) -> str:
        dealt = layout.likeliest and layout.likeliest.job.dealt_axes is not None
        if not (dealt and self._megatron and not self._declared):
            is_regrouped = layout.evidence != layout.shown_evidence
            if is_regrouped:
                return _REGROUPED
            if layout.evidence == "ambiguous":
                return (
                    f"{_SUPPORT['ambiguous']} Pass {mention.option('mesh', of='open')} if you "
                    "know the mesh."
                )
            return _SUPPORT[layout.evidence]
        fits = f"In Megatron's order of ranks, {self._megatron.job.mesh} reproduces the chunks."
        if self._megatron.is_recorded:
            return f"{fits} The job's arguments in common.pt record these sizes."
        if given := [name for name in ("pp", "tp") if name in self._megatron.recorded]:
            return f"{fits} common.pt records {given[0]}, and the rest is inferred."
        return fits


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
