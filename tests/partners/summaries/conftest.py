import numpy as np
import pytest

from fedsweep.partners.summaries import noise
from tests.partners.summaries.support import drafted, summarised
from tests.support import partners


@pytest.fixture
def own_folder_and_ledger(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def seeded_noise(monkeypatch):
    """OpenDP cannot be seeded, so tests of what follows the noise draw it with NumPy."""
    rng = np.random.default_rng(0)
    monkeypatch.setattr(
        noise, "add_gaussian_noise", lambda values, sd: values + rng.normal(0, sd, len(values))
    )


@pytest.fixture
def frames(own_folder_and_ledger):
    """Three partners' tables, with a dictionary drafted from the first in study.yaml."""
    frames = partners()
    drafted(frames["a"])
    return frames


@pytest.fixture
def files(frames):
    return [summarised(name, frame) for name, frame in frames.items()]
