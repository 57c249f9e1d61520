"""Several clients' tables, and perhaps a test table, as one.

Each file is typed on its own, so each may have its own delimiter, decimal mark and date order.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import polars as pl

from fedsweep.errors import InputError, about
from fedsweep.tables.columns import Features, check_width, left_out
from fedsweep.tables.groups import group_numbers
from fedsweep.tables.ids import id_kind
from fedsweep.tables.kinds import FEW
from fedsweep.tables.labelled import Labelled, Use
from fedsweep.tables.labels import Labels, binary_labels, holds_amounts, read_amounts, read_classes
from fedsweep.tables.leaks import warn_of_leaks
from fedsweep.tables.log import Log
from fedsweep.tables.matching import (
    as_spelt,
    check_columns,
    odd_classes,
    one_spelling,
    with_common_names,
)
from fedsweep.tables.spelling import fold, in_natural_order
from fedsweep.tables.table import Table

TEST = -1
"""The owner of a row of the test table."""


@dataclass(frozen=True)
class Stacked:
    """``owners`` has each row's place in ``clients``. The clients' rows come first, in order."""

    data: Labelled
    clients: list[str]
    owners: np.ndarray


@dataclass(frozen=True)
class _Part:
    table: Table
    owners: np.ndarray

    def keep(self, rows: np.ndarray) -> "_Part":
        return _Part(self.table.keep(rows), self.owners[rows])


def read_stacked(
    tables: dict[str, Table],
    by: str | None,
    test: Table | None,
    label: str,
    ignore: Sequence[str],
    use: Use,
    amounts: bool | None,
    positive: Sequence[str | bool] = (),
) -> Stacked:
    """A table for each client, or one whose column ``by`` names them. Equal rows are all kept.

    Whether the labels are ``amounts`` is judged from them where it is not given.
    """
    files, names = with_common_names([*tables.values(), *filter(None, [test])])
    first, own = files[0], files[: len(tables)]
    label, by, group = first.find(label), by and first.find(by), use.group and first.find(use.group)
    if label in (by, group):
        raise first.error(f"the label {label!r} cannot also name the clients or the groups")
    for table in files:
        table.find(label)
    whole = replace(first, raw=pl.DataFrame(schema=names))
    unused = {label, by, group, *whole.select(ignore, label)}
    forced, trusted = whole.select(use.categorical), whole.select(use.keep_columns)
    if by:
        clients, parts = _by_column(first, by)
    else:
        clients = list(tables)
        parts = [_Part(table, np.full(len(table.raw), k)) for k, table in enumerate(own)]
    names = [n for n in names if n not in unused and any(n in t.raw.columns for t in own)]
    names = [n for n in names if n in forced or n in trusted or not _is_id(parts, n)]
    if not names:
        raise first.error("no column is left to learn from, besides the label and those ignored")
    check_columns(files, names)
    check_columns(own, [group] if group else [])
    if amounts is None:
        amounts = not positive and label not in forced and any(holds_amounts(t, label) for t in own)
    parts += [_Part(table, np.full(len(table.raw), TEST)) for table in files[len(tables) :]]
    parts, labels = zip(*(_labelled(part, label, amounts) for part in parts), strict=True)  # type: ignore[assignment]
    owners, text = np.concatenate([part.owners for part in parts]), pl.concat(labels)
    table = _stack(parts, names, forced, group, first.path if by else Path("the clients' files"))
    if amounts:
        rows, found = np.arange(len(text)), Labels(label, text.to_numpy())
    else:
        rows, found = _classes(table, text, owners, clients, positive)
    table, owners = table.keep(rows), owners[rows]
    for client in (name for k, name in enumerate(clients) if k not in owners):
        raise table.error(f"no row of the client {client!r} has a label")
    categories = [name for name in names if table.raw[name].dtype == pl.String]
    columns = Features(names, categories, {}).read(table)
    check_width(columns)
    groups = group_numbers(table, group) if group else None
    _warn_of_leaks(table, data := Labelled(found, columns, groups))
    return Stacked(data, clients, owners)


def _warn_of_leaks(table: Table, data: Labelled) -> None:
    """Equal rows have a warning of their own, and would pass for one person's."""
    whole = pl.DataFrame({"row": table.raw.to_struct(), "label": data.labels.values})
    rows = np.flatnonzero(whole.to_struct().is_first_distinct())
    columns = [replace(column, values=column.values[rows]) for column in data.columns]
    labels, table = replace(data.labels, values=data.labels.values[rows]), table.keep(rows)
    groups = None if data.groups is None else data.groups[rows]
    warn_of_leaks([table], [(table, columns)], labels, groups)


