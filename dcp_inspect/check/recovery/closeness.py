"""Have items of one shape changed places? Compare each with every predecessor of that shape.

Values are compared by their distance. Samples that are large enough are also compared by their
direction, which survives a change of scale as in Adam's moments; and by their pattern, which says
of each element whether it is above the median, so that one outlier cannot decide it.

Closeness proves nothing of a few numbers: a counter or a loss often lands just where another was.
"""

from __future__ import annotations

from collections.abc import Callable
from math import log, sqrt
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dcp_inspect.check.examination import Mask
from dcp_inspect.geometry.boxes import Ints

Samples = NDArray[np.float64]
Labels = NDArray[np.str_]

PATTERN_ELEMENTS = 32
TELLING_ELEMENTS = 16
_LEAST_MAJORITY = 8
# The share of the next distance that an item's own may be, from this many different values on.
_CLOSER = {0: 0.25, 8: 0.5, 24: 0.7}
_ROUNDS = 3
_SAME_PATTERN = 0.6
_PAIRS_AT_ONCE = 2**21


class Placing(NamedTuple):
    """An entry for each item that was found."""

    proven: Mask
    belongs_at: Ints  # the other place whose predecessor it clearly continues, or -1


class _Nearest(NamedTuple):
    """Distances from each found item, whose place has the same number."""

    own: Samples  # to the predecessor of its place
    rival: Samples  # to the nearest other predecessor
    rival_place: Ints
    claimant: Samples  # from the predecessor of its place to the nearest other item


class Items(NamedTuple):
    """`small_types` has the type of each item too small to be recognised, and else is empty."""

    samples: Samples
    small_types: Labels

    def at(self, places: Ints) -> Items:
        return Items(self.samples[places], self.small_types[places])


def placing(found: Items, before: Items, contents: Ints) -> Placing:
    """A row for each item. `before` goes on with the predecessors of the items that are lost.

    `contents` is equal for items with equal bytes, whose places it does not matter to tell apart.
    """
    count = len(contents)
    result = Placing(np.zeros(count, bool), np.full(count, -1))
    # A place that is settled is no longer a rival for the others.
    for _ in range(_ROUNDS):
        left = np.flatnonzero(~result.proven)
        places = np.append(left, np.arange(count, len(before.samples)))
        # Equal items in all the places that are left cannot be in the wrong ones.
        if len(set(contents[left].tolist())) <= 1 and (len(left) != 1 or len(places) == 1):
            return Placing(np.ones(count, bool), np.full(count, -1))
        now, then = found.at(left), before.at(places)
        proven, belongs_at = _round(now.samples, then.samples, contents[left])
        proven &= ~_are_confusable(now, then)
        result.proven[left] = proven
        result.belongs_at[left] = np.where(belongs_at < 0, -1, places[belongs_at])
        if not proven.any():
            break
    return result


def _are_confusable(found: Items, before: Items) -> Mask:
    """Small items of one type are, unless all are equal or none has changed."""
    confusable = np.zeros(len(found.samples), bool)
    for small_type in set(found.small_types.tolist()) - {""}:
        here = np.flatnonzero(found.small_types == small_type)
        places = np.union1d(here, np.flatnonzero(before.small_types == small_type))
        now, then = found.samples[here], before.samples[places]
        if len(here) < len(places) or not ((now == now[0]).all() or (now == then).all()):
            confusable[here] = ~(_in_majority(now) & _in_majority(then)[np.isin(places, here)])
    return confusable


