"""The exported page, opened from a file in Chromium."""

import math
import re

import pytest
import torch
from playwright.sync_api import expect

import dcp_inspect as di
from dcp_inspect.display.colors import rank_color
from dcp_inspect.wording import printable
from tests import corpus
from tests.viewer.browser import FIREFOX, enter, firefox, new_page, point_at, until
from tests.viewer.cases import (
    HOSTILE_FILE,
    HOSTILE_KEYS,
    KEY,
    LAYER_9,
    MARKUP,
    case,
    holed,
    hostile,
    layers,
    masked,
    require,
)
from tests.viewer.drawn import ERROR_FILL, badge, cut_off, reads_left_to_right, shards_filled

pytestmark = pytest.mark.browser

_COLLISIONS = """() => [...document.querySelectorAll("svg")].flatMap((figure) => {
  const frame = figure.getBoundingClientRect();
  const texts = [...figure.querySelectorAll("text:not(.dv-overlay text)")];
  const boxes = texts.map((text) => text.getBoundingClientRect());
  const meet = (a, b) => Math.min(a.right, b.right) - Math.max(a.left, b.left) > 1
    && Math.min(a.bottom, b.bottom) - Math.max(a.top, b.top) > 2;
  const sticksOut = (box) => box.left < frame.left - 3 || box.right > frame.right + 3;
  return texts
    .filter((_, at) => sticksOut(boxes[at]) || boxes.slice(0, at).some((b) => meet(b, boxes[at])))
    .map((text) => text.textContent);
})"""


@pytest.fixture
def show(page, tmp_path):
    def opened(checkpoint, **options):
        page.goto(checkpoint.to_html(tmp_path / "page.html", **options).as_uri())
        page.wait_for_selector(".dv-title")
        return page

    return opened


def lit(page, figure):
    labels = page.get_by_label(figure, exact=True).locator("[data-lit]")
    return sorted(int(label.get_attribute("data-lit")) for label in labels.all())


def choose(page, key):
    page.get_by_label("Search keys").fill(key)
    page.keyboard.press("Enter")
    expect(page.locator(".dv-title")).to_have_attribute("data-key", key)


def test_search_select_and_click_with_no_network(show):
    page = show(di.sample())
    expect(page.get_by_role("treeitem", name="layers.{0,1}").first).to_be_visible()
    page.get_by_label("Search keys").fill("MODEL *attn.wo")
    expect(page.locator(".dv-tally")).to_have_text("2 of 73 keys")
    page.get_by_label("Number 1 in the key").select_option("1")
    expect(page.locator(".dv-title")).to_have_attribute("data-key", KEY.replace("0", "1"))

    point_at(page.locator('[data-rank="5"]'))
    expect(page.locator(".dv-caption")).to_have_text("Rank 5 wrote [8:12, 8:16].")
    assert lit(page, "Shards") == [5]
    fill = page.get_by_label("Shards").locator(".dv-overlay .dv-solid").get_attribute("fill")
    assert fill == rank_color(5)

    point_at(page.locator('[data-shard="2"]'))
    shards = di.sample().shards
    row = shards[shards["key"] == KEY.replace("0", "1")].iloc[2]
    for fact in ("(4, 0)", "4×8, 128 B", row["file"], f"offset {row['file_offset']:,}"):
        expect(page.locator(".dv-card")).to_contain_text(fact)
    assert len(page.requests) == 1


def test_a_replica_is_told_from_a_writer(show):
    page = show(di.sample(), key="model.norm.weight")
    point_at(page.locator('[data-rank="2"]'), click=False)
    expect(page.locator(".dv-caption")).to_contain_text("replica of [4:8], which rank 3 wrote")
    assert lit(page, "Device mesh") == [2, 3]
    expect(page.get_by_label("Shards").locator(".dv-ring-replica")).to_have_count(1)
    point_at(page.locator('[data-rank="3"]'), click=False)
    expect(page.get_by_label("Shards").locator(".dv-ring-strong")).to_have_count(1)


def test_candidates_that_only_regroup_ranks_switch_without_a_warning(show):
    page = show(di.sample(), key=KEY)
    evidence = page.locator(".dv-evidence .dv-badge")
    expect(evidence).to_have_text(di.sample().layout(KEY).evidence)
    expect(evidence).to_have_class("dv-badge dv-info")
    page.get_by_label("Candidate layout").select_option(index=1)
    mesh, _ = di.sample().layout(KEY).candidates[1]
    expect(page.locator(".dv-guides").first.locator(".dv-size")).to_have_text(list(map(str, mesh)))


