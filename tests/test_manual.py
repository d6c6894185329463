"""The code of the README and the guides runs, and the manual and notebooks hold together."""

import inspect
import json
import re
from itertools import pairwise
from pathlib import Path

import pytest

import dcp_inspect as di
from tests import guides

ROOT = Path(__file__).parents[1]
README = ROOT / "README.md"
PAGES = [README, *sorted((ROOT / "docs").rglob("*.md"))]
NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))


def run_readme():
    names = {}
    for code in re.findall(r"```python\n(.*?)```", README.read_text("utf-8"), re.DOTALL):
        exec(code, names)
    return names


@pytest.mark.filterwarnings("ignore:torch.distributed is:UserWarning")
def test_the_readme_code_runs_and_resumes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first = run_readme()
    assert isinstance(first["ckpt"], di.Checkpoint)
    assert first["found"].step is None

    second = run_readme()
    assert second["found"].step == first["step"]
    assert second["model"].weight.equal(first["model"].weight)


@pytest.mark.parametrize("guide", guides.GUIDES, ids=lambda guide: guide.stem)
def test_a_guide_runs_in_an_empty_folder_and_shows_what_its_code_gives(guide, tmp_path):
    text = guide.read_text("utf-8")
    assert "```text" in text
    assert guides.with_outputs(guide, tmp_path) == text, "renew it: python -m tests.guides"


@pytest.mark.parametrize("page", PAGES + NOTEBOOKS, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    text = page.read_text("utf-8")
    if page in NOTEBOOKS:
        cells = json.loads(text)["cells"]
        text = "".join("".join(cell["source"]) for cell in cells if cell["cell_type"] != "code")
    links = re.findall(r"\]\((?!https?:)([\w./-]+)(?:#([\w-]+))?\)", text)
    for target, anchor in links:
        assert (page.parent / target).exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", (page.parent / target).read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_the_readme_lists_every_page():
    text = README.read_text("utf-8")
    assert [page for page in PAGES[1:] if f"({page.relative_to(ROOT)})" not in text] == []


def names_in_code(text):
    """The whole names in code blocks and `spans`, with each ending of a dotted one."""
    names = set()
    for code in re.findall(r"```(?:python|sh)\n(.*?)```", text, re.DOTALL):
        names.update(dotted_names(re.sub(r"#.*", "", code)))
    prose = re.sub(r"```.*?```", "", text, flags=re.DOTALL)
    for span in re.findall(r"`([^`]+)`", prose):
        names.update(dotted_names(span))
        if re.fullmatch(r"\w+(\(.*\))?", span, re.DOTALL):  # a name by itself
            names.add("`" + span.partition("(")[0])
    return names


def dotted_names(code):
    for dotted in re.findall(r"[\w.]*\.\w+", code):
        parts = dotted.split(".")
        for owner, name in pairwise(parts):
            yield from (f"{owner}.{name}", f".{name}")


def test_a_word_or_a_longer_name_is_no_mention():
    text = "Open a Checkpoint, or `di.CheckpointError`.\n```text\ndi.open\n```\n`di.scan_all`"
    assert names_in_code(text) == {
        "di.CheckpointError",
        ".CheckpointError",
        "di.scan_all",
        ".scan_all",
    }


def test_every_public_name_exists_and_is_in_the_manual():
    shown = names_in_code("\n".join(page.read_text("utf-8") for page in PAGES))
    ways_to_write = {}
    for name in di.__all__:
        is_class = inspect.isclass(getattr(di, name))
        # `open` or `diff` alone may be another library's, or a command.
        ways_to_write[name] = {f"di.{name}", f"`{name}"} if is_class else {f"di.{name}"}
    for name in di.scenarios.__all__:
        ways_to_write[f"scenarios.{name}"] = {f"scenarios.{name}"}
    for name in di.testing.__all__:
        ways_to_write[f"testing.{name}"] = {f"testing.{name}", f"`{name}"}
    for name in vars(di.Checkpoint):
        if not name.startswith("_"):
            ways_to_write[f"Checkpoint.{name}"] = {f".{name}", f"`{name}"}
    absent = [name for name, ways in ways_to_write.items() if not ways & shown]
    assert not absent, f"the manual does not show {absent}"


@pytest.mark.parametrize("notebook", NOTEBOOKS, ids=lambda notebook: notebook.name)
def test_a_notebook_has_outputs_and_no_local_path(notebook):
    text = notebook.read_text("utf-8")
    cells = [cell for cell in json.loads(text)["cells"] if cell["cell_type"] == "code"]
    assert all(cell["execution_count"] for cell in cells)
    assert any(cell["outputs"] for cell in cells)
    assert not re.findall(r"(?<![\w.+/])/(?:tmp|home|root|work|usr)/\w+", text)


@pytest.mark.parametrize("notebook", NOTEBOOKS, ids=lambda notebook: notebook.name)
def test_no_notebook_deletes_the_files_under_a_widget(notebook):
    code = "".join("".join(cell["source"]) for cell in json.loads(notebook.read_bytes())["cells"])
    assert not re.search(r"\.explore\(.*(\.cleanup\(|rmtree\()", code, re.DOTALL)
