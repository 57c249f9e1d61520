"""From a dictionary, through each partner's summary, to a verified statement."""

import json
import shlex
import shutil
import subprocess
import tomllib
from pathlib import Path

import numpy as np
import polars as pl
import pytest

import fedsweep
from fedsweep import InputError
from fedsweep.games.money import budget_moved
from fedsweep.partners.summaries.receiving import read_summary
from tests.partners.summaries.support import (
    KINDS,
    drafted,
    edit_dictionary,
    shares,
    summarised,
    tables_with,
)
from tests.support import FRESH_PYTHON, ROOT, cli, cli_in_process, saved_text

pytestmark = pytest.mark.usefixtures("own_folder_and_ledger")
HOSPITAL_LABEL = {"label": "target", "positive": "1,2,3,4", "ignore": "slope,ca,thal"}


@pytest.fixture
def hospitals(shared):
    return sorted((shared / "data" / "tabular" / "hospitals").glob("*.csv"))


@pytest.mark.parametrize("privacy", ["default", "none"])
@pytest.mark.parametrize("kind", KINDS)
def test_summaries_pay_as_the_files_do(kind, privacy):
    frames, options = tables_with(kind, rows=500 if privacy == "none" else 6000)
    frames["c"] = frames["c"][: len(frames["c"]) * 2 // 5]
    drafted(frames["a"], **options)
    if privacy == "none":
        edit_dictionary(privacy="none")
    files = [summarised(n, frame, accept_weaker_privacy=True) for n, frame in frames.items()]
    found = fedsweep.value(files[::-1], budget=100)
    pooled = fedsweep.value([f"{name}.csv" for name in frames], "ill", **options)
    assert found["outcome"] == pooled["outcome"] == kind and found["retained"] == 0
    assert found["privacy"] == (None if privacy == "none" else {"epsilon": 5, "delta": 1e-6})
    # The noise moves under 0.5% here, so chance cannot fail this.
    most = 0.05 if pooled["nonlinear"] or privacy == "default" else 0.02
    assert budget_moved(shares(found), shares(pooled)) < most
    assert fedsweep.verify(found["statement"], summaries=files)["holds"]


@pytest.mark.slow
def test_the_hospitals_exchange_summaries_for_two_quarters(hospitals, tmp_path, monkeypatch):
    draft = "dictionary patients.csv --label target --positive 1,2,3,4 --ignore slope,ca,thal"
    draft += " --out study.yaml"
    summary = "summary patients.csv --dictionary study.yaml --name cleveland --period '2026 Q3'"
    summary += " --out Q3/cleveland.json"
    value = "value Q3/*.json --budget 100000 --currency EUR"
    check_own, check_all = "verify statements Q3/cleveland.json", "verify sweeps/value Q3/*.json"

    def run(command, folder, quarter):
        monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / folder / "state"))
        words = shlex.split(command.replace("cleveland", folder).replace("Q3", quarter))
        expanded = (sorted(Path(folder).glob(w)) if "*" in w else [w] for w in words)
        arguments = [
            Path(w).absolute() if isinstance(w, Path) else w for ws in expanded for w in ws
        ]
        result = cli(*arguments, cwd=folder)
        assert result.returncode == 0, result.stderr
        return result.stdout + result.stderr

    for quarter, held_back in ("Q3", 24), ("Q4", 0):
        for path in hospitals:
            Path(path.stem).mkdir(exist_ok=True)
            header, *lines = path.read_text().splitlines(keepends=True)
            kept = np.sort(np.random.default_rng(0).permutation(len(lines))[held_back:])
            Path(path.stem, "patients.csv").write_text(header + "".join(lines[at] for at in kept))
        if quarter == "Q3":
            run(draft, "cleveland", quarter)
            agreed = Path("cleveland", "study.yaml").read_text()
        for name in (path.stem for path in hospitals):
            Path(name, "study.yaml").write_text(agreed)
            printed = run(summary, name, quarter)
            assert f"total spent is ε = {5 if quarter == 'Q3' else 7.5}," in printed
            Path("payer", quarter).mkdir(parents=True, exist_ok=True)
            shutil.copy(f"{name}/{quarter}/{name}.json", Path("payer", quarter))
        assert f"The period is 2026 {quarter}." in run(value, "payer", quarter)
        assert run(check_all, "payer", quarter).count("It was made from this summary") == 4
        shutil.copytree("payer/sweeps/value/payouts", "hungary/statements", dirs_exist_ok=True)
        assert "made from this summary of 'hungary'" in run(check_own, "hungary", quarter)
    assert len(list(Path("payer/sweeps/value/payouts").iterdir())) == 2


@pytest.mark.slow
def test_little_of_the_hospitals_budget_moves(hospitals, seeded_noise):
    pooled = shares(fedsweep.value(hospitals, **HOSPITAL_LABEL))
    # Per-row Shapley values of a logistic regression, from 55,000 retrainings or more.
    assert budget_moved(pooled, np.array([0.40, 0.44, 0.11, 0.05])) < 0.06
    fedsweep.dictionary(hospitals[0], **HOSPITAL_LABEL)
    moved = []
    for period in "1234567":
        made = [
            fedsweep.summary(
                path, "study.yaml", path.stem, period=period, out=f"{period}/{path.stem}.json"
            )
            for path in hospitals
        ]
        found = fedsweep.value([each["summary"] for each in made])
        moved.append(budget_moved(shares(found), pooled))
    assert np.median(moved) < 0.06


