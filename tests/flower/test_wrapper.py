"""Flower's own server loops drive the wrapper, with clients that answer in this process."""

import random
import threading
from itertools import permutations

import numpy as np
import pytest
from flwr.app import ArrayRecord, ConfigRecord, Error, Message, MetricRecord, RecordDict
from flwr.common import Code, FitRes, Status, ndarrays_to_parameters, parameters_to_ndarrays
from flwr.server import Server, SimpleClientManager
from flwr.server import strategy as legacy
from flwr.server.client_proxy import ClientProxy
from flwr.serverapp import strategy as messaging
from flwr.supercore.task_identity import TaskIdentity

import fedsweep
from fedsweep import InputError
from fedsweep.federation.strategies import PAPER_STRATEGIES
from fedsweep.flower import record
from fedsweep.results.federations import read_runs
from fedsweep.results.record import Record

START = np.zeros(20, dtype=np.float32)
SIZES = {"Zürich": 50, "=site-10": 30, "<b>Oslo</b>": 15, "007": 5, "e": 8}
ARGS = {"FedAvgM": {"server_momentum": 0.9}}


@pytest.fixture(autouse=True)
def task_identity(monkeypatch):
    for name in ("_run_id", "_node_id", "_task_id"):
        monkeypatch.setattr(TaskIdentity, name, 1)


def trained(name, weights):
    target = np.random.default_rng(list(name.encode())).normal(1, 0.5, len(weights))
    return (weights + 0.5 * (target - weights)).astype(np.float32)


def scores(weights):
    # Like a data loader, it uses up global randomness.
    random.random(), np.random.random()
    loss = float(np.square(weights.astype(float) - 1).mean())
    return {"accuracy": 1 / (1 + loss), "loss": loss}


def evaluate(server_round, arrays):
    return MetricRecord(scores(arrays.to_numpy_ndarrays()[0]))


def evaluate_legacy(server_round, arrays, config):
    result = scores(arrays[0])
    return result.pop("loss"), result


class Grid:
    """``events`` says by (round, name) that a client is absent, fails, is silent or sends NaN."""

    def __init__(self, sizes=SIZES, events=None, order=None):
        self.sizes, self.events, self.order = sizes, events or {}, order
        self.names, self.round = dict(enumerate(sizes, start=100)), 1
        self.lock = threading.Lock()

    def get_node_ids(self):
        return [
            n for n, name in self.names.items() if self.events.get((self.round, name)) != "absent"
        ]

    def send_and_receive(self, messages, timeout=None):
        replies = [self.reply(message) for message in messages]
        if self.order and replies:
            replies.sort(key=lambda reply: self.order[reply.metadata.src_node_id - 100])
        self.round += bool(replies)
        return iter([reply for reply in replies if reply is not None])

    def reply(self, message):
        name = self.names[message.metadata.dst_node_id]
        event = self.events.get((self.round, name))
        if event in ("fails", "silent"):
            return (
                Message(Error(1, "out of memory"), reply_to=message) if event == "fails" else None
            )
        weights = trained(name, message.content["arrays"].to_numpy_ndarrays()[0])
        content = {
            "arrays": ArrayRecord([weights * (np.nan if event == "nan" else 1)]),
            "metrics": MetricRecord({"num-examples": self.sizes[name]}),
            "about": ConfigRecord({"client-name": name}),
        }
        return Message(RecordDict(content), reply_to=message)


class Proxy(ClientProxy):
    get_properties = get_parameters = evaluate = reconnect = None

    def __init__(self, name, fails_in=None):
        super().__init__(f"id-{name}")
        self.name, self.fails_in, self.lock = name, fails_in, threading.Lock()

    def fit(self, ins, timeout, group_id):
        if group_id == self.fails_in:
            raise ConnectionError
        weights = ndarrays_to_parameters(
            [trained(self.name, *parameters_to_ndarrays(ins.parameters))]
        )
        return FitRes(Status(Code.OK, ""), weights, SIZES[self.name], {"client-name": self.name})


def new(name="FedAvg", **args):
    args = {"min_train_nodes": 1, "min_available_nodes": 1, **ARGS.get(name, {}), **args}
    return getattr(messaging, name)(fraction_evaluate=0.0, **args)


