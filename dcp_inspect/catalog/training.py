"""What a checkpoint shows of its training: the step, the optimizer, the layers and the like.

Names say most of it. The rest takes a few small reads, and is left out where those fail.
"""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import combinations, islice
from typing import Any, NamedTuple

import numpy as np

from dcp_inspect.catalog.megatron import COMMON_STATE
from dcp_inspect.formats.index import Index
from dcp_inspect.keys.folding import fold_keys, layers_of, stack_name
from dcp_inspect.values.peeking import corner, entries
from dcp_inspect.values.reader import Reader
from dcp_inspect.wording import number_runs

_SIDE_FILES = (*COMMON_STATE, "meta.pt", "trainer_state.json")
_BUNDLE = re.compile(r"(^|\.)(param_groups|optimizer/shard_\w+|(train(er|ing)?_state|progress))$")
_STEP_NAMES = (
    *("global_step", "global_steps", "step", "iteration", "train_step", "training_step"),
    *("completed_steps", "current_step", "num_updates", "steps", "num_steps", "iter_num", "iter"),
)
_NO_STEP = re.compile(r"loader|sampler|sched|callback|profil|scaler|config|args|param|best|ema\b")
_MOST_READ = 4  # of each kind of item

# The first whose names are all among an optimizer's state and options.
_OPTIMIZERS = (
    ("Muon", {"ns_steps"}),
    ("NAdam", {"mu_product"}),
    ("Adamax", {"exp_inf"}),
    ("Adadelta", {"acc_delta"}),
    ("Adafactor", {"row_var"}),
    ("Adafactor", {"exp_avg_sq_row"}),
    ("Adagrad", {"lr_decay"}),
    ("RMSprop", {"square_avg"}),
    ("Rprop", {"etas"}),
    ("ASGD", {"lambd"}),
    ("L-BFGS", {"history_size"}),
    ("Adam", {"amsgrad"}),
    ("RAdam", {"betas", "decoupled_weight_decay", "differentiable"}),
    ("Adam-like", {"exp_avg_sq"}),
    ("SGD", {"dampening"}),
    ("SGD-like", {"momentum_buffer"}),
    ("Lion-like", {"exp_avg", "betas"}),
)
_OWNER = re.compile(r"(?:^|\.)(?:state|param_groups|distributed)(?:\.|$)")
_RANK_NUMBER = re.compile(
    r"(?:(rank|proc|process|rng_state/shard)|(?:rng|random|loader|sampler)[a-z_]*)[_.-]?(\d{1,7})",
    re.IGNORECASE,
)
_MOST_TIED = 4


class Found(NamedTuple):
    value: Any
    source: str


