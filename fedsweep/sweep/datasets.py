"""Opens the datasets that a config names, and checks that they can serve the sweep."""

from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path

import polars as pl

from fedsweep.clients.by_rows import RowFindings, row_findings
from fedsweep.clients.checks import check_test_set
from fedsweep.clients.config import TableOptions
from fedsweep.clients.files import read_sites, with_draw
from fedsweep.clients.sites import Sites
from fedsweep.data.builtin import BUILTINS, load_builtin
from fedsweep.data.dataset import Dataset
from fedsweep.data.files import UnknownFormat, load_path
from fedsweep.errors import InputError, errors_about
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
    """Refuse a built-in model that needs images if examples of this shape are no such images."""
    if model not in MODELS or not MODELS[model].needs_images:
        return
    other = next(name for name, entry in MODELS.items() if not entry.needs_images)
    if len(shape) != 3:
        raise InputError(f"{model} needs images, and a dataset is a table; use model: {other}")
    side = MODELS[model].smallest_side
    if min(shape[1:]) < side:
        raise InputError(
            f"{model} needs images of at least {side}×{side} pixels; use model: {other}"
        )


@dataclass(frozen=True)
class DatasetSource:
    """One of a sweep's datasets, with what planning needs to know about it.

    ``shape`` is that of one example, and ``rows`` counts the training and the test rows.
    ``content`` is None for a built-in dataset, which is fetched only if there is work. A dataset
    that names its clients has ``sites``, and its ``content`` is then what seed 0 draws from them.
    """

    name: str
    content: Dataset | None
    fingerprint: str
    shape: tuple[int, ...]
    rows: tuple[int, int]
    sites: Sites | None = None

    @cached_property
    def dataset(self) -> Dataset:
        """The examples and labels. A built-in dataset is loaded on first use."""
        return self.content or load_builtin(self.name)

    @property
    def classes(self) -> int:
        """The number of a model's outputs, which is known without loading a built-in dataset."""
        return (self.content or BUILTINS[self.name]).classes

    @cached_property
    def by_rows(self) -> RowFindings:
        """What ``fedsweep value`` finds from the clients' rows, without training a federation.

        It is empty if the clients are not named, are drawn anew for each seed, or are too large.
        """
        return row_findings(self.sites) if self.sites and not self.sites.draw else RowFindings()

    @property
    def augmentable(self) -> bool:
        """Whether the examples are images of bytes, or of floats within [0, 1]."""
        if self.content is None or self.content.x_train.dtype.kind == "u":
            return True
        x = self.content.x_train
        return bool(x.ndim == 4 and x.min() >= 0 and x.max() <= 1)

    def check(self, config: DatasetConfig) -> None:
        """Refuse a config that asks for more rows or clients than there are, or cannot augment."""
        for key, rows in zip(("train_size", "test_size"), self.rows, strict=True):
            wanted = getattr(config, key) or 0
            if wanted > rows:
                raise InputError(f"{key} is {wanted:,} but there are {rows:,} rows")
        clients = len(self.dataset.clients if self.sites else config.names)
        training_rows = config.train_size or self.rows[0]
        if clients > training_rows:
            raise InputError(f"{clients} clients cannot share {training_rows} training rows")
        if config.augment and not self.augmentable:
            raise InputError("augment needs images of bytes, or of floats in [0, 1]")

    def check_integers(self, precision: str) -> None:
        """Refuse integer examples, such as token ids, that floats of this precision would round."""
        if self.content and self.content.integers:
            most = 2**8 if precision == "bf16" else 2**24 - 1
            if max(abs(x).max() for x in (self.content.x_train, self.content.x_test)) > most:
                raise InputError(
                    f"datasets.{self.name}: in {precision}, integers that are not standardised can "
                    f"be at most {most:,}"
                )

    def by_class(self, weights: dict[str, float]) -> tuple[float, ...]:
        """Turn weights by class name into a weight for each class in order, by default 1."""
        given = {class_number(name, self.dataset.names): value for name, value in weights.items()}
        return tuple(given.get(number, 1.0) for number in range(self.dataset.classes))


