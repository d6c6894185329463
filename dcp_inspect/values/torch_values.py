"""Between raw arrays and torch tensors."""

from __future__ import annotations

import os
from functools import cache
from math import prod
from typing import TYPE_CHECKING

import numpy as np

from dcp_inspect import mention
from dcp_inspect.errors import UnsupportedError
from dcp_inspect.formats import dtypes
from dcp_inspect.formats.dtypes import dtype_name
from dcp_inspect.formats.torchzip.tensor_spec import Raw, raw_dtype
from dcp_inspect.wording import byte_size, quoted

if TYPE_CHECKING:
    import torch


def torch_dtype(name: str) -> torch.dtype:
    import torch

    if name not in dtypes.NAMES or not hasattr(torch, name):
        raise UnsupportedError(
            f"The dtype {quoted(name)} needs a newer torch, or a newer dcp_inspect, than this one "
            f"(torch {torch.__version__})."
        )
    dtype: torch.dtype = getattr(torch, name)
    return dtype


@cache
def plain_dtype(name: str) -> torch.dtype:
    if name.startswith(("qint", "quint")):
        raise UnsupportedError(f"A quantized tensor ({name}) cannot be rebuilt without its scale.")
    return torch_dtype(name)


def require_room(nbytes: int, what: str) -> None:
    """Refuse now what the system would otherwise kill the kernel for."""
    memory = (
        os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if os.name == "posix" else 2**46
    )
    if nbytes > memory:
        raise UnsupportedError(
            f"{what} takes {byte_size(nbytes)}, and this machine has {byte_size(memory)} of "
            "memory. Read a slice, as in ckpt[key][:100], or fewer keys, or use "
            f"{mention.call('export')}."
        )


def empty_raw(shape: tuple[int, ...], dtype: str, what: str) -> Raw:
    if dtype not in dtypes.NAMES:
        raise UnsupportedError(f"{what} has the dtype {quoted(dtype)}, unknown to this release.")
    nbytes = prod(shape) * dtypes.item_size(dtype)
    if nbytes > 2**26:
        require_room(nbytes, what)
    try:
        return np.empty(shape, raw_dtype(dtype))
    except MemoryError:
        raise UnsupportedError(f"There is no room for {what}: {byte_size(nbytes)}.") from None


def as_tensor(values: Raw, dtype: str) -> torch.Tensor:
    """A tensor on the same memory, with the same strides."""
    import torch

    wanted = plain_dtype(dtype)
    if values.size == 0:
        return torch.empty(values.shape, dtype=wanted)
    carrier = "c16" if values.itemsize == 16 else f"i{values.itemsize}"
    return torch.from_numpy(values.view(carrier)).view(wanted)


def as_raw(tensor: torch.Tensor) -> Raw:
    """An array on the same memory, for a plain tensor on the CPU."""
    import torch

    tensor = tensor.detach().resolve_conj().resolve_neg()
    width = tensor.element_size()
    carrier = torch.complex128 if width == 16 else getattr(torch, f"int{8 * width}")
    return tensor.view(carrier).numpy().view(raw_dtype(dtype_name(tensor.dtype)))
