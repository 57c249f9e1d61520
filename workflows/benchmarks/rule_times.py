"""Figure 3 of the vertical paper: how long each rule takes here, by number of parties.

python workflows/benchmarks/rule_times.py [DIR]
"""

import io
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator

from fedsweep.games.bankruptcy import RULES, bankruptcy_game, random_arrival
from fedsweep.games.nucleoli import nucleolus
from fedsweep.pages.canvas import panels, theme
from fedsweep.results.outputs import write_outputs
from fedsweep.seeds import generator

_FEW = (2, 3, 4, 5, 6, 8, 10, 12, 14, 16, 18, 20)
_MANY = (30, 100, 1_000, 10_000, 100_000)
_LONG_ENOUGH = 0.02
_ORANGE, _GREEN = "#de8f05", "#029e73"


def time_rules() -> pl.DataFrame:
    """``rule``, ``parties``, ``seconds``, for random claims that sum to 1.5 times the estate."""
    rows = []
    for parties in _FEW + _MANY:
        claims = generator("timed claims", parties).random(parties)
        for rule, work in _rules(parties):
            rows.append((rule, parties, _seconds(partial(work, claims.sum() / 1.5, claims))))
    return pl.DataFrame(rows, ["rule", "parties", "seconds"], orient="row")


def _rules(parties: int) -> Iterator[tuple[str, Callable[[float, np.ndarray], object]]]:
    """The slow ones stop early."""
    yield from ((name, rule) for name, rule in RULES.items() if rule is not random_arrival)
    if parties <= 100:
        yield f"Shapley, {'exact' if parties in _FEW else 'sampled'}", random_arrival
    if parties <= 16:
        yield "nucleolus by LP", lambda estate, claims: nucleolus(bankruptcy_game(estate, claims))


def _seconds(work: Callable[[], object]) -> float:
    """The best of two to five calls; the first may include an import."""
    times: list[float] = []
    while len(times) < 2 or (len(times) < 5 and sum(times) < _LONG_ENOUGH):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return min(times)


def rule_times(times: pl.DataFrame) -> Figure:
    """Figure 3: seconds per rule, up to 20 parties and far beyond."""
    figure, (near, far) = panels(2, 2, (5, 3.6), sharey=True)
    for rule, curve, style in _curves(times):
        few = curve.filter(pl.col("parties") <= 20)
        near.plot(few["parties"], few["seconds"], **style)
        far.plot(curve["parties"], curve["seconds"], label=rule, **style)
    near.set(yscale="log", xlabel="passive parties", ylabel="time", title="Up to 20 parties")
    far.set(xscale="log", xlabel="passive parties", title="And beyond")
    near.xaxis.set_major_locator(MaxNLocator(integer=True))
    # The default labels of a log axis are formulas, which the theme turns off.
    near.yaxis.set_major_formatter(FuncFormatter(lambda seconds, _: f"{seconds * 1e3:g} ms"))
    far.xaxis.set_major_formatter(FuncFormatter(lambda count, _: f"{count:,.0f}"))
    figure.legend(loc="outside lower center", ncols=4, frameon=False)
    return figure


def _curves(times: pl.DataFrame) -> Iterator[tuple[str, pl.DataFrame, dict[str, object]]]:
    """The paper's two rules in their colours, and the other closed forms as thin lines."""
    bold = {
        "talmud": (_ORANGE, "-"),
        "Shapley, exact": (_GREEN, "-"),
        "Shapley, sampled": (_GREEN, "--"),
        "nucleolus by LP": ("#0173b2", "-"),
    }
    thin = iter(["-", "--", ":", "-."])
    for (rule,), curve in times.group_by("rule", maintain_order=True):
        colour, line = bold.get(rule) or ("#8b94a5", next(thin))
        weight = {"marker": "o", "markersize": 3, "zorder": 3} if rule in bold else {"linewidth": 1}
        name = "nucleolus by Talmud rule" if rule == "talmud" else rule.replace("-", " ")
        yield name, curve, {"color": colour, "linestyle": line, **weight}


def main() -> None:
    folder, times = Path(sys.argv[1] if len(sys.argv) > 1 else "."), time_rules()
    with theme():
        image = io.BytesIO()
        rule_times(times).savefig(image, format="pdf")
    files = {"figure-3-time.pdf": image.getvalue(), "rule-times.csv": times.write_csv().encode()}
    write_outputs(folder, files)
    print(*(folder / name for name in files), sep="\n")


if __name__ == "__main__":
    main()
