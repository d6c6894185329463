"""`di.history`: a run's tensors and numbers step by step, and what moved first."""

from __future__ import annotations

from collections.abc import Iterator
from concurrent.futures import Executor
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from dcp_inspect import mention
from dcp_inspect.compare.plain_numbers import MOST_BYTES
from dcp_inspect.display.frames import RANK, TEXT, rows_frame
from dcp_inspect.display.page import Note, Page, Paged, Table, Tone
from dcp_inspect.hints import Figure, deferred
from dcp_inspect.keys.selecting import Keys
from dcp_inspect.runs.anomalies import Anomaly, find_anomalies
from dcp_inspect.runs.following import follow
from dcp_inspect.runs.heat import HeatMap, HeatMeasure, step_text
from dcp_inspect.soundness.kinds import is_learning_rate
from dcp_inspect.storage.paths import PathLike
from dcp_inspect.storage.store import Store
from dcp_inspect.wording import byte_size, counted, quoted, some

if TYPE_CHECKING:
    from dcp_inspect.runs.explorer import HistoryViewer
else:
    HistoryViewer = deferred("dcp_inspect.runs.explorer", "HistoryViewer")

_ROWS = {
    **dict.fromkeys(("at", "place"), "int64"),
    **dict.fromkeys(("series", "key", "stored_key", "role"), TEXT),
    "is_training_state": "bool",
    "numel": "int64",
    "before_place": "Int64",
    "before_key": TEXT,
    "status": TEXT,
    **dict.fromkeys(("norm", "max_abs"), "float64"),
    **dict.fromkeys(("nan", "inf"), "Int64"),
    "change": "float64",
    "differing": "Int64",
    "mean": "float64",
    **dict.fromkeys(("rank", "idle_rank", "emptied_rank"), RANK),
    "detail": TEXT,
}
_TENSORS = ["step", "key", "role", "norm", "max_abs", "nan", "inf", "change"]
_ANOMALIES = {
    "step": "Int64",
    "key": TEXT,
    "rank": RANK,
    "measure": TEXT,
    **dict.fromkeys(("ratio", "value", "expected"), "float64"),
    "name": TEXT,
}
_STEPS = {"step": "Int64", **dict.fromkeys(("name", "status", "detail", "path"), TEXT)}
_SHOWN_STEPS, _SHOWN_ROWS = 6, 8
_ENOUGH_STEPS = 4
_UNREAD = ("damaged", "unfinished", "unsupported")


