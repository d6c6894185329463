"""Take a checkpoint's seal, and compare a checkpoint with the one that it has."""

from __future__ import annotations

from collections.abc import Mapping
from concurrent.futures import Executor
from dataclasses import replace

import numpy as np

from dcp_inspect.check.contents.side_files import sealed_side_files
from dcp_inspect.check.contents.sums import sample_crcs, summed
from dcp_inspect.check.examination import RESTORE, Examination, Fault, Mask, file_name
from dcp_inspect.check.listing.metadata_files import keys_of_unknown_extent, lost_with_file
from dcp_inspect.errors import DamageError, UnsupportedError
from dcp_inspect.findings import Severity
from dcp_inspect.formats import names
from dcp_inspect.formats.index import UNKNOWN
from dcp_inspect.formats.seal_file import NAME, Seal, SealedFile
from dcp_inspect.geometry.boxes import Ints
from dcp_inspect.storage.checksums import Span
from dcp_inspect.values.sealed import is_left_over, read_seal, save_id
from dcp_inspect.wording import quoted, some

_FRAMEWORK_FILES = ("common.pt", "meta.pt", "metadata.json")
"""Where Megatron and Lightning keep the rest of a checkpoint."""
_RESEAL = "If you changed it on purpose, seal again with overwrite=True."


def take_seal(exam: Examination, executor: Executor | None) -> Seal:
    """After a deep check, which has summed most of the bytes already."""
    index, listing = exam.index, exam.listing
    roles = dict.fromkeys(sealed_side_files(exam), "side")
    roles |= {name: "data" for name in index.file_names if name in listing}
    roles |= dict.fromkeys(index.metadata_files, "metadata")
    cuts = {name: _cuts(exam, name) for name in roles}
    crcs, samples = _part_crcs(exam, cuts, executor), sample_crcs(exam, roles)
    files = {n: SealedFile(role, samples[n], cuts[n], crcs[n]) for n, role in roles.items()}
    return Seal(save_id(index), files)


def check_seal(exam: Examination, deep: bool, executor: Executor | None) -> None:
    seal = _read_seal(exam)
    if seal is None:
        return
    metadata = {name: file for name, file in seal.files.items() if file.role == "metadata"}
    faults = _compare(exam, seal, metadata, True, executor)
    differing = {fault.file for fault in faults if fault.file}
    if is_left_over(exam.store, exam.index, seal, differing):
        what = (
            f"{quoted(NAME)} is left over from an earlier save into this folder. It says nothing "
            "about the save that is here now."
        )
        exam.add(Fault("seal-stale", what, "Call seal() again.", file=NAME))
        return
    others = {name: file for name, file in seal.files.items() if name not in metadata}
    faults += _compare(exam, seal, others, deep, executor) + _unsealed(exam, seal)
    for fault in faults:
        exam.add(fault)
    if not deep and (remnants := _remnants(exam, seal.files)):
        exam.not_checked["remnants"] = (
            f"whether what is left of {some(remnants, 3)} is what was sealed"
        )
    extent = "sizes" if exam.store.is_remote else "sizes and samples"
    exam.checked["seal"] = f"every {'byte' if deep else f'file (its {extent})'} against the seal"


def _read_seal(exam: Examination) -> Seal | None:
    if NAME not in exam.listing:
        return None
    try:
        return read_seal(exam.store, exam.listing[NAME])
    except DamageError as error:
        code, problem = "seal-corrupt", str(error)
        fix = "Restore it from a copy or, if you trust the files, seal again with overwrite=True."
    except UnsupportedError as error:
        code, problem, fix = "seal-too-new", str(error), "Upgrade dcp-inspect."
    what = f"The seal {quoted(NAME)} {problem}, so it was not used."
    exam.add(Fault(code, what, fix, file=NAME))
    return None


def _compare(
    exam: Examination,
    seal: Seal,
    files: Mapping[str, SealedFile],
    every_byte: bool,
    executor: Executor | None,
) -> list[Fault]:
    """One fault for each file that differs, unless another finding already tells how."""
    listing = exam.listing
    fitting = [n for n, file in files.items() if n in listing and listing[n].size == file.size]
    told = {fault.file for fault in exam.faults if fault.severity == "error"}
    told |= {name for name, rows in exam.file_rows.items() if exam.damaged[rows].any()}
    changed = {name: exam.sound_in(name) for name in {*files} - {*fitting} - told}
    if every_byte:
        # What is left of a truncated file may be the start of another save's.
        cuts = {
            name: files[name].ends[files[name].ends <= listing[name].size]
            for name in (*fitting, *_remnants(exam, files))
            if name not in changed
        }
        for name, crcs in _part_crcs(exam, cuts, executor).items():
            wrong = (crcs != files[name].crcs[: len(crcs)]) & (crcs != UNKNOWN)
            if wrong.any() and (name in exam.file_rows or name not in told):
                changed[name] = _rows_in_parts(exam, name, cuts[name], wrong)
    elif not exam.store.is_remote:
        samples = sample_crcs(exam, (name for name in fitting if name not in told))
        changed |= {n: exam.sound_in(n) for n in samples if samples[n] != files[n].sample}
    samples = sample_crcs(exam, (name for name in changed if name in listing))
    owners = {(file.size, file.sample): name for name, file in seal.files.items()}
    faults = [
        _mismatch(exam, name, files[name], changed[name], owners, samples.get(name))
        for name in sorted(changed, key=names.natural_order)
    ]
    more = "" if every_byte else " A deep check tells which of its items differ."
    return [replace(fault, fix=fault.fix + more) if len(fault.rows) else fault for fault in faults]


