"""Reading many small tensors, and one row of a large shard."""

import re
import warnings
from pathlib import Path

from benchmarks.harness import Result, measure

IMPORTS = ["torch.distributed.checkpoint", "dcp_inspect.checkpoint"]
SMALL = (16, 16)
COLUMNS = 1024


def save(folder: Path, count: int, shape: tuple[int, ...]) -> Path:
    import torch
    import torch.distributed.checkpoint as dcp

    warnings.simplefilter("ignore")
    dcp.save({f"w{n}": torch.rand(shape) for n in range(count)}, checkpoint_id=folder)
    return folder


def with_torch(folder: Path, count: int) -> None:
    import torch
    import torch.distributed.checkpoint as dcp

    warnings.simplefilter("ignore")
    dcp.load({f"w{n}": torch.empty(SMALL) for n in range(count)}, checkpoint_id=folder)


def with_ours(folder: Path, count: int) -> None:
    import dcp_inspect as di

    assert len(di.open(folder).state_dict()) == count


def bytes_for_one_row(folder: Path) -> int:
    """As the kernel counts them."""
    import dcp_inspect as di

    def so_far() -> int:
        return int(re.search(r"rchar: (\d+)", Path("/proc/self/io").read_text())[1])

    tensor = di.open(folder).get_slice("w0", verify=False)
    tensor[0]  # so that no import is counted
    before = so_far()
    assert tensor[tensor.shape[0] // 2].shape == (COLUMNS,)
    return so_far() - before


def run(work: Path, scale: float) -> list[Result]:
    count, rows = max(10, round(5000 * scale)), max(4, round(2**18 * scale))
    many = measure(save, work / "many", count, SMALL).value
    stock, ours = (
        measure(f, many, count, imports=IMPORTS, runs=3) for f in (with_torch, with_ours)
    )
    large = measure(save, work / "large", 1, (rows, COLUMNS)).value
    return [
        Result(
            "`open` + `state_dict` of small tensors, against `dcp.load`",
            stock.seconds / ours.seconds,
            "x faster",
            f"{count:,} tensors: {ours.seconds:.2f} s against {stock.seconds:.2f} s",
            at_least=5,
        ),
        Result(
            "bytes read for one row of a shard, with `verify=False`",
            measure(bytes_for_one_row, large).value / 1e3,
            "kB",
            f"a row of {4 * COLUMNS / 1e3:.1f} kB in {4 * rows * COLUMNS / 1e9:.2f} GB",
            at_most=16,
        ),
    ]
