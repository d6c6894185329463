"""The manual's tables of finding codes say what the features declare."""

import ast
import re
from importlib import import_module
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = {
    "check": "findings.md",
    "export": "export.md",
    "live": "round-trips.md",
    "preflight": "preflight.md",
    "runs": "runs.md",
    "soundness": "soundness.md",
    "viewer": "viewer.md",
}
DAMAGE_MAKERS = re.compile(r"\b(DamageError|MissingFileError|damage)$")
FEATURES = sorted(path.parent.name for path in ROOT.glob("dcp_inspect/*/codes.py"))


@pytest.mark.parametrize("feature", FEATURES)
def test_the_manual_lists_exactly_the_declared_codes(feature):
    declared = import_module(f"dcp_inspect.{feature}.codes").CODES
    page = (ROOT / "docs" / PAGES[feature]).read_text("utf-8")
    rows = re.findall(r"^\| `([\w-]+)` \| (error|warning|info) \| (.*) \|$", page, re.MULTILINE)
    assert sorted(rows) == sorted((name, *code[:2]) for name, code in declared.items())


def test_every_code_that_a_damage_error_is_given_is_declared():
    """`check` and `scan` turn such an error into a finding."""
    given = set()
    for path in ROOT.glob("dcp_inspect/**/*.py"):
        for call in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(call, ast.Call) and DAMAGE_MAKERS.search(ast.unparse(call.func)):
                codes = [*call.args[1:2], *(k.value for k in call.keywords if k.arg == "code")]
                given |= {code.value for code in codes if isinstance(code, ast.Constant)}
    assert {"file-missing", "checksum-mismatch", "metadata-truncated"} <= given
    assert given <= import_module("dcp_inspect.check.codes").CODES.keys()
