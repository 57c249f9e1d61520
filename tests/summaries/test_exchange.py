"""From a dictionary, through each partner's summary, to a verified statement."""

import json
import re
import shlex
import shutil
import subprocess
import tomllib
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import yaml

import fedsweep
from fedsweep import InputError
from fedsweep.games.money import budget_moved
from fedsweep.summaries.summary import read_summary
from tests.support import FRESH_PYTHON, ROOT, cli, partners, saved_text


@pytest.fixture(autouse=True)
def own_folder_and_log(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.chdir(tmp_path)


def drafted(frame, label="ill", **options):
    frame.write_csv("draft.csv")
    fedsweep.dictionary("draft.csv", label, **options)
    return yaml.safe_load(Path("study.yaml").read_text())


def summarised(name, frame, **options):
    frame.write_csv(f"{name}.csv")
    return Path(fedsweep.summary(f"{name}.csv", "study.yaml", name, **options)["summary"])


@pytest.fixture
def frames():
    drafted((frames := partners())["a"])
    return frames


@pytest.fixture
def files(frames):
    return [summarised(name, frame) for name, frame in frames.items()]


def shares(statement):
    return np.array([party["share"] for party in statement["parties"].values()])


@pytest.mark.parametrize("kind", ["two classes", "classes", "amounts", "time"])
def test_summaries_pay_as_the_files_do(kind):
    frames, rng = partners(rows=500), np.random.default_rng(1)
    frames["c"] = frames["c"][:200]
    for name, frame in frames.items():
        risk = (frame["age"] / 10 - frame["blood_level"] + rng.normal(size=len(frame))).round(2)
        outcome = {"classes": pl.Series(np.digitize(risk, [-1, 1])), "amounts": 50 + 4 * risk}
        frames[name] = frame.with_columns(ill=outcome.get(kind, "ill"))
        if kind == "time":
            frames[name] = frames[name].with_columns(days=(100 * np.exp(-risk / 2)).round())
    options = {"time": "days"} if kind == "time" else {}
    drafted(frames["a"], **options)
    files = [summarised(name, frame) for name, frame in frames.items()]
    found = fedsweep.value(files[::-1], budget=100)
    pooled = fedsweep.value([f"{name}.csv" for name in frames], "ill", **options)
    assert found["outcome"] == pooled["outcome"] == kind and found["retained"] == 0
    assert budget_moved(shares(found), shares(pooled)) < (0.05 if pooled["nonlinear"] else 0.02)
    assert fedsweep.verify(found["statement"], summaries=files)["holds"]


def test_the_hospitals_by_the_manuals_steps(shared, tmp_path):
    hospitals = sorted((shared / "data" / "tabular" / "hospitals").glob("*.csv"))
    manual = (ROOT / "docs" / "partners.md").read_text().partition("## Summaries")[2]
    draft, summary, value, verify = re.findall(r"(?m)^fedsweep (.*?)(?: +#.*)?$", manual)[:4]
    for path in hospitals:
        (tmp_path / path.stem).mkdir()
        shutil.copy(path, tmp_path / path.stem / "patients.csv")
    assert cli(*shlex.split(draft), cwd="cleveland").returncode == 0
    agreed = Path("cleveland", "study.yaml").read_text()
    for name in (path.stem for path in hospitals):
        Path(name, "study.yaml").write_text(agreed)
        result = cli(*shlex.split(summary.replace("cleveland", name)), cwd=name)
        assert result.returncode == 0, result.stderr
        shutil.copy(f"{name}/{name}.json", tmp_path)
    for command in value, verify:
        words = shlex.split(command.replace("*.json", " ".join(map(str, Path().glob("*.json")))))
        assert cli(*words).returncode == 0
    found = json.loads(next(tmp_path.glob("sweeps/value/payouts/*/statement.json")).read_text())
    pooled = fedsweep.value(hospitals, "target", positive="1,2,3,4", ignore="slope,ca,thal")
    assert budget_moved(shares(found), shares(pooled)) < 0.04
    # Per-row Shapley values of a logistic regression, from 55,000 retrainings or more.
    assert budget_moved(shares(pooled), np.array([0.40, 0.44, 0.11, 0.05])) < 0.06


def test_a_dictionary_holds_no_rare_value():
    frame = partners()["a"].with_columns(
        pl.col("age").cast(float), note=pl.format("n{}", pl.int_range(300))
    )
    frame[[0, 1, 2], "ward"], frame[4, "age"], frame[[5, 6], "ill"] = (
        "zebra ward",
        987654.0,
        "zebra",
    )
    content = drafted(frame, positive="yes")
    assert not re.search("zebra|9876|n12", Path("study.yaml").read_text())
    assert content["columns"]["ward"] == {"levels": ["east", "west"]}
    assert content["columns"]["age"]["range"][1] <= 100
    with pytest.raises(InputError, match="exists, and may have been edited"):
        drafted(frame)


def test_how_a_partner_saves_its_table_does_not_matter(frames):
    clean = read_summary(summarised("b", frames["b"]))
    messy = frames["b"].reverse().rename({"blood_level": "Blood Level"})
    messy = messy.with_columns(
        pl.col("ward").str.to_uppercase(), ill=pl.col("ill") == "yes", more=1
    )
    messy.select(messy.columns[::-1]).write_csv("b.txt", separator=";", decimal_comma=True)
    Path("study.yaml").write_text(Path("study.yaml").read_text().replace("''", "") + "# Agreed.")
    again = read_summary(Path(fedsweep.summary("b.txt", "study.yaml", "b", unsent=True)["summary"]))
    assert again.sums.products == pytest.approx(clean.sums.products, abs=1e-4)
    assert again.dictionary.fingerprint == clean.dictionary.fingerprint


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda f: f.drop("age"), "lacks the dictionary's 'age'"),
        (lambda f: f.with_columns(pl.col("age") * 12), "'age' lie outside the dictionary's range"),
        (lambda f: f.with_columns(age=pl.lit("old")), "'age' holds text"),
        (lambda f: f.with_columns(pl.col("ward").replace("east", "E")), "'ward' has 'E', where"),
        (lambda f: f[:25], "too few to hide"),
        (lambda f: pl.concat([f[:20]] * 10), "too few to hide"),
        (lambda f: pl.concat([f.filter(ill="no"), f.filter(ill="yes")[:3]]), "has only 3 people"),
    ],
)
def test_a_table_that_cannot_be_summarised_is_refused(frames, change, cause):
    with pytest.raises(InputError, match=cause):
        summarised("b", change(frames["b"]))
    assert not list(Path().glob("b.[jh]*"))


