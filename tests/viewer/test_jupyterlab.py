"""The widgets in a real JupyterLab, checked both in the page and in the kernel."""

from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect

import dcp_inspect as di
from dcp_inspect.wording import printable
from tests.viewer.browser import new_page, notebook, point_at, until
from tests.viewer.cases import HOSTILE_FILE, HOSTILE_KEYS, KEY, MARKUP, hostile

pytestmark = pytest.mark.browser


@pytest.fixture(scope="module")
def server(browser, tmp_path_factory):
    with notebook(new_page(browser), tmp_path_factory.mktemp("jupyter")) as opened:
        opened.python(after="import dcp_inspect as di")
        yield opened


@pytest.fixture
def lab(server):
    server.page.errors.clear()
    yield server
    assert server.page.errors == []
    fetched = (urlsplit(url) for url in server.page.requests if url.startswith("http"))
    assert {url.hostname for url in fetched} == {"127.0.0.1"}


def test_clicks_reach_python(lab):
    cell = lab.run_cell("viewer = di.sample().explore('model.norm.weight'); viewer")
    cell.get_by_label("Search keys").press_sequentially("model 1.attn")
    expect(cell.locator(".dv-tally")).to_have_text("4 of 73 keys")
    cell.get_by_role("treeitem", name="wo.weight").click()
    key = KEY.replace("0", "1")
    expect(cell.locator(".dv-title")).to_have_attribute("data-key", key)

    point_at(cell.locator('[data-rank="5"]'))
    expect(cell.locator(".dv-caption")).to_have_text("Rank 5 wrote [8:12, 8:16].")
    state = "[viewer.search, viewer.key, viewer.rank, viewer.shard]"
    until(lambda: lab.python(state), ["model 1.attn", key, 5, None])

    lab.page.keyboard.press("ArrowDown")  # the notebook must leave this key to the mesh
    until(lambda: lab.python("viewer.rank"), 7)

    point_at(cell.locator('[data-shard="2"]'))
    cell.get_by_label("Read values").press("Enter")
    expect(cell.get_by_label("Heat map of the values")).to_have_attribute("width", "8")
    values = di.sample()[key][4:8, 0:8]
    expect(cell.locator(".dv-values")).to_contain_text(f"max{values.max():.4g}")
    assert lab.python(state) == ["model 1.attn", key, None, 2]


def test_python_drives_the_page(lab):
    cell = lab.run_cell("viewer = di.sample().explore(); viewer")
    expect(cell.locator(".dv-title")).to_be_visible()
    lab.python(after="viewer.key = 'model.norm.weight'; viewer.rank = 2; viewer.color = 'nan'")
    expect(cell.get_by_role("treeitem", selected=True)).to_contain_text("norm.weight")
    expect(cell.locator(".dv-caption")).to_contain_text("Rank 2 presumably holds a replica")
    expect(cell.get_by_label("Shards").get_by_text("finite").first).to_be_visible()


def test_candidates_switch_and_a_mesh_can_be_typed(lab):
    cell = lab.run_cell(f"viewer = di.sample().explore({KEY!r}); viewer")
    cell.get_by_label("Candidate layout").select_option(index=1)
    expect(cell.locator(".dv-guides").first.locator(".dv-size")).to_have_text(["2", "2", "2"])
    assert lab.python("viewer.candidate") == 1
    for typed, shown in (("dp=3", "8 ranks saved"), ("dp=4, tp=2", "cut in 2 by tp")):
        cell.get_by_label("Your mesh").fill(typed)
        lab.page.keyboard.press("Enter")
        expect(cell).to_contain_text(shown)
    expect(cell.get_by_role("status")).to_be_empty()
    assert lab.python("[viewer.mesh, viewer.candidate]") == ["dp=4,tp=2", 0]


def test_a_checkpoints_text_stays_text(lab, tmp_path):
    cell = lab.run_cell(f"viewer = di.open({str(hostile(tmp_path))!r}).explore(); viewer")
    for key in [*HOSTILE_KEYS, "note"]:
        cell.get_by_label("Search keys").fill(printable(key))
        lab.page.keyboard.press("Enter")
        expect(cell.locator(".dv-title")).to_have_text(printable(key))
        assert lab.python("ascii(viewer.key)") == ascii(key)
    expect(cell.locator(".dv-value")).to_have_text(MARKUP)
    expect(cell.locator(".dv-main")).to_contain_text(HOSTILE_FILE)
    assert cell.locator("img, script, mjx-container").count() == 0
    assert lab.page.evaluate("window.ran") is None


def test_the_playground_draws_traffic_and_runs_it(lab):
    cell = lab.run_cell("playground = di.playground((8, 6), 2, 2); playground")
    cell.get_by_label("Load placement 0").select_option("Shard(1)")
    expect(cell.locator(".dv-traffic")).to_contain_text("need 192 B, and read 384 B in 4 reads")
    point_at(cell.get_by_label("Load: mesh").locator('[data-rank="1"]'))
    expect(cell.locator(".dv-caption")).to_contain_text("[0:8, 3:6], 96 B, and reads 192 B")
    expect(cell.locator(".dv-ribbon-lit")).to_have_count(2)

    cell.get_by_label("Run this round trip").click()
    expect(cell.locator(".dv-outcome")).to_contain_text("OK: round trip")
    saved = "playground.report.checkpoint.shards['sizes'].tolist()"
    assert lab.python(f"[playground.report.ok, {saved}]") == [True, [[4, 6], [4, 6]]]

    cell.get_by_label("Shape").fill("9, 6")
    lab.page.keyboard.press("Enter")
    expect(cell.locator(".dv-outcome")).to_be_empty()
    assert lab.python("[playground.shape, playground.report]") == [[9, 6], None]
