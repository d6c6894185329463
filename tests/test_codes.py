"""The manual's tables of finding codes say what the features declare."""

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
    "runs": "values.md",
}
FEATURES = sorted(path.parent.name for path in ROOT.glob("dcp_inspect/*/codes.py"))


@pytest.mark.parametrize("feature", FEATURES)
def test_the_manual_lists_exactly_the_declared_codes(feature):
    declared = import_module(f"dcp_inspect.{feature}.codes").CODES
    page = (ROOT / "docs" / PAGES[feature]).read_text("utf-8")
    rows = re.findall(r"^\| `([\w-]+)` \| (error|warning|info) \| (.*) \|$", page, re.MULTILINE)
    assert sorted(rows) == sorted((name, *code[:2]) for name, code in declared.items())
