"""What every kind of check gives back, before it is drawn."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

Severity = Literal["error", "warning", "info"]
SEVERITIES: tuple[Severity, ...] = ("error", "warning", "info")


@dataclass(frozen=True)
class Finding:
    severity: Severity
    code: str
    message: str
    fix: str
    key: str | None = None
    file: str | None = None
    rank: int | None = None


class Code(NamedTuple):
    """`meaning` is the manual's text for it, and says when it has `or_severity` instead."""

    severity: Severity
    meaning: str
    or_severity: Severity | None = None


class Codes(dict[str, Code]):
    """A feature's finding codes, which its `codes.py` declares. Findings are made only here."""

    def finding(
        self,
        code: str,
        message: str,
        fix: str,
        key: str | None = None,
        file: str | None = None,
        rank: int | None = None,
        *,
        severity: Severity | None = None,
    ) -> Finding:
        declared = self[code]
        if severity not in (None, declared.severity, declared.or_severity):
            raise ValueError(f"{code} is not declared with the severity {severity}")
        return Finding(severity or declared.severity, code, message, fix, key, file, rank)


@dataclass(frozen=True)
class Aspect:
    """One thing that was checked, or was not. Logic goes by `id`; users see only `text`."""

    id: str
    text: str

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True)
class Outcome:
    """Findings, with the bounds of what was looked at."""

    title: str
    findings: tuple[Finding, ...] = ()
    checked: tuple[Aspect, ...] = ()
    not_checked: tuple[Aspect, ...] = ()
    facts: tuple[tuple[str, str], ...] = ()

    @property
    def ok(self) -> bool:
        return all(finding.severity != "error" for finding in self.findings)

    def worst_first(self) -> list[Finding]:
        return sorted(self.findings, key=lambda finding: SEVERITIES.index(finding.severity))

    def count(self, severity: Severity) -> int:
        return sum(finding.severity == severity for finding in self.findings)
