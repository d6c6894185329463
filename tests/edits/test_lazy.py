"""Lazy tensors give what eager torch gives."""

import copy
import io
import pickle
import random
import threading
import tracemalloc
from math import prod

import pytest
import torch

import dcp_inspect as di
from dcp_inspect.values import reading, source
from dcp_inspect.values.lazy import calls, moves
from dcp_inspect.values.lazy.tensor import source_of
from tests import corpus
from tests.reading.crafting import random_storage, random_tiling, save_tiled

FLOATS = [torch.float32, torch.bfloat16, torch.float16, torch.float64]


def random_step(rng, values):
    """A function of the list of tensors so far, which may change one in place."""
    at = rng.randrange(len(values)) if rng.random() < 0.3 else len(values) - 1
    shape = values[at].shape
    alike = rng.choice([n for n, other in enumerate(values) if other.shape == shape])
    dtype, number = rng.choice(FLOATS), rng.choice([3, 0.3, -1.7])
    operation = rng.choice([torch.add, torch.sub, torch.mul, torch.div])
    steps = [
        lambda v: v[at].to(dtype),
        lambda v: operation(v[at], number),
        lambda v: operation(v[at], v[alike]),
        lambda v: operation(v[at], torch.tensor(number)),
        lambda v: v[at].unsqueeze(0).expand(2, *shape),
        lambda v: v[at].flatten(),
        lambda v: torch.stack([v[at], v[alike]], -1),
    ]
    if not shape:
        return rng.choice(steps)
    dim, order = rng.randrange(len(shape)), rng.sample(range(len(shape)), len(shape))
    start, step = rng.randrange(shape[dim]), rng.randint(1, 3)
    factor = rng.choice([n for n in range(1, prod(shape) + 1) if prod(shape) % n == 0])
    before = (slice(None),) * dim
    row = torch.linspace(1, 2, shape[-1])

    def assigned(v):
        result = v[at].clone()
        window = result[(*before, slice(start, None))]
        result[(*before, start)] = v[alike][(*before, 0)]
        window *= 2
        result[(*before, slice(start, None, step))] -= 3
        result.transpose(0, -1)[0] += 1
        return result

    steps += [
        assigned,
        lambda v: v[at].permute(order),
        lambda v: v[at].transpose(0, dim).contiguous(),
        lambda v: v[at].reshape(factor, -1),
        lambda v: v[at].reshape(-1, factor),
        lambda v: v[at][(*before, slice(start, None, step))],
        lambda v: v[at].select(dim, start),
        lambda v: v[at].split(start + 1, dim)[-1],
        lambda v: v[at].unbind(dim)[start],
        lambda v: torch.cat([v[at], v[alike]], dim),
        lambda v: torch.cat(v[at].chunk(3, dim)[::-1], dim),
        lambda v: operation(v[at], row),
        lambda v: operation(v[at], v[alike].narrow(dim, start, 1)),
        lambda v: v[at].repeat_interleave(2, dim),
        lambda v: v[at].flip(dim),
    ]
    return rng.choice(steps)


def same(found, expected):
    """Which NaN a kernel gives depends on where in a vector the element falls."""
    return corpus.same_bits(*(t.masked_fill(t.isnan(), 7) for t in (found, expected)))


@pytest.mark.parametrize("seed", range(30))
def test_random_expressions_over_random_shardings(seed, nothing_held, monkeypatch, tmp_path):
    monkeypatch.setattr(moves, "BLOCK_BYTES", 200)
    monkeypatch.setattr(calls, "_MOST_ELEMENTS_AT_ONCE", 50)
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    shape = [rng.randint(1, most) for most in rng.choice([[200], [18, 18], [7, 7, 7]])]
    eager, lazy = [], []
    for name in "ab":
        eager.append(torch.randn(shape, generator=generator).to(rng.choice(FLOATS)))
        tiling, zstd = random_tiling(rng, shape), rng.random() < 0.2
        save_tiled(tmp_path / name, eager[-1], tiling, lambda p: random_storage(rng, p), zstd)
        lazy.append(di.open(tmp_path / name).state_dict(lazy=True)["w"])
    while len(eager) < 10 and eager[-1].numel() < 1500:
        step = random_step(rng, eager)
        eager.append(step(eager))
        lazy.append(step(lazy))
    edit = di.open({str(n): tensor for n, tensor in enumerate(lazy)})
    edit = pickle.loads(pickle.dumps(edit)) if seed % 2 else edit
    exported = di.open(edit.export(tmp_path / "out", "dcp").path)
    for n, expected in enumerate(eager):
        assert same(edit.read(str(n)), expected), n
        assert same(exported.read(str(n)), expected), n
        index = tuple(slice(rng.randrange(size), None, 2) for size in expected.shape)
        assert same(edit[str(n)][index], expected[index]), n


@pytest.fixture
def pair(tmp_path):
    saved = {"a": torch.randn(6, 4), "b": torch.randn(6, 4), "ids": torch.tensor([4, 0, 2])}
    return saved, di.open(corpus.save(saved, tmp_path / "ckpt")).state_dict(lazy=True)


