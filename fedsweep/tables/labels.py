"""Reading a label column as classes, or as numbers for a regression."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import polars as pl

from fedsweep.errors import InputError, some, unknown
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
    name: str
    values: np.ndarray
    """True for the positive class, numbers of classes in order of appearance, or amounts."""
    positive: list[str] = field(default_factory=list)
    negative: list[str] = field(default_factory=list)
    classes: dict[str, int] = field(default_factory=dict)
    """The number of rows of each class, in order of appearance."""
    regression: bool = False

    @property
    def outputs(self) -> int:
        """A model's outputs: one for regression, and else one for each class that is told apart."""
        return 1 if self.regression else int(self.values.max()) + 1

    @property
    def strata(self) -> np.ndarray:
        return np.zeros(len(self.values)) if self.regression else self.values

    def describe(self) -> str:
        if self.regression:
            return "amounts"
        counts = (f"{name!r:.40} × {rows:,}" for name, rows in sorted(self.classes.items()))
        sides = f", with {', '.join(self.positive)} as positive" * bool(self.positive)
        return f"{len(self.classes):,} classes ({some(counts, 12)}){sides}"


def holds_amounts(table: Table, name: str) -> bool:
    """Whether a label is numbers that would be odd classes: many, fractions, or a long tail."""
    keys = canonical(table.present(name).drop_nulls())
    fractions = keys.n_unique() > 2 and keys.str.contains(r"^-?\d*[.,]\d+$").sum() > 1
    tail = keys.filter(keys.is_unique()).str.contains(r"^-?\d+$").sum() > 2
    many = keys.n_unique() > min(FEW, max(3, len(keys) / 3))
    return bool(many or fractions or tail) and table.column(name).dtype.is_numeric()


def read_amounts(table: Table, name: str) -> tuple[np.ndarray, Labels]:
    """The rows that have an amount, and the amounts."""
    column = table.column(name)
    if not column.dtype.is_numeric():
        raise table.error(
            f"the metrics score amounts, but the label {name!r} holds text, such as "
            f"{column.drop_nulls().first()!r:.40}; for classes, pass ",
            Option("metric", "f1"),
        )
    table.with_values(column)
    rows, values = np.flatnonzero(column.is_not_null()), column.drop_nulls().to_numpy()
    if len(values) > 10 and _is_total(values[-1], values[:-1]):
        last = pl.Series(np.arange(len(column)) == rows[-1])
        table.drop(last, f"whose {name!r} is the total of the others", warn=True)
        rows, values = rows[:-1], values[:-1]
    if len(np.unique(values)) < 2:
        raise table.error(f"the label {name!r} has one value throughout")
    return rows, Labels(name, values, regression=True)


def _is_total(amount: float, others: np.ndarray) -> bool:
    return abs(amount) > 2 * np.abs(others).max() and math.isclose(
        amount, others.sum(), rel_tol=1e-3
    )


def read_classes(
    table: Table, name: str, positive: Sequence[str | bool] = ()
) -> tuple[np.ndarray, Labels]:
    """The rows that have a class, and the classes; with ``positive``, those against the rest.

    Otherwise a class of one row is dropped. It is often a typo, units or a total.
    """
    text = table.categories(name, warn=True)
    table.with_values(text)
    keys = canonical(text)
    known, lone = keys.drop_nulls(), keys.is_unique() & keys.is_not_null()
    if not positive and known.n_unique() > max(3, len(known) / 3):
        raise table.error(
            f"the label {name!r} has {known.n_unique():,} different values in {len(known):,} rows; "
            "it must name classes, not amounts or ids. To learn amounts, pass ",
            Option("metric", "r2"),
        )
    if lone.any():
        example = f"found {text.filter(lone)[0]!r:.40} {table.place(lone.arg_true()[0])}"
    if lone.any() and positive:
        table.note("lone label", column=name, example=example)
    elif lone.any():
        table.drop(lone, "whose label occurs only once", warn=True, example=example)
        text = text.set(lone, None)
    rows, text = np.flatnonzero(text.is_not_null()), text.drop_nulls()
    if positive:
        return rows, binary_labels(text, positive)
    return rows, Labels(name, Column.of(canonical(text)).values, classes=_classes(text))


