"""This module turns the options of a report or an export into the settings that it follows."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any

from fedsweep.errors import InputError
from fedsweep.games.estimators import MAX_BUDGET
from fedsweep.results.axes import paid_metric
from fedsweep.results.record import Record
from fedsweep.sweep.valuation.conventions import Conventions, stored_report_options


@dataclass(frozen=True)
class ReportSettings:
    """The conventions by which a report turns scores into shares, and the methods that it adds."""

    conventions: Conventions
    """The conventions of the paper's tables and figures, which follow the config's ``report``."""
    paying: Conventions
    """The conventions of everything that is said about a budget. They are those of a payout."""
    concepts: tuple[Conventions, ...] = ()
    """``paying`` again, with each solution concept that was asked for."""
    estimator_budgets: tuple[int, ...] = ()
    """The budgets at which every estimator is tried on the stored exact games."""

    @classmethod
    def of(cls, record: Record, options: Mapping[str, Any]) -> "ReportSettings":
        """Return the settings for the sweep in ``record``: ``options``, or else its config's."""
        return cls.parse(stored_report_options(record), options, paid_metric(record.plan()))

    @classmethod
    def parse(
        cls, config: Mapping[str, Any], options: Mapping[str, Any], metric: str
    ) -> "ReportSettings":
        """Return the settings from a config's ``report`` section and the options that override it.

        ``metric`` is the sweep's default utility. Of several concepts, the first is the report's
        own, and all are compared in the table of methods.
        """
        given = {key: value for key, value in options.items() if value is not None}
        merged = {**config, **given}
        concepts = _as_list(merged.get("concept"))
        if not concepts and "concept" in given:
            raise InputError("the list of concepts is empty")

        def conventions(chosen: Mapping[str, Any], concept: Any) -> Conventions:
            """Return the conventions that ``chosen`` asks for, with one solution concept."""
            others = {key: chosen[key] for key in chosen if key != "estimator_budget"}
            return Conventions.parse(others | {"concept": concept}, metric)

        first = concepts[0] if concepts else None
        for_payout = given | {"round_scale": "none"}
        return cls(
            conventions=conventions(merged, first),
            paying=conventions(for_payout, first if "concept" in given else None),
            concepts=_with_distinct_names([conventions(for_payout, each) for each in concepts]),
            estimator_budgets=_checked_budgets(_as_list(merged.get("estimator_budget"))),
        )


def _as_list(given: Any) -> list[Any]:
    """Return an option that takes one value or several as a list, which is empty for None."""
    # yamlfile.as_list would load pydantic, which reading a folder must not do.
    if given is None:
        return []
    return list(given) if isinstance(given, list | tuple) else [given]


def _with_distinct_names(concepts: list[Conventions]) -> tuple[Conventions, ...]:
    """Drop repeated concepts, and number different functions that share a name, as lambdas do."""
    named = []
    seen: Counter[str] = Counter()
    for place, each in enumerate(concepts):
        if each not in concepts[:place]:
            seen[each.concept] += 1
            number = seen[each.concept]
            named.append(replace(each, concept=f"{each.concept} {number}") if number > 1 else each)
    return tuple(named)


def _checked_budgets(budgets: list[Any]) -> tuple[int, ...]:
    """Return estimators' budgets in rising order, and refuse one that is no number in range."""
    for budget in budgets:
        if not isinstance(budget, Integral) or not 2 <= int(budget) <= MAX_BUDGET:
            raise InputError(
                f"an estimator's budget is a whole number of coalitions from 2 to {MAX_BUDGET:,}, "
                f"not {budget!r}"
            )
    return tuple(sorted(set(map(int, budgets))))
