"""`torch.save` files made here: what they may hold, where they may lie, and a resume from ZeRO."""

import argparse
import collections
import io
import os
import pickle
import shutil
import zipfile

import fsspec
import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file

import dcp_inspect as di
from dcp_inspect import limits
from dcp_inspect.formats.pickle.placeholder import contents
from dcp_inspect.formats.pickle.repickle import Repickler
from dcp_inspect.formats.pickle.unpickle import loads
from dcp_inspect.formats.torchzip.tensor_spec import wrapper
from dcp_inspect.geometry.boxes import boxes_of_range
from dcp_inspect.values import open_checksums
from scripts.fixtures.dialects import models
from tests import corpus
from tests.corpus import same_bits
from tests.reading import dialects
from tests.reading.crafting import archive
from tests.versions import skip_on_torch_2_6


class Wrapped(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, inner, scale=None, dtype=None):
        self = torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=dtype or inner.dtype)
        self.inner, self.scale = inner, scale
        return self

    @classmethod
    def __torch_dispatch__(cls, func, _, args, kwargs=None):
        first, *rest = args
        result = func(first.inner, *rest, **(kwargs or {}))
        return cls(result, first.scale, first.dtype) if isinstance(result, torch.Tensor) else result


def saved(state, file, **options):
    torch.save(state, file, **options)
    return di.open(file)


@pytest.mark.parametrize("save", [torch.save, corpus.save])
def test_a_subclass_reads_only_if_it_just_wraps_one_tensor(save, tmp_path):
    weight = torch.randn(3, 4)
    state = {
        "plain": Wrapped(weight),
        "scaled": Wrapped(weight, torch.tensor(2.0)),
        "quantized": Wrapped(weight.to(torch.int8), dtype=torch.float32),
    }
    save(state, tmp_path / "saved")
    ckpt = di.open(tmp_path / "saved")
    assert same_bits(ckpt.read("plain"), weight) and same_bits(ckpt["plain"][1:], weight[1:])
    for key in ("scaled", "quantized"):
        with pytest.raises(di.UnsupportedError, match="Wrapped, which does not just wrap"):
            ckpt.read(key)
    report = ckpt.check(deep=True)
    assert report.ok and any("'scaled'" in text for text in report.not_checked)
    if save is torch.save:
        assert ckpt.preflight({"plain": weight}).ok and not ckpt.preflight({"scaled": weight}).ok


@pytest.mark.parametrize("protocol", [2, 4])
def test_keys_and_objects(protocol, tmp_path):
    shared = torch.arange(6.0)
    state = {
        "a.b": 1,
        "a": {"b": 2, 0: "int", "0": "text", (1, "x"): {3}},
        "empty": {},
        "pair": (shared[:2], shared[4:]),
        "args": argparse.Namespace(weights=shared, rng=np.arange(3), raw=b"\xff"),
        "groups": [{"lr": 0.1}, [torch.ones(1), None]],
    }
    ckpt = saved(state, tmp_path / "x.pt", pickle_protocol=protocol)
    assert len(ckpt.keys()) == 11 and ckpt.check(deep=True).ok
    nested = ckpt.state_dict()
    assert (nested["a.b"], nested["a"]["b"], nested["a"][0], nested["empty"]) == (1, 2, "int", {})
    assert nested["groups"][0] == {"lr": 0.1} and nested["groups"][1][1] is None
    assert nested["pair"][1].tolist() == [4, 5] and ckpt.read("a.(1, 'x')") == {3}
    args = torch.load(io.BytesIO(ckpt.read("args", raw=True)), weights_only=False)
    assert same_bits(args.weights, shared) and (args.rng.tolist(), args.raw) == ([0, 1, 2], b"\xff")
    ckpt.export(tmp_path / "again.pt", "torch", weights_only=False)
    assert di.diff(ckpt, tmp_path / "again.pt").equal


