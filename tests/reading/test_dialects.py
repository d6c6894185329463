"""Every verb on every `torch.save` dialect, against what was in memory before the save."""

import functools
import io
import random

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file

import dcp_inspect as di
from tests.corpus import same_bits
from tests.reading import dialects

each_case = pytest.mark.parametrize("case", dialects.CASES)
ONE_OF_EACH = [
    "single_file",
    "hf_bin_sharded",
    "verl_fsdp2_tp",
    "deepspeed_zero2",
    "deepspeed_zero3",
]
one_of_each = pytest.mark.parametrize("case", ONE_OF_EACH)


@functools.cache
def opened(case):
    ckpt = di.open(dialects.path(case))
    return ckpt, ckpt.state_dict(flat=True)


def tensors_in(state):
    return {key: value for key, value in state.items() if isinstance(value, torch.Tensor)}


@each_case
def test_values_frames_and_check(case):
    ckpt, state = opened(case)
    frame = ckpt.tensors.set_index("key")
    for key, facts in dialects.tensors(case).items():
        assert dialects.digest(state[key]) == facts["sha256"], key
        row = frame.loc[key]
        assert (row["shape"], row["dtype"]) == (tuple(facts["shape"]), facts["dtype"])
        if facts["placements"]:
            assert (row["evidence"], row["mesh"]) == ("recorded", tuple(facts["mesh_shape"]))
            spelled = [
                p.replace("dim=", "").replace("sf=", "").strip("_") for p in facts["placements"]
            ]
            assert row["placements"] == tuple(spelled)
    for key, value in dialects.truth(case)["objects"].items():
        if not key.endswith(".params") and not isinstance(value, str):
            found = state[key]
            assert (list(found) if isinstance(found, tuple) else found) == value, key
    world_size = dialects.truth(case)["world_size"]
    assert ckpt.world_size == (world_size if world_size > 1 else None)
    assert set(ckpt.files.query("kind == 'data'")["file"]) >= set(ckpt.shards["file"])
    for deep in (False, True):
        report = ckpt.check(deep=deep)
        assert set(report.findings.code) <= ({"load-imports"} if deep else set()), report
    assert di.open(ckpt.path).keys() == ckpt.keys()


