"""A few numbers that stand for an item in a comparison. `evidence` runs this on the executor."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from math import asinh, log, prod
from typing import Any, NamedTuple

import numpy as np

from dcp_inspect.check.recovery.closeness import RANKED_ELEMENTS, Samples
from dcp_inspect.compare.numbers import NUMERIC, decode
from dcp_inspect.errors import DamageError, UnsupportedError
from dcp_inspect.formats.index_builder import Malformed
from dcp_inspect.formats.pickle.placeholder import Placeholder
from dcp_inspect.formats.pickle.unpickle import BadPickle, loads
from dcp_inspect.formats.torchzip.archive import Archive
from dcp_inspect.formats.torchzip.tensor_spec import tensor_spec
from dcp_inspect.geometry.selection import Selection
from dcp_inspect.values.objects import ObjectCopy, verified_fingerprint
from dcp_inspect.values.reading import Reading, StoredItem
from dcp_inspect.values.scanning import Unit
from dcp_inspect.values.stored import Shard

OBJECT = "an object"
CONSTANT, FLOATS, INTEGERS = "one number", "floats", "integers"
"""The forms of a tensor. That of an object is the name of its type."""

_OBJECT_TYPES = (type(None), bool, int, float, str, dict)
_PICKLE_BYTES = 2**16
# A shorter pickle may equal another key's by chance, as two counters do.
_LONG_PICKLE_BYTES = 64
_LARGEST = 1e100


class Sample(NamedTuple):
    kind: str  # a dtype, OBJECT, what else is there, or empty for a damaged item
    values: Samples | None = None  # None if the item cannot be read
    contents: Hashable = None  # equal for items with equal bytes, and None if that is not known
    form: str = ""
    number: float | None = None  # of an item that is one number, however often repeated
    is_long_object: bool = False


class Probe(NamedTuple):
    """An item to take a sample of, as the input of a scan."""

    stored: StoredItem
    numel: int

    @property
    def nbytes(self) -> int:
        return self.stored.item.file_length

    def stored_items(self) -> Iterator[StoredItem]:
        yield self.stored


def take_samples(unit: Unit[Probe, Any], reading: Reading) -> Sequence[Sample]:
    return [_sample(probe, reading) for probe in unit.inputs]


def _sample(probe: Probe, reading: Reading) -> Sample:
    try:
        if probe.stored.item.dtype is None:
            return _of_object(probe.stored, reading)
        return _of_tensor(probe.stored, probe.numel, reading)
    except (DamageError, UnsupportedError) as error:
        if isinstance(error, DamageError) and error.code == "item-mismatch":
            return Sample(f"something else ({error.reason})")
        # A damaged item keeps its place, and whoever reads it is told.
        return Sample("")


def _of_tensor(stored: StoredItem, numel: int, reading: Reading) -> Sample:
    shard = Shard.of(stored, _evenly_spaced(stored.item.sizes, numel))
    chunk = reading.kept(shard, "chunk", lambda: reading.chunk(stored, False))
    raw = shard.read(shard.whole, reading).reshape(-1)
    numbers = decode(raw, shard.dtype) if shard.dtype in NUMERIC else raw
    finite = np.nan_to_num(numbers.real.astype(np.float64), posinf=0, neginf=0)
    values = finite.clip(-_LARGEST, _LARGEST)
    contents = None
    if chunk.crc is not None or shard.is_whole:
        contents = (chunk.crc, raw.tobytes())
    if len(values) and (values == values[0]).all():
        return Sample(chunk.spec.dtype, values, contents, CONSTANT, values.item(0))
    form = INTEGERS if "int" in shard.dtype else FLOATS
    return Sample(chunk.spec.dtype, values, contents, form)


def _evenly_spaced(sizes: tuple[int, ...], numel: int) -> Selection:
    """At most `numel` elements, about as many along each dimension."""
    counts = list(sizes)
    while prod(counts) > numel:
        longest = counts.index(max(counts))
        counts[longest] = (counts[longest] + 1) // 2
    steps = [max(1, size // max(1, count)) for size, count in zip(sizes, counts, strict=True)]
    return Selection((0,) * len(sizes), tuple(counts), tuple(steps))


def _of_object(stored: StoredItem, reading: Reading) -> Sample:
    source = ObjectCopy(stored).opened(reading)
    contents = verified_fingerprint(source, reading)
    archive = Archive(source)
    record = archive.record(b"data.pkl")
    pickled = bytes(source.read(archive.start(record), min(record.length, _PICKLE_BYTES)))
    try:
        value: Any = loads(pickled) if record.length <= _PICKLE_BYTES else pickled
        kind = "a tensor" if tensor_spec(value) else OBJECT
    except (BadPickle, Malformed, UnsupportedError):
        value, kind = pickled, OBJECT
    is_number = type(value) in (int, float) and abs(value) < _LARGEST
    is_long = record.length >= _LONG_PICKLE_BYTES

    # These stand in for values: its type, then a number's magnitude or a pickle's length and bytes.
    features = np.zeros(RANKED_ELEMENTS - 1)
    if type(value) in _OBJECT_TYPES:
        features[_OBJECT_TYPES.index(type(value))] = 20
    if is_number:
        features[6] = asinh(value if type(value) is int else value * 1e12)
    else:
        features[7] = log(1 + record.length)
        features[8:] = _byte_pairs(pickled, len(features) - 8)
    form = value.class_name if isinstance(value, Placeholder) else type(value).__name__
    if is_long:
        form = f"long {form}"
    return Sample(kind, features, contents, form, value if is_number else None, is_long)


def _byte_pairs(data: bytes, bins: int) -> Samples:
    """A histogram of adjacent bytes, as a vector of length 1."""
    codes = np.frombuffer(data, np.uint8).astype(int)
    pairs = np.bincount((codes[:-1] * 257 + codes[1:]) % bins, minlength=bins)
    histogram: Samples = np.sqrt(pairs / max(1, pairs.sum()))
    return histogram
