"""The deep check of items: `run` calls `check_items` for those that the listing leaves standing.

`items` looks into each one on the executor. This collects the answers, and turns them into faults.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Generator, Iterable, Sequence
from concurrent.futures import Executor
from contextlib import closing
from itertools import chain

import numpy as np

from dcp_inspect.check.contents.archives import check_archives, settle_storages
from dcp_inspect.check.contents.foreign_files import foreign_files
from dcp_inspect.check.contents.items import (
    WRONG_CRC,
    Flawed,
    Inspected,
    Sound,
    inspect_item,
    odd_copies,
)
from dcp_inspect.check.contents.sums import summed
from dcp_inspect.check.examination import (
    Examination,
    Fault,
    Holder,
    file_name,
    only,
    place,
)
from dcp_inspect.check.imports import note_flawed_imports
from dcp_inspect.check.suspicions import suspect_mixed_steps
from dcp_inspect.compare.measuring import Meter
from dcp_inspect.errors import CheckpointError
from dcp_inspect.formats.dialect import RESTORE_FILE
from dcp_inspect.formats.index import UNKNOWN, Item
from dcp_inspect.formats.item_bytes import is_encoded
from dcp_inspect.formats.pickle.imports import NOTHING
from dcp_inspect.geometry.boxes import Ints
from dcp_inspect.storage.checksums import Span
from dcp_inspect.values.prefetch import PREFETCHED_BYTES
from dcp_inspect.values.reader import Reader
from dcp_inspect.values.scanning import Unit, scan
from dcp_inspect.wording import counted, quoted, rank_list, some

_MAYBE_FOREIGN = "If the file is from another rank or save, its other items are wrong too."
_SEPARATE_ITEMS = 8


class _Answers:
    """What the items said, by row."""

    def __init__(self, exam: Examination) -> None:
        self.exam = exam
        self.has_crcs = np.zeros(len(exam.crc), bool)
        self.steps: dict[int, float] = {}
        self.flaws: dict[tuple[int, str], list[int]] = {}  # rows, by file and finding code
        self.reasons: dict[int, str] = {}  # only for the rows that a message may name
        self.unreadable: list[int] = []  # not damaged, but of an unknown form
        self.opaque: dict[int, Flawed] = {}  # objects that may be either
        self.other_dtypes: dict[int, str] = {}

    def note(self, row: int, answer: Sound | Flawed) -> None:
        if isinstance(answer, Sound):
            self.exam.start[row], self.exam.crc[row] = answer.start, answer.crc
            self.has_crcs[row] = answer.has_crcs
            if answer.step is not None:
                self.steps[row] = answer.step
            if answer.measures is not None:
                self.exam.measured_rows[row] = answer.measures
            if answer.other_dtype:
                self.other_dtypes[row] = answer.other_dtype
            if answer.imports != NOTHING:
                self.exam.note_imports(Holder.of_key(self.exam.key(row)), answer.imports)
        elif answer.is_opaque:
            self.opaque[row] = answer
        else:
            self.note_flaw(row, answer)

    def note_flaw(self, row: int, answer: Flawed) -> None:
        file = self.exam.index.file.item(row)
        alike = self.flaws.setdefault((file, answer.code), []) if answer.code else self.unreadable
        alike.append(row)
        if len(alike) <= _SEPARATE_ITEMS:
            self.reasons[row] = answer.reason


def inspected(
    reader: Reader,
    items: Iterable[tuple[int, Item]],
    total: int,
    executor: Executor | None,
    meter: Meter | None = None,
) -> Generator[tuple[int, Sound | Flawed], None, None]:
    """The verdict on each numbered item. Those of the largest come last."""
    units = (Unit([Inspected(reader.located(item), meter)], number) for number, item in items)
    large: list[tuple[int, Sound, Span]] = []
    with scan(inspect_item, units, "Checking", total, executor, weight=_weight) as answers:
        for unit, answer in answers:
            if isinstance(answer, Sound) and answer.promised != UNKNOWN:
                item = unit.inputs[0].stored.item
                span = Span(str(item.file), item.file_offset, item.file_length)
                large.append((unit.detail, answer, span))
            else:
                verdict = Flawed.of(answer) if isinstance(answer, CheckpointError) else answer
                yield unit.detail, verdict
    crcs = summed(reader.store, [span for *_, span in large], "Summing", executor)
    for (number, sound, _), crc in zip(large, crcs, strict=True):
        wrong = Flawed("checksum-mismatch", WRONG_CRC)
        yield number, sound._replace(crc=crc) if crc == sound.promised else wrong


def _weight(unit: Unit[Inspected, int]) -> int:
    """A batch holds its small items in memory. Others only pass through, so it can take more."""
    return unit.nbytes if unit.nbytes <= PREFETCHED_BYTES else unit.nbytes // 4


def check_items(exam: Examination, executor: Executor | None, meter: Meter | None = None) -> int:
    """Returns how many items seem sound, but have no CRC to show it.

    With a `meter`, `exam.measured_rows` gets the measures of the values that pass by.
    """
    found = _Answers(exam)
    if exam.index.dialect.items_share_storages:
        check_archives(exam, executor)
        rows = exam.sound(np.flatnonzero(~exam.is_empty))
        left = settle_storages(exam, rows, found.has_crcs)
    else:
        rows = left = _rows_to_read(exam)
    items = ((row, exam.item(row)) for row in map(int, left))
    total = int(exam.index.file_length[left].sum())
    with closing(inspected(exam.reader, items, total, executor, meter)) as answers:
        for row, answer in answers:
            found.note(row, answer)
    _judge_opaque_objects(found, rows)
    note_flawed_imports(exam, chain(found.unreadable, *found.flaws.values()), executor)
    _judge_other_dtypes(found)
    _report_flaws(found)
    _report_stale_dtypes(found)
    _report_unreadable(found)
    sound = np.setdiff1d(exam.sound(rows), np.array(found.unreadable, np.int64))
    _compare_copies(exam, sound, executor)
    suspect_mixed_steps(exam, {row: n for row, n in found.steps.items() if not exam.damaged[row]})
    unverified = int((~found.has_crcs[sound]).sum())
    read = len(rows) - len(found.unreadable)
    exam.checked["structure"] = f"the structure of {counted(read, 'item')}"
    if read > unverified:
        exam.checked["crcs"] = f"the CRCs of {counted(read - unverified, 'item')}"
    return unverified


def _rows_to_read(exam: Examination) -> Ints:
    rows = exam.sound(np.concatenate([np.empty(0, np.int64), *exam.file_rows.values()]))
    index = exam.index
    # An empty chunk at another chunk's offset has that chunk's storage entry, and none of its own.
    same = (np.diff(index.file[rows]) == 0) & (np.diff(index.file_offset[rows]) == 0)
    borrowed = np.isin(rows, np.concatenate([rows[1:][same], rows[:-1][same]]))
    negative = (index.file_offset[rows] < 0) | (index.file_length[rows] < 0)
    return rows[~(exam.is_empty[rows] & (borrowed | negative))]


def _judge_opaque_objects(found: _Answers, rows: Ints) -> None:
    """A planner writes all objects its own way. Damage hits some, and their neighbours too."""
    objects = int((rows >= found.exam.index.chunk_count).sum())
    # One changed bit can garble all of a compressed item, so a lone one proves nothing.
    is_telling = objects > 1 or not any(is_encoded(found.exam.item(row)) for row in found.opaque)
    on_purpose = len(found.opaque) == objects and is_telling and not found.flaws
    for row, answer in found.opaque.items():
        found.note_flaw(row, answer._replace(code=None) if on_purpose else answer)


def _judge_other_dtypes(found: _Answers) -> None:
    """Stale metadata is wrong about all of a tensor's chunks. If only some differ, they are."""
    exam, others = found.exam, found.other_dtypes
    passed = ~exam.damaged & ~exam.is_empty
    passed[[*chain(found.unreadable, *found.flaws.values())]] = False
    for key in exam.keys_of(np.fromiter(others, np.int64)):
        tensor = exam.index.tensors[key]
        rows = (tensor.first_row + np.flatnonzero(passed[tensor.rows])).tolist()
        if len({others.get(row) for row in rows}) <= 1:
            continue
        for row in filter(others.get, rows):
            reason = f"it holds {others.pop(row)}, but the metadata declares {tensor.dtype}"
            found.note_flaw(row, Flawed("item-mismatch", reason))


