"""The verdict in a few words: the viewer's badge, and the first line of a page."""

from __future__ import annotations

from collections.abc import Collection
from typing import TYPE_CHECKING, NamedTuple

from dcp_inspect.display.page import Tone
from dcp_inspect.soundness.codes import CODES as SOUNDNESS_CODES
from dcp_inspect.soundness.codes import NOT_FINITE
from dcp_inspect.wording import counted, quoted

if TYPE_CHECKING:
    from dcp_inspect.viewer.faults import Faults


class Headline(NamedTuple):
    tone: Tone
    sentence: str
    badge: str


class _Point(NamedTuple):
    """A part of a headline."""

    in_sentence: str
    in_badge: str

    @classmethod
    def has(cls, what: str) -> _Point:
        return cls(f"has {what}", what)


def headline(faults: Faults) -> Headline:
    """It is green only if nothing was found, and all that was asked is answered."""
    outcome = faults.outcome()
    error_codes = {finding.code for finding in outcome.findings if finding.severity == "error"}
    warnings = outcome.count("warning")
    uncompared = 0
    if faults.against and not faults.expects_differences:
        uncompared = len(faults.pending(["diff"]))

    points = _errors(faults)
    if not points and not uncompared:
        points = _reassurances(faults)
    if warnings:
        points.append(_Point.has(counted(warnings, "warning")))
    if uncompared:
        points.append(_Point.has(f"{counted(uncompared, 'key')} not yet compared"))
    if faults.index.recovery:
        points.append(_Point("was recovered from an unfinished save", "recovered"))

    tone: Tone
    if error_codes - {"differs"}:
        word, tone = "FAILED", "error"
    elif error_codes:
        word, tone = "DIFFERENT", "warning"
    elif uncompared:
        word, tone = "UNFINISHED", "warning" if warnings else "info"
    else:
        word, tone = "OK", "warning" if warnings else "good"
    sentence = "; ".join(point.in_sentence for point in points)
    badge = ", ".join(point.in_badge for point in points)
    return Headline(tone, f"{word}: {quoted(faults.reader.label)} {sentence}", badge)


def _errors(faults: Faults) -> list[_Point]:
    errors = [finding for finding in faults.value_findings() if finding.severity == "error"]

    def keys_with(codes: Collection[str]) -> set[str | None]:
        return {finding.key for finding in errors if finding.code in codes}

    def count(keys: set[str | None]) -> str:
        return counted(len(keys), "tensor" if keys <= faults.index.tensors.keys() else "key")

    points = []
    damage = faults.diagnosis.outcome.count("error")
    if damage:
        lost = f"has lost values in {len(faults.lost_keys):,} of {counted(len(faults.keys), 'key')}"
        points.append(_Point(lost if faults.lost_keys else "is damaged", counted(damage, "error")))
    if keys_with(["files-changed"]):
        points.append(_Point("was read from files that have changed since", "files changed"))
    not_finite = keys_with(NOT_FINITE)
    if not_finite:
        points.append(_Point.has(f"NaN or Inf in {count(not_finite)}"))
    impossible = keys_with(SOUNDNESS_CODES.keys() - NOT_FINITE)
    if impossible:
        points.append(_Point.has(f"impossible values in {count(impossible)}"))
    if not points and keys_with(["step-unsound"]):
        points.append(_Point("is not sound", "not sound"))
    differing = keys_with(["differs"])
    if differing and faults.against:
        keys = counted(len(differing), "key")
        other = quoted(faults.against.label)
        points.append(_Point(f"differs from {other} in {keys}", f"Δ in {keys}"))
    unjudged = keys_with(["not-judged"])
    if unjudged:
        keys = counted(len(unjudged), "key")
        points.append(_Point(f"could not be judged in full in {keys}", f"{keys} not judged"))
    return points


def _reassurances(faults: Faults) -> list[_Point]:
    """What is known to be right, when no error is."""
    if not faults.has_values:
        return [_Point("is only simulated, so it has no files or values", "simulated; no values")]
    is_compared = faults.against is not None and not faults.expects_differences
    unread = len(faults.pending(["nan"]))
    points = []
    if faults.deep:
        points.append(_Point("has no fault in any item", "no faults found in any item"))
    elif not unread:
        points.append(_all_read(faults))
    elif not is_compared:
        points.append(_partly_read(faults, unread))
    if is_compared and faults.against:
        points.append(_Point(f"equals {quoted(faults.against.label)}", "all keys equal"))
    return points


def _all_read(faults: Faults) -> _Point:
    codes = {finding.code for finding in faults.value_findings()}
    if codes & {*NOT_FINITE, "not-judged"}:
        return _Point("has no error in what could be read", "no errors")
    if faults.has_harmless_infinities():
        return _Point.has("no NaN, and no harmful Inf")
    return _Point.has("no NaN or Inf")


def _partly_read(faults: Faults, unread: int) -> _Point:
    total = len(faults.index.keys)
    in_sentence, in_badge = "the data was not read", "data not read"
    if unread < total:
        in_sentence = in_badge = f"{total - unread:,} of {counted(total, 'key')} read"
    if faults.reader.provenance == "in memory":
        return _Point(f"is in memory; {in_sentence}", f"in memory; {in_badge}")
    files = "its files" if faults.reader.provenance == "written" else "the files of its sources"
    return _Point(f"has {files} in place; {in_sentence}", f"files in place; {in_badge}")
