"""The logic of the GPU paths runs here on the CPU. Only the tests marked `gpu` try a real one."""

import os
from contextlib import ExitStack
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import dcp_inspect as di
from dcp_inspect.holdings import torch_private
from dcp_inspect.live.launcher import devices, pickling
from dcp_inspect.live.launcher.devices import backend_config, choose
from dcp_inspect.live.records import TripSettings
from dcp_inspect.live.trips import phases, runner


@pytest.mark.parametrize(
    ("requested", "gpus", "expected"),
    [
        ("auto", 4, ("cuda", "nccl")),
        ("auto", 3, ("cpu", "gloo")),
        ("cuda", 8, ("cuda", "nccl")),
        ("cuda", 1, ("cuda", "gloo")),
        ("cpu", 8, ("cpu", "gloo")),
    ],
)
def test_the_choice_of_device(requested, gpus, expected):
    assert choose(requested, 4, 4, gpus, has_nccl=True) == expected


def test_the_backend_for_shared_gpus_is_gloo_throughout_but_not_plain_gloo():
    config = backend_config(choose("cuda", 2, 2, 1, has_nccl=True))

    def fn():
        group, total = dist.new_group(backend=config), torch.ones(1)
        dist.all_reduce(total, group=group)
        return total.item(), dist.get_backend(group)

    assert di.launch(fn, 2, device="cpu") == [(2, "cpu:gloo,cuda:gloo")] * 2