def old(name="FedAvg", **args):
    class InOrder(getattr(legacy, name)):
        """Flower's legacy server collects replies in a set, so their order is left to chance."""

        def aggregate_fit(self, server_round, results, failures):
            results = sorted(results, key=lambda result: result[0].cid)
            return super().aggregate_fit(server_round, results, failures)

    start = ndarrays_to_parameters([START])
    return InOrder(fraction_evaluate=0.0, initial_parameters=start, **ARGS.get(name, {}), **args)


def run(strategy, grid=None, rounds=3):
    random.seed(0)
    arrays = strategy.start(grid or Grid(), ArrayRecord([START]), num_rounds=rounds).arrays
    return np.concatenate([START[:0], *arrays.to_numpy_ndarrays()])


def run_legacy(strategy, **fails_in):
    random.seed(0)
    manager = SimpleClientManager()
    for name in SIZES:
        manager.register(Proxy(name, fails_in.get(name)))
    server = Server(client_manager=manager, strategy=strategy)
    server.fit(3, timeout=None)
    return parameters_to_ndarrays(server.parameters)[0]


def stored(folder):
    opened = Record.open(folder)
    (found,) = read_runs(opened, opened.scan().runs)
    return found


def present(folder):
    found = stored(folder)
    return [
        {found.names[client] for client in np.flatnonzero(game.coalitions.any(axis=0))}
        for game in found.games
        for _ in range(game.rounds)
    ]


def values(folder):
    """Each name's Shapley value, round by round."""
    table, names = fedsweep.export(folder, "shapley").sort("round"), stored(folder).names
    return {name: table.filter(client=k)["value"].to_list() for k, name in enumerate(names)}


@pytest.mark.parametrize("name", PAPER_STRATEGIES)
def test_training_is_bit_identical_in_both_apis(name, tmp_path):
    plain = run(new(name, fraction_train=0.8))
    wrapped = run(record(new(name, fraction_train=0.8), tmp_path / "new", evaluate))
    assert wrapped.tobytes() == plain.tobytes()
    assert stored(tmp_path / "new").curves["loss"][-1] == scores(plain)["loss"]
    assert [len(names) for names in present(tmp_path / "new")] == [4, 4, 4]

    plain = run_legacy(old(name, fraction_fit=0.8))
    wrapped = run_legacy(record(old(name, fraction_fit=0.8), tmp_path / "old", evaluate_legacy))
    assert wrapped.tobytes() == plain.tobytes()
    assert stored(tmp_path / "old").curves["loss"][-1] == scores(plain)["loss"]


@pytest.mark.parametrize("name", ["FedAvgM", "FedAdam", "FedMedian"])
def test_a_rounds_game_runs_from_the_model_before_it_to_the_model_after(name, tmp_path):
    run(record(new(name), tmp_path, evaluate))
    gains = np.diff([scores(START)["accuracy"], *stored(tmp_path).curves["accuracy"]])
    assert np.sum(list(values(tmp_path).values()), axis=0) == pytest.approx(gains, abs=1e-6)


@pytest.mark.parametrize("name", PAPER_STRATEGIES)
def test_games_do_not_depend_on_the_order_of_replies(name, tmp_path):
    sizes, games = dict(list(SIZES.items())[:3]), set()
    for number, order in enumerate(permutations(range(3))):
        run(record(new(name), tmp_path / str(number), evaluate), Grid(sizes, order=order), rounds=1)
        found = stored(tmp_path / str(number))
        games.add(
            (tuple(found.names), *(scores.tobytes() for scores in found.games[0].scores.values()))
        )
    assert len(games) == 1


@pytest.mark.parametrize(("name", "valuation"), [("FedAvg", "own"), ("FedYogi", "neutral")])
@pytest.mark.parametrize("api", ["new", "old"])
def test_coalitions_are_weighted_means(name, valuation, api, tmp_path):
    if api == "new":
        run(record(new(name), tmp_path, evaluate, valuation=valuation))
    else:
        run_legacy(record(old(name), tmp_path, evaluate_legacy, valuation=valuation))
    found = stored(tmp_path)
    assert dict(zip(found.names, found.sizes, strict=True)) == SIZES
    game, models = found.games[0], np.array([trained(name, START) for name in found.names])
    means = [np.average(models, 0, found.sizes * members) for members in game.coalitions[1:]]
    expected = [scores(model)["loss"] for model in (START, *means)]
    assert game.scores["loss"][0] == pytest.approx(expected, abs=1e-6)


