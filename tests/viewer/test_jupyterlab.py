"""The widgets in a real JupyterLab and Jupyter Notebook, checked in the page and the kernel."""

import math
from importlib.util import find_spec
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect

import dcp_inspect as di
from dcp_inspect.wording import printable
from tests.viewer.browser import enter, new_page, notebook, point_at, until
from tests.viewer.cases import (
    HOSTILE_FILE,
    HOSTILE_KEYS,
    KEY,
    LAYER_9,
    MARKUP,
    cell_of,
    hostile,
    layers,
    require,
    tall_run,
)
from tests.viewer.drawn import ERROR_FILL, badge, cut_off, shards_filled

pytestmark = pytest.mark.browser

BOTH = "viewer, playground = di.sample().explore(), di.playground(); display(viewer, playground)"
HOLD_RUNS = """
import os, time
from dcp_inspect.live.trips import matrix

def wait_at_gate():
    while os.path.exists({gate!r}):
        time.sleep(0.05)

def held_run(*arguments):
    if os.path.exists({gate!r}):
        di.launch(wait_at_gate, 1)
    return real_run(*arguments)

real_run, matrix.run_trips = matrix.run_trips, held_run
"""


@pytest.fixture(scope="module")
def server(browser, tmp_path_factory):
    with notebook(new_page(browser), tmp_path_factory.mktemp("jupyter")) as opened:
        yield opened


@pytest.fixture
def lab(server):
    server.page.errors.clear()
    # A reload would start every earlier test's widget again.
    server.python(after="import dcp_inspect as di, ipywidgets; ipywidgets.Widget.close_all()")
    yield server
    # Jupyter Notebook has errors of its own as it starts. A widget's code is loaded from a blob.
    assert [e for e in server.page.errors if "blob:" in e or "/static/notebook/" not in e] == []
    fetched = (urlsplit(url) for url in server.page.requests if url.startswith("http"))
    assert {url.hostname for url in fetched} == {"127.0.0.1"}


@pytest.fixture
def gate(lab, tmp_path):
    """The playground's run waits on a real rank while this file exists, so no test races it."""
    lab.python(after=HOLD_RUNS.format(gate=str(tmp_path / "gate")))
    yield tmp_path / "gate"
    (tmp_path / "gate").unlink(missing_ok=True)
    lab.python(after="if 'real_run' in globals(): matrix.run_trips = real_run")  # or it restarted


def press_shortcuts(lab):
    """Each of them changes the cells, if the notebook gets it."""
    before = lab.cells()
    for key in "bamddx":
        lab.page.keyboard.press(key)
    assert lab.cells() == before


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


def test_the_playground_draws_traffic_and_runs_it(lab, gate):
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

    enter(cell.get_by_label("Load mesh"), "three")
    expect(cell.get_by_role("status")).to_contain_text("was not applied")
    expect(cell.locator(".dv-outcome")).to_be_empty()

    gate.touch()
    cell.get_by_label("Run this round trip").click()
    expect(cell.get_by_role("status")).to_contain_text("Launching ranks")
    lab.kernel("interrupt")
    expect(cell.get_by_role("status")).to_contain_text("interrupted")
    expect(cell.get_by_label("Run this round trip")).to_be_enabled()
    expect(cell.locator(".dv-outcome")).to_be_empty()
    assert lab.python("playground.report") is None


def test_no_key_pressed_in_a_widget_is_a_command_to_the_notebook(lab):
    cell = lab.run_cell(f"viewer = di.sample().explore({KEY!r}, search='model'); viewer")
    cell.get_by_role("treeitem", name="norm.weight").last.click()
    press_shortcuts(lab)
    for part in ('[data-shard="2"]', ".dv-card dt", ".dv-masthead b"):
        point_at(cell.locator(part).first)
        press_shortcuts(lab)

    cell.get_by_label("Read values").press("Enter")
    expect(cell.get_by_label("Heat map of the values")).to_be_visible()
    expect(cell.get_by_label("Read values")).to_be_focused()
    point_at(cell.locator('[data-rank="3"]'))
    cell.locator(".dv-link").first.press("Enter")
    expect(cell.locator(".dv-card")).to_have_count(2)
    expect(cell.locator(".dv-link").first).to_be_focused()
    lab.python(after="viewer.rank = None")  # takes the focused link away
    expect(cell.locator(".dv-link")).to_have_count(0)
    press_shortcuts(lab)

    menu = cell.get_by_label("Colour by")
    menu.press("ArrowDown")
    until(lambda: lab.python("viewer.color"), 0)
    expect(menu).to_be_focused()
    press_shortcuts(lab)

    cell = lab.run_cell("di.playground()")
    cell.get_by_label("Load placement 0").press("ArrowDown")
    expect(cell.locator(".dv-column").last).to_contain_text("splits dim 1")
    press_shortcuts(lab)
    point_at(cell.get_by_label("Load: mesh").locator('[data-rank="1"]'))
    press_shortcuts(lab)


