"""Bring tensors into host memory as row-major bytes, a bounded piece at a time.

`SealingWriter` writes these pieces, and `statistics` measures them. A tensor that is on the host
and contiguous is never copied.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch

from dcp_inspect.formats import dtypes
from dcp_inspect.geometry.boxes import slabs
from dcp_inspect.geometry.selection import slices
from dcp_inspect.holdings.torch_private import copied_to_host

_PIECE_BYTES = 16 * 2**20
_COPY_AHEAD_BYTES = 2 * _PIECE_BYTES
_QUEUED_BYTES = 8 * _PIECE_BYTES
_BLOCK_BYTES = 2**19  # stays in the processor's cache while it is summed, measured and written


class Piece(NamedTuple):
    """Some consecutive elements of a tensor, or all of one that is more than its elements."""

    position: int  # of the tensor, among those that were given
    dtype: str | None  # None if only `torch.save` can store it, as for a subclass
    shape: tuple[int, ...]  # of the tensor
    values: torch.Tensor

    def blocks(self) -> Iterator[memoryview]:
        values = self.values.resolve_conj().resolve_neg().contiguous()
        # A dimension of size 1 may have any stride, which `view` would refuse.
        data = values.as_strided((values.numel(),), (1,)).view(torch.uint8).numpy().data
        for start in range(0, len(data), _BLOCK_BYTES):
            yield data[start : start + _BLOCK_BYTES]


def pieces(tensors: Iterable[torch.Tensor]) -> Iterator[Piece]:
    """At least one for each tensor, in order. The next are copied while the caller works."""
    queued: list[Piece] = []
    queued_bytes = 0
    for position, tensor in enumerate(tensors):
        for piece in _cut(position, tensor.detach()):
            if piece.values.is_cpu and not queued:
                yield piece
                continue
            queued.append(piece)
            queued_bytes += piece.values.numel() * piece.values.element_size()
            if queued_bytes >= _QUEUED_BYTES:
                yield from _copied(queued)
                queued, queued_bytes = [], 0
    yield from _copied(queued)


def _cut(position: int, tensor: torch.Tensor) -> Iterator[Piece]:
    """Into views, which take no memory."""
    dtype, shape = dtypes.dtype_name(tensor.dtype), tuple(tensor.shape)
    is_plain = type(tensor) is torch.Tensor and tensor.layout == torch.strided
    if not is_plain or tensor.is_quantized or dtype not in dtypes.NAMES:
        yield Piece(position, None, shape, tensor)
    elif tensor.nbytes <= _PIECE_BYTES:
        yield Piece(position, dtype, shape, tensor)
    else:
        for box in slabs([0] * len(shape), shape, _PIECE_BYTES // tensor.element_size()):
            yield Piece(position, dtype, shape, tensor[slices(box)])


def _copied(queued: list[Piece]) -> Iterator[Piece]:
    copies = copied_to_host([piece.values for piece in queued], _COPY_AHEAD_BYTES)
    for piece, values in zip(queued, copies, strict=True):
        yield piece._replace(values=values)
