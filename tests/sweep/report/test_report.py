import csv
import html
import re
import shutil
import subprocess
import sys
from itertools import product
from pathlib import Path

import numpy as np
import polars as pl
import pytest

import fedsweep
from fedsweep import InputError
from fedsweep.api.reporting import write_report
from fedsweep.results.record import Record
from fedsweep.sweep.analysis.measures import Measures
from fedsweep.sweep.report.findings import findings
from fedsweep.sweep.report.page import compose
from tests.support import ROOT, store

LABELS = ["FedAvg", "<b>a&b_%", r"=$\bad{$ #~^ 中é", "_[x]"]


def report(folder, **options):
    record = Record.open(folder)
    written = write_report(record, record.scan(), options, record.folder / "report")
    page, summary = Path(written["report"]), written["summary"]
    return page.read_text(), " ".join(summary.split())


def summary_of(folder, **options):
    """Its findings alone, with no figure saved."""
    record = Record.open(folder)
    return " ".join(compose(record, record.scan(), options)[1].split())


def run(rng, **axes):
    return {"values": rng.uniform(0, 0.05, (4, 5)), "sizes": [10, 20, 30, 40, 50], **axes}


@pytest.fixture(scope="module")
def full(tmp_path_factory):
    rng, folder = np.random.default_rng(0), tmp_path_factory.mktemp("full")
    runs = [
        run(rng, dataset="mnist", local_epochs=2, alpha=a, seed=s, strategy=label, replicate=r)
        for a in (1.0, 10.0)
        for s in range(3)
        for r in range(2)
        for label in LABELS
    ]
    runs[0]["status"], runs[5]["status"], runs[6]["status"] = "diverged", "failed", "pending"
    runs.append(run(rng, scenario="free_rider", planted=0))
    store(folder, runs, name="<i>study</i>")
    return folder / "report", *report(folder)


def test_one_self_contained_page_with_files_beside_it(full):
    folder, page, _ = full
    assert not re.search(r'src="(?!data:)', page)
    linked = set(re.findall(r'href="(?!data:|#)([^"]*)"', page))
    saved = {path.relative_to(folder).as_posix() for path in folder.glob("*/*")}
    assert linked == saved
    for name in (
        "halting_density",
        "discrepancies_by_dataset",
        "discrepancies_by_pair",
        "noise_floor",
    ):
        assert (folder / "figures" / f"{name}.png").read_bytes().startswith(b"\x89PNG")
        assert (folder / "figures" / f"{name}.pdf").read_bytes().startswith(b"%PDF")
    assert "size is no longer the ground truth" in page


def test_it_counts_what_it_left_out(full):
    assert "46 of 49 runs (left out: 1 diverged (NaN or infinity); 1 failed; 1 not fin" in full[2]


def test_published_figures_stand_beside_ours(full):
    table = pl.read_csv(full[0] / "tables" / "published.csv")
    assert table.sort("alpha")["published_squared_euclidean"].to_list() == pytest.approx(
        [0.0342, 0.013]
    )
    assert "On the Volatility of Shapley-Based" in full[1]


def test_labels_stay_text(full):
    folder, page, _ = full
    assert "<b>" not in page and "<i>" not in page
    assert all(label in html.unescape(page) for label in LABELS)
    stored = set(pl.read_csv(folder / "tables" / "distances.csv")["strategy"])
    assert stored == {"'" + label if label[0] == "=" else label for label in LABELS}
    assert r"$<$b$>$a\&b\_\%" in (folder / "tables" / "chebyshev.tex").read_text()


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_latex_compiles_alone_and_inside_a_paper(full, tmp_path):
    tables = sorted((full[0] / "tables").glob("*.tex"))
    inputs = "\n\n".join(rf"\input{{{table}}}" for table in tables)
    paper = tmp_path / "paper.tex"
    body = rf"\begin{{document}}{inputs}\typeout{{the end}}\end{{document}}"
    paper.write_text(rf"\documentclass{{article}}{body}")
    with_booktabs = tmp_path / "booktabs-paper.tex"
    with_booktabs.write_text(rf"\documentclass{{article}}\usepackage{{booktabs}}{body}")
    assert all(r"\toprule" + "\n" in table.read_text() for table in tables)
    for source in (full[0] / "tables" / "squared_euclidean.tex", with_booktabs, paper):
        command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", source]
        result = subprocess.run(command, cwd=tmp_path, capture_output=True)
        assert result.returncode == 0, result.stdout[-1500:]
    assert len(tables) >= 8 and b"the end" in result.stdout


@pytest.mark.slow
@pytest.mark.parametrize(
    ("axes", "options"),
    [
        ([{}], {}),
        ([{"strategy": "A"}, {"strategy": "B"}], {"halting_round": 9, "negatives": "raw"}),
        ([{"seed": 0}, {"seed": 1}], {"concept": "prenucleolus"}),
        ([{"alpha": None, "local_epochs": None}], {"utility": "loss"}),
    ],
)
def test_small_sweeps(tmp_path, axes, options):
    rng = np.random.default_rng(0)
    page, summary = report(store(tmp_path, [run(rng, **given) for given in axes]), **options)
    assert "not measured" in summary and "replicates: 3" in summary
    assert not re.search(r"\b(nan|inf|None)\b", re.sub(r'src="[^"]*"', "", page))