leaves = st.none() | st.integers() | st.floats(allow_nan=False) | st.text() | st.binary()
values = st.recursive(
    leaves | st.frozensets(st.integers()) | st.sets(st.booleans()),
    lambda inner: (
        st.lists(inner)
        | st.lists(inner).map(tuple)
        | st.dictionaries(st.text(), inner).map(collections.OrderedDict)
        | inner.map(lambda value: argparse.Namespace(one=value, same=value))
    ),
    max_leaves=8,
)


@given(values, st.sampled_from([2, 4]))
def test_a_pickle_written_again_loads_as_the_same_value(value, protocol):
    assert pickle.loads(Repickler(loads(pickle.dumps(value, protocol))).data) == value


@given(st.lists(st.integers(1, 4), max_size=4).map(tuple), st.data())
def test_a_row_major_run_is_a_few_boxes(shape, data):
    numbers = np.arange(np.prod(shape, dtype=int)).reshape(shape)
    start = data.draw(st.integers(0, numbers.size))
    stop = data.draw(st.integers(start, numbers.size))
    boxes = list(boxes_of_range(shape, start, stop))
    parts = (numbers[tuple(slice(a, a + n) for a, n in zip(*box, strict=True))] for box in boxes)
    assert [n for part in parts for n in np.ravel(part)] == list(range(start, stop))
    assert len(boxes) <= max(1, 2 * len(shape) - 1)


def test_opening_and_slicing_read_only_their_bytes(tmp_path, bytes_read, monkeypatch):
    monkeypatch.setattr(open_checksums, "_PIECE_BYTES", 2**14)
    flat = torch.randn(2**20)
    state = {f"w{n}": part.view(64, -1) for n, part in enumerate(flat.chunk(16))}
    ckpt = saved(state, file := tmp_path / "x.pt")
    assert sum(bytes_read.values()) < 20_000
    bytes_read.clear()
    row = ckpt.get_slice("w3", verify=False)[5]
    assert same_bits(row, state["w3"][5]) and sum(bytes_read.values()) == 4096
    # The first read verifies all of the shared storage. The later ones build on its sums.
    bytes_read.clear()
    assert all(same_bits(ckpt.read(key), state[key]) for key in state)
    assert flat.nbytes < sum(bytes_read.values()) < 2.2 * flat.nbytes
    with file.open("r+b") as stream:
        stream.seek(ckpt.shards["file_offset"][3] + 9)
        stream.write(b"wrong")
    with pytest.raises(di.DamageError, match="CRC"):
        di.open(file).read("w3")


def test_a_file_without_checksums_says_so(tmp_path):
    torch.serialization.set_crc32_options(False)
    try:
        ckpt = saved({"w": torch.ones(9)}, tmp_path / "x.pt")
    finally:
        torch.serialization.set_crc32_options(True)
    report = ckpt.check(deep=True)
    assert report.ok and any("without checksums" in text for text in report.not_checked)


def test_a_cut_file_loses_only_what_follows_the_cut(tmp_path):
    state = {f"w{n}": torch.full((1000,), float(n)) for n in range(4)}
    cut = saved(state, file := tmp_path / "x.pt").shards["file_offset"][2] + 100
    file.write_bytes(file.read_bytes()[:cut])
    ckpt = di.open(file)
    report = ckpt.check()
    assert report.findings["code"].tolist() == ["file-truncated"]
    assert (report.intact_keys, report.casualties["key"].tolist()) == (["w0", "w1"], ["w2", "w3"])
    assert ckpt.preflight({"w1": state["w1"]}).ok
    assert "file-truncated" in set(ckpt.preflight(state).findings["code"])
    salvaged = ckpt.export(tmp_path / "rest.pt", "torch", salvage=True).path
    assert {k: v[0] for k, v in torch.load(salvaged).items()} == {"w0": 0, "w1": 1}


