"""`Checkpoint.plot`: from the user's choice to a record, and from that to a figure."""

from __future__ import annotations

from collections.abc import Sequence
from numbers import Integral
from typing import TYPE_CHECKING

from dcp_inspect.catalog.byte_counts import file_map, module_bytes, rank_bytes
from dcp_inspect.catalog.inventory import Inventory
from dcp_inspect.catalog.layer_stats import layer_series
from dcp_inspect.catalog.plots.bars import modules_figure, ranks_figure
from dcp_inspect.catalog.plots.file_map import file_figure
from dcp_inspect.catalog.plots.layers import layers_figure
from dcp_inspect.catalog.plots.layout import tensor_figure
from dcp_inspect.catalog.plots.mesh import mesh_figure
from dcp_inspect.catalog.shard_map import job_grid, shard_map
from dcp_inspect.compare.stats.frames import NUMBERS
from dcp_inspect.compare.stats.report import stats as read_stats
from dcp_inspect.errors import MissingKeyError, UsageError
from dcp_inspect.formats.index import Index
from dcp_inspect.keys.selecting import Keys, select
from dcp_inspect.values.reader import Reader
from dcp_inspect.wording import quoted, some

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_OPTIONS = {
    "layout": ("key", "candidate", "dims"),
    "mesh": ("key", "candidate"),
    "ranks": (),
    "modules": ("key", "depth"),
    "file": ("key", "file"),
    "stats": ("key", "stat", "stats"),
}


def plot(
    reader: Reader,
    inventory: Inventory,
    key: str | None = None,
    *,
    kind: str | None = None,
    ax: Axes | None = None,
    candidate: int | None = None,
    dims: Sequence[int] | int | None = None,
    depth: int | None = None,
    file: str | None = None,
    stat: str | None = None,
    stats: pd.DataFrame | None = None,
) -> Figure:
    given: dict[str, object] = {"key": key, "candidate": candidate, "dims": dims, "depth": depth}
    given |= {"file": file, "stat": stat, "stats": stats}
    kind = _checked_kind(kind, [name for name, value in given.items() if value is not None])
    if kind == "ranks":
        return ranks_figure(rank_bytes(inventory), ax)
    if kind == "modules":
        tensors = _tensors(inventory.index, key)
        return modules_figure(module_bytes(inventory, tensors, _checked_depth(depth)), ax)
    if kind == "file":
        return file_figure(file_map(inventory, _file(inventory.index, file, key)), key, ax)
    if kind == "stats":
        stat = _checked_stat(stat)
        return layers_figure(layer_series(_stats(reader, inventory, key, stats), stat), stat, ax)
    if key is None:
        verdict = inventory.layouts.describe()
        return mesh_figure(job_grid(inventory), rank_bytes(inventory), verdict, ax)
    scene = shard_map(inventory, key, candidate or 0, dims)
    return tensor_figure(scene, ax, shards=kind == "layout", mesh=kind == "mesh" or ax is None)


def _checked_kind(kind: str | None, given: list[str]) -> str:
    if kind is None:
        implied = {"file": "file", "stat": "stats", "stats": "stats", "depth": "modules"}
        kind = next((implied[name] for name in given if name in implied), None)
        kind = kind or ("layout" if given else "mesh")
    if not isinstance(kind, str) or kind not in _OPTIONS:
        raise UsageError(f"`kind` is one of {some(_OPTIONS, 6)}, not {quoted(kind)}.")
    if unused := [name for name in given if name not in _OPTIONS[kind]]:
        takes = ", ".join(f"`{name}`" for name in (*_OPTIONS[kind], "ax"))
        raise UsageError(f"A {quoted(kind)} plot takes {takes}, but not `{unused[0]}`.")
    if "key" not in given and (kind == "layout" or "candidate" in given):
        raise UsageError("This plot is of one tensor. Give its key, as the `tensors` frame has it.")
    return kind


def _checked_depth(depth: int | None) -> int | None:
    if depth is not None and not (isinstance(depth, Integral) and depth > 0):
        raise UsageError(f"`depth` counts a key's dotted parts, from 1. It is not {quoted(depth)}.")
    return depth


def _checked_stat(stat: str | None) -> str:
    if stat not in (None, *NUMBERS):
        raise UsageError(f"`stat` is one of {some(NUMBERS, len(NUMBERS))}, not {quoted(stat)}.")
    return stat or "norm"


def _tensors(index: Index, keys: Keys) -> list[str]:
    tensors = [key for key in select(index.keys, keys) if key in index.tensors]
    if keys is not None and not tensors:
        raise MissingKeyError(f"{quoted(keys)} selects only objects, and this plot is of tensors.")
    return tensors


def _file(index: Index, file: str | None, key: str | None) -> str:
    """By default the first data file, or the first with an item of `key`."""
    names = index.file_names if key is None else [item.file for item in index.items(key)]
    if file is not None:
        return str(file)
    if first := next(filter(None, names), None):
        return first
    raise UsageError("The metadata names no file for this, so there is none to map. Run check().")


def _stats(
    reader: Reader, inventory: Inventory, keys: Keys, frame: pd.DataFrame | None
) -> pd.DataFrame:
    """Unless told otherwise, only the model is read: the optimizer is usually twice its size."""
    model = [key for key, role in inventory.roles.items() if role == "model"]
    if frame is None:
        chosen = (model or None) if keys is None else keys
        return read_stats(reader.store, inventory.index, chosen, "tensor", None)
    if not {"key", "status", *NUMBERS} <= set(getattr(frame, "columns", ())):
        raise UsageError("`stats` takes the frame that stats() returns, or some of its rows.")
    if keys is None and set(frame["key"]) >= inventory.roles.keys() and model:
        return frame[frame["key"].isin(model)]
    return frame[frame["key"].isin(select(frame["key"].tolist(), keys))]
