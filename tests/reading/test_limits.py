"""A sound file past a limit is unsupported. Only a file that is wrong is damaged."""

import pytest
import torch
from safetensors.torch import save_file

import dcp_inspect as di
from dcp_inspect import limits
from tests.reading import dialects


def test_a_long_safetensors_header_is_no_damage_but_a_flipped_length_is(tmp_path, monkeypatch):
    file = tmp_path / "model.safetensors"
    save_file({"w": torch.ones(2)}, file, {"note": "x" * 200})
    monkeypatch.setattr(limits, "HEADER_BYTES", 100)
    with pytest.raises(di.UnsupportedError, match="limit"):
        di.open(file)
    data = bytearray(file.read_bytes())
    data[4] ^= 1
    file.write_bytes(data)
    with pytest.raises(di.DamageError):
        di.open(file)


@pytest.mark.parametrize(
    ("limit", "case"),
    [
        ("HEADER_BYTES", "single_file"),
        ("HEADER_BYTES", "hf_bin_sharded"),
        ("METADATA_BYTES", "single_file"),
        ("CHUNKS", "single_file"),
        ("DIMENSIONS", "single_file"),
        ("NUMEL", "single_file"),
        ("LIST_POSITION", "deepspeed_zero2"),
        ("RANKS", "deepspeed_zero2"),
    ],
)
def test_past_a_limit_the_error_names_it(limit, case, monkeypatch):
    monkeypatch.setattr(limits, limit, 1)
    with pytest.raises(di.UnsupportedError, match="limit"):
        di.open(dialects.path(case)).state_dict()
