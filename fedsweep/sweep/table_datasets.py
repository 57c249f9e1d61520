"""Reads a labelled table as a dataset whose rows will be partitioned among the clients."""

from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path

from fedsweep.clients.config import TableOptions
from fedsweep.data.dataset import Dataset, from_arrays
from fedsweep.data.holdout import hold_out
from fedsweep.errors import InputError
from fedsweep.tables.encoding import feature_matrix, fit_features
from fedsweep.tables.groups import split_groups
from fedsweep.tables.labels import class_names, two_sided
from fedsweep.tables.loader import Data, Target, load
from fedsweep.tables.notices import Log
from fedsweep.tables.options import as_config_key
from fedsweep.tables.reader import open_table

AS_DATASET_KEY = as_config_key(
    "table.", "table.", metric="metrics: [{}]", ignore="ignore: {}", label="label: {}"
)


def load_table(path: Path, target: Target, options: TableOptions, log: Log) -> Dataset:
    """Read, check and encode a table as a dataset, and add notes on the reading to ``log``.

    If ``target`` names positive classes, a task of many classes becomes binary.

    ``target`` says which column is the label and which to ignore. ``options`` says how to parse the
    file, and what fraction of the rows to hold out for testing.
    """
    try:
        table = open_table(path, options, log, AS_DATASET_KEY)
        data = load([table], replace(target, positive=()), options)
        if target.positive and data.labels.outputs > 2:
            data = replace(data, labels=two_sided(data.labels, target.positive))
        data.note_summary()
        return _split_and_encode(data, options.test_share)
    except InputError as error:
        raise InputError(str(error) if str(path) in str(error) else f"{path}: {error}") from None


def _split_and_encode(data: Data, test_share: float) -> Dataset:
    """Hold out a test set, and encode all rows with an encoding fitted on the training rows."""
    y = data.labels.values
    split = partial(hold_out, share=test_share)
    train, test = split_groups(split, data.labels.strata, data.groups)
    columns = data.held[0]
    by_column = [fit_features(column, train) for column in columns]
    x = feature_matrix(by_column, [column.values for column in columns]).T
    if not x.size or not x[train].any():
        raise InputError("every column but the label has one value throughout")
    dataset = from_arrays(x[train], y[train], x[test], y[test], regression=data.labels.regression)
    features = tuple(chain.from_iterable(by_column))
    sided = bool(data.labels.positive)
    return replace(dataset, names=class_names(data.labels), sided=sided, features=features)
