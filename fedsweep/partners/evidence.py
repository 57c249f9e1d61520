"""Measures what each partner's rows are worth, from the sums of its file or its summary."""

from itertools import compress
from typing import Any

import numpy as np

from fedsweep.clients.consortium import Consortium
from fedsweep.clients.ridge import Ridge, Z
from fedsweep.clients.signal import LEAST_P_VALUE, p_value
from fedsweep.errors import InputError
from fedsweep.games.estimators import from_sample, sample
from fedsweep.games.shares import positive_shares
from fedsweep.statements.evidence import RULES, Evidence
from fedsweep.tables.notices import Log

_MULTIPLICATIONS = 3e10
"""The work to spend on the confidence intervals, and again on the Shapley value of partners."""
_UNUSUAL_MEAN = 1.5
"""A column is unusual at a partner if its mean lies this many deviations from the others'."""


def measure(consortium: Consortium, pooled: bool, log: Log) -> Evidence:
    """Fit a ridge model to all partners' rows, and return each partner's part of its R².

    ``consortium`` holds each partner's means and sums of products. With ``pooled``, differences
    between the partners count as well as patterns within each.

    The result's ``facts`` is a dict for a payout report. It has each partner's value and the 95%
    interval of its share under "parties", the model's R² under "scores" and "gain_interval", the
    "p_value" of a test against no signal, the model's settings, and the notes and warnings in
    ``log``.
    """
    if pooled and consortium.kind == "time":
        raise InputError("times are compared within each partner, so --pooled does not apply")
    ridge, nonlinear = consortium.ridge(pooled)
    gain = ridge.worth(np.ones(len(consortium.partners)))
    parties = _describe_partners(consortium, ridge)
    gain_interval = gain + Z * ridge.gain_error * np.array([-1, 1])
    facts: dict[str, Any] = {
        "rules": RULES,
        "kind": "horizontal",
        "method": "rows",
        "origin": "named",
        "metric": "r2",
        "lower_is_better": False,
        "sweep": f"predicting {consortium.label}" if consortium.label else "partners",
        "outcome": consortium.kind,
        "pooled": pooled,
        "features": len(ridge.coefficients),
        "nonlinear": nonlinear,
        "penalty": float(f"{ridge.penalty:.6g}"),
        "test_rows": consortium.test.rows if consortium.test else None,
        "scores": {"base_rate": 0.0, "everyone": _rounded(gain, "everyone")},
        "gain_interval": _rounded(gain_interval, "gain_interval"),
        "p_value": float(f"{max(p_value(ridge), LEAST_P_VALUE):.3g}"),
        "summaries": None,
        "parties": parties,
        "notes": log.notes,
        "warnings": log.warnings,
    }
    return Evidence(facts, {})


def decimals_of(key: str) -> int:
    """Return the decimals to which a figure is stated.

    Figures are rounded, so that every machine states the same ones, whatever its BLAS library.
    """
    return {"value": 9, "everyone": 9, "share_interval": 4}.get(key, 6)


def _rounded(figures: Any, key: str) -> Any:
    """Return a number or an array as a float or a list, with as many decimals as its key gets."""
    return (np.round(figures, decimals_of(key)) + 0.0).tolist()


