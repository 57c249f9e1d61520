"""Playing the round game of a live strategy, on copies of it."""

import logging
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from fedsweep.builtin_strategies import NEUTRAL_STRATEGY
from fedsweep.errors import InputError
from fedsweep.federation.settings import ValuationSettings
from fedsweep.flower.apis import Api
from fedsweep.flower.copies import Place, Uncopyable, a_copy, outside_places
from fedsweep.flower.isolation import isolated, reseed
from fedsweep.flower.recording import Recording
from fedsweep.flower.scores import Scores
from fedsweep.games.rounds import RoundGame, play, why_blind
from fedsweep.seeds import derive

Names = Mapping[Any, str] | Callable[[Any], object]

_log = logging.getLogger("flwr")


@dataclass
class Recorder:
    """``open`` a round, ``value`` its replies before the real aggregation, and ``close`` it."""

    api: Api
    strategy: Any
    evaluate_fn: Callable[..., Any]
    scores: Scores
    names: Names | None
    valuation: ValuationSettings
    recording: Recording
    _round: int = 0
    _before: tuple[float, ...] = ()
    _shared: dict[int, Any] = field(default_factory=dict)
    _places: list[Place] = field(default_factory=list)
    _needs_metrics: bool = False
    _told_blind: bool = False

    def open(self, number: int, model: Any) -> None:
        self._round = number
        with isolated():
            returned = self._evaluate(model)
        self.recording.metrics = self.scores.learn(returned)
        self._before = self.scores.row(returned)

    def share(self, connections: list[Any]) -> None:
        """Name Flower's own objects, which cannot be copied with a strategy that keeps them."""
        self._shared |= {id(connection): connection for connection in connections}

    def value(self, replies: list[Any], failures: list[Any]) -> RoundGame:
        """The game of the clients that replied. Its outcome is still the model before the round."""
        named = {self._name(reply): reply for reply in replies}
        if len(named) < len(replies):
            given = sorted(map(self._name, replies))
            twice = next(name for name in given if given.count(name) > 1)
            raise InputError(f"two clients are called {twice!r} in round {self._round}")
        if self.recording.diverged:
            return self._play({}, {}, [])
        sizes = {name: self.api.examples(self.strategy, reply) for name, reply in named.items()}
        numbers = self.recording.enrol({name: round(size) for name, size in sizes.items()})
        began = time.perf_counter()
        if self.valuation.rule == "own":
            self._prepare_copies()
        with isolated():
            game = self._play(numbers, named, failures)
            if not self._finite(game.utilities):
                alone = {n: self._worth([named[n]], failures) for n in numbers}
                sound = {n: k for n, k in numbers.items() if self._finite([alone[n]])}
                game = self._play(sound, named, failures)
            if not self._finite(game.utilities):
                game = self._play({}, {}, [])
        self.recording.seconds += time.perf_counter() - began
        if left_out := [name for name, k in numbers.items() if k not in game.participants]:
            _log.warning(
                "fedsweep: round %d credits nothing to %s, whose models score NaN or infinity",
                *(self._round, ", ".join(left_out)),
            )
        losses = game.utilities[:, self.scores.decisive][:, -1]
        if not self._told_blind and (cause := why_blind(game.coalitions, losses)):
            self._told_blind = True
            _log.error("fedsweep: round %d cannot be paid for: %s", self._round, cause)
        return game

    def _prepare_copies(self) -> None:
        """A strategy that has taken on a connection is valued neutrally, and training goes on."""
        self._places = outside_places(self.strategy)
        try:
            with a_copy(self.strategy, [], self._shared):
                pass
        except Uncopyable as error:
            self.valuation = replace(self.valuation, rule="neutral")
            self.recording.settings["valuation"]["rule"] = "neutral"
            _log.warning(
                "fedsweep: the strategy cannot be copied (%s), so from round %d on, FedAvg builds "
                "the coalitions' models",
                *(error, self._round),
            )

    def close(self, game: RoundGame, model: Any) -> None:
        """Store the round, given the model that the strategy really made, if any."""
        if self.recording.diverged:
            return
        with isolated():
            outcome = self._score(model) if model else self._before
        if self._finite([outcome, self._before]):
            self.recording.add(replace(game, outcome=outcome))
        else:
            _log.warning("fedsweep: the global model scores NaN or infinity, so recording stops")
            self.recording.add(None)

    def _play(
        self, numbers: dict[str, int], replies: dict[str, Any], failures: list[Any]
    ) -> RoundGame:
        names, method, budget = list(numbers), self.valuation.method, self.valuation.budget or 0
        # Krum gives ties to the earlier reply, so neither arrival nor the alphabet may decide.
        order = sorted(range(len(names)), key=lambda i: derive("ties", self._round, names[i]))

        def evaluate(coalitions: np.ndarray) -> np.ndarray:
            chosen = ([replies[names[i]] for i in order if members[i]] for members in coalitions)
            return np.array([self._worth(coalition, failures) for coalition in chosen])

        played = play(evaluate, len(names), method, budget, derive("coalitions", self._round))
        rule = type(self.strategy).__name__ if self.valuation.rule == "own" else NEUTRAL_STRATEGY
        return RoundGame(tuple(numbers.values()), *played, rule, self._before)

    def _worth(self, replies: list[Any], failures: list[Any]) -> tuple[float, ...]:
        """A coalition that has no examples, or gets no model, leaves the model as it was."""
        if not any(self.api.examples(self.strategy, reply) for reply in replies):
            return self._before
        reseed(derive("rule", self._round))
        model = self._aggregated(replies, failures)
        return self._score(model) if model else self._before

    def _aggregated(self, replies: list[Any], failures: list[Any]) -> Any:
        """The user's function for the clients' metrics may log them, so copies do without it."""
        if self.valuation.rule != "own":
            return self.api.attempt(self.api.fed_avg(self.strategy), self._round, replies, failures)
        try:
            with a_copy(self.strategy, self._places, self._shared) as server:
                if not self._needs_metrics:
                    self.api.use_plain_metrics(server)
                return self.api.attempt(server, self._round, replies, failures)
        except LookupError:  # Its own code reads what that function returns.
            if self._needs_metrics:
                raise
            self._needs_metrics = True
            return self._aggregated(replies, failures)

    def _finite(self, rows: Any) -> bool:
        return bool(np.isfinite(np.asarray(rows)[:, self.scores.decisive]).all())

    def _score(self, model: Any) -> tuple[float, ...]:
        return self.scores.row(self._evaluate(model))

    def _evaluate(self, model: Any) -> Any:
        reseed(derive("evaluation"))
        return self.api.metrics(self.evaluate_fn, self._round, model)

    def _name(self, reply: Any) -> str:
        node = self.api.node(reply)
        if callable(self.names):
            name = self.names(reply)
        else:
            listed = {str(key): value for key, value in (self.names or {}).items()}
            name = listed.get(node, self.api.stated_name(reply))
        return node if name is None or name == "" else str(name)
