"""A figure with a panel for each dataset, variant and α, so that none of them is pooled."""

import textwrap
from typing import Any

import polars as pl

from fedsweep.pages.canvas import Plot, distinct, panels

MOST_PANELS = 24


class Facets:
    """Rows with ``panel``, ``alpha`` and ``local_epochs``, divided among panels.

    Local epochs get panels of their own where there is room. ``caption`` says what is not shown.
    """

    def __init__(self, rows: pl.DataFrame) -> None:
        by, self.caption = ["panel", "local_epochs", "alpha"], ""
        if (several := rows["local_epochs"].n_unique() > 1) and rows.n_unique(by) > MOST_PANELS:
            self.caption = " Each panel pools the values of e, the local epochs."
        if self.caption or not several:
            rows = rows.with_columns(local_epochs=None)
        order = rows["panel"].unique(maintain_order=True).to_list()
        parts = sorted(
            rows.partition_by(by, as_dict=True).items(),
            key=lambda part: (order.index(part[0][0]), part[0][1] or 0, part[0][2] or 0),
        )
        if len(parts) > MOST_PANELS:
            self.caption += (
                f" These are the first {MOST_PANELS} of {len(parts):,} panels; “--where” chooses "
                "others."
            )
        self._parts = dict(parts[:MOST_PANELS])
        self.rows = pl.concat(self._parts.values())

    def draw(
        self, height: float, sharey: bool = True
    ) -> tuple[Plot, list[tuple[Any, pl.DataFrame]]]:
        """The figure, with a column for each α if they are few, and each panel with its rows."""
        count, alphas = len(self._parts), self.rows["alpha"].n_unique()
        columns = alphas if 2 <= alphas <= 4 and not count % alphas else 2 if count == 4 else 3
        width = {1: 6.5, 2: 4.2}.get(min(columns, count), 3.3)
        figure, axes = panels(count, columns, (width, height), sharex=True, sharey=sharey)
        names = distinct([panel for panel, _, _ in self._parts], 90)
        for ax, name, (_, epochs, alpha) in zip(axes, names, self._parts, strict=True):
            more = [f"e\xa0=\xa0{epochs}"] * bool(epochs) + [f"α\xa0=\xa0{alpha or 0:g}"] * bool(
                alpha
            )
            ax.set_title(textwrap.fill(", ".join([name, *more]), round(11 * width)), size="medium")
        return figure, list(zip(axes, self._parts.values(), strict=True))
