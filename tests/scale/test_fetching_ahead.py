"""How requests to remote storage are made: together, bounded, once, and slower when it is busy."""

import asyncio
import errno
import os
import pickle
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import fsspec
import pytest
import torch
import torch.distributed.checkpoint as dcp
from fsspec.asyn import AsyncFileSystem
from fsspec.implementations.local import LocalFileSystem

import dcp_inspect as di
from dcp_inspect import testing
from dcp_inspect.storage import read_ahead
from dcp_inspect.values import scanning

WEIGHTS = {f"w{n}": torch.arange(2.0**21).view(8, -1) + n for n in range(2)}
LOCAL = LocalFileSystem()


class Traffic:
    """The first requests wait until `company` others are in flight, or for `patience` seconds."""

    def __init__(self):
        self.lock, self.is_crowded = threading.Lock(), threading.Event()
        self.company, self.patience, self.latency, self.capacity = 1, 5.0, 0.0, None
        self.reset()

    def reset(self):
        self.in_flight = self.most_in_flight = self.bytes_in_flight = self.most_bytes = 0
        self.reads, self.looks, self.refused = [], 0, 0
        self.is_crowded.clear()

    def look(self, call, path):
        self.looks += 1
        return call(path)

    def read(self, path, start, end):
        with self.lock:
            if self.in_flight == self.capacity:
                self.refused += 1
                raise OSError(errno.EBUSY, "SlowDown")
            self.reads.append((os.path.basename(path), end - start))
            self.in_flight += 1
            self.bytes_in_flight += end - start
            self.most_in_flight = max(self.most_in_flight, self.in_flight)
            self.most_bytes = max(self.most_bytes, self.bytes_in_flight)
            if self.in_flight >= self.company:
                self.is_crowded.set()
        if os.path.basename(path) != ".metadata":
            self.is_crowded.wait(self.patience)
            self.is_crowded.set()
        time.sleep(self.latency)
        with self.lock:
            self.in_flight -= 1
            self.bytes_in_flight -= end - start
        return LOCAL.cat_file(path, start, end)

    def data_bytes(self):
        return sum(length for name, length in self.reads if name.endswith(".distcp"))


class Blocking(fsspec.AbstractFileSystem):
    protocol, root_marker = "counted", "/"
    traffic = None

    def ls(self, path, detail=True, **_):
        return self.traffic.look(lambda path: LOCAL.ls(path, detail=True), path)

    def info(self, path, **_):
        return self.traffic.look(LOCAL.info, path)

    def cat_file(self, path, start=None, end=None, **_):
        return self.traffic.read(path, start, end)


class Asynchronous(AsyncFileSystem):
    protocol, root_marker = "counted", "/"
    threads = ThreadPoolExecutor(64)

    async def _ls(self, path, detail=True, **_):
        return Blocking().ls(path)

    async def _info(self, path, **_):
        return Blocking().info(path)

    async def _cat_file(self, path, start=None, end=None, **_):
        return await asyncio.wrap_future(self.threads.submit(Blocking().cat_file, path, start, end))


@pytest.fixture(params=[Asynchronous, Blocking])
def traffic(request, monkeypatch):
    monkeypatch.setattr(Blocking, "traffic", Traffic())
    monkeypatch.setattr(read_ahead, "REQUEST_BYTES", 2**18)
    monkeypatch.setattr(scanning, "BATCH_BYTES", 2**20)
    monkeypatch.setattr("dcp_inspect.storage.throttle._throttles", {})
    fsspec.register_implementation("counted", request.param, clobber=True)
    return Blocking.traffic


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    return f"counted://{testing.healthy(tmp_path_factory.mktemp('remote'), WEIGHTS, ranks=8)}"


def load(ckpt, _):
    target = {key: torch.empty_like(value) for key, value in WEIGHTS.items()}
    dcp.load(target, storage_reader=ckpt.storage_reader())
    return all(torch.equal(target[key], WEIGHTS[key]) for key in WEIGHTS)


JOBS = {
    "check": lambda ckpt, _: ckpt.check(deep=True).ok,
    "stats": lambda ckpt, _: ckpt.stats()["max"].tolist() == [2**21 - 1, 2**21],
    "export": lambda ckpt, dest: di.diff(ckpt.export(dest).path, WEIGHTS).equal,
    "load": load,
}


@pytest.mark.parametrize("job", JOBS)
def test_requests_are_bounded_by_bytes_and_fetch_each_byte_once(
    job, traffic, url, tmp_path, monkeypatch
):
    monkeypatch.setattr(read_ahead, "WINDOW_BYTES", 6 * 2**20)
    ckpt = di.open(url)
    traffic.reset()
    traffic.company = 20
    assert JOBS[job](ckpt, tmp_path / "out")
    assert traffic.most_in_flight >= 20
    assert traffic.most_bytes <= 7 * 2**20
    assert traffic.data_bytes() <= 1.1 * 16 * 2**20


def test_a_worker_of_another_executor_fetches_ahead_for_itself(traffic, url):
    ckpt = di.open(url)
    traffic.reset()
    traffic.company = 4
    with ThreadPoolExecutor(1) as executor:
        assert ckpt.stats(executor=executor)["max"].tolist() == [2**21 - 1, 2**21]
    assert traffic.most_in_flight >= 4


def test_the_metadata_of_all_ranks_is_asked_for_together(traffic, tmp_path):
    traffic.company = 16
    ckpt = di.open(f"counted://{testing.healthy(tmp_path, ranks=16, rank_local=True)}")
    assert (ckpt.world_size, traffic.most_in_flight, len(traffic.reads)) == (16, 16, 16)


def test_a_busy_store_makes_us_slow_down(traffic, url):
    ckpt = di.open(url)
    traffic.reset()
    traffic.capacity, traffic.latency = 4, 0.005
    assert ckpt.check(deep=True).ok
    # The first burst is refused. Without slowing down, so would be most of each later one.
    assert 0 < traffic.refused < 64 + len(traffic.reads) / 2


def test_an_interrupt_does_not_wait_for_requests_in_flight(traffic, url, interruptible):
    def interrupt():
        while not traffic.in_flight:
            time.sleep(0.01)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    ckpt = di.open(url)
    traffic.reset()
    traffic.company, traffic.patience = 1000, 60
    threading.Thread(target=interrupt, daemon=True).start()
    with pytest.raises(KeyboardInterrupt):
        ckpt.stats()
    assert traffic.in_flight
    traffic.is_crowded.set()


def test_a_rank_that_is_sent_the_handle_asks_for_no_metadata(traffic, url):
    sent = pickle.dumps(di.open(url))
    traffic.reset()
    assert load(pickle.loads(sent), None)
    assert all(name.endswith(".distcp") for name, _ in traffic.reads)
    assert traffic.looks == 2  # before and after: have the files been saved over?