def recovered(sums, design, rows):
    """How many of the true rows can be read off: those that some mixture of features singles out.

    An indicator's sums of products are the sums of all columns over its rows. So it tries every
    feature, and every sum or difference of two, for one that marks a single row.
    """
    means, count = sums.means, sums.count
    plain = sums.products + count * np.outer(means, means)
    plain = np.block([[np.array([[count]]), count * means[None]], [count * means[:, None], plain]])
    truth, basis = np.c_[np.ones(len(rows)), rows], np.eye(len(plain))
    start = 1
    for variable in design.variables:  # Numbers go back to their own units.
        if not variable.levels:
            basis[start] = variable.scale * basis[start] + variable.centre * basis[0]
        start += variable.width
    mixtures = [a + sign * b for a in basis for b in basis for sign in (-1, 0, 1)]
    guesses = [g / g[0] for mix in mixtures if abs((g := plain @ mix)[0]) > 1e-3]
    numbers = [1, 3]  # The scaled age and blood level.
    near = np.isclose(truth[:, None, numbers], np.array(guesses)[:, numbers], atol=2e-4)
    return near.all(axis=2).any(axis=1).sum()


def test_rows_that_plain_sums_would_expose_cannot_be_recovered():
    from fedsweep.summaries.conforming import conforming
    from fedsweep.summaries.dictionary import read_dictionary
    from fedsweep.summaries.options import Reading
    from fedsweep.summaries.sums import sums_of
    from fedsweep.tables.notices import Log

    row = pl.int_range(300)
    frames = {
        name: frame.with_columns(
            ward=pl.when(row < (1 if name == "b" else 40)).then(pl.lit("north")).otherwise("ward"),
            drug=(row % 7 == 3).cast(int) if name == "a" else (row == 11).cast(int),
            smoker=(row % 3 == 0).cast(int),
            # At b all who smoke have smoked, and just one other.
            smoked=((row % 3 == 0) | (row % 5 == 0 if name == "a" else row == 20)).cast(int),
            weight=pl.when(row != 30).then(60 + row * 37 % 41),
        )
        for name, frame in partners().items()
    }
    drafted(frames["a"])
    summary = read_summary(summarised("b", frames["b"]))
    agreed = read_dictionary(Path("study.yaml"))
    _, rows = conforming(Path("b.csv"), agreed, Reading(), Reading(), Log())
    truth = np.c_[agreed.design.features(rows.cells), rows.labels]
    assert recovered(sums_of(rows, agreed.design, "two classes", 0), agreed.design, truth) >= 4
    assert recovered(summary.sums, agreed.design, truth) == 0
    sheet = Path("b.html").read_text()
    assert re.search("took detail from: drug, smoke[dr], ward, weight", sheet)
    assert "not differential privacy" in sheet
    assert all(key in sheet for key in json.loads(Path("b.json").read_text()))


