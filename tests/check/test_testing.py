"""`dcp_inspect.testing`, with stock torch as the oracle."""

import math

import pytest
import torch
import torch.distributed.checkpoint as dcp

import dcp_inspect as di
from dcp_inspect import testing
from tests import corpus
from tests.check.reports import check, codes, contents
from tests.reading import dialects

KEY, FILE = "model.embed.weight", "__1_0.distcp"
pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


def load(path, **target):
    dcp.load(target, checkpoint_id=path)
    return target


@pytest.mark.parametrize("ranks", [1, 3, 8])
def test_torch_loads_a_healthy_checkpoint(new, ranks):
    state = {"w": torch.randn(5, 3).T, "inner": {"n": torch.tensor(4), "name": "x"}}
    path = testing.healthy(new(), state, ranks=ranks)
    back = load(path, w=torch.zeros(3, 5), inner={"n": torch.tensor(0), "name": ""})
    assert torch.equal(back["w"], state["w"])
    assert back["inner"] == state["inner"]
    assert di.open(path).world_size == ranks
    assert codes(check(path, deep=True)) == []


def test_values_depend_only_on_the_step(step10, step20, new):
    again = testing.healthy(new(), step=10)
    assert (again / FILE).read_bytes() == (step10 / FILE).read_bytes()
    assert not torch.equal(di.open(step10).read(KEY), di.open(step20).read(KEY))


@pytest.mark.parametrize("value", [float("nan"), float("inf"), 0, 1e-42])
def test_set_values_is_silent_in_torch_and_passes_every_crc(step10, new, value):
    path = testing.set_values(step10, new(), KEY, value, (slice(15, 18), 5))
    expected = di.open(step10).read(KEY)
    expected[15:18, 5] = value
    back = load(path, model={"embed.weight": torch.zeros(64, 32)})["model"]["embed.weight"]
    assert corpus.same_bits(back, expected)
    report = check(path, deep=True)
    assert set(codes(report)) <= {"nan-values", "inf-values"}
    assert report.ok == math.isfinite(value) and report.casualties.empty


@pytest.mark.parametrize("case", ["single_process_zoo", "hf_sharded", "safetensors_format"])
def test_values_are_edited_in_every_stored_form(case, new):
    source = di.open(corpus.path(case))
    for key, tensor in corpus.expected(case).items():
        if tensor.ndim and tensor.numel() and "expand" not in key:
            path = testing.set_values(source, new(), key, 1, 0)
            tensor[0] = torch.tensor(1).to(tensor.dtype)
            assert corpus.same_bits(di.open(path).read(key), tensor), key


@pytest.mark.parametrize("case", ["deepspeed_zero2", "verl_fsdp2", "single_file"])
def test_torch_save_files_are_edited_with_valid_checksums(case, new):
    source = di.open(path := dialects.path(case))
    first, second = source.tensors.query("numel > 8").key[:2]
    edited = testing.set_values(path, new(), first, 1, 0)
    expected = source.read(first)
    expected[0] = 1
    assert torch.equal(di.open(edited).read(first), expected)
    assert di.open(edited).check(deep=True).ok
    restored = testing.take_values(edited, new(), [first, second], path)
    assert di.diff(restored, path).equal
    with pytest.raises(di.DamageError) as raised:
        di.open(testing.flip_bit(path, new(), second)).read(second)
    assert raised.value.code == "checksum-mismatch"
    with pytest.raises(di.CheckpointError, match="no bytes of its own"):
        testing.flip_bit(path, new(), source.objects.key[0])
    with pytest.raises(di.CheckpointError, match="Pass `files`"):
        testing.lfs_pointers(path, new())


def test_reorder_blocks_and_take_values(step10, step20, new):
    qkv = "model.layers.0.qkv.weight"
    q, k, v = di.open(step10).read(qkv).chunk(3)
    path = testing.reorder_blocks(step10, new(), qkv, [1, 2, 0])
    assert torch.equal(di.open(path).read(qkv), torch.cat([k, v, q]))
    frozen = di.open(testing.take_values(step20, new(), "model.*", step10))
    assert torch.equal(frozen.read(qkv), torch.cat([q, k, v]))
    assert frozen.read("optim.state.head.weight.step") == 20


def test_the_source_is_never_touched_even_through_links(step10, step20, new):
    links = new()
    links.mkdir()
    for file in step10.iterdir():
        (links / file.name).symlink_to(file)
    before = contents(step10), contents(step20)
    arguments = {
        "change_chunk": (KEY,),
        "change_dtype": (KEY, torch.int32),
        "copy": (),
        "delete_file": (FILE,),
        "drop_chunk": (KEY,),
        "drop_storage_entry": (KEY,),
        "flip_bit": (KEY,),
        "keep_ranks": ([0],),
        "lfs_pointers": (),
        "overwrite": (step20,),
        "reorder_blocks": (KEY, [1, 0]),
        "set_values": (KEY, 0),
        "swap_files": (FILE, "__2_0.distcp"),
        "take_file": (FILE, step20),
        "take_values": (KEY, step20),
        "truncate_file": (FILE,),
        "unfinished_metadata": (),
        "zero_bytes": (FILE, 0),
    }
    assert {*arguments, "healthy"} == set(testing.__all__)
    for name, rest in arguments.items():
        path = getattr(testing, name)(links, new(), *rest)
        assert (contents(path) == before[0]) == (name == "copy"), name
    assert (contents(step10), contents(step20)) == before


@pytest.mark.parametrize(
    ("name", "rest", "cause"),
    [
        ("delete_file", ["../step20/.metadata"], "has no file"),
        ("truncate_file", [FILE, 10**9], "is not in it"),
        ("flip_bit", ["model.embed"], "Did you mean"),
        ("drop_chunk", ["step"], "is an object"),
        ("reorder_blocks", [KEY, [0, 0]], "once each"),
    ],
)
def test_a_refusal_leaves_nothing(step10, step20, new, name, rest, cause):
    dest = new()
    with pytest.raises(di.CheckpointError, match=cause):
        getattr(testing, name)(step10, dest, *rest)
    assert not dest.exists()


def test_a_destination_in_use_is_refused(step10, step20):
    before = contents(step10), contents(step20)
    for dest in (step10, step10 / "inside", step20):
        with pytest.raises(di.CheckpointError, match="Give a"):
            testing.truncate_file(step10, dest, FILE)
    assert (contents(step10), contents(step20)) == before
