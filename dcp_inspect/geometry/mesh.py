"""A device mesh, and the ways in which users spell one.

Every public argument that takes a mesh goes through `Mesh.parse`.
"""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import prod
from numbers import Integral
from typing import Any, Protocol, TypeAlias

import numpy as np

from dcp_inspect import limits
from dcp_inspect.errors import UsageError
from dcp_inspect.geometry.boxes import Ints
from dcp_inspect.wording import printable, shape_text

MAX_RANKS = limits.RANKS
MAX_MESH_DIMS = 8
# As in "2,4", "2×4", "2x4", "2 4" and "dp=2 x tp=4".
_SEPARATOR = re.compile(r"\s*[,;×*]\s*|(?<=\d)\s*[xX]\s*(?=\d)|(?<=\d)\s+(?:x\s+)?")
_NAMED_SIZE = re.compile(r"(?:(?P<name>[\w.-]+)\s*[=:]\s*)?(?P<size>-?\d+)")


class _Array(Protocol):
    def tolist(self) -> Any: ...


class _DeviceMesh(Protocol):
    @property
    def mesh(self) -> Any: ...


@dataclass(frozen=True, eq=False)
class Mesh:
    """Global ranks, arranged in the mesh's shape."""

    ranks: Ints
    names: tuple[str, ...] | None = None

    @staticmethod
    def row_major(shape: Sequence[int], names: tuple[str, ...] | None = None) -> Mesh:
        return Mesh(np.arange(prod(shape), dtype=np.int64).reshape(shape), names)

    @staticmethod
    def parse(spec: MeshSpec) -> Mesh:
        """Read sizes, named sizes, explicit ranks, `(ranks, names)` or a DeviceMesh.

        A flat list gives sizes, since `[2, 4]` nearly always means 2×4. It gives ranks only if it
        holds a 0, which no size can be. Nested lists, ranges, arrays and tensors give ranks.
        """
        try:
            return _parse(spec)
        except ValueError as problem:
            raise UsageError(
                f"Cannot read {printable(repr(spec), 120)} as a mesh: {problem}. Give sizes, as in "
                "{'dp': 2, 'tp': 4}, (2, 4) or 'dp=2,tp=4', or ranks, as in [[0, 2], [1, 3]]."
            ) from None

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.ranks.shape)

    @property
    def size(self) -> int:
        return int(self.ranks.size)

    @property
    def is_row_major(self) -> bool:
        """Whether the shape alone describes it: the ranks are 0, 1, 2 and so on."""
        return bool((self.ranks.ravel() == np.arange(self.size)).all())

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Mesh):
            return NotImplemented
        return self.names == other.names and np.array_equal(self.ranks, other.ranks)

    def __hash__(self) -> int:
        return hash((self.shape, self.names, self.ranks.tobytes()))

    def __str__(self) -> str:
        if self.names is None:
            return shape_text(self.shape)
        sizes = zip(self.names, self.shape, strict=True)
        return " × ".join(f"{printable(name, 40)}={size}" for name, size in sizes)


MeshSpec: TypeAlias = Mesh | int | str | Mapping[str, int] | Sequence[Any] | _Array | _DeviceMesh


def _parse(spec: Any) -> Mesh:
    if isinstance(spec, Mesh):
        return spec
    if hasattr(spec, "mesh") and hasattr(spec, "mesh_dim_names"):
        return _from_ranks(spec.mesh.tolist(), spec.mesh_dim_names)
    if isinstance(spec, str):
        return _from_text(spec)
    if isinstance(spec, Mapping):
        return _from_sizes(list(spec.values()), list(spec))
    if isinstance(spec, Integral):
        return _from_sizes([spec], None)
    if isinstance(spec, range):
        return _from_ranks(spec[: MAX_RANKS + 1], None)
    if hasattr(spec, "tolist"):
        return _from_ranks(spec.tolist(), None)
    if isinstance(spec, list | tuple):
        return _from_sequence(spec)
    raise ValueError(f"it is a {type(spec).__name__}")


def _from_sequence(spec: Sequence[Any]) -> Mesh:
    last = spec[-1] if spec else None
    ends_with_names = isinstance(last, list | tuple) and last and isinstance(last[0], str)
    if len(spec) == 2 and ends_with_names:
        ranks = _parse(spec[0]).ranks
        return Mesh(ranks, _checked_names(spec[1], ranks.ndim))
    if any(hasattr(entry, "__len__") and not isinstance(entry, str) for entry in spec):
        return _from_ranks(spec, None)
    # A tuple with a 0 in it is more often a miscomputed size than a choice of ranks. So it counts
    # as ranks only if it also has the last rank of a job of its length.
    if 0 in spec and (isinstance(spec, list) or len(spec) - 1 in spec):
        return _from_ranks(spec, None)
    return _from_sizes(spec, None)


def _from_text(text: str) -> Mesh:
    if re.fullmatch(r"\s*\[[\d\s,\[\]]*\]\s*", text):
        return _parse(json.loads(text))
    names = []
    sizes = []
    for entry in _SEPARATOR.split(_bare(text)):
        match = _NAMED_SIZE.fullmatch(entry)
        if match is None:
            raise ValueError("each part must be a size or name=size")
        if match["name"]:
            names.append(match["name"])
        sizes.append(int(match["size"]))
    return _from_sizes(sizes, names or None)


def _bare(text: str) -> str:
    """Without the brackets and quotes of a dict or a tuple that was typed on a command line."""
    return re.sub(r"""[(){}"']""", "", text).strip().rstrip(",")


def _from_sizes(sizes: Sequence[Any], names: Sequence[Any] | None) -> Mesh:
    if not all(isinstance(n, Integral) and not isinstance(n, bool) and int(n) > 0 for n in sizes):
        raise ValueError("each size must be a whole number, 1 or more")
    shape = [int(size) for size in sizes]
    _check_extent(shape)
    return Mesh.row_major(shape, _checked_names(names, len(shape)))


def _from_ranks(nested: Any, names: Sequence[Any] | None) -> Mesh:
    try:
        ranks = np.array(nested)
    except ValueError:
        raise ValueError("its rows differ in length") from None
    _check_extent(ranks.shape)
    if ranks.dtype.kind not in "iu" or ranks.min() < 0 or ranks.max() >= MAX_RANKS:
        raise ValueError(f"each rank must be a whole number from 0 to {MAX_RANKS - 1:,}")
    counts = np.bincount(ranks.astype(np.int64).ravel())
    if counts.max() > 1:
        raise ValueError(f"rank {counts.argmax()} is in it more than once")
    return Mesh(ranks.astype(np.int64), _checked_names(names, ranks.ndim))


def _check_extent(shape: Sequence[int]) -> None:
    if not shape or not prod(shape):
        raise ValueError("it has no dimensions or no ranks")
    if len(shape) > MAX_MESH_DIMS or prod(shape) > MAX_RANKS:
        raise ValueError(f"the limits are {MAX_MESH_DIMS} dimensions and {MAX_RANKS:,} ranks")


def _checked_names(names: Sequence[Any] | None, ndim: int) -> tuple[str, ...] | None:
    if names is None:
        return None
    are_text = all(isinstance(name, str) for name in names)
    if not are_text or len(names) != ndim or len(set(names)) != ndim:
        raise ValueError("it needs a different name for every dimension, or no names")
    return tuple(names)
