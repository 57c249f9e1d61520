"""The loader infers the right reading of rows and columns, or stops and names the option."""

import re

import numpy as np
import polars as pl
import pytest
from sklearn.datasets import load_breast_cancer

from fedsweep import InputError
from fedsweep.tables.loader import Clients, Target, load
from fedsweep.tables.notices import Log
from fedsweep.tables.options import TableFormat, TableUse
from fedsweep.tables.reader import open_table
from workflows.benchmarks.guards import rows_kept
from workflows.benchmarks.honest_tables import honest_table


def patients(seed, rows=200):
    rng = np.random.default_rng(seed)
    age, glucose, shift = rng.normal(size=(3, rows))
    smoker = rng.integers(2, size=rows)
    risk = age + glucose + smoker + rng.logistic(size=rows)
    return pl.DataFrame(
        {
            **{"age": (55 + 10 * age).round(), "glucose": (6 + 0.8 * glucose).round(2)},
            **{"shift": shift.round(3), "smoker": smoker, "sex": rng.choice(["F", "M"], rows)},
            **{"weight": (75 + 3 * risk).round(1), "ill": (risk > 0.5) * 1},
        }
    )


SITES = {name: patients(seed) for seed, name in enumerate("abc")}


@pytest.fixture(params=["files", "by"])
def read(request, tmp_path):
    """The sites with some replaced, as a file each or as one with a column of sites."""

    def read(label="ill", format=(), test=None, use=(), **changed):
        frames, log, format = SITES | changed, Log(), TableFormat(**dict(format))
        among = Clients(list(frames))
        if request.param == "by":
            parts = [frame.with_columns(site=pl.lit(name)) for name, frame in frames.items()]
            frames, among = {"all": pl.concat(parts, how="diagonal_relaxed")}, Clients([], "site")
        tables = []
        for name, frame in (frames | ({} if test is None else {"test": test})).items():
            frame.write_csv(path := tmp_path / f"{name}.csv")
            tables.append(open_table(path, format, log))
        if test is not None:
            among = Clients(among.names, among.by, tables.pop())
        target = Target(label, None, ignore=["weight" if label == "ill" else "ill"])
        return load(tables, target, TableUse(**dict(use)), among)

    return read


def rows(data):
    return np.bincount(data.tables[0].owners + 1)[1:].tolist()


def content(data):
    arrays = [data.labels.values, *(column.values for column in data.held[0])]
    return [array.tobytes() for array in arrays], data.groups is None


def notes(data):
    return " ".join(notice.text for notice in data.tables[0].log.notices)


@pytest.mark.slow
def test_honest_tables_of_every_kind_keep_their_rows(tmp_path):
    for seed in range(500, 532):
        frame = honest_table(seed)
        assert rows_kept(frame, tmp_path / "table.csv") >= 0.995 * len(frame), seed


@pytest.mark.parametrize("times", [2, 20])
@pytest.mark.parametrize("numbered", [False, True])
def test_pasted_rows_count_once_even_under_fresh_ids(read, times, numbered):
    pasted = pl.concat([SITES["c"], *[SITES["c"][:60]] * (times - 1)])
    frames = SITES | {"c": pasted}
    frames = {n: f.with_row_index("id") for n, f in frames.items()} if numbered else frames
    data = read(**frames)
    assert content(data) == content(read()) and f"dropped {60 * (times - 1):,} rows" in notes(data)
    kept = read(**frames, use={"keep_duplicates": True, "keep_columns": "*"})
    assert rows(kept)[2] == len(pasted)


