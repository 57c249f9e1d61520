import json
import re
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl
import pytest

import fedsweep
from fedsweep import InputError
from fedsweep.games.game import Game
from fedsweep.games.rounds import RoundGame, play
from fedsweep.kinds import METHODS
from fedsweep.results.record import Record
from fedsweep.statements.evidence import Evidence
from fedsweep.statements.page import save
from fedsweep.statements.statement import Statement
from fedsweep.statements.terms import Terms
from fedsweep.statements.text import as_text
from fedsweep.statements.valuation import AMOUNT, SHARE, Explanation, Valuation
from tests.support import ROOT, additive, cli, cli_in_process, partners, store

RELEASED = {
    f"{path.relative_to(ROOT / 'tests' / 'results').parts[0]} {path.parents[1].name}": path.parent
    for path in sorted(ROOT.glob("tests/results/*/*/*/*/statement.json"))
}
NAMES = ["Zürich", "=Oslo", "<b>007</b>"]


def sampled(method, seed):
    def scores(members):
        accuracy = np.sqrt(members @ np.arange(1, 8)) / 10 + seed / 100
        return np.stack([accuracy, 1 - accuracy], axis=1)

    return RoundGame(tuple(range(7)), *play(scores, 7, method, 64, seed), "FedAvg", (0.5, 0.5))


@pytest.fixture(scope="module")
def statements(tmp_path_factory):
    """One of each kind, by name."""
    folder, rng = tmp_path_factory.mktemp("statements"), np.random.default_rng(0)
    runs = [
        {"values": rng.normal(0.02, 0.02, (4, 3)), "strategy": s, "replicate": r, "names": NAMES}
        for s in "AB"
        for r in range(2)
    ]
    store(folder / "sweep", runs)
    absent = [
        replace(g, participants=p)
        for g, p in zip(additive([[0.1, 0.2]] * 2), [(0, 2), (1, 2)], strict=True)
    ]
    store(folder / "absent", [{"games": absent, "sizes": [1, 2, 3]}])
    retrained = [run | {"values": run["values"][:1], "valuation": "retrain"} for run in runs]
    store(folder / "retrained", retrained)
    options = {
        "plain": {"strategy": "A", "replicate": 0},
        "period": {"rounds": (2, 3), "utility": "loss", "empty": "chance"},
        "prenucleolus": {"concept": "prenucleolus"},
    }
    paid = {name: fedsweep.payout(folder / "sweep", "1234.56", **o) for name, o in options.items()}
    paid |= {name: fedsweep.payout(folder / name, 100) for name in ("absent", "retrained")}
    for method in ("regression", "permutation", "gtg"):
        store(folder / method, [{"games": [sampled(method, seed) for seed in range(2)]}])
        paid[method] = fedsweep.payout(folder / method, 100)
    found = {name: Path(statement["statement"]).parent for name, statement in paid.items()}
    partners(rows=500)["a"].write_csv(folder / "table.csv")
    result = cli_in_process(
        *("vertical", folder / "table.csv", "--label", "ill", "--active", "age", "--repeats", 4),
        *("--party", "<lab>=blood_level", "--party", "ward=ward", "--budget", 500, "--retrain"),
        *("--out", folder / "vertical", "--json"),
    )
    found["vertical"] = Path(json.loads(result.stdout)["statement"])
    return found | RELEASED


KINDS = [
    *("plain", "period", "prenucleolus", "absent", "retrained"),
    *("regression", "permutation", "gtg", "vertical"),
    *RELEASED,
]


@pytest.fixture(params=KINDS)
def folder(request, statements, tmp_path):
    return shutil.copytree(source := statements[request.param], tmp_path / source.name)


def differences(folder, **options):
    (found,) = fedsweep.verify(folder, **options)["statements"]
    return "\n".join(found["differences"])


def edit_json(folder, change):
    content = json.loads((folder / "statement.json").read_text())
    change(content)
    (folder / "statement.json").write_text(json.dumps(content))


def first_party(content):
    return (
        content["clients"][0] if "clients" in content else next(iter(content["parties"].values()))
    )


def test_both_releases_have_statements_here():
    assert sorted(name.split()[0] for name in RELEASED) == ["1a37857"] * 8 + ["cfb244e"] * 5


def test_it_holds_as_written_and_as_a_mailer_or_a_spreadsheet_saves_it(folder):
    assert differences(folder) == ""
    edit_json(folder, lambda content: None)
    for path in [*folder.glob("tables/*.csv"), *folder.glob("statement.*")]:
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert differences(folder.rename(folder.with_name("from mail"))) == ""


def test_numbered_clients_are_not_mistaken_for_amounts(statements):
    page = (statements["gtg"] / "statement.html").read_text()
    assert "Of 100.00, client 6 gets " in page


def test_it_holds_with_its_keys_sorted(statements, tmp_path):
    path = shutil.copytree(statements["plain"], tmp_path / "sorted") / "statement.json"
    path.write_text(json.dumps(json.loads(path.read_text()), sort_keys=True))
    assert sorted(NAMES) != NAMES and differences(path) == ""


def test_an_earlier_statement_that_quotes_cells_is_pointed_out(statements):
    quoting = {
        name
        for name, folder in statements.items()
        if "quotes cells" in "".join(fedsweep.verify(folder)["statements"][0]["notes"])
    }
    planted = {n for n, f in statements.items() if "RECORD-" in (f / "statement.json").read_text()}
    # The regression's statement gives the smallest and the largest label.
    assert len(planted) == 5 and quoting == planted | {"1a37857 regression"}


@pytest.mark.parametrize(("key", "step"), [("amount", 0.01), ("share", 1e-4)])
def test_a_changed_figure_is_named(folder, key, step):
    edit_json(folder, lambda c: first_party(c).update({key: first_party(c)[key] + step}))
    assert differences(folder).startswith(f"statement.json: the {key} of '")


