"""DeepSpeed ZeRO 1 to 3. Flat partitions become tensors in their parameters' shapes.

Keys are those of `{"model": model_state, "optim": optimizer_state}` from torch's `get_state_dict`.
"""

from __future__ import annotations

import re
import struct
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod
from statistics import mode
from typing import Any, NamedTuple

from dcp_inspect import limits
from dcp_inspect.errors import UnsupportedError
from dcp_inspect.formats.dialects import torch_files
from dcp_inspect.formats.dialects.rank_files import merge
from dcp_inspect.formats.dtypes import item_size
from dcp_inspect.formats.index import Dialect, Embedded, Index, Storage, Unreadable
from dcp_inspect.formats.index_builder import NO_BOX, Malformed, shape_of, whole_number
from dcp_inspect.formats.names import natural_order
from dcp_inspect.formats.pickle.placeholder import contents, field_of
from dcp_inspect.formats.pickle.repickle import Repickler
from dcp_inspect.formats.torchzip.collector import Collector
from dcp_inspect.formats.torchzip.leaves import Flattener, Leaves, Piece, SavedLeaf, items_of
from dcp_inspect.keys.selecting import KeyPath
from dcp_inspect.storage.store import FileInfo, Store
from dcp_inspect.wording import counted, some

ZERO = Dialect.of_archives("DeepSpeed ZeRO")
IS_FIRM = True

_OPTIMIZER = re.compile(r"((?:bf16_)?)zero_pp_rank_([0-9]{1,6})_mp_rank_00_optim_states\.pt")
_MODEL = re.compile(r"(?:zero_pp_rank_([0-9]{1,6})_)?mp_rank_00_model_states\.pt")
_OTHER_PARALLELISM = {
    "pipeline layers": re.compile(r"layer_[0-9]+-(model_[0-9]+-)?model_states\.pt"),
    "experts": re.compile(
        r"(layer_[0-9]+_)?(expert|expp_rank)_[0-9]+_mp_rank_[0-9]+_\w+_states\.pt"
    ),
    "tensor or pipeline parallel ranks": re.compile(r"\w*mp_rank_0*[1-9][0-9]*_\w+_states\.pt"),
}
_DESCRIPTION = {"module", "buffer_names", "param_shapes", "shared_params", "optimizer"}
_DESCRIPTION |= {"frozen_param_shapes", "frozen_param_fragments"}
_WEIGHTS = ""  # among the optimizer's slots
_MOST_PADDING = 256  # elements for each rank, at the end of a flat buffer
_Shapes = dict[str, tuple[int, ...]]


def owns(name: str) -> bool:
    return any(rule.fullmatch(name) for rule in (_OPTIMIZER, _MODEL, *_OTHER_PARALLELISM.values()))


class _Stretch(NamedTuple):
    """`numel` row-major elements of a parameter from `start` on, which lie `at` in a partition."""

    rank: int
    start: int
    numel: int
    at: int


@dataclass
class _ModelFile:
    world_size: int
    groups: list[_Shapes]  # the parameters in each flat buffer
    frozen: _Shapes
    ties: dict[str, str]
    module: Leaves
    buffers: set[str]
    fragments: Leaves
    rest: Leaves


@dataclass
class _OptimizerFile:
    is_stage_3: bool
    world_size: int
    flats: list[dict[str, SavedLeaf]]  # for each flat buffer, its weights and its state by slot
    paddings: list[tuple[int, ...]]
    members: list[tuple[int, ...]]  # the flat buffers of each of the optimizer's groups
    rest: Leaves


