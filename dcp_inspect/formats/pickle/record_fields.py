"""Get at a pickled record's fields, however its class chose to save them."""

from __future__ import annotations

from typing import Any

from dcp_inspect.formats.index_builder import (
    Malformed,
)
from dcp_inspect.formats.pickle.placeholder import Placeholder


def field_of(record: Any, name: str, position: int | None = None) -> Any:
    """A field by name or, in named tuples and in classes that save a bare sequence, by position."""
    if type(record) is dict:
        return record.get(name)
    if type(record) is not Placeholder:
        return None
    if fields := record.fields:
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


def mapping_of(value: Any, what: str) -> dict[Any, Any]:
    items = contents(value)
    if type(items) is not dict:
        raise Malformed(f"it has no {what}")
    return items
