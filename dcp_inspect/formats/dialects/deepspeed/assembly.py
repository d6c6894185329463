"""Turn the parsed files of one ZeRO save into keys: weights, optimizer state, and the rest."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property
from math import prod
from typing import NamedTuple

from dcp_inspect.formats.dialects.deepspeed.partitions import (
    FlatBuffer,
    Stretch,
    Stretches,
    cut_each_parameter,
    cut_whole_buffer,
)
from dcp_inspect.formats.dialects.deepspeed.saved_files import ModelFile, OptimizerFile
from dcp_inspect.formats.dialects.rank_files import merge
from dcp_inspect.formats.dtypes import item_size
from dcp_inspect.formats.index import Embedded, Storage, Unreadable
from dcp_inspect.formats.index_builder import NO_BOX
from dcp_inspect.formats.pickle.repickle import Repickler
from dcp_inspect.formats.torchzip.collector import Collector
from dcp_inspect.formats.torchzip.leaves import Leaves, Piece, SavedLeaf
from dcp_inspect.keys.selecting import KeyPath
from dcp_inspect.wording import quoted, shape_text, some

_ONLY_STAND_IN = (
    "ZeRO-3 saved only an empty stand-in for it: it is in neither the optimizer's partitions nor "
    "the frozen parameters' fragments"
)
_NO_FRAGMENT = "the save lists it as a frozen parameter, but lacks fragments of it"

FlatTensors = Mapping[str, SavedLeaf | None]
"""One slot's tensor in each file that can be read. None where that file lacks it."""


class _Slot(NamedTuple):
    """One kind of optimizer state, of one flat buffer."""

    tensors: FlatTensors
    example: SavedLeaf
    stretches: Stretches | None  # None if it is arranged in an unknown way


