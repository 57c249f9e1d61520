"""Advancing many federations by one round: train the clients, aggregate, value the coalitions."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from fedsweep.data.partition import Client, deal
from fedsweep.data.resident import ResidentData
from fedsweep.federation.backends import Backend, choose_backend
from fedsweep.federation.hardware import Hardware, arithmetic
from fedsweep.federation.losses import Loss
from fedsweep.federation.network import Network
from fedsweep.federation.schedule import Job
from fedsweep.federation.scoring import named_scores, outputs, score
from fedsweep.federation.settings import RunSpec, Scoring, Strategy, Training
from fedsweep.federation.single import train_singly
from fedsweep.federation.stacked import train_stacked
from fedsweep.federation.strategies import Rule, Updates, fed_avg, rule_for, rule_name
from fedsweep.games.coalitions import all_coalitions
from fedsweep.games.rounds import RoundGame, play

if TYPE_CHECKING:
    from fedsweep.federation.kernels.model import FusedModel

_COALITIONS_AT_ONCE = 64


@dataclass(frozen=True)
class Federation:
    """One run between rounds. ``scores`` are the global model's, in the spec's metrics."""

    spec: RunSpec
    sizes: tuple[int, ...]
    model: Tensor
    scores: tuple[float, ...]
    server: Any = None
    games: tuple[RoundGame, ...] = ()
    diverged: bool = False

    @property
    def finished(self) -> bool:
        return self.diverged or len(self.games) == self.spec.rounds

    @property
    def round(self) -> int:
        """The number of the next round."""
        return len(self.games) + 1


@dataclass(frozen=True)
class _Step:
    """A round's aggregation, with everything still on the device."""

    updates: Updates
    model: Tensor
    server: Any
    scores: Tensor