def test_a_group_with_one_outcome_is_not_shown(frames):
    sick = frames["b"].with_columns(
        ward=pl.when((pl.col("ill") == "yes") & (pl.int_range(300) < 40))
        .then(pl.lit("east"))
        .otherwise(pl.lit("west"))
    )
    assert fedsweep.summary(summarised("b", sick).with_suffix(".csv"), "study.yaml", "b")[
        "coarsened"
    ] == ["ward"]


def test_a_person_with_many_visits_is_still_one_person(frames):
    rows = frames["b"][:100].with_row_index("patient_id")[np.repeat(np.arange(100), 12)]
    rows = rows.with_columns(
        pl.col("blood_level") + pl.int_range(1200) % 12 / 50,
        ward=pl.when(pl.col("patient_id") == 3).then(pl.lit("east")).otherwise(pl.lit("west")),
    )
    rows.write_csv("b.csv")
    assert fedsweep.summary("b.csv", "study.yaml", "b")["coarsened"] == ["ward"]
    assert read_summary(Path("b.json")).count == pytest.approx(100)


def test_another_dictionary_must_not_clip_a_single_row_differently(frames):
    frames["b"][7, "age"] = 105
    summarised("b", frames["b"])
    content = yaml.safe_load(Path("study.yaml").read_text())
    content["columns"]["age"] |= {"centre": 40, "scale": 5}
    Path("study.yaml").write_text(yaml.safe_dump(content))
    summarised("b", frames["b"])
    content["columns"]["age"]["range"][1] = 110
    Path("study.yaml").write_text(yaml.safe_dump(content))
    with pytest.raises(InputError, match="differs from an earlier summary in only 2 rows"):
        summarised("b", frames["b"])


def test_a_row_that_stands_out_is_refused(frames):
    alike = frames["b"].with_columns(blood_level=pl.col("age") / 10)
    alike[7, "blood_level"] = 3.21
    with pytest.raises(InputError, match="on line 9 is so unlike the others"):
        summarised("b", alike, keep_duplicates=True)


