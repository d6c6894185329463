"""The corpus of real checkpoints, each with its ground truth."""

import json
import os
import shutil
from pathlib import Path

import pytest

DATA = Path(__file__).parent / "data"
CORPUS = DATA / "corpus"
CASES = sorted(path.parent.name for path in CORPUS.glob("*/truth.json"))


def truth(case):
    return json.loads((CORPUS / case / "truth.json").read_text("utf-8"))


HEALTHY = [case for case in CASES if truth(case)["healthy"]]


def path(case):
    return CORPUS / case / "ckpt"


def roots(case):
    """The folders of a case that are checkpoints."""
    return [path(case) / root for root in truth(case)["roots"]]


def expected(case):
    """Every full tensor by flat key, as it was in memory before the save."""
    from safetensors import SafetensorError
    from safetensors.torch import load_file

    file = CORPUS / case / "expected.safetensors"
    try:
        return load_file(file)
    except SafetensorError:  # an old release refuses a whole file for one dtype that it lacks
        return _read_by_hand(file.read_bytes(), truth(case)["tensors"])


def _read_by_hand(data, tensors):
    import torch

    start = 8 + int.from_bytes(data[:8], "little")
    header, found = json.loads(data[8:start]), {}
    header.pop("__metadata__", None)
    for key, entry in header.items():
        first, last = (start + offset for offset in entry["data_offsets"])
        dtype = getattr(torch, tensors[key]["dtype"].removeprefix("torch."))
        found[key] = torch.empty(entry["shape"], dtype=dtype)
        if last > first:
            raw = torch.frombuffer(bytearray(data[first:last]), dtype=dtype)
            found[key].copy_(raw.reshape(entry["shape"]))
    return found


def copy(case, folder):
    """A copy of a case that a test may damage."""
    return Path(shutil.copytree(path(case), Path(folder) / case))


def same_bits(left, right):
    import torch

    def raw(tensor):
        dense = tensor.detach().resolve_conj().clone(memory_format=torch.contiguous_format)
        return dense.reshape(-1).view(torch.uint8)

    if (left.dtype, left.shape) != (right.dtype, right.shape):
        return False
    return left.numel() == 0 or torch.equal(raw(left), raw(right))


def save(state, folder, **options):
    """Save from this process with stock torch."""
    import torch.distributed.checkpoint as dcp

    if "storage_writer" not in options:
        options["storage_writer"] = dcp.FileSystemWriter(folder, sync_files=False)
    dcp.save(state, **options)
    return Path(folder)


def hub_model(name):
    """The folder of a pretrained model. Outside CI, a test skips if it does not download."""
    from huggingface_hub import snapshot_download

    try:
        return snapshot_download(name, allow_patterns=["config.json", "model.safetensors"])
    except Exception as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(f"could not download {name}: {type(error).__name__}")
