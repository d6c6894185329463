"""Read, draw, check and test PyTorch Distributed Checkpoints. Start with `open` or `sample`.

The names in `__all__`, and the modules `testing` and `scenarios`, are public. Every other module
is internal.
"""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING

from dcp_inspect.errors import CheckpointError, LaunchError

if _TYPE_CHECKING:
    from dcp_inspect.catalog.layout import Layout
    from dcp_inspect.checkpoint import Checkpoint, diff, open, sample, scan
    from dcp_inspect.compare.diff.report import Diff
    from dcp_inspect.display.report import Report
    from dcp_inspect.formats.pickle.placeholder import Placeholder
    from dcp_inspect.live.launcher.launch import launch
    from dcp_inspect.live.playground import playground
    from dcp_inspect.live.recording import RecordingPlanner
    from dcp_inspect.live.state.review import check_state
    from dcp_inspect.live.trips.matrix import roundtrip_matrix
    from dcp_inspect.live.trips.resume import check_resume
    from dcp_inspect.live.trips.roundtrip import roundtrip
    from dcp_inspect.preflight.planner import RenamingPlanner
    from dcp_inspect.runs.scan import Scan

__version__ = "0.1.0"

__all__ = [
    "Checkpoint",
    "CheckpointError",
    "Diff",
    "LaunchError",
    "Layout",
    "Placeholder",
    "RecordingPlanner",
    "RenamingPlanner",
    "Report",
    "Scan",
    "check_resume",
    "check_state",
    "diff",
    "launch",
    "open",
    "playground",
    "roundtrip",
    "roundtrip_matrix",
    "sample",
    "scan",
]

# Imported on first use, because some need torch, which takes seconds.
_HOMES = {
    "live.playground": ("playground",),
    "live.launcher.launch": ("launch",),
    "live.state.review": ("check_state",),
    "live.trips.roundtrip": ("roundtrip",),
    "live.trips.matrix": ("roundtrip_matrix",),
    "live.trips.resume": ("check_resume",),
    "preflight.planner": ("RenamingPlanner",),
    "checkpoint": ("Checkpoint", "diff", "open", "sample", "scan"),
    "formats.pickle.placeholder": ("Placeholder",),
    "live.recording": ("RecordingPlanner",),
    "compare.diff.report": ("Diff",),
    "runs.scan": ("Scan",),
    "catalog.layout": ("Layout",),
    "display.report": ("Report",),
}

if not _TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name in ("scenarios", "testing"):
            return _import_module(f"{__name__}.{name}")
        for module, names in _HOMES.items():
            if name in names:
                return getattr(_import_module(f"{__name__}.{module}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return [*__all__, "scenarios", "testing"]
