"""The pictures of a checkpoint. Only the modules below this one import matplotlib."""

from typing import Literal

PlotKind = Literal["layout", "mesh", "ranks", "modules", "file", "stats"]
