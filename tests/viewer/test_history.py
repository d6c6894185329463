"""A history's heat map in a page. test_jupyterlab.py clicks on it as a widget."""

import pytest
import torch
from playwright.sync_api import expect

import dcp_inspect as di
from tests.runs.test_history import MOMENT, run_of, spike
from tests.viewer.cases import cell_of, sent, tall_run
from tests.viewer.drawn import ERROR_FILL, badge, cut_off


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    run_of(folder := tmp_path_factory.mktemp("run"), spike)
    return folder


@pytest.fixture(scope="module")
def tall(tmp_path_factory):
    history = tall_run(folder := tmp_path_factory.mktemp("tall"))
    return history, history.to_html(folder / "history.html").as_uri()


def test_the_widget_opens_on_the_first_anomaly(run):
    widget = di.history(run).explore()
    assert (widget.step, widget.viewer.key, widget.viewer.color) == (40, MOMENT, "diff")
    widget.select(20, "model.layers.0.w")
    assert (widget.step, widget.children[1].key) == (20, "model.layers.0.w")
    assert "<img" in widget._repr_mimebundle_()["text/html"]
    with pytest.raises(di.CheckpointError, match="Did you mean"):
        widget.select(20, "model.layers.0.v")


def test_a_mask_is_not_drawn_as_a_fault(tmp_path):
    def add_mask(step, state):
        state["model"]["layers.0.causal"] = torch.full((8, 8), -torch.inf).triu(1)

    widget = run_of(tmp_path, add_mask, steps=(10, 20)).explore()
    for panel in sent(widget.children[0], "_map")["panels"]:
        assert ERROR_FILL.lower() not in [cell["color"] for line in panel["cells"] for cell in line]


@pytest.mark.browser
def test_a_cell_of_the_page(run, page, tmp_path):
    history = di.history(run)
    page.goto(history.to_html(tmp_path / "history.html").as_uri())
    below = page.locator("#viewer > section")
    expect(below).to_contain_text("step-40")
    expect(below).to_contain_text(MOMENT)
    expect(below.locator(".dv-tally")).to_contain_text("more are left out")
    caption = page.locator(".dv-history .dv-caption")
    page.hover(cell_of(history, 20, "model.layers.3.w"))
    expect(caption).to_contain_text("step 20: model.layers.3.w")
    page.mouse.move(0, 0)
    expect(caption).to_contain_text(f"step 40: {MOMENT}: grew")
    page.click(cell_of(history, 20, "model.layers.3.w"))
    assert len(page.requests) == 1
    for _ in ("clicked", "from the address"):
        expect(below).to_contain_text("step-20")
        expect(below.locator(".dv-title")).to_have_attribute("data-key", "model.layers.3.w")
        page.reload()


@pytest.mark.browser
def test_each_listed_anomaly_opens_and_the_caption_and_address_follow_the_key(tall, page):
    history, address = tall
    page.goto(address)
    title, caption = page.locator(".dv-title"), page.locator(".dv-history .dv-caption")
    for step, key in history.anomalies[["step", "key"]].values:
        page.locator(".dv-oddities").get_by_text(f"step {step}: {key}:").click()
        expect(title).to_have_attribute("data-key", key)
    page.locator(".dv-oddities").get_by_text("step 50: model.layers.2.b").click()
    page.get_by_label("Search keys").fill("model.layers.2.a")
    page.keyboard.press("Enter")
    for _ in ("chosen", "from the address"):
        expect(caption).to_contain_text("step 50: model.layers.2.a")
        expect(title).to_have_attribute("data-key", "model.layers.2.a")
        page.reload()


@pytest.mark.browser
def test_ordinary_unsound_and_unfinished_steps_look_as_they_are(tall, page):
    history, address = tall
    page.set_viewport_size({"width": 1300, "height": 600})
    page.goto(address)
    page.click(cell_of(history, 20, "model.layers.0.a"))
    expect(page.get_by_label("Shards")).to_be_in_viewport()
    expect(badge(page)).to_have_class("dv-badge dv-good")
    expect(page.locator(".dv-findings, .dv-mark")).to_have_text([""])
    fill = page.get_by_label("Shards").locator(".dv-solid").get_attribute("fill")
    red, _, blue = bytes.fromhex(fill[1:])
    assert blue > red

    page.click(cell_of(history, 70, "model.layers.1.a"))  # the step before has the same NaN
    expect(page.get_by_label("Shards")).to_contain_text("1 NaN")
    expect(badge(page)).to_have_class("dv-badge dv-error")

    unfinished = page.locator(".dv-step").nth(2).get_attribute("data-row")
    cell = page.locator(f'[data-row="{unfinished}"]:not(.dv-step)').first
    expect(cell).to_have_attribute("fill", ERROR_FILL.lower())
    cell.click()
    expect(page.locator(".dv-problem .dv-error")).to_be_in_viewport()
    expect(page.locator(".dv-explorer")).to_have_count(0)


@pytest.mark.browser
def test_the_maps_labels_keep_their_size_on_a_phone(tall, page):
    page.set_viewport_size({"width": 390, "height": 800})
    page.goto(tall[1])
    labels = page.locator(".dv-history svg text")
    heights = labels.evaluate_all("all => all.map((one) => one.getBoundingClientRect().height)")
    assert min(heights) >= 10
    assert [cut_off(widget) for widget in page.locator(".dv").all()] == [[], []]
