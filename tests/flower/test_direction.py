"""Recording and paying by the direction rule, with clients that really learn."""

import threading

import numpy as np
import pytest
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from sklearn.datasets import load_digits
from torch import nn

import fedsweep
from fedsweep import InputError
from fedsweep.flower import record
from fedsweep.flower.direction import LastRound, RoundUpdates, buffer_names
from fedsweep.statements.text import as_text
from tests.flower.test_wrapper import (
    SIZES,
    START,
    Grid,
    evaluate,
    evaluate_legacy,
    new,
    old,
    run,
    run_legacy,
    scores,
    task_identity,  # noqa: F401
    trained,
)
from tests.games.test_direction import steps_by_definition
from tests.support import cli_in_process, mlflow_runs

BY_DIRECTION = {"valuation": "direction"}
X, Y = load_digits(return_X_y=True)
ORDER = np.random.default_rng(0).permutation(len(Y))
X, Y = X[ORDER] / 16, Y[ORDER]
UNEQUAL = {"a": np.arange(400, 1100), "b": np.arange(1100, 1500), "c": np.arange(1500, 1797)}


def probabilities(weights, x):
    exponentials = np.exp(x @ weights - (x @ weights).max(axis=1, keepdims=True))
    return exponentials / exponentials.sum(axis=1, keepdims=True)