def test_a_small_group_with_one_outcome_keeps_its_value(frames, seeded_noise):
    """Rules that hid small cells would erase the ward at c, where it is clearest."""
    rng = np.random.default_rng(0)
    for name, frame in frames.items():
        east = rng.random(300) < 0.2
        ill = rng.random(300) < np.where(east, 1 if name == "c" else 0.9, 0.1)
        frames[name] = frame.with_columns(
            ward=np.where(east, "east", "west"), ill=np.where(ill, "yes", "no")
        )
    found = fedsweep.value([summarised(name, frame) for name, frame in frames.items()])
    pooled = fedsweep.value([f"{name}.csv" for name in frames], "ill")
    assert shares(found)[2] > 0.3 and budget_moved(shares(found), shares(pooled)) < 0.06


def test_periods_must_agree(frames):
    periods = {"a": "2026 Q4", "b": "2026-q4", "c": "2026 Q4"}
    files = [summarised(name, frames[name], period=period) for name, period in periods.items()]
    statement = fedsweep.value(files)
    assert statement["period"] == "2026 Q4"
    assert fedsweep.payout(statement["folder"], 50)["period"] == "2026 Q4"
    with pytest.raises(InputError, match="for the period '2026 Q4', and --period says '2027 Q1'"):
        fedsweep.value(files, period="2027 Q1")
    for other, words in ("2026 Q3", "is for the period '2026 Q3'"), (None, "names no period"):
        files[2].unlink()
        summarised("c", frames["c"], period=other)
        with pytest.raises(InputError, match=f"c.json {words}, but .*a.json is for .*Q4"):
            fedsweep.value(files)


@pytest.mark.parametrize(
    ("privacy", "column", "change", "cause"),
    [
        ("none", "blood_level", pl.col("blood_level") / 2.2, "another scale at 'c'"),
        ("none", "ill", pl.col("ill").replace({"yes": "no", "no": "yes"}), "its opposite at 'c'"),
        ({}, "ill", pl.col("ill").replace({"yes": "no", "no": "yes"}), "its opposite at 'c'"),
    ],
)
def test_summaries_are_compared_as_files_are(frames, seeded_noise, privacy, column, change, cause):
    edit_dictionary(privacy=privacy)
    frames["c"] = frames["c"].with_columns(change)
    files = [summarised(n, frame, accept_weaker_privacy=True) for n, frame in frames.items()]
    with pytest.raises(InputError, match=cause):
        fedsweep.value(files)
    assert (
        f"'{column}' failed a data check" in fedsweep.value(files, keep_columns=column)["notes"][0]
    )


def test_the_statement_holds_no_sums_and_the_summaries_check_its_values(
    seeded_noise, files, frames
):
    folder = Path(fedsweep.value(files, budget=100)["statement"])
    text = " ".join(saved_text(folder.parents[1]).values())
    numbers = [n for file in files for r in read_summary(file).releases.values() for n in r.values]
    assert len(numbers) > 30 and not [n for n in numbers if len(str(n)) > 6 and str(n) in text]
    assert (
        fedsweep.verify(folder)["holds"]
        and cli_in_process("verify", folder, *files).returncode == 0
    )
    summarised("c", frames["c"][:200])
    (found,) = fedsweep.verify(folder, summaries=files)["statements"]
    assert "the summary of 'c' is not the one" in found["differences"][0]
    assert any("the value of 'a' is" in line for line in found["differences"])


def test_the_summaries_expose_a_halved_delta(files):
    folder = Path(fedsweep.value(files, budget=100)["statement"])
    stated = json.loads((folder / "statement.json").read_text())
    (found,) = fedsweep.verify(folder, summaries=files)["statements"]
    assert found["id"] == stated["id"] and stated["id"] in cli_in_process("verify", folder).stdout

    stated["privacy"]["delta"] /= 2
    (folder / "statement.json").write_text(json.dumps(stated))
    (found,) = fedsweep.verify(folder, summaries=files)["statements"]
    assert "privacy[delta]" in found["differences"][0] and found["id"] is None


def test_a_partner_checks_that_its_own_summary_was_used(files, frames):
    folder = fedsweep.value(files[:2], budget=100)["statement"]
    (found,) = fedsweep.verify(folder, summaries=files[:1])["statements"]
    assert not found["differences"] and found["notes"] == [
        "It was made from this summary of 'a'.",
        "To check its values too, add the summaries of 'b'.",
    ]
    (found,) = fedsweep.verify(folder, summaries=files[2:])["statements"]
    assert found["differences"] == ["it was made without a summary of 'c'"]
    result = cli_in_process("verify", folder, summarised("a", frames["a"][1:]))
    assert result.returncode == 1 and "the summary of 'a' is not the one" in result.stdout


def test_a_summary_survives_another_editors_line_endings(files):
    before = fedsweep.value(files)
    content = json.dumps(json.loads(files[1].read_text()), indent=4, sort_keys=True)
    files[1].write_text(content, "utf-8-sig", newline="\r\n")
    assert fedsweep.value(files) == before


def test_a_partner_needs_only_the_light_installs_packages(frames):
    script = """
import sys
for name in "torch ray mlflow flwr scipy pandas matplotlib seaborn sklearn numba pyarrow".split():
    sys.modules[name] = None
import fedsweep
for name in "abc":
    fedsweep.summary(f"{name}.csv", "study.yaml", name)
for files, label in ([f"{n}.json" for n in "abc"], None), ([f"{n}.csv" for n in "abc"], "ill"):
    print(fedsweep.verify(fedsweep.value(files, label, budget=10)["statement"])["holds"])
"""
    for name, frame in frames.items():
        frame.write_csv(f"{name}.csv")
    result = subprocess.run([FRESH_PYTHON, "-c", script], capture_output=True, text=True)
    assert result.stdout.split() == ["True", "True"], result.stderr
    light, whole = (
        tomllib.loads((ROOT / folder / "pyproject.toml").read_text())["project"]["dependencies"]
        for folder in ("workflows/partner", ".")
    )
    assert set(light) < set(whole)
