"""`like=` against `save_pretrained`, for many architectures, and after training on real ranks."""

import sys

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    get_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import dcp_inspect as di
from tests import corpus, versions
from tests.export.hugging_face.models import (
    ARCHITECTURES,
    IS_RELEASE_5,
    assert_equals_folder,
    assert_loads_as,
    build,
    tensors_in,
    transformers,
)
from tests.export.reading import assert_same

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_it_writes_what_save_pretrained_writes(architecture, tmp_path):
    base, truth = tmp_path / "base", tmp_path / "truth"
    build(architecture, 0).save_pretrained(base)
    model = build(architecture, 1)
    model.save_pretrained(truth)
    ckpt = di.open(corpus.save({"model": model.state_dict()}, tmp_path / "ckpt"))

    report = ckpt.export(tmp_path / "same", like=base)
    assert report.findings.empty
    assert_equals_folder(report.path, truth)
    assert set(report.keys.new_key) == set(tensors_in(truth))
    assert set(report.keys.key) <= set(ckpt)
    assert_loads_as(report.path, model)

    # The same weights under their names on disk, as in a checkpoint that was made from the base.
    on_disk = di.open({"model": tensors_in(truth)})
    assert_equals_folder(on_disk.export(tmp_path / "again", like=base).path, truth)


@pytest.mark.parametrize(
    ("architecture", "dtype"),
    [
        ("deepseek_v3", torch.bfloat16),
        ("glm4_moe", torch.float16),
        ("t5", torch.float16),
        ("t5", torch.bfloat16),
        ("llava", torch.bfloat16),
    ],
)
def test_a_cast_spares_what_transformers_spares(architecture, dtype, tmp_path):
    model = build(architecture, 1)
    model.save_pretrained(tmp_path / "trained")
    for name, wanted in (("base", torch.float32), ("truth", dtype)):
        loaded = type(model).from_pretrained(tmp_path / "trained", dtype=wanted)
        loaded.save_pretrained(tmp_path / name)
    ckpt = di.open(model.state_dict())
    path = ckpt.export(tmp_path / "hf", like=tmp_path / "base", dtype=dtype).path
    assert_equals_folder(path, tmp_path / "truth")


@pytest.mark.parametrize("has_transformers", [True, False])
def test_a_cast_spares_what_the_base_has_in_float32(has_transformers, tmp_path, monkeypatch):
    base = build("llama", 0).bfloat16()
    base.model.norm.float()
    base.save_pretrained(tmp_path / "base")
    weights = build("llama", 1).state_dict()
    if not has_transformers:
        monkeypatch.setitem(sys.modules, "transformers", None)
    report = di.open(weights).export(tmp_path / "hf", like=tmp_path / "base", dtype="float16")
    expected = {name: weight.half() for name, weight in weights.items()}
    expected["model.norm.weight"] = weights["model.norm.weight"]
    assert_same(tensors_in(report.path), expected)
    assert report.findings.empty


@pytest.mark.skipif(not IS_RELEASE_5, reason="earlier releases have one form of each weight")
def test_the_names_on_disk_follow_the_bases(tmp_path):
    """A base may have the names in memory, and `save_pretrained` then keeps those."""
    model = build("mixtral", 1)
    model.save_pretrained(tmp_path / "base", save_original_format=False)
    type(model).from_pretrained(tmp_path / "base").save_pretrained(tmp_path / "truth")
    path = di.open(model.state_dict()).export(tmp_path / "hf", like=tmp_path / "base").path
    assert_equals_folder(path, tmp_path / "truth")


