"""Named clients' examples as the sums by which their rows are valued."""

from itertools import compress

import numpy as np

from fedsweep.clients.consortium import Consortium
from fedsweep.clients.features import NONLINEAR, Design, Variable, image_features
from fedsweep.clients.ridge import Ridge, Z
from fedsweep.clients.sites import Sites
from fedsweep.clients.sums import MAX_CLASSES, Kind, Rows, Sums, sums_of
from fedsweep.errors import InputError
from fedsweep.games.shares import ROUNDING, to_shares
from fedsweep.tables.encoding import MAX_CATEGORIES, Column
from fedsweep.tables.stacking import TEST

MAX_FEATURES, MAX_PRODUCTS = 2000, 60_000_000
_FEWEST_NONLINEAR, _ROWS_A_FEATURE = 20, 3
_SURE, _SIGNIFICANT = 0.75, 2.5
"""Labels look random if so many redraws are negative, and under so many standard errors agree."""


def consortium_of(sites: Sites, label: str | None) -> Consortium:
    """The scales are those of all the clients' rows, as a dictionary would have agreed them."""
    kind, images, columns = _kind(sites), sites.images, sites.examples
    if isinstance(columns, np.ndarray):
        x = image_features(columns) if images else columns
        columns = [Column(f"x{at}", values) for at, values in enumerate(x.T, 1)]
    own = slice(sites.rows.sum())  # The clients' rows come before any of a test set.
    variables, cells = zip(*(_variable(column, own) for column in columns), strict=True)
    linear = Design(variables).linear
    room = min(NONLINEAR, own.stop // _ROWS_A_FEATURE - linear)
    design = Design(variables, room * (room >= _FEWEST_NONLINEAR and not images))
    width = design.width + len(sites.classes)
    if (
        len(sites.classes) > MAX_CLASSES
        or linear > MAX_FEATURES
        or len(sites.clients) * width**2 > MAX_PRODUCTS
    ):
        raise InputError(
            f"{linear:,} features and {len(sites.classes):,} classes at {len(sites.clients)} "
            "partners are too many to value by rows; leave out columns, or pass --method retrain"
        )
    labels = sites.labels
    if sites.regression:
        labels = (labels - labels[own].mean()) / labels[own].std()

    def summed(owner: int) -> Sums:
        start, last = np.flatnonzero(sites.owners == owner)[[0, -1]]
        rows = slice(start, last + 1)  # Each owner's rows lie together.
        y = np.eye(len(sites.classes))[labels[rows]] if kind == "classes" else labels[rows, None]
        times, groups = (None if a is None else a[rows] for a in (sites.times, sites.groups))
        found = Rows([column[rows] for column in cells], y.astype(float), times, groups)
        missing = np.mean([column.blank(rows).mean() for column in columns])
        return sums_of(found, design, kind, float(missing))

    partners = {name: summed(owner) for owner, name in enumerate(sites.clients)}
    test = None if sites.drawn else summed(TEST)
    return Consortium(label, kind, partners, linear, design.nonlinear, test)


def _kind(sites: Sites) -> Kind:
    if sites.times is not None:
        return "time"
    if sites.regression:
        return "amounts"
    return "two classes" if len(sites.classes) == 2 else "classes"


def _ridge(sites: Sites) -> Ridge | None:
    """None for clients that are too large or too uniform to value by rows."""
    try:
        return consortium_of(sites, None).ridge(sites.images or len(sites.classes) > 2)[0]
    except InputError:
        return None


def shares_by_rows(sites: Sites) -> list[float] | None:
    return None if (ridge := _ridge(sites)) is None else to_shares(ridge.values, "clip").tolist()


def with_random_labels(sites: Sites) -> list[str]:
    """The clients whose labels everyone's model cannot predict, and whose rows lower its gain.

    Shuffled labels point the right way by chance, and a model trained on them alone then ranks test
    rows well. With few columns, retraining would pay that a fifth of the budget.
    """
    if (ridge := _ridge(sites)) is None or ridge.values.sum() <= Z * ridge.gain_error:
        return []
    harms = np.quantile(ridge.redrawn(100), _SURE, axis=0) < -ROUNDING
    return list(compress(sites.clients, harms & (ridge.agreement < _SIGNIFICANT)))


def _variable(column: Column, own: slice) -> tuple[Variable, np.ndarray]:
    if column.categories:
        counts = np.bincount(column.values[own], minlength=column.categories)
        ranks = np.argsort(np.argsort(-counts, kind="stable"))
        levels = min(MAX_CATEGORIES, int(np.count_nonzero(counts)))
        return Variable(column.name, levels=levels), ranks[column.values]
    values = column.values[own]
    known = values[~np.isnan(values)].astype(float)
    largest = np.abs(known).max(initial=0) or 1.0  # It keeps the squares finite.
    centre, scale = ((known / largest).mean(), (known / largest).std()) if len(known) else (0, 0)
    centre, scale = centre * largest, (scale or 1) * largest
    return Variable(column.name, centre, scale, flagged=len(known) < len(values)), column.values
