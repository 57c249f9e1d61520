import numpy as np
import pytest

from fedsweep.tables.ids import UNIQUE_TEXT, id_kind

rng = np.random.default_rng(0)
SPARSE = rng.choice(10**7, 200, replace=False)


@pytest.mark.parametrize(
    ("name", "cells", "kind"),
    [
        ("x", range(200), "a row counter"),
        ("x", [f"{n}.0" for n in range(1001, 1013)], "a row counter"),
        ("x", rng.permutation(200), "a row counter"),
        ("x", np.sort(rng.choice(400, 200, replace=False)), "a row counter"),
        ("x", [*range(120), *range(80)], "a row counter"),
        ("", SPARSE, "a row counter"),
        ("Unnamed: 0", SPARSE, "an id"),
        ("CustomerId", SPARSE, "an id"),
        ("policy_no", SPARSE, "an id"),
        ("patient", np.repeat(SPARSE[:40], 5), "an id"),
        ("id", [*SPARSE, "A17"], "an id"),
        ("phone", [f"555-{n:07}" for n in SPARSE], UNIQUE_TEXT),
        ("paid", SPARSE, None),
        ("income", np.sort(SPARSE), None),
        ("age", np.sort(rng.integers(18, 90, 200)), None),
        ("hour", np.arange(200) % 24, None),
        ("region_id", rng.integers(0, 12, 200), None),
        ("index", rng.normal(size=200), None),
        ("day", np.datetime64("2024-01-01") + np.arange(200), None),
        ("price", [f"${n:,}" for n in SPARSE], None),
    ],
)
def test_ids_are_told_from_data(holding, name, cells, kind):
    assert id_kind(holding(cells, name), name or "column_1") == kind
