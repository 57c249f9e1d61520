"""Turns named clients' examples into the sums by which their rows are valued."""

from collections.abc import Sequence
from itertools import compress
from typing import NamedTuple

import numpy as np

from fedsweep.clients.consortium import Consortium
from fedsweep.clients.features import Design, Variable, bounds_of, image_features
from fedsweep.clients.ridge import Ridge
from fedsweep.clients.signal import has_signal, p_value
from fedsweep.clients.sites import Sites
from fedsweep.clients.sums import MAX_CLASSES, Kind, Rows, Sums, compute_sums
from fedsweep.errors import InputError
from fedsweep.games.shares import ROUNDING, to_shares
from fedsweep.tables.encoding import MAX_CATEGORIES, Column
from fedsweep.tables.stacking import TEST

MAX_FEATURES = 2000
MAX_PRODUCTS = 60_000_000
"""The most entries that all partners' matrices of sums of products may have together."""
_MAX_NONLINEAR_FEATURES = 150
_MIN_ROWS_PER_FEATURE = 3

_HARM_QUANTILE = 0.75
"""A client is harmful if its value is negative in at least this fraction of the simulations."""
_SIGNIFICANT_Z_SCORE = 2.5
"""Labels that are predicted fewer standard errors above chance than this may be random."""


def consortium_of(sites: Sites, label: str | None, linear: bool = False) -> Consortium:
    """Return the means and sums of products of each client's rows, and of any test set.

    ``sites`` holds the clients' examples. Columns are scaled by all the clients' rows together, as
    if the clients had agreed on one scale for each. ``label`` is the name of the predicted column,
    if the data are tables. With ``linear``, there are no non-linear features.
    """
    kind = _outcome_kind(sites)
    columns = as_columns(sites)
    client_rows = slice(sites.rows.sum())  # The clients' rows come before any of a test set.
    variables, cells = zip(*(_fit_variable(column, client_rows) for column in columns), strict=True)
    design = Design(variables) if linear else _choose_design(sites, variables)
    _check_size(sites, design)
    labels = sites.labels
    if sites.regression:
        labels = labels.clip(*bounds_of(labels[client_rows]))
        labels = (labels - labels[client_rows].mean()) / (labels[client_rows].std() or 1)

    def sum_rows_of(owner: int) -> Sums:
        """Return the sums of one client's rows, or of the test set's if ``owner`` is ``TEST``."""
        span = sites.span_of(owner)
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
    names = [each.name for each in variables for _ in range(each.width)]
    described = names if sites.is_table else []
    return Consortium(
        label, kind, partners, design.linear, design.nonlinear, test, design.bends, described
    )


def linear_features(sites: Sites) -> tuple[np.ndarray, np.ndarray]:
    """Return all rows' linear features as (rows, features), and the position of each's column."""
    client_rows = slice(sites.rows.sum())
    fitted = [_fit_variable(column, client_rows) for column in as_columns(sites)]
    design = Design([variable for variable, _ in fitted])
    spans = sorted(sites.spans().values(), key=lambda span: span.start)
    blocks = [design.features([cells[span] for _, cells in fitted]) for span in spans]
    widths = [variable.width for variable in design.variables]
    return np.concatenate(blocks), np.repeat(np.arange(len(widths)), widths)


def is_pooled(sites: Sites) -> bool:
    """Return whether differences between partners count by default.

    They do for images, and for arrays of many classes, since partners may hold different kinds.
    """
    return sites.images or (not sites.is_table and len(sites.classes) > 2)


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


