"""What can be opened from a history's map: a tensor at a step, a whole step, or an odd number.

`map_data.py` describes the targets to the browser, and `explorer.py` opens them in the viewer.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from dcp_inspect.catalog.inventory import Inventory
from dcp_inspect.errors import ChangedError
from dcp_inspect.findings import Finding
from dcp_inspect.runs.anomalies import Anomaly
from dcp_inspect.runs.heat import HeatMap, step_text
from dcp_inspect.runs.opening import open_place
from dcp_inspect.runs.places import Place
from dcp_inspect.values.reader import Reader
from dcp_inspect.viewer.codes import CODES
from dcp_inspect.viewer.content import ViewerContent
from dcp_inspect.viewer.faults import key_holding
from dcp_inspect.wording import quoted

_LISTED_OF_A_STEP, _MOST_LISTED = 20, 300


class Target(NamedTuple):
    """`at` counts the steps, and `place` the checkpoints. A whole step has no `key`."""

    at: int
    place: int
    key: str | None
    stored_key: str | None  # the key to open, or the path of a number inside it
    text: str


class Targets:
    """Each has a number: first the rows of the tensors' frame, then steps, then anomalies."""

    def __init__(self, heat: HeatMap) -> None:
        self.heat = heat
        self._first_step = len(heat.tensors)
        self._first_anomaly = self._first_step + len(heat.saves)
        self._anomaly_of_row = {one.row: one for one in heat.anomalies}
        names = ("at", "place", "key", "stored_key", "status", heat.measure)
        self._columns = [heat.tensors[name].to_numpy() for name in names]
        self._is_faulty = heat.faulty_rows.to_numpy()

    def of_step(self, at: int) -> int:
        return self._first_step + at

    def of_anomaly(self, position: int) -> int:
        row = self.heat.anomalies[position].row
        return self._first_anomaly + position if row is None else row

    def is_tensor(self, number: int) -> bool:
        return number < self._first_step

    def __getitem__(self, number: int) -> Target:
        if self.is_tensor(number):
            return self._tensor(number)
        if number < self._first_anomaly:
            return self._step(number - self._first_step)
        anomaly = self.heat.anomalies[number - self._first_anomaly]
        place = self.heat.step_of_place.index(anomaly.at)
        return Target(anomaly.at, place, anomaly.key, anomaly.key, _anomaly_text(anomaly))

    def _tensor(self, row: int) -> Target:
        at, place, key, stored_key, status, value = (column[row] for column in self._columns)
        if row in self._anomaly_of_row:
            text = _anomaly_text(self._anomaly_of_row[row])
        elif self._is_faulty[row]:
            text = status
        else:
            text = f"{self.heat.measure} " + ("unknown" if math.isnan(value) else f"{value:.3g}")
        return Target(int(at), int(place), key, stored_key, text)

    def _step(self, at: int) -> Target:
        place = self.heat.worst_places[at]
        health = self.heat.health[place]
        text = "no fault found" if health.status == "ok" else health.status
        if health.status == "unsupported":  # of any other fault, opening the step tells the detail
            text += f". {health.detail}"
        return Target(at, place, None, health.key, text)

    def caption(self, target: Target) -> str:
        parts = [step_text(self.heat.saves[target.at]), target.key, target.text]
        return ": ".join(part for part in parts if part)

    @cached_property
    def listed(self) -> list[int]:
        """The steps that are not sound and the first anomalies of each step, in order of time."""
        found = [self.of_step(at) for at in self.heat.faulty_steps]
        taken = Counter[int]()
        for position, anomaly in enumerate(self.heat.anomalies):
            taken[anomaly.at] += 1
            if taken[anomaly.at] <= _LISTED_OF_A_STEP and len(found) < _MOST_LISTED:
                found.append(self.of_anomaly(position))
        return sorted(found, key=lambda number: self[number].at)

    def first(self) -> int | None:
        """What the headline names or, failing that, the largest of the last column."""
        if self.heat.anomalies:
            return self.of_anomaly(0)
        if self.listed:
            return self.listed[0]
        for panel in self.heat.panels:
            largest_first = np.argsort(-np.nan_to_num(panel.values[:, -1]), kind="stable")
            for row in panel.rows[largest_first, -1]:
                if row >= 0:
                    return int(row)
        return None

    def content(self, targets: Sequence[Target], whole: bool) -> tuple[ViewerContent, list[str]]:
        """Of the one checkpoint that these targets are in, and the key to show for each.

        Those keys have been read. Unless `whole`, the content has no others.
        """
        heat, place = self.heat, targets[0].place
        reader = _reopened(heat.places[place])
        rows = heat.tensors[heat.tensors["place"] == place]
        if not reader.index.tensors.keys() >= set(rows["stored_key"]):
            raise ChangedError(
                f"{reader.store.quoted()} has other keys now. Take the history again."
            )
        against = None
        for earlier in rows["before_place"].dropna().mode()[:1]:
            with suppress(ChangedError):
                against = _reopened(heat.places[earlier])

        usual = [*rows["stored_key"][heat.faulty_rows[rows.index]], *rows["stored_key"]]
        usual += reader.index.keys
        if not usual:
            raise ChangedError(f"{reader.store.quoted()} has no keys.")
        keys = [key_holding(reader.index, one.stored_key) or usual[0] for one in targets]
        distinct = list(dict.fromkeys(keys))
        inventory = Inventory(reader.index, None, reader)
        only = None if whole else distinct
        content = ViewerContent(reader, inventory, against, False, only, self._findings(place))
        for name in content.faults.measures:
            content.faults.measure(name, distinct)
        return content, keys

    def _findings(self, place: int) -> list[Finding]:
        """What the history knows about one checkpoint, for the viewer's badge and tags."""
        heat, health = self.heat, self.heat.health[place]
        found = []
        if health.status not in ("ok", "unsupported"):
            found.append(CODES.finding("step-unsound", str(health.detail), "", health.key))
        for position, anomaly in enumerate(heat.anomalies):
            if anomaly.at != heat.step_of_place[place]:
                continue
            target = self[self.of_anomaly(position)]
            if target.place == place:
                message = f"{quoted(target.key)} {target.text}."
                finding = CODES.finding("anomaly", message, "", target.stored_key)
                found.append(replace(finding, rank=anomaly.rank))
        return found


def _anomaly_text(anomaly: Anomaly) -> str:
    return anomaly.text if anomaly.rank is None else f"{anomaly.text} on rank {anomaly.rank}"


def _reopened(place: Place) -> Reader:
    """A history keeps no checkpoint open, since each index may be large."""
    reader = open_place(place)
    if isinstance(reader, Finding):
        raise ChangedError(f"{quoted(place.name)} cannot be opened. {reader.message}")
    return reader
