"""How often an honest table is stopped or loses rows, and how often pure noise is paid.

python -m workflows.benchmarks.guards [--tables 200] [--valuations 100] [--seed 0]
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import polars as pl

import fedsweep
from fedsweep.clients.config import ClientsConfig
from fedsweep.clients.files import read_sites
from fedsweep.runner.cluster import connected
from fedsweep.tables.options import as_flag
from fedsweep.vertical.config import payout_config
from fedsweep.vertical.parties import load_data
from workflows.benchmarks.honest_tables import honest_table


def rows_kept(frame: pl.DataFrame, path: Path) -> int:
    """The fewer of the rows that are used with the sites as clients, and as a vertical table."""
    frame.write_csv(path)
    config = ClientsConfig(path=path.name, label="y", clients={"by": "site"})
    named, _ = read_sites(config, path.parent, None, as_flag)
    own, *others = frame.columns[1:-1]
    parties = {"a": others[::2], "b": others[1::2]}
    vertical = load_data(payout_config(path, {"label": "y", "active": own, "parties": parties}))
    return min(len(named.labels), len(vertical.labels.values))


def false_alarms(seeds: range, path: Path) -> None:
    stops, losses = 0, []
    for seed in seeds:
        try:
            losses.append(1 - rows_kept(frame := honest_table(seed), path) / len(frame))
        except fedsweep.InputError as error:
            stops += 1
            print(f"Table {seed}: {error}")
    print(
        f"Of {len(seeds)} honest tables, {stops} stopped, and {np.count_nonzero(losses)} lost rows "
        f"as copies: at most {max(losses):.1%}."
    )


def noise(seed: int, path: Path) -> list[str]:
    """A table whose label has nothing to do with its columns, but for ``own`` in every other."""
    rng = np.random.default_rng(seed)
    rows, width = rng.choice([150, 300, 600, 2000]), rng.choice([3, 6, 15])
    own, *x = rng.normal(size=(width + 1, rows)).round(3)
    outcome = seed % 2 * own + rng.logistic(size=rows)
    y = (outcome > 0, outcome > 1.5, np.digitize(outcome, [-1, 1]), outcome.round(2))[seed // 2 % 4]
    columns = {f"x{k}": column for k, column in enumerate(x)}
    pl.DataFrame({"site": np.arange(rows) % 3, "own": own, **columns, "y": y}).write_csv(path)
    return list(columns)


def noise_paid(seeds: range, valuations: int, path: Path) -> None:
    paid = 0
    for seed in seeds:
        names = noise(seed, path)
        parties = {f"p{k}": names[k::3] for k in range(3)}
        found = fedsweep.vertical_payout(path, label="y", active="own", parties=parties, budget=1)
        paid += found["retained"] < 1
    print(f"`vertical` paid for noise in {paid} of {len(seeds)} tables.", flush=True)
    paid = 0
    for seed in seeds:
        noise(seed, path)
        value = fedsweep.value(
            path, "y", by="site", ignore="own", budget=1, out=path.with_name("v")
        )
        paid += value["retained"] < 1
    print(f"`value` by rows paid for noise in {paid} of {len(seeds)} tables.", flush=True)
    paid = 0
    with connected(None):
        for seed in seeds[:valuations]:
            noise(seed, path)
            out = path.with_name(str(seed))
            value = fedsweep.value(
                path,
                "y",
                by="site",
                ignore="own",
                budget=1,
                max_replicates=32,
                out=out,
                method="retrain",
            )
            paid += value["retained"] < 1
    print(f"Retraining paid for noise in {paid} of {len(seeds[:valuations])} tables.")


def mean_vertical_shares(seeds: range, path: Path) -> np.ndarray:
    """Return the mean shares of a strong party, a weak one and one of random columns.

    The tables have 150 people with 8 visits each, or 300 to 2,000 with one. The random party has 1
    to 40 columns. The holder's own column is useless, which is the hardest case.
    """
    shares = []
    for seed in seeds:
        rng = np.random.default_rng(seed)
        people, visits = [(150, 8), (300, 1), (600, 1), (2000, 1)][seed % 4]
        width = [1, 3, 10, 40][seed // 4 % 4]
        person = np.repeat(np.arange(people), visits)
        own, strong, weak, hidden, *random = rng.normal(size=(4 + width, people))[:, person]
        y = strong + 0.35 * weak + (visits > 1) * hidden + rng.logistic(size=len(person)) > 0
        columns = {"patient_id": person, "own": own, "strong": strong, "weak": weak, "y": y}
        columns |= {f"random{k}": column for k, column in enumerate(random)}
        pl.DataFrame(columns).write_csv(path, float_precision=3)
        parties = {"strong": "strong", "weak": "weak", "random": "random*"}
        found = fedsweep.vertical_payout(path, label="y", active="own", parties=parties)
        shares.append([party["share"] for party in found["parties"].values()])
    return np.mean(shares, axis=0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in ("tables", 200), ("valuations", 100), ("seed", 0):
        parser.add_argument(f"--{name}", type=int, default=default)
    args = parser.parse_args()
    seeds = range(args.seed, args.seed + args.tables)
    with tempfile.TemporaryDirectory() as folder:
        false_alarms(seeds, Path(folder, "table.csv"))
        strong, weak, random = mean_vertical_shares(seeds, Path(folder, "table.csv"))
        print(f"Mean vertical shares: {strong:.1%} strong, {weak:.1%} weak, {random:.1%} random.")
        noise_paid(seeds, args.valuations, Path(folder, "table.csv"))


if __name__ == "__main__":
    main()