def _in_majority(samples: Samples) -> Mask:
    """Many that are equal, as an optimizer's steps are, show any other that comes among them."""
    agrees = (samples == np.median(samples, axis=0)).all(axis=1)
    in_majority: Mask = agrees & (agrees.sum() >= max(_LEAST_MAJORITY, len(samples) // 2 + 1))
    return in_majority


def _round(found: Samples, before: Samples, contents: Ints) -> Placing:
    count, width = found.shape
    places = np.arange(count)
    # Gram matrices lose what is small beside the largest, so what is common to all is taken out.
    centre = np.median(before, axis=0)
    values = _nearest(found - centre, before - centre, contents, _distances)
    variety = 1 + np.count_nonzero(np.diff(np.sort(found)), axis=1)
    closer = np.array([*_CLOSER.values()])[np.searchsorted([*_CLOSER], variety, "right") - 1]
    # Short samples of noise pass that by chance about once in a hundred, too often for a proof.
    proving = closer**2 if width < 2 * PATTERN_ELEMENTS else closer
    proven = values.own < proving * np.minimum(values.rival, values.claimant)
    # Where one item fits another's place better than its own, neither place is certain.
    proven &= ~np.isin(places, values.rival_place[values.rival < closer * values.own])
    belongs_at = _cycles(np.where(values.rival < closer * values.own, values.rival_place, -1))
    if width >= PATTERN_ELEMENTS:
        # Here a distance is 1 minus the correlation.
        shapes = _nearest(_patterns(found), _patterns(before), contents, lambda a, b: 1 - a @ b.T)
        chance = (2 + sqrt(4 * log(len(before)))) / sqrt(width)
        lead = np.minimum(np.minimum(shapes.rival, shapes.claimant), 1 - chance) - shapes.own
        proven |= lead > 2 / sqrt(width)
        # Unrelated directions are about 1.4 apart.
        angles = _nearest(_directions(found), _directions(before), contents, _distances)
        proven |= angles.own < proving * np.minimum(np.minimum(angles.rival, angles.claimant), 1.3)
        taken = np.isin(shapes.rival_place, places[proven])
        by_pattern = 1 - shapes.rival > np.maximum(_SAME_PATTERN, abs(1 - shapes.own) + chance)
        by_pattern &= ~proven & ~taken
        belongs_at = np.where(by_pattern, shapes.rival_place, belongs_at)
    belongs_at[proven] = -1
    return Placing(proven, belongs_at)


def _nearest(
    found: Samples,
    before: Samples,
    contents: Ints,
    distances: Callable[[Samples, Samples], Samples],
) -> _Nearest:
    count = len(found)
    near = _Nearest(np.empty(count), np.empty(count), np.empty(count, int), np.full(count, np.inf))
    step = max(1, _PAIRS_AT_ONCE // len(before))
    for start in range(0, count, step):
        rows = slice(start, start + step)
        table = distances(found[rows], before)
        near.own[rows] = table.diagonal(start)[: count - start]
        table[:, :count][contents[rows, None] == contents] = np.inf
        near.rival[rows], near.rival_place[rows] = table.min(axis=1), table.argmin(axis=1)
        np.minimum(near.claimant, table[:, :count].min(axis=0), out=near.claimant)
    return near


def _distances(first: Samples, second: Samples) -> Samples:
    """Never less than their rounding error, so that rounding decides nothing."""
    squares = (first**2).sum(axis=1)[:, None] + (second**2).sum(axis=1)
    distances: Samples = np.sqrt(np.maximum(squares - 2 * first @ second.T, 1e-13 * squares))
    return distances


def _patterns(samples: Samples) -> Samples:
    return _directions(np.sign(samples - np.median(samples, axis=1, keepdims=True)))


def _directions(samples: Samples) -> Samples:
    """Centred and of length 1, or all zero for a constant."""
    varying = samples - samples[:, :1]
    varying -= varying.mean(axis=1, keepdims=True)
    directions: Samples = varying / np.maximum(np.linalg.norm(varying, axis=1)[:, None], 1e-300)
    return directions


def _cycles(moves: Ints) -> Ints:
    """The moves that return to where they began. A counter that passes another one is no swap."""
    while (stray := (moves >= 0) & ~np.isin(np.arange(len(moves)), moves)).any():
        moves = np.where(stray, -1, moves)
    return moves
