"""Defines the options of ``fedsweep value``, and the dataset of named clients that they give."""

import os
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, ConfigDict, model_validator

from fedsweep.clients.config import ARRAY_KEYS, name_clients_after_files
from fedsweep.errors import InputError
from fedsweep.metrics import check_positive, metric_name
from fedsweep.statements.terms import Terms
from fedsweep.tables.selection import Classes
from fedsweep.tables.spelling import in_natural_order
from fedsweep.yamlfile import Names, as_list, option

DATASET = "partners"
"""The name of the one dataset in the sweep that retraining runs."""
MAX_REPLICATES = 10_000


class ValueOptions(Terms):
    """The options of ``fedsweep value``: what to predict, how to value partners, and the budget."""

    model_config = ConfigDict(coerce_numbers_to_str=True)

    label: str | None = option(None, "COL", "The column to predict, in tables.")
    method: Literal["rows", "retrain"] | None = option(
        None,
        "rows|retrain",
        "Pay for what rows add, or train a federation for each coalition. Default: rows.",
    )
    time: str | None = option(None, "COL", "The time to the event that the label marks.")
    pooled: bool = option(False, None, "Let differences between the partners count too.")
    by: str | None = option(None, "COL", "In one file, the column that names the partners.")
    test: str | None = option(
        None, "FILE", "A test set to score models on. Default: the partners' own rows."
    )
    positive: Classes | None = option(None, "VALUES", "Classes to set against the rest.")
    ignore: Names | None = option(None, "COLS", "Columns not to learn from.", True)
    image_size: int | None = option(None, "N", "Scale image files to N × N pixels.")
    metric: Annotated[str, BeforeValidator(metric_name)] | None = option(
        None,
        "M",
        "The score that retraining pays on. Default: auc, balanced_accuracy or r2.",
    )
    within: float = option(
        0.01,
        "F",
        "Retraining repeats until run-to-run variation moves no share by more than this, with 95% "
        "confidence.",
        gt=0,
        le=0.5,
    )
    seed: int = option(
        0, "N", "The random seed of retraining's replicates.", ge=0, lt=2**63 // MAX_REPLICATES
    )
    max_replicates: int | None = option(
        None,
        "N",
        "Stop retraining after this many replicates. Default: 8 to 500, by the work in each.",
        ge=2,
        le=MAX_REPLICATES,
    )

    @model_validator(mode="after")
    def _check_method_and_metric(self) -> Self:
        """Refuse a metric or a method that cannot be used with the other options."""
        check_positive(self.metric, self.positive)
        if not self.retrains and self.metric not in (None, "r2"):
            raise InputError(f"rows are valued by R², so {self.metric} needs --method retrain")
        if self.time and (self.retrains or self.metric):
            raise InputError("a time to an event is valued by rows, with no --metric")
        return self

    @property
    def retrains(self) -> bool:
        """Whether partners are valued by training a federation for each coalition of them."""
        return self.method == "retrain"

    def dataset(self, files: Any, table: Mapping[str, Any]) -> dict[str, Any]:
        """Return the entry under a config's ``datasets`` that makes each partner a named client.

        ``files`` is a path, a list of paths, or a mapping from partners' names to paths. ``table``
        holds the options for reading tables.

        The result holds the reading options that were given, and for example ``{"clients": {"oslo":
        "oslo.csv", "bern": "bern.csv"}}``. If one file holds every partner, it has ``{"path": FILE,
        "clients": {"by": COLUMN}}`` instead.
        """
        settings = self.model_dump(
            include={"test", "label", "positive", "ignore", "image_size"}, exclude_none=True
        )
        if table:
            settings["table"] = dict(table)
        if self.label is None and (self.ignore or table.keys() - ARRAY_KEYS):
            raise InputError("name the column to predict with --label COL")

        paths = list_files(files)
        if self.by is not None:
            if len(paths) != 1:
                raise InputError(f"--by takes one file that holds every partner, not {len(paths)}")
            return settings | {"path": os.fspath(paths[0]), "clients": {"by": self.by}}
        if len(paths) < 2:
            raise InputError(
                "give two or more files, one for each partner; or one file, and with --by COL the "
                "column that names the partners"
            )
        if isinstance(files, Mapping):
            path_by_name = {str(name): path for name, path in files.items()}
        else:
            path_by_name = name_clients_after_files(paths)
        # The partners are sorted, so that the files' order decides nothing.
        names = sorted(path_by_name, key=in_natural_order)
        return settings | {"clients": {name: os.fspath(path_by_name[name]) for name in names}}


def list_files(files: Any) -> list[Any]:
    """Return a list of paths, given one path, several, or a mapping from names to paths."""
    return list(files.values() if isinstance(files, Mapping) else as_list(files))
