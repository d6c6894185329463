"""The saving ranks' memory, written down without DCP, for the loading ranks to compare with."""

from __future__ import annotations

import pickle
from functools import cache
from math import prod
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from dcp_inspect.geometry.boxes import Box, Boxes, clip
from dcp_inspect.geometry.selection import slices_from
from dcp_inspect.live.state.review import Review
from dcp_inspect.values.in_memory.digests import on_cpu, raw_bytes
from dcp_inspect.values.in_memory.leaves import leaves
from dcp_inspect.values.in_memory.pieces import local_part
from dcp_inspect.values.in_memory.records import Holding

_Name = str | tuple[int, str, Box]
"""A piece's digest, so that equal copies are stored once, or else (rank, key, box)."""


class _Place(NamedTuple):
    file: str
    start: int


def _names(rank: int, key: str, holding: Holding) -> list[_Name]:
    pairs = zip(holding.boxes, holding.digests, strict=True)
    return [digest or (rank, key, box) for box, digest in pairs]


def write(folder: Path, rank: int, seen: Review) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    places: dict[_Name, _Place] = {}
    with (folder / f"{rank}.bin").open("wb") as file:
        for leaf in {leaf.key: leaf for leaf in leaves(seen.resolved)}.values():
            holding = seen.holdings[leaf.key]
            if holding.shape is None or not holding.boxes:
                continue
            pieces = local_part(leaf.key, leaf.value).pieces
            for name, piece in zip(_names(rank, leaf.key, holding), pieces, strict=True):
                first = seen.verdict.first_holder[name] if isinstance(name, str) else rank
                if first == rank and name not in places:
                    places[name] = _Place(f"{rank}.bin", file.tell())
                    file.write(raw_bytes(on_cpu(piece.tensor)).data)
    (folder / f"{rank}.index").write_bytes(pickle.dumps((seen.holdings, places)))


class Truth:
    """Where ranks saved different values, a rank expects its own, or else the lowest rank's."""

    def __init__(self, folder: Path, rank: int) -> None:
        self._held: dict[str, Holding] = {}
        self._pieces: dict[str, dict[Box, _Name]] = {}
        self._places: dict[_Name, _Place] = {}
        self._bytes = cache(lambda file: np.memmap(folder / file, np.uint8, "r"))
        savers = [int(index.stem) for index in folder.glob("*.index")]
        for saver in sorted(savers, key=lambda saver: (saver != rank, saver)):
            holdings, places = pickle.loads((folder / f"{saver}.index").read_bytes())
            self._places.update(places)
            for key, holding in holdings.items():
                if self._held.setdefault(key, holding).kind == holding.kind:
                    pieces = self._pieces.setdefault(key, {})
                    for box, name in zip(holding.boxes, _names(saver, key, holding), strict=True):
                        pieces.setdefault(box, name)

    def fits(self, key: str, shape: tuple[int, ...] | None) -> bool:
        """Whether something of this shape, or an object for None, is known under the key."""
        if key not in self._held or self._held[key].shape != shape:
            return False
        return bool(self._pieces[key]) or 0 in (shape or ())

    def object_digest(self, key: str) -> str | None:
        return self._held[key].digests[0]

    def tensor(self, key: str, box: Box) -> torch.Tensor:
        """The saved values in a box, with zeros where no rank held any."""
        offsets, sizes = box
        expected = torch.zeros(sizes, dtype=_dtype(self._held[key]), device="cpu")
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
