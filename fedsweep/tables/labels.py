"""This module reads a label column as classes, or as numbers for regression."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import polars as pl

from fedsweep.errors import InputError, join_at_most, unknown_name_error
from fedsweep.tables.encoding import Column
from fedsweep.tables.kinds import FEW
from fedsweep.tables.options import Option
from fedsweep.tables.spelling import fold
from fedsweep.tables.table import Table

YES = {"1", "yes", "y", "true", "t", "on", "positive", "pos"}
NO = {"0", "-1", "no", "n", "false", "f", "off", "negative", "neg"}
_OTHER = "(other)"
MIN_CLASS_ROWS = 2
"""The fewest rows that a class needs: one to train on and one to test on."""


@dataclass(frozen=True)
class Labels:
    """Each row's label, for classification or for regression, and the names of any classes.

    ``positive`` and ``negative`` list the values on each side of a label that was made binary.
    """

    name: str
    values: np.ndarray
    """Each row's label: a boolean that is true for the positive class, a class number in order of
    appearance, or a number for regression.
    """
    positive: list[str] = field(default_factory=list)
    negative: list[str] = field(default_factory=list)
    classes: dict[str, int] = field(default_factory=dict)
    """The number of rows of each class, in order of appearance."""
    regression: bool = False

    @property
    def outputs(self) -> int:
        """The number of a model's outputs: one for regression, and otherwise one for each class."""
        return 1 if self.regression else int(self.values.max()) + 1

    @property
    def strata(self) -> np.ndarray:
        """Each row's stratum for a stratified split: its class, or zero for regression."""
        return np.zeros(len(self.values)) if self.regression else self.values

    def describe(self) -> str:
        """Return a phrase that describes these labels to the user.

        For regression it is "numbers". For classification it gives each class's number of rows, as
        in "2 classes ('no' × 90, 'yes' × 10), with yes as positive".
        """
        if self.regression:
            return "numbers"
        counts = (f"{name!r:.40} × {rows:,}" for name, rows in sorted(self.classes.items()))
        sides = f", with {', '.join(self.positive)} as positive" if self.positive else ""
        return f"{len(self.classes):,} classes ({join_at_most(counts, 12)}){sides}"


def suits_regression(table: Table, name: str) -> bool:
    """Return whether the label column ``name`` holds numbers that suit regression.

    That is so if it has many distinct numbers, fractions, or several numbers that occur only once.
    """
    keys = canonical(table.present(name).drop_nulls())
    fractions = keys.n_unique() > 2 and keys.str.contains(r"^-?\d*[.,]\d+$").sum() > 1
    tail = keys.filter(keys.is_unique()).str.contains(r"^-?\d+$").sum() > 2
    many = keys.n_unique() > min(FEW, max(3, len(keys) / 3))
    return bool(many or fractions or tail) and table.column(name).dtype.is_numeric()


def read_numeric_labels(table: Table, name: str) -> tuple[np.ndarray, Labels]:
    """Read the column ``name`` as a label for regression.

    Returns the positions of the rows that have a label, and their labels. The other rows are logged
    as dropped, and so is a last row whose label is the total of the others.
    """
    column = table.column(name)
    if not column.dtype.is_numeric():
        raise table.error(
            f"the metrics are for regression, but the label {name!r} holds text, such as "
            f"{column.drop_nulls().first()!r:.40}; for classification, pass ",
            Option("metric", "f1"),
        )
    table.with_values(column)  # This logs the rows that have no label.
    rows = np.flatnonzero(column.is_not_null())
    values = column.drop_nulls().to_numpy()
    if len(values) > 10 and _is_total(values[-1], values[:-1]):
        last = pl.Series(np.arange(len(column)) == rows[-1])
        table.drop(last, f"whose {name!r} is the total of the others", warn=True)
        rows, values = rows[:-1], values[:-1]
    if len(np.unique(values)) < 2:
        raise table.error(f"the label {name!r} has one value throughout")
    return rows, Labels(name, values, regression=True)


def _is_total(value: float, others: np.ndarray) -> bool:
    """Return whether a number is the sum of the others, and far larger than any one of them."""
    far_larger = abs(value) > 2 * np.abs(others).max()
    return far_larger and math.isclose(value, others.sum(), rel_tol=1e-3)


def read_classes(
    table: Table, name: str, positive: Sequence[str | bool] = ()
) -> tuple[np.ndarray, Labels]:
    """Read the column ``name`` as a label for classification.

    Returns the positions of the rows that have a label, and their labels. If ``positive`` lists
    values, the label is binary: those against the rest. Otherwise a class of only one row is
    dropped, since it is often a typo, a unit or a total.
    """
    text = table.categories(name, warn=True)
    table.with_values(text)  # This logs the rows that have no label.
    keys = canonical(text)
    known = keys.drop_nulls()
    if not positive and known.n_unique() > max(3, len(known) / 3):
        raise table.error(
            f"the label {name!r} has {known.n_unique():,} different values in {len(known):,} rows; "
            "it must name classes, not measurements or ids. For regression, pass ",
            Option("metric", "r2"),
        )
    lone = keys.is_unique() & keys.is_not_null()
    if lone.any():
        example = f"found {text.filter(lone)[0]!r:.40} {table.place(lone.arg_true()[0])}"
        if positive:
            table.note("lone label", column=name, example=example)
        else:
            table.drop(lone, "whose label occurs only once", warn=True, example=example)
            text = text.set(lone, None)
    rows = np.flatnonzero(text.is_not_null())
    text = text.drop_nulls()
    if positive:
        return rows, binary_labels(text, positive)
    return rows, Labels(name, Column.of(canonical(text)).values, classes=_count_classes(text))


