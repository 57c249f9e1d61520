"""Divides a budget among a federation's clients, and saves a statement."""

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
from fedsweep.sweep.valuation.stored import gather_evidence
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

    A statement is the document that gives each party's share and payment. ``currency`` and
    ``period`` are labels for it.

    ``folder`` holds the results of a sweep, of a recorded Flower app or of ``value``. Where it
    holds several federations, choose one by ``dataset``, ``alpha``, ``seed``, ``local_epochs``,
    ``split``, ``scenario`` and ``valuation``, or with ``where`` by any varied setting, as in
    ``{"training.lr": 0.01}``. ``strategy``, ``replicate`` and a ``run``'s id narrow the choice.

    Amounts follow the chosen runs' mean shares, or if they were retrained, their coalitions' mean
    scores. ``rounds`` is the first and last round to pay for, which are weighted as if they were
    the whole run. ``halting_round``, ``utility``, ``empty``, ``weights`` and ``concept`` say how
    scores become shares, as in ``report``. Each client first gets any ``base_fee``. A folder of
    ``value`` pays as its last valuation did.

    The statement gets a folder of its own in ``out``, which defaults to ``folder/payouts``.
    """
    given_terms = {
        "budget": as_budget(budget),
        "base_fee": base_fee,
        "currency": currency,
        "period": period,
    }
    terms = validated(Terms, given_terms, "payout")
    record = Record(folder)
    given = {key: value for key, value in options.items() if value is not None}
    asks_for_runs = given or where or run or rounds or halting_round
    values_by_rows = None if asks_for_runs else read_values(record.folder)
    if values_by_rows:
        statement = Statement(Evidence(values_by_rows, {}), terms)
        return _save_statement(statement, record.destination("payouts", out))

    record = Record.open(folder)
    if record.kind != "horizontal":
        raise InputError(
            f"{folder} holds a {record.kind} study, which has no clients to pay; "
            "`fedsweep vertical` pays the parties of a vertical federation"
        )
    payouts = record.destination("payouts", out)
    selection, conventions = _split_options(given, where or {}, run)
    evidence = gather_evidence(record, selection, conventions, rounds, halting_round)
    return _save_statement(Statement(evidence, terms), payouts)


def _split_options(
    options: Mapping[str, Any], where: Mapping[str, Any], run: str | None
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Split ``payout``'s options into two dicts: which runs to pay by, and how to value clients.

    The first has the ``options`` that name a run's setting, such as ``dataset``, with the further
    settings in ``where`` and any ``run`` id. The second has the other options. A setting in both
    ``options`` and ``where`` raises ``InputError``.
    """
    selection = {axis.name: options[axis.name] for axis in AXES if axis.name in options}
    conventions = {key: value for key, value in options.items() if key not in selection}
    chosen_twice = selection.keys() & where.keys()
    if chosen_twice:
        raise InputError(f"{min(chosen_twice)} is chosen twice, by its own option and by --where")
    selection.update(where)
    if run is not None:
        selection["run_id"] = run
    return selection, conventions


def _save_statement(statement: Statement, payouts: Path) -> Payout:
    """Save a statement in a folder of its own under ``payouts``. Return it with its page's path.

    A statement is the document that gives each party's share and payment. The path of its HTML page
    is added under the key "statement".
    """
    statement["statement"] = str(save(statement, payouts) / "statement.html")
    return cast(Payout, statement)
