import json
import signal
import subprocess
from decimal import Decimal
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import StratifiedShuffleSplit
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import fedsweep
from fedsweep import InputError
from fedsweep.games.money import budget_moved
from fedsweep.runner.cluster import connected
from tests.support import FEDSWEEP, cli, cli_in_process, partners, shapley_by_orders, wait_until

pytestmark = pytest.mark.shared_ray


def files(folder, frames):
    folder.mkdir(exist_ok=True)
    for name, frame in frames.items():
        frame.write_csv(folder / f"{name}.csv")
    return [folder / f"{name}.csv" for name in frames]


def shares(found):
    return np.array([party["share"] for party in found["parties"].values()])


def said(found, words):
    return any(words in warning for warning in found["warnings"])


def test_from_files_to_a_statement_that_holds(tmp_path):
    frames = partners()
    frames["c"] = frames["c"].with_columns(pl.col("blood_level").shuffle(0))
    options = (
        "--label",
        "ill",
        "--budget",
        "999.99",
        "--within",
        0.02,
        "--json",
        "--method",
        "retrain",
    )
    result = cli_in_process("value", *files(tmp_path, frames), *options, cwd=tmp_path)
    found = json.loads(result.stdout)
    assert "take about" in result.stderr
    assert "Chose to score by AUC" in result.stderr and "After 8 replicates" in result.stderr
    parties = found["parties"]
    assert found["metric"] == "auc" and [p["rows"] for p in parties.values()] == [300] * 3
    assert sum(Decimal(str(p["amount"])) for p in parties.values()) == Decimal("999.99")
    assert parties["c"]["alone"] < parties["a"]["alone"] and shares(found).argmin() == 2
    for party in parties.values():
        low, high = party["share_interval"]
        assert 0 < party["luck"] <= 0.02 and low < party["share"] < high

    games = pl.read_csv(Path(found["statement"], "tables", "utilities.csv"))
    mean = games.group_by("coalition").agg(pl.mean("auc")).sort("coalition")["auc"].to_numpy()
    assert mean[0] == 0.5 and len(games) == 8 * found["replicates"]
    assert shares(found) == pytest.approx(shapley_by_orders(mean) / (mean[7] - 0.5))
    assert (parties["a"]["alone"], parties["a"]["without"]) == pytest.approx((mean[1], mean[6]))
    assert cli_in_process("verify", found["statement"]).returncode == 0

    # Its folder is a sweep's, and the order of the files decides nothing.
    paid = fedsweep.payout(found["folder"], "999.99")["clients"]
    assert [client["amount"] for client in paid] == [p["amount"] for p in parties.values()]
    again = cli_in_process("value", *files(tmp_path, frames)[::-1], *options, cwd=tmp_path)
    assert json.loads(again.stdout) == found and "Training" not in again.stderr
    assert (
        "has the largest share" in fedsweep.report(found["folder"], out=tmp_path / "r")["summary"]
    )


