import json
import re
import sys

import numpy as np
import pytest

from fedsweep.cli import main


@pytest.fixture
def command(capfd, monkeypatch):
    def command(*words):
        for stream in "stdout", "stderr":  # It opens its own, so ours are put back afterwards.
            monkeypatch.setattr(sys, stream, getattr(sys, stream))
        monkeypatch.setattr(sys, "argv", ["fedsweep", *map(str, words)])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code or 0, *capfd.readouterr()

    return command


@pytest.fixture
def table(tmp_path):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(300, 3))
    y = x @ [1, 2, 1.5] + rng.logistic(size=300) > 0
    rows = [
        f"{a:.4f},{b:.4f},{c:.4f},{int(label)}\n" for (a, b, c), label in zip(x, y, strict=True)
    ]
    (path := tmp_path / "table.csv").write_text("a,b,c,y\n" + "".join(rows))
    return [path, "--label", "y", "--active", "a", "--party", "[red]B=b", "--party", "C=c"]


def test_divide_prints_the_papers_payout(command):
    words = "divide", "--estate", 147, "--claims", "H1=106, 52,99", "--budget", 10000
    code, out, err = command(*words)
    assert (code, err) == (0, "")
    assert out.splitlines()[3].split() == ["H1", "106", "64", "43.54%", "4,353.74"]
    result = json.loads(command(*words, "--json")[1])
    assert (result["awards"], result["surplus"]) == ([64, 26, 57], 0)
    assert result["amounts"] == [4353.74, 1768.71, 3877.55]


def test_divide_takes_a_rule(command):
    out = command("divide", "--estate", 400, "--claims", "100,200,300", "--rule", "cea", "--json")[
        1
    ]
    assert json.loads(out)["awards"] == [100, 150, 150]


@pytest.mark.parametrize(
    ("claims", "cause"),
    [("1,x", "claim 2 is 'x'"), ("1,000", "thousands"), ("", "claim 1"), ("1,nan", "finite")],
)
def test_divide_refuses_bad_claims(command, claims, cause):
    code, out, err = command("divide", "--estate", 1, "--claims", claims)
    assert (code, out) == (2, "") and cause in err


@pytest.mark.parametrize("claims", ["a=1,200", "a=1,200,b=2,500", "a=1,5,b=2,5", "1,200, 2,500"])
def test_divide_refuses_claims_that_read_two_ways(command, claims):
    code, _, err = command("divide", "--estate", 1500, "--claims", claims)
    assert code == 2 and "could be one claim or two" in err


@pytest.mark.parametrize("claims", ["100,200,300", "a=100, 200, 300", "a=100,b=200,c=300"])
def test_divide_takes_three_claims_as_three(command, claims):
    out = command("divide", "--estate", 200, "--claims", claims, "--json")[1]
    assert json.loads(out)["awards"] == [50, 75, 75]


def test_a_budget_that_reads_two_ways_is_refused(command, table, tmp_path):
    (config := tmp_path / "p.yaml").write_text("file: table.csv\nbudget: 10.000\n")
    for words in (
        ["divide", "--estate", 1, "--claims", "1,2", "--budget", "10.000"],
        ["vertical", *table, "--budget", "10.000"],
        ["vertical", config, *table[1:]],
    ):
        code, _, err = command(*words)
        assert code == 2 and "write 10000 or 10.00" in err


def test_what_was_read_comes_before_any_amount(command, table):
    lines = table[0].read_text().splitlines()
    lines[3], lines[7] = lines[3][:-1], "?" + lines[7][lines[7].index(",") :]
    lines = [f"{line},\x1b[2Jx" for line in [*lines, *lines[10:13]]]
    table[0].write_text("\n".join(lines).replace("Jx", "Jname", 1))
    text = command("vertical", *table, "--budget", 100)[1]
    read = [" ".join(line.split()) for line in text.partition("Label:")[0].splitlines()]
    ones = sum(line.split(",")[3] == "1" for line in lines[1:301])
    assert "\x1b" not in text
    assert {
        "a active party numbers 1",
        "b [red]B numbers 0",
        f"Classes: 0 ({299 - ones}), 1 ({ones})",
        "Dropped from table.csv: 3 repeating an earlier row; lines 302–304",
        "Dropped from table.csv: 1 with no 'y'; line 4",
    } <= set(read)
    result = json.loads(command("vertical", *table, "--json")[1])
    assert [rows["lines"] for rows in result["dropped"]] == [[4], [302, 303, 304]]
    assert [column["holder"] for column in result["columns"]][2:] == ["C", "active party", None]


def test_vertical_prints_the_same_payout_as_text_and_json(command, table):
    words = "vertical", *table, "--budget", 5000, "--positive", 0, "--retrain"
    code, text, err = command(*words)
    assert (code, err) == (0, "") and "Positive class: 0" in text and "Claim's interval" in text
    result = json.loads(command(*words, "--json")[1])
    assert result["positive"] == ["0"] and list(result["parties"]) == ["[red]B", "C"]
    for name, party in result["parties"].items():
        row = next(re.split("  +", line) for line in text.splitlines() if line.startswith(name))
        assert [row[1], row[3]] == [f"{party['claim']:.4f}", f"{party['award']:.4f}"]
        assert row[5:7] == [f"{party['share']:.2%}", f"{party['amount']:,.2f}"]
    total = sum(party["retrained_shapley"] for party in result["parties"].values())
    assert total == pytest.approx(result["estate"])


def test_one_split_is_valid_json(command, table):
    out = command("vertical", *table, "--repeats", 1, "--json")[1]
    assert "NaN" not in out and json.loads(out)["parties"]["C"]["claim_interval"] is None


def test_format_options_reach_the_reader(command, table):
    clean = command("vertical", *table, "--json")[1]
    text = table[0].read_text().replace(",", "~").replace(".", ",")
    table[0].write_text("x~y~z~w\n" + text, encoding="utf-16")
    options = "--delimiter", "~", "--decimal", ",", "--encoding", "utf-16", "--skip-rows", 1
    read = json.loads(command("vertical", *table, *options, "--header", "--json")[1])
    assert read["parties"] == json.loads(clean)["parties"]
    assert read["columns"] == json.loads(clean)["columns"]
    assert "--delimiter, --decimal, --header, --skip-rows, --encoding" in read["notes"][0]


@pytest.mark.parametrize(
    ("extra", "cause"),
    [(["--party", "b"], "NAME=COLS"), (["--party", "C=b"], "twice"), (["--party", "D=y"], "'y'")],
)
def test_vertical_refuses_bad_parties(command, table, extra, cause):
    code, out, err = command("vertical", *table, *extra)
    assert (code, out) == (2, "") and cause in err