def two_sided(labels: Labels, positive: Sequence[str | bool] = ()) -> Labels:
    """Convert class labels to binary labels, with a positive and a negative side, where possible.

    ``positive`` lists the classes that count as positive. Without it, only labels with exactly two
    classes are converted, and the positive one is the "yes" or else the rarer. Other labels, and
    those that have a positive side already, are returned unchanged.
    """
    if (labels.outputs != 2 and not positive) or labels.positive:
        return labels
    text = pl.Series(labels.name, list(labels.classes)).gather(labels.values)
    return binary_labels(text, positive)


def class_names(labels: Labels) -> tuple[str, ...]:
    """Return the name of each class, in the order of the class numbers.

    A binary label's side that has several values is named by all of them, between commas.
    """
    if labels.positive:
        sides = [labels.negative, labels.positive]
    else:
        sides = [[name] for name in labels.classes]
    return tuple(", ".join(canonical(pl.Series(side))) for side in sides)


def names_an_event(labels: Labels) -> bool:
    """Return whether a label's two classes are a yes and a no, such as 1 and 0 or true and false.

    In a time-to-event task, it is then clear which class means that the event happened. With
    classes such as 1 and 2, either could mean that.
    """
    keys = set(canonical(pl.Series(list(labels.classes))))
    return len(keys) == 2 and bool(keys & YES and keys & NO)


def _count_classes(text: pl.Series) -> dict[str, int]:
    """Return the number of rows of each class in a column of labels, by the class's name.

    Spellings such as Yes and yes are one class, which is named by the first to appear. Raises
    InputError if there are fewer than two classes.
    """
    keys = canonical(text)
    classes = dict(zip(text[keys.arg_unique()], keys.unique_counts(), strict=True))
    if len(classes) < 2:
        problem = f"only one class, {text[0]!r}; two are needed" if classes else "no values"
        raise InputError(f"the label {text.name!r} has {problem}")
    return classes


def canonical(text: pl.Series) -> pl.Series:
    """Return the texts normalised, so that Yes equals yes, and 1.0 equals 1.

    They are stripped of spaces and put in lower case, and whole numbers lose their decimals.
    """
    return text.str.strip_chars().str.to_lowercase().str.replace(r"^\+?(-?\d+)(?:[.,]0*)?$", "$1")


def binary_labels(text: pl.Series, positive: Sequence[str | bool] = ()) -> Labels:
    """Return binary labels that are true where ``text`` has one of the ``positive`` values.

    ``text`` has no missing values. Of two classes, the default positive is the "yes" of a pair such
    as 1/0 or true/false, and otherwise the rarer. True and False in ``positive`` stand for such a
    yes and no, which is how YAML reads those words.
    """
    keys = canonical(text)
    classes = _count_classes(text)
    spelling = dict(zip(keys.unique(maintain_order=True), classes, strict=True))
    counts = dict(zip(spelling, classes.values(), strict=True))
    chosen = {_match_class(given, spelling) for given in positive} or {_default_positive(counts)}
    values = keys.is_in(list(chosen)).to_numpy()
    positives = sorted(spelling[key] for key in chosen)
    negatives = sorted(spelling[key] for key in counts.keys() - chosen)
    for side, rows in ("positive", values.sum()), ("negative", (~values).sum()):
        if rows < MIN_CLASS_ROWS:
            raise InputError(
                f"the label {text.name!r} has {rows} {side} rows with {', '.join(positives)} as "
                f"the positive class; each class needs at least {MIN_CLASS_ROWS}"
            )
    # A value that only one row has is that row's cell, and not a class whose name may be saved.
    lone = {name for name in negatives if classes[name] == 1}
    if lone:
        classes = {name: rows for name, rows in classes.items() if name not in lone}
        negatives = [name for name in negatives if name in classes] + [_OTHER]
        classes[_OTHER] = len(lone)
    return Labels(text.name, values, positives, negatives, classes)


def class_number(given: str, names: Sequence[str]) -> int:
    """Return the position in ``names`` of the class that a user wrote as ``given``.

    Another spelling is accepted, and so are "True" and "False", which is how YAML reads yes and no.
    """
    if given in names:
        return names.index(given)
    spelling = dict(zip(canonical(pl.Series(names)), names, strict=True))
    meant: str | bool = {"True": True, "False": False}.get(given, given)
    return names.index(spelling[_match_class(meant, spelling, "class")])


def _match_class(given: str | bool, spelling: dict[str, str], what: str = "positive class") -> str:
    """Find the class that a user means by ``given``, and return its key in ``spelling``.

    ``spelling`` maps each class's normalised name, such as "yes", to its name in the data, such as
    "Yes". True and False match a word for yes and for no. Unless exactly one class matches,
    InputError is raised, with a message that calls ``given`` an unknown ``what``.
    """
    if isinstance(given, bool):
        matches = spelling.keys() & (YES if given else NO)
    else:
        wanted = canonical(pl.Series([given]))
        keys = pl.Series(list(spelling))
        matches = spelling.keys() & set(wanted)
        if not matches:
            matches = set(keys.filter(fold(keys) == fold(wanted)[0]))
    if len(matches) != 1:
        raise unknown_name_error(what, str(given), list(spelling.values())[:20])
    return matches.pop()


def _default_positive(counts: dict[str, int]) -> str:
    """Return the class to treat as positive when the user names none, given each class's count.

    If the classes are a yes and a no, such as 1 and 0, it is the yes. Otherwise it is the rarest.
    """
    yes = counts.keys() & YES
    if yes and counts.keys() & NO:
        return yes.pop()
    return min(sorted(counts, reverse=True), key=counts.__getitem__)
