import json
import math
import os
import shutil

import pytest
import torch
from safetensors.torch import save_file

import dcp_inspect as di
from dcp_inspect import testing
from dcp_inspect.cli import main
from tests.reading import dialects
from tests.values.tiling import noise


def state(step):
    model = {"a.weight": noise(4, 4, seed=step), "b.weight": noise(4, seed=step)}
    model["mask"] = torch.tensor([0, -math.inf])
    optim = {
        "state": {"a.weight": {"exp_avg": noise(4, 4, seed=step)}},
        "param_groups": [{"lr": 0.1}],
    }
    rng = {f"rank{rank}": torch.full((4,), 255, dtype=torch.uint8) for rank in range(2)}
    return {"model": model, "optim": optim, "scheduler": {"last_epoch": step}, "rng": rng}


def run_of(folder, edit, edited=(3, 4)):
    for step in (1, 2, 3, 4):
        saved = state(step)
        if step in edited:
            edit(saved)
        testing.healthy(folder / f"step-{step}", saved, ranks=2)
    return folder


def newest(capsys, folder, *flags):
    status = main(["scan", str(folder), "--newest", *flags])
    return status, *capsys.readouterr()


UNSAFE = {
    "has 16 NaN": lambda saved: saved["model"]["a.weight"].fill_(math.nan),
    "has 16 Inf": lambda saved: saved["optim"]["state"]["a.weight"]["exp_avg"].fill_(math.inf),
    "lr' is NaN": lambda saved: saved["optim"]["param_groups"][0].update(lr=math.nan),
    "the optimizer": lambda saved: saved.pop("optim"),
    "1 weight": lambda saved: saved["model"].pop("b.weight"),
    "the schedule": lambda saved: saved.pop("scheduler"),
}


@pytest.mark.parametrize("told", UNSAFE)
def test_unsafe_steps_are_passed_over_aloud(tmp_path, capsys, told):
    run = run_of(tmp_path, UNSAFE[told])
    assert di.scan(run).newest_sound == str(run / "step-2")
    assert di.scan(run, strict=True).newest_sound == str(run / "step-2")
    status, out, err = newest(capsys, run)
    assert (status, out) == (0, f"{run / 'step-2'}\n")
    assert all(f"Skipped 'step-{step}'" in err for step in (3, 4)) and told in err


def test_a_rename_a_cast_and_fewer_ranks_lose_nothing(tmp_path):
    def edit(saved):
        saved["model"] = {f"_orig_mod.{key}": one.half() for key, one in saved["model"].items()}
        saved["model"]["mask"] = saved["model"].pop("_orig_mod.mask")
        saved["optimizer"] = saved.pop("optim")
        del saved["rng"]["rank1"]

    assert di.scan(run_of(tmp_path, edit), strict=True)["ok"].all()


def test_an_old_step_without_its_optimizer_is_no_way_out(tmp_path):
    run = run_of(tmp_path, UNSAFE["the optimizer"], edited=(1,))
    assert di.scan(run, strict=True)["status"].tolist() == ["incomplete", "ok", "ok", "ok"]


def test_a_side_file_is_a_part(tmp_path):
    run = run_of(tmp_path, None, edited=())
    for step in (1, 2, 3):
        torch.save({"position": step}, run / f"step-{step}" / "loader.pt")
    assert di.scan(run, strict=True).newest_sound == str(run / "step-3")


def test_only_a_run_that_never_saved_is_empty(tmp_path, capsys):
    assert newest(capsys, tmp_path / "absent")[0] == 2
    for folder in (tmp_path, tmp_path / "absent"):
        assert newest(capsys, folder, "--allow-empty")[:2] == (0, "")
    (tmp_path / "step-5").mkdir()
    (tmp_path / "step-5" / "model.pt").write_bytes(b"weights")
    assert newest(capsys, tmp_path, "--allow-empty")[:2] == (1, "")
    testing.delete_file(testing.healthy(tmp_path / "x"), tmp_path / "run/step-1", ".metadata")
    assert newest(capsys, tmp_path / "run", "--allow-empty")[:2] == (1, "")
    # A file that ends inside an item shows that the first save was killed.
    data = tmp_path / "run/step-1/__1_0.distcp"
    data.write_bytes(data.read_bytes()[:-100])
    assert newest(capsys, tmp_path / "run", "--allow-empty")[:2] == (0, "")


def test_trackers_and_links(tmp_path, capsys):
    run = run_of(tmp_path, None, edited=())
    (run / "step-4" / "__0_0.distcp").unlink()

    def wrong():
        return di.scan(run).findings.query("code == 'tracker-wrong'")["message"].tolist()

    tracker = run / "latest_checkpointed_iteration.txt"
    for text, told in (("3\n", None), ("/old/step-3", None), ("4", "not sound"), ("23", "is no")):
        tracker.write_text(text)
        assert [told in message for message in wrong()] == [True] * bool(told)
    assert tracker.name in newest(capsys, run)[2]
    tracker.unlink()
    for target, count in (("step-3", 0), ("step-4", 1), ("step-9", 1)):
        (run / "latest").symlink_to(target)
        assert len(wrong()) == count
        (run / "latest").unlink()


def test_scan_pools_only_floating_tensors_and_plots(tmp_path):
    run = di.scan(run_of(tmp_path, None, edited=()), stats=["max", "norm"])
    assert run["max"].between(0, 5).all()
    assert run.plot().lines[0].get_ydata().tolist() == run["max"].tolist()
    assert di.scan(tmp_path).plot().figure._repr_png_()
    assert run.plot(x="step", y="norm").lines[0].get_ydata().tolist() == run["norm"].tolist()


