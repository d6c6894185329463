"""Tell an export what `check` knows, so that a fresh, valid file never hides a known fault."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from concurrent.futures import Executor

import numpy as np

from dcp_inspect.check import Casualty, Diagnosis, examine
from dcp_inspect.check import seal_file as seal
from dcp_inspect.errors import DamageError
from dcp_inspect.export.contents import Survey
from dcp_inspect.export.options import Options
from dcp_inspect.findings import Finding
from dcp_inspect.formats import names
from dcp_inspect.formats.index import Index
from dcp_inspect.values.reader import Reader
from dcp_inspect.wording import counted, quoted, some

_PASSED_ON = ("overwrite-suspected", "steps-disagree", "seal-corrupt", "seal-too-new", "seal-stale")
# A deep check, for a seal or a salvage, reads all of the checkpoint, whatever is selected.
_CHEAP_BYTES, _WORTHWHILE_SHARE = 10**9, 0.1


def survey(
    reader: Reader, options: Options, executor: Executor | None, keys: Sequence[str]
) -> Survey:
    index, listing = reader.index, reader.store.list()
    has_seal = listing is not None and seal.NAME in listing.files
    deep = (has_seal or options.salvage) and _is_worth_reading_all(index, keys)
    diagnosis = examine(reader.store, index, deep, executor)
    findings = diagnosis.outcome.findings
    errors = [finding for finding in findings if finding.severity == "error"]
    _require_trusted_metadata(index, errors)
    lost = _lost(index, diagnosis, errors, set(keys), options.rank)
    blind_spots = {} if _all_named(options, keys) else _blind_spots(index, errors)
    notes = [finding for finding in findings if finding.code in _PASSED_ON]
    if errors and not lost and not blind_spots:
        notes.append(_damage_elsewhere(errors))
    checked = tuple(
        phrase for phrase in map(str, diagnosis.outcome.checked) if "the seal" in phrase
    )
    return Survey(lost, blind_spots, tuple(notes), checked, (*_bounds(index, bool(checked), deep),))


def _is_worth_reading_all(index: Index, keys: Sequence[str]) -> bool:
    selected = sum(index.tensors[key].nbytes for key in keys if key in index.tensors)
    total = sum(tensor.nbytes for tensor in index.tensors.values())
    return total <= _CHEAP_BYTES or selected >= _WORTHWHILE_SHARE * total


def _require_trusted_metadata(index: Index, errors: Sequence[Finding]) -> None:
    """If it describes other files, even a salvage could put sound bytes under the wrong key."""
    for finding in errors:
        ours = finding.file in index.metadata_files and finding.file not in index.unreadable_files
        if ours or finding.code == "index-stale":
            raise _as_error(finding)


def _lost(
    index: Index, diagnosis: Diagnosis, errors: Sequence[Finding], keys: set[str], rank: int | None
) -> dict[str, DamageError]:
    causes: dict[tuple[str, str | None], Finding] = {}
    for finding in errors:
        for place in (finding.key, finding.file, None):
            causes.setdefault((finding.code, place), finding)
    lost = {}
    for casualty in (*diagnosis.casualties(), *_damaged_copies(index, diagnosis, keys, rank)):
        key, code = casualty.key, casualty.code
        if key in keys and key not in lost:
            places = (key, casualty.file, None)
            cause = next(causes[code, place] for place in places if (code, place) in causes)
            what = cause.message.partition(". ")[0].removesuffix(".")
            named = what if what.startswith(quoted(key)) else f"Cannot read {quoted(key)}: {what}"
            lost[key] = DamageError(f"{named}. {cause.fix}", code)
    return lost


def _damaged_copies(
    index: Index, diagnosis: Diagnosis, keys: set[str], rank: int | None
) -> Iterator[Casualty]:
    """`rank=` asks for that rank's copy, so another's sound one does not make up for it."""
    if rank is None or not diagnosis.damaged.any():
        return
    theirs = diagnosis.damaged & (index.rank == rank)
    for key in keys & {*index.keys}:
        span = index.objects[key] if key in index.objects else index.tensors[key].rows
        for row in (span.start + np.flatnonzero(theirs[span.start : span.stop])).tolist():
            file = index.file_names[index.file[row]]
            yield Casualty(key, None, None, diagnosis.codes[row], file, rank)


def _all_named(options: Options, keys: Sequence[str]) -> bool:
    """Whether no pattern could have matched a key that lost metadata hides."""
    given = [options.keys] if isinstance(options.keys, str) else options.keys
    return isinstance(given, list | tuple | set) and {*given} <= {*keys}


def _blind_spots(index: Index, errors: Sequence[Finding]) -> dict[str, DamageError]:
    listed = index.dialect.self_describing_files and index.metadata_files
    unreadable = {} if listed else index.unreadable_files
    spots = {name: DamageError(str(error), error.code) for name, error in unreadable.items()}
    for finding in errors:
        if finding.code == "rank-metadata-missing":
            spots[finding.file or "__*.metadata"] = _as_error(finding)
    return spots


def _as_error(finding: Finding) -> DamageError:
    return DamageError(f"{finding.message} {finding.fix}", finding.code)


def _damage_elsewhere(errors: Sequence[Finding]) -> Finding:
    codes = some(dict.fromkeys(finding.code for finding in errors))
    return Finding(
        "warning",
        "source-damaged",
        f"The source has {counted(len(errors), 'fault')} that cost this export nothing: {codes}.",
        "Run check() on the source for what they do affect.",
    )


def _bounds(index: Index, sealed: bool, deep: bool) -> Iterator[str]:
    if any(map(names.shard_group, index.file_names)):
        yield "whether the last ranks' shards are here, since they record no global shapes"
    if not sealed:
        yield "whether all of the source's files are from one save (only a seal shows that)"
    elif not deep:
        yield "every byte against the seal, since little was selected (check(deep=True) does that)"
