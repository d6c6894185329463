"""Verifies the files beside the shards, since a trainer needs its `optimizer.pt` as much as them.

A deep check calls `check_side_files`. JSON, safetensors and `torch.save` files can be verified. A
file of any other form is reported as not checked, and never as damaged.
"""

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
_NUMPY_START = b"\x93NUMPY"
_DEFLATED = b"\x08\x00"  # the compression method, at byte 8 of a zip
_DIRECTORY_BYTES = 2**16
_PIECE_OF_ANOTHER = re.compile(r"\.(distcp|safetensors|json|bin|ckpt|pkl|pth|pt)(?![a-z]|\.tar$).")
_MODEL_SHARD = re.compile(r"-[0-9]{5}-of-[0-9]{5}\.safetensors$")
_MARKER = re.compile(r"_?(save_)?(done|finished|completed?|success|ready)(_?(rank_?)?\d+)?\.\w+")
# Python's own .pth files list folders. An error page that a failed download saved does not.
_PATH_LINE = re.compile(rb"|#.*|import .*|[\w:~-]*[./\\][\w./\\:~-]*")
_NO_ARCHIVE = "it is no whole torch.save archive"


def sealed_side_files(exam: Examination) -> list[str]:
    return list(filter(_is_side_file, exam.reader.side_files()))


def _is_side_file(name: str) -> bool:
    return not name.startswith(".") and not is_seal(name) and stays_inside(name)


def check_side_files(exam: Examination, executor: Executor | None) -> None:
    files = sealed_side_files(exam)
    data_files = set(exam.index.file_names)
    for name in exam.listing:
        if names.is_safetensors(name) and name not in data_files and stays_inside(name):
            files.append(name)
    verdicts = _verdicts(exam.reader, files, executor)
    for name, verdict in _step_verdicts(exam, executor).items():
        verdicts[f"../{name}"] = verdict

    sound = []
    unknown = []
    for name, verdict in verdicts.items():
        if isinstance(verdict, Flawed) and verdict.code == "lfs-pointer":
            exam.add(lfs_pointer(name))
        elif isinstance(verdict, Flawed):
            what = f"The side file {quoted(name)} is damaged: {verdict.reason}."
            exam.add(Fault("side-file-damaged", what, RESTORE_FILE, file=name))
        elif verdict == "sound":
            sound.append(name)
        elif verdict == "unknown":
            unknown.append(name)
    if sound:
        exam.checked["side-files"] = _side_files_text(sound)
    if unknown:
        text = _side_files_text(unknown)
        exam.not_checked["side-files"] = f"{text}, of no form that can be verified"


def _step_verdicts(exam: Examination, executor: Executor | None) -> dict[str, _Verdict]:
    """Verify the files in the folder above, if this checkpoint is one part of a step.

    A step that is saved as several checkpoints keeps its scheduler and RNG states there.
    """
    parent, folder_name = exam.store.parent()
    if not is_part(folder_name) or exam.index.dialect.shares_folder:
        return {}
    try:
        listing = parent.list()
    except StorageError:
        exam.not_checked["step-files"] = "the files in the folder above, which cannot be listed"
        return {}
    found = listing.files if listing else {}
    files = []
    for name in sorted(found):
        if _is_side_file(name) and not name.endswith(".distcp") and not names.is_metadata(name):
            files.append(name)
    if is_part_of(parent.parent()[1], folder_name):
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
        verdicts[saved[number].key] = _torch_file_verdict(answer)
    # A file that looks damaged may be one that a trainer is still writing.
    flawed = {name: listing[name] for name in files if isinstance(verdicts[name], Flawed)}
    if flawed:
        require_unchanged(store, flawed)
    return verdicts


def _side_files_text(files: list[str]) -> str:
    noun = "side files" if len(files) > 1 else "side file"
    return f"the {noun} {some(files, 12)}"


def _torch_file_verdict(answer: Sound | Flawed) -> _Verdict:
    if isinstance(answer, Sound):
        return "sound"
    if answer.code is None:
        return "unknown"
    if answer.code == "item-mismatch":
        return answer._replace(reason=_NO_ARCHIVE)
    return answer


def _look_at(task: tuple[Store, str, int]) -> _Verdict:
    """Judge a file by its name and its two ends.

    "torch" means that `torch.save` should have written it, and that it is still to be read in full.
    """
    store, name, size = task
    lower = name.lower()
    has_known_suffix = lower.endswith((*_ALWAYS_TORCH, *_OFTEN_TORCH, ".json", ".safetensors"))
    # A load does not touch pieces of files, or the shards of an earlier save or another model.
    if _MODEL_SHARD.search(lower) or (not has_known_suffix and _PIECE_OF_ANOTHER.search(lower)):
        return "unknown"
    head = store.read(name, 0, signatures.POINTER_BYTES)
    if has_known_suffix and signatures.is_lfs_pointer(head):
        return Flawed("lfs-pointer", "")
    if size == len(head) and _is_note(lower, head):
        return "unknown"
    if has_known_suffix and not size:
        return _damaged("it is empty")
    if lower.endswith(".json"):
        return (
            _json_verdict(store.read(name, 0, size)) if size <= limits.HEADER_BYTES else "unknown"
        )
    # A safetensors file begins with the length of its JSON header, in eight bytes.
    begins_like_safetensors = head[8:10] == b'{"' and not any(head[4:8])
    if lower.endswith(".safetensors") or (has_known_suffix and begins_like_safetensors):
        return _safetensors_verdict(store, name, size)
    tail = store.read(name, max(0, size - _DIRECTORY_BYTES), _DIRECTORY_BYTES)
    if signatures.is_legacy_torch_save(head) or any(record in tail for record in _PROGRAM_RECORDS):
        return "unknown"
    # torch.load also takes an archive that was unpacked and zipped again.
    is_zipped_again = head[:2] == b"PK" and head[8:10] == _DEFLATED and END_MARK in tail
    if is_zipped_again or head.startswith(_NUMPY_START):
        return "unknown"
    if signatures.is_torch_save(head) or (has_known_suffix and b"/data.pkl" in tail):
        return "torch"
    if not lower.endswith(_ALWAYS_TORCH):
        cut_early = (
            has_known_suffix
            and size < signatures.POINTER_BYTES
            and LOCAL_HEADER_MARK.startswith(head[:4])
        )
        return "torch" if cut_early and END_MARK not in tail else "unknown"
    compressed = signatures.is_packed(head) and not head.startswith(b"PK")
    long_pickle = head.startswith(b"\x80") and size > BLOCK_BYTES
    return "unknown" if compressed or long_pickle else "torch"


def _is_note(name: str, data: bytes) -> bool:
    """Whether it is an empty marker, or a list of paths.

    Any other empty file or text file may be what a failed write left.
    """
    if not data.strip():
        return bool(_MARKER.fullmatch(name))
    return name.endswith(".pth") and all(map(_PATH_LINE.fullmatch, data.splitlines()))


def _json_verdict(data: bytes) -> _Verdict:
    try:
        json.loads(data, object_pairs_hook=len)  # keeps nothing of a large vocabulary
    except RecursionError:
        return "unknown"
    except ValueError as error:
        with suppress(ValueError, RecursionError):  # logs have a value on each line
            values = [json.loads(line, object_pairs_hook=len) for line in data.splitlines() if line]
            if len(values) > 1:
                return "sound"
        return _damaged(f"it is no valid JSON ({error})")
    return "sound"


def _safetensors_verdict(store: Store, name: str, size: int) -> _Verdict:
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
