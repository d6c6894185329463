"""What `help()` and `typing.get_type_hints` give for everything public.

That the annotations import nothing is tested in reading/test_safety.py.
"""

import inspect
import re
import typing

import pytest

import dcp_inspect as di

CONSTRUCTED_BY_USERS = (di.RenamingPlanner, di.SealingWriter)


def ours(owner):
    return owner.__module__.startswith("dcp_inspect")


def members(cls):
    """Its methods and properties as functions, apart from those that are another library's."""
    for name in dir(cls):
        owners = [owner for owner in cls.__mro__ if name in vars(owner)]
        if name.startswith("_") or not owners or not ours(owners[0]):
            continue
        member = vars(owners[0])[name]
        for wrapped in ("fget", "func", "__func__"):
            member = getattr(member, wrapped, member)
        if inspect.isfunction(member):
            yield name, member, not ours(owners[-1])


def public():
    for module in (di, di.testing, di.scenarios):
        for name in module.__all__:
            value = getattr(module, name)
            yield name, value, False
            if inspect.isclass(value):
                for member, function, overrides in members(value):
                    yield f"{name}.{member}", function, overrides


PUBLIC = list(public())
everything = pytest.mark.parametrize(
    ("name", "value", "overrides"), PUBLIC, ids=[name for name, *_ in PUBLIC]
)


def explained_arguments(text):
    """The names that head an entry of `Args:`, and those that a sentence has in backticks."""
    listed = set()
    for heading in re.findall(r"^    ([\w*, ]+): \S", text.partition("\nArgs:")[2], re.MULTILINE):
        listed.update(re.findall(r"\w+", heading))
    # What is indented is an example, or the entry of another argument.
    sentences = re.sub(r"^( |>>>).*", "", text, flags=re.MULTILINE)
    return listed, set(re.findall(r"`(\w+)(?:=[^`]*)?`", sentences))


def test_a_word_or_an_example_explains_no_argument():
    text = "Read the keys at a path.\n\n    read(key, raw=True)\n\n"
    assert explained_arguments(text + "`deep=True` is slow.") == (set(), {"deep"})
    assert explained_arguments(text + "Args:\n    a, b: As `rank`.") == ({"a", "b"}, set())


@everything
def test_the_docstring_names_each_argument_and_shows_a_call(name, value, overrides):
    text = value.__doc__ if inspect.isclass(value) else inspect.getdoc(value)
    assert text
    if overrides or (inspect.isclass(value) and value not in CONSTRUCTED_BY_USERS):
        return
    arguments = [one for one in inspect.signature(value).parameters if one != "self"]
    listed, in_sentences = explained_arguments(inspect.cleandoc(text))
    assert [one for one in arguments if one not in listed | in_sentences] == []
    assert listed - set(arguments) == set(), "`Args:` lists what it does not take"
    assert not arguments or re.search(rf"\b{value.__name__}\(", text)


@everything
def test_the_type_hints_resolve(name, value, overrides):
    hints = typing.get_type_hints(value)
    assert "ForwardRef" not in repr(hints)
    assert inspect.isclass(value) or "return" in hints


def test_a_deferred_hint_is_the_real_class():
    from matplotlib.axes import Axes
    from pandas import DataFrame

    hints = typing.get_type_hints(di.Checkpoint.plot)
    assert (hints["ax"], hints["stats"]) == (Axes | None, DataFrame | None)
    assert typing.get_type_hints(di.diff)["return"] is di.Diff
