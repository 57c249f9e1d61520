"""Write tables as CSV, LaTeX and plain text, so that no text of a user's is run as a command."""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import polars as pl
import rich.table
from rich.console import Console
from rich.text import Text

from fedsweep.errors import printable


def to_csv(frame: pl.DataFrame, header: bool = True) -> str:
    """Return a data frame as CSV that is safe to open in a spreadsheet.

    Text that a spreadsheet would run as a formula gets an apostrophe in front.
    """
    formula = r"^([=+\-@\t\r])"
    # Text columns repeat a few values, so it is much quicker to look first at the distinct ones.
    texts = frame.select(pl.col(pl.String))
    risky = [column.name for column in texts if column.unique().str.contains(formula).any()]
    guarded = frame.with_columns(frame[name].str.replace(formula, "'$1") for name in risky)
    return guarded.write_csv(include_header=header)


def format_interval(ends: Sequence[float] | None, spec: str) -> str:
    """Return an interval as "LOW to HIGH" in the number format ``spec``, or a dash for None."""
    return "–" if ends is None else f"{ends[0]:{spec}} to {ends[1]:{spec}}"


@dataclass(frozen=True)
class Cell:
    """One cell of a table for display.

    Attributes:
        text: The cell's content.
        note: Small print to go with the text, such as a confidence interval.
        bold: Whether the text is bold.
        underline: Whether the text is underlined.
        span: How many columns the cell covers.
    """

    text: str
    note: str = ""
    bold: bool = False
    underline: bool = False
    span: int = 1


Row = Sequence[Cell | str]


@dataclass(frozen=True)
class DisplayTable:
    """A table of formatted text, which can be shown in HTML, in LaTeX or in a terminal.

    Attributes:
        header: The rows of column headings.
        rows: The rows of the body.
        labels: How many leading columns hold text and are aligned left. The rest hold numbers.
        breaks: The indices of the rows that start a new group, and so have a rule above them.
    """

    header: Sequence[Row]
    rows: Sequence[Row]
    labels: int = 1
    breaks: Sequence[int] = field(default_factory=tuple)

    @staticmethod
    def cells(row: Row) -> list[Cell]:
        """Return a table's row as a list of ``Cell`` objects, which hold a text and its formatting.

        Each plain string in ``row`` becomes an unformatted cell, and existing cells are kept.
        """
        return [Cell(cell) if isinstance(cell, str) else cell for cell in row]

    @property
    def width(self) -> int:
        """The number of columns."""
        return sum(cell.span for cell in self.cells(self.header[-1]))

    def latex(self, remarks: Sequence[str] = ()) -> str:
        """Return the table as a LaTeX file that compiles alone, and that a paper can also input.

        Each of ``remarks``, such as the caption, becomes a comment above the table.
        """
        alignments = "l" * self.labels + "r" * (self.width - self.labels)
        lines = [rf"\begin{{tabular}}{{{alignments}}}", r"\toprule"]
        for row in self.header:
            lines += [self._latex_row(row), *self._rules_under_spans(row)]
        lines.append(r"\midrule")
        for index, row in enumerate(self.rows):
            if index > 0 and index in self.breaks:
                lines.append(r"\midrule")
            lines.append(self._latex_row(row))
        lines += [r"\bottomrule", r"\end{tabular}"]
        comments = [f"% {escape_latex(remark)}" for remark in remarks if remark]
        return _LATEX_FILE.replace("TABLE", "\n".join([*comments, *lines]))

    def _rules_under_spans(self, row: Row) -> Iterator[str]:
        """Yield the LaTeX for a rule under each of a row's headings that covers several columns."""
        last = 0
        for cell in self.cells(row):
            first, last = last + 1, last + cell.span
            if cell.span > 1 and cell.text:
                yield rf"\cmidrule(lr){{{first}-{last}}}"

    def _latex_row(self, row: Row) -> str:
        """Return one row as a line of a LaTeX tabular."""
        return " & ".join(map(_latex_cell, self.cells(row))) + r" \\"

    def text(self) -> str:
        """Return the table as aligned plain text for a terminal, without the cells' small print."""
        grid = rich.table.Table.grid(padding=(0, 2, 0, 0))
        for column in range(self.width):
            grid.add_column(justify="left" if column < self.labels else "right")
        for row in [*self.header, *self.rows]:
            texts = []
            for cell in self.cells(row):
                texts.append(cell.text)
                texts += [""] * (cell.span - 1)  # The further columns that the cell covers.
            grid.add_row(*[Text(printable(text)) for text in texts])
        # The console is so wide that no line is wrapped.
        rendered = Console(width=10**6).render_lines(grid, pad=False)
        lines = ["".join(segment.text for segment in line) for line in rendered]
        return "\n".join(line.rstrip() for line in lines)


_LATEX_FILE = r"""% Compile this file, or \input it into a document that loads booktabs.
\expandafter\ifx\csname @onlypreamble\expandafter\endcsname\csname @notprerr\endcsname
  \let\fedsweepend\relax
\else
  \documentclass{article}
  \usepackage[a3paper,landscape,margin=1cm]{geometry}
  \usepackage{booktabs}
  \pagestyle{empty}
  \def\fedsweepend{\end{document}}
  \begin{document}
\fi
\begingroup\ifdefined\toprule\else % Without booktabs, the rules are plain lines.
  \let\toprule\hline \let\midrule\hline \let\bottomrule\hline \def\cmidrule(#1){\cline}%
\fi
TABLE\endgroup
\fedsweepend
"""

_LATEX_ESCAPES = {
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


def _latex_cell(cell: Cell) -> str:
    """Return a cell as LaTeX, with its emphasis, its small print and its span of columns."""
    text = f"{{{escape_latex(cell.text)}}}"
    if cell.underline:
        text = rf"{{\underline{text}}}"
    if cell.bold:
        text = rf"{{\textbf{text}}}"
    if cell.note:
        text += rf" {{\scriptsize({escape_latex(cell.note)})}}"
    if cell.span > 1:
        text = rf"\multicolumn{{{cell.span}}}{{c}}{text}"
    return text


def escape_latex(text: str) -> str:
    """Return text as one line that pdfLaTeX prints literally in its default fonts.

    A character that those fonts lack is written as its code point.
    """
    return "".join(map(_escape_latex_character, re.sub(r"\s", " ", text)))


def _escape_latex_character(character: str) -> str:
    """Return the LaTeX that prints this character, or its code point if pdfLaTeX cannot."""
    if character in _LATEX_ESCAPES:
        return _LATEX_ESCAPES[character]
    is_printable_ascii = " " <= character <= "~"
    base_letter = unicodedata.normalize("NFD", character)[0]
    is_western_letter = "À" <= character <= "ÿ" and (base_letter.isascii() or character in "ßæÆøØ")
    if is_printable_ascii or is_western_letter:
        return character
    return f"[U+{ord(character):04X}]"
