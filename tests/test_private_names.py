"""Private names change between releases of torch, so only one module may use them."""

import ast
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "dcp_inspect"
TREES = {
    str(path.relative_to(PACKAGE)): ast.parse(path.read_text("utf-8"))
    for path in PACKAGE.rglob("*.py")
    if path.name not in ("torch_private.py", "architecture.py")  # the latter has transformers'
}
# Documented names of other libraries, and the field under which a state dict is pickled.
DOCUMENTED = {
    "_render_traceback_",
    "_asdict",
    "_fields",
    "_make",
    "_replace",
    "_exit",
    "_getframe",
    "_strip_protocol",
    "_metadata",
    "_option_string_actions",  # argparse has no public way to list a parser's flags
}


def is_private(dotted):
    return any(part.startswith("_") and not part.endswith("__") for part in dotted.split("."))


def defined(tree):
    """The names that our own classes and modules define."""
    for node in ast.walk(tree):
        match node:
            case ast.FunctionDef(name=name) | ast.ClassDef(name=name):
                yield name
            case ast.Name(name, ast.Store()) | ast.Attribute(ast.Name("self"), name, ast.Store()):
                yield name


def private_uses(tree, ours):
    """An attribute's owner is unknown here, so any private one that is not ours counts."""
    for node in ast.walk(tree):
        match node:
            case ast.Import(names):
                paths, attribute = [alias.name for alias in names], ""
            case ast.ImportFrom(module, names):
                paths, attribute = [f"{module}.{alias.name}" for alias in names], ""
            case ast.Call(ast.Name("import_module"), [ast.Constant(path), *_]):
                paths, attribute = [path], ""
            case ast.Call(ast.Name("getattr" | "hasattr" | "setattr"), [_, ast.Constant(name), *_]):
                paths, attribute = [], name
            case ast.Attribute(ast.Name(owner), name) if owner != "self":
                paths, attribute = [f"{owner}.{name}"], name
            case ast.Attribute(ast.Attribute() | ast.Call() | ast.Subscript(), name):
                paths, attribute = [], name
            case _:
                continue
        if found := [path for path in paths if path.startswith("torch.") and is_private(path)]:
            yield from found
        elif is_private(attribute) and attribute not in ours:
            yield attribute


def test_only_torch_private_uses_torchs_private_names():
    ours = DOCUMENTED.union(*map(defined, TREES.values()))
    assert [(file, use) for file, tree in TREES.items() for use in private_uses(tree, ours)] == []


@pytest.mark.parametrize(
    "source",
    [
        "import torch._dynamo",
        "from torch.distributed._shard import api",
        "from torch.distributed.checkpoint.filesystem import _StorageInfo",
        "import_module('torch._dynamo')",
        "torch._C.Generator",
        "torch.serialization._get_layout('x')",
        "tensor._local_tensor",
        "getattr(tensor, '_spec', None)",
    ],
)
def test_each_way_to_a_private_name_is_noticed(source):
    assert list(private_uses(ast.parse(source), DOCUMENTED))
