"""One `torch.save` file with a nested state dict. Its tensors are streamed, as in every format."""

from __future__ import annotations

import zlib
from contextlib import closing
from dataclasses import dataclass, field

from dcp_inspect.errors import UnsupportedError
from dcp_inspect.export import pickles
from dcp_inspect.export.bands import Targets
from dcp_inspect.export.copying import UNREADABLE, OutputFiles
from dcp_inspect.export.job import Job, Object
from dcp_inspect.export.options import VERSION, VERSION_NAME
from dcp_inspect.export.sources import blocks
from dcp_inspect.export.splicing import Spliced, splice
from dcp_inspect.export.zips import TORCH_RECORDS, ZipLayout
from dcp_inspect.findings import Finding
from dcp_inspect.formats.item_bytes import ItemBytes
from dcp_inspect.keys.selecting import nest
from dcp_inspect.wording import byte_size, quoted, some

FILE = "state.pt"
# A pickle of protocol 2 holds bytes as text, in up to two bytes each, with a 32-bit length.
_LARGEST_BYTES = 2**31 - 1


@dataclass
class _Archive:
    output: OutputFiles
    layout: ZipLayout = field(default_factory=lambda: ZipLayout(TORCH_RECORDS))
    crcs: dict[str, int] = field(default_factory=dict)  # of the storages so far

    def copy_storage(self, name: str, source: ItemBytes, start: int, length: int) -> None:
        at, crc = self.layout.add(f"data/{name}", length), 0
        for block in blocks(source, start, length):
            self.output.write(FILE, at, block)
            at, crc = at + len(block), zlib.crc32(block, crc)
        self.crcs[f"data/{name}"] = crc


def write(job: Job) -> None:
    job.create(FILE)
    with closing(OutputFiles(job.folder)) as output:
        archive = _Archive(output)
        values = _add_objects(job, archive) | _add_tensors(job, archive)
        state = nest({name: values[name] for name in job.paths if name in values}, job.paths)
        archive.layout.add("data.pkl", pickles.START + pickles.dump(state) + pickles.STOP)
        archive.layout.add(f".data/{VERSION_NAME}", str(VERSION).encode())
        for start, data in archive.layout.frame(archive.crcs):
            output.write(FILE, start, data)


def _add_tensors(job: Job, archive: _Archive) -> dict[str, pickles.Pickled]:
    values, records, targets = {}, {}, {}
    for number, tensor in enumerate(job.tensors, len(archive.crcs)):
        values[tensor.name] = pickles.tensor(tensor.dtype, tensor.shape, str(number), tensor.nbytes)
        records[tensor.key] = f"data/{number}"
        start = archive.layout.add(records[tensor.key], tensor.nbytes)
        targets[tensor.key] = Targets.whole(tensor.shape, FILE, start)
    for key, crcs in job.copy_tensors(targets, needs_crcs=True).items():
        archive.crcs[records[key]] = crcs.item(0)
    return values


def _add_objects(job: Job, archive: _Archive) -> dict[str, pickles.Pickled]:
    values = {}
    for entry, source in job.sound_objects():
        try:
            values[entry.name] = _add_object(job, archive, entry, source)
        except UNREADABLE as error:
            job.losses.add(entry.key, error)
    return values


def _add_object(job: Job, archive: _Archive, entry: Object, source: ItemBytes) -> pickles.Pickled:
    spliced = splice(source, len(archive.crcs))
    if spliced is None or (spliced.obstacles and job.options.weights_only):
        if source.length > _LARGEST_BYTES:
            raise UnsupportedError(
                f"{quoted(entry.key)} can only be carried as bytes, and is past the limit of "
                f'{byte_size(_LARGEST_BYTES)} for those. Try weights_only=False, or format="dcp".'
            )
        job.findings.append(_as_bytes(entry, spliced))
        return pickles.byte_string(source.read(0, source.length))
    if spliced.obstacles:
        job.findings.append(_needs_trust(entry, spliced))
    for name, (start, length) in spliced.storages.items():
        archive.copy_storage(name, source, start, length)
    return spliced.pickled


def _as_bytes(entry: Object, spliced: Spliced | None) -> Finding:
    cause = (
        f"it needs {some(spliced.obstacles, 3)}, which a plain torch.load refuses"
        if spliced
        else "its pickle has a form that cannot be made part of another"
    )
    again = ", or export with weights_only=False" if spliced else ""
    return Finding(
        "warning",
        "object-as-bytes",
        f"{quoted(entry.key)} is in the export as its stored bytes: {cause}.",
        f"If you trust it, use torch.load(io.BytesIO(value), weights_only=False){again}.",
        key=entry.key,
    )


def _needs_trust(entry: Object, spliced: Spliced) -> Finding:
    return Finding(
        "warning",
        "object-needs-trust",
        f"{quoted(entry.key)} needs {some(spliced.obstacles, 3)}, so a plain torch.load refuses "
        "the file.",
        "torch.load(path, weights_only=False) opens it, and runs whatever the checkpoint names. Do "
        "that only if you trust the checkpoint.",
        key=entry.key,
    )
