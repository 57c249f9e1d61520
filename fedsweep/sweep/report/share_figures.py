"""Figures of who contributed how much. Call them inside ``canvas.theme``."""

from collections.abc import Sequence

import numpy as np
import seaborn as sns
from matplotlib.ticker import MaxNLocator

from fedsweep.pages.canvas import Plot, distinct, panels

MOST_CLIENTS = 60
"""The most clients drawn in one figure. The tables beside it hold all of them."""


def share_bars(clients: Sequence[tuple[str, float, Sequence[float] | None]]) -> Plot:
    """Names, shares and their intervals, the largest first."""
    ranked = sorted(clients, key=lambda client: -client[1])[:MOST_CLIENTS]
    figure, (ax,) = panels(1, 1, (7.5, 0.5 + len(ranked) * (0.36 if len(ranked) < 13 else 0.19)))
    ax.barh(range(len(ranked)), [100 * share for _, share, _ in ranked], 0.7, alpha=0.8)
    for place, (_, share, interval) in enumerate(ranked):
        if interval is not None:
            ax.hlines(place, 100 * interval[0], 100 * interval[1], color="0.15")
        end = 100 * max(share, interval[1] if interval else 0, 0)
        ax.annotate(f"{share:.1%}", (end, place), (4, 0), textcoords="offset points", va="center")
    ax.set_yticks(range(len(ranked)), distinct([name for name, _, _ in ranked], 40))
    ax.margins(x=0.1)
    shown = f" (the largest {len(ranked)} of {len(clients)})" * (len(ranked) < len(clients))
    ax.set(xlabel=f"Share, %{shown}", ylim=(len(ranked) - 0.4, -0.6))
    return figure


def values_by_round(names: Sequence[str], values: np.ndarray, unit: str) -> Plot:
    """A heat map of values (rounds × clients). Early rounds dwarf the rest, so it goes by roots."""
    from matplotlib.colors import FuncNorm

    order = np.argsort(-values.sum(axis=0), kind="stable")[:MOST_CLIENTS]
    figure, (ax,) = panels(1, 1, (7.5, 1.1 + len(order) * (0.3 if len(order) < 13 else 0.17)))
    most = float(np.abs(values).max()) or 1.0
    roots = (lambda x: np.sign(x) * np.sqrt(np.abs(x)), lambda x: np.sign(x) * np.square(x))
    image = ax.imshow(
        values.T[order],
        cmap=sns.color_palette("vlag_r", as_cmap=True),
        norm=FuncNorm(roots, -most, most),
        aspect="auto",
        interpolation="nearest",
        extent=(0.5, len(values) + 0.5, len(order) - 0.5, -0.5),
    )
    ax.set_yticks(range(len(order)), distinct([names[client] for client in order], 40))
    ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    ax.set(xlabel="Round", ylabel="Client")
    ticks = [float(f"{most * part:.1g}") for part in (-0.6, -0.15, 0, 0.15, 0.6)]
    figure.colorbar(image, label=unit, ticks=ticks, format="%g", aspect=12 + len(order) // 2)
    return figure