def test_hidden_dimensions_become_panels(show):
    page = show(case("megatron_0_16"), key="decoder.layers.mlp.linear_fc1.weight")
    expect(page.locator(".dv-frame")).to_have_count(1)
    page.get_by_label("Dimension down").select_option("dim 2")
    expect(page.locator(".dv-frame")).to_have_count(4)
    expect(page.get_by_label("Shards")).to_contain_text("[3:4, :, :]")


def test_a_chosen_rank_brings_its_panel_into_view(show, tmp_path):
    folder = di.testing.healthy(tmp_path / "stack", {"w": torch.zeros(30, 2, 3)}, ranks=30)
    page = show(di.open(folder))
    page.get_by_label("Dimension down").select_option("dim 1")
    expect(page.get_by_text("panels 1–12 of 30")).to_be_visible()
    point_at(page.locator('[data-rank="29"]'))
    expect(page.get_by_text("panels 25–30 of 30")).to_be_visible()
    assert lit(page, "Shards") == [29]


def test_damage_shows_as_holes(show, tmp_path):
    page = show(di.open(holed(tmp_path)), key=KEY)
    point_at(page.get_by_label("Shards").get_by_text("hole"), click=False)
    expect(page.locator(".dv-caption")).to_have_text("No shard covers [12:16, 0:8].")
    point_at(page.locator('[data-shard="3"]'))
    expect(page.locator(".dv-card")).to_contain_text("file-missing")
    expect(page.get_by_role("treeitem", selected=True).get_by_title("error")).to_be_visible()
    page.get_by_role("button", name="2 errors").click()
    expect(page.locator(".dv-report")).to_contain_text("chunk-gap")


def test_each_colouring_singles_out_its_shards(show, tmp_path):
    spoilt = di.testing.set_values(di.sample().path, tmp_path / "nan", KEY, math.nan, (5, 3))
    page = show(di.open(spoilt, mesh="dp=4,tp=2"), key=KEY, values=True, against=di.sample())
    groups = {"difference": [1, 7], "NaN and ∞": [1, 7], "tp": [4, 4], "dp": [2] * 4, "bytes": [8]}
    for name, sizes in (groups | {"findings": [1, 7], "rank": [1] * 8}).items():
        page.get_by_label("Colour by").select_option(label=name)
        paths = page.get_by_label("Shards").locator(".dv-solid").all()
        assert sorted(path.get_attribute("d").count("M") for path in paths) == sizes, name


def test_the_keyboard_reaches_keys_ranks_and_shards(show):
    page = show(di.sample(), key=KEY)
    page.get_by_label("Search keys").fill("model.layers.0")
    for key in ("ArrowDown", "End", "ArrowUp", "Enter"):
        page.keyboard.press(key)
    expect(page.locator(".dv-title")).to_have_attribute("data-key", "model.layers.0.up.weight")
    page.get_by_label("Device mesh").focus()
    for key in ("ArrowDown", "ArrowDown", "ArrowRight"):
        page.keyboard.press(key)
    expect(page.locator(".dv-card-title")).to_have_text("Rank 3")
    for key in ("Tab", "ArrowDown", "ArrowDown"):
        page.keyboard.press(key)
    expect(page.locator(".dv-card-title")).to_contain_text("Shard 1")
    page.keyboard.press("Escape")
    expect(page.locator(".dv-card")).to_have_count(0)


def test_a_checkpoints_text_stays_text(show, tmp_path):
    page = show(di.open(hostile(tmp_path / "<b onclick=x>")), values=True)
    for key in HOSTILE_KEYS:
        choose(page, printable(key))
        point_at(page.locator('[data-shard="0"]'))
        expect(page.locator(".dv-card")).to_contain_text(HOSTILE_FILE)
    choose(page, "note")
    expect(page.locator(".dv-value")).to_have_text(MARKUP)
    assert page.locator("img, [onclick]").count() == 0
    assert (page.locator("script").count(), page.evaluate("window.ran")) == (2, None)


def test_the_pages_policy_stops_other_scripts_and_requests(show):
    page = show(di.sample())
    blocked = page.evaluate(
        """async () => {
          const script = document.createElement("script");
          script.textContent = "window.ran = 1";
          document.body.append(script);
          return fetch("data:,reachable").then(() => false, () => true);
        }"""
    )
    assert (blocked, page.evaluate("window.ran")) == (True, None)


