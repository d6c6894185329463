"""Examine the steps of a run, and keep what was found about each checkpoint as a `Row`.

`scan.py` makes its frame from the rows, and `newest.py` its answer.
"""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import reduce
from itertools import chain
from typing import Any, Literal

from dcp_inspect.compare import measuring
from dcp_inspect.compare.numbers import is_floating
from dcp_inspect.compare.stats import tensor_row
from dcp_inspect.compare.survey import survey
from dcp_inspect.compare.tally import Tally
from dcp_inspect.compare.tensors import unchanged_tensors, weight_keys
from dcp_inspect.errors import ChangedError
from dcp_inspect.findings import Aspect, Finding, Severity
from dcp_inspect.keys.roles import role_of_name
from dcp_inspect.keys.selecting import Keys
from dcp_inspect.runs.codes import CODES
from dcp_inspect.runs.followed import Followed
from dcp_inspect.runs.judging import Judge, status_of
from dcp_inspect.runs.opening import FAULTS
from dcp_inspect.runs.places import Place, files_in
from dcp_inspect.runs.steps import HARMLESS_IN_SIDE_FILES, Part, Run, Step
from dcp_inspect.soundness.judge import judge_step
from dcp_inspect.soundness.kinds import classify
from dcp_inspect.soundness.measures import StepMeasures
from dcp_inspect.soundness.state import is_same
from dcp_inspect.storage.store import FileInfo
from dcp_inspect.wording import counted, quoted, some

Examined = Literal["listing", "checksums", "recorded", "values", "full"]


@dataclass
class Row:
    """What is known about one checkpoint. It outlives the checkpoint's index."""

    place: Place
    files: Mapping[str, FileInfo]
    findings: list[Finding] = field(default_factory=list)
    not_checked: tuple[Aspect, ...] = ()
    examined: Examined = "listing"
    tensors: int | None = None
    world_size: int | None = None
    weights: int | None = None
    unchanged: int | None = None
    pooled: Tally | None = None  # of all followed tensors
    stats_rows: list[tuple[Any, ...]] = field(default_factory=list)

    def of(self, severity: Severity) -> list[Finding]:
        return [finding for finding in self.findings if finding.severity == severity]

    @property
    def ok(self) -> bool:
        return not self.of("error") and self.place.set_aside is None

    @property
    def status(self) -> str:
        if self.place.set_aside is not None:
            return "set-aside"
        return "ok" if self.ok else status_of(self.of("error")[0])

    @property
    def reason(self) -> str:
        """Why it is not `ok`."""
        return (self.of("error") or self.of("warning"))[0].message


