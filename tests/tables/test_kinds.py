"""What a column is read as."""

import unicodedata
from datetime import UTC, datetime, timedelta, timezone

import numpy as np
import pytest

from fedsweep import InputError

rng = np.random.default_rng(0)
MOMENTS = [
    datetime(2021, 1, 1, tzinfo=UTC) + timedelta(minutes=int(m)) for m in rng.integers(0, 2e6, 60)
]
DAYS = [moment.replace(hour=0, minute=0) for moment in MOMENTS]


def days(moments):
    return pytest.approx([moment.timestamp() / 86400 for moment in moments], rel=0, abs=1e-8)


@pytest.mark.parametrize(
    "style",
    [
        *("%Y-%m-%d", "%Y/%-m/%-d", "%Y.%m.%d", "%Y年%-m月%-d日", "%Y-%b-%d", "%Y-%m-%d 00:00:00"),
        *("%d/%m/%Y", "%-d.%-m.%Y", "%d-%m-%y", "%-m/%-d/%Y", "%m/%d/%y", "%d. %m. %Y"),
        *("%-d %b %Y", "%d-%b-%y", "%B %-d, %Y", "%a, %d %B %Y", "%d%b%Y", "%b %-dth %Y"),
    ],
)
def test_dates_in_any_order_that_the_column_settles(holding, style):
    assert holding([day.strftime(style) for day in DAYS]).column("v").to_list() == days(DAYS)


@pytest.mark.parametrize(
    "style",
    ["%FT%T", "%F %H:%M", "%FT%T.000Z", "%F %T UTC", "%-m/%-d/%Y %-I:%M %p", "%d.%m.%Y, %T"],
)
def test_the_time_of_day_counts(holding, style):
    assert holding([at.strftime(style) for at in MOMENTS]).column("v").to_list() == days(MOMENTS)


def test_offsets_name_one_moment(holding):
    zones = [timezone(timedelta(hours=hours)) for hours in (5.5, -8, 0)]
    local = [at.astimezone(zones[i % 3]) for i, at in enumerate(MOMENTS)]
    for cells in [at.isoformat() for at in local], [at.strftime("%F %T %z") for at in local]:
        assert holding(cells).column("v").to_list() == days(MOMENTS)


def test_years_of_birth_with_two_digits_keep_their_order(holding):
    born = [datetime(year, 3, 25, tzinfo=UTC) for year in range(1941, 2007, 5)]
    assert holding([day.strftime("%d/%m/%y") for day in born]).column("v").to_list() == days(born)


@pytest.mark.parametrize(
    ("order", "style"), [("dmy", "%d/%m/%Y"), ("mdy", "%m/%d/%Y"), ("ymd", "%y-%m-%d")]
)
def test_an_order_that_nothing_settles_is_asked_for(holding, order, style):
    early = [day for day in DAYS if day.day <= 12]
    cells = [day.strftime(style) for day in early]
    with pytest.raises(InputError, match=f"on line 2, which could be .*--date-order {order}"):
        holding(cells).column("v")
    assert holding(cells, date_order=order).column("v").to_list() == days(early)


@pytest.mark.parametrize(
    ("usual", "odd"),
    [
        ([f"{day:%F}" for day in DAYS], "0000-00-00"),
        ([f"{day:%F}" for day in DAYS], "2023-02-29"),
        ([f"{day:%F}" for day in DAYS], "45312"),
        ([f"{day:%d/%m/%Y}" for day in DAYS], "03/25/2022"),
        ([f"{day:%d/%m/%y}" for day in DAYS], "31/02/22"),
        ([f"{day:%d %b %Y}" for day in DAYS], "soon"),
        ([f"{at:%H:%M}" for at in MOMENTS], "noon"),
        ([f"{n} days" for n in range(5)], "3 weeks"),
        ([f"{n} widgets" for n in range(40)], "lots"),
        ([f"${n}" for n in range(9)], "€4"),
        (["1.5", "2.5"], "tbd"),
    ],
)
def test_one_odd_cell_is_named_and_the_advice_keeps_the_rest(holding, usual, odd):
    cells = [usual[0], odd, *usual[1:]]
    with pytest.raises(InputError) as refusal:
        holding(cells).column("v")
    assert f"{odd!r} on line 3" in str(refusal.value)
    assert f"--missing {odd!r}" in str(refusal.value)
    clean = holding(usual).column("v").to_list()
    assert holding(cells, missing=[odd]).column("v").to_list() == [clean[0], None, *clean[1:]]


