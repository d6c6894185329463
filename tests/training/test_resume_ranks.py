"""`di.resume` on real ranks. One launch on 2 ranks saves, and one on 3 tries everything."""

import math
import shutil
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import dcp_inspect as di
from dcp_inspect.storage.store import LocalStore
from tests import versions

WEIGHT = torch.linspace(-1, 1, 600 * 500).reshape(600, 500)


def state_at(step, weight=WEIGHT, device="cpu"):
    mesh = init_device_mesh(device, (dist.get_world_size(),))
    sharded = distribute_tensor(weight.to(device) * (1 + step / 100), mesh, [Shard(0)])
    return {"model": {"weight": sharded}, "step": step}


def is_at(state, step):
    weight = state["model"]["weight"].full_tensor().cpu()
    return state["step"] == step and torch.equal(weight, WEIGHT * (1 + step / 100))


class Gathering:
    """A Stateful with collectives, which fails on rank 1 just before one of them."""

    def __init__(self, fails_in):
        self.fails_in = fails_in

    def gather(self, method):
        if dist.get_rank() == 1 and method == self.fails_in:
            raise MemoryError("rank 1 ran out")
        dist.all_gather_object([None] * dist.get_world_size(), method)

    def state_dict(self):
        self.gather("state_dict")
        return {"weight": torch.empty_like(WEIGHT)}

    def load_state_dict(self, saved):
        self.gather("load_state_dict")


def job(root):
    rank, said = dist.get_rank(), {}

    def attempt(name, run, state=None, step=None, **options):
        state = state or state_at(0)
        try:
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                found = di.resume(state, root / run, **options)
        except Exception as error:
            said[name] = error
        else:
            is_right = step is None or is_at(state, step)
            said[name] = found.step, found.skipped["status"].tolist(), len(caught), is_right

    read, read_into = [0], LocalStore.read_into

    def counted(store, name, start, buffer):
        read[0] += len(buffer)
        return read_into(store, name, start, buffer)

    def failing(store, name, start, buffer):
        raise di.StorageError("the mount went away")

    for step in (1, 2):
        dcp.save(state_at(step), storage_writer=di.SealingWriter(root / f"sealed/step-{step}"))
    LocalStore.read_into = counted
    attempt("healthy", "sealed", step=2)
    said["bytes"] = read[0]
    LocalStore.read_into = failing if rank == 2 else read_into
    attempt("storage", "sealed")
    LocalStore.read_into = read_into

    for name in ("flipped", "nan", "wiped"):
        attempt(name, name, step=1)
    attempt("first launch", "new")
    misfit = state_at(0) | ({"extra": torch.zeros(1)} if rank == 2 else {})
    attempt("misfit", "sealed", misfit)
    attempt("stages", "sealed", {"step": 0} if rank == 0 else {"model": {"weight": WEIGHT + 0}})
    for method in ("state_dict", "load_state_dict", None):
        attempt(f"stateful {method}", "sealed", {"model": Gathering(method)})
    attempt("bad argument", "sealed", max_back=-1 if rank == 1 else 1)

    attempt("copies", "copy" if rank == 1 else "stock", step=2)
    attempt("leader sees none", "new" if rank == 0 else "stock")
    attempt("rank sees none", "new" if rank == 1 else "stock")
    attempt("rank lacks a file", "partial" if rank == 1 else "stock")

    pair = dist.new_group([1, 2])
    attempt("pair", "stock", {"model": {"weight": WEIGHT + 0}}, process_group=pair)
    if versions.RANK_LOCAL:
        local = state_at(1) | {"seed": rank}
        dcp.save(local, checkpoint_id=root / "local/step-1", use_collectives=False)
        local["seed"] = None
        attempt("local", "local", local, step=1)
        said["seed"] = local["seed"]
    return said


def save_stock(root):
    nan, wiped = WEIGHT.clone(), WEIGHT.clone()
    nan[-1, -1], wiped[300:] = math.nan, 0
    for name, weight in (("stock", WEIGHT), ("nan", nan), ("wiped", wiped)):
        dcp.save(state_at(1), checkpoint_id=root / name / "step-1")
        dcp.save(state_at(2, weight), checkpoint_id=root / name / "step-2")


@pytest.fixture(scope="module")
def said(tmp_path_factory):
    root = tmp_path_factory.mktemp("runs")
    di.launch(save_stock, 2, (root,), device="cpu", timeout=300)
    for name in ("copy", "partial", "flipped"):
        shutil.copytree(root / "stock", root / name)
    (root / "partial/step-2/__1_0.distcp").unlink()
    file = root / "flipped/step-2/__1_0.distcp"
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(data)
    return list(di.launch(job, 3, (root,), device="cpu", timeout=300))


@pytest.mark.parametrize(
    ("case", "step", "passed_over"),
    [
        ("healthy", 2, []),
        ("flipped", 1, ["damaged"]),
        ("nan", 1, ["nan"]),
        ("wiped", 1, ["unsound"]),  # a saved shard is zeros, and two loading ranks share it
        ("first launch", None, []),
        ("stages", 2, []),
        ("stateful None", 2, []),
        ("copies", 2, []),
    ],
)
def test_all_ranks_take_the_same_step(said, case, step, passed_over):
    assert [one[case] for one in said] == [(step, passed_over, len(passed_over), True)] * 3


@pytest.mark.parametrize(
    ("case", "kind", "cause"),
    [
        ("storage", di.StorageError, "mount went away"),
        ("misfit", di.CheckpointError, "key-missing"),
        ("stateful state_dict", MemoryError, "ran out"),
        ("stateful load_state_dict", MemoryError, "ran out"),
        ("bad argument", ValueError, "max_back"),
        ("leader sees none", di.StorageError, "Rank 1"),
        ("rank sees none", di.StorageError, "Rank 1"),
        ("rank lacks a file", di.StorageError, "__1_0.distcp"),
    ],
)
def test_a_failure_of_one_rank_raises_on_all(said, case, kind, cause):
    for one in said:
        assert isinstance(one[case], kind) and cause in str(one[case])


def test_each_rank_reads_only_its_share(said):
    assert [one["bytes"] for one in said] == [pytest.approx(WEIGHT.nbytes / 3, rel=0.1)] * 3


def test_a_process_group_without_rank_0(said):
    assert isinstance(said[0]["pair"], ValueError)
    assert [one["pair"][0] for one in said[1:]] == [2, 2]


@pytest.mark.skipif(not versions.RANK_LOCAL, reason="this torch has no rank-local saves")
def test_each_rank_gets_its_own_copy_from_a_rank_local_save(said):
    assert [(one["local"], one["seed"]) for one in said] == [
        ((1, [], 0, True), n) for n in range(3)
    ]


def on_gpus(root):
    spoiled = WEIGHT.clone()
    spoiled[0, 0] = math.nan
    dcp.save(state_at(1, device="cuda"), storage_writer=di.SealingWriter(root / "step-1"))
    dcp.save(state_at(2, spoiled, "cuda"), checkpoint_id=root / "step-2")
    state = state_at(0, device="cuda")
    nccl_only = dist.new_group(backend="nccl")
    return di.resume(state, root, process_group=nccl_only).step, is_at(state, 1)


@pytest.mark.gpu
def test_it_measures_and_falls_back_on_gpus_with_nccl(tmp_path):
    count = min(2, torch.cuda.device_count())
    assert list(di.launch(on_gpus, count, (tmp_path,), device="cuda")) == [(1, True)] * count
