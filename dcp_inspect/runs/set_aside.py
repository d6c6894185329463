"""Recognise the folders that a trainer has not finished, or a person has put out of the way."""

from __future__ import annotations

import re
from dataclasses import replace

from dcp_inspect.runs.places import Place

UNFINISHED = ("tmp", "temp", "partial", "incomplete", "unfinished", "inprogress", "staging")
_DISCARDED = ("bad", "broken", "corrupt", "corrupted", "failed", "old", "bak", "backup", "trash")
_WORDS = "|".join(UNFINISHED + _DISCARDED)
# Last in a name, but for the number of a process or of an attempt, or a file's extension.
_AT_THE_END = re.compile(
    rf"(?:[-_.]|(?<=[0-9]))({_WORDS})(?:[-_.][0-9a-f-]+|(?<!temp)[0-9]+)?(?:\.[a-z]+)?$", re.I
)
_AT_THE_START = re.compile(rf"_?({_WORDS})(?:[-_.]|$)", re.I)


def marked(places: list[Place]) -> list[Place]:
    """The same places, with `set_aside` filled in."""
    words = [_word_of_step(place) or _word_further_out(place) for place in places]
    if all(words):
        # Then the word is likely the run's own name, as in `old/step-9` or `bad_data_step_9`.
        words = [_word_of_step(place) for place in places]
    return [replace(place, set_aside=word) for place, word in zip(places, words, strict=True)]


def _word_of_step(place: Place) -> str | None:
    """As in `step-9.bad`, `tmp-step-9` or `step-9/optimizer.tmp`."""
    for name in (*place.save[-1:], *place.part):
        at_the_end, at_the_start = _AT_THE_END.search(name), _AT_THE_START.match(name)
        if at_the_end:
            return at_the_end[1].lower()
        if at_the_start and at_the_start[1].lower() in UNFINISHED:
            return at_the_start[1].lower()
    return None


def _word_further_out(place: Place) -> str | None:
    """As in `bad-step-9`, `trash/step-9` or `checkpoints.old/step-9`."""
    for name in place.save:
        found = _AT_THE_START.match(name) or _AT_THE_END.search(name)
        if found:
            return found[1].lower()
    return None
