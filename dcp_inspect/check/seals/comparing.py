"""Compare a checkpoint with its seal, as the last part of every check.

A quick check compares the metadata in full, and the other files by size and sample. A deep check
compares every byte, and so can tell which items differ.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import replace

import numpy as np

from dcp_inspect import mention
from dcp_inspect.check.contents.sums import sample_crcs
from dcp_inspect.check.examination import Examination, Fault, Mask, file_name, only
from dcp_inspect.check.listing.metadata_files import keys_of_unknown_extent, lost_with_file
from dcp_inspect.check.seals.parts import part_crcs
from dcp_inspect.errors import DamageError, UnsupportedError
from dcp_inspect.findings import Severity
from dcp_inspect.formats import names
from dcp_inspect.formats.dialect import RESTORE_FILE
from dcp_inspect.formats.index import UNKNOWN
from dcp_inspect.formats.seal_file import Seal, SealedFile, read_seal, seal_names
from dcp_inspect.geometry.boxes import Ints
from dcp_inspect.values.sealed import is_left_over
from dcp_inspect.wording import counted, quoted, rank_list, some

Files = Mapping[str, SealedFile]

_FRAMEWORK_FILES = ("common.pt", "meta.pt", "metadata.json")
"""Where Megatron and Lightning keep the rest of a checkpoint."""


def check_seal(exam: Examination, deep: bool, executor: Executor | None) -> None:
    seal = _usable_seal(exam)
    if seal is None:
        return
    metadata = {name: file for name, file in seal.files.items() if file.role == "metadata"}
    faults = _compare(exam, seal, metadata, True, executor)
    if is_left_over(exam.store, exam.index, seal, {fault.file for fault in faults if fault.file}):
        name = seal_names(exam.index, exam.listing)[0]
        what = (
            f"{quoted(name)} is left over from an earlier save into this folder. It says nothing "
            "about the save that is here now."
        )
        exam.add(Fault("seal-stale", what, f"Call {mention.call('seal')} again.", file=name))
        return
    others = {name: file for name, file in seal.files.items() if name not in metadata}
    faults += _compare(exam, seal, others, deep, executor)
    faults += _unsealed_files(exam, seal)
    for fault in faults:
        exam.add(fault)
    _check_last_ranks(exam, seal)
    exam.explained.update(seal.files)

    remnants = _remnants(exam, seal.files)
    if remnants and not deep:
        exam.not_checked["remnants"] = (
            f"whether what is left of {some(remnants, 3)} is what was sealed"
        )
    if deep:
        exam.checked["seal"] = "every byte against the seal"
    else:
        extent = "sizes" if exam.store.is_remote else "sizes and samples"
        exam.checked["seal"] = f"every file (its {extent}) against the seal"


def _usable_seal(exam: Examination) -> Seal | None:
    try:
        return read_seal(exam.store, exam.index, exam.listing)
    except DamageError as error:
        code, problem = "seal-corrupt", str(error)
        fix = (
            "Restore it from a copy or, if you trust the files, seal again with "
            f"{mention.call('seal', overwrite=True)}."
        )
    except UnsupportedError as error:
        code, problem, fix = "seal-too-new", str(error), "Upgrade dcp-inspect."
    found = seal_names(exam.index, exam.listing)
    what = f"The seal {some(found, 3)} {problem}, so it was not used."
    exam.add(Fault(code, what, fix, file=only(found)))
    return None


def _check_last_ranks(exam: Examination, seal: Seal) -> None:
    """The files of a rank-local save do not show that its last ranks are absent. Its seal does."""
    is_rank_local = any(map(names.is_rank_metadata, exam.index.metadata_files))
    if seal.ranks is None or not is_rank_local:
        return
    exam.not_checked.pop("later-ranks", None)
    last_seen = max(names.writing_rank(name) or 0 for name in exam.listing)
    absent = range(last_seen + 1, seal.ranks)
    if absent:
        what = (
            f"The save had {counted(seal.ranks, 'rank')}, and nothing of {rank_list(absent)} is "
            "here, so keys that no other rank had are not even listed."
        )
        fix = "Gather every rank's files from its node. If its save failed, use another checkpoint."
        exam.add(Fault("rank-metadata-missing", what, fix, rank=only(absent)))


def _compare(
    exam: Examination, seal: Seal, files: Files, every_byte: bool, executor: Executor | None
) -> list[Fault]:
    """One fault for each file that differs, unless another finding already tells how."""
    reported = _files_with_errors(exam)
    same_size = []
    changed: dict[str, Ints] = {}  # by file, the rows that this costs
    for name, file in files.items():
        if name in exam.listing and exam.listing[name].size == file.size:
            same_size.append(name)
        elif name not in reported:
            changed[name] = exam.sound_in(name)
    if every_byte:
        # What is left of a truncated file may be the start of another save's.
        remnants = [name for name in _remnants(exam, files) if name not in changed]
        for name, rows in _changed_parts(exam, files, same_size + remnants, executor).items():
            if name in exam.file_rows or name not in reported:
                changed[name] = rows
    elif not exam.store.is_remote:
        unreported = [name for name in same_size if name not in reported]
        for name, sample in sample_crcs(exam, unreported).items():
            if sample != files[name].sample:
                changed[name] = exam.sound_in(name)

    samples = sample_crcs(exam, [name for name in changed if name in exam.listing])
    by_likeness = {(file.size, file.sample): name for name, file in seal.files.items()}
    faults = []
    for name in sorted(changed, key=names.natural_order):
        fault = _mismatch(exam, name, files[name], changed[name], by_likeness, samples.get(name))
        if len(fault.rows) and not every_byte:
            hint = "A deep check tells which of its items differ."
            fault = replace(fault, fix=f"{fault.fix} {hint}", rows_in_doubt=name in exam.listing)
        faults.append(fault)
    return faults


def _files_with_errors(exam: Examination) -> set[str | None]:
    named = {fault.file for fault in exam.faults if fault.severity == "error"}
    return named | {name for name, rows in exam.file_rows.items() if exam.damaged[rows].any()}


def _remnants(exam: Examination, files: Files) -> list[str]:
    """Files of another size than was sealed, in which some items still seem sound."""
    remnants = []
    for name, info in exam.listing.items():
        if name in files and info.size != files[name].size and len(exam.sound_in(name)):
            remnants.append(name)
    return remnants


def _changed_parts(
    exam: Examination, files: Files, chosen: Sequence[str], executor: Executor | None
) -> dict[str, Ints]:
    """Those of the chosen files in which a part differs, with the rows that this costs."""
    ends = {name: files[name].ends[files[name].ends <= exam.listing[name].size] for name in chosen}
    changed = {}
    for name, crcs in part_crcs(exam, ends, executor).items():
        is_wrong = (crcs != files[name].crcs[: len(crcs)]) & (crcs != UNKNOWN)
        if is_wrong.any():
            changed[name] = _rows_in_parts(exam, name, ends[name], is_wrong)
    return changed


def _rows_in_parts(exam: Examination, name: str, ends: Ints, is_chosen: Mask) -> Ints:
    """The sound rows in the chosen parts. A change outside all items may affect any of them."""
    rows = exam.sound_in(name)
    if exam.index.dialect.items_share_storages:  # they overlap, and share one description
        return rows
    parts = np.searchsorted(ends, exam.start[rows], "right").clip(max=len(ends) - 1)
    only_items_changed = np.isin(np.flatnonzero(is_chosen), parts).all()
    return rows[is_chosen[parts]] if only_items_changed else rows


def _mismatch(
    exam: Examination,
    name: str,
    sealed: SealedFile,
    rows: Ints,
    by_likeness: Mapping[tuple[int, int], str],
    sample: int | None,
) -> Fault:
    """`sample` is None if the file is gone. `by_likeness` names files by size and sample."""
    needed = sealed.role != "side" or name in _FRAMEWORK_FILES
    severity: Severity = "error" if needed else "warning"
    what = (
        f"{file_name(name)} is not the file that was sealed: it was changed, or is from another "
        "save."
    )
    fix = f"{RESTORE_FILE} {_advice_to_reseal()}"
    cut_short = []
    if sample is None:
        what = f"{file_name(name)} was here when the checkpoint was sealed, and is gone."
        cut_short = keys_of_unknown_extent(exam, name)
    elif sample != sealed.sample and (exam.listing[name].size, sample) in by_likeness:
        original = by_likeness[exam.listing[name].size, sample]
        what = f"{file_name(name)} holds what {file_name(original)} held when it was sealed."
        fix = f"The files were swapped, or one was copied over the other. {RESTORE_FILE}"
    regions = lost_with_file(cut_short, "seal-mismatch", name)
    return Fault(
        "seal-mismatch", what, fix, instead=severity, file=name, rows=rows, regions=regions
    )


def _unsealed_files(exam: Examination, seal: Seal) -> list[Fault]:
    faults = []
    for name in (*exam.index.metadata_files, *exam.file_rows):
        if name in exam.listing and name not in seal.files:
            what = f"{file_name(name)} was no part of the checkpoint when it was sealed."
            fix = f"Take it out of the folder. {_advice_to_reseal()}"
            if seal.ranks is not None:  # the save sealed itself, so nothing was added on purpose
                what = f"{file_name(name)} is from another save than the other files."
                fix = RESTORE_FILE
            faults.append(Fault("seal-mismatch", what, fix, file=name, rows=exam.sound_in(name)))
    return faults


def _advice_to_reseal() -> str:
    return f"If you changed it on purpose, seal again with {mention.call('seal', overwrite=True)}."
