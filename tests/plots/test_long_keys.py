"""Long keys keep the part that tells them apart, and leave other columns where they are."""

import re

from hypothesis import given, settings
from hypothesis import strategies as st

from dcp_inspect.display.abbreviating import Abbreviator
from dcp_inspect.display.page import Page, Table
from tests.plots.scenery import imagined, label_faults, labels, pieces

KEYS = [
    f"{'wrapper.' * 20}{tower}.{'inner.' * 20}{name}.{'adapter.' * 20}weight"
    for tower in ("vision", "text")
    for name in ("q_proj", "k_proj")
]


@settings(max_examples=60)
@given(st.lists(st.tuples(*[st.sampled_from(["", "1", "12", "a", "ab"])] * 3), unique=True))
def test_names_that_differ_anywhere_stay_different(choices):
    names = [("x" * 90).join(["", *parts]) for parts in choices]
    shown = [Abbreviator(names)(name, 60) for name in names]
    assert len(set(shown)) == len(names) and all(len(text) <= 60 for text in shown)


def test_a_table_keeps_its_columns_in_place():
    page = Page("", parts=[Table("", ("key", "size"), [("w", 1), *((key, 2) for key in KEYS)])])
    lines = page.text().strip("\n").splitlines()
    assert lines[:4] == ["  key  size", "  w       1", f"  {KEYS[0]}", "          2"]
    cells = re.findall(r'<td title="(.*?)">(.*?)</td>', page.html())
    assert [whole for whole, _ in cells] == KEYS
    assert "vision" in cells[1][1] and "k_proj" in cells[1][1] and len(cells[1][1]) <= 80


def test_plots_tell_long_keys_apart():
    checkpoint = imagined({key: pieces((25,), ((0,), (25,), 0)) for key in KEYS}, 1)
    for kind in ("modules", "file"):
        figure = checkpoint.plot(kind=kind)
        names = {text.get_text() for text in labels(figure) if "…" in text.get_text()}
        assert len(names) == 4 and label_faults(figure) == []
    assert KEYS[3] in "".join(text.get_text() for text in labels(checkpoint.plot(KEYS[3])))
