"""The fuzzer's targets work on their seeds, and what once broke them no longer does."""

import pytest

from dcp_inspect.formats.dialects import dcp_metadata
from fuzz.targets import DATA, TARGETS

FAILURES = sorted((DATA / "fuzz").glob("*/*"))


@pytest.mark.parametrize("name", TARGETS)
def test_a_seed_is_accepted(name):
    target = TARGETS[name]
    assert target.use(target.seeds()[0]) is None


@pytest.mark.parametrize("fast_path_from", [0, dcp_metadata.WORTHWHILE_BYTES])
@pytest.mark.parametrize("file", FAILURES, ids=lambda file: f"{file.parent.name}/{file.name[:14]}")
def test_only_checkpoint_error_is_raised(file, fast_path_from, monkeypatch):
    monkeypatch.setattr(dcp_metadata, "WORTHWHILE_BYTES", fast_path_from)
    assert TARGETS[file.parent.name](file.read_bytes()) is None
