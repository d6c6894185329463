"""What differs between kinds of checkpoint once their index is read.

Every index has a `Dialect`. Code above `formats` calls its methods and reads its abilities, and
never asks which format it is. The base class suits a checkpoint with nothing special about it, such
as a state dict in memory. The modules in `dialects/` override what their files need.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import TYPE_CHECKING, Literal

from dcp_inspect.findings import Severity
from dcp_inspect.formats import names
from dcp_inspect.geometry.boxes import Ints
from dcp_inspect.storage.store import FileInfo, Store
from dcp_inspect.wording import quoted, some

if TYPE_CHECKING:
    from dcp_inspect.formats.index import Index, TensorEntry

RESTORE_FILE = "Restore the file from a copy of this save, or resume from another checkpoint."
COPY_AGAIN = "Copy it again from where it was saved, or use another checkpoint."


@dataclass(frozen=True, eq=False)
class Flaw:
    """Something that a dialect finds wrong with its files. `check` makes a finding of it."""

    code: str
    what: str
    fix: str
    _: KW_ONLY
    severity: Severity | None = None  # if it is not the usual one of its code
    key: str | None = None
    file: str | None = None
    rank: int | None = None
    lost_rows: Ints | None = None
    lost_keys: tuple[str, ...] = ()


@dataclass
class Review:
    """`not_checked` says what the files cannot show, under an id for each aspect."""

    flaws: list[Flaw] = field(default_factory=list)
    not_checked: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Dialect:
    title: str
    """For people."""
    repeats_replicas: bool = False
    """Several files may hold the same chunk. Elsewhere a repeat is an overlap."""
    deduplicated: bool = True
    """As a rule, one of a replica's holders was chosen to write it."""
    idle_ranks_leave_files: bool = True
    """A rank with nothing to write still shows, as an empty file."""
    loads_by_slices: bool = False
    """torch maps the files and reads just what a rank needs, and not whole items."""
    items_share_storages: bool = False
    """Items are views of storages, so they may overlap, and do not add up to their file."""
    shares_folder: bool = False
    """The other files in its folder are no part of it, and may be other checkpoints."""
    torch_reader: Literal["FileSystemReader", "HuggingFaceStorageReader"] | None = None
    """Which of torch's storage readers loads it, if any does."""
    sharding: str | None = None
    """How it was saved, for people, where the format tells that and the chunks do not."""

    # A summary calls these.

    def describe(self, index: Index) -> str:
        return self.title

    def writer(self, index: Index) -> str:
        """What wrote the files, with the evidence for it."""
        return "torch release unknown"

    def cautions(self, index: Index) -> list[str]:
        """What a reader must know of how the keys were made."""
        return list(index.remarks)

    # A check calls these, in this order.

    def source_files(self, index: Index, listing: Mapping[str, FileInfo]) -> list[str]:
        """The files that the index is read from, in a folder with this listing."""
        return list(index.metadata_files)

    def is_outdated(self, index: Index, listing: Mapping[str, FileInfo]) -> bool:
        """Whether the index must be read again, for a folder that now has this listing."""
        sources = self.source_files(index, listing)
        return any(index.listing.get(name) != listing.get(name) for name in sources)

    def files_describing_themselves(self, index: Index) -> set[str]:
        """The data files that the index is read from, so that no other file speaks for them."""
        return set(index.file_names).intersection(self.source_files(index, index.listing))

    def conflict(self, key: str, files: tuple[str, ...]) -> Flaw:
        """These files give a key another shape or dtype than an earlier one does."""
        what = f"{some(files)} and an earlier file give {quoted(key)} different shapes or dtypes."
        fix = "The folder holds files of different models or saves. Keep each in its own folder."
        file = files[0] if len(files) == 1 else None
        return Flaw(
            "key-conflict", what, fix, severity="error", key=key, file=file, lost_keys=(key,)
        )

    def review_folder(self, store: Store, index: Index) -> Review:
        """Whether the files that describe the save are complete, and from one save."""
        return Review()

    def review_metadata(self, store: Store, index: Index, deep: bool) -> Review:
        """Whether the program that wrote the metadata would take it, as it was taken here."""
        return Review()

    def last_written(self, index: Index) -> str | None:
        """The file that a save writes last, and that so marks its end. None if there is none."""
        return None

    def unfinished_save(self, index: Index, listing: Mapping[str, FileInfo]) -> str | None:
        """A file in this listing that a later save leaves if it is killed in its last step."""
        return None

    def trailing_bytes(self, name: str, what: str) -> Flaw:
        """What follows from bytes after the last item of a file, which `what` reports."""
        fix = (
            "torch ignores them. Unless keys were taken out of the metadata on purpose, the file "
            "was appended to or is from another save: compare it with a copy."
        )
        return Flaw("file-too-long", what, fix, file=name)

    def unused_data_files(self, index: Index, is_damaged: bool) -> list[str]:
        """The files in the folder that look like a part of this save, but that no load reads."""
        used = set(index.file_names)
        filled = (name for name, info in index.listing.items() if info.size)
        return [name for name in filled if names.is_data(name) and name not in used]

    # Preflight and recovery call these.

    def shadowed_metadata(self, index: Index) -> tuple[str, list[str]] | None:
        """If two saves left metadata here: the file that torch reads, and those that it ignores."""
        return None

    def can_guide_recovery(self, index: Index) -> bool:
        """Whether this index can name the items of a later save that has lost its metadata."""
        return False

    # Reads and exports call these when files are lost.

    def may_continue_in(self, index: Index, tensor: TensorEntry, lost_file: str) -> bool:
        """Whether a tensor may be larger than the index says, with its end in a lost file."""
        return False

    def files_with_unknown_keys(self, index: Index) -> list[str]:
        """The unreadable files that may have held keys which nothing else lists."""
        return list(index.unreadable_files)

    # These are for saves in which each rank describes only its own items.

    def rank_metadata(self, rank: int | None) -> str | None:
        """The file that torch shows this rank when it loads. None if all ranks share one."""
        return None

    def read_part(self, store: Store, index: Index, source: str) -> Index | None:
        """The index of one source file alone, with the keys that conflict. None if it has none."""
        return None

    def index_seen_by(self, store: Store, index: Index, rank: int) -> Index:
        """What torch's reader shows a loading rank."""
        return index

    def without_metadata(self) -> Dialect:
        """The dialect of an index that was rebuilt for the same kind of data files."""
        return self


@dataclass(frozen=True)
class SelfDescribing(Dialect):
    """The index comes from the data files, so a lost file takes its description with it."""

    repeats_replicas: bool = True
    loads_by_slices: bool = True

    def source_files(self, index: Index, listing: Mapping[str, FileInfo]) -> list[str]:
        return [*index.metadata_files, *index.file_names]

    def files_with_unknown_keys(self, index: Index) -> list[str]:
        # Its only metadata is Hugging Face's index, which lists every key.
        return [] if index.metadata_files else list(index.unreadable_files)


@dataclass(frozen=True)
class Archives(SelfDescribing):
    """Each file is one `torch.save` archive of many items."""

    deduplicated: bool = False
    items_share_storages: bool = True

    def writer(self, index: Index) -> str:
        return "torch.save"

    def is_outdated(self, index: Index, listing: Mapping[str, FileInfo]) -> bool:
        # With all files gone there is nothing to read, and the old index tells what was lost.
        is_gone = listing.keys().isdisjoint(self.source_files(index, listing))
        return not is_gone and super().is_outdated(index, listing)

    def unused_data_files(self, index: Index, is_damaged: bool) -> list[str]:
        return []  # safetensors or DCP files beside it are another checkpoint