class Assembly:
    """The constructor rejects files that do not fit the others. `add_all` fills the collector.

    `model_names` and `optimizer_names` are all the files that are due, by rank.
    """

    def __init__(
        self,
        collector: Collector,
        models: dict[str, ModelFile],
        optimizers: dict[str, OptimizerFile],
        model_names: list[str],
        optimizer_names: list[str],
    ) -> None:
        self.collector = collector
        self.model_names = model_names
        self.optimizer_names = optimizer_names
        self.world_size = len(optimizer_names)
        self.missing_weights: dict[str, str] = {}
        self._refused_slots: dict[str, None] = {}

        # The first file of each kind describes the save.
        self.model = next(iter(models.values()))
        fitting = (file for file in optimizers.values() if file.world_size == self.world_size)
        self._first = next(fitting, None)
        if self._first:
            self.is_stage_3 = self._first.is_stage_3
        else:
            self.is_stage_3 = model_names[0].startswith("zero")
        self.buffers = [self._cut(number) for number in range(len(self.model.groups))]
        self.buffer_of: dict[str, int] = {}
        for number, shapes in enumerate(self.model.groups):
            self.buffer_of |= dict.fromkeys(shapes, number)

        for name, file in optimizers.items():
            if name not in collector.failed and not self._fits(file, collector.ranks[name] or 0):
                collector.reject(name, "its partitions do not fit the model file's parameters")
        for name, model in models.items():
            if (model.groups, model.frozen) != (self.model.groups, self.model.frozen):
                collector.reject(name, "it has other parameters than the first model file")
        failed = collector.failed
        self.models = {name: file for name, file in models.items() if name not in failed}
        self.optimizers = {name: file for name, file in optimizers.items() if name not in failed}

    def _cut(self, number: int) -> FlatBuffer:
        shapes, first = self.model.groups[number], self._first
        if self.is_stage_3:
            return cut_each_parameter(shapes, self.world_size)
        paddings: Sequence[int] = ()
        if first and number < len(first.paddings):
            paddings = first.paddings[number]
        length = 0
        if first and number < len(first.partitions):
            length = _flat_length(first.partitions[number].weights) or 0
        return cut_whole_buffer(shapes, self.world_size, paddings, length)

    def _fits(self, file: OptimizerFile, rank: int) -> bool:
        """Only the weights decide. An optimizer may keep state of any size beside them."""
        assert self._first
        form = file.world_size, file.is_stage_3, file.paddings, len(file.partitions)
        if form != (self.world_size, self.is_stage_3, self._first.paddings, len(self.buffers)):
            return False
        pairs = zip(self.buffers, file.partitions, strict=True)
        return all(buffer.fits(rank, _flat_length(part.weights)) for buffer, part in pairs)

    def add_all(self) -> None:
        order = list(dict.fromkeys([*self._module_entries, *self.buffer_of, *self.model.frozen]))
        trained = [name for name in order if name in self.buffer_of]
        self._add_weights(order)
        self._add_optimizer_state(trained)
        self._add_rest(self.optimizer_names, self.optimizers)
        self._add_rest(self.model_names, self.models)
        self._add_parameter_lists(trained)
        if self._refused_slots:
            self.collector.remarks.append(
                f"The optimizer state {some(self._refused_slots)} is arranged in a way that is not "
                "known here, so those keys cannot be read. The weights are not affected."
            )
        if self.is_stage_3 and self.model.excludes_frozen:
            self.collector.remarks.append(
                "It was saved with exclude_frozen_parameters=True, so any frozen weights are not "
                "listed. They are in the model that the run started from."
            )

    def _add_weights(self, names: list[str]) -> None:
        ties = self._ties()
        for name in names:
            owner = name if name in self.buffer_of else ties.get(name, name)
            if owner in self.buffer_of:
                self._add_master_weight(name, owner)
            elif self.is_stage_3 and owner in self.model.frozen:
                self._add_frozen(name, owner)
            elif not self._was_excluded(owner):
                self._add_whole(name)

    def _was_excluded(self, owner: str) -> bool:
        """DeepSpeed leaves the alias of a frozen weight behind when it is told to exclude that."""
        return self.is_stage_3 and self.model.excludes_frozen and owner not in self._module_entries

    def _ties(self) -> dict[str, str]:
        """Only rank 0 lists them. In stages 1 and 2 they also show as one place in a storage."""
        ties: dict[str, str] = {}
        for model in self.models.values():
            ties |= model.ties
        places = {}
        for path, leaf in self.model.module.items():
            if leaf.kind and not leaf.sharding and type(leaf.piece.inside) is Storage:
                places[str(path[0])] = leaf.kind, leaf.piece
        owners = {place: name for name, place in places.items() if name in self.buffer_of}
        for name, place in places.items():
            if place in owners:
                ties.setdefault(name, owners[place])
        return ties

    def _add_master_weight(self, name: str, owner: str) -> None:
        number = self.buffer_of[owner]
        buffer = self.buffers[number]
        tensors = {
            file: saved.partitions[number].weights for file, saved in self.optimizers.items()
        }
        leaf = self._joined(
            buffer.shapes[owner], buffer.stretches[owner], self.optimizer_names, tensors
        )
        self.collector.add(("model", name), leaf)

    def _add_frozen(self, name: str, owner: str) -> None:
        shape = self.model.frozen[owner]
        stretches = cut_each_parameter({owner: shape}, self.world_size).stretches[owner]
        fragments = {file: saved.fragments.get((owner,)) for file, saved in self.models.items()}
        key = self.collector.add(
            ("model", name), self._joined(shape, stretches, self.model_names, fragments)
        )
        for stretch in stretches:
            file = _file_of(stretch, self.model_names)
            if file in fragments and _is_void(fragments[file]):
                self.missing_weights[key] = _NO_FRAGMENT

    def _add_whole(self, name: str) -> None:
        """A buffer or, before stage 3, a frozen weight. As in DeepSpeed, the first rank's."""
        may_be_stand_in = self.is_stage_3 and name not in self.model.buffers
        for path, leaf in self._module_entries.get(name, {}).items():
            is_stand_in = may_be_stand_in and leaf.kind is not None and leaf.kind[0] == (0,)
            key = self.collector.add(("model", *path), leaf)
            if not is_stand_in or "_extra_state" in name:
                continue
            self.missing_weights[key] = _ONLY_STAND_IN
            if self.model_names[0] in self.collector.failed:
                self.missing_weights[key] = (
                    f"it may be tied to another weight, but only {quoted(self.model_names[0])} "
                    "lists the ties, and that file is lost"
                )

    @cached_property
    def _module_entries(self) -> dict[str, Leaves]:
        """The leaves under each name of the model's state dict."""
        entries: dict[str, Leaves] = {}
        for path, leaf in self.model.module.items():
            entries.setdefault(str(path[0]), {})[path] = leaf
        for path, leaf in self.model.fragments.items():
            entries.setdefault(str(path[0]), {}).setdefault(path, leaf)
        return entries

    def _add_optimizer_state(self, names: list[str]) -> None:
        slots = [self._slots(number) for number in range(len(self.buffers))]
        for name in names:
            number = self.buffer_of[name]
            buffer = self.buffers[number]
            for slot_name, slot in slots[number].items():
                path = ("optim", "state", name, slot_name)
                if _is_shared(slot_name, slot.example):
                    self._add_shared(path, slot, buffer.stretches[name])
                elif slot.stretches is None:
                    self._refused_slots[slot_name] = None
                    self.collector.add(path, self._refused(slot_name, slot, buffer, name))
                else:
                    shape, stretches = buffer.shapes[name], slot.stretches[name]
                    leaf = self._joined(shape, stretches, self.optimizer_names, slot.tensors)
                    self.collector.add(path, leaf)

    def _slots(self, number: int) -> dict[str, _Slot]:
        states = {file: saved.partitions[number].state for file, saved in self.optimizers.items()}
        examples: dict[str, SavedLeaf] = {}
        for state in states.values():
            for name, leaf in state.items():
                examples.setdefault(name, leaf)
        slots = {}
        for name, example in examples.items():
            tensors = {file: state.get(name) for file, state in states.items()}
            lengths = {}
            for file, tensor in tensors.items():
                if tensor:
                    lengths[self.collector.ranks[file] or 0] = _flat_length(tensor)
            is_momentum = name == "momentum_buffer" and not self.is_stage_3
            stretches = self.buffers[number].place_state(lengths, is_momentum)
            slots[name] = _Slot(tensors, example, stretches)
        return slots

    def _add_shared(self, path: KeyPath, slot: _Slot, stretches: list[Stretch]) -> None:
        """Each rank that holds some of the parameter has a copy."""
        copies = [slot.tensors.get(_file_of(one, self.optimizer_names)) for one in stretches]
        for leaf in list(filter(None, copies)) or [slot.example]:
            self.collector.add(path, leaf)

    def _refused(self, slot_name: str, slot: _Slot, buffer: FlatBuffer, name: str) -> SavedLeaf:
        kind = slot.example.kind
        found = f"has the shape {shape_text(kind[0])}" if kind else "is an object with tensors"
        reason = (
            f"the optimizer keeps {quoted(slot_name)} in an arrangement that is not known here. On "
            f"the first rank it {found}, beside a partition of {buffer.partition_numel:,} weights"
        )
        shape, dtype = buffer.shapes[name], kind[1] if kind else "float32"
        parts = []
        for stretch in buffer.stretches[name]:
            piece = Piece(_file_of(stretch, self.optimizer_names), 0, 0, Unreadable(reason))
            parts += piece.as_boxes(shape, stretch.start, stretch.numel, item_size(dtype))
        return SavedLeaf((shape, dtype), parts)

    def _joined(
        self,
        shape: tuple[int, ...],
        stretches: list[Stretch],
        files: list[str],
        tensors: FlatTensors,
    ) -> SavedLeaf:
        """A tensor of this shape, made of stretches of the ranks' flat tensors."""
        dtypes = (leaf.kind[1] for leaf in tensors.values() if leaf and leaf.kind)
        dtype = next(dtypes, "float32")
        width = item_size(dtype)
        parts = []
        for stretch in stretches:
            file = _file_of(stretch, files)
            flat = tensors.get(file)
            if file not in tensors:
                piece = self.collector.lost(file)
            elif flat and _holds(flat, dtype, stretch):
                piece = flat.piece._replace(start=flat.piece.start + stretch.flat_offset * width)
            else:
                reason = "it does not lie in the flat buffer as its parameter does"
                piece = Piece(file, 0, 0, Unreadable(reason))
            parts += piece.as_boxes(shape, stretch.start, stretch.numel, width)
        return SavedLeaf((shape, dtype), parts)

    def _add_rest(self, due: list[str], files: Mapping[str, ModelFile | OptimizerFile]) -> None:
        failed = [name for name in due if name not in files]
        leaves = {name: file.rest for name, file in files.items()}
        merge(self.collector, leaves, failed, model_is_sharded=False)

    def _add_parameter_lists(self, trained: list[str]) -> None:
        if not self.optimizers:
            return
        file, saved = next(iter(self.optimizers.items()))
        for number, buffers in enumerate(saved.group_buffers):
            members = [name for name in trained if self.buffer_of[name] in buffers]
            piece = Piece(file, 0, 0, Embedded(Repickler(members).data))
            path = ("optim", "param_groups", number, "params")
            self.collector.add(path, SavedLeaf(None, [(NO_BOX, piece)]))


