"""This module reports on the direction rule: how much steadier it is, and where it fails."""

from collections.abc import Iterator

import polars as pl

from fedsweep.errors import counted
from fedsweep.games.direction import DIRECTION, MOST_OVERLAP
from fedsweep.pages.page import Page
from fedsweep.results.axes import run_title
from fedsweep.sweep.analysis.measures import STRATEGY_CHANGE, Measures
from fedsweep.sweep.report.layouts import listing

_MOST_NAMED = 12
"""The page names at most this many of the runs whose effects do not add up."""


def strategy_effect_removed(measures: Measures) -> Iterator[str]:
    """Yield a sentence on how much of the strategy's effect on payouts the direction rule removes.

    Nothing is yielded unless the sweep compares strategies by both that rule and Shapley values.
    """
    by_rule = measures.moves_by_condition.filter(change=STRATEGY_CHANGE, axis="valuation")
    moved = dict(by_rule["value", "budget_moved"].rows())
    by_shapley = moved.get("own", moved.get("neutral"))
    if DIRECTION not in moved or not by_shapley:
        return
    removed = 1 - moved[DIRECTION] / by_shapley
    amount = f"{removed:.0%}" if removed > 0 else "none"
    yield (
        f"The direction rule removes {amount} of the strategy's effect: under it, another strategy "
        f"moves {moved[DIRECTION]:.1%} of the budget, against {by_shapley:.1%} under Shapley "
        "values."
    )


def overlap_warning(measures: Measures) -> Iterator[str]:
    """Yield a sentence that counts the runs in which the direction rule must not pay, if any."""
    adds_up = measures.runs["adds_up"].drop_nulls()
    if not adds_up.all():
        yield (
            f"In {(~adds_up).sum():,} of {counted(len(adds_up), 'run')} of the direction rule, the "
            f"clients' effects do not add up (an overlap above {MOST_OVERLAP:g}), as when clients "
            "hold very different data. A payout refuses those runs, and their shares in this "
            "report cannot be trusted."
        )


def direction_rule(page: Page, measures: Measures) -> None:
    """Add the section that shows in which runs the direction rule can be trusted."""
    runs = measures.runs.drop_nulls("overlap")
    if runs.is_empty():
        return
    page.heading("Can the direction rule be trusted here?")
    page.paragraph(
        "The direction rule scales the clients' updates to one length, and values each by how much "
        "higher the loss is without it. That is sound only if those effects add up. Their overlap "
        "is their sum over the gain of all updates together. It is about 0.6 where clients hold "
        f"similar data, and above {MOST_OVERLAP:g} the rule does not pay."
    )
    labels = {"panel": "Dataset", "alpha": "α"} if runs["alpha"].count() else {"panel": "Dataset"}
    table = runs.group_by(*labels, maintain_order=True).agg(
        runs=pl.len(),
        median_overlap=pl.col("overlap").median(),
        largest_overlap=pl.col("overlap").max(),
        refused=(~pl.col("adds_up")).sum(),
    )
    shown = table.with_columns(
        pl.col("runs", "refused").cast(pl.String),
        *(_overlap_texts(table[name]) for name in ("median_overlap", "largest_overlap")),
    )
    values = {
        "runs": "Runs",
        "median_overlap": "Median overlap",
        "largest_overlap": "Largest overlap",
        "refused": "Runs that do not add up",
    }
    caption = "The overlap is ∞ if the updates together never lowered the loss."
    page.table(listing(shown, labels, values), caption, "overlap", table)
    _name_refused_runs(page, runs.filter(~pl.col("adds_up")))


def _overlap_texts(overlaps: pl.Series) -> pl.Series:
    """Return a column of overlaps as text with two decimals, or "∞" for one without a bound."""
    texts = [f"{overlap:.2f}" if overlap < float("inf") else "∞" for overlap in overlaps]
    return pl.Series(overlaps.name, texts, pl.String)


def _name_refused_runs(page: Page, refused: pl.DataFrame) -> None:
    """List the first few of the runs whose effects do not add up, each with its overlap."""
    if refused.is_empty():
        return
    page.warning(
        "The direction rule must not pay the runs below. “fedsweep export DIR contributions” marks "
        "all such runs in its column adds_up."
    )
    named = refused.head(_MOST_NAMED)
    overlaps = _overlap_texts(named["overlap"])
    lines = [
        f"{run_title(run)}: overlap {overlap}"
        for run, overlap in zip(named.to_dicts(), overlaps, strict=True)
    ]
    if len(refused) > len(named):
        lines.append(f"and {len(refused) - len(named):,} more")
    page.bullets(lines)
