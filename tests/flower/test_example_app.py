import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import fedsweep
from workflows.flower_app.digits_app import task

APP = Path(__file__).parents[2] / "workflows" / "flower_app"


def test_a_real_deployment_on_loopback_is_recorded_and_paid(tmp_path):
    command = [sys.executable, APP / "run_locally.py", tmp_path / "out", "--rounds", "2"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr[-3000:]

    data, test_set = {site: task.load(site) for site in sorted(task.SITES)}, task.load(None)
    sizes = np.array([len(labels) for _, labels in data.values()])
    model, expected = task.initial(), []
    for _ in range(2):
        trained = [task.fit(model, *own) for own in data.values()]
        expected.append(task.score(model, *test_set)[1])
        for mask in range(1, 8):
            model = np.average(trained, 0, sizes * (mask >> np.arange(3) & 1))
            expected.append(task.score(model, *test_set)[1])
    losses = fedsweep.export(tmp_path / "out", "utilities")["loss"].to_list()
    assert losses == pytest.approx(expected)
    paid = fedsweep.payout(tmp_path / "out", 1000)["clients"]
    assert [(client["name"], client["size"]) for client in paid] == list(
        zip(data, sizes, strict=True)
    )
    assert fedsweep.status(tmp_path / "out")["recordings"][0]["ended"]
    assert sum(client["amount"] for client in paid) == pytest.approx(1000)
