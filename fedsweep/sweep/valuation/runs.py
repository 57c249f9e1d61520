"""What valuing by rounds and by retraining share: both pool several runs on the same clients."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from operator import itemgetter
from typing import Any

import numpy as np
import polars as pl

from fedsweep.errors import counted
from fedsweep.games.game import Game
from fedsweep.games.shares import to_shares
from fedsweep.metrics import explained
from fedsweep.results.axes import described
from fedsweep.statements.evidence import Evidence
from fedsweep.statements.valuation import Explanation, StatementColumn, Valuation
from fedsweep.sweep.valuation.conventions import Conventions
from fedsweep.sweep.valuation.values import round_values, round_weights, totals

Run = Mapping[str, Any]
"""An entry of a statement's ``runs`` or ``other_runs``."""

MASKS = "A coalition is a bit mask: the first client in the table is bit 0, the next bit 1."
OVER_STRATEGIES = StatementColumn(
    "strategy_range",
    "Over strategies",
    "{:,.2f}",
    "the least and most that one strategy would pay, on the chosen replicates",
)


class Runs:
    """The paying runs of some evidence, each solved for its clients' totals."""

    def __init__(self, evidence: Evidence) -> None:
        self.facts, self.games = evidence.facts, list(evidence.games.values())
        self.conventions = conventions_of(evidence)
        self.names = list(self.facts["parties"])
        self.totals = np.array([totals(games, self.conventions) for games in self.games])
        self.first_rules = evidence.first_rules
        self.paying: list[dict[str, Any]] = [
            {**run, "totals": own.tolist()}
            for run, own in zip(self.facts["runs"], self.totals, strict=True)
        ]

    @property
    def paid_by(self) -> str:
        """The end of the sentence "A client is paid by"."""
        if self.conventions.concept == "shapley":
            return "what it adds, on average, to the others"
        return f"the rule {self.conventions.concept}"

    @property
    def scope(self) -> str:
        """Sentences on how many runs there are, and on what the metric is."""
        mean = f" The figures are the mean of {counted(len(self.paying), 'run')}."
        return mean * (len(self.paying) > 1) + explained(self.conventions.utility)

    def explanation(
        self,
        what: str,
        pooled: str,
        why: list[str],
        columns: list[StatementColumn],
        steps: list[str],
    ) -> Explanation:
        """``what`` was valued, and the runs' ``pooled`` shares or game decide the amounts."""
        facts, runs = self.facts, self.paying
        federation = described({a: v for a, v in facts["federation"].items() if v != "retrain"})
        by = f"the mean {pooled} of {len(runs)} runs" if runs[1:] else f"run {runs[0]['run_id']}"
        strategies = ", ".join(sorted({run["strategy"] for run in runs}))
        conventions = ", ".join(f"{key} {value}" for key, value in facts["conventions"].items())
        named = "rows" in facts["parties"][self.names[0]]
        size = ("rows", "Rows") if named else ("size", "Examples")
        return Explanation(
            subject=facts["sweep"],
            summary=[
                f"{what} of {federation}, by {by} ({strategies}).",
                f"Conventions: {conventions}.",
            ],
            why=why,
            columns=[StatementColumn(*size, "{:,}"), *columns],
            conventions=self.conventions.meanings(facts["lower_is_better"], pooled == "game"),
            steps=steps,
            csv_keys=("name", size[0], "share"),
            party="Client",
        )

    def completed(self, valuation: Valuation, pool: Callable[[list[Run]], np.ndarray]) -> Valuation:
        """The valuation with each run's figures, and ranges. ``pool`` gives some runs' shares."""
        runs = [run | {"shares": run_shares(run).tolist()} for run in self.paying]
        every = [*runs, *self.facts.get("other_runs", ())]

        def over(varied: Callable[[Run], Any], held: Callable[[Run], Any]) -> list[np.ndarray]:
            groups: dict[Any, list[Run]] = {}
            chosen = set(map(held, runs))
            for run in (run for run in every if held(run) in chosen):
                groups.setdefault(varied(run), []).append(run)
            return list(map(pool, groups.values()))

        strategy, replicate = itemgetter("strategy"), itemgetter("seed", "replicate")
        longest = max(sum(game.rounds for game in games) for games in self.games)
        weights = round_weights(longest, self.conventions.weights).tolist()
        once = "There are no replicates, so how far chance moves these amounts is unknown."
        return replace(
            valuation,
            alternatives={
                "run": [pool([run]) for run in every],
                "replicate": over(replicate, strategy),
                "strategy": over(strategy, replicate),
            },
            figures={**valuation.figures, "round_weights": weights, "runs": runs},
            notes=[*valuation.notes, *[once] * (len(set(map(replicate, every))) < 2)],
            tables=self._tables(runs),
        )

    def _tables(self, runs: Sequence[Run]) -> dict[str, pl.DataFrame]:
        rows = [
            {key: run[key] for key in ("run_id", "strategy", "replicate", "file", "seed")}
            | {"total": run["totals"][client], "share": run["shares"][client]}
            | {"client": client, "name": name}
            for run in runs
            for client, name in enumerate(self.names)
        ]
        tables = {"runs": pl.DataFrame(rows)}
        if self.conventions.solver.by_round:
            tables["values"] = pl.concat(
                values_table(run["run_id"], self.names, games, self.conventions)
                for run, games in zip(runs, self.games, strict=True)
            ).with_columns(pl.col("round") + self.facts["rounds"][0] - 1)
        return tables


def conventions_of(evidence: Evidence) -> Conventions:
    """The concept is set after parsing, which would import one that a statement names."""
    given = evidence.facts["conventions"]
    parsed = Conventions.parse(given | {"concept": None})
    return replace(parsed, concept=given["concept"], rule=evidence.rule)


def run_shares(run: Run) -> np.ndarray:
    """All zero for a run that made no gain."""
    among = np.array(run.get("took_part", True))
    return to_shares(np.array(run["totals"]), "clip", among) * run.get("gained", True)


def values_table(
    run_id: str, names: Sequence[str], games: Sequence[Game], conventions: Conventions
) -> pl.DataFrame:
    """A run's value and its standard error, for each round and client."""
    values, stderr = round_values(games, conventions)
    methods = [game.method for game in games for _ in range(game.rounds)]
    number, client = np.divmod(np.arange(values.size), len(names))
    return pl.DataFrame({"run_id": run_id, "round": number + 1, "client": client}).with_columns(
        value=values.ravel(),
        stderr=stderr.ravel(),
        method=pl.Series(methods, dtype=pl.String).gather(number),
        name=pl.Series(names, dtype=pl.String).gather(client),
    )
