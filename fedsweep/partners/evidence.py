"""Measuring what each partner's rows are worth, from the sums of its file or its summary."""

from typing import Any

import numpy as np

from fedsweep.clients.consortium import Consortium
from fedsweep.clients.ridge import Ridge, Z
from fedsweep.errors import InputError
from fedsweep.games.estimators import from_sample, sample
from fedsweep.games.shares import positive_shares
from fedsweep.statements.evidence import RULES, Evidence
from fedsweep.tables.notices import Log

_WORK = 3e10
"""Multiplications to spend on the intervals, and again on the Shapley value of partners."""


def measure(consortium: Consortium, pooled: bool, log: Log) -> Evidence:
    """Return each partner's value and its interval, with the facts that a statement shows."""
    if pooled and consortium.kind == "time":
        raise InputError("times are compared within each partner, so --pooled does not apply")
    pooled = pooled or consortium.kind == "classes"
    (ridge, bent), count = consortium.ridge(pooled), len(consortium.partners)
    gain, (width, outputs) = ridge.worth(np.ones(count)), ridge.model.shape
    draws = int(np.clip(_WORK / width**2 / (2 * count + 200 * outputs), 60, 400))
    tails = np.quantile(positive_shares(ridge.redrawn(draws)), [0.025, 0.975], axis=0)
    share = positive_shares(ridge.values)
    figures = {
        "value": ridge.values,
        "share_interval": np.c_[np.minimum(tails[0], share), np.maximum(tails[1], share)],
        **_by_partners(ridge),
    }
    parties = {
        name: {"client": at, "size": sums.rows, "rows": sums.rows, "cases": sums.cases}
        | {"missing": sums.missing}
        | {key: None if rows is None else rows[at].tolist() for key, rows in figures.items()}
        for at, (name, sums) in enumerate(consortium.partners.items())
    }
    facts: dict[str, Any] = {
        **{"rules": RULES, "kind": "horizontal", "method": "rows", "origin": "named"},
        **{"metric": "r2", "lower_is_better": False},
        "sweep": f"predicting {consortium.label}" if consortium.label else "partners",
        **{"outcome": consortium.kind, "pooled": pooled, "features": width, "nonlinear": bent},
        "penalty": float(ridge.penalty),
        "test_rows": consortium.test and consortium.test.rows,
        "scores": {"base_rate": 0.0, "everyone": gain},
        "gain_interval": [gain - Z * ridge.gain_error, gain + Z * ridge.gain_error],
        "summaries": None,
        "parties": parties,
        **{"notes": log.notes, "warnings": log.warnings},
    }
    return Evidence(facts, {})


def _by_partners(ridge: Ridge) -> dict[str, np.ndarray | None]:
    """Each one's gain alone, the gain without it, and its Shapley value, unless too slow."""
    count, width = ridge.diagonal.shape
    affordable = _WORK / width**2 / (2 * count + 2 * width)

    def worths(coalitions: np.ndarray) -> np.ndarray:
        return np.array([ridge.worth(members.astype(float)) for members in coalitions])

    found: dict[str, np.ndarray | None] = dict.fromkeys(("alone", "without", "shapley"))
    if affordable >= 2 * count:
        found["alone"], found["without"] = worths(np.eye(count)), worths(1 - np.eye(count))
    if affordable >= min(2**count, 8 * count):
        budget = int(min(affordable, max(1024, 16 * count)))
        coalitions, game, method = sample(
            worths, count, max(budget, 2 * count + 2), 0, "regression"
        )
        found["shapley"] = from_sample(method, coalitions, game).values
    return found