def _by_column(table: Table, by: str) -> tuple[list[str], list[_Part]]:
    text = table.categories(by, warn=True)
    if text.has_nulls():
        raise table.error(f"{by!r} names no client {table.place(text.is_null().arg_true()[0])}")
    text = text.str.replace(r"^(-?\d+)\.0+$", "$1")
    clients = sorted(text.unique(), key=in_natural_order)
    owners = text.cast(pl.Enum(clients)).to_physical().to_numpy().astype(int)
    return clients, [_Part(table, owners).keep(owners.argsort(kind="stable"))]


def _is_id(parts: Sequence[_Part], name: str) -> bool:
    """Each client numbers its rows afresh, so they vote, by their rows."""
    votes: list[tuple[int, str | None, Table]] = []
    for part in (part for part in parts if name in part.table.raw.columns):
        column = replace(part.table, raw=part.table.raw.select(name))
        for owner in np.argsort(-np.bincount(part.owners))[: min(8, len(set(part.owners)))]:
            table = column.keep(np.flatnonzero(part.owners == owner))
            leading = part.table.raw.columns[0] == name
            votes.append((len(table.raw), id_kind(replace(table, header=leading), name), table))
    if sum(rows if kind else -rows for rows, kind, _ in votes) <= 0:
        return False
    left_out(*next((table, name, kind) for _, kind, table in votes if kind))
    return True


def _labelled(part: _Part, label: str, amounts: bool) -> tuple[_Part, pl.Series]:
    if amounts:
        rows, labels = read_amounts(part.table, label)
        return part.keep(rows), pl.Series(label, labels.values)
    text = part.table.categories(label, warn=True)
    if not text.count():
        raise part.table.error(f"the label {label!r} has no values")
    part.table.drop(text.is_null(), f"with no {label!r}")
    return part.keep(np.flatnonzero(text.is_not_null())), text.drop_nulls()


def _classes(
    table: Table,
    text: pl.Series,
    owners: np.ndarray,
    clients: list[str],
    positive: Sequence[str | bool],
) -> tuple[np.ndarray, Labels]:
    sources = dict(zip((*range(len(clients)), TEST), (*map(repr, clients), "the test table")))  # noqa: B905
    keep = table.format.keep_spelling
    held = {
        name: text.filter(owners == owner).unique(maintain_order=True).to_list()
        for owner, name in sources.items()
        if owner in owners
    }
    spelling = one_spelling(list(held.values()), keep)
    if changed := [
        (a, b) for a, b in spelling.items() if a.removesuffix(".0") != b.removesuffix(".0")
    ]:
        pairs = ", ".join(f"{a!r:.40} as {b!r:.40}" for a, b in changed[:6])
        table.note(f"in {text.name!r}, read {pairs}{', …' * (len(changed) > 6)}.")
    text, positive = text.replace(spelling), [as_spelt(given, spelling) for given in positive]
    held = {name: sorted({spelling[value] for value in own}) for name, own in held.items()}
    trained = text.filter(owners != TEST)
    if strange := set(held.pop(sources[TEST], ())) - set(trained.unique()):
        raise InputError(f"the test table has the class {min(strange)!r}, which no client has")
    # Where the user has sorted every client's classes into two sides, their names do not matter.
    sided = all(set(own) & set(positive) and set(own) - set(positive) for own in held.values())
    advice = table.wording("; or if they do differ, pass --keep-spelling")
    for warning in () if sided else odd_classes(held, not keep, advice):
        table.note(warning, warn=True)
    with about(table.path):
        if not positive and trained.n_unique() == 2:
            positive = list(binary_labels(trained).positive)
    return read_classes(replace(table, raw=text.to_frame()), text.name, positive)


