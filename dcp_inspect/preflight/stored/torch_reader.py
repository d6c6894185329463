"""Kinds of checkpoint that torch's own readers cannot take, or take in their own way."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Iterator
from contextlib import suppress

from dcp_inspect.errors import UNREADABLE, DamageError
from dcp_inspect.findings import Finding
from dcp_inspect.formats import names
from dcp_inspect.formats.dialects.safetensors_files import read_header
from dcp_inspect.formats.index import Index
from dcp_inspect.preflight.codes import CODES
from dcp_inspect.preflight.load import EXPORT, Load
from dcp_inspect.preflight.stored.pickles import unimportable
from dcp_inspect.values.reader import Reader
from dcp_inspect.values.scanning import Unit, scan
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
        yield from _hugging_face(load)
    elif load.own_reader:
        yield CODES.finding(
            "reader-needed",
            f"This is no DCP checkpoint ({index.dialect.title}), so dcp.load(checkpoint_id=...) "
            "cannot read it. The rest of this report assumes this package's reader.",
            f"Pass storage_reader=ckpt.storage_reader(). Or: {EXPORT}",
        )
    elif rank_metadata:
        yield _rank_local(index, rank, rank_metadata)
    elif others := sorted(filter(names.is_rank_metadata, index.listing)):
        times = [index.listing[name].modified or 0 for name in (names.METADATA, others[0])]
        yield CODES.finding(
            "metadata-stale",
            f"torch will read `.metadata` and ignore {some(others, 2)}, which a rank-local save "
            "wrote to the same folder. Only the later save's metadata describes the data files.",
            "Move the earlier save's metadata out of the folder.",
            file=names.METADATA,
            severity="error" if times[0] < times[1] else "warning",
        )


def _review_metadata(load: Load) -> Iterator[Finding]:
    """Whether torch can unpickle the metadata, and use what it gets."""
    index = load.index
    if any(name.startswith(_TORCH_1_13) for name in index.classes):
        message = "torch 1.13 wrote this checkpoint, with classes that today's torch cannot use."
        yield CODES.finding("format-unloadable", message, EXPORT)
    elif absent := unimportable(index.classes):
        yield CODES.finding(
            "module-missing",
            f"The metadata names {some(absent)}, which this Python cannot import, so torch will "
            'fail to unpickle it ("metadata is None").',
            f"Load it with the packages and the Python release that saved it. Or: {EXPORT}",
            file=index.metadata_files[0],
        )
    elif fault := _foreign_records(load):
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
    needed += ["transform_descriptors"] if load.target.reads_zstd else []
    for field in needed:
        if field not in fields and inspect.getattr_static(loaded, field, ...) is ...:
            unknown = (
                ""
                if loaded or not module
                else " (unless it inherits that: import it and ask again)"
            )
            return f"are of the class {quoted(name)}, which has no attribute {field}{unknown}"
    return ""


def _hugging_face(load: Load) -> Iterator[Finding]:
    index = load.index
    yield CODES.finding(
        "reader-needed",
        "This is a folder of safetensors files, which dcp.load(checkpoint_id=...) cannot read. "
        "The rest of this report assumes Hugging Face's reader.",
        "Pass storage_reader=dcp.HuggingFaceStorageReader(path), which needs torch 2.8.",
    )
    for file, error in index.unreadable_files.items():
        yield CODES.finding(error.code, str(error), "Run check() to see what is lost.", file=file)
    for key, files in index.conflicts.items():
        message = (
            f"{some(files)} and an earlier file give {quoted(key)} different shapes or dtypes."
        )
        yield CODES.finding("key-conflict", message, "Keep one model in the folder.", key)
    if load.reader.store.is_remote:
        message = "Hugging Face's reader opens only local files, and this folder is at a URL."
        yield CODES.finding("format-unloadable", message, f"Download the folder. Or: {EXPORT}")
    if deeper := [name for name in index.file_names if "/" in name]:
        message = (
            f"Hugging Face's reader does not look into subfolders, so it misses {some(deeper)}."
        )
        yield CODES.finding("format-unloadable", message, EXPORT, file=deeper[0])
    yield from _files_outside(load)
    yield from _differing_copies(load)


def _files_outside(load: Load) -> Iterator[Finding]:
    """That reader ignores the index, and takes every safetensors file in the folder."""
    known, loaded = set(load.index.file_names), {load.source[key] for key in load.matched}
    for name in load.index.listing:
        if name.endswith(".safetensors") and "/" not in name and name not in known:
            start = (
                f"{quoted(name)} is no part of this model, but Hugging Face's reader takes it too"
            )
            fix = f"Move it out of the folder. Or: {EXPORT}"
            try:
                keys = [key for key in read_header(load.reader.store, name) if key in loaded]
            except DamageError as error:
                message = f"{start}, and raises. {error}"
                yield CODES.finding("format-unloadable", message, fix, file=name)
                continue
            if keys:
                message = f"{start}. It also has {some(keys, 3)}, and either file's values may win."
                yield CODES.finding("key-conflict", message, fix, keys[0], name)


def _differing_copies(load: Load) -> Iterator[Finding]:
    """Without an index, the files of an earlier save look just like replicas."""
    units = []
    for key in load.matched:
        if (tensor := load.tensor(key)) and len(set(tensor.chunks)) < len(tensor.chunks):
            with suppress(*UNREADABLE):  # other findings tell of that
                units.append(Unit([load.reader.source(tensor.key)], key))
    total = sum(unit.nbytes for unit in units)
    with scan(lambda u, r: len(u.inputs[0].alternatives(r)), units, "Comparing", total) as answers:
        differing = [unit.detail for unit, count in answers if count != 1]
    for key in differing:
        files = some({item.file: None for item in load.index.items(load.source[key])})
        message = f"{files} hold different values for {quoted(key)}, and either may win."
        yield CODES.finding("key-conflict", message, "Keep one model in the folder.", key)


def _rank_local(index: Index, rank: int, own: str) -> Finding:
    if index.metadata_files != (own,):
        state = "unreadable" if own in index.listing else "absent"
        message = f"Rank {rank} loads this rank-local save from {quoted(own)}, which is {state}."
        return CODES.finding("rank-metadata-missing", message, EXPORT, file=own, rank=rank)
    return CODES.finding(
        "rank-local-save",
        f"This is a rank-local save: rank {rank} sees only what rank {rank} wrote, and this report "
        "is about that part. Any other layout or world size loads with silent holes.",
        f"Keep the layout and the world size, and use torch 2.9 or later. Or: {EXPORT}",
        file=own,
        rank=rank,
    )