def _file_of(stretch: Stretch, files: list[str]) -> str:
    return files[min(stretch.rank, len(files) - 1)]


def _flat_length(leaf: SavedLeaf) -> int | None:
    """Of a 1-D tensor whose elements lie in a row. None for anything else."""
    if leaf.kind is None or len(leaf.kind[0]) != 1 or leaf.sharding:
        return None
    is_strided = type(leaf.piece.inside) is Storage and leaf.piece.inside.strides
    return None if is_strided else leaf.kind[0][0]


def _holds(flat: SavedLeaf, dtype: str, stretch: Stretch) -> bool:
    if flat.kind is None or flat.kind[1] != dtype:
        return False
    return (_flat_length(flat) or 0) >= stretch.flat_offset + stretch.numel


def _is_void(fragment: SavedLeaf | None) -> bool:
    return fragment is None or (fragment.kind is not None and prod(fragment.kind[0]) == 0)


def _is_shared(slot_name: str, leaf: SavedLeaf) -> bool:
    """Whether one value stands for every parameter of the flat buffer, as a step does."""
    if leaf.kind is None:
        inside = leaf.piece.inside
        return not (type(inside) is Embedded and inside.storages)
    return leaf.kind[0] == () or (slot_name == "step" and leaf.kind[0] == (1,))