def read(store: Store, listing: Mapping[str, FileInfo], chosen: str | None) -> Index:
    _refuse_other_parallelism(store, listing)
    present = sorted(listing, key=natural_order)
    model_ranks = {n: int(m[1] or 0) for n in present if (m := _MODEL.fullmatch(n))}
    optimizer_ranks = {n: int(m[2]) for n in present if (m := _OPTIMIZER.fullmatch(n))}
    has_model_per_rank = any(name.startswith("zero") for name in model_ranks)
    if not optimizer_ranks and not has_model_per_rank:
        index = torch_files.read_one(store, listing, next(iter(model_ranks)))
        is_zero = any(key.startswith("param_shapes.") for key in index.keys)
        remark = "ZeRO's optimizer files are not here, so this is the model file alone, as it is."
        if not is_zero or chosen:
            return replace(index, remarks=(remark,) if is_zero else ())
    collector = Collector(store, listing)
    models = collector.read(model_ranks or {"mp_rank_00_model_states.pt": 0}, _model_file)
    if not models:
        error = next(iter(collector.failed.values()))
        error.args = (f"{error} Only it has the parameters' names and shapes.", error.code)
        raise error
    optimizers = collector.read(optimizer_ranks, _optimizer_file)
    world_size = mode(file.world_size for file in (optimizers or models).values())
    collector.require_few_absent(world_size - len(optimizer_ranks))
    prefix = _OPTIMIZER.findall(min(optimizer_ranks))[0][0] if optimizer_ranks else ""
    names = [f"zero_pp_rank_{rank}_mp_rank_00_{{}}_states.pt" for rank in range(world_size)]
    optimizer_names = [prefix + name.format("optim") for name in names]
    model_names = [n.format("model") for n in names] if has_model_per_rank else list(models)
    for due in (optimizer_names, model_names):  # those left are absent, and so are noted as lost
        collector.read({n: r for r, n in enumerate(due) if n not in collector.ranks}, _model_file)
    for name in {*models, *optimizers} - {*optimizer_names, *model_names}:
        collector.reject(name, f"the save has {counted(world_size, 'rank')}, and no such file")
    zero = _Assembly(collector, models, optimizers, model_names, optimizer_names)
    if optimizers and not zero.optimizers:
        raise UnsupportedError(
            f"None of the ZeRO partitions in {store.quoted()} fit the parameters that its model "
            "file lists. That file is from another run, or the optimizer was offloaded to NVMe."
        )
    if collector.failed and not zero.is_stage_3:
        collector.remarks.append(
            "The model file has whole weights in training precision. It opens by itself in a "
            "folder without optimizer files."
        )
    zero.add_all()
    stage = "3" if zero.is_stage_3 else "1 or 2"
    sharding = f"ZeRO stage {stage}: flat partitions over {counted(world_size, 'rank')}"
    return collector.index(replace(ZERO, sharding=sharding))


def _refuse_other_parallelism(store: Store, listing: Mapping[str, FileInfo]) -> None:
    for what, rule in _OTHER_PARALLELISM.items():
        if files := sorted(filter(rule.fullmatch, listing), key=natural_order):
            raise UnsupportedError(
                f"{store.quoted()} is a DeepSpeed checkpoint with files for {what} "
                f"({some(files, 3)}). Each holds a part of the model, and how the parts join is "
                "not read here. DeepSpeed's ds_to_universal.py joins them."
            )


def _items(value: Any, what: str) -> dict[Any, Any]:
    items = {} if value is None else items_of(value)
    if items is None:
        raise Malformed(f"its {what} is no dictionary")
    return items


def _list(value: Any, what: str) -> list[Any]:
    if type(value) not in (list, tuple, type(None)):
        raise Malformed(f"its {what} is no list")
    return list(value or ())


def _world_size(value: Any) -> int:
    counts = {whole_number(count) for count in (value if type(value) is list else [value])}
    if len(counts) > 1:
        raise UnsupportedError("its groups are partitioned over different ranks, as experts are")
    if not 0 < (count := max(counts, default=0)) <= limits.RANKS:
        raise Malformed("its number of ranks is impossible")
    return count


def _model_file(file: Flattener) -> _ModelFile:
    def shapes(value: Any) -> _Shapes:
        items = _items(value, "table of shapes")
        if {*map(type, items)} - {str}:
            raise Malformed("a parameter's name is not text")
        return {name: shape_of(contents(shape)) for name, shape in items.items()}

    root = _items(file.saved.root, "top")
    if type(ranks := root.get("mp_world_size")) is int and ranks > 1:
        raise UnsupportedError(f"it holds one of {ranks} tensor or pipeline parallel parts")
    groups = root.get("param_shapes")
    if groups is None:
        raise UnsupportedError("it has no param_shapes, which DeepSpeed writes from 0.6 on")
    ties = root.get("shared_params")
    pairs = _list(ties, "ties") if items_of(ties) is None else list(_items(ties, "ties").items())
    flat_groups = [
        *map(shapes, [groups] if items_of(groups) is not None else _list(groups, "groups"))
    ]
    if sum(map(len, flat_groups)) > len({name for group in flat_groups for name in group}):
        raise Malformed("it puts a parameter in several groups")
    return _ModelFile(
        _world_size(root.get("dp_world_size")),
        flat_groups,
        shapes(root.get("frozen_param_shapes")),
        dict(p for p in pairs if type(p) in (list, tuple) and [*map(type, p)] == [str, str]),
        file.leaves(_items(root.get("module"), "module"), ()),
        {name for name in _list(root.get("buffer_names"), "buffers") if type(name) is str},
        file.leaves(_items(root.get("frozen_param_fragments"), "frozen parameters"), ()),
        file.leaves({key: value for key, value in root.items() if key not in _DESCRIPTION}, ()),
    )