def _report_stale_dtypes(found: _Answers) -> None:
    exam = found.exam
    stored = {
        exam.key(row): dtype for row, dtype in found.other_dtypes.items() if not exam.damaged[row]
    }
    for key, dtype in stored.items():
        declared = exam.index.tensors[key].dtype
        what = (
            f"{quoted(key)} is stored as {dtype}, but the metadata declares {declared}, as happens "
            "when a dtype changes between saves with enable_plan_caching=True. It is intact. "
            f"Reading it here, or into a target made from the metadata, converts it to {declared}."
        )
        fix = (
            f"For the exact values, dcp.load it into a {dtype} tensor. Turn plan caching off for "
            "saves whose dtypes change."
        )
        exam.add(Fault("dtype-stale", what, fix, key=key))


def _report_flaws(found: _Answers) -> None:
    exam = found.exam
    names = exam.index.file_names
    misfits: dict[str, list[int]] = {}
    for (file, code), rows in found.flaws.items():
        if code in ("item-mismatch", "corrupt-item"):
            misfits.setdefault(names[file], []).extend(rows)
    for row in found.other_dtypes:
        misfits.setdefault(names[exam.index.file[row]], []).append(row)
    foreign = foreign_files(exam, misfits)
    for name in misfits:
        if name not in foreign:
            continue
        what = (
            f"The items in {file_name(name)} are not what the metadata describes, though it has "
            "the right size: it is from another rank or another save."
        )
        exam.add(Fault("item-mismatch", what, RESTORE_FILE, file=name, rows=exam.sound_in(name)))
    # The largest items answer last, so the order of the answers depends on the executor.
    for (file, code), rows in sorted(found.flaws.items()):
        name = names[file]
        if name in foreign:
            continue
        if len(rows) > _SEPARATE_ITEMS:
            exam.add(_flawed_items(found, name, code, rows))
        else:
            for row in rows:
                exam.add(_flawed_items(found, name, code, [row]))


