"""Wraps the strategy of an existing Flower app, so that each round's game is recorded."""

import logging
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import Any, Literal, TypeVar, cast

from fedsweep.errors import InputError, unknown_name_error
from fedsweep.federation.settings import ValuationSettings
from fedsweep.flower.apis import LegacyApi, api_of
from fedsweep.flower.copies import Uncopyable, isolated_copy
from fedsweep.flower.recorder import Names, Recorder
from fedsweep.flower.recording import Recording
from fedsweep.flower.scores import Scores, stored_name
from fedsweep.games.direction import DIRECTION
from fedsweep.games.estimators import check_budget

S = TypeVar("S")

_RULES = ("own", "neutral", DIRECTION)


def record(
    strategy: S,
    folder: str | Path,
    evaluate_fn: Callable[..., Any],
    *,
    names: Names | None = None,
    valuation: Literal["own", "neutral", "direction"] = "own",
    budget: int = 1024,
    method: str = "regression",
    accuracy_key: str = "accuracy",
    loss_key: str = "loss",
    lower_is_better: Collection[str] | None = None,
    classes: int | None = None,
    name: str | None = None,
    tracking_uri: str | None = None,
    append: bool = False,
) -> S:
    """Return a strategy that trains exactly as ``strategy`` does, and records rounds in ``folder``.

    ``evaluate_fn`` scores a model on the server, with Flower's signature for the strategy's API.
    Every number that it returns is kept. In a round of K clients it is called K + 4 times for the
    direction rule, and for up to ``budget`` coalitions for Shapley values. With
    ``valuation="direction"`` no Shapley games are scored, and the strategy is never copied.

    A client is called by ``names`` (node ids to names, or a function of its reply), else by the
    ``client-name`` in its reply, else by its node id. With ``append``, a folder that holds
    recordings gets one more replicate. See docs/reference/flower.md for the rest.
    """
    if isinstance(strategy, type):
        raise InputError(f"record takes a strategy, not its class: write {strategy.__name__}()")
    api = api_of(type(strategy))
    _check_options(evaluate_fn, names, valuation, classes)
    check_budget(method, 1, budget)
    if valuation == "own":
        _check_copies(strategy)

    rules = ValuationSettings(method, int(budget), valuation)
    if valuation == DIRECTION:
        rules = ValuationSettings(rule=DIRECTION)
    settings = {
        "strategy": {"name": type(strategy).__name__, "args": _plain_attributes(strategy)},
        "valuation": {"method": rules.method, "budget": rules.budget, "rule": valuation},
        "classes": classes,
    }
    manifest: dict[str, Any] = {}
    if name:
        manifest["name"] = str(name)
    if tracking_uri:
        manifest["tracking"] = {"uri": tracking_uri}
    recording = Recording(folder, manifest, settings, stored_name(accuracy_key), append)
    logging.getLogger("flwr").info("fedsweep: recording in %s", recording.folder)
    lower = [lower_is_better] if isinstance(lower_is_better, str) else lower_is_better
    scores = Scores((accuracy_key, loss_key), lower)
    recorder = Recorder(api, strategy, evaluate_fn, scores, names, rules, recording)
    return _with_hooks(strategy, recorder)


def _check_options(evaluate_fn: object, names: object, valuation: object, classes: object) -> None:
    """Raise ``InputError`` if an option for recording a Flower run is invalid.

    ``evaluate_fn`` must be callable. ``names`` must be a mapping, a function or None. ``valuation``
    must be ``own``, ``neutral`` or ``direction``, and ``classes`` an integer of at least 2 or None.
    """
    if not callable(evaluate_fn):
        raise InputError("evaluate_fn must be a function that scores a model on the server")
    if not (names is None or callable(names) or hasattr(names, "items")):
        raise InputError("names must map node ids to names, or be a function of a reply")
    if valuation not in _RULES:
        raise unknown_name_error("valuation", str(valuation), _RULES)
    if classes is not None and not (isinstance(classes, int) and classes >= 2):
        raise InputError(f"classes is a whole number, at least 2, not {classes!r}")


