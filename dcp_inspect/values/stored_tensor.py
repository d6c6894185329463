"""A tensor that is still on disk."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from dcp_inspect.values.reader import Reader
from dcp_inspect.wording import counted, printable, quoted, shape_text

if TYPE_CHECKING:
    import torch


class StoredTensor:
    """Index it with integers, slices, `...` and None to read just that part. `[...]` reads all."""

    def __init__(self, reader: Reader, key: str) -> None:
        self._reader = reader
        self._entry = reader.index.tensor(key)

    @property
    def key(self) -> str:
        return self._entry.key

    @property
    def shape(self) -> tuple[int, ...]:
        return self._entry.shape

    @property
    def ndim(self) -> int:
        return len(self._entry.shape)

    @property
    def dtype(self) -> str:
        return self._entry.dtype

    def __getitem__(self, index: Any) -> torch.Tensor:
        return self._reader.slice(self.key, index)

    def __repr__(self) -> str:
        shards = counted(len(self._entry.chunks), "shard")
        return (
            f"<stored tensor {quoted(self.key)}: {printable(self.dtype)} "
            f"{shape_text(self.shape)} in {shards}; index it to read>"
        )