def _describe_partners(consortium: Consortium, ridge: Ridge) -> dict[str, dict[str, Any]]:
    """Return a dict of figures for each partner, by name and ready to save as JSON.

    Its keys are "client" (an index), "size" and "rows" (both the number of rows), "cases" (positive
    labels), "missing" (the fraction of empty cells), "value" (its part of the model's R²),
    "share_interval" (a 95% interval of its share of the payout), "alone" and "without" (the R² with
    only its rows and with only the others'), and "shapley" (its Shapley value).

    The others explain a low value. They are "slope" and "slope_stderr" (how strongly its labels
    follow the model), "information" (how much the model's predictions vary over its rows), both
    against an average of 1, and "unusual_columns" (where its population differs from the others').

    ``consortium`` holds each partner's counts and sums, and ``ridge`` is the model fitted to them.
    """
    slopes, slope_errors = ridge.slopes
    information = ridge.explained / ridge.counts
    figures = {
        "value": ridge.values,
        "share_interval": _share_intervals(ridge),
        **_coalition_figures(ridge),
        "slope": slopes,
        "slope_stderr": slope_errors.clip(max=100),
        "information": information / max(np.average(information, weights=ridge.counts), 1e-300),
    }
    parties = {}
    for index, (name, sums) in enumerate(consortium.partners.items()):
        party: dict[str, Any] = {
            "client": index,
            "size": sums.rows,
            "rows": sums.rows,
            "cases": sums.cases,
            "missing": sums.missing,
        }
        for key, by_partner in figures.items():
            party[key] = None if by_partner is None else _rounded(by_partner[index], key)
        if consortium.kind == "classes":
            party["one_class"] = bool(
                sums.means[consortium.linear + consortium.nonlinear :].max() == 1
            )
        parties[name] = party | {"unusual_columns": _unusual_columns(consortium, name)}
    return parties


def _unusual_columns(consortium: Consortium, partner: str) -> list[str]:
    """Return the columns in which a partner's mean lies far from the other partners' mean."""
    if not consortium.columns:
        return []
    features = slice(consortium.linear)
    others = [sums for name, sums in consortium.partners.items() if name != partner]
    counts = [sums.count for sums in others]
    means = np.array([sums.means[features] for sums in others])
    mean = np.average(means, 0, counts)
    within = sum(sums.products.diagonal()[features] for sums in others) / sum(counts)
    variance = within + np.average(np.square(means - mean), 0, counts)
    offsets = np.abs(consortium.partners[partner].means[features] - mean)
    # The floor keeps out rare categories, whose deviation is small.
    unusual = offsets > _UNUSUAL_MEAN * np.sqrt(variance.clip(0.1))
    return sorted(set(compress(consortium.columns, unusual)))


def _share_intervals(ridge: Ridge) -> np.ndarray:
    """Return each share's simulated 95% interval, (partners, 2), widened to contain the share.

    A share is a partner's fraction of the payout. ``ridge`` is the model of all partners' rows,
    whose values are simulated again with new noise.
    """
    partners = len(ridge.counts)
    width, outputs = ridge.coefficients.shape
    affordable = _MULTIPLICATIONS / width**2 / (2 * partners + 200 * outputs)
    draws = int(np.clip(affordable, 60, 400))
    low, high = np.quantile(positive_shares(ridge.simulate_values(draws)), [0.025, 0.975], axis=0)
    shares = positive_shares(ridge.values)
    return np.c_[np.minimum(low, shares), np.maximum(high, shares)]


def _coalition_figures(ridge: Ridge) -> dict[str, np.ndarray | None]:
    """Return the ridge model's R² for coalitions of partners, and their Shapley values.

    The key "alone" has the R² with only one partner's rows, "without" the R² with all the others'
    rows, and "shapley" the Shapley value of R². Each is an array by partner, or None if computing
    it would take too long.
    """
    partners, width = ridge.gram_diagonals.shape
    affordable_coalitions = _MULTIPLICATIONS / width**2 / (2 * partners + 2 * width)

    def utilities(coalitions: np.ndarray) -> np.ndarray:
        """Return the R² of each coalition in a matrix of (coalitions, partners)."""
        return np.array([ridge.worth(members.astype(float)) for members in coalitions])

    figures: dict[str, np.ndarray | None] = {"alone": None, "without": None, "shapley": None}
    if affordable_coalitions >= 2 * partners:
        figures["alone"] = utilities(np.eye(partners))
        figures["without"] = utilities(1 - np.eye(partners))
    if affordable_coalitions >= min(2**partners, 8 * partners):
        budget = int(min(affordable_coalitions, max(1024, 16 * partners)))
        budget = max(budget, 2 * partners + 2)
        coalitions, scores, method = sample(utilities, partners, budget, 0, "regression")
        figures["shapley"] = from_sample(method, coalitions, scores).values
    return figures
