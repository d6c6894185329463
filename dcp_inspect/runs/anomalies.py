"""What moved out of line over a run, judged against its own past and its sibling layers.

Sizes are compared as logarithms, so that a factor counts alike at any scale. The thresholds were
set on the training runs of the tests. docs/runs.md has the rules in words.
"""

from __future__ import annotations

import math
import re
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from dcp_inspect.keys.folding import fold_keys
from dcp_inspect.soundness.kinds import is_learning_rate

Floats = NDArray[np.float64]
Oddity = Literal["nan", "inf", "norm", "max_abs", "change", "value"]

_PAST = 8  # steps
_NOISE = 3  # times the usual move
_LEAST_WEIGHTS, _LEAST_STATE, _LEAST_CHANGE, _LEAST_RATE = 1.5, 3.0, 3.0, 1.5
_DOUBT = (100, 4, 2, 1)  # a further factor, by the number of earlier moves
_FEW_VALUES, _FEW_SIBLINGS = 16, 3
_RUNNING_STATISTIC = r"running_(?:mean|var)$"
_COUNTER = re.compile(r"(^|[.:])(step|last_epoch|_step_count|num_steps|global_step|iteration)$")


class Anomaly(NamedTuple):
    """`row` is of the tensors' frame, or None for the plain number `key`."""

    at: int
    row: int | None
    key: str
    rank: int | None
    measure: Oddity
    value: float
    expected: float

    @property
    def ratio(self) -> float:
        low, high = sorted((abs(self.value), abs(self.expected)))
        return high / low if low > 0 and math.isfinite(high + low) else math.inf

    @property
    def text(self) -> str:
        if self.measure in ("nan", "inf"):
            return f"has {self.value:,.0f} {'NaN' if self.measure == 'nan' else 'Inf'}"
        if self.measure == "value":
            return f"is {self.value:.4g} where about {self.expected:.4g} was due"
        if not self.value:
            return "stopped changing" if self.measure == "change" else "became zeros"
        factor = f"{self.ratio:,.0f}" if 10 <= self.ratio < 1e9 else f"{self.ratio:.2g}"
        if self.measure == "change":
            return f"moved {factor} times as far as it used to"
        verb = "grew" if self.value > self.expected else "shrank"
        return f"{verb} {factor}-fold in {self.measure}"


def find_anomalies(
    tensors: pd.DataFrame, scalars: pd.DataFrame, steps: Sequence[int | None]
) -> list[Anomaly]:
    """Earliest and worst first, and one for each key and step."""
    known = [step for step in steps if step is not None]
    is_clock = len(known) == len(steps) and known == sorted(set(known))
    clock = np.array(known if is_clock else range(1, len(steps) + 1), float)
    table = scalars.drop_duplicates(["key", "at"]).pivot(index="key", columns="at", values="value")
    numbers = table.reindex(columns=range(len(steps)))
    found, rates = list[Anomaly](), [np.full(len(steps), np.nan)]
    with np.errstate(all="ignore"), warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)  # of series without a past
        for key, values in zip(numbers.index, numbers.to_numpy(float), strict=True):
            if is_learning_rate(key):
                found += _of_learning_rate(key, values, clock)
                rates.append(values)
            elif _COUNTER.search(key) and "loader" not in key:
                found += _of_counter(key, values)
        unplanned = {one.at for one in found if is_learning_rate(one.key)}
        if len(tensors):
            found += _Series(tensors, clock, np.nanmax(rates, axis=0), unplanned).anomalies()
    worst: dict[tuple[int, str], Anomaly] = {}
    for one in sorted(found, key=lambda one: (one.at, one.measure != "nan", -one.ratio)):
        worst.setdefault((one.at, one.key), one)
    return list(worst.values())


def _of_learning_rate(key: str, values: Floats, clock: Floats) -> Iterator[Anomaly]:
    """A schedule warms up once, and then holds or decays: smoothly, or in steps from a plateau."""
    ats = np.flatnonzero(np.isfinite(values)).tolist()
    rates, steps, start = values[ats].tolist(), clock[ats].tolist(), 0
    for n in range(1, len(ats)):
        rate, last, earlier = rates[n], rates[n - 1], rates[max(start, n - 2)]
        following = rates[n + 1] if n + 1 < len(ats) else math.nan
        warming = n - 1 == start or last > earlier
        most = last * (steps[n] / steps[n - 1] if steps[n - 1] else math.inf) if warming else last
        if start and n - 1 == start and last < rates[n - 2]:
            most = math.inf  # a warm-up that began anew has been told
        elif last > earlier > 0:
            most = max(most, last * last / earlier)
        trend = last
        if last < earlier and steps[n - 1] > steps[n - 2]:
            trend += (last - earlier) * (steps[n] - steps[n - 1]) / (steps[n - 1] - steps[n - 2])
        is_smooth = n - 3 >= start and last < earlier < rates[n - 3]
        if rate > _LEAST_RATE * most and (last or not warming):
            yield Anomaly(ats[n], None, key, None, "value", rate, most)
            start = n
        elif rate < last and following > _LEAST_RATE * rate and following > 0:
            if rate * _LEAST_RATE < trend:  # the warm-up began anew
                yield Anomaly(ats[n], None, key, None, "value", rate, trend)
                start = n
        elif is_smooth and trend > last / 2 and 0 < 5 * rate < trend and following > rate / 4:
            yield Anomaly(ats[n], None, key, None, "value", rate, trend)
            start = n


