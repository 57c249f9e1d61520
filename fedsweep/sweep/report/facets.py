"""This module gives a figure a panel for each dataset, variant and α, so that none is pooled."""

import textwrap
from typing import Any

import polars as pl

from fedsweep.pages.canvas import Plot, panels, shorten_labels

MOST_PANELS = 24
_PANEL_KEYS = ["panel", "local_epochs", "alpha"]


class Facets:
    """The rows of a table, divided among the panels of a figure by dataset, variant and α.

    Each number of local epochs gets panels of its own where there is room.

    Attributes:
        rows: The rows that some panel shows.
        caption: Sentences, each led by a space, on what is pooled or not shown.
    """

    def __init__(self, rows: pl.DataFrame) -> None:
        """Divide a table's rows among the panels of a figure, by dataset, local epochs and α.

        ``rows`` needs the columns ``panel`` (the dataset's name with any unusual settings),
        ``local_epochs`` and ``alpha`` (the Dirichlet concentration of the partition).
        """
        self.caption = ""
        epochs_vary = rows["local_epochs"].n_unique() > 1
        pools_epochs = epochs_vary and rows.n_unique(_PANEL_KEYS) > MOST_PANELS
        if pools_epochs:
            self.caption = " Each panel pools the values of e, the local epochs."
        if pools_epochs or not epochs_vary:
            rows = rows.with_columns(local_epochs=None)
        names = rows["panel"].unique(maintain_order=True).to_list()

        def position(key: tuple[Any, ...]) -> tuple[int, int, float]:
            """Order the panels by dataset and variant, then by local epochs, then by α."""
            name, epochs, alpha = key
            return names.index(name), epochs or 0, alpha or 0

        parts = rows.partition_by(_PANEL_KEYS, as_dict=True)
        if len(parts) > MOST_PANELS:
            self.caption += (
                f" These are the first {MOST_PANELS} of {len(parts):,} panels; “--where” chooses "
                "others."
            )
        self._parts = {key: parts[key] for key in sorted(parts, key=position)[:MOST_PANELS]}
        self.rows = pl.concat(self._parts.values())

    def draw(
        self, height: float, sharey: bool = True
    ) -> tuple[Plot, list[tuple[Any, pl.DataFrame]]]:
        """Return a figure of empty, titled panels, and each panel's matplotlib axes with its rows.

        ``height`` is that of one panel, in inches.
        """
        count = len(self._parts)
        columns = self._column_count()
        width = {1: 6.5, 2: 4.2}.get(min(columns, count), 3.3)
        figure, axes = panels(count, columns, (width, height), sharex=True, sharey=sharey)
        names = shorten_labels([panel for panel, _, _ in self._parts], 90)
        for ax, name, (_, epochs, alpha) in zip(axes, names, self._parts, strict=True):
            title = name
            if epochs:
                title += f", e\xa0=\xa0{epochs}"
            if alpha:
                title += f", α\xa0=\xa0{alpha:g}"
            ax.set_title(textwrap.fill(title, round(11 * width)), size="medium")
        return figure, list(zip(axes, self._parts.values(), strict=True))

    def _column_count(self) -> int:
        """Return the number of columns in the figure's grid of subplots.

        If the data has two to four values of the Dirichlet concentration α and they fill whole
        rows, each gets a column. Otherwise there are 2 columns for four subplots, and 3 for any
        other number.
        """
        count = len(self._parts)
        alphas = self.rows["alpha"].n_unique()
        if 2 <= alphas <= 4 and count % alphas == 0:
            return alphas
        return 2 if count == 4 else 3
