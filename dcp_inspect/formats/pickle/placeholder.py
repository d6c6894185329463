"""What stands in for a class, a function or an instance that a pickle names.

`unpickle.py` makes placeholders. The dialects read their fields, and users get them from `read` for
objects whose classes are not known to be harmless.
"""

from __future__ import annotations

import reprlib
from collections import deque
from typing import Any

from dcp_inspect.wording import printable


class Placeholder:
    """An object from a checkpoint whose class was neither imported nor called.

    `class_name` is the dotted name in the file, and `call_args` what it would have been called
    with (None where the file only refers to the name). `fields` holds the saved attributes, which
    can also be read as attributes. `contents` holds the items of a list or dict subclass,
    and `saved_state` is the state as it was pickled.
    """

    __slots__ = ("_origin", "call_args", "class_name", "contents", "saved_state")

    def __init__(
        self,
        class_name: str,
        call_args: tuple[Any, ...] | None = None,
        saved_state: Any = None,
        contents: list[Any] | dict[Any, Any] | None = None,
        _origin: Any = None,
    ) -> None:
        # The instruction that made it and that one's operands, for writing it as a pickle again.
        self._origin = _origin
        self.class_name = class_name
        self.call_args = call_args
        self.saved_state = saved_state
        self.contents = contents

    @property
    def fields(self) -> dict[Any, Any]:
        """The saved attributes, by name."""
        state = self.saved_state
        if type(state) is dict:
            return state
        # A class with __slots__ saves the pair (its __dict__ or None, its slots).
        is_pair = type(state) is tuple and len(state) == 2 and type(state[1]) is dict
        if is_pair and (state[0] is None or type(state[0]) is dict):
            return {**(state[0] or {}), **state[1]}
        return {}

    def __getattr__(self, name: str) -> Any:
        # Underscore names are hooks that notebooks, numpy and pickle look for.
        if name.startswith("_") or name in Placeholder.__slots__ or name not in self.fields:
            raise AttributeError(name)
        return self.fields[name]

    @reprlib.recursive_repr()
    def __repr__(self) -> str:
        name = printable(self.class_name)
        if self.call_args is None:
            return f"<placeholder {name}>"
        parts = [repr(argument) for argument in self.call_args]
        parts += [f"{printable(field)}={value!r}" for field, value in self.fields.items()]
        if self.saved_state is not None and not self.fields:
            parts.append(repr(self.saved_state))
        if self.contents is not None:
            parts.append(repr(self.contents))
        return f"<placeholder {name}({', '.join(parts)})>"


_CONTAINERS = (Placeholder, dict, list, tuple, set, frozenset, deque)


class _BoundedRepr(reprlib.Repr):
    """A `reprlib.Repr` with one limit for the whole text, in place of one for each part."""

    def __init__(self, characters: int) -> None:
        super().__init__()
        for limit in [name for name in vars(self) if name.startswith("max")]:
            setattr(self, limit, characters)
        self.maxlevel = 50
        self.characters_left = characters

    def repr1(self, x: Any, level: int) -> str:
        if self.characters_left < 0:
            return "…"
        if type(x) is Placeholder:
            parts = (x.call_args, x.saved_state, x.contents)
            inside = ", ".join(self.repr1(part, level - 1) for part in parts if part and level > 0)
            text = f"<placeholder {printable(x.class_name)}({inside})>"
        else:
            text = super().repr1(dict(x) if isinstance(x, dict) else x, level)
        self.characters_left -= 1 if isinstance(x, _CONTAINERS) else len(text)
        return text


def bounded_repr(value: Any, characters: int) -> str:
    """A repr, cut short. A kilobyte of pickle with shared parts can have a repr of gigabytes."""
    bounded = _BoundedRepr(characters)
    sketch = bounded.repr(value)
    text = sketch if bounded.characters_left < 0 else repr(value)
    return text if len(text) <= characters else f"{text[:characters]}…"


def field_of(record: Any, name: str, position: int | None = None) -> Any:
    """A field by name or, in named tuples and in classes that save a bare sequence, by position."""
    if type(record) is dict:
        return record.get(name)
    if type(record) is not Placeholder:
        return None
    fields = record.fields
    if fields:
        return fields.get(name)
    values: Any = record.saved_state or record.call_args
    if position is not None and type(values) in (tuple, list) and position < len(values):
        return values[position]
    return None


def contents(container: Any) -> Any:
    """The items of a dict or a list, or of a subclass such as OrderedDict or torch.Size."""
    if type(container) is not Placeholder:
        return container
    if container.contents is None and container.call_args:
        return container.call_args[0] if container.class_name == "torch.Size" else {}
    return container.contents or {}
