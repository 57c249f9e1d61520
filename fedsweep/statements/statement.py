"""A statement turns a method's valuation and a budget into amounts of money."""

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
"""The version of the layout of statement.json."""
MONEY_KEYS = ("amount", "budget", "base_fee", "retained")
"""The keys of statement.json that hold sums of money, which are exact to the cent."""
_KEYS_THAT_NEED_A_BUDGET = (
    "amount",
    "amount_interval",
    "sampling_error",
    "low",
    "high",
    "replicate_range",
    "strategy_range",
)


class Fields(Result):
    """A JSON object whose keys are also attributes. As attributes, sums of money are Decimals."""

    def __getattr__(self, key: str) -> Any:
        """Return the value of a key, as a Decimal if it is a sum of money."""
        if key not in self:
            raise AttributeError(key)
        if key in MONEY_KEYS and self[key] is not None:
            return Decimal(f"{self[key]:.2f}")
        return self[key]

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle and copy only the keys and values, as a ``Fields`` object."""
        return Fields, (dict(self),)

    def as_json(self) -> dict[str, Any]:
        """Return a deep copy that is made of plain dicts and lists."""
        return dict(json.loads(json.dumps(self)))


class Statement(Fields):
    """Who is paid what, by any method.

    It has the keys of statement.json, which docs/reference/statements.md lists.
    """

    def __init__(self, evidence: Evidence, terms: Terms) -> None:
        """Compute the parties' shares from measurements, and divide a budget by those shares.

        ``evidence`` holds the measurements, and names the payout method that turns them into
        shares. ``terms`` holds the budget, base fee, currency and period.
        """
        facts = evidence.facts
        period = terms.period or facts.get("summaries_period")
        self.evidence = evidence
        self.terms = terms.model_copy(update={"period": period})
        self.valuation: Valuation = solver_of(facts["method"])(evidence)
        self.examples: dict[str, str] = {}
        """For a note or warning, a version for the terminal that quotes the cells it is about."""
        self.headline = _headline(self.valuation, self.terms)
        """The warnings that come before all else."""
        self.update(json.loads(json.dumps(self._content()), object_hook=Fields))
        if facts["kind"] == "horizontal":  # Its tables refer to the parties by number.
            self["clients"] = [Fields(party) for party in self["parties"].values()]

    def _content(self) -> dict[str, Any]:
        """Return a payout's results as the dict that is saved as statement.json, in that order.

        It has the versions of the format and of fedsweep, the payout method's settings and
        measurements, "budget", "base_fee", "currency", "period", "retained" (money that nobody
        gets), "parties" (each one's share, amount and other figures, by name), "notes" and
        "warnings".
        """
        facts = self.evidence.facts
        valuation = self.valuation
        terms = self.terms
        money_figures, retained = _divide_budget(valuation, terms)
        figures = {**valuation.party_figures, **money_figures}
        parties = {}
        for index, (name, party_facts) in enumerate(facts["parties"].items()):
            party_figures = {key: _json_row(rows, index) for key, rows in figures.items()}
            parties[name] = {"name": name, **party_facts, **party_figures}
        notes = [*facts["notes"], *valuation.notes]
        warnings = [*self.headline, *facts["warnings"], *valuation.warnings]
        return {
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
            "notes": list(dict.fromkeys(notes)),
            "warnings": list(dict.fromkeys(warnings)),
        }

    @property
    def shown_columns(self) -> list[StatementColumn]:
        """The columns of the table of payouts for which at least one party has a figure."""
        parties = self["parties"].values()
        return [
            column
            for column in self.valuation.explanation.columns
            if any(party[column.key] is not None for party in parties)
        ]

    @property
    def further_warnings(self) -> list[str]:
        """The payout's warnings, without those that are already shown at the top of its report."""
        return [warning for warning in self["warnings"] if warning not in self.headline]

    def sum_text(self, amount: Decimal) -> str:
        """Return a sum of money as text, with the currency if there is one: "EUR 1,000.00"."""
        return f"{self['currency'] or ''} {amount:,}".strip()

    @property
    def terms_text(self) -> list[str]:
        """Sentences that state the payout's period, currency and base fee, where those were given.

        An example is ["The period is 2026 Q4.", "Amounts are in EUR."]. The base fee is what each
        party gets for taking part, before the rest of the budget is divided.
        """
        sentences = []
        if self["period"]:
            sentences.append(f"The period is {self['period']}.")
        if self["currency"]:
            sentences.append(f"Amounts are in {self['currency']}.")
        fee = self.terms.base_fee
        if fee:
            rest = self.terms.left_to_divide(len(self["parties"])) or Decimal("0.00")
            sentences.append(
                f"Each amount includes a base fee of {self.sum_text(fee)}, and the shares divide "
                f"the other {self.sum_text(rest)}."
            )
        return sentences

    def table(self) -> DisplayTable:
        """Return the table of who is paid what, formatted as text for display.

        It has a row for each party, one for any money that nobody gets, and one for the total. The
        columns are the name, the share, the amount of money, and the payout method's other figures.
        """
        explanation = self.valuation.explanation
        columns = self.shown_columns
        rows: list[Mapping[str, Any]] = list(self["parties"].values())
        retained_share = 1 - sum(party["share"] for party in rows)
        if retained_share > 1e-9:
            rows.append(
                {"name": explanation.retained, "share": retained_share, "amount": self["retained"]}
            )
        rows.append({"name": "Total", "share": 1.0, "amount": self["budget"]})
        cells = []
        for row in rows:
            figures = [self._cell_text(row.get(column.key), column) for column in columns]
            cells.append([row["name"], *figures])
        header = [explanation.party, *(column.heading for column in columns)]
        return DisplayTable([header], cells, breaks=[len(self["parties"])])

    def _cell_text(self, value: Any, column: StatementColumn) -> str:
        """Format one ``value`` for the table of payouts, by the format of its ``column``.

        That is a format string, or "score" for a score in the payout's metric. None becomes "", and
        a list [low, high] becomes "low to high".
        """
        if value is None:
            return ""
        if column.format == "score":
            return score_text(self["metric"], value)
        if isinstance(value, list):
            return " to ".join(column.format.format(end) for end in value)
        return column.format.format(value)

    def _repr_html_(self) -> str:
        """Return the table of who is paid what, with warnings and notes, as HTML for a notebook."""
        from fedsweep.pages.notebook import as_html

        warnings = [f"Warning: {warning}" for warning in self["warnings"]]
        return as_html(self.table(), [*warnings, *self["notes"]])


def _headline(valuation: Valuation, terms: Terms) -> list[str]:
    """Return the warnings to show at the top of a payout report.

    If the ``valuation`` withholds payment, the only warning says so and why. It mentions any base
    fee in ``terms``, which is paid anyway.
    """
    reason = valuation.withheld_because
    if not reason:
        return list(valuation.headline)
    if terms.base_fee:
        outcome = "Nobody is paid beyond the base fee, and the rest of the budget is retained"
    else:
        outcome = "Nobody is paid, and the whole budget is retained"
    return [f"{outcome}: {reason}."]


def amounts(terms: Terms, weights: Sequence[float], unclaimed: float) -> list[float]:
    """Return each party's amount to the cent, followed by the amount that is retained.

    Each party gets the base fee. The rest of the budget is divided in proportion to the parties'
    ``weights`` and to ``unclaimed``, which is the weight of the part that no party gets.
    """
    rest = terms.left_to_divide(len(weights)) or Decimal(0)
    *parts, retained = apportion(rest, [*weights, unclaimed])
    paid = [float(part + (terms.base_fee or 0)) for part in parts]
    return [*paid, float(retained)]


def _divide_budget(valuation: Valuation, terms: Terms) -> tuple[dict[str, Any], float | None]:
    """Divide a budget, and return a dict of the parties' figures and the money that nobody gets.

    ``valuation`` has the parties' values, and ``terms`` the budget and base fee. The keys are
    "share" and "amount", their 95% intervals "share_interval" and "amount_interval", and
    "sampling_error" (the amount's standard error from sampling coalitions). "low" and "high" are
    the least and most that any one run would pay, and "replicate_range" and "strategy_range" are
    such pairs over replicates and over aggregation strategies.

    Each figure is an array with a row for each party, or None if it is unknown. Without a budget,
    all sums of money are None.
    """
    budget = terms.left_to_divide(len(valuation.values))
    fee = float(terms.base_fee or 0)
    figures = {"share": valuation.values / valuation.total, "share_interval": valuation.intervals}
    if budget is None:
        return figures | dict.fromkeys(_KEYS_THAT_NEED_A_BUDGET), None

    *paid, retained = amounts(terms, list(valuation.values), valuation.unclaimed)
    run_shares = valuation.alternatives.get("run")
    run_range = _amount_range(terms, [valuation.values, *run_shares]) if run_shares else None
    figures |= {
        "amount": np.array(paid),
        "amount_interval": _as_money(valuation.intervals, budget, fee),
        "sampling_error": _as_money(valuation.stderr, budget, fee=0),
        "low": None if run_range is None else run_range[:, 0],
        "high": None if run_range is None else run_range[:, 1],
        "replicate_range": _amount_range(terms, valuation.alternatives.get("replicate", ())),
        "strategy_range": _amount_range(terms, valuation.alternatives.get("strategy", ())),
    }
    return figures, retained


def _as_money(shares: np.ndarray | None, budget: Decimal, fee: float) -> np.ndarray | None:
    """Return ``shares`` of the budget plus the fee, rounded to the cent, or None for None."""
    if shares is None:
        return None
    return (shares * float(budget) + fee).round(2)


def _amount_range(terms: Terms, alternatives: Sequence[np.ndarray]) -> np.ndarray | None:
    """Return the least and the most money that each party would get, as (parties, 2).

    Each of the ``alternatives`` is one way to divide the budget, with a share for each party.
    ``terms`` has the budget and the base fee that every party gets. With fewer than two
    alternatives there is no range, and the result is None.
    """
    payouts = []
    for shares in alternatives:
        unclaimed = 0 if shares.any() else 1
        payouts.append(amounts(terms, list(shares), unclaimed)[:-1])
    if len(payouts) < 2:
        return None
    return np.stack([np.min(payouts, axis=0), np.max(payouts, axis=0)], axis=1)


def _json_row(rows: np.ndarray | None, party: int) -> Any:
    """Return a party's row of an array as a number or a list, or None if it is absent or NaN."""
    if rows is None or np.isnan(rows[party]).any():
        return None
    return rows[party].tolist()