class Engine:
    """Runs federations that share a dataset, a network and a precision.

    ``advance`` changes nothing that it is given, so a round that raises can be tried again on
    fewer federations. Work that several runs have in common is done once. ``backend`` is ``auto``
    or ``plain``.
    """

    def __init__(
        self,
        data: ResidentData,
        network: Network,
        hardware: Hardware,
        rules: Callable[[Strategy], Rule] = rule_for,
        backend: str = "auto",
    ) -> None:
        self.data, self.network, self.hardware, self.rules = data, network, hardware, rules
        self._wanted, self._fused = backend, dict[torch.dtype, "FusedModel | None"]()
        self._clients: dict[str, list[Client]] = {}
        self._initial: dict[str, tuple[Tensor, tuple[float, ...]]] = {}

    def run(self, specs: list[RunSpec]) -> list[Federation]:
        """Run federations from start to finish."""
        federations = [self.start(spec) for spec in specs]
        while going := [i for i, federation in enumerate(federations) if not federation.finished]:
            for i, after in zip(going, self.advance([federations[i] for i in going]), strict=True):
                federations[i] = after
        return federations

    def start(self, spec: RunSpec) -> Federation:
        if spec.origin not in self._initial:
            model = self.network.initial(spec.seed_for("model")).to(self.hardware.device)
            with arithmetic(spec.training.precision) as dtype:
                scores = self.score(model[None], dtype, spec.scoring)[0].tolist()
            self._initial[spec.origin] = model, tuple(scores)
        sizes = tuple(len(client.rows) for client in self.clients(spec))
        return Federation(spec, sizes, *self._initial[spec.origin])

    def clients(self, spec: RunSpec) -> list[Client]:
        if spec.origin not in self._clients:
            rng = np.random.default_rng(spec.seed_for("split"))
            self._clients[spec.origin] = deal(
                self.data.dataset, spec.clients, spec.alpha, spec.split, spec.scenario, rng
            )
        return self._clients[spec.origin]

    def advance(self, federations: list[Federation]) -> list[Federation]:
        """The same federations, one round on."""
        with arithmetic(federations[0].spec.training.precision) as dtype:
            steps: dict[tuple[str, int], _Step] = {}
            games: dict[tuple[Any, ...], tuple[np.ndarray, Tensor, str]] = {}
            played = []
            for federation, models in zip(
                federations, self._train(federations, dtype), strict=True
            ):
                spec = federation.spec
                key = (spec.trajectory, federation.round)
                if key not in steps:
                    steps[key] = self._aggregate(federation, torch.stack(models), dtype)
                own = spec.valuation.rule == "own" or spec.strategy.simplest().name == "FedAvg"
                game = (key, own, replace(spec.valuation, rule="own"))
                if game not in games:
                    games[game] = self._value(federation, steps[key], own, dtype)
                played.append((federation, steps[key], *games[game]))
            # Only now does the host wait for the device.
            return [_after(*round_) for round_ in played]

    def train(self, jobs: list[Job], training: Training, mu: float, dtype: torch.dtype) -> Tensor:
        """Each job's trained model. ``mu`` is FedProx's."""
        loss = Loss.of(self.data.dataset, training, self.data.device)
        if fused := self._kernels(dtype):
            return fused.train(jobs, training, mu, loss)
        if not self.network.stackable:
            return train_singly(self.network, self.data, jobs, training, mu, dtype, loss)
        lanes = self.hardware.lanes(self.network, training.batch_size)
        return train_stacked(self.network, self.data, jobs, training, mu, dtype, lanes, loss)

    def score(self, models: Tensor, dtype: torch.dtype, scoring: Scoring | None = None) -> Tensor:
        """Test scores (models × metrics). Accuracy and loss alone need no outputs kept."""
        if scoring is not None:
            return named_scores(partial(self.outputs, dtype=dtype), models, self.data, scoring)
        if fused := self._kernels(dtype):
            return fused.score(models)
        return score(self.network, self.data, models, dtype, self.hardware)

    def outputs(self, models: Tensor, dtype: torch.dtype) -> Tensor:
        """The outputs that are scored, (models × test examples × classes)."""
        if fused := self._kernels(dtype):
            return fused.outputs(models)
        return torch.cat(list(outputs(self.network, self.data, models, dtype, self.hardware)), 1)

    def backend(self, dtype: torch.dtype) -> Backend:
        return choose_backend(self._wanted, self.network, self.hardware.device, dtype)

    def _kernels(self, dtype: torch.dtype) -> "FusedModel | None":
        if dtype not in self._fused:
            fused = None
            if layers := self.backend(dtype).layers:
                from fedsweep.federation.kernels.model import FusedModel

                fused = FusedModel(self.network, layers, self.data)
            self._fused[dtype] = fused
        return self._fused[dtype]

    def _train(self, federations: list[Federation], dtype: torch.dtype) -> list[list[Tensor]]:
        """Every federation's client models. Paired strategies share all of round 1."""
        jobs: dict[tuple[Training, float], dict[Any, Job]] = defaultdict(dict)
        wanted = []
        for federation in federations:
            spec = federation.spec
            mu = float(spec.strategy.args.get("proximal_mu", 0.0))
            start = spec.trajectory if federation.games else spec.origin
            keys = []
            for number, client in enumerate(self.clients(spec)):
                seed = spec.batch_seed(federation.round, number)
                keys.append((start, mu, seed))
                if client.trains:
                    job = Job(federation.model, client, spec.local_epochs, seed)
                    jobs[spec.training, mu][keys[-1]] = job
            wanted.append(keys)
        trained: dict[Any, Tensor] = {}
        for (training, mu), group in jobs.items():
            models = self.train(list(group.values()), training, mu, dtype)
            trained.update(zip(group, models, strict=True))
        return [
            [trained.get(key, federation.model) for key in keys]
            for federation, keys in zip(federations, wanted, strict=True)
        ]

    def _aggregate(self, federation: Federation, clients: Tensor, dtype: torch.dtype) -> _Step:
        spec, number = federation.spec, federation.round
        updates = Updates(
            federation.model,
            clients,
            np.array(federation.sizes),
            number,
            _tie_order(spec.seed_for("ties", number), spec.clients).copy(),
            self.network.trainable,
            spec.seed_for("rule", spec.replicate, number),
        )
        everyone = np.ones((1, spec.clients), dtype=bool)
        result = self.rules(spec.strategy)(federation.server, updates, everyone)
        model = result.each()
        return _Step(updates, model[0], result.state, self.score(model, dtype, spec.scoring))

    def _value(
        self, federation: Federation, step: _Step, own: bool, dtype: torch.dtype
    ) -> tuple[np.ndarray, Tensor, str]:
        """The round's coalitions, their utilities, and how they were chosen."""
        spec = federation.spec
        rule = self.rules(spec.strategy) if own else fed_avg
        worth = _Worth(
            partial(rule, federation.server, step.updates),
            partial(self.score, dtype=dtype, scoring=spec.scoring),
            step.updates.send(np.array([federation.scores])),
            step.scores if own else None,
        )
        if spec.valuation.method == "none":
            return np.empty((0, spec.clients), dtype=bool), step.scores[:0], "none"
        if spec.valuation.budget is None:
            return all_coalitions(spec.clients), worth(all_coalitions(spec.clients)), "exact"
        coalitions, utilities, method = play(
            lambda members: worth(members).cpu().numpy(),
            spec.clients,
            spec.valuation.method,
            spec.valuation.budget,
            spec.seed_for("coalitions", spec.batch_seed(federation.round, -1)),
            spec.metrics.index(spec.valuation.guide or spec.metrics[0]),
        )
        return coalitions, torch.from_numpy(utilities), method


