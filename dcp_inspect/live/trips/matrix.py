"""`di.roundtrip_matrix`: many saves against many loads, with its report and heat map."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.figure import Figure

from dcp_inspect.display.colors import DAMAGE_COLOR
from dcp_inspect.display.figure import LITERAL, new_figure
from dcp_inspect.display.frames import TEXT, rows_frame
from dcp_inspect.display.report import Report
from dcp_inspect.display.text import drawable
from dcp_inspect.errors import UsageError
from dcp_inspect.findings import Aspect, Outcome
from dcp_inspect.geometry.mesh import Mesh
from dcp_inspect.geometry.placements import parse_placements, shard_boxes
from dcp_inspect.live.launcher.protocol import DEFAULT_TIMEOUT, Device
from dcp_inspect.live.records import RankResults, Storage, Trip, TripPlan, TripSettings, TripSide
from dcp_inspect.live.trips.roundtrip import RoundTripReport, as_dicts
from dcp_inspect.live.trips.runner import run_trips
from dcp_inspect.live.trips.verdict import BIT_FOR_BIT
from dcp_inspect.wording import byte_size, counted

_PAIRS = {
    "save": TEXT,
    "load": TEXT,
    "ok": "bool",
    "keys": "int64",
    "wrong_keys": "int64",
    "codes": "object",
    "save_seconds": "float64",
    "load_seconds": "float64",
    "bytes_read": "Int64",
}
_LEGENDS = {"bytes_read": "bytes read by all ranks", "load_seconds": "seconds", "ok": None}
_CELL_INCHES = 0.62
_SMALLEST_LABELLED_CELL_INCHES = 0.3
_CHARACTER_INCHES = 0.065
_MAX_GRID_INCHES = 14.0


def roundtrip_matrix(
    saves: Sequence[Any],
    loads: Sequence[Any] | None = None,
    *,
    build: Callable[..., Any] | None = None,
    shape: Sequence[int] = (50, 30),
    planner: Any = None,
    load_planner: Any = None,
    writer: Storage = None,
    reader: Storage = None,
    async_save: bool = False,
    use_collectives: bool = True,
    path: str | os.PathLike[str] | None = None,
    timeout: float | None = DEFAULT_TIMEOUT,
    device: Device = "auto",
    in_group: bool | None = None,
) -> MatrixReport:
    """A round trip from each of `saves` to each of `loads`, in two launches for each world size.

        matrix = di.roundtrip_matrix([(4, "Shard(0)"), ((2, 2), "Shard(0), Shard(1)")])

    Args:
        saves, loads: Lists of `(mesh, placements)` pairs. `loads` defaults to `saves`.
        build: Builds your own state instead of one test tensor. An entry may then be a mesh
            alone, which calls `build(mesh)`; a pair calls `build(mesh, placements)`.
        shape: That of the test tensor.

    `planner`, `load_planner`, `writer`, `reader`, `async_save`, `use_collectives`, `path`,
    `timeout`, `device` and `in_group` are as in `roundtrip`.
    """
    savers = _sides(saves, build, tuple(shape), planner, writer)
    loaders = _sides(saves if loads is None else loads, build, tuple(shape), load_planner, reader)
    settings = TripSettings(
        timeout=timeout,
        device=device,
        in_group=in_group,
        async_save=async_save,
        use_collectives=use_collectives,
    )
    return MatrixReport(run_trips(TripPlan(savers, loaders, path, settings)))


def _sides(
    entries: Any, build: Any, shape: tuple[int, ...], planner: Any, storage: Storage
) -> list[TripSide]:
    """The entries of `saves` or `loads`, parsed, and each only once."""
    if not isinstance(entries, list | tuple) or not entries or _is_pair(entries):
        raise UsageError(
            "Give a list of (mesh, placements) pairs, as in [(4, 'Shard(0)'), ((2, 2), "
            "'Shard(0), Shard(1)')], or a list of meshes together with build=."
        )
    sides = []
    for entry in entries:
        if build is not None and not _is_pair(entry):
            mesh, placements = Mesh.parse(entry), None
        elif isinstance(entry, list | tuple) and len(entry) == 2:
            mesh, placements = Mesh.parse(entry[0]), parse_placements(entry[1])
            if build is None:
                shard_boxes(shape, mesh.shape, placements)  # refuses a misfit before any launch
        else:
            raise UsageError(
                f"{entry!r} is not a (mesh, placements) pair. A mesh alone needs build=."
            )
        sides.append(TripSide(build, mesh, planner, storage, placements, shape))
    return list({side.label: side for side in sides}.values())


def _is_pair(entry: Any) -> bool:
    if not isinstance(entry, list | tuple) or len(entry) != 2:
        return False
    try:
        return bool(parse_placements(entry[1]))
    except UsageError:
        return False


class MatrixReport(Report):
    """What `roundtrip_matrix` returns. `reports` has each pair's own, in the order of `pairs`."""

    def __init__(self, trips: Sequence[Trip]) -> None:
        self.reports = tuple(RoundTripReport(trip) for trip in trips)
        self._pairs = []
        findings = []
        for trip, report in zip(trips, self.reports, strict=True):
            self._pairs.append(_pair_row(trip, report))
            for finding in report._outcome.findings:
                if finding.severity != "info":
                    message = f"From {trip.save.label} to {trip.load.label}: {finding.message}"
                    findings.append(replace(finding, message=message))

        passed = [report for report in self.reports if report.ok]
        title = f"{len(passed):,} of {counted(len(trips), 'round trip')} passed"
        checked = [Aspect("values", f"each pair, {BIT_FOR_BIT}")]
        not_checked = []
        partly_checked = [report for report in self.reports if report.not_checked]
        if partly_checked:
            pairs = counted(len(partly_checked), "pair")
            not_checked.append(Aspect("keys", f"some keys of {pairs}, as their own reports say"))
        super().__init__(Outcome(title, tuple(findings), tuple(checked), tuple(not_checked)))

    @property
    def pairs(self) -> pd.DataFrame:
        """One row for each save and load: its verdict, codes, times and the bytes read."""
        return rows_frame(_PAIRS, self._pairs)

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {"pairs": as_dicts(_PAIRS, self._pairs)}

    def plot(self, value: Literal["bytes_read", "load_seconds", "ok"] = "bytes_read") -> Figure:
        """A heat map of the column `value`, as in `matrix.plot("ok")`. Failed pairs are red."""
        if value not in _LEGENDS:
            raise UsageError(f"value must be one of {', '.join(_LEGENDS)}, not {value!r}.")
        return _heat_map(as_dicts(_PAIRS, self._pairs), value, self._outcome.title)


