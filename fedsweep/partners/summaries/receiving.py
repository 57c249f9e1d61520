"""Reading partners' summaries, and refusing those that cannot be paid together."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fedsweep.errors import InputError
from fedsweep.limits import read_at_most
from fedsweep.partners.summaries.dictionary import Dictionary
from fedsweep.partners.summaries.summary import (
    FORMAT,
    ExactSummary,
    PrivateSummary,
    Summary,
    period_key,
)
from fedsweep.yamlfile import validated

MAX_BYTES = 2**23


def read_summary(path: Path) -> Summary:
    """Read a summary: the JSON file of noisy or exact sums that a partner sends for its rows.

    A file that is damaged, edited, too large or impossible raises an ``InputError`` that names the
    file and the field.
    """
    try:
        content = json.loads(read_at_most(path, MAX_BYTES))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is damaged ({error!s:.200}); ask for it again") from error
    if not isinstance(content, dict) or not {"summary", "checksum"} <= content.keys():
        raise InputError(
            f"{path} is not a summary, which has the keys 'summary' and 'checksum'; `fedsweep "
            "summary` writes those"
        )
    if isinstance(content["summary"], int) and content["summary"] > FORMAT:
        raise InputError(f"{path}: summary: it was written by a newer fedsweep; upgrade to read it")
    checksum = content.pop("checksum")
    summary: Summary
    if "releases" in content or not content.keys() & {"means", "products"}:
        summary = validated(PrivateSummary, content, path)
    else:
        summary = validated(ExactSummary, content, path)
    if summary.checksum != checksum:
        raise InputError(f"{path} is damaged or was edited, by its checksum; ask for it again")
    return summary


def read_summaries(paths: Sequence[Path]) -> list[Summary]:
    """Read the files of sums that different partners have sent, and check that they fit together.

    They must share their column definitions, privacy guarantee and period. Two files with the same
    partner's name or the same sums raise an ``InputError`` too.
    """
    summaries = [read_summary(path) for path in paths]
    if odd_and_usual := _odd_one_out([(s.dictionary.fingerprint, s.privacy) for s in summaries]):
        odd, usual = odd_and_usual
        key = _first_difference(summaries[odd].dictionary, summaries[usual].dictionary)
        raise InputError(
            f"{paths[odd]} was made with another dictionary than {paths[usual]}: they differ in "
            f"{key!r:.80}. All partners must use the same"
        )
    if odd_and_usual := _odd_one_out([period_key(summary.period) for summary in summaries]):
        periods = [f"{paths[at]} {_period_text(summaries[at])}" for at in odd_and_usual]
        raise InputError(f"{', but '.join(periods)}. Give the summaries of one period")
    names: dict[str, Path] = {}
    contents: dict[str, Path] = {}
    for path, summary in zip(paths, summaries, strict=True):
        if other := contents.get(content := summary.sums_checksum):
            raise InputError(f"{other} and {path} summarise the same rows; give only one")
        if other := names.get(summary.name):
            raise InputError(f"{other} and {path} are both from {summary.name!r}; give only one")
        contents[content] = names[summary.name] = path
    return summaries


def _odd_one_out(values: list[Any]) -> tuple[int, int] | None:
    """Return the positions of an unusual value and of the commonest, or None if all are equal."""
    usual = max(values, key=values.count)
    odd = [at for at, value in enumerate(values) if value != usual]
    return (odd[0], values.index(usual)) if odd else None


def _first_difference(one: Dictionary, other: Dictionary) -> str:
    """Return the name of a column, or else a setting, in which two data dictionaries differ.

    A data dictionary is the file of column definitions and settings on which partners agree.
    """
    for name in one.columns | other.columns:
        if one.columns.get(name) != other.columns.get(name):
            return name
    differing = (key for key in Dictionary.model_fields if getattr(one, key) != getattr(other, key))
    return next(differing, "privacy")


def _period_text(summary: Summary) -> str:
    """Return "is for the period '2026 Q3'" or "names no period", about a partner's file of sums."""
    return f"is for the period {summary.period!r}" if summary.period else "names no period"