class Learners(Grid):
    """Clients that fit a softmax regression to their ``rows``, unless they ``cheat``."""

    def __init__(self, rows, x=X, y=Y, cheat=None, rate=0.5):
        super().__init__({name: len(own) for name, own in rows.items()})
        self.rows, self.x, self.y, self.cheat, self.rate = rows, x, y, cheat or {}, rate
        self.sent = {}

    def reply(self, message):
        name = self.names[message.metadata.dst_node_id]
        (weights,) = message.content["arrays"].to_numpy_ndarrays()
        self.sent[self.round] = weights.copy()
        if name in self.cheat:
            weights = weights + self.cheat[name](weights - self.sent.get(self.round - 1, weights))
        else:
            for rows in np.array_split(self.rows[name], len(self.rows[name]) // 32):
                errors = probabilities(weights, self.x[rows])
                errors[range(len(rows)), self.y[rows]] -= 1
                weights = weights - self.rate * self.x[rows].T @ errors / len(rows)
        content = {
            "arrays": ArrayRecord([weights]),
            "metrics": MetricRecord({"num-examples": self.sizes[name]}),
            "about": ConfigRecord({"client-name": name}),
        }
        return Message(RecordDict(content), reply_to=message)

    def evaluate(self, server_round, arrays):
        found = probabilities(arrays.to_numpy_ndarrays()[0], self.x[:400])
        right = float((found.argmax(axis=1) == self.y[:400]).mean())
        loss = float(-np.log(found[range(400), self.y[:400]]).mean())
        return MetricRecord({"accuracy": right, "loss": loss, "num-examples": 400})

    def record(self, folder, strategy="FedAvg", rounds=5, start=None, **options):
        start = np.zeros((self.x.shape[1], self.y.max() + 1)) if start is None else start
        wrapped = record(new(strategy), folder, self.evaluate, **options)
        wrapped.start(self, ArrayRecord([start]), num_rounds=rounds)
        return folder


def shares(folder, **options):
    parties = fedsweep.payout(folder, 100, **options)["parties"]
    return {name: party["share"] for name, party in parties.items()}


def moved(one, other):
    return sum(abs(one[name] - other[name]) for name in one) / 2


@pytest.mark.parametrize("valuation", ["own", "neutral", "direction"])
@pytest.mark.parametrize("api", ["new", "old"])
def test_the_stored_losses_are_those_of_the_definition(api, valuation, tmp_path):
    if api == "new":
        final = run(record(new("FedYogi"), tmp_path, evaluate, valuation=valuation))
        plain = run(new("FedYogi"))
    else:
        final = run_legacy(record(old("FedYogi"), tmp_path, evaluate_legacy, valuation=valuation))
        plain = run_legacy(old("FedYogi"))
    assert final.tobytes() == plain.tobytes()
    names = fedsweep.export(tmp_path, "clients")["name"]
    updates = np.array([trained(name, START) for name in names], float)
    steps = steps_by_definition(updates, [SIZES[name] for name in names])
    losses = fedsweep.export(tmp_path, "utilities", where=BY_DIRECTION)["loss"].to_numpy()
    assert losses[2:9] == pytest.approx([scores(step)["loss"] for step in steps], rel=1e-5)
    assert (losses[0], losses[-8]) == (scores(START)["loss"], scores(final)["loss"])


def test_forty_clients_cost_44_evaluations_a_round_and_no_copy(tmp_path):
    calls = []

    def counted(server_round, arrays):
        calls.append(server_round)
        return evaluate(server_round, arrays)

    strategy = new()
    strategy.connection = threading.Lock()
    sizes = {f"site-{k}": 10 + k for k in range(40)}
    run(record(strategy, tmp_path, counted, valuation="direction"), Grid(sizes), rounds=2)
    assert calls == [1] * 44 + [2] * 44
    assert sum(shares(tmp_path).values()) == pytest.approx(1)
    with pytest.raises(InputError, match="no run has valuation own; there is direction"):
        shares(tmp_path, valuation="own")
    assert fedsweep.verify(tmp_path)["holds"]


def test_shares_survive_a_change_of_strategy_where_shapley_values_do_not(tmp_path):
    folders = [Learners(UNEQUAL).record(tmp_path / s, s) for s in ("FedAvg", "FedAdam", "Krum")]
    first, *others = map(shares, folders)
    assert max(moved(first, other) for other in others) < 0.02
    assert moved(first, {name: len(rows) / 1397 for name, rows in UNEQUAL.items()}) < 0.05
    first, *others = (shares(folder, valuation="own") for folder in folders)
    assert max(moved(first, other) for other in others) > 0.1


def test_a_new_recording_pays_by_direction_and_shows_the_other_rule(tmp_path):
    Learners(UNEQUAL).record(tmp_path, "FedYogi")
    default, own = fedsweep.payout(tmp_path, 100), fedsweep.payout(tmp_path, 100, valuation="own")
    assert "direction rule" in as_text(default).splitlines()[2] and default["metric"] == "loss"
    assert "Shapley values" in as_text(own).splitlines()[2]
    for one, other in (default, own), (own, default):
        for name in UNEQUAL:
            assert one["parties"][name]["other_share"] == other["parties"][name]["share"]
    assert shares(tmp_path, valuation="direction", utility="loss") == shares(tmp_path)
    for option in ({"empty": "zero"}, {"utility": "accuracy"}, {"concept": "banzhaf"}):
        with pytest.raises(InputError, match=f"--{next(iter(option))} applies .* --valuation own"):
            shares(tmp_path, **option)
    assert fedsweep.verify(tmp_path)["holds"]

    assert fedsweep.status(tmp_path)["runs"]["total"] == 1
    assert set(fedsweep.export(tmp_path, "shapley")["method"]) == {"exact"}
    paid = list(shares(tmp_path).values())
    assert fedsweep.export(tmp_path, "shares")["share"].to_list() == pytest.approx(paid)
    by_shapley = fedsweep.export(tmp_path, "shares", empty="previous")["share"].to_list()
    assert by_shapley == pytest.approx([party["share"] for party in own["clients"]])
    assert {"direction", "shapley"} <= set(fedsweep.export(tmp_path, "methods")["method"])
    fedsweep.sync(tmp_path)
    (logged,) = mlflow_runs(tmp_path, tmp_path.name)
    assert logged.data.metrics["share/a"] == pytest.approx(paid[0])
    assert {"direction/a", "shapley/a", "overlap"} <= logged.data.metrics.keys()


def test_an_edited_score_fails_verification(tmp_path):
    Learners(UNEQUAL).record(tmp_path, rounds=1, valuation="direction")
    fedsweep.payout(tmp_path, 100)
    (path,) = tmp_path.glob("payouts/*/tables/utilities.csv")
    lines = path.read_text().splitlines()
    for order, cause in (
        ([0, 1, 2, 4, 3, 5, 6, 7], "amount"),
        ([0, 1, 2, 3, 4, 5, 6], "does not list"),
    ):
        path.write_text("\n".join(lines[row] for row in order))
        assert cause in fedsweep.verify(tmp_path)["statements"][0]["differences"][0]


@pytest.mark.parametrize("strategy", ["FedAvg", "FedYogi"])
@pytest.mark.parametrize("scale", [0, 0.3, 1])
def test_sending_back_the_last_global_update_earns_nothing(strategy, scale, tmp_path):
    def replay(update):
        noise = np.random.default_rng(0).normal(size=update.shape) * update.std()
        return scale * (update + 0.02 * noise)

    Learners(UNEQUAL, cheat={"b": replay}, rate=0.1).record(tmp_path, strategy)
    assert shares(tmp_path)["b"] == 0


def test_clients_with_different_classes_are_refused_and_marked(tmp_path):
    rows = {f"site-{k}": 400 + np.flatnonzero(Y[400:] // 2 == k) for k in range(5)}
    Learners(rows, rate=2).record(tmp_path)
    result = cli_in_process("payout", tmp_path, "--budget", 100)
    assert result.returncode == 2 and not (tmp_path / "payouts").exists()
    for words in ("very different data", "--valuation own", "retrain"):
        assert words in result.stderr
    by_shapley = fedsweep.payout(tmp_path, 100, valuation="own")
    assert by_shapley["retained"] == 0 and "other_rule" not in by_shapley
    assert not fedsweep.export(tmp_path, "contributions")["adds_up"].any()
    assert "do not add up" in " ".join(fedsweep.report(tmp_path)["summary"].split())


@pytest.mark.parametrize("valuation", ["own", "direction"])
def test_federations_without_signal_are_not_paid(valuation, tmp_path):
    rows = {"a": np.arange(400, 500), "b": np.arange(500, 700)}
    improved = 0
    for seed in range(12):
        rng = np.random.default_rng(seed)
        x, y, start = rng.normal(size=(700, 5)), rng.integers(2, size=700), rng.normal(size=(5, 2))
        folder = Learners(rows, x, y).record(tmp_path / str(seed), rounds=2, start=start)
        statement = fedsweep.payout(folder, 100, valuation=valuation)
        assert statement["retained"] == 100
        improved += "cannot be told from chance on 400 test examples" in statement["warnings"][0]
    assert improved >= 3 and fedsweep.verify(folder)["holds"]


def test_replies_that_are_no_models_leave_only_the_shapley_games(tmp_path, caplog):
    class WithExtra(Grid):
        def reply(self, message):
            reply = super().reply(message)
            reply.content["arrays"]["extra"] = Array(np.ones(self.round))
            return reply

    run(record(new(), tmp_path / "both", evaluate), WithExtra())
    assert caplog.text.count("only Shapley games are recorded") == 1
    assert fedsweep.payout(tmp_path / "both", 1)["federation"]["valuation"] == "own"
    with pytest.raises(InputError, match="differ from the global model's"):
        run(record(new(), tmp_path / "alone", evaluate, valuation="direction"), WithExtra())


def test_absent_and_broken_clients_get_nothing_for_those_rounds(tmp_path):
    events = {(1, "e"): "absent", (2, "007"): "nan"} | {(3, name): "fails" for name in SIZES}
    tables = []
    for valuation in ("own", "direction"):
        strategy = new("Krum")
        run(
            record(strategy, tmp_path / valuation, evaluate, valuation=valuation),
            Grid(events=events),
        )
        tables.append(fedsweep.export(tmp_path / valuation, "shapley", where=BY_DIRECTION))
    assert tables[0].drop("run_id").equals(tables[1].drop("run_id"))
    assert tables[0].filter(round=1, name="e")["value"].item() == 0
    assert tables[0].filter(round=1)["value"].sum() > 0 == tables[0].filter(round=3)["value"].sum()


@pytest.mark.parametrize("named", [True, False])
def test_batch_norms_statistics_are_averaged_and_not_stepped(named):
    layers = [nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.TransformerEncoderLayer(4, 2, 8)]
    state = nn.Sequential(*layers).state_dict()
    names = list(state) if named else [str(place) for place in range(len(state))]
    model = {name: tensor.numpy() for name, tensor in zip(names, state.values(), strict=True)}
    rng = np.random.default_rng(0)

    def train(array):
        change = 3 if array.ndim == 0 else rng.normal(0, 0.01, array.shape) - 0.01
        return np.asarray(array + change, array.dtype)

    replies = {k: {name: train(array) for name, array in model.items()} for k in (0, 1)}
    assert buffer_names(replies[0]) == set(names[4:7])
    stepped = dict(RoundUpdates(model, replies, [1, 3], LastRound()).stepped(np.zeros(2)))
    for name, array in model.items():
        mean = (replies[0][name] + 3 * replies[1][name]) / 4
        assert stepped[name] == pytest.approx(mean if name in names[4:7] else array)
        assert (stepped[name].dtype, stepped[name].shape) == (array.dtype, array.shape)
