"""Tables as CSV, LaTeX and plain text, in which a user's text stays text."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, field

import polars as pl
import rich.table
from rich.console import Console
from rich.text import Text

from fedsweep.errors import printable


def to_csv(frame: pl.DataFrame, header: bool = True) -> str:
    """CSV in which text that a spreadsheet would run as a formula gets a leading apostrophe."""
    guarded = frame.with_columns(pl.col(pl.String).str.replace(r"^([=+\-@\t\r])", "'$1"))
    return guarded.write_csv(include_header=header)


def span(ends: Sequence[float] | None, spec: str) -> str:
    """An interval as text, with both ends in this format."""
    return "–" if ends is None else f"{ends[0]:{spec}} to {ends[1]:{spec}}"


@dataclass(frozen=True)
class Cell:
    """``note`` is small print, such as an interval. ``span`` is a number of columns."""

    text: str
    note: str = ""
    bold: bool = False
    underline: bool = False
    span: int = 1


Row = Sequence[Cell | str]


@dataclass(frozen=True)
class DisplayTable:
    """A table for display. The first ``labels`` columns are text and the rest are numbers.

    ``breaks`` are the numbers of the rows that start a new block.
    """

    header: Sequence[Row]
    rows: Sequence[Row]
    labels: int = 1
    breaks: Sequence[int] = field(default_factory=tuple)

    @staticmethod
    def cells(row: Row) -> list[Cell]:
        return [Cell(cell) if isinstance(cell, str) else cell for cell in row]

    @property
    def width(self) -> int:
        return sum(cell.span for cell in self.cells(self.header[-1]))

    def latex(self) -> str:
        """A file that compiles on its own, and that a paper can also ``\\input``."""
        lines = [rf"\begin{{tabular}}{{{'l' * self.labels}{'r' * (self.width - self.labels)}}}"]
        lines += [r"\hline", *map(self._latex_row, self.header), r"\hline"]
        for number, row in enumerate(self.rows):
            lines += [r"\hline"] * (number > 0 and number in self.breaks) + [self._latex_row(row)]
        return _LATEX_FILE.replace("TABLE", "\n".join([*lines, r"\hline", r"\end{tabular}"]))

    def _latex_row(self, row: Row) -> str:
        texts = []
        for cell in self.cells(row):
            text = f"{{{latex_text(cell.text)}}}"
            text = rf"{{\underline{text}}}" if cell.underline else text
            text = rf"{{\textbf{text}}}" if cell.bold else text
            text += rf" {{\scriptsize({latex_text(cell.note)})}}" * bool(cell.note)
            texts.append(rf"\multicolumn{{{cell.span}}}{{c}}{text}" if cell.span > 1 else text)
        return " & ".join(texts) + r" \\"

    def text(self) -> str:
        """Aligned columns for a terminal, without the small print."""
        grid = rich.table.Table.grid(padding=(0, 2, 0, 0))
        for column in range(self.width):
            grid.add_column(justify="left" if column < self.labels else "right")
        for row in map(self.cells, (*self.header, *self.rows)):
            texts = (text for cell in row for text in (cell.text, *[""] * (cell.span - 1)))
            grid.add_row(*(Text(printable(text)) for text in texts))
        lines = Console(width=10**6).render_lines(grid, pad=False)
        return "\n".join("".join(part.text for part in line).rstrip() for line in lines)


_LATEX_FILE = r"""% Compile this file, or \input it into a document.
\expandafter\ifx\csname @onlypreamble\expandafter\endcsname\csname @notprerr\endcsname
  \let\fedsweepend\relax
\else
  \documentclass{article}
  \usepackage[a3paper,landscape,margin=1cm]{geometry}
  \pagestyle{empty}
  \def\fedsweepend{\end{document}}
  \begin{document}
\fi
TABLE
\fedsweepend
"""

_LATEX = {
    **{character: "\\" + character for character in "&%$#_{}"},
    **{character: f"${character}$" for character in "<>|"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    '"': r"\texttt{\char34}",
    "α": r"$\alpha$",
    "×": r"$\times$",
    "−": "$-$",
    "–": "--",
    "±": r"$\pm$",
}


def latex_text(text: str) -> str:
    """Text for pdfLaTeX's default fonts. A character that they lack appears as its code point."""

    def escaped(character: str) -> str:
        if character in _LATEX:
            return _LATEX[character]
        letter = unicodedata.normalize("NFD", character)[0]
        accented = "À" <= character <= "ÿ" and (letter.isascii() or character in "ßæÆøØ")
        return character if " " <= character <= "~" or accented else f"[U+{ord(character):04X}]"

    return "".join(map(escaped, re.sub(r"\s", " ", text)))
