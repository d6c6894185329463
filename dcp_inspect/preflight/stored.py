"""Whether the bytes that a load asks for are there: coverage, files, and small objects."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from dcp_inspect.check.files import replaced_files
from dcp_inspect.errors import CheckpointError, DamageError
from dcp_inspect.findings import Finding, Severity
from dcp_inspect.formats.index import IN_SAFETENSORS, RAW, UNKNOWN, Index, TensorEntry
from dcp_inspect.geometry.boxes import Box, Boxes, Ints, clip, coverage
from dcp_inspect.keys.optimizer_keys import PARAMETER_LISTS
from dcp_inspect.preflight.codes import CODES
from dcp_inspect.preflight.load import Explained, Load, Wanted
from dcp_inspect.preflight.torch_reader import EXPORT, class_names, unimportable
from dcp_inspect.storage.store import Store
from dcp_inspect.values.objects import ObjectCopy, StoredObject
from dcp_inspect.values.reader import Reader
from dcp_inspect.values.reading import Reading
from dcp_inspect.values.scanning import Unit, scan
from dcp_inspect.wording import counted, printable, quoted, region, some

_OBJECT_BYTES = 2**16
_LIST_BYTES = 2**24
_STOCK_TRANSFORMS = (RAW, "stream.zstd/")
_REPLACED = {
    "lfs-pointer": "is a Git LFS pointer: run `git lfs pull`",
    "item-mismatch": "is from another rank or another save",
}
_CHECK = "Run check() to see what is lost, and restore it from where it was saved."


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
            elif not load.index.dialect.metadata_per_rank and (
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
    local = load.index.dialect.metadata_per_rank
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


def review_files(store: Store, load: Load, keys: Iterable[str]) -> Iterator[Explained]:
    """One finding for each file or encoding that fails, with the keys that fail on this rank."""
    index = load.index
    readable = _STOCK_TRANSFORMS if load.target.reads_zstd else (RAW,)
    replaced = replaced_files(Reader(store, index))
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
        return CODES.finding("no-storage-entry", message, _CHECK, keys[0], severity=severity)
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
        code, message, _CHECK, keys[0], file, None if rank == UNKNOWN else rank, severity=severity
    )


def read_objects(store: Store, load: Load) -> None:
    """Put the small objects that matter into `load`."""
    index = load.index
    chosen = [load.source[k] for k in load.matched if worth_reading(k, load.wanted[k])]
    if any("param_groups" in key for key in load.target.entries):
        chosen += filter(PARAMETER_LISTS.search, index.objects)
    items = [index.items(key)[0] for key in dict.fromkeys(chosen) if key in index.objects]
    small = [
        item
        for item in items
        if item.file_length <= (_LIST_BYTES if PARAMETER_LISTS.search(item.key) else _OBJECT_BYTES)
    ]
    located = Reader(store, index).located
    units = [Unit([StoredObject([ObjectCopy(located(item))])], item.key) for item in small]
    with scan(_decoded, units, "Reading objects", sum(unit.nbytes for unit in units)) as answers:
        for unit, answer in answers:
            if isinstance(answer, DamageError):
                load.damage[unit.detail] = answer
            elif not isinstance(answer, CheckpointError):  # those count as not read
                load.objects[unit.detail] = answer


def _decoded(unit: Unit[StoredObject, str], reading: Reading) -> Any:
    return unit.inputs[0].value(reading)


def worth_reading(key: str, wanted: Wanted) -> bool:
    """Numbers and strings name no class, and flattened param_groups come by the ten thousand."""
    plain = type(wanted.value) in (bool, int, float, str) or "param_groups." in key
    return wanted.shape is None and (wanted.odd_key or not plain)


def review_objects(load: Load, keys: Iterable[str]) -> Iterator[Finding]:
    for key in keys:
        saved, wanted = load.source[key], load.wanted[key]
        if error := load.damage.get(saved):
            yield CODES.finding("object-unreadable", str(error), _CHECK, key)
        elif absent := unimportable(class_names(load.objects.get(saved))):
            message = f"{quoted(key)} holds {some(absent)}, which this Python cannot import."
            fix = "Install or define that. Or leave the key out, and look at it with read(key)."
            yield CODES.finding("module-missing", message, fix, key)
        elif wanted.odd_key:
            yield _odd_key(key, _is_same(wanted.value, load.objects, saved))


def _is_same(value: Any, values: Mapping[str, Any], key: str) -> bool:
    simple = type(value) in (bool, int, float, str, bytes, type(None))
    return simple and key in values and type(values[key]) is type(value) and values[key] == value


def _odd_key(key: str, unchanged: bool) -> Finding:
    effect = "It has the saved value already" if unchanged else "It will keep its present value"
    return CODES.finding(
        "non-string-key",
        f"{quoted(key)} is an object under a dict key that is not a string, so torch stores what "
        f"it loads under a new, string key. {effect}.",
        f"Spell the dict keys in {printable(key, 100)} as strings in the target.",
        key,
        severity="info" if unchanged else "error",
    )