def test_a_missing_shard_names_its_keys(tmp_path):
    folder = dialects.copy("hf_bin_sharded", tmp_path)
    lost = folder / "pytorch_model-00002-of-00003.bin"
    keys = set(torch.load(lost))
    assert di.open(folder).side_files == ("config.json", "generation_config.json")
    lost.unlink()
    for typed in (folder, folder / "pytorch_model-00001-of-00003.bin"):
        assert set(di.open(typed).check().casualties["key"]) == keys
    (folder / "pytorch_model.bin.index.json").unlink()
    assert di.open(folder).check().findings["file"].tolist() == [lost.name]


def test_torch_save_files_do_not_displace_other_checkpoints(tmp_path):
    folder = corpus.save({"w": torch.ones(2)}, tmp_path / "run" / "step_1")
    for name in ("step_1/optimizer.pt", "step_1/pytorch_model.bin", "final.pt", "hf/ema.pt"):
        (tmp_path / "run" / name).parent.mkdir(exist_ok=True)
        torch.save({"other": torch.ones(1)}, tmp_path / "run" / name)
    for typed in (folder, folder / "optimizer.pt", folder.parent):
        ckpt = di.open(typed)
        assert (ckpt.keys(), *ckpt.side_files) == (["w"], "optimizer.pt", "pytorch_model.bin")
    assert di.scan(folder.parent)["name"].tolist() == ["step_1"]

    both = dialects.copy("hf_bin_sharded", tmp_path)
    save_file({"safe": torch.ones(1)}, both / "model.safetensors")
    assert di.open(both).keys() == ["safe"]
    assert "pytorch_model.bin.index.json" in di.open(both).side_files
    assert "model.norm.weight" in di.open(both / "pytorch_model.bin.index.json")


def test_a_folder_of_steps_as_files(tmp_path):
    for step in (9, 10, 11):
        torch.save({"model": {"w": torch.full((500,), float(step))}}, tmp_path / f"step_{step}.pt")
    (newest := tmp_path / "step_11.pt").write_bytes(newest.read_bytes()[:1500])
    with pytest.raises(di.CheckpointError, match=r"several torch\.save files.*step_9"):
        di.open(tmp_path)
    found = di.scan(tmp_path)
    assert found["step"].tolist() == [9, 10, 11]
    ckpt = di.open(found.newest_sound)
    assert ckpt.read("model.w")[0] == 10 and ckpt.files["file"].tolist() == ["step_10.pt"]
    assert ckpt.export(tmp_path / "beside", "safetensors").ok


def test_deepspeed_inside_a_trainers_step_is_a_part_of_it(tmp_path):
    for step in (3, 6):
        folder = tmp_path / f"checkpoint-{step}"
        source = dialects.path("deepspeed_zero1") / "global_step3"
        shutil.copytree(source, folder / f"global_step{step}")
        save_file({"w": torch.full((1,), float(step))}, folder / "model.safetensors")
    found = di.scan(tmp_path)
    assert found["step"].tolist() == [3, 3, 6, 6] and found.newest_sound.endswith("checkpoint-6")


def test_one_ranks_file_is_never_taken_for_the_whole(tmp_path):
    source, key = dialects.path("verl_fsdp2"), "model.embed_tokens.weight"
    shutil.copy(source / "model_world_size_3_rank_1.pt", tmp_path / "model.pt")
    alone = di.open(tmp_path / "model.pt")
    assert "chunk-gap" in set(alone.check().findings["code"])
    with pytest.raises(di.DamageError, match="no chunk covers"):
        alone.read(key)
    for rank in range(3):
        shutil.copy(source / f"model_world_size_3_rank_{rank}.pt", tmp_path / f"rank{rank:02}.pt")
    whole = di.open(source).read(f"model.{key}")
    assert same_bits(di.open(tmp_path / "rank01.pt").read(key), whole)
    (tmp_path / "rank02.pt").unlink()
    assert di.open(tmp_path / "rank01.pt").check().findings["file"].tolist() == ["rank02.pt"]