def survey(frame):
    return frame.select("smoker", "sex", "ill", "weight", age=pl.col("age") // 20)


def test_a_survey_keeps_its_equal_rows_unless_it_was_pasted_whole(read):
    coarse = {name: survey(frame) for name, frame in SITES.items()}
    assert rows(read(**coarse)) == [200] * 3
    assert rows(read(**coarse | {"c": pl.concat([coarse["c"]] * 3)})) == [200] * 3
    with pytest.raises(InputError, match="'a' and 'd' have 200 rows in common"):
        read(**coarse, d=coarse["a"].reverse())


def test_rows_that_are_blank_are_no_copies(read):
    blank = pl.when(pl.int_range(200) % 4 > 0).then(pl.exclude("ill", "weight"))
    assert rows(read(**{n: frame.with_columns(blank) for n, frame in SITES.items()})) == [200] * 3


@pytest.mark.parametrize("relabelled", [False, True])
def test_copies_across_clients_stop_it(read, relabelled):
    stolen = SITES["a"][:30].with_columns(pl.col("ill").shuffle(0) if relabelled else "ill")
    with pytest.raises(InputError, match=r"'a' and 'c' have 30 rows .* --keep-duplicates.$"):
        read(c=pl.concat([SITES["c"], stolen]))
    with pytest.raises(InputError, match="the test set and 'a' have 30 rows"):
        read(test=pl.concat([patients(9), stolen]))
    assert rows(read(c=pl.concat([SITES["c"], stolen[:1]]))) == [200, 200, 201]


def visits(frame, first_id):
    """Forty people, five times each."""
    drift = pl.col("glucose") + pl.int_range(200) % 5 / 10
    people = frame[:40].with_row_index("id", first_id)
    return people[np.arange(200) // 5].with_columns(drift)


@pytest.mark.parametrize("step", [0, 1000])
@pytest.mark.parametrize("use", [{}, {"group": "id"}])
def test_a_repeating_id_groups_the_rows_and_is_no_feature(read, step, use):
    data = read(use=use, **{n: visits(f, 1 + k * step) for k, (n, f) in enumerate(SITES.items())})
    assert data.groups.tolist() == (np.arange(600) // 5).tolist()
    assert "id" not in [column.name for column in data.held[0]]
    assert ("numbers its own" in notes(data)) == (step == 0)


def test_the_same_people_at_every_site_are_one_group_each(read):
    seen = visits(SITES["a"], 1)
    data = read(**{n: seen.with_columns(shift=f["shift"]) for n, f in SITES.items()})
    assert data.groups.tolist() == (np.arange(600) % 200 // 5).tolist()


def test_people_of_the_clients_in_the_test_set_stop_it(read):
    frames = {n: visits(f, 100 * k) for k, (n, f) in enumerate(SITES.items())}
    again = pl.concat(frames.values())[::5].with_columns(pl.col("shift") + 0.01)
    with pytest.raises(InputError, match="120 people are both in the test set and at a client"):
        read(**frames, test=again)
    assert rows(read(**frames, test=visits(patients(9), 0))) == [200] * 3


def test_a_household_keeps_its_members_together_and_a_group_may_be_several_columns(read):
    frames = {n: visits(f, 100 * k) for k, (n, f) in enumerate(SITES.items())}
    homes = {n: f.with_columns(household=pl.col("id") // 2) for n, f in frames.items()}
    assert read(**homes).groups.max() + 1 == 60
    split = {
        n: f.with_columns(x=pl.col("id") // 8, y=pl.col("id") % 8).drop("id")
        for n, f in frames.items()
    }
    assert read(**split, use={"group": "x,y"}).groups.max() + 1 == 120


@pytest.mark.slow
@pytest.mark.parametrize(
    ("column", "code"),
    [
        *(("glucose", -999), ("glucose", 9999), ("age", 999), ("shift", -99), ("smoker", 9)),
        *(("weight", -999), ("weight", 0), ("ill", 9), ("ill", -999)),
    ],
)
def test_a_code_for_unknown_stops_it_and_the_option_reads_it_as_missing(read, column, code):
    def with_cells(value):
        cells = pl.when(pl.int_range(200) % 40 == 7).then(value).otherwise(column)
        return {
            "label": "weight" if column == "weight" else "ill",
            "b": SITES["b"].with_columns(cells.alias(column)),
        }

    with pytest.raises(InputError, match=f"'{column}' has .* code for unknown in 5 cells") as error:
        read(**with_cells(code))
    missing = re.search("--missing '(.*)'", str(error.value))[1]
    assert content(read(**with_cells(code), format={"missing": missing})) == content(
        read(**with_cells(None))
    )
    assert rows(read(**with_cells(code), use={"keep_columns": column})) == [200] * 3


@pytest.mark.parametrize("code", [0, -1])
def test_an_impossible_zero_is_missing_and_a_count_of_zero_is_not(read, code):
    def with_cells(value):
        cells = pl.when(pl.int_range(200) % 10 == 0).then(value).otherwise("age")
        return SITES["b"].with_columns(age=cells)

    data = read(b=with_cells(code))
    assert content(data) == content(read(b=with_cells(None))) and "20 cells of 'age'" in notes(data)
    counts = np.random.default_rng(0).negative_binomial(2, 0.2, 200)
    assert "missing" not in notes(
        read(**{n: f.with_columns(stays=counts) for n, f in SITES.items()})
    )


def test_zeros_whose_labels_continue_the_trend_were_measured(tmp_path):
    tumours = load_breast_cancer(as_frame=True).frame
    tumours.to_csv(path := tmp_path / "tumours.csv", index=False)
    data = load([open_table(path)], Target("target"), TableUse())
    assert not any(column.missing for column in data.held[0])
    assert "zeros of 'concave points error' as measured" in notes(data)
    assert "read with the options" not in notes(data)


@pytest.mark.parametrize("limit", [5.0, 6.0])
def test_values_beyond_a_limit_are_read_on_request(read, limit):
    def beyond(low, high):
        level = pl.col("glucose")
        cells = pl.when(level < limit).then(pl.lit(low)).when(level > 7.5).then(pl.lit(high))
        cells = cells.otherwise(level.cast(pl.String))
        return {name: frame.with_columns(glucose=cells) for name, frame in SITES.items()}

    written = beyond(f"<{limit}", "> 7.5")
    with pytest.raises(InputError, match=r"which is a limit.* --detection-limits"):
        read(**written)
    found = read(**written, format={"detection_limits": True})
    assert content(found) == content(read(**beyond(str(limit / 2), "7.5")))


def test_a_column_that_is_half_words_stops_it(read):
    words = pl.format("not done ({})", pl.int_range(200) % 19)
    cells = pl.when(pl.col("glucose") < 6).then(words).otherwise(pl.col("glucose").round(1))
    with pytest.raises(InputError, match="'glucose' mixes text with numbers"):
        read(**{name: frame.with_columns(glucose=cells) for name, frame in SITES.items()})


def test_a_row_with_no_site_is_dropped_with_a_note(tmp_path):
    site = pl.Series([None, "?", *"ab" * 99])
    SITES["a"].with_columns(site=site).write_csv(path := tmp_path / "all.csv")
    data = load(
        [open_table(path)], Target("ill", ignore=["weight"]), TableUse(), Clients([], "site")
    )
    assert rows(data) == [99, 99] and "dropped 2 rows with no 'site'" in notes(data)


def test_the_vertical_study_keeps_its_papers_reading(tmp_path):
    frame = pl.concat([survey(SITES["a"]).drop("weight")] * 2).with_columns(
        pl.col("age").replace(1, -999)
    )
    frame.write_csv(path := tmp_path / "table.csv")
    data = load([open_table(path, log=(log := Log(as_in_paper=True)))], Target("ill"), TableUse())
    assert len(data.labels.values) == frame.n_unique() and "code for unknown" in log.warnings[-1]
