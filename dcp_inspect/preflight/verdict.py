"""What preflight concludes, as plain data. A simulated rank sends it back; the report shows it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from dcp_inspect.findings import Aspect, Finding
from dcp_inspect.preflight.key_rows import KeyRow


@dataclass(frozen=True)
class LoadVerdict:
    findings: Sequence[Finding]
    not_checked: Sequence[Aspect]
    rows: Sequence[KeyRow]
    rename: Mapping[str, str]
    edit: str
    assumptions: Sequence[str]  # of the edit
    failing_ranks: tuple[int, ...]
