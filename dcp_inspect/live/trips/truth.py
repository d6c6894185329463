"""The truth of a round trip: what the saving ranks held in memory, written down without DCP.

`phases.py` has each saving rank call `write`. A loading rank opens the folder as a `Truth`, and
compares its state with that: bit for bit with `differences`, or by norms with `drifts`.
"""

from __future__ import annotations

import math
import pickle
from collections import deque
from collections.abc import Mapping
from functools import cache
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from dcp_inspect.geometry.boxes import Box, Boxes, clip
from dcp_inspect.geometry.selection import slices_from
from dcp_inspect.holdings.leaves import Leaf, leaves
from dcp_inspect.holdings.pieces import LocalPiece, local_part, on_cpu, raw_bytes
from dcp_inspect.holdings.record import Holding
from dcp_inspect.holdings.walk import holding_of
from dcp_inspect.live.records import Drift, KeyDifference
from dcp_inspect.live.state.digests import examined, object_digest
from dcp_inspect.live.state.review import RankReview

_Name = str | tuple[int, str, Box]
"""A piece's digest, so that equal copies are stored once, or else (rank, key, box)."""
_Place = tuple[str, int]
"""A file, and the offset in it."""


def _names(rank: int, key: str, holding: Holding) -> list[_Name]:
    pairs = zip(holding.boxes, holding.digests, strict=True)
    return [digest or (rank, key, box) for box, digest in pairs]


def write(folder: Path, rank: int, reviewed: RankReview) -> None:
    """Write this rank's values to `RANK.bin`, and what it holds and where to `RANK.index`.

    A piece that several ranks hold is written only by the first of them.
    """
    folder.mkdir(parents=True, exist_ok=True)
    places: dict[_Name, _Place] = {}
    with (folder / f"{rank}.bin").open("wb") as file:
        leaf_by_key = {leaf.key: leaf for leaf in leaves(reviewed.resolved)}
        for leaf in leaf_by_key.values():
            holding = reviewed.holdings[leaf.key]
            if holding.shape is None or not holding.boxes:
                continue
            pieces = local_part(leaf.key, leaf.value).pieces
            for name, piece in zip(_names(rank, leaf.key, holding), pieces, strict=True):
                first = reviewed.verdict.first_holder[name] if isinstance(name, str) else rank
                if first == rank and name not in places:
                    places[name] = (f"{rank}.bin", file.tell())
                    file.write(raw_bytes(on_cpu(piece.tensor)).data)
    (folder / f"{rank}.index").write_bytes(pickle.dumps((reviewed.holdings, places)))


class Truth:
    """The saved values, as one loading rank should find them.

    Where ranks saved different values, a rank expects its own, or else the lowest rank's.
    """

    def __init__(self, folder: Path, rank: int) -> None:
        self._holdings: dict[str, Holding] = {}
        self._pieces: dict[str, dict[Box, _Name]] = {}
        self._places: dict[_Name, _Place] = {}
        self._bytes = cache(lambda file: np.memmap(folder / file, np.uint8, "r"))
        savers = [int(index.stem) for index in folder.glob("*.index")]
        this_rank_first = sorted(savers, key=lambda saver: (saver != rank, saver))
        for saver in this_rank_first:
            holdings, places = pickle.loads((folder / f"{saver}.index").read_bytes())
            self._places.update(places)
            for key, holding in holdings.items():
                first = self._holdings.setdefault(key, holding)
                if first.type_text == holding.type_text:
                    pieces = self._pieces.setdefault(key, {})
                    for box, name in zip(holding.boxes, _names(saver, key, holding), strict=True):
                        pieces.setdefault(box, name)

    def fits(self, key: str, shape: tuple[int, ...] | None) -> bool:
        """Whether something of this shape, or an object for None, is known under the key."""
        if key not in self._holdings or self._holdings[key].shape != shape:
            return False
        is_empty = 0 in (shape or ())
        return is_empty or bool(self._pieces[key])

    def object_digest(self, key: str) -> str | None:
        return self._holdings[key].digests[0]

    def tensor(self, key: str, box: Box) -> torch.Tensor:
        """The saved values in a box, with zeros where no rank held any."""
        offsets, sizes = box
        expected = torch.zeros(sizes, dtype=_dtype(self._holdings[key]), device="cpu")
        target = raw_bytes(expected).reshape(*sizes, -1)
        pieces = list(self._pieces[key].items())
        rows, shared = clip(Boxes.of([box for box, _ in pieces], len(sizes)), offsets, sizes)
        for row, part in zip(rows, shared, strict=True):
            (start, extent), name = pieces[row]
            source = self._stored(name, (*extent, expected.element_size()))
            target[slices_from(offsets, part)] = source[slices_from(start, part)]
        return expected

    def _stored(self, name: _Name, shape: tuple[int, ...]) -> NDArray[np.uint8]:
        file, start = self._places[name]
        return np.asarray(self._bytes(file))[start : start + prod(shape)].reshape(shape)


def _dtype(holding: Holding) -> torch.dtype:
    # `on_cpu` turns quantized tensors into floats.
    name = holding.dtype or ""
    dtype: torch.dtype = torch.float32 if name.startswith("q") else getattr(torch, name)
    return dtype


