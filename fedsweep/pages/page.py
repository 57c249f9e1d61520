"""One self-contained HTML page, with its figures and tables also saved as files beside it."""

import base64
import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jinja2
import polars as pl

from fedsweep.errors import in_written_order
from fedsweep.pages.tabular import DisplayTable, to_csv

if TYPE_CHECKING:
    from fedsweep.pages.canvas import Plot

_TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).parent),
    autoescape=True,
    # A user's text must not reverse the figures that follow it.
    finalize=lambda value: in_written_order(value) if type(value) is str else value,
    trim_blocks=True,
    lstrip_blocks=True,
)
_MOST_ROWS, _MOST_BARS = 400, 60


class Page:
    """Add blocks in reading order, then take its ``files``. All text is escaped."""

    def __init__(self, title: str) -> None:
        self.title = title
        self._blocks: list[dict[str, Any]] = []
        self._files: dict[str, bytes] = {}
        self.figures: dict[str, Plot] = {}

    def heading(self, text: str) -> None:
        anchor = re.sub(r"\W+", "-", text.lower()).strip("-")
        self._blocks.append({"kind": "heading", "text": text, "anchor": anchor})

    def lead(self, text: str) -> None:
        self._blocks.append({"kind": "lead", "text": text})

    def contents(self) -> None:
        """Links to every heading that follows."""
        self._blocks.append({"kind": "contents"})

    def paragraph(self, text: str) -> None:
        self._blocks.append({"kind": "paragraph", "text": text})

    def warning(self, text: str) -> None:
        self._blocks.append({"kind": "warning", "text": text})

    def bullets(self, items: Sequence[str]) -> None:
        self._blocks.append({"kind": "bullets", "lines": items})

    def figure(self, name: str, figure: "Plot", caption: str) -> None:
        """Embed a figure, and save it as ``figures/NAME.png`` and ``.pdf``."""
        self.figures[name], width = figure, round(figure.get_figwidth() * 96)
        image = partial(self._image, name)
        self._blocks.append({"kind": "figure", "image": image, "text": caption, "width": width})

    def bars(
        self, shares: Sequence[tuple[str, float, Sequence[float] | None]], caption: str
    ) -> None:
        """Names, shares and their intervals as a chart in plain HTML, which needs no library."""
        ranked = sorted(shares, key=lambda bar: -bar[1])[:_MOST_BARS]
        caption += f" These are the largest {len(ranked)}." * (len(ranked) < len(shares))
        widest = max(max(share, *(ends or [0])) for _, share, ends in ranked)
        self._blocks.append(
            {"kind": "bars", "bars": ranked, "scale": 100 / widest, "text": caption}
        )

    def _image(self, name: str) -> str:
        """A figure is drawn only when the page is."""
        if f"figures/{name}.png" not in self._files:
            for kind, content in self.figures[name].files().items():
                self._files[f"figures/{name}.{kind}"] = content
        return base64.b64encode(self._files[f"figures/{name}.png"]).decode()

    def table(
        self,
        table: DisplayTable,
        caption: str = "",
        name: str = "",
        data: pl.DataFrame | None = None,
    ) -> None:
        """Show a table. With a name, save ``tables/NAME.tex``, and ``data`` as ``NAME.csv``."""
        if name:
            self._files[f"tables/{name}.tex"] = table.latex().encode()
            if data is not None:
                self.data(name, data)
        if len(table.rows) > _MOST_ROWS:
            caption += f" The first {_MOST_ROWS} of {len(table.rows):,} rows."
        block = {"kind": "table", "table": table, "rows": table.rows[:_MOST_ROWS], "text": caption}
        self._blocks.append(block)

    def data(self, name: str, frame: pl.DataFrame) -> None:
        """Save ``tables/NAME.csv`` without showing it."""
        self._files[f"tables/{name}.csv"] = to_csv(frame).encode()

    def html(self) -> str:
        return _TEMPLATES.get_template("page.html").render(title=self.title, blocks=self._blocks)

    def files(self, name: str) -> dict[str, bytes]:
        """The figures and tables by relative path, and last the page itself under ``name``."""
        html = self.html()
        return self._files | {name: html.encode()}
