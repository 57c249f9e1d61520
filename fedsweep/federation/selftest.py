"""A few steps on a card against the same on the CPU, before the card is given real work."""

from dataclasses import replace
from itertools import cycle

import numpy as np
import torch

from fedsweep.builtin_strategies import NEUTRAL_STRATEGY
from fedsweep.data.dataset import from_arrays
from fedsweep.data.resident import ResidentData
from fedsweep.federation.catalogue import builtin
from fedsweep.federation.engine import Engine
from fedsweep.federation.settings import RunSpec, Training
from fedsweep.training.backends.choice import choose_backend
from fedsweep.training.builtin_models import MODELS
from fedsweep.training.hardware import Hardware
from fedsweep.training.models import build_network

TOLERANCE = 0.1
"""Rounding stays well below this. A wrong kernel or a bad replay is off by about 1."""

# Enough steps that a GPU captures and replays them as a graph.
_SPEC = RunSpec("selftest", 2, 1, 100.0, 0, 4, builtin(NEUTRAL_STRATEGY), augment=True)
_TRAININGS = Training(optimizer="sgd", momentum=0.9, batch_size=4), Training(lr=1e-5, batch_size=4)


def differences(hardware: Hardware, backend: str = "plain") -> dict[str, float]:
    """How far a round's results on this hardware are from the CPU's, relative to their size."""
    rng, labels = np.random.default_rng(0), np.arange(104) % 4
    patterns, noise = rng.integers(0, 128, (4, 3, 32, 32)), rng.integers(0, 128, (104, 3, 32, 32))
    images = patterns[labels] + noise
    dataset, found = from_arrays(images[:72], labels[:72], images[72:], labels[72:]), {}
    for model, training in zip(MODELS, cycle(_TRAININGS)):
        spec, results = replace(_SPEC, training=replace(training, model=model)), []
        for where, how in ((Hardware(torch.device("cpu")), "plain"), (hardware, backend)):
            network = build_network(model, dataset.shape, dataset.classes)
            data = ResidentData(dataset, where.device, True)
            engine = Engine(choose_backend(network, data, where, how))
            (after,) = engine.advance([before := engine.start(spec)])
            losses = after.games[0].utilities[:, 1] if after.games else np.nan
            results.append(((after.model - before.model).cpu().numpy(), losses))
        for what, wanted, got in zip(("weights", "losses"), *results, strict=True):
            error = np.linalg.norm(got - wanted) / np.linalg.norm(wanted)
            found[f"{what} of {model} under {training.optimizer}"] = float(error)
    return found


def disagreement(hardware: Hardware) -> str | None:
    """Why this hardware cannot be believed, if it cannot."""
    for what, error in differences(hardware).items():
        if not error <= TOLERANCE:
            return (
                f"{hardware.name} disagrees with the CPU: after one short round, the {what} differ "
                f"by {error:.0%}. Suspect the card, its driver, or torch {torch.__version__}"
            )
    return None
