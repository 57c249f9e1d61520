"""Values a vertical federation's parties, by dividing their joint gain by a bankruptcy rule."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from fedsweep.errors import counted, join_at_most
from fedsweep.games.division import Division, divide
from fedsweep.games.game import Game, Scale, coalitions_from_masks
from fedsweep.games.semivalues import solve as semivalue
from fedsweep.metrics import METRICS, metric_definition, score_text, title
from fedsweep.statements.evidence import RULES, Evidence
from fedsweep.statements.valuation import (
    AMOUNT,
    CONFIDENCE_INTERVAL,
    SHARE,
    Explanation,
    StatementColumn,
    Valuation,
)
from fedsweep.tables.joins import UNMATCHED
from fedsweep.vertical import cautions
from fedsweep.vertical.claims import LEVEL, Gains
from fedsweep.vertical.config import PayoutConfig
from fedsweep.vertical.copies import claimant_masks, find_copies
from fedsweep.vertical.parties import VerticalData
from fedsweep.vertical.trials import Trials, run_trials

_RULE_DESCRIPTIONS = {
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
        "claim_interval", "Claim's interval", "{:.4f}", "the claim's 95% interval on other rows"
    ),
    StatementColumn(
        "award", "Award", "{:.4f}", "the part of the gain that the rule gives the party"
    ),
    StatementColumn(
        "shapley", "Shapley", "{:.4f}", "the Shapley value of the same claims, for comparison"
    ),
    SHARE,
    AMOUNT,
    CONFIDENCE_INTERVAL,
    StatementColumn(
        "retrained_shapley", "Retrained Shapley", "{:.4f}", "that of training every coalition"
    ),
]
_STEPS = (
    "tables/utilities.csv holds each model's score on each split. A coalition is a bit mask of "
    "parties, the first in the table being bit 0. The label's holder is in each, and alone in 0.",
    "The estate is the mean score of all parties less that of coalition 0, or less 0.5 if that is "
    "an AUC below 0.5. A party's claim is the mean score of its own coalition less that of "
    "coalition 0, or zero if that is negative. Copies make one claim together, and divide its "
    "award in proportion to their own.",
    "A claim whose 95% interval reaches zero is discounted. It is multiplied by (claim / margin)², "
    "where the margin is half the width of that interval.",
    "The rule turns estate and claims into awards. A party's share is its award over the estate, "
    "if the estate's 95% interval lies above zero.",
)


def measure(
    config: PayoutConfig, data: VerticalData, progress: Callable[[int, int], None] | None
) -> Evidence:
    """Train the active party alone, with each passive party and with all, on every split.

    Return the models' test scores, with the facts about the data that a statement shows.
    ``progress`` is called with the number of trainings done and their total.
    """
    names = list(data.parties)
    reference = cautions.reference_metric(data)
    metric = config.metric or reference
    lower_is_better = METRICS[metric].lower_is_better
    trials = run_trials(data, config, config.seed, progress=progress, metrics=(metric, reference))
    cautions.refuse_perfect_parties(data, trials)
    copies = find_copies(trials.likeness, names)
    masks, scores = _add_joint_claimants(config, data, trials, metric, copies)
    facts = {
        "rules": RULES,
        "kind": "vertical",
        "method": "vertical",
        "metric": metric,
        "lower_is_better": lower_is_better,
        **config.model_dump(include={"rule", "test_size", "c", "seed", "retrain"}),
        "test_ratio": trials.test_ratio,
        **_data_facts(data, copies),
        "notes": data.log.notes,
        "warnings": [*data.log.warnings, *cautions.payout_warnings(config, data, trials, metric)],
    }
    coalitions = coalitions_from_masks(masks, len(names))
    game = Game(coalitions, {metric: scores}, {metric: Scale(lower_is_better)}, "claims")
    return Evidence(facts, {"": [game]})


def _add_joint_claimants(
    config: PayoutConfig,
    data: VerticalData,
    trials: Trials,
    metric: str,
    copies: Mapping[str, list[str]],
) -> tuple[list[int], np.ndarray]:
    """Return coalitions and their test scores, adding one for each group of duplicate parties.

    ``copies`` maps each party to those whose columns give nearly the same predictions. Such a group
    is paid as one, so a model is trained on its columns together, unless ``trials``, which holds
    the scores so far, has it already.

    The results are the coalitions' bit masks and their ``metric`` as (splits, coalitions). The
    coalition of all parties is last.
    """
    masks = trials.coalitions
    scores = trials.scores[metric]
    untrained = sorted(set(claimant_masks(copies)) - set(masks))
    if not untrained:
        return masks, scores
    added = run_trials(data, config, config.seed, untrained, metrics=[metric]).scores[metric]
    return [*masks[:-1], *untrained, masks[-1]], np.c_[scores[:, :-1], added, scores[:, -1]]


def _data_facts(data: VerticalData, copies: Mapping[str, list[str]]) -> dict[str, Any]:
    """Return a description of a vertical federation's data as a dict, to save with a payout.

    It has the label's name and classes ("label", "classes", "positive", "negative"), counts
    ("rows", "positive_rows", "groups"), the rows that were left out ("dropped", "unmatched"), all
    "columns", and those of the "active" party and of the other "parties". Each of the latter also
    lists its ``copies``: the parties whose columns give nearly the same predictions.
    """
    labels = data.labels
    dropped = data.log.dropped
    return {
        "label": labels.name,
        "classes": labels.classes,
        "positive": labels.positive,
        "negative": labels.negative,
        "rows": len(labels.values),
        "positive_rows": int(labels.values.sum()) if labels.positive else 0,
        "groups": None if data.groups is None else int(data.groups.max()) + 1,
        "columns": data.columns,
        "dropped": [
            {"file": rows.file, "reason": rows.reason, "rows": len(rows.lines)} for rows in dropped
        ],
        "unmatched": {rows.file: len(rows.lines) for rows in dropped if rows.reason == UNMATCHED},
        "active": [column.name for column in data.active],
        "parties": {
            name: {"columns": [column.name for column in columns], "copies": copies[name]}
            for name, columns in data.parties.items()
        },
    }


class _Claims:
    """The parties' claims on the gain, where parties that are copies form a single claimant.

    Attributes:
        utilities: The models' scores with the sign that makes higher better, (splits, coalitions).
        of_parties: The gains if every party claimed by itself.
        claimants: The bit mask of each claimant's parties.
        of_claimants: The gains that the bankruptcy rule divides.
    """

    def __init__(self, evidence: Evidence) -> None:
        """Compute how much each passive party raises the label holder's test score.

        ``evidence`` holds the coalitions' test scores. Parties whose columns give nearly the same
        predictions are paid as one, so the gain of each such group is computed too. The exception
        is scores that were saved under the first edition of the payout rules, where every party
        stands by itself.
        """
        facts = evidence.facts
        (game,) = evidence.games[""]
        self.utilities = game.worths(facts["metric"])
        below_chance = facts["metric"] == "auc" and self.utilities[:, 0].mean() < 0.5
        if below_chance and not evidence.first_rules:
            # Otherwise random columns would be paid for bringing the AUC back up to guessing.
            self.utilities[:, 0] = 0.5
        singletons = [1 << party for party in range(game.players)]
        self.of_parties = Gains.of(game.masks, self.utilities, singletons, facts["test_ratio"])

        copies = {name: party["copies"] for name, party in facts["parties"].items()}
        mask_by_party = singletons if evidence.first_rules else claimant_masks(copies)
        self.claimants = list(dict.fromkeys(mask_by_party))
        self.of_claimants = Gains.of(
            game.masks,
            self.utilities,
            self.claimants,
            facts["test_ratio"],
            facts.get("rules", 1) >= 3,
        )
        self._claimant_of = np.array([self.claimants.index(mask) for mask in mask_by_party])
        # Copies divide their claim and award as their own claims stand, or else equally.
        weights = np.maximum(self.of_parties.mean_claims, 1e-12)
        self._fractions = weights / np.bincount(self._claimant_of, weights)[self._claimant_of]

    def split_among_parties(self, figures: np.ndarray) -> np.ndarray:
        """Turn an array with a row for each group of parties into one with a row for each party.

        A group is one party, or several that are paid as one because their columns give nearly the
        same predictions. Its row of ``figures``, such as its award or its share, is divided among
        its members in proportion to the gain in score that each gives alone.
        """
        return (figures[self._claimant_of].T * self._fractions).T


def solve(evidence: Evidence) -> Valuation:
    """Return each party's award: its part of the joint gain, under the chosen bankruptcy rule.

    Nobody is paid unless the 95% interval of the joint gain lies above zero.

    ``evidence`` holds the coalitions' test scores. A bankruptcy rule, such as the Talmud rule,
    divides the joint gain according to the gain that each party gives alone.
    """
    facts = evidence.facts
    (game,) = evidence.games[""]
    claims = _Claims(evidence)
    gains = claims.of_claimants
    paid = divide(gains.estate, gains.paid_claims, facts["rule"])
    shapley = divide(gains.estate, gains.paid_claims, "shapley")
    award_intervals, share_intervals = gains.award_intervals(facts["rule"])
    figures = _overall_figures(game, facts["metric"], gains, paid)
    has_estate = gains.estate > 0  # Without one, the whole budget is unclaimed.
    valuation = Valuation(
        values=claims.split_among_parties(paid.awards),
        explanation=_explain({**facts, **figures}),
        total=gains.estate if has_estate else 1,
        unclaimed=paid.surplus if has_estate else 1,
        intervals=claims.split_among_parties(_widen_to_include(share_intervals, paid.shares)),
        figures=figures,
        party_figures=_party_figures(claims, paid, shapley, award_intervals, facts["retrain"]),
        notes=[*paid.notes, *shapley.notes, *_copy_notes(list(facts["parties"]), claims.claimants)],
    )

    low, high = gains.interval(gains.estates)
    if evidence.first_rules or low > 0:
        return valuation
    if game.rounds < 2:
        return valuation.withheld("one split cannot tell a gain from noise; raise --repeats to pay")
    return valuation.withheld(
        f"what the parties add cannot be told from noise. Their gain in {title(facts['metric'])} "
        f"is {gains.estate:.4f}, with a 95% interval of {low:.4f} to {high:.4f}"
    )


def _overall_figures(game: Game, metric: str, gains: Gains, paid: Division) -> dict[str, Any]:
    """Return a payout report's figures on the whole federation, as a dict for JSON.

    They include the numbers of splits and trainings, the mean ``metric`` of the active party alone
    and with everyone, and the estate (the joint gain) with its interval. ``game`` holds the
    coalitions' scores, and ``paid`` is the division of the estate.
    """
    scores = game.scores[metric]
    return {
        "repeats": game.rounds,
        "trainings": scores.size,
        "level": LEVEL,
        "active_score": float(scores[:, 0].mean()),
        "federated_score": float(scores[:, -1].mean()),
        "estate": gains.estate,
        "estate_interval": gains.interval(gains.estates).tolist() if game.rounds > 1 else None,
        "surplus": paid.surplus,
    }


def _party_figures(
    claims: _Claims, paid: Division, shapley: Division, award_intervals: np.ndarray, retrain: bool
) -> dict[str, Any]:
    """Return the passive parties' figures for a payout report, as arrays by party or as None.

    "raw_claim" is the gain in score that a party gives alone, and "like_noise" says whether its
    "claim_interval" reaches zero. "claim" is its discounted part of its group's gain, at least 0.
    "award" and "award_interval" are its part of the joint gain by the chosen rule, and "shapley"
    and "shapley_stderr" are that by the Shapley value. With ``retrain``, every coalition was
    trained, so "retrained_shapley" and its interval give the Shapley value of the real scores.

    A group is a party, or several duplicates that are paid as one. ``claims`` has the gains. The
    two divisions ``paid`` and ``shapley``, and ``award_intervals``, are by group.
    """
    by_party = claims.split_among_parties
    singly = claims.of_parties
    retrained = semivalue(claims.utilities, "shapley") if retrain else None
    return {
        "claim": by_party(np.maximum(paid.claims, 0)),
        "raw_claim": singly.mean_claims,
        "claim_interval": singly.interval(singly.claims),
        "award": by_party(paid.awards),
        "award_interval": by_party(_widen_to_include(award_intervals, paid.awards)),
        "shapley": by_party(shapley.awards),
        "shapley_stderr": None if shapley.stderr is None else by_party(shapley.stderr),
        "retrained_shapley": None if retrained is None else retrained.mean(axis=0),
        "retrained_shapley_interval": None if retrained is None else singly.interval(retrained),
        "like_noise": singly.like_noise if len(singly.estates) > 1 else None,
    }


def _copy_notes(names: list[str], claimants: list[int]) -> Iterator[str]:
    """Yield a note for each group of parties that are paid as one because they are copies.

    ``claimants`` has a bit mask over the parties' ``names`` for each group. A group of one gets no
    note.
    """
    for mask in claimants:
        if mask.bit_count() > 1:
            members = " and ".join(repr(name) for bit, name in enumerate(names) if mask >> bit & 1)
            yield f"{members} are copies, so they share one claim: what their columns add together."


def _widen_to_include(intervals: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Widen each row of (low, high) so that it contains its point.

    A simulated interval can miss an award that lies at the extreme of what its rule allows.
    """
    return np.column_stack(
        [np.minimum(intervals[:, 0], points), np.maximum(intervals[:, 1], points)]
    )


