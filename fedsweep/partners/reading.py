"""Reads partners' files or summaries, and measures the evidence for paying them by their rows."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fedsweep.clients.by_rows import consortium_of, is_pooled
from fedsweep.clients.config import MAX_CLIENTS, ClientsConfig
from fedsweep.clients.files import read_sites
from fedsweep.errors import InputError
from fedsweep.metrics import implies_regression
from fedsweep.partners.evidence import measure
from fedsweep.partners.options import ValueOptions, list_files
from fedsweep.partners.summaries.comparing import compare
from fedsweep.partners.summaries.evidence import consortium_from, measure_summaries
from fedsweep.partners.summaries.receiving import read_summaries
from fedsweep.partners.summaries.summary import period_key
from fedsweep.progress import Bars
from fedsweep.statements.evidence import Evidence
from fedsweep.tables.notices import Log
from fedsweep.tables.options import as_flag
from fedsweep.tables.overrides import note_kept_columns
from fedsweep.tables.selection import select
from fedsweep.yamlfile import as_list, validated

_SETTLED_BY_DICTIONARY = ("label", "by", "test", "time", "positive", "ignore", "image_size")


def evidence_from_files(dataset: dict[str, Any], options: ValueOptions) -> Evidence:
    """Read the partners' data files, and return each one's part of a ridge model's R².

    The model is fitted to all their rows, and the result has the values under ``facts["parties"]``.
    Notes on the data are printed to standard error. ``dataset`` names the files, as in
    ``{"clients": {"oslo": "oslo.csv", ...}}``, and ``options`` are those of ``fedsweep value``.
    """
    config = validated(ClientsConfig, dataset, "value")
    regression = implies_regression(options.metric)
    sites, log = read_sites(config, Path.cwd(), regression, as_flag, options.time)
    options.left_to_divide(len(sites.clients))  # This refuses base fees that exceed the budget.
    _print_notes(log)
    return measure(consortium_of(sites, options.label), options.pooled or is_pooled(sites), log)


def find_summaries(files: Any) -> list[Path]:
    """Return the files' paths if all are JSON summaries, or an empty list if none is.

    A mixture is refused. If ``files`` is a mapping, its keys are ignored, because each summary
    holds its partner's name.

    A summary is the file of sums that a partner sends in place of its rows.
    """
    paths = [Path(file).expanduser() for file in list_files(files)]
    summaries = [path for path in paths if path.suffix.lower() == ".json"]
    others = [path for path in paths if path.suffix.lower() != ".json"]
    if summaries and others:
        raise InputError(
            f"{summaries[0]} would be a summary and {others[0]} is not. Give every partner's "
            "summary, or every partner's table in another format than JSON"
        )
    return summaries


def evidence_from_summaries(
    paths: list[Path], options: ValueOptions, reading: Mapping[str, Any]
) -> Evidence:
    """Read and compare partners' summaries, and return their parts of a ridge model's R².

    A summary is the JSON file of sums that a partner sends in place of its rows, and ``paths`` has
    one for each partner. The result has the values under ``facts["parties"]``. ``options`` are
    those of ``fedsweep value``. ``reading`` holds the options for reading tables, of which only
    ``keep_columns`` is allowed.
    """
    summaries = read_summaries(paths[: MAX_CLIENTS + 1])
    if not 2 <= len(paths) <= MAX_CLIENTS:
        raise InputError(f"give the summaries of 2 to {MAX_CLIENTS} partners, not {len(paths)}")
    _check_options_for_summaries(options, reading, summaries[0].period)
    dictionary = summaries[0].dictionary
    columns = [*dictionary.names, dictionary.outcome.column]
    log = Log(vouched=set(select(as_list(reading.get("keep_columns", [])), columns)))
    note_kept_columns(log, as_flag)
    consortium = consortium_from(summaries)
    compare(summaries, consortium.partners, log)
    _print_notes(log)
    return measure_summaries(summaries, consortium, options.pooled, log)


def _check_options_for_summaries(
    options: ValueOptions, reading: Mapping[str, Any], period: str | None
) -> None:
    """Refuse options that need the partners' rows, or that contradict the summaries' ``period``.

    Summaries are files of sums that partners send in place of their rows. ``period`` is the one
    that they cover, such as "2026 Q3", and ``reading`` holds the options for reading tables.
    """
    if options.retrains:
        raise InputError("retraining needs the rows; summaries are valued by rows, on R²")
    inapplicable = [key for key in _SETTLED_BY_DICTIONARY if getattr(options, key)]
    inapplicable += sorted(reading.keys() - {"keep_columns"})
    if inapplicable:
        flag = inapplicable[0].replace("_", "-")
        raise InputError(f"--{flag} does not apply to summaries, whose dictionary decides")
    if period and options.period and period_key(period) != period_key(options.period):
        raise InputError(
            f"the summaries are for the period {period!r}, and --period says {options.period!r}"
        )


def _print_notes(log: Log) -> None:
    """Print the notes and warnings from reading the data to standard error."""
    bars = Bars()
    for line in log.for_terminal():
        bars.say(line)
