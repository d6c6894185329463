"""Functions are nested in the tests, so that they travel by value, as a cell's do."""

import dataclasses
import functools
import importlib.util
import os
import resource
import signal
import subprocess
import sys
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

import dcp_inspect as di
from dcp_inspect.live.launcher.monitor import OutputRelay
from tests.live.processes import eventually, noted_pids, running


def failure(fn, world_size, **options):
    with pytest.raises(di.LaunchError) as caught:
        di.launch(fn, world_size, device="cpu", **options)
    return caught.value


def test_sixteen_ranks_return_their_values_in_order():
    def fn(scale):
        total = torch.tensor(dist.get_rank())
        dist.all_reduce(total)
        return dist.get_rank() * scale, total

    values = di.launch(fn, 16, args=(10,), device="cpu")
    assert values == [(rank * 10, torch.tensor(120)) for rank in range(16)]
    assert (values.device, values.backend) == ("cpu", "gloo")
    assert "device='cpu'" in repr(values)


def test_a_local_class_comes_back_as_itself_and_unharmed():
    @dataclasses.dataclass
    class Point:
        x: int

        def twice(self):
            return 2 * self.x

    method = Point.twice
    assert di.launch(lambda: Point(dist.get_rank()), 2) == [Point(0), Point(1)]
    assert Point.twice is method


def test_a_cached_function_travels_too():
    @functools.cache
    def factorial(n):
        return n * factorial(n - 1) if n else 1

    assert di.launch(lambda: (factorial(4), factorial.cache_info().currsize), 1) == [(24, 5)]


def test_tensors_that_plain_pickle_loses_go_and_come_back():
    sent = [torch.arange(3.0).to(dtype) for dtype in (torch.float8_e4m3fn, torch.uint16)]
    (back,) = di.launch(lambda tensors: tensors, 1, args=(sent,))
    assert [(t.dtype, t.tolist()) for t in back] == [(t.dtype, [0, 1, 2]) for t in sent]


def test_a_function_that_expects_its_rank_is_told_where_to_get_it():
    assert "get_rank()" in str(failure(lambda rank, world_size: rank, 1))


def test_functions_may_mention_torch_ops_and_cudnn():
    def fn():
        return torch.ops.aten.neg(torch.ones(())).item(), torch.backends.cudnn.enabled

    assert di.launch(fn, 1) == [(-1.0, True)]


def test_a_module_that_ranks_cannot_import_goes_by_value(tmp_path, monkeypatch):
    source = tmp_path / "elsewhere.py"
    source.write_text("def helper():\n    return 7\n\ndef fn():\n    return helper()\n")
    spec = importlib.util.spec_from_file_location("loaded_from_a_path", source)
    module = importlib.util.module_from_spec(spec)
    monkeypatch.setitem(sys.modules, spec.name, module)
    spec.loader.exec_module(module)
    assert di.launch(module.fn, 1) == [7]


def test_each_launch_gets_the_present_environment_folder_and_path(tmp_path, monkeypatch):
    di.launch(int, 1)
    (tmp_path / "written_late.py").write_text("VALUE = 5\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SET_LATE", "yes")

    def fn():
        import written_late

        return written_late.VALUE, os.getcwd(), os.environ["SET_LATE"], os.environ["RANK"]

    assert di.launch(fn, 2)[1] == (5, str(tmp_path), "yes", "1")


def test_ranks_do_not_share_random_state():
    def fn():
        import random

        import numpy

        return torch.rand(1, dtype=torch.float64).item(), numpy.random.random(), random.random()

    assert len({number for rank in di.launch(fn, 2) for number in rank}) == 6


def test_two_launches_at_once_listen_on_loopback_only(tmp_path):
    def fn(mine, other):
        (tmp_path / mine).touch()
        while not (tmp_path / other).exists():
            time.sleep(0.01)
        dist.barrier()
        family = [psutil.Process(), *psutil.Process().parents()[:2]]
        return {link.laddr.ip for process in family for link in process.net_connections()}

    with ThreadPoolExecutor(2) as pool:
        launches = [pool.submit(di.launch, fn, 2, names) for names in (("a", "b"), ("b", "a"))]
    addresses = set().union(*(rank for launch in launches for rank in launch.result()))
    assert addresses and addresses <= {"127.0.0.1", "::1"}


