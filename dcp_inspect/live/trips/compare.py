"""One rank's state against the truth, bit for bit."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from dcp_inspect.live.trips.records import Difference
from dcp_inspect.live.trips.truth import Truth
from dcp_inspect.values.in_memory.digests import object_digest, on_cpu, raw_bytes
from dcp_inspect.values.in_memory.leaves import Leaf, leaves
from dcp_inspect.values.in_memory.pieces import Piece, holding, local_part


def scrambled(expected: torch.Tensor) -> torch.Tensor:
    """Differs in every element. It depends on the truth alone, so tied tensors get it only once."""
    other = on_cpu(expected)
    raw_bytes(other)[...] ^= 1 if other.dtype == torch.bool else 0x55
    return other


def comparable(leaf: Leaf, truth: Truth) -> bool:
    held = holding(leaf, digests=False)
    return bool(held.boxes) and truth.fits(leaf.key, held.shape)


def differences(state: Mapping[Any, Any], truth: Truth) -> dict[str, Difference]:
    """For each key that this rank holds a part of, and that was saved with the same shape."""
    found: dict[str, Difference] = {}
    for leaf in leaves(state):
        if not comparable(leaf, truth):
            continue
        if isinstance(leaf.value, torch.Tensor):
            pieces = local_part(leaf.key, leaf.value).pieces
            parts = [_piece_difference(p, truth.tensor(leaf.key, p.box)) for p in pieces]
        else:
            parts = [Difference(int(object_digest(leaf.value) != truth.object_digest(leaf.key)))]
        # A key repeats where a load has added "0" beside a stale 0.
        found[leaf.key] = Difference.total([found.get(leaf.key, Difference()), *parts])
    return found


def _piece_difference(piece: Piece, saved: torch.Tensor) -> Difference:
    actual = on_cpu(piece.tensor)
    expected = saved.to(actual.dtype)
    rounded = expected is not saved and bool(_unequal(expected.to(saved.dtype), saved).any())
    wrong = _unequal(actual, expected)
    if not wrong.any():
        return Difference(rounded=rounded)
    untouched = ~_unequal(actual, scrambled(expected))
    within = np.unravel_index(int(wrong.argmax()), tuple(actual.shape))
    first = tuple(int(start + index) for start, index in zip(piece.offsets, within, strict=True))
    gap = _largest_gap(actual, expected, wrong & ~untouched)
    return Difference(int(wrong.sum()), int(untouched.sum()), gap, first, rounded)


def _unequal(one: torch.Tensor, other: torch.Tensor) -> Any:
    """A flat mask. NaN equals itself here, and -0.0 does not equal 0.0."""
    width = min(one.element_size(), 8)
    left, right = (raw_bytes(tensor).view(f"u{width}") for tensor in (one, other))
    return (left != right).any(axis=1)


def _largest_gap(actual: torch.Tensor, expected: torch.Tensor, mask: Any) -> float:
    if not mask.any():
        return 0.0
    wide = torch.complex128 if actual.is_complex() else torch.float64
    left, right = (tensor.flatten().to(wide).numpy()[mask] for tensor in (actual, expected))
    with np.errstate(all="ignore"):
        return float(np.nan_to_num(np.abs(left - right), nan=np.inf, posinf=np.inf).max())
