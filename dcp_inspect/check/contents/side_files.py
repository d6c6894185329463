"""Verify the files beside the shards. A trainer needs its `optimizer.pt` as much as them."""

from __future__ import annotations

import json
import re
from concurrent.futures import Executor
from contextlib import suppress
from dataclasses import replace
from typing import Literal

from dcp_inspect import limits
from dcp_inspect.check.contents.deep import inspected
from dcp_inspect.check.contents.items import Flawed, Sound
from dcp_inspect.check.examination import Examination, Fault, lfs_pointer
from dcp_inspect.check.imports import note_file_imports
from dcp_inspect.errors import DamageError, StorageError, UnsupportedError
from dcp_inspect.formats import names, signatures
from dcp_inspect.formats.dialect import RESTORE_FILE
from dcp_inspect.formats.dialects.safetensors_files import read_header
from dcp_inspect.formats.index import Item
from dcp_inspect.formats.seal_file import is_seal
from dcp_inspect.formats.step_names import is_part, is_part_of
from dcp_inspect.formats.torchzip.zip_records import END_MARK, LOCAL_HEADER_MARK
from dcp_inspect.storage.snapshot import require_unchanged
from dcp_inspect.storage.store import BLOCK_BYTES, Store, stays_inside
from dcp_inspect.tasks import run_tasks
from dcp_inspect.values.reader import Reader
from dcp_inspect.wording import counted, quoted, some

_Verdict = Flawed | Literal["sound", "unknown", "torch"]

_ALWAYS_TORCH = (".pt", ".pth", ".pth.tar")
_OFTEN_TORCH = (".bin", ".ckpt", ".pkl")
# TorchScript, torch.package and torch.export also write zips named .pt, with other rules.
_PROGRAM_RECORDS = (b"/constants.pkl", b"/extern_modules", b"/archive_format", b"serialized_export")
_NUMPY_START, _DEFLATED = b"\x93NUMPY", b"\x08\x00"
_DIRECTORY_BYTES = 2**16
_PIECE_OF_ANOTHER = re.compile(r"\.(distcp|safetensors|json|bin|ckpt|pkl|pth|pt)(?![a-z]|\.tar$).")
_MODEL_SHARD = re.compile(r"-[0-9]{5}-of-[0-9]{5}\.safetensors$")
_MARKER = re.compile(r"_?(save_)?(done|finished|completed?|success|ready)(_?(rank_?)?\d+)?\.\w+")
# Python's own .pth files list folders. An error page that a failed download saved does not.
_PATH_LINE = re.compile(rb"|#.*|import .*|[\w:~-]*[./\\][\w./\\:~-]*")
_NO_ARCHIVE = "it is no whole torch.save archive"


def sealed_side_files(exam: Examination) -> list[str]:
    return list(filter(_is_shown, exam.reader.side_files()))


def _is_shown(name: str) -> bool:
    return not name.startswith(".") and not is_seal(name) and stays_inside(name)


def check_side_files(exam: Examination, executor: Executor | None) -> None:
    used = {*exam.index.file_names}
    unused = (name for name in filter(names.is_safetensors, exam.listing) if name not in used)
    files = [*sealed_side_files(exam), *filter(stays_inside, unused)]
    verdicts = _verdicts(exam.reader, files, executor)
    verdicts |= {f"../{name}": verdict for name, verdict in _of_the_step(exam, executor).items()}
    for name, flaw in verdicts.items():
        if isinstance(flaw, Flawed) and flaw.code == "lfs-pointer":
            exam.add(lfs_pointer(name))
        elif isinstance(flaw, Flawed):
            what = f"The side file {quoted(name)} is damaged: {flaw.reason}."
            exam.add(Fault("side-file-damaged", what, RESTORE_FILE, file=name))
    if sound := [name for name in verdicts if verdicts[name] == "sound"]:
        exam.checked["side-files"] = _side_files(sound)
    if unknown := [name for name in verdicts if verdicts[name] == "unknown"]:
        exam.not_checked["side-files"] = f"{_side_files(unknown)}, of no form that can be verified"


def _of_the_step(exam: Examination, executor: Executor | None) -> dict[str, _Verdict]:
    """A step of several checkpoints has its scheduler and RNG states in the folder above."""
    parent, own = exam.store.parent()
    if not is_part(own) or exam.index.dialect.shares_folder:
        return {}
    try:
        listing = parent.list()
    except StorageError:
        exam.not_checked["step-files"] = "the files in the folder above, which cannot be listed"
        return {}
    found = listing.files if listing else {}
    others = (
        name for name in found if not name.endswith(".distcp") and not names.is_metadata(name)
    )
    files = sorted(filter(_is_shown, others))
    if is_part_of(parent.parent()[1], own):
        note_file_imports(exam, parent, {name: found[name] for name in files}, executor)
        return _verdicts(
            Reader(parent, replace(exam.index, listing=found, metadata_files=())), files, executor
        )
    if files:
        exam.not_checked["step-files"] = f"{some(files, 12)} in the folder above"
    return {}


