"""The statement: a method's valuation turned into amounts of money."""

import json
from collections.abc import Mapping, Sequence
from decimal import Decimal
from typing import Any

import numpy as np

from fedsweep import __version__
from fedsweep.games.money import apportion
from fedsweep.kinds import solver_of
from fedsweep.metrics import score_text
from fedsweep.pages.result import Result
from fedsweep.pages.tabular import DisplayTable
from fedsweep.statements.evidence import Evidence
from fedsweep.statements.terms import Terms
from fedsweep.statements.valuation import StatementColumn, Valuation

FORMAT = 3
MONEY = ("amount", "budget", "base_fee", "retained")


class Fields(Result):
    """A JSON object whose keys are also attributes. As attributes, sums of money are Decimals."""

    def __getattr__(self, key: str) -> Any:
        if key not in self:
            raise AttributeError(key)
        return Decimal(f"{self[key]:.2f}") if key in MONEY and self[key] is not None else self[key]

    def __reduce__(self) -> tuple[Any, ...]:
        return Fields, (dict(self),)

    def as_json(self) -> dict[str, Any]:
        """A copy made of plain dicts and lists."""
        return dict(json.loads(json.dumps(self)))


class Statement(Fields):
    """Who is paid what, by any method. It has the keys of statement.json; see docs/payouts.md."""

    def __init__(self, evidence: Evidence, terms: Terms) -> None:
        facts = evidence.facts
        terms = terms.model_copy(update={"period": terms.period or facts.get("summaries_period")})
        self.evidence, self.terms = evidence, terms
        valuation: Valuation = solver_of(facts["method"])(evidence)
        self.valuation = valuation
        self.examples: dict[str, str] = {}
        """Notes and warnings as the terminal shows them, with the cells that they are about."""
        self.headline = list(valuation.headline)
        """The warnings that come before all else."""
        if reason := valuation.withheld_because:
            beyond = (" beyond the base fee", "rest of the") if terms.base_fee else ("", "whole")
            self.headline = [
                "Nobody is paid{}, and the {} budget is retained".format(*beyond) + f": {reason}."
            ]
        money, retained = _money(valuation, terms)
        figures = {**valuation.party_figures, **money}
        parties = {
            name: {"name": name, **known}
            | {key: _row(rows, party) for key, rows in figures.items()}
            for party, (name, known) in enumerate(facts["parties"].items())
        }
        content = {
            "format": FORMAT,
            "fedsweep": __version__,
            **facts,
            **valuation.figures,
            "budget": terms.budget and float(terms.budget),
            "base_fee": terms.base_fee and float(terms.base_fee),
            "currency": terms.currency,
            "period": terms.period,
            "retained": retained,
            "parties": parties,
            "notes": list(dict.fromkeys([*facts["notes"], *valuation.notes])),
            "warnings": list(
                dict.fromkeys([*self.headline, *facts["warnings"], *valuation.warnings])
            ),
        }
        self.update(json.loads(json.dumps(content), object_hook=Fields))
        if facts["kind"] == "horizontal":  # Its tables refer to the parties by number.
            self["clients"] = [Fields(party) for party in self["parties"].values()]

    @property
    def shown_columns(self) -> list[StatementColumn]:
        parties, columns = self["parties"].values(), self.valuation.explanation.columns
        return [column for column in columns if any(p[column.key] is not None for p in parties)]

    @property
    def further_warnings(self) -> list[str]:
        """Those that are not in the headline."""
        return [warning for warning in self["warnings"] if warning not in self.headline]

    def sum_text(self, amount: Decimal) -> str:
        return f"{self['currency'] or ''} {amount:,}".strip()

    @property
    def terms_text(self) -> list[str]:
        """Sentences on the period, the currency and the base fee, where there are any."""
        lines = [f"The period is {self['period']}."] * bool(self["period"])
        lines += [f"Amounts are in {self['currency']}."] * bool(self["currency"])
        if fee := self.terms.base_fee:
            left = self.terms.left_to_divide(len(self["parties"])) or Decimal("0.00")
            lines.append(
                f"Each amount includes a base fee of {self.sum_text(fee)}, and the shares divide "
                f"the other {self.sum_text(left)}."
            )
        return lines

    def table(self) -> DisplayTable:
        """A row for each party, then any money that is retained, and the total."""
        words, columns = self.valuation.explanation, self.shown_columns
        rows: list[Mapping[str, Any]] = list(self["parties"].values())
        if (kept := 1 - sum(party["share"] for party in rows)) > 1e-9:
            rows.append({"name": words.retained, "share": kept, "amount": self["retained"]})
        rows.append({"name": "Total", "share": 1.0, "amount": self["budget"]})
        cells = [[row["name"], *(self._cell(row.get(c.key), c) for c in columns)] for row in rows]
        header = [words.party, *(column.heading for column in columns)]
        return DisplayTable([header], cells, breaks=[len(self["parties"])])

    def _cell(self, value: Any, column: StatementColumn) -> str:
        if value is None:
            return ""
        if column.format == "score":
            return score_text(self["metric"], value)
        return " to ".join(map(column.format.format, value if isinstance(value, list) else [value]))

    def _repr_html_(self) -> str:
        from fedsweep.pages.notebook import as_html

        return as_html(self.table(), [*(f"Warning: {w}" for w in self["warnings"]), *self["notes"]])


def amounts(terms: Terms, weights: Sequence[float], unclaimed: float) -> list[float]:
    """Each party's base fee and part of the rest; and last, the amount that is retained."""
    *paid, retained = apportion(
        terms.left_to_divide(len(weights)) or Decimal(0), [*weights, unclaimed]
    )
    return [*(float(part + (terms.base_fee or 0)) for part in paid), float(retained)]


def _money(valuation: Valuation, terms: Terms) -> tuple[dict[str, Any], float | None]:
    """The parties' shares, amounts and ranges by key, and the amount that is retained."""
    budget, fee = terms.left_to_divide(len(valuation.values)), float(terms.base_fee or 0)
    figures = {"share": valuation.values / valuation.total, "share_interval": valuation.intervals}
    if budget is None:
        keys = "amount amount_interval sampling_error low high replicate_range strategy_range"
        return figures | dict.fromkeys(keys.split()), None

    def scaled(shares: np.ndarray | None, more: float) -> np.ndarray | None:
        return None if shares is None else (shares * float(budget) + more).round(2)

    def range_of(alternatives: Sequence[np.ndarray]) -> np.ndarray | None:
        each = [amounts(terms, list(shares), not shares.any())[:-1] for shares in alternatives]
        return np.stack([np.min(each, 0), np.max(each, 0)], axis=1) if len(each) > 1 else None

    *paid, retained = amounts(terms, list(valuation.values), valuation.unclaimed)
    runs = valuation.alternatives.get("run")
    extremes = range_of([valuation.values, *runs]) if runs else None
    figures |= {
        "amount": np.array(paid),
        "amount_interval": scaled(valuation.intervals, fee),
        "sampling_error": scaled(valuation.stderr, 0),
        "low": None if extremes is None else extremes[:, 0],
        "high": None if extremes is None else extremes[:, 1],
        "replicate_range": range_of(valuation.alternatives.get("replicate", ())),
        "strategy_range": range_of(valuation.alternatives.get("strategy", ())),
    }
    return figures, retained


def _row(rows: np.ndarray | None, party: int) -> Any:
    return None if rows is None or np.isnan(rows[party]).any() else rows[party].tolist()
