"""Turns named clients' examples into the sums by which their rows are valued."""

from itertools import compress

import numpy as np

from fedsweep.clients.consortium import Consortium
from fedsweep.clients.features import MAX_NONLINEAR_FEATURES, Design, Variable, image_features
from fedsweep.clients.ridge import Ridge, Z
from fedsweep.clients.sites import Sites
from fedsweep.clients.sums import MAX_CLASSES, Kind, Rows, Sums, compute_sums
from fedsweep.errors import InputError
from fedsweep.games.shares import ROUNDING, to_shares
from fedsweep.tables.encoding import MAX_CATEGORIES, Column
from fedsweep.tables.stacking import TEST

MAX_FEATURES = 2000
MAX_PRODUCTS = 60_000_000
"""The most entries that all partners' matrices of sums of products may have together."""
_MIN_NONLINEAR_FEATURES = 20
_MIN_ROWS_PER_FEATURE = 3

_HARM_QUANTILE = 0.75
"""A client is harmful if its value is negative in at least this fraction of the simulations."""
_SIGNIFICANT_Z_SCORE = 2.5
"""Labels that are predicted fewer standard errors above chance than this may be random."""


def consortium_of(sites: Sites, label: str | None) -> Consortium:
    """Return the means and sums of products of each client's rows, and of any test set.

    ``sites`` holds the clients' examples. Columns are scaled by all the clients' rows together, as
    if the clients had agreed on one scale for each. ``label`` is the name of the predicted column,
    if the data are tables.
    """
    kind = _outcome_kind(sites)
    columns = _as_columns(sites)
    client_rows = slice(sites.rows.sum())  # The clients' rows come before any of a test set.
    variables, cells = zip(*(_fit_variable(column, client_rows) for column in columns), strict=True)
    design = _choose_design(sites, variables)
    _check_size(sites, design)
    labels = sites.labels
    if sites.regression:
        labels = (labels - labels[client_rows].mean()) / labels[client_rows].std()

    def sum_rows_of(owner: int) -> Sums:
        """Return the sums of one client's rows, or of the test set's if ``owner`` is ``TEST``."""
        first, last = np.flatnonzero(sites.owners == owner)[[0, -1]]
        span = slice(first, last + 1)  # Each owner's rows lie together.
        y = np.eye(len(sites.classes))[labels[span]] if kind == "classes" else labels[span, None]
        rows = Rows(
            cells=[column[span] for column in cells],
            labels=y.astype(float),
            times=None if sites.times is None else sites.times[span],
            groups=None if sites.groups is None else sites.groups[span],
        )
        missing = np.mean([column.blank(span).mean() for column in columns])
        return compute_sums(rows, design, kind, float(missing))

    partners = {name: sum_rows_of(owner) for owner, name in enumerate(sites.clients)}
    test = None if sites.drawn else sum_rows_of(TEST)
    return Consortium(label, kind, partners, design.linear, design.nonlinear, test)


def _outcome_kind(sites: Sites) -> Kind:
    """Return the type of the label in the clients' data, as one of four names.

    They are "time" for a time to an event, "amounts" for any other number, "two classes", and
    "classes" for more than two.
    """
    if sites.times is not None:
        return "time"
    if sites.regression:
        return "amounts"
    return "two classes" if len(sites.classes) == 2 else "classes"


def _as_columns(sites: Sites) -> list[Column]:
    """Return all clients' examples as a list of columns, with one for each feature.

    A table's columns are returned as they are, and an array's are named x1, x2 and so on. Images
    are first turned into the responses of random convolutional filters.
    """
    if not isinstance(sites.examples, np.ndarray):
        return sites.examples
    x = image_features(sites.examples) if sites.images else sites.examples
    return [Column(f"x{number}", values) for number, values in enumerate(x.T, 1)]


