"""Read an export back with the stock readers only."""

import hashlib
import json
from pathlib import Path

import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp

from tests import corpus

DESTINATIONS = {
    "file": ("out.safetensors", "safetensors"),
    "folder": ("out", "safetensors"),
    "torch": ("out.pt", "torch"),
    "dcp": ("out", "dcp"),
}


def export(ckpt, folder, kind, **options):
    name, format = DESTINATIONS[kind]
    return ckpt.export(Path(folder) / name, format, **options)


def leaves(value, path=()):
    """Every node by its flat key."""
    yield ".".join(map(str, path)), value
    if isinstance(value, dict | list):
        for key, part in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(part, (*path, key))


def load_file(path):
    try:
        return safetensors.torch.load_file(path)
    except safetensors.SafetensorError:
        release = tuple(map(int, safetensors.__version__.split(".")[:2]))
        if release < (0, 7) and b'"C64"' in Path(path).read_bytes():
            pytest.skip(f"safetensors {safetensors.__version__} cannot read complex64")
        raise


def stock_tensors(path, kind):
    if kind == "file":
        return load_file(path)
    if kind == "folder":
        weights = json.loads((path / "model.safetensors.index.json").read_text())["weight_map"]
        files = {name: load_file(path / name) for name in set(weights.values())}
        return {key: files[name][key] for key, name in weights.items()}
    if kind == "torch":
        return {k: v for k, v in leaves(torch.load(path)) if isinstance(v, torch.Tensor)}
    entries = dcp.FileSystemReader(path).read_metadata().state_dict_metadata
    state = {
        key: torch.empty(entry.size, dtype=entry.properties.dtype)
        for key, entry in entries.items()
        if hasattr(entry, "size")
    }
    dcp.load(state, checkpoint_id=path)
    return state


def assert_same(found, expected):
    assert found.keys() == expected.keys()
    for key, value in expected.items():
        assert corpus.same_bits(found[key], value), key


def digests(path):
    files = sorted(path.rglob("*")) if path.is_dir() else [path]
    return {file.name: hashlib.sha256(file.read_bytes()).hexdigest() for file in files}
