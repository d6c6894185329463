"""The views of the measures that the rules share: one checkpoint, and the same one earlier on."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from dcp_inspect.keys.selecting import unwrapped
from dcp_inspect.soundness.kinds import (
    Classified,
    Kind,
    classify,
    is_adapter,
    is_expert,
    kind_of_number,
    slot_of,
)
from dcp_inspect.soundness.measures import ShardMeasures, StepMeasures, TensorMeasures
from dcp_inspect.wording import quoted

Parameter = tuple[str, str]
"""An optimizer, and the name or number of one of its parameters."""

# Norms that were summed in another order, or by another program, differ by up to this share.
_NORM_TOLERANCE = 1e-5
_FEW_STEPS = 5  # folders that are numbered more closely may well count epochs


class State:
    """One checkpoint of one step, with its keys classified."""

    def __init__(self, step: StepMeasures, part: str, like: State | None = None) -> None:
        """`like` is the same checkpoint in another step. Equal keys are classified only once."""
        self.step = step
        self._part = part
        self.measures = step.parts[part]
        self.tensors = self.measures.tensors
        if like is not None and self._has_the_keys_of(like):
            self._classified: Classified = like._classified
        else:
            self._classified = classify(self.measures, is_whole_step=len(step.parts) == 1)
        self.kinds, self.slots, self.weight_of, self.trained = self._classified

    def _has_the_keys_of(self, other: State) -> bool:
        return (
            len(self.step.parts) == len(other.step.parts)
            and list(self.measures.keys) == list(other.measures.keys)
            and self.tensors.keys() == other.tensors.keys()
            and all(one.shape == other.tensors[key].shape for key, one in self.tensors.items())
        )

    @property
    def title(self) -> str:
        return quoted(self.step.name) if self.step.number is None else f"step {self.step.number}"

    def by_faintest_copies(self) -> State:
        """The same checkpoint, where the copy with the smallest values stands for each box."""
        tensors = {key: replace(one, by_faintest_copy=True) for key, one in self.tensors.items()}
        parts = {**self.step.parts, self._part: replace(self.measures, tensors=tensors)}
        return State(replace(self.step, parts=parts), self._part, like=self)

    def measured(self, *kinds: Kind) -> Iterator[tuple[str, TensorMeasures, ShardMeasures]]:
        """The floating tensors of these kinds that were measured: key, tensor, and its whole."""
        for key, tensor in self.tensors.items():
            if self.kinds[key] in kinds and tensor.is_floating and tensor.whole is not None:
                yield key, tensor, tensor.whole

    def tensor_like(self, key: str) -> TensorMeasures | None:
        """The tensor of another step's key, even if a wrapper such as `_orig_mod` came or went."""
        if key in self.tensors:
            return self.tensors[key]
        return self._by_unwrapped_key.get(unwrapped(key))

    @cached_property
    def _by_unwrapped_key(self) -> dict[tuple[str, ...], TensorMeasures]:
        return {unwrapped(key): tensor for key, tensor in self.tensors.items()}

    @cached_property
    def scalars(self) -> dict[str, float]:
        """Plain numbers, and the finite values of tensors that have one element."""
        found = dict(self.measures.numbers)
        for key, tensor in self.tensors.items():
            if tensor.numel == 1 and tensor.whole is not None and tensor.whole.is_finite:
                found[key] = tensor.whole.min
        return found

    @cached_property
    def counter_keys(self) -> dict[Parameter, str]:
        found = {}
        for key, value in self.scalars.items():
            kind = self.kinds.get(key) or kind_of_number(key)
            if kind is Kind.COUNTER and math.isfinite(value):
                found[slot_of(key)[:2]] = key
        return found

    @cached_property
    def counters(self) -> dict[Parameter, float]:
        """How many steps the optimizers have taken, for each parameter."""
        return {parameter: self.scalars[key] for parameter, key in self.counter_keys.items()}

    def count_of(self, key: str) -> float | None:
        """The counter that goes with a weight or a moment."""
        parameter = self.slots[key][:2] if key in self.slots else self._parameter_of.get(key)
        return self.counters.get(parameter) if parameter else None

    @cached_property
    def _parameter_of(self) -> dict[str, Parameter]:
        return {key: parameter for parameter, key in self.weight_of.items()}

    @cached_property
    def slot_keys(self) -> dict[Parameter, dict[str, str]]:
        """For each parameter, the key of each of its slots."""
        found: dict[Parameter, dict[str, str]] = {}
        for key, slot in self.slots.items():
            if self.kinds[key] not in (Kind.SETTING, Kind.OTHER):
                found.setdefault(slot[:2], {})[slot.name] = key
        return found

    def first_moments_of(self, weight: str) -> list[str]:
        """The key of a weight's first moment or, where parameters are numbered, all that fit it."""
        parameter = self._parameter_of.get(weight)
        keys = self.slot_keys.get(parameter, {}).values() if parameter else self.slots
        shape = self.tensors[weight].shape
        moments = [key for key in keys if self.kinds[key] is Kind.FIRST_MOMENT]
        return [key for key in moments if self.tensors[key].shape == shape]

    @cached_property
    def expert_shapes(self) -> set[tuple[int, ...]]:
        return {one.shape for key, one in self.tensors.items() if is_expert(key)}

    def settings(self, *names: str) -> list[float]:
        """The values that the optimizers' groups have for options such as "weight_decay"."""
        return [value for name in names for value in self._settings.get(name, ())]

    @cached_property
    def _settings(self) -> dict[str, set[float]]:
        found: dict[str, set[float]] = {}
        for key, value in self.scalars.items():
            if "param_groups" in key:
                path = key.split(".")
                name = ".".join(path[-2:]) if path[-1].isdecimal() else path[-1]
                found.setdefault(name, set()).add(value)
        return found

    def steps_since(self, earlier: State) -> int | None:
        """Going by the folders' names."""
        now, then = self.step.number, earlier.step.number
        if now is None or then is None or self.step.counts_epochs or now <= then:
            return None
        return now - then

    def has_new_optimizer(self, earlier: State) -> bool:
        """Whether the optimizer as a whole was reset, or made anew, after the earlier step."""
        if not earlier.slot_keys:
            return False
        if not self.slot_keys:
            return any("param_groups" in key for key in self.measures.keys)
        now, then = self._highest_count, earlier._highest_count
        if now is None or not then:
            return False
        counted_as_folders_do = earlier.step.number is not None and then == earlier.step.number
        return now < then or (
            counted_as_folders_do and then < now <= (self.steps_since(earlier) or 0)
        )

    @cached_property
    def _highest_count(self) -> float | None:
        """Megatron and Apex count for each group, and not for each parameter."""
        return max(self.counters.values() or self.settings("step"), default=None)

    def steps_taken(self, earlier: State, key: str) -> float | None:
        """By the optimizer of a weight or moment, or None if nothing tells."""
        now, then = self.count_of(key), earlier.count_of(key)
        if now is None and self.counters and earlier.counters:
            now, then = max(self.counters.values()), max(earlier.counters.values())
        if now is not None and then is not None and now >= then:
            return now - then
        passed = self.steps_since(earlier)
        return passed if passed is not None and passed >= _FEW_STEPS else None


