"""DTensor placements: how they are spelled, and which box they give each rank.

It repeats torch's arithmetic in numpy, for all ranks at once. Layout inference, load plans and the
writer of sharded exports call it.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from math import prod
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from dcp_inspect.errors import MissingKeyError, UsageError
from dcp_inspect.geometry.boxes import Boxes, Ints, ceil_div
from dcp_inspect.geometry.mesh import Mesh
from dcp_inspect.keys.selecting import matches
from dcp_inspect.wording import counted, quoted, shape_text, some


class Placement(NamedTuple):
    """What one mesh dimension does to a tensor. `dim` is None if it replicates."""

    dim: int | None = None
    split_factor: int = 1

    def __str__(self) -> str:
        if self.dim is None:
            return "Replicate()"
        if self.split_factor == 1:
            return f"Shard({self.dim})"
        return f"StridedShard({self.dim}, {self.split_factor})"


REPLICATE = Placement()
Placements = tuple[Placement, ...]
PlacementsSpec: TypeAlias = str | Sequence[Any] | Mapping[Any, Any]
"""One placement for each mesh dimension, or a mapping from key patterns to such lists."""

Splits = tuple[tuple[int, int], ...]
"""The (mesh size, split factor) of each mesh dimension that cuts one tensor dimension."""

_SPELLING = re.compile(
    r"(?:R|Replicate)(?:\(\))?"
    r"|(?:S|Shard)\((?:dim=)?(?P<dim>-?\d{1,9})\)"
    r"|(?:_S|SS|_?StridedShard)\((?:dim=)?(?P<strided>-?\d{1,9}),"
    r"(?:sf=|split_factor=)?(?P<factor>[1-9]\d{0,8})\)",
    re.IGNORECASE,
)


def parse_placement(spec: object) -> Placement:
    """Read our spelling, torch's repr or str, or a torch placement."""
    if isinstance(spec, Placement):
        return spec
    text = spec if isinstance(spec, str) else repr(spec)
    if "Shard" in type(spec).__name__ and hasattr(spec, "dim"):
        return Placement(int(spec.dim), int(getattr(spec, "split_factor", 1)))
    match = _SPELLING.fullmatch("".join(text.split()))
    if match is None:
        is_partial = re.match(r"\w*Partial|P\(", text)
        reason = ": torch neither saves nor loads partial tensors" if is_partial else ""
        raise UsageError(
            f"Cannot use {quoted(text)} as a placement{reason}. "
            "Give Replicate(), Shard(dim) or StridedShard(dim, split_factor)."
        )
    dim = match["dim"] or match["strided"]
    return Placement(None if dim is None else int(dim), int(match["factor"] or 1))


def parse_placements(spec: object) -> Placements:
    """Read a list of placements, a single one, or a list written out as one string."""
    if isinstance(spec, str):
        bare = re.sub(r"""[\[\]"']""", "", spec).strip()
        if bare.startswith("(") and bare.endswith(")"):
            bare = bare[1:-1]
        spec = re.split(r",(?![^()]*\))", bare.rstrip(", "))  # at commas outside parentheses
    if isinstance(spec, Placement) or not isinstance(spec, list | tuple):
        spec = [spec]
    return tuple(map(parse_placement, spec))


def format_placements(placements: Iterable[object]) -> tuple[str, ...]:
    return tuple(str(parse_placement(placement)) for placement in placements)


def shard_boxes(shape: Sequence[int], mesh_shape: Sequence[int], placements: object) -> Boxes:
    """The box that torch reports for each mesh coordinate, in row-major order.

    An empty shard starts at the end of the dimension in which it is empty.
    """
    offsets = np.zeros((*mesh_shape, len(shape)), np.int64)
    sizes = offsets + np.array(shape, np.int64)
    for dim, (axes, splits) in _splits_by_dim(shape, mesh_shape, placements).items():
        spread = [size if axis in axes else 1 for axis, size in enumerate(mesh_shape)]
        starts, lengths = split_dimension(shape[dim], splits)
        offsets[..., dim], sizes[..., dim] = starts.reshape(spread), lengths.reshape(spread)
    flat = (prod(mesh_shape), len(shape))
    return Boxes(offsets.reshape(flat), sizes.reshape(flat))


