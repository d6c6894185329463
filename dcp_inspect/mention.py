"""How a message names one of the package's own calls, arguments and attributes.

    f"Run {mention.call('check', deep=True)}, or pass {mention.option('salvage', True)}."

Every module that words a message calls this. A Python user reads `check(deep=True)` and
`salvage=True`. While a command runs, the command line supplies its own `Spelling`, so the same
message names commands and flags. A message is therefore built when it is needed, and never kept in
a module's constant.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager


class Spelling:
    """Python's way to write each kind of mention. A value of `...` is left for the user to fill."""

    def call(self, function: str, arguments: Sequence[str], options: Mapping[str, object]) -> str:
        keywords = [_keyword(name, value) for name, value in options.items()]
        return f"{function}({', '.join([*arguments, *keywords])})"

    def option(self, name: str, value: object, of: str | None) -> str:
        return _keyword(name, value)

    def parameter(self, name: str, of: str | None) -> str:
        return f"`{name}`"

    def given(self, name: str) -> str:
        return f"`{name}`"

    def attribute(self, name: str) -> str:
        return f"`.{name}`"


# One for the process, and not for each thread, since a command's workers word messages too.
_spelling = Spelling()


@contextmanager
def spelled_by(spelling: Spelling) -> Iterator[None]:
    global _spelling
    before = _spelling
    _spelling = spelling
    try:
        yield
    finally:
        _spelling = before


def call(function: str, *arguments: str, **options: object) -> str:
    """A call to make: `export(dest, format="dcp")`, or `dcp-inspect export --format dcp`."""
    return _spelling.call(function, arguments, options)


def option(name: str, value: object = ..., *, of: str | None = None) -> str:
    """An argument to pass: `salvage=True`, or `--salvage`.

    Where a message can come from a call that lacks the argument, `of` names one that has it.
    """
    return _spelling.option(name, value, of)


def parameter(name: str, *, of: str | None = None) -> str:
    """An argument by its name alone: `exclude`, or `--exclude`. `of` is as for `option`."""
    return _spelling.parameter(name, of)


def given(name: str) -> str:
    """An argument that is at fault. If several flags make it up, those that the user typed."""
    return _spelling.given(name)


def attribute(name: str) -> str:
    """Where a result has the rest of what it shows: `.findings`, or the output of `--json`."""
    return _spelling.attribute(name)


def _keyword(name: str, value: object) -> str:
    if value is ...:
        return f"{name}="
    if isinstance(value, str):
        return f'{name}="{value}"'
    return f"{name}={value}"