class Earlier(NamedTuple):
    """A tensor as an earlier step had it."""

    state: State
    tensor: TensorMeasures
    whole: ShardMeasures


class Past:
    """The same checkpoint in earlier steps, newest first.

    A rule that could be surer with a still older step notes the key in `wanted`.
    """

    def __init__(self, states: Sequence[State]) -> None:
        self.states = states
        self.wanted: set[str] = set()

    def of(self, key: str, tensor: TensorMeasures) -> list[Earlier]:
        """The steps in which this tensor could be read, had this shape, and was finite."""
        found = []
        for state in self.states:
            old = state.tensor_like(key)
            if old is not None and old.shape == tensor.shape and old.whole and old.whole.is_finite:
                found.append(Earlier(state, old, old.whole))
        if not found:
            self.wanted.add(key)
        return found

    def last(self, key: str, tensor: TensorMeasures) -> Earlier | None:
        return next(iter(self.of(key, tensor)), None)


def adapters_restarted(state: State, past: Past) -> bool:
    """When adapters are merged into the model, one of each pair goes back to zero."""
    adapters = fallen = 0
    for key, tensor, whole in state.measured(Kind.WEIGHT):
        if is_adapter(key):
            adapters += 1
            before = past.last(key, tensor)
            if whole.is_zero or (before is not None and 10 * whole.norm < before.whole.norm):
                fallen += 1
    return adapters > 0 and 3 * fallen >= adapters


def is_same(now: ShardMeasures, before: ShardMeasures) -> bool:
    """Whether one box holds the same values in two steps, as far as its measures can tell."""
    if now.crc is not None and before.crc is not None:
        return now.crc == before.crc
    if (now.min, now.max_abs) != (before.min, before.max_abs):
        return False
    return math.isclose(now.norm, before.norm, rel_tol=_NORM_TOLERANCE)
