"""Leaving out the empty coalition's term, and a config that chooses its report's conventions."""

import json

import numpy as np
import pytest

import fedsweep
from fedsweep import InputError
from fedsweep.games.coalitions import all_coalitions
from fedsweep.games.rounds import RoundGame, play
from fedsweep.runner.configs import read_study
from fedsweep.sweep.analysis.measures import Measures
from tests.support import cli_in_process, shapley_by_orders, store, write_config

pytestmark = pytest.mark.shared_ray


def game(accuracy, participants=None):
    players = len(accuracy).bit_length() - 1
    utilities = np.c_[accuracy, 3 - 2 * np.asarray(accuracy)]
    present = participants or tuple(range(players))
    outcome = tuple(utilities[-1])
    return RoundGame(present, all_coalitions(players), utilities, "exact", "FedAvg", outcome)


def omitted(worths):
    """The values with an empty coalition of zero, less a K-th of what each client scores alone."""
    players = len(worths).bit_length() - 1
    return shapley_by_orders([0, *worths[1:]]) - worths[1 << np.arange(players)] / players


def values(folder, **options):
    return fedsweep.export(folder, "shapley", empty="omit", **options)["value"].to_numpy()


def test_by_hand(tmp_path):
    store(tmp_path, [{"games": [game([0.2, 0.6, 0.4, 0.7])]}])
    assert values(tmp_path) == pytest.approx([0.3 / 2, 0.1 / 2])
    assert values(tmp_path, utility="loss") == pytest.approx([0.3, 0.1])
    assert values(tmp_path, concept="banzhaf") == pytest.approx([0.3 / 2, 0.1 / 2])
    assert values(tmp_path, concept="leave-one-out") == pytest.approx([0.3, 0.1])
    paid = json.loads(
        cli_in_process("payout", tmp_path, "--budget", 100, "--empty", "omit", "--json").stdout
    )
    assert [client["amount"] for client in paid["clients"]] == [75, 25]
    moved = dict(Measures.of(tmp_path).sensitivity["choice", "budget_moved"].rows())
    assert moved["omit"] == pytest.approx(0.75 - 0.7)
    with pytest.raises(InputError, match="no sum with a term to omit"):
        fedsweep.payout(tmp_path, 100, empty="omit", concept="prenucleolus")


def test_the_formula_also_where_clients_sit_out(tmp_path):
    whole, part = (np.random.default_rng(0).random(size) for size in (32, 8))
    games = [game(whole), game(part, (0, 2, 4)), game([0.1, 0.5], (3,))]
    found = values(store(tmp_path, [{"games": games}])).reshape(3, 5)
    assert found[0] == pytest.approx(omitted(whole))
    assert found[0].sum() == pytest.approx(whole[-1] - whole[[1, 2, 4, 8, 16]].mean())
    assert found[1, ::2] == pytest.approx(omitted(part))
    assert not found[1, 1::2].any() and not found[2].any()


@pytest.mark.parametrize("method", ["regression", "permutation", "gtg"])
def test_sampled_games_estimate_it_with_honest_errors(tmp_path, method):
    sizes = np.arange(1, 9)

    def evaluate(members):
        accuracy = 0.1 + 0.8 * np.sqrt(members @ sizes / sizes.sum())
        return np.c_[accuracy, 1 - accuracy]

    samples = (play(evaluate, 8, method, 128, seed) for seed in range(200))
    games = [RoundGame(tuple(range(8)), *sample, "FedAvg", (0.9, 0.1)) for sample in samples]
    table = fedsweep.export(store(tmp_path, [{"games": games}]), "shapley", empty="omit")
    errors = table["value"].to_numpy().reshape(-1, 8) - omitted(evaluate(all_coalitions(8))[:, 0])
    assert np.abs(errors.mean(axis=0)).max() < 0.002
    assert (np.abs(errors).ravel() < 1.96 * table["stderr"].to_numpy()).mean() > 0.88


@pytest.mark.slow
def test_a_config_sets_its_reports_conventions_and_no_payouts(tmp_path):
    config, out = write_config(tmp_path, seeds=1), tmp_path / "out"
    plain = fedsweep.run(config, out)
    previous, paid = fedsweep.export(out, "distances"), fedsweep.payout(out, 100)
    omit = fedsweep.export(out, "distances", empty="omit")
    assert not omit.equals(previous)

    changed = fedsweep.run(config, out, overrides={"report.empty": "omit"})
    assert changed["superseded"] == 0 and changed["summary"] != plain["summary"]
    assert "empty = omit" in (out / "report" / "index.html").read_text()
    assert fedsweep.export(out, "distances").equals(omit)
    assert fedsweep.export(out, "distances", empty="previous").equals(previous)
    assert Measures.of(out).conventions.empty == "omit"
    again = fedsweep.payout(out, 100)
    assert again["clients"] == paid["clients"]
    assert "report uses empty = omit" in again["notes"][0]


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"report": {"empty": "omitt"}}, "did you mean 'omit'"),
        ({"report": {"emtpy": "omit"}}, "did you mean 'empty'"),
        ({"report": {"halting_round": 0}}, "counts from 1"),
        ({"report": {"empty": "zero", "utility": "loss"}}, "perfect model"),
        (
            {
                "report": {"concept": "banzhaf"},
                "datasets": {"digits": {"clients": 11, "rounds": 1}},
            },
            "sampled",
        ),
    ],
)
def test_a_bad_report_section_is_refused_before_any_training(tmp_path, changes, cause):
    with pytest.raises(InputError, match=cause):
        read_study(write_config(tmp_path, **changes))
