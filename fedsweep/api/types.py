"""Declares what the public functions take and return. Every result is a dict."""

from collections.abc import Callable, Mapping, Sequence
from decimal import Decimal
from pathlib import Path
from typing import Any, NotRequired, TypedDict

Config = str | Path | Mapping[str, Any]
"""A YAML file, or its content. A mapping's relative paths start at the current folder."""

ConceptChoice = str | Callable[[Any], Any]
"""A solution concept: a built-in one's name, a "module:function", or a function."""


class GameOptions(TypedDict, total=False):
    """The keywords that say how coalitions' stored scores become clients' values."""

    utility: str | None
    empty: str | None
    weights: str | None
    negatives: str | None


class ReportOptions(GameOptions, total=False):
    """The keywords of ``report``, ``figures`` and ``export``; see docs/reference/report.md."""

    concept: ConceptChoice | Sequence[ConceptChoice] | None
    estimator_budget: int | Sequence[int] | None
    halting_round: int | None
    round_scale: str | None
    where: Mapping[str, Any] | None


class PayoutOptions(GameOptions, total=False):
    """The keywords of ``payout`` that choose which runs to pay by, and how to value clients."""

    concept: ConceptChoice | None
    dataset: str | None
    alpha: float | None
    seed: int | None
    local_epochs: int | None
    split: str | None
    scenario: str | None
    valuation: str | None
    strategy: str | None
    replicate: int | None


class ReadingKeys(TypedDict, total=False):
    """The keywords that say how to read a table. docs/reference/tables.md describes them."""

    categorical: str | Sequence[str] | None
    group: str | Sequence[str] | None
    keep_columns: str | Sequence[str] | None
    keep_duplicates: bool | None
    detection_limits: bool | None
    keep_spelling: bool | None
    delimiter: str | None
    decimal: str | None
    date_order: str | None
    sheet: str | None
    header: bool | None
    skip_rows: int | None
    encoding: str | None
    missing: str | Sequence[str] | None


class TableKeys(ReadingKeys, total=False):
    """The keywords of ``value`` for reading tables, with the fraction of rows to test on."""

    test_share: float | None


class VerticalSettings(TypedDict, total=False):
    """The keywords of ``vertical_payout``, which are also the keys of its YAML config."""

    label: str | None
    active: str | Sequence[str] | None
    parties: Mapping[str, Any] | None
    id: str | Sequence[str] | None
    join: str | None
    min_matched: float | None
    group: str | Sequence[str] | None
    budget: str | float | Decimal | None
    base_fee: str | float | Decimal | None
    currency: str | None
    period: str | None
    metric: str | None
    rule: str | None
    seed: int | None
    repeats: int | None
    test_size: float | None
    c: float | None
    retrain: bool | None
    positive: str | int | Sequence[str | int] | None
    categorical: str | Sequence[str] | None
    keep_columns: str | Sequence[str] | None
    keep_duplicates: bool | None
    format: Any


class Plan(TypedDict):
    """The result of ``plan``: counts of a sweep's work, and cautions on what it cannot show."""

    name: str
    runs: int
    shards: int
    rounds: NotRequired[int]
    utilities: NotRequired[int]
    examples_trained: NotRequired[int]
    examples_scored: NotRequired[int]
    trainings: NotRequired[int]
    saved_model_bytes: NotRequired[int]
    cautions: list[str]


class NodeKind(TypedDict):
    """One kind of node in a cluster, as ``check`` timed it.

    There are ``count`` such nodes, and each runs ``slots`` shards at once. ``node_seconds`` is how
    long one of them would take to train the whole sweep.
    """

    kind: str
    count: int
    slots: int
    node_seconds: float


class Check(TypedDict):
    """The result of ``check``: a sweep's estimated ``seconds``, in all and split into ``parts``."""

    name: str
    runs: int
    shards: int
    seconds: float
    parts: dict[str, float]
    memory_bytes: int | None
    datasets: dict[str, dict[str, Any]]
    nodes: list[NodeKind]
    cautions: list[str]


class RunCounts(TypedDict):
    """How many of a sweep's runs are in each state. Diverged runs count as ``done``."""

    total: int
    done: int
    failed: int
    pending: int


class Failure(TypedDict):
    """An error in one shard, with the ids and readable titles of the runs that it stopped."""

    shard: str
    error: str
    runs: list[str]
    titles: list[str]


class Recorded(TypedDict):
    """The progress of one recorded Flower run. ``ended`` is None where Flower does not tell."""

    run_id: str
    strategy: str
    replicate: int
    rounds: int
    ended: bool | None


