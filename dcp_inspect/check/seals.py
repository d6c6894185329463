"""Take a checkpoint's seal, and compare a checkpoint with the one that it has."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from concurrent.futures import Executor
from dataclasses import replace

import numpy as np

from dcp_inspect import limits
from dcp_inspect.check.deep import FRAMEWORK_ARCHIVES
from dcp_inspect.check.files import RESTORE
from dcp_inspect.check.ledger import Casualty, Fault, Ledger, Mask
from dcp_inspect.check.messages import file_name
from dcp_inspect.check.parts import keys_of_unknown_extent
from dcp_inspect.check.seal_file import NAME, Seal, SealedFile, decode, sample_crc
from dcp_inspect.errors import DamageError, UnsupportedError
from dcp_inspect.formats import names
from dcp_inspect.formats.index import UNKNOWN
from dcp_inspect.geometry.boxes import Ints
from dcp_inspect.progress import progress
from dcp_inspect.storage.checksums import Span, span_crcs
from dcp_inspect.storage.store import Store, stays_inside
from dcp_inspect.tasks import run_tasks
from dcp_inspect.wording import quoted, some

_NO_ROWS = np.empty(0, np.int64)
_RESEAL = "If you changed it on purpose, seal again with overwrite=True."


def take_seal(ledger: Ledger, executor: Executor | None) -> Seal:
    """After a deep check, which has summed most of the bytes already."""
    index, listing = ledger.index, ledger.listing
    roles = {name: "side" for name in sorted(listing) if _is_side_file(name)}
    roles |= {name: "data" for name in index.file_names if name in listing}
    roles |= dict.fromkeys(index.metadata_files, "metadata")
    cuts = {name: _cuts(ledger, name) for name in roles}
    crcs, samples = _part_crcs(ledger, cuts, executor), _samples(ledger, roles)
    files = {n: SealedFile(role, samples[n], cuts[n], crcs[n]) for n, role in roles.items()}
    return Seal(_save_id(ledger), files)


def check_seal(ledger: Ledger, deep: bool, executor: Executor | None) -> bool:
    """Returns whether the checkpoint has a seal of its own."""
    seal = _read_seal(ledger)
    if seal is None:
        return False
    metadata = {name: file for name, file in seal.files.items() if file.role == "metadata"}
    faults = _compare(ledger, seal, metadata, True, executor)
    stale = seal.save_id != _save_id(ledger) and len(faults) == len(metadata)
    if not stale:
        others = {name: file for name, file in seal.files.items() if name not in metadata}
        faults += _compare(ledger, seal, others, deep, executor) + _unsealed(ledger, seal)
    if stale or _rewritten_without_an_id(ledger, seal, faults):
        what = (
            f"{quoted(NAME)} is left over from an earlier save into this folder. It says nothing "
            "about the save that is here now."
        )
        ledger.add(Fault("seal-stale", what, "Call seal() again.", "warning", file=NAME))
        return False
    for fault in faults:
        ledger.add(fault)
    if not deep and (remnants := _remnants(ledger, seal.files)):
        ledger.not_checked.append(f"whether what is left of {some(remnants, 3)} is what was sealed")
    extent = "sizes" if ledger.store.is_remote else "sizes and samples"
    ledger.checked.append(f"every {'byte' if deep else f'file (its {extent})'} against the seal")
    return True


def _read_seal(ledger: Ledger) -> Seal | None:
    if NAME not in ledger.listing:
        return None
    try:
        size = ledger.listing[NAME].size
        if size > limits.METADATA_BYTES:
            raise DamageError("is too large to be a seal", "seal-corrupt")
        return decode(ledger.store.read(NAME, 0, size))
    except DamageError as error:
        code, problem = "seal-corrupt", str(error)
        fix = "Restore it from a copy or, if you trust the files, seal again with overwrite=True."
    except UnsupportedError as error:
        code, problem, fix = "seal-too-new", str(error), "Upgrade dcp-inspect."
    what = f"The seal {quoted(NAME)} {problem}, so it was not used."
    ledger.add(Fault(code, what, fix, "warning", file=NAME))
    return None


def _compare(
    ledger: Ledger,
    seal: Seal,
    files: Mapping[str, SealedFile],
    every_byte: bool,
    executor: Executor | None,
) -> list[Fault]:
    """One fault for each file that differs, unless another finding already tells how."""
    listing = ledger.listing
    fitting = [n for n, file in files.items() if n in listing and listing[n].size == file.size]
    told = {fault.file for fault in ledger.faults if fault.severity == "error"}
    told |= {name for name, rows in ledger.file_rows.items() if ledger.damaged[rows].any()}
    changed = {name: _all_rows(ledger, name) for name in {*files} - {*fitting} - told}
    if every_byte:
        # What is left of a truncated file may be the start of another save's.
        cuts = {
            name: files[name].ends[files[name].ends <= listing[name].size]
            for name in (*fitting, *_remnants(ledger, files))
            if name not in changed
        }
        for name, crcs in _part_crcs(ledger, cuts, executor).items():
            wrong = (crcs != files[name].crcs[: len(crcs)]) & (crcs != UNKNOWN)
            if wrong.any() and (name in ledger.file_rows or name not in told):
                changed[name] = _rows_in_parts(ledger, name, cuts[name], wrong)
    elif not ledger.store.is_remote:
        samples = _samples(ledger, (name for name in fitting if name not in told))
        changed |= {n: _all_rows(ledger, n) for n in samples if samples[n] != files[n].sample}
    samples = _samples(ledger, (name for name in changed if name in listing))
    owners = {(file.size, file.sample): name for name, file in seal.files.items()}
    faults = [
        _mismatch(ledger, name, files[name], changed[name], owners, samples.get(name))
        for name in sorted(changed, key=names.natural_order)
    ]
    more = "" if every_byte else " A deep check tells which of its items differ."
    return [replace(fault, fix=fault.fix + more) if len(fault.rows) else fault for fault in faults]


def _remnants(ledger: Ledger, files: Mapping[str, SealedFile]) -> list[str]:
    """Files of another size than was sealed, in which some items still seem sound."""
    resized = (n for n, info in ledger.listing.items() if n in files and info.size != files[n].size)
    return [name for name in resized if len(_all_rows(ledger, name))]


def _mismatch(
    ledger: Ledger,
    name: str,
    sealed: SealedFile,
    rows: Ints,
    owners: Mapping[tuple[int, int], str],
    sample: int | None,
) -> Fault:
    fix = f"{RESTORE} {_RESEAL}"
    if sample is None:
        what = f"{file_name(name)} was here when the checkpoint was sealed, and is gone."
    elif sample != sealed.sample and (owner := owners.get((ledger.listing[name].size, sample))):
        what = f"{file_name(name)} holds what {file_name(owner)} held when it was sealed."
        fix = f"The files were swapped, or one was copied over the other. {RESTORE}"
    else:
        what = (
            f"{file_name(name)} is not the file that was sealed: it was changed, or is from "
            "another save."
        )
    needed = sealed.role != "side" or name in (*FRAMEWORK_ARCHIVES, "metadata.json")
    fault = Fault(
        "seal-mismatch", what, fix, "error" if needed else "warning", file=name, rows=rows
    )
    cut_short = keys_of_unknown_extent(ledger, name) if sample is None else []
    rank = names.writing_rank(name)
    regions = tuple(Casualty(key, None, None, fault.code, name, rank) for key in cut_short)
    return replace(fault, regions=regions)


def _unsealed(ledger: Ledger, seal: Seal) -> list[Fault]:
    added = [
        name
        for name in (*ledger.index.metadata_files, *ledger.file_rows)
        if name not in seal.files and name in ledger.listing
    ]
    what = "{} was no part of the checkpoint when it was sealed."
    fix = f"Take it out of the folder. {_RESEAL}"
    return [
        Fault("seal-mismatch", what.format(file_name(n)), fix, file=n, rows=_all_rows(ledger, n))
        for n in added
    ]


def _rewritten_without_an_id(ledger: Ledger, seal: Seal, faults: list[Fault]) -> bool:
    """Before torch 2.4 a save has no id. A whole new one replaces all data, then the metadata."""
    metadata = [ledger.listing[name].modified or 0 for name in ledger.index.metadata_files]
    data = {name: ledger.listing.get(name) for name in ledger.file_rows}
    if seal.save_id or not metadata or not data or not {*data} <= {f.file for f in faults}:
        return False
    times = [info.modified or 0 if info else 0 for info in data.values()]
    in_order = (ledger.listing[NAME].modified or 0) < min(times) and max(times) <= max(metadata)
    sealed_samples = {file.sample for file in seal.files.values()}
    return in_order and sealed_samples.isdisjoint(_samples(ledger, data).values())


def _save_id(ledger: Ledger) -> str | None:
    save_id = ledger.index.attributes.get("save_id")
    return save_id if isinstance(save_id, str) else None


def _is_side_file(name: str) -> bool:
    is_own = name == NAME or name.startswith(".") or not stays_inside(name)
    return not is_own and not names.is_checkpoint([name])


def _all_rows(ledger: Ledger, name: str) -> Ints:
    return ledger.sound(ledger.file_rows.get(name, _NO_ROWS))


def _extents(ledger: Ledger, rows: Ints) -> tuple[Ints, Ints]:
    return ledger.start[rows], ledger.start[rows] + ledger.index.file_length[rows]


def _cuts(ledger: Ledger, name: str) -> Ints:
    size = ledger.listing[name].size
    edges = np.unique(np.concatenate([*_extents(ledger, _all_rows(ledger, name)), [size]]))
    return edges[(edges > 0) & (edges <= size)]


def _rows_in_parts(ledger: Ledger, name: str, ends: Ints, chosen: Mask) -> Ints:
    """The sound rows in the chosen parts. A change outside all items may affect any of them."""
    rows = _all_rows(ledger, name)
    parts = np.searchsorted(ends, ledger.start[rows], "right").clip(max=len(ends) - 1)
    return rows[chosen[parts]] if np.isin(np.flatnonzero(chosen), parts).all() else rows


def _part_crcs(
    ledger: Ledger, cuts: Mapping[str, Ints], executor: Executor | None
) -> dict[str, Ints]:
    """Reads what the deep check has not. A part that is known to be damaged stays UNKNOWN."""
    crcs, unread = {}, []
    for name, ends in cuts.items():
        starts = np.append(0, ends)[:-1]
        crcs[name], settled = np.full(len(ends), UNKNOWN), np.zeros(len(ends), bool)
        rows = ledger.file_rows.get(name, _NO_ROWS)
        if len(rows) and len(ends):
            first, last = _extents(ledger, rows)
            parts = np.searchsorted(ends, last).clip(max=len(ends) - 1)
            same = (starts[parts] == first) & (ends[parts] == last)
            known = same & ~ledger.damaged[rows] & (ledger.crc[rows] != UNKNOWN)
            crcs[name][parts[known]] = ledger.crc[rows[known]]
            settled[parts[known | (same & ledger.damaged[rows])]] = True
        for part in np.flatnonzero(~settled).tolist():
            unread.append(
                (part, Span(name, starts.item(part), ends.item(part) - starts.item(part)))
            )
    spans = [span for _, span in unread]
    with progress("Summing", sum(span.length for span in spans)) as advance:
        sums = span_crcs(ledger.store, spans, executor, advance)
    for (part, span), crc in zip(unread, sums, strict=True):
        crcs[span.file][part] = crc
    return crcs


def _samples(ledger: Ledger, files: Iterable[str]) -> dict[str, int]:
    tasks = [(ledger.store, name, ledger.listing[name].size) for name in files]
    answers = run_tasks(_sample, tasks, lambda _: 0)
    return {name: crc for (_, name, _), crc in zip(tasks, answers, strict=True)}


def _sample(task: tuple[Store, str, int]) -> int:
    return sample_crc(*task)