def test_output_is_labelled_and_includes_that_of_native_code(capsys):
    def fn():
        print("héllo")
        os.write(2, b"from C\n")
        print("no newline", end="")

    di.launch(fn, 2)
    out, err = capsys.readouterr()
    lines = [f"[rank {rank}] {text}" for rank in (0, 1) for text in ("héllo", "no newline")]
    assert sorted(out.splitlines()) == lines
    assert sorted(err.splitlines()) == ["[rank 0] from C", "[rank 1] from C"]


def test_lines_that_arrive_in_pieces_are_not_mixed(capsys):
    relay, accent = OutputRelay(), "é".encode()
    relay.feed(0, "stdout", b"caf" + accent[:1])
    relay.feed(1, "stdout", b"[Gloo] Rank 1 is connected to 3 peer ranks. Expected: 3\n\r50%\r")
    relay.feed(0, "stdout", accent[1:] + b"\n")
    relay.flush(0)
    assert capsys.readouterr().out == "[rank 1] 50%\r[rank 0] café\n"


@pytest.mark.parametrize(
    ("how", "words", "source"),
    [
        ("raise", "raised ZeroDivisionError", "1 / 0"),
        ("sys.exit", "raised SystemExit: 0", "sys.exit(0)"),
        ("os._exit", "exited with code 0", "os._exit(0)"),
        ("SIGKILL", "killed by SIGKILL", "os.kill(os.getpid(), signal.Signals[how])"),
        ("SIGTERM", "killed by SIGTERM", "os.kill(os.getpid(), signal.Signals[how])"),
        ("SIGSEGV", "killed by SIGSEGV", "os.kill(os.getpid(), signal.Signals[how])"),
    ],
)
def test_the_rank_that_failed_is_blamed_and_nothing_is_left(how, words, source, tmp_path):
    def fn():
        child = subprocess.Popen(["sleep", "600"])
        for pid in (os.getpid(), child.pid):
            (tmp_path / str(pid)).touch()
        dist.barrier()
        if dist.get_rank() != 2:
            dist.all_reduce(torch.ones(1))
        elif how == "raise":
            _ = 1 / 0
        elif how == "sys.exit":
            sys.exit(0)
        elif how == "os._exit":
            os._exit(0)
        else:
            os.kill(os.getpid(), signal.Signals[how])

    error = failure(fn, 3)
    assert error.rank == 2
    assert words in str(error) and source in str(error)
    assert "by peer" not in str(error)
    assert len(noted_pids(tmp_path)) == 6
    eventually(lambda: not running(noted_pids(tmp_path)))


def test_a_peer_that_complains_first_is_not_blamed():
    def fn():
        try:
            if dist.get_rank() == 1:
                raise ValueError("the cause")
            dist.all_reduce(torch.ones(1))
        finally:
            dist.destroy_process_group()
            time.sleep(0.3 * int(os.environ["RANK"]))

    error = failure(fn, 2)
    assert error.rank == 1 and "the cause" in str(error)


def test_dcp_raises_everywhere_but_the_failing_rank_is_blamed(tmp_path):
    def fn():
        value = threading.Lock() if dist.get_rank() == 2 else 0
        dcp.save({f"value{dist.get_rank()}": value}, checkpoint_id=tmp_path)

    error = failure(fn, 3)
    assert error.rank == 2
    assert str(error).startswith("Rank 2 raised TypeError: cannot pickle")
    assert "dcp.save(" in str(error)


def test_an_unpicklable_function_is_refused_with_the_culprits_name():
    lock = threading.Lock()
    assert "the variable 'lock' cannot be pickled" in str(failure(lambda: lock, 2))
    assert "args[1] cannot be pickled" in str(failure(print, 2, args=(1, lock)))


def test_values_that_cannot_travel_name_their_rank():
    class Bomb:
        def __reduce__(self):
            return int, ("not a number",)

    going = failure(lambda: threading.Lock() if dist.get_rank() else 0, 2)
    coming = failure(lambda: Bomb() if dist.get_rank() else 0, 2)
    assert (going.rank, coming.rank) == (1, 1)
    assert "cannot be pickled" in str(going) and "cannot be unpickled" in str(coming)
    assert "could not unpickle the function" in str(failure(print, 1, args=(Bomb(),)))


