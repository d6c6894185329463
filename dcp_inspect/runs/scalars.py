"""The plain numbers of a checkpoint: learning rates, counters and the like, wherever they nest."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Executor
from contextlib import suppress
from numbers import Real
from typing import Any

from dcp_inspect.errors import UNREADABLE, CheckpointError
from dcp_inspect.values.objects import StoredObject
from dcp_inspect.values.reader import Reader
from dcp_inspect.values.reading import Reading
from dcp_inspect.values.scanning import Unit, scan

MOST_BYTES = 2**20
_MOST_DEPTH, _MOST_VALUES, _LONGEST_LIST = 6, 5000, 16
# Random state and the numbering of parameters are numbers that say nothing about a run.
_UNTELLING = re.compile(r"(?<![a-z])(rng|random|_extra_state)(?![a-z])|(^|\.)params($|\.)", re.I)
_LEARNING_RATE = re.compile(r"(^|[.:])(lr|learning_rate|_last_lr(\.\d+)?)$")


def is_learning_rate(key: str) -> bool:
    return _LEARNING_RATE.search(key) is not None


def plain_numbers(
    reader: Reader, side_files: Sequence[str], executor: Executor | None
) -> tuple[dict[str, float], list[CheckpointError]]:
    """Those in small objects and in small side files such as common.pt, and what was unreadable."""
    index, found, errors = reader.index, dict[str, float](), []
    keys = (key for key in index.objects if key not in index.conflicts)
    units = [Unit([reader.object(key)], key) for key in keys if not _UNTELLING.search(key)]
    units = [unit for unit in units if unit.nbytes <= MOST_BYTES]
    total = sum(unit.nbytes for unit in units)
    with scan(_numbers_of, units, "Reading numbers", total, executor) as answers:
        for _, answer in answers:
            if isinstance(answer, CheckpointError):
                errors.append(answer)
            else:
                found |= answer
    for name in side_files:
        is_state = name.endswith(".pt") or name == "scheduler.bin"
        if is_state and index.listing[name].size <= MOST_BYTES and not _UNTELLING.search(name):
            with suppress(*UNREADABLE):
                inside = _numbers_in(reader.side_file(name, False), "")
                found |= {f"{name}:{key.removeprefix('.')}": value for key, value in inside.items()}
    return found, errors


def _numbers_of(unit: Unit[StoredObject, str], reading: Reading) -> dict[str, float]:
    """Where each rank stored its own, these are the first rank's."""
    return _numbers_in(unit.inputs[0].alternatives(reading)[0].value(reading), unit.detail)


def _numbers_in(root: Any, key: str) -> dict[str, float]:
    found, pending = {}, [(key, root, 0)]
    for seen, (name, value, depth) in enumerate(pending):
        if getattr(type(value), "ndim", None) is not None and value.ndim == 0:
            value = value.item()
        if isinstance(value, Real) and not isinstance(value, bool):
            with suppress(OverflowError):
                found[name] = float(value)
        elif depth < _MOST_DEPTH and seen < _MOST_VALUES:
            inner = ((f"{name}.{part}", child) for part, child in _children(value))
            room = range(_MOST_VALUES - len(pending))
            pending += [
                (path, child, depth + 1)
                for _, (path, child) in zip(room, inner, strict=False)
                if not _UNTELLING.search(path)
            ]
    return found


def _children(value: Any) -> Iterator[tuple[object, Any]]:
    if isinstance(value, Mapping):
        yield from ((name, child) for name, child in value.items() if isinstance(name, str | int))
    elif isinstance(value, list | tuple):
        # A long list of numbers is data. One of dicts may be a group for each parameter.
        is_short = len(value) <= _LONGEST_LIST
        yield from ((at, one) for at, one in enumerate(value) if is_short or isinstance(one, dict))
