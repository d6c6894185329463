"""The copying that every format shares: from the source to offsets in the export's files.

A format's `write` function lays its files out, and has an `Output` fill in objects and tensors.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from concurrent.futures import Executor
from itertools import chain
from pathlib import Path

from dcp_inspect.errors import CheckpointError
from dcp_inspect.export.selection.contents import ExportContents
from dcp_inspect.export.writers.bands import Band, Copied, Targets, bands_of, copy_band
from dcp_inspect.export.writers.files import OpenFiles
from dcp_inspect.findings import Finding
from dcp_inspect.formats.item_bytes import ItemBytes
from dcp_inspect.storage.checksums import crc32, joined_crc
from dcp_inspect.values.objects import StoredObject
from dcp_inspect.values.reading import Reading
from dcp_inspect.values.scanning import Unit, scan
from dcp_inspect.values.torch_values import torch_dtype


class LayoutOutdated(Exception):
    """A salvage found damaged tensors after their places were laid out, so it starts again."""


class Output(OpenFiles):
    """One attempt at filling `folder`, and what it met on the way. `name` is the destination's."""

    def __init__(
        self, contents: ExportContents, folder: Path, name: str, executor: Executor | None
    ) -> None:
        super().__init__(folder)
        self._contents, self._executor = contents, executor
        self.folder, self.name = folder, name
        self.findings: list[Finding] = []
        self.overflows: Counter[str] = Counter()  # by key, the values too large for the cast
        self.unverified = 0  # the items that had no checksum

    def create(self, file: str) -> str:
        (self.folder / file).touch(exist_ok=False)
        return file

    def sound_objects(self) -> Iterator[tuple[str, ItemBytes]]:
        """Each key with its bytes, which are decompressed and verified, but not decoded."""
        contents, rank = self._contents, self._contents.options.rank
        rewritten = {**contents.optimizers.rewritten, **contents.replacements.objects}
        units = [Unit([contents.reader.object(key, rank)], key) for key in contents.objects()]
        total = sum(unit.nbytes for unit in units)
        with scan(_verified_object, units, "Copying objects", total) as answers:
            for unit, answer in answers:
                key = unit.detail
                if isinstance(answer, CheckpointError):
                    contents.lose(key, answer)
                    continue
                stored, lacks_checksum = answer
                if lacks_checksum:
                    self.unverified += 1
                new_bytes = rewritten.get(key)
                yield key, _holding(stored, new_bytes) if isinstance(new_bytes, bytes) else stored

    def copy_bytes(self, stored: ItemBytes, start: int, length: int, file: str, at: int) -> int:
        """Returns their CRC."""
        crc = 0
        for block in stored.blocks(start, length):
            self.write(file, at, block)
            at += len(block)
            crc = crc32(block, crc)
        return crc

    def copy_tensors(self, targets: Mapping[str, Targets]) -> dict[str, list[int]]:
        """Fill each tensor's targets, by its name. Returns their CRCs."""
        contents, folder = self._contents, str(self.folder)
        tensors = contents.tensors()
        if contents.options.cast_dtype:
            # Threads must not be the first to import torch.
            torch_dtype(contents.options.cast_dtype)
        units = chain.from_iterable(bands_of(one, targets[one.name], folder) for one in tensors)
        crcs = {name: [0] * len(found.boxes) for name, found in targets.items()}
        total = sum(tensor.source.nbytes for tensor in tensors)
        with scan(copy_band, units, "Exporting", total, self._executor, scratch=folder) as answers:
            for unit, answer in answers:
                if isinstance(answer, CheckpointError):
                    contents.lose(unit.detail.key, answer)
                else:
                    self._note_copy(unit.detail, answer, crcs[unit.detail.name])
        if any(tensor.key in contents.errors for tensor in tensors):
            raise LayoutOutdated
        return crcs

    def _note_copy(self, band: Band, copied: Copied, target_crcs: list[int]) -> None:
        """Bands come in order, so each stretch continues its target's CRC."""
        self.unverified += copied.unverified
        self.overflows[band.key] += copied.overflows
        for stretch, crc, length in zip(band.stretches, copied.crcs, copied.lengths, strict=True):
            target_crcs[stretch.target] = joined_crc(target_crcs[stretch.target], crc, length)


def _verified_object(unit: Unit[StoredObject, str], reading: Reading) -> tuple[ItemBytes, bool]:
    """With whether it lacks a checksum."""
    return unit.inputs[0].verified_bytes(reading), bool(reading.unverified)


def _holding(stored: ItemBytes, data: bytes) -> ItemBytes:
    """The same object with other bytes."""
    item = stored.item._replace(file_length=len(data), transforms=(), inside=None)
    return ItemBytes(stored.store, item, data)
