"""Read the step from the names of a checkpoint's folders."""

from __future__ import annotations

import re
from collections.abc import Sequence

_NUMBER = r"([0-9]{1,18})(?![0-9])"
_WORD_START = r"(?<![a-z])"
# Most telling first, so that "epoch=1-step=100" is step 100.
_TELLING = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        rf"(?:steps?|iter(?:ation)?s?|updates?)[-_= ]?{_NUMBER}",
        rf"(?<![0-9]){_NUMBER}[-_ ]?(?:steps?|iters?)(?![a-z])",
        rf"{_WORD_START}ba{_NUMBER}(?![a-z])",
        rf"(?:checkpoint|ckpt|chkpt|snapshot)s?[-_=. ]?{_NUMBER}",
        rf"^{_NUMBER}(?:\.[a-z]+)?$",
        rf"{_WORD_START}(?:epoch|ep)[-_=]?{_NUMBER}",
    )
]
_LAST_NUMBER = re.compile(rf"(?<![0-9]){_NUMBER}(?:\.[a-z]+)?$")
# Accelerate numbers the models and optimizers of one step.
_PART = re.compile(
    r"(pytorch_model(_fsdp)?|optimizer)(_[0-9]{1,2})?|model|optim|weights|dcp|state|sharded"
)


def find_step(folders: Sequence[str]) -> tuple[int, int] | None:
    """The position of the folder that names a step, and that step. The innermost one wins."""
    named = [(at, name) for at, name in enumerate(folders) if not is_part(name)][::-1]
    for at, name in named:
        if (step := _told_step(name)) is not None:
            return at, step
    for at, name in named[:1]:
        if found := _LAST_NUMBER.search(name):
            return at, int(found[1])
    return None


def own_step(folders: Sequence[str]) -> int | None:
    """Of a folder that was given by itself, whose other ancestors may be called anything."""
    return _told_step(next((name for name in reversed(folders) if not is_part(name)), ""))


def _told_step(name: str) -> int | None:
    return next((int(found[1]) for rule in _TELLING if (found := rule.search(name))), None)


def is_part(name: str) -> bool:
    """Whether this names one of a step's checkpoints, and not the step."""
    return _PART.fullmatch(name) is not None


def scheme(name: str) -> str:
    """The same for the folders of a run's steps."""
    return re.sub(r"[0-9]+", "#", name)
