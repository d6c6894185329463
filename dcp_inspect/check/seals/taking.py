"""Take the seal of a finished checkpoint. `seal()` calls this after a deep check without errors."""

from __future__ import annotations

from concurrent.futures import Executor
from dataclasses import replace

import numpy as np

from dcp_inspect.check.contents.side_files import sealed_side_files
from dcp_inspect.check.contents.sums import sample_crcs
from dcp_inspect.check.examination import Examination
from dcp_inspect.check.seals.parts import part_crcs, part_ends
from dcp_inspect.errors import DamageError, UnsupportedError
from dcp_inspect.formats.seal_file import Seal, SealedFile, read_seal, save_id


def take_seal(exam: Examination, executor: Executor | None) -> Seal:
    """The deep check has summed most of the bytes already."""
    index, earlier = exam.index, _earlier_seal(exam)
    roles = {}
    for name, file in earlier.files.items():
        if file.statistics is not None and name in exam.listing:
            roles[name] = "side"  # unless the index names it: an idle rank's file
    roles |= dict.fromkeys(sealed_side_files(exam), "side")
    roles |= {name: "data" for name in index.file_names if name in exam.listing}
    roles |= dict.fromkeys(index.metadata_files, "metadata")
    ends = {name: part_ends(exam, name) for name in roles}
    crcs, samples = part_crcs(exam, ends, executor), sample_crcs(exam, roles)
    files = {}
    for name, role in roles.items():
        file = SealedFile(role, samples[name], ends[name], crcs[name])
        files[name] = _with_statistics(file, earlier.files.get(name))
    return Seal(save_id(index), files, earlier.ranks)


def _earlier_seal(exam: Examination) -> Seal:
    """The one that this save has already, or an empty one. What the save recorded is kept."""
    try:
        seal = read_seal(exam.store, exam.index, exam.listing)
    except (DamageError, UnsupportedError):
        seal = None
    return seal if seal and seal.save_id == save_id(exam.index) else Seal(None, {})


def _with_statistics(file: SealedFile, earlier: SealedFile | None) -> SealedFile:
    """The earlier statistics still hold if the bytes are the same."""
    if earlier is None:
        return file
    is_same = np.array_equal(file.ends, earlier.ends) and np.array_equal(file.crcs, earlier.crcs)
    return replace(file, statistics=earlier.statistics) if is_same else file
