"""Our safetensors exports carry CRCs, which only we read."""

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import dcp_inspect as di
from tests.export.reading import assert_same, export

TENSORS = {
    "half": torch.arange(6.0).bfloat16(),
    "empty": torch.empty(0, 3),
    "scalar": torch.tensor(3),
    "w": torch.arange(4096.0).reshape(64, 64),
}


def flip(path, position):
    data = bytearray(path.read_bytes())
    data[position] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize("kind", ["file", "folder"])
def test_a_flipped_bit_costs_its_tensor_alone(kind, tmp_path):
    path = export(di.open(TENSORS), tmp_path / "first", kind).path
    sound = di.open(path).check(deep=True)
    assert sound.ok and "without checksums" not in str(sound.not_checked)
    flip(path if kind == "file" else next(path.glob("*.safetensors")), -100)
    ckpt = di.open(path)
    report = ckpt.check(deep=True)
    assert report.findings.code.tolist() == ["checksum-mismatch"]
    assert report.casualties.key.tolist() == ["w"]
    with pytest.raises(di.DamageError):
        ckpt.read("w")
    with pytest.raises(di.DamageError):
        ckpt.export(tmp_path / "again.safetensors")
    assert torch.equal(ckpt.read("half"), TENSORS["half"])


def test_a_flipped_bit_in_a_name_is_noticed(tmp_path):
    path = export(di.open(TENSORS), tmp_path, "file").path
    flip(path, path.read_bytes().index(b"half"))
    assert "ialf" in load_file(path)
    with pytest.raises(di.DamageError):
        di.open(path)


@pytest.mark.parametrize("keys", [list(TENSORS), ["w"]])
def test_new_values_under_copied_metadata_are_no_damage(keys, tmp_path):
    path = export(di.open(TENSORS), tmp_path, "file").path
    with safe_open(path, "pt") as file:
        metadata = file.metadata()
    assert "dcp_inspect_crc32" in metadata
    changed = {key: TENSORS[key] + 1 for key in keys}
    save_file(changed, path, metadata)
    assert di.open(path).check(deep=True).ok
    assert_same(di.open(path).state_dict(flat=True), changed)