def as_columns(sites: Sites) -> list[Column]:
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
    set. A numeric column gets its bounds, mean and standard deviation. The categories of any other
    column are numbered again, with the most frequent first.
    """
    if column.categories:
        counts = np.bincount(column.values[client_rows], minlength=column.categories)
        ranks = np.argsort(np.argsort(-counts, kind="stable"))
        levels = _categories_used(counts)
        if not levels:
            return Variable(column.name, two_valued=True), np.zeros(len(column.values))
        return Variable(column.name, levels=levels), ranks[column.values]

    values = column.values[client_rows]
    known = values[~np.isnan(values)].astype(float)
    bounds = bounds_of(known)
    known = known.clip(*bounds)
    largest = np.abs(known).max(initial=0) or 1.0  # Dividing by this keeps the squares finite.
    mean = (known / largest).mean() if len(known) else 0
    deviation = (known / largest).std() if len(known) else 0
    variable = Variable(
        column.name,
        centre=mean * largest,
        scale=(deviation or 1) * largest,
        flagged=len(known) < len(values),
        bounds=bounds,
        two_valued=bool(np.isin(known, [known.min(), known.max()]).all()) if len(known) else True,
    )
    return variable, column.values


def _categories_used(counts: np.ndarray) -> int:
    """Return how many of a column's most frequent categories become features, given their counts.

    Categories that tie for the last place are all used or all left out, whichever came first.
    """
    last_place = np.sort(counts)[::-1][:MAX_CATEGORIES][-1]
    with_ties = int(np.sum(counts >= max(last_place, 1)))
    return with_ties if with_ties <= 2 * MAX_CATEGORIES else int(np.sum(counts > last_place))


def _choose_design(sites: Sites, variables: tuple[Variable, ...]) -> Design:
    """Choose a ridge model's features: the encoded columns, and some non-linear features.

    ``variables`` say how each column is encoded. The more rows the clients in ``sites`` have, the
    more room there is for non-linear features, up to a limit. Images get none.
    """
    room = sites.rows.sum() // _MIN_ROWS_PER_FEATURE - Design(variables).linear
    return Design(variables, 0 if sites.images else int(np.clip(room, 0, _MAX_NONLINEAR_FEATURES)))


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


def _try_to_fit_ridge(sites: Sites, linear: bool = False) -> Ridge | None:
    """Fit a ridge regression to all the clients' examples, which ``sites`` holds.

    Return None if there are too many features, classes or clients, or if the label or all the
    features are constant.
    """
    try:
        ridge, _ = consortium_of(sites, None, linear).ridge(is_pooled(sites))
    except InputError:
        return None
    return ridge


class RowFindings(NamedTuple):
    """What a ridge model of all named clients' examples says about the clients."""

    shares: list[float] | None = None
    """Each client's share by its Aumann–Shapley value, or None if no model could be fitted."""
    random_labels: Sequence[str] = ()
    """The clients whose labels look random."""


def row_findings(sites: Sites) -> RowFindings:
    """Value the clients by their rows, unless the data are too large or vary too little."""
    ridge = _try_to_fit_ridge(sites)
    if ridge is None:
        return RowFindings()
    shares = to_shares(ridge.values, "clip").tolist()
    return RowFindings(shares, list(compress(sites.clients, _has_random_labels(ridge))))


def paid_shares(sites: Sites, linear: bool = False) -> np.ndarray:
    """Return the shares that ``value`` would pay by rows, which are all zero if it pays nobody.

    With ``linear``, the model has no non-linear features.
    """
    ridge = _try_to_fit_ridge(sites, linear)
    if ridge is None or not has_signal(p_value(ridge), ridge.values.sum()):
        return np.zeros(len(sites.clients))
    return to_shares(ridge.values, "clip")


def _has_random_labels(ridge: Ridge) -> np.ndarray:
    """Return for each client whether the model cannot predict its labels, and is harmed by them.

    Shuffled labels point the right way by chance, and a model trained on them alone then ranks test
    rows well. With few columns, retraining would pay such a client a fifth of the budget.
    """
    if not has_signal(p_value(ridge), ridge.values.sum()):
        return np.zeros(len(ridge.counts), bool)
    harmful = np.quantile(ridge.simulate_values(100), _HARM_QUANTILE, axis=0) < -ROUNDING
    slopes, errors = ridge.slopes
    unpredictable = slopes < _SIGNIFICANT_Z_SCORE * errors
    # A small client is unpredictable too, but its slope cannot be told from the others' either.
    unlike_the_others = slopes < 1 - _SIGNIFICANT_Z_SCORE * errors
    return harmful & unpredictable & unlike_the_others
