"""Tell a file of another rank or save, which has the right size, from one with damaged items.

Damage costs only the items that it hits. In a foreign file, those that fit are wrong too.
`deep` asks, about the files in which it found items that do not fit.
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

from dcp_inspect.check.contents.items import is_misplaced
from dcp_inspect.check.contents.sums import sample_crcs
from dcp_inspect.check.examination import Examination
from dcp_inspect.formats.index import Item
from dcp_inspect.formats.torchzip.zip_records import END_MARK, LOCAL_HEADER_MARK

_SEAM = re.compile(END_MARK + b".{18}" + LOCAL_HEADER_MARK, re.DOTALL)
_EDGE_BYTES = 2**16
_WITNESSES = 8


def foreign_files(exam: Examination, misfits: Mapping[str, Sequence[int]]) -> set[str]:
    """`misfits` has each file's rows that hold no archive of the declared form."""
    witnesses = {
        name: [exam.item(row) for row in sorted(rows)[:_WITNESSES]]
        for name, rows in misfits.items()
    }
    foreign = set()
    for name, items in witnesses.items():
        if any(_has_seam(exam, item) for item in items) or _is_anothers(exam, items, witnesses):
            foreign.add(name)
    return foreign


def _has_seam(exam: Examination, item: Item) -> bool:
    """Whether one archive ends and the next begins inside the item's range."""
    length = min(item.file_length, _EDGE_BYTES)
    starts = {item.file_offset, item.file_offset + item.file_length - length}
    edges = exam.store.read_ranges(str(item.file), [(start, length) for start in starts])
    return any(map(_SEAM.search, edges))


def _is_anothers(exam: Examination, items: list[Item], misfits: Mapping[str, object]) -> bool:
    """Whether these are the items of a file that was swapped with this one, or copied over it."""
    name = str(items[0].file)
    size = exam.listing[name].size
    for other, rows in exam.file_rows.items():
        if other == name or other not in exam.listing or exam.listing[other].size != size:
            continue
        starts = exam.index.file_offset[rows]
        places = starts.searchsorted([item.file_offset for item in items]).clip(max=len(rows) - 1)
        # What the other file should have at those offsets, looked for in this one.
        theirs = [exam.item(row)._replace(file=name) for row in rows[places].tolist()]
        if not all(map(_differ_in_form_alone, items, theirs)):
            continue
        # After a swap the other file has misfits too. After a copy the two are the same.
        is_related = other in misfits or _look_the_same(exam, name, other)
        if is_related and not any(is_misplaced(exam.store, item) for item in theirs):
            return True
    return False


def _look_the_same(exam: Examination, one: str, other: str) -> bool:
    crcs = sample_crcs(exam, (one, other))
    return crcs[one] == crcs[other]


def _differ_in_form_alone(one: Item, other: Item) -> bool:
    same_bytes = (one.file_offset, one.file_length) == (other.file_offset, other.file_length)
    return same_bytes and (one.sizes, one.dtype) != (other.sizes, other.dtype)
