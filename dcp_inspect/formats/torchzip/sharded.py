"""Reads a pickled DTensor or ShardedTensor: this rank's parts, and the boxes of the other ranks.

`Flattener` calls `Shardings.read` for each tensor subclass that it meets.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache
from math import prod
from typing import Any, NamedTuple

import numpy as np

from dcp_inspect import limits
from dcp_inspect.errors import UnsupportedError
from dcp_inspect.formats.index_builder import Malformed, dimensions, shape_of, whole_number
from dcp_inspect.formats.pickle.placeholder import Placeholder, contents, field_of
from dcp_inspect.formats.recorded import RecordedLayout
from dcp_inspect.formats.torchzip.tensor_spec import Wrapper, tensor_spec
from dcp_inspect.geometry.boxes import Box, Boxes, Ints
from dcp_inspect.geometry.mesh import MAX_MESH_DIMS
from dcp_inspect.geometry.placements import Placement, Placements, is_scattered, shard_boxes
from dcp_inspect.geometry.strided import fsdp_boxes
from dcp_inspect.wording import printable

# What work counts for against the file's budget in `Flattener`.
_COST_OF_A_SHARD = 256
_RANKS_AT_ONE_COST = 8


class Sharding(NamedTuple):
    """The box of each rank. `ranks` is empty where the file does not tell them."""

    ranks: Sequence[int]
    boxes: Boxes
    layout: RecordedLayout | None = None


class _PickledMesh(NamedTuple):
    shape: tuple[int, ...]
    coordinate: tuple[int, ...] | None  # None for a rank outside it
    ranks: Ints | None
    names: tuple[str, ...] | None


class Shardings:
    """Reads the sharded tensors of one file, which `rank` wrote. They share a few meshes."""

    def __init__(self, rank: int | None, spend: Callable[[int], None]) -> None:
        """`spend` is told the cost of the work ahead, and may raise to stop it."""
        self._rank, self._spend = rank, spend
        self._meshes: dict[int, _PickledMesh] = {}
        self._layouts: dict[tuple[int, Placements], RecordedLayout] = {}

    def read(self, tensor: Wrapper) -> tuple[list[tuple[Box, Any]], Sharding] | None:
        """Each local tensor with its box. None for a subclass that is not sharded."""
        if "_spec" in tensor.fields and "_local_tensor" in tensor.fields:
            return self._dtensor(tensor)
        is_sharded = tensor.class_name.endswith(".ShardedTensor")
        return _sharded_tensor(tensor, self._spend) if is_sharded else None

    def _dtensor(self, tensor: Wrapper) -> tuple[list[tuple[Box, Any]], Sharding]:
        spec = tensor.fields["_spec"]
        pickled = field_of(spec, "mesh")
        if id(pickled) not in self._meshes:
            self._meshes[id(pickled)] = _mesh(pickled, self._rank)
        mesh = self._meshes[id(pickled)]
        placements = tuple(_placement(p, tensor) for p in _sequence(field_of(spec, "placements")))
        if len(placements) != len(mesh.shape):
            raise Malformed("a DTensor does not have one placement for each mesh dimension")
        for entry in _sequence(field_of(spec, "shard_order") or ()):
            axes = dimensions(field_of(entry, "mesh_dims", 1))
            if list(axes) != sorted(axes) and all(p.split_factor == 1 for p in placements):
                raise UnsupportedError("it is a DTensor with a shard order of its own")
        self._spend(prod(mesh.shape) // _RANKS_AT_ONE_COST)
        boxes = _boxes(tensor.shape, mesh.shape, placements)
        local = []
        if mesh.coordinate is not None:
            box = boxes.box(int(np.ravel_multi_index(mesh.coordinate, mesh.shape)))
            local.append((box, tensor.fields["_local_tensor"]))
        if mesh.ranks is None:
            return local, Sharding((), boxes)
        layout = RecordedLayout(mesh.ranks, mesh.names, tuple(map(str, placements)))
        layout = self._layouts.setdefault((id(pickled), placements), layout)
        return local, Sharding(mesh.ranks.ravel().data, boxes, layout)


def _sequence(value: Any) -> Sequence[Any]:
    if type(value) not in (list, tuple):
        raise Malformed("a sharded tensor's description lacks a part")
    return value  # type: ignore[no-any-return]


def _placement(value: Any, tensor: Wrapper) -> Placement:
    name = value.class_name if type(value) is Placeholder else type(value).__name__
    if name.endswith(".Replicate"):
        return Placement()
    if not name.endswith((".Shard", "._StridedShard")):
        raise UnsupportedError(f"it is a DTensor with the placement {printable(name, 200)}")
    state = value.saved_state
    dim = whole_number(state if type(state) is int else field_of(value, "dim", 0))
    factor = whole_number(field_of(value, "split_factor", 1) or 1)
    if not -len(tensor.shape) <= dim < len(tensor.shape) or factor < 1:
        raise Malformed("a DTensor's placement does not fit its shape")
    if factor > limits.RANKS:
        raise UnsupportedError(f"its split factor is past the limit of {limits.RANKS:,} ranks")
    return Placement(dim % len(tensor.shape), factor)


@lru_cache(maxsize=256)
def _boxes(shape: tuple[int, ...], mesh: tuple[int, ...], placements: Placements) -> Boxes:
    """The elements that each rank really has, which under FSDP2 need not be those torch reports."""
    cut_by_fsdp = fsdp_boxes(shape, mesh, placements)
    if cut_by_fsdp is not None:
        return cut_by_fsdp
    if is_scattered(shape, mesh, placements):
        raise UnsupportedError("it is a DTensor whose strided shards are no boxes")
    return shard_boxes(shape, mesh, placements)


def _mesh(mesh: Any, rank: int | None) -> _PickledMesh:
    """Read a pickled DeviceMesh.

    Up to torch 2.9 it lists its ranks. Later it has sizes and strides into the ranks of its root
    mesh.
    """
    fields = mesh.fields if type(mesh) is Placeholder else {}
    listed = fields.get("_flatten_mesh_list")
    every_rank = [*map(whole_number, _sequence(listed or fields.get("_flatten_rank_map")))]
    if min(every_rank, default=-1) < 0:
        raise Malformed("a mesh has impossible ranks")
    if max(every_rank) >= limits.RANKS:
        raise UnsupportedError(f"its mesh is past the limit of {limits.RANKS:,} ranks")
    axes: list[tuple[tuple[int, ...], tuple[int, ...]]]
    if listed and "mesh" in fields:
        spec = tensor_spec(fields["mesh"])
        shape = spec.shape if spec else ()
        axes = [((size,), (prod(shape[axis + 1 :]),)) for axis, size in enumerate(shape)]
    else:
        axes = _axes(fields.get("_layout"))
        shape = shape_of([prod(sizes) for sizes, _ in axes])
    if len(shape) > MAX_MESH_DIMS:
        raise UnsupportedError(f"its mesh is past the limit of {MAX_MESH_DIMS} dimensions")
    if not shape or not 0 < prod(shape) <= len(every_rank):
        raise Malformed("a mesh's shape does not fit its ranks")
    names: Any = fields.get("_mesh_dim_names") or fields.get("mesh_dim_names")
    is_named = type(names) in (tuple, list) and [*map(type, names)] == [str] * len(shape)
    coordinate = fields.get("_coordinate_on_dim")
    if coordinate is not None:
        coordinate = dimensions(coordinate)
        inside = (0 <= at < size for at, size in zip(coordinate, shape, strict=False))
        if len(coordinate) != len(shape) or not all(inside):
            raise Malformed("a rank's coordinate is outside its mesh")
    places = np.zeros(1, np.int64)  # of the mesh's members, in `every_rank`
    for sizes, strides in axes:
        for size, stride in zip(sizes, strides, strict=True):
            places = np.add.outer(places, np.arange(size) * stride).ravel()
    writer = fields["_rank"] if type(fields.get("_rank")) is int else rank
    ranks = _member_ranks(places.reshape(shape), every_rank, writer, coordinate)
    return _PickledMesh(shape, coordinate, ranks, tuple(names) if names and is_named else None)


def _member_ranks(
    places: Ints, every_rank: list[int], writer: int | None, coordinate: tuple[int, ...] | None
) -> Ints | None:
    """None if they cannot be told."""
    if places.size < len(every_rank):
        # Of several sub-meshes with these strides, it is the one that the writing rank is in.
        if coordinate is None or writer is None or writer not in every_rank:
            return None
        places = places + every_rank.index(writer) - places[coordinate]
    if places.min() < 0 or places.max() >= len(every_rank):
        return None
    return np.array(every_rank)[places]


def _axes(layout: Any) -> list[tuple[tuple[int, ...], tuple[int, ...]]]:
    """Each mesh dimension's sizes and strides: several, where dimensions were flattened."""
    axes = field_of(layout, "axes")
    if axes is not None:
        pairs = [(field_of(axis, "shape"), field_of(axis, "stride")) for axis in _sequence(axes)]
    else:
        all_sizes = _sequence(field_of(layout, "shape"))
        all_strides = _sequence(field_of(layout, "stride"))
        pairs = list(zip(all_sizes, all_strides, strict=False))
    found = []
    # One past the limit is enough for the caller to refuse it.
    for size, stride in pairs[: MAX_MESH_DIMS + 1]:
        sizes = shape_of([size] if type(size) is int else size)
        strides = shape_of([stride] if type(stride) is int else stride)
        if len(sizes) != len(strides):
            raise Malformed("a mesh's strides do not fit its shape")
        found.append((sizes, strides))
    return found


def _sharded_tensor(
    tensor: Wrapper, spend: Callable[[int], None]
) -> tuple[list[tuple[Box, Any]], Sharding]:
    """Its state is this rank's shards, and then the metadata of all shards."""

    def box(metadata: Any) -> Box:
        spend(_COST_OF_A_SHARD)
        offsets = dimensions(contents(field_of(metadata, "shard_offsets")))
        sizes = shape_of(contents(field_of(metadata, "shard_sizes")))
        if not len(offsets) == len(sizes) == len(tensor.shape):
            raise Malformed("a shard has another number of dimensions than its tensor")
        return offsets, sizes

    state = [*_sequence(tensor.state), None, None]  # a short one fails the checks below
    shards, metadata = state[:2]
    local = []
    for shard in _sequence(shards):
        local.append((box(field_of(shard, "metadata")), field_of(shard, "tensor")))
    all_shards = _sequence(field_of(metadata, "shards_metadata"))
    spend(len(all_shards))
    ranks = []
    boxes = []
    for shard in all_shards:
        rank = field_of(field_of(shard, "placement"), "_rank")
        if type(rank) is int:
            ranks.append(rank)
            boxes.append(box(shard))
    return local, Sharding(ranks, Boxes.of(boxes, len(tensor.shape)))
