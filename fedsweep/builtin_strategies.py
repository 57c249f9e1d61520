"""The table of built-in strategies. To add a strategy, add one entry to ``STRATEGIES``.

An entry says everything about its strategy: its rule, its arguments, what tuning searches, and when
it is equivalent to another strategy. No other module tests a strategy's name.

Reports need the table too, and they may not import the code that trains. So the table lies outside
``fedsweep.federation``, and names the code in that package by import path.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

NEUTRAL_STRATEGY = "FedAvg"
"""The strategy that neutral valuation uses, and that others reduce to with some arguments."""

Arguments = Mapping[str, Any]
"""A strategy's arguments by name."""

RuleKey = tuple[Any, ...]
"""A value that is equal for strategies that make the same model of every coalition."""


@dataclass(frozen=True)
class NumberRange:
    """The numbers that an argument accepts, with a ``description`` for error messages."""

    number_type: type
    contains: Callable[[float], bool]
    description: str


@dataclass(frozen=True)
class Argument:
    """One argument of a built-in strategy."""

    default: Any
    """The default value, or a function that returns it."""
    accepts: NumberRange | Literal["boolean", "strategies"]
    """A range of numbers, true or false, or a list of other built-in strategies."""
    search: dict[str, Any] | None = None
    """What ``fedsweep tune`` searches by default, written as in a config's ``tune`` section."""


@dataclass(frozen=True)
class BuiltinStrategy:
    """Everything that fedsweep knows about one built-in strategy."""

    rule: str
    """The import path of the aggregation rule, which is passed the arguments by keyword."""
    arguments: dict[str, Argument] = field(default_factory=dict)
    aliases: tuple[str, ...] = ()
    """Other names that a config may use, in lower case."""
    in_paper: bool = False
    """Whether it is one of the eight strategies that the reproduced paper compares."""
    allowed_in_pool: bool = True
    """Whether it may be drawn for a single round, which suits only plain aggregation rules."""
    keeps_lone_model: bool = False
    """Whether it returns a lone client's model unchanged, so that runs can share that training."""
    neutral_arguments: dict[str, Any] | None = None
    """The arguments, if any, with which it is exactly the neutral strategy."""
    rule_key: Callable[[Arguments, int, bool], RuleKey | None] | None = None
    """A function that finds equivalent strategies. See the function ``rule_key``."""
    client_controls: str | None = None
    """The import path of a module that corrects clients' gradients by control variates.

    The module has the functions ``corrections`` and ``new_control``.
    """
    drawn_strategy: Callable[[Arguments, int], str] | None = None
    """If it delegates each round, the delegate's name, from the arguments and the round's draw."""

    @property
    def defaults(self) -> dict[str, Any]:
        """The default value of each of this aggregation strategy's hyperparameters, by name."""
        return {
            name: argument.default() if callable(argument.default) else argument.default
            for name, argument in self.arguments.items()
        }


def paper_strategies() -> list[str]:
    """Return the names of the eight strategies compared in the paper that fedsweep reproduces."""
    return [name for name, entry in STRATEGIES.items() if entry.in_paper]


def draws_other_strategies(name: str) -> bool:
    """Return whether a strategy is a built-in one that draws another at random for each round."""
    return name in STRATEGIES and STRATEGIES[name].drawn_strategy is not None


def reduces_to_neutral(name: str, args: Arguments) -> bool:
    """Return whether the strategy ``name`` is exactly FedAvg when it has the arguments ``args``.

    An example is FedProx with ``proximal_mu`` 0. FedAvg, which is called the neutral strategy,
    itself gives False.
    """
    return name in STRATEGIES and STRATEGIES[name].neutral_arguments == args


def rule_key(name: str, args: Arguments, players: int, equal_steps: bool) -> RuleKey:
    """Return a key that is equal for strategies which aggregate every coalition alike.

    ``name`` and ``args`` are the strategy and its arguments. Coalitions have up to ``players``
    clients. ``equal_steps`` says whether all clients take the same number of local steps.

    A built-in strategy may have its own key function in ``STRATEGIES``, which is passed the last
    three parameters. If it has none, or that returns None, the key is the strategy's name and
    arguments.
    """
    if reduces_to_neutral(name, args):
        return (NEUTRAL_STRATEGY,)
    entry = STRATEGIES.get(name)
    key = entry.rule_key(args, players, equal_steps) if entry and entry.rule_key else None
    return key or (name, *sorted(args.items()))