def _pair_row(trip: Trip, report: RoundTripReport) -> tuple[Any, ...]:
    """The values of the columns in `_PAIRS`."""
    codes = [found.code for found in report._outcome.worst_first() if found.severity != "info"]
    wrong_keys = [row for row in report._keys if row.status not in ("equal", "cast")]
    return (
        trip.save.label,
        trip.load.label,
        report.ok,
        len(report._keys),
        len(wrong_keys),
        tuple(dict.fromkeys(codes)),
        _longest_seconds(trip.saved),
        _longest_seconds(trip.loaded),
        _total_file_bytes(trip.loaded),
    )


def _longest_seconds(results: RankResults) -> float | None:
    return max((result.seconds for result in results.values() if result.seconds), default=None)


def _total_file_bytes(results: RankResults) -> int | None:
    """None unless every rank knows how much it read."""
    if not results:
        return None
    total = 0
    for result in results.values():
        if result.file_bytes is None:
            return None
        total += result.file_bytes
    return total


def _labels(pairs: list[dict[str, Any]], side: str) -> list[str]:
    distinct = dict.fromkeys(pair[side] for pair in pairs)
    return [drawable(label, 70) for label in distinct]


def _cell_text(pair: dict[str, Any], value: str) -> str:
    if not pair["ok"]:
        return "✗"
    if value == "ok" or pair[value] is None:
        return "✓"
    if value == "bytes_read":
        return byte_size(pair[value])
    return f"{pair[value]:.2g}"


def _heat_map(pairs: list[dict[str, Any]], value: str, title: str) -> Figure:
    saves = _labels(pairs, "save")
    loads = _labels(pairs, "load")
    legend = _LEGENDS[value]
    # A failed pair is NaN, which the colour map paints red.
    numbers = [float(pair[value] or 0) if pair["ok"] else np.nan for pair in pairs]
    values = np.reshape(numbers, (len(saves), len(loads)))

    inches = min(_CELL_INCHES, _MAX_GRID_INCHES / max(values.shape))
    left_margin = _CHARACTER_INCHES * max(map(len, saves))
    bottom_margin = 0.65 * _CHARACTER_INCHES * max(map(len, loads))  # these labels are slanted
    size = (left_margin + inches * len(loads) + 2.0, bottom_margin + inches * len(saves) + 1.3)
    figure = new_figure(size, "constrained")
    axes = figure.subplots()

    largest = float(np.nanmax(values, initial=0.0)) or 1.0
    darkest = largest if legend else 4 * largest  # a plain pass is light blue
    colours = colormaps["Blues"].with_extremes(bad=DAMAGE_COLOR)
    image = axes.imshow(values, cmap=colours, vmin=0, vmax=darkest, aspect="auto")
    if inches > _SMALLEST_LABELLED_CELL_INCHES:
        for position, pair in enumerate(pairs):
            row, column = divmod(position, len(loads))
            is_dark = not pair["ok"] or numbers[position] > 0.6 * darkest
            axes.text(
                column,
                row,
                _cell_text(pair, value),
                ha="center",
                va="center",
                color="white" if is_dark else "black",
                size=8 if pair["ok"] else 12,
            )

    style: dict[str, Any] = {"size": min(8.0, 45 * inches), **LITERAL}
    slanted: dict[str, Any] = style | {"rotation": 40, "ha": "right", "rotation_mode": "anchor"}
    axes.set_xticks(range(len(loads)), loads, **slanted)
    axes.set_yticks(range(len(saves)), saves, **style)
    axes.hlines(np.arange(1, len(saves)) - 0.5, -0.5, len(loads) - 0.5, "white")
    axes.vlines(np.arange(1, len(loads)) - 0.5, -0.5, len(saves) - 0.5, "white")
    axes.set(xlabel="loaded on", ylabel="saved on")
    figure.suptitle(title, fontsize=11)
    if legend:
        figure.colorbar(image, label=legend)
    return figure
