"""Scores each round of a live Flower app, for Shapley values and for the direction rule."""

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
from fedsweep.flower.copies import Place, Uncopyable, isolated_copy, outside_places
from fedsweep.flower.direction import LastRound, NotModels, RoundUpdates, is_finite
from fedsweep.flower.isolation import isolated
from fedsweep.flower.recording import Recording
from fedsweep.flower.scores import Scores
from fedsweep.games.direction import AFTER, DIRECTION, FIRST_LEFT_OUT, WHOLE_STEP, scored_coalitions
from fedsweep.games.rounds import RoundGame, play, why_clients_look_alike
from fedsweep.seeds import derive, seed_global_generators

Names = Mapping[Any, str] | Callable[[Any], object]
"""Clients' names by node id, or a function that gives a reply's name."""

_log = logging.getLogger("flwr")


@dataclass
class Recorder:
    """Values and stores the rounds of one live federation.

    In each round, call ``open`` before the clients train, ``value`` on their replies before the
    real aggregation, and ``close`` after it.
    """

    api: Api
    strategy: Any
    evaluate_fn: Callable[..., Any]
    scores: Scores
    names: Names | None
    valuation: ValuationSettings
    recording: Recording
    _round: int = 0
    _scores_before: tuple[float, ...] = ()
    _shared: dict[int, Any] = field(default_factory=dict)
    _places: list[Place] = field(default_factory=list)
    _needs_metrics: bool = False
    _warned_of_blind_game: bool = False
    _stores_direction: bool = True
    _model: Any = None
    _updates: RoundUpdates | None = None
    _last_round: LastRound = field(default_factory=LastRound)

    def open(self, number: int, model: Any) -> None:
        """Begin recording round ``number`` by evaluating the global ``model`` before training.

        Its scores are kept as those of the empty coalition, the baseline for the clients'
        contributions.
        """
        self._round = number
        self._model = model
        with isolated():
            returned = self._evaluate(model)
        self.recording.metrics = self.scores.learn(returned)
        self._scores_before = self.scores.row(returned)

    def share(self, connections: list[Any]) -> None:
        """Note Flower objects, such as its client manager, that copies of the strategy share.

        The strategy is deep-copied for each coalition, and these ``connections`` cannot be copied.
        """
        self._shared |= {id(connection): connection for connection in connections}

    def value(self, replies: list[Any], failures: list[Any]) -> list[RoundGame]:
        """Aggregate and evaluate subsets of the clients that replied in this Flower round.

        ``replies`` and ``failures`` are Flower's results of the round's training. The result has a
        game for each rule that is recorded, with the direction rule's last. The real aggregated
        model has not been scored yet, so the scores from before the round still stand in for it.
        """
        named = self._replies_by_name(replies)
        if self.recording.diverged:
            return []
        sizes = {name: self.api.examples(self.strategy, reply) for name, reply in named.items()}
        numbers = self.recording.enrol({name: round(size) for name, size in sizes.items()})
        began = time.perf_counter()
        if self.valuation.rule == "own":
            self._prepare_copies()
        with isolated():
            if self.valuation.rule == DIRECTION:
                games = [self._direction_game(numbers, named)]
            else:
                games = [self._finite_game(numbers, named, failures)]
        if self.valuation.rule != DIRECTION and self._stores_direction:
            try:
                with isolated():
                    games.append(self._direction_game_beside(games[0], numbers, named))
            except NotModels as error:
                _log.warning("fedsweep: only Shapley games are recorded, since %s", error)
                self._stores_direction = False
        self.recording.seconds += time.perf_counter() - began
        self._log_problems(games[0], numbers)
        return games

    def _replies_by_name(self, replies: list[Any]) -> dict[str, Any]:
        """Return the replies by their clients' names, or refuse two clients of the same name."""
        named = {self._client_name(reply): reply for reply in replies}
        if len(named) < len(replies):
            names = sorted(map(self._client_name, replies))
            repeated = next(name for name in names if names.count(name) > 1)
            raise InputError(f"two clients are called {repeated!r} in round {self._round}")
        return named

    def _finite_game(
        self, numbers: dict[str, int], replies: dict[str, Any], failures: list[Any]
    ) -> RoundGame:
        """Score the round's coalitions, leaving out clients whose models score NaN or infinity.

        ``numbers`` and ``replies`` map each client's name to its number and to its Flower reply.
        ``failures`` are passed on to the strategy. If the remaining clients' coalitions still do
        not all score finitely, the result has no clients.
        """
        game = self._score_coalitions(numbers, replies, failures)
        if not self._all_finite(game.utilities):
            alone = {name: self._utility([replies[name]], failures) for name in numbers}
            sound = {name: k for name, k in numbers.items() if self._all_finite([alone[name]])}
            game = self._score_coalitions(sound, replies, failures)
        if not self._all_finite(game.utilities):
            game = self._score_coalitions({}, {}, [])
        return game

    def _direction_game(self, numbers: dict[str, int], replies: dict[str, Any]) -> RoundGame:
        """Score the direction rule's models, leaving out clients whose models are not finite.

        ``numbers`` and ``replies`` map each client's name to its number and to its Flower reply.
        """
        models = {
            name: self.api.arrays(self.api.trained_model(self.strategy, replies[name]))
            for name in numbers
        }
        sound = [name for name, model in models.items() if is_finite(model)]
        self._updates = updates = RoundUpdates(
            self.api.arrays(self._model),
            {numbers[name]: models[name] for name in sound},
            [self.api.examples(self.strategy, replies[name]) for name in sound],
            self._last_round,
        )
        game = self._direction_game_without_gain(tuple(updates.clients))
        if not updates.sizes.any():
            return game
        # Leaving out a client that did not train changes nothing, so that model is scored once.
        distinct, positions = np.unique(updates.step_weights(), axis=0, return_inverse=True)
        scores = [self._score(self.api.model_of(dict(updates.stepped(row)))) for row in distinct]
        if self._all_finite(scores):
            game.utilities[WHOLE_STEP:] = np.array(scores)[positions]
        return game

    def _direction_game_without_gain(self, clients: tuple[int, ...]) -> RoundGame:
        """Return a direction game in which every model scores as the one before the round."""
        coalitions = scored_coalitions(len(clients))
        scores = np.tile(self._scores_before, (len(coalitions), 1))
        return RoundGame(
            clients, coalitions, scores, DIRECTION, NEUTRAL_STRATEGY, self._scores_before
        )

    def _direction_game_beside(
        self, game: RoundGame, numbers: dict[str, int], replies: dict[str, Any]
    ) -> RoundGame:
        """Return the direction game of the clients that play in a round's Shapley ``game``.

        ``numbers`` and ``replies`` map each client's name to its number and to its Flower reply.
        """
        if self._why_blind(game):
            # The strategy hides single clients, perhaps for their privacy, so their raw updates are
            # not scored. The game's own scores make a payout refuse the round for the same cause.
            direction = self._direction_game_without_gain(game.participants)
            sizes = game.coalitions.sum(axis=1)
            direction.utilities[WHOLE_STEP:] = game.utilities[sizes.argmax()]
            has_some = (sizes > 0) & (sizes < sizes.max())
            direction.utilities[FIRST_LEFT_OUT:] = game.utilities[has_some.argmax()]
            return direction
        playing = {name: number for name, number in numbers.items() if number in game.participants}
        return self._direction_game(playing, replies)

    def _why_blind(self, game: RoundGame) -> str | None:
        """Return why a round's scores cannot tell its clients apart, or None if they can."""
        losses = game.utilities[:, self.scores.decisive][:, -1]
        return why_clients_look_alike(game.coalitions, losses, game.method)

    def _log_problems(self, game: RoundGame, numbers: dict[str, int]) -> None:
        """Log the clients that are missing from ``game``, a round's scored coalitions.

        ``numbers`` maps the names of all clients that replied to their numbers. The first time that
        the scores cannot tell the clients apart, so that no payout can be based on them, that is
        logged too.
        """
        left_out = [name for name, k in numbers.items() if k not in game.participants]
        if left_out:
            _log.warning(
                "fedsweep: round %d credits nothing to %s, whose models score NaN or infinity",
                self._round,
                ", ".join(left_out),
            )
        if self._warned_of_blind_game:
            return
        cause = self._why_blind(game)
        if cause:
            self._warned_of_blind_game = True
            _log.error("fedsweep: round %d cannot be paid for: %s", self._round, cause)

    def _prepare_copies(self) -> None:
        """Get ready to aggregate each coalition on a copy of the Flower strategy.

        This finds the strategy's state in outside variables, such as globals, and checks that it
        can still be copied. If it cannot, as when it has taken on a connection, FedAvg builds the
        coalitions' models from now on, and training goes on.
        """
        self._places = outside_places(self.strategy)
        try:
            with isolated_copy(self.strategy, [], self._shared):
                pass
        except Uncopyable as error:
            self.valuation = replace(self.valuation, rule="neutral")
            self.recording.settings["valuation"]["rule"] = "neutral"
            _log.warning(
                "fedsweep: the strategy cannot be copied (%s), so from round %d on, FedAvg builds "
                "the coalitions' models",
                error,
                self._round,
            )

    def close(self, games: list[RoundGame], model: Any) -> None:
        """Finish a round by scoring the new global ``model`` and storing the round's results.

        ``games`` hold the round's scored coalitions, from ``value``. If the strategy made no model,
        the scores from before the round stand.
        """
        if self.recording.diverged:
            return
        with isolated():
            outcome = self._score(model) if model else self._scores_before
        if not self._all_finite([outcome, self._scores_before]):
            _log.warning("fedsweep: the global model scores NaN or infinity, so recording stops")
            self.recording.add(None)
            return
        if games[-1].method == DIRECTION:
            games[-1].utilities[AFTER] = outcome
        if model and self._updates:
            self._last_round = self._updates.remember(self.api.arrays(model))
        self._updates = None
        self.recording.add(*(replace(game, outcome=outcome) for game in games))

    def _score_coalitions(
        self, numbers: dict[str, int], replies: dict[str, Any], failures: list[Any]
    ) -> RoundGame:
        """Choose coalitions of this round's clients, and return them with their models' scores.

        ``numbers`` maps the names of the clients to include to their numbers, and ``replies`` maps
        names to Flower's replies. ``failures`` are passed on to the strategy when it aggregates.
        """
        names = list(numbers)
        # Krum gives ties to the earlier reply, so neither arrival nor the alphabet may decide.
        order = sorted(range(len(names)), key=lambda i: derive("ties", self._round, names[i]))

        def evaluate(coalitions: np.ndarray) -> np.ndarray:
            """Return the scores (coalitions, metrics) of a boolean matrix of coalitions."""
            utilities = []
            for members in coalitions:
                members_replies = [replies[names[i]] for i in order if members[i]]
                utilities.append(self._utility(members_replies, failures))
            return np.array(utilities)

        budget = self.valuation.budget or 0
        seed = derive("coalitions", self._round)
        coalitions, utilities, method = play(
            evaluate, len(names), self.valuation.method, budget, seed
        )
        rule = type(self.strategy).__name__ if self.valuation.rule == "own" else NEUTRAL_STRATEGY
        return RoundGame(
            tuple(numbers.values()), coalitions, utilities, method, rule, self._scores_before
        )

    def _utility(self, replies: list[Any], failures: list[Any]) -> tuple[float, ...]:
        """Aggregate one coalition's Flower ``replies``, and return the model's evaluation scores.

        There is one number for each metric. ``failures``, the round's failed replies, are passed on
        to the strategy. A coalition that has no examples, or gets no model, scores as the model
        before the round.
        """
        if not any(self.api.examples(self.strategy, reply) for reply in replies):
            return self._scores_before
        seed_global_generators(derive("rule", self._round))
        model = self._aggregate_on_copy(replies, failures)
        return self._score(model) if model else self._scores_before

    def _aggregate_on_copy(self, replies: list[Any], failures: list[Any]) -> Any:
        """Aggregate one coalition's replies without changing the real strategy's state.

        A copy of the strategy does it, or plain FedAvg if the valuation's rule is not ``own``.
        Return the model, or None if none could be made.
        """
        if self.valuation.rule != "own":
            return self.api.try_aggregate(
                self.api.fed_avg(self.strategy), self._round, replies, failures
            )
        try:
            with isolated_copy(self.strategy, self._places, self._shared) as server:
                # The user's function for the clients' metrics may log them, so copies do without.
                if not self._needs_metrics:
                    self.api.use_plain_metrics(server)
                return self.api.try_aggregate(server, self._round, replies, failures)
        except LookupError:  # Its own code reads what that function returns.
            if self._needs_metrics:
                raise
            self._needs_metrics = True
            return self._aggregate_on_copy(replies, failures)

    def _all_finite(self, rows: Any) -> bool:
        """Return whether the main metric (such as accuracy) and the loss are finite throughout.

        ``rows`` is a matrix of scores, (models, metrics). Other metrics are ignored.
        """
        return bool(np.isfinite(np.asarray(rows)[:, self.scores.decisive]).all())

    def _score(self, model: Any) -> tuple[float, ...]:
        """Evaluate a model with the user's function, and return one number for each metric.

        The numbers are in the order of ``scores.keys``.
        """
        return self.scores.row(self._evaluate(model))

    def _evaluate(self, model: Any) -> Any:
        """Return the result of the user's evaluation function on a model, under a fixed seed."""
        seed_global_generators(derive("evaluation"))
        return self.api.metrics(self.evaluate_fn, self._round, model)

    def _client_name(self, reply: Any) -> str:
        """Return the name of the client that sent a Flower ``reply``.

        It comes from the user's function of replies or mapping of node ids, ``self.names``. Unless
        that is a function, an unlisted client is called by the ``client-name`` in its reply. The
        last resort is its node id.
        """
        node = self.api.node(reply)
        if callable(self.names):
            name = self.names(reply)
        else:
            listed = {str(key): value for key, value in (self.names or {}).items()}
            name = listed.get(node, self.api.stated_name(reply))
        return node if name is None or name == "" else str(name)
