"""Money per client, from the stored games of one set of clients and from nothing else."""

from collections.abc import Collection, Iterator, Mapping
from decimal import Decimal
from typing import Any

import numpy as np
import polars as pl

from fedsweep import __version__
from fedsweep.analysis.choice import choose, period
from fedsweep.analysis.conventions import OPTIONS, Conventions, configured
from fedsweep.analysis.settlement import retrained_of, settle
from fedsweep.analysis.values import ROUNDING, totals, unsupported
from fedsweep.errors import InputError
from fedsweep.results.axes import paid_metric
from fedsweep.results.horizontal import StoredRun, read_runs
from fedsweep.results.record import Record


def compute_payout(
    record: Record,
    budget: Decimal | None,
    chosen: dict[str, Any],
    options: dict[str, Any],
    rounds: tuple[int, int] | None = None,
    halting_round: int | None = None,
    like_noise: Collection[str] = (),
) -> tuple[dict[str, Any], list[StoredRun], Conventions]:
    """A statement's content, and the period's games that decide it. Runs are ``chosen`` by axes."""
    scanned = record.scan().runs
    conventions = Conventions.parse(options, paid_metric(scanned))
    if conventions.negatives != "clip":
        raise InputError("an amount is never negative, so a payout always clips negative totals")
    notes = [
        f"The sweep's report uses {key} = {value}. A payout does so only when it is asked to."
        for key, value in configured(record).items()
        if key in OPTIONS
        and key not in (*options, "negatives")
        and value != getattr(conventions, key)
    ]
    trial, federation = choose(scanned, chosen, notes)
    whole = {run.run_id: run for run in read_runs(record, trial)}
    rows, paying = trial.sort("run_id").to_dicts(), trial.filter("pays")
    longest = max(whole[run_id].rounds for run_id in paying["run_id"])
    first, last = period(rounds, halting_round, longest, federation["valuation"] == "retrain")
    runs = {key: run.between(first, last) for key, run in whole.items() if run.rounds >= first}
    for run in runs.values():
        if reason := unsupported(run, conventions):
            raise InputError(f"run {run.run_id}: {reason}")
    entries = [
        _entry(row, runs[row["run_id"]], conventions) for row in rows if row["run_id"] in runs
    ]
    pays = set(paying["run_id"])
    paid = [runs[entry["run_id"]] for entry in entries if entry["run_id"] in pays]
    run, read = paid[0], record.manifest.get("read", {}).get(federation["dataset"], {})
    statement = {
        "format": 2,
        "kind": "horizontal",
        "fedsweep": __version__,
        "sweep": record.manifest["name"],
        "federation": federation,
        "budget": None if budget is None else float(budget),
        "rounds": [first, last],
        "conventions": {key: getattr(conventions, key) for key in OPTIONS},
        "lower_is_better": run.metric(conventions.utility).lower_is_better,
        "chance": run.chance(conventions.utility),
        "test_share": float(run.extras["test_share"][0]) if "test_share" in run.extras else None,
        "clients": [
            {"client": client, "name": name, "size": int(run.sizes[client])}
            | ({"rows": int(run.extras["rows"][client])} if "rows" in run.extras else {})
            | ({"like_noise": True} if name in like_noise else {})
            for client, name in enumerate(run.names)
        ],
        "runs": [entry for entry in entries if entry["run_id"] in pays],
        "other_runs": [entry for entry in entries if entry["run_id"] not in pays],
    }
    statement = settle(statement, paid, conventions)
    warnings = [*read.get("warnings", ()), *_unfinished(paying, first, last)]
    if retrained := retrained_of(statement, paid, conventions):
        warnings += retrained.cautions()
    notes += [*_notes(statement, run), *read.get("notes", ())]
    return statement | {"notes": notes, "warnings": warnings}, paid, conventions


def _entry(row: Mapping[str, Any], run: StoredRun, conventions: Conventions) -> dict[str, Any]:
    entry = {key: row[key] for key in ("run_id", "strategy", "replicate", "file", "seed")}
    halves = run.extras.get(f"halves_{conventions.utility}")
    entry |= {} if halves is None else {"halves": halves.tolist()}
    entry |= {} if run.took_part.all() else {"took_part": run.took_part.tolist()}
    return entry | {"totals": totals(run, conventions, 1, run.rounds).tolist()}


def _unfinished(paying: pl.DataFrame, first: int, last: int) -> Iterator[str]:
    for row in paying.iter_rows(named=True) if "names" in paying.columns else ():
        which = f"Replicate {row['replicate']} ({row['strategy']})"
        if row.get("ended") is False:
            yield (
                f"{which} has not ended: it is still running or was interrupted, with "
                f"{row['rounds']:,} of its rounds recorded."
            )
        if row["rounds"] < first:
            yield f"{which} is left out, since it has no round in this period."
        elif row["rounds"] < last:
            yield f"{which} stops at round {row['rounds']:,}, and counts as much as a longer one."


def _notes(statement: Mapping[str, Any], run: StoredRun) -> Iterator[str]:
    raw = np.array([entry["totals"] for entry in statement["runs"]])
    if not run.retrained:
        if clipped := int((raw < -ROUNDING).any(axis=1).sum()):
            yield f"In {clipped} of {len(raw)} runs a negative total counted as zero."
        if equal := int((raw <= ROUNDING).all(axis=1).sum()):
            yield (
                f"In {equal} of {len(raw)} runs no total was positive, so shares are equal among "
                "those who took part."
            )
        if "rows" in run.extras:
            yield (
                "Values by round depend much on the initial model. For real clients, valuation "
                "by retraining is steadier."
            )
    if (
        len({(e["seed"], e["replicate"]) for e in (*statement["runs"], *statement["other_runs"])})
        < 2
    ):
        yield "There are no replicates, so how far chance moves these amounts is unknown."
