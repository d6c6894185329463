"""`Checkpoint.plot`: works out which plot the user's arguments ask for, and draws it."""

from __future__ import annotations

from numbers import Integral
from typing import TYPE_CHECKING, Any

from dcp_inspect.catalog.inventory import Inventory
from dcp_inspect.catalog.plots import PlotKind
from dcp_inspect.catalog.plots.charts import (
    layers_figure,
    module_bytes,
    modules_figure,
    ranks_figure,
)
from dcp_inspect.catalog.plots.file_map import file_figure
from dcp_inspect.catalog.plots.layout import tensor_figure
from dcp_inspect.catalog.plots.mesh import mesh_figure
from dcp_inspect.catalog.shard_map import shard_map
from dcp_inspect.compare.stats import NUMBERS
from dcp_inspect.compare.stats import stats as read_stats
from dcp_inspect.errors import MissingKeyError, UsageError
from dcp_inspect.keys.selecting import Keys, select
from dcp_inspect.values.reader import Reader
from dcp_inspect.wording import quoted, some

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_OPTIONS: dict[PlotKind, tuple[str, ...]] = {
    "layout": ("key", "candidate", "dims"),
    "mesh": ("key", "candidate"),
    "ranks": (),
    "modules": ("key", "depth"),
    "file": ("key", "file"),
    "stats": ("key", "stat", "stats"),
}
# The kind of plot that an argument asks for when `kind` is not given.
_IMPLIED: dict[str, PlotKind] = {
    "file": "file",
    "stat": "stats",
    "stats": "stats",
    "depth": "modules",
}


def plot(
    reader: Reader, inventory: Inventory, kind: PlotKind | None, ax: Axes | None, **options: Any
) -> Figure:
    """`options` has every other argument of `Checkpoint.plot`, None where it was not given."""
    kind = _checked_kind(kind, [name for name, value in options.items() if value is not None])
    key, depth, stat = options["key"], options["depth"], options["stat"]
    if kind == "ranks":
        return ranks_figure(inventory, ax)
    if kind == "modules":
        if depth is not None and not (isinstance(depth, Integral) and int(depth) > 0):
            raise UsageError(f"`depth` counts a key's dotted parts, from 1, not {quoted(depth)}.")
        tensors = [name for name in select(inventory.index.keys, key) if name in inventory.roles]
        if key is not None and not tensors:
            raise MissingKeyError(f"{quoted(key)} selects only objects; this plot is of tensors.")
        return modules_figure(module_bytes(inventory, tensors, options["depth"]), ax)
    if kind == "file":
        return file_figure(inventory, ax, key, options["file"])
    if kind == "stats":
        if stat not in (None, *NUMBERS):
            raise UsageError(f"`stat` is one of {some(NUMBERS, len(NUMBERS))}, not {quoted(stat)}.")
        return layers_figure(_stats(reader, inventory, key, options["stats"]), stat or "norm", ax)
    if key is None:
        return mesh_figure(inventory, ax)
    tensor = shard_map(inventory, key, options["candidate"] or 0, options["dims"])
    return tensor_figure(tensor, ax, shards=kind == "layout", mesh=kind == "mesh" or ax is None)


def _checked_kind(kind: PlotKind | None, given: list[str]) -> PlotKind:
    if kind is None:
        implied = [_IMPLIED[name] for name in given if name in _IMPLIED]
        default: PlotKind = "layout" if given else "mesh"
        kind = implied[0] if implied else default
    if not isinstance(kind, str) or kind not in _OPTIONS:
        raise UsageError(f"`kind` is one of {some(_OPTIONS, 6)}, not {quoted(kind)}.")
    unused = [name for name in given if name not in _OPTIONS[kind]]
    if unused:
        takes = ", ".join(f"`{name}`" for name in (*_OPTIONS[kind], "ax"))
        raise UsageError(f"A {quoted(kind)} plot takes {takes}, but not `{unused[0]}`.")
    if "key" not in given and (kind == "layout" or "candidate" in given):
        raise UsageError("This plot is of one tensor. Give its key, as the `tensors` frame has it.")
    return kind


def _stats(
    reader: Reader, inventory: Inventory, keys: Keys, frame: pd.DataFrame | None
) -> pd.DataFrame:
    """The statistics to plot. By default only the model's: the optimizer is twice its size."""
    model = [key for key, role in inventory.roles.items() if role == "model"]
    if frame is None:
        if keys is None and model:
            keys = model
        return read_stats(reader, keys, "tensor", None)
    if not {"key", "status", *NUMBERS} <= set(getattr(frame, "columns", ())):
        raise UsageError("`stats` takes the frame that stats() returns, or some of its rows.")
    if keys is None and set(frame["key"]) >= inventory.roles.keys() and model:
        return frame[frame["key"].isin(model)]
    return frame[frame["key"].isin(select(frame["key"].tolist(), keys))]