def _of_counter(key: str, values: Floats) -> Iterator[Anomaly]:
    """One that went back or, having kept its pace twice, counts as if it had started again."""
    ats = np.flatnonzero(np.isfinite(values)).tolist()
    counts = values[ats].tolist()
    for n in range(1, len(ats)):
        pace = counts[n - 1] - counts[n - 2] if n > 1 else 0
        stuck = pace > 0 and counts[n] <= pace and counts[n] <= counts[n - 1]
        if counts[n] < counts[n - 1] or stuck:
            expected = counts[n - 1] + max(pace, 0)
            yield Anomaly(ats[n], None, key, None, "value", counts[n], expected)


class _Series:
    """The tensors' frame as tables of series against steps, with NaN where there is no number."""

    def __init__(self, rows: pd.DataFrame, clock: Floats, rate: Floats, unplanned: set[int]):
        self._rows, self._clock, self._rate, self._unplanned = rows, clock, rate, unplanned
        self._series, names = pd.factorize(rows["series"])
        self._row = np.full((len(names), len(clock)), -1)
        self._row[self._series, rows["at"]] = np.arange(len(rows))
        self._families = [np.array(fold.members) for fold in fold_keys(names)]
        latest = rows.iloc[self._row.max(axis=1)]
        follows_data = latest["key"].str.contains(_RUNNING_STATISTIC)
        self._is_weight = ((latest["role"] == "model") & ~follows_data).to_numpy()
        self._is_state = (latest["role"] == "optimizer").to_numpy()
        self._numel = latest["numel"].to_numpy()

    def anomalies(self) -> Iterator[Anomaly]:
        yield from self._not_finite()
        yield from self._jumps("norm")
        yield from self._jumps("max_abs")
        yield from self._lurches()
        yield from self._standstills()

    def _table(self, column: str) -> Floats:
        values = np.append(self._rows[column].to_numpy(float, na_value=np.nan), np.nan)
        table: Floats = values[self._row]
        return table

    def _found(
        self, at: int, hit: Any, measure: Oddity, values: Any, expected: Any, whose: str = "rank"
    ) -> Iterator[Anomaly]:
        values, expected = (np.broadcast_to(one, hit.shape) for one in (values, expected))
        for series in np.flatnonzero(hit).tolist():
            row = int(self._row[series, at])
            key, rank = self._rows["key"].iat[row], self._rows[whose].iat[row]
            numbers = float(values[series]), float(expected[series])
            yield Anomaly(
                at, row, str(key), None if rank is pd.NA else int(rank), measure, *numbers
            )

    def _not_finite(self) -> Iterator[Anomaly]:
        """Where they first appear. A buffer that starts out with Inf is a mask."""
        measure: Oddity
        for measure in ("nan", "inf"):
            counts = self._table(measure)
            before = np.where(self._is_state | (measure == "nan"), 0, np.nan)
            for at, now in enumerate(counts.T):
                yield from self._found(at, (now > 0) & (before == 0), measure, now, 0)
                before = np.where(np.isnan(now), before, now)

    def _among_siblings(self, values: Floats) -> Floats:
        """The median of each series' family, or NaN where that has too few members."""
        medians = np.full(len(values), np.nan)
        for members in (family for family in self._families if len(family) >= _FEW_SIBLINGS):
            if len(known := values[members][np.isfinite(values[members])]) >= _FEW_SIBLINGS:
                medians[members] = np.median(known)
        return medians

    def _jumps(self, measure: Oddity) -> Iterator[Anomaly]:
        """A size that leaves the range of its past by more than its usual moves explain."""
        sizes = self._table(measure)
        sizes[self._numel < 2] = np.nan
        logs = np.log(np.where(sizes > 0, sizes, np.nan))
        last = pd.DataFrame(logs).ffill(axis=1).to_numpy()
        moves = np.diff(last, axis=1, prepend=np.nan) + 0 * logs
        least = np.log(np.where(self._is_weight, _LEAST_WEIGHTS, _LEAST_STATE))
        least = least + np.log(10) * (self._numel < _FEW_VALUES)
        is_long = np.isfinite(moves).sum(axis=1) >= _PAST - 2
        overall = np.where(is_long, np.nanmedian(np.abs(moves), axis=1), np.nan)
        emptied, ever_emptied = self._table("emptied_rank") >= 0, np.zeros(len(sizes), bool)
        for at in range(1, len(self._clock)):
            window, now = slice(max(0, at - _PAST), at), logs[:, at]
            high, low = np.nanmax(logs[:, window], axis=1), np.nanmin(logs[:, window], axis=1)
            own = np.nanmedian(np.abs(moves[:, window]), axis=1)
            noise = np.fmax(np.fmax(own, self._among_siblings(own)), overall)
            # One or two moves say little of how large the next may be.
            doubt = np.log(_DOUBT).take(np.isfinite(moves[:, window]).sum(axis=1), mode="clip")
            margin = least + doubt + _NOISE * np.nan_to_num(noise)
            # What starts from zero, under a warm-up, may grow as the square of the step.
            drift = 2 * np.log(self._clock[at] / max(self._clock[at - 1], 0.5))
            rose, fell = now > high + drift + margin, now < low - margin - np.log(_LEAST_STATE)
            apart = moves[:, at] - self._among_siblings(moves[:, at])
            spread = self._among_siblings(np.abs(apart))
            alone = np.abs(apart) > least + doubt / 2 + _NOISE * np.fmax(spread, noise)
            rose |= alone & (apart > 0) & (now > high + least)
            fell |= alone & (apart < 0) & (now < low - least - np.log(_LEAST_STATE))
            fell = (fell | (sizes[:, at] == 0) & (sizes[:, at - 1] > 0)) & (
                self._numel >= _FEW_VALUES
            )
            yield from self._found(at, rose | fell, measure, sizes[:, at], np.exp(last[:, at - 1]))
            if measure == "norm":
                hit = emptied[:, at] & ~ever_emptied & (self._is_weight | self._is_state)
                hit &= self._numel >= _FEW_VALUES
                yield from self._found(at, hit, measure, 0, sizes[:, at - 1], "emptied_rank")
                ever_emptied |= emptied[:, at]

    def _lurches(self) -> Iterator[Anomaly]:
        """Weights that move much further than of late, given the interval and the schedule."""
        changes, before = self._table("change"), self._table("before_at")
        changes[~self._is_weight | (self._numel < _FEW_VALUES)] = np.nan
        # Where rounding swallows most updates, the few that get through say nothing of the pace.
        is_sparse = 2 * self._table("differing") < self._numel[:, None]
        changes[np.isinf(changes) | is_sparse] = np.nan
        starts = np.nan_to_num(before).astype(int)
        # Steps times the learning rate or, where that is unknown, times a warm-up's growth.
        rate = self._rate if np.isfinite(self._rate).all() else self._clock.copy()
        for at in self._unplanned:
            rate = np.where(np.arange(len(rate)) == at, rate[at - 1], rate)
        lengths, speeds = self._clock - self._clock[starts], rate + rate[starts]
        hit = np.zeros(len(changes), bool)
        for at in range(2, len(self._clock)):
            window = slice(max(0, at - 4), at)
            longer, quicker = (one[:, [at]] / one[:, window] for one in (lengths, speeds))
            paces = changes[:, window] * np.fmax(1, longer) * np.fmax(0.5, quicker)
            expected = np.nanmax(paces[:, -3:], axis=1)
            if at > 4:  # what began between two saves comes in two stages, each too small
                earlier = np.nanmax(paces[:, :-1], axis=1)
                expected = np.where(hit, expected, np.fmin(expected, earlier))
            doubt = np.take(_DOUBT, np.isfinite(paces).sum(axis=1), mode="clip")
            hit = changes[:, at] > _LEAST_CHANGE * doubt * expected
            yield from self._found(at, hit, "change", changes[:, at], expected)

    def _standstills(self) -> Iterator[Anomaly]:
        """Weights that always moved and now do not, or none moving while the optimizer does."""
        changes, differing = self._table("change"), self._table("differing")
        idle = self._table("idle_rank") >= 0
        always, everywhere = self._is_weight.copy(), self._is_weight.copy()
        last = np.full((2, len(changes)), np.nan)  # the change, and how many values it took
        for at in range(1, len(self._clock)):
            # In a narrow dtype, a decayed learning rate no longer reaches the next value.
            slowing = np.nan_to_num(self._rate[at] / self._rate[at - 1], nan=1, posinf=1)
            slowing *= self._rate[at] != 0
            all_moved = (last[1] >= 0.9 * self._numel) & (self._numel > 1) & (slowing > 0.3)
            due = all_moved | (last[1] * min(1, slowing) ** 2 >= 30)
            still = differing[:, at] == 0
            yield from self._found(at, still & always & due, "change", 0, last[0])
            hit = idle[:, at] & everywhere & all_moved & (self._numel >= _FEW_VALUES)
            yield from self._found(at, hit, "change", 0, last[0], "idle_rank")
            compared = self._is_weight & (differing[:, at] >= 0)
            trains = (differing[self._is_state & (self._numel > 1), at] > 0).any()
            is_stale = compared.any() and still[compared].all() and trains
            if is_stale and slowing > 0.5 and np.isnan(last[1]).all():
                yield from self._found(at, compared & always, "change", 0, np.nan)
            always &= ~still
            everywhere &= ~(still | idle[:, at])
            last = np.where(differing[:, at] > 0, [changes[:, at], differing[:, at]], last)
