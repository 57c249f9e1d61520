"""No saved file holds a cell of a row, and no statement an absolute path."""

import json
import re

import polars as pl
import pytest

import fedsweep
from fedsweep.results.earlier import without_cells
from fedsweep.tables import notices
from tests.support import cli_in_process, partners, saved_text, write_config

pytestmark = pytest.mark.shared_ray

PLANTED = re.compile(r"(?i)zebra|987654|9\.877e|on line \d|in row \d")
"""Every planted cell matches this, and so does the place of any row."""


def planted(name, rows=120):
    """Patients, with something in the cells for each notice that has an example."""
    frame, row = partners(name, rows, seed=ord(name))[name], pl.int_range(rows)
    text = row.cast(pl.String)
    return frame.with_columns(
        patient_id=f"ZEBRA-{name}" + text,
        note="zebra note " + text + name,
        pressure=text + f"/zebra{name}",
        town=pl.when(row % 3 == 0).then(pl.lit("ZEBRAVILLE")).otherwise(pl.lit("Zebraville")),
        clinic=pl.format("zebra {}{}", pl.lit(name), row % 2),
        mixed=pl.when(row % 2 == 0).then("zebra " + text).otherwise(text).str.head(9),
        income=(row * 7919 % 101 + 0.5) + (98765400 if name == "c" else 100),
        ill=pl.when(row == 5).then(pl.lit(f"zebra illness {name}")).when(row != 6).then("ill"),
    )


def write(path, frame):
    header, _, body = frame.write_csv().partition("\n")
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"Export for Zebra Person\n{header}\n{body}Printed by Zebra Clerk\n")
    return path


def assert_clean(folder, result):
    assert result.returncode == 0, result.stderr
    assert (
        "ZEBRA-a" in result.stderr + result.stdout
        and "Zebra Person" in result.stderr + result.stdout
    )
    files = saved_text(folder)
    assert {
        str(path): found[0] for path, text in files.items() if (found := PLANTED.search(text))
    } == {}
    statements = [path.parent for path in files if path.name == "statement.json"]
    for path, text in files.items():
        assert not any(map(path.is_relative_to, statements)) or str(folder.parent) not in text
    return {path.name for path in files}


@pytest.mark.slow
@pytest.mark.parametrize("more", [[], ["--positive", "yes"]])
def test_value_and_all_that_is_made_of_its_folder(more, tmp_path):
    files = [write(tmp_path / name / "data.csv", planted(name)) for name in "abc"]
    out = tmp_path / "out"
    options = "--label", "ill", "--budget", 100, "--max-replicates", 2, "--out", out
    options += ("--method", "rows" if more else "retrain")
    result = cli_in_process("value", *files, *options, *more)
    assert "9.877e+07" in result.stderr
    assert "zebra illness" in result.stderr and "b/data.csv: skipped" in result.stderr
    assert not PLANTED.search(json.dumps(fedsweep.payout(out, 50)))
    if not more:
        fedsweep.report(out)
        fedsweep.sync(out)
    assert {
        "values.json" if more else "sweep.json",
        "statement.html",
        *["mlflow.db", "index.html"] * (not more),
    } <= assert_clean(out, result)


@pytest.mark.parametrize("label", ["ill", "income"])
def test_a_vertical_payout(label, tmp_path):
    table = planted("a").with_columns(pl.col("income") + 98765400)
    write(tmp_path / "own" / "data.csv", table.drop("blood_level"))
    write(tmp_path / "lab" / "data.csv", table["patient_id", "blood_level"][7:])
    parties = {
        "lab": {"file": str(tmp_path / "lab" / "data.csv")},
        "rest": "town,mixed,note,pressure",
    }
    config = {"file": str(tmp_path / "own" / "data.csv"), "id": "patient_id", "parties": parties}
    config |= {"label": label, "active": "age", "keep_columns": "pressure", "repeats": 2} | (
        {"positive": "yes"} if label == "ill" else {}
    )
    (tmp_path / "pay.yaml").write_text(json.dumps(config))
    result = cli_in_process("vertical", tmp_path / "pay.yaml", "--out", tmp_path / "out")
    assert "statement.html" in assert_clean(tmp_path / "out", result)
    saved = json.loads(next(tmp_path.glob("out/*/statement.json")).read_text())
    assert "own/data.csv" in saved["unmatched"]
    assert (
        "lines" not in json.dumps(saved["dropped"]) and fedsweep.verify(tmp_path / "out")["holds"]
    )


