"""Checkpoints that the viewer's tests share."""

import json
import os
import re
import zlib

import pytest

import dcp_inspect as di
from tests import corpus

KEY = "model.layers.0.attn.wo.weight"
"""In the sample: 16×16, cut 4×2, with rank n's shard as shard n."""

RATE = "optimizer.param_groups.0.lr"

LAYER_9 = "layers.9.k.weight"

MARKUP = '</script><img src=x onerror="window.ran=1"><!--<script>'
HOSTILE_KEYS = [MARKUP, "__proto__", "constructor", "$x^2$ and $y$", "line\u2028break\0", "\ud800"]
HOSTILE_FILE = "<img src=x onerror=window.ran=1>.distcp"


def require(found, what):
    if not found:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")


def layers(folder, change=None):
    """36 tensors in 12 layers, on 4 ranks. `change` goes into rank 2's shard of LAYER_9."""
    import torch

    state = {f"layers.{n}.{name}.weight": torch.ones(8, 4) for n in range(12) for name in "qkv"}
    if change is not None:
        state[LAYER_9][5, 1] = change
    return di.testing.healthy(folder, state, ranks=4)


def masked(folder):
    """A causal mask of -inf, and after it a weight with one NaN in rank 2's shard."""
    import torch

    state = {"model.attn.causal": torch.full((8, 8), -torch.inf).triu(1)}
    state |= {"model.fc.weight": torch.ones(8, 4), "model.out.weight": torch.ones(8, 4)}
    state["model.fc.weight"][5, 1], state["model.out.weight"][0, 0] = torch.nan, torch.inf
    return di.testing.healthy(folder, state, ranks=4)


def tall_run(folder, depth=40):
    """Step 30 is unfinished. At step 50 layer 2 jumps, and from step 60 on layer 1 has a NaN."""
    import torch

    for step in range(10, 80, 10):
        weights = {}
        for layer in range(depth):
            weights[f"layers.{layer}.a"] = torch.full((8, 8), 1 + step / 1e3)
            weights[f"layers.{layer}.b"] = torch.full((8, 8), 1 + step / 2e3)
        if step >= 50:
            weights["layers.2.a"][2:4] *= 20
            weights["layers.2.b"][2:4] *= 10
        if step >= 60:
            weights["layers.1.a"][7, 0] = torch.nan
        di.testing.healthy(folder / f"step-{step}", {"model": weights}, ranks=4)
    (folder / "step-30/.metadata").unlink()
    return di.history(folder)


def cell_of(history, step, key):
    (row,) = history.tensors.query("step == @step and key == @key").index
    return f'.dv-history [data-row="{row}"]'


def case(name):
    return di.open(corpus.roots(name)[0])


def hostile(folder):
    """Markup in its keys, in an object's value and in a file's name."""
    import pickle

    import torch

    state = {key: torch.ones(2, 2) for key in HOSTILE_KEYS} | {"note": MARKUP}
    corpus.save(state, folder)
    metadata = pickle.loads((folder / ".metadata").read_bytes())
    for place in metadata.storage_data.values():
        place.relative_path = HOSTILE_FILE
    (folder / "__0_0.distcp").rename(folder / HOSTILE_FILE)
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))
    return folder


def holed(folder):
    """The sample without rank 3's file, and with shard 6 of KEY gone from the metadata."""
    short = di.testing.delete_file(di.sample().path, folder / "short", "__3_0.distcp")
    return di.testing.drop_chunk(short, folder / "holed", KEY, shard=6)


def sent(widget, trait="_key_data"):
    """What the browser gets in a packed trait."""
    return json.loads(zlib.decompress(widget.get_state()[trait]))


def page_data(path):
    found = re.search(r'<script id="data"[^>]*>(.*?)</script>', path.read_text("utf-8"))
    return json.loads(found[1])
