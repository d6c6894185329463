"""What the rules see, key by key, and how that becomes a few findings that a person can read."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from dcp_inspect import mention
from dcp_inspect.findings import Finding, Severity
from dcp_inspect.soundness.codes import CODES
from dcp_inspect.soundness.measures import ShardMeasures, TensorMeasures
from dcp_inspect.wording import counted, quoted, region, some

_HARMLESS = "The step still counts as sound. Make sure that this was meant."
_FIXES = {
    ("counters-disagree", "error"): (
        "Resume from an earlier step. Let a save finish copying the state before the next "
        "optimizer.step(), and save each step into a new folder."
    ),
    ("optimizer-stale", "error"): (
        "Resume from an earlier step, and take the optimizer's state dict anew for each save."
    ),
    ("step-mismatch", "error"): (
        "Resume from an earlier step. This folder may be a copy of an older one, or the saved "
        "state dict was not brought up to date."
    ),
    ("no-optimizer", "warning"): "Save the optimizer with the model.",
}


def _fix(code: str, severity: Severity) -> str:
    if (code, severity) in _FIXES:
        return _FIXES[code, severity]
    if severity != "error":
        return _HARMLESS
    exclude = mention.parameter("exclude", of="scan")
    if code == "part-missing":
        return f"Resume from another step. If it was dropped on purpose, put its keys in {exclude}."
    return f"Resume from an earlier step. If training does not need this key, put it in {exclude}."


class Sighting(NamedTuple):
    """One rule's word on one key. `shard` is the one to blame, if there is one."""

    severity: Severity
    code: str
    key: str | None
    message: str
    shard: ShardMeasures | None = None
    alike: Sequence[ShardMeasures] = ()  # all shards of the key with this fault, if several can be

    @property
    def blamed(self) -> Sequence[ShardMeasures]:
        return self.alike or ([self.shard] if self.shard else [])

    def finding(self) -> Finding:
        fix = _fix(self.code, self.severity)
        file, rank = (self.shard.file, self.shard.rank) if self.shard else (None, None)
        return CODES.finding(
            self.code, self.message, fix, self.key, file, rank, severity=self.severity
        )


def place(key: str, tensor: TensorMeasures, shard: ShardMeasures) -> str:
    """The subject of a sentence: "'head.weight' [0:8, 0:4] of rank 2"."""
    writer = "" if shard.rank is None else f" of rank {shard.rank}"
    if shard.sizes == tensor.shape:
        return quoted(key) + (writer if tensor.by_faintest_copy else "")
    return f"{quoted(key)} {region(shard.offsets, shard.sizes)}{writer}"


def summarised(sightings: Iterable[Sighting]) -> list[Finding]:
    """One finding for each code and severity, errors first. It tells of the first key in full."""
    alike: dict[tuple[Severity, str], list[Sighting]] = {}
    for sighting in sightings:
        alike.setdefault((sighting.severity, sighting.code), []).append(sighting)
    findings = []
    for first, *others in alike.values():
        keys = dict.fromkeys(one.key for one in others if one.key not in (None, first.key))
        if keys:
            more = f" So it is with {counted(len(keys), 'more key')}: {some(keys, 3)}."
            first = first._replace(message=first.message + more)
        findings.append(first.finding())
    return sorted(findings, key=lambda finding: finding.severity != "error")
