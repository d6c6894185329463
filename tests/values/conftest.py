import pytest


@pytest.fixture
def tiny_blocks(monkeypatch):
    """Small tensors then cross as many blocks, slabs and pieces as huge ones do."""
    monkeypatch.setattr("dcp_inspect.storage.store.LocalStore.block_bytes", 40)
    monkeypatch.setattr("dcp_inspect.compare.numbers.PIECE", 13)
