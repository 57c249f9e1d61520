"""A recording keeps every metric under its own name."""

import numpy as np
import pytest
from flwr.app import MetricRecord

import fedsweep
from fedsweep import InputError
from fedsweep.flower import record
from tests.flower.test_wrapper import evaluate, new, run, task_identity  # noqa: F401
from tests.support import mlflow_runs


def recorded(folder, returned, **options):
    def own(number, arrays):
        return MetricRecord(returned(number, *evaluate(number, arrays).values()))

    run(record(new(), folder, own, **options), rounds=2)
    return fedsweep.export(folder, "utilities")


def shares(folder, **options):
    paid = fedsweep.payout(folder, 100, **{"valuation": "own"} | options)
    return [client["share"] for client in paid["clients"]]


def test_own_names_aliases_and_directions(tmp_path):
    def returned(number, score, loss):
        some = {"dice": score, "val_loss": loss, "word_error": loss, "by_class": [0.5, 0.5]}
        return some | {"seed": 1, "p@5": np.nan} | ({"late": score} if number == 2 else {})

    plain, named = tmp_path / "plain", tmp_path / "named"
    wanted = recorded(plain, lambda _, score, loss: {"accuracy": score, "loss": loss})
    found = recorded(named, returned, accuracy_key="dice", loss_key="val_loss")
    assert found.columns[3:] == [
        *("accuracy", "loss", "dice", "val_loss", "word_error", "metric_seed", "p@5", "late")
    ]
    assert found[:, 1:5].equals(wanted[:, 1:]) and (found["dice"] == wanted["accuracy"]).all()
    assert (found["late"].is_nan() == (found["round"] == 1)).all()
    assert fedsweep.payout(named, 100, valuation="own")["conventions"]["utility"] == "dice"
    assert shares(named, valuation="direction") == shares(plain, valuation="direction")
    assert shares(named) == shares(named, utility="accuracy") == shares(plain)
    for name in ("loss", "val_loss", "word_error"):
        assert shares(named, utility=name) == shares(plain, utility="loss") != shares(plain)
    with pytest.raises(InputError, match="no finite late"):
        shares(named, utility="late")
    assert " dice." in " ".join(fedsweep.report(named)["summary"].split())
    fedsweep.sync(named)
    assert {"dice", "val_loss", "p_5"} <= mlflow_runs(named, "named")[0].data.metrics.keys()


def test_a_real_accuracy_keeps_its_name_and_a_direction_can_be_stated(tmp_path):
    def returned(_, score, loss):
        return {"f1": score, "accuracy": score**4, "loss": loss, "regret": loss}

    found = recorded(tmp_path, returned, accuracy_key="f1", lower_is_better=["regret"])
    assert found["accuracy"].to_list() == pytest.approx(list(found["f1"] ** 4))
    assert shares(tmp_path) == shares(tmp_path, utility="f1")
    assert shares(tmp_path, utility="regret") == shares(tmp_path, utility="loss")