def _flawed_items(found: _Answers, name: str, code: str, rows: list[int]) -> Fault:
    item = found.exam.item(rows[0])
    named = place(item.key, item.offsets, item.sizes)
    state = "not what the metadata describes" if code == "item-mismatch" else "damaged"
    if len(rows) == 1:
        what = f"{named} in {file_name(name)} is {state}"
    else:
        what = f"{len(rows):,} items in {file_name(name)} are {state}. The first is {named}"
    what = f"{what}: {found.reasons[rows[0]]}."
    fix = f"{_MAYBE_FOREIGN} {RESTORE_FILE}" if code == "item-mismatch" else RESTORE_FILE
    key = item.key if len(rows) == 1 else None
    return Fault(code, what, fix, key=key, file=name, rows=np.array(rows))


def _report_unreadable(found: _Answers) -> None:
    rows = found.unreadable
    if rows:
        keys = Counter(map(found.exam.key, rows))
        found.exam.not_checked["unreadable-items"] = (
            f"{counted(len(rows), 'item')} of {some(keys, 3)}, in a form that cannot be read "
            f"(the first because {found.reasons[rows[0]]})"
        )


def _compare_copies(exam: Examination, rows: Ints, executor: Executor | None) -> None:
    """Copies of the same bytes are equal. The others may still hold the same values."""
    original, crcs = exam.original[rows], exam.crc[rows]
    # Copies are neighbours, so each row is compared with the one before it.
    is_copy = (np.diff(original) == 0) & ~exam.is_empty[rows[1:]]
    may_differ = (np.diff(crcs) != 0) | (crcs[1:] == UNKNOWN)
    units = []
    for doubted in np.unique(original[1:][is_copy & may_differ]):
        first, last = original.searchsorted(doubted), original.searchsorted(doubted, "right")
        copies = map(exam.item, rows[first:last].tolist())
        units.append(Unit([Inspected(exam.reader.located(item)) for item in copies], 0))
    with scan(odd_copies, units, "Comparing", sum(u.nbytes for u in units), executor) as answers:
        for unit, odd in answers:
            if odd and not isinstance(odd, CheckpointError):
                exam.add(_copies_differ(len(unit.inputs), odd))


def _copies_differ(count: int, odd: Sequence[Item]) -> Fault:
    item = odd[0]
    ranks = {copy.rank for copy in odd if copy.rank is not None}
    holders = rank_list(ranks) if ranks else some([copy.file for copy in odd])
    what = (
        f"{place(item.key, item.offsets, item.sizes)} is stored {count:,} times, and what "
        f"{holders} stored differs from the first copy."
    )
    fix = (
        "That is as it should be for a rank's own state, such as its RNG. For weights or "
        "optimizer state, the replicas had diverged or the files are from different steps."
    )
    return Fault("copies-differ", what, fix, key=item.key, file=only({copy.file for copy in odd}))