def is_scattered(shape: Sequence[int], mesh_shape: Sequence[int], placements: object) -> bool:
    """Whether some rank's elements are no box, as under a lone StridedShard.

    torch still reports a box for such a rank, and so saves and loads the wrong elements.
    """
    return bool(scattered_places(shape, mesh_shape, placements).any())


def scattered_places(
    shape: Sequence[int], mesh_shape: Sequence[int], placements: object
) -> NDArray[np.bool_]:
    """For each mesh coordinate in row-major order, whether its elements are no box."""
    scattered = np.zeros(mesh_shape, bool)
    for dim, (axes, splits) in _splits_by_dim(shape, mesh_shape, placements).items():
        if all(factor == 1 for _, factor in splits):
            continue
        steps, lengths = _cut_in_steps(shape[dim], splits)
        first = _global_index(steps, np.zeros_like(lengths))
        last = _global_index(steps, lengths - 1)
        span = last - first + 1
        spread = [size if axis in axes else 1 for axis, size in enumerate(mesh_shape)]
        scattered |= ((lengths > 0) & (span != lengths)).reshape(spread)
    return scattered.ravel()


def split_dimension(length: int, splits: Splits) -> tuple[Ints, Ints]:
    """The start and the length of each piece, in row-major order of the cutting mesh dimensions."""
    steps, lengths = _cut_in_steps(length, splits)
    starts = np.where(lengths > 0, _global_index(steps, np.zeros_like(lengths)), length)
    return starts.ravel(), lengths.ravel()


class _Step(NamedTuple):
    """What one mesh axis does to a dimension, for each rank.

    The dimension is cut into `groups` groups of `group_length` elements, and a shorter rest. The
    rank takes `size` elements from `start` in each group, and its share of the rest from
    `rest_start`. A plain shard has one group and no rest.
    """

    group_length: Ints
    groups: Ints | int
    start: Ints
    size: Ints
    rest_start: Ints | None


def _cut_in_steps(length: int, splits: Splits) -> tuple[list[_Step], Ints]:
    """Cut a dimension by each axis in turn. Gives the steps, and each rank's final length."""
    lengths = np.full([1] * len(splits), length, np.int64)
    steps = []
    for axis, (count, factor) in enumerate(splits):
        position = np.arange(count).reshape([-1 if a == axis else 1 for a in range(len(splits))])
        if factor == 1:
            start, size = _chunk(lengths, count, position)
            steps.append(_Step(lengths, 1, start, size, rest_start=None))
            lengths = size
            continue
        group_length = ceil_div(lengths, factor)
        groups, rest = np.divmod(lengths, np.maximum(group_length, 1))
        start, size = _chunk(group_length, count, position)
        rest_start, rest_size = _chunk(rest, count, position)
        steps.append(_Step(group_length, groups, start, size, rest_start))
        lengths = groups * size + rest_size
    return steps, lengths


def _chunk(lengths: Ints, count: int, position: Ints) -> tuple[Ints, Ints]:
    """As torch.chunk cuts: full pieces first, then a short one, then empty ones."""
    full = ceil_div(lengths, count)
    start = np.minimum(full * position, lengths)
    return start, np.minimum(full, lengths - start)


def _global_index(steps: list[_Step], index: Ints) -> Ints:
    """From an index in each rank's local tensor to the index in the whole tensor."""
    for step in reversed(steps):
        if step.rest_start is None:
            index = index + step.start
            continue
        group, within = np.divmod(index, np.maximum(step.size, 1))
        beyond = index - step.groups * step.size
        in_rest = step.groups * step.group_length + step.rest_start + beyond
        index = np.where(beyond < 0, group * step.group_length + step.start + within, in_rest)
    return index


def _splits_by_dim(
    shape: Sequence[int], mesh_shape: Sequence[int], placements: object
) -> dict[int, tuple[tuple[int, ...], Splits]]:
    """For each dimension that is sharded, the axes that cut it, and their splits."""
    parsed = _one_per_axis(parse_placements(placements), mesh_shape)
    found: dict[int, tuple[tuple[int, ...], Splits]] = {}
    for axis, placement in enumerate(parsed):
        if placement.dim is None:
            continue
        if not _fits_ndim(placement, len(shape)):
            raise UsageError(f"{placement} does not fit a tensor of shape {tuple(shape)}.")
        dim = placement.dim % len(shape)
        axes, splits = found.get(dim, ((), ()))
        found[dim] = (*axes, axis), (*splits, (mesh_shape[axis], placement.split_factor))
    return found


