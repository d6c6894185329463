"""The `keys` that `scan` and `history` follow, and those that `exclude` keeps out of a verdict."""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Callable, Iterable

from dcp_inspect import mention
from dcp_inspect.compare.survey import tensor_keys
from dcp_inspect.errors import MissingKeyError, UsageError
from dcp_inspect.formats.index import Index
from dcp_inspect.keys.selecting import Keys


def _patterns(keys: Keys) -> list[Keys]:
    if isinstance(keys, Iterable) and not isinstance(keys, str):
        return list(keys)
    return [keys]


class Followed:
    """A step's model and its optimizer may each hold only some of the keys.

    So a pattern is a mistake only if it has matched in no checkpoint of the run.
    """

    def __init__(self, keys: Keys) -> None:
        self._patterns = _patterns(keys) or [[]]  # an empty list raises when it is selected by
        self._misses: dict[int, MissingKeyError] = {}
        self._matched: set[int] = set()

    def select(self, index: Index) -> list[str]:
        chosen: set[str] = set()
        for at, pattern in enumerate(self._patterns):
            try:
                chosen.update(tensor_keys(index, pattern))
                self._matched.add(at)
            except MissingKeyError as error:
                self._misses[at] = error
        return [key for key in tensor_keys(index, None) if key in chosen]

    def require_matches(self) -> None:
        for at, error in self._misses.items():
            if at not in self._matched:
                raise error


def exclusion(exclude: Keys) -> Callable[[str], bool] | None:
    """A test for keys. It need not match any, since only some steps may have such a key.

    A key also stands for what lies below it, as the numbers inside an object do.
    """
    if exclude is None:
        return None
    rules: list[re.Pattern[str]] = []
    for pattern in _patterns(exclude):
        if isinstance(pattern, re.Pattern):
            rules.append(pattern)
        elif isinstance(pattern, str):
            rules.append(re.compile(rf"\A{re.escape(pattern)}($|[.:])"))
            rules.append(re.compile(rf"\A{fnmatch.translate(pattern)}"))
        else:
            raise UsageError(
                f"{mention.parameter('exclude')} takes globs and compiled regexes, not "
                f"{type(pattern).__name__}."
            )
    return lambda key: any(rule.search(key) for rule in rules)
