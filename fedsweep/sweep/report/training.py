"""This module writes the report of a sweep that only trained, and valued no clients."""

import numpy as np

from fedsweep.errors import counted
from fedsweep.metrics import title
from fedsweep.pages.canvas import theme
from fedsweep.pages.page import Page
from fedsweep.results.record import Record, Scan
from fedsweep.sweep.analysis.intervals import means
from fedsweep.sweep.analysis.sample import Sample, load_sample
from fedsweep.sweep.report import figures
from fedsweep.sweep.report.layouts import listing, score_heading
from fedsweep.sweep.valuation.variation import group_means, half_width

CURVE_CAPTION = "A line is the mean, and a band its 95% interval over seeds, or else over repeats."


def compose_training_report(record: Record, scan: Scan) -> tuple[Page, str]:
    """Return a page with the final scores and the learning curves, and its summary as text."""
    sample = load_sample(record, scan, conventions=None)
    metric = sample.metric
    lead = (
        f"This sweep trained {counted(len(sample.runs), 'federation')} and valued no clients. For "
        "their shares, set valuation.rule to own or direction."
    )
    scores = means(sample.runs, ["panel", "alpha", "local_epochs", "strategy"], "score")
    scores = sample.with_metric_name(scores)
    labels = {"panel": "Dataset", "alpha": "α", "local_epochs": "Epochs", "strategy": "Strategy"}
    labels = {name: heading for name, heading in labels.items() if scores[name].count()}
    table = listing(scores, labels, {metric: score_heading(metric)})

    page = Page(f"{record.manifest['name']}: what the models learned", links_to_files=True)
    page.lead(lead)
    if sample.left_out:
        reasons = "; ".join(f"{count:,} {reason}" for reason, count in sample.left_out.items())
        page.warning(f"Runs that are left out: {reasons}.")
    caption = "On test data, after the last round. Small print is the 95% interval over seeds."
    page.table(table, caption, metric, scores)
    with theme():
        page.figure(
            "learning_curves",
            figures.learning_curves(mean_curves(sample, sample.runs.row(0, named=True)), metric),
            f"The model's test {title(metric)} after each round, with the first row's settings. "
            + CURVE_CAPTION,
        )
    return page, f"{lead}\n\n{table.text()}"


def mean_curves(sample: Sample, example: dict[str, object]) -> dict[str, np.ndarray]:
    """Return each strategy's score by round, over the runs with the ``example``'s settings.

    An array has the rows mean, low and high, where the last two are the ends of a 95% interval, or
    NaN for a single run.
    """
    runs = sample.runs
    for axis in sample.axes.trial:
        if axis != "seed":
            runs = runs.filter(runs[axis].eq_missing(example[axis]))
    curves = {}
    for (strategy,), strategy_runs in runs.sort("order").group_by("strategy", maintain_order=True):
        longest = strategy_runs.filter(rounds=strategy_runs["rounds"].max())
        run_curves = [sample.stored[index].curves[sample.metric] for index in longest["index"]]
        independent = longest["seed" if longest["seed"].n_unique() > 1 else "replicate"]
        by_group = group_means(independent.to_list(), np.array(run_curves))
        mean, count = by_group.mean(axis=0), len(by_group)
        margin = np.full_like(mean, np.nan)
        if count > 1:
            margin = half_width(by_group.std(axis=0, ddof=1) / np.sqrt(count), count)
        curves[str(strategy)] = np.array([mean, mean - margin, mean + margin])
    return curves
