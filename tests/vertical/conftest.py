import numpy as np
import polars as pl
import pytest


@pytest.fixture(scope="session")
def customers():
    """The label depends on age a little, on income much, on region some, and not on the dice."""
    rng = np.random.default_rng(0)
    age, income, dice = rng.normal(size=(3, 900))
    region = rng.choice(["north", "south", "west"], 900)
    churn = 0.6 * age + 2 * income + 2 * (region == "south") - 0.7 + rng.logistic(size=900) > 0
    return pl.DataFrame(
        {
            "id": [f"C{row}" for row in range(900)],
            "age": (40 + 10 * age).round(),
            "income": (3000 + 500 * income).round(2),
            "region": region,
            "dice": dice.round(4),
            "churn": np.where(churn, "yes", "no"),
        }
    ).with_columns(pl.when(pl.int_range(900) % 40 > 0).then("income"))


@pytest.fixture
def pay(tmp_path, customers):
    """A payout on the customers, or on another frame or text, with settings to override."""
    from fedsweep import vertical_payout

    def pay(table=customers, name="customers.csv", **settings):
        path = tmp_path / name
        if name.endswith(".parquet"):
            table.write_parquet(path)
        else:
            path.write_bytes((table if isinstance(table, str) else table.write_csv()).encode())
        parties = {"bank": "income", "post": "region", "casino": "dice"}
        defaults = {"label": "churn", "active": "age", "parties": parties, "repeats": 5}
        return vertical_payout(path, **defaults | settings)

    return pay
