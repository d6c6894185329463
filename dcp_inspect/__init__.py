"""Read, draw, check and test PyTorch Distributed Checkpoints. Start with `open` or `sample`.

The names in `__all__`, and the modules `testing` and `scenarios`, are public. Every other module
is internal.
"""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING

from dcp_inspect.errors import (
    ChangedError,
    CheckpointError,
    DamageError,
    LaunchError,
    StorageError,
    UnsupportedError,
)

if _TYPE_CHECKING:
    from dcp_inspect.catalog.layout import Layout
    from dcp_inspect.catalog.load_plan.report import LoadPlan
    from dcp_inspect.catalog.summary import Summary
    from dcp_inspect.check.report import CheckReport
    from dcp_inspect.checkpoint import (
        Checkpoint,
        diff,
        history,
        newest_sound,
        open,
        recover,
        sample,
        scan,
    )
    from dcp_inspect.compare.diff import Diff
    from dcp_inspect.display.report import Report
    from dcp_inspect.export.report import ExportReport
    from dcp_inspect.formats.pickle.placeholder import Placeholder
    from dcp_inspect.live.launcher.launch import RankValues, launch
    from dcp_inspect.live.playground import Playground, playground
    from dcp_inspect.live.simulation.job import SimulatedJob, simulate
    from dcp_inspect.live.state.review import check_state
    from dcp_inspect.live.trips.matrix import MatrixReport, roundtrip_matrix
    from dcp_inspect.live.trips.resume import ResumeReport, check_resume
    from dcp_inspect.live.trips.roundtrip import RoundTripReport, roundtrip
    from dcp_inspect.preflight.planner import RenamingPlanner
    from dcp_inspect.preflight.report import PreflightReport
    from dcp_inspect.runs.history import History
    from dcp_inspect.runs.scan import Scan
    from dcp_inspect.training.recording import RecordingPlanner
    from dcp_inspect.training.resuming.result import Resumed
    from dcp_inspect.training.resuming.resume import resume
    from dcp_inspect.training.writer import SealingWriter
    from dcp_inspect.values.reader import StoredTensor
    from dcp_inspect.viewer.explorer import Viewer

__version__ = "0.1.0"

__all__ = [
    "ChangedError",
    "CheckReport",
    "Checkpoint",
    "CheckpointError",
    "DamageError",
    "Diff",
    "ExportReport",
    "History",
    "LaunchError",
    "Layout",
    "LoadPlan",
    "MatrixReport",
    "Placeholder",
    "Playground",
    "PreflightReport",
    "RankValues",
    "RecordingPlanner",
    "RenamingPlanner",
    "Report",
    "ResumeReport",
    "Resumed",
    "RoundTripReport",
    "Scan",
    "SealingWriter",
    "SimulatedJob",
    "StorageError",
    "StoredTensor",
    "Summary",
    "UnsupportedError",
    "Viewer",
    "check_resume",
    "check_state",
    "diff",
    "history",
    "launch",
    "newest_sound",
    "open",
    "playground",
    "recover",
    "resume",
    "roundtrip",
    "roundtrip_matrix",
    "sample",
    "scan",
    "simulate",
]

# Imported on first use, because some need torch, which takes seconds.
_HOMES = {
    "catalog.layout": ("Layout",),
    "catalog.load_plan.report": ("LoadPlan",),
    "catalog.summary": ("Summary",),
    "check.report": ("CheckReport",),
    "checkpoint": (
        "Checkpoint",
        "diff",
        "history",
        "newest_sound",
        "open",
        "recover",
        "sample",
        "scan",
    ),
    "compare.diff": ("Diff",),
    "display.report": ("Report",),
    "export.report": ("ExportReport",),
    "formats.pickle.placeholder": ("Placeholder",),
    "live.launcher.launch": ("RankValues", "launch"),
    "live.playground": ("Playground", "playground"),
    "training.recording": ("RecordingPlanner",),
    "live.simulation.job": ("SimulatedJob", "simulate"),
    "live.state.review": ("check_state",),
    "live.trips.matrix": ("MatrixReport", "roundtrip_matrix"),
    "live.trips.resume": ("ResumeReport", "check_resume"),
    "live.trips.roundtrip": ("RoundTripReport", "roundtrip"),
    "preflight.planner": ("RenamingPlanner",),
    "preflight.report": ("PreflightReport",),
    "runs.history": ("History",),
    "runs.scan": ("Scan",),
    "training.resuming.result": ("Resumed",),
    "training.resuming.resume": ("resume",),
    "training.writer": ("SealingWriter",),
    "values.reader": ("StoredTensor",),
    "viewer.explorer": ("Viewer",),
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
