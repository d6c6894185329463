"""What one rank of a round trip does to save, and to load.

`runner.py` has every rank call `run_phases`. Each phase builds the user's state anew, reviews it as
`check_state` does, calls DCP, and notes what happened in a `RankResult`.
"""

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
from dcp_inspect.live.state.digests import examined
from dcp_inspect.live.state.review import Purpose, RankReview, review
from dcp_inspect.live.trips import truth
from dcp_inspect.live.trips.scramble import scramble
from dcp_inspect.live.trips.tensors import counting, distributed, torch_placements
from dcp_inspect.training.conversation import AbsentError, Conversation
from dcp_inspect.wording import describe_error, quoted, rank_list

_DEFAULT_WAIT_SECONDS = 1800.0


@without_routine_notices()
def run_phases(phases: list[Phase], settings: TripSettings, device: str) -> list[RankResult | None]:
    """Every rank of the world calls this, and gets None where a mesh leaves it out."""
    mesh_and_group = cache(partial(_mesh_and_group, device=device))
    results: list[RankResult | None] = []
    with gathers_that_work(device):
        for phase in phases:
            mesh, group = mesh_and_group(phase.side.mesh)  # all ranks take part in creating groups
            if dist.get_rank() in phase.side.mesh.ranks:
                results.append(_RankPhase(phase, settings, mesh, group).run())
            else:
                results.append(None)
    return results


def group_device(settings: TripSettings) -> str:
    """The kind of device to use in the caller's group. Also gives each NCCL rank its own GPU."""
    over_nccl = "nccl" in dist.get_backend_config() and torch.cuda.is_available()
    if over_nccl:
        _give_each_rank_a_gpu(settings)
    if settings.device != "auto":
        return settings.device
    return "cuda" if over_nccl else "cpu"


def _give_each_rank_a_gpu(settings: TripSettings) -> None:
    """Set the current GPU by the local rank, unless the ranks already have distinct ones.

    NCCL gathers objects on the current GPU, which is the first on every rank until it is set.
    """
    current_gpu = None
    if torch.cuda.is_initialized():
        machine = socket.gethostname(), os.environ.get("CUDA_VISIBLE_DEVICES")
        current_gpu = machine, torch.cuda.current_device()
    conversation = _conversation(None, settings)
    try:
        in_use = conversation.decide("gpus", current_gpu, lambda gpus: set(gpus.values()) - {None})
    except AbsentError as absent:
        silent = rank_list(absent.ranks)
        raise UsageError(f"No word from {silent}. Call this on every rank.") from None
    if len(in_use) < dist.get_world_size():
        local_rank = int(os.environ.get("LOCAL_RANK", dist.get_rank()))
        torch.cuda.set_device(local_rank % torch.cuda.device_count())


def _conversation(group: dist.ProcessGroup | None, settings: TripSettings) -> Conversation:
    return Conversation(group, settings.timeout or _DEFAULT_WAIT_SECONDS)


def _mesh_and_group(mesh: Mesh, device: str) -> tuple[DeviceMesh, dist.ProcessGroup | None]:
    """The group is None if the mesh has every rank."""
    has_every_rank = mesh.size == dist.get_world_size()
    if 0 not in mesh.ranks and torch.__version__ < "2.7":
        # Its DCP sends every plan to global rank 0, whichever group it is given.
        raise UnsupportedError(
            f"A mesh that leaves out rank 0 needs a newer torch than {torch.__version__}."
        )
    group = None if has_every_rank else dist.new_group(sorted(mesh.ranks.ravel().tolist()))
    return DeviceMesh(device, mesh.ranks.tolist(), mesh_dim_names=mesh.names), group


