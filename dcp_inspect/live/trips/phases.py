"""What one rank does to save, and to load."""

from __future__ import annotations

import copy
import inspect
import os
import socket
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.stateful import Stateful
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from dcp_inspect.errors import UnsupportedError, UsageError
from dcp_inspect.findings import Finding
from dcp_inspect.geometry.mesh import Mesh
from dcp_inspect.holdings.leaves import leaves, rebuilt
from dcp_inspect.holdings.untouched import without_routine_notices
from dcp_inspect.holdings.walk import holding_of
from dcp_inspect.live.built import as_state_dict
from dcp_inspect.live.codes import CODES
from dcp_inspect.live.launcher.causes import causes_kept, hidden_cause
from dcp_inspect.live.launcher.devices import gathers_that_work
from dcp_inspect.live.records import Phase, RankResult, TripSettings
from dcp_inspect.live.state.conversation import AbsentError, Conversation
from dcp_inspect.live.state.digests import examined
from dcp_inspect.live.state.review import Purpose, RankReview, review
from dcp_inspect.live.trips import truth
from dcp_inspect.live.trips.scramble import scramble
from dcp_inspect.live.trips.tensors import counting, distributed, torch_placements
from dcp_inspect.wording import describe_error, quoted, rank_list

_PATIENCE_SECONDS = 1800.0


@without_routine_notices()
def run_phases(phases: list[Phase], settings: TripSettings, device: str) -> list[RankResult | None]:
    """Every rank of the world calls this, and gets None where a mesh leaves it out."""
    created = cache(partial(_create, device=device))
    results: list[RankResult | None] = []
    with gathers_that_work(device):
        for phase in phases:
            mesh, group = created(phase.side.mesh)  # all ranks take part in creating groups
            takes_part = dist.get_rank() in phase.side.mesh.ranks
            results.append(_RankPhase(phase, settings, mesh, group).run() if takes_part else None)
    return results


def group_device(settings: TripSettings) -> str:
    """The kind of device to use in the caller's group. Also gives each NCCL rank its own GPU.

    NCCL gathers objects on the current GPU, which is the first on every rank until it is set.
    """
    over_nccl = "nccl" in dist.get_backend_config() and torch.cuda.is_available()
    if over_nccl:
        machine = socket.gethostname(), os.environ.get("CUDA_VISIBLE_DEVICES")
        mine = (machine, torch.cuda.current_device()) if torch.cuda.is_initialized() else None
        talk = _conversation(None, settings)
        try:
            chosen = talk.decide("gpus", mine, lambda gpus: {*gpus.values()} - {None})
        except AbsentError as absent:
            silent = rank_list(absent.ranks)
            raise UsageError(f"No word from {silent}. Call this on every rank.") from None
        if len(chosen) < dist.get_world_size():
            local_rank = int(os.environ.get("LOCAL_RANK", dist.get_rank()))
            torch.cuda.set_device(local_rank % torch.cuda.device_count())
    return settings.device if settings.device != "auto" else "cuda" if over_nccl else "cpu"


def _conversation(group: dist.ProcessGroup | None, settings: TripSettings) -> Conversation:
    return Conversation(group, settings.timeout or _PATIENCE_SECONDS)


def _create(mesh: Mesh, device: str) -> tuple[DeviceMesh, dist.ProcessGroup | None]:
    """The group is None if the mesh has every rank."""
    whole = mesh.size == dist.get_world_size()
    if 0 not in mesh.ranks and torch.__version__ < "2.7":
        # Its DCP sends every plan to global rank 0, whichever group it is given.
        raise UnsupportedError(
            f"A mesh that leaves out rank 0 needs a newer torch than {torch.__version__}."
        )
    group = None if whole else dist.new_group(sorted(mesh.ranks.ravel().tolist()))
    return DeviceMesh(device, mesh.ranks.tolist(), mesh_dim_names=mesh.names), group


def rank_local_obstacle() -> str | None:
    if "use_collectives" in inspect.signature(dcp.save).parameters:
        return None
    return f"a rank-local save needs torch 2.9, not {torch.__version__}"


