"""What a sweep will not be able to show, said before it runs."""

from collections import defaultdict
from collections.abc import Iterator
from math import comb
from typing import Any, cast

from fedsweep.errors import counted
from fedsweep.runner.study import Run
from fedsweep.sweep.analysis.significance import too_few
from fedsweep.sweep.equivalent_strategies import twins


def cautions(runs: list[Run]) -> list[str]:
    """A run's ``group`` starts with its dataset and its point of the grid."""
    settings: dict[Any, dict[str, Run]] = defaultdict(dict)
    repeats: dict[Any, set[tuple[Any, ...]]] = defaultdict(set)
    for run in runs:
        spec, group = run.spec, cast(tuple[Any, ...], run.group)
        settings[group[:2]].setdefault(run.axes["strategy"], run)
        # Named clients are the same under every seed, so a further seed repeats them too.
        seed = None if run.axes["origin"] == "named" else spec.seed
        repeats[spec.dataset, spec.alpha, seed].add((spec.seed, spec.replicate))
    found = [twins({s: run.spec.settings for s, run in own.items()}) for own in settings.values()]
    distinct = {
        s for own, same in zip(settings.values(), found, strict=True) for s in own - same.keys()
    }
    return [*_twins(found), *_untestable(list(repeats.values()), len(distinct))]


def _twins(found: list[dict[str, str]]) -> Iterator[str]:
    for twin, first in dict.fromkeys(pair for each in found for pair in each.items()):
        always = all(each.get(twin) == first for each in found)
        where = "with these settings" if always else "in part of this grid"
        yield (
            f"{twin} is the same rule as {first} {where}. Both are run, and the report's averages "
            "over strategies count them once."
        )


def _untestable(trials: list[set[tuple[Any, ...]]], strategies: int) -> Iterator[str]:
    counts = [max(map(len, ({seed for seed, _ in t}, {rep for _, rep in t}))) for t in trials]
    repeats, pairs = sum(counts) - len(counts), comb(strategies, 2)
    if not repeats:
        tested = ", and no difference between strategies can be tested" * bool(pairs)
        yield (
            f"Nothing is repeated on the same clients, so luck cannot be measured{tested}. Set "
            "replicates: 3 for that."
        )
    elif too_few(repeats, pairs):
        yield (
            f"With so few replicates, no difference among {counted(pairs, 'pair')} of strategies "
            "could be significant. Add replicates or seeds."
        )
