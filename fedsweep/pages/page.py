"""Build one self-contained HTML page, whose figures and tables are also saved as files."""

import base64
import contextlib
import re
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jinja2
import polars as pl

from fedsweep.errors import escape_direction_controls
from fedsweep.pages.tabular import DisplayTable, to_csv

if TYPE_CHECKING:
    from fedsweep.pages.canvas import Plot

_TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).parent),
    autoescape=True,
    # A right-to-left control character in a user's text must not reverse the numbers after it.
    finalize=lambda value: escape_direction_controls(value) if type(value) is str else value,
    trim_blocks=True,
    lstrip_blocks=True,
)
_MAX_TABLE_ROWS = 400
_MAX_BARS = 60
_PIXELS_PER_INCH = 96
_LEAST_FIGURE_PIXELS = 460
"""A figure that is drawn for a paper's column is enlarged to this width on the screen."""
_FILE_TYPES = {"csv": "CSV", "tex": "LaTeX", "pdf": "PDF", "png": "PNG"}


class Page:
    """An HTML page that is built by adding headings, text, figures and tables in reading order.

    All text is escaped. ``files`` returns the finished page together with its figures and tables.
    """

    def __init__(self, title: str, links_to_files: bool = False) -> None:
        """Start an empty page. With ``links_to_files``, tables and figures link to their files."""
        self.title = title
        self.links_to_files = links_to_files
        self._footnote = ""
        self._blocks: list[dict[str, Any]] = []
        self._files: dict[str, bytes] = {}
        self.figures: dict[str, Plot] = {}

    @contextlib.contextmanager
    def footnote(self, text: str) -> Iterator[None]:
        """Put a line of small print under each table and figure that is added in this block."""
        outer, self._footnote = self._footnote, text
        try:
            yield
        finally:
            self._footnote = outer

    def _add_with_files(self, block: dict[str, Any], paths: Sequence[str]) -> None:
        """Add a table or a figure, with the present footnote and the paths of its files."""
        paths = paths if self.links_to_files else ()
        links = [(path, _FILE_TYPES[path.rpartition(".")[2]]) for path in paths]
        self._blocks.append(block | {"footnote": self._footnote, "links": links})

    def heading(self, text: str) -> None:
        """Add the heading of a section."""
        anchor = re.sub(r"\W+", "-", text.lower()).strip("-")
        self._blocks.append({"kind": "heading", "text": text, "anchor": anchor})

    def lead(self, text: str) -> None:
        """Add an opening paragraph in larger type."""
        self._blocks.append({"kind": "lead", "text": text})

    def contents(self) -> None:
        """Add a table of contents, with a link to every heading that comes after it."""
        self._blocks.append({"kind": "contents"})

    def paragraph(self, text: str) -> None:
        """Add a paragraph of plain text."""
        self._blocks.append({"kind": "paragraph", "text": text})

    def warning(self, text: str) -> None:
        """Add a paragraph that is highlighted as a warning."""
        self._blocks.append({"kind": "warning", "text": text})

    def bullets(self, items: Sequence[str]) -> None:
        """Add a bulleted list."""
        self._blocks.append({"kind": "bullets", "lines": items})

    def figure(self, name: str, figure: "Plot", caption: str, data: str = "") -> None:
        """Add a figure, which is also saved as ``figures/NAME.png`` and ``figures/NAME.pdf``.

        ``data`` is the name under which the numbers behind it are saved as CSV, if they are.
        """
        self.figures[name] = figure
        width = max(round(figure.get_figwidth() * _PIXELS_PER_INCH), _LEAST_FIGURE_PIXELS)
        # The template calls this function, so that the figure is drawn only when the page is.
        image = partial(self._render_figure, name)
        paths = [f"figures/{name}.pdf", f"figures/{name}.png"]
        if data:
            paths.append(f"tables/{data}.csv")
        block = {"kind": "figure", "image": image, "text": caption, "width": width}
        self._add_with_files(block, paths)

    def bars(
        self, shares: Sequence[tuple[str, float, Sequence[float] | None]], caption: str
    ) -> None:
        """Add a bar chart of the largest shares, in plain HTML that needs no plotting library.

        Each item is a name, its share as a fraction, and the two ends of its interval or None.
        """
        largest = sorted(shares, key=lambda bar: -bar[1])[:_MAX_BARS]
        if len(largest) < len(shares):
            caption += f" These are the largest {len(largest)}."
        widest = max(max(share, *(interval or [0])) for _, share, interval in largest)
        self._blocks.append(
            {"kind": "bars", "bars": largest, "scale": 100 / widest, "text": caption}
        )

    def _render_figure(self, name: str) -> str:
        """Draw the named figure's files unless that has been done, and return its PNG in base64."""
        if f"figures/{name}.png" not in self._files:
            for extension, content in self.figures[name].files().items():
                self._files[f"figures/{name}.{extension}"] = content
        return base64.b64encode(self._files[f"figures/{name}.png"]).decode()

    def table(
        self,
        table: DisplayTable,
        caption: str = "",
        name: str = "",
        data: pl.DataFrame | None = None,
    ) -> None:
        """Add a table. Of a very long table, the page shows only the first rows.

        With a ``name``, the whole table is also saved as ``tables/NAME.tex``, and any ``data`` as
        ``tables/NAME.csv``.
        """
        paths = []
        if name and data is not None:
            self.data(name, data)
            paths.append(f"tables/{name}.csv")
        if name:
            remarks = [caption, self._footnote]
            self._files[f"tables/{name}.tex"] = table.latex(remarks).encode()
            paths.append(f"tables/{name}.tex")
        if len(table.rows) > _MAX_TABLE_ROWS:
            caption += f" The first {_MAX_TABLE_ROWS} of {len(table.rows):,} rows."
        rows = table.rows[:_MAX_TABLE_ROWS]
        self._add_with_files(
            {"kind": "table", "table": table, "rows": rows, "text": caption}, paths
        )

    def data(self, name: str, frame: pl.DataFrame) -> None:
        """Save a data frame as ``tables/NAME.csv``, without showing it on the page."""
        self._files[f"tables/{name}.csv"] = to_csv(frame).encode()

    def download(self, name: str, frame: pl.DataFrame, description: str) -> None:
        """Save a data frame as ``tables/NAME.csv``, and add a line that links to it."""
        self.data(name, frame)
        self._add_with_files({"kind": "download", "text": description}, [f"tables/{name}.csv"])

    def html(self) -> str:
        """Return the page as HTML, with its figures drawn and embedded."""
        return _TEMPLATES.get_template("page.html").render(
            title=self.title, blocks=self._blocks, has_links=self.links_to_files
        )

    def files(self, name: str) -> dict[str, bytes]:
        """Return each file's content by relative path: figures, tables, and last the page itself.

        ``name`` is the page's file name. Nothing is written to disk.
        """
        html = self.html()  # This must come first, because it adds the figures' files.
        return self._files | {name: html.encode()}
