"""The step that a folder's name tells, and the names of the parts of one step."""

from __future__ import annotations

import re
from collections.abc import Sequence

_NUMBER = r"([0-9]{1,9}(?:\.[0-9]{1,3})?[km](?![a-z])|[0-9]{1,18}(?![0-9]))"
_FACTORS = {"k": 1_000, "m": 1_000_000}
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
_EPOCH = _TELLING[-1]
_LAST_NUMBER = re.compile(r"(?<![0-9])([0-9]{1,18})(?:\.[a-z]+)?$")
# Eight bare digits may be a step, so a date needs separators or a time.
_TIME = r"[-_ t]?(?:[-_:.]?[0-9]{2}){2,3}"
_DATE = rf"(?<![0-9])20\d\d(?:[-_.][01]\d[-_.][0-3]\d(?:{_TIME})?|\d{{4}}(?=\D){_TIME})"
# Numbers at the end of a name that are no step: a date and time, a metric, or a precision.
_NO_STEP = re.compile(
    rf"(?:{_DATE}|(?<![a-z0-9])[a-z_]{{0,20}}[-=]?[0-9]{{1,9}}\.[0-9]+|(?:fp|bf|int)(?:8|16|32))"
    r"(?:\.[a-z]+)?$",
    re.IGNORECASE,
)
# Accelerate numbers the models and optimizers of one step.
_NUMBERED_PART = re.compile(r"(pytorch_model(_fsdp)?|optimizer)(_[0-9]{1,2})?")
_PART = re.compile(rf"{_NUMBERED_PART.pattern}|model|optim|weights|dcp|state|sharded")


def find_step(folders: Sequence[str]) -> tuple[int, int] | None:
    """The position of the folder that names a step, and that step. The innermost one wins."""
    named = [(at, name) for at, name in enumerate(folders) if not is_part(name)][::-1]
    for at, name in named:
        step = told_step(name)
        if step is not None:
            # Hugging Face's trainer has DeepSpeed save into checkpoint-9/global_step9.
            is_repeated = (
                at and name.startswith("global_step") and told_step(folders[at - 1]) == step
            )
            return at - bool(is_repeated), step
    for at, name in named[:1]:
        found = _LAST_NUMBER.search(_NO_STEP.sub("", name).rstrip("-_ "))
        if found:
            return at, int(found[1])
    return None


def told_step(name: str) -> int | None:
    name = _NO_STEP.sub("", name) if re.search(_DATE + "$", name, re.IGNORECASE) else name
    for rule in _TELLING:
        found = rule.search(name)
        if found:
            return _number(found[1])
    return None


def _number(text: str) -> int:
    factor = _FACTORS.get(text[-1].lower())
    return round(float(text[:-1]) * factor) if factor else int(text)


def told_epoch(folders: Sequence[str]) -> int | None:
    found = _EPOCH.search("/".join(folders))
    return _number(found[1]) if found else None


def is_part(name: str) -> bool:
    """Whether this names one of a step's checkpoints, and not the step."""
    return _PART.fullmatch(name) is not None


def is_part_of(parent: str, name: str) -> bool:
    """Whether `parent` surely is one step's folder. Any folder may have a `model` in it."""
    is_numbered = name[-1:].isdecimal() and _NUMBERED_PART.fullmatch(name) is not None
    return is_numbered or (is_part(name) and told_step(parent) is not None)
