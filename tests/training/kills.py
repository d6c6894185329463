"""Kill real saves at each call that changes the disk, and look at what each one leaves.

Run as `python -m tests.training.kills FOLDER SCENARIO...`. It prints what each kill left.
The ranks are forked from this process, which has torch imported already and has no threads.
"""

import json
import os
import shutil
import signal
import sys
import time
import traceback
import warnings
from itertools import count
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

import dcp_inspect as di
import dcp_inspect.training.writer  # before the ranks are forked

RANKS = 2
OLD, NEW, LATER = 1, 2, 3
# How the earlier save was made, if there is one, and whether the killed one is rank-local.
SCENARIOS = {
    "first": (None, False),
    "over-sealed": ("sealed", False),
    "over-stock": ("stock", False),
    "rank-local": ("rank-local", True),
}
CHANGES = {"write", "replace", "unlink", "symlink", "link"}


def state(rank, step):
    """The weights are larger than the writer's buffer, so that a kill can cut them."""
    return {f"w{rank}": torch.full((300_000,), float(step)), f"step{rank}": step}


def die_before(number):
    calls = count()

    def watch(frame, event, function):
        if event != "c_call" or function.__name__ not in CHANGES:
            return
        if next(calls) == number:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.setprofile(watch)


def wait_for_the_other_rank(folder):
    """The rank that ends a rank-local save last commits it for all, and that is to be killed."""
    while not list(folder.glob(".dcp_inspect.new/*.metadata")):
        time.sleep(0.005)
    time.sleep(0.02)


def save(folder, step, rank_local=False, stock=False, victim=None, moment=None):
    """True if it ran to its end. The other ranks are killed as soon as one has died."""
    meeting = folder.with_name("meeting")
    meeting.unlink(missing_ok=True)
    running = set()
    for rank in range(RANKS):
        pid = os.fork()
        running.add(pid)
        if pid:
            continue
        try:
            dist.init_process_group("gloo", f"file://{meeting}", rank=rank, world_size=RANKS)
            writer = (
                dcp.FileSystemWriter(folder)
                if stock
                else di.SealingWriter(folder, sync_files=False)
            )
            options = {"use_collectives": False} if rank_local else {}
            if rank == victim:
                die_before(moment)
            if rank == victim and rank_local:
                wait_for_the_other_rank(folder)
            dcp.save(state(rank, step), storage_writer=writer, **options)
            os._exit(0)
        except BaseException:
            if victim in (None, rank):
                traceback.print_exc()
                os._exit(1)
            signal.pause()  # its peer was killed, and so will it be
    finished = True
    while running:
        pid, status = os.wait()
        running.remove(pid)
        assert not os.WIFEXITED(status) or os.WEXITSTATUS(status) == 0
        if os.WIFSIGNALED(status) and finished:
            finished = False
            for other in running:
                os.kill(other, signal.SIGKILL)
    return finished


def steps_in(values):
    """Every step that a value is from."""
    found = set()
    for value in values.values():
        found |= {int(number) for number in torch.as_tensor(value).aminmax()}
    return sorted(found)


def by_stock_torch(folder, rank_local):
    class Reader(dcp.FileSystemReader):
        def read_metadata(self, *_, **__):
            return super().read_metadata(**({"rank": rank} if rank_local else {}))

    values = {}
    for rank in range(RANKS):
        target = state(rank, 0)
        dcp.load(target, storage_reader=Reader(folder))
        values |= target
    return steps_in(values)


def look(folder, rank_local):
    found = {"ours": None, "stock": None, "recovered": None}
    if (folder / ".metadata").exists() or rank_local:
        ckpt = di.open(folder)
        report = ckpt.check(deep=True)
        assert report.ok and len(ckpt.keys()) == 2 * RANKS, report
        found["ours"] = steps_in(ckpt.state_dict(flat=True))
        found["stock"] = by_stock_torch(folder, rank_local)
        found["sealed"] = "every byte against the seal" in report.checked
    try:
        ckpt = di.recover(folder)
    except di.CheckpointError:
        assert not any(file.stat().st_size for file in folder.glob("*.distcp"))
    else:
        intact = ckpt.check(deep=True).intact_keys
        found["recovered"] = steps_in({key: ckpt.read(key) for key in intact})
    return found


def kill_at_every_moment(scenario, work):
    earlier, rank_local = SCENARIOS[scenario]
    start, folder = work / "start", work / "step"
    start.mkdir(parents=True)
    if earlier:
        save(start, OLD, earlier == "rank-local", earlier == "stock")
    outcomes = []
    for victim in range(RANKS) if scenario == "over-sealed" else [0]:
        for moment in count():
            shutil.rmtree(folder, ignore_errors=True)
            shutil.copytree(start, folder)
            if save(folder, NEW, rank_local, victim=victim, moment=moment):
                break
            outcomes.append(look(folder, rank_local))
            dcp.save(state(0, LATER), storage_writer=di.SealingWriter(folder, sync_files=False))
            outcomes[-1]["files_later"] = len(os.listdir(folder))
    return outcomes


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    work, *names = sys.argv[1:]
    print(json.dumps({name: kill_at_every_moment(name, Path(work, name)) for name in names}))
