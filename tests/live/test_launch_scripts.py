import subprocess
import sys

import pytest

SCRIPT = """
import multiprocessing.forkserver, sys
import dcp_inspect as di

print("top level")
multiprocessing.set_forkserver_preload([])  # or newer Pythons run this script in that server
multiprocessing.forkserver.ensure_running()  # as another library may have done

def rank():
    import torch.distributed
    return torch.distributed.get_rank()

print(list(di.launch(rank, 2)), di.roundtrip(lambda mesh: {"step": 3}, 2).ok)
print("torch" in sys.modules)
"""


@pytest.mark.parametrize("source", ["file", "stdin"])
def test_a_script_needs_no_main_guard_and_no_torch_of_its_own(source, tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    command = [sys.executable, "script.py" if source == "file" else "-"]
    done = subprocess.run(command, input=SCRIPT, cwd=tmp_path, capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("top level\n[0, 1] True\nFalse\n", "")


def test_a_torch_that_cannot_be_imported_is_reported(tmp_path):
    (tmp_path / "torch.py").write_text("raise ImportError('this torch is broken')")
    command = [sys.executable, "-c", "import dcp_inspect as di; di.launch(print, 2)"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert "LaunchError: The process that imports torch" in done.stderr
    assert "this torch is broken" in done.stderr