def test_clients_may_fail_join_and_sit_out_and_every_command_works(tmp_path):
    sizes = {"a": 10, "Zürich": 20, "<late>": 30}
    events = {(n, "<late>"): "absent" for n in (1, 2)} | {(3, "a"): "silent", (4, "a"): "absent"}
    events |= {(n, name): "fails" for n in (1, 5) for name in ("a", "Zürich")}
    events[5, "<late>"] = "silent"
    wrapped = run(record(new("FedAdam"), tmp_path, evaluate, name="trial"), Grid(sizes, events), 6)
    assert wrapped.tobytes() == run(new("FedAdam"), Grid(sizes, events), 6).tobytes()
    late = {"Zürich", "<late>"}
    assert present(tmp_path) == [set(), {"a", "Zürich"}, late, late, set(), set(sizes)]
    assert [value != 0 for value in values(tmp_path)["a"]] == [0, 1, 0, 0, 0, 1]
    assert len(list(tmp_path.glob("shards/*"))) == 1

    assert fedsweep.status(tmp_path)["runs"] == {"total": 1, "done": 1, "failed": 0, "pending": 0}
    paid = fedsweep.payout(tmp_path, 100, rounds=(1, 6))["clients"]
    assert {client["name"]: client["size"] for client in paid} == sizes
    assert sum(client["amount"] for client in paid) == pytest.approx(100)
    fedsweep.report(tmp_path)
    assert "&lt;late&gt;" in (tmp_path / "report" / "index.html").read_text(encoding="utf-8")
    assert fedsweep.sync(tmp_path) == 1


def test_legacy_failures_and_skipped_rounds_keep_their_place(tmp_path):
    class Pausing(legacy.FedAvg):
        def configure_fit(self, server_round, parameters, client_manager):
            self.manager = client_manager
            sent = super().configure_fit(server_round, parameters, client_manager)
            self.asked = [proxy for proxy, _ in sent]
            return [] if server_round == 2 else sent

    strategy = Pausing(fraction_evaluate=0.0, initial_parameters=ndarrays_to_parameters([START]))
    run_legacy(record(strategy, tmp_path, evaluate_legacy), e=3)
    assert present(tmp_path) == [set(SIZES), set(), set(SIZES) - {"e"}]


def test_one_client_alone_gets_the_whole_gain(tmp_path):
    final = run(record(new("Krum"), tmp_path, evaluate), Grid({"only": 3}))
    gain = scores(final)["accuracy"] - scores(START)["accuracy"]
    assert sum(values(tmp_path)["only"]) == pytest.approx(gain)
    assert fedsweep.payout(tmp_path, 50)["clients"][0]["amount"] == 50


def test_a_client_without_examples_is_a_null_player_under_fed_avg(tmp_path):
    run(record(new(), tmp_path, evaluate), Grid({"a": 5, "b": 9, "empty": 0}))
    assert values(tmp_path)["empty"] == [0, 0, 0]
    assert values(tmp_path)["b"][0] > 0


@pytest.mark.parametrize("name", PAPER_STRATEGIES)
def test_a_client_without_examples_never_stops_a_federation_that_would_go_on(name, tmp_path):
    sizes = SIZES | {"idle": 0}
    plain = run(new(name), Grid(sizes), rounds=1)
    assert (run(record(new(name), tmp_path, evaluate), Grid(sizes), rounds=1) == plain).all()
    assert present(tmp_path) == [set(sizes)]
    assert np.isfinite(list(values(tmp_path).values())).all()


