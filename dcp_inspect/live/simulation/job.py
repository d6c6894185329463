"""`simulate`, and the job that it returns."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any, TypeVar

import numpy as np

from dcp_inspect.checkpoint import Checkpoint
from dcp_inspect.display.frames import RANK, make_frame
from dcp_inspect.display.page import Page
from dcp_inspect.display.report import Report, abridged_page
from dcp_inspect.errors import UsageError
from dcp_inspect.findings import Aspect, Outcome
from dcp_inspect.geometry.boxes import Ints
from dcp_inspect.geometry.mesh import Mesh, MeshSpec
from dcp_inspect.hints import DataFrame, Figure
from dcp_inspect.holdings.job import BuiltRank, SimulatedRanks
from dcp_inspect.live.launcher.protocol import DEFAULT_TIMEOUT
from dcp_inspect.live.records import Build
from dcp_inspect.live.simulation.assembly import Simulation, assemble
from dcp_inspect.live.simulation.checkpoint import simulated_checkpoint
from dcp_inspect.live.simulation.choosing import run_and_derive
from dcp_inspect.live.simulation.findings import job_findings
from dcp_inspect.live.simulation.running import RankRunner
from dcp_inspect.live.simulation.saving import plan_save
from dcp_inspect.live.simulation.totals import RankTotals
from dcp_inspect.wording import counted

_T = TypeVar("_T")
_TOTALS = dict.fromkeys(("bytes_held", "bytes_written", "file_bytes", "items"), "int64")
_MAX_RANKS = 2**17
_HANGS = ("stateful-missing", "collective-mismatch")


def simulate(
    build: Build,
    mesh: MeshSpec,
    *,
    ranks_per_node: int = 8,
    every_rank: bool = False,
    dedup_save_to_lowest_rank: bool = False,
    timeout: float | None = DEFAULT_TIMEOUT,
) -> SimulatedJob:
    """What a job would hold and save on a mesh of any size, without its GPUs or its memory.

        job = di.simulate(build, {"dp": 128, "tp": 8})
        job.checkpoint.plot("model.embed.weight")
        di.open("run/step-100").preflight(job)

    Up to 16 ranks are all run. Of a larger job, some of each kind are run, and the others derived.

    Args:
        build: As for `roundtrip`: takes a DeviceMesh, and returns what you would save or load
            into. It cannot use the values of large tensors, or the result of a collective.
        mesh: Named sizes such as `{"dp": 128, "tp": 8}`, or any other form that `open` takes.
        ranks_per_node: How many neighbouring ranks share a machine.
        every_rank: Run all ranks, and derive none.
        dedup_save_to_lowest_rank: As you pass it to `DefaultSavePlanner`.
        timeout: Seconds that one rank may take, or None for no limit.
    """
    parsed = Mesh.parse(mesh)
    _require_sensible(build, parsed, ranks_per_node)
    runner = RankRunner(build, parsed, int(ranks_per_node), timeout)
    simulation = assemble(parsed, *run_and_derive(parsed, runner.records, every_rank))
    return SimulatedJob(simulation, runner, int(ranks_per_node), dedup_save_to_lowest_rank)


def _require_sensible(build: object, mesh: Mesh, ranks_per_node: object) -> None:
    if not callable(build):
        raise UsageError(
            "build must be a function from a DeviceMesh to a state dict, not a "
            f"{type(build).__name__}: each rank has to build its own part."
        )
    if mesh.size > _MAX_RANKS:
        raise UsageError(f"The mesh {mesh} is past the limit of {_MAX_RANKS:,} simulated ranks.")
    if mesh.ranks.max() >= mesh.size:
        raise UsageError(
            f"The mesh of a simulated job must have all its ranks, from 0 to {mesh.size - 1}. "
            "To put tensors on some of them, make that mesh inside `build`."
        )
    if not isinstance(ranks_per_node, Integral) or int(ranks_per_node) < 1:
        raise UsageError(f"ranks_per_node is a whole number, 1 or more, not {ranks_per_node!r}.")


class SimulatedJob(Report, SimulatedRanks):
    """What `simulate` returns. Its findings are those of `check_state` that need no values.

    Pass it to `Checkpoint.preflight` and `Checkpoint.plan_load`, or as the `mesh` of an export.

        job.ranks.nlargest(3, "bytes_written")
    """

    def __init__(
        self, simulation: Simulation, runner: RankRunner, ranks_per_node: int, to_lowest_rank: bool
    ) -> None:
        self._holdings, self._runner = simulation.holdings, runner
        outcome = _outcome(simulation)
        self._hangs = [finding for finding in outcome.findings if finding.code in _HANGS]
        remarks = []
        if not outcome.ok:
            remarks.append("This save would fail or lose data. The job's findings say why.")
        written = plan_save(simulation, to_lowest_rank)
        self._checkpoint = simulated_checkpoint(simulation, written, remarks)
        index = self._checkpoint._reader.index
        self._totals = RankTotals.of(simulation.holdings, index, ranks_per_node)
        super().__init__(replace(outcome, facts=self._totals.facts()))

    @property
    def checkpoint(self) -> Checkpoint:
        """What `dcp.save` would write: every chunk, its writer and its place, but no values."""
        return self._checkpoint

    @property
    def ranks(self) -> DataFrame:
        """A row for each rank: its node and mesh coordinates, and the bytes it holds and writes."""
        mesh, totals = self._holdings.mesh, self._totals
        ranks = np.arange(mesh.size)
        columns: dict[str, Any] = {"rank": ranks, "node": totals.nodes.copy()}
        schema = {"rank": RANK, "node": "int64"}
        coordinates = np.unravel_index(np.argsort(mesh.ranks, axis=None), mesh.shape)
        for axis, along in enumerate(coordinates):
            name = mesh.names[axis] if mesh.names else f"dim{axis}"
            if name in (*schema, *_TOTALS, "was_run"):
                name = f"mesh_{name}"
            columns[name], schema[name] = along, "int64"
        columns |= {name: values.copy() for name, values in totals.columns.items()}
        columns["was_run"] = np.isin(ranks, self._holdings.ranks_run)
        return make_frame({**schema, **_TOTALS, "was_run": "bool"}, columns)

    @property
    def nodes(self) -> DataFrame:
        """The bytes and items of `ranks`, summed for each node."""
        columns: dict[str, Ints] = {name: self._totals.by_node(name) for name in _TOTALS}
        columns["node"] = np.arange(len(columns["items"]))
        return make_frame({"node": "int64", **_TOTALS}, columns)

    def plot(self) -> Figure:
        """Draw the bytes that each rank holds and writes, and the same for each node.

        job.plot().savefig("job.png")
        """
        from dcp_inspect.live.simulation.plot import job_figure

        return job_figure(self._totals, self._holdings.mesh)

    def to_dict(self) -> dict[str, Any]:
        """The report as plain data, with `files`, `metadata_size`, `imbalance` and `ranks_run`."""
        return super().to_dict() | {
            "files": self._totals.files,
            "metadata_size": self._totals.metadata_size,
            "imbalance": self._totals.imbalance,
            "ranks_run": self._holdings.ranks_run.tolist(),
        }

    def _on_ranks(self, ranks: Sequence[int], look: Callable[[BuiltRank], _T]) -> dict[int, _T]:
        return dict(zip(ranks, self._runner.results(ranks, look), strict=True))

    def _page(self) -> Page:
        return abridged_page(self._outcome, ())


def _outcome(simulation: Simulation) -> Outcome:
    job = simulation.holdings
    checked = (
        Aspect("statefuls", "the collectives and order of Statefuls"),
        Aspect("layouts", "placements, shapes and coverage"),
    )
    not_checked = [
        Aspect("replicas", "that copies of a tensor on different ranks are equal"),
        Aspect("load", "whether it loads back, which `roundtrip` tries on a small mesh"),
    ]
    if job.not_run:
        not_checked.insert(0, Aspect("ranks-not-run", job.not_run))
    title = f"{counted(len(job.keys), 'key')} on {counted(job.mesh.size, 'simulated rank')}"
    return Outcome(title, tuple(job_findings(simulation)), checked, tuple(not_checked))