def _verdicts(reader: Reader, files: list[str], executor: Executor | None) -> dict[str, _Verdict]:
    store, listing = reader.store, reader.index.listing
    tasks = [(store, name, listing[name].size) for name in sorted(files)]
    verdicts = dict(zip(sorted(files), run_tasks(_look_at, tasks, lambda _: 0), strict=True))
    saved = [
        Item(name, name, None, 0, size) for _, name, size in tasks if verdicts[name] == "torch"
    ]
    total = sum(item.file_length for item in saved)
    for number, answer in list(inspected(reader, enumerate(saved), total, executor)):
        verdicts[saved[number].key] = _of_torch_file(answer)
    # A trainer may just be writing them.
    if flawed := {name: listing[name] for name in files if isinstance(verdicts[name], Flawed)}:
        require_unchanged(store, flawed)
    return verdicts


def _side_files(files: list[str]) -> str:
    return f"the side file{'s' * (len(files) > 1)} {some(files, 12)}"


def _of_torch_file(answer: Sound | Flawed) -> _Verdict:
    if isinstance(answer, Sound) or answer.code is None:
        return "sound" if isinstance(answer, Sound) else "unknown"
    return answer._replace(reason=_NO_ARCHIVE) if answer.code == "item-mismatch" else answer


def _look_at(task: tuple[Store, str, int]) -> _Verdict:
    """A file that `torch.save` should have written is "torch", and is still to be read."""
    store, name, size = task
    lower = name.lower()
    named = lower.endswith((*_ALWAYS_TORCH, *_OFTEN_TORCH, ".json", ".safetensors"))
    # A load does not touch pieces of files, or the shards of an earlier save or another model.
    if _MODEL_SHARD.search(lower) or (not named and _PIECE_OF_ANOTHER.search(lower)):
        return "unknown"
    head = store.read(name, 0, signatures.POINTER_BYTES)
    if named and signatures.is_lfs_pointer(head):
        return Flawed("lfs-pointer", "")
    if size == len(head) and _is_note(lower, head):
        return "unknown"
    if named and not size:
        return _damaged("it is empty")
    if lower.endswith(".json"):
        return _json(store.read(name, 0, size)) if size <= limits.HEADER_BYTES else "unknown"
    if lower.endswith(".safetensors") or (named and head[8:10] == b'{"' and not any(head[4:8])):
        return _safetensors(store, name, size)
    tail = store.read(name, max(0, size - _DIRECTORY_BYTES), _DIRECTORY_BYTES)
    if signatures.is_legacy_torch_save(head) or any(record in tail for record in _PROGRAM_RECORDS):
        return "unknown"
    # torch.load also takes an archive that was unpacked and zipped again.
    is_zipped_again = head[:2] == b"PK" and head[8:10] == _DEFLATED and END_MARK in tail
    if is_zipped_again or head.startswith(_NUMPY_START):
        return "unknown"
    if signatures.is_torch_save(head) or (named and b"/data.pkl" in tail):
        return "torch"
    if not lower.endswith(_ALWAYS_TORCH):
        cut_early = (
            named and size < signatures.POINTER_BYTES and LOCAL_HEADER_MARK.startswith(head[:4])
        )
        return "torch" if cut_early and END_MARK not in tail else "unknown"
    compressed = signatures.is_packed(head) and not head.startswith(b"PK")
    long_pickle = head.startswith(b"\x80") and size > BLOCK_BYTES
    return "unknown" if compressed or long_pickle else "torch"


def _is_note(name: str, data: bytes) -> bool:
    """An empty marker, or a list of paths. Any other empty or text file may be a failed write."""
    if not data.strip():
        return bool(_MARKER.fullmatch(name))
    return name.endswith(".pth") and all(map(_PATH_LINE.fullmatch, data.splitlines()))


def _json(data: bytes) -> _Verdict:
    try:
        json.loads(data, object_pairs_hook=len)  # keeps nothing of a large vocabulary
    except RecursionError:
        return "unknown"
    except ValueError as error:
        with suppress(ValueError, RecursionError):  # logs have a value on each line
            if [json.loads(line, object_pairs_hook=len) for line in data.splitlines() if line][1:]:
                return "sound"
        return _damaged(f"it is no valid JSON ({error})")
    return "sound"


def _safetensors(store: Store, name: str, size: int) -> _Verdict:
    try:
        header = read_header(store, name)
    except UnsupportedError:
        return "unknown"
    except DamageError as error:
        cut = error.code == "file-truncated"
        return _damaged(f"its safetensors header is {'cut short' if cut else 'corrupt'}")
    needed = max((stored.start + stored.length for stored in header.values()), default=size)
    if needed != size:
        return _damaged(f"it has {counted(size, 'byte')}, but its header describes {needed:,}")
    return "sound"


def _damaged(reason: str) -> Flawed:
    return Flawed("side-file-damaged", reason)
