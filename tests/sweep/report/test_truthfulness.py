"""What the report says of itself: its conventions, its rules, and its main results."""

import html
import re

import numpy as np
import pytest

import fedsweep
from fedsweep.pages.canvas import COLUMN_WIDTH
from fedsweep.results.record import Record
from tests.support import store
from tests.sweep.report.test_report import report, summary_of

BY_STRATEGY = {"A": [0.3, 0.2], "B": [0.29, 0.21], "Odd": [0.1, 0.4]}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    runs = []
    for seed in range(3):
        for strategy, values in BY_STRATEGY.items():
            same = {"seed": seed, "strategy": strategy, "sizes": [3, 2]}
            noisy = {"scenario": "label_noise", "planted": 0}
            runs += [
                {"values": [values], **same},
                {"values": [[0.31, 0.19]], "valuation": "neutral", **same},
                {"values": [values], **same, **noisy},
                {"values": [[0.01, 0.4]], "valuation": "neutral", **same, **noisy},
            ]
    record = Record.open(store(tmp_path_factory.mktemp("mixed"), runs))
    manifest = {"kind": "horizontal", "name": "x", "config": {"report": {"empty": "omit"}}}
    record.write_plan(manifest, record.plan())
    return record.folder


def test_every_table_and_figure_names_its_convention_and_no_column_claims_all_rules(folder):
    page, summary = report(folder)
    captions = re.findall(r"(?s)<figcaption>(.*?)</figcaption>", html.unescape(page))
    assert len(captions) > 20 and all("Convention: " in caption for caption in captions)
    for caption in captions:
        if caption.startswith(("Table II", "Figure")):
            assert "empty = omit" in caption
        if "tables/methods.csv" in caption or "tables/movement.csv" in caption:
            assert "empty = previous" in caption
    assert "two conventions" in summary
    movement = (folder / "report" / "tables" / "movement_by_condition.tex").read_text()
    assert "{Rule own}" in movement and "{All}" not in movement and "empty = previous" in movement


def test_the_opening_names_the_outlier_and_the_best_methods_with_their_figures(folder):
    summary = summary_of(folder)
    assert "is Odd: a change between it and another strategy moves 39.0%" in summary
    assert "one among the others 2.0%" in summary
    assert "from the size shares, is “shapley, neutral”, which misplaces 2.0%" in summary
    assert "“shapley, neutral” 1.00 (0.00 when clean); “shapley” 0.83 (0.83 when clean)" in summary


def test_the_findings_give_each_datasets_final_scores(tmp_path):
    gains = {("hard", "A"): [0.1, 0.2], ("hard", "B"): [0.5, 0.6], ("easy", "A"): [0.7, 0.8]}
    runs = [
        {"values": [[gain / 2, gain / 2]], "dataset": dataset, "strategy": strategy, "seed": seed}
        for (dataset, strategy), by_seed in gains.items()
        for seed, gain in enumerate(by_seed)
    ]
    summary = summary_of(store(tmp_path, runs))  # Every model starts at an accuracy of 10%.
    assert "On hard, the final models' mean accuracy ranges from 25.0% under A to 65.0%" in summary
    assert "On easy, the final models' mean accuracy is 85.0%." in summary


@pytest.mark.parametrize(("seeds", "has_density"), [(3, False), (20, True)])
def test_few_runs_are_points_and_many_a_density_with_a_band(tmp_path, seeds, has_density):
    rng = np.random.default_rng(0)
    runs = [
        {"values": rng.uniform(0, 0.05, (4, 3)), "seed": seed, "strategy": strategy}
        for seed in range(seeds)
        for strategy in "AB"
    ]
    figures = fedsweep.figures(store(tmp_path, runs))
    ax = figures["halting_density"].axes[0]
    assert max(len(line.get_xdata()) for line in ax.lines) == (201 if has_density else seeds)
    assert any("Poly" in type(drawn).__name__ for drawn in ax.collections) == has_density
    assert len(figures["learning_curves"].axes[0].collections) == 2
    assert figures["discrepancies_by_pair"].get_figwidth() == COLUMN_WIDTH
