"""Measures how often ``value`` stops an honest real table, and one with a planted mistake.

    python -m workflows.benchmarks.real_tables FOLDER [--planted 12] [--seed 0]

FOLDER holds CSV files and commands.txt, in which each line has a file's name and its arguments for
``fedsweep value``, such as ``wards.csv --by ward --label died``.
"""

import argparse
import contextlib
import io
import shlex
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

import fedsweep
from fedsweep.games.money import budget_moved_or_retained

LEAST_MOVED = 0.05
"""Only planted mistakes that would move more of the budget than this are counted."""
UNITS = (2.2, 2.54, 10, 18, 100, 1000)
FEWEST_ROWS = 10
"""Mistakes are planted only at sites with at least this many rows."""
ROW_NUMBERS = "rownames"
"""R writes its row numbers into this column, which is no measurement."""


@dataclass(frozen=True)
class RealTable:
    """A table of several sites, with the arguments by which it is valued."""

    name: str
    rows: pl.DataFrame
    options: dict[str, Any]

    @property
    def features(self) -> list[str]:
        """The names of the columns that a model learns from."""
        others = [self.options.get(key) for key in ("by", "label", "time")]
        others += self.options.get("ignore", [])
        return [name for name in self.rows.columns if name not in others]

    def shares(self, rows: pl.DataFrame, **overrides: Any) -> dict[str, float]:
        """Value some ``rows`` with this table's arguments, and return each site's share."""
        with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stderr(io.StringIO()):
            rows.write_csv(path := Path(folder, self.name))
            result = fedsweep.value(path, **self.options | overrides, out=Path(folder, "out"))
        return {name: party["share"] for name, party in result["parties"].items()}

    def stop(self, rows: pl.DataFrame) -> str | None:
        """Return the message with which valuing some ``rows`` stops, or None if it does not."""
        try:
            self.shares(rows)
        except fedsweep.InputError as error:
            return str(error)
        return None

    def changed_at(self, site: Any, changed: pl.Expr, column: str) -> pl.DataFrame:
        """Return the rows with one site's values in a column replaced by the ``changed`` ones."""
        at_site = pl.col(self.options["by"]) == site
        return self.rows.with_columns(
            pl.when(at_site).then(changed).otherwise(column).alias(column)
        )

    def swapped(self, column: str) -> pl.Expr:
        """Return an expression that reverses the order of a column's values."""
        values = self.rows[column].drop_nulls().unique().sort()
        return pl.col(column).replace(values, values.reverse())


def read_tables(folder: Path) -> Iterator[RealTable]:
    """Yield the tables that a folder's commands.txt lists."""
    for line in (folder / "commands.txt").read_text().splitlines():
        name, *words = shlex.split(line)
        options: dict[str, Any] = dict(
            zip([flag[2:] for flag in words[::2]], words[1::2], strict=True)
        )
        for key in options.keys() & {"ignore", "positive"}:
            options[key] = options[key].split(",")
        rows = pl.read_csv(folder / name, infer_schema_length=None, null_values="NA")
        yield RealTable(name, rows, options)


Planted = tuple[pl.DataFrame, dict[str, Any]] | None
"""Rows with a mistake and the options that would pay them, or None if it cannot be planted."""


def another_unit(table: RealTable, site: Any, rng: np.random.Generator) -> Planted:
    """Multiply or divide one site's values in a random numeric feature."""
    return _rescaled(table, table.features, site, rng)


def label_in_another_unit(table: RealTable, site: Any, rng: np.random.Generator) -> Planted:
    """Multiply or divide one site's labels, if they are numbers."""
    return _rescaled(table, [table.options["label"]], site, rng)


def _rescaled(table: RealTable, among: list[str], site: Any, rng: np.random.Generator) -> Planted:
    """Multiply or divide one site's values in one of these columns, if any holds measurements."""
    columns = [table.rows[name] for name in among]
    names = [each.name for each in columns if each.dtype.is_numeric() and each.n_unique() > 12]
    names = [name for name in names if name != ROW_NUMBERS]
    if not names:
        return None
    name = str(rng.choice(names))
    factor = rng.choice(UNITS) ** rng.choice([-1.0, 1.0])
    return table.changed_at(site, pl.col(name) * factor, name), {"keep_columns": [name]}


