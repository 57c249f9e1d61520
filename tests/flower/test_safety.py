"""Recording never changes training, and rounds that cannot be valued are not paid for."""

import threading
from copy import deepcopy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from flwr.app import ArrayRecord, Context, MetricRecord, RecordDict
from flwr.client import NumPyClient
from flwr.client.mod import secaggplus_mod
from flwr.clientapp import ClientApp
from flwr.common import ndarrays_to_parameters
from flwr.server import LegacyContext, ServerConfig
from flwr.server import strategy as legacy
from flwr.server.workflow import DefaultWorkflow, SecAggPlusWorkflow
from flwr.serverapp import NeighboringRelation, PrivacyConfig, PrivacySpent, SamplingMethod
from flwr.serverapp import strategy as messaging

import fedsweep
from fedsweep import InputError
from fedsweep.federation.settings import Strategy
from fedsweep.flower import record
from fedsweep.flower.rule import check_strategy
from fedsweep.statements.text import as_text
from tests.flower.test_wrapper import (
    START,
    Grid,
    evaluate,
    evaluate_legacy,
    new,
    old,
    run,
    run_legacy,
    stored,
    task_identity,  # noqa: F401
    trained,
    values,
)

THREE = dict.fromkeys("abc", 10)
HISTORY = []


class Smoothed(messaging.FedAvg):
    """Its model is the mean of all the rounds' averages, which a subclass has to remember."""

    def aggregate_train(self, server_round, replies):
        arrays, metrics = super().aggregate_train(server_round, replies)
        return ArrayRecord([np.mean(self.remember(*arrays.to_numpy_ndarrays()), axis=0)]), metrics


def keeping_state(where):
    """A new class each time, so that each starts with nothing remembered."""
    enclosed = []

    class Holder:
        seen = ()

    class Kind(Smoothed):
        shared, rebound = [], ()

        def remember(self, model, default=[]):  # noqa: B006
            global HISTORY
            if where == "self":
                self.own = seen = [*getattr(self, "own", ()), model]
            elif where == "rebound in the class":
                type(self).rebound = seen = [*self.rebound, model]
            elif where == "new in the class":
                type(self).fresh = seen = [*getattr(self, "fresh", ()), model]
            elif where == "another class":
                Holder.seen = seen = [*Holder.seen, model]
            elif where == "global":
                HISTORY = seen = [*HISTORY, model]
            else:
                seen = {"class": self.shared, "closure": enclosed, "default": default}[where]
                seen.append(model)
            return seen

    HISTORY.clear()
    return Kind(fraction_evaluate=0.0)


@pytest.mark.parametrize(
    "where",
    [
        *("class", "rebound in the class", "new in the class", "another class"),
        *("global", "closure", "default"),
    ],
)
def test_state_outside_the_strategy_is_valued_like_its_own(where, tmp_path):
    plain = run(record(keeping_state("self"), tmp_path / "self", evaluate), Grid(THREE))
    assert run(keeping_state(where), Grid(THREE)).tobytes() == plain.tobytes()
    wrapped = run(record(keeping_state(where), tmp_path / "other", evaluate), Grid(THREE))
    assert wrapped.tobytes() == plain.tobytes()
    assert values(tmp_path / "other") == values(tmp_path / "self")


class Accumulating(messaging.FedAvg):
    momentum = {}

    def aggregate_train(self, server_round, replies):
        arrays, metrics = super().aggregate_train(server_round, replies)
        for name, array in arrays.items():
            self.momentum[name] = 0.9 * self.momentum.get(name, 0) + array.numpy()
            arrays[name] = type(array)(self.momentum[name])
        return arrays, metrics


def test_a_sweep_refuses_a_strategy_whose_runs_would_share_their_state():
    with pytest.raises(InputError, match="keeps its state in a class attribute or a global"):
        check_strategy(Strategy(f"{__name__}:Accumulating"))
    assert Accumulating.momentum == {}


@pytest.mark.parametrize("opened_in", ["__init__", "start"])
def test_a_log_file_gets_a_line_a_round(opened_in, tmp_path):
    class Logging(messaging.FedAvg):
        def start(self, *args, **kwargs):
            if opened_in == "start":
                self.log = (tmp_path / "log").open("w")
            with self.log:
                return super().start(*args, **kwargs)

        def aggregate_train(self, server_round, replies):
            print(server_round, len(replies), file=self.log)
            return super().aggregate_train(server_round, replies)

    strategy = Logging(fraction_evaluate=0.0)
    if opened_in == "__init__":
        strategy.log = (tmp_path / "log").open("w")
    run(record(strategy, tmp_path / "out", evaluate), Grid(THREE))
    assert (tmp_path / "log").read_text() == "1 3\n2 3\n3 3\n"
    assert fedsweep.export(tmp_path / "out", "runs")["valuation"].to_list() == ["own"]


def test_a_strategy_that_takes_on_a_connection_is_valued_neutrally(tmp_path, caplog):
    class Connected(messaging.FedMedian):
        def start(self, *args, **kwargs):
            self.connection = threading.Lock()
            return super().start(*args, **kwargs)

    wrapped = run(record(Connected(fraction_evaluate=0.0), tmp_path / "own", evaluate))
    plain = run(record(new("FedMedian"), tmp_path / "neutral", evaluate, valuation="neutral"))
    assert wrapped.tobytes() == plain.tobytes() and caplog.text.count("cannot be copied") == 1
    assert values(tmp_path / "own") == values(tmp_path / "neutral")
    assert fedsweep.export(tmp_path / "own", "runs")["valuation"].to_list() == ["neutral"]


