"""Put parameters' names in the place of an optimizer's numbers, for `rank_files`.

The names come from the groups' `param_names`, or from the model's order where the shapes allow
only one pairing. If any is uncertain, all numbers stay.
"""

from __future__ import annotations

from collections.abc import Mapping
from math import prod
from typing import Any

from dcp_inspect.formats.dtypes import item_size
from dcp_inspect.formats.index import Embedded, Storage
from dcp_inspect.formats.pickle.repickle import Repickler
from dcp_inspect.formats.pickle.unpickle import loads
from dcp_inspect.formats.torchzip.collector import Collector
from dcp_inspect.formats.torchzip.leaves import Leaves, SavedLeaf
from dcp_inspect.formats.torchzip.sharded import Sharding
from dcp_inspect.geometry.boxes import Boxes
from dcp_inspect.keys.selecting import KeyPath


def name_optimizer_state(
    collector: Collector, files: dict[str, Leaves], model: Mapping[str, Leaves]
) -> None:
    """Changes `files`, whose paths are such as ("optim", "state", number, slot), in place."""
    lists: dict[KeyPath, list[Any]] = {}
    for path, leaf in next(iter(files.values())).items():
        if path[1:2] == ("param_groups",):
            lists[path] = _list_in(leaf)
    groups = {path: list(map(str, found)) for path, found in lists.items() if path[-1] == "params"}
    numbers: list[str] = []
    recorded_names: list[str] = []
    for path, members in groups.items():
        numbers += members
        recorded_names += map(str, lists.get((*path[:-1], "param_names"), ()))
    if not numbers or not all(map(str.isdecimal, numbers)):
        return

    slots = _slots(files)
    parameters = _parameters(next(iter(model.values()), {}))
    is_complete = all(name in files for name in collector.ranks if name.startswith("optim_"))
    names = None
    if len(recorded_names) == len(numbers):
        names = recorded_names
    elif len(groups) == 1:
        names = _by_order(numbers, slots, parameters, is_complete)
    if names is None or len(set(names)) < len(names):
        collector.remarks.append(
            "The optimizer's state keeps its numbers, since the files do not show for certain "
            "which parameter each belongs to."
        )
        return

    name_of = dict(zip(numbers, names, strict=True))
    joined = {}  # flat pieces that add up to their parameter, now in its shape
    for path, pieces in slots.items():
        shape = parameters.get(name_of.get(str(path[2]), ""))
        if shape is not None and is_complete and _flat_length(pieces) == prod(shape):
            joined[path] = _joined(pieces, shape)
    for file, leaves in files.items():
        files[file] = {}
        for path, leaf in leaves.items():
            if path in groups and _list_in(leaf) == lists[path]:
                leaf = _list_leaf(leaf, [name_of[number] for number in groups[path]])
            elif path in joined:
                leaf = joined[path].pop(0)
            if path[1:2] == ("state",) and len(path) > 2:
                path = (*path[:2], name_of.get(str(path[2]), path[2]), *path[3:])
            files[file][path] = leaf


def _slots(files: Mapping[str, Leaves]) -> dict[KeyPath, list[SavedLeaf]]:
    """What the ranks hold of each slot of each parameter, in their order."""
    slots: dict[KeyPath, list[SavedLeaf]] = {}
    for leaves in files.values():
        for path, leaf in leaves.items():
            if path[1:2] == ("state",) and len(path) == 4:
                slots.setdefault(path, []).append(leaf)
    return slots


def _list_in(leaf: SavedLeaf) -> list[Any]:
    inside = leaf.piece.inside if leaf.kind is None else None
    value = loads(inside.data) if type(inside) is Embedded else None
    return value if type(value) is list and {*map(type, value)} <= {int, str} else []


def _list_leaf(leaf: SavedLeaf, names: list[str]) -> SavedLeaf:
    piece = leaf.piece._replace(inside=Embedded(Repickler(names).data))
    return leaf._replace(parts=[(leaf.parts[0][0], piece)])


def _parameters(model: Leaves) -> dict[str, tuple[int, ...]]:
    """Shapes by name, without tied duplicates. In a sharded model, plain tensors are buffers."""
    has_shards = any(leaf.sharding for leaf in model.values())
    shapes, seen = {}, set()
    for path, leaf in model.items():
        if leaf.kind and (leaf.sharding or not has_shards):
            places = tuple(piece for _, piece in leaf.parts if type(piece.inside) is Storage)
            if not places or places not in seen:
                shapes[".".join(map(str, path[1:]))] = leaf.kind[0]
            seen.add(places)
    return shapes


def _by_order(
    numbers: list[str],
    slots: Mapping[KeyPath, list[SavedLeaf]],
    parameters: Mapping[str, tuple[int, ...]],
    is_complete: bool,
) -> list[str] | None:
    """One group follows the model's order, but may leave parameters out. Only one way must fit."""
    shapes: dict[str, set[object]] = {number: set() for number in numbers}
    for path, leaves in slots.items():
        kind = leaves[0].kind
        if kind and kind[0] and str(path[2]) in shapes:
            length = _flat_length(leaves)
            if length is not None and not is_complete:
                return None
            shapes[str(path[2])].add(kind[0] if length is None else length)

    def first_fits(numbers: list[str], names: list[str]) -> list[str]:
        """Give each number the next name whose shape fits. It is shorter if names run out."""
        fitted: list[str] = []
        for name in names:
            if len(fitted) == len(numbers):
                break
            if shapes[numbers[len(fitted)]] <= {parameters[name], prod(parameters[name])}:
                fitted.append(name)
        return fitted

    # If the earliest pairing is also the latest, there is no other.
    earliest = first_fits(numbers, list(parameters))
    latest = first_fits(numbers[::-1], list(parameters)[::-1])[::-1]
    return earliest if earliest == latest and len(earliest) == len(numbers) else None


def _flat_length(pieces: list[SavedLeaf]) -> int | None:
    """With `use_orig_params`, FSDP1's ranks each hold a 1-D stretch of a parameter's state."""
    kinds = [leaf.kind for leaf in pieces if leaf.kind and not leaf.sharding]
    views = (leaf.piece.inside for leaf in pieces if not leaf.sharding)
    is_dense = all(type(view) is not Storage or view.strides is None for view in views)
    are_flat = all(len(shape) == 1 and dtype == kinds[0][1] for shape, dtype in kinds)
    if not kinds or len(kinds) < len(pieces) or not are_flat:
        return None
    return sum(kind[0][0] for kind in kinds) if is_dense else None


def _joined(pieces: list[SavedLeaf], shape: tuple[int, ...]) -> list[SavedLeaf]:
    leaves, start = [], 0
    for leaf in pieces:
        assert leaf.kind
        (count,), dtype = leaf.kind
        parts = leaf.piece.as_boxes(shape, start, count, item_size(dtype))
        leaves.append(SavedLeaf((shape, dtype), parts, Sharding((), Boxes.of([], len(shape)))))
        start += count
    return leaves
