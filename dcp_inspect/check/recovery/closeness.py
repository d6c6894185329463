"""Recognise items of one shape by their values. `evidence` calls this for each such group.

An item is recognised if it passes two tests. It must *continue* its predecessor, more closely than
unrelated values would by chance; being the last one left proves nothing. And it must be *distinct*:
clearly closer to that predecessor than to any other, those of lost places included.

Samples are compared by their distance. Large ones are also compared by their direction, which
survives a change of scale as in Adam's moments, and by their ranks, which no outlier can decide.
"""

from __future__ import annotations

from collections.abc import Callable
from math import log, sqrt, tanh
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dcp_inspect.check.examination import Mask
from dcp_inspect.geometry.boxes import Ints

Samples = NDArray[np.float64]

RANKED_ELEMENTS = 32
"""From this many values on, directions and ranks tell items apart."""

# A counter or a loss often lands just where another was, so a few values show nothing.
_LEAST_VARIETY, _LEAST_CORRELATED = 3, 8
# How often unrelated values may pass for a continuation: in a proof, and in a hint towards one.
_PROOF, _HINT = 1e-5, 1e-3
# Rows and columns have scales of their own, so large samples agree by chance more than noise does.
_LEAST_CORRELATION = 0.35
_MOVED_CORRELATION = 0.7
_ROUNDS = 3
_PAIRS_AT_ONCE = 2**21


class Placing(NamedTuple):
    """An entry for each item that was found."""

    recognised: Mask
    resembles: Mask  # its own predecessor is the nearest and is like it, but short of a proof
    contested: Mask  # it continues another's predecessor better, or another item continues its own
    belongs_at: Ints  # the other place whose predecessor it clearly continues, or -1


class _Distances(NamedTuple):
    """From each found item, whose place has the same number."""

    predecessor: Samples
    rival: Samples  # to the nearest other predecessor
    rival_place: Ints
    claimant: Samples  # from its predecessor to the nearest other item

    @property
    def next_best(self) -> Samples:
        return np.minimum(self.rival, self.claimant)


def placing(found: Samples, before: Samples, contents: Ints, identical: Mask | None) -> Placing:
    """Both have a row for each place. `before` goes on with the predecessors of the lost places.

    `contents` is equal for found items with equal bytes, which need not be told apart. For objects,
    whose samples are not their values, `identical` says which ones continue their predecessors.
    """
    count = len(found)
    result = Placing(
        np.zeros(count, bool), np.zeros(count, bool), np.zeros(count, bool), np.full(count, -1)
    )
    # A place that is settled is no longer a rival for the others.
    for _ in range(_ROUNDS):
        left = np.flatnonzero(~result.recognised)
        places = np.append(left, np.arange(count, len(before)))
        given = None if identical is None else identical[left]
        latest = _round(found[left], before[places], contents[left], given)
        result.recognised[left] = latest.recognised
        result.resembles[left] = latest.resembles
        result.contested[left] = latest.contested
        result.belongs_at[left] = np.where(latest.belongs_at < 0, -1, places[latest.belongs_at])
        if latest.recognised.all() or not latest.recognised.any():
            break
    return result


def _round(found: Samples, before: Samples, contents: Ints, identical: Mask | None) -> Placing:
    count, width = found.shape
    places = np.arange(count)
    # Gram matrices lose what is small beside the largest, so what is common to all is taken out.
    centre = np.median(before, axis=0)
    values = _measure(found - centre, before - centre, contents, _euclidean)
    # The share of the next distance that counts as clearly closer. Few values need a wide margin.
    variety = _variety(found)
    closer = np.select([variety >= 24, variety >= 8], [0.7, 0.5], 0.25)
    proving = closer**2 if width < 2 * RANKED_ELEMENTS else closer

    prefers_rival = values.rival < closer * values.predecessor
    distinct = values.predecessor < proving * values.next_best
    distinct &= ~np.isin(places, values.rival_place[prefers_rival])
    belongs_at = _cycles(np.where(prefers_rival, values.rival_place, -1))
    if identical is not None:
        recognised = identical & distinct
        belongs_at[recognised] = -1
        return Placing(recognised, recognised, belongs_at >= 0, belongs_at)

    continues = _continue(found, before[:count], _PROOF)
    is_nearest = values.predecessor < values.next_best
    # Weights and their moving average are such twins, and either may be the nearer one.
    has_twin = _are_near(found, before[values.rival_place], _PROOF)
    claims_rival = has_twin & (values.rival < values.predecessor)
    has_lost_twin = has_twin & (values.rival_place >= count)
    by_ranks = np.zeros(count, bool)
    if width >= RANKED_ELEMENTS:
        angles = _measure(_directions(found), _directions(before), contents, _euclidean)
        ranks = _measure(_ranks(found), _ranks(before), contents, _one_minus_correlation)
        by_ranks = ranks.next_best - ranks.predecessor > 2 / sqrt(width)
        distinct |= by_ranks | (angles.predecessor < proving * angles.next_best)
        is_nearest |= ranks.predecessor < ranks.next_best
        chance = (2 + sqrt(4 * log(len(before)))) / sqrt(width)
        needed = np.maximum(_MOVED_CORRELATION, abs(1 - ranks.predecessor) + chance)
        is_taken = np.isin(ranks.rival_place, places[continues & distinct])
        has_moved = (1 - ranks.rival > needed) & ~is_taken
        belongs_at = np.where(has_moved, ranks.rival_place, belongs_at)
    # Ranks overrule distances: where all have grown, the nearest is merely the largest.
    claims_rival &= ~by_ranks
    is_claimed = np.isin(places, values.rival_place[claims_rival]) & ~by_ranks
    contested = claims_rival | is_claimed | has_lost_twin
    recognised = continues & distinct & ~contested
    belongs_at[recognised] = -1
    resembles = is_nearest & _continue(found, before[:count], _HINT)
    if width < _LEAST_CORRELATED:
        # A few values have no spread to speak of, so their change is compared with their size.
        resembles |= distinct & (values.predecessor < 0.25 * np.linalg.norm(before[:count], axis=1))
    return Placing(recognised, resembles | recognised, contested | (belongs_at >= 0), belongs_at)


