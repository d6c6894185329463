"""A tensor in memory, on any device, as a source."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from dcp_inspect.errors import UnsupportedError
from dcp_inspect.formats.dtypes import dtype_name
from dcp_inspect.formats.torchzip.tensor_spec import Raw
from dcp_inspect.geometry.boxes import Box
from dcp_inspect.geometry.selection import Selection, slices
from dcp_inspect.holdings.pieces import on_cpu
from dcp_inspect.tasks import stop_if_abandoned
from dcp_inspect.values.reading import Reading, StoredItem
from dcp_inspect.values.source import Source
from dcp_inspect.values.torch_values import as_raw


@dataclass(eq=False)
class InMemory(Source):
    tensor: torch.Tensor

    @staticmethod
    def of(tensor: torch.Tensor) -> InMemory:
        return InMemory(tuple(tensor.shape), dtype_name(tensor.dtype), tensor.detach())

    @property
    def cuts_freely(self) -> bool:
        return True

    def sliced(self, selection: Selection) -> InMemory:
        columns = zip(selection.starts, selection.counts, selection.steps, strict=True)
        index = tuple(slice(start, start + count * step, step) for start, count, step in columns)
        return InMemory.of(self.tensor[index])

    def read_into(self, output: Raw, box: Box, reading: Reading) -> None:
        stop_if_abandoned()
        part = self.tensor[slices(box)]
        output[...] = as_raw(part if type(part) is torch.Tensor and part.is_cpu else on_cpu(part))

    def stored_items(self) -> Iterator[StoredItem]:
        return iter(())

    def __reduce__(self) -> tuple[Any, ...]:
        # A view would take all of its storage along, and a constant would be spelled out.
        moving = tuple(slice(None if stride else 1) for stride in self.tensor.stride())
        return _expanded, (on_cpu(self.tensor[moving]), self.shape)


def _expanded(tensor: torch.Tensor, shape: tuple[int, ...]) -> InMemory:
    return InMemory.of(tensor.expand(shape))


def source_of_values(tensor: torch.Tensor, what: str) -> Source:
    """Raises for a tensor whose elements are not simply there."""
    if tensor.is_meta:
        raise UnsupportedError(f"{what} is on the meta device, so it has no values to read.")
    if tensor.is_quantized or tensor.layout != torch.strided:
        raise UnsupportedError(f"{what} is quantized or sparse. Make it a dense tensor first.")
    return InMemory.of(tensor)
