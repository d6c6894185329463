import pytest


@pytest.fixture
def tiny_blocks(monkeypatch):
    """Small tensors then cross as many blocks, slabs and pieces as huge ones do."""
    from dcp_inspect.compare.diff import values
    from dcp_inspect.compare.stats import numbers

    monkeypatch.setattr(numbers, "LOCAL_BLOCK_BYTES", 160)
    monkeypatch.setattr(numbers, "PIECE", 13)
    monkeypatch.setattr(values, "_PIECE", 11)
    monkeypatch.setattr("dcp_inspect.compare.diff.sweep._SMALLEST_READ", 48)
