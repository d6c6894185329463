"""Would torch, too, take the metadata that was read here?"""

from __future__ import annotations

import numpy as np

from dcp_inspect import limits
from dcp_inspect.check.examination import RESTORE, Examination, Fault, only
from dcp_inspect.formats import dtypes, names
from dcp_inspect.formats.signatures import ZSTD
from dcp_inspect.formats.torch_records import KNOWN_NAMES, first_flaw, near_miss
from dcp_inspect.wording import byte_size, quoted, some

_REWRITE = (
    "Restore it from a copy. Or, if check(deep=True) finds no other error, "
    'ckpt.export(dest, format="dcp") writes the checkpoint anew.'
)


def check_pickles(exam: Examination, deep: bool) -> None:
    index = exam.index
    files = [
        name
        for name in index.metadata_files
        if name == names.METADATA or names.is_rank_metadata(name)
        if name in exam.listing and name not in index.unreadable_files
    ]
    if not files:
        return
    _check_names(exam, only(files))
    _check_paths(exam, only(files))
    if not deep:
        return
    if sum(exam.listing[name].size for name in files) > limits.AUDITED_BYTES:
        exam.not_checked["records"] = (
            "whether each record of the metadata is as torch writes it, since it is past the limit "
            f"of {byte_size(limits.AUDITED_BYTES)} for that"
        )
        return
    told = {fault.file for fault in exam.faults if fault.code == "metadata-garbled"}
    for name in files:
        flaw = first_flaw(exam.store.read(name, 0, exam.listing[name].size))
        if flaw and name not in told:
            what = f"{quoted(name)} is damaged, and torch's own load is likely to fail: {flaw}."
            exam.add(Fault("metadata-garbled", what, _REWRITE, file=name))


def _check_names(exam: Examination, file: str | None) -> None:
    index, unknown = exam.index, []
    for name in sorted(index.classes - KNOWN_NAMES):
        if (meant := near_miss(name, KNOWN_NAMES)) is None:
            if name.startswith("torch."):
                unknown.append(name)
            continue
        what = f"The metadata is damaged: it has {quoted(name)} for '{meant}'."
        if meant.removeprefix("torch.") not in dtypes.NAMES:
            exam.add(Fault("metadata-garbled", what, _REWRITE, file=file))
            continue
        hit = np.zeros(len(index.file), bool)
        for tensor in index.tensors.values():
            hit[tensor.rows] = f"torch.{tensor.dtype}" == name
        exam.add(Fault("metadata-garbled", what, RESTORE, file=file, rows=np.flatnonzero(hit)))
    for number, transforms in enumerate(index.transform_sets):
        for name in (name for name in transforms if near_miss(name, [ZSTD])):
            what = f"The metadata is damaged: it has {quoted(name)} for '{ZSTD}'."
            rows = np.flatnonzero(index.transform == number)
            exam.add(Fault("metadata-garbled", what, RESTORE, file=file, rows=rows))
    if unknown:
        what = (
            f"The metadata names {some(unknown)}, which no known release of torch writes there. It "
            "is from a newer or a changed torch, or is damaged."
        )
        fix = (
            "torch imports these names to load it. Try that with the torch that you will resume on."
        )
        exam.add(Fault("metadata-name-unknown", what, fix, file=file))


def _check_paths(exam: Examination, file: str | None) -> None:
    """A key is its nested path, joined by dots. Planners may rename it, but not by one bit."""
    for key, path in exam.index.paths.items():
        joined = ".".join(map(str, path))
        if joined != key and _one_bit_apart(key, joined):
            what = (
                f"The metadata is damaged: the key {quoted(key)} has the nested path "
                f"{quoted(joined)}, so one of the two is misspelt."
            )
            fix = f"{RESTORE} read(key) still gives the value."
            exam.add(Fault("metadata-garbled", what, fix, key=key, file=file))
            return


def _one_bit_apart(one: str, other: str) -> bool:
    bits = ((ord(a) ^ ord(b)).bit_count() for a, b in zip(one, other, strict=True))
    return len(one) == len(other) and sum(bits) == 1