def test_a_base_that_stores_its_trunk_without_a_prefix(tmp_path):
    """As GPT-2's own files do, with masks that transformers no longer has."""
    model = build("gpt2", 1)
    model.save_pretrained(tmp_path / "truth")
    model.save_pretrained(tmp_path / "base")
    trunk = model.transformer.state_dict() | {"h.0.attn.bias": torch.ones(1, 1, 4, 4)}
    safetensors.torch.save_file(trunk, tmp_path / "base" / "model.safetensors", {"format": "pt"})
    path = di.open(model.state_dict()).export(tmp_path / "hf", like=tmp_path / "base").path
    assert_equals_folder(path, tmp_path / "truth")
    assert_loads_as(di.open(trunk).export(tmp_path / "seed", like=tmp_path / "base").path, model)


def test_names_in_memory_from_before_release_5(tmp_path):
    model = build("llava", 1)
    model.save_pretrained(tmp_path / "base")
    old = {}
    for name, weight in model.state_dict().items():
        name = name.replace(".vision_model.", ".")
        old[name.replace("vision_tower.", "vision_tower.vision_model.")] = weight
    path = di.open(old).export(tmp_path / "hf", like=tmp_path / "base").path
    assert_equals_folder(path, tmp_path / "base")


def test_splitting_experts_reads_each_byte_once_and_verifies_it(tmp_path, bytes_read):
    model = build("mixtral", 1, num_local_experts=16, hidden_size=128, intermediate_size=256)
    model.save_pretrained(tmp_path / "base")
    file = corpus.save(model.state_dict(), tmp_path / "ckpt") / "__0_0.distcp"
    di.open(file).export(tmp_path / "hf", like=tmp_path / "base", sync=False)
    assert bytes_read[file.name] < 1.2 * file.stat().st_size

    data = bytearray(file.read_bytes())
    expert = tensors_in(tmp_path / "base")["model.layers.1.block_sparse_moe.experts.9.w3.weight"]
    data[data.index(expert[5].numpy().tobytes())] ^= 1
    file.write_bytes(data)
    with pytest.raises(di.CheckpointError) as raised:
        di.open(file).export(tmp_path / "damaged", like=tmp_path / "base")
    assert raised.value.code == "checksum-mismatch" and not (tmp_path / "damaged").exists()


def fine_tune(folder):
    """Train with FSDP2 and save sharded. Rank 0 also saves the result as transformers does."""
    auto = transformers.AutoModelForCausalLM
    model = auto.from_pretrained(folder / "base", dtype=torch.float32).train()
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    torch.manual_seed(dist.get_rank())
    for _ in range(3):
        tokens = torch.randint(40, (4, 16))
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    weights, state = get_state_dict(model, optimizer)
    dcp.save({"model": weights, "optim": state}, checkpoint_id=folder / "step_3")

    whole = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))
    if dist.get_rank() == 0:
        tuned = auto.from_pretrained(folder / "base", dtype=torch.bfloat16)
        tuned.load_state_dict(whole)
        tuned.save_pretrained(folder / "truth")


def test_a_mixture_of_experts_from_a_sharded_save_to_its_folder(tmp_path):
    versions.skip_on_torch_2_6("does not run FSDP2 on the CPU")
    model = build("deepseek_v3", 0)
    model.save_pretrained(tmp_path / "float32")
    model = type(model).from_pretrained(tmp_path / "float32", dtype=torch.bfloat16)
    model.save_pretrained(tmp_path / "base")
    di.launch(fine_tune, 2, (tmp_path,), timeout=600, device="cpu")

    ckpt = di.open(tmp_path / "step_3")
    assert ckpt.tensors.set_index("key").shards["model.lm_head.weight"] == 2
    report = ckpt.export(tmp_path / "tuned", like=tmp_path / "base", dtype="bfloat16")
    assert report.findings.empty and di.open(report.path).check(deep=True).ok
    assert_equals_folder(report.path, tmp_path / "truth")
    assert_loads_as(report.path, type(model).from_pretrained(tmp_path / "truth", dtype="auto"))
    expert = "model.layers.1.mlp.experts.3.up_proj.weight"
    assert not torch.equal(tensors_in(report.path)[expert], tensors_in(tmp_path / "base")[expert])
