"""dcp-inspect export."""

import json
import os
import subprocess
import sys

import pytest
import torch

import dcp_inspect as di
from dcp_inspect.cli import main
from tests import corpus
from tests.export.reading import stock_tensors

SOURCE = str(corpus.path("fsdp2_adamw"))


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_weights_for_inference(capsys):
    options = ["--keys", "model.*", "--strip-prefix", "model", "--dtype", "bf16", "--json"]
    assert main(["export", SOURCE, "w.safetensors", *options]) == 0
    report = json.loads(capsys.readouterr().out)
    weights = stock_tensors(report["path"], "file")
    assert {row["new_key"] for row in report["keys"]} == set(weights)
    expected = corpus.expected("fsdp2_adamw")["model.embed.weight"].bfloat16()
    assert torch.equal(weights["embed.weight"], expected)
    assert report["files"] == {"w.safetensors": os.path.getsize("w.safetensors")}


def test_renames_and_presharding(tmp_path, capsys):
    (tmp_path / "names.json").write_text('{"model.position": "model.place"}', "utf-8-sig")
    options = ["--format", "dcp", "--exclude", "optim.*", "--rename-file", "names.json"]
    options += ["--rename", "model.=net.", "--rename", "rng_rank0=rng", "--mesh", "dp=2,tp=2"]
    options += ["--placements", "Shard(dim=0),Replicate()", "--placements", "*embed*=S(0),S(1)"]
    assert main(["export", SOURCE, "out", *options]) == 0
    assert capsys.readouterr().out.startswith("OK: exported")
    shards = di.open("out").tensors.set_index("key").shards
    assert (shards["net.embed.weight"], shards["net.place"], shards["rng"]) == (4, 2, 2)
    assert not any(key.startswith(("optim", "model")) for key in di.open("out"))


def test_exit_statuses_for_damage(tmp_path, capsys):
    folder = corpus.copy("fsdp2_adamw", tmp_path)
    os.truncate(folder / "__1_0.distcp", (folder / "__1_0.distcp").stat().st_size - 100)
    assert main(["export", str(folder), "out"]) == 2
    assert "--salvage" in capsys.readouterr().err and not os.path.exists("out")
    assert main(["export", str(folder), "out", "--salvage"]) == 1
    assert "key-left-out" in capsys.readouterr().out and di.open("out").check().ok
    assert main(["export", SOURCE, "sound", "--salvage"]) == 0


@pytest.mark.parametrize(
    ("options", "named"),
    [
        (["--rename", "model"], "OLD=NEW"),
        (["--rename", "nowhere=x"], "'nowhere'"),
        (["--strip-prefix", "module."], "'module.'"),
        (["--rename-file", os.devnull], os.devnull),
        (["--rename-file", "absent.json"], "absent.json"),
    ],
)
def test_bad_renames(options, named, capsys):
    assert main(["export", SOURCE, "out", *options]) == 2
    assert named in capsys.readouterr().err and not os.listdir()


def test_a_rename_file_that_names_a_key_twice_is_refused(tmp_path, capsys):
    (tmp_path / "names.json").write_text('{"model.position": "a", "model.position": "b"}')
    assert main(["export", SOURCE, "out", "--rename-file", "names.json"]) == 2
    assert "'model.position'" in capsys.readouterr().err and not os.path.exists("out")


@pytest.mark.parametrize(
    ("flags", "waits"), [([], True), (["--sync"], True), (["--no-sync"], False)]
)
def test_it_waits_for_the_disk_unless_told(flags, waits, monkeypatch):
    flushed = []
    monkeypatch.setattr(os, "fsync", flushed.append)
    assert main(["export", SOURCE, "out.pt", "--keys", "model.position", *flags]) == 0
    assert bool(flushed) == waits


def test_set_changes_values_and_nothing_else():
    changes = {"lr": "1e-5", "betas": "[0.5, 0.75]", "amsgrad": "true", "weight_decay": "0"}
    rules = [f"--set=optim.param_groups.*.{name}={text}" for name, text in changes.items()]
    rules += ["--set", "optim.state.embed.weight.step = 0", "--rename", "optim.=adam."]
    assert main(["export", SOURCE, "out", "--format", "dcp", *rules]) == 0
    state = di.open("out").state_dict()["adam"]
    found = [state["param_groups"][0][name] for name in changes]
    assert repr(found) == "[1e-05, (0.5, 0.75), True, 0.0]"
    assert repr(state["state"]["embed.weight"]["step"]) == "tensor(0.)"
    keys = di.diff(SOURCE, "out", rename=lambda key: key.replace("optim.", "adam.")).keys
    assert (keys.status != "equal").sum() == 5
    columns = ["offsets", "sizes", "rank"]
    ours, theirs = (di.open(path).shards.query("numel > 1")[columns] for path in ("out", SOURCE))
    assert sorted(ours.to_numpy().tolist()) == sorted(theirs.to_numpy().tolist())


@pytest.mark.parametrize(
    ("options", "named"),
    [
        (["--set", "lr"], "KEY=VALUE"),
        (["--set", "optim.param_groups.0.rl=1"], "0.rl"),
        (["--set", "optim.param_groups.0.lr=1e-5x"], "'1e-5x'"),
        (["--set", "model.embed.weight=0"], "'model.embed.weight'"),
        (["--set", "optim.param_groups.0.lr=1", "--keys", "model.*"], "0.lr"),
        (["--set", "optim.param_groups.0.lr=1", "--format", "safetensors"], "0.lr"),
    ],
)
def test_a_set_that_would_mislead_is_refused(options, named, capsys):
    assert main(["export", SOURCE, "out", "--format", "dcp", *options]) == 2
    assert named in capsys.readouterr().err and not os.listdir()


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("format", ["dcp", "torch"])
def test_set_reads_only_what_it_changes(format, tmp_path):
    state = {"steps": 5, "clip": 1.0, "seed": 1, "odd": b"x" * 999, "w": torch.ones(2)}
    file = corpus.save(state, tmp_path / "ckpt") / "__0_0.distcp"
    file.write_bytes(file.read_bytes().replace(b"x" * 9, b"y" * 9))
    rules = ["--set=steps=1e5", "--set=clip=inf", f"--set=seed={2**64 - 1}"]
    assert main(["export", "ckpt", "out", "--format", format, "--salvage", *rules]) == 1
    expected = {"steps": 100_000, "clip": float("inf"), "seed": 2**64 - 1, "w": torch.ones(2)}
    assert repr(di.open("out").state_dict()) == repr(expected)


def test_set_on_a_torch_file():
    torch.save({"lr": 0.5, "step": torch.tensor(3), "deep": [torch.ones(2)]}, "in.pt")
    assert main(["export", "in.pt", "out.pt", "--set=lr=2", "--set=step=0"]) == 0
    assert (
        repr(torch.load("out.pt")) == "{'lr': 2.0, 'step': tensor(0), 'deep': [tensor([1., 1.])]}"
    )


def test_an_export_without_a_cast_imports_neither_torch_nor_pandas():
    script = """
import sys
from dcp_inspect.cli import main
for format in ("safetensors", "torch", "dcp"):
    assert main(["export", sys.argv[1], format, "--format", format]) == 0
assert not {"torch", "pandas"} & {*sys.modules}
"""
    subprocess.run([sys.executable, "-c", script, SOURCE], check=True, capture_output=True)
