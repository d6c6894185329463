"""How torch's reader for safetensors folders takes one. `torch_reader.py` calls this."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress

from dcp_inspect.errors import UNREADABLE, DamageError
from dcp_inspect.findings import Finding
from dcp_inspect.formats.dialects.safetensors_files import read_header
from dcp_inspect.preflight.codes import CODES
from dcp_inspect.preflight.load import EXPORT, Load
from dcp_inspect.values.reading import Reading
from dcp_inspect.values.scanning import Unit, scan
from dcp_inspect.values.source import Source
from dcp_inspect.wording import quoted, some


def review_hugging_face(load: Load) -> Iterator[Finding]:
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
    deeper = [name for name in index.file_names if "/" in name]
    if deeper:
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
        tensor = load.tensor(key)
        if tensor and len(set(tensor.chunks)) < len(tensor.chunks):
            with suppress(*UNREADABLE):  # other findings tell of that
                units.append(Unit([load.reader.source(tensor.key)], key))
    total = sum(unit.nbytes for unit in units)
    with scan(_count_versions, units, "Comparing", total) as answers:
        differing = [unit.detail for unit, count in answers if count != 1]
    for key in differing:
        files = some({item.file: None for item in load.index.items(load.source[key])})
        message = f"{files} hold different values for {quoted(key)}, and either may win."
        yield CODES.finding("key-conflict", message, "Keep one model in the folder.", key)


def _count_versions(unit: Unit[Source, str], reading: Reading) -> int:
    return len(unit.inputs[0].alternatives(reading))
