"""Would torch, too, take the DCP metadata that was read here? Our reader forgives more than it.

`Dcp.review_metadata` calls `audit`, for `check` and for preflight.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from dcp_inspect import limits, mention
from dcp_inspect.formats import dtypes, names
from dcp_inspect.formats.dialect import RESTORE_FILE, Flaw, Review
from dcp_inspect.formats.index import Index
from dcp_inspect.formats.signatures import ZSTD
from dcp_inspect.formats.torch_records import KNOWN_NAMES, first_flaw, near_miss
from dcp_inspect.storage.store import Store
from dcp_inspect.wording import byte_size, quoted, some

_GARBLED = "metadata-garbled"


def audit(store: Store, index: Index, deep: bool) -> Review:
    """Without `deep`, only what the index already holds is looked at."""
    files = []
    for name in index.metadata_files:
        is_finished = name == names.METADATA or names.is_rank_metadata(name)
        if is_finished and name in index.listing and name not in index.unreadable_files:
            files.append(name)
    review = Review()
    if not files:
        return review
    only_file = files[0] if len(files) == 1 else None
    review.flaws += _misspelt_classes(index, only_file)
    review.flaws += _misspelt_transforms(index, only_file)
    review.flaws += _misspelt_key(index, only_file)
    if not deep:
        return review
    if sum(index.listing[name].size for name in files) > limits.AUDITED_BYTES:
        review.not_checked["records"] = (
            "whether each record of the metadata is as torch writes it, since it is past the limit "
            f"of {byte_size(limits.AUDITED_BYTES)} for that"
        )
        return review
    reported = {flaw.file for flaw in review.flaws if flaw.code == _GARBLED}
    unreported = [name for name in files if name not in reported]
    contents = store.map(lambda name: store.read(name, 0, index.listing[name].size), unreported)
    for name, data in zip(unreported, contents, strict=True):
        problem = first_flaw(data)
        if problem:
            what = f"{quoted(name)} is damaged, and torch's own load is likely to fail: {problem}."
            review.flaws.append(Flaw(_GARBLED, what, _advice_to_rewrite(), file=name))
    return review


def _misspelt_classes(index: Index, file: str | None) -> Iterator[Flaw]:
    unknown = []
    for name in sorted(index.classes - KNOWN_NAMES):
        meant = near_miss(name, KNOWN_NAMES)
        if meant is None:
            if name.startswith("torch."):
                unknown.append(name)
            continue
        what = f"The metadata is damaged: it has {quoted(name)} for '{meant}'."
        if meant.removeprefix("torch.") not in dtypes.NAMES:
            yield Flaw(_GARBLED, what, _advice_to_rewrite(), file=file)
            continue
        has_dtype = np.zeros(len(index.file), bool)
        for tensor in index.tensors.values():
            has_dtype[tensor.rows] = f"torch.{tensor.dtype}" == name
        yield Flaw(_GARBLED, what, RESTORE_FILE, file=file, lost_rows=np.flatnonzero(has_dtype))
    if unknown:
        what = (
            f"The metadata names {some(unknown)}, which no known release of torch writes there. It "
            "is from a newer or a changed torch, or is damaged."
        )
        fix = (
            "torch imports these names to load it. Try that with the torch that you will resume on."
        )
        yield Flaw("metadata-name-unknown", what, fix, file=file)


def _misspelt_transforms(index: Index, file: str | None) -> Iterator[Flaw]:
    for number, transforms in enumerate(index.transform_sets):
        for name in transforms:
            if near_miss(name, [ZSTD]):
                what = f"The metadata is damaged: it has {quoted(name)} for '{ZSTD}'."
                rows = np.flatnonzero(index.transform == number)
                yield Flaw(_GARBLED, what, RESTORE_FILE, file=file, lost_rows=rows)


def _misspelt_key(index: Index, file: str | None) -> Iterator[Flaw]:
    """A key is its nested path, joined by dots. Planners may rename it, but not by one bit."""
    for key, path in index.paths.items():
        joined = ".".join(map(str, path))
        if joined != key and _one_bit_apart(key, joined):
            what = (
                f"The metadata is damaged: the key {quoted(key)} has the nested path "
                f"{quoted(joined)}, so one of the two is misspelt."
            )
            fix = f"{RESTORE_FILE} {mention.call('read', 'key')} still gives the value."
            yield Flaw(_GARBLED, what, fix, key=key, file=file)
            return


def _one_bit_apart(one: str, other: str) -> bool:
    if len(one) != len(other):
        return False
    return sum((ord(a) ^ ord(b)).bit_count() for a, b in zip(one, other, strict=True)) == 1


def _advice_to_rewrite() -> str:
    return (
        f"Restore it from a copy. Or, if {mention.call('check', deep=True)} finds no other error, "
        f"{mention.call('ckpt.export', 'dest', format='dcp')} writes the checkpoint anew."
    )
