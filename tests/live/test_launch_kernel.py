"""The launcher in a real Jupyter kernel that has already used threads and autograd."""

import os
import re
import signal
import sys
import time

import psutil
import pytest
from jupyter_client.manager import KernelManager

from tests.live.processes import eventually, noted_pids, running

WARM_UP = """
import os, pathlib, time
import torch, torch.distributed as dist, torch.distributed.checkpoint as dcp
import dcp_inspect as di
torch.set_num_threads(2)
weight = torch.randn(500, 500, requires_grad=True)
(weight @ weight).sum().backward()

def stuck(folder):
    pathlib.Path(folder, str(os.getpid())).touch()
    print("waiting")
    if dist.get_rank() == 1:
        sum(range(10**18))
    dist.barrier()
"""


class Kernel:
    def __init__(self):
        self.manager = KernelManager(ip="127.0.0.1")
        self.manager.kernel_spec.argv = [
            sys.executable,
            "-m",
            "ipykernel",
            "-f",
            "{connection_file}",
        ]
        self.manager.start_kernel()
        self.client = self.manager.client()
        self.client.start_channels()
        self.client.wait_for_ready(120)
        assert self.run(WARM_UP) == ""

    def texts(self, code):
        """What the cell shows, piece by piece as it arrives."""
        cell = self.client.execute(code)
        while True:
            message = self.client.get_iopub_msg(timeout=120)
            content = message["content"]
            if message["parent_header"].get("msg_id") != cell:
                continue
            if content.get("execution_state") == "idle":
                return
            if message["msg_type"] == "error":
                yield re.sub(r"\x1b\[[\d;]*m", "", "\n".join(content["traceback"]))
            yield content.get("text") or content.get("data", {}).get("text/plain", "")

    def run(self, code):
        return "".join(self.texts(code))

    def start_stuck_launch(self, folder):
        """Returns once both ranks' output has reached the cell, which is still running."""
        texts, shown = self.texts(f"di.launch(stuck, 2, args=({str(folder)!r},))"), ""
        while not ("[rank 0] waiting" in shown and "[rank 1] waiting" in shown):
            shown += next(texts)
        assert len(running(noted_pids(folder))) == 2
        return texts

    def assert_launch_works(self):
        assert self.run("list(di.launch(lambda: dist.get_rank(), 2))") == "[0, 1]"

    def stop(self):
        self.client.stop_channels()
        self.manager.shutdown_kernel(now=True)


@pytest.fixture(scope="module")
def kernels():
    started = []
    yield started
    for kernel in started:
        kernel.stop()


@pytest.fixture
def kernel(kernels):
    if not kernels or not kernels[-1].manager.is_alive():
        kernels.append(Kernel())
    return kernels[-1]


def test_cell_classes_train_and_pass_through_dcp(kernel, tmp_path):
    kernel.run("class Cursor:\n    def __init__(self, at): self.at = at")
    shown = kernel.run(f"""
def job():
    big = torch.randn(500, 500, requires_grad=True)
    (big @ big).sum().backward()
    dcp.save({{"cursor": Cursor(5)}}, checkpoint_id={str(tmp_path)!r})
    state = {{"cursor": Cursor(0)}}
    dcp.load(state, checkpoint_id={str(tmp_path)!r})
    return state["cursor"]
[(type(cursor) is Cursor, cursor.at) for cursor in di.launch(job, 2)]""")
    assert shown == "[(True, 5), (True, 5)]"


@pytest.mark.parametrize("line", ["raise ValueError('no')", "os._exit(3)", "os.abort()"])
def test_a_failure_shows_the_cells_line(kernel, line, tmp_path):
    kernel.run(f"""def job():
    pathlib.Path({str(tmp_path)!r}, str(os.getpid())).touch()
    dist.barrier()
    if dist.get_rank() == 1:
        {line}
    dist.barrier()""")
    shown = kernel.run("di.launch(job, 3)")
    assert shown.startswith("LaunchError: Rank 1 ") and "dcp_inspect" not in shown
    assert shown.endswith("di.launch(job, 3)")
    assert re.search(rf"Cell In\[\d+\], line 5, in job\n +{re.escape(line)}", shown)
    assert len(noted_pids(tmp_path)) == 3 and not running(noted_pids(tmp_path))
    kernel.assert_launch_works()


def test_a_timeout_leaves_no_rank(kernel, tmp_path):
    shown = kernel.run(f"di.launch(stuck, 3, args=({str(tmp_path)!r},), timeout=2)")
    assert "ranks 0, 2 in barrier at line 13; rank 1 at line 12" in shown
    assert len(noted_pids(tmp_path)) == 3 and not running(noted_pids(tmp_path))
    kernel.assert_launch_works()


def test_a_round_trips_failure_starts_with_the_rank_too(kernel):
    shown = kernel.run("di.roundtrip(lambda mesh: 1 / 0, 1)")
    assert shown.startswith("LaunchError: Rank 0 raised ZeroDivisionError")
    assert "dcp_inspect" not in shown


def test_much_output_arrives_whole_in_few_messages(kernel):
    kernel.run("""import sys
def chatty():
    for number in range(500):
        print(number, file=sys.stderr if number % 2 else sys.stdout)
        time.sleep(0.001)""")
    started = time.monotonic()
    messages = list(filter(None, kernel.texts("_ = di.launch(chatty, 3)")))
    lines = "".join(messages).splitlines()
    assert sorted(lines) == sorted(f"[rank {r}] {n}" for r in range(3) for n in range(500))
    # Two streams, four times a second, and once more at the end.
    assert len(messages) <= 8 * (time.monotonic() - started) + 4


@pytest.mark.parametrize("presses", [1, 20])
def test_an_interrupt_says_where_the_ranks_were_and_leaves_none(kernel, presses, tmp_path):
    texts = kernel.start_stuck_launch(tmp_path)
    for _ in range(presses):
        kernel.manager.interrupt_kernel()
        time.sleep(0.02)
    shown = "".join(texts)
    assert shown.startswith("KeyboardInterrupt: The launch was interrupted: rank 0")
    assert "in stuck" in shown and "dcp_inspect" not in shown
    assert not running(noted_pids(tmp_path))
    kernel.assert_launch_works()


def test_a_killed_kernel_leaves_no_process(kernel, tmp_path):
    kernel.start_stuck_launch(tmp_path)
    process = psutil.Process(kernel.manager.provisioner.pid)
    family = [child.pid for child in process.children(recursive=True)]
    assert set(noted_pids(tmp_path)) < set(family)
    os.kill(process.pid, signal.SIGKILL)
    eventually(lambda: not running(family))
