"""What DeepSpeed's two kinds of file hold. The collector calls `parse_*` once for each file."""

from __future__ import annotations

import struct
from dataclasses import dataclass
from typing import Any

from dcp_inspect import limits
from dcp_inspect.errors import UnsupportedError
from dcp_inspect.formats.index import Embedded
from dcp_inspect.formats.index_builder import NO_BOX, Malformed, shape_of, whole_number
from dcp_inspect.formats.pickle.placeholder import contents, field_of
from dcp_inspect.formats.torchzip.leaves import Flattener, Leaves, SavedLeaf, items_of

Shapes = dict[str, tuple[int, ...]]
"""Parameters by name, in the order in which they were flattened."""

# Entries of a model file that describe the weights, and so do not become keys themselves.
_DESCRIPTION = (
    *("module", "buffer_names", "param_shapes", "shared_params"),
    *("frozen_param_shapes", "frozen_param_fragments"),
)
# DeepSpeed merges `client_state` into the top of the model file, where it may use these names.
_ASSEMBLED_KEYS = ("model", "optim", "loss_scaler")


@dataclass
class ModelFile:
    world_size: int
    groups: list[Shapes]  # the parameters in each flat buffer
    frozen: Shapes
    excludes_frozen: bool  # in stage 3, that it was saved with `exclude_frozen_parameters`
    ties: dict[str, str]  # from an alias to the parameter that owns the values
    module: Leaves
    buffers: set[str]
    fragments: Leaves  # this rank's part of each frozen parameter
    rest: Leaves  # counters, the configuration and client state


@dataclass
class Partition:
    """One rank's part of one flat buffer."""

    weights: SavedLeaf
    state: dict[str, SavedLeaf]  # by slot, such as `exp_avg`


@dataclass
class OptimizerFile:
    is_stage_3: bool
    world_size: int
    partitions: list[Partition]  # one for each flat buffer
    paddings: list[tuple[int, ...]]  # in each flat buffer, the gap after each parameter
    group_buffers: list[tuple[int, ...]]  # the flat buffers of each of the optimizer's groups
    rest: Leaves


def parse_model(file: Flattener) -> ModelFile:
    root = _dictionary(file.saved.root, "top")
    parts = root.get("mp_world_size")
    if type(parts) is int and parts > 1:
        raise UnsupportedError(f"it holds one of {parts} tensor or pipeline parallel parts")
    buffers = _list(root.get("buffer_names"), "buffers")
    return ModelFile(
        world_size=_world_size(root.get("dp_world_size")),
        groups=_groups(root.get("param_shapes")),
        frozen=_shapes(root.get("frozen_param_shapes")),
        excludes_frozen="frozen_param_shapes" in root and root["frozen_param_shapes"] is None,
        ties=_ties(root.get("shared_params")),
        module=file.leaves(_dictionary(root.get("module"), "module"), ()),
        buffers={name for name in buffers if type(name) is str},
        fragments=file.leaves(_dictionary(root.get("frozen_param_fragments"), "fragments"), ()),
        rest=_other_entries(file, root),
    )


def _groups(param_shapes: Any) -> list[Shapes]:
    if param_shapes is None:
        raise UnsupportedError("it has no param_shapes, which DeepSpeed writes from 0.6 on")
    if items_of(param_shapes) is not None:
        return [_shapes(param_shapes)]
    groups = [_shapes(group) for group in _list(param_shapes, "groups")]
    if sum(map(len, groups)) > len(set().union(*groups)):
        raise Malformed("it puts a parameter in several groups")
    return groups


def _shapes(table: Any) -> Shapes:
    shapes = {}
    for name, shape in _dictionary(table, "table of shapes").items():
        if type(name) is not str:
            raise Malformed("a parameter's name is not text")
        shapes[name] = shape_of(contents(shape))
    return shapes


def _ties(shared_params: Any) -> dict[str, str]:
    """It is a dictionary or, in old releases, a list of pairs."""
    table = items_of(shared_params)
    pairs = _list(shared_params, "ties") if table is None else list(table.items())
    ties = {}
    for pair in pairs:
        if type(pair) in (list, tuple) and list(map(type, pair)) == [str, str]:
            ties[pair[0]] = pair[1]
    return ties


