"""Anomalies of tensors, each judged against its own past and against its sibling layers.

A run may have 30,000 tensors, so each rule works on tables with a row for each tensor and a column
for each step. Sizes are compared as logarithms, so that a factor counts alike at any scale.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from dcp_inspect.keys.folding import fold_keys
from dcp_inspect.runs.anomalies.anomaly import Anomaly, AnomalyMeasure, Floats

_PAST = 8  # steps
_NOISE = 3  # times the usual move
_LEAST_WEIGHTS, _LEAST_STATE, _LEAST_CHANGE = 1.5, 3.0, 3.0  # the least factors that count
_DOUBT = (100, 4, 2, 1)  # a further factor after no, one, two and more earlier moves
_FEW_VALUES, _FEW_SIBLINGS = 16, 3
_RUNNING_STATISTIC = r"running_(?:mean|var)$"


class TensorTables:
    """`rows` is the history's frame of tensors. The tables have NaN where there is no number.

    `clock` and `rate` have the step and the learning rate of each column. `unplanned_rates` are
    the columns in which that rate is itself an anomaly.
    """

    def __init__(
        self, rows: pd.DataFrame, clock: Floats, rate: Floats, unplanned_rates: set[int]
    ) -> None:
        self._rows, self._clock = rows, clock
        self._rate, self._unplanned_rates = rate, unplanned_rates
        series, names = pd.factorize(rows["series"])
        self._row = np.full((len(names), len(clock)), -1)  # of each cell, in the frame
        self._row[series, rows["at"]] = np.arange(len(rows))
        self._families = [np.array(fold.members) for fold in fold_keys(names)]
        latest = rows.iloc[self._row.max(axis=1)]
        follows_data = latest["key"].str.contains(_RUNNING_STATISTIC)
        self._is_weight = ((latest["role"] == "model") & ~follows_data).to_numpy()
        self._is_state = (latest["role"] == "optimizer").to_numpy()
        self._is_needed = latest["is_training_state"].to_numpy()
        self._numel = latest["numel"].to_numpy()
        self._is_large = self._numel >= _FEW_VALUES

    def anomalies(self) -> Iterator[Anomaly]:
        yield from self._first_not_finite("nan", may_start_so=~self._is_needed)
        yield from self._first_not_finite("inf", may_start_so=~(self._is_state & self._is_needed))
        yield from self._size_jumps("norm")
        yield from self._emptied_ranks()
        yield from self._size_jumps("max_abs")
        yield from self._large_changes()
        yield from self._standstills()

    def _table(self, column: str) -> Floats:
        values = np.append(self._rows[column].to_numpy(float, na_value=np.nan), np.nan)
        table: Floats = values[self._row]  # a row of -1 gets the NaN at the end
        return table

    def _found(
        self,
        at: int,
        hit: Any,
        measure: AnomalyMeasure,
        values: Any,
        expected: Any,
        rank_column: str = "rank",
    ) -> Iterator[Anomaly]:
        """An anomaly in column `at` for each tensor that `hit` marks."""
        values, expected = np.broadcast_to(values, hit.shape), np.broadcast_to(expected, hit.shape)
        for series in np.flatnonzero(hit).tolist():
            row = int(self._row[series, at])
            key, rank = str(self._rows["key"].iat[row]), self._rows[rank_column].iat[row]
            numbers = float(values[series]), float(expected[series])
            yield Anomaly(at, row, key, None if rank is pd.NA else int(rank), measure, *numbers)

    def _first_not_finite(self, measure: AnomalyMeasure, may_start_so: Any) -> Iterator[Anomaly]:
        """Where they first appear. A mask has Inf from the start, and a placeholder NaN."""
        before = np.where(may_start_so, np.nan, 0)
        for at, counts in enumerate(self._table(measure).T):
            yield from self._found(at, (counts > 0) & (before == 0), measure, counts, 0)
            before = np.where(np.isnan(counts), before, counts)

    def _median_of_siblings(self, values: Floats) -> Floats:
        """For each tensor, over the same tensor of all layers. NaN where there are too few."""
        medians = np.full(len(values), np.nan)
        for members in self._families:
            if len(members) >= _FEW_SIBLINGS:
                known = values[members][np.isfinite(values[members])]
                medians[members] = np.median(known) if len(known) >= _FEW_SIBLINGS else np.nan
        return medians

    def _size_jumps(self, measure: AnomalyMeasure) -> Iterator[Anomaly]:
        """A size that leaves the range of its past by more than its usual moves explain."""
        sizes = self._table(measure)
        sizes[self._numel < 2] = np.nan
        logs = np.log(np.where(sizes > 0, sizes, np.nan))
        last_known = pd.DataFrame(logs).ffill(axis=1).to_numpy()
        moves = np.where(np.isfinite(logs), np.diff(last_known, axis=1, prepend=np.nan), np.nan)
        least = np.log(np.where(self._is_weight, _LEAST_WEIGHTS, _LEAST_STATE))
        least[~self._is_large] += np.log(10)
        more_to_fall = np.log(_LEAST_STATE)
        has_long_past = np.isfinite(moves).sum(axis=1) >= _PAST - 2
        move_over_run = np.where(has_long_past, np.nanmedian(np.abs(moves), axis=1), np.nan)

        for at in range(1, len(self._clock)):
            window, now = slice(max(0, at - _PAST), at), logs[:, at]
            high, low = np.nanmax(logs[:, window], axis=1), np.nanmin(logs[:, window], axis=1)
            recent_move = np.nanmedian(np.abs(moves[:, window]), axis=1)
            noise = np.fmax(recent_move, self._median_of_siblings(recent_move))
            noise = np.fmax(noise, move_over_run)
            # One or two moves say little of how large the next may be.
            doubt = np.log(_DOUBT).take(np.isfinite(moves[:, window]).sum(axis=1), mode="clip")
            margin = least + doubt + _NOISE * np.nan_to_num(noise)
            # What starts from zero, under a warm-up, may grow as the square of the step.
            growth = 2 * np.log(self._clock[at] / max(self._clock[at - 1], 0.5))
            rose = now > high + growth + margin
            fell = now < low - margin - more_to_fall

            # A smaller move counts if the same tensor of the other layers did not make it.
            from_siblings = moves[:, at] - self._median_of_siblings(moves[:, at])
            spread = np.fmax(self._median_of_siblings(np.abs(from_siblings)), noise)
            is_alone = np.abs(from_siblings) > least + doubt / 2 + _NOISE * spread
            rose |= is_alone & (from_siblings > 0) & (now > high + least)
            fell |= is_alone & (from_siblings < 0) & (now < low - least - more_to_fall)

            became_zeros = (sizes[:, at] == 0) & (sizes[:, at - 1] > 0)
            hit = rose | ((fell | became_zeros) & self._is_large)
            yield from self._found(at, hit, measure, sizes[:, at], np.exp(last_known[:, at - 1]))

    def _emptied_ranks(self) -> Iterator[Anomaly]:
        """The first time that one rank's part becomes zeros."""
        norms, emptied = self._table("norm"), self._table("emptied_rank") >= 0
        watched = (self._is_weight | self._is_state) & self._is_large
        for at in range(1, len(self._clock)):
            hit = emptied[:, at] & watched
            yield from self._found(at, hit, "norm", 0, norms[:, at - 1], "emptied_rank")
            watched &= ~hit

    def _large_changes(self) -> Iterator[Anomaly]:
        """Weights that move much further than of late, given the interval and the schedule."""
        changes = self._table("change")
        changes[~(self._is_weight & self._is_large)] = np.nan
        # Where rounding swallows most updates, the few that get through say nothing of the pace.
        is_sparse = 2 * self._table("differing") < self._numel[:, None]
        changes[np.isinf(changes) | is_sparse] = np.nan

        # Each change took `lengths` steps, at learning rates in proportion to `speeds`.
        starts = np.nan_to_num(self._table("before_at")).astype(int)
        rate = self._planned_rate()
        lengths, speeds = self._clock - self._clock[starts], rate + rate[starts]

        hit = np.zeros(len(changes), bool)
        for at in range(2, len(self._clock)):
            window = slice(max(0, at - 4), at)
            longer = np.fmax(1, lengths[:, [at]] / lengths[:, window])
            quicker = np.fmax(0.5, speeds[:, [at]] / speeds[:, window])
            factors = longer * quicker
            # Across a step that could not be read, the other weights show what the gap is worth.
            shown = np.nanmedian(changes[:, [at]] / changes[:, window], axis=0)
            if np.isfinite(changes[:, at]).sum() >= _FEW_SIBLINGS:
                factors = np.where(longer > 1, np.fmin(factors, np.maximum(1, shown)), factors)
            predictions = changes[:, window] * factors
            expected = np.nanmax(predictions[:, -3:], axis=1)
            if at > 4:
                # What began between two saves shows in two stages, each too small by itself.
                without_last = np.nanmax(predictions[:, :-1], axis=1)
                expected = np.where(hit, expected, np.fmin(expected, without_last))
            doubt = np.take(_DOUBT, np.isfinite(predictions).sum(axis=1), mode="clip")
            hit = changes[:, at] > _LEAST_CHANGE * doubt * expected
            yield from self._found(at, hit, "change", changes[:, at], expected)

    def _planned_rate(self) -> Floats:
        """Where no learning rate is known, the steps stand in, which allows for a warm-up."""
        rate = self._rate.copy() if np.isfinite(self._rate).all() else self._clock.copy()
        for at in sorted(self._unplanned_rates):
            rate[at] = rate[at - 1]
        return rate

    def _standstills(self) -> Iterator[Anomaly]:
        """Weights that always moved and now do not, or none moving while the optimizer does."""
        changes, differing = self._table("change"), self._table("differing")
        has_idle_rank = self._table("idle_rank") >= 0
        always_moved, moved_on_all_ranks = self._is_weight.copy(), self._is_weight.copy()
        last_change = np.full(len(changes), np.nan)
        last_differing = np.full(len(changes), np.nan)
        for at in range(1, len(self._clock)):
            # In a narrow dtype, a decayed learning rate no longer reaches the next value.
            rate_ratio = np.nan_to_num(self._rate[at] / self._rate[at - 1], nan=1, posinf=1)
            if self._rate[at] == 0:
                rate_ratio = 0
            most_values_moved = (last_differing >= 0.9 * self._numel) & (self._numel > 1)
            all_should_move = most_values_moved & (rate_ratio > 0.3)
            some_should_move = all_should_move | (last_differing * min(1, rate_ratio) ** 2 >= 30)

            is_still = differing[:, at] == 0
            stopped = is_still & always_moved & some_should_move
            yield from self._found(at, stopped, "change", 0, last_change)
            rank_stopped = has_idle_rank[:, at] & moved_on_all_ranks & all_should_move
            rank_stopped &= self._is_large
            yield from self._found(at, rank_stopped, "change", 0, last_change, "idle_rank")

            compared = self._is_weight & (differing[:, at] >= 0)
            optimizer_moved = (differing[self._is_state & (self._numel > 1), at] > 0).any()
            none_ever_moved = is_still[compared].all() and np.isnan(last_differing).all()
            if compared.any() and none_ever_moved and optimizer_moved and rate_ratio > 0.5:
                yield from self._found(at, compared & always_moved, "change", 0, np.nan)

            always_moved &= ~is_still
            moved_on_all_ranks &= ~(is_still | has_idle_rank[:, at])
            has_moved = differing[:, at] > 0
            last_change = np.where(has_moved, changes[:, at], last_change)
            last_differing = np.where(has_moved, differing[:, at], last_differing)