def _fit_variable(column: Column, client_rows: slice) -> tuple[Variable, np.ndarray]:
    """Return how to turn a column into features, and the column's values in all rows.

    The encoding is fitted on ``client_rows``, the rows that belong to clients and not to a test
    set. A numeric column gets its mean and standard deviation. The categories of any other column
    are numbered again, with the most frequent first.
    """
    if column.categories:
        counts = np.bincount(column.values[client_rows], minlength=column.categories)
        ranks = np.argsort(np.argsort(-counts, kind="stable"))
        levels = min(MAX_CATEGORIES, int(np.count_nonzero(counts)))
        return Variable(column.name, levels=levels), ranks[column.values]

    values = column.values[client_rows]
    known = values[~np.isnan(values)].astype(float)
    largest = np.abs(known).max(initial=0) or 1.0  # Dividing by this keeps the squares finite.
    mean = (known / largest).mean() if len(known) else 0
    deviation = (known / largest).std() if len(known) else 0
    variable = Variable(
        column.name,
        centre=mean * largest,
        scale=(deviation or 1) * largest,
        flagged=len(known) < len(values),
    )
    return variable, column.values


def _choose_design(sites: Sites, variables: tuple[Variable, ...]) -> Design:
    """Choose a ridge model's features: the encoded columns, and some random ReLU features.

    ``variables`` say how each column is encoded. The more rows the clients in ``sites`` have, the
    more random features are added, up to a limit. Images and small tables get none.
    """
    linear = Design(variables).linear
    nonlinear = min(MAX_NONLINEAR_FEATURES, sites.rows.sum() // _MIN_ROWS_PER_FEATURE - linear)
    if nonlinear < _MIN_NONLINEAR_FEATURES or sites.images:
        nonlinear = 0
    return Design(variables, nonlinear)


def _check_size(sites: Sites, design: Design) -> None:
    """Refuse data with too many classes, features or partners to value them with a ridge model.

    ``sites`` holds the partners' examples, and ``design`` says which features they become.
    """
    width = design.width + len(sites.classes)
    if (
        len(sites.classes) > MAX_CLASSES
        or design.linear > MAX_FEATURES
        or len(sites.clients) * width**2 > MAX_PRODUCTS
    ):
        raise InputError(
            f"{design.linear:,} features and {len(sites.classes):,} classes at "
            f"{len(sites.clients)} partners are too many to value by rows; leave out columns, or "
            "pass --method retrain"
        )


def _try_to_fit_ridge(sites: Sites) -> Ridge | None:
    """Fit a ridge regression to all the clients' examples, which ``sites`` holds.

    Return None if there are too many features, classes or clients, or if the label or all the
    features are constant.
    """
    pooled = sites.images or len(sites.classes) > 2
    try:
        ridge, _ = consortium_of(sites, None).ridge(pooled)
    except InputError:
        return None
    return ridge


def shares_by_rows(sites: Sites) -> list[float] | None:
    """Return each client's share of the R² of a ridge model of all the clients' examples.

    ``sites`` holds the examples. The shares are in proportion to the clients' Aumann–Shapley
    values, with negative ones taken as zero. The result is None if the data are too large, or vary
    too little, to be valued in this way.
    """
    ridge = _try_to_fit_ridge(sites)
    if ridge is None:
        return None
    return to_shares(ridge.values, "clip").tolist()


def clients_with_random_labels(sites: Sites) -> list[str]:
    """Return the clients whose labels a model of all rows cannot predict, and who make it worse.

    Shuffled labels point the right way by chance, and a model trained on them alone then ranks test
    rows well. With few columns, retraining would pay such a client a fifth of the budget.
    """
    ridge = _try_to_fit_ridge(sites)
    if ridge is None or ridge.values.sum() <= Z * ridge.gain_error:
        return []
    harmful = np.quantile(ridge.simulate_values(100), _HARM_QUANTILE, axis=0) < -ROUNDING
    unpredictable = ridge.prediction_z_scores < _SIGNIFICANT_Z_SCORE
    return list(compress(sites.clients, harmful & unpredictable))
