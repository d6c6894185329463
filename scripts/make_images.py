"""Draw the pictures in docs/images. It needs Chromium, and launches 16 ranks.

Run it from the repository root: python -m scripts.make_images
"""

import os
from io import BytesIO
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
import torch.distributed.checkpoint as dcp
from matplotlib.figure import Figure
from PIL import Image
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

import dcp_inspect as di
from tests.viewer.browser import chromium, new_page, notebook

IMAGES = Path("docs/images").resolve()
VOCABULARY, WIDTH, HIDDEN, LAYERS = 4096, 256, 1024, 32


def save(png: bytes, name: str) -> None:
    """With a palette, which takes a third of the bytes."""
    picture = Image.open(BytesIO(png)).convert("RGB")
    picture.quantize(256, Image.Quantize.MAXCOVERAGE, kmeans=1).save(IMAGES / name, optimize=True)


def save_figure(figure: Figure, name: str) -> None:
    png = BytesIO()
    figure.savefig(png, format="png", dpi=110)
    save(png.getvalue(), name)


def draw_plots() -> None:
    cube = di.open("tests/data/corpus/mesh_3d/ckpt", mesh={"ep": 2, "dp": 2, "tp": 2})
    save_figure(cube.plot("s1_r_s0"), "plot-layout.png")
    sample = di.open(di.sample().path, mesh={"dp": 4, "tp": 2})
    overview = Figure(figsize=(9.5, 4.2), layout="constrained")
    for ax, kind in zip(
        overview.subplots(1, 2, width_ratios=(2, 3)), ("mesh", "modules"), strict=True
    ):
        sample.plot(kind=kind, ax=ax)
    save_figure(overview, "plot-mesh.png")


def save_transformer(folder: str) -> None:
    """Random weights, laid out much as hybrid sharding with tensor parallelism does it."""
    mesh = init_device_mesh("cpu", (2, 4, 2), mesh_dim_names=("dp", "fsdp", "tp"))

    def weight(*shape: int) -> DTensor:
        across = Shard(1) if len(shape) == 2 else Replicate()
        placements = [Replicate(), Shard(0), across]
        return distribute_tensor(torch.randn(shape), mesh, placements, src_data_rank=None)

    torch.manual_seed(0)
    torch.set_default_dtype(torch.bfloat16)
    shapes = {f"attn.{name}": (WIDTH, WIDTH) for name in ("wq", "wk", "wv", "wo")}
    shapes |= {"attn.norm": (WIDTH,), "mlp.up": (HIDDEN, WIDTH), "mlp.down": (WIDTH, HIDDEN)}
    shapes = {f"layers.{n}.{name}": shape for n in range(LAYERS) for name, shape in shapes.items()}
    shapes = {"embed": (VOCABULARY, WIDTH), **shapes, "norm": (WIDTH,), "head": (VOCABULARY, WIDTH)}
    state = {"model": {name: weight(*shape) for name, shape in shapes.items()}, "step": 1000}
    planner = di.RecordingPlanner(dedup_save_to_lowest_rank=True)
    dcp.save(state, checkpoint_id=folder, planner=planner)


def draw_viewer(folder: Path) -> None:
    (folder / "work").mkdir()
    os.chdir(folder / "work")  # where the notebook runs, so that the picture shows a short path
    di.launch(save_transformer, 16, args=("runs/step_1000",), device="cpu")
    with chromium() as browser:
        page = new_page(browser, width=1180, device_scale_factor=1.5)
        with notebook(page, folder) as lab:
            lab.python(after="import dcp_inspect as di")
            cell = lab.run_cell("di.open('runs/step_1000').explore('model.layers.7.mlp.down')")
            cell.locator('[data-shard="5"]').wait_for()
            save(cell.locator(".dv").screenshot(), "viewer.png")


if __name__ == "__main__":
    draw_plots()
    with TemporaryDirectory() as scratch:
        draw_viewer(Path(scratch))
