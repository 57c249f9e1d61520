"""Reads named clients from their tables, arrays or image folders."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from fedsweep.clients.checks import check_and_deduplicate
from fedsweep.clients.config import MAX_CLIENTS, ClientsConfig, TableOptions
from fedsweep.clients.mistakes import check_for_mistakes
from fedsweep.clients.sites import Sites, numbered
from fedsweep.data.dataset import MAX_CLASSES, are_classes, as_numeric_labels
from fedsweep.data.files import Examples, read_examples
from fedsweep.data.holdout import TEST_SHARE
from fedsweep.errors import InputError, counted, errors_about
from fedsweep.tables.labels import class_names, class_number
from fedsweep.tables.loader import Clients, Target, load
from fedsweep.tables.matching import as_spelt, check_classes, common_spellings
from fedsweep.tables.notices import Log, quoted
from fedsweep.tables.options import Option, Spelling
from fedsweep.tables.reader import SUFFIXES, open_table, table_in
from fedsweep.tables.spelling import in_natural_order
from fedsweep.tables.stacking import TEST


def read_sites(
    config: ClientsConfig,
    folder: Path,
    regression: bool | None,
    spell: Spelling,
    time: str | None = None,
) -> tuple[Sites, Log]:
    """Read the clients' files. Return their examples, and a log of assumptions and warnings.

    Args:
        config: Names the files, and says how to read them.
        folder: Where relative paths start.
        regression: Whether the label is numeric. With None, the labels decide that.
        spell: Writes an option in a message, as a command's flag or as a config's key.
        time: The column with the time to the event that the label marks, if there is one.
    """
    files, test = _locate_files(config, folder)
    paths = [*files.values(), test] if test else list(files.values())
    _check_paths(paths, config, spell)
    log = Log(paths)
    if config.label is None:
        if time:
            raise InputError("a time to an event needs tables, with --label COL for the event")
        sites, label = _read_arrays(files, test, config, regression, log), "y"
        sites = check_and_deduplicate(sites, config.table or TableOptions(), log, spell)
    else:
        target = replace(config.target(regression), time=time)
        sites, label = _read_tables(files, test, config, target, log, spell)
    sites = with_draw(sites, config)
    check_for_mistakes(sites, label, log, spell)

    # Scoring within clients needs test rows that belong to clients, which a test file's do not.
    # Images and arrays of many classes stay pooled, since each client may hold its own classes.
    if config.within and sites.drawn and (sites.is_table or len(sites.classes) < 3):
        excluded = config.random_labels or ()
        scored = tuple(index for index, name in enumerate(sites.clients) if name not in excluded)
        sites = replace(sites, within=scored)
    return sites, log


def _locate_files(config: ClientsConfig, folder: Path) -> tuple[dict[str, Path], Path | None]:
    """Return a dict from each client's name to its file, and the test file's path or None.

    Relative paths in ``config`` start at ``folder``. If one file holds all the clients, it is the
    dict's only entry, under the key "".
    """
    given = config.files or {"": config.path or ""}
    files = {name: folder / Path(path).expanduser() for name, path in given.items()}
    test = folder / Path(config.test).expanduser() if config.test else None
    if config.label is not None:
        files = {name: table_in(path) for name, path in files.items()}
        test = table_in(test) if test else None
    return files, test


def _check_paths(paths: list[Path], config: ClientsConfig, spell: Spelling) -> None:
    """Refuse a path that does not exist or is given twice, and a table without a label column.

    ``spell`` writes an option in the error's message, as a command's flag or as a config's key.
    """
    for path in paths:
        if not path.exists():
            raise InputError(f"{path} does not exist")
        if sum(path.samefile(other) for other in paths if other.exists()) > 1:
            raise InputError(f"{path} is given twice")
        if config.label is None and path.suffix.lower() in SUFFIXES:
            advice = spell(Option("label", "COL"))
            raise InputError(f"{path} is a table, so name the column to predict with {advice}")


def with_draw(sites: Sites, config: ClientsConfig) -> Sites:
    """Return ``sites``, set so that each seed samples as many clients as ``config.draw`` asks.

    A federation of fewer than two clients, or of more than the limit, is refused.

    ``sites`` holds all the clients' examples.
    """
    count = len(sites.clients)
    available = f"{config.by!r} names {counted(count, 'client')}"
    if config.draw and config.draw > count:
        raise InputError(f"{available}, so {config.draw} cannot be drawn")
    if not 2 <= (config.draw or count) <= MAX_CLIENTS:
        message = f"{available}; a federation has 2 to {MAX_CLIENTS}"
        if count > 2:
            message += (
                f". A sweep can draw some for each seed: clients: {{by: {config.by}, draw: 10}}"
            )
        raise InputError(message)
    return replace(sites, draw=config.draw if config.draw != count else None)


def _read_tables(
    files: dict[str, Path],
    test: Path | None,
    config: ClientsConfig,
    target: Target,
    log: Log,
    spell: Spelling,
) -> tuple[Sites, str]:
    """Read, check and stack the clients' tables and any test table, and name their label.

    ``files`` has each client's path by name, and ``target`` says what to predict. Notes go to
    ``log``. ``spell`` writes an option in a message, as a command's flag or as a config's key.
    """
    options = config.table or TableOptions()
    tables = [open_table(path, options, log, spell) for path in files.values()]
    test_table = open_table(test, options, log, spell) if test else None
    data = load(tables, target, options, Clients(list(files), config.by, test_table))
    data.note_summary()
    labels = data.labels
    sites = Sites(
        clients=tuple(data.clients),
        owners=data.tables[0].owners,
        examples=data.held[0],
        labels=labels.values if labels.regression else labels.values.astype(np.int64),
        classes=class_names(labels),
        test_share=options.test_share,
        groups=data.groups,
        sided=bool(labels.positive),
        regression=labels.regression,
        times=data.times,
    )
    return sites, labels.name


def _read_arrays(
    files: dict[str, Path],
    test: Path | None,
    config: ClientsConfig,
    regression: bool | None,
    log: Log,
) -> Sites:
    """Read the clients' array files or image folders, and stack them with any test set.

    ``files`` has each client's path by name, and ``test`` is the test set's. The result holds all
    examples and labels, and the client of each. ``regression`` says whether the labels are numeric
    rather than classes; with None, the labels decide. A note on what was read goes to ``log``.
    """
    clients, test_parts = _read_parts(files, test, config, log)
    parts = [*clients.values(), *test_parts]
    part_owners = [*range(len(clients)), *[TEST] * len(test_parts)]
    owners = np.repeat(part_owners, [len(part.y) for part in parts])

    if regression is None:
        regression = not all(are_classes(part.y) for part in parts)
    classes: tuple[str, ...] = ()
    if regression:
        labels = np.concatenate([_numeric_labels(part) for part in parts])
    else:
        labels, classes = _class_labels(parts, list(clients), config.positives, log)

    x = _stack_examples(parts)
    log.add(
        "arrays",
        example=f"they are {quoted(classes, 12)}" if classes else "",
        rows=len(x),
        shape="×".join(map(str, x.shape[1:])),
        labels="numbers" if regression else f"{len(classes):,} classes",
    )
    return Sites(
        clients=tuple(clients),
        owners=owners,
        examples=x,
        labels=labels,
        classes=classes,
        test_share=TEST_SHARE,
        sided=bool(config.positive),
        regression=regression,
        integers=all(part.integers for part in parts),
    )


def _read_parts(
    files: dict[str, Path], test: Path | None, config: ClientsConfig, log: Log
) -> tuple[dict[str, Examples], list[Examples]]:
    """Read array files or image folders, and return the training and the test examples.

    ``files`` has each client's path by name. The first result maps each client's name to its
    training examples. The second lists the test examples of each file that has some, and may be
    empty. A ``test`` file takes the place of any test examples in the clients' own files, which is
    noted in ``log``.
    """
    clients: dict[str, Examples] = {}
    test_parts: list[Examples] = []
    files_without_tests = []
    for name, path in files.items():
        clients[name], *own_tests = read_examples(path, config.image_size, config.by)
        test_parts += own_tests
        if not own_tests:
            files_without_tests.append(path)
    if config.by:
        clients = _split_by_client(clients[""])
    if test:
        if test_parts:
            log.add("own tests")
        test_parts = read_examples(test, config.image_size)[-1:]
    elif test_parts and files_without_tests:
        raise InputError(
            f"{test_parts[0].path} has test examples and {files_without_tests[0]} has none; give "
            "all clients some, or none, or name a test set"
        )
    return clients, test_parts


def _split_by_client(whole: Examples) -> dict[str, Examples]:
    """Split the examples of one file by the client that it names for each of them."""
    names, owners = numbered(np.asarray(whole.sites))
    rows_by_client = np.split(owners.argsort(kind="stable"), np.bincount(owners).cumsum()[:-1])
    return {
        name: whole._replace(x=whole.x[rows], y=whole.y[rows])
        for name, rows in zip(names, rows_by_client, strict=True)
    }


def _numeric_labels(part: Examples) -> np.ndarray:
    """Return the labels as floats for regression, or raise an error that names their file."""
    with errors_about(part.path):
        return as_numeric_labels(part.y, "train")


def _stack_examples(parts: list[Examples]) -> np.ndarray:
    """Concatenate the inputs ``x`` of several sets of examples into one array.

    Grey images are repeated over the channels of any coloured ones. Any other difference in the
    examples' shape or dtype is refused.
    """
    widest = max(parts, key=lambda part: part.x.shape[1])
    shape = widest.x.shape[1:]
    for part in parts:
        grey = part.x.shape[1:] == (1, *shape[1:]) and len(shape) == 3
        if part.x.shape[1:] != shape and not grey:
            advice = "; an image_size scales them alike" if part.path.is_dir() else ""
            raise InputError(
                f"the examples of {part.path} have shape {part.x.shape[1:]}, but those of "
                f"{widest.path} {shape}{advice}"
            )
        if part.x.dtype != widest.x.dtype:
            raise InputError(f"only one of {part.path} and {widest.path} holds bytes (0 to 255)")
    return np.concatenate([np.broadcast_to(part.x, (len(part.x), *shape)) for part in parts])


def _class_labels(
    parts: list[Examples], clients: list[str], positive: Sequence[str | bool], log: Log
) -> tuple[np.ndarray, tuple[str, ...]]:
    """Return every example's class as a number from 0, and the names of the classes.

    ``parts`` has the examples of each of the ``clients``, and then those of any test set. If some
    classes are named as ``positive``, they become class 1 and all others class 0.
    """
    texts = [_labels_as_text(part) for part in parts]
    distinct_by_part = [np.unique(text).tolist() for text in texts]
    spelling = common_spellings(distinct_by_part)
    classes_by_part = [
        sorted({spelling[value] for value in distinct}) for distinct in distinct_by_part
    ]
    names = _check_class_names(classes_by_part, clients, log)

    values, value_indices = np.unique(np.concatenate(texts), return_inverse=True)
    numbers = {name: number for number, name in enumerate(names)}
    labels = np.array([numbers[spelling[value]] for value in values.tolist()])[value_indices]
    if not positive:
        return labels, tuple(names)

    chosen = {class_number(str(as_spelt(given, spelling)), names) for given in positive}
    if len(chosen) == len(names):
        raise InputError("every class is named as positive, so none is left to tell them from")
    negatives = ", ".join(name for number, name in enumerate(names) if number not in chosen)
    positives = ", ".join(name for number, name in enumerate(names) if number in chosen)
    return np.isin(labels, list(chosen)).astype(np.int64), (negatives, positives)


def _labels_as_text(part: Examples) -> np.ndarray:
    """Return class labels as strings, with 1.0 and True as "1". Refuse fractions and NaN."""
    if not are_classes(part.y):
        raise InputError(
            f"{part.path} has fractions or NaN as labels, but the metrics are for classification"
        )
    labels = part.y.astype(int) if part.y.dtype.kind in "fb" else part.y
    return labels.astype(str)


def _check_class_names(classes_by_part: list[list[str]], clients: list[str], log: Log) -> list[str]:
    """Check that the clients and the test set agree on their classes, and return those in order.

    ``classes_by_part`` lists the classes of each client, and then of each part of the test set.
    """
    of_clients = classes_by_part[: len(clients)]
    of_test_set = classes_by_part[len(clients) :]
    names = sorted(set().union(*of_clients), key=in_natural_order)
    if unseen := set().union(*of_test_set) - set(names):
        raise InputError(f"the test set has the class {min(unseen)!r}, which no client has")
    if not 2 <= len(names) <= MAX_CLASSES:
        raise InputError(
            f"the labels have {len(names):,} classes; there must be 2 to {MAX_CLASSES:,}"
        )
    # Numbers cannot be misspelt, and clients with a few digits each are a common case.
    has_words = any(not name.lstrip("-").isdigit() for name in names)
    check_classes(dict(zip(clients, of_clients, strict=True)), log, has_words)
    return names
