"""Makes matplotlib figures for every plot, without pyplot or a switch of backend.

`render` paints our own drawings, and `Chart` gives ordinary axes.
"""

from __future__ import annotations

from collections.abc import Sequence
from io import BytesIO
from typing import Any, NamedTuple, cast

import numpy as np
from matplotlib import rcParams
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure
from matplotlib.text import Text
from matplotlib.ticker import EngFormatter
from matplotlib.transforms import Bbox

from dcp_inspect.display.colors import DAMAGE_COLOR, INK, PAPER
from dcp_inspect.display.drawing import (
    Drawing,
    Label,
    Room,
    Shapes,
    Swatch,
    legend,
    paragraph,
    stacked,
)
from dcp_inspect.display.text import BODY, font, wrapped
from dcp_inspect.errors import UsageError

_POINTS_PER_INCH = 72
_DPI = 120
_TITLE_SIZE = 11.0
_MARGIN, _PANEL_GAP, _BLEED = 10.0, 22.0, 2.0
_NARROWEST_PAGE = 400.0
_SMALLEST_ROOM = Room(240.0, 130.0)
_CAPTIONS_HEIGHT = 80.0
_ALIGNMENTS: dict[float, Any] = {0: "left", 0.5: "center", 1: "right"}
LITERAL: dict[str, Any] = {"usetex": False, "parse_math": False}
"""Text properties for whatever a checkpoint says, which must never be run as TeX."""
LEGEND_BESIDE: dict[str, Any] = {"loc": "upper left", "bbox_to_anchor": (1, 1), "fontsize": "small"}


class Plot(NamedTuple):
    """Panels side by side, with what is said above and below them."""

    title: str
    facts: Sequence[str]
    panels: Sequence[Drawing]
    swatches: Sequence[Swatch] = ()
    warnings: Sequence[str] = ()
    notes: Sequence[str] = ()


class NotebookFigure(Figure):
    """It shows as a picture even in a kernel where pyplot has not set up the inline backend."""

    def _repr_png_(self) -> bytes:
        picture = BytesIO()
        self.savefig(picture, format="png", metadata={"Software": None})
        return picture.getvalue()


def new_figure(inches: tuple[float, float], layout: Any = "none") -> NotebookFigure:
    figure = NotebookFigure(figsize=inches, dpi=_DPI, facecolor=PAPER, layout=layout)
    FigureCanvasAgg(figure)
    return figure


def room_in(ax: Axes | None, default: Room) -> Room:
    """The space for a plot's panel. In very small axes, a larger drawing is scaled down."""
    if ax is None:
        return default
    size = _size_of(ax)
    width = max(size.width - 2 * _BLEED, _SMALLEST_ROOM.width)
    height = max(size.height - _CAPTIONS_HEIGHT, _SMALLEST_ROOM.height)
    return Room(width, height)


def _size_of(ax: Axes) -> Room:
    if not isinstance(ax, Axes):
        raise UsageError(f"`ax` takes one matplotlib Axes, not {type(ax).__name__}.")
    pixels = ax.get_position(original=True).transformed(ax.figure.transSubfigure).size
    return Room(*np.array(pixels) * _POINTS_PER_INCH / ax.figure.dpi)


def byte_ticks() -> EngFormatter:
    return EngFormatter("B", usetex=False, useMathText=False)


class Chart:
    """Ordinary axes for bars, lines and heat maps, in the style that the user's rcParams set.

    `room` is the size of the axes in points at a font size of 10, to choose what fits.
    """

    def __init__(self, ax: Axes | None, room: Room) -> None:
        scale = rcParams["font.size"] / 10
        self._made_the_figure = ax is None
        self.room = room if ax is None else Room(*np.divide(_size_of(ax), scale))
        if ax is None:
            width, height = np.multiply(room, scale / _POINTS_PER_INCH)
            figure = new_figure((width, height), "constrained")
            figure.set_facecolor(rcParams["figure.facecolor"])
            ax = figure.add_subplot()
        self.ax = ax

    def finish(
        self,
        title: str,
        facts: Sequence[str] = (),
        warnings: Sequence[str] = (),
        notes: Sequence[str] = (),
        share: float = 0.85,
    ) -> Figure:
        """Add the captions, within `share` of the width. A user's own figure gets no notes."""
        ax, width, font_size = self.ax, self.room.width * share, rcParams["font.size"]
        for text in ax.findobj(Text):
            text.set_usetex(False)

        def caption(texts: Sequence[str], beside: Any, up: bool, **style: Any) -> tuple[Any, int]:
            """Write above or below `beside`. Gives the new text, and its number of lines."""
            lines = []
            for text in texts:
                lines += wrapped(text, width, 8.5, most=3)
            if not lines:
                return beside, 0
            style |= {"va": "bottom" if up else "top", "size": "small", **LITERAL}
            style |= {"xycoords": (ax.transAxes, beside), "textcoords": "offset fontsize"}
            shift = (0, 0.5 if up else -0.5)
            return ax.annotate("\n".join(lines), (0, up), shift, **style), len(lines)

        # From the axes upwards: the warnings, the facts and the title.
        below_facts, warning_lines = caption(warnings, ax.transAxes, up=True, color=DAMAGE_COLOR)
        _, fact_lines = caption(facts, below_facts, up=True)
        gap = 0.4 if warning_lines else 0
        pad = font_size * (1 + 1.1 * (warning_lines + fact_lines) + gap)
        ax.set_title("\n".join(wrapped(title, width, 12)), loc="left", pad=pad, **LITERAL)
        caption(notes if self._made_the_figure else (), ax.xaxis.label, up=False, alpha=0.7)
        return ax.figure.figure