def test_cuda_without_a_gpu_is_an_error(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with pytest.raises(di.LaunchError, match="needs a GPU"):
        di.launch(print, 1, device="cuda")


@pytest.mark.gpu
@pytest.mark.parametrize(("extra", "backend"), [(0, "nccl"), (1, "gloo")])
def test_ranks_use_gpus_after_the_caller_has(extra, backend):
    torch.ones(1, device="cuda")
    gpus = torch.cuda.device_count()

    def fn():
        total = torch.ones(1, device="cuda")
        dist.all_reduce(total)
        return total.device.index, total.item()

    values = di.launch(fn, gpus + extra, device="cuda" if extra else "auto")
    assert values == [(rank % gpus, gpus + extra) for rank in range(gpus + extra)]
    assert (values.device, values.backend) == ("cuda", backend)


def test_both_sides_of_a_round_trip_get_one_kind_of_device(monkeypatch):
    chosen, run_ranks = [], runner.run_ranks

    def with_two_gpus(fn, size, args, timeout, device, needed):
        chosen.append(choose(device, size, needed, gpus=2, has_nccl=True).device)
        return run_ranks(fn, size, args, timeout, "cpu", needed)

    monkeypatch.setattr(runner, "run_ranks", with_two_gpus)
    for meshes in ((2, 3), (1, 2)):
        di.roundtrip(lambda mesh: {"step": 1}, *meshes)
    assert chosen == ["cpu", "cpu", "cuda", "cuda"]


def test_the_store_outwaits_the_launch():
    def fn():
        return torch_private.default_store().timeout.total_seconds()

    assert di.launch(fn, 1, timeout=7200, device="cpu")[0] > 7200


def test_a_kernel_that_fails_after_the_function_returned_is_a_failure():
    def fn():
        if dist.get_rank() == 1:
            torch.cuda.is_initialized = lambda: True
            torch.cuda.synchronize = mock.Mock(side_effect=RuntimeError("device-side assert"))

    with pytest.raises(di.LaunchError, match=r"Rank 1 failed on its GPU.*device-side assert"):
        di.launch(fn, 2, device="cpu")


def as_if_on_the_fourth_gpu():
    """Storages are pickled with the tag that CUDA's have."""
    return mock.patch("torch.serialization.location_tag", return_value="cuda:3")


def test_cuda_arguments_and_results_cross_to_a_process_without_that_gpu():
    def fn(tensors):
        as_if_on_the_fourth_gpu().start()
        return tensors

    sent = [
        torch.arange(3.0),
        torch.arange(3.0).to(torch.float8_e4m3fn),
        torch.nn.Linear(3, 1).bias,
    ]
    with as_if_on_the_fourth_gpu():
        (back,) = di.launch(fn, 1, args=(sent,), device="cpu")
    assert [(t.dtype, t.tolist()) for t in back] == [(t.dtype, t.tolist()) for t in sent]


def test_only_cuda_arguments_go_to_the_ranks_current_gpu(tmp_path):
    def moves(tagged, is_call):
        with ExitStack() as stack:
            file = stack.enter_context((tmp_path / "message").open("w+b"))
            if tagged:
                stack.enter_context(as_if_on_the_fourth_gpu())
            if is_call:
                pickling.write_call(file, print, (torch.ones(2),))
            else:
                pickling.write_result(file, torch.ones(2), {})
            file.seek(0)
            stack.enter_context(mock.patch("torch.cuda.is_initialized", return_value=True))
            move = mock.patch.object(torch.UntypedStorage, "cuda", autospec=True)
            cuda = stack.enter_context(move)
            cuda.side_effect = lambda storage: storage  # given no index, it is the current GPU
            pickling.read_call(file) if is_call else pickling.read_result(file, {})
        return cuda.call_count

    assert [moves(True, True), moves(False, True), moves(True, False)] == [1, 0, 0]


def test_nccl_ranks_get_a_gpu_each_unless_they_have_chosen():
    def fn():
        rank, outcomes = dist.get_rank(), []
        for initialized, current in ((False, 0), (True, 0), (True, 1 - rank)):
            cuda = {
                "is_available": lambda: True,
                "device_count": lambda: 2,
                "is_initialized": mock.Mock(return_value=initialized),
                "current_device": mock.Mock(return_value=current),
                "set_device": mock.Mock(),
            }
            nccl = mock.patch.object(dist, "get_backend_config", return_value="cuda:nccl")
            with mock.patch.multiple(torch.cuda, **cuda), nccl:
                device = phases.group_device(TripSettings(60, "auto", True, False, True))
            outcomes.append((device, [call.args[0] for call in cuda["set_device"].call_args_list]))
        return outcomes

    expected = [[("cuda", [rank]), ("cuda", [rank]), ("cuda", [])] for rank in range(2)]
    assert di.launch(fn, 2, device="cpu") == expected


def test_the_gather_behind_full_tensor_is_rerouted_for_cuda_over_gloo_only():
    def fn():
        def rerouted(device, config):
            with (
                mock.patch.object(dist, "get_backend_config", return_value=config),
                devices.gathers_that_work(device),
                devices.gathers_that_work(device),  # as in a round trip on a launched rank
            ):
                name = "_c10d_functional::all_gather_into_tensor"
                return torch._C._dispatch_has_kernel_for_dispatch_key(name, "CUDA")

        shared, own = "cpu:gloo,cuda:gloo", "cpu:gloo,cuda:nccl"
        routes = [rerouted("cuda", shared), rerouted("cuda", own), rerouted("cpu", shared)]
        whole, calls = torch.arange(10.0).view(5, 2), []
        rows = distribute_tensor(whole, init_device_mesh("cpu", (2,)), [Shard(0)])

        def kernel(gather, *arguments):
            calls.append(type(arguments[0]))
            with torch._C._AutoDispatchBelowAutograd():
                return devices.through_cpu(gather, *arguments)

        # The same kernels, at a stage of the dispatcher that tensors on the CPU pass too.
        with torch_private.functional_gathers_replaced("AutogradCPU", kernel):
            right = torch.equal(rows.full_tensor(), whole)
            coalesced = torch.ops._c10d_functional.all_gather_into_tensor_coalesced
            (ranks,) = coalesced([torch.tensor([dist.get_rank()])], 2, dist.group.WORLD.group_name)
        return routes, right, ranks.tolist(), calls

    expected = [True, False, False], True, [0, 1], [torch.Tensor, list]
    assert di.launch(fn, 2, device="cpu") == [expected] * 2


@pytest.mark.gpu
def test_ranks_that_share_a_gpu_can_gather_a_dtensor():
    size = torch.cuda.device_count() + 1

    def fn():
        mesh = init_device_mesh("cuda", (size,))
        local = torch.full((2,), float(dist.get_rank()), device="cuda")
        return dist.tensor.DTensor.from_local(local, mesh, [Shard(0)]).full_tensor().tolist()

    assert di.launch(fn, size, device="cuda")[0] == sorted([*range(size)] * 2)


@pytest.mark.gpu
def test_cuda_arguments_arrive_on_each_ranks_gpu_and_results_on_the_cpu():
    def fn(tensor):
        return tensor.device.index == int(os.environ["LOCAL_RANK"]), tensor + 1

    values = di.launch(fn, 2, args=(torch.ones(1, device="cuda"),), device="cuda")
    assert [(own, t.device.type, t.item()) for own, t in values] == [(True, "cpu", 2)] * 2


@pytest.mark.gpu
def test_a_device_side_assert_is_no_success():
    def fn():
        torch.ones(1, device="cuda")[torch.tensor([5], device="cuda")]

    with pytest.raises(di.LaunchError, match="device-side assert"):
        di.launch(fn, 1, device="cuda")


@pytest.mark.gpu
def test_too_few_gpus_for_one_side_put_both_on_the_cpu():
    report = di.roundtrip(lambda mesh: {"step": 1}, 1, torch.cuda.device_count() + 1)
    assert set(report.ranks.device) == {"cpu"}
