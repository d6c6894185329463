"""An FSDP2 job that is killed and damaged at random, and must still train as if it never stopped.

It runs on 2 ranks until its last launch, which has 3. For more seeds and kills than the test has:
python -m tests.training.crashes SEEDS KILLS
"""

import os
import random
import signal
import sys
import tempfile
import threading
import time
import warnings
from collections import Counter
from contextlib import suppress
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import dcp_inspect as di

SAVE_EVERY = 2
DAMAGES = ("flip", "cut", "delete", "cut metadata", "other save", "nan", "none")


class App:
    def __init__(self, seed):
        torch.manual_seed(seed)
        # In float64, the losses of 2 and of 3 ranks differ only in their last digits.
        self.model = nn.Sequential(nn.Linear(16, 64), nn.Tanh(), nn.Linear(64, 5)).double()
        mesh = init_device_mesh("cpu", (dist.get_world_size(),))
        for module in (self.model[0], self.model):
            fully_shard(module, mesh=mesh)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.01)

    def state_dict(self):
        model, optim = get_state_dict(self.model, self.optimizer)
        return {"model": model, "optim": optim}

    def load_state_dict(self, saved):
        states = {"model_state_dict": saved["model"], "optim_state_dict": saved["optim"]}
        set_state_dict(self.model, self.optimizer, **states)

    def step(self, number):
        """Returns the loss of the whole batch."""
        batch = torch.randn(12, 16, generator=torch.Generator().manual_seed(number)).double()
        own = batch.chunk(dist.get_world_size())[dist.get_rank()]
        loss = (self.model(own) - own[:, :5].sin()).square().mean()
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        total = loss.detach().clone()
        dist.all_reduce(total)
        return total.item() / dist.get_world_size()


def job(folder, last_step, kill=None):
    """`kill` is a rank, how many saves it lets pass, and when it dies, in lengths of a save."""
    warnings.simplefilter("ignore")
    run = folder / "run"
    app = App(seed=len(finished_steps(run)))  # so that only a load gives the right weights
    schedule = torch.optim.lr_scheduler.ExponentialLR(app.optimizer, 0.95)
    state = {"app": app, "schedule": schedule}
    start = di.resume(state, run, max_back=None).step or 0
    log(folder / "starts", start)
    saves, save_seconds = 0, 0
    for step in range(start + 1, last_step + 1):
        log(folder / "losses", step, app.step(step))
        schedule.step()
        if step % SAVE_EVERY:
            continue
        if kill and kill[:2] == (dist.get_rank(), saves):
            threading.Timer(kill[2] * save_seconds, os.kill, (os.getpid(), signal.SIGKILL)).start()
        started = time.perf_counter()
        dcp.save(state, storage_writer=di.SealingWriter(run / f"step-{step}"))
        saves, save_seconds = saves + 1, time.perf_counter() - started
    if kill:
        time.sleep(60)  # for the timer


def log(file, *numbers):
    if dist.get_rank() == 0:
        with file.open("a") as lines:
            print(*numbers, file=lines)


def finished_steps(run):
    """By step, what tells one save into its folder from another."""
    files = run.glob("step-*/.metadata")
    return {int(file.parent.name.removeprefix("step-")): file.read_bytes() for file in files}


def damage(path, earlier, kind, chance):
    shards = di.open(path).shards
    shard = shards.iloc[chance.randrange(len(shards))]
    file = path / shard["file"]
    data = bytearray(file.read_bytes())
    if kind == "flip":
        data[shard["file_offset"] + chance.randrange(shard["file_length"])] ^= 1
        file.write_bytes(data)
    elif kind == "cut":
        file.write_bytes(data[: chance.randrange(len(data))])
    elif kind == "delete":
        file.unlink()
    elif kind == "cut metadata":
        os.truncate(path / ".metadata", chance.randrange((path / ".metadata").stat().st_size))
    elif kind == "other save":
        shards_before = di.open(earlier).shards
        same_rank = shards_before[shards_before["rank"] == shard["rank"]]
        file.write_bytes((earlier / same_rank["file"].iloc[0]).read_bytes())
    elif kind == "nan":  # by torch's own writer, so that only reading it can tell
        state = di.open(path).state_dict()
        state["app"]["optim"]["state"]["0.weight"]["exp_avg"][-1, -1] = torch.nan
        with warnings.catch_warnings(action="ignore"):
            dcp.save(state, checkpoint_id=path)


def losses(folder):
    lines = (folder / "losses").read_text().splitlines()
    return [(int(step), float(loss)) for step, loss in map(str.split, lines)]


def steady_losses(folder, kills):
    folder.mkdir()
    di.launch(job, 2, (folder, _last_step(kills)), device="cpu", timeout=300)
    return dict(losses(folder))


def _last_step(kills):
    return SAVE_EVERY * (5 * kills + 2)


def crash_and_resume(folder, seed, kills):
    """Returns the steps that the launches should have begun from, and what happened to the run."""
    chance, run = random.Random(seed), folder / "run"
    folder.mkdir()
    damaged, due, events = {}, [0], Counter()
    for _ in range(kills):
        kill = chance.randrange(2), chance.randint(2, 3), chance.uniform(0, 1.2)
        with suppress(di.LaunchError):
            di.launch(job, 2, (folder, _last_step(kills), kill), device="cpu", timeout=300)
        finished = finished_steps(run)
        events["killed during a save"] += len(list(run.iterdir())) > len(finished)
        *_, before, newest = sorted(
            step for step in finished if damaged.get(step) != finished[step]
        )
        kind = chance.choice(DAMAGES)
        events[kind] += 1
        if kind != "none":
            damage(run / f"step-{newest}", run / f"step-{before}", kind, chance)
            damaged[newest] = finished_steps(run)[newest]
        due.append(newest if kind == "none" else before)
    di.launch(job, 3, (folder, _last_step(kills)), device="cpu", timeout=300)
    return due, events


def departures(folder, due, steady):
    """The launches that began from another step, and the largest relative error of any loss."""
    starts = list(map(int, (folder / "starts").read_text().split()))
    wrong = [pair for pair in zip(starts, due, strict=True) if pair[0] != pair[1]]
    assert dict(losses(folder)).keys() == steady.keys()
    errors = torch.tensor([abs(loss / steady[step] - 1) for step, loss in losses(folder)])
    return wrong, errors.max().item()


def main(seeds, kills):
    with tempfile.TemporaryDirectory() as scratch:
        steady = steady_losses(Path(scratch, "steady"), kills)
        for seed in range(seeds):
            folder = Path(scratch, str(seed))
            due, events = crash_and_resume(folder, seed, kills)
            print(seed, *departures(folder, due, steady), dict(events), flush=True)


if __name__ == "__main__":
    from tests.training import crashes  # ranks find the job under this name

    crashes.main(*map(int, sys.argv[1:]))
