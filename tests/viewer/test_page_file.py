"""The exported page as a file: where it may go, what it holds, and the command that writes it."""

import json
import os

import pytest
import torch

import dcp_inspect as di
from dcp_inspect.cli import main
from dcp_inspect.viewer import html_page
from tests import corpus
from tests.viewer.cases import KEY, holed, page_data, sent


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_the_page_is_repeatable_and_replaces_an_earlier_one(tmp_path):
    path = di.sample().to_html(f"{tmp_path}/new/report")
    first = contents(tmp_path)
    assert di.sample().to_html(path) == path == tmp_path / "new/report"
    assert contents(tmp_path) == first and list(first) == [path]
    assert di.sample().path.encode() not in first[path]


@pytest.mark.parametrize(
    "name",
    [
        "ddp_replicated",
        "ddp_replicated/.metadata",
        "ddp_replicated/__0_0.distcp",
        "ddp_replicated/__9_0.distcp",
        "ddp_replicated/card.html",
        "link.html",
        "notes.txt",
        "notes.txt/report.html",
        "folder/",
    ],
)
def test_it_never_takes_the_place_of_other_data(tmp_path, name):
    folder = corpus.copy("ddp_replicated", tmp_path)
    (folder / "card.html").write_text("<p>a side file</p>")
    (tmp_path / "notes.txt").write_text("notes")
    (tmp_path / "link.html").symlink_to(folder / ".metadata")
    before = contents(tmp_path)
    with pytest.raises(di.CheckpointError, match=name.rstrip("/")):
        di.open(folder).to_html(f"{tmp_path}/{name}")
    assert contents(tmp_path) == before


@pytest.mark.parametrize("path", ["", None, "memory://user:secret@bucket/report.html"])
def test_it_is_a_local_file(path):
    with pytest.raises(di.CheckpointError, match="local file") as refusal:
        di.sample().to_html(path)
    assert "secret" not in str(refusal.value)


def test_a_failed_write_leaves_the_earlier_page(tmp_path, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    path = di.sample().to_html(tmp_path / "report.html")
    before = contents(tmp_path)
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(di.CheckpointError, match="No space left"):
        di.sample().to_html(path, key="model.norm.weight")
    assert contents(tmp_path) == before


def test_it_holds_no_credentials_and_no_values_unless_asked(tmp_path):
    import fsspec

    folder = corpus.save({"w": torch.ones(2), "token": "from-a-config"}, tmp_path / "saved")
    storage = fsspec.filesystem("memory")
    storage.put(str(folder), "/viewer-bucket/ckpt", recursive=True)
    try:
        remote = di.open("memory://viewer-bucket/ckpt", storage_options={"secret": "an-option"})
        plain = remote.to_html(tmp_path / "plain.html").read_text()
        valued = remote.to_html(tmp_path / "valued.html", values=True).read_text()
    finally:
        storage.rm("/viewer-bucket", recursive=True)
    assert "an-option" not in plain + valued
    assert "from-a-config" in valued and "from-a-config" not in plain


@pytest.mark.parametrize("name", ["sample", "holed", "rank_local", "megatron_0_16", "hf_sharded"])
def test_tensors_that_share_a_drawing_still_get_what_the_widget_shows(tmp_path, name):
    folders = {"sample": lambda: di.sample().path, "holed": lambda: holed(tmp_path)}
    checkpoint = di.open(folders[name]() if name in folders else corpus.roots(name)[0])
    data, viewer = page_data(checkpoint.to_html(tmp_path / "page.html")), checkpoint.explore()
    for key in checkpoint.tensors["key"]:
        viewer.key = key
        live, stored = sent(viewer), data["keys"][str(checkpoint.keys().index(key))]
        drawing, places = data["parts"][stored["drawing"]], stored["places"]
        assert drawing["geometry"] == live["geometry"]
        assert data["parts"][drawing["layouts"][0]] == live["layout"]
        assert data["parts"][places.pop("files")] | places == live["places"]
        assert stored.get("damage") == live.get("damage")


def test_it_keeps_to_its_budget_and_says_what_it_left_out(tmp_path, monkeypatch):
    checkpoint = di.sample()
    last = checkpoint.tensors["key"].iloc[-1]
    monkeypatch.setattr(html_page, "KEYS_BUDGET", 8000)
    monkeypatch.setattr(html_page, "PLACES_BUDGET", 100)
    path = checkpoint.to_html(tmp_path / "page.html", key=last)
    stored = page_data(path)["keys"]
    assert str(checkpoint.keys().index(last)) in stored
    assert f"{len(checkpoint.keys()) - len(stored)} keys cannot be shown" in path.read_text()
    assert "shards have no file and byte range" in path.read_text()


def test_the_command_tells_health_by_its_status(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["report", "sample", "--mesh", "dp=4,tp=2", "--key", KEY]) == 0
    assert capsys.readouterr().out == "Wrote report.html\n"
    assert page_data(tmp_path / "report.html")["selection"]["mesh"] == "dp=4,tp=2"

    damaged = str(holed(tmp_path))
    assert main(["report", damaged, "-o", "a.html", "--against", "sample", "--json"]) == 1
    printed = json.loads(capsys.readouterr().out)
    assert (printed["ok"], printed["page"]) == (False, str(tmp_path / "a.html"))
    assert "could not be judged in full" in (tmp_path / "a.html").read_text()

    assert main(["report", "sample", "b.html", "--key", "absent"]) == 2
    assert not (tmp_path / "b.html").exists()
