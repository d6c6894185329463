"""Random objects, spliced into one file, against `torch.load` of each on its own."""

import collections
import io
import pickle
import random

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp

import dcp_inspect as di
from tests import corpus

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is", "ignore:Detected pickle")

# Among them are the texts by which a pickle names a storage, its kind and its device.
TEXTS = ["0", "1", "2", "cpu", "storage", "", "é\n\ud800", "x" * 24, "y" * 25, "z" * 300]
PLAIN = [None, True, 0, 255, 256, -1, 2**31, -(2**80), 0.1, float("inf"), 1j, b"\x00\xff", *TEXTS]
PLAIN += [torch.bfloat16, torch.Size([2, 3]), torch.device("cpu"), bytearray(b"ab")]
Point = collections.namedtuple("Point", "x y")


class Thing:
    def __init__(self, value):
        self.value = value


def random_tensor(rng, made):
    earlier = [value for value in made if type(value) is torch.Tensor and value.ndim]
    if earlier and rng.random() < 0.4:
        return rng.choice(earlier)[rng.randrange(2) :: rng.randint(1, 2)]
    dtype = rng.choice([torch.float32, torch.bfloat16, torch.int64, torch.float8_e5m2, torch.bool])
    shape = [rng.randrange(4) for _ in range(rng.randrange(3))]
    tensor = torch.randint(9, shape, generator=torch.Generator().manual_seed(len(made))).to(dtype)
    as_parameter = dtype is torch.float32 and rng.random() < 0.3
    return torch.nn.Parameter(tensor) if as_parameter else tensor.t()


def random_value(rng, made, foreign, tensors, depth=0):
    """`made` collects the parts, so that some are used twice."""

    def parts():
        count = 300 if depth == 0 and rng.random() < 0.1 else rng.randrange(5)  # past 256 slots
        return [random_value(rng, made, foreign, tensors, depth + 1) for _ in range(count)]

    makers = [lambda: rng.choice(PLAIN), lambda: rng.choice(made or PLAIN)]
    makers += [lambda: random_tensor(rng, made)] * 2 * tensors
    if depth < 3:
        mapping = rng.choice([dict, collections.OrderedDict])
        makers += [parts, lambda: tuple(parts()), lambda: set(rng.sample(range(9), 2))]
        makers += [lambda: mapping(zip(rng.sample(TEXTS, 5), parts(), strict=False))]
        makers += [
            lambda: Thing(parts()),
            lambda: Point(1, parts()),
            lambda: np.arange(3),
        ] * foreign
    made.append(rng.choice(makers)())
    return made[-1]


def described(value, seen):
    """Equal for values with the same types, contents, and sharing of containers and storages."""
    if isinstance(value, torch.Tensor):
        storage = value.untyped_storage()
        shared = seen.setdefault(("at", storage.data_ptr()), len(seen)) if len(storage) else None
        layout = value.dtype, value.shape, value.stride(), value.storage_offset()
        return type(value), layout, value.requires_grad, shared, storage.tolist()
    if isinstance(value, list | dict | Thing):
        if id(value) in seen:
            return "again", seen[id(value)]
        seen[id(value)] = len(seen)
    if isinstance(value, Thing):
        return Thing, described(value.value, seen)
    if isinstance(value, dict):
        return type(value), [(key, described(part, seen)) for key, part in value.items()]
    if isinstance(value, list | tuple):
        return type(value), [described(part, seen) for part in value]
    return type(value), repr(sorted(value) if isinstance(value, set) else value)


def stored_objects(seed):
    """Keys with their stored bytes, and with the value that the stock loader makes of those."""
    rng, objects = random.Random(seed), {}
    for number in range(40):
        bare, made = rng.random() < 0.25, []
        foreign = rng.random() < 0.3
        value = tuple(random_value(rng, made, foreign, not bare) for _ in range(3))
        protocol = rng.choice([2, 2, 2, 3, 4, 5])
        if bare:
            data = pickle.dumps(value, protocol)
            objects[f"bare{number}"] = data, pickle.loads(data)
        else:
            torch.save(value, stream := io.BytesIO(), pickle_protocol=protocol)
            objects[f"saved{number}"] = stream.getvalue(), load(stream.getvalue(), False)
    return objects


def load(data, weights_only):
    return torch.load(io.BytesIO(data), weights_only=weights_only)


def save_bytes(stored, folder):
    class Planner(dcp.DefaultSavePlanner):
        def transform_object(self, item, value):
            return value if isinstance(value, torch.Tensor) else io.BytesIO(stored[item.index.fqn])

    state = dict.fromkeys(stored, 0) | {"w": torch.arange(5)}
    return di.open(corpus.save(state, folder, planner=Planner()))


@pytest.mark.parametrize("seed", range(6))
def test_spliced_objects_load_as_they_do_alone(seed, tmp_path):
    objects = stored_objects(seed)
    ckpt = save_bytes({key: data for key, (data, _) in objects.items()}, tmp_path / "ckpt")
    for weights_only in (True, False):
        report = ckpt.export(tmp_path / f"{weights_only}.pt", "torch", weights_only=weights_only)
        state = torch.load(report.path, weights_only=weights_only)
        as_bytes = set(report.findings.query("code == 'object-as-bytes'").key)
        assert state["w"].tolist() == [0, 1, 2, 3, 4]
        assert 0 < len(as_bytes) < len(objects) if weights_only else not as_bytes
        for key, (data, value) in objects.items():
            assert described(state[key], {}) == described(data if key in as_bytes else value, {})
        for key in as_bytes & {key for key in objects if key.startswith("saved")}:
            with pytest.raises(pickle.UnpicklingError):
                load(objects[key][0], weights_only=True)


@pytest.mark.parametrize("seed", range(4))
def test_a_mutated_pickle_never_changes_its_neighbours(seed, tmp_path):
    """A bare pickle has no checksum. What it leaves on the stack must stay out of the file."""
    rng, text = random.Random(seed), "t" * 30
    sound = pickle.dumps(([text, 1, (2, text)], {"k": [text, None]}), 2)
    stored = {}
    for number in range(150):
        at, inserted = rng.randrange(2, len(sound)), rng.choice(b"(012NKhqetu]})\x85\x86\x94.")
        stored[f"mutated{number}"] = sound[:at] + bytes([inserted]) + sound[at + rng.randrange(2) :]
        stored[f"sound{number}"] = sound
    ckpt = save_bytes(stored, tmp_path / "ckpt")
    report = ckpt.export(tmp_path / "out.pt", "torch", salvage=True, weights_only=False)
    state = torch.load(report.path, weights_only=False)
    assert list(state) == list(report.keys.key) and 151 < len(state) < len(stored)
    for key in stored.keys() & state.keys():
        if state[key] != stored[key]:
            assert repr(state[key]) == repr(pickle.loads(stored[key])), key