def _fits_ndim(placement: Placement, ndim: int) -> bool:
    return placement.dim is None or -ndim <= placement.dim < ndim


def _one_per_axis(placements: Placements, mesh_shape: Sequence[int]) -> Placements:
    if len(placements) != len(mesh_shape):
        raise UsageError(
            f"[{', '.join(map(str, placements))}] has {counted(len(placements), 'placement')}, but "
            f"the mesh {shape_text(mesh_shape)} has {counted(len(mesh_shape), 'dimension')}. "
            "Give one placement for each mesh dimension."
        )
    return placements


def resolve_placements(
    spec: PlacementsSpec, shapes: Mapping[str, Sequence[int]], mesh: Mesh
) -> dict[str, Placements]:
    """Placements for every key of `shapes`. Those that `spec` does not name are replicated."""
    named = named_placements(spec, shapes, mesh)
    replicated = (REPLICATE,) * len(mesh.shape)
    return {key: named.get(key, replicated) for key in shapes}


def named_placements(
    spec: PlacementsSpec, shapes: Mapping[str, Sequence[int]], mesh: Mesh
) -> dict[str, Placements]:
    """Placements for the keys that `spec` names: one list for all, or `{pattern: list}`.

    An exact key wins, then the first glob or compiled regex that matches, and `"*"` comes last.
    A tensor that lacks the dimension which its pattern shards, such as an optimizer's `step`, is
    replicated, provided that the pattern suits some tensor.
    """
    rules = spec if isinstance(spec, Mapping) else {"*": spec}
    if rules and all(name in (mesh.names or ()) and name not in shapes for name in rules):
        rules = {"*": rules}  # it is `{axis name: placement}`, for all keys
    resolved: dict[str, Placements] = {}
    by_precedence = sorted(rules, key=lambda pattern: (pattern not in shapes, pattern == "*"))
    for pattern in by_precedence:
        placements = _rule(pattern, rules[pattern], mesh)
        keys = _matching(pattern, shapes)
        ndims = {len(shapes[key]) for key in keys}
        misfits = [p for p in placements if keys and not _fits_ndim(p, max(ndims))]
        if misfits and (pattern != "*" or max(ndims) > 0):
            raise UsageError(
                f"{misfits[0]} does not fit {some(keys, 3)}: it needs a tensor with more than "
                f"{counted(max(ndims), 'dimension')}. Shard another dimension, or use Replicate()."
            )
        fitted = {}
        for ndim in ndims:
            fitted[ndim] = tuple(_fitted(placement, ndim) for placement in placements)
        for key in keys:
            resolved.setdefault(key, fitted[len(shapes[key])])
    return resolved


def _fitted(placement: Placement, ndim: int) -> Placement:
    """The placement for a tensor of `ndim` dimensions: replicated if it lacks the dimension."""
    if placement.dim is None or not _fits_ndim(placement, ndim):
        return REPLICATE
    return placement._replace(dim=placement.dim % ndim)


def _rule(pattern: object, spec: object, mesh: Mesh) -> Placements:
    """Parse a list, or `{axis name: placement}` in which the other axes replicate."""
    try:
        if not isinstance(spec, Mapping):
            return _one_per_axis(parse_placements(spec), mesh.shape)
        names = mesh.names or ()
        unknown = [name for name in spec if name not in names]
        if unknown:
            raise UsageError(f"The mesh {mesh} has no dimension named {some(unknown)}.")
        by_axis = {names.index(name): parse_placement(value) for name, value in spec.items()}
        return tuple(by_axis.get(axis, REPLICATE) for axis in range(len(mesh.shape)))
    except UsageError as error:
        label = quoted(getattr(pattern, "pattern", pattern))
        raise UsageError(f"In the placements for {label}: {error}") from None


def _matching(pattern: object, shapes: Mapping[str, Sequence[int]]) -> list[str]:
    try:
        return list(shapes) if pattern == "*" else matches(shapes, pattern)
    except MissingKeyError as error:
        raise MissingKeyError(
            f"A placement pattern matches no tensor. {error} "
            "A string is a key or a glob; pass a regex as re.compile(...)."
        ) from None