def _explain(facts: Mapping[str, Any]) -> Explanation:
    """Return the text and table columns with which a payout report explains the parties' shares.

    ``facts`` is the dict of measured results and settings.

    The text gives the label holder's test score alone and with all passive parties, the rule that
    divides that gain, the method's settings, and how to check the result.
    """
    return Explanation(
        subject=facts["label"],
        summary=_summary_lines(facts),
        why=_reason_paragraphs(facts),
        columns=_COLUMNS,
        conventions=_convention_lines(facts),
        steps=_STEPS,
        csv_keys=("name", "claim", "award", "share"),
        retained="Kept by the label's holder",
    )


def _summary_lines(facts: Mapping[str, Any]) -> list[str]:
    """Return a line each on the label, the test scores and the joint gain, for a payout report.

    ``facts`` is the dict of measured results and settings.
    """
    label = f"Label: {facts['label']}, in {counted(facts['rows'], 'row')}."
    if facts["positive"]:
        label += (
            f" Positive class: {join_at_most(facts['positive'], 8)} "
            f"({facts['positive_rows']:,} rows), "
            f"against {join_at_most(facts['negative'], 8)}."
        )
    scores = (
        f"Test {title(facts['metric'])}, mean of {counted(facts['repeats'], 'split')}: "
        f"{facts['active_score']:.4f} for the active party alone, "
        f"{facts['federated_score']:.4f} with every party."
    )
    estate = f"Estate: {facts['estate']:.4f}"
    if facts["estate_interval"]:
        low, high = facts["estate_interval"]
        estate += f" (95% interval {low:.4f} to {high:.4f})"
    return [label, scores, f"{estate}, divided by the {facts['rule']} rule."]


