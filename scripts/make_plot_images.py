"""Draw the pictures of docs/plots.md. Run it from the repository's root."""

from io import BytesIO
from pathlib import Path

from matplotlib.figure import Figure
from PIL import Image

import dcp_inspect as di

IMAGES = Path("docs/images")


def save(figure: Figure, name: str) -> None:
    """With a palette, which takes a third of the bytes."""
    picture = BytesIO()
    figure.savefig(picture, format="png", dpi=110)
    Image.open(picture).convert("RGB").quantize(256, Image.Quantize.MAXCOVERAGE).save(
        IMAGES / name, optimize=True
    )


def main() -> None:
    IMAGES.mkdir(exist_ok=True)
    cube = di.open("tests/data/corpus/mesh_3d/ckpt", mesh={"ep": 2, "dp": 2, "tp": 2})
    save(cube.plot("s1_r_s0"), "plot-layout.png")
    sample = di.open(di.sample().path, mesh={"dp": 4, "tp": 2})
    overview = Figure(figsize=(9.5, 4.2), layout="constrained")
    for ax, kind in zip(
        overview.subplots(1, 2, width_ratios=(2, 3)), ("mesh", "modules"), strict=True
    ):
        sample.plot(kind=kind, ax=ax)
    save(overview, "plot-mesh.png")


if __name__ == "__main__":
    main()