def test_a_refused_mesh_is_taken_back_and_its_reason_stays_until_the_mesh_is_set(lab):
    cell = lab.run_cell(f"viewer = di.sample(mesh='dp=4,tp=2').explore({KEY!r}); viewer")
    cell.get_by_label("Your mesh").fill("dp=3")
    point_at(cell.locator('[data-shard="2"]'))
    until(lambda: lab.python("viewer.shard"), 2)
    expect(cell.get_by_label("Your mesh")).to_have_value("dp=4,tp=2")
    expect(cell.get_by_role("status")).to_contain_text("'dp=3' was not applied")
    lab.python(after="viewer.mesh = 'dp=4,tp=2'")
    expect(cell.get_by_role("status")).to_be_empty()


def test_typing_survives_the_redraw_that_another_box_causes(lab):
    cell = lab.run_cell("playground = di.playground((8, 6), 2, 2); playground")
    cell.get_by_label("Save mesh").fill("dp=3")
    cell.get_by_label("Load mesh").click(click_count=3)
    lab.page.keyboard.type("d")
    expect(cell.get_by_label("Save: mesh").locator("[data-rank]")).to_have_count(3)
    lab.page.keyboard.type("p=4\n")
    until(lambda: lab.python("[playground.save_mesh, playground.load_mesh]"), ["dp=3", "dp=4"])


def test_the_playground_does_not_run_in_place_of_a_refused_mesh(lab):
    cell = lab.run_cell("playground = di.playground((8, 6), 2, 2); playground")
    cell.get_by_label("Load mesh").fill("dp=64,tp=8")
    cell.get_by_label("Run this round trip").click(delay=300)
    expect(cell.get_by_role("status")).to_contain_text("at most 256 ranks")
    expect(cell.get_by_label("Run this round trip")).to_be_enabled()
    expect(cell.get_by_label("Load mesh")).to_have_value("2")
    assert lab.python("playground.report") is None
    expect(cell.locator(".dv-outcome")).to_be_empty()


def test_changes_made_during_a_run_all_apply(lab, gate):
    gate.touch()
    cell = lab.run_cell("playground = di.playground((8, 6), (1, 2), 1); playground")
    cell.get_by_label("Run this round trip").click()
    expect(cell.get_by_role("status")).to_contain_text("Launching ranks")
    cell.get_by_label("Save placement 0").select_option("Replicate()")
    cell.get_by_label("Save placement 1").select_option("Shard(0)")
    gate.unlink()
    expect(cell.get_by_label("Run this round trip")).to_be_enabled()
    state = lab.python("[playground.save_placements, playground.report]")
    assert state == [["Replicate()", "Shard(0)"], None]
    expect(cell.get_by_label("Save placement 0")).to_have_value("Replicate()")
    expect(cell.locator(".dv-outcome")).to_be_empty()


def test_a_scan_leads_to_the_one_changed_value(lab, tmp_path):
    good, changed = layers(tmp_path / "good"), layers(tmp_path / "changed", math.nan)
    source = (
        f"viewer = di.open({str(changed)!r}).explore(against={str(good)!r}, scan=False); viewer"
    )
    cell = lab.run_cell(source)
    expect(cell.locator(".dv-against")).to_contain_text("good")
    expect(cell.get_by_role("button", name="35 keys not yet compared")).to_have_class(
        "dv-badge dv-info"
    )
    lab.python(after="di.viewer.content._SCAN_STEP_BYTES = 1000, 1000")
    cell.get_by_role("button", name="Scan all keys").click()
    expect(cell.locator(".dv-title")).to_have_attribute("data-key", LAYER_9)
    expect(cell.get_by_label("Shards")).to_contain_text("NaN against a number")
    press_shortcuts(lab)
    cell.get_by_label("Only marked keys").click()
    expect(cell.get_by_role("treeitem")).to_have_count(1)
    until(lambda: lab.python("[viewer.key, viewer.only_marked]"), [LAYER_9, True])


def test_a_scan_marks_the_shard_with_a_flipped_bit(lab, tmp_path):
    flipped = di.testing.flip_bit(di.sample().path, tmp_path / "flipped", KEY, shard=5)
    cell = lab.run_cell(f"di.open({str(flipped)!r}).explore()")
    cell.get_by_role("button", name="Scan all keys").click()
    expect(badge(cell)).to_have_text("1 error ▾")
    expect(cell.get_by_label("Colour by")).to_have_value("findings")
    assert shards_filled(cell, ERROR_FILL) == [5]
    expect(cell.get_by_role("treeitem", selected=True).locator(".dv-mark")).to_have_text("!")
    point_at(cell.locator('[data-shard="5"]'))
    expect(cell.locator(".dv-card .dv-error")).to_contain_text("checksum-mismatch")


@pytest.mark.parametrize("code", ["checksum-mismatch", "file-missing", "nan-values"])
def test_what_reading_a_shard_meets_reaches_the_badge_and_the_card(lab, tmp_path, code):
    folder = layers(tmp_path / "saved", math.nan if code == "nan-values" else None)
    if code == "checksum-mismatch":
        folder = di.testing.flip_bit(folder, tmp_path / "flipped", LAYER_9, shard=2)
    cell = lab.run_cell(f"di.open({str(folder)!r}).explore({LAYER_9!r}, shard=2)")
    expect(badge(cell)).to_have_class("dv-badge dv-good")
    if code == "file-missing":
        (folder / "__2_0.distcp").unlink()
    cell.get_by_label("Read values").click()
    expect(badge(cell)).to_have_class("dv-badge dv-error")
    expect(cell.locator('[data-name="shard"] .dv-error')).to_contain_text(code)
    expect(cell.locator('[data-name="values"]')).to_be_visible()


