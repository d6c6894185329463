"""Whether torch's reader can get at the bytes that a load asks for. For `matched.py`."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dcp_inspect.check import examine
from dcp_inspect.check.listing.files import replaced_files
from dcp_inspect.findings import Finding, Severity
from dcp_inspect.formats import seal_file
from dcp_inspect.formats.index import IN_SAFETENSORS, RAW, UNKNOWN, Index
from dcp_inspect.geometry.boxes import Box, Boxes, Ints, clip
from dcp_inspect.preflight.codes import CODES
from dcp_inspect.preflight.load import EXPORT, RESTORE, Explained, Load, explained
from dcp_inspect.values.reader import Reader
from dcp_inspect.wording import counted, quoted, some

_STOCK_TRANSFORMS = (RAW, "stream.zstd/")
_REPLACED = {
    "lfs-pointer": "is a Git LFS pointer: run `git lfs pull`",
    "item-mismatch": "is from another rank or another save",
}


class _Affected(NamedTuple):
    """The keys that fail for one cause: on this rank if there are any, and otherwise elsewhere."""

    keys: list[str]
    is_here: bool

    @property
    def severity(self) -> Severity:
        return "error" if self.is_here else "warning"

    def effect(self, outcome: str = "raises") -> str:
        where = "" if self.is_here else " on other ranks"
        return f"The load {outcome}{where} for {some(self.keys, 3)}."

    def explained_by(self, finding: Finding) -> Explained:
        return Explained(finding, self.keys if self.is_here else [])


def review_files(load: Load, keys: Sequence[str]) -> Iterator[Explained]:
    """One finding for each file or encoding that fails, with the keys that fail on this rank."""
    index = load.index
    replaced = replaced_files(load.reader)
    is_replaced = [name in replaced for name in index.file_names]
    # The extra entry is for the rows whose file is UNKNOWN, which is -1.
    lost = index.lost_rows() | np.array([*is_replaced, False])[index.file]
    for file, affected in _by_cause(load, keys, lost, index.file).items():
        yield affected.explained_by(_lost_file(index, file, affected, replaced))

    readable = _STOCK_TRANSFORMS if load.target.reads_zstd else (RAW,)
    is_foreign = []
    for transforms in index.transform_sets:
        is_foreign.append(not all(name.startswith(readable) for name in transforms))
    foreign = np.array(is_foreign, bool)[index.transform] & ~lost
    for number, affected in _by_cause(load, keys, foreign, index.transform).items():
        yield affected.explained_by(_foreign_encoding(index.transform_sets[number], affected))


def _by_cause(
    load: Load, keys: Sequence[str], failing: NDArray[np.bool_], causes: Ints
) -> dict[int, _Affected]:
    """`failing` and `causes` have an entry for each row of the index."""
    if not failing.any():
        return {}
    here: dict[int, list[str]] = defaultdict(list)
    anywhere: dict[int, list[str]] = defaultdict(list)
    for key in keys:
        tensor = load.tensor(key)
        all_rows = _rows(load, key, Boxes.whole(tensor.shape) if tensor else ())
        for cause in np.unique(causes[all_rows[failing[all_rows]]]).tolist():
            anywhere[cause].append(key)
        rows = _rows(load, key, load.wanted[key].chunks)
        for cause in np.unique(causes[rows[failing[rows]]]).tolist():
            here[cause].append(key)
    affected = {}
    for cause in sorted(anywhere):
        affected[cause] = _Affected(here[cause] or anywhere[cause], bool(here[cause]))
    return affected


def _rows(load: Load, key: str, boxes: Iterable[Box]) -> Ints:
    """The stored items that are read for these parts of a tensor, or for an object."""
    tensor = load.tensor(key)
    if tensor is None:
        return np.array(load.index.objects[load.source[key]])
    chunks = [clip(tensor.chunks, *box)[0] for box in boxes]
    rows: Ints = np.concatenate([np.empty(0, np.int64), *chunks])
    return rows + tensor.first_row


def _foreign_encoding(transforms: tuple[str, ...], affected: _Affected) -> Finding:
    if IN_SAFETENSORS in transforms:
        what = "SerializationFormat.SAFETENSORS, which torch cannot read back"
    else:
        what = f"the extension {some(transforms)}, which torch's reader does not have"
    message = f"This checkpoint is stored with {what}. {affected.effect()}"
    key = affected.keys[0]
    return CODES.finding("format-unloadable", message, EXPORT, key, severity=affected.severity)


def _lost_file(
    index: Index, file: int, affected: _Affected, replaced: Mapping[str, str]
) -> Finding:
    key, severity, effect = affected.keys[0], affected.severity, affected.effect()
    if file == UNKNOWN:
        message = f"The metadata lists chunks, but not where they are stored. {effect}"
        return CODES.finding("no-storage-entry", message, RESTORE, key, severity=severity)
    name, writer = index.file_names[file], index.file_ranks.item(file)
    if name in replaced:
        code, state = replaced[name], _REPLACED[replaced[name]]
        effect = affected.effect("raises or gives wrong values")
    elif name in index.listing:
        code = "file-truncated"
        state = f"ends too early, after {counted(index.listing[name].size, 'byte')}"
    else:
        code, state = "file-missing", "is missing"
    rank = None if writer == UNKNOWN else writer
    message = f"{quoted(name)} {state}. {effect}"
    return CODES.finding(code, message, RESTORE, key, name, rank, severity=severity)


def review_seal(load: Load, keys: Sequence[str]) -> Iterator[Explained]:
    """torch knows nothing of a seal, and would load a file of another step without a word."""
    if seal_file.NAME not in load.index.listing:
        return
    is_whole = load.everything is load.index
    reader = load.reader if is_whole else Reader(load.reader.store, load.everything)
    lost = examine(reader).lost_keys(None if is_whole else load.target.rank)
    errors = {key: lost[load.source[key]] for key in keys if load.source[key] in lost}
    changed = [key for key, error in errors.items() if error.code == "seal-mismatch"]
    if changed:
        message = (
            f"The load would give {some(changed, 3)} other values than were sealed, and torch "
            f"would not say so. {errors[changed[0]]}"
        )
        yield explained("seal-mismatch", message, RESTORE, changed)
