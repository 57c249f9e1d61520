"""The dictionary that partners agree on, so that their summaries mean the same.

It fixes everything that would otherwise be inferred from a partner's rows: each column's type,
range and levels, who counts as one person, and how private the summaries must be.
"""

from collections.abc import Sequence
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field, model_validator

from fedsweep.clients.features import Design, Variable
from fedsweep.clients.sums import MAX_CLASSES, Kind
from fedsweep.errors import InputError
from fedsweep.partners.summaries.privacy import DEFAULT_PRIVACY, Privacy
from fedsweep.seeds import digest
from fedsweep.yamlfile import Names, Section, as_list, read_yaml, validated

MAX_FEATURES, MAX_INTERVALS = 500, 20
MAX_BYTES = 2**18
EACH_ROW = ("row",)
"""The value of ``person`` which says that each row is another person."""

_MOST_SCALES = 1e9
"""A range may reach this many scales from its centre. Squares of such numbers stay finite."""
# With a limit on length, pydantic also refuses text that is not valid Unicode.
_TEXT_CONFIG = ConfigDict(coerce_numbers_to_str=True, str_max_length=MAX_BYTES)


def _of_usable_size(number: float) -> float:
    """Return a number unchanged, but refuse one that is not 0 or of a size from 1e-100 to 1e100."""
    if number and not 1e-100 <= abs(number) <= 1e100:
        raise InputError(f"{number:g} is too large or too small; numbers may have 100 digits")
    return number


Number = Annotated[float, AfterValidator(_of_usable_size)]


class ColumnDescription(Section):
    """The description of one column: either its ``levels``, or numbers within a ``range``."""

    model_config = _TEXT_CONFIG

    unit: Annotated[str, BeforeValidator(lambda given: given or "")] = ""
    levels: Names | None = None
    range: tuple[Number, Number] | None = None
    centre: Number | None = None
    scale: Annotated[Number, Field(gt=0)] | None = None
    missing: Names = ()
    """The codes that mean unknown in this column."""

    @model_validator(mode="after")
    def _check_levels_or_numbers(self) -> Self:
        """Require either distinct categories (``levels``), or a valid range, centre and scale."""
        numeric = [key is not None for key in (self.range, self.centre, self.scale)]
        if not (all(numeric) if self.levels is None else not any(numeric)):
            raise InputError("give either levels, or range, centre and scale")
        if self.range and not self.range[0] < self.range[1]:
            raise InputError("a range is [lowest, highest]")
        if self.range and np.abs(self.standardised(np.array(self.range))).max() > _MOST_SCALES:
            raise InputError("the range reaches over a billion times the scale from the centre")
        if self.levels is not None and not 0 < len(self.levels) == len(set(self.levels)):
            raise InputError("levels must list one value or more, each once")
        return self

    def standardised(self, values: np.ndarray) -> np.ndarray:
        """Return (values − centre) / scale, by the centre and scale that were agreed for a column.

        A categorical column has neither, so its values are unchanged.
        """
        return (values - (self.centre or 0.0)) / (self.scale or 1.0)

    def in_own_unit(self, standardised: np.ndarray) -> np.ndarray:
        """Convert standardised numbers back to the column's own unit: value × scale + centre."""
        return standardised * (self.scale or 1.0) + (self.centre or 0.0)


class Predictor(ColumnDescription):
    """A column that the outcome is predicted from."""

    missing_indicator: bool = False
    """Whether a private summary gets a further feature, which says that the value is missing."""

    @property
    def can_vary(self) -> bool:
        """Whether the column's values can differ: it is numeric, or has several categories."""
        return self.levels is None or len(self.levels) > 1

    def variable(self, name: str) -> Variable:
        """Return how this column, called ``name``, becomes features for sums without noise.

        Categories are one-hot encoded, with a further last one for a missing value. A number is
        standardised, and gets a flag that says whether it is missing.
        """
        if self.levels:
            return Variable(name, levels=len(self.levels) + 1)
        return Variable(name, self.centre or 0.0, self.scale or 1.0, flagged=True)


class Outcome(ColumnDescription):
    """The label. With ``positive`` levels it has two classes, or with ``time`` it is an event."""

    column: str
    positive: Names | None = None
    time: str | None = None
    intervals: Annotated[tuple[Number, ...], BeforeValidator(as_list)] | None = None
    """The times at which the intervals of follow-up end. The first interval starts at zero."""

    @model_validator(mode="after")
    def _check_classes_and_time(self) -> Self:
        """Refuse a label whose classes, positive classes, time column and intervals do not fit."""
        if self.positive is not None and not set() < set(self.positive) < set(self.levels or ()):
            raise InputError("positive must name some of the levels, and not all")
        if self.time and not self.positive:
            raise InputError("with a time, positive must say which levels are the event")
        if self.levels and not 2 <= len(self.levels) <= MAX_CLASSES:
            raise InputError(f"there must be 2 to {MAX_CLASSES} levels")
        if self.intervals is not None:
            rising = all(start < end for start, end in pairwise((0, *self.intervals)))
            if not (self.time and rising and 1 <= len(self.intervals) <= MAX_INTERVALS):
                raise InputError(
                    f"intervals needs a time, and must list 1 to {MAX_INTERVALS} rising times "
                    "above zero"
                )
        return self

    @property
    def kind(self) -> Kind:
        """The kind of label: "two classes", "classes", "amounts" or "time".

        "classes" means that each class is predicted separately, "amounts" is a numeric label, and
        "time" is a time to an event.
        """
        if self.positive:
            return "time" if self.time else "two classes"
        return "classes" if self.levels else "amounts"

    @property
    def outputs(self) -> int:
        """The number of columns of the encoded label: one for each class, or else 1.

        It is 1 for a numeric label, and for one with positive classes set against the rest.
        """
        return len(self.levels) if self.levels and not self.positive else 1

    def labels(self, cells: np.ndarray) -> np.ndarray:
        """Encode a label column of numbers or class indices as a matrix of rows × outputs.

        Numbers become one standardised column. If some classes are positive, the result is one
        column of 0 and 1. Otherwise the classes are one-hot encoded.
        """
        if not self.levels:
            return self.standardised(cells)[:, None]
        if self.positive:
            return np.isin(self.levels, self.positive)[cells, None].astype(float)
        return np.eye(len(self.levels))[cells]