def _optimizer_file(file: Flattener) -> _OptimizerFile:
    def slot(name: str, value: Any) -> SavedLeaf:
        if name == "step" and type(value) in (int, float) and abs(value) < 2**64:
            # DeepSpeed's own optimizers count in Python, and torch's in a tensor.
            step = file.in_pickle(Embedded(struct.pack("<f", value)))
            return SavedLeaf(((), "float32"), [(NO_BOX, step)])
        return file.tensor(value) or file.object(value)

    zero = _items(field_of(file.saved.root, "optimizer_state_dict"), "optimizer state")
    is_stage_3 = "fp32_flat_groups" in zero
    weights = zero.get("fp32_flat_groups" if is_stage_3 else "single_partition_of_fp32_groups")
    if weights is None:
        raise Malformed("it has no partitions of master weights")
    base = zero.get("optimizer_state_dict" if is_stage_3 else "base_optimizer_state")
    # An elastic checkpoint has a list of states, and no groups.
    base = {"state": dict(enumerate(base))} if type(base) is list else _items(base, "optimizer")
    states = _items(base.get("state"), "optimizer state")
    flats = []
    for number, flat in enumerate(_list(weights, "master weights")):
        state = _items(states.get(number), "optimizer state")
        slots = {name: slot(name, value) for name, value in state.items() if type(name) is str}
        flats.append(slots | {_WEIGHTS: slot(_WEIGHTS, flat)})
    groups = [_items(group, "group") for group in _list(base.get("param_groups"), "groups")]
    settings = [{key: value for key, value in g.items() if key != "params"} for g in groups]
    rest = {"optim": {"param_groups": settings}} if settings else {}
    paddings = _list(zero.get("param_alignment_paddings"), "paddings")
    return _OptimizerFile(
        is_stage_3,
        _world_size(zero.get("partition_count")),
        flats,
        [tuple(map(whole_number, _list(gaps, "paddings"))) for gaps in paddings],
        [tuple(map(whole_number, _list(group.get("params"), "group"))) for group in groups],
        file.leaves(rest | {key: zero[key] for key in ("loss_scaler",) if key in zero}, ()),
    )


def _length(leaf: SavedLeaf | None) -> int | None:
    """Of a flat tensor whose elements lie in a row."""
    if leaf is None or leaf.kind is None or len(leaf.kind[0]) != 1 or leaf.sharding:
        return None
    is_strided = type(leaf.piece.inside) is Storage and leaf.piece.inside.strides
    return None if is_strided else leaf.kind[0][0]


