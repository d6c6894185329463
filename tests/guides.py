"""Runs the code of docs/guides as a notebook would, on the small checkpoints that they speak of.

`python -m tests.guides` writes what it shows into the guides.
"""

import ast
import contextlib
import io
import re
import shutil
import sys
import tempfile
import warnings
from pathlib import Path

import pandas as pd
import torch
from torch import nn

import dcp_inspect as di
from dcp_inspect import testing

TESTS = Path(__file__).resolve().parent
GUIDES = sorted((TESTS.parent / "docs" / "guides").glob("*.md"))
CELL = re.compile(r"(```python\n(.*?)```\n)(?:\n```text\n.*?```\n)?", re.DOTALL)


def make_model(vocabulary=64):
    """The model whose state `testing.healthy` saves."""
    sizes = {"qkv": 96, "out": 32}
    layer = nn.ModuleDict({name: nn.Linear(32, rows, bias=False) for name, rows in sizes.items()})
    layer["norm"] = nn.RMSNorm(32)
    parts = {"embed": nn.Embedding(vocabulary, 32), "layers": nn.ModuleList([layer])}
    return nn.ModuleDict(parts | {"head": nn.Linear(32, vocabulary, bias=False)})


def saved_step(folder, step):
    """With all of AdamW's options, so that a real optimizer resumes from it."""
    with tempfile.TemporaryDirectory() as scratch:
        state = di.open(testing.healthy(scratch, step=step)).state_dict()
    (group,) = state["optim"]["param_groups"]
    group |= torch.optim.AdamW([torch.zeros(1)]).param_groups[0] | group
    return testing.healthy(folder / f"step_{step}", state)


def make_checkpoints(folder):
    from transformers import LlamaConfig, LlamaForCausalLM

    steps = {n: saved_step(folder / "run", n) for n in range(100, 700, 100)}
    for run, sound in (("killed", 2), ("crashed", 2), ("spiked", 4)):
        for path in list(steps.values())[:sound]:
            testing.copy(path, folder / run / path.name)
    testing.delete_file(steps[300], folder / "killed/step_300", ".metadata")
    qkv, nan = "model.layers.0.qkv.weight", float("nan")
    testing.set_values(steps[300], folder / "crashed/step_300", qkv, nan, (50, 3))
    testing.truncate_file(steps[400], folder / "crashed/step_400", "__1_0.distcp")
    testing.set_values(steps[500], folder / "spiked/step_500", qkv, 4.0, 50)
    testing.set_values(steps[600], folder / "spiked/step_600", qkv, nan, 50)
    weights = di.open(steps[100]).state_dict("model.*")["model"]
    testing.healthy(folder / "compiled", {"model": {"_orig_mod": weights}})

    shutil.copytree(TESTS / "data/dialects/deepspeed_zero2/ckpt", folder / "zero")
    shutil.copytree(TESTS / "data/dialects/verl_fsdp2/ckpt", folder / "verl/actor")
    sizes = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
    config = LlamaConfig(**sizes, num_hidden_layers=1, tie_word_embeddings=True)
    LlamaForCausalLM(config).save_pretrained(folder / "base")


def shown(code, names):
    """What a cell prints, and then the value of its last line."""
    body = ast.parse(code).body
    last = body.pop().value if isinstance(body[-1], ast.Expr) else ast.Constant(None)
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        exec(compile(ast.Module(body, []), "<guide>", "exec"), names)
        if (value := eval(ast.unparse(last), names)) is not None:
            print(repr(value))
    return "".join(f"{line.rstrip()}\n" for line in printed.getvalue().splitlines())


def with_outputs(guide, folder):
    """The guide's text, with what each cell shows now below it."""
    names = {"__name__": "__main__", "Model": make_model, "model": make_model()}

    def run(cell):
        output = shown(cell[2], names).replace(f"{folder.resolve()}/", "")
        return cell[1] + (f"\n```text\n{output}```\n" if output else "")

    wide = pd.option_context("display.width", 120, "display.max_columns", 20)
    with contextlib.chdir(folder), wide, warnings.catch_warnings(), torch.random.fork_rng([]):
        warnings.filterwarnings("ignore", "torch.distributed is", UserWarning)
        return CELL.sub(run, guide.read_text("utf-8"))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        make_checkpoints(Path(scratch))
        for page in GUIDES:
            if not sys.argv[1:] or page.stem in sys.argv[1:]:
                page.write_text(with_outputs(page, Path(scratch)), "utf-8")
