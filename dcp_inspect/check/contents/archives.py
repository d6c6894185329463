"""Check files that are each one `torch.save` archive, for `deep` and the listing.

Many items may share a storage there, so CRCs are verified by record and not by item.
"""

from __future__ import annotations

from collections.abc import Iterator
from concurrent.futures import Executor
from itertools import chain

import numpy as np

from dcp_inspect.check.contents.sums import summed
from dcp_inspect.check.examination import Examination, Fault, Mask, file_name, only
from dcp_inspect.errors import DamageError
from dcp_inspect.formats.dialect import RESTORE_FILE
from dcp_inspect.formats.index import UNKNOWN, Embedded, Storage
from dcp_inspect.formats.torchzip.archive import Archive, promised_crc
from dcp_inspect.formats.torchzip.saved_file import whole_file
from dcp_inspect.geometry.boxes import Ints
from dcp_inspect.storage.checksums import Span
from dcp_inspect.storage.store import Store, files_kept_open
from dcp_inspect.tasks import run_tasks
from dcp_inspect.wording import counted


def report_damaged_files(exam: Examination) -> None:
    """What opening them showed. An absent file with rows is reported like any other."""
    for name, error in exam.index.damaged_files.items():
        rows = exam.rows_in(name)
        if name in exam.listing or not len(rows):
            exam.add(Fault.of(error, name, rows=rows[exam.index.lost_rows(rows)]))


def check_archives(exam: Examination, executor: Executor | None) -> None:
    """Every byte of every file: each record once, however many items lie in it."""
    recorded = _check_framing(exam, executor)
    users: dict[Span, list[int]] = {}
    for row, span, crc in _storages_in_use(exam):
        recorded[span] = crc
        users.setdefault(span, []).append(row)
    crcs = summed(exam.store, list(recorded), "Checking", executor)
    wrong: dict[str, list[Span]] = {}
    for (span, expected), crc in zip(recorded.items(), crcs, strict=True):
        if crc != expected:
            wrong.setdefault(span.file, []).append(span)
    for name, spans in wrong.items():
        rows = np.unique(
            np.fromiter(chain.from_iterable(users.get(s, ()) for s in spans), np.int64)
        )
        what = (
            f"In {file_name(name)}, the bytes of {counted(len(spans), 'record')} do not have the "
            "CRC-32 that was recorded when it was written. A CRC covers a whole storage, so it "
            "cannot tell apart the tensors that share one."
        )
        key = only(exam.keys_of(rows))
        exam.add(Fault("checksum-mismatch", what, RESTORE_FILE, key=key, file=name, rows=rows))


def _check_framing(exam: Examination, executor: Executor | None) -> dict[Span, int]:
    """Check the bytes between the records. Returns the CRC that each record should have."""
    index = exam.index
    reported = {*index.damaged_files, *index.unreadable_files}
    names = [name for name in index.file_names if name in exam.listing and name not in reported]
    tasks = [(exam.store, name, exam.listing[name].size) for name in names]
    recorded: dict[Span, int] = {}
    framings = run_tasks(_framing, tasks, lambda _: 0, executor)
    for name, (records, error) in zip(names, framings, strict=True):
        recorded |= records
        if error:
            exam.add(Fault.of(error, name))
    return recorded


def _storages_in_use(exam: Examination) -> Iterator[tuple[int, Span, int]]:
    """Each sound row with the place and the CRC of each storage that it reads."""
    index = exam.index
    assert index.container is not None
    for name, rows in exam.file_rows.items():
        for row in exam.sound(rows).tolist():
            inside = index.containers[index.container.item(row)]
            storages = inside.storages if type(inside) is Embedded else [inside]
            for storage in storages:
                if type(storage) is Storage and storage.crc is not None:
                    yield row, Span(name, storage.start, storage.length), storage.crc


def _framing(task: tuple[Store, str, int]) -> tuple[dict[Span, int], DamageError | None]:
    """Each record's CRC, and any damage to the bytes between the records."""
    records = {}
    try:
        with files_kept_open():
            archive = Archive(whole_file(*task))
            starts = archive.starts()
            for record in archive.records.values() if archive.has_crcs else ():
                records[Span(task[1], starts[record.name], record.length)] = record.crc
            promised_crc(archive)
    except DamageError as error:
        return records, None if error.code == "checksum-mismatch" else error.with_traceback(None)
    return records, None


def settle_storages(exam: Examination, rows: Ints, has_crcs: Mask) -> Ints:
    """Note the tensors whose storages were summed. Returns the rows still to be looked into."""
    index, left = exam.index, []
    assert index.container is not None
    for row, length in zip(rows.tolist(), index.file_length[rows].tolist(), strict=True):
        inside = index.containers[index.container.item(row)]
        if type(inside) is not Storage or length <= 8:  # which may be an optimizer's step
            left.append(row)
            continue
        has_crcs[row] = inside.crc is not None
        is_plain = inside == Storage(inside.start, length, inside.crc)
        exam.crc[row] = inside.crc if is_plain and inside.crc is not None else UNKNOWN
    return np.array(left, np.int64)
