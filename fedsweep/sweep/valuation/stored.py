"""The evidence for paying one set of clients, gathered from a sweep's stored runs."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import polars as pl

from fedsweep.errors import InputError
from fedsweep.games.game import between
from fedsweep.results.axes import recorded
from fedsweep.results.federations import StoredRun, read_runs
from fedsweep.results.record import Record
from fedsweep.statements.evidence import RULES, Evidence
from fedsweep.sweep.valuation.choice import choose, period
from fedsweep.sweep.valuation.conventions import OPTIONS, Conventions, configured
from fedsweep.sweep.valuation.refusals import refuse_absences, refuse_blind_rounds
from fedsweep.sweep.valuation.values import gained, totals, unsupported


def gather(
    record: Record,
    chosen: Mapping[str, Any],
    options: Mapping[str, Any],
    rounds: tuple[int, int] | None = None,
    halting_round: int | None = None,
) -> Evidence:
    """The games of the runs that are ``chosen`` by their axes, within a period of rounds.

    Other runs on the same clients bring only their totals, from which the ranges are made.
    """
    conventions = Conventions.of_payout(record, options)
    if conventions.negatives != "clip":
        raise InputError("an amount is never negative, so a payout always clips negative totals")
    if options.get("round_scale") not in (None, "none"):
        raise InputError("a payout's values must sum to the gain, so it takes no round_scale")
    notes = [
        f"The sweep's report uses {key} = {value}. A payout does so only when it is asked to."
        for key, value in configured(record).items()
        if key in OPTIONS
        and key not in (*options, "negatives")
        and value != getattr(conventions, key)
    ]
    trial, federation = choose(record.scan().runs, chosen, notes)
    rows = {row["run_id"]: row for row in trial.iter_rows(named=True)}
    stored = sorted(read_runs(record, trial), key=lambda run: run.run_id)
    longest = max(run.rounds for run in stored if rows[run.run_id]["pays"])
    first, last = period(rounds, halting_round, longest, stored[0].retrained)
    runs = [
        replace(run, games=between(run.games, first, last)) for run in stored if run.rounds >= first
    ]
    for run in runs:
        if reason := unsupported(run.games, conventions):
            raise InputError(f"run {run.run_id}: {reason}")
    paying = [run for run in runs if rows[run.run_id]["pays"]]
    for run in paying if not stored[0].retrained else ():
        refuse_blind_rounds(run, first)
    if recorded(trial) and rounds is None and conventions.solver.by_round:
        refuse_absences(paying, conventions)
    evidence = evidence_of(paying, conventions)
    others = [_solved(run, conventions) for run in runs if not rows[run.run_id]["pays"]]
    for entry in (*evidence.facts["runs"], *others):
        entry |= {key: rows[entry["run_id"]][key] for key in ("strategy", "file")}
    read = record.manifest.get("read", {}).get(federation["dataset"], {})
    facts = {
        "kind": "horizontal",
        "sweep": record.manifest["name"],
        "federation": federation,
        "origin": trial["origin"][0],
        "rounds": [first, last],
        **evidence.facts,
        "other_runs": others,
        "notes": [*notes, *read.get("notes", ())],
        "warnings": [*read.get("warnings", ()), *_unfinished(trial.filter("pays"), first, last)],
    }
    return replace(evidence, facts=facts)


def evidence_of(runs: Sequence[StoredRun], conventions: Conventions) -> Evidence:
    """What runs on the same clients have stored that decides their shares."""
    first, scale = runs[0], runs[0].games[0].scales[conventions.utility]
    parties = {
        name: {"client": client, "size": int(first.sizes[client])}
        | ({} if first.rows is None else {"rows": int(first.rows[client])})
        | ({"like_noise": True} if first.retrained and name in first.random_labels else {})
        | ({"one_class": True} if first.retrained and client in first.one_class else {})
        for client, name in enumerate(first.names)
    }
    facts = {
        "rules": RULES,
        "method": "retrain" if first.retrained else "rounds",
        "metric": conventions.utility,
        "conventions": {key: getattr(conventions, key) for key in OPTIONS},
        **scale._asdict(),
        "test_share": first.test_share,
        "parties": parties,
        "runs": [_entry(run, conventions) for run in runs],
    }
    return Evidence(facts, {run.run_id: run.games for run in runs}, conventions.rule)


def _entry(run: StoredRun, conventions: Conventions) -> dict[str, Any]:
    entry: dict[str, Any] = {"run_id": run.run_id, "seed": run.seed, "replicate": run.replicate}
    if conventions.utility in run.halves:
        entry["halves"] = run.halves[conventions.utility].tolist()
    return entry if run.took_part.all() else entry | {"took_part": run.took_part.tolist()}


def _solved(run: StoredRun, conventions: Conventions) -> dict[str, Any]:
    own = totals(run.games, conventions)
    entry = _entry(run, conventions) | {"totals": own.tolist()}
    return (
        entry if run.retrained else entry | {"gained": gained(run.games, conventions.utility, own)}
    )


def _unfinished(paying: pl.DataFrame, first: int, last: int) -> Iterator[str]:
    """Warnings of recordings that are still running, or are shorter than the period."""
    for row in paying.iter_rows(named=True) if recorded(paying) else ():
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
