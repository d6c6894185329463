"""A click on a history's heat map opens that tensor, in a page and in JupyterLab."""

import pytest
from playwright.sync_api import expect

import dcp_inspect as di
from tests.runs.test_history import MOMENT, run_of, spike
from tests.viewer.browser import notebook, until


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    run_of(folder := tmp_path_factory.mktemp("run"), spike)
    return folder


def cell_of(history, step, key):
    (row,) = history.tensors.query("step == @step and key == @key").index
    return f'.dv-history [data-row="{row}"]'


def test_the_widget_opens_on_the_first_anomaly(run):
    widget = di.history(run).explore()
    assert (widget.step, widget.viewer.key, widget.viewer.color) == (40, MOMENT, "diff")
    widget.select(20, "model.layers.0.w")
    assert (widget.step, widget.children[1].key) == (20, "model.layers.0.w")
    assert "<img" in widget._repr_mimebundle_()["text/html"]
    with pytest.raises(di.CheckpointError, match="Did you mean"):
        widget.select(20, "model.layers.0.v")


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
def test_a_cell_in_jupyterlab(run, page, tmp_path):
    with notebook(page, tmp_path) as lab:
        output = lab.run_cell(
            f"import dcp_inspect as di; (w := di.history({str(run)!r}).explore())"
        )
        expect(output).to_contain_text(MOMENT)
        output.locator(cell_of(di.history(run), 20, "model.layers.3.w")).click()
        until(lambda: lab.python("[w.step, w.viewer.key]"), [20, "model.layers.3.w"])
        expect(output).to_contain_text("step-20")
    page.errors.clear()  # the page sees its server end