def test_check_takes_several_paths(tmp_path, capsys):
    good, bad = testing.healthy(tmp_path / "good"), tmp_path / "bad"
    shutil.copytree(good, bad)
    (bad / "__1_0.distcp").unlink()
    assert main(["check", str(bad), str(good), "--json"]) == 1
    assert [one["ok"] for one in json.loads(capsys.readouterr().out)] == [False, True]
    assert main(["check", str(tmp_path / "absent"), str(good)]) == 2
    assert "good" in capsys.readouterr().out


PPO_FAULTS = {
    "the optimizer": lambda step: [file.unlink() for file in step.glob("actor/optim*")],
    "weights that": lambda step: [file.unlink() for file in step.glob("critic/model*")],
    "'critic'": lambda step: shutil.rmtree(step / "critic"),
    "position in the data": lambda step: (step / "data.pt").write_bytes(b""),
    "In 'data.pt'": lambda step: os.truncate(step / "data.pt", 300),
}


@pytest.mark.parametrize("told", PPO_FAULTS)
def test_each_part_of_a_step_must_be_whole(tmp_path, capsys, told):
    for step in (tmp_path / "global_step_3", tmp_path / "global_step_6"):
        for part in ("actor", "critic"):
            shutil.copytree(dialects.path("verl_fsdp2"), step / part)
        torch.save({"position": torch.arange(100)}, step / "data.pt")
    assert newest(capsys, tmp_path)[1] == f"{step}\n"
    PPO_FAULTS[told](step)
    _, out, err = newest(capsys, tmp_path)
    assert out == f"{tmp_path / 'global_step_3'}\n" and told in err


def trained(steps):
    torch.manual_seed(0)
    model = torch.nn.Linear(8, 8)
    optimizer = torch.optim.AdamW(model.parameters())
    for step in steps:
        model(torch.randn(4, 8)).square().sum().backward()
        optimizer.step()
        yield step, model.state_dict(), optimizer.state_dict()


def trainer_run(folder, edit=lambda optimizer: None):
    for step, model, optimizer in trained((1, 2, 3)):
        (saved := folder / f"checkpoint-{step}").mkdir()
        save_file(model, saved / "model.safetensors")
        if step == 3:
            edit(optimizer)
        torch.save(optimizer, saved / "optimizer.pt")
        torch.save({"scores": torch.tensor([1, math.nan])}, saved / "metrics.pt")
        (saved / "trainer_state.json").write_text(json.dumps({"global_step": step}))
    return folder


@pytest.mark.parametrize(
    "edit",
    [
        lambda optimizer: optimizer["state"][1]["exp_avg"].fill_(math.nan),
        lambda optimizer: optimizer["state"][0]["exp_avg_sq"].fill_(math.inf),
        lambda optimizer: optimizer["param_groups"][0].update(lr=math.nan),
    ],
    ids=["NaN", "Inf", "learning rate"],
)
def test_an_optimizer_in_a_side_file_is_read(tmp_path, edit):
    run = di.scan(trainer_run(tmp_path, edit), strict=True)
    assert run["ok"].tolist() == [True, True, False] and "'optimizer.pt'" in run["detail"][2]


def test_history_follows_an_optimizer_in_a_side_file(tmp_path):
    history = di.history(
        trainer_run(tmp_path, lambda saved: saved["state"][0]["exp_avg"].mul_(1e6))
    )
    assert history.anomalies[["step", "key"]].values.tolist() == [[3, "state.0.exp_avg"]]
    assert history.scalars["key"].str.endswith(".lr").sum() == 3
    assert history.explore().viewer is not None


def test_a_trainers_state_is_a_part(tmp_path):
    (trainer_run(tmp_path) / "checkpoint-3" / "trainer_state.json").unlink()
    assert di.scan(tmp_path, strict=True)["status"].tolist() == ["ok", "ok", "incomplete"]


def test_a_model_file_and_its_optimizer_file_are_one_step(tmp_path, capsys):
    for step, model, optimizer in trained((100, 200, 300)):
        torch.save(model, tmp_path / f"model_step{step}.pt")
        torch.save(model, tmp_path / f"ema_step{step}.pt")
        torch.save(optimizer, tmp_path / f"optim_step{step}.pt")
    assert newest(capsys, tmp_path)[:2] == (0, f"{tmp_path / 'model_step300.pt'}\n")
    assert di.history(tmp_path).tensors.groupby("step").size().tolist() == [10] * 3
    (tmp_path / "optim_step300.pt").unlink()
    for strict in (False, True):
        assert di.scan(tmp_path, strict=strict).newest_sound == str(tmp_path / "model_step200.pt")


def test_exports_samples_and_data_are_no_steps(tmp_path, capsys):
    torch.save(torch.arange(100), tmp_path / "train_tokens.pt")
    assert newest(capsys, tmp_path, "--allow-empty")[:2] == (0, "")
    for name in ("samples", "hf"):
        (tmp_path / name).mkdir()
    torch.save({"images": noise(4)}, tmp_path / "samples" / "step_900.pt")
    for step, model, optimizer in trained((100, 200)):
        torch.save({"model": model, "optimizer": optimizer}, tmp_path / f"ckpt_{step}.pt")
    assert di.scan(tmp_path)["name"].tolist() == ["ckpt_100.pt", "ckpt_200.pt"]
    for export in (tmp_path / "hf", tmp_path):
        save_file(model, export / "model.safetensors")
        assert newest(capsys, tmp_path)[1] == f"{tmp_path / 'ckpt_200.pt'}\n"