def grown(s):
    new = s["a"].new_zeros(9, 4)
    new[:6] = s["a"]
    new[6:].normal_()
    return new


def averaged(s):
    total = torch.zeros_like(s["a"])
    for key in "ab":
        total += s[key]
    return total.div_(2)


def through_an_alias(s):
    view = s["a"].t()
    s["a"].data.mul_(3).clamp_(min=0)
    return view


def with_a_later_change_to_an_operand(s):
    scale = torch.ones(4)
    result = s["a"] * scale
    scale.zero_()
    return result


def into_a_real_tensor(s):
    real = torch.zeros(2, 6, 4)
    real[1] = s["b"]
    return real.add_(s["a"])


def with_a_mask(s):
    s["a"][s["b"] > 0] = 5.0
    return s["a"]


def through_data(s):
    s["a"].data *= 2
    s["a"].data = s["a"].data.half().T
    s["b"].data = torch.ones(3)
    return s["a"][:3, 0] + s["b"]


def into_a_module(s):
    assigned, swapped = torch.nn.Linear(4, 6, bias=False), torch.nn.Linear(6, 4, bias=False)
    assigned.load_state_dict({"weight": s["a"]}, assign=True)
    swapped.weight.data = s["b"].T
    return copy.deepcopy(assigned).double().weight + swapped.weight.T


def under_another_default_dtype(s):
    torch.set_default_dtype(torch.float64)
    try:
        return s["ids"] / 3
    finally:
        torch.set_default_dtype(torch.float32)


OPERATIONS = [
    through_data,
    into_a_module,
    under_another_default_dtype,
    lambda s: copy.copy(s["a"]).mul_(2) + s["a"],
    lambda s: s["a"].t_().unsqueeze_(0) + s["a"],
    lambda s: s["a"].expand_as(s["b"]).neg_() + s["a"],
    lambda s: torch.tensor([s["a"].norm(), s["ids"][0]]),
    lambda s: torch.quantile(torch.Tensor(s["a"]), 0.5),
    lambda s: torch.quantize_per_tensor(s["a"], 0.1, 0, torch.qint8).int_repr(),
    grown,
    averaged,
    through_an_alias,
    with_a_later_change_to_an_operand,
    into_a_real_tensor,
    with_a_mask,
    lambda s: s["a"] + 0.5 * (s["b"] @ s["a"].T @ s["b"]),
    lambda s: s["a"] / s["a"].norm(),
    lambda s: s["a"].mean(0, keepdim=True).expand(3, -1),
    lambda s: s["a"][s["ids"]],
    lambda s: s["a"][[1, 1], 2:],
    lambda s: s["a"][s["a"] > 0],
    lambda s: s["a"].sort(0).indices,
    lambda s: torch.linalg.svd(s["a"], full_matrices=False).S,
    lambda s: torch.nn.functional.pad(s["a"], (0, 0, 0, 2)),
    lambda s: torch.einsum("ij,kj->ik", s["a"], s["b"]),
    lambda s: torch.where(s["a"] > 0, s["a"], s["b"].abs()).sqrt(),
    lambda s: s["a"].view(torch.int32) >> 3,
    lambda s: s["a"].view(torch.uint8),
    lambda s: s["a"].to(torch.float8_e4m3fn).float(),
    lambda s: s["a"].diagonal(),
    lambda s: torch.view_as_complex(s["a"].view(6, 2, 2)).conj().imag,
    lambda s: s["a"] + torch.randn_like(s["a"]),
    lambda s: torch.full_like(s["ids"], 7),
    lambda s: torch.cat([torch.empty(0), s["a"][:0], s["b"], torch.ones(1, 4)]),
    lambda s: torch.cat(s["a"].split([2, 0, 4])),
    lambda s: torch.nn.Parameter(s["a"]).detach().repeat(2, 1),
    lambda s: copy.deepcopy(s)["a"].fill_(2) + s["a"],
    lambda s: s["a"].lerp_(s["b"], 0.25),
    lambda s: s["ids"] // 2 / 3,
    lambda s: s["ids"].unique(),
]


@pytest.mark.filterwarnings("ignore:.*quantize")
@pytest.mark.parametrize("number", range(len(OPERATIONS)))
def test_any_operation_equals_eager(number, pair):
    results = []
    for state in pair:
        torch.manual_seed(0)
        results.append(OPERATIONS[number](state))
    torch.testing.assert_close(di.open({"x": results[1]}).read("x"), results[0])


def test_inference_mode_changes_nothing(pair, bytes_read):
    with torch.inference_mode():
        for state in pair:
            state["a"].reshape(-1).narrow(0, 2, 9).mul_(2)
            state["b"] = state["b"].T.reshape(2, -1).to(torch.half).add_(1).chunk(2)[1]
    assert not bytes_read
    assert di.diff(*pair).equal