def test_a_later_summary_must_not_expose_its_difference(frames):
    first = summarised("b", frames["b"][:250]).read_bytes()
    assert summarised("b", frames["b"][:250]).read_bytes() == first
    corrected = frames["b"][:250].with_columns(pl.col("age") + (pl.int_range(250) == 3))
    few_cases = pl.concat(
        [frames["b"][:250], frames["c"].filter(ill="no")[:60], frames["c"].filter(ill="yes")[:1]]
    )
    for later, cause in (
        (frames["b"][:251], "only 1 row,"),
        (corrected, "only 2 rows"),
        (few_cases, "fewer than 5"),
    ):
        with pytest.raises(InputError, match=f"{cause}.* --unsent"):
            summarised("other name", later)
    assert summarised("b", corrected, unsent=True).read_bytes() != first
    assert read_summary(summarised("b", frames["b"])).rows == 300


def rewritten(path, change):
    """With a checksum that holds."""
    from fedsweep.seeds import digest

    content = json.loads(path.read_text())
    del content["checksum"]
    change(content)
    path.write_text(json.dumps(content | {"checksum": digest(content)}))


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda p: p.write_text(p.read_text()[:900]), "is damaged"),
        (lambda p: p.write_text(p.read_text().replace('"rows": 300', '"rows": 900')), "was edited"),
        (lambda p: p.write_text("[1, 2]"), "is not a summary"),
        (lambda p: p.write_text(p.read_text() + " " * 2**23), "is over 8 MiB"),
        (lambda p: shutil.copy("a.json", p), "summarise the same rows"),
        (lambda p: rewritten(p, lambda c: c.update(name="a")), "both from 'a'"),
        (lambda p: rewritten(p, lambda c: c["products"].pop()), "not of the size"),
        (
            lambda p: rewritten(p, lambda c: c["products"][-1].__setitem__(0, 500.0)),
            "semi-definite",
        ),
        (lambda p: rewritten(p, lambda c: c["products"][0].__setitem__(0, 1e6)), "range allows"),
        (lambda p: rewritten(p, lambda c: c["means"].__setitem__(0, float("nan"))), "finite"),
        (
            lambda p: rewritten(p, lambda c: c["dictionary"]["columns"]["age"].update(centre=1.0)),
            "differ in 'age'",
        ),
    ],
)
def test_a_bad_summary_is_refused_by_name(files, spoil, cause):
    spoil(files[2])
    with pytest.raises(InputError, match=f"c.json.*{cause}"):
        fedsweep.value(files)
    assert not Path("sweeps").exists()


def test_a_summary_survives_another_editors_line_endings(files):
    before = fedsweep.value(files)
    files[1].write_text(
        json.dumps(json.loads(files[1].read_text()), indent=4), "utf-8-sig", newline="\r\n"
    )
    assert fedsweep.value(files) == before


@pytest.mark.parametrize(
    ("column", "change", "cause"),
    [
        ("blood_level", pl.col("blood_level") / 2.2, "another scale at 'c'"),
        ("ill", pl.col("ill").replace({"yes": "no", "no": "yes"}), "its opposite at 'c'"),
    ],
)
def test_summaries_are_compared_as_files_are(frames, column, change, cause):
    frames["c"] = frames["c"].with_columns(change)
    files = [summarised(name, frame) for name, frame in frames.items()]
    with pytest.raises(InputError, match=cause):
        fedsweep.value(files)
    assert f"'{column}' raised a doubt" in fedsweep.value(files, keep_columns=column)["notes"][0]


def test_the_statement_holds_no_sums_and_the_summaries_check_its_values(files, frames):
    folder = Path(fedsweep.value(files, budget=100)["statement"])
    text = " ".join(saved_text(folder.parents[1]).values())
    numbers = [n for file in files for row in read_summary(file).products for n in row if n % 1]
    assert len(numbers) > 30 and not [n for n in numbers if len(str(n)) > 6 and str(n) in text]
    assert fedsweep.verify(folder)["holds"] and cli("verify", folder, *files).returncode == 0
    with pytest.raises(InputError, match="needs the summaries of a, b, c"):
        fedsweep.verify(folder, summaries=files[:2])
    summarised("c", frames["c"][:200])
    (found,) = fedsweep.verify(folder, summaries=files)["statements"]
    assert "the summary of 'c' is not the one" in found["differences"][0]
    assert any("the value of 'a' is" in line for line in found["differences"])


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
