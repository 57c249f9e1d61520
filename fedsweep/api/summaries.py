"""Drafting a dictionary, and summarising a partner's table by it."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Unpack

from fedsweep.api.types import Drafted, ReadingKeys, Summarised
from fedsweep.errors import InputError, about, as_name
from fedsweep.pages.result import shown
from fedsweep.partners.summaries.conforming import read_rows
from fedsweep.partners.summaries.dictionary import read_dictionary
from fedsweep.partners.summaries.drafting import draft
from fedsweep.partners.summaries.ledger import epsilon_spent, summarise_once
from fedsweep.partners.summaries.options import DraftOptions, SummaryReading
from fedsweep.partners.summaries.privacy import DEFAULT_PRIVACY, Privacy, is_weaker_than_default
from fedsweep.partners.summaries.receiving import read_summary
from fedsweep.partners.summaries.sheet import MARK, sheet, spending_text
from fedsweep.partners.summaries.summary import PrivateSummary
from fedsweep.partners.summaries.uncertainty import relative_uncertainty, uncertainty_text
from fedsweep.results.files import publish, writable, write_atomically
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
    person: str | Sequence[str] | None = None,
    ignore: str | Sequence[str] | None = None,
    metric: str | None = None,
    **reading: Unpack[ReadingKeys],
) -> Drafted:
    """Draft the dictionary that partners agree on before they summarise their tables.

    It has the table's columns, ranges, levels and outcome, and no value that under ten people have.
    ``person`` is the column that identifies people, or "row". ``metric`` only says whether the
    label is classes or numbers. Further keywords say how the table is read.
    """
    given = {"label": label, "time": time, "positive": positive, "ignore": ignore, "metric": metric}
    options = validated(DraftOptions, _set(given | {"person": person} | reading), "dictionary")
    path = Path(out).expanduser()
    if os.path.lexists(path):
        raise InputError(
            f"{path} exists, and may have been edited; move it, or choose another --out"
        )
    log = Log()
    text = draft(open_table(Path(table).expanduser(), options, log), options)
    write_atomically(path, text.encode())
    drafted = read_dictionary(path)
    found = Drafted(
        dictionary=str(path),
        columns=list(drafted.columns),
        person=list(drafted.person_columns),
        notes=log.for_terminal(),
    )
    return shown(found)


def summary(
    table: str | Path,
    dictionary: str | Path,
    name: str,
    *,
    out: str | Path | None = None,
    period: str | None = None,
    accept_weaker_privacy: bool = False,
    **reading: Unpack[ReadingKeys],
) -> Summarised:
    """Write the one file that leaves a partner, and a sheet that says what is in it.

    The summary is differentially private, as the dictionary's ``privacy`` says. A dictionary that
    protects less than the default needs ``accept_weaker_privacy``. The same rows, dictionary and
    ``period`` give the same summary again, from the partner's ledger. ``out`` defaults to
    ``NAME.json``. Further keywords say how the table is read.
    """
    options = validated(SummaryReading, _set(reading), "summary")
    agreed = read_dictionary(Path(dictionary).expanduser())
    if is_weaker_than_default(agreed.privacy) and accept_weaker_privacy is not True:
        raise _needs_consent(dictionary, agreed.privacy)
    name = as_name(name)
    with about("--period"):
        period = None if period is None else as_name(str(period).strip())
    path = _destination(out or f"{name.replace('/', '-')}.json")
    log = Log()
    rows, id_columns = read_rows(Path(table).expanduser(), agreed, options, log)

    recorded = summarise_once(rows, agreed, name, period)
    made, page = recorded.summary, path.with_suffix(".html")
    files = {page.name: sheet(recorded, path.name, id_columns), path.name: made.text()}
    publish(path.parent, {file: text.encode() for file, text in files.items()})

    found = Summarised(
        summary=str(path),
        sheet=str(page),
        rows=len(rows.labels),
        people=int(rows.persons.max()) + 1,
        privacy=None,
        epsilon_spent=None,
        reused=recorded.reused,
        uncertainty=0.0,
        notes=log.for_terminal(),
    )
    if isinstance(made, PrivateSummary):
        found["privacy"] = made.privacy.model_dump()
        found["epsilon_spent"] = epsilon_spent(recorded.under_this_name, made.privacy.delta)
        found["uncertainty"] = relative_uncertainty(made.calibration)
        found["notes"] += [uncertainty_text(made.calibration), spending_text(recorded)]
    else:
        found["notes"].append("Warning: the summary holds exact sums, which can reveal patients.")
    return shown(found)


def _needs_consent(dictionary: str | Path, privacy: Privacy | None) -> InputError:
    """Return the refusal of a dictionary that protects less than the default."""
    if privacy is None:
        asked = "exact sums (privacy: none), which can reveal patients"
    else:
        asked = f"privacy of {privacy}, which protects less than the default of {DEFAULT_PRIVACY}"
    return InputError(
        f"{dictionary} asks for {asked}. If your agreement allows that, pass "
        "--accept-weaker-privacy"
    )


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
    if page.exists() and MARK.encode() not in page.read_bytes():
        raise InputError(f"{page} would be replaced by the summary's sheet; choose another --out")
    return path
