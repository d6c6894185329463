"""A `torch.save` file for each rank, with DTensors or ShardedTensors, as verl and SkyRL write."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from functools import partial
from math import prod
from typing import Any

from dcp_inspect import limits
from dcp_inspect.errors import UsageError
from dcp_inspect.formats.dialect import Archives
from dcp_inspect.formats.dtypes import item_size
from dcp_inspect.formats.index import Embedded, Index, Storage
from dcp_inspect.formats.pickle.repickle import Repickler
from dcp_inspect.formats.pickle.unpickle import loads
from dcp_inspect.formats.torchzip.collector import Collector
from dcp_inspect.formats.torchzip.leaves import Flattener, Leaves, SavedLeaf, whole_box
from dcp_inspect.formats.torchzip.sharded import Sharding
from dcp_inspect.geometry.boxes import Boxes
from dcp_inspect.keys.selecting import KeyPath
from dcp_inspect.storage.store import FileInfo, Store
from dcp_inspect.wording import counted, some

RANK_FILES = Archives("a torch.save file for each rank")
IS_FIRM = True

_NAME = re.compile(r"(?!\._)(.+)_world_size_([1-9][0-9]{0,8})_rank_([0-9]{1,9})\.pt")
_OWN_STATE = re.compile(r"^(?!model\.)(.*[._])?(rng|random)(_states?)?($|\.)")
# These are the same on all ranks of a sound save, so a difference is left for check() to report.
_COMMON_STATE = re.compile(r"\.step$|(^|\.)param_groups\.|scheduler")

Files = dict[str, Leaves]
"""The files of one kind that can be read, in the order of their ranks."""


def owns(name: str) -> bool:
    found = _NAME.fullmatch(name)
    return found is not None and int(found[3]) < int(found[2]) <= limits.RANKS


def read(store: Store, listing: Mapping[str, FileInfo], chosen: str | None) -> Index:
    found = [_NAME.findall(name)[0] for name in listing if owns(name)]
    sizes = sorted({int(size) for _, size, _ in found})
    if chosen and owns(chosen):
        sizes = [int(_NAME.findall(chosen)[0][1])]
    if len(sizes) > 1:
        raise UsageError(
            f"{store.quoted()} holds saves by {' and by '.join(map(str, sizes))} ranks. Open a "
            "file of the one that you mean."
        )
    kinds = {kind for kind, size, _ in found if int(size) == sizes[0]}
    collector, unknown = Collector(store, listing), list[str]()
    model: Files = {}
    for kind in sorted(kinds, key=lambda kind: (kind != "model", kind != "optim", kind)):
        ranks = {f"{kind}_world_size_{sizes[0]}_rank_{r}.pt": r for r in range(sizes[0])}
        files = collector.read(ranks, partial(Flattener.of_root, prefix=(kind,)))
        model = files if kind == "model" else model
        if kind == "optim" and files:
            _name_optimizer_state(collector, files, model)
        merge(collector, files, [name for name in ranks if name not in files], _is_sharded(model))
        unknown += [] if files else ranks
    return collector.index(RANK_FILES, unknown)


def _is_sharded(files: Files) -> bool:
    return any(leaf.sharding for leaves in files.values() for leaf in leaves.values())


def merge(
    collector: Collector, files: Files, failed: Sequence[str], model_is_sharded: bool
) -> None:
    """Sharded tensors are joined. The rest are replicas, or else get a key for each rank."""
    held: dict[KeyPath, dict[str, SavedLeaf]] = {}
    for name, leaves in files.items():
        for path, leaf in leaves.items():
            held.setdefault(path, {})[name] = leaf
    has_shards, apart = _is_sharded(files), []
    for path, copies in held.items():
        key, first = ".".join(map(str, path)), next(iter(copies.values()))
        is_tensor = first.kind is not None
        # Beside a sharded model, FSDP1's flat moments are a rank's own even if they are equal.
        is_flat = model_is_sharded and "state" in path[:2] and len(whole_box(first.kind)[1]) == 1
        is_unconfirmed = is_tensor and bool(failed) and len(files) == 1 and not has_shards
        if any(leaf.sharding for leaf in copies.values()):
            _add_shards(collector, path, copies, failed)
        elif _COMMON_STATE.search(key) or not (
            _OWN_STATE.search(key) or is_flat or is_unconfirmed or _differ(list(copies.values()))
        ):
            for leaf in copies.values():
                collector.add(path, leaf)
            for name in failed:
                collector.add(path, collector.lost_leaf(name, first.kind))
        else:
            apart.append(key)
            _add_apart(collector, path, copies, failed)
    if apart := [key for key in apart if not _OWN_STATE.search(key)]:
        collector.remarks.append(
            f"The ranks hold values of their own for {counted(len(apart), 'key')} that no sharding "
            f"describes, so each rank's has a key that ends in `.rank_N`: {some(apart, 3)}."
        )


def _differ(copies: list[SavedLeaf]) -> bool:
    claims = [claim for leaf in copies if (claim := leaf.piece.claim) is not None]
    kinds = {leaf.kind for leaf in copies}
    return len(kinds) > 1 or any(claim != claims[0] for claim in claims)


def _add_shards(
    collector: Collector, path: KeyPath, copies: dict[str, SavedLeaf], failed: Sequence[str]
) -> None:
    files = {collector.ranks[name]: name for name in failed}
    kind = next(iter(copies.values())).kind
    searched = set()
    for leaf in copies.values():
        collector.add(path, leaf)
        sharding = leaf.sharding if files and leaf.kind == kind else None
        if sharding is None or (mesh := tuple(sharding.ranks[:2])) in searched:
            continue
        searched.add(mesh)
        for row, rank in enumerate(sharding.ranks):
            if rank in files:
                collector.add(path, collector.lost_leaf(files[rank], kind, sharding.boxes.box(row)))


def _add_apart(
    collector: Collector, path: KeyPath, copies: dict[str, SavedLeaf], failed: Sequence[str]
) -> None:
    kinds = {leaf.kind for leaf in copies.values()}
    kind = kinds.pop() if len(kinds) == 1 else None  # of a lost rank's, as far as others tell
    every = copies | {name: collector.lost_leaf(name, kind) for name in failed}
    for name in sorted(every, key=lambda name: collector.ranks[name] or 0):
        collector.add((*path, f"rank_{collector.ranks[name]}"), every[name])


def _name_optimizer_state(collector: Collector, files: Files, model: Files) -> None:
    """Put parameters' names in the place of their numbers, if all of them are certain."""
    first = next(iter(files.values()))
    lists = {path: _list_in(leaf) for path, leaf in first.items() if path[1:2] == ("param_groups",)}
    groups = {path: [*map(str, found)] for path, found in lists.items() if path[-1] == "params"}
    numbers = [number for group in groups.values() for number in group]
    slots: dict[KeyPath, list[SavedLeaf]] = {}
    for leaves in files.values():
        for path, leaf in leaves.items():
            if path[1:2] == ("state",) and len(path) == 4:
                slots.setdefault(path, []).append(leaf)
    if not numbers or not all(map(str.isdecimal, numbers)):
        return
    parameters = _parameters(next(iter(model.values()), {}))
    given = [name for path in groups for name in lists.get((*path[:-1], "param_names"), ())]
    names: list[str] | None = [*map(str, given)] if len(given) == len(numbers) else None
    is_complete = all(name in files for name in collector.ranks if name.startswith("optim_"))
    if names is None and len(groups) == 1:
        names = _by_order(numbers, slots, parameters, is_complete)
    if names is None or len(set(names)) < len(names):
        collector.remarks.append(
            "The optimizer's state keeps its numbers, since the files do not show for certain "
            "which parameter each belongs to."
        )
        return
    named = dict(zip(numbers, names, strict=True))
    joined = {}
    for path, pieces in slots.items():
        shape = parameters.get(named.get(str(path[2]), ""))
        if shape is not None and is_complete and _flat_length(pieces) == prod(shape):
            joined[path] = _joined(pieces, shape)
    for name, leaves in files.items():
        files[name] = {}
        for path, leaf in leaves.items():
            if path in groups and _list_in(leaf) == lists[path]:
                leaf = _list_leaf(leaf, [named[number] for number in groups[path]])
            elif path in joined:
                leaf = joined[path].pop(0)
            if path[1:2] == ("state",) and len(path) > 2:
                path = (*path[:2], named.get(str(path[2]), path[2]), *path[3:])
            files[name][path] = leaf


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
        if (kind := leaves[0].kind) and kind[0] and str(path[2]) in shapes:
            length = _flat_length(leaves)
            if length is not None and not is_complete:
                return None
            shapes[str(path[2])].add(kind[0] if length is None else length)

    def fitted(numbers: list[str], names: list[str]) -> list[str | None]:
        left = iter(names)
        fits = (
            (n for n in left if shapes[number] <= {parameters[n], prod(parameters[n])})
            for number in numbers
        )
        return [next(candidates, None) for candidates in fits]

    earliest, latest = fitted(numbers, [*parameters]), fitted(numbers[::-1], [*parameters][::-1])
    return [*map(str, earliest)] if earliest == latest[::-1] and None not in earliest else None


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
