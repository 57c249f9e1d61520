"""Valuing real partners, from their files or their summaries."""

import os
from collections.abc import Mapping, Sequence
from decimal import Decimal
from pathlib import Path
from typing import Any, Unpack, cast

from fedsweep.api.types import TableKeys, Value
from fedsweep.errors import InputError
from fedsweep.partners.options import DATASET, ValueOptions
from fedsweep.partners.reading import from_files, from_summaries, summaries_among
from fedsweep.partners.stored_values import read_values, write_values
from fedsweep.results.record import Record
from fedsweep.statements.page import save
from fedsweep.statements.statement import Statement
from fedsweep.yamlfile import validated


def value(
    files: str | Path | Sequence[str | Path] | Mapping[str, str | Path],
    label: str | None = None,
    *,
    method: str | None = None,
    by: str | None = None,
    test: str | Path | None = None,
    time: str | None = None,
    pooled: bool = False,
    positive: str | int | Sequence[str | int] | None = None,
    ignore: str | Sequence[str] | None = None,
    metric: str | None = None,
    budget: str | float | Decimal | None = None,
    base_fee: str | float | Decimal | None = None,
    currency: str | None = None,
    period: str | None = None,
    within: float = 0.01,
    seed: int = 0,
    max_replicates: int | None = None,
    image_size: int | None = None,
    out: str | Path | None = None,
    address: str | None = None,
    **table: Unpack[TableKeys],
) -> Value:
    """What each partner's data is worth, by what its rows add to a model of them all.

    ``files`` has a table, array, image folder or summary for each partner, named by its stem or its
    key; or one whose column ``by`` names them. With ``method="retrain"``, or a ``metric`` other
    than R², a federation is trained for each group of partners instead, until no share's luck
    exceeds ``within``. Results are kept in ``out``, by default ``sweeps/value``. Further keywords
    say how tables are read. Returns what ``payout`` does, with the saved ``statement``'s folder.
    """
    given = {key: value for key, value in locals().items() if key in ValueOptions.model_fields}
    options = validated(ValueOptions, given | {"test": test and os.fspath(test)}, "value")
    reading: dict[str, Any] = {key: v for key, v in table.items() if v is not None}
    record = Record("sweeps/value" if out is None else out)
    record.check_usable("horizontal")
    if record.exists() and DATASET not in record.manifest.get("config", {}).get("datasets", ()):
        raise InputError(f"{record.folder} holds other results; choose another --out")
    payouts = record.destination("payouts", None) if record.exists() else record.folder / "payouts"
    read_values(record.folder)  # It refuses a file of the user's by that name.
    if summaries := summaries_among(files):
        statement = Statement(from_summaries(summaries, options, reading), options)
    elif options.retrains:
        from fedsweep.partners.retraining.replicates import value_partners

        statement = value_partners(options, options.dataset(files, reading), record, address)
    else:
        statement = Statement(from_files(options.dataset(files, reading), options), options)
    write_values(record.folder, None if options.retrains else statement.evidence.facts)
    statement.update(statement=str(save(statement, payouts)), folder=str(record.folder))
    return cast(Value, statement)