@pytest.mark.parametrize(
    ("pickled", "words"),
    [
        (b"\x80\x02}q\x00K\x01h\x00s.", "nested past"),
        (b"\x80\x02}q\x000" + b"}(K\x00h\x00K\x01h\x00uq\x000" * 60 + b"h\x00.", "expands past"),
    ],
)
def test_bombs_are_refused(pickled, words, tmp_path):
    (tmp_path / "x.pt").write_bytes(archive(pickled))
    with pytest.raises(di.UnsupportedError, match=words):
        di.open(tmp_path / "x.pt")


def test_a_file_past_4_gib_and_a_remote_one(tmp_path):
    with torch.serialization.skip_data():  # which leaves holes in the place of the values
        torch.save(
            {"large": torch.empty(2**32 + 8, dtype=torch.uint8), "after": torch.empty(9)},
            file := tmp_path / "x.pt",
        )
    with zipfile.ZipFile(file) as zipped:
        header = zipped.getinfo("x/data/1").header_offset
    start = di.open(file).shards["file_offset"][1]
    assert header < start < header + 128 and start % 64 == 0
    os.truncate(file, start + 4)
    assert di.open(file).check().intact_keys == ["large"]

    memory = fsspec.filesystem("memory")
    memory.put(str(dialects.path("deepspeed_zero3")), f"/{tmp_path.name}", recursive=True)
    remote = di.open(f"memory://{tmp_path.name}")
    assert remote.check(deep=True).ok and di.diff(remote, dialects.path("deepspeed_zero3")).equal
    memory.rm(f"/{tmp_path.name}", recursive=True)


def test_too_many_absent_ranks_are_refused_at_once(tmp_path):
    torch.save({}, tmp_path / "model_world_size_100000_rank_0.pt")
    with pytest.raises(di.DamageError, match="lacks 99,999 files"):
        di.open(tmp_path)


def test_a_step_that_deepspeed_counts_in_python_becomes_a_tensor(tmp_path):
    folder = dialects.copy("deepspeed_zero1", tmp_path)
    for file in folder.rglob("*optim_states.pt"):
        with zipfile.ZipFile(file) as old:
            records = {name.partition("/")[2]: old.read(name) for name in old.namelist()}
        root = loads(records["data.pkl"])
        for slots in root["optimizer_state_dict"]["base_optimizer_state"]["state"].values():
            slots["step"] = 3
        pickled = Repickler(root)
        storages = {f"data/{new}": records[f"data/{old}"] for old, new in pickled.storages.items()}
        file.write_bytes(archive(pickled.data, **storages))
    assert di.diff(folder, dialects.path("deepspeed_zero1")).equal


def test_a_list_of_shards_counts_each_time_that_it_is_used(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "EXPANDED_BYTES", 2**20)
    file = dialects.path("verl_fsdp1_sharded_tensor") / "model_world_size_3_rank_0.pt"
    with zipfile.ZipFile(file) as old:
        records = {name.partition("/")[2]: old.read(name) for name in old.namelist()}
    tensor = next(filter(wrapper, contents(loads(records["data.pkl"])).values()))
    wrapper(tensor).state[1].fields["shards_metadata"] *= 100
    pickled = Repickler(dict.fromkeys(range(100), tensor))
    storages = {f"data/{new}": records[f"data/{old}"] for old, new in pickled.storages.items()}
    (tmp_path / "model.pt").write_bytes(archive(pickled.data, **storages))
    with pytest.raises(di.UnsupportedError, match="its pickle expands past the limit"):
        di.open(tmp_path / "model.pt")


def trained(model, optimizer, first_step):
    for step in range(first_step, first_step + 2):
        models.loss(model, model.vocab, step).backward()
        optimizer.step()
        optimizer.zero_grad()


def model_and_optimizer(sizes, shard=lambda model: None):
    model = models.build(**sizes)
    shard(model)
    trainable = [p for p in model.parameters() if p.requires_grad]
    groups = [[p for p in trainable if p.dim() > 1], [p for p in trainable if p.dim() <= 1]]
    return model, torch.optim.Adam([{"params": group} for group in groups], lr=5.0)


