"""Valuing a vertical federation's parties: their claims on the gain, under a bankruptcy rule."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from fedsweep.errors import counted, some
from fedsweep.games.division import divide
from fedsweep.games.game import Game, Scale, coalitions_of
from fedsweep.games.semivalues import solve as semivalue
from fedsweep.metrics import METRICS, explained, score_text, title
from fedsweep.statements.evidence import RULES, Evidence
from fedsweep.statements.valuation import (
    AMOUNT,
    DATA_RANGE,
    SHARE,
    Explanation,
    StatementColumn,
    Valuation,
)
from fedsweep.tables.joins import UNMATCHED
from fedsweep.vertical import cautions
from fedsweep.vertical.claims import LEVEL, Gains
from fedsweep.vertical.config import PayoutConfig
from fedsweep.vertical.copies import claimants, copies
from fedsweep.vertical.parties import VerticalData
from fedsweep.vertical.trials import run_trials

_MEANINGS = {
    "talmud": "Small gains are shared equally, up to half of each claim. Beyond that, what cannot "
    "be paid is shared equally. This is the nucleolus of the claims.",
    "proportional": "Each party gets the same part of its claim.",
    "constrained-equal-awards": "Each party gets the same, but no more than its claim.",
    "constrained-equal-losses": "Each party forgoes the same, but no more than its claim.",
    "adjusted-proportional": "Each party first gets what the others leave, and the rest is "
    "divided in proportion.",
    "random-arrival": "The parties queue and are paid in full while the gain lasts, averaged over "
    "every order. This is the Shapley value of the claims.",
}
_COLUMNS = [
    StatementColumn(
        "raw_claim", "Claim", "{:.4f}", "what the party's columns add to the holder's score"
    ),
    StatementColumn(
        "claim_interval", "Claim's range", "{:.4f}", "the claim's 95% interval on other rows"
    ),
    StatementColumn(
        "award", "Award", "{:.4f}", "the part of the gain that the rule gives the party"
    ),
    StatementColumn(
        "shapley", "Shapley", "{:.4f}", "the Shapley value of the same claims, for comparison"
    ),
    *(SHARE, AMOUNT, DATA_RANGE),
    StatementColumn(
        "retrained_shapley", "Retrained Shapley", "{:.4f}", "that of training every coalition"
    ),
]
_STEPS = (
    "tables/utilities.csv holds each model's score on each split. A coalition is a bit mask of "
    "parties, the first in the table being bit 0. The label's holder is in each, and alone in 0.",
    "The estate is the mean score of all parties less that of coalition 0, or less 0.5 if that is "
    "an AUC below 0.5. A party's claim is the "
    "mean score of its own coalition less that of coalition 0, or zero if that is negative. Copies "
    "make one claim together, and divide its award in proportion to their own.",
    "The rule turns estate and claims into awards. A party's share is its award over the estate, "
    "if the estate's 95% interval lies above zero.",
)


def measure(
    config: PayoutConfig, data: VerticalData, progress: Callable[[int, int], None] | None
) -> Evidence:
    """Train the active party alone, with each party and with all, on each split."""
    labels, names, log = data.labels, list(data.parties), data.log
    metric = config.metric or cautions.check_metric(data)
    trials = run_trials(
        data, config, config.seed, None, progress, (metric, cautions.check_metric(data))
    )
    cautions.refuse_perfect_parties(data, trials)
    alike, lower_is_better = copies(trials.likeness, names), METRICS[metric].lower_is_better
    masks, scores = trials.coalitions, trials.scores[metric]
    if merged := sorted(set(claimants(alike)) - set(masks)):
        more = run_trials(data, config, config.seed, merged, None, [metric]).scores[metric]
        masks, scores = (
            [*masks[:-1], *merged, masks[-1]],
            np.c_[scores[:, :-1], more, scores[:, -1]],
        )
    facts = {
        "rules": RULES,
        "kind": "vertical",
        "method": "vertical",
        "metric": metric,
        "lower_is_better": lower_is_better,
        **config.model_dump(include={"rule", "test_size", "c", "seed", "retrain"}),
        "test_ratio": trials.test_ratio,
        "label": labels.name,
        "classes": labels.classes,
        "positive": labels.positive,
        "negative": labels.negative,
        "rows": len(labels.values),
        "positive_rows": int(labels.values.sum()) if labels.positive else 0,
        "groups": None if data.groups is None else int(data.groups.max()) + 1,
        "columns": data.columns,
        "dropped": [
            {"file": d.file, "reason": d.reason, "rows": len(d.lines)} for d in log.dropped
        ],
        "unmatched": {d.file: len(d.lines) for d in log.dropped if d.reason == UNMATCHED},
        "active": [column.name for column in data.active],
        "parties": {
            name: {"columns": [column.name for column in columns], "copies": alike[name]}
            for name, columns in data.parties.items()
        },
        "notes": log.notes,
        "warnings": [*log.warnings, *cautions.warnings(config, data, trials, metric)],
    }
    coalitions, scale = coalitions_of(masks, len(names)), Scale(lower_is_better)
    game = Game(coalitions, {metric: scores}, {metric: scale}, "claims")
    return Evidence(facts, {"": [game]})


def solve(evidence: Evidence) -> Valuation:
    facts, (game,) = evidence.facts, evidence.games[""]
    scores, worths = game.scores[facts["metric"]], game.worths(facts["metric"])
    singly = [1 << party for party in range(game.players)]
    if not evidence.first_rules and facts["metric"] == "auc" and worths[:, 0].mean() < 0.5:
        worths[:, 0] = 0.5  # Else random columns would be paid for bringing it back to guessing.
    own = Gains.of(game.masks, worths, singly, facts["test_ratio"])
    alike = {name: party["copies"] for name, party in facts["parties"].items()}
    claimant = singly if evidence.first_rules else claimants(alike)
    distinct = list(dict.fromkeys(claimant))
    gains = Gains.of(game.masks, worths, distinct, facts["test_ratio"])
    place = np.array([distinct.index(mask) for mask in claimant])
    # Copies divide their claim and award as their own claims stand, or else equally.
    weights = np.maximum(own.mean_claims, 1e-12)
    part = weights / np.bincount(place, weights)[place]

    def by_party(figures: np.ndarray) -> np.ndarray:
        return (figures[place].T * part).T

    paid, shapley = (divide(gains.estate, gains.mean_claims, r) for r in (facts["rule"], "shapley"))
    awards, shares = map(
        by_party, map(_including, gains.award_intervals(facts["rule"]), (paid.awards, paid.shares))
    )
    retrained = semivalue(worths, "shapley") if facts["retrain"] else None
    figures = {
        "repeats": game.rounds,
        "trainings": scores.size,
        "level": LEVEL,
        "active_score": float(scores[:, 0].mean()),
        "federated_score": float(scores[:, -1].mean()),
        "estate": gains.estate,
        "estate_interval": gains.interval(gains.estates).tolist() if game.rounds > 1 else None,
        "surplus": paid.surplus,
    }
    # Without a positive estate, the whole budget is unclaimed.
    total, unclaimed = (gains.estate, paid.surplus) if gains.estate > 0 else (1, 1)
    valuation = Valuation(
        *(by_party(paid.awards), _explanation({**facts, **figures}), total, unclaimed),
        intervals=shares,
        figures=figures,
        party_figures={
            "claim": by_party(np.maximum(paid.claims, 0)),
            "raw_claim": own.mean_claims,
            "claim_interval": own.interval(own.claims),
            "award": by_party(paid.awards),
            "award_interval": awards,
            "shapley": by_party(shapley.awards),
            "shapley_stderr": None if shapley.stderr is None else by_party(shapley.stderr),
            "retrained_shapley": None if retrained is None else retrained.mean(axis=0),
            "retrained_shapley_interval": None if retrained is None else gains.interval(retrained),
            "like_noise": own.like_noise if game.rounds > 1 else None,
        },
        notes=[*paid.notes, *shapley.notes, *_copies_notes(list(alike), distinct)],
    )
    if evidence.first_rules or gains.interval(gains.estates)[0] > 0:
        return valuation
    if game.rounds < 2:
        return valuation.withheld("one split cannot tell a gain from noise; raise --repeats to pay")
    low, high = gains.interval(gains.estates)
    return valuation.withheld(
        f"what the parties add cannot be told from noise. Their gain in {title(facts['metric'])} "
        f"is {gains.estate:.4f}, with a 95% interval of {low:.4f} to {high:.4f}"
    )


def _copies_notes(names: list[str], claimants: list[int]) -> Iterator[str]:
    for mask in (mask for mask in claimants if mask.bit_count() > 1):
        members = " and ".join(repr(name) for at, name in enumerate(names) if mask >> at & 1)
        yield f"{members} are copies, so they share one claim: what their columns add together."


def _including(intervals: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Drawn intervals, widened to hold a point that lies at the rule's extreme."""
    return np.column_stack(
        [np.minimum(intervals[:, 0], points), np.maximum(intervals[:, 1], points)]
    )


