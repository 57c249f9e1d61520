"""The theme that all figures share, and functions that make a user's labels fit in a figure."""

import contextlib
import io
import math
from collections.abc import Iterator, Sequence
from functools import cache
from os.path import commonprefix
from typing import Any

import matplotlib
import numpy as np
import seaborn as sns
from matplotlib.figure import Figure
from matplotlib.font_manager import fontManager, get_font
from matplotlib.text import Text

from fedsweep.errors import printable

_FONT_FAMILIES = ["DejaVu Sans"]
"""matplotlib's own font. Others are appended when a label has a character that these lack."""

COLUMN_WIDTH = 3.3
PAGE_WIDTH = 7.0
"""The widths, in inches, of one column and of both columns of a paper."""
_LEAST_PNG_WIDTH = 700

_ZERO_WIDTH_SPACE = "\u200b"


@contextlib.contextmanager
def theme() -> Iterator[None]:
    """Apply fedsweep's matplotlib style to the figures that are drawn and saved in this context."""
    style = {
        **sns.axes_style("ticks"),
        **sns.plotting_context("paper", font_scale=1.1),
        "text.parse_math": False,  # A $ in a user's label must not start a formula.
        "axes.spines.top": False,
        "axes.spines.right": False,
        "font.family": _FONT_FAMILIES,
        "font.sans-serif": _FONT_FAMILIES[:1],
        # Type 42 is TrueType. Conferences refuse papers with Type 3 fonts.
        "pdf.fonttype": 42,
        "ps.fonttype": 42,
    }
    with matplotlib.rc_context(style), sns.color_palette("colorblind"):
        yield


class Plot(Figure):
    """A matplotlib figure that is always saved in fedsweep's style.

    A notebook can show it without pyplot.
    """

    def savefig(self, *args: Any, **options: Any) -> None:
        """Save the figure as ``Figure.savefig`` does, with fedsweep's style in force."""
        with theme():
            super().savefig(*args, **options)

    def draw(self, renderer: Any) -> None:
        """Draw the figure as ``Figure.draw`` does, with all the fonts that its labels need."""
        self._use_all_fonts()
        super().draw(renderer)

    def _use_all_fonts(self) -> None:
        """Give every text in the figure the fallback fonts that labels have needed so far."""
        # A text may have been made before a later label added a font.
        if len(_FONT_FAMILIES) > 1:
            for text in self.findobj(Text):
                text.set_fontfamily(_FONT_FAMILIES)

    def files(self) -> dict[str, bytes]:
        """Render the figure as PNG and PDF, and return the bytes under the keys png and pdf."""
        self._use_all_fonts()
        # Lay the figure out once here. Otherwise each save would make a trial drawing to do so.
        layout = self.get_layout_engine()
        if layout is not None:
            with theme():
                layout.execute(self)
            self.set_layout_engine(None)
        png = io.BytesIO()
        self.savefig(png, format="png", dpi=max(130, round(_LEAST_PNG_WIDTH / self.get_figwidth())))
        pdf = io.BytesIO()
        self.savefig(pdf, format="pdf", dpi=130, metadata={"CreationDate": None})
        return {"png": png.getvalue(), "pdf": pdf.getvalue()}

    def _repr_png_(self) -> bytes:
        """Return the figure as PNG, which is how a notebook shows it."""
        png = io.BytesIO()
        self.savefig(png, format="png", dpi=110)
        return png.getvalue()


def panels(
    count: int, columns: int, size: tuple[float, float], least_width: float = 4.5, **shared: bool
) -> tuple[Plot, np.ndarray]:
    """Return a new figure with ``count`` panels in a grid, and a flat array of their axes.

    Args:
        count: The number of panels.
        columns: The most panels in a row.
        size: The width and height of one panel, in inches.
        least_width: The least width of the whole figure, in inches.
        shared: matplotlib's ``sharex`` and ``sharey``.
    """
    columns = min(columns, count)
    rows = math.ceil(count / columns)
    panel_width, panel_height = size
    figure_size = (max(least_width, panel_width * columns), panel_height * rows + 0.3)
    figure = Plot(figure_size, layout="constrained")
    axes = figure.subplots(rows, columns, squeeze=False, **shared).ravel()  # type: ignore[call-overload]
    for unused in range(count, len(axes)):
        axes[unused].remove()
        # The panel above is now the lowest in its column, so it needs the labels of the x-axis.
        axes[unused - columns].tick_params(labelbottom=True)
    return figure, axes[:count]


def shorten_label(label: str, most: int = 28) -> str:
    """Return a label that a figure can draw, shortened to ``most`` characters.

    The middle of a longer label is replaced by an ellipsis. A character that no installed font has
    is written as its code point.
    """
    label = "".join(map(_drawable_character, printable(label)))
    if len(label) > most:
        half = most // 2
        label = f"{label[:half]}…{label[1 - half :]}"
    # matplotlib leaves a label out of the legend if it starts with an underscore.
    return _ZERO_WIDTH_SPACE + label if label.startswith("_") else label


@cache
def _drawable_character(character: str) -> str:
    """Return the character if an installed font has it, and otherwise its code point as text.

    The font that has it is added to the theme's fonts.
    """
    # The "Last Resort" fonts claim every character, but have only placeholders.
    fonts = [
        font for font in fontManager.ttflist if font.style == "normal" and "Last" not in font.name
    ]
    # The fonts that the theme already has are tried first.
    for font in sorted(fonts, key=lambda font: (font.name not in _FONT_FAMILIES, font.name)):
        with contextlib.suppress(OSError, RuntimeError):  # The font may be gone, or in colour.
            if get_font(font.fname).get_char_index(ord(character)):
                if font.name not in _FONT_FAMILIES:
                    _FONT_FAMILIES.append(font.name)
                return character
    return f"[U+{ord(character):04X}]"


def shorten_labels(labels: Sequence[str], most: int = 28) -> list[str]:
    """Return labels for a figure, each cut to ``most`` characters.

    Labels that the usual cut would make equal are cut instead to show the part where they differ.
    """
    shortened = [shorten_label(label, most) for label in labels]
    for duplicate in {text for text in shortened if shortened.count(text) > 1}:
        indices = [index for index, text in enumerate(shortened) if text == duplicate]
        start = _start_of_difference([labels[index] for index in indices], most // 4)
        for index in indices:
            shortened[index] = _shorten_to_show(labels[index], start, most)
    return shortened


def _start_of_difference(labels: list[str], lookback: int) -> int:
    """Return the position at which the labels first differ.

    If a space lies within ``lookback`` characters before that, the start of that word is returned.
    """
    common_length = len(commonprefix(labels))  # noqa: RUF071
    space = labels[0].rfind(" ", max(0, common_length - lookback), common_length)
    return common_length if space == -1 else space + 1


def _shorten_to_show(label: str, start: int, most: int) -> str:
    """Return a label cut to ``most`` characters, in which the text at position ``start`` shows."""
    half = most // 2
    if 0 < half < start:
        label = f"{label[:half]}…{label[start:]}"
    if len(label) > most:
        label = f"{label[: most - 1]}…"
    return shorten_label(label, most)