class History(Paged):
    """The tensors and plain numbers of a run, step by step. Get one from `history`."""

    def __init__(self, root: Store, keys: Keys, exclude: Keys, executor: Executor | None) -> None:
        trail = follow(root, keys, exclude, executor)
        self._label, self._places, self._saves = root.label, trail.places, trail.saves
        self._health, self._skipped, self._follows_all = trail.health, trail.skipped, keys is None
        rows = self._dated(rows_frame(_ROWS, trail.tensors))
        self._step_of_place = trail.step_of_place
        step_of = dict(enumerate(trail.step_of_place))
        self._rows = rows.assign(before_at=rows["before_place"].map(step_of).astype("Int64"))
        schema = {"at": "int64", "key": TEXT, "value": "float64"}
        self._scalars = self._dated(rows_frame(schema, trail.scalars))
        steps = [place.step for place in self._saves]
        self._anomalies = find_anomalies(self._rows, self._scalars, steps)

    @property
    def tensors(self) -> pd.DataFrame:
        """A row for each step and floating tensor. `change` is since it was last readable."""
        return self._rows[[*_TENSORS, "status", "detail", "name"]].copy()

    @property
    def scalars(self) -> pd.DataFrame:
        """A row for each step and plain number, such as a learning rate or a counter."""
        return self._scalars[["step", "key", "value", "name"]].copy()

    @property
    def anomalies(self) -> pd.DataFrame:
        """What moved out of line, earliest and worst first. `ratio` is the factor, up or down."""
        return rows_frame(_ANOMALIES, map(self._anomaly_row, self._anomalies))

    @property
    def steps(self) -> pd.DataFrame:
        """A row for each checkpoint, with its `status` as far as the followed tensors show it."""
        rows = []
        for place, health in zip(self._places, self._health, strict=True):
            rows.append((place.step, place.name, health.status, health.detail, place.location))
        return rows_frame(_STEPS, rows)

    @property
    def not_checked(self) -> tuple[str, ...]:
        """What was left out, in words."""
        phrases = ["what came and went between two saves"]
        if not self._follows_all:
            phrases.append(f"the tensors that {mention.parameter('keys')} left out")
        phrases.append(f"integer tensors, and objects above {byte_size(MOST_BYTES)}")
        if len(self._saves) < _ENOUGH_STEPS:
            phrases.append(f"all but gross jumps, since {counted(len(self._saves), 'step')} is few")
        set_aside = [place.name for place in self._skipped if place.set_aside]
        others = [place.name for place in self._skipped if not place.set_aside]
        if set_aside:
            phrases.append(f"{some(set_aside, 3)}, set aside")
        if others:
            phrases.append(f"{some(others, 3)}, for want of a step of its own")
        return tuple(phrases)

    def plot(self, measure: HeatMeasure = "change") -> Figure:
        """A heat map of layers against steps for each role, above the learning rate.

        `measure` is "change", or else "norm" or "max_abs", as a multiple of the tensor's median
        over the run. A cell shows its layer's largest, and a ring marks an anomaly.

        >>> history.plot("norm").savefig("norms.png")
        """
        from dcp_inspect.runs.plots import history_figure

        return history_figure(self._heat(measure))

    def explore(self, measure: HeatMeasure = "change") -> HistoryViewer:
        """The `plot` of `measure` as a widget. A cell opens its tensor in the mesh viewer below.

        >>> history.explore().select(step=400, key="model.layers.3.mlp.up_proj.weight")
        """
        from dcp_inspect.runs.explorer import HistoryViewer

        return HistoryViewer(self._heat(measure), self._page())

    def to_html(self, path: PathLike, measure: HeatMeasure = "change") -> Path:
        """Write what `explore` shows for `measure` to the local file `path`, as a page.

        The tensor of each cell is read again, with that of the step before.

        >>> history.to_html("history.html")
        """
        from dcp_inspect.runs.explorer import write_history

        return write_history(self._heat(measure), self._page(), path)

    def _heat(self, measure: HeatMeasure) -> HeatMap:
        return HeatMap(
            label=self._label,
            saves=self._saves,
            places=self._places,
            step_of_place=self._step_of_place,
            health=self._health,
            tensors=self._rows,
            scalars=self._scalars,
            anomalies=self._anomalies,
            measure=measure,
        )

    def _dated(self, rows: pd.DataFrame) -> pd.DataFrame:
        saves = [(place.step, "/".join(place.save) or ".") for place in self._saves]
        dates = rows_frame({"step": "Int64", "name": TEXT}, saves).iloc[rows["at"].to_numpy()]
        return pd.concat([rows, dates.reset_index(drop=True)], axis=1)

    def _anomaly_row(self, one: Anomaly) -> tuple[Any, ...]:
        place, numbers = self._saves[one.at], (one.ratio, one.value, one.expected)
        return place.step, one.key, one.rank, one.measure, *numbers, "/".join(place.save) or "."

    def _page(self) -> Page:
        saves, found = self._saves, self.anomalies
        span = " to ".join(dict.fromkeys(step_text(place) for place in (saves[0], saves[-1])))
        tensors, numbers = self._rows["series"].nunique(), self._scalars["key"].nunique()
        facts = [
            ("run", self._label),
            ("steps", f"{len(saves):,}, {span}"),
            ("followed", f"{counted(tensors, 'tensor')} and {counted(numbers, 'plain number')}"),
        ]
        parts: list[Table | Note] = []
        by_step = list(found.groupby("name", sort=False))
        for name, rows in by_step[:_SHOWN_STEPS]:
            title = f"{name}: {counted(len(rows), 'key')}"
            shown = rows[["key", "rank", "measure", "ratio", "value", "expected"]]
            is_first = not parts
            parts.append(Table.of(title, shown, _SHOWN_ROWS if is_first else 3, not is_first))
        if by_step[_SHOWN_STEPS:]:
            later = counted(len(by_step) - _SHOWN_STEPS, "later step")
            parts.append(Note("More", f"{mention.attribute('anomalies')} also has {later}."))
        parts += [*self._faults(), Note("Not checked", "; ".join(self.not_checked) + ".")]
        return Page(*self._verdict(), facts, parts)

    def _faults(self) -> Iterator[Note]:
        faulty = self.steps.query("status != 'ok'")
        for row in faulty.head(_SHOWN_STEPS).to_dict("records"):
            yield Note(f"{row['status']} {row['name']}", row["detail"], "error")
        if len(faulty) > _SHOWN_STEPS:
            yield Note(
                "More", f"{mention.attribute('steps')} has the other steps that are not sound."
            )

    def _verdict(self) -> tuple[str, Tone]:
        unread, unsound = [], []
        for place, health in zip(self._places, self._health, strict=True):
            if health.status in _UNREAD:
                unread.append(place)
            elif health.status != "ok":
                unsound.append((place, health.detail))
        tone: Tone = "error"
        if self._anomalies:
            sentences = self._first_anomaly()
            if unsound:
                sentences.append(f"The first that is not sound is {step_text(unsound[0][0])}.")
        elif unsound:
            place, detail = unsound[0]
            sentences = [f"NOT SOUND at {step_text(place)}: {detail}"]
        else:
            sentences = [f"NO ANOMALY FOUND in {counted(len(self._saves), 'step')}."]
            tone = "warning" if unread else "good"
        if unread:
            sentences.append(f"{counted(len(unread), 'checkpoint')} could not be read in full.")
        return " ".join(sentences), tone

    def _first_anomaly(self) -> list[str]:
        first = self._anomalies[0]
        others = [one for one in self._anomalies[1:] if one.at == first.at]
        rank = "" if first.rank is None else f" on rank {first.rank}"
        more = f", and {counted(len(others), 'more key')} moved" if others else ""
        when = step_text(self._saves[first.at])
        sentences = [f"FIRST ANOMALY at {when}: {quoted(first.key)} {first.text}{rank}{more}."]
        rates = [one for one in others if is_learning_rate(one.key)]
        if rates and not is_learning_rate(first.key):
            sentences.append(f"The learning rate {rates[0].text}, which may be the cause.")
        return sentences