def _privacy_or_none(given: Any) -> Any:
    """Return the ``privacy`` setting of a YAML file as it is, or None if it is the word "none".

    Only that word gives up differential privacy. Anything else that is not a mapping or a
    ``Privacy`` is refused, so that a key which is left empty cannot do so.
    """
    if isinstance(given, str) and given.strip().lower() == "none":
        return None
    if not isinstance(given, dict | Privacy):
        raise InputError("must be like {epsilon: 5, delta: 1.0e-6}, or the word none")
    return given


class Dictionary(Section):
    """The columns, the outcome and the privacy that all partners' summaries share."""

    model_config = _TEXT_CONFIG

    dictionary: Literal[1]
    """The version of this format."""
    privacy: Annotated[Privacy | None, BeforeValidator(_privacy_or_none)] = DEFAULT_PRIVACY
    """None if the summaries hold exact sums."""
    person: Annotated[Names, Field(min_length=1)] | None = None
    """The columns that identify a person, or ``EACH_ROW``. Earlier dictionaries have neither."""
    outcome: Outcome
    columns: dict[str, Predictor] = Field(min_length=1, max_length=MAX_FEATURES)
    nonlinear: int = Field(0, ge=0, le=100)
    """The number of random non-linear features. Only summaries of format 1 have any."""

    @model_validator(mode="after")
    def _check_names_and_size(self) -> Self:
        """Refuse a column with two roles, such as label and id, and too many features in all."""
        roles = [(name, "among the columns") for name in self.columns]
        roles.append((self.outcome.column, "the outcome"))
        if self.outcome.time:
            roles.append((self.outcome.time, "the outcome's time"))
        roles += [(name, "the person's id") for name in self.person_columns]
        seen: dict[str, str] = {}
        for name, role in roles:
            if earlier := seen.get(name):
                raise InputError(f"{name!r:.80} is {earlier}, so it cannot also be {role}")
            seen[name] = role
        if (width := self.design.width) > MAX_FEATURES:
            raise InputError(
                f"columns: they make {width:,} features, and the limit is {MAX_FEATURES}"
            )
        return self

    @property
    def names(self) -> Sequence[str]:
        """The predictor columns' names, sorted, which is the order of their encoded features."""
        return sorted(self.columns)

    @property
    def person_columns(self) -> Sequence[str]:
        """The columns that identify a person. There are none if each row is another person."""
        return () if self.person in (None, EACH_ROW) else self.person or ()

    @cached_property
    def design(self) -> Design:
        """How the agreed columns are encoded as features when partners send sums without noise.

        Numbers are standardised and get a flag for a missing value, and categories are one-hot
        encoded. Any random non-linear features follow.
        """
        return Design([self.columns[name].variable(name) for name in self.names])

    def as_json(self) -> dict[str, Any]:
        """Return the partners' agreed columns, label and privacy settings as a dict for JSON.

        Settings at their defaults are left out, except privacy. The result does not depend on how
        the YAML file was laid out or commented.
        """
        content = self.model_dump(mode="json", exclude_defaults=True, exclude={"privacy"})
        if self.person:  # An earlier summary's checksum covers a dictionary without either key.
            content["privacy"] = self.privacy.model_dump() if self.privacy else "none"
        return content

    @property
    def fingerprint(self) -> str:
        """A short hash by which partners can tell that they hold the same column definitions."""
        return digest(self.as_json())[:12]

    def needed_changes(self) -> list[str]:
        """List the edits that this file of column definitions needs before partners can use it.

        Each is an instruction to the user. A file in an earlier form can still be read, but may not
        serve to summarise new tables. The list is empty if nothing must change.
        """
        changes = []
        if self.person is None:
            changes.append(
                "add the line `person: COLUMN`, with the column that identifies people, or "
                "`person: row` if no person has two rows"
            )
        if self.nonlinear:
            changes.append("remove `nonlinear`, whose features allow rows to be rebuilt")
        if self.privacy and self.outcome.time and not self.outcome.intervals:
            changes.append(
                "under `outcome`, add `intervals`: about five times that divide the follow-up, "
                "such as [30, 90, 180, 365, 730]"
            )
        if not any(entry.can_vary for entry in self.columns.values()):
            changes.append("under `columns`, add one that has a range, or two levels or more")
        return changes


def read_dictionary(path: Path) -> Dictionary:
    """Read a data dictionary: the YAML file of columns, label and privacy that partners agree on.

    If it is invalid, or must be edited before tables can be summarised with it, raise an
    ``InputError`` that names the key.
    """
    content = read_yaml(path, MAX_BYTES)
    if "dictionary" not in content:
        raise InputError(
            f"{path} is no dictionary, since it lacks the key 'dictionary'; `fedsweep dictionary` "
            "drafts one"
        )
    dictionary = validated(Dictionary, content, path)
    if changes := dictionary.needed_changes():
        raise InputError(f"{path}: {'; '.join(changes)}. All partners need the same edit")
    return dictionary