def _stack(
    parts: Sequence[_Part], names: list[str], forced: list[str], group: str | None, path: Path
) -> Table:
    tables = [part.table for part in parts]
    columns = [_column(tables, name, name in forced) for name in names]
    if group:
        quiet = [replace(table, log=Log()) for table in tables]
        columns.append(pl.concat(_ids(table, group) for table in quiet))
    # A row's place is then said as "on line 7 of hungary.csv".
    lines = [t.lines.cast(pl.String) + f" of {t.path.name}" * (t.path != path) for t in tables]
    return replace(tables[0], path=path, raw=pl.DataFrame(columns), lines=pl.concat(lines))


def _ids(table: Table, name: str) -> pl.Series:
    if name not in table.raw.columns:
        return pl.Series(name, [None] * len(table.raw), pl.String)
    return table.comparable(name).cast(pl.String)


def _column(tables: Sequence[Table], name: str, forced: bool) -> pl.Series:
    typed = [
        (t, *((t.categories(name), "categories") if forced else t.typed(name))) for t in tables
    ]
    filled = [(table, series, kind) for table, series, kind in typed if series.count()]
    for table, series, _ in typed:
        if filled and not series.count():
            table.note(f"the column {name!r} has no values.", warn=True)
    _check_kinds(name, filled)
    if not filled or filled[0][2] != "categories":
        _warn_of_scales(name, filled)
        return pl.concat(series.cast(pl.Float64) for _, series, _ in typed)
    held = [series.drop_nulls().unique(maintain_order=True).to_list() for _, series, _ in filled]
    spelling = one_spelling(held, tables[0].format.keep_spelling)
    values = [{spelling[value] for value in own} for own in held]
    for (table, _, _), own in zip(filled[1:], values[1:], strict=True):
        if 1 < len(own) <= FEW and 1 < len(values[0]) <= FEW and not own & values[0]:
            table.note(
                f"{name!r} has {min(own)!r:.40} and no value in common with "
                f"{filled[0][0].path.name}, which has {min(values[0])!r:.40}. If they mean the "
                "same, write them alike.",
                warn=True,
            )
    return pl.concat(series.cast(pl.String) for _, series, _ in typed).replace(spelling)


def _check_kinds(name: str, filled: Sequence[tuple[Table, pl.Series, str]]) -> None:
    """Numbers without a unit pass for those with one."""

    def meaning(kind: str) -> tuple[str, str]:
        unit = fold(pl.Series([kind.partition(" in ")[2]]))[0]
        return re.split("[ ,]", kind)[0], re.sub(r"(?<=\w\w)(es|s|e)$", "", unit)

    ranked = sorted(filled, key=lambda found: not meaning(found[2])[1])
    for table, _, kind in ranked[1:]:
        (other, _, usual), (family, unit) = ranked[0], meaning(kind)
        if family != meaning(usual)[0] or unit not in ("", meaning(usual)[1]):
            here, there = (t.present(name).drop_nulls()[0] for t in (table, other))
            raise table.error(
                f"{name!r} holds {kind}, such as {here!r:.40}, but in {other.path.name} {usual}, "
                f"such as {there!r:.40}. Write them alike, or pass --ignore {name!r}"
            )


def _warn_of_scales(name: str, filled: Sequence[tuple[Table, pl.Series, str]]) -> None:
    """Of a file whose numbers all lie outside the others': another unit, or a code for unknown."""
    for table, series, kind in filled if len(filled) > 1 else ():
        rest = pl.concat(other for _, other, _ in filled if other is not series).drop_nulls()
        (low, high), own = np.quantile(rest, [0.25, 0.75]), series.drop_nulls().to_numpy()
        apart = own.max() < low / 2 or (own.min() > 2 * high and high > 0)
        if apart and kind == "numbers" and len(own) > FEW and rest.n_unique() > FEW and low > 0:
            span = f"always {own[0]:g}" if not np.ptp(own) else f"{own.min():g} to {own.max():g}"
            table.note(
                f"{name!r} is {span}, but elsewhere mostly {low:g} to {high:g}. Is that another "
                "unit, or a code for unknown?",
                warn=True,
            )
