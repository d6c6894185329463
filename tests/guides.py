"""Runs the code of docs/guides as a reader would: in a notebook, in an empty folder.

`python -m tests.guides` writes what the code shows into the guides, or into those that you name.
"""

import ast
import contextlib
import io
import re
import sys
import tempfile
import warnings
from pathlib import Path

import pandas as pd
import torch

GUIDES = sorted((Path(__file__).resolve().parents[1] / "docs" / "guides").glob("*.md"))
# A block of Python, and the block with its output if one follows.
CELL = re.compile(r"(```python\n(.*?)```\n)(?:\n```text\n.*?```\n)?", re.DOTALL)


def shown(code, names):
    """What a cell prints, and then the value of its last line."""
    body = ast.parse(code).body
    last = body.pop().value if isinstance(body[-1], ast.Expr) else ast.Constant(None)
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        exec(compile(ast.Module(body, []), "<guide>", "exec"), names)
        value = eval(ast.unparse(last), names)
        if value is not None:
            print(repr(value))
    return "".join(f"{line.rstrip()}\n" for line in printed.getvalue().splitlines())


def with_outputs(guide, folder):
    """The guide's text, with what each cell shows now below it."""
    names = {"__name__": "__main__"}

    def run(cell):
        output = shown(cell[2], names).replace(f"{folder.resolve()}/", "")
        return cell[1] + (f"\n```text\n{output}```\n" if output else "")

    wide = pd.option_context("display.width", 120, "display.max_columns", 20)
    with contextlib.chdir(folder), wide, warnings.catch_warnings(), torch.random.fork_rng([]):
        warnings.filterwarnings("ignore", "torch.distributed is", UserWarning)
        return CELL.sub(run, guide.read_text("utf-8"))


if __name__ == "__main__":
    chosen = sys.argv[1:]
    for page in GUIDES:
        if chosen and page.stem not in chosen:
            continue
        with tempfile.TemporaryDirectory() as scratch:
            page.write_text(with_outputs(page, Path(scratch)), "utf-8")