def test_nothing_finished(tmp_path):
    with pytest.raises(InputError, match="no finished run to report on: 1 failed"):
        report(store(tmp_path, [{"values": [[0.1, 0.1]], "status": "failed"}]))


@pytest.mark.parametrize(
    "script",
    [path for path in sorted(ROOT.glob("analysis/*.py")) if "vertical" not in path.name],
    ids=lambda p: p.stem,
)
def test_analysis_scripts(full, script, tmp_path):
    command = [sys.executable, script, full[0].parent]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    header, first, *_ = csv.reader(result.stdout.splitlines())
    assert len(header) == len(first) > 3


@pytest.mark.slow
def test_any_part_of_a_sweep_can_be_reported(tmp_path):
    rng = np.random.default_rng(0)
    grid = list(product((0, 1), (0, 1), ("A", "B", "FedRandom"), ("own", "neutral")))
    names = ("seed", "replicate", "strategy", "valuation")
    for case in range(40):
        done = rng.choice(len(grid), rng.integers(1, 7), replace=False)
        runs = [
            run(
                rng,
                **dict(zip(names, axes, strict=True)),
                status="done" if i in done else "pending",
            )
            for i, axes in enumerate(grid)
        ]
        measures = Measures.of(store(tmp_path / str(case), runs))
        assert f"rests on {len(done)} of 24 runs" in findings(measures)[-1]
        assert measures.effects["count"].sum() <= 15 and len(measures.moves_by_strategy) <= 6


def test_one_strategy_with_replicates(tmp_path):
    rng = np.random.default_rng(0)
    _, summary = report(store(tmp_path, [run(rng, replicate=r) for r in range(2)]))
    assert "none are compared" in summary and "noise floor of a single payout" in summary


def test_a_study_opens_with_its_findings_and_ends_with_one_federations_shares(full):
    folder, page, _ = full
    paid = fedsweep.payout(folder.parent, 100, dataset="mnist", alpha=1, seed=0)["clients"]
    first = pl.read_csv(folder / "tables" / "shares.csv").head(5)
    assert first["share"].to_list() == pytest.approx([client["share"] for client in paid])
    assert page.index("<li>") < page.index("<nav>") < page.index("Range over repeats")
    links = re.findall(r'href="#([^"]*)"', page)
    assert len(links) > 8 and all(f'id="{link}"' in page for link in links)


def test_figures_embed_truetype_and_latex_has_the_intervals(full):
    for pdf in (full[0] / "figures").glob("*.pdf"):
        assert b"/FontFile2" in pdf.read_bytes() and b"/Type3" not in pdf.read_bytes()
    row = pl.read_csv(full[0] / "tables" / "movement.csv").row(0, named=True)
    ends = f"({100 * row['budget_moved_low']:.1f} to {100 * row['budget_moved_high']:.1f})"
    assert ends in (full[0] / "tables" / "movement.tex").read_text()


def test_the_headline_is_what_two_payouts_differ_by(tmp_path):
    late = {"A": [0.3, 0.0], "B": [0.0, 0.3]}
    record = Record.open(
        store(tmp_path, [{"values": [[0.1, 0.1], v], "strategy": s} for s, v in late.items()])
    )
    config = {"report": {"empty": "zero", "halting_round": 1}}
    record.write_plan({"kind": "horizontal", "name": "x", "config": config}, record.plan())
    a, b = (fedsweep.payout(tmp_path, 100, strategy=s)["clients"][0]["amount"] for s in late)
    assert f"strategy moves {a - b:.1f}% of the budget" in summary_of(tmp_path) and a - b > 40
    assert "strategy moves 0.0%" in summary_of(tmp_path, halting_round=1)


def test_remedies_pair_runs_by_their_replicate(tmp_path):
    runs = [
        {"values": [[x, 0.5 - x]], "strategy": s, "replicate": r}
        for s in "AB"
        for r, x in enumerate((0.1, 0.2, 0.4))
    ]
    runs[0]["status"] = "failed"
    table = Measures.of(store(tmp_path, runs)).remedies
    assert table["between_strategies"].to_list() == [0, 0] and table["federations"][1] == 4
    assert table["between_replicates"][0] == pytest.approx((0.4 + 0.2 + 0.6 + 0.4) / 4)


def test_totals_that_nearly_cancel_are_flagged(tmp_path, capsys):
    store(tmp_path, [{"values": [[0.2, -0.1999999]]}, {"values": [[0.2, -0.05]], "seed": 1}])
    table = fedsweep.export(tmp_path, "contributions", negatives="raw")
    assert table["nearly_cancels"].to_list() == [True, True, False, False]
    assert "In 1 run the positive and negative totals nearly cancel" in capsys.readouterr().err
    assert "nearly cancel" in report(tmp_path, negatives="raw")[1]
    assert "nearly cancel" not in summary_of(tmp_path)
