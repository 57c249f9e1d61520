"""Print configs/clinics.csv: simulated patients of four clinics, for trying `fedsweep value`.

North is large, East sees only older patients, South is small, and West has a third of its
diagnoses wrong.
"""

import numpy as np
import polars as pl

CLINICS = {
    "north": (400, 52, 0.0),
    "east": (250, 70, 0.0),
    "south": (50, 52, 0.0),
    "west": (300, 52, 0.33),
}
"""Each one's patients, their mean age, and its part of wrong diagnoses."""


def patients(rng: np.random.Generator, rows: int, mean_age: float, wrong: float) -> pl.DataFrame:
    age, (weight, pressure, sugar) = rng.normal(mean_age, 9, rows), rng.normal(size=(3, rows))
    smoker = rng.random(rows) < 0.3
    risk = (age - 58) / 9 + weight + 0.8 * pressure + 1.5 * sugar * (1 + smoker) + smoker
    ill = (2 * risk + rng.logistic(size=rows) > 1) ^ (rng.random(rows) < wrong)
    return pl.DataFrame(
        {
            "age": age.round().astype(int),
            "bmi": (27 + 4 * weight).round(1),
            "pressure": (130 + 15 * pressure).round().astype(int),
            "glucose": (5.8 + 0.8 * sugar).round(1),
            "smoker": np.where(smoker, "yes", "no"),
            "ill": np.where(ill, "yes", "no"),
        }
    )


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    parts = (
        patients(rng, *own).select(pl.lit(n).alias("clinic"), pl.all())
        for n, own in CLINICS.items()
    )
    print(pl.concat(parts).write_csv(), end="")
