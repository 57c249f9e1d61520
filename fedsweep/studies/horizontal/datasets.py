"""A config's dataset: where it comes from, and whether it can serve the sweep."""

from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path

import polars as pl

from fedsweep.data.builtin import BUILTINS, load_builtin
from fedsweep.data.dataset import Dataset
from fedsweep.data.files import UnknownFormat, load_path
from fedsweep.errors import InputError, about
from fedsweep.progress import Bars
from fedsweep.studies.horizontal.config import DatasetConfig
from fedsweep.studies.horizontal.tables import TableOptions, load_table
from fedsweep.tables.labels import binary_labels, class_number
from fedsweep.tables.reader import FORMATS, SUFFIXES


@dataclass(frozen=True)
class Source:
    """``content`` is None for a built-in dataset, which is fetched only if there is work."""

    name: str
    content: Dataset | None
    fingerprint: str
    shape: tuple[int, ...]
    rows: tuple[int, int]

    @cached_property
    def dataset(self) -> Dataset:
        return self.content or load_builtin(self.name)

    @property
    def augmentable(self) -> bool:
        """Whether it holds images of bytes, or of floats within [0, 1]."""
        if self.content is None or self.content.x_train.dtype.kind == "u":
            return True
        x = self.content.x_train
        return bool(x.ndim == 4 and x.min() >= 0 and x.max() <= 1)

    def check(self, config: DatasetConfig) -> None:
        for key, rows in zip(("train_size", "test_size"), self.rows, strict=True):
            if (wanted := getattr(config, key) or 0) > rows:
                raise InputError(f"{key} is {wanted:,} but there are {rows:,} rows")
        if config.clients > (rows := config.train_size or self.rows[0]):
            raise InputError(f"{config.clients} clients cannot share {rows} training rows")
        if config.augment and not self.augmentable:
            raise InputError("augment needs images of bytes, or of floats in [0, 1]")

    def by_class(self, weights: dict[str, float]) -> tuple[float, ...]:
        """Weights by a class's name as one for every class, 1 where none is given."""
        given = {class_number(name, self.dataset.names): value for name, value in weights.items()}
        return tuple(given.get(number, 1.0) for number in range(self.dataset.classes))


class Sources:
    """A study's datasets, each read once. Relative paths start at ``folder``."""

    def __init__(self, folder: Path, amounts: bool = False) -> None:
        self.folder, self.amounts, self.say = folder, amounts, cache(Bars().say)
        self._read: dict[tuple[str, str], Source] = {}
        self.changes: dict[str, list[str]] = {}

    def open(self, name: str, config: DatasetConfig) -> Source:
        key = (
            name,
            config.model_dump_json(include={"path", "label", "ignore", "table", "image_size"}),
        )
        if key not in self._read:
            self._read[key] = self._source(name, config)
        source = self._read[key]
        with about(f"datasets.{name}"):
            source.check(config)
        return source

    def positive(self, source: Source, given: str | bool | None) -> int | None:
        """Of two classes, the one that F1, AUC and average precision are about."""
        if (dataset := source.content) is None or dataset.classes != 2:
            if given is not None:
                raise InputError(f"datasets.{source.name}: positive needs exactly two classes")
            return None
        if given is not None:
            return class_number(str(given), dataset.names)
        labels = pl.Series(source.name, dataset.names).gather(dataset.y_train)
        (name,) = binary_labels(labels).positive
        self.say(f"{source.name}: the positive class is {name!r}; the key `positive` changes that.")
        return dataset.names.index(name)

    def _source(self, name: str, config: DatasetConfig) -> Source:
        if config.path is None:
            known = BUILTINS[name]
            rows = known.train_size, known.test_size
            return Source(name, None, f"builtin {name}", known.shape, rows)
        content = self._load(name, self.folder / Path(config.path).expanduser(), config)
        rows = len(content.y_train), len(content.y_test)
        return Source(name, content, content.fingerprint(), content.shape, rows)

    def _load(self, name: str, path: Path, config: DatasetConfig) -> Dataset:
        if config.label is None:
            if path.suffix.lower() in SUFFIXES:
                raise InputError(
                    f"{path} is a table, so the dataset needs `label`, its class column"
                )
            try:
                return load_path(path, config.image_size, self.amounts)
            except UnknownFormat as error:
                raise InputError(f"{error}; and with a `label` column, {FORMATS}") from None
        options = config.table or TableOptions()
        dataset, log = load_table(path, config.label, config.ignore or (), options, self.amounts)
        self.changes[name] = log.changes
        for line in log.lines():
            self.say(line)
        return dataset
