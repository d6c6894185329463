"""The leader's side of a resume: which step is next, what is wrong with it, and what was passed.

Nothing here runs on the other ranks, so listings and metadata are asked for once for the whole job.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain
from typing import NamedTuple

from dcp_inspect.check.codes import CODES as DAMAGE_CODES
from dcp_inspect.check.listing.current import begin
from dcp_inspect.check.listing.metadata_files import check_metadata_files
from dcp_inspect.compare.measuring import Shards
from dcp_inspect.errors import DamageError, UnsupportedError
from dcp_inspect.findings import Finding
from dcp_inspect.formats.pickle.unpickle import collector_paused
from dcp_inspect.keys.selecting import Keys
from dcp_inspect.runs import first_launch
from dcp_inspect.runs.examining import set_aside_row
from dcp_inspect.runs.judging import Judge, status_of
from dcp_inspect.runs.newest import is_newer
from dcp_inspect.runs.places import Folders, Place
from dcp_inspect.runs.steps import HARMLESS_IN_SIDE_FILES, Part, Step
from dcp_inspect.soundness.judge import STEPS_FOR_CONTENTS
from dcp_inspect.storage.store import Store
from dcp_inspect.training.resuming.result import Resumed, Skipped
from dcp_inspect.training.resuming.views import OpenPart
from dcp_inspect.wording import counted, quoted

Faults = Mapping[str, Sequence[Finding]]
"""By the names of a step's parts."""

_REASONS_SHOWN = 8


class Offer(NamedTuple):
    """A step for the ranks to read. If it `is_measured`, they need not measure it."""

    location: str
    parts: dict[str, OpenPart]
    is_measured: bool