def test_summary_and_findings_need_no_script(browser, tmp_path):
    page = new_page(browser, java_script_enabled=False)
    page.goto(di.open(holed(tmp_path)).to_html(tmp_path / "page.html").as_uri())
    text = page.inner_text("body")
    page.close()
    assert all(words in text for words in ("60 tensors", "file-missing", "needs JavaScript"))


def test_the_page_follows_the_dark_theme(show):
    page = show(di.sample())
    for scheme, paper in (("light", "rgb(255, 255, 255)"), ("dark", "rgb(23, 25, 28)")):
        page.emulate_media(color_scheme=scheme)
        expect(page.locator(".dv")).to_have_css("background-color", paper)


@pytest.mark.parametrize("name", ["mesh_3d", "uneven_and_empty", "single_process_zoo", "torchrec"])
def test_odd_tensors_are_drawn_with_no_label_on_another(show, name):
    checkpoint = case(name)
    page = show(checkpoint)
    for key in checkpoint.tensors.drop_duplicates(["shape", "placements"])["key"]:
        choose(page, printable(key))
        assert page.evaluate(_COLLISIONS) == [], key


@pytest.mark.parametrize("mesh", [None, "pp=4,dp=128,tp=8"])
def test_thousands_of_ranks_fit_and_can_be_found(show, tmp_path, mesh):
    from benchmarks.large_metadata import write

    page = show(di.open(write(tmp_path / "large", tensors=1, ranks=4096), mesh))
    assert page.evaluate(_COLLISIONS) == []
    assert page.get_by_label("Device mesh").bounding_box()["height"] < 320
    page.get_by_label("Rank", exact=True).fill("4000")
    page.keyboard.press("Enter")
    expect(page.locator(".dv-caption")).to_have_text("Rank 4000 wrote [16000:16004, 0:4096].")
    enter(page.get_by_label("Rank", exact=True), "9999")
    expect(page.locator(".dv-answers .dv-error")).to_contain_text("ranks 0-4095")
    enter(page.get_by_label("Index to find"), "1001")
    expect(page.locator(".dv-answers")).to_contain_text(
        "[1001:1002, 0:4096] was written by rank 250"
    )
    expect(page.locator(".dv-card-title")).to_contain_text("Shard 250")


def test_a_long_list_of_keys_is_drawn_only_where_it_is_seen(show, tmp_path):
    names = [f"w{number:x}x" for number in range(300)]
    page = show(di.open(di.testing.healthy(tmp_path / "many", dict.fromkeys(names, 1), ranks=1)))
    page.get_by_role("tree").press("End")
    page.keyboard.press("Enter")
    expect(page.get_by_role("treeitem", name=names[-1], selected=True)).to_be_in_viewport()
    assert page.get_by_role("treeitem").count() < 100


def test_a_long_menu_of_layers_fills_when_it_is_used(show, tmp_path):
    state = {f"layers.{n}.w": torch.zeros(2) for n in range(200)}
    page = show(di.open(di.testing.healthy(tmp_path / "deep", state, ranks=1)), key="layers.7.w")
    menu = page.get_by_label("Number 1 in the key")
    expect(menu).to_have_value("7")
    menu.focus()
    menu.select_option("150")
    expect(page.locator(".dv-title")).to_have_attribute("data-key", "layers.150.w")


def test_the_verdict_the_loss_and_the_fix_are_on_the_first_screen(show, tmp_path):
    broken = di.open(holed(tmp_path))
    page = show(broken)
    page.set_viewport_size({"width": 1280, "height": 720})
    top = page.locator("section").first
    expect(top.locator(".dcpi-headline")).to_contain_text("has lost values in")
    for words in ("FAILED", "Lost:", "Fix:"):
        expect(top.get_by_text(words).last).to_be_in_viewport()
    expect(top.locator("tbody tr")).to_have_count(len(broken.check().casualties))


def test_the_address_keeps_the_key(show):
    page = show(di.sample())
    choose(page, "model.layers.1.up.weight")
    page.reload()
    expect(page.locator(".dv-title")).to_have_attribute("data-key", "model.layers.1.up.weight")
    page.evaluate("location.hash = 'key=model.norm.weight'")
    expect(page.locator(".dv-title")).to_have_attribute("data-key", "model.norm.weight")
    page.evaluate("location.hash = 'key=absent'")
    expect(page.locator(".dv-tally")).to_have_text("0 of 73 keys")