def _explanation(facts: Mapping[str, Any]) -> Explanation:
    metric, rule, splits = facts["metric"], facts["rule"], counted(facts["repeats"], "split")
    alone, everyone = (score_text(metric, facts[f"{key}_score"]) for key in ("active", "federated"))
    label = f"Label: {facts['label']}, in {counted(facts['rows'], 'row')}."
    if facts["positive"]:
        sides = some(facts["positive"], 8), facts["positive_rows"], some(facts["negative"], 8)
        label += " Positive class: {} ({:,} rows), against {}.".format(*sides)
    estate = f"Estate: {facts['estate']:.4f}"
    if facts["estate_interval"]:
        estate += " (95% interval {:.4f} to {:.4f})".format(*facts["estate_interval"])
    kept = "The label's holder keeps the rest, since the parties' claims do not cover the gain."
    worth = f"{'minus ' * facts['lower_is_better']}its model's test {title(metric)}"
    held = [f"{name} holds {', '.join(p['columns'])}." for name, p in facts["parties"].items()]
    return Explanation(
        subject=facts["label"],
        summary=[
            label,
            f"Test {title(metric)}, mean of {splits}: {facts['active_score']:.4f} for the active "
            f"party alone, {facts['federated_score']:.4f} with every party.",
            f"{estate}, divided by the {rule} rule.",
        ],
        why=[
            f"With its own columns, the holder of {facts['label']!r} predicts it with a test "
            f"{title(metric)} of {alone}. With every party's columns that becomes {everyone}. The "
            "shares divide this gain. Each party claims what its columns add by themselves, and "
            f"the {rule} rule settles the claims.{explained(metric)}",
            *[kept] * bool(facts["surplus"] or facts["estate"] <= 0),
        ],
        columns=_COLUMNS,
        conventions=[
            *held,
            f"metric = {metric}: a coalition is worth {worth}",
            f"rule = {rule}: {_MEANINGS[rule]}",
            f"Scores are the mean of {splits}, each testing on {facts['test_size']:.0%} of the "
            f"rows (seed {facts['seed']}).",
            f"The model is linear, with an L2 penalty of inverse strength {facts['c']:g}.",
        ],
        steps=_STEPS,
        csv_keys=("name", "claim", "award", "share"),
        retained="Kept by the label's holder",
    )