class Search:
    """`step` is the candidate that `next_offer` gave last."""

    step: Step

    @collector_paused()
    def __init__(self, root: Store, exclude: Keys, max_back: int | None) -> None:
        self._root, self._max_back = root, max_back
        self.run = first_launch.run_in(root)
        self._rejected: list[Skipped] = []
        self._rejected_steps: list[Step] = []
        self._offered: dict[str, Step] = {}
        self._first_code = "corrupt-item"
        self._warnings: list[str] = []
        self._candidates: Iterator[Step] = iter(())
        self._is_first_launch = True
        if self.run is not None:
            self._judge = Judge(self.run, exclude)
            self._candidates = self.run.opened_ahead(1 + STEPS_FOR_CONTENTS)
            # If several steps lack only their metadata, the job went on after each of them.
            self._is_first_launch = first_launch.no_save_finished(self.run, most_in_doubt=1)

    @collector_paused()
    def next_offer(self) -> Offer | None:
        """The next step whose listing shows no fault. None on a first launch; else it raises."""
        for step in self._candidates:
            self.step = step
            if not self._is_first_launch:
                self._require_within_reach()
            if not self.reject(_known_faults(step)):
                return self._offer(step)
        if self._is_first_launch:
            return None
        raise self._no_step(f"No step in {self._root.quoted()} is sound.", "")

    @collector_paused()
    def offer_step_before(self) -> Offer | None:
        """The step that the candidate is held against, if that is still to be measured."""
        assert self.run is not None
        before = next(self.run.before(self.step), None)
        if before is None or before.is_measured or before.recall():
            return None
        _known_faults(before)  # once it is measured, it is checked no more
        return self._offer(before)

    def _offer(self, step: Step) -> Offer:
        is_measured = step.is_measured or step.recall()
        parts = {}
        for part in _readable_parts(step):
            assert part.reader is not None
            part.reader.is_bound_by_seals()  # so that the seal travels with the reader
            parts[part.name] = OpenPart(part.reader, _folders(self._root, part.place))
        self._offered[step.location] = step
        return Offer(step.location, parts, is_measured)

    @collector_paused()
    def take_measures(self, offer: Offer, shards: Mapping[str, Shards], damage: Faults) -> None:
        """What the ranks measured of an offered step, by the names of its parts."""
        for part in _readable_parts(self._offered[offer.location]):
            part.take_shards(shards[part.name], None)
            if part.owner is None or not part.errors:  # else it is one rank's part of each tensor
                part.findings = [*part.findings, *damage[part.name]]

    @collector_paused()
    def judge(self) -> bool:
        """Whether the candidate is sound, going by all that is known of it by now."""
        judged = self._judge.findings(self.step, self.step.measures())
        own = [part.findings for part in self.step.parts]
        found = chain(*own, *judged.values())
        self._warnings = [one.message for one in found if one.severity == "warning"]
        return not self.reject(_known_faults(self.step)) and not self.reject(judged)

    def reject_if_garbled(self) -> bool:
        """A changed bit in a key's name looks like a checkpoint of another model."""
        faults: dict[str, list[Finding]] = {}
        for part in self.step.parts:
            if part.reader is not None:
                exam = begin(part.reader)
                check_metadata_files(exam, deep=True)
                errors = [fault for fault in exam.faults if fault.severity == "error"]
                faults[part.name] = [
                    DAMAGE_CODES.finding(one.code, one.what, one.fix, severity="error")
                    for one in errors
                ]
        return self.reject(faults)

    def reject(self, faults: Faults) -> bool:
        """Pass over the candidate if there is an error among these."""
        count = len(self._rejected)
        for part in self.step.parts:
            sides = [side for side in self.step.side_parts if side.owner is part]
            found = chain(*(faults.get(one.name, ()) for one in (part, *sides)))
            errors = [finding for finding in found if finding.severity == "error"]
            if not errors:
                continue
            status = status_of(errors[0])
            if status == "unsupported":  # no proof of a fault
                raise UnsupportedError(errors[0].message)
            if not self._rejected:
                self._first_code = errors[0].code
            self._rejected.append(_skipped(part.place, status, errors[0].message))
        if len(self._rejected) == count:
            return False
        self._rejected_steps.append(self.step)
        self.step.close()
        return True

    def _require_within_reach(self) -> None:
        count = len(self._rejected_steps)
        if self._max_back is not None and count > self._max_back:
            raise self._no_step(
                f"The newest {counted(count, 'step')} in {self._root.quoted()} cannot be resumed "
                f"from, and max_back={self._max_back} allows to go no further back.",
                f"Pass a larger max_back to try {quoted(self.step.name)} and older steps. ",
            )

    def _no_step(self, what: str, advice: str) -> DamageError:
        lines = [what, *_reasons(self._passed_over(None))]
        lines.append(
            f"{advice}di.scan tells more. To start over, move these folders out of the run's "
            "folder, with any `latest` file."
        )
        return DamageError("\n".join(lines), self._first_code)

    def result(self, is_found: bool, warning: str | None = None) -> tuple[Resumed, list[str]]:
        """With the warnings to give. `warning` is a further one about the chosen step."""
        skipped = self._passed_over(self.step if is_found else None)
        warnings = []
        if not is_found:
            if skipped:
                what = f"No save in {self._root.quoted()} was finished, so nothing was loaded."
                warnings.append("\n".join([what, *_reasons(skipped)]))
            return Resumed(None, None, skipped), warnings
        chosen = self.step
        if skipped:
            what = f"Resumed from {quoted(chosen.location)}, and not from a newer checkpoint."
            newest = max((one.step for one in skipped if one.step is not None), default=None)
            if newest is not None and chosen.number is not None and newest > chosen.number:
                lost = counted(newest - chosen.number, "training step")
                what += f" This loses {lost}, from step {chosen.number} to step {newest}."
            warnings.append("\n".join([what, *_reasons(skipped)]))
        if warning is not None:
            warnings.append(warning)
        return Resumed(chosen.number, chosen.location, skipped, self._warnings), warnings

    def _passed_over(self, chosen: Step | None) -> list[Skipped]:
        aside = []
        for place in reversed(self.run.places if self.run else []):
            if place.set_aside is not None and is_newer(place, chosen):
                row = set_aside_row(place)
                aside.append(_skipped(place, row.status, row.reason))
        return aside + self._rejected


def _readable_parts(step: Step) -> list[Part]:
    """Side files count, since a trainer may keep its optimizer in one."""
    return [part for part in (*step.parts, *step.side_parts) if part.reader is not None]


def _known_faults(step: Step) -> Faults:
    """Those that the listing and the metadata show, and any that reading has found so far."""
    step.quick_errors()
    faults = {part.name: part.errors for part in step.parts}
    for side in step.side_parts:
        side.check(False, None)
        faults[side.name] = [one for one in side.errors if one.code not in HARMLESS_IN_SIDE_FILES]
    return faults


def _folders(root: Store, place: Place) -> Folders:
    if place.store.location == root.location:
        return ()
    return tuple(place.store.location.removeprefix(root.location).strip("/").split("/"))


def _skipped(place: Place, status: str, detail: str) -> Skipped:
    return Skipped(place.location, place.name, place.step, status, detail)


def _reasons(skipped: Sequence[Skipped]) -> Iterable[str]:
    for one in skipped[:_REASONS_SHOWN]:
        yield f"- {quoted(one.name)} ({one.status}): {one.detail}"
    if len(skipped) > _REASONS_SHOWN:
        yield f"- and {len(skipped) - _REASONS_SHOWN:,} more"