def test_the_clients_metrics_are_aggregated_once_a_round(tmp_path):
    def counting(records, key=None):
        with Path(tmp_path, "calls").open("a") as file:
            file.write(f"{len(records)} ")
        return MetricRecord({"mine": 1.0}) if key else {}

    run(record(new(train_metrics_aggr_fn=counting), tmp_path / "new", evaluate), Grid(THREE))
    run_legacy(record(old(fit_metrics_aggregation_fn=counting), tmp_path / "old", evaluate_legacy))
    assert (tmp_path / "calls").read_text() == "3 3 3 5 5 5 "

    class Reading(messaging.FedAvg):
        def aggregate_train(self, server_round, replies):
            arrays, metrics = super().aggregate_train(server_round, replies)
            return ArrayRecord([metrics["mine"] * arrays["0"].numpy()]), metrics

    reading = Reading(fraction_evaluate=0.0, train_metrics_aggr_fn=counting)
    run(record(reading, tmp_path / "reading", evaluate), Grid(THREE))
    assert values(tmp_path / "reading") == values(tmp_path / "new")


def assert_refused(folder, caplog, cause):
    assert stored(folder).rounds == 3
    (logged,) = (line for line in caplog.messages if "cannot be paid for" in line)
    assert "round 1" in logged and cause in logged
    with pytest.raises(InputError, match=f"round 1 .* cannot be paid for: .*{cause}"):
        fedsweep.payout(folder, 100)


@pytest.mark.parametrize("valuation", ["own", "direction"])
def test_secure_aggregation_is_refused_and_training_goes_on(valuation, tmp_path, caplog):
    class Client(NumPyClient):
        def __init__(self, node):
            self.node = node

        def fit(self, parameters, config):
            return [trained(str(self.node), *parameters)], 10, {}

    app = ClientApp(lambda context: Client(context.node_id).to_client(), [secaggplus_mod])
    contexts = {node: Context(1, node, {}, RecordDict(), {}) for node in (100, 101, 102)}
    grid = SimpleNamespace(
        run=SimpleNamespace(run_id=1),
        get_node_ids=lambda: list(contexts),
        send_and_receive=lambda messages, timeout=None: [
            app(deepcopy(message), contexts[message.metadata.dst_node_id]) for message in messages
        ],
    )
    start = ndarrays_to_parameters([START])
    strategy = legacy.FedAvg(
        fraction_evaluate=0.0, min_fit_clients=3, min_available_clients=3, initial_parameters=start
    )
    recorded = record(strategy, tmp_path, evaluate_legacy, valuation=valuation)
    context = LegacyContext(Context(1, 1, {}, RecordDict(), {}), ServerConfig(3), recorded)
    DefaultWorkflow(fit_workflow=SecAggPlusWorkflow(3, 2))(grid, context)
    assert_refused(tmp_path, caplog, "secure aggregation")


def test_a_privacy_accountant_is_refused_and_charged_once_a_round(tmp_path, caplog):
    class Accountant:
        config = PrivacyConfig(
            1e-5, 3, NeighboringRelation.ADD_OR_REMOVE_ONE, SamplingMethod.NO_AMPLIFICATION
        )
        releases = 0

        def compose(self, event):
            self.releases += 1

        def get_privacy_spent(self):
            return PrivacySpent(self.releases, 1e-5, self.releases, "counting")

    def private():
        kind = messaging.DifferentialPrivacyServerSideFixedClipping
        return kind(new(), 0.01, 5.0, 3, accountant=Accountant())

    run(record(strategy := private(), tmp_path / "own", evaluate), Grid(THREE))
    assert strategy.accountant.releases == 3
    assert_refused(tmp_path / "own", caplog, "privacy accountant")
    # The direction rule scores no raw update that the accountant has not released.
    released = set(fedsweep.export(tmp_path / "own", "utilities")["loss"])
    beside = fedsweep.export(tmp_path / "own", "utilities", where={"valuation": "direction"})
    assert set(beside["loss"]) <= released | set(stored(tmp_path / "own").curves["loss"])
    run(record(private(), tmp_path / "neutral", evaluate, valuation="neutral"), Grid(THREE))
    assert fedsweep.payout(tmp_path / "neutral", 100)["retained"] == 0


def test_a_client_that_joins_late_is_paid_by_the_rounds_that_all_shared(tmp_path):
    run(record(new(), tmp_path, evaluate), Grid(THREE, {(1, "c"): "absent"}), rounds=4)
    with pytest.raises(InputError, match=r"'c' missed .* --rounds 2:4 pays .* --rounds 1:4$"):
        fedsweep.payout(tmp_path, 100)
    shared, whole = (fedsweep.payout(tmp_path, 100, rounds=(first, 4)) for first in (2, 1))
    assert shared["parties"]["c"]["share"] > 0.25 > whole["parties"]["c"]["share"]
    assert "may be noise" in as_text(shared).splitlines()[0] and fedsweep.verify(tmp_path)["holds"]


def test_missing_a_round_that_hardly_matters_stops_nothing(tmp_path):
    run(record(new(), tmp_path, evaluate), Grid(THREE, {(9, "c"): "fails"}), rounds=10)
    assert fedsweep.payout(tmp_path, 100)["retained"] == 0
