"""Review the keys that both sides have: will each get its saved value? For `report.py`."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field

from dcp_inspect.findings import Finding
from dcp_inspect.preflight.load import Explained, Load, Status
from dcp_inspect.preflight.repair.search import Repair
from dcp_inspect.preflight.stored.coverage import review_coverage
from dcp_inspect.preflight.stored.files import review_files, review_seal
from dcp_inspect.preflight.stored.objects import review_objects
from dcp_inspect.preflight.stored.own_reader import review_own_reader
from dcp_inspect.preflight.stored.subclasses import review_subclasses
from dcp_inspect.preflight.target.ties import review_ties
from dcp_inspect.preflight.tensors import compare


@dataclass
class MatchedKeys:
    statuses: dict[str, Status] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)
    failed: set[str] = field(default_factory=set)  # keys that will not be right

    def add(self, findings: Iterable[Finding]) -> None:
        for finding in findings:
            self.findings.append(finding)
            if finding.severity == "error" and finding.key is not None:
                self.failed.add(finding.key)

    def add_explained(self, faults: Iterable[Explained]) -> None:
        for finding, keys in faults:
            self.add([finding])
            if finding.severity == "error":
                self.failed.update(keys)

    def sound(self) -> list[str]:
        """Those that nothing has spoken against so far."""
        return [key for key in self.statuses if key not in self.failed]


def review_matched(load: Load, repair: Repair) -> MatchedKeys:
    matched = MatchedKeys(failed=set(repair.by_key))
    for key in load.matched:
        matched.statuses[key], finding = compare(load, key)
        if key in load.target.defects:
            matched.add([load.target.defects[key]])
        if finding and key not in repair.by_key:  # with an edit, no cast alone is the matter
            matched.add([finding])
        if matched.statuses[key] == "shape":
            matched.failed.add(key)

    # A lost file is worth knowing of even for a key that has another fault.
    fitting = [key for key, status in matched.statuses.items() if status != "shape"]
    unedited = [key for key in fitting if key not in repair.by_key]
    if load.own_reader:
        matched.add_explained(review_own_reader(load, unedited))
    else:
        matched.add(review_coverage(load, fitting))
        matched.add_explained(review_files(load, unedited))
        matched.add_explained(review_seal(load, matched.sound()))
        matched.add_explained(review_subclasses(load, matched.sound()))
    matched.add_explained(review_ties(load, matched.sound()))
    objects = [key for key in matched.sound() if load.wanted[key].shape is None]
    matched.add(review_objects(load, objects))
    return matched
