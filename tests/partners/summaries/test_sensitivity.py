"""Adding or removing one person moves each release by no more than its stated bound.

Both tables go from a file through ``fedsweep.summary``. Only the sampler is replaced: it records
the sums that it is given, and gives the second table the first one's noisy results. That is the
comparison which the proof of the guarantee makes for releases that depend on earlier ones.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import polars as pl
import pytest

import fedsweep
from fedsweep import InputError
from fedsweep.partners.summaries import noise
from tests.partners.summaries.support import KINDS, STUDY, drafted, edit_dictionary

pytestmark = pytest.mark.usefixtures("own_folder_and_ledger")


def ordinary_table(rng, kind, people):
    person = np.repeat(np.arange(people), rng.integers(1, 3, people))
    rows = len(person)
    risk = rng.normal(size=rows)
    labels = {"classes": np.digitize(risk, [-1, 1]), "amounts": (20 + 5 * risk).round(2)}
    table = pl.DataFrame(
        {
            "patient_id": [f"P{each}" for each in person],
            "dose": (rng.lognormal(1, 0.5, rows) + 0.2 * risk).round(3).clip(0.1),
            "weight": pl.Series(rng.normal(70, 12, rows).round(1)).scatter(range(0, rows, 3), None),
            "seen": [f"{2000 + rng.integers(20)}-0{rng.integers(1, 10)}-11" for _ in person],
            "ward": rng.choice(["east", "west", "north", "?"], rows),
            "smoker": rng.choice(["yes", "no"], rows),
            "days": rng.exponential(100, rows).round(),
            "ill": labels.get(kind, (risk > 0.7).astype(int)),
        }
    )
    return table.cast(pl.String)


def unusual_person(rng, kind):
    """One person's rows, with whatever might change how a table is read or make a sum large."""
    choices = {
        "dose": ["0.1", "123456", "2,5", "1,250", "0", "-5", "", "none", "1e30"],
        "weight": ["1", "5000", "", "0", "71.5"],
        "seen": ["25/12/2019", "12/25/2019", "1900-01-01", "2999-12-31", ""],
        "ward": ["east", "EAST", "attic", "", "NA"],
        "smoker": ["yes", "maybe", "true", "0", ""],
        "days": ["0", "1", "1000000", "150"],
        "ill": {"classes": ["0", "2"], "amounts": ["-5000", "5000"]}.get(kind, ["0", "1"]),
    }
    rows, alike = rng.choice([1, 2, 40]), rng.random() < 0.7
    cells = {name: rng.choice(own, 1 if alike else rows) for name, own in choices.items()}
    cells = {name: np.resize(values, rows) for name, values in cells.items()}
    return pl.DataFrame({"patient_id": ["X"] * rows} | cells)


def summarise(table, monkeypatch, sampler):
    """Return the summary's content, and the sums to which noise was added."""
    sums = []

    def recording(values, deviation):
        sums.append(values)
        return sampler(values, deviation)

    monkeypatch.setattr(noise, "add_gaussian_noise", recording)
    shutil.rmtree("state", ignore_errors=True)
    table.write_csv("table.csv")
    # The partner waves every doubt through, since the guarantee must not rest on those checks.
    made = fedsweep.summary("table.csv", STUDY, "a", keep_columns="*", keep_duplicates=True)
    return json.loads(Path(made["summary"]).read_text()), sums


@pytest.mark.parametrize("people", [60, pytest.param(2000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("kind", KINDS)
def test_one_person_moves_each_release_within_its_bound(kind, people, monkeypatch):
    rng = np.random.default_rng([KINDS.index(kind), people])
    table = ordinary_table(rng, kind, people)
    content = drafted(table, **{"time": "days"} if kind == "time" else {"ignore": "days"})
    content["columns"]["weight"]["missing_indicator"] = True
    content["columns"]["dose"]["range"] = [0, 200_000]
    edit_dictionary(columns=content["columns"])
    summary, sums = summarise(table, monkeypatch, lambda v, sd: v + rng.normal(0, sd, len(v)))
    bounds = np.array([release["bound"] for release in summary["releases"].values()])

    neighbours = [table.filter(pl.col("patient_id") != f"P{person}") for person in (0, people - 1)]
    for _ in range(16):
        at = rng.choice([0, len(table), rng.integers(len(table))])
        neighbours.append(pl.concat([table[:at], unusual_person(rng, kind), table[at:]]))
    moves = []
    for neighbour in neighbours:
        results = iter([np.array(release["values"]) for release in summary["releases"].values()])
        try:
            other_summary, other_sums = summarise(
                neighbour, monkeypatch, lambda *_, r=results: next(r)
            )
        except InputError:
            continue  # A check may stop the command, and then nothing is sent.
        # Given the same noisy results, the file is the same: nothing else in it is from the table.
        assert other_summary == summary
        moves.append([np.linalg.norm(a - b) for a, b in zip(sums, other_sums, strict=True)])
    largest = np.max(moves, axis=0) / bounds
    assert len(moves) >= 6 and (largest <= 1 + 1e-9).all()
    assert (largest > 0.5).all(), "the unusual people should come near every bound"