@one_of_each
def test_slices(case, nothing_held):
    ckpt, state = opened(case)
    rng = random.Random(case)
    for key, whole in tensors_in(state).items():
        index = tuple(
            slice(rng.randint(0, n // 2), rng.randint(n // 2, n), rng.randint(1, 2))
            for n in whole.shape
        )
        assert same_bits(ckpt[key][index], whole[index]), key
    assert all(same_bits(v, state[k]) for k, v in tensors_in(ckpt.state_dict(flat=True)).items())


@one_of_each
def test_stats_and_diff(case):
    ckpt, state = opened(case)
    stats = ckpt.stats().set_index("key")
    floats = {k: v for k, v in tensors_in(state).items() if v.dtype == torch.float32 and v.numel()}
    for key, value in floats.items():
        assert stats["norm"][key] == pytest.approx(value.double().norm().item(), rel=1e-6), key
    assert di.diff(ckpt, dialects.path(case)).equal
    key = max(floats, key=lambda key: floats[key].numel())
    frame = di.diff(ckpt, floats | {key: floats[key] + 1}, keys=list(floats)).keys
    assert frame.query("status != 'equal'")["key"].tolist() == [key]


@one_of_each
def test_exports_load_with_stock_torch(case, tmp_path):
    ckpt, state = opened(case)
    tensors = tensors_in(state)
    ckpt.export(tmp_path / "dcp", format="dcp")
    for options in ({"checkpoint_id": tmp_path / "dcp"}, {"storage_reader": ckpt.storage_reader()}):
        target = {
            key: torch.empty(value.shape, dtype=value.dtype) for key, value in tensors.items()
        }
        dcp.load(target, **options)
        assert all(same_bits(target[key], value) for key, value in tensors.items())
    assert di.open(tmp_path / "dcp").check(deep=True).ok
    ckpt.export(tmp_path / "state.pt", format="torch", weights_only=case != "single_file")
    for export in ("dcp", "state.pt"):
        assert di.diff(ckpt, tmp_path / export, keys=list(tensors)).equal
    ckpt.export(tmp_path / "st", format="safetensors", keys="model.*")
    merged = load_file(*(tmp_path / "st").glob("*.safetensors"))
    assert merged and all(same_bits(value, state[key]) for key, value in merged.items())


@one_of_each
def test_viewer_plots_plan_and_preflight(case, tmp_path):
    ckpt, state = opened(case)
    tensors = tensors_in(state)
    key = max(
        (key for key in tensors if key.startswith("model.")), key=lambda k: tensors[k].numel()
    )
    ckpt.to_html(tmp_path / "page.html", values=True)
    assert key in (tmp_path / "page.html").read_text("utf-8")
    assert ckpt.plot(key).figure and key in repr(ckpt.layout(key))
    assert ckpt.plan_load(2, "Shard(0)", keys=key).summary().bytes_needed == tensors[key].nbytes
    report = ckpt.preflight({key: torch.zeros(tensors[key].shape)})
    assert report.ok and "reader-needed" in set(report.findings["code"]), report
    report = ckpt.preflight({key: torch.zeros(1, 1, 1)})
    assert "shape-mismatch" in set(report.findings["code"])


@one_of_each
def test_scan_finds_the_newest_sound_step(case, tmp_path):
    source = di.open(dialects.path(case))
    for step in (1, 2, 3):
        folder = dialects.copy(case, tmp_path / f"step_{step}")
    name = source.shards["file"].iloc[-1]
    (file,) = folder.rglob(name)
    file.write_bytes(file.read_bytes()[:-2000])
    if case.startswith("deepspeed"):
        for step in (1, 2, 3):
            tag = tmp_path / f"step_{step}" / case / "global_step3"
            tag.rename(tag.with_name(f"global_step{step}"))
    found = di.scan(tmp_path)
    assert found["status"].tolist() == ["ok", "ok", "damaged"]
    assert (
        "step_2" in str(found.newest_sound) and di.open(found.newest_sound).keys() == source.keys()
    )


@pytest.mark.parametrize("case", [c for c in dialects.CASES if c.startswith(("deep", "verl"))])
@pytest.mark.parametrize("fault", ["missing", "zeroed"])
def test_a_lost_rank_costs_exactly_its_regions(case, fault, tmp_path):
    folder, (_, state) = dialects.copy(case, tmp_path), opened(case)
    lost = [file for file in folder.rglob("*rank_1*.pt") if "extra" not in file.name]
    for file in lost:
        file.unlink() if fault == "missing" else file.write_bytes(bytes(file.stat().st_size))
    ckpt = di.open(folder)
    report = ckpt.check()
    assert not report.ok and set(report.findings["file"]) >= {file.name for file in lost}
    casualties, counted = report.casualties, 0
    for key, facts in dialects.tensors(case).items():
        if facts.get("derived") or key not in ckpt:
            assert "parameter" in facts  # a number that can no longer be named for certain
            continue
        held, reported = (torch.zeros(facts["shape"], dtype=torch.bool) for _ in range(2))
        for chunk in (chunk for chunk in facts["chunks"] if chunk["rank"] != 1):
            if "count" in chunk:
                held.view(-1)[chunk["flat_start"] :][: chunk["count"]] = True
            else:
                held[box(chunk["offsets"], chunk["sizes"])] = True
        for row in casualties[casualties["key"] == key].itertuples():
            reported[box(row.offsets, row.sizes)] = True
        assert torch.equal(reported, ~held), key
        counted += int(reported.sum())
        if held.all():
            assert same_bits(ckpt.read(key), state[key])
        else:
            with pytest.raises(di.DamageError):
                ckpt.read(key)
    assert counted or "hsdp" in case


def box(offsets, sizes):
    return tuple(slice(at, at + size) for at, size in zip(offsets, sizes, strict=True))


@one_of_each
def test_damage_never_gives_wrong_values(case, tmp_path):
    """Flips and cuts anywhere. What check calls intact reads right, and the rest is refused."""
    folder, (whole, state) = dialects.copy(case, tmp_path), opened(case)
    rng, tensors = random.Random(case), tensors_in(state)
    files = sorted(file for name in set(whole.shards["file"]) for file in folder.rglob(name))
    salvaged = 0
    for trial in range(12):
        file = rng.choice(files)
        original = file.read_bytes()
        at = rng.randrange(len(original) // 3, len(original))
        flipped = original[:at] + bytes([original[at] ^ 4]) + original[at + 1 :]
        file.write_bytes(original[:at] if trial % 2 else flipped)
        try:
            ckpt = di.open(folder)
        except di.DamageError:
            pass
        else:
            report = ckpt.check(deep=True)
            assert not report.ok, (file, at)
            intact = ckpt.state_dict([k for k in report.intact_keys if k in tensors], flat=True)
            assert all(same_bits(value, tensors[key]) for key, value in intact.items())
            salvaged += 0 < len(intact) < len(tensors)
            for key in set(report.casualties["key"][:3]):
                with pytest.raises(di.DamageError):
                    ckpt.read(key)
        file.write_bytes(original)
    assert salvaged


def test_flat_moments_are_never_replicas():
    ckpt, state = opened("verl_fsdp1")
    assert "optim.state.1.exp_avg" not in ckpt and "`.rank_N`" in repr(ckpt)
    for rank in range(3):
        saved = torch.load(dialects.path("verl_fsdp1") / f"optim_world_size_3_rank_{rank}.pt")
        assert same_bits(state[f"optim.state.1.exp_avg.rank_{rank}"], saved["state"][1]["exp_avg"])


def test_objects_are_what_torch_loads():
    pytest.importorskip("numpy._core", reason="torch.load needs it for these files")
    ckpt, _ = opened("single_file")
    saved = torch.load(ckpt.path, weights_only=False)
    for key in ("args", "best_loss", "epoch"):
        assert torch.load(io.BytesIO(ckpt.read(key, raw=True)), weights_only=False) == saved[key]
    assert list(ckpt.state_dict()["optimizer"]["state"]) == list(saved["optimizer"]["state"])


def test_swapped_ranks_and_mixed_steps_are_found(tmp_path):
    folder = dialects.copy("deepspeed_zero3", tmp_path) / "global_step3"
    first, second = sorted(folder.glob("*optim*"))[:2]
    second.write_bytes(first.read_bytes())
    findings = di.open(folder).check().findings.query("severity == 'error'")
    assert findings[["code", "file"]].values.tolist() == [["item-mismatch", second.name]]

    folder = dialects.copy("verl_fsdp1", tmp_path)
    file = folder / "optim_world_size_3_rank_2.pt"
    saved = torch.load(file)
    for slots in saved["state"].values():
        slots["step"] += 1
    torch.save(saved, file)
    assert "steps-disagree" in set(di.open(folder).check(deep=True).findings["code"])


@pytest.mark.parametrize(
    ("case", "below", "words"),
    [
        ("megatron_legacy", "", "legacy Megatron"),
        ("megatron_legacy", "iter_0000002/mp_rank_01", "legacy Megatron"),
        ("megatron_legacy", "iter_0000002/mp_rank_00/model_optim_rng.pt", "legacy Megatron"),
        ("single_file_pre_zip", "", "torch 1.5"),
        ("single_file_pre_zip", "checkpoint.pth", "torch 1.5"),
    ],
)
def test_other_formats_are_refused_by_name(case, below, words):
    with pytest.raises(di.UnsupportedError, match=words):
        di.open(dialects.path(case) / below)


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("layer_01-model_00-model_states.pt", "pipeline layers"),
        ("layer_0_expert_3_mp_rank_00_model_states.pt", "experts"),
        ("expp_rank_0_mp_rank_00_optim_states.pt", "experts"),
        ("mp_rank_01_model_states.pt", "tensor or pipeline"),
    ],
)
def test_deepspeed_parts_are_refused(name, words, tmp_path):
    folder = dialects.copy("deepspeed_zero1", tmp_path) / "global_step3"
    torch.save({"weight": torch.ones(2)}, folder / name)
    for typed in (folder, folder / name, folder / "mp_rank_00_model_states.pt"):
        with pytest.raises(di.UnsupportedError, match=words):
            di.open(typed)


def test_a_seal_covers_a_folder_of_rank_files(tmp_path):
    pytest.importorskip("numpy._core", reason="torch.load needs it for these files")
    folder = dialects.copy("verl_fsdp2", tmp_path)
    assert di.open(folder).seal().ok and di.open(folder).check(deep=True).ok
    file = folder / "extra_state_world_size_3_rank_1.pt"
    torch.save(torch.load(file, weights_only=False) | {"more": 1}, file)
    assert "seal-mismatch" in set(di.open(folder).check().findings["code"])
    with pytest.raises(di.CheckpointError, match="shares its folder"):
        opened("single_file")[0].seal()
