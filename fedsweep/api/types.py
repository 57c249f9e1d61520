"""What the public functions take and return. Every result is a plain dict."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NotRequired, TypedDict

Config = str | Path | Mapping[str, Any]
"""A YAML file, or its content. A mapping's relative paths start at the current folder."""


class GameOptions(TypedDict, total=False):
    utility: str | None
    empty: str | None
    weights: str | None
    negatives: str | None
    concept: str | None


class ReportOptions(GameOptions, total=False):
    halting_round: int | None


class PayoutOptions(GameOptions, total=False):
    dataset: str | None
    alpha: float | None
    seed: int | None
    local_epochs: int | None
    split: str | None
    scenario: str | None
    valuation: str | None
    strategy: str | None
    replicate: int | None


class Plan(TypedDict):
    name: str
    runs: int
    shards: int
    rounds: NotRequired[int]
    utilities: NotRequired[int]
    examples_trained: NotRequired[int]
    examples_scored: NotRequired[int]
    trainings: NotRequired[int]


class NodeKind(TypedDict):
    kind: str
    count: int
    slots: int
    node_seconds: float


class Check(TypedDict):
    name: str
    runs: int
    shards: int
    seconds: float
    parts: dict[str, float]
    datasets: dict[str, dict[str, Any]]
    nodes: list[NodeKind]


class RunCounts(TypedDict):
    total: int
    done: int
    failed: int
    pending: int


class Failure(TypedDict):
    shard: str
    error: str
    runs: list[str]


class Status(TypedDict):
    name: str
    folder: str
    runs: RunCounts
    diverged: int
    superseded: int
    failures: list[Failure]
    damaged: list[str]


class Report(TypedDict):
    report: str
    summary: str


class RunResult(Status):
    report: NotRequired[str]
    summary: NotRequired[str]


class TuneResult(TypedDict):
    winners: dict[str, dict[str, Any]]
    config: str
    summary: str
    folder: str
    failed: int


class ClientPayout(TypedDict):
    client: int
    name: str
    size: int
    share: float
    amount: float
    low: float
    high: float
    replicate_range: list[float] | None
    strategy_range: list[float] | None
    sampling_error: float | None


class Payout(TypedDict):
    fedsweep: str
    sweep: str
    federation: dict[str, Any]
    budget: float
    rounds: list[int]
    round_weights: list[float]
    conventions: dict[str, str]
    clients: list[ClientPayout]
    runs: list[dict[str, Any]]
    notes: list[str]
    statement: str