def _with_hooks(strategy: S, recorder: Recorder) -> S:
    """Return an object that acts as ``strategy`` does, and calls the recorder in each round.

    It is of a subclass and shares the strategy's attributes, so that the strategy's own
    ``start()``, and whatever else the app reads or calls, work as before.
    """
    if isinstance(recorder.api, LegacyApi):
        hooks = _legacy_hooks(strategy, recorder)
    else:
        hooks = _message_hooks(strategy, recorder)
    base = type(strategy)
    subclass = type(base.__name__, (base,), {hook.__name__: hook for hook in hooks})
    wrapped: Any = object.__new__(subclass)
    wrapped.__dict__ = strategy.__dict__
    return cast(S, wrapped)


def _check_copies(strategy: object) -> None:
    """Refuse a strategy that cannot be copied, since each coalition needs a copy of its own."""
    try:
        with isolated_copy(strategy, [], {}):
            pass
    except Uncopyable as error:
        raise InputError(
            f"each coalition needs a copy of the strategy, which cannot be copied ({error}); keep "
            "connections and locks outside it, or pass valuation='direction' or 'neutral'"
        ) from error


def _plain_attributes(strategy: object) -> dict[str, Any]:
    """Return a strategy's public attributes that are numbers or booleans.

    Text is left out, since it may hold a path or a secret key.
    """
    public = ((key, value) for key, value in vars(strategy).items() if not key.startswith("_"))
    return {key: value for key, value in public if isinstance(value, int | float)}


# The real aggregation comes last: it may empty the replies, and if it saves a model to a file,
# that file must end up holding the real one.


def _message_hooks(strategy: Any, recorder: Recorder) -> list[Callable[..., Any]]:
    """Return replacements for ``configure_train``, ``aggregate_train`` and ``start``.

    They are methods for a subclass of ``strategy``, which uses Flower's Message API. Each calls the
    original, and has ``recorder`` score and store the coalitions of each round's clients, or note
    that the run has ended.
    """

    def configure_train(self: Any, server_round: int, arrays: Any, config: Any, grid: Any) -> Any:
        """Score the global model, and then let the strategy configure the round."""
        recorder.open(server_round, arrays)
        recorder.share([grid])
        return strategy.configure_train(server_round, arrays, config, grid)

    def aggregate_train(self: Any, server_round: int, replies: Iterable[Any]) -> Any:
        """Score the coalitions, let the strategy aggregate, and store the round."""
        replies = list(replies)
        failures = sorted((r for r in replies if r.has_error()), key=recorder.api.node)
        games = recorder.value([r for r in replies if not r.has_error()], failures)
        result = strategy.aggregate_train(server_round, replies)
        recorder.close(games, result[0])
        return result

    def start(self: Any, *args: Any, **kwargs: Any) -> Any:
        """Run the federation, and note in the recording whether it reached its end."""
        recorder.recording.ended = False
        result = type(strategy).start(self, *args, **kwargs)
        recorder.recording.end()
        return result

    return [configure_train, aggregate_train, start]


def _legacy_hooks(strategy: Any, recorder: Recorder) -> list[Callable[..., Any]]:
    """Return replacements for the methods ``configure_fit`` and ``aggregate_fit``.

    They are for a subclass of ``strategy``, which uses Flower's legacy API. Each calls the
    original, and has ``recorder`` score and store the coalitions of each round's clients.
    """

    def configure_fit(self: Any, server_round: int, parameters: Any, client_manager: Any) -> Any:
        """Score the global model, and then let the strategy configure the round."""
        recorder.open(server_round, parameters)
        sent = strategy.configure_fit(server_round, parameters, client_manager)
        recorder.share([client_manager, *client_manager.all().values()])
        if not sent:  # Flower then skips aggregation.
            recorder.close(recorder.value([], []), None)
        return sent

    def aggregate_fit(self: Any, server_round: int, results: Any, failures: Any) -> Any:
        """Score the coalitions, let the strategy aggregate, and store the round."""
        games = recorder.value(results, failures)
        result = strategy.aggregate_fit(server_round, results, failures)
        recorder.close(games, result[0])
        return result

    return [configure_fit, aggregate_fit]