def _continue(found: Samples, before: Samples, chance: float) -> Mask:
    """For each pair of rows: are they so alike that unrelated values have only this chance?"""
    width = found.shape[1]
    continues = _are_near(found, before, chance)
    if width >= _LEAST_CORRELATED:
        # By Fisher's transformation, whose spread is a little wider for ranks.
        sigmas = -NormalDist().inv_cdf(chance)
        needed = max(_LEAST_CORRELATION, tanh(1.06 * sigmas / sqrt(width - 3)))
        correlation = (_ranks(found) * _ranks(before)).sum(axis=1)
        # A mask, or a tensor of nearly all zeros, may agree with another in its few odd values.
        is_varied = _variety(found) >= _LEAST_CORRELATED
        continues |= (correlation > needed) & is_varied
    if width >= RANKED_ELEMENTS:
        continues |= (found == before).all(axis=1) & (_variety(found) > 1)
    return continues


def _are_near(found: Samples, before: Samples, chance: float) -> Mask:
    """n unrelated values all lie within a share r of their spread with a chance of about r**n."""
    variety = np.minimum(_variety(found), _variety(before))
    share = np.minimum(0.5, chance ** (1 / variety))
    change = found - before
    spread = before - np.median(before, axis=1, keepdims=True)
    are_near: Mask = np.linalg.norm(change, axis=1) <= share * np.linalg.norm(spread, axis=1)
    # One large value in common must not decide it.
    are_near &= np.median(abs(change), axis=1) <= np.median(abs(spread), axis=1)
    return are_near & (variety >= _LEAST_VARIETY)


def misfit_moments(first: Samples, second: Samples) -> Mask:
    """Which of Adam's first moments would fit the second moments clearly better if two swapped?

    Element by element, a first moment is noise whose variance is a multiple of the second.
    """
    count, width = first.shape
    variances = second + 1e-3 * second.mean(axis=1, keepdims=True) + 1e-100
    multiples = first**2 @ (1 / variances).T / width
    log_likelihoods = -width / 2 * (np.log(multiples + 1e-100) + np.log(variances).mean(axis=1))
    gains = log_likelihoods - log_likelihoods.diagonal()[:, None]
    # The elements of a row or column move together, so the margin grows with the sample.
    misfits: Mask = (gains + gains.T).max(axis=1) > log(count) + width / 100
    return misfits


def _measure(
    found: Samples,
    before: Samples,
    contents: Ints,
    distances: Callable[[Samples, Samples], Samples],
) -> _Distances:
    count = len(found)
    result = _Distances(
        np.empty(count), np.empty(count), np.empty(count, int), np.full(count, np.inf)
    )
    step = max(1, _PAIRS_AT_ONCE // len(before))
    for start in range(0, count, step):
        rows = slice(start, start + step)
        table = distances(found[rows], before)
        result.predecessor[rows] = table.diagonal(start)[: count - start]
        # A place that holds the very same bytes is no rival. That includes the item's own.
        table[:, :count][contents[rows, None] == contents] = np.inf
        result.rival[rows] = table.min(axis=1)
        result.rival_place[rows] = table.argmin(axis=1)
        np.minimum(result.claimant, table[:, :count].min(axis=0), out=result.claimant)
    return result


def _euclidean(first: Samples, second: Samples) -> Samples:
    """Never less than their rounding error, so that rounding decides nothing."""
    squares = (first**2).sum(axis=1)[:, None] + (second**2).sum(axis=1)
    distances: Samples = np.sqrt(np.maximum(squares - 2 * first @ second.T, 1e-13 * squares))
    return distances


def _one_minus_correlation(first: Samples, second: Samples) -> Samples:
    return 1 - first @ second.T


def _variety(samples: Samples) -> Ints:
    """How many different values each row has."""
    variety: Ints = 1 + np.count_nonzero(np.diff(np.sort(samples)), axis=1)
    return variety


def _ranks(samples: Samples) -> Samples:
    """The direction of each value's rank in its row. Equal values share a rank."""
    ranks = np.empty_like(samples)
    for row, (values, ordered) in enumerate(zip(samples, np.sort(samples), strict=True)):
        ranks[row] = ordered.searchsorted(values) + ordered.searchsorted(values, "right")
    return _directions(ranks)


def _directions(samples: Samples) -> Samples:
    """Centred and of length 1, or all zero for a constant."""
    varying = samples - samples[:, :1]
    varying -= varying.mean(axis=1, keepdims=True)
    directions: Samples = varying / np.maximum(np.linalg.norm(varying, axis=1)[:, None], 1e-300)
    return directions


def _cycles(moves: Ints) -> Ints:
    """The moves that return to where they began. A counter that passes another one is no swap."""
    while True:
        is_stray = (moves >= 0) & ~np.isin(np.arange(len(moves)), moves)
        if not is_stray.any():
            return moves
        moves = np.where(is_stray, -1, moves)
