"""The settings of a vertical payout, from a config file, from options, or from both."""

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
    """How estate and claims are measured."""

    repeats: int = option(20, "N", "Train/test splits to average over.", ge=1, le=1000)
    test_size: float = option(0.3, "F", "The share of rows to test on.", gt=0, lt=1)
    c: float = option(1.0, "C", "The inverse strength of the L2 penalty.", ge=1e-4, le=100)
    retrain: bool = option(False, None, "Also give Shapley values from training every coalition.")

    def check_parties(self, count: int) -> None:
        if self.retrain and count > MAX_RETRAINED_PARTIES:
            raise InputError(
                f"retraining every coalition of {count} parties takes 2^{count} trainings a "
                f"split; the limit is {MAX_RETRAINED_PARTIES} parties"
            )


class LabelledReading(TableUse):
    """How a labelled table is read."""

    positive: Classes = option(
        (), "VALUES", "The positive class. Default: 1, yes or true, else the rarer."
    )
    format: TableFormat = TableFormat()


class PartyConfig(Section):
    model_config = ConfigDict(coerce_numbers_to_str=True)

    columns: Names = ("*",)
    file: Path | None = None
    """Its own table, joined on the id column. Without one its columns are in the main table."""
    id: Names | None = None
    categorical: Names = ()
    keep_columns: Names = ()
    format: TableFormat | None = None

    @model_validator(mode="before")
    @classmethod
    def _just_columns(cls, given: Any) -> Any:
        return given if isinstance(given, dict) else {"columns": given}


class PayoutConfig(Terms, LabelledReading, Method):
    file: Path
    """The table with the label."""
    label: str = option(..., "COL", "The column to predict: classes or amounts.")
    active: Names | None = option(None, "COLS", "The label holder's own columns.", True)
    parties: dict[str, PartyConfig] = Field(min_length=1, max_length=MAX_PARTIES)
    id: Names | None = None
    join: Join | None = option(
        None, "HOW", "exact, ignore-zeros, ignore-case, ignore-both or row-order."
    )
    min_matched: float = option(
        0.5, "F", "The least share of the labelled rows that a join must keep.", ge=0, le=1
    )
    metric: Metric | None = option(
        None, "M", "Such as f1. Default: auc for classes, r2 for amounts."
    )
    rule: Annotated[str, AfterValidator(rule_name)] = option(
        "talmud", "R", "Any rule of `fedsweep divide`."
    )
    seed: int = option(0, "N", "Decides the splits.")

    @model_validator(mode="after")
    def _consistent(self) -> "PayoutConfig":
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
    """The config in a YAML file with ``settings`` over it, or ``settings`` for a table."""
    path = Path(file)
    settings = {key: value for key, value in settings.items() if value is not None}
    if path.suffix.lower() not in (".yaml", ".yml"):
        for key, flag in ("label", "--label COL"), ("parties", "--party NAME=COLS"):
            if not settings.get(key):
                raise InputError(f"a table needs {flag}")
        return validated(PayoutConfig, {"file": path, **settings}, path)
    content = read_yaml(path)
    if "datasets" in content:
        raise InputError(f"{path} describes a sweep; start it with `fedsweep run`")
    if isinstance(content.get("format"), dict) and isinstance(settings.get("format"), dict):
        settings["format"] = content["format"] | settings["format"]
    config = validated(PayoutConfig, content | settings, path)
    parties = {
        name: party.model_copy(
            update={"file": party.file and path.parent / party.file.expanduser()}
        )
        for name, party in config.parties.items()
    }
    file = path.parent / config.file.expanduser()
    return config.model_copy(update={"file": file, "parties": parties})