def swapped_column(table: RealTable, site: Any, rng: np.random.Generator) -> Planted:
    """Swap one site's values in a random column of two values."""
    names = [name for name in table.features if table.rows[name].drop_nulls().n_unique() == 2]
    if not names:
        return None
    name = str(rng.choice(names))
    return table.changed_at(site, table.swapped(name), name), {"keep_columns": [name]}


def reversed_labels(table: RealTable, site: Any, rng: np.random.Generator) -> Planted:
    """Reverse one site's labels, if they are classes."""
    label = table.options["label"]
    if table.rows[label].n_unique() > 5:
        return None
    return table.changed_at(site, table.swapped(label), label), {"keep_columns": [label]}


def copied_file(table: RealTable, site: Any, rng: np.random.Generator) -> Planted:
    """Add one site's rows again, under another name."""
    by = table.options["by"]
    copy = table.rows.filter(pl.col(by) == site).with_columns(pl.lit("copy").alias(by))
    return pl.concat([table.rows.cast({by: pl.String}), copy]), {"keep_duplicates": True}


MISTAKES: dict[str, Callable[[RealTable, Any, np.random.Generator], Planted]] = {
    "A column in another unit": another_unit,
    "A label in another unit": label_in_another_unit,
    "A 0/1 column the other way round": swapped_column,
    "Reversed labels": reversed_labels,
    "A copied file": copied_file,
}


def planted_outcomes(
    table: RealTable, sites: int, rng: np.random.Generator
) -> Iterator[tuple[str, bool]]:
    """Plant each mistake at random sites. Yield each costly one, and whether it was stopped."""
    honest = table.shares(table.rows)
    sizes = table.rows[table.options["by"]].drop_nulls().value_counts(name="rows").sort(pl.first())
    large = sizes.filter(pl.col("rows") >= FEWEST_ROWS).to_series().to_list()
    for position in rng.permutation(len(large))[:sites]:
        for mistake, plant in MISTAKES.items():
            planted = plant(table, large[position], rng)
            if planted is None:
                continue
            moved, stopped = _effect_of(table, *planted, honest)
            if moved > LEAST_MOVED:
                yield mistake, stopped


def _effect_of(
    table: RealTable, rows: pl.DataFrame, overrides: dict[str, Any], honest: dict[str, float]
) -> tuple[float, bool]:
    """Return the part of the budget that faulty ``rows`` would move, and whether they stop.

    The part is NaN if they stop even with the ``overrides``, since then it cannot be known.
    """
    with contextlib.suppress(fedsweep.InputError):
        return _moved(honest, table.shares(rows)), False
    try:
        paid = table.shares(rows, **overrides)
    except fedsweep.InputError:
        return np.nan, True
    # An override can change how a column is read, so the baseline has it too.
    return _moved(table.shares(table.rows, **overrides), paid), True


def _moved(before: dict[str, float], after: dict[str, float]) -> float:
    """Return the part of the budget that moves between two payouts. The second may add a site."""
    shares_before = np.array([before.get(site, 0) for site in after])
    return budget_moved_or_retained(shares_before, np.array(list(after.values())))


def main() -> None:
    """Print the honest tables that stop, and the rates at which planted mistakes are found."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--planted", type=int, default=12, help="sites of each table to plant at")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    rng = np.random.default_rng(args.seed)
    tables = list(read_tables(args.folder))
    outcomes: Counter[tuple[str, bool]] = Counter()
    stops = 0
    for table in tables:
        if message := table.stop(table.rows):
            stops += 1
            print(f"{table.name}: {message}", flush=True)
        elif args.planted:
            outcomes.update(planted_outcomes(table, args.planted, rng))
    print(f"Of {len(tables)} honest tables, {stops} stopped.")
    for mistake in MISTAKES:
        found, missed = outcomes[mistake, True], outcomes[mistake, False]
        print(f"{mistake}: stopped {found} of {found + missed} that move over {LEAST_MOVED:.0%}.")


if __name__ == "__main__":
    main()
