"""This module pools several runs on the same clients, for valuing by rounds or by retraining.

A client's total in a run is its value summed over the run's rounds, with the rounds' weights.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from operator import itemgetter
from typing import Any

import numpy as np
import polars as pl

from fedsweep.errors import counted
from fedsweep.games.game import Game
from fedsweep.games.shares import to_shares
from fedsweep.metrics import metric_definition
from fedsweep.results.axes import describe_axes
from fedsweep.statements.evidence import Evidence
from fedsweep.statements.valuation import Explanation, StatementColumn, Valuation
from fedsweep.sweep.valuation.conventions import Conventions
from fedsweep.sweep.valuation.values import round_values, round_weights, totals

Run = Mapping[str, Any]
"""An entry of a statement's ``runs`` or ``other_runs``."""

BIT_MASK_NOTE = "A coalition is a bit mask: the first client in the table is bit 0, the next bit 1."
OVER_STRATEGIES = StatementColumn(
    "strategy_range",
    "Over strategies",
    "{:,.2f}",
    "the least and most that one strategy would pay, on the chosen replicates",
)
RANDOM_LABELS = (
    "The labels of {name!r} look random: a model of everyone's rows predicts the others' labels, "
    "and not these. So it gets nothing."
)
_NO_REPLICATES = "There are no replicates, so how far chance moves these amounts is unknown."


class SolvedRuns:
    """The runs that decide a payout, each solved for its clients' total values.

    Attributes:
        games: Each run's games.
        names: The clients' names.
        totals: Each client's weighted sum of values over the rounds (runs × clients).
        paying: Each run's entry in statement.json, with its totals.
    """

    def __init__(self, evidence: Evidence) -> None:
        """Compute each client's total value in every run, as a weighted sum over the rounds.

        The evidence is all that a payout is computed from: the scores of each run's coalitions, and
        facts about the clients and the runs. It also names the metric, the weights and the solution
        concept to use.
        """
        self.facts = evidence.facts
        self.games = list(evidence.games.values())
        self.conventions = conventions_of(evidence)
        self.names = list(self.facts["parties"])
        self.totals = np.array([totals(games, self.conventions) for games in self.games])
        self.first_rules = evidence.first_rules
        self.paying: list[dict[str, Any]] = [
            {**run, "totals": run_totals.tolist()}
            for run, run_totals in zip(self.facts["runs"], self.totals, strict=True)
        ]

    @property
    def paid_by(self) -> str:
        """The valuation rule in words, to complete the sentence "A client is paid by".

        It is "what it adds, on average, to the others" for the Shapley value, and otherwise a
        phrase such as "the rule banzhaf".
        """
        if self.conventions.concept == "shapley":
            return "what it adds, on average, to the others"
        return f"the rule {self.conventions.concept}"

    @property
    def scope(self) -> str:
        """Text for a payout's explanation, on how many runs are averaged and on the metric.

        Each sentence starts with a space, so that the text can be appended to a paragraph.
        """
        text = ""
        if len(self.paying) > 1:
            text = f" The figures are the mean of {counted(len(self.paying), 'run')}."
        return text + metric_definition(self.conventions.utility)

    def explanation(
        self,
        subject: str,
        averaged: str,
        why: list[str],
        columns: list[StatementColumn],
        steps: list[str],
    ) -> Explanation:
        """Return the text and the table's columns for a statement that pays by these runs.

        Args:
            subject: What was valued, such as "Rounds 1 to 10" or "Retraining".
            averaged: What is averaged over the runs: "shares", or "game" for retraining.
            why: The paragraphs that say how the shares came about.
            columns: The table's columns, which follow the client's name and size.
            steps: How to compute the shares by hand.
        """
        facts = self.facts
        runs = self.paying
        settings = {
            axis: value for axis, value in facts["federation"].items() if value != "retrain"
        }
        if len(runs) > 1:
            source = f"the mean {averaged} of {len(runs)} runs"
        else:
            source = f"run {runs[0]['run_id']}"
        strategies = ", ".join(sorted({run["strategy"] for run in runs}))
        conventions = ", ".join(f"{key} = {value}" for key, value in facts["conventions"].items())
        if "rows" in facts["parties"][self.names[0]]:
            size_column = StatementColumn("rows", "Rows", "{:,}")
        else:
            size_column = StatementColumn("size", "Examples", "{:,}")
        return Explanation(
            subject=facts["sweep"],
            summary=[
                f"{subject} of {describe_axes(settings)}, by {source} ({strategies}).",
                f"Conventions: {conventions}.",
            ],
            why=why,
            columns=[size_column, *columns],
            conventions=self.conventions.meanings(
                facts["lower_is_better"], retrained=averaged == "game"
            ),
            steps=steps,
            csv_keys=("name", size_column.key, "share"),
            party="Client",
        )

    def with_run_figures(
        self, valuation: Valuation, pool: Callable[[list[Run]], np.ndarray]
    ) -> Valuation:
        """Return the valuation with each run's figures and tables, and with alternative shares.

        The alternatives are the shares that each single run, replicate and strategy would give.
        ``pool`` returns the shares that a list of runs gives together.

        ``valuation`` holds a payout's shares and their explanation. The figures are each run's
        total values and shares, and the rounds' weights.
        """
        runs = [run | {"shares": run_shares(run).tolist()} for run in self.paying]
        all_runs = [*runs, *self.facts.get("other_runs", ())]
        strategy_of = itemgetter("strategy")
        replicate_of = itemgetter("seed", "replicate")
        by_replicate = _group_comparable(all_runs, runs, varied=replicate_of, fixed=strategy_of)
        by_strategy = _group_comparable(all_runs, runs, varied=strategy_of, fixed=replicate_of)
        round_count = max(sum(game.rounds for game in games) for games in self.games)
        weights = round_weights(round_count, self.conventions.weights).tolist()
        notes = list(valuation.notes)
        if len({replicate_of(run) for run in all_runs}) < 2:
            notes.append(_NO_REPLICATES)
        return replace(
            valuation,
            alternatives={
                "run": [pool([run]) for run in all_runs],
                "replicate": [pool(group) for group in by_replicate],
                "strategy": [pool(group) for group in by_strategy],
            },
            figures={**valuation.figures, "round_weights": weights, "runs": runs},
            notes=notes,
            tables=self._tables(runs),
        )

    def _tables(self, runs: Sequence[Run]) -> dict[str, pl.DataFrame]:
        """Return the tables that are saved with a payout, under the keys "runs" and "values".

        Each of ``runs`` is a dict of a run's labels, with its clients' "totals" (values summed over
        the rounds) and "shares". The table "runs" has a row with those for each run and client.
        "values" has each client's value in each round, and is left out if the solution concept
        gives none by round.
        """
        rows = []
        for run in runs:
            labels = {key: run[key] for key in ("run_id", "strategy", "replicate", "file", "seed")}
            if "overlap" in run:
                labels["overlap"] = run["overlap"]
            for client, name in enumerate(self.names):
                figures = {"total": run["totals"][client], "share": run["shares"][client]}
                rows.append({**labels, **figures, "client": client, "name": name})
        tables = {"runs": pl.DataFrame(rows, infer_schema_length=None)}
        if self.conventions.solver.by_round:
            solved = zip(runs, self.games, strict=True)
            values = values_table(
                [(run["run_id"], self.names, games) for run, games in solved], self.conventions
            )
            first_round = self.facts["rounds"][0]
            tables["values"] = values.with_columns(pl.col("round") + first_round - 1)
        return tables


