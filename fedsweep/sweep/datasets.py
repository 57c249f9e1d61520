"""A config's dataset: where it comes from, and whether it can serve the sweep."""

from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import cast

import polars as pl

from fedsweep.clients.by_rows import shares_by_rows
from fedsweep.clients.checks import check_test_set
from fedsweep.clients.config import TableOptions
from fedsweep.clients.files import read_sites, with_draw
from fedsweep.clients.sites import Sites
from fedsweep.data.builtin import BUILTINS, load_builtin
from fedsweep.data.dataset import Dataset
from fedsweep.data.files import UnknownFormat, load_path
from fedsweep.errors import InputError, about
from fedsweep.progress import Bars
from fedsweep.sweep import loaders
from fedsweep.sweep.dataset_config import DatasetConfig
from fedsweep.sweep.table_datasets import AS_DATASET_KEY, load_table
from fedsweep.sweep.usercode import UserFunction
from fedsweep.tables.labels import binary_labels, class_number
from fedsweep.tables.notices import Log
from fedsweep.tables.options import Spelling
from fedsweep.tables.reader import FORMATS, SUFFIXES
from fedsweep.training.builtin_models import MODELS


def default_model(shape: tuple[int, ...]) -> str:
    """Return the name of the model that ``model: auto`` chooses for examples of this shape."""
    return next(name for name, model in MODELS.items() if model.is_default_for(shape))


def check_model_suits(model: str, shape: tuple[int, ...]) -> None:
    """Refuse a built-in model that needs images if examples of this shape are not images."""
    if model in MODELS and MODELS[model].needs_images and len(shape) != 3:
        other = next(name for name, entry in MODELS.items() if not entry.needs_images)
        raise InputError(f"{model} needs images, and a dataset is a table; use model: {other}")


@dataclass(frozen=True)
class DatasetSource:
    """``content`` is None for a built-in dataset, which is fetched only if there is work.

    Named clients have ``sites``, and their ``content`` is one seed's.
    """

    name: str
    content: Dataset | None
    fingerprint: str
    shape: tuple[int, ...]
    rows: tuple[int, int]
    sites: Sites | None = None

    @cached_property
    def dataset(self) -> Dataset:
        return self.content or load_builtin(self.name)

    @cached_property
    def shares_by_rows(self) -> list[float] | None:
        """What ``fedsweep value`` would pay named clients, unless they are too large for it."""
        return shares_by_rows(self.sites) if self.sites and not self.sites.draw else None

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
        clients = len(self.dataset.clients if self.sites else config.names)
        if clients > (rows := config.train_size or self.rows[0]):
            raise InputError(f"{clients} clients cannot share {rows} training rows")
        if config.augment and not self.augmentable:
            raise InputError("augment needs images of bytes, or of floats in [0, 1]")

    def check_integers(self, precision: str) -> None:
        """Examples are kept as floats, which must hold each token id exactly."""
        if self.content and self.content.integers:
            most = 2**8 if precision == "bf16" else 2**24 - 1
            if max(abs(x).max() for x in (self.content.x_train, self.content.x_test)) > most:
                raise InputError(
                    f"datasets.{self.name}: in {precision}, integers that are not standardised can "
                    f"be at most {most:,}"
                )

    def by_class(self, weights: dict[str, float]) -> tuple[float, ...]:
        """Weights by a class's name as one for every class, 1 where none is given."""
        given = {class_number(name, self.dataset.names): value for name, value in weights.items()}
        return tuple(given.get(number, 1.0) for number in range(self.dataset.classes))


