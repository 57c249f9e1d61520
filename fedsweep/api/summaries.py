"""Drafts the data dictionary that partners agree on, and summarises a partner's table by it."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Unpack

from fedsweep.api.types import Drafted, ReadingKeys, Summarised
from fedsweep.errors import InputError, checked_name, errors_about
from fedsweep.pages.result import with_notebook_display
from fedsweep.partners.summaries.conforming import read_rows
from fedsweep.partners.summaries.dictionary import read_dictionary
from fedsweep.partners.summaries.drafting import draft
from fedsweep.partners.summaries.ledger import epsilon_spent, summarise_once
from fedsweep.partners.summaries.options import DraftOptions, SummaryReading
from fedsweep.partners.summaries.privacy import DEFAULT_PRIVACY, Privacy, is_weaker_than_default
from fedsweep.partners.summaries.receiving import read_summary
from fedsweep.partners.summaries.sheet import MARK, sheet, spending_text
from fedsweep.partners.summaries.summary import PrivateSummary, period_key
from fedsweep.partners.summaries.uncertainty import relative_uncertainty, uncertainty_text
from fedsweep.results.files import check_writable, publish, write_atomically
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
    """Draft the data dictionary that partners agree on before they summarise their tables.

    A data dictionary describes the columns that all partners' tables share. It is drafted from the
    file ``table``, in which ``label`` is the column to predict. The YAML file ``out`` gets the
    table's columns, ranges, levels and outcome, and no value that fewer than ten people have.

    ``time`` is the column of follow-up times if the label is an event. ``positive`` names the
    label's values that count as the positive class, and ``ignore`` the columns to leave out.
    ``person`` is the column that identifies people, or "row". ``metric`` only says whether the task
    is classification or regression. Further keywords say how the table is read.

    Returns the file's path, its columns, and notes on reading the table.
    """
    given = {
        "label": label,
        "time": time,
        "positive": positive,
        "ignore": ignore,
        "metric": metric,
        "person": person,
        **reading,
    }
    options = validated(DraftOptions, _without_none(given), "dictionary")
    path = Path(out).expanduser()
    if os.path.lexists(path):
        raise InputError(
            f"{path} exists, and may have been edited; move it, or choose another --out"
        )
    log = Log()
    text = draft(open_table(Path(table).expanduser(), options, log), options)
    write_atomically(path, text.encode())
    drafted = read_dictionary(path)
    result = Drafted(
        dictionary=str(path),
        columns=list(drafted.columns),
        person=list(drafted.person_columns),
        notes=log.for_terminal(),
    )
    return with_notebook_display(result)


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
    """Summarise a partner's table in one file to send out, with an HTML sheet on what it holds.

    The summary holds sums over the rows, from which the data can be valued without sharing it.
    ``dictionary`` is the YAML file in which the partners agreed on the columns, and ``name`` is
    this partner's name.

    The summary is differentially private, as the dictionary's ``privacy`` says. A dictionary that
    protects less than the default needs ``accept_weaker_privacy``. The same rows, dictionary and
    ``period`` (a label for the time covered) give the same summary again, from the partner's ledger
    of earlier summaries.

    ``out`` defaults to ``NAME.json``. Further keywords say how the table is read. Returns both
    files' paths, with counts and notes that are for the partner alone.
    """
    options = validated(SummaryReading, _without_none(reading), "summary")
    agreed = read_dictionary(Path(dictionary).expanduser())
    if is_weaker_than_default(agreed.privacy) and accept_weaker_privacy is not True:
        raise _weaker_privacy_error(dictionary, agreed.privacy)
    name = checked_name(name)
    with errors_about("--period"):
        period = None if period is None else checked_name(str(period).strip())
    path = _check_destination(out or f"{name.replace('/', '-')}.json", period)
    log = Log()
    rows, id_columns = read_rows(Path(table).expanduser(), agreed, options, log)

    overrides = [key for key in ("keep_columns", "keep_duplicates") if getattr(options, key)]
    recorded = summarise_once(rows, agreed, name, period, overrides)
    page = path.with_suffix(".html")
    files = {page.name: sheet(recorded, path.name, id_columns), path.name: recorded.summary.text()}
    publish(path.parent, {file: text.encode() for file, text in files.items()})

    result = Summarised(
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
    written = recorded.summary
    if isinstance(written, PrivateSummary):
        result["privacy"] = written.privacy.model_dump()
        result["epsilon_spent"] = epsilon_spent(recorded.under_this_name, written.privacy.delta)
        result["uncertainty"] = relative_uncertainty(written.calibration)
        result["notes"] += [uncertainty_text(written.calibration), spending_text(recorded)]
    else:
        result["notes"].append("Warning: the summary holds exact sums, which can reveal patients.")
    return with_notebook_display(result)


def _weaker_privacy_error(dictionary: str | Path, privacy: Privacy | None) -> InputError:
    """Return the error for a data dictionary that asks for less privacy than the default.

    ``dictionary`` is the path of the file in which partners agreed how to summarise their tables.
    ``privacy`` is its differential privacy settings, or None if it asks for exact sums.
    """
    if privacy is None:
        asked = "exact sums (privacy: none), which can reveal patients"
    else:
        asked = f"privacy of {privacy}, which protects less than the default of {DEFAULT_PRIVACY}"
    return InputError(
        f"{dictionary} asks for {asked}. If your agreement allows that, pass "
        "--accept-weaker-privacy"
    )


def _without_none(options: Any) -> dict[str, Any]:
    """Return the options that were given, leaving out those that are None."""
    return {key: value for key, value in options.items() if value is not None}


def _check_destination(out: str | Path, period: str | None) -> Path:
    """Return the absolute path ``out`` for a partner's data summary, if it is safe to write there.

    The summary is a JSON file, and an HTML sheet that explains it goes beside it. ``InputError`` is
    raised if the name does not end in .json, the folder is not writable, or anything but an earlier
    summary of the same ``period`` and its sheet would be replaced.
    """
    path = Path(out).expanduser().absolute()
    if path.suffix.lower() != ".json":
        raise InputError(f"a summary's name ends in .json, which {path.name} does not")
    check_writable(path.parent)
    if path.exists():
        with errors_about("it would replace a file of yours, so choose another --out"):
            earlier = read_summary(path)
        if period_key(earlier.period) != period_key(period):
            raise InputError(
                f"{path.name} is the summary of another period, which you need to verify that "
                "period's statement; choose another --out"
            )
    page = path.with_suffix(".html")
    if page.exists() and MARK.encode() not in page.read_bytes():
        raise InputError(f"{page} would be replaced by the summary's sheet; choose another --out")
    return path