def _group_comparable(
    runs: Sequence[Run],
    paying: Sequence[Run],
    varied: Callable[[Run], Any],
    fixed: Callable[[Run], Any],
) -> list[list[Run]]:
    """Group runs by ``varied(run)``, leaving out those that cannot be compared with ``paying``.

    ``paying`` has the runs that decide the payout. A run is kept only if ``fixed(run)`` equals that
    of one of them. For example, runs are grouped by strategy, on the paying runs' seeds only.
    """
    allowed = {fixed(run) for run in paying}
    groups: dict[Any, list[Run]] = {}
    for run in runs:
        if fixed(run) in allowed:
            groups.setdefault(varied(run), []).append(run)
    return list(groups.values())


def conventions_of(evidence: Evidence) -> Conventions:
    """Return the conventions that some evidence names, without importing any code.

    The conventions are the choices that turn coalitions' scores into shares, such as the metric,
    the rounds' weights and the solution concept. The evidence is all that a payout is computed
    from: the scores of each run's coalitions, and facts about the clients and the runs.
    """
    stated = evidence.facts["conventions"]
    # The concept is set after parsing, which would import one that a statement names.
    parsed = Conventions.parse(stated | {"concept": None})
    return replace(parsed, concept=stated.get("concept", parsed.concept), rule=evidence.rule)


def run_shares(run: Run) -> np.ndarray:
    """Return the clients' shares by one run's totals, or all zeros if the run made no gain.

    ``run["totals"]`` has each client's value summed over the rounds, and a negative one counts as
    zero. So does that of a client whose labels look random. A run made no gain if its model did not
    improve.
    """
    is_paid = ~np.array(run.get("like_noise", False))
    took_part = np.array(run.get("took_part", True)) & is_paid
    return to_shares(np.array(run["totals"]) * is_paid, "clip", took_part) * run.get("gained", True)


def values_table(
    runs: Iterable[tuple[str, Sequence[str], Sequence[Game]]], conventions: Conventions
) -> pl.DataFrame:
    """Return a table of each client's contribution, such as its Shapley value, in each round.

    Each of the ``runs`` is an id, the clients' names and the games, which hold the scores of
    coalitions. ``conventions`` names the metric and the solution concept. The columns are
    ``run_id``, ``round`` (from 1), ``client``, ``value``, its standard error ``stderr``, ``method``
    ("exact", or how coalitions were sampled) and ``name``.
    """
    # Text is slow to repeat, so its columns are first built as positions in one list of texts.
    texts: list[str] = []
    parts = []
    for run_id, names, games in runs:
        values, stderr = round_values(games, conventions)
        round_index, client = np.divmod(np.arange(values.size), len(names))
        game_of_round = np.repeat(np.arange(len(games)), [game.rounds for game in games])
        part = {
            "run_id": np.full(values.size, len(texts)),
            "round": round_index + 1,
            "client": client,
            "value": values.ravel(),
            "stderr": stderr.ravel(),
            "method": len(texts) + 1 + len(names) + game_of_round[round_index],
            "name": len(texts) + 1 + client,
        }
        parts.append(part)
        texts += [run_id, *names, *(game.method for game in games)]
    columns = {key: np.concatenate([part[key] for part in parts]) for key in parts[0]}
    text_series = pl.Series(texts, dtype=pl.String)
    as_text = {key: text_series.gather(columns[key]) for key in ("run_id", "method", "name")}
    return pl.DataFrame(columns | as_text)
