"""A run as a grid of layers against steps for each role. The plot, widget and page draw it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple, get_args

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from dcp_inspect.errors import UsageError
from dcp_inspect.keys.folding import fold_keys, module_names
from dcp_inspect.keys.roles import ROLES
from dcp_inspect.runs.anomalies import Anomaly, Floats
from dcp_inspect.runs.following import Health
from dcp_inspect.runs.places import Place
from dcp_inspect.soundness.kinds import is_learning_rate
from dcp_inspect.wording import quoted, some

HeatMeasure = Literal["change", "norm", "max_abs"]
_MOST_LAYERS, _MOST_COLUMNS, _MOST_RATES = 64, 120, 4


class HeatPanel(NamedTuple):
    """Each cell stands for one row of the tensors' frame, or -1: its anomaly, or its largest."""

    role: str
    layers: list[str]
    rows: NDArray[np.int64]
    values: Floats
    faulty: NDArray[np.bool_]  # NaN, Inf or damage
    odd: NDArray[np.bool_]  # an anomaly
    shown_rows: dict[int, int]  # for each row of this role, the row that its cell stands for


def step_text(place: Place) -> str:
    return quoted("/".join(place.save) or ".") if place.step is None else f"step {place.step}"


@dataclass(frozen=True, eq=False)
class HeatMap:
    """Where there are too many layers or steps, neighbours share a cell."""

    label: str
    saves: Sequence[Place]  # the first checkpoint of each step
    places: Sequence[Place]  # all checkpoints
    step_of_place: Sequence[int]
    health: Sequence[Health]  # of each place
    tensors: pd.DataFrame
    scalars: pd.DataFrame
    anomalies: Sequence[Anomaly]
    measure: HeatMeasure

    def __post_init__(self) -> None:
        if self.measure not in get_args(HeatMeasure):
            choices = some(get_args(HeatMeasure))
            raise UsageError(f"`measure` is one of {choices}, not {quoted(self.measure)}.")

    @property
    def meaning(self) -> str:
        if self.measure == "change":
            return "relative change from the step before"
        return f"{self.measure}, as a multiple of the tensor's median"

    @property
    def steps_in_column(self) -> int:
        return math.ceil(len(self.saves) / _MOST_COLUMNS)

    @property
    def columns(self) -> list[str]:
        firsts = self.saves[:: self.steps_in_column]
        return ["/".join(one.save) if one.step is None else str(one.step) for one in firsts]

    @cached_property
    def worst_places(self) -> dict[int, int]:
        """For each step, its first checkpoint that is not sound, or else its first."""
        found: dict[int, int] = {}
        for place, at in enumerate(self.step_of_place):
            if at not in found or (self._is_faulty(place) and not self._is_faulty(found[at])):
                found[at] = place
        return found

    @cached_property
    def faulty_steps(self) -> list[int]:
        return [at for at, place in self.worst_places.items() if self._is_faulty(place)]

    @cached_property
    def faulty_rows(self) -> pd.Series[bool]:
        """Of the tensors' frame. Inf in a sound step, or outside training state, is harmless."""
        rows = self.tensors
        unsound = [place for place in range(len(self.places)) if self._is_faulty(place)]
        is_harmful = rows["place"].isin(unsound) & rows["is_training_state"]
        return rows["status"].isin(["nan", "damaged"]) | ((rows["status"] == "inf") & is_harmful)

    def _is_faulty(self, place: int) -> bool:
        return self.health[place].status != "ok"

    @cached_property
    def _unopened_columns(self) -> list[int]:
        """Those with a checkpoint of which no tensor is known, such as an unfinished save."""
        opened = set(self.tensors["place"].unique())
        columns = []
        for place, at in enumerate(self.step_of_place):
            if self._is_faulty(place) and place not in opened:
                columns.append(at // self.steps_in_column)
        return columns

    @cached_property
    def rates(self) -> dict[str, Floats]:
        """The learning rates that differ from each other, with a value for each step."""
        rows = self.scalars[self.scalars["key"].map(is_learning_rate).astype(bool)]
        distinct: dict[bytes, tuple[str, Floats]] = {}
        for key, of_key in rows.groupby("key", sort=False):
            values = np.full(len(self.saves), np.nan)
            values[of_key["at"]] = of_key["value"]
            distinct.setdefault(values.tobytes(), (str(key), values))
        return dict(list(distinct.values())[:_MOST_RATES])

    @cached_property
    def panels(self) -> list[HeatPanel]:
        """One for each role that has tensors."""
        rows = self.tensors[self.tensors["numel"] > 1]
        values = rows[self.measure]
        if self.measure != "change":
            values = values / values.where(values > 0).groupby(rows["series"]).transform("median")
        ratios = pd.Series({one.row: one.ratio for one in self.anomalies}, dtype=float)
        cells = rows[["series", "role"]].assign(
            column=rows["at"] // self.steps_in_column,
            faulty=self.faulty_rows[rows.index],
            ratio=[ratios.get(row, 0.0) for row in rows.index] if len(ratios) else 0.0,
            value=values,
        )
        # Of the tensors that share a cell, the first in this order is shown.
        cells = cells.sort_values(["ratio", "faulty", "value"], ascending=False, kind="stable")
        layers = _layers(dict(zip(rows["series"], rows["role"], strict=True)))
        panels = []
        for role in ROLES:
            of_role = cells[cells["role"] == role]
            if len(of_role):
                panels.append(self._panel(role, of_role, layers))
        return panels

    def _panel(self, role: str, cells: pd.DataFrame, layers: dict[str, str]) -> HeatPanel:
        layer_of_cell = cells["series"].map(layers)
        used = set(layer_of_cell)
        names = [name for name in dict.fromkeys(layers.values()) if name in used]
        layers_in_line = math.ceil(len(names) / _MOST_LAYERS)
        line_of_layer = {name: at // layers_in_line for at, name in enumerate(names)}
        cells = cells.assign(line=layer_of_cell.map(line_of_layer))
        sharing = cells
        cells = cells.drop_duplicates(["line", "column"])
        suffix = " …" if layers_in_line > 1 else ""
        labels = [name + suffix for name in names[::layers_in_line]]

        def grid(values: object, empty: object) -> NDArray[Any]:
            table = np.full((len(labels), len(self.columns)), empty)
            table[cells["line"], cells["column"]] = values
            return table

        rows, faulty = grid(cells.index, -1), grid(cells["faulty"], False)
        faulty[:, self._unopened_columns] |= rows[:, self._unopened_columns] < 0
        shown = rows[sharing["line"], sharing["column"]]
        return HeatPanel(
            role,
            labels,
            rows=rows,
            values=grid(cells["value"], np.nan),
            faulty=faulty,
            odd=grid(cells["ratio"] > 0, False),
            shown_rows=dict(zip(sharing.index.tolist(), shown.tolist(), strict=True)),
        )


def _layers(roles: dict[str, str]) -> dict[str, str]:
    """Each tensor's module, cut after its first number. Layers come in numeric order."""
    modules = module_names(roles)
    keys = list(modules)
    stack_order: dict[str, int] = {}  # of names such as "model.layers."
    found = []
    for fold in fold_keys(modules.values()):
        stack = fold.pieces[0]
        position = stack_order.setdefault(stack, len(stack_order))
        for member, layer in zip(fold.members, fold.layers, strict=True):
            name = stack if layer is None else f"{stack}{layer}"
            found.append((position, layer or 0, keys[member], name))
    return {key: name for _, _, key, name in sorted(found)}
