"""The options of ``fedsweep value``, and the dataset of named clients that they describe."""

import os
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, ConfigDict, model_validator

from fedsweep.clients.config import ARRAY_KEYS, by_stem
from fedsweep.errors import InputError
from fedsweep.metrics import check_positive, metric_name
from fedsweep.statements.terms import Terms
from fedsweep.tables.selection import Classes
from fedsweep.tables.spelling import in_natural_order
from fedsweep.yamlfile import Names, listed, option

DATASET, MAX_REPLICATES = "partners", 10_000


class ValueOptions(Terms):
    model_config = ConfigDict(coerce_numbers_to_str=True)

    label: str | None = option(None, "COL", "The column to predict, in tables.")
    method: Literal["rows", "retrain"] | None = option(
        None,
        "rows|retrain",
        "Pay for what rows add, or train a federation for each group. Default: rows.",
    )
    time: str | None = option(None, "COL", "The time to the event that the label marks.")
    pooled: bool = option(False, None, "Let differences between the partners count too.")
    by: str | None = option(None, "COL", "In one file, the column that names the partners.")
    test: str | None = option(
        None, "FILE", "A test set to judge by. Default: the partners' own rows."
    )
    positive: Classes | None = option(None, "VALUES", "Classes to set against the rest.")
    ignore: Names | None = option(None, "COLS", "Columns not to learn from.", True)
    image_size: int | None = option(None, "N", "Scale image files to this side.")
    metric: Annotated[str, BeforeValidator(metric_name)] | None = option(
        None, "M", "Any but r2 selects retraining, whose default is auc, balanced_accuracy or r2."
    )
    within: float = option(
        0.01, "F", "In retraining, the most luck in any share, as a 95% half-width.", gt=0, le=0.5
    )
    seed: int = option(0, "N", "Decides the replicates.", ge=0, lt=2**63 // MAX_REPLICATES)
    max_replicates: int | None = option(
        None, "N", "Give up after so many. Default: 8 to 500, by the work.", ge=2, le=MAX_REPLICATES
    )

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        check_positive(self.metric, self.positive)
        if self.method == "rows" and self.metric not in (None, "r2"):
            raise InputError(f"rows are valued by R², so {self.metric} needs --method retrain")
        if self.time and (self.retrains or self.metric):
            raise InputError("a time to an event is valued by rows, with no --metric")
        return self

    @property
    def retrains(self) -> bool:
        return self.method == "retrain" or self.metric not in (None, "r2")

    def dataset(self, files: Any, table: Mapping[str, Any]) -> dict[str, Any]:
        """A config's dataset. The partners are sorted, so that the files' order decides nothing."""
        keys = self.model_dump(
            include={"test", "label", "positive", "ignore", "image_size"}, exclude_none=True
        )
        keys |= {"table": dict(table)} if table else {}
        if self.label is None and (self.ignore or table.keys() - ARRAY_KEYS):
            raise InputError("name the column to predict with --label COL")
        paths = list(files.values() if isinstance(files, Mapping) else listed(files))
        if self.by is not None:
            if len(paths) != 1:
                raise InputError(f"--by takes one file that holds every partner, not {len(paths)}")
            return keys | {"path": os.fspath(paths[0]), "clients": {"by": self.by}}
        if len(paths) < 2:
            raise InputError(
                "give two or more files, one for each partner; or one file, and with --by COL the "
                "column that names the partners"
            )
        named = (
            {str(k): v for k, v in files.items()} if isinstance(files, Mapping) else by_stem(paths)
        )
        return keys | {
            "clients": {n: os.fspath(named[n]) for n in sorted(named, key=in_natural_order)}
        }
