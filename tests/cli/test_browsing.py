import subprocess
import sys

from tests import corpus


def test_summary(run, tmp_path):
    assert "4×2" in run("summary", "sample", "--plot", tmp_path / "mesh.png")
    assert (tmp_path / "mesh.png").read_bytes().startswith(b"\x89PNG")
    facts = run("summary", corpus.path("hsdp_2x2"), "--mesh", "rep=2,shard=2", "--json")
    weights = [v for k, v in corpus.expected("hsdp_2x2").items() if k.startswith("model.")]
    assert facts["parameters"] == sum(weight.numel() for weight in weights)
    assert (facts["mesh"], facts["mesh_evidence"]) == ([2, 2], "declared")


def test_ls(run):
    listed = run("ls", corpus.path("zstd"), "r*", "step", "--json")
    assert [row["key"] for row in listed["tensors"]] == ["rows", "replicated"]
    assert [row["key"] for row in listed["objects"]] == ["step"]
    assert (
        run("ls", corpus.path("hf_consolidated"), "--ranks", "--json")["ranks"][0]["rank"] is None
    )
    assert "__1_0.distcp" in run("ls", corpus.path("zstd"), "--shards")
    assert "权重.größe 🔥" in run("ls", corpus.path("single_process_zoo"))


def test_show(run):
    shown = run("show", corpus.path("zstd"), "rows", "--slice", "4:6, -1", "--json")
    assert shown["values"] == corpus.expected("zstd")["rows"][4:6, -1].tolist()
    assert [shard["offsets"] for shard in shown["shards"]] == [[0, 0], [5, 0]]
    assert "[5:10, 0:4]" in run("show", corpus.path("zstd"), "rows")
    assert "argparse.Namespace" in run("show", corpus.path("megatron_0_16"), "common.pt")
    assert "no index" in run("show", corpus.path("zstd"), "rows", "--slice", "a", status=2)


def test_every_odd_value_shows_as_json(run):
    truth = corpus.truth("single_process_zoo")
    for key in [*truth["tensors"], *truth["objects"]]:
        assert run("show", corpus.path("single_process_zoo"), key, "--json")["key"] == key


def test_errors_exit_2_without_a_traceback(run, tmp_path):
    assert "does not exist" in run("summary", tmp_path / "no", "--json", status=2)["error"]
    command = [sys.executable, "-m", "dcp_inspect", "show", "sample", "model.nrom.weight"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 2
    assert "Did you mean 'model.norm.weight'" in done.stderr and "Traceback" not in done.stderr


def test_lab_copies_the_tutorials_and_keeps_edits(run, tmp_path):
    (tmp_path / "01_tour.ipynb").write_text("mine")
    run("lab", tmp_path, "--copy-only")
    assert (tmp_path / "01_tour.ipynb").read_text() == "mine"
    assert len(list(tmp_path.glob("*.ipynb"))) > 1