def test_a_changed_page_or_table_is_named(folder):
    amount = first_party(json.loads((folder / "statement.json").read_text()))["amount"]
    for file, text in (
        ("statement.html", f">{amount:,.2f}<"),
        ("tables/amounts.csv", f",{amount:.2f}\n"),
    ):
        before = (folder / file).read_text()
        (folder / file).write_text(before.replace(text, f"{text[0]}77.77{text[-1]}", 1))
        assert differences(folder).startswith(file) and "77.77" in differences(folder)
        (folder / file).write_text(before)


def test_a_changed_game_is_found(folder):
    content = json.loads((folder / "statement.json").read_text())
    metric = content.get("metric") or content["conventions"]["utility"]
    path = folder / "tables" / "utilities.csv"
    games = pl.read_csv(path, schema_overrides={"run_id": pl.String})
    games[1, metric] += 0.05
    games.write_csv(path)
    assert differences(folder)


@pytest.mark.parametrize(
    "change",
    [
        lambda content: content.update(budget=2 * content["budget"]),
        lambda content: first_party(content).update(size=1, columns=[]),
        lambda content: content.update(notes=["Paid in full."]),
        lambda content: content.pop("budget"),
        lambda content: [content.pop(key, None) for key in ("format", "checksums", "fedsweep")],
    ],
)
def test_any_other_change_is_found(folder, change):
    edit_json(folder, change)
    assert differences(folder)


@pytest.mark.parametrize("key", ["parties", "clients"])
def test_both_lists_of_a_horizontal_statements_parties_are_checked(statements, tmp_path, key):
    folder = shutil.copytree(statements["plain"], tmp_path / "copy")
    edit_json(folder, lambda c: c[key][NAMES[0] if key == "parties" else 0].update(amount=1.0))
    assert differences(folder).startswith("statement.json: the amount of 'Zürich' is 1.0")


def by_own_score(evidence):
    (game,) = evidence.games[""]
    values = game.scores["auc"].mean(axis=0)
    words = Explanation("a test", ["Summary."], ["Why."], [SHARE, AMOUNT], [], [])
    return Valuation(values, words, total=1, unclaimed=1 - values.sum())


def test_a_new_method_needs_only_a_function_and_a_row(monkeypatch, tmp_path):
    monkeypatch.setitem(METHODS, "own score", f"{__name__}:by_own_score")
    facts = {"kind": "new", "method": "own score", "metric": "auc", "lower_is_better": False}
    facts |= {"parties": {"a": {}, "b": {}}, "notes": [], "warnings": []}
    game = Game(np.eye(2, dtype=bool), {"auc": np.array([[0.5, 0.25]])}, {}, "singles")
    statement = Statement(Evidence(facts, {"": [game]}), Terms(budget=100))
    assert (statement.parties["a"].amount, statement.retained) == (50, 25)
    assert re.search(r"Retained +25.00% +25.00", as_text(statement))
    folder = save(statement, tmp_path)
    assert differences(folder) == ""
    edit_json(folder, lambda content: content.update(retained=0))
    assert differences(folder).startswith("statement.json: the retained is 0")


def test_the_opening_sentence_is_checked(statements, tmp_path):
    folder = shutil.copytree(statements["plain"], tmp_path / "copy")
    page = folder / "statement.html"
    text = page.read_text()
    assert text.index("Of 1,234.56, ") < text.index("<svg") < text.index("Conventions")
    assert text.count("<svg") == len(NAMES) and "<b>007" not in text
    page.write_text(text.replace("Of 1,234.56, ", "Of 9,234.56, "))
    result = cli_in_process("verify", folder)
    assert result.returncode == 1 and "says 'Of 9,234.56" in result.stdout


def test_a_lost_file_or_folder(statements, tmp_path):
    folder = shutil.copytree(statements["plain"], tmp_path / "copy")
    (folder / "tables" / "utilities.csv").unlink()
    assert "utilities.csv" in differences(folder)
    (folder / "statement.json").write_text("[")
    assert "cannot be computed again" in differences(folder)
    assert cli_in_process("verify", tmp_path / "nothing").returncode == 2
    assert len(fedsweep.verify(statements["plain"].parents[1])["statements"]) == 3


def test_a_rule_of_ones_own_is_imported_only_when_it_is_named_again(tmp_path):
    (tmp_path / "mine.py").write_text(
        "open('imported', 'w').close()\n"
        "def alone(v): return [v[1 << k] - v[0] for k in range(len(v).bit_length() - 1)]\n"
        "def equal(v): return [1, 1]\n"
    )
    store(tmp_path / "sweep", [{"values": [[0.3, 0.1]]}])
    cli("payout", "sweep", "--budget", 100, "--concept", "mine:alone", cwd=tmp_path)
    (tmp_path / "imported").unlink()
    result = cli("verify", "sweep", cwd=tmp_path)
    assert result.returncode == 2 and "--concept" in result.stderr
    assert not (tmp_path / "imported").exists()
    for rule, status in ("mine:alone", 0), ("mine:equal", 1), ("mine:nothing", 2):
        assert cli("verify", "sweep", "--concept", rule, cwd=tmp_path).returncode == status


def test_a_folder_cannot_name_a_rule_for_its_report(tmp_path):
    record = Record.open(store(tmp_path, [{"values": [[0.3, 0.1]]}]))
    config = {"report": {"concept": "os:abort"}}
    record.write_plan({"kind": "horizontal", "name": "x", "config": config}, record.plan())
    with pytest.raises(InputError, match="give it with --concept"):
        fedsweep.export(tmp_path, "shapley")