@pytest.mark.slow
def test_an_interrupted_valuation_resumes_to_the_same_answer(tmp_path):
    given = [*map(str, files(tmp_path, partners())), "--label", "ill", "--json"]
    given += ["--within", "0.0001", "--max-replicates", "60", "--method", "retrain"]
    command = [*FEDSWEEP, "value", *given, "--out", tmp_path / "out"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        kept = wait_until(lambda: list(tmp_path.glob("out/shards/*.parquet")))
        process.send_signal(signal.SIGINT)
        assert "To resume" in process.communicate()[1] and process.returncode == 130
    resumed, whole = (
        json.loads(cli("value", *given, "--out", tmp_path / o).stdout) for o in ("out", "o")
    )
    assert resumed["parties"] == whole["parties"] and all(file.exists() for file in kept)
    assert not whole["settled"] and said(
        whole, "Could not bring every share's run-to-run variation within ±0.01%"
    )


@pytest.mark.slow
def test_a_site_with_one_of_three_classes_earns_only_if_rows_are_pooled(tmp_path):
    rng = np.random.default_rng(0)
    x = rng.normal(size=900)
    grade = np.array(["low", "middle", "high"])[np.digitize(x + rng.normal(size=900), [-0.6, 0.6])]
    site = np.repeat(["a", "b", "c"], 300)
    table = {"x": x, "scanner": site == "c", "y": np.where(site == "c", "high", grade)}
    pl.DataFrame(table | {"site": site}).write_csv(path := tmp_path / "grades.csv")
    options = {"by": "site", "method": "retrain", "max_replicates": 8, "out": tmp_path / "out"}

    within = fedsweep.value(path, "y", **options)
    assert within["metric"] == "auc"
    assert shares(within)[2] == 0 and shares(within)[:2].min() > 0.3
    assert said(within, "'c' have one label") and fedsweep.verify(within["statement"])["holds"]
    assert not np.signbit(within["parties"]["c"]["share_interval"]).any()
    assert shares(fedsweep.value(path, "y", pooled=True, **options))[2] > 0.1


@pytest.mark.slow
def test_what_it_warns_of(tmp_path):
    def value(name, frames, replicates=4, **options):
        given = files(tmp_path / name, frames)
        options |= {"out": tmp_path / "out", "max_replicates": replicates, "method": "retrain"}
        return fedsweep.value(given, "ill", **options)

    frames, flipped = partners("abcd"), pl.col("ill").replace({"yes": "no", "no": "yes"})
    test = files(tmp_path, partners(["test"], 2000, seed=1))[0]
    with connected(None):
        alike = value("alike", frames, 16, test=test)
        assert said(alike, "barely beats its best member") and not said(alike, "harms")
        assert np.abs(shares(alike) - 0.25).max() < 0.02

        halves = {"a": frames["a"][:150], "a2": frames["a"][150:]}
        split = value("split", frames | halves, 16, test=test)["parties"]
        assert said(alike, "would gain by splitting into two")
        gained = split["a"]["share"] + split["a2"]["share"]
        assert alike["parties"]["a"]["share_as_two"] == pytest.approx(gained, abs=0.02)

        wrong = value(
            "wrong",
            frames | {"d": frames["d"].with_columns(flipped)},
            test=test,
            keep_columns="ill",
        )
        assert said(wrong, "'d' harms the model") and wrong["parties"]["d"]["share"] == 0

        noise = {
            n: f.with_columns(pl.col("ill").shuffle(k)) for k, (n, f) in enumerate(frames.items())
        }
        found = value("noise", noise, budget=100)
        assert found["retained"] == 100 and not shares(found).any()
        assert found["warnings"][0].startswith("Nobody is paid") and found["gain_interval"][0] < 0
        assert fedsweep.verify(found["statement"])["holds"]
        assert "none would be paid" in fedsweep.report(found["folder"])["summary"]

        amounts = {
            n: f.with_columns(ill=pl.col("age") + 10 * pl.col("blood_level"))
            for n, f in frames.items()
        }
        found = value("amounts", amounts)
        assert found["metric"] == "r2" and found["scores"]["everyone"] > 0.95

        ill = value("ill", frames | {"d": frames["d"].with_columns(ill=pl.lit("yes"))})
        assert ill["parties"]["d"]["share"] == 0 and said(ill, "'d' have one label")

        # Labels that are only noisy are not random.
        wrong = pl.when(pl.int_range(300) % 10 < 3).then(flipped).otherwise("ill").alias("ill")
        assert (
            value("noisy", frames | {"d": frames["d"].with_columns(wrong)})["parties"]["d"]["share"]
            > 0.05
        )

        # With so few columns, some shuffles point the right way by chance.
        forfeited = []
        for seed in range(4):
            shuffled = frames | {"b": frames["b"].with_columns(pl.col("ill").shuffle(seed))}
            found = value(f"shuffled{seed}", shuffled)
            assert found["parties"]["b"]["share"] == 0 and said(found, "labels of 'b' look random")
            assert fedsweep.verify(found["statement"])["holds"]
            assert fedsweep.payout(found["folder"], 100)["parties"]["b"]["amount"] == 0
            assert fedsweep.export(found["folder"], "shares")["share"].to_numpy() == pytest.approx(
                shares(found)
            )
            forfeited.append(said(found, "Chance alone would have earned it"))
        assert any(forfeited)

    # What decides that survives a rerun, and cannot be changed unnoticed.
    fedsweep.rerun(found["folder"], report=False)
    assert shares(fedsweep.payout(found["folder"], 100)) == pytest.approx(shares(found))
    manifest = Path(found["folder"], "sweep.json")
    manifest.write_text(manifest.read_text().replace("random_labels", "ignore"))
    with pytest.raises(InputError, match="is damaged"):
        fedsweep.payout(found["folder"], 100)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"label": None}, "is a table, so name the column to predict with --label"),
        ({"label": "sick"}, "unknown column 'sick'"),
        ({"by": "ward"}, "--by takes one file"),
        ({"positive": "maybe"}, "unknown positive class 'maybe'"),
        ({"metric": "r2"}, "holds text"),
        ({"metric": "acu"}, "did you mean 'auc'"),
        ({"ignore": "*"}, "no column is left"),
        ({"budget": "-5"}, "above 0"),
        ({"within": 0}, "within: must be greater than 0"),
        ({"seed": -1}, "seed: must be greater"),
        ({"test": "absent.csv"}, "absent.csv does not exist"),
        ({"test_share": 0.001}, "too few"),
        ({"delimeter": ";"}, "did you mean 'delimiter'"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(options, cause, tmp_path):
    with pytest.raises(InputError, match=cause):
        fedsweep.value(
            files(tmp_path, partners()),
            **{"label": "ill", "method": "retrain"} | options,
            out=tmp_path / "o",
        )
    assert not (tmp_path / "o").exists()


def test_one_file_needs_a_column_of_partners(tmp_path):
    result = cli_in_process("value", *files(tmp_path, partners("a")), "--label", "ill")
    assert result.returncode == 2 and "--by COL" in result.stderr


@pytest.mark.slow
def test_the_hospitals_agree_with_logistic_regression_and_between_seeds(shared, tmp_path):
    paths = sorted((shared / "data" / "tabular" / "hospitals").glob("*.csv"))
    options = {
        "positive": "1,2,3,4",
        "ignore": "slope,ca,thal",
        "out": tmp_path,
        "method": "retrain",
    }
    with connected(None):
        first, second = (fedsweep.value(paths, "target", seed=seed, **options) for seed in (0, 1))
    assert first["settled"] and budget_moved(shares(first), shares(second)) <= 0.025
    assert not any(said(first, words) for words in ("random", "harms", "repeat", "base rate"))

    sites = [np.genfromtxt(path, delimiter=",", skip_header=1) for path in paths]
    rows, owners = np.concatenate(sites), np.repeat(range(4), list(map(len, sites)))
    x, y, game = rows[:, :10], rows[:, -1] > 0, np.zeros(16)
    x[:, 3:5] = np.where(x[:, 3:5] == 0, np.nan, x[:, 3:5])  # Pressure and cholesterol.
    for train, test in StratifiedShuffleSplit(10, test_size=0.2, random_state=0).split(
        x, 2 * owners + y
    ):
        scaled = make_pipeline(SimpleImputer(), StandardScaler()).fit(x[train]).transform(x)
        for mask in range(1, 16):
            own = train[mask >> owners[train] & 1 > 0]
            scores = LogisticRegression().fit(scaled[own], y[own]).decision_function(scaled)
            parts = [test[owners[test] == site] for site in range(4)]
            within = [roc_auc_score(y[part], scores[part]) - 0.5 for part in parts]
            game[mask] += np.average(within, weights=[len(p) * y[p].var() for p in parts])
    assert budget_moved(shares(first), shapley_by_orders(game) / game[15]) < 0.07
    assert shares(first).argmin() == 3
