"""Is each item that was found the one that its place held in the older step?"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, field
from itertools import groupby
from math import asinh, log, prod
from typing import Any, NamedTuple

import numpy as np

from dcp_inspect.check.examination import Examination, Mask
from dcp_inspect.check.recovery.closeness import (
    PATTERN_ELEMENTS,
    TELLING_ELEMENTS,
    Items,
    Samples,
    placing,
)
from dcp_inspect.compare.numbers import NUMERIC, decode
from dcp_inspect.errors import DamageError, UnsupportedError, UsageError
from dcp_inspect.formats.index_builder import Malformed, Pool
from dcp_inspect.formats.pickle.unpickle import BadPickle, loads
from dcp_inspect.formats.torchzip.archive import Archive
from dcp_inspect.formats.torchzip.tensor_spec import tensor_spec
from dcp_inspect.geometry.boxes import Ints
from dcp_inspect.geometry.selection import Selection
from dcp_inspect.storage.store import Store
from dcp_inspect.values.objects import ObjectCopy, verified_fingerprint
from dcp_inspect.values.reading import Reading, StoredItem
from dcp_inspect.values.scanning import Unit, answered, scan
from dcp_inspect.values.stored import Shard
from dcp_inspect.wording import quoted, shape_text

# Among more items of one shape than this, each is compared with those of its rank and of its key.
_CROWD = 4096
_SAMPLED, _SAMPLED_IN_A_CROWD = 1024, 256
_OBJECT_TYPES = (type(None), bool, int, float, str, dict)
_PICKLE_BYTES, _TELLING_PICKLE_BYTES = 2**16, 64


@dataclass
class Evidence:
    unproven: Mask  # by row
    moved: dict[int, int] = field(default_factory=dict)  # rows, with those whose values they hold
    rivals: int = 0  # items that share their shape with another
    proven: int = 0
    large: int = 0  # rivals that are large enough to be recognised
    large_proven: int = 0
    has_moved_tensors: bool = False

    @property
    def is_order_in_doubt(self) -> bool:
        """Weights are recognised after many steps, and noisy moments are not."""
        return self.has_moved_tensors or 4 * self.large_proven < self.large


class _Sample(NamedTuple):
    kind: str  # a dtype, "an object", what else is there, or empty for a damaged item
    values: Samples | None = None  # None if the item cannot be read
    contents: Hashable = None
    small_type: str = ""  # of an item that is too small to be recognised


class _Probe(NamedTuple):
    """An item to take a sample of."""

    stored: StoredItem
    numel: int

    @property
    def nbytes(self) -> int:
        return self.stored.item.file_length

    def stored_items(self) -> Iterator[StoredItem]:
        yield self.stored


def weigh(
    now: Examination, before: Examination, found: Ints, executor: Executor | None
) -> Evidence:
    """Raises unless kinds, shapes and dtypes line up. `found` are the rows that `now` has."""
    groups: dict[Hashable, list[int]] = {}
    for row in np.flatnonzero(~before.in_blob).tolist():
        item = before.item(row)
        groups.setdefault((item.dtype, item.sizes), []).append(row)
    present = set(found.tolist())

    def units() -> Iterator[Unit[_Probe, tuple[int, int]]]:
        for number, rows in enumerate(rows for rows in groups.values() if present & {*rows}):
            numel = _SAMPLED if len(rows) <= _CROWD else _SAMPLED_IN_A_CROWD
            for row in rows:
                sides = (before, now) if row in present else (before,)
                probes = [_Probe(exam.reader.located(exam.item(row)), numel) for exam in sides]
                yield Unit(probes, (number, row))

    evidence = Evidence(np.zeros(len(now.index.file), bool))
    total = int(before.index.file_length.sum() + now.index.file_length[found].sum())
    with scan(_sample_all, units(), "Recovering", total, executor, verify=False) as answers:
        for _, group in groupby(answers, lambda answer: answer[0].detail[0]):
            samples = {unit.detail[1]: answered(answer) for unit, answer in group}
            for row in present.intersection(samples):
                _require_same_kind(now, before, row, *samples[row])
            if len(samples) > 1 and not before.is_empty[next(iter(samples))]:
                _weigh_group(evidence, before, samples)
    return evidence


def mismatch(store: Store, like: Store, cause: str) -> UsageError:
    return UsageError(
        f"{store.quoted()} does not line up with {like.quoted()}: {cause}. Their keys, shapes, "
        "ranks or writers differ, so bytes could land under the wrong keys. Give `like` a save of "
        "the same job."
    )


def _require_same_kind(
    now: Examination, before: Examination, row: int, old: _Sample, new: _Sample
) -> None:
    item = now.item(row)
    is_as_before = new.values is not None and new.kind == old.kind
    if new.kind not in ("", item.dtype or "an object") and not is_as_before:
        expected = f"{item.dtype} {shape_text(item.sizes)}" if item.dtype else "an object"
        place = f"in the place of {quoted(item.key)} ({expected})"
        raise mismatch(now.store, before.store, f"{place}, {quoted(item.file)} has {new.kind}")


def _weigh_group(
    evidence: Evidence, before: Examination, samples: Mapping[int, Sequence[_Sample]]
) -> None:
    """Each row has the sample of its predecessor and, if it was found, its own."""
    old = {row: s for row, (s, *_) in samples.items() if s.values is not None}
    new = {row: s for row, (_, *own) in samples.items() for s in own if s.values is not None}
    evidence.unproven[[row for row in new if row not in old]] = True
    parts: dict[Hashable, list[int]] = {}
    for row in old:
        for part in (before.index.rank.item(row), before.key(row)) if len(old) > _CROWD else [None]:
            parts.setdefault(part, []).append(row)
    contents: Pool[Hashable] = Pool()
    for rows in parts.values():
        if not (here := [row for row in rows if row in new]):
            continue
        places = here + [row for row in rows if row not in new]
        result = placing(
            _items([new[row] for row in here]),
            _items([old[row] for row in places]),
            np.array([contents[new[row].contents or row] for row in here]),
        )
        evidence.unproven[here] |= ~result.proven
        moves = zip(here, result.belongs_at.tolist(), strict=True)
        evidence.moved |= {row: places[place] for row, place in moves if place >= 0}
        is_tensor = before.item(here[0]).dtype is not None
        evidence.has_moved_tensors |= is_tensor and bool((result.belongs_at >= 0).any())
    proven = len(new) - int(evidence.unproven[list(new)].sum())
    evidence.rivals += len(new)
    evidence.proven += proven
    if any(s.values is not None and len(s.values) >= PATTERN_ELEMENTS for s in new.values()):
        evidence.large += len(new)
        evidence.large_proven += proven


def _items(samples: Sequence[_Sample]) -> Items:
    return Items(np.array([s.values for s in samples]), np.array([s.small_type for s in samples]))


def _sample_all(unit: Unit[_Probe, Any], reading: Reading) -> Sequence[_Sample]:
    samples = []
    for stored, numel in unit.inputs:
        try:
            is_tensor = stored.item.dtype is not None
            samples.append(
                _of_tensor(stored, numel, reading) if is_tensor else _of_object(stored, reading)
            )
        except (DamageError, UnsupportedError) as error:
            # A damaged item keeps its place, and whoever reads it is told.
            is_another = isinstance(error, DamageError) and error.code == "item-mismatch"
            samples.append(_Sample(f"something else ({error.reason})" if is_another else ""))
    return samples


def _of_tensor(stored: StoredItem, numel: int, reading: Reading) -> _Sample:
    """Evenly spaced elements, about as many along each dimension."""
    sizes, counts = stored.item.sizes, list(stored.item.sizes)
    while prod(counts) > numel:
        counts[counts.index(max(counts))] = (max(counts) + 1) // 2
    steps = tuple(max(1, size // max(1, n)) for size, n in zip(sizes, counts, strict=True))
    shard = Shard.of(stored, Selection((0,) * len(sizes), tuple(counts), steps))
    chunk = reading.kept(shard, "chunk", lambda: reading.chunk(stored, False))
    raw = shard.read(shard.whole, reading).reshape(-1)
    numbers = decode(raw, shard.dtype) if shard.dtype in NUMERIC else raw
    values = np.nan_to_num(numbers.real.astype(np.float64), posinf=0, neginf=0).clip(-1e100, 1e100)
    is_known = chunk.crc is not None or shard.is_whole
    contents = (chunk.crc, raw.tobytes()) if is_known else None
    is_small = len(values) < TELLING_ELEMENTS or (values == values[0]).all()
    return _Sample(chunk.spec.dtype, values, contents, "tensor" if is_small else "")


def _of_object(stored: StoredItem, reading: Reading) -> _Sample:
    """Its type; then a number's order of magnitude, or the length and byte pairs of its pickle."""
    source = ObjectCopy(stored).opened(reading)
    contents, archive = verified_fingerprint(source, reading), Archive(source)
    record = archive.record(b"data.pkl")
    pickled = bytes(source.read(archive.start(record), min(record.length, _PICKLE_BYTES)))
    try:
        value: Any = loads(pickled) if record.length <= _PICKLE_BYTES else pickled
        kind = "a tensor" if tensor_spec(value) else "an object"
    except (BadPickle, Malformed, UnsupportedError):
        value, kind = pickled, "an object"
    features = np.zeros(PATTERN_ELEMENTS - 1)
    features[:6] = [20 * (type(value) is known) for known in _OBJECT_TYPES]
    if type(value) in (int, float) and abs(value) < 1e100:
        features[6] = asinh(value if type(value) is int else value * 1e12)
    else:
        codes, bins = np.frombuffer(pickled, np.uint8).astype(int), len(features) - 8
        pairs = np.bincount((codes[:-1] * 257 + codes[1:]) % bins, minlength=bins)
        features[7], features[8:] = log(1 + record.length), np.sqrt(pairs / max(1, pairs.sum()))
    small_type = type(value).__name__ if record.length < _TELLING_PICKLE_BYTES else ""
    return _Sample(kind, features, contents, small_type)
