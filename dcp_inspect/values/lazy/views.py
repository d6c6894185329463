"""What torch's views make of a source, and how a write into one reaches its base.

A lazy tensor is a `Memory` and a chain of `View`s, to which each of torch's view operators adds.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np

from dcp_inspect.values.lazy.moves import broadcast, joined, narrowed, permuted, reshaped
from dcp_inspect.values.source import Source

Shape = tuple[int, ...]

RESHAPES = {"view", "_unsafe_view", "_reshape_alias", "squeeze", "unsqueeze"}
SPLITS = {"split", "split_with_sizes", "unsafe_split", "unsafe_split_with_sizes", "unbind"}
_SLICE_DEFAULTS: list[Any] = [0, None, None, 1]


class View(NamedTuple):
    """`undo` takes the base and the view's new values, and gives the base's new values."""

    apply: Callable[[Source], Source]
    undo: Callable[[Source, Source], Source] | None = None


def viewed(views: Sequence[View], base: Source) -> Source:
    for view in views:
        base = view.apply(base)
    return base


def can_write_through(views: Sequence[View]) -> bool:
    return all(view.undo is not None for view in views)


def written_through(views: Sequence[View], base: Source, values: Source) -> Source:
    """`base`, after `values` were written into the part of it that `views` lead to."""
    bases = [base]
    for view in views[:-1]:
        bases.append(view.apply(bases[-1]))
    for view, its_base in zip(reversed(views), reversed(bases), strict=False):
        assert view.undo is not None
        values = view.undo(its_base, values)
    return values


def moving_views(
    name: str, base: Shape, rest: Sequence[Any], shapes: Sequence[Shape]
) -> list[tuple[View, ...]] | None:
    """For each result of an operator that only moves elements, the steps to it. Else None.

    `base` is the shape of its first argument, `rest` the others, and `shapes` those of its results.
    """
    ndim = len(base)
    if name in ("alias", "detach", "lift_fresh"):
        return [()]
    if name in RESHAPES or (name == "expand" and prod(base) == prod(shapes[0])):
        return [(_reshape(shapes[0]),)]
    if name == "expand":
        return [(View(lambda source: broadcast(source, shapes[0])),)]
    if name in ("permute", "transpose", "t"):
        return [(_permutation(name, ndim, rest),)]
    if name == "slice":
        dim, start, end, step = [*rest, *_SLICE_DEFAULTS[len(rest) :]]
        return [(_rows(dim % ndim, range(base[dim])[start:end:step]),)]
    if name == "select":
        at = range(base[rest[0]])[rest[1]]
        return [(_rows(rest[0] % ndim, range(at, at + 1)), _reshape(shapes[0]))]
    if name == "unbind":
        dim = dim_argument(rest, 0) % ndim
        return [(_rows(dim, range(n, n + 1)), _reshape(s)) for n, s in enumerate(shapes)]
    if name in SPLITS:
        dim = dim_argument(rest, 1) % ndim
        ends = np.cumsum([shape[dim] for shape in shapes]).tolist()
        return [(_rows(dim, range(a, b)),) for a, b in zip([0, *ends], ends, strict=False)]
    return None


def dim_argument(arguments: Sequence[Any], position: int) -> int:
    """Torch leaves a `dim` of 0 out of an operator's arguments."""
    return int(arguments[position]) if position < len(arguments) else 0


def _reshape(shape: Shape) -> View:
    return View(
        lambda source: reshaped(source, shape), lambda base, values: reshaped(values, base.shape)
    )


def _permutation(name: str, ndim: int, rest: Sequence[Any]) -> View:
    order = [dim % ndim for dim in rest[0]] if name == "permute" else list(range(ndim))
    if name != "permute" and ndim > 1:
        a, b = rest or (0, 1)
        order[a], order[b] = order[b], order[a]
    return View(
        lambda source: permuted(source, order),
        lambda _, values: permuted(values, np.argsort(order).tolist()),
    )


def _rows(dim: int, rows: range) -> View:
    return View(
        lambda source: narrowed(source, dim, rows),
        lambda base, values: _with_rows(base, dim, rows, values),
    )


def _with_rows(base: Source, dim: int, rows: range, values: Source) -> Source:
    """`base`, with `values` in place of these rows."""

    def shape(*sizes: int) -> Shape:
        return (*base.shape[:dim], *sizes, *base.shape[dim + 1 :])

    middle = [values]
    count = len(rows) - 1
    if rows.step > 1 and count:
        # Each row but the last begins a group of `step` rows.
        old = reshaped(narrowed(base, dim, range(rows[0], rows[-1])), shape(count, rows.step))
        new = reshaped(narrowed(values, dim, range(count)), shape(count, 1))
        groups = _with_rows(old, dim + 1, range(1), new)
        last = narrowed(values, dim, range(count, count + 1))
        middle = [reshaped(groups, shape(count * rows.step)), last]
    parts = middle
    before, after = range(rows[0]), range(rows[-1] + 1, base.shape[dim])
    if before:
        parts.insert(0, narrowed(base, dim, before))
    if after:
        parts.append(narrowed(base, dim, after))
    return joined(parts, dim, base.shape)