def test_a_timeout_groups_the_ranks_by_line_even_if_one_holds_the_gil(tmp_path):
    def fn():
        (tmp_path / str(os.getpid())).touch()
        if dist.get_rank() == 2:
            sum(range(10**18))
        dist.all_reduce(torch.ones(1))

    error, line = failure(fn, 4, timeout=2), fn.__code__.co_firstlineno
    assert f"ranks 0, 1, 3 in all_reduce at line {line + 4}; rank 2 at line {line + 3}" in str(
        error
    )
    assert error.rank is None
    assert not running(noted_pids(tmp_path))


@pytest.mark.parametrize("timeout", [2, None])
def test_a_save_on_rank_zero_only_is_explained(timeout, tmp_path):
    def fn():
        if dist.get_rank() == 0:
            dcp.save({"step": 1}, checkpoint_id=tmp_path)

    message = str(failure(fn, 3, timeout=timeout))
    line = fn.__code__.co_firstlineno + 2
    assert f"rank 0 in save (gather_object) at line {line}; ranks 1, 2 returned" in message


def test_an_async_save_that_nobody_awaits_is_finished(tmp_path):
    def fn():
        class Slow(dcp.FileSystemWriter):
            def finish(self, metadata, results):
                time.sleep(0.3)
                super().finish(metadata, results)

        dcp.async_save({"weight": torch.ones(2)}, storage_writer=Slow(tmp_path))

    di.launch(fn, 2)
    assert (tmp_path / ".metadata").exists()


def test_ranks_die_with_their_supervisor_and_the_next_launch_works(tmp_path):
    def fn():
        (tmp_path / str(os.getpid())).touch()
        dist.barrier()
        if dist.get_rank() == 0:
            os.kill(os.getppid(), signal.SIGKILL)
        time.sleep(600)

    assert "The process that runs the ranks failed" in str(failure(fn, 2))
    eventually(lambda: not running(noted_pids(tmp_path)))
    assert di.launch(dist.get_rank, 2) == [0, 1]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ((None, 2), "needs a function"),
        ((print, 0), "world_size"),
        ((print, 2.0), "world_size"),
        ((print, 100_000), "world_size"),
        ((print, 2, "path"), r"args=\(value,\)"),
        ((print, 2, (), 0), "timeout"),
        ((print, 2, (), 5, "tpu"), "device"),
    ],
)
def test_bad_arguments_are_named(arguments, words):
    with pytest.raises(di.LaunchError, match=words):
        di.launch(*arguments)


def fill_the_disk_of_rank_one():
    """A limit on file sizes makes the system refuse a write, as a full disk would."""
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    if dist.get_rank() == 1:
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))


@pytest.mark.parametrize("how", ["dcp.save", "async_save", "torch.save"])
def test_a_refused_write_is_told_by_its_cause(how, tmp_path):
    def fn():
        fill_the_disk_of_rank_one()
        state = {f"w{dist.get_rank()}": torch.ones(65536)}
        if how == "dcp.save":
            dcp.save(state, checkpoint_id=tmp_path)
        elif how == "async_save":
            dcp.async_save(state, checkpoint_id=tmp_path).result()
        else:
            with open(tmp_path / str(dist.get_rank()), "wb") as file:
                torch.save(state, file)

    assert str(failure(fn, 2)).startswith("Rank 1 raised OSError: [Errno 27] File too large")


def test_a_round_trip_tells_a_refused_write_by_its_cause():
    def writer(path):
        fill_the_disk_of_rank_one()
        return dcp.FileSystemWriter(path)

    report = di.roundtrip(lambda mesh: {f"w{mesh.get_rank()}": torch.ones(65536)}, 2, writer=writer)
    assert "failed on rank 1: OSError: [Errno 27] File too large" in report.findings.message[0]


def test_a_failure_carries_none_of_the_launchers_frames_and_ctrl_c_still_works(request):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    frames = traceback.extract_tb(failure(lambda: 1 / 0, 1).__traceback__)
    assert [frame.name for frame in frames] == ["failure", "launch"]
    with pytest.raises(KeyboardInterrupt):
        eventually(lambda: signal.raise_signal(signal.SIGINT), seconds=5)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
