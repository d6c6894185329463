"""Checks the source of an export, so that a fresh, valid file never hides a known fault.

`contents.py` calls `survey` before any value is copied. The result says which keys are lost, and
what the export's report must pass on.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import replace
from typing import NamedTuple

from dcp_inspect import mention
from dcp_inspect.check import examine
from dcp_inspect.check.diagnosis import Diagnosis
from dcp_inspect.errors import CheckpointError, DamageError, UnsupportedError
from dcp_inspect.export.codes import CODES
from dcp_inspect.export.options import ExportOptions
from dcp_inspect.findings import Aspect, Finding
from dcp_inspect.formats.index import Index
from dcp_inspect.formats.seal_file import is_seal
from dcp_inspect.keys.weights import flat_parameters
from dcp_inspect.values.reader import Reader
from dcp_inspect.wording import counted, quoted, some

_PASSED_ON = (
    *("overwrite-suspected", "steps-disagree", "dtype-stale", "key-unproven"),
    *("seal-corrupt", "seal-too-new", "seal-stale"),
)
# A deep check, as for a salvage, reads all of the checkpoint, whatever is selected.
_CHEAP_BYTES, _WORTHWHILE_SHARE = 10**9, 0.1


class SourceHealth(NamedTuple):
    """What a check of the source found, before any value is copied."""

    lost: Mapping[str, CheckpointError]  # by key
    blind_spots: Mapping[str, DamageError]  # by file: lost metadata, whose keys are unknown
    findings: Sequence[Finding]
    checked: Sequence[Aspect]
    not_checked: Sequence[Aspect]


def survey(
    reader: Reader, options: ExportOptions, keys: Sequence[str], executor: Executor | None
) -> SourceHealth:
    diagnosis, deep, is_bound = _checked(reader, options, keys, executor)
    findings = diagnosis.outcome.findings
    errors = []
    for finding in findings:
        # Code is no damage, and the writers look into the objects that they carry over.
        if finding.severity == "error" and finding.code != "load-runs-code":
            errors.append(finding)
    _require_trusted_metadata(reader.index, errors)

    unreadable = diagnosis.lost_keys(options.rank)
    lost: dict[str, CheckpointError] = {key: unreadable[key] for key in keys if key in unreadable}
    all_named = _all_named(options, keys)
    blind_spots = {} if all_named else _blind_spots(reader.index, errors)
    notes = _passed_on(findings)
    if errors and not lost and not blind_spots:
        notes.append(_damage_elsewhere(errors))

    flat_keys = flat_parameters(key for key in keys if key in reader.index.tensors)
    if flat_keys:
        notes += [finding for finding in findings if finding.code == "flat-parameters"]
    if options.output_format != "dcp" and not all_named:
        lost = {key: _no_weight(key) for key in flat_keys} | lost

    checked = [aspect for aspect in diagnosis.checked if aspect.id == "seal"]
    if checked and is_bound and not deep:
        checked = [Aspect("seal", "every item that was read, against the seal")]
    not_checked = _not_checked(diagnosis.not_checked, bool(checked), deep or is_bound)
    return SourceHealth(lost, blind_spots, notes, checked, list(not_checked))


def _checked(
    reader: Reader, options: ExportOptions, keys: Sequence[str], executor: Executor | None
) -> tuple[Diagnosis, bool, bool]:
    """With whether the check was deep, and whether a seal binds the export's own reads."""
    listings = (store.list() for store in reader.stores())
    has_seal = any(listing and any(map(is_seal, listing.files)) for listing in listings)
    is_bound = has_seal and reader.is_bound_by_seals()  # not if the seal is newer than the handle
    may_read_all = _is_worth_reading_all(reader.index, keys)
    deep = may_read_all and (options.salvage or (has_seal and not is_bound))
    diagnosis = examine(reader, deep, executor)
    codes = {finding.code for finding in diagnosis.outcome.findings}
    if may_read_all and not deep and "seal-mismatch" in codes:
        deep = True  # a quick check blames a whole file, of which the chosen items may be sound
        diagnosis = examine(reader, deep, executor)
    return diagnosis, deep, is_bound


def _passed_on(findings: Sequence[Finding]) -> list[Finding]:
    notes = []
    for finding in findings:
        if finding.code == "recovered":
            notes.append(replace(finding, fix=""))  # the cure is this very export
        elif finding.code in _PASSED_ON:
            notes.append(finding)
    return notes


def _no_weight(key: str) -> UnsupportedError:
    return UnsupportedError(
        f"{quoted(key)} is one of FSDP1's flat parameters (LOCAL_STATE_DICT): all parameters of a "
        "wrapped unit in a row, without their names or shapes. No model would load it as a "
        "weight. Load the checkpoint in the job that wrote it, and save "
        "get_model_state_dict(model). To copy it as it is, use "
        f"{mention.option('format', 'dcp')}, or list the keys in full."
    )


def _is_worth_reading_all(index: Index, keys: Sequence[str]) -> bool:
    selected = sum(index.tensors[key].nbytes for key in keys if key in index.tensors)
    total = sum(tensor.nbytes for tensor in index.tensors.values())
    return total <= _CHEAP_BYTES or selected >= _WORTHWHILE_SHARE * total


def _require_trusted_metadata(index: Index, errors: Sequence[Finding]) -> None:
    """If it describes other files, even a salvage could put sound bytes under the wrong key."""
    for finding in errors:
        is_used = (
            finding.file in index.metadata_files and finding.file not in index.unreadable_files
        )
        # A garbled one still locates every item, and the keys that it costs are among the lost.
        if (is_used and finding.code != "metadata-garbled") or finding.code == "index-stale":
            raise _as_error(finding)


def _all_named(options: ExportOptions, keys: Sequence[str]) -> bool:
    """Whether no pattern could have matched a key that lost metadata hides."""
    given = [options.keys] if isinstance(options.keys, str) else options.keys
    return isinstance(given, list | tuple | set) and {*given} <= {*keys}


def _blind_spots(index: Index, errors: Sequence[Finding]) -> dict[str, DamageError]:
    spots = {}
    for name in index.dialect.files_with_unknown_keys(index):
        error = index.unreadable_files[name]
        spots[name] = DamageError(str(error), error.code)
    for finding in errors:
        if finding.code == "rank-metadata-missing":
            spots[finding.file or "__*.metadata"] = _as_error(finding)
    return spots


def _as_error(finding: Finding) -> DamageError:
    return DamageError(f"{finding.message} {finding.fix}", finding.code)


def _damage_elsewhere(errors: Sequence[Finding]) -> Finding:
    codes = some(dict.fromkeys(finding.code for finding in errors))
    return CODES.finding(
        "source-damaged",
        f"The source has {counted(len(errors), 'fault')} that cost this export nothing: {codes}.",
        f"Run {mention.call('check')} on the source for what they do affect.",
    )


def _not_checked(
    not_checked: Sequence[Aspect], sealed: bool, bytes_compared: bool
) -> Iterator[Aspect]:
    yield from (aspect for aspect in not_checked if aspect.id == "last-shards")
    if not sealed:
        text = "whether all of the source's files are from one save (only a seal shows that)"
        yield Aspect("one-save", text)
    elif not bytes_compared:
        text = (
            "every byte against the seal, since little was selected "
            f"({mention.call('check', deep=True)} does that)"
        )
        yield Aspect("sealed-bytes", text)
