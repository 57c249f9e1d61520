import numpy as np
import pytest

from fedsweep import InputError
from fedsweep.data.dataset import Dataset
from fedsweep.data.partition import Split, build_clients
from fedsweep.data.scenarios import Scenario, apply_scenario
from fedsweep.sweep.dataset_config import ScenarioConfig

RNG = np.random.default_rng(0)
X = (RNG.normal(size=(1000, 2)) * [1, 50]).astype(np.float32)
TABLE = Dataset(X, np.arange(1000) % 10, X[:10], np.arange(10), 10)
HONEST = build_clients(TABLE, 3, 1, Split("explicit", (5, 3, 2)), RNG)


def corrupted(kind, dataset=TABLE, **settings):
    scenario = ScenarioConfig(kind=kind, **settings).scenario("abc")
    return apply_scenario(HONEST, scenario, dataset, np.random.default_rng(0))


def test_only_the_named_clients_are_touched():
    noisy = corrupted("label_noise", clients=["c", 1], rate=0.4)
    assert [(new.labels != old.labels).sum() for new, old in zip(noisy, HONEST, strict=True)] == [
        0,
        120,
        80,
    ]
    assert [client.trains for client in corrupted("free-rider", clients=[0, 2])] == [0, 1, 0]
    assert all(client is HONEST[2] for client in corrupted("duplicate", clients=[0, 1]))


def test_one_client_in_a_list_is_the_same_run_as_before():
    listed = ScenarioConfig(kind="label_noise", clients=[1]).scenario("abc")
    assert listed == Scenario("label_noise", 1, 0.5)


def test_feature_noise_follows_each_columns_spread_and_stays_within_bytes():
    x, y = corrupted("feature_noise", scale=2)[0].changed
    assert (x - X[HONEST[0].rows]).std(axis=0) == pytest.approx([2, 100], rel=0.1)
    assert np.array_equal(y, HONEST[0].labels)
    pixels = np.tile(np.array([0, 255], np.uint8), (1000, 1, 2, 1))
    images = Dataset(pixels, TABLE.y_train, pixels[:10], TABLE.y_test, 10)
    x, _ = corrupted("feature_noise", images, scale=0.1)[0].changed
    assert x.dtype == np.uint8 and 0 < x[..., 0].max() < 80 and x[..., 1].min() > 175


def keep(x, y, rng, rows):
    return x[:rows] + np.random.normal(), 9 - y[:rows]


def test_a_users_function_gets_its_arguments_and_seeded_generators():
    first, again = (corrupted(f"{__name__}:keep", rows=7)[0].changed for _ in range(2))
    assert np.array_equal(first[0], again[0])
    assert np.array_equal(first[1], 9 - HONEST[0].labels[:7])


def faulty(x, y, rng, result):
    return eval(result)


@pytest.mark.parametrize(
    ("result", "cause"),
    [
        ("x", "must return a pair"),
        ("x[:, :1], y", r"example of shape \(2,\)"),
        ("x[:0], y[:0]", "at least one example"),
        ("x * np.nan, y", "NaN"),
        ("x, y + 1", "whole numbers from 0 to 9"),
        ("exit(0)", "cannot use the scenario"),
    ],
)
def test_a_faulty_function_is_named(result, cause):
    with pytest.raises(InputError, match=cause):
        corrupted(f"{__name__}:faulty", result=result)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"kind": "replay", "clients": [0, "a"]}, "lists a client twice"),
        ({"kind": "replay", "clients": [0, 3]}, "clients are 0 to 2"),
        ({"kind": "replay", "client": 0, "clients": [1]}, "not both"),
        ({"kind": "label_noise", "scale": 1}, "scale does not apply"),
        ({"kind": "duplicate", "clients": [0, 1], "of": 1}, "of itself"),
        ({"kind": "feature_nose"}, "feature_noise"),
    ],
)
def test_bad_settings_are_refused(settings, cause):
    with pytest.raises((InputError, ValueError), match=cause):
        ScenarioConfig(**settings).scenario("abc")