def test_a_stored_copy_is_told_from_a_presumed_one_and_a_damaged_rank_is_marked(show, tmp_path):
    short = di.testing.delete_file(di.sample().path, tmp_path / "short", "__3_0.distcp")
    page = show(di.open(short), key="model.norm.weight")
    expect(page.get_by_label("Shards")).to_contain_text("no sound copy")
    point_at(page.locator('[data-shard="1"]'))
    expect(page.locator(".dv-caption")).to_contain_text("held but not saved by rank 2")
    expect(page.locator(".dv-caption")).to_contain_text("no file holds a sound copy")

    folder = corpus.copy("rank_local", tmp_path)
    (folder / "__0_0.distcp").unlink()
    page = show(di.open(folder), key="replicated")
    expect(page.get_by_label("Device mesh").locator(".dv-hatch-damage")).to_have_count(1)
    expect(page.get_by_label("Shards").locator(".dv-hatch-damage")).to_have_count(0)
    point_at(page.locator('[data-shard="0"]'))
    expect(page.locator(".dv-caption")).to_contain_text(
        "The copy of rank 0 is damaged, and that of"
    )


def test_long_keys_keep_what_tells_them_apart_and_are_found_when_pasted(show, tmp_path):
    long = [f"{'wrapped_' * 70}{name}{'_module' * 30}" for name in ("query", "key", "value")]
    joined, apart = "family_\U0001f468\u200d\U0001f469", "family_\U0001f468\U0001f469"
    state = dict.fromkeys([*long, apart, joined, "a*b c", "axb c"], torch.zeros(2))
    page = show(di.open(di.testing.healthy(tmp_path / "long", state, ranks=1)))
    names = page.locator(".dv-row-name")
    expect(names).to_contain_text(["_quer", "_key", "_valu"])
    assert names.evaluate_all("names => names.every((n) => n.scrollWidth <= n.clientWidth)")
    for key in [*long, joined, apart, "a*b c"]:
        for pasted in (key, f" '{printable(key)}', "):
            choose(page, "axb c")
            page.get_by_label("Search keys").fill(pasted)
            page.keyboard.press("Enter")
            expect(page.locator(".dv-title")).to_have_attribute("data-key", printable(key))


def test_a_state_dict_is_shown_with_no_files_and_no_choice_of_layouts(show):
    page = show(di.open({"w": torch.ones(2, 2), "step": 3}))
    point_at(page.locator('[data-shard="0"]'))
    expect(page.locator(".dv-card")).to_contain_text("none: this is a state dict")
    expect(page.locator(".dv-masthead")).to_contain_text("not on disk")
    expect(page.locator(".dv-masthead")).to_contain_text("in memory; data not read")
    expect(page.get_by_label("Candidate layout")).to_have_count(0)
    choose(page, "step")
    assert ".distcp" not in page.content()


def test_the_page_works_in_firefox(tmp_path):
    require(FIREFOX, "Firefox on PATH (on Debian: apt-get install firefox-esr)")
    spoilt = di.open(layers(tmp_path / "spoilt", math.nan))
    path = spoilt.to_html(tmp_path / "page.html", values=True)
    key = "document.querySelector('.dv-title')?.dataset.key"
    (tmp_path / "profile").mkdir()
    with firefox(tmp_path / "profile") as tab:
        tab.goto(path.as_uri())
        until(lambda: tab.evaluate(key), LAYER_9)
        assert "1 NaN/∞" in tab.text('[aria-label="Shards"]')
        assert tab.evaluate(f"({_COLLISIONS})()") == []
        tab.click('[data-rank="2"]')
        until(lambda: tab.text(".dv-caption"), "Rank 2 wrote [4:6, 0:4].")
        tab.click('[aria-label="Search keys"]')
        tab.type("layers.3.v.weight\n")
        until(lambda: tab.evaluate(key), "layers.3.v.weight")
        tab.reload()
        until(lambda: tab.evaluate(key), "layers.3.v.weight")
        assert tab.errors == []


def test_a_mask_is_no_fault_and_nan_is_told_from_inf(show, tmp_path):
    page = show(di.open(masked(tmp_path / "masked")), values=True)
    expect(page.locator(".dv-title")).to_have_attribute("data-key", "model.fc.weight")
    for name, tags in (("fc.weight", ["NaN"]), ("out.weight", ["∞"]), ("attn.causal", [])):
        expect(page.get_by_role("treeitem", name=name).locator(".dv-mark")).to_have_text(tags)
    page.get_by_label("Colour by").select_option("findings")
    assert shards_filled(page, ERROR_FILL) == [2]
    point_at(page.locator('[data-shard="2"]'))
    expect(page.locator(".dv-card .dv-error")).to_contain_text("nan-values")
    choose(page, "model.attn.causal")
    assert shards_filled(page, ERROR_FILL) == []
    page.get_by_label("Colour by").select_option("NaN and ∞")
    expect(page.get_by_label("Shards")).to_contain_text("harmless ∞")


