"""Drafting a dictionary, and summarising a partner's table by it."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Unpack

import numpy as np

from fedsweep.api.types import Drafted, ReadingKeys, Summarised
from fedsweep.errors import InputError, about, as_name
from fedsweep.pages.result import shown
from fedsweep.results.files import publish, writable, write_atomically
from fedsweep.summaries.conforming import conforming
from fedsweep.summaries.dictionary import read_dictionary
from fedsweep.summaries.disclosure import controlled, fewest_rows
from fedsweep.summaries.drafting import draft
from fedsweep.summaries.options import DraftOptions, Reading
from fedsweep.summaries.sent import Release
from fedsweep.summaries.sheet import OPENING, sheet
from fedsweep.summaries.summary import Summary, read_summary
from fedsweep.tables.loader import Target, load
from fedsweep.tables.notices import Log
from fedsweep.tables.reader import open_table
from fedsweep.yamlfile import validated


def dictionary(
    table: str | Path,
    label: str,
    *,
    out: str | Path = "study.yaml",
    time: str | None = None,
    positive: str | int | Sequence[str | int] | None = None,
    ignore: str | Sequence[str] | None = None,
    metric: str | None = None,
    **reading: Unpack[ReadingKeys],
) -> Drafted:
    """Draft the dictionary that partners agree on before they summarise their tables.

    It has the table's columns, ranges, levels and outcome, and none of its rare values. ``metric``
    only says whether the label is classes or amounts. Further keywords say how the table is read.
    """
    given = {"label": label, "time": time, "positive": positive, "ignore": ignore, "metric": metric}
    options = validated(DraftOptions, _set(given | reading), "dictionary")
    path = Path(out).expanduser()
    if os.path.lexists(path):
        raise InputError(
            f"{path} exists, and may have been edited; move it, or choose another --out"
        )
    opened = open_table(Path(table).expanduser(), options, log := Log())
    target = Target(
        options.label, options.regression, options.positive, options.ignore, options.time
    )
    data = load([opened], target, options)
    markers = {name: opened.markers(name) for name in opened.raw.columns}
    write_atomically(path, draft(data, options.time, markers).encode())
    columns = list(read_dictionary(path).columns)
    return shown(Drafted(dictionary=str(path), columns=columns, notes=log.for_terminal()))


def summary(
    table: str | Path,
    dictionary: str | Path,
    name: str,
    *,
    out: str | Path | None = None,
    unsent: bool = False,
    **reading: Unpack[ReadingKeys],
) -> Summarised:
    """Write the one file that leaves a partner, and a sheet that says what is in it.

    ``out`` defaults to ``NAME.json``. It refuses a table that differs from the dictionary, is too
    small to hide its rows, or differs too little from an earlier summary's, unless those were
    ``unsent``. Further keywords say how the table is read.
    """
    options = validated(Reading, _set(reading), "summary")
    agreed = read_dictionary(Path(dictionary).expanduser())
    path = _destination(out or f"{as_name(name).replace('/', '-')}.json")
    read, rows = conforming(Path(table).expanduser(), agreed, options, options, log := Log())
    outcome, design = agreed.outcome, agreed.design
    safe, coarsened, features = controlled(read, rows, design, outcome.kind)
    release = Release(read, safe, agreed)
    superseded = release.earlier(fewest_rows(features), unsent)
    pairs = zip(rows.cells, design.variables, strict=True)
    missing = np.mean([(c == v.levels - 1 if v.levels else np.isnan(c)).mean() for c, v in pairs])
    made = Summary.of(as_name(name), agreed, safe, float(missing))
    release.log(superseded)
    page = path.with_suffix(".html")
    files = {page.name: sheet(made, path.name, coarsened, features), path.name: made.text()}
    publish(path.parent, {name: text.encode() for name, text in files.items()})
    found = Summarised(
        summary=str(path),
        sheet=str(page),
        rows=made.rows,
        coarsened=coarsened,
        notes=log.for_terminal(),
    )
    return shown(found)


def _set(options: Any) -> dict[str, Any]:
    return {key: value for key, value in options.items() if value is not None}


def _destination(out: str | Path) -> Path:
    """Only an earlier summary and its sheet are replaced."""
    path = Path(out).expanduser().absolute()
    if path.suffix.lower() != ".json":
        raise InputError(f"a summary's name ends in .json, which {path.name} does not")
    writable(path.parent)
    if path.exists():
        with about("it would replace a file of yours, so choose another --out"):
            read_summary(path)
    page = path.with_suffix(".html")
    if page.exists() and OPENING.encode() not in page.read_bytes():
        raise InputError(f"{page} would be replaced by the summary's sheet; choose another --out")
    return path
