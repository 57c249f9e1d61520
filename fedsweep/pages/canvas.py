"""The look that all figures share."""

import contextlib
import io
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

_FAMILIES = ["DejaVu Sans"]
"""matplotlib's own font, and then those that labels have needed."""


@contextlib.contextmanager
def theme() -> Iterator[None]:
    """Draw and save figures inside this. Labels stay text: ``$`` starts no formula."""
    style = {**sns.axes_style("ticks"), **sns.plotting_context("paper", font_scale=1.1)}
    style |= {"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False}
    style |= {"font.family": _FAMILIES, "font.sans-serif": _FAMILIES[:1]}
    style |= {"pdf.fonttype": 42, "ps.fonttype": 42}  # TrueType. Conferences refuse Type 3.
    with matplotlib.rc_context(style), sns.color_palette("colorblind"):
        yield


class Plot(Figure):
    """Keeps the theme wherever it is saved, and shows in a notebook without pyplot."""

    def savefig(self, *args: Any, **options: Any) -> None:
        with theme():
            super().savefig(*args, **options)

    def draw(self, renderer: Any) -> None:
        self._use_all_fonts()
        super().draw(renderer)

    def _use_all_fonts(self) -> None:
        """A text may have been made before a label needed another font."""
        for text in self.findobj(Text) if len(_FAMILIES) > 1 else ():
            text.set_fontfamily(_FAMILIES)

    def files(self) -> dict[str, bytes]:
        """As ``png`` and ``pdf``. It is laid out once, and not in a trial drawing before each."""
        self._use_all_fonts()
        if layout := self.get_layout_engine():
            with theme():
                layout.execute(self)
            self.set_layout_engine(None)
        png, pdf = io.BytesIO(), io.BytesIO()
        self.savefig(png, format="png", dpi=130)
        self.savefig(pdf, format="pdf", dpi=130, metadata={"CreationDate": None})
        return {"png": png.getvalue(), "pdf": pdf.getvalue()}

    def _repr_png_(self) -> bytes:
        self.savefig(buffer := io.BytesIO(), format="png", dpi=110)
        return buffer.getvalue()


def panels(
    count: int, columns: int, size: tuple[float, float], **shared: bool
) -> tuple[Plot, np.ndarray]:
    """A figure of ``count`` axes, each ``size`` inches, in rows of ``columns``."""
    columns = min(columns, count)
    rows = -(-count // columns)
    figure = Plot((max(4.5, size[0] * columns), size[1] * rows + 0.3), layout="constrained")
    axes = figure.subplots(rows, columns, squeeze=False, **shared).ravel()  # type: ignore[call-overload]
    for index in range(count, len(axes)):
        axes[index].remove()
        axes[index - columns].tick_params(labelbottom=True)
    return figure, axes[:count]


def short(label: str, most: int = 28) -> str:
    """A label cut to fit. The zero-width lead keeps a legend from hiding one that starts with _."""
    label = "".join(map(_drawable, printable(label)))
    label = label if len(label) <= most else f"{label[: most // 2]}…{label[1 - most // 2 :]}"
    return "\u200b" + label if label.startswith("_") else label


@cache
def _drawable(character: str) -> str:
    """The character if an installed font has it, which joins the theme; or else its code point."""
    plain = [
        font for font in fontManager.ttflist if font.style == "normal" and "Last" not in font.name
    ]
    for font in sorted(plain, key=lambda font: (font.name not in _FAMILIES, font.name)):
        with contextlib.suppress(OSError, RuntimeError):  # The font may be gone, or in colour.
            if get_font(font.fname).get_char_index(ord(character)):
                _FAMILIES.extend({font.name} - set(_FAMILIES))
                return character
    return f"[U+{ord(character):04X}]"


def distinct(labels: Sequence[str], most: int = 28) -> list[str]:
    """Labels cut to fit. Those that would then be alike show the part in which they differ."""
    cut = [short(label, most) for label in labels]
    for twice in {text for text in cut if cut.count(text) > 1}:
        places = [place for place, text in enumerate(cut) if text == twice]
        start = len(commonprefix([labels[place] for place in places]))  # noqa: RUF071
        start = labels[places[0]].rfind(" ", max(0, start - most // 4), start) + 1 or start
        head = most // 2 if start > most // 2 else 0
        for place in places:
            label = f"{labels[place][:head]}…{labels[place][start:]}" if head else labels[place]
            cut[place] = short(label if len(label) <= most else f"{label[: most - 1]}…", most)
    return cut