def test_a_client_that_sends_nan_is_left_out_and_a_diverged_model_ends_the_recording(
    tmp_path, caplog
):
    class Careful(messaging.FedAvg):
        def aggregate_train(self, server_round, replies):
            sound = [r for r in replies if np.isfinite(r.content["arrays"]["0"].numpy()).all()]
            return super().aggregate_train(server_round, sound or replies)

    events = {(2, "e"): "nan"}
    run(record(Careful(fraction_evaluate=0.0), tmp_path / "careful", evaluate), Grid(events=events))
    assert present(tmp_path / "careful") == [set(SIZES), set(SIZES) - {"e"}, set(SIZES)]
    assert "round 2 credits nothing to e," in caplog.text
    assert np.isnan(run(record(new(), tmp_path / "plain", evaluate), Grid(events=events))).all()
    assert fedsweep.status(tmp_path / "plain")["diverged"] == 1
    assert stored(tmp_path / "plain").rounds == 1


def test_many_clients_are_sampled_within_the_budget(tmp_path):
    sizes, calls = {f"site-{k}": k for k in range(12, 0, -1)}, []

    def counted(server_round, arrays):
        calls.append(server_round)
        return evaluate(server_round, arrays)

    final = run(record(new(), tmp_path, counted, budget=64), Grid(sizes), rounds=1)
    found = stored(tmp_path)
    assert found.names == [f"site-{k}" for k in range(1, 13)]
    assert found.games[0].method == "regression"
    assert len(calls) == 64 + 1 + (12 + 2)  # The direction rule needs K + 2 more.
    gain = scores(final)["accuracy"] - scores(START)["accuracy"]
    assert np.sum(list(values(tmp_path).values())) == pytest.approx(gain, abs=1e-6)


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ({100: "first"}, ["b", "first"]),
        (lambda reply: reply.metadata.src_node_id - 100, ["0", "1"]),
        (lambda reply: None, ["100", "101"]),
    ],
)
def test_names_come_from_the_user_then_the_reply_then_the_node(names, expected, tmp_path):
    run(record(new(), tmp_path, evaluate, names=names), Grid({"a": 1, "b": 1}), rounds=1)
    assert stored(tmp_path).names == expected


def test_a_subclass_keeps_its_own_start_attributes_and_last_word(tmp_path):
    saved = []

    class Saving(messaging.FedAvg):
        def start(self, grid, *args, **kwargs):
            self.grid, self.rounds = grid, 0
            return super().start(grid, *args, **kwargs)

        def aggregate_train(self, server_round, replies):
            self.rounds += 1
            arrays, metrics = super().aggregate_train(server_round, replies)
            saved[:] = arrays.to_numpy_ndarrays()
            return arrays, metrics

    strategy = Saving(fraction_evaluate=0.0)
    wrapped = record(strategy, tmp_path, evaluate)
    assert (run(wrapped) == saved[0]).all()
    assert isinstance(wrapped, Saving)
    assert wrapped.rounds == strategy.rounds == 3


def test_an_earlier_recording_is_never_overwritten(tmp_path):
    first, rival = (record(new(), tmp_path, evaluate) for _ in range(2))
    run(first, rounds=2)
    with pytest.raises(InputError, match="already holds results"):
        record(new(), tmp_path, evaluate)
    with pytest.raises(InputError, match="already holds results"):
        run(rival)
    assert stored(tmp_path).rounds == 2


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"strategy": messaging.FedAvg}, r"write FedAvg\(\)"),
        ({"strategy": "FedAvg"}, "not a Flower strategy"),
        ({"strategy": new(train_metrics_aggr_fn=threading.Lock())}, "cannot be copied"),
        ({"evaluate_fn": None}, "evaluate_fn must be a function"),
        ({"evaluate_fn": lambda *_: None}, "must return the numbers 'accuracy' and 'loss'"),
        ({"accuracy_key": "f1"}, "'f1' and 'loss'"),
        ({"names": ["a", "b"]}, "names must map"),
        ({"names": lambda reply: "twin"}, "two clients are called 'twin' in round 1"),
        ({"valuation": "neutrl"}, "did you mean 'neutral'"),
        ({"method": "guess"}, "unknown valuation method"),
        ({"budget": 20}, "the least that works is 32"),
    ],
)
def test_mistakes_are_refused_and_leave_the_folder_free(change, message, tmp_path):
    with pytest.raises(InputError, match=message):
        run(record(**{"strategy": new(), "folder": tmp_path, "evaluate_fn": evaluate} | change))
    assert not Record(tmp_path).exists()
