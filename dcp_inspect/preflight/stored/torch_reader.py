"""Kinds of checkpoint that torch's own readers cannot take, or take in their own way.

`report.py` calls `review_dialect`, unless the load goes through this package's storage reader.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Iterator

from dcp_inspect.findings import Finding
from dcp_inspect.formats.index import Index
from dcp_inspect.preflight.codes import CODES
from dcp_inspect.preflight.load import EXPORT, Load
from dcp_inspect.preflight.stored.hugging_face import review_hugging_face
from dcp_inspect.preflight.stored.imports import unimportable
from dcp_inspect.values.reader import Reader
from dcp_inspect.wording import quoted, some

_PACKAGE = "torch.distributed.checkpoint."
_TORCH_1_13 = "torch.distributed._shard.checkpoint."


def reader_for_rank(reader: Reader, rank: int) -> Reader:
    """What torch will see: `.metadata` if there is one, and otherwise only the rank's own."""
    seen = reader.index.dialect.index_seen_by(reader.store, reader.index, rank)
    return reader if seen is reader.index else Reader(reader.store, seen)


def review_dialect(load: Load) -> Iterator[Finding]:
    yield from _review_reader(load)
    yield from _review_metadata(load)


def _review_reader(load: Load) -> Iterator[Finding]:
    """Which reader the load needs, and which files that one would take."""
    index, rank = load.index, load.target.rank
    rank_metadata = index.dialect.rank_metadata(rank)
    if index.dialect.torch_reader == "HuggingFaceStorageReader":
        yield from review_hugging_face(load)
    elif load.own_reader:
        yield CODES.finding(
            "reader-needed",
            f"This is no DCP checkpoint ({index.dialect.title}), so dcp.load(checkpoint_id=...) "
            "cannot read it. The rest of this report assumes this package's reader.",
            f"Pass storage_reader=ckpt.storage_reader(). Or: {EXPORT}",
        )
    elif rank_metadata:
        yield _rank_local(index, rank, rank_metadata)
    else:
        yield from _review_stale_metadata(index)


def _review_stale_metadata(index: Index) -> Iterator[Finding]:
    shadowed = index.dialect.shadowed_metadata(index)
    if shadowed is None:
        return
    read, ignored = shadowed
    is_older = (index.listing[read].modified or 0) < (index.listing[ignored[0]].modified or 0)
    yield CODES.finding(
        "metadata-stale",
        f"torch will read `{read}` and ignore {some(ignored, 2)}, which a rank-local save "
        "wrote to the same folder. Only the later save's metadata describes the data files.",
        "Move the earlier save's metadata out of the folder.",
        file=read,
        severity="error" if is_older else "warning",
    )


def _review_metadata(load: Load) -> Iterator[Finding]:
    """Whether torch can unpickle the metadata, and use what it gets."""
    index = load.index
    absent, fault = unimportable(index.classes), _foreign_records(load)
    if any(name.startswith(_TORCH_1_13) for name in index.classes):
        message = "torch 1.13 wrote this checkpoint, with classes that today's torch cannot use."
        yield CODES.finding("format-unloadable", message, EXPORT)
    elif absent:
        yield CODES.finding(
            "module-missing",
            f"The metadata names {some(absent)}, which this Python cannot import, so torch will "
            'fail to unpickle it ("metadata is None").',
            f"Load it with the packages and the Python release that saved it. Or: {EXPORT}",
            file=index.metadata_files[0],
        )
    elif fault:
        message = (
            f"Another framework wrote the storage entries. They {fault}, so torch's reader raises."
        )
        fix = f"Load with that framework's storage reader. Or: {EXPORT}"
        yield CODES.finding("format-unloadable", message, fix, file=index.metadata_files[0])
    else:
        for flaw in index.dialect.review_metadata(load.reader.store, index, deep=True).flaws:
            if flaw.code == "metadata-garbled":
                yield CODES.finding("format-unloadable", flaw.what, flaw.fix, file=flaw.file)


def _foreign_records(load: Load) -> str:
    """Why torch's reader cannot use the storage entries, which we know by their fields alone."""
    classes, record = load.index.classes, load.index.attributes.get("storage_record")
    if not isinstance(record, tuple):
        return ""
    if f"{_PACKAGE}metadata.MetadataIndex" not in classes:
        return "are not listed under torch's MetadataIndex"
    name, fields = record
    module, _, last = name.rpartition(".")
    loaded = vars(sys.modules[module]).get(last) if module in sys.modules else None
    needed = ["relative_path", "offset", "length"]
    if load.target.reads_zstd:
        needed.append("transform_descriptors")
    for field in needed:
        if field not in fields and inspect.getattr_static(loaded, field, ...) is ...:
            fault = f"are of the class {quoted(name)}, which has no attribute {field}"
            if module and not loaded:
                fault += " (unless it inherits that: import it and ask again)"
            return fault
    return ""


def _rank_local(index: Index, rank: int, file: str) -> Finding:
    if index.metadata_files != (file,):
        state = "unreadable" if file in index.listing else "absent"
        message = f"Rank {rank} loads this rank-local save from {quoted(file)}, which is {state}."
        return CODES.finding("rank-metadata-missing", message, EXPORT, file=file, rank=rank)
    return CODES.finding(
        "rank-local-save",
        f"This is a rank-local save: rank {rank} sees only what rank {rank} wrote, and this report "
        "is about that part. Any other layout or world size loads with silent holes.",
        f"Keep the layout and the world size, and use torch 2.9 or later. Or: {EXPORT}",
        file=file,
        rank=rank,
    )
