"""In a real, fresh kernel."""

import nbformat
from nbclient import NotebookClient

CELLS = [
    "import sys, matplotlib, dcp_inspect as di\n"
    "settings = dict(dict.items(matplotlib.rcParams))\n"
    "ckpt = di.sample()",
    "ckpt.plot()",
    "figure = ckpt.plot('model.embed.weight')",
    "assert 'matplotlib.pyplot' not in sys.modules and 'torch' not in sys.modules\n"
    "assert settings == dict(dict.items(matplotlib.rcParams))",
    "import matplotlib.pyplot as plt\nplt.close(plt.figure())",
    "figure",
    "ckpt.plot(kind='ranks', ax=plt.subplots()[1]);",
]


def test_a_returned_figure_shows_once_with_or_without_pyplot(tmp_path, monkeypatch):
    monkeypatch.delenv("MPLBACKEND", raising=False)
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, CELLS)))
    NotebookClient(notebook, resources={"metadata": {"path": str(tmp_path)}}).execute()
    shown = [
        ["image/png" in out.get("data", ()) for out in cell.outputs] for cell in notebook.cells
    ]
    assert shown == [[], [True], [], [], [], [True], [True]]
