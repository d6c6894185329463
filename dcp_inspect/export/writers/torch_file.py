"""One `torch.save` file with a nested state dict. Its tensors are streamed, as in every format."""

from __future__ import annotations

import pickle
from collections.abc import Sequence
from pathlib import Path

from dcp_inspect import mention
from dcp_inspect.errors import UNREADABLE, UnsupportedError, UsageError
from dcp_inspect.export.codes import CODES
from dcp_inspect.export.exported_tensor import ExportedTensor
from dcp_inspect.export.imports import hazard_findings
from dcp_inspect.export.lightning import META_FILE
from dcp_inspect.export.options import VERSION, VERSION_NAME, ExportOptions
from dcp_inspect.export.selection.contents import ExportContents
from dcp_inspect.export.writers.bands import Targets
from dcp_inspect.export.writers.output import Output
from dcp_inspect.export.writers.splicing import Spliced, splice
from dcp_inspect.findings import Finding
from dcp_inspect.formats.item_bytes import ItemBytes
from dcp_inspect.keys.selecting import nest
from dcp_inspect.values.imports import imports_in
from dcp_inspect.wording import byte_size, quoted, some
from dcp_inspect.writing import archives, pickling
from dcp_inspect.writing.archives import ZipLayout
from dcp_inspect.writing.pickling import Pickled

_FILE = "state.pt"
# A pickle of protocol 2 holds bytes as text, in up to two bytes each, with a 32-bit length.
_LARGEST_BYTES = 2**31 - 1


class _Storages:
    """The records that hold values. They are numbered in the order of the file."""

    def __init__(self, output: Output) -> None:
        self._output = output
        self.layout = ZipLayout(archives.TORCH_RECORDS)
        self.crcs: dict[str, int] = {}  # by record, of those that are written

    def copy_from(self, stored: ItemBytes, spliced: Spliced) -> None:
        """Those of the tensors inside an object."""
        for name, (start, length) in spliced.storages.items():
            at = self.layout.add(f"data/{name}", length)
            self.crcs[f"data/{name}"] = self._output.copy_bytes(stored, start, length, _FILE, at)

    def copy_tensors(self, tensors: Sequence[ExportedTensor]) -> dict[str, Pickled]:
        """Returns what stands for each in the pickle, by its name."""
        pickled, records, targets = {}, {}, {}
        for number, tensor in enumerate(tensors, len(self.crcs)):
            pickled[tensor.name] = pickling.pickled_tensor(tensor.dtype, tensor.shape, str(number))
            records[tensor.name] = f"data/{number}"
            start = self.layout.add(records[tensor.name], tensor.nbytes)
            targets[tensor.name] = Targets.whole(tensor.shape, _FILE, start)
        self._output.allocate(_FILE, self.layout.length)
        for name, (crc,) in self._output.copy_tensors(targets).items():
            self.crcs[records[name]] = crc
        return pickled


def write(contents: ExportContents, output: Output) -> Path:
    output.create(_FILE)
    storages = _Storages(output)
    top_level = Pickled(pickle.EMPTY_DICT)
    if contents.lightning:
        meta = _lightning_meta(contents.lightning.meta, contents.options, output)
        storages.copy_from(contents.lightning.meta, meta)
        top_level = meta.pickled

    values: dict[str, Pickled] = {}  # by new name
    for key, stored in output.sound_objects():
        try:
            spliced = _carried(key, stored, len(storages.crcs), contents.options, output)
            storages.copy_from(stored, spliced)
            values[contents.names[key]] = spliced.pickled
        except UNREADABLE as error:
            contents.lose(key, error)
    values |= storages.copy_tensors(contents.tensors())

    state = nest({name: values[name] for name in contents.paths if name in values}, contents.paths)
    if contents.lightning:
        contents.lightning.restore_empty_state(state)
    layout = storages.layout
    layout.add("data.pkl", pickling.whole_pickle(_updated(top_level, state)))
    layout.add(f".data/{VERSION_NAME}", str(VERSION).encode())
    for start, data in layout.frame(storages.crcs):
        output.write(_FILE, start, data)
    return output.folder / _FILE


def _lightning_meta(stored: ItemBytes, options: ExportOptions, output: Output) -> Spliced:
    """Lightning needs its entries as they are, so they cannot be carried as bytes."""
    spliced = splice(stored, 0)
    if spliced is None:
        raise UnsupportedError(
            f"Lightning needs the entries of {META_FILE} in the file, and its pickle has a form "
            f"that cannot be made part of another. Use {mention.option('format', 'dcp')}, and "
            f"copy {META_FILE}."
        )
    if spliced.obstacles and options.weights_only:
        raise UsageError(
            f"Lightning needs the entries of {META_FILE} in the file, and they need "
            f"{some(spliced.obstacles, 3)}, which a plain torch.load refuses. If you trust the "
            f"checkpoint, export it with {mention.option('weights_only', False)}."
        )
    if spliced.obstacles:
        output.findings += hazard_findings(META_FILE, imports_in(stored), options.allow_code)
        output.findings.append(_needs_trust(META_FILE, spliced))
    return spliced


def _updated(dictionary: Pickled, entries: dict[str, object]) -> Pickled:
    """Instructions that push this dict with these entries set in it."""
    items = b"".join(pickling.dump(key) + pickling.dump(value) for key, value in entries.items())
    return Pickled(dictionary + pickle.MARK + items + pickle.SETITEMS)


def _carried(
    key: str, stored: ItemBytes, first_storage: int, options: ExportOptions, output: Output
) -> Spliced:
    """The object itself where that is possible and allowed, and else its stored bytes."""
    spliced = splice(stored, first_storage)
    if spliced and not (spliced.obstacles and options.weights_only):
        if spliced.obstacles:
            output.findings += hazard_findings(key, imports_in(stored), options.allow_code)
            output.findings.append(_needs_trust(key, spliced))
        return spliced
    if stored.length > _LARGEST_BYTES:
        raise UnsupportedError(
            f"{quoted(key)} can only be carried as bytes, and is past the limit of "
            f"{byte_size(_LARGEST_BYTES)} for those. Try {mention.option('weights_only', False)}, "
            f"or {mention.option('format', 'dcp')}."
        )
    output.findings.append(_as_bytes(key, spliced))
    return Spliced(pickling.byte_string(stored.read(0, stored.length)), {}, ())


def _as_bytes(key: str, spliced: Spliced | None) -> Finding:
    cause = (
        f"it needs {some(spliced.obstacles, 3)}, which a plain torch.load refuses"
        if spliced
        else "its pickle has a form that cannot be made part of another"
    )
    again = f", or export with {mention.option('weights_only', False)}" if spliced else ""
    return CODES.finding(
        "object-as-bytes",
        f"{quoted(key)} is in the export as its stored bytes: {cause}.",
        f"If you trust it, use torch.load(io.BytesIO(value), weights_only=False){again}.",
        key,
    )


def _needs_trust(key: str, spliced: Spliced) -> Finding:
    return CODES.finding(
        "object-needs-trust",
        f"{quoted(key)} needs {some(spliced.obstacles, 3)}, so a plain torch.load refuses "
        "the file.",
        "torch.load(path, weights_only=False) opens it, and runs whatever the checkpoint names. Do "
        "that only if you trust the checkpoint.",
        key,
    )
