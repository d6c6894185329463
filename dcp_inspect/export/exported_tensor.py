"""One tensor of an export. `ExportContents` plans these, and the writers copy them."""

from __future__ import annotations

from math import prod
from typing import NamedTuple

from dcp_inspect.export.options import CASTABLE
from dcp_inspect.formats import dtypes
from dcp_inspect.values.source import Source


class ExportedTensor(NamedTuple):
    key: str
    """In the checkpoint. With `like`, several tensors may be cut from one key."""
    name: str
    """In the export, where no other tensor has it."""
    source: Source
    dtype: str
    other_keys: tuple[str, ...] = ()
    """Those that `like` joined with `key` to make it."""

    @property
    def shape(self) -> tuple[int, ...]:
        return self.source.shape

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * dtypes.item_size(self.dtype)


def cast_dtype(stored: str, wanted: str | None) -> str:
    """The dtype in the export. Only floating values are cast."""
    return wanted if wanted and stored in CASTABLE else stored
