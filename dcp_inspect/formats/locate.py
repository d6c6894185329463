"""From what a user typed to a checkpoint's folder and its index.

`open` calls `open_index`. The path may name the folder, one of its files, or a folder above it that
holds only one checkpoint. A *loose* checkpoint is made of files that may as well be side files,
such as one `torch.save` file, so it counts only where there is no other.
"""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from dcp_inspect import limits, mention
from dcp_inspect.errors import (
    NotFoundError,
    StorageError,
    UnsupportedError,
    UsageError,
)
from dcp_inspect.formats import names, signatures
from dcp_inspect.formats.dialects import is_checkpoint, loose_entries, read_index, refuse_parts
from dcp_inspect.formats.index import Index
from dcp_inspect.storage.paths import PathLike, store_at
from dcp_inspect.storage.store import Listing, LocalStore, Store
from dcp_inspect.wording import near_names, some


class _SearchedFolder(NamedTuple):
    store: Store
    listing: Listing
    enclosing: Listing  # of the checkpoint that it lies in or, if there is none, of the top folder


def open_index(
    path: PathLike, storage_options: Mapping[str, Any] | None = None
) -> tuple[Store, Index]:
    store, listing, file = find_folder(path, storage_options)
    return store, read_index(store, listing.files, file)


def find_folder(
    path: PathLike, storage_options: Mapping[str, Any] | None
) -> tuple[Store, Listing, str | None]:
    """With the file in it that the path names, if any."""
    store = store_at(path, storage_options)
    listing, file = store.list(), None
    if listing is None:
        store, listing, file = _folder_of_file(store)
    elif not is_checkpoint(listing.files):
        store, listing = _only_checkpoint_below(store, listing)
    return store, listing, file


def checkpoints_below(
    store: Store, listing: Listing, nested: bool = False, loose: bool = False
) -> Iterator[tuple[Store, Listing]]:
    """Every checkpoint under a folder, damaged ones included, level by level in natural order.

    With `nested`, also those in the folder of another. With `loose`, the folders of loose ones.
    """
    level = [_SearchedFolder(store, listing, listing)]
    visited = 0
    seen: set[str] = set()
    for _ in range(limits.SEARCH_DEPTH):
        visited += sum(len(folder.listing.folders) for folder in level)
        if visited > limits.SEARCH_FOLDERS:
            raise UnsupportedError(
                f"The search below {store.quoted()} stopped at the limit of "
                f"{limits.SEARCH_FOLDERS:,} folders. Give a folder nearer the checkpoints."
            )
        children = []
        for folder in level:
            for name in sorted(folder.listing.folders, key=names.natural_order):
                child = folder.store.child(name)
                if not name.startswith((".", "__MACOSX")) and not _is_alias(child, store, seen):
                    children.append((name, child, folder.enclosing))
        listings = store.map(_list_if_allowed, [child for _, child, _ in children])
        level = []
        for (name, child, enclosing), found in zip(children, listings, strict=True):
            if found is None:
                continue
            if not (loose_entries(found.files) if loose else is_checkpoint(found.files)):
                level.append(_SearchedFolder(child, found, enclosing))
            elif not _belongs_to_parent(name, found, enclosing):
                yield child, found
                if nested:
                    level.append(_SearchedFolder(child, found, found))


def _belongs_to_parent(name: str, listing: Listing, parent: Listing) -> bool:
    """Some writers keep data files in subfolders of any depth, as Hugging Face's does."""
    if any(map(names.is_metadata, listing.files)) or not is_checkpoint(parent.files):
        return False
    has_distcp = any(file.endswith(".distcp") for file in listing.files)
    return names.METADATA in parent.files if has_distcp else name == "sharded"


def _is_alias(folder: Store, top: Store, seen: set[str]) -> bool:
    """Whether this is a link such as `latest`, to a folder that the search meets anyway."""
    if not isinstance(folder, LocalStore) or not isinstance(top, LocalStore):
        return False
    if not os.path.islink(folder.root):
        return False
    target, root = Path(folder.root).resolve(), Path(top.root).resolve()
    if str(target) in seen or root.is_relative_to(target):
        return True
    seen.add(str(target))
    inside = target.is_relative_to(root)
    return inside and not any(part.startswith(".") for part in target.relative_to(root).parts)


def _list_if_allowed(folder: Store) -> Listing | None:
    try:
        return folder.list()
    except StorageError as error:
        if isinstance(error.__cause__, PermissionError):  # such as lost+found
            return None
        raise


def _only_checkpoint_below(store: Store, listing: Listing) -> tuple[Store, Listing]:
    found = list(checkpoints_below(store, listing))
    if not found and loose_entries(listing.files):
        return store, listing
    if not found:
        found = list(checkpoints_below(store, listing, loose=True))
        if found:
            refuse_parts(found[0][0], found[0][1].files)
    if len(found) == 1:
        return found[0]
    if found:
        raise UsageError(
            f"{store.quoted()} holds {len(found):,} checkpoints: "
            f"{some([child.label for child, _ in found], 20)}. Open one of them, or compare their "
            f"health with {mention.call('scan')}."
        )
    entries = sorted([*listing.files, *(f"{name}/" for name in listing.folders)])
    if not entries:
        raise NotFoundError(
            f"{store.quoted()} is an empty folder. The save may have failed before it wrote "
            "anything, or have gone to another node's disk. Check the path and the job's log."
        )
    raise NotFoundError(
        f"There is no checkpoint in {store.quoted()} or the {limits.SEARCH_DEPTH} levels below it: "
        f"it holds {some(entries)}. Give the folder with `.metadata` and the `.distcp` files, or "
        "with `.safetensors` or torch.save files."
    )


def _folder_of_file(store: Store) -> tuple[Store, Listing, str]:
    folder, name = store.parent()
    is_above_buckets = folder.is_remote and not folder.root
    listing = None if is_above_buckets else folder.list()
    if listing is None:
        store.require_reachable()
    if listing is None or name not in listing.files:
        if listing and name == names.METADATA and is_checkpoint(listing.files):
            return folder, listing, name
        similar = near_names(name, [*listing.folders, *listing.files]) if listing else []
        hint = "Check the path."
        if similar:
            hint = f"Did you mean {some([folder.join(n) for n in similar])}?"
        elif listing is None and store.label.startswith(("http://", "https://")):
            hint = "Or its folder has no index page, which is needed to open anything in it."
        raise NotFoundError(f"{store.quoted()} does not exist, or is a broken link. {hint}")
    beside_metadata = any(map(names.is_metadata, listing.files))
    if beside_metadata or is_checkpoint([name]) or loose_entries({name: listing.files[name]}):
        return folder, listing, name
    head = folder.read(name, 0, signatures.POINTER_BYTES)
    signatures.refuse_pointer(head, store.quoted())
    if signatures.is_torch_save(head):
        return folder, listing, name
    if signatures.is_packed(head):
        raise UsageError(f"{store.quoted()} is an archive. Unpack it, and open the folder inside.")
    raise UsageError(
        f"{store.quoted()} is a file, and no part of a distributed checkpoint, nor written by "
        "torch.save. Give the folder with `.metadata` and the `.distcp` files."
    )
