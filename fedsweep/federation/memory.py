"""Estimates the memory that runs need, and decides how much work a worker takes on at once.

Almost all of it is copies of the model: one for each client, a few for the server, and several for
each coalition whose model is being built. Nothing here loads PyTorch.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from fedsweep.builtin_strategies import draws_other_strategies
from fedsweep.federation.settings import RunSpec
from fedsweep.training.builtin_models import MOST_FEATURE_BYTES, ModelSize

PROCESS_BYTES = 900 * 2**20
"""What a worker holds before it trains: Python, PyTorch and Ray."""
CPU_WORKER_BYTES = 3 * 2**30
"""A CPU worker takes more than this only if a single run needs it, since it would gain no speed."""
SHARD_MODEL_BYTES = 2**27
"""The most that the final models of one shard may take, which a worker keeps until its end."""
MOST_MODELS_AT_ONCE = 64
"""Building more coalitions' models than this at once is no faster."""

_COPIES_FOR_COALITION = 9
"""A coalition's mean in double precision, its model, and a server optimiser's moments and steps."""
_UNKNOWN = ModelSize(0, 0, 0)


def _model_bytes(spec: RunSpec) -> int:
    """Return the size of one copy of a run's flat model, or 0 if that is unknown."""
    return 4 * (spec.model_size or _UNKNOWN).weights


def most_runs_in_shard(spec: RunSpec, rules: int, saves_models: bool) -> int | None:
    """Return how many runs of this model a shard may hold, or None if its size is unknown.

    The runs that value one training by each of several ``rules`` share a model, and stay together.
    If the sweep ``saves_models``, each of them also has a file, with the frozen weights in it.
    """
    size = spec.model_size
    if size is None:
        return None
    weights = rules * (size.weights + size.frozen) if saves_models else size.weights
    return rules * max(1, SHARD_MODEL_BYTES // (4 * weights))


def federation_bytes(spec: RunSpec) -> int:
    """Return the memory that one run's own models take in the middle of a round."""
    clients = spec.participation or spec.clients
    # Each client's model is held as it was trained and as it is sent. The global model and two
    # moments of a server optimiser are held from before the round and after it.
    copies = 2 * clients + 6
    entry = spec.strategy.table_entry
    if entry is None:  # A Flower strategy gets replies of its own, and copies of those.
        copies += 4 * clients
    elif entry.client_controls:
        copies += 3 * spec.clients
    elif draws_other_strategies(spec.strategy.name):
        copies += 8
    federations = min(spec.federations, spec.side_by_side)
    return federations * copies * _model_bytes(spec)


def _shared_bytes(spec: RunSpec) -> int:
    """Return the memory that a worker needs for this model, however many runs it advances."""
    size = spec.model_size or _UNKNOWN
    copies = 6  # The module, its gradient, Adam's moments, and the initial and the folded weights.
    if spec.valuation.measures:
        copies += 2 * (spec.participation or spec.clients)  # They get updates in double precision.
    activations = 4 * spec.training.batch_size * size.activations
    features = MOST_FEATURE_BYTES // 4 if size.frozen else 0
    # A shard's models are kept to its end, and are copied on their way to a checkpoint or a file.
    kept_models = 4 * min(SHARD_MODEL_BYTES, 256 * _model_bytes(spec))
    return copies * _model_bytes(spec) + 12 * size.frozen + activations + features + kept_models


def least_bytes(specs: Sequence[RunSpec]) -> int:
    """Return what the largest of these runs needs by itself, without the process and the data."""
    return max(
        _shared_bytes(spec) + federation_bytes(spec) + _COPIES_FOR_COALITION * _model_bytes(spec)
        for spec in specs
    )


@dataclass(frozen=True)
class MemoryPlan:
    """How a worker divides its memory among runs that have the same model."""

    models_at_once: int
    """How many coalitions' models are built before they are scored."""
    for_federations: int
    """The bytes for the runs that advance together."""
    for_the_rest: int

    @classmethod
    def within(cls, budget: int, specs: Sequence[RunSpec]) -> "MemoryPlan":
        """Divide ``budget`` bytes. If that is too little, runs and coalitions go one at a time."""
        shared = max(map(_shared_bytes, specs))
        per_coalition = _COPIES_FOR_COALITION * _model_bytes(specs[0])
        room = max(0, budget - shared)
        models = min(MOST_MODELS_AT_ONCE, max(1, room // 4 // max(1, per_coalition)))
        return cls(models, room - models * per_coalition, shared + models * per_coalition)

    def groups(self, specs: Sequence[RunSpec]) -> list[list[int]]:
        """Divide runs into groups that fit in memory together, as lists of their positions."""
        groups: list[list[int]] = []
        held: dict[str, int] = {}
        for position, spec in enumerate(specs):
            with_it = held | _bytes_by_training([spec])
            if not groups or (with_it != held and sum(with_it.values()) > self.for_federations):
                groups.append([])
                with_it = _bytes_by_training([spec])
            groups[-1].append(position)
            held = with_it
        return groups

    def expected_bytes(self, specs: Sequence[RunSpec]) -> int:
        """Return the most memory that advancing these runs will take, group after group."""
        groups = ([specs[position] for position in group] for group in self.groups(specs))
        return self.for_the_rest + max(sum(_bytes_by_training(group).values()) for group in groups)


def _bytes_by_training(specs: Sequence[RunSpec]) -> dict[str, int]:
    """Return the memory of each distinct training. Runs that differ only in rule share one."""
    return {
        spec.run_id if spec.retrains else spec.trajectory: federation_bytes(spec) for spec in specs
    }