def scrambled(expected: torch.Tensor) -> torch.Tensor:
    """A tensor that differs from `expected` in every element.

    It depends on the saved values alone, so overwriting a tied tensor twice does not undo it.
    """
    other = on_cpu(expected)
    raw_bytes(other)[...] ^= 1 if other.dtype == torch.bool else 0x55
    return other


def comparable(leaf: Leaf, truth: Truth) -> bool:
    """Whether this rank holds a part of the leaf, and it was saved with the same shape."""
    holding = examined(leaf, holding_of(leaf))
    return bool(holding.boxes) and truth.fits(leaf.key, holding.shape)


def differences(state: Mapping[Any, Any], truth: Truth) -> dict[str, KeyDifference]:
    """How each comparable key of `state` differs from the truth, bit for bit."""
    found: dict[str, KeyDifference] = {}
    for leaf in leaves(state):
        if not comparable(leaf, truth):
            continue
        if isinstance(leaf.value, torch.Tensor):
            pieces = local_part(leaf.key, leaf.value).pieces
            parts = [_piece_difference(p, truth.tensor(leaf.key, p.box)) for p in pieces]
        else:
            same = object_digest(leaf.value) == truth.object_digest(leaf.key)
            parts = [KeyDifference(wrong=0 if same else 1)]
        # A key repeats where a load has added "0" beside a stale 0.
        found[leaf.key] = KeyDifference.total([found.get(leaf.key, KeyDifference()), *parts])
    return found


def floats_as_tensor(leaf: Leaf) -> Any:
    """A float, or a list or array of floats, as a tensor. Other values stay as they are.

    That way a running loss, or a list of them, is compared with a tolerance too.
    """
    value = leaf.value
    if isinstance(value, np.ndarray | np.floating) and value.dtype.kind == "f":
        return torch.from_numpy(np.array(value, np.float64))
    numbers = list(value) if isinstance(value, list | tuple | deque) else [value]
    if numbers and all(isinstance(number, float) for number in numbers):
        return torch.tensor(numbers, dtype=torch.float64, device="cpu")
    return value


def drifts(state: Mapping[Any, Any], truth: Truth) -> dict[str, Drift]:
    """How far each comparable key is from the truth, as sums that can be added up over ranks."""
    found = {}
    for leaf in leaves(state):
        if not comparable(leaf, truth):
            continue
        if isinstance(leaf.value, torch.Tensor):
            pieces = local_part(leaf.key, leaf.value).pieces
            parts = [_drift(on_cpu(p.tensor), truth.tensor(leaf.key, p.box)) for p in pieces]
            found[leaf.key] = Drift(
                gap_squared=sum(part.gap_squared for part in parts),
                size_squared=sum(part.size_squared for part in parts),
                elements=sum(part.elements for part in parts),
            )
        else:
            same = object_digest(leaf.value) == truth.object_digest(leaf.key)
            found[leaf.key] = Drift(0.0 if same else math.inf)
    return found


def _drift(actual: torch.Tensor, saved: torch.Tensor) -> Drift:
    expected = saved.to(actual.dtype)
    wrong = _unequal(actual, expected)
    if not (actual.is_floating_point() or actual.is_complex()):
        return Drift(math.inf if wrong.any() else 0.0)
    left, right = _widened(actual), _widened(expected)
    with np.errstate(all="ignore"):
        gap = _squared_norm(left[wrong] - right[wrong])
        size = _squared_norm(right[np.isfinite(right)])
    return Drift(math.inf if math.isnan(gap) else gap, size, len(left))


def _squared_norm(values: Any) -> float:
    return float(np.square(np.abs(values)).sum())


def _widened(tensor: torch.Tensor) -> Any:
    return tensor.flatten().to(torch.complex128 if tensor.is_complex() else torch.float64).numpy()


def _piece_difference(piece: LocalPiece, saved: torch.Tensor) -> KeyDifference:
    actual = on_cpu(piece.tensor)
    expected = saved.to(actual.dtype)
    rounded = expected is not saved and bool(_unequal(expected.to(saved.dtype), saved).any())
    wrong = _unequal(actual, expected)
    if not wrong.any():
        return KeyDifference(rounded=rounded)
    untouched = ~_unequal(actual, scrambled(expected))
    within = np.unravel_index(int(wrong.argmax()), tuple(actual.shape))
    first = tuple(int(start + index) for start, index in zip(piece.offsets, within, strict=True))
    gap = _largest_gap(actual, expected, wrong & ~untouched)
    return KeyDifference(int(wrong.sum()), int(untouched.sum()), gap, first, rounded)


def _unequal(one: torch.Tensor, other: torch.Tensor) -> Any:
    """A flat mask of the elements whose bits differ. So NaN equals itself, and -0.0 is not 0.0."""
    width = min(one.element_size(), 8)
    left = raw_bytes(one).view(f"u{width}")
    right = raw_bytes(other).view(f"u{width}")
    return (left != right).any(axis=1)


def _largest_gap(actual: torch.Tensor, expected: torch.Tensor, mask: Any) -> float:
    if not mask.any():
        return 0.0
    left, right = _widened(actual)[mask], _widened(expected)[mask]
    with np.errstate(all="ignore"):
        return float(np.nan_to_num(np.abs(left - right), nan=np.inf, posinf=np.inf).max())