def render(plot: Plot, ax: Axes | None = None) -> Figure:
    """On a figure of the size that the plot needs, or scaled into `ax`."""
    panels = Drawing()
    for panel in plot.panels:
        left = panels.width + _PANEL_GAP if panels.width else 0
        panels.add(panel, left, 0)
    width = max(panels.width, room_in(ax, Room(_NARROWEST_PAGE, 0)).width)
    header, footer = _header(plot, width), _footer(plot, width)
    if ax is not None:
        _paint(ax, stacked([header, panels, footer], 8))
        return ax.figure.figure
    top = _MARGIN + header.height + 10
    bottom = top + panels.height + 10
    page = np.array([width + 2 * _MARGIN, bottom + footer.height + _MARGIN])
    figure = new_figure((page[0] / _POINTS_PER_INCH, page[1] / _POINTS_PER_INCH))
    x = _MARGIN
    for panel in plot.panels:
        _place(figure, panel, x, top)
        x += panel.width + _PANEL_GAP
    _place(figure, header, _MARGIN, _MARGIN)
    if footer.height:
        _place(figure, footer, _MARGIN, bottom)
    return figure


def _header(plot: Plot, width: float) -> Drawing:
    title = paragraph(plot.title, width, _TITLE_SIZE, INK, bold=True, most=12)
    facts = (paragraph(fact, width, BODY, INK, most=3) for fact in plot.facts)
    warnings = (paragraph(text, width, BODY, DAMAGE_COLOR, most=3) for text in plot.warnings)
    return stacked([title, *facts, *warnings], 1.5)


def _footer(plot: Plot, width: float) -> Drawing:
    notes = [paragraph(note, width) for note in plot.notes]
    return stacked([legend(plot.swatches, width), *notes], 4)


def _place(figure: Figure, drawing: Drawing, x: float, y: float) -> None:
    """Paint it in axes of its own, at a point that is measured from the page's top left."""
    page_width, page_height = figure.get_size_inches() * _POINTS_PER_INCH
    width, height = drawing.width + 2 * _BLEED, drawing.height + 2 * _BLEED
    left, bottom = (x - _BLEED) / page_width, 1 - (y - _BLEED + height) / page_height
    _paint(figure.add_axes((left, bottom, width / page_width, height / page_height)), drawing)


def _paint(ax: Axes, drawing: Drawing) -> None:
    """The axes' data coordinates become the drawing's points."""
    ax.set(xlim=(-_BLEED, drawing.width + _BLEED), ylim=(drawing.height + _BLEED, -_BLEED))
    ax.set(xticks=[], yticks=[], facecolor=PAPER)
    ax.set_aspect("equal", adjustable="box", anchor="NW")
    ax.minorticks_off()
    for spine in ax.spines.values():
        spine.set_visible(False)
    for shapes in drawing.shapes:
        ax.add_collection(_collection(shapes), autolim=False)
    for label in drawing.labels:
        ax.add_artist(_ScaledText(label))


def _collection(shapes: Shapes) -> PolyCollection:
    unit_square = np.array([[0, 0], [1, 0], [1, 1], [0, 1]])
    corners: Any = shapes.rects[:, None, :2] + unit_square * shapes.rects[:, None, 2:]
    style = shapes.style
    return PolyCollection(
        corners,
        facecolors=shapes.fills,
        edgecolors=style.edge,
        linewidths=0 if style.edge == "none" else style.line_width,
        linestyles=[(0, (3, 2))] if style.dashed else "solid",
        hatch=style.hatch,
        # Snapping to pixels would make some thin shapes vanish.
        snap=bool(shapes.rects[:, 2:].min() > 2),
    )


class _ScaledText(Text):
    """Literal text that grows and shrinks with its axes, so that it fits at any figure size."""

    def __init__(self, label: Label) -> None:
        space = label.space
        super().__init__(
            space.x + label.align * space.width,
            space.y + (0.98 * label.size if label.upright else space.height / 2),
            label.text,
            color=label.color,
            fontproperties=font(label.size, label.bold),
            horizontalalignment=_ALIGNMENTS[label.align],
            verticalalignment="baseline" if label.upright else "center",
            rotation=0 if label.upright else 90,
            in_layout=False,
            **LITERAL,
        )
        self._planned = label
        self._fitted_to: tuple[float, float, type] | None = None

    def draw(self, renderer: Any) -> None:
        self._fit(renderer)
        super().draw(renderer)

    def get_window_extent(self, renderer: Any = None, dpi: float | None = None) -> Bbox:
        self._fit(renderer)
        return super().get_window_extent(renderer, dpi)

    def _fit(self, renderer: Any) -> None:
        axes = cast(Axes, self.axes)
        pixels_per_unit = float(np.abs(np.divide(axes.bbox.size, axes.viewLim.size)).min())
        state = (pixels_per_unit, axes.figure.dpi, type(renderer))
        if state == self._fitted_to:
            return
        self._fitted_to, label = state, self._planned
        allowed = (label.space.width if label.upright else label.space.height) * pixels_per_unit
        size = label.size * pixels_per_unit * _POINTS_PER_INCH / axes.figure.dpi
        # Hinting rounds each letter to whole pixels, which can add up to more than was measured.
        for shrink in (1, 0.95, 0.9, 0.85, 0.8, 0.7):
            self.set_fontsize(size * shrink)
            extent = super().get_window_extent(renderer)
            if (extent.width if label.upright else extent.height) <= allowed + 1:
                break
