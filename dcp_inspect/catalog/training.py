"""What a checkpoint shows of its training: the step, the optimizer, the layers and tied weights.

The summary calls this. Key names say most of it. The rest takes a few small reads, and is left out
where those fail.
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
# Objects that hold several small values, and are worth unpacking.
_BUNDLE = re.compile(r"(^|\.)(param_groups|optimizer/shard_\w+|(train(er|ing)?_state|progress))$")
_STEP_NAMES = (
    *("global_step", "global_steps", "step", "iteration", "train_step", "training_step"),
    *("completed_steps", "current_step", "num_updates", "steps", "num_steps", "iter_num", "iter"),
)
_NO_STEP = re.compile(r"loader|sampler|sched|callback|profil|scaler|config|args|param|best|ema\b")
_MOST_READ = 4  # of each kind of item

# An optimizer is the first of these whose names are all among those of its state and options.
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
_OPTIMIZER_PART = re.compile(r"(?:^|\.)(?:state|param_groups|distributed)(?:\.|$)")
_RANK_NUMBER = re.compile(
    r"(?:(rank|proc|process|rng_state/shard)|(?:rng|random|loader|sampler)[a-z_]*)[_.-]?(\d{1,7})",
    re.IGNORECASE,
)
_MOST_TIED = 4  # more matrices of one shape than this are layers, and not tied weights


class Found(NamedTuple):
    value: Any
    source: str


class SavedNumbers:
    """The small numbers in a checkpoint, by flat name.

    Objects and tensors of one element are read on demand. Side files and bundles are unpacked at
    once.
    """

    def __init__(self, reader: Reader, roles: Mapping[str, str]) -> None:
        index = reader.index
        self._reader = reader
        bundles = islice(filter(_BUNDLE.search, index.objects), _MOST_READ)
        self._unpacked: dict[str, Any] = {}
        for name in (*_SIDE_FILES, *bundles):
            for path, value in entries(reader, name):
                self._unpacked[".".join([name, *path])] = value
        scalars = []
        for key, tensor in index.tensors.items():
            if roles[key] != "model" and tensor.numel == 1:
                scalars.append(key)
        self.names = [*index.objects, *scalars, *self._unpacked]
        self._in_optimizer = {key for key, role in roles.items() if role == "optimizer"}

    def first(self, names: Iterable[str]) -> Found | None:
        """The first of these names that holds a number. Only a few are tried."""
        for name in islice(names, _MOST_READ):
            value: Any = self._unpacked.get(name)
            if name not in self._unpacked:
                value = dict(entries(self._reader, name)).get(())
            if isinstance(value, np.generic):
                value = value.item()
            if isinstance(value, int | float) and abs(value) < 2**63:
                return Found(value, name)
        return None

    def step(self) -> Found | None:
        """The trainer's counter or, failing that, the optimizer's."""
        named = [name for name in self.names if name.rpartition(".")[2] in _STEP_NAMES]
        of_trainer = [name for name in named if self._may_be_trainers(name)]
        of_trainer.sort(key=_step_preference)
        of_optimizer = (name for name in named if _OPTIMIZER_PART.search(name))
        found = self.first(of_trainer) or self.first(of_optimizer)
        if found is None or found.value < 0 or found.value != int(found.value):
            return None
        return Found(int(found.value), found.source)

    def _may_be_trainers(self, name: str) -> bool:
        if name in self._in_optimizer or _NO_STEP.search(name):
            return False
        # A short name such as "state.step" is a trainer's, although it has "state" in it.
        return name.count(".") < 2 or not _OPTIMIZER_PART.search(name)

    def learning_rates(self) -> list[float]:
        """The different rates of a few parameter groups, evenly spread from first to last."""
        names = [name for name in self.names if name.endswith(".lr") and "param_groups" in name]
        count = min(len(names), _MOST_READ)
        rates = []
        for number in range(count):
            name = names[number * (len(names) - 1) // max(count - 1, 1)]
            found = self.first([name])
            if found is not None and found.value not in rates:
                rates.append(found.value)
        return rates

    def optimizers(self) -> list[str]:
        """The kinds of optimizer, such as "AdamW", judged by the names of state and options."""
        names_by_optimizer: dict[str, list[str]] = defaultdict(list)
        for name in dict.fromkeys([*self.names, *sorted(self._in_optimizer)]):
            if name not in self._in_optimizer and "param_groups" not in name:
                continue
            part = _OPTIMIZER_PART.search(name)
            if part is not None:
                # Megatron keeps the options apart from the state.
                optimizer = "optimizer" if name.startswith(COMMON_STATE) else name[: part.start()]
                names_by_optimizer[optimizer].append(name)
        kinds = []
        for names in islice(names_by_optimizer.values(), _MOST_READ):
            kind = self._kind(names)
            if kind and kind not in kinds:
                kinds.append(kind)
        return kinds

    def _kind(self, names: list[str]) -> str | None:
        words = set(".".join(names).split("."))
        kind = next((kind for kind, marks in _OPTIMIZERS if marks <= words), None)
        if kind != "Adam":
            return kind
        flag = self.first(name for name in names if name.endswith(".decoupled_weight_decay"))
        if flag is None:  # before torch 2.7, the two save the same options
            return "Adam or AdamW"
        return "AdamW" if flag.value else "Adam"


def _step_preference(name: str) -> tuple[int, int]:
    """Sorts the most usual name of a step first, and then the least deeply nested."""
    return _STEP_NAMES.index(name.rpartition(".")[2]), name.count(".")


def layer_counts(index: Index, roles: Mapping[str, str]) -> dict[str, int]:
    """How many layers each sequence of them has, for those with the most tensors first."""
    model = {key: role for key, role in roles.items() if role == "model"} or roles
    layers = layers_of(model)
    counts = Counter(name for name, _ in set(layers.values()))
    tensors = Counter(name for name, _ in layers.values())
    # Some savers stack all layers in one tensor, whose first dimension then counts them.
    lengths: dict[str, set[tuple[int, ...]]] = defaultdict(set)
    for key in model:
        name = None if key in layers else stack_name(key)
        if name:
            lengths[name].add(index.tensors[key].shape[:1])
            tensors[name] += 1
    for name, (length, *others) in lengths.items():
        if length and not others and tensors[name] > 1:
            counts[name] = length[0]
    return {name: counts[name] for name, _ in tensors.most_common() if counts[name]}


def top_level_keys(index: Index) -> dict[str, int]:
    """How many flat keys lie under each top-level key."""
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
    tied: dict[str, str] = {}
    corners: dict[str, Any] = {}
    for first, second in _possible_ties(reader.index, roles)[: 2 * _MOST_READ]:
        if second in tied:
            continue
        if _has_state(first, reader.index, roles) and _has_state(second, reader.index, roles):
            continue
        for key in (first, second):
            if key not in corners:
                corners[key] = corner(reader, key)
        if _are_equal_and_varied(corners[first], corners[second]):
            tied[second] = tied.get(first, first)
    return tied


def _possible_ties(index: Index, roles: Mapping[str, str]) -> list[tuple[str, str]]:
    """Pairs of the model's matrices that have the same rare shape and dtype, the largest first."""
    alike = defaultdict(list)
    for key, role in roles.items():
        tensor = index.tensors[key]
        if role == "model" and len(tensor.shape) == 2 and tensor.numel:
            alike[tensor.shape, tensor.dtype].append(key)
    rare = [keys for keys in alike.values() if 1 < len(keys) <= _MOST_TIED]
    rare.sort(key=lambda keys: -index.tensors[keys[0]].numel)
    pairs = []
    for keys in rare:
        for first, second in combinations(keys, 2):
            if not _may_be_clones(first, second):
                pairs.append((first, second))
    return pairs


