"""The settings of a vertical payout, from a config file, from options, or from both."""

from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, ConfigDict, Field, field_validator, model_validator

from fedsweep.errors import InputError
from fedsweep.games.division import rule_name
from fedsweep.games.money import as_budget
from fedsweep.metrics import METRICS, metric_name
from fedsweep.tables.joins import Join
from fedsweep.tables.labelled import Use
from fedsweep.tables.layout import TableFormat
from fedsweep.tables.selection import Classes
from fedsweep.yamlfile import Names, Section, read_yaml, validated

MAX_PARTIES = 100
MAX_RETRAINED_PARTIES = 12


Metric = Annotated[str, BeforeValidator(metric_name)]


class Method(Section):
    """How estate and claims are measured."""

    repeats: int = Field(20, ge=1, le=1000)
    """Train/test splits to average over."""
    test_size: float = Field(0.3, gt=0, lt=1)
    c: float = Field(1.0, ge=1e-4, le=100)
    """Inverse strength of the L2 penalty, as in scikit-learn."""
    retrain: bool = False
    """Also train every coalition, for the Shapley value of the real game."""

    def check_parties(self, count: int) -> None:
        if self.retrain and count > MAX_RETRAINED_PARTIES:
            raise InputError(
                f"retraining every coalition of {count} parties takes 2^{count} trainings a "
                f"split; the limit is {MAX_RETRAINED_PARTIES} parties"
            )


class Reading(Use):
    """How a labelled table is read."""

    positive: Classes = ()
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


class PayoutConfig(Reading, Method):
    file: Path
    """The table with the label."""
    label: str
    active: Names | None = None
    parties: dict[str, PartyConfig] = Field(min_length=1, max_length=MAX_PARTIES)
    id: Names | None = None
    join: Join | None = None
    budget: Decimal | None = None
    metric: Metric | None = None
    """By default F1 for classes, and R² for amounts."""
    rule: str = "talmud"
    seed: int = 0

    @field_validator("budget", mode="before")
    @classmethod
    def _money(cls, given: Any) -> Decimal | None:
        return None if given is None else as_budget(given)

    @field_validator("rule")
    @classmethod
    def _known_rule(cls, given: str) -> str:
        return rule_name(given)

    @model_validator(mode="after")
    def _consistent(self) -> "PayoutConfig":
        self.check_parties(len(self.parties))
        if self.positive and self.metric and METRICS[self.metric].labels == "amounts":
            raise InputError(f"{self.metric} scores amounts, which have no positive class")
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
        for key, option in ("label", "--label COL"), ("parties", "--party NAME=COLS"):
            if not settings.get(key):
                raise InputError(f"a table needs {option}")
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