class _RankPhase:
    """One save or one load, on this rank."""

    def __init__(
        self,
        phase: Phase,
        settings: TripSettings,
        mesh: DeviceMesh,
        group: dist.ProcessGroup | None,
    ) -> None:
        self.phase, self.settings, self.mesh, self.group = phase, settings, mesh, group
        self.result, side = RankResult(mesh.device_type), phase.side
        if side.build is None:
            self.built: Any = {"tensor": distributed(counting(side.shape), mesh, side.placements)}
        elif side.placements is None:
            self.built = side.build(mesh)
        else:
            self.built = side.build(mesh, torch_placements(side.placements))
        self.state = as_state_dict(self.built)

    def run(self) -> RankResult:
        (self._save if self.phase.name == "save" else self._load)()
        if self.result.finished:
            self._verify()
            self.result.losses = self._train(after_save=True)
            if self.settings.training:
                self._compare_final_state()
        return self.result

    def _compare_final_state(self) -> None:
        """The saving run writes down how it ended, and the resumed run compares itself with it."""
        state = rebuilt(_resolved(self.state), truth.floats_as_tensor)
        folder, saving = self.phase.truth / "final", self.phase.name == "save"
        seen = review(state, _conversation(self.group, self.settings), "save" if saving else "load")
        self.result.final = seen.holdings
        if saving:
            truth.write(folder, dist.get_rank(), seen)
        else:
            self.result.drifts = truth.drifts(state, truth.Truth(folder, dist.get_rank()))

    def _review(self, purpose: Purpose) -> RankReview:
        seen = review(self.state, _conversation(self.group, self.settings), purpose)
        self.result.findings, self.result.holdings = list(seen.verdict.findings), seen.holdings
        return seen

    def _save(self) -> None:
        self._train(after_save=False)
        collectives = self.settings.use_collectives
        seen = self._review("save" if collectives else "rank-local save")
        if seen.verdict.blocked:
            return
        if not collectives and (reason := rank_local_obstacle()):
            raise UnsupportedError(f"Nothing was saved: {reason}.")
        truth.write(self.phase.truth, dist.get_rank(), seen)
        del seen
        writer = (self.phase.side.storage or dcp.FileSystemWriter)(str(self.phase.path))
        _count_writes(writer, self.result)
        save: Callable[..., Any] = dcp.async_save if self.settings.async_save else dcp.save
        extra = {} if collectives else {"use_collectives": False}
        with self._calling_dcp() as shared:
            pending = save(self.state, storage_writer=writer, **shared, **extra)
            if self.settings.async_save:
                getattr(pending, "upload_completion", pending).result()
            if not collectives:
                dist.barrier(self.group)  # nothing else says that all ranks have finished

    def _load(self) -> None:
        if self._review("load").verdict.blocked:
            return
        state, result = self.state, self.result
        saved = truth.Truth(self.phase.truth, dist.get_rank())
        # A resumed run must start as the real one would, and a fresh model is wrong enough.
        offered = {} if self.settings.training else scramble(state, saved)
        before = truth.differences(_resolved(state), saved)
        result.unproven = {key for key, difference in before.items() if not difference.wrong}
        reader = (self.phase.side.storage or dcp.FileSystemReader)(str(self.phase.path))
        _count_reads(reader, result)
        with self._calling_dcp() as shared:
            dcp.load(state, storage_reader=reader, **shared)
        if result.finished:
            resolved, result.holdings = _resolved(state), {}
            for leaf in leaves(resolved):  # of a repeated key, the first is the one that was built
                result.holdings.setdefault(leaf.key, examined(leaf, holding_of(leaf)))
            result.differences = truth.differences(resolved, saved)
            result.findings += _ignored(offered, result)

    @contextmanager
    def _calling_dcp(self) -> Iterator[dict[str, Any]]:
        """Yields the arguments that save and load share, and times the call. DCP raises its own
        exception on every rank, so all can go on to the next phase."""
        name, planner = self.phase.name, self.phase.side.planner
        planner = planner() if callable(planner) else copy.deepcopy(planner)
        started = time.perf_counter()
        try:
            with causes_kept():
                yield {"planner": planner, "process_group": self.group}
        except dcp.CheckpointException as failure:
            rank = min(failure.failures)
            error = failure.failures[rank][0]
            cause = hidden_cause(error) or describe_error(error)
            message = f"dcp.{name} failed on {rank_list(failure.failures)}: {cause}"
            fix = "Torch names only its first problem. Other findings, if any, give the keys."
            self.result.findings.append(CODES.finding(f"{name}-failed", message, fix, rank=rank))
        else:
            self.result.finished, self.result.seconds = True, time.perf_counter() - started

    def _verify(self) -> None:
        try:
            if self.settings.verify:
                self.settings.verify(self.built)
        except AssertionError as error:
            message = f"An assertion failed after the {self.phase.name}: {describe_error(error)}"
            fix = "See the `verify` function."
            self.result.findings.append(CODES.finding("verify-failed", message, fix))

    def _train(self, after_save: bool) -> list[float | None]:
        if self.settings.training is None:
            return []
        step, before, after = self.settings.training
        numbers = range(before, before + after) if after_save else range(before)
        return [_number(step(self.built, self.mesh, number)) for number in numbers]


def _number(loss: Any) -> float | None:
    if isinstance(loss, DTensor):
        loss = loss.full_tensor()
    if isinstance(loss, torch.Tensor):
        loss = loss.detach()
    return None if loss is None else float(loss)


def _resolved(state: Mapping[Any, Any]) -> dict[Any, Any]:
    ordered = ((key, state[key]) for key in sorted(state, key=str))
    return {key: one.state_dict() if isinstance(one, Stateful) else one for key, one in ordered}


def _count_writes(writer: Any, result: RankResult) -> None:
    write_data = writer.write_data

    def counted_write(plan: Any, planner: Any) -> Any:
        written = write_data(plan, planner)
        result.file_bytes = sum(item.size_in_bytes for item in written.wait())
        return written

    writer.write_data = counted_write


def _count_reads(reader: Any, result: RankResult) -> None:
    read_data = reader.read_data

    def counted_read(plan: Any, planner: Any) -> Any:
        stored = getattr(reader, "storage_data", {})
        lengths = [getattr(stored.get(item.storage_index), "length", None) for item in plan.items]
        result.file_bytes = None if None in lengths else sum(filter(None, lengths))
        return read_data(plan, planner)

    reader.read_data = counted_read


def _ignored(offered: dict[str, Any], result: RankResult) -> Iterator[Finding]:
    """Keys that kept their value when their Stateful was given another."""
    taken = {id(owner) for key, owner in offered.items() if key not in result.unproven}
    for key in [key for key in offered if key in result.unproven and key in result.holdings]:
        owner, name = offered[key], key.rpartition(".")[2]
        attributes = {attribute.lstrip("_") for attribute in getattr(owner, "__dict__", ())}
        # A constant, such as a format version, is rightly never loaded.
        is_state = result.holdings[key].shape is not None or id(owner) not in taken
        lost = name.lstrip("_") in attributes or (is_state and bool(attributes))
        message = (
            f"{type(owner).__name__}.load_state_dict ignores {quoted(key)}: given another value, "
            "it kept its own. The values match only because both sides built the same one."
        )
        fix = f"Restore {quoted(name)} in load_state_dict, unless it is a constant."
        yield CODES.finding("load-ignored", message, fix, key, severity="error" if lost else "info")