class DatasetSources:
    """Reads a study's datasets, each only once.

    Relative paths start at ``folder``. Loaders are looked for, and called, in ``modules``. With
    ``regression`` None, named clients' labels decide the task. ``spell`` words an option for
    messages. ``logs`` has the notes and warnings from reading each dataset.
    """

    def __init__(
        self,
        folder: Path,
        regression: bool | None = False,
        spell: Spelling = AS_DATASET_KEY,
        modules: Path | None = None,
    ) -> None:
        """Start with no dataset read.

        Relative paths start at ``folder``. Users' loader functions are looked for in ``modules``,
        by default ``folder``. ``regression`` says whether labels are numbers to predict; with None,
        the labels of clients that the dataset names decide. ``spell`` words an option's name for
        messages.
        """
        self.folder = folder
        self.regression = regression
        self.spell = spell
        self.modules = modules or folder
        self.say = cache(Bars().say)  # The cache prints each line only once.
        self._loaded: dict[str, Dataset | Sites] = {}
        self._read: dict[tuple[str, str], DatasetSource] = {}
        self.logs: dict[str, Log] = {}

    def resolved(self, name: str, config: DatasetConfig) -> DatasetConfig:
        """Return a dataset's config, adjusted if its loader turns out to name the clients.

        A number of ``clients`` then means how many of those to draw.
        """
        if (
            config.loader
            and not config.named
            and isinstance(self._call_loader(name, config), Sites)
        ):
            drawn = {"by": loaders.CLIENT, "draw": str(config.clients)}
            return config.model_copy(update={"clients": drawn})
        return config

    def _call_loader(self, name: str, config: DatasetConfig) -> Dataset | Sites:
        """Return what a dataset's loader gives, calling it only once for the same arguments.

        A loader is a user's function that returns the data. The result is ``Sites``, which holds
        examples with the client that owns each, if the loader names clients.
        """
        loader = UserFunction.of(config.loader or "")
        key = repr(loader)
        if key not in self._loaded:
            with errors_about(f"datasets.{name}"):
                self._loaded[key] = loaders.load(loader, self.modules, bool(self.regression))
        return self._loaded[key]

    def open(self, name: str, config: DatasetConfig) -> DatasetSource:
        """Return a dataset, reading it on first use, and check it against its config."""
        # Only these keys change what is read.
        keys = {
            "path",
            "test",
            "label",
            "positive",
            "ignore",
            "table",
            "image_size",
            "within",
            "loader",
        }
        if config.named:
            keys |= {"clients", "random_labels"}
        key = name, config.model_dump_json(include=keys)
        if key not in self._read:
            self._read[key] = self._read_source(name, config)
            for line in self.logs.get(name, Log()).for_terminal():
                self.say(line)
        source = self._read[key]
        with errors_about(f"datasets.{name}"):
            source.check(config)
        return source

    def positive(self, source: DatasetSource, config: DatasetConfig) -> int | None:
        """Return the number of the positive class, or None unless the task has two classes.

        F1, AUC and average precision are about that class. If the config names none, one is chosen
        and the user is told.
        """
        given = config.positives
        dataset = source.content
        if dataset is None or dataset.classes != 2:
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

    def _read_source(self, name: str, config: DatasetConfig) -> DatasetSource:
        """Read a dataset from its loader, its clients' files or its path, unless built in."""
        sites = None
        if config.loader:
            content, sites = self._from_loader(name, config)
        elif config.named:
            sites, self.logs[name] = read_sites(config, self.folder, self.regression, self.spell)
            content = sites.dataset(0)
            check_test_set(sites, content, self.logs[name])
        elif config.path is None:
            builtin = BUILTINS[name]
            rows = builtin.train_size, builtin.test_size
            return DatasetSource(name, None, f"builtin {name}", builtin.shape, rows)
        else:
            content = self._load_file(name, self.folder / Path(config.path).expanduser(), config)
        rows = len(content.y_train), len(content.y_test)
        fingerprint = (sites or content).fingerprint()
        return DatasetSource(name, content, fingerprint, content.shape, rows, sites)

    def _from_loader(self, name: str, config: DatasetConfig) -> tuple[Dataset, Sites | None]:
        """Return a loader's dataset, with its clients if the loader names them."""
        loaded = self._call_loader(name, config)
        if isinstance(loaded, Sites):
            with errors_about(f"datasets.{name}"):
                sites = with_draw(loaded, config)
                self.logs[name] = Log()
                content = sites.dataset(0)
                check_test_set(sites, content, self.logs[name])
            return content, sites
        if config.named:
            raise InputError(
                f"datasets.{name}: its loader returns no {loaders.CLIENT!r}, so give clients, the "
                "number to partition its examples among"
            )
        return loaded, None

    def _load_file(self, name: str, path: Path, config: DatasetConfig) -> Dataset:
        """Read a dataset to partition: a table if it has a ``label``, or else arrays or images."""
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
