"""Checkpoints that exist only as an index, and a check of labels as they are really rendered."""

from math import prod

import numpy as np
from matplotlib.axis import Axis, Tick
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.colors import to_hex
from matplotlib.text import Text

import dcp_inspect as di
from dcp_inspect.checkpoint import Checkpoint
from dcp_inspect.display.figure import _ScaledText
from dcp_inspect.formats.dialects.dcp_metadata import DCP
from dcp_inspect.formats.index import Index, TensorEntry
from dcp_inspect.geometry.boxes import Boxes
from dcp_inspect.geometry.placements import shard_boxes
from dcp_inspect.storage.store import FileInfo
from tests import corpus


def opened(case, **options):
    return di.open(corpus.roots(case)[0], **options)


def sharded(shape, mesh, placements):
    """(shape, chunks, writers), where the lowest rank that holds a box writes it."""
    boxes = shard_boxes(shape, mesh, placements)
    return shape, boxes[boxes.distinct()], boxes.distinct()


def pieces(shape, *chunks):
    """From (offsets, sizes, writer) triples."""
    return (
        shape,
        Boxes.of([c[:2] for c in chunks], len(shape)),
        np.array([c[2] for c in chunks], int),
    )


def imagined(tensors, ranks, mesh=None, missing=()):
    """float32 tensors in one file for each rank. The files of `missing` ranks are absent."""
    entries, files, lengths, row = {}, [], [], 0
    for key, (shape, chunks, writers) in tensors.items():
        order = np.lexsort([writers, *chunks.offsets.T[::-1]])
        entries[key] = TensorEntry(key, tuple(shape), "float32", chunks[order], row)
        files += writers[order].tolist()
        lengths += (chunks.numel[order] * 4 + 1500).tolist()
        row += len(chunks)
    ends, offsets = [0] * ranks, []
    for file, length in zip(files, lengths, strict=True):
        offsets.append(ends[file])
        ends[file] += length
    names = tuple(f"__{rank}_0.distcp" for rank in range(ranks))
    index = Index(
        DCP,
        tuple(entries),
        entries,
        {},
        *(np.array(column, np.int64) for column in (files, offsets, lengths, [0] * row)),
        names,
        np.arange(ranks),
        ((),),
        {names[r]: FileInfo(ends[r], None) for r in range(ranks) if r not in missing},
        (".metadata",),
        ranks,
    )
    return Checkpoint(None, index, mesh)


def one_tensor(shape, mesh, placements, **options):
    sizes = tuple(mesh.values())
    return imagined({"w": sharded(shape, sizes, placements)}, prod(sizes), mesh, **options)


def labels(figure):
    """Axes also keep ticks beyond their limits, which are not drawn."""
    rendered(figure)
    ticks = dict.fromkeys(figure.findobj(Tick), False)
    ticks |= {tick: True for axis in figure.findobj(Axis) for tick in axis._update_ticks()}
    unseen = {tick.label1 for tick in ticks if not ticks[tick]}
    unseen |= {tick.label2 for tick in ticks if not ticks[tick]}
    return [t for t in figure.findobj(Text) if t.get_visible() and t.get_text() and t not in unseen]


def words(figure):
    return " ".join(text.get_text() for text in labels(figure)).replace("\n", " ")


def rendered(figure):
    if not isinstance(figure.canvas, FigureCanvasAgg):
        FigureCanvasAgg(figure).draw()
    if figure.stale:
        figure.canvas.draw()
    return np.asarray(figure.canvas.buffer_rgba())


def label_faults(figure):
    """Labels that cover one another or leave their axes or the figure, once it has been drawn."""
    rendered(figure)
    texts = labels(figure)
    renderer = figure.canvas.get_renderer()
    extents = np.array([text.get_window_extent(renderer).extents for text in texts])
    low, high = extents[:, :2], extents[:, 2:]
    shared = np.minimum(high[:, None], high) - np.maximum(low[:, None], low)
    pairs = np.argwhere(np.triu((shared > 0.5).all(axis=2), 1))
    faults = [f"{texts[a].get_text()!r} covers {texts[b].get_text()!r}" for a, b in pairs]
    for text, start, end in zip(texts, low, high, strict=True):
        drawn_by_us = isinstance(text, _ScaledText)
        for bounds in {figure.bbox, (text.axes if drawn_by_us else figure).bbox}:
            if (start < bounds.min - 0.5).any() or (end > bounds.max + 0.5).any():
                faults.append(f"{text.get_text()!r} is cut")
    return faults


def colors_behind(figure, label):
    """The rendered colour just left of each text that reads `label`, from left to right."""
    pixels, renderer = rendered(figure), figure.canvas.get_renderer()
    boxes = [
        text.get_window_extent(renderer) for text in labels(figure) if text.get_text() == label
    ]
    spots = sorted((int(box.x0) - 3, len(pixels) - int(box.y0 + box.height / 2)) for box in boxes)
    return [to_hex(pixels[y, x] / 255) for x, y in spots]


def pixel_count(ax, color):
    """How many rendered pixels of the axes are close to a colour."""
    pixels = rendered(ax.figure)[::-1, :, :3].astype(int)
    x0, y0, x1, y1 = ax.bbox.extents.astype(int)
    distance = np.abs(pixels[y0:y1, x0:x1] - list(bytes.fromhex(color[1:]))).sum(axis=2)
    return int((distance < 30).sum())
