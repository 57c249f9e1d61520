"""From a label column to two classes, with the positive one stated."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from fedsweep.errors import InputError, unknown

_YES = {"1", "yes", "y", "true", "t", "on", "positive", "pos"}
_NO = {"0", "-1", "no", "n", "false", "f", "off", "negative", "neg"}
MIN_CLASS_ROWS = 2
"""One to train on and one to test on."""


@dataclass(frozen=True)
class Labels:
    name: str
    values: np.ndarray
    """True for the positive class."""
    positive: list[str]
    negative: list[str]
    warnings: list[str]


def canonical(text: pl.Series) -> pl.Series:
    """The same class however it is typed: Yes and yes, 1.0 and 1."""
    return text.str.strip_chars().str.to_lowercase().str.replace(r"^\+?(-?\d+)(?:[.,]0*)?$", "$1")


def binary_labels(text: pl.Series, positive: Sequence[str | bool] = ()) -> Labels:
    """Set the ``positive`` values against the rest. ``text`` has no missing values.

    The default is the "yes" of a yes/no pair such as 1/0 or true/false, and otherwise the rarer
    class. True and False stand for such a yes and no, which is how YAML reads those words.
    """
    keys = canonical(text)
    first = keys.arg_unique()
    spelling = dict(zip(keys[first], text[first], strict=True))
    counts = dict(zip(spelling, keys.unique_counts(), strict=True))
    if len(counts) < 2:
        found = f"only one class, {text[0]!r}" if counts else "no values"
        raise InputError(f"the label {text.name!r} has {found}; two classes are needed")
    chosen = {_chosen(given, spelling) for given in positive} or {_default(text.name, counts)}
    values = keys.is_in(list(chosen)).to_numpy()
    sides = [sorted(spelling[key] for key in side) for side in (chosen, counts.keys() - chosen)]
    for side, rows in ("positive", values.sum()), ("negative", (~values).sum()):
        if rows < MIN_CLASS_ROWS:
            raise InputError(
                f"the label {text.name!r} has {rows} {side} rows with {', '.join(sides[0])} as the "
                f"positive class; each class needs at least {MIN_CLASS_ROWS}"
            )
    lone = [spelling[key] for key, count in counts.items() if count == 1]
    warnings = [f"The label {lone[0]!r} occurs once: is it a typo or a total?"] if lone else []
    return Labels(text.name, values, sides[0], sides[1], warnings)


def class_number(given: str, names: Sequence[str]) -> int:
    """Which of these classes a config means. It has True and False where YAML read yes and no."""
    if given in names:
        return names.index(given)
    spelling = dict(zip(canonical(pl.Series(names)), names, strict=True))
    meant: str | bool = {"True": True, "False": False}.get(given, given)
    return names.index(spelling[_chosen(meant, spelling, "class")])


def _chosen(given: str | bool, spelling: dict[str, str], what: str = "positive class") -> str:
    if isinstance(given, bool):
        matches = spelling.keys() & (_YES if given else _NO)
    else:
        matches = spelling.keys() & {canonical(pl.Series([given]))[0]}
    if len(matches) != 1:
        raise unknown(what, str(given), list(spelling.values())[:20])
    return matches.pop()


def _default(name: str, counts: dict[str, int]) -> str:
    if len(counts) > 2:
        listed = ", ".join(f"{key!r:.30} × {count}" for key, count in list(counts.items())[:8])
        raise InputError(
            f"the label {name!r} has {len(counts)} classes ({listed}"
            f"{', …' if len(counts) > 8 else ''}); name those that count as positive with "
            "--positive, and the rest count as negative"
        )
    if counts.keys() & _NO and (yes := counts.keys() & _YES):
        return yes.pop()
    return min(sorted(counts, reverse=True), key=counts.__getitem__)
