"""Warns, before a sweep runs, of what its results will not be able to show."""

from collections import defaultdict
from collections.abc import Iterator
from math import comb
from typing import Any, cast

from fedsweep.errors import counted
from fedsweep.runner.study import Run
from fedsweep.sweep.analysis.significance import too_few_replicates
from fedsweep.sweep.equivalent_strategies import find_equivalent_strategies


def cautions(runs: list[Run]) -> list[str]:
    """Return warnings about equivalent strategies and too few replicates among planned runs."""
    equivalents = []
    distinct: set[str] = set()
    for settings in _settings_by_strategy(runs):
        repeated = find_equivalent_strategies(settings)
        equivalents.append(repeated)
        distinct |= settings.keys() - repeated.keys()
    return [*_warn_of_equivalents(equivalents), *_warn_of_few_repeats(runs, len(distinct))]


def _settings_by_strategy(runs: list[Run]) -> list[dict[str, dict[str, Any]]]:
    """Return, for each dataset and point of the grid, one run's settings by strategy label.

    The grid is the config's section that lists values to try for any further settings, and a point
    is one combination of them.
    """
    settings: dict[Any, dict[str, dict[str, Any]]] = defaultdict(dict)
    for run in runs:
        dataset_and_point = cast(tuple[Any, ...], run.group)[:2]
        if run.axes["strategy"] not in settings[dataset_and_point]:
            settings[dataset_and_point][run.axes["strategy"]] = run.spec.settings
    return list(settings.values())


def _warn_of_equivalents(equivalents: list[dict[str, str]]) -> Iterator[str]:
    """Yield a warning for each pair of equivalent strategies.

    Each dict is for one part of the grid, and maps a strategy to the earlier one that it repeats.
    """
    pairs = dict.fromkeys(pair for part in equivalents for pair in part.items())
    for repeat, first in pairs:
        always = all(part.get(repeat) == first for part in equivalents)
        where = "with these settings" if always else "in part of this grid"
        yield (
            f"{repeat} is the same rule as {first} {where}. Both are run, and the report's "
            "averages over strategies count them once."
        )


def _warn_of_few_repeats(runs: list[Run], strategies: int) -> Iterator[str]:
    """Yield a warning if runs are repeated too seldom to compare this many distinct strategies."""
    repeats = _count_repeats(runs)
    pairs = comb(strategies, 2)
    if not repeats:
        untested = ", and no difference between strategies can be tested" if pairs else ""
        yield (
            "Nothing is repeated on the same clients, so run-to-run variation cannot be "
            f"measured{untested}. Set replicates: 3 for that."
        )
    elif too_few_replicates(repeats, pairs):
        yield (
            f"With so few replicates, no difference among {counted(pairs, 'pair')} of strategies "
            "could be significant. Add replicates or seeds."
        )


def _count_repeats(runs: list[Run]) -> int:
    """Return how often sets of clients are trained again after their first time, in total."""
    seeds: dict[Any, set[int]] = defaultdict(set)
    replicates: dict[Any, set[int]] = defaultdict(set)
    for run in runs:
        spec = run.spec
        # Named clients are the same under every seed, so a further seed repeats them too.
        partition_seed = None if run.axes["origin"] == "named" else spec.seed
        clients = spec.dataset, spec.alpha, partition_seed
        seeds[clients].add(spec.seed)
        replicates[clients].add(spec.replicate)
    return sum(max(len(seeds[clients]), len(replicates[clients])) - 1 for clients in seeds)
