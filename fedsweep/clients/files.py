"""Reading named clients from their tables, arrays or image folders."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from fedsweep.clients.checks import checked_arrays
from fedsweep.clients.config import MAX_CLIENTS, ClientsConfig, TableOptions
from fedsweep.clients.sites import Sites, numbered
from fedsweep.data.dataset import MAX_CLASSES, are_classes, as_amounts
from fedsweep.data.files import Examples, read_examples
from fedsweep.data.holdout import TEST_SHARE
from fedsweep.errors import InputError, about, counted
from fedsweep.tables.labels import class_names, class_number
from fedsweep.tables.loader import Clients, Target, load
from fedsweep.tables.matching import as_spelt, check_classes, one_spelling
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
    """The clients, and what was assumed or doubted. ``regression`` may be left to the labels."""
    given = config.files or {"": config.path or ""}
    files = {name: folder / Path(path).expanduser() for name, path in given.items()}
    test = folder / Path(config.test).expanduser() if config.test else None
    if config.label is not None:
        files, test = (
            {name: table_in(path) for name, path in files.items()},
            test and table_in(test),
        )
    paths = [*files.values(), *filter(None, [test])]
    for path in paths:
        if not path.exists():
            raise InputError(f"{path} does not exist")
        if sum(path.samefile(other) for other in paths if other.exists()) > 1:
            raise InputError(f"{path} is given twice")
        if config.label is None and path.suffix.lower() in SUFFIXES:
            advice = spell(Option("label", "COL"))
            raise InputError(f"{path} is a table, so name the column to predict with {advice}")
    log = Log(paths)
    if config.label is None and time:
        raise InputError("a time to an event needs tables, with --label COL for the event")
    if config.label is None:
        sites = _arrays(files, test, config, regression, log)
        sites = checked_arrays(sites, config.table or TableOptions(), log, spell)
    else:
        sites = _tables(
            files, test, config, replace(config.target(regression), time=time), log, spell
        )
    sites = with_draw(sites, config)
    # With more classes the clients may hold different ones, and a test file has no clients.
    if config.within and sites.drawn and len(sites.classes) < 3:
        random = config.random_labels or ()
        sites = replace(
            sites, within=tuple(k for k, n in enumerate(sites.clients) if n not in random)
        )
    return sites, log


def with_draw(sites: Sites, config: ClientsConfig) -> Sites:
    """The clients, of whom each seed takes as many as the config asks."""
    count, named = (
        len(sites.clients),
        f"{config.by!r} names {counted(len(sites.clients), 'client')}",
    )
    if config.draw and config.draw > count:
        raise InputError(f"{named}, so {config.draw} cannot be drawn")
    if not 2 <= (config.draw or count) <= MAX_CLIENTS:
        how = f". A sweep can draw some for each seed: clients: {{by: {config.by}, draw: 10}}"
        raise InputError(f"{named}; a federation has 2 to {MAX_CLIENTS}{how * (count > 2)}")
    return replace(sites, draw=config.draw if config.draw != count else None)


def _tables(
    files: dict[str, Path],
    test: Path | None,
    config: ClientsConfig,
    target: Target,
    log: Log,
    spell: Spelling,
) -> Sites:
    options = config.table or TableOptions()
    tables = [open_table(path, options, log, spell) for path in files.values()]
    clients = Clients(
        list(files), config.by, open_table(test, options, log, spell) if test else None
    )
    data = load(tables, target, options, clients)
    data.note_summary()
    labels = data.labels
    values = labels.values if labels.regression else labels.values.astype(np.int64)
    return Sites(
        *(tuple(data.clients), data.tables[0].owners, data.held[0], values, class_names(labels)),
        *(options.test_share, data.groups, bool(labels.positive), labels.regression, data.times),
    )


def _arrays(
    files: dict[str, Path],
    test: Path | None,
    config: ClientsConfig,
    regression: bool | None,
    log: Log,
) -> Sites:
    read = {name: read_examples(path, config.image_size, config.by) for name, path in files.items()}
    parts = {name: own for name, (own, *_) in read.items()}
    tests = [part for _, *more in read.values() for part in more]
    if config.by:
        parts = _by_site(parts[""])
    if test:
        if tests:
            log.add("own tests")
        tests = read_examples(test, config.image_size)[-1:]
    elif 0 < len(tests) < len(read):
        lacking = next(files[name] for name, found in read.items() if len(found) == 1)
        raise InputError(
            f"{tests[0].path} has test examples and {lacking} has none; give all clients some, or "
            "none, or name a test set"
        )
    every = [*parts.values(), *tests]
    owners = np.repeat([*range(len(parts)), *[TEST] * len(tests)], [len(p.y) for p in every])
    if regression is None:
        regression = not all(are_classes(part.y) for part in every)
    if regression:
        labels, classes = np.concatenate([_amounts(part) for part in every]), tuple[str, ...]()
    else:
        labels, classes = _classes(every, list(parts), config.positives, log)
    x = _stacked(every)
    what = "amounts" if regression else f"{len(classes):,} classes"
    shape, example = "×".join(map(str, x.shape[1:])), f"they are {quoted(classes, 12)}"
    log.add("arrays", example=example * bool(classes), rows=len(x), shape=shape, labels=what)
    sided, integers = bool(config.positive), all(part.integers for part in every)
    sites = Sites(tuple(parts), owners, x, labels, classes, TEST_SHARE, None, sided, regression)
    return replace(sites, integers=integers)


def _by_site(whole: Examples) -> dict[str, Examples]:
    names, owners = numbered(np.asarray(whole.sites))
    rows = np.split(owners.argsort(kind="stable"), np.bincount(owners).cumsum()[:-1])
    return {
        name: whole._replace(x=whole.x[own], y=whole.y[own])
        for name, own in zip(names, rows, strict=True)
    }


def _amounts(part: Examples) -> np.ndarray:
    with about(part.path):
        return as_amounts(part.y, "train")


def _stacked(parts: list[Examples]) -> np.ndarray:
    """Grey images join coloured ones."""
    widest = max(parts, key=lambda part: part.x.shape[1])
    shape = widest.x.shape[1:]
    for part in parts:
        grey = part.x.shape[1:] == (1, *shape[1:]) and len(shape) == 3
        if part.x.shape[1:] != shape and not grey:
            raise InputError(
                f"the examples of {part.path} have shape {part.x.shape[1:]}, but those of "
                f"{widest.path} {shape}" + "; an image_size scales them alike" * part.path.is_dir()
            )
        if part.x.dtype != widest.x.dtype:
            raise InputError(f"only one of {part.path} and {widest.path} holds bytes (0 to 255)")
    return np.concatenate([np.broadcast_to(part.x, (len(part.x), *shape)) for part in parts])


def _classes(
    parts: list[Examples], clients: list[str], positive: Sequence[str | bool], log: Log
) -> tuple[np.ndarray, tuple[str, ...]]:
    for part in (part for part in parts if not are_classes(part.y)):
        raise InputError(
            f"{part.path} has fractions or NaN as labels, but the metrics score classes"
        )
    texts = [(p.y.astype(int) if p.y.dtype.kind in "fb" else p.y).astype(str) for p in parts]
    spelling = one_spelling([np.unique(text).tolist() for text in texts])
    held = [sorted({spelling[value] for value in np.unique(text).tolist()}) for text in texts]
    names = sorted(set().union(*held[: len(clients)]), key=in_natural_order)
    if strange := set().union(*held[len(clients) :]) - set(names):
        raise InputError(f"the test set has the class {min(strange)!r}, which no client has")
    if not 2 <= len(names) <= MAX_CLASSES:
        raise InputError(
            f"the labels have {len(names):,} classes; there must be 2 to {MAX_CLASSES:,}"
        )
    # Numbers cannot be misspelt, and clients with a few digits each are a common case.
    worded = any(not name.lstrip("-").isdigit() for name in names)
    check_classes(dict(zip(clients, held, strict=False)), log, worded)
    values, places = np.unique(np.concatenate(texts), return_inverse=True)
    numbers = {name: number for number, name in enumerate(names)}
    labels = np.array([numbers[spelling[value]] for value in values.tolist()])[places]
    if not positive:
        return labels, tuple(names)
    chosen = {class_number(str(as_spelt(given, spelling)), names) for given in positive}
    if len(chosen) == len(names):
        raise InputError("every class is named as positive, so none is left to tell them from")
    sides = ([n for k, n in enumerate(names) if (k in chosen) == side] for side in (False, True))
    return np.isin(labels, list(chosen)).astype(np.int64), tuple(map(", ".join, sides))
