"""This module gathers the evidence for paying one set of clients from a sweep's stored runs."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import polars as pl

from fedsweep.errors import InputError
from fedsweep.games.direction import DIRECTION, is_direction, solve_direction
from fedsweep.games.game import between
from fedsweep.results.axes import has_recordings, paid_metric
from fedsweep.results.federations import StoredRun, read_runs
from fedsweep.results.record import Record
from fedsweep.statements.evidence import RULES, Evidence
from fedsweep.sweep.valuation.choice import choose_rounds, choose_runs
from fedsweep.sweep.valuation.conventions import (
    DIRECTION_OPTIONS,
    PAYOUT_OPTIONS,
    Conventions,
    shapley_options,
    stored_report_options,
)
from fedsweep.sweep.valuation.gain import GainTest
from fedsweep.sweep.valuation.refusals import refuse_absences, refuse_blind_rounds, refuse_overlap
from fedsweep.sweep.valuation.values import made_a_gain, model_improved, totals, why_unsupported


def gather_evidence(
    record: Record,
    chosen: Mapping[str, Any],
    options: Mapping[str, Any],
    rounds: tuple[int, int] | None = None,
    halting_round: int | None = None,
) -> Evidence:
    """Return all that a payout is computed from, read from a sweep's stored runs.

    That is the scores of the paying runs' coalitions, and facts about the clients and the runs.
    Other runs on the same clients bring only each client's total value, to show how far the
    payments could vary.

    ``record`` is the sweep's folder of results, and ``chosen`` selects the paying runs, as in
    ``{"strategy": "Krum"}``. ``options`` says how scores become shares, as with ``utility`` for the
    metric. ``rounds`` is the first and last round to pay for, or None for all, and no round after
    ``halting_round`` counts.
    """
    conventions = _payout_conventions(record, options)
    notes: list[str] = []
    plan, federation = choose_runs(record.scan().runs, chosen, notes)
    by_direction = federation["valuation"] == DIRECTION
    if by_direction:
        _refuse_shapley_options(options, plan)
        conventions = Conventions.parse(DIRECTION_OPTIONS)
    else:
        notes[:0] = _notes_on_report_options(record, options, conventions)
    plan_rows = {row["run_id"]: row for row in plan.iter_rows(named=True)}
    stored = sorted(read_runs(record, plan), key=lambda run: run.run_id)
    retrained = stored[0].retrained
    round_count = max(run.rounds for run in stored if plan_rows[run.run_id]["pays"])
    first, last = choose_rounds(rounds, halting_round, round_count, retrained)
    runs = _cut_to_rounds(stored, first, last, conventions)

    paying = [run for run in runs if plan_rows[run.run_id]["pays"]]
    gain_test = GainTest.of([run.games for run in paying], conventions.utility, paid_metric(plan))
    if not retrained:
        for run in paying:
            refuse_blind_rounds(run, first)
    # Without a gain the budget is retained, however the clients' effects add up.
    if by_direction and not gain_test.why_no_gain([run.games for run in paying]):
        gaining = [run for run in paying if model_improved(run.games, gain_test.metric)]
        refuse_overlap(gaining, has_recordings(plan))
    if has_recordings(plan) and rounds is None and conventions.solver.by_round:
        refuse_absences(paying, conventions)

    evidence = evidence_of(paying, conventions)
    gain_metric = gain_test.metric if by_direction else conventions.utility
    others = [
        _solved_entry(run, conventions, gain_metric)
        for run in runs
        if not plan_rows[run.run_id]["pays"]
    ]
    for entry in (*evidence.facts["runs"], *others):
        row = plan_rows[entry["run_id"]]
        entry.update(strategy=row["strategy"], file=row["file"])
    data_notices = record.manifest.get("read", {}).get(federation["dataset"], {})
    facts = {
        "kind": "horizontal",
        "sweep": record.manifest["name"],
        "federation": federation,
        "origin": plan["origin"][0],
        "rounds": [first, last],
        **evidence.facts,
        "other_runs": others,
        "notes": [*notes, *data_notices.get("notes", ())],
        "warnings": [
            *data_notices.get("warnings", ()),
            *_recording_warnings(plan.filter("pays"), first, last),
        ],
    }
    if by_direction or gain_test.test_examples:
        facts["gain_test"] = gain_test._asdict()
    if all(run.other_games for run in paying):
        rule = plan_rows[paying[0].run_id]["other_valuation"]
        facts |= _other_rule_facts(paying, rule, paid_metric(plan), facts["notes"])
    return replace(evidence, facts=facts)


def _refuse_shapley_options(options: Mapping[str, Any], runs: pl.DataFrame) -> None:
    """Refuse ``options`` that do not apply to the direction rule, by which ``runs`` would pay."""
    given = shapley_options(options)
    if not given:
        return
    stored_beside = runs["other_valuation"][0] if has_recordings(runs) else None
    raise InputError(
        f"--{given[0]} applies to Shapley values, and this payout is by the direction rule, which "
        "always values by the loss and weights all rounds alike. Leave it out, or pass "
        f"--valuation {stored_beside or 'own'}"
    )


def _other_rule_facts(
    paying: Sequence[StoredRun], rule: str, metric: str, notes: list[str]
) -> dict[str, Any]:
    """Return the entry ``other_rule`` for statement.json: each recording's totals by ``rule``.

    That is the rule which the recordings stored beside the one that pays, with its defaults and the
    main ``metric``. If it cannot value them, the result is empty and ``notes`` gets a sentence.
    """
    conventions = Conventions(metric)
    runs = [replace(run, games=list(run.other_games)) for run in paying]
    if rule == DIRECTION and not all(solve_direction(run.games).adds_up for run in runs):
        notes.append("The direction rule's shares are not shown, since its effects do not add up.")
        return {}
    entries = [_solved_entry(run, conventions, metric) for run in runs]
    return {"other_rule": {"valuation": rule, "runs": entries}}


def _payout_conventions(record: Record, options: Mapping[str, Any]) -> Conventions:
    """Return the conventions that ``options`` ask for, and refuse those that no payout can use.

    The conventions are the choices that turn coalitions' scores into shares, such as the metric,
    the rounds' weights and the solution concept. ``record``, the sweep's folder of results, gives
    the default metric. A payout cannot keep negative totals or rescale rounds.
    """
    conventions = Conventions.of_payout(record, options)
    if conventions.negatives != "clip":
        raise InputError("an amount is never negative, so a payout always clips negative totals")
    if options.get("round_scale") not in (None, "none"):
        raise InputError("a payout's values must sum to the gain, so it takes no round_scale")
    return conventions


def _notes_on_report_options(
    record: Record, options: Mapping[str, Any], conventions: Conventions
) -> Iterator[str]:
    """Yield a note for each convention in the report's config that the payout does not follow.

    The conventions are the choices that turn coalitions' scores into shares, such as the metric,
    the rounds' weights and the solution concept. ``record`` is the sweep's folder of results, which
    holds the config. ``conventions`` are the payout's, and those that the user set in ``options``
    get no note.
    """
    for key, value in stored_report_options(record).items():
        if key not in PAYOUT_OPTIONS or key in options or key == "negatives":
            continue
        used = value[0] if isinstance(value, list) else value  # Further concepts are only compared.
        if used != getattr(conventions, key):
            yield (
                f"The sweep's report uses {key} = {used}. A payout does so only when it is asked "
                "to."
            )


def _cut_to_rounds(
    stored: Sequence[StoredRun], first: int, last: int, conventions: Conventions
) -> list[StoredRun]:
    """Return the runs with only rounds ``first`` to ``last``, and refuse any that is unsolvable.

    A run that ended before round ``first`` is left out.

    A run is unsolvable if its coalitions' scores cannot be turned into values by ``conventions``,
    which name the metric and the solution concept.
    """
    runs = [
        replace(
            run,
            games=between(run.games, first, last),
            other_games=between(run.other_games, first, last),
        )
        for run in stored
        if run.rounds >= first
    ]
    for run in runs:
        reason = why_unsupported(run.games, conventions)
        if reason:
            raise InputError(f"run {run.run_id}: {reason}")
    return runs


def evidence_of(runs: Sequence[StoredRun], conventions: Conventions) -> Evidence:
    """Return the games and facts that decide the shares, for stored runs on the same clients.

    The games are the scores of each run's coalitions. The facts describe the clients, the runs and
    the ``conventions``, which are the choices by which scores become shares.
    """
    first = runs[0]
    scale = first.games[0].scales[conventions.utility]
    stated = {key: getattr(conventions, key) for key in PAYOUT_OPTIONS}
    facts = {
        "rules": RULES,
        "method": "retrain" if first.retrained else "rounds",
        "metric": conventions.utility,
        "conventions": DIRECTION_OPTIONS if is_direction(first.games) else stated,
        **scale._asdict(),
        "test_share": first.test_share,
        "parties": {name: _party_entry(first, client) for client, name in enumerate(first.names)},
        "runs": [_run_entry(run, conventions) for run in runs],
    }
    return Evidence(facts, {run.run_id: run.games for run in runs}, conventions.rule)


def _party_entry(run: StoredRun, client: int) -> dict[str, Any]:
    """Return a client's facts for statement.json: its number, its size, and any flawed labels.

    That file is the saved account of a payout. ``client`` is the client's number, and its labels
    are flawed if they look random or are all equal.
    """
    entry: dict[str, Any] = {"client": client, "size": int(run.sizes[client])}
    if run.rows is not None:
        entry["rows"] = int(run.rows[client])
    if run.names[client] in run.random_labels:
        entry["like_noise"] = True
    if run.retrained and client in run.one_class:
        entry["one_class"] = True
    return entry


def _run_entry(run: StoredRun, conventions: Conventions) -> dict[str, Any]:
    """Return a run's facts for statement.json, such as its id, seed and replicate.

    That file is the saved account of a payout. ``conventions`` gives the metric whose scores of
    half of each client's data are included, if the run has them.
    """
    entry: dict[str, Any] = {"run_id": run.run_id, "seed": run.seed, "replicate": run.replicate}
    if run.random_labels and not run.retrained:
        entry["like_noise"] = [name in run.random_labels for name in run.names]
    if conventions.utility in run.halves:
        entry["halves"] = run.halves[conventions.utility].tolist()
    if not run.took_part.all():
        entry["took_part"] = run.took_part.tolist()
    return entry


def _solved_entry(run: StoredRun, conventions: Conventions, gain_metric: str) -> dict[str, Any]:
    """Return a dict of a run's id, seed and replicate, with each client's total value.

    It is for a run that a payout is only compared with, so that its coalitions' scores are not
    saved. A client's total is the weighted sum of its values, such as Shapley values, over the
    rounds. ``conventions`` says how it is computed, and ``gain_metric`` tells whether the model
    improved.
    """
    run_totals = totals(run.games, conventions)
    entry = _run_entry(run, conventions)
    entry["totals"] = run_totals.tolist()
    if not run.retrained:
        entry["gained"] = made_a_gain(run.games, gain_metric, run_totals)
    return entry


def _recording_warnings(paying: pl.DataFrame, first: int, last: int) -> Iterator[str]:
    """Yield a warning for each recorded run that has not ended, or stops before round ``last``.

    A recorded run comes from a real Flower federation. ``paying`` has a row for each run that
    decides the payout, which is for the rounds ``first`` to ``last``.
    """
    if not has_recordings(paying):
        return
    for row in paying.iter_rows(named=True):
        name = f"Replicate {row['replicate']} ({row['strategy']})"
        if row.get("ended") is False:
            yield (
                f"{name} has not ended: it is still running or was interrupted, with "
                f"{row['rounds']:,} of its rounds recorded."
            )
        if row["rounds"] < first:
            yield f"{name} is left out, since it has no round in this period."
        elif row["rounds"] < last:
            yield f"{name} stops at round {row['rounds']:,}, and counts as much as a longer one."