def _median_key(args: Arguments, players: int, equal_steps: bool) -> RuleKey:
    """Return FedMedian's key: how many values it trims from each end, at each coalition size.

    Strategies with equal keys aggregate alike, so this matches a trimmed mean that trims as many.
    The sizes go from 1 to ``players``. The other parameters are unused.
    """
    return "trimmed", *((size - 1) // 2 for size in range(1, players + 1))


def _trimmed_mean_key(args: Arguments, players: int, equal_steps: bool) -> RuleKey:
    """Return a trimmed mean's key: how many values it trims from each end, by coalition size.

    Strategies with equal keys aggregate alike. ``args["beta"]`` is the fraction trimmed, and the
    sizes go from 1 to ``players``. ``equal_steps`` is unused.
    """
    return "trimmed", *(int(args["beta"] * size) for size in range(1, players + 1))


def _krum_key(args: Arguments, players: int, equal_steps: bool) -> RuleKey:
    """Return Krum's key: how many clients it selects, and how many neighbours it scores each by.

    Strategies with equal keys aggregate alike, so a Krum that selects all ``players`` clients gets
    FedAvg's key. ``args`` are Krum's arguments. ``equal_steps`` is unused.
    """
    selected = args.get("num_nodes_to_select", 1)
    if selected >= players:
        return (NEUTRAL_STRATEGY,)
    return "nearest", selected, max(1, players - args["num_malicious_nodes"] - 2)


def _normalised_mean_key(args: Arguments, players: int, equal_steps: bool) -> RuleKey | None:
    """Return FedAvg's key for FedNova if the two aggregate alike, and otherwise None.

    They do if ``equal_steps`` is true, which means that all clients take the same number of local
    steps. The other parameters are unused.
    """
    return (NEUTRAL_STRATEGY,) if equal_steps else None


def _pool_key(args: Arguments, players: int, equal_steps: bool) -> RuleKey:
    """Return the key of FedRandom, which draws each round's strategy from ``args["pool"]``.

    The key is made of the members' keys, and a pool of one has that member's key. Strategies with
    equal keys aggregate alike. ``args`` are the strategy's arguments, ``players`` is the most
    clients in a coalition, and ``equal_steps`` says whether all clients take the same number of
    local steps.
    """
    keys = []
    for member in args["pool"]:
        member_args = dict(member)
        name = member_args.pop("name")
        keys.append(rule_key(name, member_args, players, equal_steps))
    return keys[0] if len(keys) == 1 else ("pool", *keys)


def _drawn_from_pool(args: Arguments, draw: int) -> str:
    """Return the name of the strategy that FedRandom uses in a round.

    ``args["pool"]`` lists the strategies to draw from. The random integer ``draw``, modulo their
    number, is the index of the chosen one.
    """
    pool = args["pool"]
    return str(pool[draw % len(pool)]["name"])


_POSITIVE = NumberRange(float, lambda x: x > 0, "a number above 0")
_NOT_NEGATIVE = NumberRange(float, lambda x: x >= 0, "a number, at least 0")
_BELOW_ONE = NumberRange(float, lambda x: 0 <= x < 1, "a number from 0 to below 1")
_BELOW_HALF = NumberRange(float, lambda x: 0 <= x < 0.5, "a number from 0 to below 0.5")
_COUNT = NumberRange(int, lambda x: x >= 0 and x % 1 == 0, "a whole number, at least 0")
_POSITIVE_COUNT = NumberRange(int, lambda x: x >= 1 and x % 1 == 0, "a whole number, at least 1")
_ETA_SEARCH = {"loguniform": (1e-3, 0.3)}

STRATEGIES: dict[str, BuiltinStrategy] = {
    "FedAvg": BuiltinStrategy(
        rule="fedsweep.federation.strategies:fed_avg",
        in_paper=True,
        keeps_lone_model=True,
    ),
    "FedAvgM": BuiltinStrategy(
        rule="fedsweep.federation.strategies:fed_avg_m",
        arguments={
            "server_learning_rate": Argument(1.0, _POSITIVE),
            "server_momentum": Argument(0.0, _BELOW_ONE, search={"uniform": (0, 0.9)}),
        },
        in_paper=True,
        neutral_arguments={"server_learning_rate": 1.0, "server_momentum": 0.0},
    ),
    "FedAdagrad": BuiltinStrategy(
        rule="fedsweep.federation.strategies:fed_adagrad",
        arguments={
            "eta": Argument(0.1, _POSITIVE, search=_ETA_SEARCH),
            "tau": Argument(1e-3, _POSITIVE),
        },
        in_paper=True,
    ),
    "FedAdam": BuiltinStrategy(
        rule="fedsweep.federation.strategies:fed_adam",
        arguments={
            "eta": Argument(0.1, _POSITIVE, search=_ETA_SEARCH),
            "beta_1": Argument(0.9, _BELOW_ONE),
            "beta_2": Argument(0.99, _BELOW_ONE),
            "tau": Argument(1e-3, _POSITIVE),
            "bias_correction": Argument(True, "boolean"),
        },
        in_paper=True,
    ),
    "FedYogi": BuiltinStrategy(
        rule="fedsweep.federation.strategies:fed_yogi",
        arguments={
            "eta": Argument(0.01, _POSITIVE, search=_ETA_SEARCH),
            "beta_1": Argument(0.9, _BELOW_ONE),
            "beta_2": Argument(0.99, _BELOW_ONE),
            "tau": Argument(1e-3, _POSITIVE),
        },
        in_paper=True,
    ),
    "FedMedian": BuiltinStrategy(
        rule="fedsweep.federation.strategies:trimmed_mean",
        in_paper=True,
        keeps_lone_model=True,
        rule_key=_median_key,
    ),
    "FedTrimmedAvg": BuiltinStrategy(
        rule="fedsweep.federation.strategies:trimmed_mean",
        arguments={"beta": Argument(0.2, _BELOW_HALF)},
        aliases=("fedtrimavg",),
        in_paper=True,
        keeps_lone_model=True,
        rule_key=_trimmed_mean_key,
    ),
    "Krum": BuiltinStrategy(
        rule="fedsweep.federation.strategies:krum",
        arguments={"num_malicious_nodes": Argument(0, _COUNT)},
        in_paper=True,
        keeps_lone_model=True,
        rule_key=_krum_key,
    ),
    "MultiKrum": BuiltinStrategy(
        rule="fedsweep.federation.strategies:krum",
        arguments={
            "num_malicious_nodes": Argument(0, _COUNT),
            "num_nodes_to_select": Argument(1, _POSITIVE_COUNT),
        },
        keeps_lone_model=True,
        rule_key=_krum_key,
    ),
    "FedProx": BuiltinStrategy(
        rule="fedsweep.federation.strategies:fed_prox",
        arguments={"proximal_mu": Argument(0.0, _NOT_NEGATIVE, search={"loguniform": (1e-3, 1)})},
        allowed_in_pool=False,
        neutral_arguments={"proximal_mu": 0.0},
    ),
    "SCAFFOLD": BuiltinStrategy(
        rule="fedsweep.federation.strategies:scaffold",
        arguments={
            "server_learning_rate": Argument(1.0, _POSITIVE),
            "weighted": Argument(True, "boolean"),
        },
        allowed_in_pool=False,
        client_controls="fedsweep.federation.scaffold",
    ),
    "FedNova": BuiltinStrategy(
        rule="fedsweep.federation.strategies:fed_nova",
        rule_key=_normalised_mean_key,
    ),
    "FedRandom": BuiltinStrategy(
        rule="fedsweep.federation.strategies:fed_random",
        arguments={"pool": Argument(paper_strategies, "strategies")},
        allowed_in_pool=False,
        rule_key=_pool_key,
        drawn_strategy=_drawn_from_pool,
    ),
}
"""The built-in strategies, in the order in which messages list them.

Arguments have the defaults of Flower's Message API, where that has the strategy. A run's id hashes
every argument, so a further argument or another default renames that strategy's runs.
"""
