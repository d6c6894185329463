"""What `torch.load` would need for each stored object: classes and devices. Nothing is run.

`report.py` calls `read_objects` before any review, and `matched.py` calls `review_objects`.
"""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch

from dcp_inspect.errors import DamageError
from dcp_inspect.findings import Finding
from dcp_inspect.formats.item_bytes import is_encoded
from dcp_inspect.formats.pickle.unpickle import Machine
from dcp_inspect.formats.torchzip.archive import Archive
from dcp_inspect.keys.optimizer_keys import BASE_RATES, PARAMETER_LISTS
from dcp_inspect.preflight.codes import CODES
from dcp_inspect.preflight.load import RESTORE, Contents, Load
from dcp_inspect.preflight.stored.imports import unimportable
from dcp_inspect.preflight.stored.items import look_into
from dcp_inspect.values.objects import ObjectCopy, decode, object_form, unpickled
from dcp_inspect.values.reading import Reading
from dcp_inspect.wording import printable, quoted, some

_PICKLE_BYTES = 2**16
_LIST_BYTES = 2**24
_SIMPLE_CLASSES = ("bool", "int", "float", "str", "bytes", "NoneType")


class _Look(NamedTuple):
    contents: Contents
    is_decoded: bool = False
    value: Any = None


def read_objects(load: Load) -> None:
    """Put into `load` what each object needs that is loaded, and the values that are judged."""
    judged = _judged_keys(load)
    chosen = judged | {load.source[key] for key in load.matched}
    items = {}
    for key in load.index.objects:
        if key in chosen:
            item = load.index.items(key)[0]
            if not is_encoded(item) or item.file_length <= _LIST_BYTES:
                items[key] = item
    for key, answer in look_into(load, items, _Looker(judged).look).items():
        if isinstance(answer, DamageError):
            load.contents[key] = Contents(damage=answer)
        elif isinstance(answer, _Look):  # the others count as not read
            load.contents[key] = answer.contents
            if answer.is_decoded:
                load.objects[key] = answer.value


def _judged_keys(load: Load) -> set[str]:
    """The saved objects whose values some review compares with the target's."""
    keys = {load.source[key] for key in load.matched if load.wanted[key].defect("non-string-key")}
    if load.target.parameters:
        for key in load.index.objects:
            if "param_groups" in key or key.endswith(BASE_RATES):
                keys.add(key)
    return keys


class _Looker:
    """It remembers each pickle, as flattened options are a few values, thousands of times."""

    def __init__(self, judged: set[str]) -> None:
        self._judged = judged
        self._contents: dict[bytes, Contents] = {}
        self._values: dict[bytes, Any] = {}

    def look(self, key: str, copy: ObjectCopy, reading: Reading) -> _Look | None:
        """None for what is too large, or in the form of torch.save before 1.6."""
        stored = copy.opened(reading)
        form = object_form(stored)
        if form == "legacy":
            return None
        if form != "archive":
            return _Look(Contents(form=form))
        archive = Archive(stored)
        limit = _LIST_BYTES if PARAMETER_LISTS.search(key) else _PICKLE_BYTES
        if archive.record(b"data.pkl").length > limit:
            return None
        pickled = archive.read(b"data.pkl")
        if pickled not in self._contents:
            _, machine = unpickled(stored, pickled)
            self._contents[pickled] = _contents(machine)
        contents = self._contents[pickled]
        if key not in self._judged or stored.length > _LIST_BYTES:
            return _Look(contents)
        if contents.devices:  # it has tensors, whose values are not in the pickle
            return _Look(contents, True, decode(stored))
        if pickled not in self._values:
            self._values[pickled] = decode(stored)
        return _Look(contents, True, self._values[pickled])


def _contents(machine: Machine) -> Contents:
    """From what the interpreter noted while it read the pickle."""
    devices = set()
    for persistent_id in machine.persistent_ids:
        identity = (persistent_id.call_args or (None,))[0]
        if type(identity) is tuple and len(identity) > 3:
            devices.add(str(identity[3]))  # ("storage", dtype, name, device, length)
    return Contents(unimportable(machine.names), sorted(devices))


def review_objects(load: Load, keys: Iterable[str]) -> Iterator[Finding]:
    # Without trust, this package's reader hands torch values that it has decoded itself.
    as_stored = load.own_reader is None or load.own_reader.trust
    for key in keys:
        saved, wanted = load.source[key], load.wanted[key]
        contents = load.contents.get(saved, Contents())
        devices = [device for device in contents.devices if not _is_present(device)]
        if contents.damage:
            yield CODES.finding("object-unreadable", str(contents.damage), RESTORE, key)
        elif as_stored and contents.form != "archive" and load.target.stock_planner:
            message = (
                f"A planner stored {quoted(key)} in its own form ({contents.form}), which "
                "torch.load refuses."
            )
            fix = (
                "Load with the planner that goes with it. Or leave the key out, and use read(key, "
                "raw=True)."
            )
            yield CODES.finding("format-unloadable", message, fix, key)
        elif as_stored and contents.absent:
            message = (
                f"{quoted(key)} holds {some(contents.absent)}, which this Python cannot import."
            )
            fix = "Install or define that. Or leave the key out, and look at it with read(key)."
            yield CODES.finding("module-missing", message, fix, key)
        elif as_stored and devices and load.target.job_keys is None:  # a simulated rank has no GPU
            message = (
                f"{quoted(key)} is an object with tensors on {some(devices)}. torch puts them back "
                "there, and this machine has no such device, so the load raises."
            )
            fix = "Leave the key out of the target, and take it from read(key), which uses the CPU."
            yield CODES.finding("device-missing", message, fix, key)
        elif wanted.defect("non-string-key"):
            is_known = wanted.form in _SIMPLE_CLASSES and saved in load.objects
            yield _non_string_key(key, is_known and repr(load.objects[saved]) == repr(wanted.value))


def _is_present(location: str) -> bool:
    kind, _, number = location.partition(":")
    if kind in ("cpu", "meta"):
        return True
    device_count = getattr(vars(torch).get(kind), "device_count", None)
    if device_count:
        return bool(device_count() > (int(number) if number.isdecimal() else 0))
    return f"torch_{kind}" in sys.modules


def _non_string_key(key: str, unchanged: bool) -> Finding:
    effect = "It has the saved value already" if unchanged else "It will keep its present value"
    return CODES.finding(
        "non-string-key",
        f"{quoted(key)} is an object under a dict key that is not a string, so torch stores what "
        f"it loads under a new, string key. {effect}.",
        f"Spell the dict keys in {printable(key, 100)} as strings in the target.",
        key,
        severity="info" if unchanged else "error",
    )