def test_the_autocast_of_the_reader_does_not_count(pair):
    saved, lazy = pair
    edit = di.open({"x": lazy["a"] @ lazy["b"].T})
    with torch.autocast("cpu"):
        found = edit.read("x")
    torch.testing.assert_close(found, saved["a"] @ saved["b"].T)


def test_nothing_is_read_until_a_value_is_asked_for(pair, bytes_read):
    saved, lazy = pair
    fused = torch.cat([lazy["a"], lazy["b"]]).T.half() @ lazy["a"].repeat(2, 1).half()
    edit = di.open({"x": fused})
    assert (fused.shape, fused.dtype, edit.tensors.shape[0]) == ((4, 4), torch.float16, 1)
    assert "float16 tensor 4×4, from 2 stored tensors" in repr(fused)
    assert not bytes_read
    assert lazy["a"][1, 2].item() == saved["a"][1, 2].item()
    assert f"{lazy['a'].max():.2f}" == f"{saved['a'].max():.2f}"
    assert torch.equal(lazy["a"], saved["a"]) and not torch.allclose(lazy["a"], lazy["b"])
    assert lazy["ids"].tolist() == lazy["ids"].numpy().tolist() == [4, 0, 2]
    torch.save(lazy, stream := io.BytesIO())
    assert torch.equal(torch.load(io.BytesIO(stream.getvalue()))["b"], saved["b"])


@pytest.mark.parametrize(
    "wrong",
    [lambda s: s["a"] @ s["b"], lambda s: s["ids"].mul_(0.5), lambda s: s["a"] & s["b"]],
)
def test_a_wrong_shape_or_dtype_raises_at_once(wrong, pair):
    with pytest.raises(RuntimeError):
        wrong(pair[1])


@pytest.mark.parametrize(
    "change",
    [
        lambda s: s["a"].resize_(2, 4),
        lambda s: s["a"].apply_(abs),
        lambda s: torch.nn.functional.batch_norm(s["a"], s["b"][0], s["b"][1], training=True),
        lambda s: s["a"].diagonal().fill_(1),
        lambda s: torch.add(s["a"], 1, out=s["b"]),
        lambda s: torch._foreach_mul_([s["a"], s["b"]], 2),
    ],
)
def test_a_change_in_place_that_cannot_work_says_what_to_write(change, pair):
    with pytest.raises(di.CheckpointError, match="Write this instead"):
        change(pair[1])


def test_repeated_squaring_and_long_loops_stay_cheap(pair):
    saved, lazy = pair
    for state in pair:
        for _ in range(60):
            state["a"] = (state["a"] * state["a"]).clamp(0.9, 1)
        for turn in range(300):
            state["ids"][[turn % 3]] = turn
        state["square"] = state["b"][:4]
        for _ in range(30):
            state["square"] = (state["square"] + state["square"].T) / 2
        state["rows"] = state["b"].new_empty(600, 4)
        for row in range(0, 600, 2):
            state["rows"][row : row + 2] = state["b"][row % 5 : row % 5 + 2]
    assert di.diff(lazy, saved).equal


def interleaved(w):
    new = w.new_empty(w.shape)
    new[0::2], new[1::2] = w.chunk(2)
    return new


@pytest.mark.parametrize(
    "edit",
    [
        lambda w: torch.cat([w, w], 1),
        lambda w: torch.stack([w, -w], 1).reshape(-1, 500),
        lambda w: w.T.half() * 2,
        lambda w: w.view(8, 2, 512, -1).transpose(1, 2).reshape(w.shape),
        lambda w: torch.zeros_like(w),
        interleaved,
    ],
)
def test_moves_and_arithmetic_stream(edit, tmp_path, bytes_read, monkeypatch):
    for module in (moves, reading, source):
        monkeypatch.setattr(module, "BLOCK_BYTES", 2**20)
    tensor = torch.randn(8192, 1000)
    ckpt = di.open(corpus.save({"w": tensor}, tmp_path / "ckpt"))
    new = di.open({"w": edit(ckpt.state_dict(lazy=True)["w"])})
    tracemalloc.start()
    new.export(tmp_path / "out.safetensors")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < tensor.nbytes / 3
    assert bytes_read["__0_0.distcp"] < 2.2 * tensor.nbytes
    assert torch.equal(di.open(tmp_path / "out.safetensors").read("w"), edit(tensor))


def test_sources_that_nest_in_opposite_orders_do_not_wait_for_each_other(pair, monkeypatch):
    a = pair[1]["a"]
    nested = [torch.cat([a, a]) * 2, torch.cat([a * 2, a * 2])]
    sources = [source_of(one) for one in nested]
    # Each thread is inside its outer source when it comes to the inner one.
    both_inside = threading.Barrier(2, timeout=20)
    for kind in (calls.Elementwise, source.Tiled):

        def parts_across(self, compute=kind.parts_across.func):
            if self in sources:
                both_inside.wait()
            return compute(self)

        monkeypatch.setattr(kind.parts_across, "func", parts_across)
    threads = [
        threading.Thread(target=getattr, args=(s, "parts_across"), daemon=True) for s in sources
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(20)
    assert all("parts_across" in vars(one) for one in sources)
