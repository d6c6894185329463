"""What one rank does to save, and to load."""

from __future__ import annotations

import copy
import inspect
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.stateful import Stateful
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from dcp_inspect.errors import UnsupportedError, UsageError
from dcp_inspect.findings import Finding
from dcp_inspect.geometry.mesh import Mesh
from dcp_inspect.live.state.board import Board
from dcp_inspect.live.state.review import review
from dcp_inspect.live.trips import truth
from dcp_inspect.live.trips.compare import differences
from dcp_inspect.live.trips.records import Options, RankResult, Task
from dcp_inspect.live.trips.scramble import scramble
from dcp_inspect.values.in_memory.leaves import leaves
from dcp_inspect.values.in_memory.pieces import describe_error, holding
from dcp_inspect.values.in_memory.quiet import without_routine_notices
from dcp_inspect.wording import quoted, rank_list

_PATIENCE_SECONDS = 1800.0


class _Where(NamedTuple):
    mesh: DeviceMesh
    group: dist.ProcessGroup | None  # None if the mesh has every rank


@without_routine_notices()
def run_tasks(tasks: list[Task], options: Options, device: str) -> list[RankResult | None]:
    """Every rank of the world calls this, and gets None where a mesh leaves it out."""
    places: dict[Mesh, _Where] = {}
    results: list[RankResult | None] = []
    for task in tasks:
        mesh = task.side.mesh
        if mesh not in places:
            places[mesh] = _create(mesh, device)
        phase = _save if task.phase == "save" else _load
        results.append(
            phase(task, options, places[mesh]) if dist.get_rank() in mesh.ranks else None
        )
    return results


def _create(mesh: Mesh, device: str) -> _Where:
    whole = mesh.size == dist.get_world_size()
    if 0 not in mesh.ranks and torch.__version__ < "2.7":
        # Its DCP sends every plan to global rank 0, whichever group it is given.
        raise UnsupportedError(
            f"A mesh that leaves out rank 0 needs a newer torch than {torch.__version__}."
        )
    group = None if whole else dist.new_group(sorted(mesh.ranks.ravel().tolist()))
    return _Where(DeviceMesh(device, mesh.ranks.tolist(), mesh_dim_names=mesh.names), group)


def _save(task: Task, options: Options, where: _Where) -> RankResult:
    built, result = task.side.build(where.mesh), RankResult(where.mesh.device_type)
    state = _as_state_dict(built)
    _train(built, where, options, after_save=False)
    board = Board(where.group, options.timeout or _PATIENCE_SECONDS)
    seen = review(state, board, "save" if options.use_collectives else "rank-local save")
    result.findings, result.holdings = list(seen.verdict.findings), seen.holdings
    if seen.verdict.blocked:
        return result
    truth.write(task.truth, dist.get_rank(), seen)
    del seen
    writer = (task.side.storage or dcp.FileSystemWriter)(str(task.path))
    arguments = {"storage_writer": writer, "planner": _planner(task), "process_group": where.group}
    _count_writes(writer, result)
    with _timed(task, result):
        _call_save(state, arguments, options)
    if result.finished:
        _verify(task, built, options, result)
        result.losses = _train(built, where, options, after_save=True)
    return result


def rank_local_obstacle() -> str | None:
    if "use_collectives" in inspect.signature(dcp.save).parameters:
        return None
    return f"a rank-local save needs torch 2.9, not {torch.__version__}"


def _call_save(state: Any, arguments: dict[str, Any], options: Options) -> None:
    save: Callable[..., Any] = dcp.async_save if options.async_save else dcp.save
    if not options.use_collectives:
        if reason := rank_local_obstacle():
            raise UnsupportedError(f"Nothing was saved: {reason}.")
        arguments["use_collectives"] = False
    pending = save(state, **arguments)
    if options.async_save:
        getattr(pending, "upload_completion", pending).result()
    if not options.use_collectives:
        dist.barrier(arguments["process_group"])  # nothing else says that all ranks have finished


def _load(task: Task, options: Options, where: _Where) -> RankResult:
    built, result = task.side.build(where.mesh), RankResult(where.mesh.device_type)
    state = _as_state_dict(built)
    seen = review(state, Board(where.group, options.timeout or _PATIENCE_SECONDS), "load")
    result.findings, result.holdings = list(seen.verdict.findings), seen.holdings
    if seen.verdict.blocked:
        return result
    del seen
    saved = truth.Truth(task.truth, dist.get_rank())
    # A resumed run must start as the real one would, and a fresh model is wrong enough.
    offered = {} if options.training else scramble(state, saved)
    before = differences(_resolved(state), saved)
    result.unproven = {key for key, difference in before.items() if not difference.wrong}
    reader = (task.side.storage or dcp.FileSystemReader)(str(task.path))
    _count_reads(reader, result)
    with _timed(task, result):
        dcp.load(state, storage_reader=reader, planner=_planner(task), process_group=where.group)
    if result.finished:
        resolved = _resolved(state)
        result.holdings = {}
        for leaf in leaves(resolved):  # of a repeated key, the first is the one that was built
            result.holdings.setdefault(leaf.key, holding(leaf, digests=False))
        result.differences = differences(resolved, saved)
        result.findings += _ignored(offered, result)
        _verify(task, built, options, result)
        result.losses = _train(built, where, options, after_save=True)
    return result


