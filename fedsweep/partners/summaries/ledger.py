"""A partner's own ledger of the summaries that it has made.

Each summary with fresh noise spends privacy, and a partner that could draw again and again would
send its luckiest draw. So the same rows, dictionary and period get the stored summary again. The
ledger also gives the total that has been spent.

It is a folder of summaries, each named by a hash of its input. The hash never leaves the partner.
"""

import hashlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from filelock import FileLock

from fedsweep.clients.sums import Rows, person_row_weights
from fedsweep.errors import InputError
from fedsweep.folders import state_folder
from fedsweep.partners.summaries.dictionary import Dictionary
from fedsweep.partners.summaries.noise import epsilon_of
from fedsweep.partners.summaries.receiving import read_summary
from fedsweep.partners.summaries.summary import PrivateSummary, Summary, period_key, summarise
from fedsweep.results.files import write_atomically
from fedsweep.seeds import digest


@dataclass(frozen=True)
class LedgerResult:
    """A summary that is in the ledger, with all the others that are there."""

    summary: Summary
    reused: bool
    """Whether its noise was drawn for an earlier summary of the same input."""
    under_this_name: list[Summary]
    """The partner's summaries, oldest first and this one among them."""
    under_any_name: list[Summary]
    """Those and the summaries under other names. A draw that has two names is listed once."""


def summarise_once(
    rows: Rows, dictionary: Dictionary, name: str, period: str | None, overrides: list[str]
) -> LedgerResult:
    """Return the sums that a partner will send for its rows, drawing privacy noise only once.

    Every summary (a file of such sums) is kept in the ledger, a folder on the partner's computer.
    The same ``rows``, agreed column definitions (``dictionary``) and ``period`` get the stored
    noisy sums again, under the partner's ``name``. Otherwise a summary is made and stored. The
    result also lists the ledger's other summaries, from which the privacy spent follows. The
    summary names the ``overrides``, which are the options that overrode checks of the table.
    """
    folder = state_folder() / "ledger"
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    key = _input_hash(rows, dictionary, period)
    with FileLock(folder / ".lock"):
        paths = sorted(folder.glob("[!.]*.json"), key=lambda path: path.stat().st_mtime_ns)
        entries = {path: _read_entry(path) for path in paths}
        earlier = next((entries[path] for path in paths if path.name.startswith(key)), None)
        reused = isinstance(earlier, PrivateSummary)
        sums = earlier if earlier and reused else summarise(rows, dictionary, name, period)
        heading = {"name": name, "period": period, "overrides": overrides}
        summary = type(sums).model_validate(sums.as_json() | heading)
        path = folder / f"{key}-{digest(name)[:8]}.json"
        if path not in entries or entries[path].checksum != summary.checksum:
            write_atomically(path, summary.text().encode())
        entries[path] = summary
    draws = {path.name.partition("-")[0]: entry for path, entry in entries.items()}
    own = [entry for entry in entries.values() if entry.name == name]
    return LedgerResult(summary, reused, own, list(draws.values()))


def epsilon_spent(summaries: list[Summary], delta: float) -> float | None:
    """Return the total differential-privacy ε of several files of noisy sums, at this δ.

    The total applies to a person who is in all of the ``summaries``. It is None if any of them
    holds exact sums, since there is then no guarantee at all.
    """
    rho = 0.0
    for summary in summaries:
        if not isinstance(summary, PrivateSummary):
            return None
        rho += sum(release.rho for release in summary.releases.values())
    return epsilon_of([1 / np.sqrt(2 * rho)], delta)


def _read_entry(path: Path) -> Summary:
    """Read a partner's stored copy of a summary, which is a file of sums that it has made.

    If it cannot be read, raise an ``InputError`` which says that the privacy spent is not known.
    """
    try:
        return read_summary(path)
    except InputError as error:
        raise InputError(
            f"the ledger's {path} cannot be read, so the privacy spent is not known. Replace it "
            "with the summary that you sent, or delete it if you sent none"
        ) from error


def _input_hash(rows: Rows, dictionary: Dictionary, period: str | None) -> str:
    """Return a hash of a partner's rows, the agreed column definitions and the period.

    It finds the noisy sums that were made earlier from the same input, whatever the table's format,
    ids and order of rows.

    The period is part of it. If an unchanged table got the same noise in the next period, the payer
    would learn for certain that nobody had been added.
    """
    columns = [*rows.cells, *rows.labels.T, person_row_weights(rows.persons)]
    if rows.times is not None:
        columns.append(rows.times)
    # NaN and zero each have several patterns of bits, of which this leaves one.
    matrix = np.nan_to_num(np.column_stack(columns), copy=False, nan=np.inf) + 0.0
    as_bytes = np.ascontiguousarray(matrix, "<f8").view(f"S{8 * matrix.shape[1]}").ravel()
    as_bytes.sort()
    table = hashlib.sha256(as_bytes.data).hexdigest()
    return digest(table, dictionary.as_json(), period_key(period))[:32]
