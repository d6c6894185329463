"""`SealingWriter` on real ranks. One launch makes all the saves, and the tests look at them."""

import math
import os
import shutil
import socket
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import dcp_inspect as di
from tests import versions

WEIGHT = torch.arange(24.0).reshape(6, 4)
HAS_PROCESS_SAVES = hasattr(dcp.state_dict_saver, "AsyncCheckpointerType")
HAS_PLAN_CACHING = hasattr(dcp.SavePlan([]), "usable")


class FailsOnRank1(dcp.DefaultSavePlanner):
    def resolve_data(self, write_item):
        if dist.get_rank() == 1:
            raise MemoryError("rank 1 ran out")
        return super().resolve_data(write_item)


def job(root, port):
    mesh, rank = init_device_mesh("cpu", (3,), mesh_dim_names=("dp",)), dist.get_rank()

    def state(step, weight=WEIGHT):
        return {
            "model": {"weight": distribute_tensor(weight + step, mesh, [Shard(0)])},
            "step": step,
        }

    def save(name, values, **options):
        writer = di.SealingWriter(root / name)
        dcp.save(values, storage_writer=writer, **options)
        return writer

    said = {}
    save("plain", state(1), planner=di.RecordingPlanner())
    try:
        save("plain", state(2), planner=FailsOnRank1())
    except dcp.CheckpointException as error:
        said["failure"] = str(error)
    save("idle", {"w": WEIGHT})

    spoiled = WEIGHT.clone()
    spoiled[2, 0] = math.nan
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        said["nan_verdict"] = save("nan", state(1, spoiled)).verdict().ok
    said["warnings"] = [str(one.message) for one in caught if "NaN" in str(one.message)]

    modes = {"thread": {}}
    if HAS_PROCESS_SAVES:
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), DCP_USE_PREFIX_STORE="1")
        kind = dcp.state_dict_saver.AsyncCheckpointerType.PROCESS
        modes["process"] = {"async_checkpointer_type": kind}
    for name, options in modes.items():
        writer = di.SealingWriter(root / name)
        dcp.async_save(state(1), storage_writer=writer, **options).result()
        said[name] = writer.verdict().ok

    if HAS_PLAN_CACHING:
        planner = dcp.DefaultSavePlanner(enable_plan_caching=True)
        for name, step in (("cached_first", 5), ("cached", 0), ("cached", 1)):
            save(name, state(step), planner=planner)
    if versions.RANK_LOCAL:
        save("local", state(7))
        for name, step in (("local", 0), ("local", 1), ("local_other", 2)):
            save(name, state(step) | {"rng": rank}, use_collectives=False)
        loaded = state(0) | {"rng": None}
        dcp.load(loaded, checkpoint_id=root / "local")
        said["local"] = loaded["step"], loaded["rng"]
        pair = dist.new_group([0, 1])
        for step in (0, 1) if rank < 2 else ():
            save("pair", {f"w{rank}": WEIGHT + step}, use_collectives=False, process_group=pair)
        save(f"disk_{rank}", {f"w{rank}": WEIGHT}, use_collectives=False)
    return said


@pytest.fixture(scope="module")
def launched(tmp_path_factory):
    root = tmp_path_factory.mktemp("saves")
    # The processes of `async_save` meet here. A store of their own would listen beyond loopback.
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    store = dist.TCPStore(
        "127.0.0.1",
        port,
        is_master=True,
        master_listen_fd=listener.detach(),
        use_libuv=not versions.TORCH_2_6,
    )
    return root, di.launch(job, 3, (root, store.port), device="cpu", timeout=300)


@pytest.fixture
def root(launched):
    return launched[0]


@pytest.fixture
def said(launched):
    return list(launched[1])


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("name", ["plain", "thread", "process", "cached"])
def test_it_is_sealed_has_its_layout_and_loads_elsewhere(name, root, said, tmp_path):
    if not {"process": HAS_PROCESS_SAVES, "cached": HAS_PLAN_CACHING}.get(name, True):
        pytest.skip("this torch cannot save so")
    assert all(of_rank.get(name, True) for of_rank in said)  # the verdicts
    loaded = {"model": {"weight": torch.empty(6, 4)}, "step": 0}
    dcp.load(loaded, checkpoint_id=root / name)
    assert loaded["step"] == 1 and torch.equal(loaded["model"]["weight"], WEIGHT + 1)
    ckpt = di.open(root / name)
    report = ckpt.check(deep=True)
    assert report.ok and "every byte against the seal" in report.checked
    assert ckpt.layout("model.weight").evidence == "recorded"
    if name != "plain":  # over which a later save has failed
        assert len(os.listdir(root / name)) == 5
        killed = shutil.copytree(root / name, tmp_path / "killed")
        (killed / ".metadata").unlink()
        assert di.diff(di.recover(killed), ckpt).equal
        assert di.recover(killed).layout("model.weight").evidence == "recorded"


def test_a_failed_rank_is_an_error_on_all(said):
    assert all("rank 1 ran out" in of_rank["failure"] for of_rank in said)


def test_nan_is_blamed_on_its_rank(said):
    (warning,) = [text for of_rank in said for text in of_rank["warnings"]]
    assert "'model.weight'" in warning and "rank 1" in warning
    assert not any(of_rank["nan_verdict"] for of_rank in said)


def test_ranks_with_nothing_to_write_count_and_raise_no_alarm(root):
    ckpt = di.open(root / "idle")
    assert ckpt.world_size == 3
    assert ckpt.check(deep=True).findings.empty


def test_recover_names_what_a_lost_rank_costs(root, tmp_path):
    killed = shutil.copytree(root / "thread", tmp_path / "killed")
    for name in (".metadata", "dcp_inspect.seal.json", "__2_0.distcp"):
        (killed / name).unlink()
    ckpt = di.recover(killed)
    report = ckpt.check(deep=True)
    assert not report.ok and "model.weight" in report.casualties.key.tolist()
    assert torch.equal(ckpt["model.weight"][:4], WEIGHT[:4] + 1)
    with pytest.raises(di.DamageError):
        ckpt.read("model.weight")


@versions.needs_rank_local
def test_a_rank_local_save_replaces_any_other(root, said):
    assert [of_rank["local"] for of_rank in said] == [(1, 0), (1, 1), (1, 2)]
    assert len(os.listdir(root / "local")) == 9
    report = di.open(root / "local").check(deep=True)
    assert report.ok and "every byte against the seal" in report.checked
    pair = di.open(root / "pair")
    assert pair.check(deep=True).ok
    assert all(torch.equal(pair.read(key), WEIGHT + 1) for key in ("w0", "w1"))


@versions.needs_rank_local
def test_a_rank_local_save_knows_its_ranks(root, tmp_path):
    for rank in range(3):
        shutil.copytree(root / f"disk_{rank}", tmp_path, dirs_exist_ok=True)
        report = di.open(tmp_path).check()
        assert report.ok == (rank == 2)
        assert ("rank-metadata-missing" in set(report.findings.code)) == (rank < 2)


@versions.needs_rank_local
def test_a_rank_from_another_rank_local_save_is_noticed(root, tmp_path):
    mixed = shutil.copytree(root / "local", tmp_path / "mixed")
    for name in ("__1.metadata", "__1_0.distcp", "dcp_inspect.seal.rank_1.json"):
        shutil.copy(root / "local_other" / name, mixed)
    assert "seal-mismatch" in set(di.open(mixed).check().findings.code)
    with pytest.raises(di.DamageError):
        di.open(mixed).read("model.weight")