class SavedNumbers:
    """Small values by flat name, read on demand, and those inside side files and bundles."""

    def __init__(self, reader: Reader, roles: Mapping[str, str]) -> None:
        self._reader, index = reader, reader.index
        bundles = islice(filter(_BUNDLE.search, index.objects), _MOST_READ)
        self._inside = {
            ".".join([name, *path]): value
            for name in (*_SIDE_FILES, *bundles)
            for path, value in entries(reader, name)
        }
        tensors = index.tensors
        single = (key for key in tensors if roles[key] != "model" and tensors[key].numel == 1)
        self.names = [*index.objects, *single, *self._inside]
        self._in_optimizer = {key for key, role in roles.items() if role == "optimizer"}

    def first(self, names: Iterable[str]) -> Found | None:
        for name in islice(names, _MOST_READ):
            value: Any = self._inside.get(name)
            if name not in self._inside:
                value = dict(entries(self._reader, name)).get(())
            value = value.item() if isinstance(value, np.generic) else value
            if isinstance(value, int | float) and abs(value) < 2**63:
                return Found(value, name)
        return None

    def step(self) -> Found | None:
        """The trainer's counter or, failing that, the optimizer's."""
        named = [name for name in self.names if name.rpartition(".")[2] in _STEP_NAMES]
        own = [n for n in named if n not in self._in_optimizer and not _NO_STEP.search(n)]
        own = [name for name in own if not _OWNER.search(name) or name.count(".") < 2]
        own.sort(key=lambda name: (_STEP_NAMES.index(name.rpartition(".")[2]), name.count(".")))
        found = self.first(own) or self.first(n for n in named if _OWNER.search(n))
        is_count = found is not None and found.value >= 0 and found.value == int(found.value)
        return Found(int(found.value), found.source) if found and is_count else None

    def learning_rates(self) -> list[float]:
        """Of the first group, and of a few more up to the last."""
        names = [name for name in self.names if name.endswith(".lr") and "param_groups" in name]
        count = min(len(names), _MOST_READ)
        spread = (names[n * (len(names) - 1) // max(count - 1, 1)] for n in range(count))
        return list(dict.fromkeys(found.value for name in spread if (found := self.first([name]))))

    def optimizers(self) -> list[str]:
        names: dict[str, list[str]] = defaultdict(list)
        for name in dict.fromkeys([*self.names, *sorted(self._in_optimizer)]):
            if (name in self._in_optimizer or "param_groups" in name) and (
                at := _OWNER.search(name)
            ):
                # Megatron keeps the options apart from the state.
                owner = "optimizer" if name.startswith(COMMON_STATE) else name[: at.start()]
                names[owner].append(name)
        kinds = (self._kind(group) for group in islice(names.values(), _MOST_READ))
        return list(dict.fromkeys(filter(None, kinds)))

    def _kind(self, names: list[str]) -> str | None:
        words = {word for name in names for word in name.split(".")}
        kind = next((kind for kind, marks in _OPTIMIZERS if marks <= words), None)
        if kind == "Adam":
            # Before torch 2.7, the two save the same options.
            flag = self.first(name for name in names if name.endswith(".decoupled_weight_decay"))
            return "Adam or AdamW" if flag is None else "AdamW" if flag.value else "Adam"
        return kind


def layer_counts(index: Index, roles: Mapping[str, str]) -> dict[str, int]:
    """How many layers each sequence of them has, for those with the most tensors first."""
    model = {key: role for key, role in roles.items() if role == "model"} or roles
    layers = layers_of(model)
    counts = Counter(name for name, _ in set(layers.values()))
    tensors = Counter(name for name, _ in layers.values())
    lengths: dict[str, set[tuple[int, ...]]] = defaultdict(set)
    for key in model:
        if key not in layers and (name := stack_name(key)):
            lengths[name].add(index.tensors[key].shape[:1])
            tensors[name] += 1
    for name, (length, *others) in lengths.items():
        if length and not others and tensors[name] > 1:
            counts[name] = length[0]
    return {name: counts[name] for name, _ in tensors.most_common() if counts[name]}


def top_level_keys(index: Index) -> dict[str, int]:
    """How many flat keys lie under each."""
    firsts = (index.paths[key][0] if key in index.paths else key for key in index.keys)
    return Counter(re.split(r"[./]", str(first), maxsplit=1)[0] for first in firsts)


def tied_weights(reader: Reader, roles: Mapping[str, str]) -> dict[str, str]:
    """Each model key that repeats another's tensor, with that other. DCP stores both in full.

    In files, a pair counts if few tensors have its shape, it starts a row with the same varied
    values, and the optimizer has no state for each of the two.
    """
    known = reader.ties()
    if known is not None:
        return _repeats(known, reader.index, roles)
    tensors, alike = reader.index.tensors, defaultdict(list)
    for key, role in roles.items():
        if role == "model" and len(tensors[key].shape) == 2 and tensors[key].numel:
            alike[tensors[key].shape, tensors[key].dtype].append(key)
    rare = [keys for keys in alike.values() if 1 < len(keys) <= _MOST_TIED]
    rare.sort(key=lambda keys: -tensors[keys[0]].numel)
    pairs = [pair for keys in rare for pair in combinations(keys, 2) if not _are_copies(*pair)]
    tied: dict[str, str] = {}
    rows: dict[str, Any] = {}
    for pair in pairs[: 2 * _MOST_READ]:
        if pair[1] in tied or all(_has_state(key, reader.index, roles) for key in pair):
            continue
        rows |= {key: corner(reader, key) for key in pair if key not in rows}
        first, second = (None if rows[key] is None else rows[key].tobytes() for key in pair)
        if first and first == second and len(set(rows[pair[0]].ravel().tolist())) > 2:
            tied[pair[1]] = tied.get(pair[0], pair[0])
    return tied


def _repeats(
    ties: Iterable[Sequence[str]], index: Index, roles: Mapping[str, str]
) -> dict[str, str]:
    """Of keys that are known to share memory. A view of a part of a tensor is no repeat of it."""
    position = {key: number for number, key in enumerate(index.keys)}
    repeats = {}
    for tie in ties:
        first_of_shape: dict[tuple[int, ...], str] = {}
        for key in sorted(
            (key for key in tie if roles.get(key) == "model"), key=position.__getitem__
        ):
            first = first_of_shape.setdefault(index.tensors[key].shape, key)
            if first != key:
                repeats[key] = first
    return repeats


def _are_copies(first: str, second: str) -> bool:
    """Cloned layers, and a second model, start with equal values without sharing them."""
    same_name = first.partition(".")[2] == second.partition(".")[2] and first.count(".") > 1
    return same_name or (len(fold_keys([first, second])) == 1 and first.count(".") > 2)


def _has_state(key: str, index: Index, roles: Mapping[str, str]) -> bool:
    name, shape = key.partition(".")[2] if key.count(".") > 1 else key, index.tensors[key].shape
    states = (k for k, role in roles.items() if role == "optimizer" and name in k)
    return any(f".{name}." in f"{k}." and index.tensors[k].shape == shape for k in states)


def per_rank_state(index: Index, roles: Mapping[str, str], side_files: Iterable[str]) -> list[str]:
    """Keys and files that are numbered by rank, such as 'dataloader.dp_rank_{0-7}'."""
    families: dict[str, set[int]] = defaultdict(set)
    named_so = set()
    for name in (*(key for key in index.keys if roles.get(key) != "model"), *side_files):
        if found := _RANK_NUMBER.search(name):
            families[family := name[: found.start(2)]].add(int(found[2]))
            named_so.update([family] if found[1] else [])
    return [
        f"{family}{{{number_runs(numbers, 3)}}}" if len(numbers) > 1 else f"{family}0"
        for family, numbers in families.items()
        if 0 in numbers and (family in named_so or len(numbers) == index.world_size != 1)
    ]