def test_every_shard_with_impossible_values_is_marked(show, tmp_path):
    huge = di.testing.set_values(di.sample().path, tmp_path / "huge", KEY, 1e12, 5)
    page = show(di.open(huge), deep=True)
    expect(badge(page)).to_have_class("dv-badge dv-error")
    assert shards_filled(page, ERROR_FILL) == [2, 3]


def test_no_rank_wrote_an_edit_or_a_simulated_job(show):
    edit = {KEY: di.sample().state_dict(lazy=True)["model"][KEY.removeprefix("model.")] * 2}
    job = di.simulate(sharded_model, {"dp": 4, "tp": 2})
    for checkpoint, key in ((di.open(edit), KEY), (job.checkpoint, "w")):
        page = show(checkpoint, key=key)
        point_at(page.locator('[data-rank="0"]'))
        expect(page.locator(".dv-caption")).to_contain_text("Rank 0 would write")
        page.locator(".dv-card .dv-link").first.click()
        expect(page.locator(".dv-card")).to_have_count(2)
        text = page.locator(".dv-main").inner_text()
        assert not re.findall(r"wrote|was written|presum|\.distcp", text)
    with pytest.raises(di.CheckpointError, match="simulated"):
        job.checkpoint.explore(color="nan")


def sharded_model(mesh):
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor

    placements = [Shard(0), Replicate()]
    return {"w": distribute_tensor(torch.ones(8, 4), mesh, placements, src_data_rank=None)}


def test_each_rank_local_copy_has_its_own_file(show):
    checkpoint = case("rank_local")
    page = show(checkpoint, key="replicated")
    point_at(page.locator('[data-shard="0"]'))
    files = checkpoint.shards.query("key == 'replicated'")["file"].tolist()
    expect(page.locator(".dv-copy")).to_contain_text(files)
    point_at(page.locator('[data-rank="1"]'))
    expect(page.locator(".dv-card")).to_contain_text("__1_0.distcp")


def test_the_casualties_are_listed_and_open_their_shards(show, tmp_path):
    broken = di.open(holed(tmp_path))
    page = show(broken, key="model.norm.weight")
    page.locator(".dv-findings summary").click()
    expect(page.locator(".dv-casualty")).to_have_count(len(broken.check().casualties))
    page.get_by_role("button", name=f"{KEY} [4:8, 8:16]").click()
    expect(page.locator(".dv-title")).to_have_attribute("data-key", KEY)
    expect(page.locator(".dv-card-title")).to_contain_text("Shard 3")
    expect(page.get_by_label("Shards")).to_be_in_viewport()


def test_a_typed_index_lights_up_who_holds_it(show):
    page = show(di.sample(), key=KEY)
    for index, shards in (("5", [2, 3]), (" [-1, 9] ", [7]), ("3:5, :8,", [0, 2])):
        enter(page.get_by_label("Index to find"), index)
        assert lit(page, "Shards") == lit(page, "Device mesh") == shards
    for index in ("16", "1, 2, 3", "row"):
        enter(page.get_by_label("Index to find"), index)
        expect(page.locator(".dv-answers .dv-error")).to_contain_text(index)
        assert lit(page, "Shards") == []


def test_a_region_after_an_arabic_key_reads_left_to_right(show, tmp_path):
    folder = di.testing.healthy(tmp_path / "arabic", {"وزن": torch.ones(8, 6)})
    page = show(di.open(di.testing.delete_file(folder, tmp_path / "short", "__1_0.distcp")))
    for message in (".dv-findings .dv-notice", ".dcpi-note"):
        assert reads_left_to_right(page.locator(message).first, "وزن", "2:4", "0:6"), message


@pytest.mark.parametrize("width", [390, 700])
def test_a_narrow_page_is_drawn_to_its_width_at_once(page, show, width):
    page.set_viewport_size({"width": width, "height": 800})
    show(di.sample(), key=KEY)
    for drawing in ("Device mesh", "Shards"):
        figure = page.get_by_label(drawing, exact=True)
        assert figure.bounding_box()["width"] == pytest.approx(
            float(figure.get_attribute("width")), abs=1
        )
        assert figure.bounding_box()["width"] > 140
    point_at(page.locator('[data-shard="2"]'))
    assert cut_off(page.locator(".dv")) == page.evaluate(_COLLISIONS) == []
    assert page.evaluate("document.documentElement.scrollWidth") == width
