"""Items that are not in the index, because their rank gives the key another shape or dtype."""

from __future__ import annotations

from concurrent.futures import Executor
from dataclasses import replace

import numpy as np

from dcp_inspect.check.deep import check_items
from dcp_inspect.check.files import check_files
from dcp_inspect.check.ledger import Fault, Ledger
from dcp_inspect.formats.dialects import dcp_metadata


def check_conflicting_items(ledger: Ledger, deep: bool, executor: Executor | None) -> None:
    """Check them through that rank's own metadata."""
    if not ledger.index.dialect.metadata_per_rank:
        return
    keys_by_source: dict[str, set[str]] = {}
    for key, sources in ledger.index.conflicts.items():
        for source in (source for source in sources if source in ledger.listing):
            keys_by_source.setdefault(source, set()).add(key)
    for source, keys in keys_by_source.items():
        index = dcp_metadata.read_index(ledger.store, ledger.listing, [source])
        own = Ledger(ledger.store, index, ledger.listing)
        wanted = np.array([key in keys for key in own.row_keys], bool)[own.key_of_row]
        own.damaged[~wanted] = True  # so that what is checked already is passed over
        check_files(own, deep)
        if deep:
            check_items(own, executor)
        for fault in (fault for fault in own.faults if fault.severity == "error"):
            regions = tuple(map(own.casualty, fault.rows[wanted[fault.rows]].tolist()))
            _merge(ledger, replace(fault, rows=fault.rows[:0], regions=regions))


def _merge(ledger: Ledger, fault: Fault) -> None:
    for number, known in enumerate(ledger.faults):
        if (known.code, known.file, known.key) == (fault.code, fault.file, fault.key):
            ledger.faults[number] = replace(known, regions=known.regions + fault.regions)
            return
    ledger.add(fault)
