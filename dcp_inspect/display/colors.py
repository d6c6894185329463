"""The colours that plots, the widget and pages share. Nothing here needs matplotlib."""

# Paul Tol's "muted" scheme, which stays distinct under colour blindness. It has nine colours, so
# ranks a power of two apart, as neighbours along a mesh dimension usually are, never share one.
RANK_COLORS = (
    "#88ccee",
    "#ddcc77",
    "#cc6677",
    "#44aa99",
    "#332288",
    "#999933",
    "#aa4499",
    "#117733",
    "#882255",
)
UNKNOWN_COLOR = "#dddddd"
DAMAGE_COLOR = "#cc3311"
ROLE_COLORS = {"model": "#004488", "optimizer": "#ddaa33", "other": "#999999"}
CONTENT_COLORS = ROLE_COLORS | {"objects": "#77bbaa"}
INK, FAINT_INK, RULE, PAPER = "#1a1a1a", "#5c5c5c", "#b5b5b5", "#ffffff"

_DARK_TEXT, _LIGHT_TEXT = "#000000", "#ffffff"


def rank_color(rank: int | None) -> str:
    """A rank's colour in every view. None or a negative number is an unknown rank."""
    return UNKNOWN_COLOR if rank is None or rank < 0 else RANK_COLORS[rank % len(RANK_COLORS)]


def text_color(background: str) -> str:
    """Black or white, whichever has the higher WCAG contrast on a '#rrggbb' background."""
    red, green, blue = map(_linear, _rgb(background))
    luminance = 0.2126 * red + 0.7152 * green + 0.0722 * blue
    contrast_with_black = (luminance + 0.05) / 0.05
    contrast_with_white = 1.05 / (luminance + 0.05)
    return _DARK_TEXT if contrast_with_black > contrast_with_white else _LIGHT_TEXT


def tint(color: str, strength: float = 0.3) -> str:
    """The colour thinned with white, as a replica of a rank's box is drawn."""
    thinned = [1 - strength * (1 - channel) for channel in _rgb(color)]
    return "#" + bytes(round(255 * channel) for channel in thinned).hex()


def rank_fill(rank: int, solid: bool) -> str:
    """Pale for what is only presumed, and behind the hatching of what is lost."""
    return rank_color(rank) if solid else tint(rank_color(rank))


def _linear(channel: float) -> float:
    """An sRGB channel without its gamma."""
    return channel / 12.92 if channel <= 0.04045 else ((channel + 0.055) / 1.055) ** 2.4


def _rgb(color: str) -> list[float]:
    return [channel / 255 for channel in bytes.fromhex(color[1:])]