class Status(TypedDict):
    """The result of ``status``: how far a sweep has come, and what has failed.

    ``superseded`` counts stored runs whose settings are no longer in the config. ``damaged`` names
    result files that fail their checksum.
    """

    name: str
    folder: str
    runs: RunCounts
    diverged: int
    superseded: int
    failures: list[Failure]
    damaged: list[str]
    recordings: NotRequired[list[Recorded]]


class Report(TypedDict):
    """The result of ``report``: the path of the HTML page, and a few lines of results to print."""

    report: str
    summary: str


class RunResult(Status):
    """The result of ``run`` and ``rerun``: the status, with any report's path and summary."""

    report: NotRequired[str]
    summary: NotRequired[str]


class TuneResult(TypedDict):
    """The result of ``tune``: each strategy's best settings, and a ``config`` file with them."""

    winners: dict[str, dict[str, Any]]
    config: str
    summary: str
    folder: str
    failed: int


class ClientPayout(TypedDict):
    """One client's share and amount in a statement, with their uncertainty.

    The optional keys depend on the method. docs/reference/statements.md and
    docs/reference/partners.md describe them.
    """

    client: int
    name: str
    size: int
    share: float
    share_interval: list[float] | None
    amount: float
    amount_interval: list[float] | None
    low: float
    high: float
    replicate_range: list[float] | None
    strategy_range: list[float] | None
    sampling_error: float | None
    rows: NotRequired[int]
    alone: NotRequired[float | None]
    without: NotRequired[float | None]
    luck: NotRequired[float | None]
    share_as_two: NotRequired[float | None]
    value: NotRequired[float]
    shapley: NotRequired[float | None]
    cases: NotRequired[int | None]
    missing: NotRequired[float | None]
    worth_per_row: NotRequired[float | None]
    share_by_rows: NotRequired[float]
    share_by_shapley: NotRequired[float | None]
    slope: NotRequired[float]
    slope_stderr: NotRequired[float]
    information: NotRequired[float]
    unusual_columns: NotRequired[list[str]]


class Payout(TypedDict):
    """The result of ``payout``: a statement of each client's share and amount, and their basis.

    Without a budget, which ``value`` allows, all money is None.
    """

    format: int
    rules: int
    kind: str
    method: str
    fedsweep: str
    sweep: str
    federation: dict[str, Any]
    origin: str
    budget: float
    base_fee: float | None
    currency: str | None
    period: str | None
    retained: float
    rounds: list[int]
    round_weights: list[float]
    metric: str
    conventions: dict[str, str]
    parties: dict[str, ClientPayout]
    clients: list[ClientPayout]
    lower_is_better: bool
    chance: float | None
    test_share: float | None
    scores: NotRequired[dict[str, float]]
    gain_interval: NotRequired[list[float]]
    p_value: NotRequired[float]
    summaries: NotRequired[dict[str, str] | None]
    summaries_period: NotRequired[str | None]
    privacy: NotRequired[dict[str, float] | None]
    runs: list[dict[str, Any]]
    other_runs: list[dict[str, Any]]
    notes: list[str]
    warnings: list[str]
    id: str
    issued: str
    statement: str


class Value(Payout):
    """The result of ``value``: a statement, and the ``folder`` that keeps the results.

    After retraining, ``settled`` says whether the ``replicates`` brought every share's run-to-run
    variation down to the target.
    """

    replicates: int
    settled: bool
    folder: str


class Drafted(TypedDict):
    """The result of ``dictionary``: the path of the drafted file, and the columns that it lists."""

    dictionary: str
    columns: list[str]
    person: list[str]
    """The columns that identify people. There are none if each row is another person."""
    notes: list[str]


class Summarised(TypedDict):
    """The result of ``summary``: the paths of the summary and its sheet, and what they cover.

    Its counts are exact, so unlike the summary itself it must stay with the partner.
    """

    summary: str
    sheet: str
    rows: int
    people: int
    privacy: dict[str, float] | None
    """The summary's ``epsilon`` and ``delta``, or None for exact sums."""
    epsilon_spent: float | None
    """The total of the ledger's summaries under this name, or None if any holds exact sums."""
    reused: bool
    """Whether the ledger already had this summary, so that no more privacy was spent."""
    uncertainty: float
    """Roughly how far the noise may move the partner's share, as a fraction of that share."""
    notes: list[str]


class Verified(TypedDict):
    """What ``verify`` found in one statement. It holds if there are no ``differences``."""

    folder: str
    id: str | None
    """The hash of its content. It is None if the statement does not hold, or is too old for one."""
    differences: list[str]
    notes: list[str]


class Verification(TypedDict):
    """The result of ``verify``: whether every statement holds, and the findings for each."""

    holds: bool
    statements: list[Verified]
