"""Concludes each tensor's mesh and placements, and the job's mesh, and says how they are known.

Evidence is tried in this order: what the save recorded, Megatron's fixed order of ranks, the
mesh that the user declared, and a search through all row-major meshes. `Inventory` makes the
`Layouts`, which the frames, the summary and the plots then ask. `geometry/inference.py` says what
an observation, a job and a candidate are.
"""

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
_EVIDENCE_BY_CANDIDATES: dict[int, Evidence] = {0: "irregular", 1: "inferred", 2: "ambiguous"}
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
        self._index = index
        self._observations = _observe_tensors(index)
        known_mesh = index.attributes.get("job_mesh")  # only a simulated job states its own
        self._job_mesh = known_mesh if isinstance(known_mesh, Mesh) else None
        self._roles = roles = tensor_roles(index) if roles is None else roles
        world = _world_size(index, self._observations.values())
        by_megatron = bool(megatron_trace(index))
        stages = find_stages(self._observations, roles, world, by_megatron)
        self._search = search = MeshSearch(self._observations, world, stages)
        self._conclusions: dict[Observation | Candidate, TensorLayout] = {}
        self._recorded, self._record_problem = confirmed_records(index, self._observations)
        self._declared: JobMesh | None = None
        if declared is not None:
            self._declared = declared_job(Mesh.parse(declared), index, search)
            self._require_some_fit(self._declared)
        self._megatron = None
        if by_megatron and index.world_size and not self._recorded:
            arguments = megatron_arguments or {}
            self._megatron = megatron_layouts(search, roles, arguments, self._declared)
        # The candidates that need no search.
        self._settled = self._megatron.candidates if self._megatron else self._recorded

    def __getitem__(self, key: str) -> TensorLayout:
        if not (isinstance(key, str) and key in self._observations):
            self._index.tensor(key)  # raises the error that suggests similar keys
        basis = self._settled.get(key) or self._observations[key]
        if basis not in self._conclusions:
            self._conclusions[basis] = self._conclude(basis)
        return self._conclusions[basis]

    def __contains__(self, key: object) -> bool:
        return key in self._observations

    def __iter__(self) -> Iterator[str]:
        return iter(self._observations)

    def __len__(self) -> int:
        return len(self._observations)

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
        sharded = [
            key for key, observation in self._observations.items() if not observation.is_whole
        ]
        judged = [key for key in sharded if self._roles[key] == "model"] or sharded
        irregular = [key for key in judged if self[key].evidence == "irregular"]
        if 2 * len(irregular) > len(judged):
            return "irregular"
        best_two = list(islice(self._search.best_meshes(), 2))
        return "ambiguous" if len(best_two) > 1 else "inferred"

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
            if layout.evidence == "ambiguous" and layout.observation.writer_count < world
        )
        if 2 * doubted.total() <= len(sharded):
            return False
        return any(layout.ambiguity_matters for layout, _ in doubted.most_common(_MAX_DOUBTED))

    @property
    def mesh(self) -> Mesh | None:
        return self.job.mesh if self.job else None

    def suggested_mesh(self) -> Mesh | None:
        """One that explains all tensors with its ranks permuted, where nothing else does."""
        is_open = self.evidence in _GUESSED and self._index.world_size and not self._settled
        return self._search.permuted_mesh if is_open else None

    @cached_property
    def experts_are_on_different_ranks(self) -> bool:
        """Whether experts with keys of their own were written by different ranks."""
        numbered: dict[int, list[Ints]] = {}
        for key, observation in self._observations.items():
            match = _EXPERT_NUMBER.search(key) if "expert" in key else None
            if match:
                numbered.setdefault(int(match[1]), []).append(observation.known_writers)
        if len(numbered) < 2:
            return False
        first_writers = np.concatenate(numbered[min(numbered)]).tolist()
        last_writers = np.concatenate(numbered[max(numbered)]).tolist()
        first_ranks = set(first_writers)
        # Deduplication would have spread a replicated expert's chunks over many ranks.
        has_few_ranks = 0 < 2 * len(first_ranks) <= len(first_writers)
        return has_few_ranks and first_ranks.isdisjoint(last_writers)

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
    def _evidence_counts(self) -> Counter[Evidence]:
        return Counter(layout.evidence for layout in self.values())

    @cached_property
    def _flattenings(self) -> list[JobMesh]:
        return flattenings(self._declared) if self._declared else []

    def _on_declared(self, observation: Observation) -> Iterator[Candidate]:
        """A tensor's candidates on the declared mesh, then on that mesh with axes merged.

        Merged axes are a last resort, except in meshes that usually have them.
        """
        if self._declared is None:
            return
        job, fits = self._declared, observation.fits(self._declared)
        if not fits and len(job.shape) == 1 and self._search.omits_empty:
            fits = observation.fits(job, omits_empty=True)
        yield from candidates_on(observation, job, self._search.usual_first(fits, job))
        if not fits or len(job.shape) > 3 or "cp" in (job.mesh.names or ()):
            for flattened in self._flattenings:
                yield from candidates_on(observation, flattened, observation.fits(flattened))

    def _searched(self, observation: Observation) -> Iterator[Candidate]:
        """A tensor's candidates on the recorded mesh, if there is one, then on every other."""
        job = self._recorded_job
        on_recorded = candidates_on(observation, job, observation.fits(job)) if job else ()
        searched = self._search.candidates(observation)
        if observation in self._numbered_experts:
            # Ranks that hold other experts look like replicas of this one, so prefer fewer ranks.
            first = sorted(islice(searched, 4), key=lambda candidate: candidate.slice_ranks.size)
            searched = chain(first, searched)
        return chain(on_recorded, searched)

    @cached_property
    def _numbered_experts(self) -> set[Observation]:
        if not self.experts_are_on_different_ranks:
            return set()
        return {one for key, one in self._observations.items() if _EXPERT_NUMBER.search(key)}

    def _conclude(self, basis: Observation | Candidate) -> TensorLayout:
        """`basis` is the candidate that is already settled or, without one, the observation."""
        evidence: Evidence
        search: Callable[[], Iterable[Candidate]]
        if isinstance(basis, Candidate):
            observation = basis.observation
            found = [basis]
            search = partial(list, [basis])
            evidence = self.evidence if self._megatron else "recorded"
        else:
            observation = basis
            search = partial(self._on_declared, observation)
            found = list(islice(search(), 1))
            evidence = "declared"
            if not found:
                search = partial(self._searched, observation)
                # A second candidate is all that it takes to call a layout ambiguous.
                found = list(islice(distinct(search()), 1 if observation.is_whole else 2))
                evidence = _EVIDENCE_BY_CANDIDATES[len(found)]
        if observation.is_whole and (self._megatron or isinstance(basis, Observation)):
            evidence = "unsharded"
        likeliest = next(iter(found), None)
        return TensorLayout(
            observation, evidence, likeliest, search, self._note, self.suggested_mesh
        )

    def _require_some_fit(self, job: JobMesh) -> None:
        """Raise if the checkpoint has sharded DTensors, and the declared mesh fits none."""
        misfits = []
        for key, observation in self._observations.items():
            if observation.could_be_dtensor and not observation.is_whole:
                if next(self._on_declared(observation), None):
                    return
                misfits.append(key)
        if not misfits:
            return
        key = misfits[0]
        observation = self._observations[key]
        likeliest = next(self._search.candidates(observation), None)
        offer = f", which finds {likeliest.job.mesh}" if likeliest else ""
        raise UsageError(
            f"The mesh {job.mesh} fits none of the sharded tensors. For {quoted(key)}, "
            f"{why_not_on(observation, job)}. Correct the mesh, or leave "
            f"{mention.option('mesh', of='open')} out to infer it{offer}."
        )

    @property
    def _is_stitched(self) -> bool:
        """Whether the job's first dimension is our own, added to line up the known sub-meshes."""
        if self._job_mesh is not None:
            return False
        job = self._recorded_job
        if job:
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
        if self.evidence == "ambiguous":
            return f"{self.job.mesh} (likeliest; ambiguous only in how the ranks are grouped)"
        return f"{self.job.mesh} ({self.evidence})"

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
        if job:
            others = [layout for layout in self.values() if self._is_on_another_mesh(layout, job)]
            if others:
                yield f"{counted(len(others), 'tensor')} on other meshes"
        if self._evidence_counts["irregular"]:
            yield f"{counted(self._evidence_counts['irregular'], 'tensor')} irregular"
        suggested = self.suggested_mesh()
        if suggested:
            yield mesh_offer(suggested)
        if self._record_problem:
            yield self._record_problem

    def _is_on_another_mesh(self, layout: TensorLayout, job: JobMesh) -> bool:
        likeliest = layout.likeliest
        if layout.evidence not in _GUESSED or likeliest is None:
            return False
        return likeliest.job is not job and not self._megatron

    def _note(self, layout: TensorLayout) -> str:
        observation, evidence = layout.observation, layout.evidence
        sentences = []
        if self._declared and evidence in _GUESSED and observation.could_be_dtensor:
            reason = why_not_on(observation, self._declared)
            sentences.append(f"The declared mesh does not fit: {reason}.")
        sharding = self._index.dialect.sharding
        if evidence == "unsharded":
            sentences.append(whole_note(observation, self._search.world_size))
        elif layout.likeliest is None and sharding:
            sentences.append(f"No mesh describes how it was saved ({sharding}).")
        elif layout.likeliest is None:
            sentences.append(why_irregular(observation, self._search.ranking))
        elif evidence == "recorded" and not self._megatron:
            sentences.append("The save recorded this layout, and it reproduces the chunks.")
        else:
            sentences += candidate_note(layout.likeliest, self._support(layout))
        suggested = None if evidence == "unsharded" else self.suggested_mesh()
        if suggested:
            sentences.append(f"In this checkpoint, {mesh_offer(suggested)}.")
        return " ".join(sentences)

    def _support(self, layout: TensorLayout) -> str:
        """The first sentences of a note: why the likeliest candidate is believed."""
        on_megatron_mesh = layout.likeliest and layout.likeliest.job.parallel_save_axes is not None
        if not (on_megatron_mesh and self._megatron and not self._declared):
            if layout.evidence == "ambiguous" and not layout.ambiguity_matters:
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
        given = [name for name in ("pp", "tp") if name in self._megatron.recorded]
        if given:
            return f"{fits} common.pt records {given[0]}, and the rest is inferred."
        return fits


def _observe_tensors(index: Index) -> dict[str, Observation]:
    writers = index.rank
    if writers.max(initial=0) >= MAX_RANKS:
        writers = np.full_like(writers, UNKNOWN)
    tensors = ((t.shape, t.chunks, writers[t.rows]) for t in index.tensors.values())
    observations = observe(tensors, deduplicated=index.dialect.deduplicated)
    if not index.dialect.repeats_replicas:
        # Here a repeated chunk is no replica: torch refuses to write one.
        repeating = {
            observation
            for observation in observations
            if observation.grid and observation.grid.has_repeats
        }
        gridless = {observation: replace(observation, grid=None) for observation in repeating}
        observations = [gridless.get(observation, observation) for observation in observations]
    return dict(zip(index.tensors, observations, strict=True))


def _world_size(index: Index, observations: Iterable[Observation]) -> int:
    """The number of ranks that saved. If the files do not say, the most chunks of any tensor."""
    if index.world_size is not None and index.world_size <= MAX_RANKS:
        return max(index.world_size, 1)
    most_chunks = max((len(observation.chunks) for observation in observations), default=1)
    return min(max(most_chunks, 1), MAX_RANKS)