def _other_entries(file: Flattener, root: dict[Any, Any]) -> Leaves:
    entries = {key: value for key, value in root.items() if key not in _DESCRIPTION}
    if entries.get("optimizer") is None:  # ZeRO's is in files of its own
        entries.pop("optimizer", None)
    leaves = {}
    for path, leaf in file.leaves(entries, ()).items():
        if str(path[0]).partition(".")[0] in _ASSEMBLED_KEYS:
            path = ("client_state", *path)
        leaves[path] = leaf
    return leaves


def parse_optimizer(file: Flattener) -> OptimizerFile:
    zero = _dictionary(field_of(file.saved.root, "optimizer_state_dict"), "optimizer state")
    is_stage_3 = "fp32_flat_groups" in zero
    weights = zero.get("fp32_flat_groups" if is_stage_3 else "single_partition_of_fp32_groups")
    if weights is None:
        raise Malformed("it has no partitions of master weights")
    base = zero.get("optimizer_state_dict" if is_stage_3 else "base_optimizer_state")
    if type(base) is list:  # an elastic checkpoint has a list of states, and no groups
        base = {"state": dict(enumerate(base))}
    base = _dictionary(base, "optimizer")

    states = _dictionary(base.get("state"), "optimizer state")
    partitions = []
    for number, flat in enumerate(_list(weights, "master weights")):
        state = _slots(file, states.get(number))
        partitions.append(Partition(file.tensor(flat) or file.object(flat), state))

    group_buffers, settings = [], []
    for saved_group in _list(base.get("param_groups"), "groups"):
        group = _dictionary(saved_group, "group")
        group_buffers.append(_numbers(group.get("params"), "group"))
        settings.append({key: value for key, value in group.items() if key != "params"})
    rest: dict[str, Any] = {"optim": {"param_groups": settings}} if settings else {}
    if "loss_scaler" in zero:
        rest["loss_scaler"] = zero["loss_scaler"]

    paddings = _list(zero.get("param_alignment_paddings"), "paddings")
    return OptimizerFile(
        is_stage_3=is_stage_3,
        world_size=_world_size(zero.get("partition_count")),
        partitions=partitions,
        paddings=[_numbers(gaps, "paddings") for gaps in paddings],
        group_buffers=group_buffers,
        rest=file.leaves(rest, ()),
    )


def _slots(file: Flattener, state: Any) -> dict[str, SavedLeaf]:
    if state is None:
        return {}
    entries = items_of(state)
    if entries is None:  # an optimizer may keep an object of its own in place of a dictionary
        entries = {"state": state}
    slots = {}
    for name, value in entries.items():
        if name == "step" and type(value) in (int, float) and abs(value) < 2**64:
            # DeepSpeed's own optimizers count in Python, and torch's in a tensor.
            step = file.in_pickle(Embedded(struct.pack("<f", value)))
            slots[name] = SavedLeaf(((), "float32"), [(NO_BOX, step)])
        elif type(name) is str:
            slots[name] = file.tensor(value) or file.object(value)
    return slots


def _world_size(value: Any) -> int:
    """Stages 1 and 2 give it once for each group."""
    counts = set(_numbers(value if type(value) is list else [value], "number of ranks"))
    if len(counts) > 1:
        raise UnsupportedError("its groups are partitioned over different ranks, as experts are")
    count = max(counts, default=0)
    if count < 1:
        raise Malformed("its number of ranks is impossible")
    if count > limits.RANKS:
        raise UnsupportedError(f"it is past the limit of {limits.RANKS:,} ranks")
    return count


def _dictionary(value: Any, what: str) -> dict[Any, Any]:
    items = {} if value is None else items_of(value)
    if items is None:
        raise Malformed(f"its {what} is no dictionary")
    return items


def _list(value: Any, what: str) -> list[Any]:
    if type(value) not in (list, tuple, type(None)):
        raise Malformed(f"its {what} is no list")
    return list(value or ())


def _numbers(value: Any, what: str) -> tuple[int, ...]:
    return tuple(map(whole_number, _list(value, what)))