def _as_state_dict(built: Any) -> Any:
    """A module, or a tuple such as (model, optimizer), gets the usual keys."""
    if isinstance(built, Mapping):
        return built
    parts = built if isinstance(built, tuple | list) else [built]
    usual = {torch.nn.Module: "model", torch.optim.Optimizer: "optimizer"}
    state = {}
    for position, part in enumerate(parts):
        if not isinstance(part, Stateful):
            raise UsageError(
                f"build must return a dict, as in {{'model': model}}, not a {type(part).__name__}."
            )
        name = next((usual[kind] for kind in usual if isinstance(part, kind)), "state")
        state[f"{name}{position}" if name in state else name] = part
    return state


def _resolved(state: Mapping[Any, Any]) -> dict[Any, Any]:
    ordered = ((key, state[key]) for key in sorted(state, key=str))
    return {key: one.state_dict() if isinstance(one, Stateful) else one for key, one in ordered}


def _planner(task: Task) -> Any:
    planner = task.side.planner
    return planner() if callable(planner) else copy.deepcopy(planner)


@contextmanager
def _timed(task: Task, result: RankResult) -> Iterator[None]:
    """DCP raises its own exception on every rank, so all can go on to the next task."""
    started = time.perf_counter()
    try:
        yield
    except dcp.CheckpointException as failure:
        rank = min(failure.failures)
        cause = describe_error(failure.failures[rank][0])
        message = f"dcp.{task.phase} failed on {rank_list(failure.failures)}: {cause}"
        fix = "Torch names only its first problem. Other findings, if any, give the keys."
        result.findings.append(Finding("error", f"{task.phase}-failed", message, fix, rank=rank))
    else:
        result.finished, result.seconds = True, time.perf_counter() - started


def _count_writes(writer: Any, result: RankResult) -> None:
    write_data = writer.write_data

    def counting(plan: Any, planner: Any) -> Any:
        written = write_data(plan, planner)
        result.file_bytes = sum(item.size_in_bytes for item in written.wait())
        return written

    writer.write_data = counting


def _count_reads(reader: Any, result: RankResult) -> None:
    read_data = reader.read_data

    def counting(plan: Any, planner: Any) -> Any:
        stored = getattr(reader, "storage_data", {})
        lengths = [getattr(stored.get(item.storage_index), "length", None) for item in plan.items]
        result.file_bytes = None if None in lengths else sum(filter(None, lengths))
        return read_data(plan, planner)

    reader.read_data = counting


def _ignored(offered: dict[str, Any], result: RankResult) -> Iterator[Finding]:
    """Keys that kept their value when their Stateful was given another."""
    taken = {id(owner) for key, owner in offered.items() if key not in result.unproven}
    for key in [key for key in offered if key in result.unproven and key in result.holdings]:
        owner, name = offered[key], key.rpartition(".")[2]
        attributes = {attribute.lstrip("_") for attribute in getattr(owner, "__dict__", ())}
        # A constant, such as a format version, is rightly never loaded.
        is_state = result.holdings[key].shape is not None or id(owner) not in taken
        lost = name.lstrip("_") in attributes or (is_state and bool(attributes))
        yield Finding(
            "error" if lost else "info",
            "load-ignored",
            f"{type(owner).__name__}.load_state_dict ignores {quoted(key)}: given another value, "
            "it kept its own. The values match only because both sides built the same one.",
            f"Restore {quoted(name)} in load_state_dict, unless it is a constant.",
            key,
        )


def _verify(task: Task, state: Any, options: Options, result: RankResult) -> None:
    try:
        if options.verify:
            options.verify(state)
    except AssertionError as error:
        message = f"An assertion failed after the {task.phase}: {describe_error(error)}"
        fix = "See the `verify` function."
        result.findings.append(Finding("error", "verify-failed", message, fix))


def _train(state: Any, where: _Where, options: Options, after_save: bool) -> list[float | None]:
    if options.training is None:
        return []
    step, before, after = options.training
    losses: list[float | None] = []
    for number in range(before, before + after) if after_save else range(before):
        loss = step(state, where.mesh, number)
        if isinstance(loss, DTensor):
            loss = loss.full_tensor()
        if isinstance(loss, torch.Tensor):
            loss = loss.detach()
        losses.append(None if loss is None else float(loss))
    return losses
