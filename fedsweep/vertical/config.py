"""Defines the settings of a vertical payout, and reads them from a config file or options."""

from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field, model_validator

from fedsweep.errors import InputError
from fedsweep.games.division import rule_name
from fedsweep.metrics import check_positive, metric_name
from fedsweep.statements.terms import Terms
from fedsweep.tables.joins import Join
from fedsweep.tables.options import TableFormat, TableUse
from fedsweep.tables.selection import Classes
from fedsweep.yamlfile import Names, Section, option, read_yaml, validated

MAX_PARTIES = 100
MAX_RETRAINED_PARTIES = 12


Metric = Annotated[str, BeforeValidator(metric_name)]


class Method(Section):
    """The settings for training and testing the models that measure what each party adds."""

    repeats: int = option(20, "N", "Train/test splits to average over.", ge=1, le=1000)
    test_size: float = option(0.3, "F", "The share of rows to test on.", gt=0, lt=1)
    c: float = option(1.0, "C", "The inverse strength of the L2 penalty.", ge=1e-4, le=100)
    retrain: bool = option(False, None, "Also give Shapley values from training every coalition.")

    def check_parties(self, count: int) -> None:
        """Refuse to retrain every coalition if ``count`` passive parties are too many for that."""
        if self.retrain and count > MAX_RETRAINED_PARTIES:
            raise InputError(
                f"retraining every coalition of {count} parties takes 2^{count} trainings a "
                f"split; the limit is {MAX_RETRAINED_PARTIES} parties"
            )


class LabelledReading(TableUse):
    """The settings for reading a table with a label: its format, rows and positive class."""

    positive: Classes = option(
        (), "VALUES", "The positive class. Default: 1, yes or true, else the rarer."
    )
    format: TableFormat = TableFormat()
    """How the file is written."""


class PartyConfig(Section):
    """One passive party's columns, and how to read its file if it has one of its own."""

    model_config = ConfigDict(coerce_numbers_to_str=True)

    columns: Names = ("*",)
    """The party's columns."""
    file: Path | None = None
    """The party's own table, joined on the id. Without one, its columns are in the main table."""
    id: Names | None = None
    """The id's name in the party's table. Default: as in the main one."""
    categorical: Names = ()
    """Columns whose numbers are codes for categories."""
    keep_columns: Names = ()
    """Columns to use as they are, although they fail a data check."""
    format: TableFormat | None = None
    """How the party's file is written. Default: as the main one."""

    @model_validator(mode="before")
    @classmethod
    def _expand_bare_columns(cls, given: Any) -> Any:
        """Accept bare column names as short for ``{columns: ...}``."""
        return given if isinstance(given, dict) else {"columns": given}


class PayoutConfig(Terms, LabelledReading, Method):
    """All settings of ``fedsweep vertical``: the data, who holds which columns, and how to pay."""

    file: Path
    """The table with the label."""
    label: str = option(..., "COL", "The column to predict, by classification or regression.")
    active: Names | None = option(None, "COLS", "The label holder's own columns.", True)
    parties: dict[str, PartyConfig] = Field(min_length=1, max_length=MAX_PARTIES)
    """The passive parties by name, each a list of columns or a section."""
    id: Names | None = None
    """The column, or columns, on which the files are joined."""
    join: Join | None = option(
        None,
        "HOW",
        "How to match rows across files: exact, ignore-zeros, ignore-case, ignore-both or "
        "row-order.",
    )
    min_matched: float = option(
        0.5, "F", "The least share of the labelled rows that a join must keep.", ge=0, le=1
    )
    metric: Metric | None = option(
        None,
        "M",
        "The score to pay on, such as f1. Default: auc for classification, r2 for regression.",
    )
    rule: Annotated[str, AfterValidator(rule_name)] = option(
        "talmud", "R", "The bankruptcy rule, which can be any of `fedsweep divide`."
    )
    seed: int = option(0, "N", "The random seed of the train/test splits.")

    @model_validator(mode="after")
    def _check_parties_and_join(self) -> "PayoutConfig":
        """Refuse settings that contradict each other, or that do not say how to join the files."""
        self.check_parties(len(self.parties))
        check_positive(self.metric, self.positive)
        if self.id and self.join == "row-order":
            raise InputError("a join is on `id` or by row order, not both")
        for name, party in self.parties.items():
            if party.file and not self.id and self.join != "row-order":
                raise InputError(
                    f"party {name!r} has its own file, so `id` must name the columns to join on; "
                    "if every file has the same rows in the same order, pass --join row-order"
                )
            if not party.file and (party.id or party.format):
                raise InputError(f"party {name!r} has an id or a format but no file")
            if party.id and len(party.id) != len(self.id or ()):
                raise InputError(f"party {name!r} must have as many `id` columns as the main file")
            if not party.file and self.active is None:
                raise InputError("name the active party's own columns with --active ('' for none)")
        return self


def payout_config(file: str | Path, settings: dict[str, Any]) -> PayoutConfig:
    """Return the validated config for ``file``, which is a YAML config or a table.

    ``settings`` override a YAML config's keys, and are the whole config for a table. Those that are
    None count as not given.
    """
    path = Path(file)
    settings = {key: value for key, value in settings.items() if value is not None}
    if path.suffix.lower() not in (".yaml", ".yml"):
        if not settings.get("label"):
            raise InputError("a table needs --label COL")
        if not settings.get("parties"):
            raise InputError("a table needs --party NAME=COLS")
        return validated(PayoutConfig, {"file": path, **settings}, path)

    content = read_yaml(path)
    if "datasets" in content:
        raise InputError(f"{path} describes a sweep; start it with `fedsweep run`")
    if isinstance(content.get("format"), dict) and isinstance(settings.get("format"), dict):
        settings["format"] = content["format"] | settings["format"]
    config = validated(PayoutConfig, content | settings, path)
    return _resolve_paths(config, path.parent)


def _resolve_paths(config: PayoutConfig, folder: Path) -> PayoutConfig:
    """Return a copy of the config in which relative paths start at ``folder``."""
    parties = {}
    for name, party in config.parties.items():
        party_file = folder / party.file.expanduser() if party.file else None
        parties[name] = party.model_copy(update={"file": party_file})
    main_file = folder / config.file.expanduser()
    return config.model_copy(update={"file": main_file, "parties": parties})