def _remnants(exam: Examination, files: Mapping[str, SealedFile]) -> list[str]:
    """Files of another size than was sealed, in which some items still seem sound."""
    resized = (n for n, info in exam.listing.items() if n in files and info.size != files[n].size)
    return [name for name in resized if len(exam.sound_in(name))]


def _mismatch(
    exam: Examination,
    name: str,
    sealed: SealedFile,
    rows: Ints,
    owners: Mapping[tuple[int, int], str],
    sample: int | None,
) -> Fault:
    fix = f"{RESTORE} {_RESEAL}"
    if sample is None:
        what = f"{file_name(name)} was here when the checkpoint was sealed, and is gone."
    elif sample != sealed.sample and (owner := owners.get((exam.listing[name].size, sample))):
        what = f"{file_name(name)} holds what {file_name(owner)} held when it was sealed."
        fix = f"The files were swapped, or one was copied over the other. {RESTORE}"
    else:
        what = (
            f"{file_name(name)} is not the file that was sealed: it was changed, or is from "
            "another save."
        )
    needed = sealed.role != "side" or name in _FRAMEWORK_FILES
    cut_short = keys_of_unknown_extent(exam, name) if sample is None else []
    regions = lost_with_file(cut_short, "seal-mismatch", name)
    severity: Severity = "error" if needed else "warning"
    return Fault(
        "seal-mismatch", what, fix, instead=severity, file=name, rows=rows, regions=regions
    )


def _unsealed(exam: Examination, seal: Seal) -> list[Fault]:
    added = [
        name
        for name in (*exam.index.metadata_files, *exam.file_rows)
        if name not in seal.files and name in exam.listing
    ]
    what = "{} was no part of the checkpoint when it was sealed."
    fix = f"Take it out of the folder. {_RESEAL}"
    return [
        Fault("seal-mismatch", what.format(file_name(n)), fix, file=n, rows=exam.sound_in(n))
        for n in added
    ]


def _extents(exam: Examination, rows: Ints) -> tuple[Ints, Ints]:
    return exam.start[rows], exam.start[rows] + exam.index.file_length[rows]


def _cuts(exam: Examination, name: str) -> Ints:
    size = exam.listing[name].size
    edges = np.unique(np.concatenate([*_extents(exam, exam.sound_in(name)), [size]]))
    return edges[(edges > 0) & (edges <= size)]


def _rows_in_parts(exam: Examination, name: str, ends: Ints, chosen: Mask) -> Ints:
    """The sound rows in the chosen parts. A change outside all items may affect any of them."""
    rows = exam.sound_in(name)
    if exam.index.dialect.files_are_archives:  # whose items overlap, and share one description
        return rows
    parts = np.searchsorted(ends, exam.start[rows], "right").clip(max=len(ends) - 1)
    return rows[chosen[parts]] if np.isin(np.flatnonzero(chosen), parts).all() else rows


def _part_crcs(
    exam: Examination, cuts: Mapping[str, Ints], executor: Executor | None
) -> dict[str, Ints]:
    """Reads what the deep check has not. A part that is known to be damaged stays UNKNOWN."""
    crcs, unread = {}, []
    for name, ends in cuts.items():
        starts = np.append(0, ends)[:-1]
        crcs[name], settled = np.full(len(ends), UNKNOWN), np.zeros(len(ends), bool)
        rows = exam.rows_in(name)
        if len(rows) and len(ends):
            first, last = _extents(exam, rows)
            parts = np.searchsorted(ends, last).clip(max=len(ends) - 1)
            same = (starts[parts] == first) & (ends[parts] == last)
            known = same & ~exam.damaged[rows] & (exam.crc[rows] != UNKNOWN)
            crcs[name][parts[known]] = exam.crc[rows[known]]
            settled[parts[known | (same & exam.damaged[rows])]] = True
        for part in np.flatnonzero(~settled).tolist():
            unread.append(
                (part, Span(name, starts.item(part), ends.item(part) - starts.item(part)))
            )
    sums = summed(exam.store, [span for _, span in unread], "Summing", executor)
    for (part, span), crc in zip(unread, sums, strict=True):
        crcs[span.file][part] = crc
    return crcs