class _Assembly:
    """Cuts the flat buffers into parameters. The names of both kinds of file are by rank."""

    def __init__(
        self,
        collector: Collector,
        models: dict[str, _ModelFile],
        optimizers: dict[str, _OptimizerFile],
        model_names: list[str],
        optimizer_names: list[str],
    ) -> None:
        self.collector = collector
        self.model_names, self.optimizer_names = model_names, optimizer_names
        self.model, self.world_size = next(iter(models.values())), len(optimizer_names)
        self.first = next((o for o in optimizers.values() if o.world_size == self.world_size), None)
        self.is_stage_3 = self.first.is_stage_3 if self.first else model_names[0].startswith("zero")
        # For each parameter: its flat buffer, and the stretch of it that each rank holds.
        self.stretches: dict[str, tuple[int, list[_Stretch]]] = {}
        lengths = [self._cut(number, shapes) for number, shapes in enumerate(self.model.groups)]
        for name, file in optimizers.items():
            rank = collector.ranks[name]
            if name not in collector.failed and not self._fits(file, rank, lengths):
                collector.reject(name, "its partitions do not fit the model file's parameters")
        for name, model in models.items():
            if (model.groups, model.frozen) != (self.model.groups, self.model.frozen):
                collector.reject(name, "it has other parameters than the first model file")
        self.models = {n: m for n, m in models.items() if n not in collector.failed}
        self.optimizers = {n: o for n, o in optimizers.items() if n not in collector.failed}

    def _cut(self, number: int, shapes: _Shapes) -> tuple[int, int]:
        """Returns the elements in each rank's partition, and in the whole buffer."""
        ranks, at, first = self.world_size, 0, self.first
        if self.is_stage_3:
            for name, shape in shapes.items():
                self.stretches[name] = number, _even_stretches(prod(shape), ranks, at)
                at += -(-prod(shape) // ranks)
            return at, at * ranks
        paddings = first.paddings[number] if first and number < len(first.paddings) else ()
        gaps = dict(zip(shapes, map(abs, paddings), strict=False))
        total = sum(map(prod, shapes.values())) + sum(gaps.values())
        flats = first.flats[number].values() if first and number < len(first.flats) else ()
        size = max((_length(leaf) or 0 for leaf in flats), default=0)
        if not total <= size * ranks < total + _MOST_PADDING * ranks:
            size = 2 * -(-total // (2 * ranks))  # DeepSpeed aligns partitions to two elements
        for name, shape in shapes.items():
            end = at + prod(shape)
            held = range(at // size, (end - 1) // size + 1) if end > at else ()
            bounds = ((rank, max(at, rank * size), min(end, (rank + 1) * size)) for rank in held)
            stretches = [
                _Stretch(r, low - at, high - low, low - r * size) for r, low, high in bounds
            ]
            self.stretches[name] = number, stretches
            at = end + gaps.get(name, 0)
        return size, total

    def _fits(self, file: _OptimizerFile, rank: int | None, lengths: list[tuple[int, int]]) -> bool:
        """A partition may lack the padding at the buffer's end, and nothing else."""
        assert self.first and rank is not None
        form = file.world_size, file.is_stage_3, file.paddings, len(file.flats)
        if form != (self.world_size, self.is_stage_3, self.first.paddings, len(lengths)):
            return False
        return all(
            _length(flats[_WEIGHTS]) in range(max(0, min(size, total - rank * size)), size + 1)
            for flats, (size, total) in zip(file.flats, lengths, strict=True)
        )

    def add_all(self) -> None:
        collector, model = self.collector, self.model
        shapes = {name: shape for group in model.groups for name, shape in group.items()}
        order = dict.fromkeys([*(str(path[0]) for path in model.module), *shapes, *model.frozen])
        ties = self._ties()
        for name in order:
            owner = ties.get(name, name) if name not in shapes else name
            if owner in shapes:
                self._add_slot(("model", name), owner, shapes[owner], _WEIGHTS)
            elif self.is_stage_3 and owner in model.frozen:
                self._add_frozen(name, owner)
            else:
                self._add_whole(name)
        for name in filter(shapes.__contains__, order):
            flats = (file.flats[self.stretches[name][0]] for file in self.optimizers.values())
            for slot in dict.fromkeys(slot for flat in flats for slot in flat if slot != _WEIGHTS):
                self._add_slot(("optim", "state", name, slot), name, shapes[name], slot)
        for names, files in (
            (self.optimizer_names, self.optimizers),
            (self.model_names, self.models),
        ):
            failed = [name for name in names if name not in files]
            merge(collector, {name: file.rest for name, file in files.items()}, failed, False)
        self._add_parameter_lists(list(order))

    def _ties(self) -> dict[str, str]:
        """Only rank 0 lists them. In stages 1 and 2 they also show as one place in a storage."""
        ties = {a: o for model in self.models.values() for a, o in model.ties.items()}
        owners: dict[object, str] = {}
        for is_owner in (True, False):
            for path, leaf in self.model.module.items():
                if leaf.kind and not leaf.sharding and type(leaf.piece.inside) is Storage:
                    name, place = str(path[0]), (leaf.kind, leaf.piece)
                    if is_owner and name in self.stretches:
                        owners[place] = name
                    elif not is_owner and place in owners:
                        ties.setdefault(name, owners[place])
        return ties

    def _add_slot(self, path: KeyPath, name: str, shape: tuple[int, ...], slot: str) -> None:
        number, stretches = self.stretches[name]
        held = {n: file.flats[number].get(slot) for n, file in self.optimizers.items()}
        example = next(filter(None, held.values()), SavedLeaf(((0,), "float32"), []))
        if example.kind is None or not example.kind[0]:  # a step, which the whole buffer shares
            for stretch in stretches or [_Stretch(0, 0, 0, 0)]:
                if leaf := held.get(self.optimizer_names[stretch.rank]):
                    self.collector.add(path, leaf)
            if not any(held.get(self.optimizer_names[s.rank]) for s in stretches):
                self.collector.add(path, example)
        else:
            self._add_stretches(
                path, (shape, example.kind[1]), stretches, self.optimizer_names, held
            )

    def _add_frozen(self, name: str, owner: str) -> None:
        shape = self.model.frozen[owner]
        held = {n: file.fragments.get((owner,)) for n, file in self.models.items()}
        dtype = next((leaf.kind[1] for leaf in held.values() if leaf and leaf.kind), "float32")
        stretches = _even_stretches(prod(shape), self.world_size, 0)
        self._add_stretches(("model", name), (shape, dtype), stretches, self.model_names, held)

    def _add_stretches(
        self,
        path: KeyPath,
        kind: tuple[tuple[int, ...], str],
        stretches: list[_Stretch],
        names: list[str],
        held: Mapping[str, SavedLeaf | None],
    ) -> None:
        shape, dtype = kind
        parts, width = [], item_size(dtype)
        for rank, start, count, at in stretches:
            name = names[min(rank, len(names) - 1)]
            flat, end = held.get(name), at + count
            if name not in held:
                piece = self.collector.lost(name)
            elif flat and flat.kind and flat.kind[1] == dtype and (_length(flat) or 0) >= end:
                piece = flat.piece._replace(start=flat.piece.start + at * width)
            else:
                reason = "it does not lie in the flat buffer as its parameter does"
                piece = Piece(name, 0, 0, Unreadable(reason))
            parts += piece.as_boxes(shape, start, count, width)
        self.collector.add(path, SavedLeaf(kind, parts))

    def _add_whole(self, name: str) -> None:
        """A buffer or, before stage 3, a frozen weight. As in DeepSpeed, the first rank's."""
        model, failed = self.model, self.collector.failed
        for path, leaf in self._module_entries.get(name, ()):
            if self.is_stage_3 and leaf.kind and leaf.kind[0] == (0,) and name not in model.buffers:
                if self.model_names[0] in failed:
                    piece = self.collector.lost(self.model_names[0])  # only it lists the ties
                else:
                    reason = "the save has only an empty stand-in, as for an excluded frozen weight"
                    piece = leaf.piece._replace(inside=Unreadable(reason))
                self.collector.add(("model", *path), SavedLeaf(None, [(NO_BOX, piece)]))
                continue
            self.collector.add(("model", *path), leaf)

    @cached_property
    def _module_entries(self) -> dict[str, list[tuple[KeyPath, SavedLeaf]]]:
        entries: dict[str, list[tuple[KeyPath, SavedLeaf]]] = {}
        for path, leaf in (self.model.fragments | self.model.module).items():
            entries.setdefault(str(path[0]), []).append((path, leaf))
        return entries

    def _add_parameter_lists(self, order: list[str]) -> None:
        for name, file in list(self.optimizers.items())[:1]:
            for number, flats in enumerate(file.members):
                members = [
                    n for n in order if n in self.stretches and self.stretches[n][0] in flats
                ]
                piece = Piece(name, 0, 0, Embedded(Repickler(members).data))
                self.collector.add(
                    ("optim", "param_groups", number, "params"), SavedLeaf(None, [(NO_BOX, piece)])
                )


def _even_stretches(numel: int, ranks: int, at: int) -> list[_Stretch]:
    """Stage 3 gives each rank an equal share of every parameter, and pads the last."""
    share = max(1, -(-numel // ranks))
    return [_Stretch(s // share, s, min(share, numel - s), at) for s in range(0, numel, share)]
