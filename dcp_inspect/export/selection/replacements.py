"""`replace=`: new values for some keys. `ExportContents` puts them in place of the stored ones."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

from dcp_inspect import mention
from dcp_inspect.errors import UsageError
from dcp_inspect.formats.index import Index
from dcp_inspect.values.reader import Origin
from dcp_inspect.wording import quoted, shape_text
from dcp_inspect.writing.archives import saved_object


class Replacements:
    def __init__(self, values: Mapping[str, Any] | None, index: Index) -> None:
        self.tensors: dict[str, Origin] = {}
        self.objects: dict[str, bytes] = {}
        """What `torch.save` would write for each new value, by key."""
        if values is not None and not isinstance(values, Mapping):
            raise UsageError(
                f"{mention.parameter('replace')} maps keys to values, and is no "
                f"{type(values).__name__}."
            )
        for key, value in (values or {}).items():
            index.require(key)
            if key in index.tensors:
                self.tensors[key] = _tensor_origin(key, value, index.tensors[key].shape)
            else:
                self.objects[key] = _object_bytes(key, value)

    def require_exported(self, keys: Collection[str]) -> None:
        for key in (*self.tensors, *self.objects):
            if key not in keys:
                raise UsageError(
                    f"Replacing {quoted(key)} would change nothing, since it is not exported. "
                    "Select it, and for a value that is no tensor use "
                    f'{mention.option("format", "dcp")} or "torch".'
                )


def _tensor_origin(key: str, value: Any, shape: tuple[int, ...]) -> Origin:
    import torch

    from dcp_inspect.values.lazy.state import read_state

    if not isinstance(value, torch.Tensor) or tuple(value.shape) != shape:
        raise UsageError(
            f"{quoted(key)} is a tensor of the shape {shape_text(shape)}, and only another of that "
            "shape can replace it. Edit state_dict(lazy=True) for anything else."
        )
    return Origin(read_state({key: value}), key, None)


def _object_bytes(key: str, value: Any) -> bytes:
    try:
        return saved_object(value)
    except (TypeError, ValueError):
        raise UsageError(
            f"{quoted(key)} can be replaced only by a plain value, such as a number, text or a "
            "list of those. Edit state_dict(lazy=True) for anything else."
        ) from None