def _are_equal_and_varied(first: Any, second: Any) -> bool:
    """Constant values, such as zeros, would be equal by chance. None is an unreadable tensor."""
    if first is None or second is None or first.tobytes() != second.tobytes():
        return False
    return len(set(first.ravel().tolist())) > 2


def _repeats(
    ties: Iterable[Sequence[str]], index: Index, roles: Mapping[str, str]
) -> dict[str, str]:
    """As `tied_weights`, from groups of keys that are known to share memory.

    A view of a part of a tensor is no repeat of it, so shapes must be equal.
    """
    position = {key: number for number, key in enumerate(index.keys)}
    repeats = {}
    for tie in ties:
        first_of_shape: dict[tuple[int, ...], str] = {}
        model_keys = [key for key in tie if roles.get(key) == "model"]
        for key in sorted(model_keys, key=position.__getitem__):
            first = first_of_shape.setdefault(index.tensors[key].shape, key)
            if first != key:
                repeats[key] = first
    return repeats


def _may_be_clones(first: str, second: str) -> bool:
    """Cloned layers, and a second model, start with equal values without sharing them."""
    same_name = first.partition(".")[2] == second.partition(".")[2] and first.count(".") > 1
    return same_name or (len(fold_keys([first, second])) == 1 and first.count(".") > 2)


def _has_state(key: str, index: Index, roles: Mapping[str, str]) -> bool:
    """Whether the optimizer has a tensor of this parameter's name and shape."""
    name = key.partition(".")[2] if key.count(".") > 1 else key  # without "model."
    shape = index.tensors[key].shape
    for other, role in roles.items():
        is_named_after_it = role == "optimizer" and f".{name}." in f"{other}."
        if is_named_after_it and index.tensors[other].shape == shape:
            return True
    return False


def per_rank_state(index: Index, roles: Mapping[str, str], side_files: Iterable[str]) -> list[str]:
    """Keys and files that are numbered by rank, such as 'dataloader.dp_rank_{0-7}'."""
    families: dict[str, set[int]] = defaultdict(set)
    named_for_ranks = set()  # families with a word such as "rank" before the number
    other_keys = [key for key in index.keys if roles.get(key) != "model"]
    for name in (*other_keys, *side_files):
        match = _RANK_NUMBER.search(name)
        if match:
            family = name[: match.start(2)]
            families[family].add(int(match[2]))
            if match[1]:
                named_for_ranks.add(family)
    labels = []
    for family, numbers in families.items():
        has_one_for_each_rank = len(numbers) > 1 and len(numbers) == index.world_size
        if 0 not in numbers or not (family in named_for_ranks or has_one_for_each_rank):
            continue
        if len(numbers) > 1:
            labels.append(f"{family}{{{number_runs(numbers, 3)}}}")
        else:
            labels.append(f"{family}0")
    return labels