@lru_cache(maxsize=64)
def _tie_order(seed: int, clients: int) -> np.ndarray:
    return np.random.default_rng(seed).permutation(clients)


@dataclass
class _Worth:
    """Scores coalitions, reusing what is known: the empty one, the grand one, a picked client."""

    aggregate: Callable[[np.ndarray], Any]
    score: Callable[[Tensor], Tensor]
    empty: Tensor
    grand: Tensor | None
    singles: Tensor | None = None

    def __call__(self, members: np.ndarray) -> Tensor:
        counts = members.sum(1).tolist()
        known = {0: self.empty} | ({} if self.grand is None else {members.shape[1]: self.grand})
        new = members[[count not in known for count in counts]]
        scores = [
            self._fresh(new[start : start + _COALITIONS_AT_ONCE])
            for start in range(0, len(new), _COALITIONS_AT_ONCE)
        ]
        fresh = iter(range(len(new)))
        source = [len(new) + bool(n) if n in known else next(fresh) for n in counts]
        index = torch.from_numpy(np.array(source, int)).to(self.empty.device, non_blocking=True)
        return torch.cat([*scores, *known.values()]).index_select(0, index)

    def _fresh(self, members: np.ndarray) -> Tensor:
        result = self.aggregate(members)
        if result.picks is None:
            return self.score(result.models)
        if self.singles is None:
            self.singles = self.score(result.models)
        return self.singles.index_select(0, result.picks)


def _after(
    federation: Federation, step: _Step, coalitions: np.ndarray, scores: Tensor, method: str
) -> Federation:
    """The federation after its round. A round with any NaN or infinity is not kept."""
    spec, utilities = federation.spec, scores.cpu().numpy()
    outcome = tuple(step.scores[0].tolist())
    # A sum is finite only if every term is.
    weights = float(step.updates.clients.sum()) + float(step.model.sum())
    if not np.isfinite(weights + sum(outcome) + utilities.sum()):
        return replace(federation, diverged=True)
    rule = rule_name(spec.strategy, step.updates) if spec.valuation.rule == "own" else "FedAvg"
    everyone = tuple(range(spec.clients))
    game = RoundGame(everyone, coalitions, utilities, method, rule, outcome)
    return replace(
        federation,
        model=step.model,
        scores=outcome,
        server=step.server,
        games=(*federation.games, game),
    )