def rank_local_obstacle() -> str | None:
    """Why the installed torch cannot make a rank-local save, or None if it can."""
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
        self.result = RankResult(mesh.device_type)
        side = phase.side
        if side.build is None:
            self.built: Any = {"tensor": distributed(counting(side.shape), mesh, side.placements)}
        elif side.placements is None:
            self.built = side.build(mesh)
        else:
            self.built = side.build(mesh, torch_placements(side.placements))
        self.state = as_state_dict(self.built)

    def run(self) -> RankResult:
        if self.phase.name == "save":
            self._save()
        else:
            self._load()
        if self.result.finished:
            self._verify()
            self.result.losses = self._train(after_save=True)
            if self.settings.training:
                self._compare_final_state()
        return self.result

    def _compare_final_state(self) -> None:
        """The saving run writes down how it ended, and the resumed run compares itself with it."""
        state = rebuilt(_resolved(self.state), truth.floats_as_tensor)
        folder = self.phase.truth / "final"
        saving = self.phase.name == "save"
        reviewed = review(
            state, _conversation(self.group, self.settings), "save" if saving else "load"
        )
        self.result.final = reviewed.holdings
        if saving:
            truth.write(folder, dist.get_rank(), reviewed)
        else:
            self.result.drifts = truth.drifts(state, truth.Truth(folder, dist.get_rank()))

    def _review(self, purpose: Purpose) -> RankReview:
        reviewed = review(self.state, _conversation(self.group, self.settings), purpose)
        self.result.findings, self.result.holdings = (
            list(reviewed.verdict.findings),
            reviewed.holdings,
        )
        return reviewed

    def _save(self) -> None:
        self._train(after_save=False)
        collectives = self.settings.use_collectives
        reviewed = self._review("save" if collectives else "rank-local save")
        if reviewed.verdict.blocked:
            return
        obstacle = None if collectives else rank_local_obstacle()
        if obstacle:
            raise UnsupportedError(f"Nothing was saved: {obstacle}.")
        truth.write(self.phase.truth, dist.get_rank(), reviewed)
        del reviewed  # it holds the tensors that the Statefuls returned, which may be copies
        make_writer = self.phase.side.storage or dcp.FileSystemWriter
        writer = make_writer(str(self.phase.path))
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
        # A resumed run must start as the real one would, so it is not scrambled. Its fresh model
        # differs from the trained one anyway.
        offered = {} if self.settings.training else scramble(state, saved)
        before = truth.differences(_resolved(state), saved)
        result.unproven = {key for key, difference in before.items() if not difference.wrong}
        make_reader = self.phase.side.storage or dcp.FileSystemReader
        reader = make_reader(str(self.phase.path))
        _count_reads(reader, result)
        with self._calling_dcp() as shared:
            dcp.load(state, storage_reader=reader, **shared)
        if result.finished:
            resolved = _resolved(state)
            result.holdings = {}
            for leaf in leaves(resolved):  # of a repeated key, the first is the one that was built
                result.holdings.setdefault(leaf.key, examined(leaf, holding_of(leaf)))
            result.differences = truth.differences(resolved, saved)
            result.findings += _ignored_keys(offered, result)

    @contextmanager
    def _calling_dcp(self) -> Iterator[dict[str, Any]]:
        """Yield the arguments that save and load share, and time the call.

        A failure becomes a finding. DCP raises it on every rank, so all can go on to the next
        phase.
        """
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
        """Run the steps before or after the save, and return their losses."""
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
    """The state with each Stateful replaced by its state dict, in one order on all ranks."""
    resolved = {}
    for key in sorted(state, key=str):
        value = state[key]
        resolved[key] = value.state_dict() if isinstance(value, Stateful) else value
    return resolved


def _count_writes(writer: Any, result: RankResult) -> None:
    """Wrap the writer's `write_data`, to note the bytes that this rank writes."""
    write_data = writer.write_data

    def counted_write(plan: Any, planner: Any) -> Any:
        written = write_data(plan, planner)
        result.file_bytes = sum(item.size_in_bytes for item in written.wait())
        return written

    writer.write_data = counted_write


def _count_reads(reader: Any, result: RankResult) -> None:
    """Wrap the reader's `read_data`, to note the bytes that this rank reads."""
    read_data = reader.read_data

    def counted_read(plan: Any, planner: Any) -> Any:
        stored = getattr(reader, "storage_data", {})
        lengths = [getattr(stored.get(item.storage_index), "length", None) for item in plan.items]
        result.file_bytes = None if None in lengths else sum(filter(None, lengths))
        return read_data(plan, planner)

    reader.read_data = counted_read


def _ignored_keys(offered: dict[str, Any], result: RankResult) -> Iterator[Finding]:
    """Findings for the keys that kept their value when their Stateful was given another."""
    took_something = {id(owner) for key, owner in offered.items() if key not in result.unproven}
    for key, owner in offered.items():
        if key not in result.unproven or key not in result.holdings:
            continue
        name = key.rpartition(".")[2]
        attributes = {attribute.lstrip("_") for attribute in getattr(owner, "__dict__", ())}
        # A constant, such as a format version, is rightly never loaded. A key is taken for real
        # state if it is named after an attribute, is a tensor, or its Stateful took nothing at all.
        is_tensor = result.holdings[key].shape is not None
        looks_like_state = is_tensor or id(owner) not in took_something
        lost = name.lstrip("_") in attributes or (looks_like_state and bool(attributes))
        message = (
            f"{type(owner).__name__}.load_state_dict ignores {quoted(key)}: given another value, "
            "it kept its own. The values match only because both sides built the same one."
        )
        fix = f"Restore {quoted(name)} in load_state_dict, unless it is a constant."
        yield CODES.finding("load-ignored", message, fix, key, severity="error" if lost else "info")