def _reason_paragraphs(facts: Mapping[str, Any]) -> list[str]:
    """Return the paragraphs of a payout report that explain why the parties get their shares.

    They give the label holder's test score alone and with every party's columns, and name the rule
    that divides this gain. If some of it is left unpaid, they say that the label holder keeps it.
    ``facts`` is the dict of measured results and settings.
    """
    metric = facts["metric"]
    alone = score_text(metric, facts["active_score"])
    everyone = score_text(metric, facts["federated_score"])
    paragraphs = [
        f"With its own columns, the holder of {facts['label']!r} predicts it with a test "
        f"{title(metric)} of {alone}. With every party's columns that becomes {everyone}. The "
        "shares divide this gain. Each party claims what its columns add by themselves, and "
        f"the {facts['rule']} rule settles the claims.{metric_definition(metric)}"
    ]
    if facts["surplus"] or facts["estate"] <= 0:
        paragraphs.append(
            "The label's holder keeps the rest, since the parties' claims do not cover the gain."
        )
    return paragraphs


def _convention_lines(facts: Mapping[str, Any]) -> list[str]:
    """Return a payout report's lines on each party's columns, and on how the parties were valued.

    The latter name the metric, the rule that divides the gain, the train/test splits and the model.
    ``facts`` is the dict of measured results and settings.
    """
    metric = facts["metric"]
    rule = facts["rule"]
    sign = "minus " if facts["lower_is_better"] else ""
    holdings = [
        f"{name} holds {', '.join(party['columns'])}." for name, party in facts["parties"].items()
    ]
    return [
        *holdings,
        f"metric = {metric}: a coalition is worth {sign}its model's test {title(metric)}",
        f"rule = {rule}: {_RULE_DESCRIPTIONS[rule]}",
        f"Scores are the mean of {counted(facts['repeats'], 'split')}, each testing on "
        f"{facts['test_size']:.0%} of the rows (seed {facts['seed']}).",
        f"The model is linear, with an L2 penalty of inverse strength {facts['c']:g}.",
    ]
