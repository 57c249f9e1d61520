"""Valuing real partners from their files."""

import os
from collections.abc import Mapping, Sequence
from decimal import Decimal
from pathlib import Path
from typing import Unpack, cast

from fedsweep.api.types import TableKeys, Value
from fedsweep.errors import InputError
from fedsweep.payouts.page import save
from fedsweep.results.record import Record
from fedsweep.studies.partners.options import ValueOptions
from fedsweep.studies.partners.valuing import DATASET, value_partners
from fedsweep.yamlfile import validated


def value(
    files: str | Path | Sequence[str | Path] | Mapping[str, str | Path],
    label: str | None = None,
    *,
    by: str | None = None,
    test: str | Path | None = None,
    positive: str | int | Sequence[str | int] | None = None,
    ignore: str | Sequence[str] | None = None,
    metric: str | None = None,
    budget: str | float | Decimal | None = None,
    within: float = 0.01,
    seed: int = 0,
    max_replicates: int | None = None,
    image_size: int | None = None,
    out: str | Path | None = None,
    address: str | None = None,
    **table: Unpack[TableKeys],
) -> Value:
    """What each partner's data is worth, by training a federation for each group of them.

    ``files`` has one for each partner, named by its stem or its key; or one whose column ``by``
    names them. Replicates are added until no share's luck exceeds ``within``. They are kept in
    ``out``, by default ``sweeps/value``, so calling again resumes. Further keywords say how tables
    are read. Returns what ``payout`` does, with the saved ``statement``'s folder.
    """
    given = {key: value for key, value in locals().items() if key in ValueOptions.model_fields}
    options = validated(ValueOptions, given | {"test": test and os.fspath(test)}, "value")
    dataset = options.dataset(files, {key: v for key, v in table.items() if v is not None})
    record = Record("sweeps/value" if out is None else out)
    record.check_usable("horizontal")
    if record.exists() and DATASET not in record.manifest.get("config", {}).get("datasets", ()):
        raise InputError(f"{record.folder} holds other results; choose another --out")
    payouts = record.destination("payouts", None) if record.exists() else record.folder / "payouts"
    statement = value_partners(options, dataset, record, address)
    statement.update(statement=str(save(statement, payouts)), folder=str(record.folder))
    return cast(Value, statement)
