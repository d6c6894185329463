"""A `torch.save` file for each rank, with DTensors or ShardedTensors, as verl and SkyRL write."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from functools import partial

from dcp_inspect import limits
from dcp_inspect.errors import UsageError
from dcp_inspect.formats.dialect import Archives
from dcp_inspect.formats.dialects.optimizer_names import name_optimizer_state
from dcp_inspect.formats.index import Index
from dcp_inspect.formats.torchzip.collector import Collector
from dcp_inspect.formats.torchzip.leaves import Flattener, Leaves, SavedLeaf, whole_box
from dcp_inspect.keys.selecting import KeyPath
from dcp_inspect.storage.store import FileInfo, Store
from dcp_inspect.wording import counted, some

RANK_FILES = Archives("a torch.save file for each rank")
IS_FIRM = True

_NAME = re.compile(r"(?!\._)(.+)_world_size_([1-9][0-9]{0,8})_rank_([0-9]{1,9})\.pt")
_PER_RANK_STATE = re.compile(r"^(?!model\.)(.*[._])?(rng|random)(_states?)?($|\.)")
# These are the same on all ranks of a sound save, so a difference is left for check() to report.
_COMMON_STATE = re.compile(r"\.step$|(^|\.)param_groups\.|scheduler")

Files = dict[str, Leaves]
"""The files of one kind that can be read, in the order of their ranks."""


def owns(name: str) -> bool:
    found = _NAME.fullmatch(name)
    return found is not None and int(found[3]) < int(found[2]) <= limits.RANKS


def read(store: Store, listing: Mapping[str, FileInfo], chosen: str | None) -> Index:
    kinds_by_size: dict[int, set[str]] = {}
    for name in filter(owns, listing):
        kind, size, _ = _NAME.findall(name)[0]
        kinds_by_size.setdefault(int(size), set()).add(kind)
    sizes = sorted(kinds_by_size)
    if chosen and owns(chosen):
        sizes = [int(_NAME.findall(chosen)[0][1])]
    if len(sizes) > 1:
        raise UsageError(
            f"{store.quoted()} holds saves by {' and by '.join(map(str, sizes))} ranks. Open a "
            "file of the one that you mean."
        )
    (world_size,) = sizes
    collector = Collector(store, listing)
    model: Files = {}
    unknown: list[str] = []  # lost files of a kind of which no other is left to tell their keys
    # The model comes first, since it names the optimizer's state.
    for kind in sorted(kinds_by_size[world_size], key=lambda k: (k != "model", k != "optim", k)):
        ranks = {f"{kind}_world_size_{world_size}_rank_{r}.pt": r for r in range(world_size)}
        files = collector.read(ranks, partial(Flattener.of_root, prefix=(kind,)))
        if not files:
            unknown += ranks
        elif kind == "model":
            model = files
        elif kind == "optim":
            name_optimizer_state(collector, files, model)
        merge(collector, files, [name for name in ranks if name not in files], _is_sharded(model))
    return collector.index(RANK_FILES, unknown)


def _is_sharded(files: Files) -> bool:
    return any(leaf.sharding for leaves in files.values() for leaf in leaves.values())


def merge(
    collector: Collector, files: Files, failed: Sequence[str], model_is_sharded: bool
) -> None:
    """Sharded tensors are joined. The rest are replicas, or else get a key for each rank."""
    held: dict[KeyPath, dict[str, SavedLeaf]] = {}
    for name, file in files.items():
        for path, leaf in file.items():
            held.setdefault(path, {})[name] = leaf
    # With one file left and no sharding in it, nothing shows that the lost ones held the same.
    is_last_file = bool(failed) and len(files) == 1 and not _is_sharded(files)
    unexpected = []
    for path, copies in held.items():
        leaves = list(copies.values())
        if any(leaf.sharding for leaf in leaves):
            _add_shards(collector, path, copies, failed)
            continue
        key, kind = ".".join(map(str, path)), leaves[0].kind
        # Beside a sharded model, FSDP1's flat moments are a rank's own even if they are equal.
        is_flat = model_is_sharded and "state" in path[:2] and len(whole_box(kind)[1]) == 1
        is_unconfirmed = is_last_file and kind is not None
        if _COMMON_STATE.search(key):
            _add_replicas(collector, path, leaves, failed)
        elif _PER_RANK_STATE.search(key):
            _add_apart(collector, path, copies, failed)
        elif is_flat or is_unconfirmed or _differ(leaves):
            _add_apart(collector, path, copies, failed)
            unexpected.append(key)
        else:
            _add_replicas(collector, path, leaves, failed)
    if unexpected:
        collector.remarks.append(
            f"The ranks hold values of their own for {counted(len(unexpected), 'key')} that no "
            "sharding describes, so each rank's has a key that ends in `.rank_N`: "
            f"{some(unexpected, 3)}."
        )


def _add_replicas(
    collector: Collector, path: KeyPath, leaves: list[SavedLeaf], failed: Sequence[str]
) -> None:
    for leaf in leaves:
        collector.add(path, leaf)
    for name in failed:
        collector.add(path, collector.lost_leaf(name, leaves[0].kind))


def _differ(copies: list[SavedLeaf]) -> bool:
    """Going by shapes and recorded checksums. No values are read."""
    claims = [leaf.piece.claim for leaf in copies]
    claims = [claim for claim in claims if claim is not None]
    kinds = {leaf.kind for leaf in copies}
    return len(kinds) > 1 or any(claim != claims[0] for claim in claims)


def _add_shards(
    collector: Collector, path: KeyPath, copies: dict[str, SavedLeaf], failed: Sequence[str]
) -> None:
    """Each file's part, and the parts that the sharding gives to ranks whose files are lost."""
    files = {collector.ranks[name]: name for name in failed}
    kind = next(iter(copies.values())).kind
    searched = set()
    for leaf in copies.values():
        collector.add(path, leaf)
        sharding = leaf.sharding if files and leaf.kind == kind else None
        if sharding is None:
            continue
        mesh = tuple(sharding.ranks[:2])  # enough to tell sub-meshes apart
        if mesh in searched:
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