def resume_as_fsdp2(folder, sizes):
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
    from torch.distributed.fsdp import fully_shard

    model, optimizer = model_and_optimizer(sizes, fully_shard)
    state = dict(zip(("model", "optim"), get_state_dict(model, optimizer), strict=True))
    report = di.open(folder).preflight(state)
    dcp.load(state, checkpoint_id=folder)
    set_state_dict(
        model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optim"]
    )
    trained(model, optimizer, 3)
    whole = {name: p.full_tensor().detach() for name, p in model.named_parameters()}
    return report.ok, whole if dist.get_rank() == 0 else None


def test_a_zero_run_resumes_as_fsdp2(tmp_path):
    """Two more steps on two ranks give what one process makes of the saved weights and moments."""
    skip_on_torch_2_6("does not run FSDP2 on the CPU")
    case = "deepspeed_zero3"
    sizes, ckpt = dialects.truth(case)["options"]["model"], di.open(dialects.path(case))
    ckpt.export(tmp_path / "dcp", "dcp")
    (ok, resumed), _ = di.launch(resume_as_fsdp2, 2, (tmp_path / "dcp", sizes), device="cpu")

    state = ckpt.state_dict()  # which test_dialects holds against the truth
    model, optimizer = model_and_optimizer(sizes)
    model.load_state_dict(state["model"])
    for group, decay in zip(optimizer.param_groups, (0.1, 0.0), strict=True):
        group.update(lr=1e-2 * 0.9**3, weight_decay=decay)
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            optimizer.state[parameter] = state["optim"]["state"][name] | {"step": torch.tensor(3.0)}
    trained(model, optimizer, 3)
    assert ok
    torch.testing.assert_close(resumed, {n: p.detach() for n, p in model.named_parameters()})


def save_on_odd_meshes(folder):
    from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

    whole, rank = torch.arange(17.0 * 3).view(17, 3), dist.get_rank()
    grid = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    layouts = {
        "permuted": (DeviceMesh("cpu", [[3, 1], [0, 2]]), [Shard(0), Shard(1)]),
        "twice": (grid, [Shard(0), Shard(0)]),
        "columns": (grid, [Replicate(), Shard(1)]),
        "sub_mesh": (grid["tp"], [Shard(0)]),
        "flattened": (grid._flatten("all"), [Shard(1)]),
        "without_rank_0": (DeviceMesh("cpu", [1, 3]), [Shard(0)]),
    }
    # Each rank cuts its own part: torch's scatter ignores the order of a permuted mesh.
    state = {
        key: distribute_tensor(whole, *layout, src_data_rank=None)
        for key, layout in layouts.items()
    }
    state["wrapped"] = DTensor.from_local(whole.clone(), grid, [Replicate(), Replicate()])
    state["wrapped"]._local_tensor = Wrapped(whole)
    state["partial"] = DTensor.from_local(whole, grid["dp"], [Partial()])
    state["own"] = torch.full((2,), rank)
    torch.save(state, folder / f"model_world_size_4_rank_{rank}.pt")
    return whole


def test_dtensors_on_odd_meshes(tmp_path):
    skip_on_torch_2_6("cannot distribute a tensor without a scatter")
    whole = di.launch(save_on_odd_meshes, 4, (tmp_path,), device="cpu")[0]
    ckpt = di.open(tmp_path)
    for key in (
        "permuted",
        "twice",
        "columns",
        "sub_mesh",
        "flattened",
        "without_rank_0",
        "wrapped",
    ):
        assert same_bits(ckpt.read(f"model.{key}"), whole), key
        assert ckpt.layout(f"model.{key}").evidence == "recorded", key
    with pytest.raises(di.UnsupportedError, match="Partial"):
        ckpt.read("model.partial")
    assert ckpt.read("model.own.rank_2").tolist() == [2, 2] and ckpt.check(deep=True).ok
