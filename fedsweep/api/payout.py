"""Paying a federation's clients."""

from collections.abc import Mapping
from decimal import Decimal
from pathlib import Path
from typing import Any, Unpack, cast

from fedsweep.api.types import Payout, PayoutOptions
from fedsweep.errors import InputError
from fedsweep.games.money import as_budget
from fedsweep.partners.stored_values import read_values
from fedsweep.results.axes import AXES
from fedsweep.results.record import Record
from fedsweep.statements.evidence import Evidence
from fedsweep.statements.page import save
from fedsweep.statements.statement import Statement
from fedsweep.statements.terms import Terms
from fedsweep.sweep.valuation.stored import gather
from fedsweep.yamlfile import validated


def payout(
    folder: str | Path,
    budget: str | float | Decimal,
    *,
    base_fee: str | float | Decimal | None = None,
    currency: str | None = None,
    period: str | None = None,
    halting_round: int | None = None,
    rounds: tuple[int, int] | None = None,
    run: str | None = None,
    where: Mapping[str, Any] | None = None,
    out: str | Path | None = None,
    **options: Unpack[PayoutOptions],
) -> Payout:
    """Divide a budget among one federation's clients, save a statement, and return it.

    Where the folder holds several federations, choose one by ``dataset``, ``alpha``, ``seed``,
    ``local_epochs``, ``split``, ``scenario`` and ``valuation``, and ``where`` by any axis, as in
    ``{"training.lr": 0.01}``. ``strategy``, ``replicate`` and a ``run``'s id narrow the choice.
    Amounts follow the chosen runs' mean shares, or if they were retrained their mean game.
    ``rounds`` is a period, both ends included, weighted as if it were the whole run. ``utility``,
    ``empty``, ``weights`` and ``concept`` are as in ``report``.
    Each client first gets any ``base_fee``. A folder of ``value`` pays as its last valuation did.
    The statement gets a folder of its own in ``out``, which defaults to ``folder/payouts``.
    """
    terms = {
        "budget": as_budget(budget),
        "base_fee": base_fee,
        "currency": currency,
        "period": period,
    }
    agreed, record = validated(Terms, terms, "payout"), Record(folder)
    given = {key: value for key, value in options.items() if value is not None}
    by_runs = given or where or run or rounds or halting_round
    if not by_runs and (values := read_values(record.folder)):
        return _saved(Statement(Evidence(values, {}), agreed), record.destination("payouts", out))
    if (record := Record.open(folder)).kind != "horizontal":
        raise InputError(
            f"{folder} holds a {record.kind} study, which has no clients to pay; "
            "`fedsweep vertical` pays the parties of a vertical federation"
        )
    payouts = record.destination("payouts", out)
    chosen = {axis.name: given.pop(axis.name) for axis in AXES if axis.name in given}
    for axis in chosen.keys() & (where or {}).keys():
        raise InputError(f"{axis} is chosen twice, by its own option and by --where")
    chosen |= dict(where or {}) | ({} if run is None else {"run_id": run})
    return _saved(Statement(gather(record, chosen, given, rounds, halting_round), agreed), payouts)


def _saved(statement: Statement, payouts: Path) -> Payout:
    statement["statement"] = str(save(statement, payouts) / "statement.html")
    return cast(Payout, statement)
