"""Tell a file of another rank or save, which has the right size, from one with damaged items.

Damage costs only the items that it hits. In a foreign file, those that fit are wrong too.
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

from dcp_inspect.check.contents.items import is_misplaced
from dcp_inspect.check.contents.sums import sample_crcs
from dcp_inspect.check.examination import Examination
from dcp_inspect.formats.index import Item

_SEAM = re.compile(b"PK\x05\x06.{18}PK\x03\x04", re.DOTALL)
_EDGE_BYTES = 2**16
_WITNESSES = 8


def foreign_files(exam: Examination, misfits: Mapping[str, Sequence[int]]) -> set[str]:
    """`misfits` has each file's rows that hold no archive of the declared form."""
    witnesses = {
        name: [exam.item(row) for row in sorted(rows)[:_WITNESSES]]
        for name, rows in misfits.items()
    }
    return {
        name
        for name, items in witnesses.items()
        if any(_has_seam(exam, item) for item in items) or _is_anothers(exam, items, witnesses)
    }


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
        theirs = [exam.item(row)._replace(file=name) for row in rows[places].tolist()]
        if all(map(_differ_in_form_alone, items, theirs)):
            related = other in misfits or len({*sample_crcs(exam, (name, other)).values()}) == 1
            if related and not any(is_misplaced(exam.store, item) for item in theirs):
                return True
    return False


def _differ_in_form_alone(one: Item, other: Item) -> bool:
    same_bytes = (one.file_offset, one.file_length) == (other.file_offset, other.file_length)
    return same_bytes and (one.sizes, one.dtype) != (other.sizes, other.dtype)
