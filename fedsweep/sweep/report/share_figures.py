"""This module draws who contributed how much. Call it inside ``canvas.theme``."""

from collections.abc import Sequence

import numpy as np
import seaborn as sns
from matplotlib.ticker import MaxNLocator

from fedsweep.pages.canvas import Plot, panels, shorten_labels

MOST_CLIENTS = 60
"""The most clients drawn in one figure. The tables beside it hold all of them."""


def share_bars(clients: Sequence[tuple[str, float, Sequence[float] | None]]) -> Plot:
    """Draw a bar for each client's (name, share, interval or None), the largest share first."""
    ranked = sorted(clients, key=lambda client: -client[1])[:MOST_CLIENTS]
    row_height = 0.36 if len(ranked) < 13 else 0.19
    figure, (ax,) = panels(1, 1, (7.5, 0.5 + len(ranked) * row_height))
    ax.barh(range(len(ranked)), [100 * share for _, share, _ in ranked], 0.7, alpha=0.8)
    for row, (_, share, interval) in enumerate(ranked):
        if interval is not None:
            ax.hlines(row, 100 * interval[0], 100 * interval[1], color="0.15")
        end = 100 * max(share, interval[1] if interval else 0, 0)
        ax.annotate(f"{share:.1%}", (end, row), (4, 0), textcoords="offset points", va="center")
    ax.set_yticks(range(len(ranked)), shorten_labels([name for name, _, _ in ranked], 40))
    ax.margins(x=0.1)
    label = "Share, %"
    if len(ranked) < len(clients):
        label += f" (the largest {len(ranked)} of {len(clients)})"
    ax.set(xlabel=label, ylim=(len(ranked) - 0.4, -0.6))
    return figure


def values_by_round(names: Sequence[str], values: np.ndarray, unit: str) -> Plot:
    """Draw a heat map of values (rounds × clients), with ``unit`` as the colour bar's label."""
    from matplotlib.colors import FuncNorm

    order = np.argsort(-values.sum(axis=0), kind="stable")[:MOST_CLIENTS]
    row_height = 0.3 if len(order) < 13 else 0.17
    figure, (ax,) = panels(1, 1, (7.5, 1.1 + len(order) * row_height))
    largest = float(np.abs(values).max()) or 1.0
    image = ax.imshow(
        values.T[order],
        cmap=sns.color_palette("vlag_r", as_cmap=True),
        # Early rounds dwarf the rest, so the colours follow square roots.
        norm=FuncNorm((_signed_root, _signed_square), -largest, largest),
        aspect="auto",
        interpolation="nearest",
        extent=(0.5, len(values) + 0.5, len(order) - 0.5, -0.5),
    )
    ax.set_yticks(range(len(order)), shorten_labels([names[client] for client in order], 40))
    ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    ax.set(xlabel="Round", ylabel="Client")
    ticks = [float(f"{largest * fraction:.1g}") for fraction in (-0.6, -0.15, 0, 0.15, 0.6)]
    figure.colorbar(image, label=unit, ticks=ticks, format="%g", aspect=12 + len(order) // 2)
    return figure


def _signed_root(values: np.ndarray) -> np.ndarray:
    """Return the square root of each value's size, with the value's sign."""
    return np.sign(values) * np.sqrt(np.abs(values))


def _signed_square(values: np.ndarray) -> np.ndarray:
    """Return the square of each value, with the value's sign."""
    return np.sign(values) * np.square(values)
