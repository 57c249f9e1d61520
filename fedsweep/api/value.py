"""Values real partners' data, from their files or from their summaries."""

import os
from collections.abc import Mapping, Sequence
from decimal import Decimal
from pathlib import Path
from typing import Any, Unpack, cast

from threadpoolctl import threadpool_limits

from fedsweep.api.types import TableKeys, Value
from fedsweep.errors import InputError
from fedsweep.partners.options import DATASET, ValueOptions
from fedsweep.partners.reading import evidence_from_files, evidence_from_summaries, find_summaries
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
    """Value each partner's data by what it adds to a model of all their data, and save the result.

    ``files`` has a table, array, image folder or summary (a file of sums that ``summary`` made) for
    each partner, named by its stem or its key in a mapping. It can also be one file, whose column
    ``by`` names the partners. ``label`` is the column to predict, and ``budget`` is any money to
    divide.

    By default, each partner's rows are valued in a ridge model. With ``method="retrain"``, a
    federation is trained for each coalition of partners instead, and scored on ``metric``. That is
    repeated until run-to-run variation moves no share by more than ``within``.

    Results are kept in ``out``, by default ``sweeps/value``. Further keywords say how tables are
    read. Returns a dict, as ``payout`` does, whose ``clients`` lists each partner's ``share`` and
    ``amount``. Its ``statement`` is the folder of the saved document that reports them.
    """
    # This must come first, while the parameters are the only local variables.
    given = {name: item for name, item in locals().items() if name in ValueOptions.model_fields}
    if test:
        given["test"] = os.fspath(test)
    options = validated(ValueOptions, given, "value")
    reading: dict[str, Any] = {name: item for name, item in table.items() if item is not None}
    record, payouts = _open_output_folder("sweeps/value" if out is None else out)

    summaries = find_summaries(files)
    # The matrices are small, and on a busy machine BLAS threads only wait for each other.
    with threadpool_limits(1, "blas"):
        if summaries:
            statement = Statement(evidence_from_summaries(summaries, options, reading), options)
        elif options.retrains:
            from fedsweep.partners.retraining.replicates import value_partners

            statement = value_partners(options, options.dataset(files, reading), record, address)
        else:
            evidence = evidence_from_files(options.dataset(files, reading), options)
            statement = Statement(evidence, options)
    write_values(record.folder, None if options.retrains else statement.evidence.facts)
    statement.update(statement=str(save(statement, payouts)), folder=str(record.folder))
    return cast(Value, statement)


def _open_output_folder(out: str | Path) -> tuple[Record, Path]:
    """Return the folder ``out`` as a ``Record`` of results, and its subfolder for saved payouts.

    ``InputError`` is raised if the folder is not writable, or holds results that are not from
    ``value``.
    """
    record = Record(out)
    record.check_usable("horizontal")
    if record.exists():
        if DATASET not in record.manifest.get("config", {}).get("datasets", ()):
            raise InputError(f"{record.folder} holds other results; choose another --out")
        payouts = record.destination("payouts", None)
    else:
        payouts = record.folder / "payouts"
    read_values(record.folder)  # This refuses a file of the user's where the values would go.
    return record, payouts
