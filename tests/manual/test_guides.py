"""Every guide works as it is written."""

import ast

import polars as pl
import pytest

import fedsweep
from tests.manual.guides import GUIDES, assert_shows, follow
from tests.support import ROOT, cli


def output_of(printed, start):
    return next(text for command, text in printed.items() if command.startswith(start))


def table_rows(guide, first_words):
    lines = (GUIDES / f"{guide}.md").read_text().splitlines()
    rows = [line for line in lines if line.startswith(first_words)]
    assert len(rows) == len(first_words)
    return rows


def test_every_guide_has_a_test():
    tested = {name.removeprefix("test_") for name in globals()}
    assert {page.stem.replace("-", "_") for page in GUIDES.iterdir()} <= tested


def test_other_words_or_another_order_are_noticed():
    assert_shows("4 runs,  1,200 to do.\nWait.\nDone", "6 runs, 2 to do.\n…\nDone")
    for shown in ("4 runs, 2 left.", "Done\n…\nWait."):
        with pytest.raises(AssertionError):
            assert_shows("4 runs, 2 to do.\nWait.\nDone", shown)


@pytest.mark.slow
def test_run_a_study(tmp_path):
    printed = follow("run-a-study", tmp_path)
    assert "108 of 108 runs done" in printed["fedsweep run study.yaml"]
    assert "144 runs, 36 to do" in output_of(printed, "fedsweep rerun")
    assert "shape: (48, 5)" in printed["python redraw.py"]
    assert (tmp_path / "noise.pdf").is_file() and (tmp_path / "shapley-only/index.html").is_file()
    pairs = pl.read_csv(tmp_path / "sweeps/study/report/tables/strategy_pairs.csv")
    yogi = pairs.filter(axis="valuation", strategy="FedAvg", strategy_b="FedYogi")
    moved = dict(yogi["value", "same_round"].rows())
    assert moved["own"] > 5 * moved["direction"]


def test_cluster(loopback, tmp_path):
    printed = follow("cluster", tmp_path, loopback.env)
    assert "4 of 4 runs done" in output_of(printed, "fedsweep status")
    assert (tmp_path / "sweeps/sweep/report/index.html").is_file()


@pytest.mark.slow
def test_own_model_and_data(tmp_path):
    printed = follow("own-model-and-data", tmp_path)
    assert "train 456, test 113, shape 30" in output_of(printed, "fedsweep check")
    runs = fedsweep.export(tmp_path / "sweeps" / "tumours", "runs")
    assert len(runs) == 18 and runs["auc"].min() > 0.95


@pytest.mark.slow
def test_compare_methods(tmp_path):
    printed = follow("compare-methods", tmp_path)
    folder = tmp_path / "sweeps" / "bench"
    table = pl.read_csv(folder / "report" / "tables" / "methods.csv")
    for method in ("mine:halfway", "mine:reputation", "cosine", "shapley", "shapley, gtg 24"):
        found = table.filter(method=method).row(0, named=True)
        assert all(found[key] > 0 for key in ("distance", "by_luck", "by_strategy", "seconds"))
        assert found["detection_auroc"] > found["clean_auroc"] + 0.1
        assert method in (folder / "report" / "index.html").read_text()
    assert table["method"][-1].endswith("retrained")
    in_notebook = ast.literal_eval(printed["python notebook.py"].splitlines()[-1])
    exported = pl.read_csv(output_of(printed, "fedsweep export").encode())
    assert in_notebook == exported["method"].to_list()
    assert b"Type3" not in (tmp_path / "removal.pdf").read_bytes()

    scores = fedsweep.export(folder, "measures")
    assert len(scores) == 32 * 2 * 6 * 5 and scores["value"].abs().max() <= 1
    code = tmp_path / "mine.py"
    code.write_text(code.read_text().replace("0.8", "0.7"))
    assert "data or code has changed" in cli("rerun", folder).stderr


@pytest.mark.slow
def test_record_flower(tmp_path):
    (tmp_path / "workflows").symlink_to(ROOT / "workflows")
    printed = output_of(follow("record-flower", tmp_path), "fedsweep payout")
    for row in table_rows("record-flower", ("island ", "north ", "south ")):
        assert row in printed


@pytest.mark.slow
def test_pay_partners(tmp_path):
    printed = output_of(follow("pay-partners", tmp_path), "fedsweep value")
    for row in table_rows("pay-partners", ("east ", "north ", "south ", "west ")):
        assert row in printed


@pytest.mark.slow
def test_private_summaries(tmp_path):
    follow("private-summaries", tmp_path)
    summaries = sorted(tmp_path.glob("Q3/*.json"))
    assert len(summaries) == 4
    assert fedsweep.verify(tmp_path / "sweeps" / "value", summaries=summaries)["holds"]


@pytest.mark.slow
def test_pay_vertical_parties(tmp_path):
    printed = output_of(follow("pay-vertical-parties", tmp_path), "fedsweep vertical")
    for row in table_rows("pay-vertical-parties", ("lab ", "practice ")):
        assert row in printed
