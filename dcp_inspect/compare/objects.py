"""Compare the items that are no tensors, by their structure and not by their pickles.

`diff` runs `compare_objects` in a scan. `differences` compares two values that are decoded already.
"""

from __future__ import annotations

import io
import reprlib
import sys
from collections import deque
from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from dcp_inspect.compare import copies, numbers
from dcp_inspect.compare.delta import NO_DELTA, Tolerance, compare_numbers, compare_piece
from dcp_inspect.formats.item_bytes import ItemBytes
from dcp_inspect.formats.pickle.placeholder import Placeholder
from dcp_inspect.formats.torchzip.tensor_spec import Raw, raw_dtype
from dcp_inspect.storage.store import BLOCK_BYTES
from dcp_inspect.values.objects import StoredObject
from dcp_inspect.values.reading import Reading
from dcp_inspect.values.scanning import Unit
from dcp_inspect.wording import counted, printable, shape_text

_SHOWN = 3
_brief = reprlib.Repr()
_brief.maxother = _brief.maxstring = 60

Pairs = list[tuple[str, Any, Any]]


class _Absent:
    def __repr__(self) -> str:
        return "nothing"


_ABSENT = _Absent()


def compare_objects(unit: Unit[StoredObject, Tolerance], reading: Reading) -> str | None:
    """What differs, or None if they are equal."""
    turns = copies.turns(unit.inputs, reading)
    a_has_most_copies = len({a for a, _ in turns}) == len(turns)
    with numbers.arithmetic():
        for a, b in turns:
            change = _change(a, b, unit.detail, reading)
            if change and len(turns) == 1:
                return change
            if change:
                rank = (a if a_has_most_copies else b).copies[0].stored.item.rank
                return f"In the copy of rank {rank}: {change}"
    return None


def _change(a: StoredObject, b: StoredObject, tolerance: Tolerance, reading: Reading) -> str | None:
    if _same_bytes(a.verified_bytes(reading), b.verified_bytes(reading)):
        return None
    changes = differences(a.value(reading), b.value(reading), tolerance)
    shown = list(islice(changes, _SHOWN))
    rest = sum(1 for _ in changes)
    if rest:
        shown.append(f"and {rest:,} more")
    return "; ".join(shown) or None


def _same_bytes(a: ItemBytes, b: ItemBytes) -> bool:
    if a.length != b.length:
        return False
    for start in range(0, a.length, BLOCK_BYTES):
        length = min(BLOCK_BYTES, a.length - start)
        if bytes(a.read(start, length)) != bytes(b.read(start, length)):
            return False
    return True


def differences(a: Any, b: Any, tolerance: Tolerance) -> Iterator[str]:
    """Each place where two decoded values differ, as "['lr']: 0.1 → 0.2"."""
    pending: Pairs = [("", a, b)]
    # The values are kept, so that their ids stay theirs. This also ends cycles.
    seen: dict[tuple[int, int], tuple[Any, Any]] = {}
    while pending:
        path, a, b = pending.pop()
        if (id(a), id(b)) in seen:
            continue
        children = _children(a, b)
        if children is not None:
            seen[id(a), id(b)] = a, b
            pending += [(path + step, x, y) for step, x, y in reversed(children) if x is not y]
            continue
        change = _leaf_change(a, b, tolerance)
        if change:
            yield printable(f"{path}: {change}" if path else change, 300)


def _children(a: Any, b: Any) -> Pairs | None:
    """The parts to compare next, or None unless both are containers of one kind."""
    if isinstance(a, dict) and isinstance(b, dict):
        names = [*a, *(name for name in b if name not in a)]
        return [(f"[{_brief.repr(n)}]", a.get(n, _ABSENT), b.get(n, _ABSENT)) for n in names]
    if any(isinstance(a, kind) and isinstance(b, kind) for kind in (list, tuple, deque)):
        pairs = enumerate(zip(a, b, strict=True))
        return [(f"[{at}]", x, y) for at, (x, y) in pairs] if len(a) == len(b) else None
    if type(a) is type(b) is Placeholder and a.class_name == b.class_name:
        return [
            (".call_args", a.call_args, b.call_args),
            ("", a.saved_state, b.saved_state),
            ("", a.contents, b.contents),
        ]
    return None


def _leaf_change(a: Any, b: Any, tolerance: Tolerance) -> str | None:
    arrays = _as_array(a), _as_array(b)
    if arrays[0] and arrays[1] and type(a) is type(b):
        return _array_change(arrays[0], arrays[1], tolerance)
    if isinstance(a, io.BytesIO) and isinstance(b, io.BytesIO):
        a, b = a.getvalue(), b.getvalue()
    if not any(arrays) and _same_leaf(a, b, tolerance):
        return None
    texts = _described(a, arrays[0]), _described(b, arrays[1])
    if texts[0] == texts[1]:
        return f"another {type(b).__name__} that looks alike: {texts[1]}"
    return " → ".join(texts)


def _same_leaf(a: Any, b: Any, tolerance: Tolerance) -> bool:
    if type(a) is not type(b):
        return False
    if isinstance(a, float | complex | np.inexact):
        return not compare_numbers(np.array([a]), np.array([b]), ((), ()), tolerance).differing
    if isinstance(a, set | frozenset):  # placeholders among the members equal only themselves
        return bool(a == b) or sorted(map(repr, a)) == sorted(map(repr, b))
    return not isinstance(a, list | tuple | deque) and bool(a == b)


class _FlatArray(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    flat: Raw


def _as_array(value: Any) -> _FlatArray | None:
    if isinstance(value, np.ndarray):
        flat = value.astype(value.dtype.newbyteorder("=")).ravel()
        name = flat.dtype.name
        raw = flat.view(raw_dtype(name)) if name in numbers.NUMERIC else flat
        return _FlatArray(name, value.shape, raw)
    torch = sys.modules.get("torch")  # decoding a tensor has imported it
    if torch is None or not isinstance(value, torch.Tensor):
        return None
    name = str(value.dtype).removeprefix("torch.")
    data = value.reshape(-1).view(torch.uint8).numpy() if value.numel() else np.empty(0, np.uint8)
    return _FlatArray(name, tuple(value.shape), data.view(raw_dtype(name)))


def _array_change(a: _FlatArray, b: _FlatArray, tolerance: Tolerance) -> str | None:
    if (a.dtype, a.shape) != (b.dtype, b.shape):
        return f"{_described(None, a)} → {_described(None, b)}"
    total = NO_DELTA
    for at in range(0, len(a.flat), numbers.PIECE):
        raws = a.flat[at : at + numbers.PIECE], b.flat[at : at + numbers.PIECE]
        box = (at,), (len(raws[0]),)
        total = total.plus(compare_piece(raws, (a.dtype, b.dtype), box, tolerance))
    if not total.differing:
        return None
    share = f"{total.differing:,} of {counted(len(a.flat), 'value')}"
    return f"{share} changed, by up to {total.max_abs:.4g}"


def _described(value: Any, array: _FlatArray | None) -> str:
    if array:
        return f"{array.dtype} {shape_text(array.shape)}"
    if isinstance(value, list | tuple | deque):
        return f"a {type(value).__name__} of {len(value):,}"
    return _brief.repr(value)
