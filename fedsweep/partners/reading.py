"""The evidence for paying by rows, from partners' files or from their summaries."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fedsweep.clients.by_rows import consortium_of
from fedsweep.clients.config import MAX_CLIENTS, ClientsConfig
from fedsweep.clients.files import read_sites
from fedsweep.errors import InputError
from fedsweep.metrics import labels_are_amounts
from fedsweep.partners.evidence import measure
from fedsweep.partners.options import ValueOptions
from fedsweep.partners.summaries.comparing import compare
from fedsweep.partners.summaries.evidence import consortium_from, measure_summaries
from fedsweep.partners.summaries.receiving import read_summaries
from fedsweep.partners.summaries.summary import period_key
from fedsweep.progress import Bars
from fedsweep.statements.evidence import Evidence
from fedsweep.tables.notices import Log
from fedsweep.tables.options import as_flag
from fedsweep.tables.selection import select
from fedsweep.yamlfile import listed, validated

_SETTLED_BY_DICTIONARY = ("label", "by", "test", "time", "positive", "ignore", "image_size")


def from_files(dataset: dict[str, Any], options: ValueOptions) -> Evidence:
    config = validated(ClientsConfig, dataset, "value")
    regression = labels_are_amounts(options.metric)
    sites, log = read_sites(config, Path.cwd(), regression, as_flag, options.time)
    options.left_to_divide(len(sites.clients))
    _say(log)
    # Partners may hold different kinds of image, which is what a model of images learns from.
    return measure(consortium_of(sites, options.label), options.pooled or sites.images, log)


def summaries_among(files: Any) -> list[Path]:
    """The files, if they are summaries. Each holds its partner's name."""
    paths = [
        Path(f).expanduser()
        for f in (files.values() if isinstance(files, Mapping) else listed(files))
    ]
    found = [path for path in paths if path.suffix.lower() == ".json"]
    if found and len(found) < len(paths):
        other = next(path for path in paths if path not in found)
        raise InputError(
            f"{found[0]} would be a summary and {other} is not. Give every partner's summary, or "
            "every partner's table in another format than JSON"
        )
    return found


def from_summaries(
    paths: list[Path], options: ValueOptions, reading: Mapping[str, Any]
) -> Evidence:
    summaries = read_summaries(paths[: MAX_CLIENTS + 1])
    if not 2 <= len(paths) <= MAX_CLIENTS:
        raise InputError(f"give the summaries of 2 to {MAX_CLIENTS} partners, not {len(paths)}")
    if options.retrains:
        raise InputError("retraining needs the rows; summaries are valued by rows, on R²")
    given = [key for key in _SETTLED_BY_DICTIONARY if getattr(options, key)]
    for key in (*given, *sorted(reading.keys() - {"keep_columns"})):
        raise InputError(
            f"--{key.replace('_', '-')} does not apply to summaries, whose dictionary decides"
        )
    dictionary, period = summaries[0].dictionary, summaries[0].period
    if period and options.period and period_key(period) != period_key(options.period):
        raise InputError(
            f"the summaries are for the period {period!r}, and --period says {options.period!r}"
        )
    names = [*dictionary.names, dictionary.outcome.column]
    log = Log(vouched=set(select(listed(reading.get("keep_columns", [])), names)))
    consortium = consortium_from(summaries)
    compare(summaries, consortium.partners, log)
    _say(log)
    return measure_summaries(summaries, consortium, options.pooled, log)


def _say(log: Log) -> None:
    bars = Bars()
    for line in log.for_terminal():
        bars.say(line)
