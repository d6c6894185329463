"""What `Checkpoint.write_report` gives: the verdict of the page that it wrote."""

from pathlib import Path
from typing import Any

from dcp_inspect.check.report import CheckReport
from dcp_inspect.viewer.faults import Faults


class PageReport(CheckReport):
    """A page's findings. `path` is the page, and `verdict` the sentence at its top."""

    def __init__(self, path: Path, faults: Faults) -> None:
        super().__init__(faults.outcome(), faults.diagnosis)
        self.path = path
        self.verdict = faults.headline().sentence

    def to_dict(self) -> dict[str, Any]:
        return {"page": str(self.path), **super().to_dict()}
