"""The same input is never given fresh noise, and the ledger knows the total that was spent."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import polars as pl
import pytest

import fedsweep
from fedsweep import InputError
from fedsweep.partners.summaries.receiving import read_summary
from tests.partners.summaries.support import STUDY, edit_dictionary


def summary(frame, name="b", **options):
    frame.write_csv("table.csv")
    return fedsweep.summary("table.csv", STUDY, name, **options)


def releases(made):
    return read_summary(Path(made["summary"])).releases


def test_the_same_input_gets_the_same_noise(frames):
    edit_dictionary(person="patient_id")
    table = frames["b"].with_columns(patient_id=pl.int_range(300) // 2)
    first = summary(table, period="2026 Q4")
    noise = releases(first)
    Path(first["summary"]).unlink()
    for same, options in (
        (table, {}),
        (table.sample(fraction=1, shuffle=True, seed=0), {"out": "elsewhere/b.json"}),
        (table.with_columns(pl.col("patient_id") + 1000, note=pl.lit("new")), {}),
        (table, {"name": "another name"}),
        (table, {"period": "2026-q4"}),
    ):
        again = summary(same, **{"period": "2026 Q4"} | options)
        assert again["reused"] and releases(again) == noise
        assert again["epsilon_spent"] == pytest.approx(5, abs=0.01)
    assert (
        not first["reused"]
        and not summary(table.with_columns(patient_id=pl.int_range(300)), period="2026 Q4")[
            "reused"
        ]
    )


def test_the_summary_of_another_period_is_kept_and_told_apart(frames):
    files = [summary(frame, name, period="Q3")["summary"] for name, frame in frames.items()]
    statement, sent = fedsweep.value(files)["statement"], Path("b.json").read_text()
    with pytest.raises(InputError, match=r"b\.json is the summary of another period"):
        summary(frames["b"], period="Q4")
    assert Path("b.json").read_text() == sent

    later = summary(frames["b"], period="Q4", out="Q4/b.json")
    assert later["epsilon_spent"] == pytest.approx(7.41, abs=0.02)
    (checked,) = fedsweep.verify(statement, summaries=[later["summary"]])["statements"]
    assert checked["differences"] == [
        "the summary of 'b' is for another period than this statement"
    ]


def test_later_summaries_are_accepted_and_add_up(frames):
    made = [
        summary(frames["b"][:276], period="Q1", out="Q1.json"),
        summary(frames["b"], period="Q2", out="Q2.json"),
        # The same noise in another period would prove to the payer that nobody had been added.
        summary(frames["b"], period="Q3"),
    ]
    assert not any(each["reused"] for each in made)
    # By Canonne, Kamath and Steinke's conversion of ρ = 0.462, 0.924 and 1.386, at δ = 10⁻⁶.
    assert [each["epsilon_spent"] for each in made] == pytest.approx([4.99, 7.41, 9.40], abs=0.02)
    sheet = Path("b.html").read_text()
    assert "3 summaries of b" in sheet and "ε = 9.5" in sheet and "Q1" in sheet
    other = summary(frames["c"], "c")
    assert other["epsilon_spent"] < 5 and "also holds 3 under other names" in other["notes"][-1]


def test_exact_sums_end_the_guarantee(frames):
    edit_dictionary(privacy="none")
    summary(frames["b"], accept_weaker_privacy=True)
    edit_dictionary(privacy={})
    assert summary(frames["b"])["epsilon_spent"] is None
    assert "there is no guarantee, because of exact sums" in Path("b.html").read_text()


def test_a_damaged_ledger_does_not_lead_to_fresh_noise(frames):
    sent = Path(summary(frames["b"])["summary"]).read_text()
    (entry,) = Path("state/fedsweep/ledger").glob("*.json")
    assert entry.parent.stat().st_mode & 0o077 == 0
    entry.write_text(sent[:100])
    with pytest.raises(InputError, match=f"{entry.name} cannot be read"):
        summary(frames["b"])
    entry.write_text(sent)
    assert summary(frames["b"])["reused"]


def test_two_commands_at_once_draw_once(frames):
    frames["b"].write_csv("b.csv")
    with ThreadPoolExecutor(2) as pool:
        one, other = pool.map(
            lambda out: fedsweep.summary("b.csv", STUDY, "b", out=out), ["1/b.json", "2/b.json"]
        )
    assert releases(one) == releases(other) and one["reused"] != other["reused"]
