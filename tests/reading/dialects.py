"""Real checkpoints of the `torch.save` dialects, with their truth under this package's keys."""

import hashlib
import json
import shutil

import torch

from tests.corpus import DATA

FOLDER = DATA / "dialects"
CASES = sorted(path.parent.name for path in FOLDER.glob("*/truth.json"))


def path(case):
    return FOLDER / case / "ckpt"


def copy(case, folder):
    return shutil.copytree(path(case), folder / case)


def digest(tensor):
    dense = tensor.clone(memory_format=torch.contiguous_format).reshape(-1)
    return hashlib.sha256(dense.view(torch.uint8).numpy().tobytes()).hexdigest()


def truth(case):
    return json.loads((FOLDER / case / "truth.json").read_text("utf-8"))


def tensors(case):
    """What the writer knew of each tensor that the files name."""
    recorded, found = truth(case)["tensors"], {}
    for key, facts in recorded.items():
        first, _, name = key.partition(".")
        if case.startswith("deepspeed"):
            if first == "module" and f"fp32.{name}" in recorded:
                continue  # the same weight, in training precision
            key = f"model.{name}" if first in ("module", "fp32") else f"optim.state.{name}.{first}"
        elif case == "verl_fsdp1" and facts.get("derived"):
            continue  # inside a flat moment, and nothing says where
        elif "parameter" in facts:
            key = f"optim.state.{facts['parameter']}.{key.rpartition('.')[2]}"
        found[key] = facts
    return found