def test_a_vertical_study(tmp_path):
    write(tmp_path / "data.csv", planted("a"))
    datasets = {"patients": {"path": "data.csv", "label": "ill"}}
    config = {"kind": "vertical", "datasets": datasets, "parties": 2, "seeds": 1, "repeats": 2}
    (tmp_path / "study.yaml").write_text(json.dumps(config))
    result = cli_in_process("run", tmp_path / "study.yaml", "--out", tmp_path / "out")
    assert {"mlflow.db", "index.html"} <= assert_clean(tmp_path / "out", result)


def test_a_dealt_table_whose_path_is_an_axis(tmp_path):
    paths = [str(write(tmp_path / f"{name}.csv", planted(name))) for name in "ab"]
    config = write_config(
        tmp_path,
        datasets={"patients": {"path": paths[0], "label": "ill", "clients": 2, "rounds": 1}},
        grid={"datasets.patients.path": paths},
        strategies="FedAvg",
        seeds=1,
    )
    result = cli_in_process("run", config, "--out", tmp_path / "out", "--no-report")
    with pytest.raises(fedsweep.InputError, match=r"datasets\.patients\.path=a\.csv"):
        fedsweep.payout(tmp_path / "out", 10)
    for given in ("b.csv", paths[1]):
        found = fedsweep.payout(tmp_path / "out", 10, where={"datasets.patients.path": given})
        assert found["federation"]["datasets.patients.path"] == "b.csv"
    assert "statement.json" in assert_clean(tmp_path / "out", result)


@pytest.mark.parametrize(
    "note",
    [
        "a.csv: left out 'id', which looks like an id, such as 'ZEBRA-1'; if it is data, pass -k.",
        """a.csv: the column 'x' is text with 90 different values, such as "zebra's. It is""",
        "a.csv: 'x' is read as categories, since it mixes cells such as '1' and 'zebra'.",
        "a.csv: dropped 1 row whose label occurs only once, such as 'zebra', the first on line 4.",
        "a.csv: dropped 2 rows with no 'ill', the first on line 4.",
        "a.xlsx: dropped 2 rows of totals, the first in row 4.",
        "a.csv: the label 'zebra' occurs once: is it a typo or a total?",
        "a.csv: skipped 'Export for Zebra' above the table.",
        "a.csv: skipped 'zebra\\nclerk' on line 9.",
        "a.csv: in 'town', read 'ZEBRA' as 'Zebra'; --keep-spelling keeps them apart.",
        "b.csv: 'town' has 'zebra' and no value in common with a.csv, which has 'x'.",
        "b.csv: 'pay' is 987654 to 987655, but elsewhere mostly 1 to 2. Is that another unit?",
        "'b' has 'zebra' where all others have 'no'. They are read as different classes.",
        "Read 9 rows: x. The label 'pay' has amounts from 987654 to 9, with a median of 5.",
        "Read 9 rows: x. The label 'ill' has 3 classes: 'no' × 5, 'zebra' × 1, 'yes' × 3.",
        "Read 9 examples of shape 3, with 9 classes: zebra, b, c.",
        "The test set is too small: it has only 3 rows of the class 'no, zebra', so chance",
    ],
)
def test_each_way_in_which_an_earlier_release_quoted_a_cell(note):
    (cut,) = without_cells([note])
    assert not PLANTED.search(cut) and cut.endswith(" […]") and note.startswith(cut[:-4])


def test_notes_without_cells_are_read_back_whole():
    class Fact(int):
        def __iter__(self):
            return iter(["a", "b"])

    earlier = "Read 9 rows: x. The label 'ill' has 2 classes: 'no' × 1,205, 'yes' × 13."
    texts = [earlier]
    for kind, words in (notices._NOTES | notices._WARNINGS | notices._DOUBTS).items():
        facts = {
            name: Fact(3) if ":" in spec else "x" for name, spec in re.findall(r"{(\w+)(:?)", words)
        }
        texts.append(notices.Notice(kind, "a.csv", facts, False).text)
    assert without_cells(texts) == texts
