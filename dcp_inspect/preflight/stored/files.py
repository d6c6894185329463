"""Whether the bytes that a load asks for are there: coverage and files."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from dcp_inspect.check.listing.files import replaced_files
from dcp_inspect.findings import Finding, Severity
from dcp_inspect.formats.index import IN_SAFETENSORS, RAW, UNKNOWN, Index, TensorEntry
from dcp_inspect.geometry.boxes import Box, Boxes, Ints, clip, coverage
from dcp_inspect.preflight.codes import CODES
from dcp_inspect.preflight.load import EXPORT, RESTORE, Explained, Load
from dcp_inspect.wording import counted, quoted, region, some

_STOCK_TRANSFORMS = (RAW, "stream.zstd/")
_REPLACED = {
    "lfs-pointer": "is a Git LFS pointer: run `git lfs pull`",
    "item-mismatch": "is from another rank or another save",
}


def review_coverage(load: Load, keys: Iterable[str]) -> Iterator[Finding]:
    """A hole in this rank's part is an error. One elsewhere is for the rank that holds it."""
    known: dict[object, list[Box]] = {}

    def holes(tensor: TensorEntry, boxes: tuple[Box, ...]) -> list[Box]:
        layout = (
            tensor.chunks.offsets.tobytes(),
            tensor.chunks.sizes.tobytes(),
            len(tensor.chunks),
        )
        if (layout, boxes) not in known:
            known[layout, boxes] = [
                gap for box in boxes for gap in coverage(tensor.chunks, *box)[0]
            ]
        return known[layout, boxes]

    for key in keys:
        if tensor := load.tensor(key):
            if own := holes(tensor, load.wanted[key].boxes):
                yield _unfilled(load, key, own, "error")
            elif not load.index.dialect.rank_metadata(load.target.rank) and (
                others := holes(tensor, (((0,) * len(tensor.shape), tensor.shape),))
            ):
                yield _unfilled(load, key, others, "warning")


def _unfilled(load: Load, key: str, holes: list[Box], severity: Severity) -> Finding:
    regions = ", ".join(region(*hole) for hole in holes[:5])
    regions += f" and {len(holes) - 5:,} more regions" if len(holes) > 5 else ""
    effect = (
        "torch will silently leave that part of the target unfilled"
        if severity == "error"
        else "This rank's part is whole, but a rank that holds that part is silently left without"
    )
    local = load.index.dialect.rank_metadata(load.target.rank) is not None
    return CODES.finding(
        "region-unfilled",
        f"No stored chunk{' of this rank' if local else ''} covers {regions} of {quoted(key)}. "
        f"{effect}.",
        EXPORT
        if local
        else "The save left it out, as no_dist=True does with a DTensor. Save again.",
        key,
        rank=load.target.rank if load.target.world_size and severity == "error" else None,
        severity=severity,
    )


def review_files(load: Load, keys: Iterable[str]) -> Iterator[Explained]:
    """One finding for each file or encoding that fails, with the keys that fail on this rank."""
    index = load.index
    readable = _STOCK_TRANSFORMS if load.target.reads_zstd else (RAW,)
    replaced = replaced_files(load.reader)
    lost = index.lost_rows()
    lost |= np.array([*(name in replaced for name in index.file_names), False])[index.file]
    foreign = [not all(t.startswith(readable) for t in ts) for ts in index.transform_sets]
    failing = lost | np.array(foreign, bool)[index.transform]
    # A cause is a file, or a set of transforms counted downwards from below UNKNOWN.
    cause = np.where(lost, index.file, UNKNOWN - 1 - index.transform)
    here: dict[int, list[str]] = defaultdict(list)
    anywhere: dict[int, list[str]] = defaultdict(list)
    for key in keys if failing.any() else ():
        for users, rows in zip((here, anywhere), _rows(load, key), strict=True):
            for number in np.unique(cause[rows[failing[rows]]]).tolist():
                users[number].append(key)
    for number, affected in sorted(anywhere.items()):
        own = here[number]
        yield Explained(_failing(index, number, own or affected, bool(own), replaced), own)


def _rows(load: Load, key: str) -> tuple[Ints, Ints]:
    """The stored items that this rank reads for a key, and those that any rank does."""
    tensor = load.tensor(key)
    if tensor is None:
        rows = np.array(load.index.objects[load.source[key]])
        return rows, rows
    own, every = (
        np.concatenate([np.empty(0, np.int64), *(clip(tensor.chunks, *box)[0] for box in boxes)])
        for boxes in (load.wanted[key].boxes, Boxes.whole(tensor.shape))
    )
    return own + tensor.first_row, every + tensor.first_row


def _failing(
    index: Index, cause: int, keys: list[str], here: bool, replaced: Mapping[str, str]
) -> Finding:
    severity: Severity = "error" if here else "warning"
    effect = f"The load raises {'' if here else 'on other ranks '}for {some(keys, 3)}."
    if cause < UNKNOWN:
        transforms = index.transform_sets[UNKNOWN - 1 - cause]
        what = (
            "SerializationFormat.SAFETENSORS, which torch cannot read back"
            if IN_SAFETENSORS in transforms
            else f"the extension {some(transforms)}, which torch's reader does not have"
        )
        message = f"This checkpoint is stored with {what}. {effect}"
        return CODES.finding("format-unloadable", message, EXPORT, keys[0], severity=severity)
    if cause == UNKNOWN:
        message = f"The metadata lists chunks, but not where they are stored. {effect}"
        return CODES.finding("no-storage-entry", message, RESTORE, keys[0], severity=severity)
    file, rank = index.file_names[cause], index.file_ranks.item(cause)
    code, state = "file-missing", "is missing"
    if file in replaced:
        code, state = replaced[file], _REPLACED[replaced[file]]
        effect = effect.replace("raises", "raises or gives wrong values")
    elif file in index.listing:
        code, state = (
            "file-truncated",
            f"ends too early, after {counted(index.listing[file].size, 'byte')}",
        )
    message = f"{quoted(file)} {state}. {effect}"
    return CODES.finding(
        code, message, RESTORE, keys[0], file, None if rank == UNKNOWN else rank, severity=severity
    )
