"""The faults that `soundness.py` puts into a healthy step, each at a random place.

A fault changes `Target.state`. It raises `NotApplicable` where the run has nothing that it could
strike, such as a second moment under SGD. It sets `Target.is_ambiguous` where a healthy run
can save the very same state, so that only a warning is due.
"""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass

import torch

from benchmarks.healthy_runs import Flat, Snapshot

_FIRST = ("exp_avg", "momentum_buffer")
_SECOND = ("exp_avg_sq", "row_var", "col_var", "variance")


class NotApplicable(Exception):
    pass


@dataclass
class Target:
    state: Flat
    now: Snapshot
    previous: Snapshot
    ranks: int
    previous_ranks: int
    chance: random.Random
    is_ambiguous: bool = False

    def pick(self, keys: list[str]) -> str:
        if not keys:
            raise NotApplicable
        return self.chance.choice(keys)

    def weights(self) -> list[str]:
        keys = [key for key in self.state if key.startswith("model.")]
        return [key for key in keys if key.endswith(("weight", "bias")) and self.state[key].any()]

    def moments(self, slots: tuple[str, ...] = _FIRST + _SECOND) -> list[str]:
        """Those that were in use at the step before too, so that there is something to spoil."""
        keys = [key for key in self.state if key.endswith(slots) and key in self.previous.state]
        return [key for key in keys if self.state[key].any() and self.previous.state[key].any()]

    def counters(self) -> list[str]:
        return [key for key in self.state if key.startswith("optim.") and key.endswith(".step")]

    def part(self, tensor: torch.Tensor, rank: int) -> torch.Tensor:
        rows = -(-len(tensor) // self.ranks)
        return tensor[rank * rows : (rank + 1) * rows]

    def whole_or_part(self, key: str) -> torch.Tensor:
        part = self.part(self.state[key], self.chance.randrange(self.ranks))
        return part if part.any() and self.chance.random() < 0.5 else self.state[key]

    def set_one(self, key: str, value: float) -> None:
        values = self.state[key].view(-1)
        values[self.chance.randrange(len(values))] = value

    def has_moved(self, key: str) -> bool:
        return key in self.previous.state and not self.state[key].equal(self.previous.state[key])


def nan(target: Target) -> None:
    target.set_one(target.pick(target.weights() + target.moments()), math.nan)


def inf(target: Target) -> None:
    target.set_one(target.pick(target.weights() + target.moments()), math.inf)


def nan_learning_rate(target: Target) -> None:
    target.state["optim.param_groups.0.lr"] = math.nan


def huge_weight(target: Target) -> None:
    target.set_one(target.pick(target.weights()), 10 ** target.chance.uniform(4, 30))


def weight_grew(target: Target) -> None:
    target.whole_or_part(target.pick(target.weights())).mul_(10 ** target.chance.uniform(3, 6))


def weight_shrank(target: Target) -> None:
    target.whole_or_part(target.pick(target.weights())).mul_(10 ** -target.chance.uniform(3, 6))


def weight_wiped(target: Target) -> None:
    keys = [key for key in target.weights() if key in target.previous.state]
    target.whole_or_part(target.pick([k for k in keys if target.previous.state[k].any()])).zero_()


def rank_wiped(target: Target) -> None:
    rank = target.chance.randrange(target.ranks)
    for key in target.chance.choice([target.weights(), target.moments() or target.weights()]):
        target.part(target.state[key], rank).zero_()


def moment_wiped(target: Target) -> None:
    target.whole_or_part(target.pick(target.moments())).zero_()


def optimizer_wiped(target: Target) -> None:
    target.pick(target.moments())
    target.is_ambiguous = not target.counters()  # SGD's reset looks the same
    for key in target.moments():
        target.state[key].zero_()


def moment_grew(target: Target) -> None:
    key, factor = target.pick(target.moments()), 10 ** target.chance.uniform(3, 6)
    target.whole_or_part(key).mul_(factor**2 if key.endswith(_SECOND) else factor)


def negative_moment(target: Target) -> None:
    key = target.pick(target.moments(_SECOND))
    target.set_one(key, -float(target.state[key].max()))


def _moving_moments(target: Target) -> list[str]:
    target.pick([key for key in target.weights() if target.has_moved(key)])
    keys = [key for key in target.moments() if target.has_moved(key)]
    target.pick(keys)
    return keys


def stale_optimizer(target: Target) -> None:
    with_counters = target.counters() if target.chance.random() < 0.5 else []
    for key in _moving_moments(target) + with_counters:
        target.state[key] = target.previous.state.get(key, target.state[key])


def stale_parameter(target: Target) -> None:
    keys = _moving_moments(target)
    parameter = target.pick(keys).rpartition(".")[0]
    for key in keys:
        if key.rpartition(".")[0] == parameter:
            target.state[key] = target.previous.state[key]


def stale_rank(target: Target) -> None:
    if target.ranks != target.previous_ranks:
        raise NotApplicable  # no rank had this part before
    rank = target.chance.randrange(target.ranks)
    for key in _moving_moments(target):
        target.part(target.state[key], rank).copy_(target.part(target.previous.state[key], rank))


def stale_weights_of_a_rank(target: Target) -> None:
    keys = [key for key in target.weights() if target.has_moved(key)]
    if target.ranks != target.previous_ranks or len(keys) < 4:
        raise NotApplicable
    target.is_ambiguous = target.state[keys[0]].dtype == torch.bfloat16  # as rounding leaves it
    rank = target.chance.randrange(target.ranks)
    for key in keys:
        target.part(target.state[key], rank).copy_(target.part(target.previous.state[key], rank))


def _race(target: Target, other: Flat | None) -> str:
    """From a random parameter on, the optimizer's state is that of the neighbouring step.

    Returns the key of that parameter's counter.
    """
    if other is None:
        raise NotApplicable
    counters = [key for key in target.counters() if key in other and key in target.previous.state]
    highest = max((target.state[key] for key in counters), default=0)
    stepping = [key for key in counters if target.state[key] == highest != other[key]]
    cut = counters.index(target.pick(stepping[1:]))
    for counter in counters[cut:]:
        for key in other:
            if key.startswith(counter.removesuffix("step")):
                target.state[key] = other[key]
    return counters[cut]


def raced_with_next_step(target: Target) -> None:
    _race(target, target.now.one_after)


def saved_in_mid_step(target: Target) -> None:
    counter = _race(target, target.now.one_before)
    # Unless it cuts between a weight and its bias, freezing the last layers leaves the same.
    name = counter.removeprefix("optim.state.").removesuffix(".step")
    if name.isdecimal():
        name = [key for key in target.state if key.startswith("model.")][int(name)]
    target.is_ambiguous = not name.endswith("bias")


def old_step_inside(target: Target) -> None:
    if target.chance.random() < 0.5:
        target.state.clear()
        target.state.update(target.previous.state)
    target.state["step"] = target.previous.state["step"]


def weight_missing(target: Target) -> None:
    del target.state[target.pick(target.weights())]


def optimizer_missing(target: Target) -> None:
    for key in [key for key in target.state if key.startswith("optim")]:
        del target.state[key]


FAULTS: list[Callable[[Target], None]] = [
    *(nan, inf, nan_learning_rate, huge_weight, negative_moment),
    *(weight_grew, weight_shrank, moment_grew),
    *(weight_wiped, moment_wiped, rank_wiped, optimizer_wiped),
    *(stale_optimizer, stale_parameter, stale_rank, stale_weights_of_a_rank),
    *(raced_with_next_step, saved_in_mid_step, old_step_inside),
    *(weight_missing, optimizer_missing),
]


def injected(
    fault: Callable[[Target], None],
    now: Snapshot,
    previous: Snapshot,
    ranks: tuple[int, int],
    seed: str,
) -> Target:
    """With a faulty copy of the state of `now`. `ranks` are its world size and the one before."""
    state = {key: one.clone() if torch.is_tensor(one) else one for key, one in now.state.items()}
    target = Target(state, now, previous, *ranks, random.Random(seed))
    fault(target)
    return target
