"""Compares a short round on a GPU with the same round on the CPU, before the GPU gets real work."""

from dataclasses import replace

import numpy as np
import torch

from fedsweep.builtin_strategies import NEUTRAL_STRATEGY
from fedsweep.data.dataset import Dataset, from_arrays
from fedsweep.data.resident import ResidentData
from fedsweep.federation.catalogue import builtin
from fedsweep.federation.engine import Engine
from fedsweep.federation.settings import RunSpec, Training
from fedsweep.training.backends.choice import choose_backend
from fedsweep.training.hardware import Hardware
from fedsweep.training.models import build_network

TOLERANCE = 0.1
"""Rounding stays well below this. A wrong kernel or a bad replay is off by about 1."""

# Enough steps that a GPU captures and replays them as a graph.
_SPEC = RunSpec(
    dataset="selftest",
    clients=2,
    rounds=1,
    alpha=100.0,
    seed=0,
    local_epochs=4,
    strategy=builtin(NEUTRAL_STRATEGY),
    augment=True,
)
_TRAININGS = (
    Training("lenet", optimizer="sgd", momentum=0.9, batch_size=4),
    Training("mlp", lr=1e-5, batch_size=4),
)


def differences(hardware: Hardware, backend: str = "plain") -> dict[str, float]:
    """Train a short round on ``hardware`` and on the CPU, and return their relative errors.

    LeNet and the MLP each have one error for the change in its weights and one for its test losses,
    under keys such as "weights of lenet under sgd". ``backend`` chooses the code that trains on
    ``hardware``: ``plain`` for PyTorch's operators, ``kernels`` for fused kernels, or ``auto``.
    """
    dataset = _toy_images()
    errors = {}
    for training in _TRAININGS:
        spec = replace(_SPEC, training=training)
        on_cpu = _play_one_round(spec, dataset, Hardware(torch.device("cpu")), "plain")
        on_hardware = _play_one_round(spec, dataset, hardware, backend)
        for quantity, expected, actual in zip(
            ("weights", "losses"), on_cpu, on_hardware, strict=True
        ):
            error = np.linalg.norm(actual - expected) / np.linalg.norm(expected)
            errors[f"{quantity} of {training.model} under {training.optimizer}"] = float(error)
    return errors


def _toy_images() -> Dataset:
    """Return a small dataset of 32×32 images in four classes, each a fixed pattern plus noise."""
    rng = np.random.default_rng(0)
    labels = np.arange(104) % 4
    patterns = rng.integers(0, 128, (4, 3, 32, 32))
    noise = rng.integers(0, 128, (104, 3, 32, 32))
    images = patterns[labels] + noise
    return from_arrays(images[:72], labels[:72], images[72:], labels[72:])


def _play_one_round(
    spec: RunSpec, dataset: Dataset, hardware: Hardware, backend: str
) -> tuple[np.ndarray, np.ndarray | float]:
    """Run one federated round, and return the change in the weights and the test losses.

    ``spec`` holds the run's settings, and ``backend`` names the back end to use. There is a loss
    for each coalition of clients, or a single NaN if training diverged.
    """
    network = build_network(spec.training.model, dataset.shape, dataset.classes)
    data = ResidentData(dataset, hardware.device, True)
    engine = Engine(choose_backend(network, data, hardware, backend))
    before = engine.start(spec)
    (after,) = engine.advance([before])
    losses = after.games[0].utilities[:, 1] if after.games else np.nan
    return (after.model - before.model).cpu().numpy(), losses


def disagreement(hardware: Hardware) -> str | None:
    """Return a message if this hardware's results differ too much from the CPU's, or else None."""
    for what, error in differences(hardware).items():
        if not error <= TOLERANCE:
            return (
                f"{hardware.name} disagrees with the CPU: after one short round, the {what} differ "
                f"by {error:.0%}. Suspect the card, its driver, or torch {torch.__version__}"
            )
    return None