def test_the_playground_says_that_a_placement_gave_way_and_brings_it_back(lab):
    cell = lab.run_cell("di.playground((8, 6), 2, 2, load_placements='Shard(1)')")
    enter(cell.get_by_label("Shape"), "8")
    expect(cell.locator(".dv-cautions")).to_contain_text("Shard(1)")
    enter(cell.get_by_label("Shape"), "8, 6")
    expect(cell.get_by_label("Load placement 0")).to_have_value("Shard(1)")
    expect(cell.locator(".dv-cautions")).to_be_empty()


@pytest.mark.parametrize("width", [700, 900])
def test_both_widgets_fit_beside_the_file_browser(lab, width):
    with lab.narrowed(width):
        cell = lab.run_cell(BOTH)
        expect(cell.locator(".dv-trip")).not_to_have_attribute("data-layout", "wide")
        until(lambda: [cut_off(widget) for widget in cell.locator(".dv").all()], [[], []])
        assert cell.locator(".dv-traffic .dv-guides").bounding_box()["width"] > 200
        assert cell.get_by_label("Shards", exact=True).bounding_box()["width"] > 140


def test_a_click_on_a_history_brings_its_answer_into_view(lab, tmp_path):
    history = tall_run(tmp_path)
    cell = lab.run_cell(f"(w := di.history({str(tmp_path)!r}).explore())")
    caption = cell.locator(".dv-history .dv-caption")
    expect(cell.locator(".dv-history .dv-notice")).to_contain_text("FIRST ANOMALY at step 50")
    expect(caption).to_contain_text("on rank 1")
    cell.locator(cell_of(history, 20, "model.layers.0.a")).click()
    until(lambda: lab.python("[w.step, w.viewer.key]"), [20, "model.layers.0.a"])
    expect(cell.get_by_label("Shards")).to_be_in_viewport()
    expect(badge(cell)).to_have_class("dv-badge dv-good")
    lab.page.mouse.move(0, 0)
    lab.python(after="w.viewer.key = 'model.layers.7.b'")
    expect(caption).to_contain_text("step 20: model.layers.7.b")
    cell.locator(".dv-step.dv-faulty").first.click()
    expect(cell.locator(".dv-problem")).to_contain_text(".metadata")
    assert lab.python("[w.step, w.viewer]") == [30, None]


def use_both(lab, cell):
    point_at(cell.locator('.dv-explorer [data-rank="2"]'))
    press_shortcuts(lab)
    enter(cell.get_by_label("Load mesh"), "dp=2")
    expect(cell.get_by_label("Load: mesh").locator("[data-rank]")).to_have_count(2)
    assert lab.python("[viewer.rank, playground.load_mesh]") == [2, "dp=2"]


def test_both_widgets_work_after_a_reload(lab):
    cell = lab.run_cell(BOTH)
    point_at(cell.locator('.dv-explorer [data-rank="5"]'))
    until(lambda: lab.python("viewer.rank"), 5)
    expect(cell.get_by_label("Load mesh")).to_be_visible()
    lab.reload()
    expect(cell.locator(".dv-card-title")).to_have_text("Rank 5")
    use_both(lab, cell)


def test_after_a_restart_both_widgets_say_to_run_the_cell_again(lab, gate):
    gate.touch()
    cell = lab.run_cell(BOTH)
    cell.get_by_label("Run this round trip").click()
    expect(cell.get_by_role("status").last).to_contain_text("Launching ranks")
    lab.kernel("restart")
    expect(cell.get_by_label("Run this round trip")).to_be_enabled()
    lab.wait_for_kernel()
    cell.get_by_label("Colour by").select_option(label="NaN and ∞")
    enter(cell.get_by_label("Load mesh"), "dp=2")
    expect(cell.get_by_role("status")).to_contain_text(["Run the cell again"] * 2)
    expect(cell.get_by_label("Colour by")).to_have_value("rank")
    expect(cell.get_by_label("Load mesh")).to_have_value("dp=3")


def test_a_widget_whose_answers_are_dropped_says_so(lab):
    cell = lab.run_cell("playground = di.playground(); playground")
    lab.python(after="playground.send = lambda answer: None")
    enter(cell.get_by_label("Load mesh"), "dp=2")
    expect(cell.get_by_role("status")).to_contain_text("no longer hears from its kernel")


def test_both_widgets_work_in_jupyter_notebook(lab):
    require(find_spec("notebook"), "Jupyter Notebook 7 (pip install notebook)")
    lab.run_cell("")
    lab.save()
    lab.open("notebooks/viewer.ipynb")
    assert lab.page.evaluate("jupyterapp.name") == "Jupyter Notebook"
    use_both(lab, lab.run_cell(BOTH))
