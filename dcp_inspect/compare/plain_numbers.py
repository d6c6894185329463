"""The plain numbers of a checkpoint: learning rates, counters and the like, wherever they nest.

`history` follows them over a run, and soundness is judged from them beside the tensors.
"""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Executor
from contextlib import suppress
from itertools import islice
from numbers import Real
from typing import Any

from dcp_inspect.compare.copies import first_copy
from dcp_inspect.errors import UNREADABLE, CheckpointError
from dcp_inspect.values.objects import StoredObject
from dcp_inspect.values.reader import Reader
from dcp_inspect.values.reading import Reading
from dcp_inspect.values.scanning import Unit, scan

MOST_BYTES = 2**20
_MOST_DEPTH, _MOST_VALUES, _LONGEST_LIST = 6, 5000, 16
# Random state and the numbering of parameters are numbers that say nothing about a run.
_IRRELEVANT = re.compile(r"(?<![a-z])(rng|random|_extra_state)(?![a-z])|(^|\.)params($|\.)", re.I)
_TRAINER_STATE = "trainer_state.json"


def plain_numbers(
    reader: Reader,
    side_files: Sequence[str],
    executor: Executor | None,
    objects: Sequence[str] | None = None,
) -> tuple[dict[str, float], list[CheckpointError]]:
    """Those in small objects and in small side files such as common.pt, and what was unreadable.

    `objects` has the keys to look into, if not all are wanted.
    """
    index = reader.index
    units = []
    for key in index.objects if objects is None else objects:
        if key not in index.conflicts and not _IRRELEVANT.search(key):
            unit = Unit([reader.object(key)], key)
            if unit.nbytes <= MOST_BYTES:
                units.append(unit)
    found: dict[str, float] = {}
    errors = []
    total = sum(unit.nbytes for unit in units)
    with scan(_numbers_of_object, units, "Reading numbers", total, executor) as answers:
        for _, answer in answers:
            if isinstance(answer, CheckpointError):
                errors.append(answer)
            else:
                found |= answer
    for name in side_files:
        with suppress(*UNREADABLE):
            found |= _numbers_of_side_file(reader, name)
    return found, errors


def _numbers_of_object(unit: Unit[StoredObject, str], reading: Reading) -> dict[str, float]:
    """Where each rank stored its own, these are the first rank's."""
    value = first_copy(unit.inputs[0], reading).value(reading)
    return numbers_in(value, unit.detail)


def _numbers_of_side_file(reader: Reader, name: str) -> dict[str, float]:
    is_state = name.endswith(".pt") or name in ("scheduler.bin", _TRAINER_STATE)
    if not is_state or reader.index.listing[name].size > MOST_BYTES or _IRRELEVANT.search(name):
        return {}
    depth = 1 if name == _TRAINER_STATE else _MOST_DEPTH  # below that lies the log of every step
    inside = numbers_in(reader.side_file(name, False), "", depth)
    return {f"{name}:{path.removeprefix('.')}": value for path, value in inside.items()}


def numbers_in(root: Any, key: str, most_depth: int = _MOST_DEPTH) -> dict[str, float]:
    """The numbers in one object, by their paths below its key. Outer ones come first."""
    found = {}
    pending = deque([(key, root, 0)])
    room = _MOST_VALUES
    while pending:
        path, value, depth = pending.popleft()
        if getattr(type(value), "ndim", None) is not None and value.ndim == 0:
            value = value.item()
        if isinstance(value, Real) and not isinstance(value, bool):
            with suppress(OverflowError):
                found[path] = float(value)
        elif depth < most_depth:
            for name, child in islice(_children(value), room):
                room -= 1
                if not _IRRELEVANT.search(f"{path}.{name}"):
                    pending.append((f"{path}.{name}", child, depth + 1))
    return found


def _children(value: Any) -> Iterator[tuple[object, Any]]:
    if isinstance(value, Mapping):
        for name, child in value.items():
            if isinstance(name, str | int):
                yield name, child
    elif isinstance(value, list | tuple):
        # A long list of numbers is data. One of dicts may be a group for each parameter.
        for at, child in enumerate(value):
            if len(value) <= _LONGEST_LIST or isinstance(child, dict):
                yield at, child
