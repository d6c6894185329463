"""Kinds of checkpoint that stock torch cannot load, or loads in its own way."""

from __future__ import annotations

from collections.abc import Iterator

from dcp_inspect.findings import Finding
from dcp_inspect.formats import names
from dcp_inspect.formats.dialects import dcp_metadata
from dcp_inspect.formats.index import Index
from dcp_inspect.preflight.modules import unimportable
from dcp_inspect.storage.store import Store
from dcp_inspect.wording import quoted, some

EXPORT = 'Make an ordinary checkpoint of it with export(dest, format="dcp"), and load that.'
_TORCH_1_13 = "torch.distributed._shard.checkpoint."


def index_for_rank(store: Store, index: Index, rank: int) -> Index:
    """What torch will see: `.metadata` if there is one, and otherwise only the rank's own."""
    if not index.dialect.metadata_per_rank:
        return index
    own = names.METADATA if names.METADATA in index.listing else f"__{rank}.metadata"
    if own not in index.listing or own in index.unreadable_files or index.metadata_files == (own,):
        return index
    return dcp_metadata.read_index(store, index.listing, [own])


def review_dialect(index: Index, rank: int) -> Iterator[Finding]:
    if index.dialect.needs_hugging_face_reader:
        yield from _hugging_face(index)
    elif index.dialect.metadata_per_rank:
        yield _rank_local(index, rank)
    elif others := sorted(filter(names.is_rank_metadata, index.listing)):
        times = [index.listing[name].modified or 0 for name in (names.METADATA, others[0])]
        yield Finding(
            "error" if times[0] < times[1] else "warning",
            "metadata-stale",
            f"torch will read `.metadata` and ignore {some(others, 2)}, which a rank-local save "
            "wrote to the same folder. Only the later save's metadata describes the data files.",
            "Move the earlier save's metadata out of the folder.",
            file=names.METADATA,
        )
    if any(name.startswith(_TORCH_1_13) for name in index.classes):
        message = "torch 1.13 wrote this checkpoint, with classes that today's torch cannot use."
        yield Finding("error", "format-unloadable", message, EXPORT)
    elif absent := unimportable(index.classes):
        yield Finding(
            "error",
            "module-missing",
            f"The metadata names {some(absent)}, which this Python cannot import, so torch will "
            'fail to unpickle it ("metadata is None").',
            f"Load it with the packages and the Python release that saved it. Or: {EXPORT}",
            file=index.metadata_files[0],
        )


def _hugging_face(index: Index) -> Iterator[Finding]:
    yield Finding(
        "warning",
        "reader-needed",
        "This is a folder of safetensors files, which dcp.load(checkpoint_id=...) cannot read. "
        "The rest of this report assumes Hugging Face's reader.",
        "Pass storage_reader=dcp.HuggingFaceStorageReader(path), which needs torch 2.8.",
    )
    for file, error in index.unreadable_files.items():
        yield Finding(
            "error", error.code, str(error), "Run check() to see what is lost.", file=file
        )
    for key, files in index.conflicts.items():
        message = (
            f"{some(files)} and an earlier file give {quoted(key)} different shapes or dtypes."
        )
        yield Finding("error", "key-conflict", message, "Keep one model in the folder.", key)


def _rank_local(index: Index, rank: int) -> Finding:
    own = f"__{rank}.metadata"
    if index.metadata_files != (own,):
        state = "unreadable" if own in index.listing else "absent"
        message = f"Rank {rank} loads this rank-local save from {quoted(own)}, which is {state}."
        return Finding("error", "rank-metadata-missing", message, EXPORT, file=own, rank=rank)
    return Finding(
        "warning",
        "rank-local-save",
        f"This is a rank-local save: rank {rank} sees only what rank {rank} wrote, and this report "
        "is about that part. Any other layout or world size loads with silent holes.",
        f"Keep the layout and the world size, and use torch 2.9 or later. Or: {EXPORT}",
        file=own,
        rank=rank,
    )