@pytest.mark.parametrize(
    ("cells", "numbers"),
    [
        (["1 day", "14 days", "0 Days"], [1, 14, 0]),
        (["12.5kg", "3 kg", "-1 KG"], [12.5, 3, -1]),
        (["37,5 °C", "36 °C", "38,25°C"], [37.5, 36, 38.25]),
        (["1 mile", "1,200.5 miles", "3 miles"], [1, 1200.5, 3]),
        (["\uff11\uff12.5", "7", "8"], [12.5, 7, 8]),
        (["06:00", "6:00 PM", "1 days 12:00:00"], [0.25, 0.75, 1.5]),
    ],
)
def test_measurements_are_numbers(holding, cells, numbers):
    assert holding(cells).column("v").to_list() == numbers


def test_many_months_are_dates(holding):
    months = [datetime(2020 + n // 12, n % 12 + 1, 1, tzinfo=UTC) for n in range(30)]
    for style in "%Y-%m", "%m/%Y", "%b %Y":
        assert holding([at.strftime(style) for at in months]).column("v").to_list() == days(months)


@pytest.mark.parametrize(
    "cells",
    [
        ["3G", "4G", "5G"],
        ["1st", "2nd", "3rd"],
        ["< 1 year", "1 year", "2 years", "3 years", "4 years", "10+ years"],
        ["18-24", "25-34", "35-44"],
        ["2024-01", "2024-02"],
        ["08:00", "16:00"],
        ["jan", "feb", "may"],
        ["1.2.3", "1.4.0", "2.0.1"],
        [f"{row}{seat}" for row in range(1, 9) for seat in "ABCD"],
    ],
)
def test_categories_that_resemble_numbers_stay_categories(holding, cells):
    assert holding(cells * 3).column("v").to_list() == cells * 3


def test_spellings_of_one_category_are_one_unless_asked(holding):
    wide = "".join(chr(ord(letter) + 0xFEE0) for letter in "Sao")
    others = [
        "SÃO PAULO",
        unicodedata.normalize("NFD", "São Paulo"),
        f"{wide} Paulo",
        "sao  paulo.",
    ]
    cells = ["Graz", *others, "São\xa0Paulo", "São Paulo", "São Paulo", "ガス", "カス"]
    table = holding(cells)
    assert table.column("v").to_list() == ["Graz", *["São Paulo"] * 7, "ガス", "カス"]
    said = table.log.for_terminal()[0]
    assert "'SÃO PAULO' as 'São Paulo'" in said and "--keep-spelling" in said
    assert holding(cells, keep_spelling=True).column("v").to_list() == cells


def test_na_is_a_value_among_codes(holding):
    codes = ["ZA", "NA", "BW", "", "n/a", "ZA"]
    assert holding(codes).column("v").to_list() == ["ZA", "NA", "BW", None, None, "ZA"]
    assert holding([*codes, "Zambia"]).column("v")[1] == "NA"
    assert holding(codes, missing="NA").column("v")[1] is None
    assert holding(["red", "NA", "blue"]).column("v")[1] is None
    assert holding(["10", "NA", "12"]).column("v").to_list() == [10, None, 12]


def test_a_column_of_two_kinds_gets_a_warning(holding):
    table = holding([f"{day:%F}" if i % 2 else 45000 + i for i, day in enumerate(DAYS)])
    assert table.typed("v")[1] == "categories"
    assert "mixes text with numbers or dates" in table.log.warnings[0]
    assert f"It has '{DAYS[1]:%F}', '45000'" in table.log.for_terminal()[-1]
    with pytest.raises(InputError, match="write every cell in one unit"):
        holding([f"{n} {'kg' if n % 3 else 'lb'}" for n in range(40)]).column("v")