class Examiner:
    """`deep` and `followed` apply to every step, also to those that are not judged in full."""

    def __init__(self, run: Run, exclude: Keys, deep: bool, followed: Followed | None) -> None:
        self._run, self._deep, self._followed = run, deep, followed
        self._judge = Judge(run, exclude)

    def rows(self, step: Step, in_full: bool, even_if_rejected: bool = False) -> list[Row]:
        """One for each checkpoint of the step, which is closed afterwards.

        `in_full` reads all of it and holds it against the steps before. That is not worth doing
        if the quick check or its recorded statistics already reject it, unless `even_if_rejected`.
        """
        judged: dict[str, list[Finding]] = {}  # by the names of the step's parts
        if in_full and not even_if_rejected:
            # First what costs little: the listing, then the statistics in the seal.
            if step.quick_errors():
                in_full = False
            elif not step.is_measured and step.recall():
                judged = self._judge.findings(step, step.measures())
                in_full = not _has_error(judged)
        if in_full:
            step.verify()
        for part in step.parts:
            part.check(self._deep, self._run.executor)
        if in_full:
            judged = self._judge.findings(step, step.measures())
        elif step.is_measured:  # it was read to judge a later step, so its values are at hand
            judged = self._judged_alone(step.measures())
        rows = [self._row(step, part, judged, in_full) for part in step.parts]
        step.close()
        return rows

    def _judged_alone(self, measures: StepMeasures) -> dict[str, list[Finding]]:
        return judge_step(self._judge.included(measures), []).findings

    def _row(self, step: Step, part: Part, judged: dict[str, list[Finding]], in_full: bool) -> Row:
        row = Row(part.place, {}, list(part.findings), part.not_checked)
        try:
            if self._followed is not None:
                self._follow(row, step, part, self._followed, is_judged=bool(judged))
        except FAULTS as error:
            part.fail(error)
        if part.reader is None:  # it never opened, or failed just now, and its findings say why
            return Row(part.place, files_in(part.place.store), part.findings)
        index = part.reader.index
        row.files, row.tensors, row.world_size = index.listing, len(index.tensors), index.world_size
        if part.is_measured:
            row.examined = "full" if in_full else "values"
        elif part.is_checked_deeply:
            row.examined = "checksums"
        elif part.is_recalled and judged:
            row.examined = "recorded"
        if judged:
            self._add_side_files(row, step, part, judged)
        row.findings += judged.get(part.name, [])
        compares_weights = in_full or self._deep or self._followed is not None
        self._compare_with_step_before(row, step, part, compares_weights)
        return row

    def _add_side_files(
        self, row: Row, step: Step, part: Part, judged: dict[str, list[Finding]]
    ) -> None:
        """What `check` only verifies may hold the optimizer, so its values count too."""
        reported = {finding.file for finding in row.of("error")}
        for side in step.side_parts:
            file = side.place.file
            if side.owner is not part or reported & {file, f"../{file}"}:
                continue
            for finding in (*side.errors, *judged.get(side.name, ())):
                if finding.code in HARMLESS_IN_SIDE_FILES:
                    row.not_checked += (Aspect("side-values", f"all of {quoted(file)}"),)
                else:
                    message = f"In {quoted(file)}: {finding.message}"
                    row.findings.append(replace(finding, message=message, file=file))

    def _follow(
        self, row: Row, step: Step, part: Part, followed: Followed, is_judged: bool
    ) -> None:
        """Fill in the statistics of the followed tensors, and judge those if nothing else has."""
        if part.reader is None:
            return
        index = part.reader.index
        tallies, shards, damaged, unsupported = [], {}, [], 0
        keys = followed.select(index)
        surveyed = survey(
            part.reader,
            keys,
            self._run.executor,
            lambda one: (one._replace(shards=[]), measuring.of_survey(one)),
        )
        for tensor, measured in surveyed:
            row.stats_rows.append(tensor_row(index, tensor))
            shards[tensor.key] = measured
            # The bytes of random state would drown the weights.
            if tensor.key not in index.tensors or is_floating(index.tensors[tensor.key].dtype):
                tallies.append(tensor.whole.tally)
            if tensor.whole.status == "damaged":
                damaged.append(tensor)
            elif tensor.whole.status == "unsupported":
                unsupported += 1
        if tallies and None not in tallies:
            row.pooled = reduce(Tally.plus, filter(None, tallies))
        if damaged and not row.of("error"):
            detail = str(damaged[0].whole.detail)
            row.findings.append(CODES.finding("unreadable-values", detail, "", damaged[0].key))
        if unsupported:
            text = f"the values of {counted(unsupported, 'followed tensor')}"
            row.not_checked += (Aspect("unreadable-tensors", text),)
        if not is_judged:
            known = step.measures()
            of_part = measuring.with_shards(measuring.declared(index), shards)
            judged = self._judged_alone(replace(known, parts={**known.parts, part.name: of_part}))
            row.findings += judged.get(part.name, [])

    def _compare_with_step_before(self, row: Row, step: Step, part: Part, reads: bool) -> None:
        """Warn of keys that are gone and, if it `reads`, count the weights that did not change."""
        assert part.reader is not None
        place, keys = part.place, weight_keys(part.reader.index)
        if place.part and role_of_name(place.part[-1]) == "optimizer":
            keys = []
        row.weights = len(keys)
        if place.step is None or not keys or row.status == "damaged":
            return
        earlier = self._intact_part_before(step, part)
        if earlier is None or earlier.reader is None:
            return
        old, new = earlier.reader.index, part.reader.index
        gone = [key for key in old.tensors if key not in new.tensors]
        if gone:
            kinds = classify(old).kinds
            gone = [key for key in gone if kinds[key].is_training_state]
        if gone and not any(finding.code == "part-missing" for finding in row.findings):
            row.findings.append(_keys_dropped(gone, earlier.place))
        if reads:
            with suppress(ChangedError):  # a running job deletes its old steps
                alike = _measured_alike(keys, earlier, part)
                same = unchanged_tensors(earlier.reader, part.reader, alike, self._run.executor)
                row.unchanged = len(same)
        if row.unchanged == len(keys):
            row.findings.append(_weights_unchanged(len(keys), earlier.place))

    def _intact_part_before(self, step: Step, part: Part) -> Part | None:
        for earlier in self._run.before(step):
            for other in earlier.parts:
                if other.name == part.name and other.reader is not None:
                    other.check(False, self._run.executor)
                    if not other.errors:
                        return other
        return None


def _has_error(judged: dict[str, list[Finding]]) -> bool:
    return any(finding.severity == "error" for finding in chain(*judged.values()))


def _measured_alike(keys: list[str], earlier: Part, part: Part) -> list[str]:
    """Those that may be unchanged. The measures of the others differ, so they need no reading."""
    before, now = earlier.measures, part.measures
    assert before is not None and now is not None
    alike = []
    for key in keys:
        old = before.tensors[key].whole if key in before.tensors else None
        new = now.tensors[key].whole if key in now.tensors else None
        if old is None or new is None or is_same(new, old):
            alike.append(key)
    return alike


def set_aside_row(place: Place) -> Row:
    """It is not opened, since a save may still be writing there."""
    message = (
        f"{quoted(place.name)} is set aside, as the {quoted(place.set_aside)} in its path says."
    )
    fix = "If it is complete and you want to resume from it, rename it like the other steps."
    return Row(place, files_in(place.store), [CODES.finding("set-aside", message, fix)])


def _keys_dropped(keys: list[str], earlier: Place) -> Finding:
    message = (
        f"This step lacks {counted(len(keys), 'tensor')} that step {earlier.step} has: "
        f"{some(keys, 3)}."
    )
    fix = "If it is an export or a salvage, it may not be enough to resume from."
    return CODES.finding("keys-dropped", message, fix)


def _weights_unchanged(count: int, earlier: Place) -> Finding:
    message = (
        f"The weights did not change since step {earlier.step}: the model "
        f"({counted(count, 'tensor')}) is the same as in {quoted(earlier.name)}."
    )
    fix = "Unless the model is frozen, take its state dict anew for each save."
    return CODES.finding("weights-unchanged", message, fix)
