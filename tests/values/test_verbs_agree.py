"""Every verb that reads values judges replicas alike, refuses a later save, and stops when told."""

import itertools
import shutil
import signal
import threading
import time

import pytest
import torch
from safetensors.torch import load_file

import dcp_inspect as di
from dcp_inspect import testing
from dcp_inspect.storage.store import LocalStore
from tests import corpus
from tests.values.tiling import noise, rank_local, tiled

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
TRUTH = noise(6, 4)


def exported(ckpt, folder):
    ckpt.export(folder / "out.safetensors", "safetensors")
    return load_file(folder / "out.safetensors")["w"]


VERBS = {
    "read": lambda ckpt, _: ckpt.read("w"),
    "slice": lambda ckpt, _: ckpt["w"][:],
    "export": exported,
    "stats": lambda ckpt, _: ckpt.stats(),
    "diff": lambda ckpt, _: di.diff(ckpt, ckpt),
    "check": lambda ckpt, _: ckpt.check(deep=True),
}
GIVE_VALUES = ["read", "slice", "export"]


def replicated(folder, copies, damaged=()):
    ckpt = rank_local(folder / "ckpt", [{"w": copy} for copy in copies])
    for shard in damaged:
        ckpt = di.open(testing.flip_bit(ckpt, folder / f"flipped{shard}", "w", shard=shard))
    return ckpt


def against_truth(ckpt, folder):
    return di.diff(ckpt, tiled(folder / "truth", {"w": TRUTH}, (2,))).keys["status"].item()


@pytest.mark.parametrize(
    ("copies", "damaged"),
    [
        pytest.param([TRUTH, TRUTH], (), id="equal"),
        pytest.param([TRUTH, TRUTH.t().contiguous().t()], (), id="equal but transposed"),
        pytest.param([TRUTH, TRUTH], (0,), id="first damaged"),
        pytest.param([TRUTH, TRUTH], (1,), id="last damaged"),
    ],
)
def test_copies_with_one_value(tmp_path, copies, damaged):
    ckpt = replicated(tmp_path, copies, damaged)
    for verb in GIVE_VALUES:
        assert torch.equal(VERBS[verb](ckpt, tmp_path), TRUTH), verb
    row = ckpt.stats().iloc[0]
    assert (row["status"], row["norm"]) == ("ok", pytest.approx(float(TRUTH.norm())))
    assert against_truth(ckpt, tmp_path) == "equal"
    assert "w" in ckpt.check(deep=True).intact_keys


@pytest.mark.parametrize("other", [TRUTH.flip(0), TRUTH + 1], ids=["permuted", "other"])
def test_copies_that_differ(tmp_path, other):
    ckpt = replicated(tmp_path, [TRUTH, other])
    for verb in GIVE_VALUES:
        with pytest.raises(di.CheckpointError, match="copies differ"):
            VERBS[verb](ckpt, tmp_path)
    assert ckpt.stats()["status"].item() == "copies-differ"
    assert against_truth(ckpt, tmp_path) == "different" and di.diff(ckpt, ckpt).equal
    assert "w" not in ckpt.check(deep=True).intact_keys


def test_copies_that_are_all_damaged(tmp_path):
    ckpt = replicated(tmp_path, [TRUTH, TRUTH], (0, 1))
    for verb in GIVE_VALUES:
        with pytest.raises(di.DamageError):
            VERBS[verb](ckpt, tmp_path)
    assert ckpt.stats()["status"].item() == "damaged"
    assert against_truth(ckpt, tmp_path) == "unreadable"
    assert "w" not in ckpt.check(deep=True).intact_keys


def test_copies_that_agree_each_have_a_row_in_a_diff(tmp_path):
    a, b = (rank_local(tmp_path / str(n), [{"w": TRUTH + n}] * 3) for n in (0, 1))
    assert di.diff(a, b).shards[["rank_a", "rank_b"]].values.tolist() == [[0, 0], [1, 1], [2, 2]]


def on_each_read(monkeypatch, action):
    """Calls `action` with the count so far, in whichever thread reads a block of data."""
    plain, count = LocalStore.read_into, itertools.count(1)

    def read_into(store, name, *args):
        if name.endswith(".distcp"):
            action(next(count))
        return plain(store, name, *args)

    monkeypatch.setattr(LocalStore, "read_into", read_into)


@pytest.mark.parametrize("during", [False, True], ids=["after open", "during the call"])
@pytest.mark.parametrize("verb", VERBS)
def test_a_later_save_is_refused(tmp_path, monkeypatch, verb, during):
    ckpt = di.open(corpus.save({"w": noise(2, 300_000)}, tmp_path / "ckpt"))
    corpus.save({"w": noise(2, 300_000, seed=1)}, tmp_path / "later")

    def save_over(count=1):
        if count == 1:
            shutil.copytree(tmp_path / "later", tmp_path / "ckpt", dirs_exist_ok=True)

    on_each_read(monkeypatch, save_over) if during else save_over()
    if verb == "check" and not during:  # it judges the folder as it is now, and says so
        assert "index-stale" in ckpt.check(deep=True).findings["code"].tolist()
        return
    with pytest.raises(di.ChangedError):
        VERBS[verb](ckpt, tmp_path)
    assert not (tmp_path / "out.safetensors").exists()


@pytest.fixture(scope="module")
def one_large_shard(tmp_path_factory):
    return tiled(tmp_path_factory.mktemp("large") / "ckpt", {"w": torch.ones(4096, 2560)})


@pytest.mark.parametrize("verb", VERBS)
def test_an_interrupt_stops_the_reading_within_a_shard(
    tmp_path, monkeypatch, interruptible, one_large_shard, verb
):
    monkeypatch.setattr(LocalStore, "block_bytes", 8192)  # over a thousand reads
    monkeypatch.setattr("dcp_inspect.storage.checksums.SUMMED_BYTES", 8192)
    reads, threads = [], {*threading.enumerate()}

    def interrupt(count):
        reads.append(count)
        if count == 10:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        time.sleep(0.02 * (10 <= count < 100))

    on_each_read(monkeypatch, interrupt)
    with pytest.raises(KeyboardInterrupt):
        VERBS[verb](one_large_shard, tmp_path)
    workers = [thread for thread in {*threading.enumerate()} - threads if not thread.daemon]
    for thread in workers:  # one that was just starting is not waited for
        thread.join()
    assert 10 <= len(reads) < 100
    assert not list(tmp_path.iterdir())