def two_sided(labels: Labels, positive: Sequence[str | bool] = ()) -> Labels:
    """Two classes, or any with ``positive`` ones, as two sides. Other labels stay as they are."""
    if (labels.outputs != 2 and not positive) or labels.positive:
        return labels
    text = pl.Series(labels.name, list(labels.classes)).gather(labels.values)
    return binary_labels(text, positive)


def class_names(labels: Labels) -> tuple[str, ...]:
    """The name of each class number. A side of several values is named by them all."""
    sides = [labels.negative, labels.positive] if labels.positive else [[c] for c in labels.classes]
    return tuple(", ".join(canonical(pl.Series(side))) for side in sides)


def names_an_event(labels: Labels) -> bool:
    """Whether its classes are a yes and a no. Of 1 and 2, either could be the event."""
    keys = set(canonical(pl.Series(list(labels.classes))))
    return len(keys) == 2 and bool(keys & YES and keys & NO)


def _classes(text: pl.Series) -> dict[str, int]:
    keys = canonical(text)
    classes = dict(zip(text[keys.arg_unique()], keys.unique_counts(), strict=True))
    if len(classes) < 2:
        found = f"only one class, {text[0]!r}; two are needed" if classes else "no values"
        raise InputError(f"the label {text.name!r} has {found}")
    return classes


def canonical(text: pl.Series) -> pl.Series:
    """A key that is equal for one class however it is typed: Yes and yes, 1.0 and 1."""
    return text.str.strip_chars().str.to_lowercase().str.replace(r"^\+?(-?\d+)(?:[.,]0*)?$", "$1")


def binary_labels(text: pl.Series, positive: Sequence[str | bool] = ()) -> Labels:
    """Set the ``positive`` values against the rest. ``text`` has no missing values.

    Of two classes, the default is the "yes" of a pair such as 1/0 or true/false, and otherwise
    the rarer. True and False stand for such a yes and no, which is how YAML reads those words.
    """
    keys, classes = canonical(text), _classes(text)
    spelling = dict(zip(keys.unique(maintain_order=True), classes, strict=True))
    counts = dict(zip(spelling, classes.values(), strict=True))
    chosen = {_chosen(given, spelling) for given in positive} or {_default(counts)}
    values = keys.is_in(list(chosen)).to_numpy()
    sides = [sorted(spelling[key] for key in side) for side in (chosen, counts.keys() - chosen)]
    for side, rows in ("positive", values.sum()), ("negative", (~values).sum()):
        if rows < MIN_CLASS_ROWS:
            raise InputError(
                f"the label {text.name!r} has {rows} {side} rows with {', '.join(sides[0])} as the "
                f"positive class; each class needs at least {MIN_CLASS_ROWS}"
            )
    # A value that only one row has is that row's cell, and not a class whose name may be saved.
    if lone := {name for name in sides[1] if classes[name] == 1}:
        classes = {name: rows for name, rows in classes.items() if name not in lone}
        sides[1] = [name for name in sides[1] if name in classes] + [_OTHER]
        classes[_OTHER] = len(lone)
    return Labels(text.name, values, sides[0], sides[1], classes)


def class_number(given: str, names: Sequence[str]) -> int:
    """Which of these classes a config means. It has True and False where YAML read yes and no."""
    if given in names:
        return names.index(given)
    spelling = dict(zip(canonical(pl.Series(names)), names, strict=True))
    meant: str | bool = {"True": True, "False": False}.get(given, given)
    return names.index(spelling[_chosen(meant, spelling, "class")])


def _chosen(given: str | bool, spelling: dict[str, str], what: str = "positive class") -> str:
    if isinstance(given, bool):
        matches = spelling.keys() & (YES if given else NO)
    else:
        wanted, keys = canonical(pl.Series([given])), pl.Series(list(spelling))
        matches = spelling.keys() & set(wanted) or set(keys.filter(fold(keys) == fold(wanted)[0]))
    if len(matches) != 1:
        raise unknown(what, str(given), list(spelling.values())[:20])
    return matches.pop()


def _default(counts: dict[str, int]) -> str:
    if counts.keys() & NO and (yes := counts.keys() & YES):
        return yes.pop()
    return min(sorted(counts, reverse=True), key=counts.__getitem__)