class DatasetSources:
    """A study's datasets, each read once. Relative paths start at ``folder``.

    With ``regression`` None, named clients' labels decide that. ``logs`` has what reading found.
    Loaders are looked for, and called, in ``modules``.
    """

    def __init__(
        self,
        folder: Path,
        regression: bool | None = False,
        spell: Spelling = AS_DATASET_KEY,
        modules: Path | None = None,
    ) -> None:
        self.modules, self._loaded = modules or folder, dict[str, Dataset | Sites]()
        self.folder, self.regression, self.spell = folder, regression, spell
        self.say = cache(Bars().say)
        self._read: dict[tuple[str, str], DatasetSource] = {}
        self.logs: dict[str, Log] = {}

    def resolved(self, name: str, config: DatasetConfig) -> DatasetConfig:
        """Where a loader names clients, a number of clients is how many of those to draw."""
        if config.loader and not config.named and isinstance(self._call(name, config), Sites):
            drawn = {"by": loaders.CLIENT, "draw": str(config.clients)}
            return config.model_copy(update={"clients": drawn})
        return config

    def _call(self, name: str, config: DatasetConfig) -> Dataset | Sites:
        if (key := repr(loader := UserFunction.of(config.loader or ""))) not in self._loaded:
            with about(f"datasets.{name}"):
                self._loaded[key] = loaders.load(loader, self.modules, bool(self.regression))
        return self._loaded[key]

    def open(self, name: str, config: DatasetConfig) -> DatasetSource:
        read = {"path", "test", "label", "positive", "ignore", "table", "image_size", "within"}
        read |= {"loader", "clients", "random_labels"} if config.named else {"loader"}
        key = name, config.model_dump_json(include=read)
        if key not in self._read:
            self._read[key] = self._source(name, config)
            for line in self.logs.get(name, Log()).for_terminal():
                self.say(line)
        source = self._read[key]
        with about(f"datasets.{name}"):
            source.check(config)
        return source

    def positive(self, source: DatasetSource, config: DatasetConfig) -> int | None:
        """The positive class of a binary task, which F1, AUC and average precision are about."""
        given = config.positives
        if (dataset := source.content) is None or dataset.classes != 2:
            if given:
                raise InputError(f"datasets.{source.name}: positive needs exactly two classes")
            return None
        if dataset.sided:
            return 1
        if given:
            numbers = {class_number(str(name), dataset.names) for name in given}
            if len(numbers) > 1:
                raise InputError(f"datasets.{source.name}: both classes are named as positive")
            return numbers.pop()
        labels = pl.Series(source.name, dataset.names).gather(dataset.y_train)
        (name,) = binary_labels(labels).positive
        self.say(f"{source.name}: the positive class is {name!r}; the key `positive` changes that.")
        return dataset.names.index(name)

    def _source(self, name: str, config: DatasetConfig) -> DatasetSource:
        sites = None
        if config.loader and isinstance(loaded := self._call(name, config), Sites):
            with about(f"datasets.{name}"):
                sites, self.logs[name] = with_draw(loaded, config), Log()
                check_test_set(sites, content := sites.dataset(0), self.logs[name])
        elif config.loader and config.named:
            raise InputError(
                f"datasets.{name}: its loader returns no {loaders.CLIENT!r}, so give clients, the "
                "number to deal its examples to"
            )
        elif config.loader:
            content = cast(Dataset, loaded)
        elif config.named:
            sites, self.logs[name] = read_sites(config, self.folder, self.regression, self.spell)
            check_test_set(sites, content := sites.dataset(0), self.logs[name])
        elif config.path is None:
            known = BUILTINS[name]
            rows = known.train_size, known.test_size
            return DatasetSource(name, None, f"builtin {name}", known.shape, rows)
        else:
            content = self._load(name, self.folder / Path(config.path).expanduser(), config)
        rows = len(content.y_train), len(content.y_test)
        return DatasetSource(
            name, content, (sites or content).fingerprint(), content.shape, rows, sites
        )

    def _load(self, name: str, path: Path, config: DatasetConfig) -> Dataset:
        if config.label is None:
            if path.suffix.lower() in SUFFIXES:
                raise InputError(
                    f"{path} is a table, so the dataset needs `label`, its class column"
                )
            try:
                return load_path(path, config.image_size, bool(self.regression))
            except UnknownFormat as error:
                raise InputError(f"{error}; and with a `label` column, {FORMATS}") from None
        log = self.logs[name] = Log()
        return load_table(path, config.target(self.regression), config.table or TableOptions(), log)
