"""A config's dataset: where it comes from, and whether it can serve the sweep."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from fedsweep.data.builtin import BUILTINS, load_builtin
from fedsweep.data.dataset import Dataset
from fedsweep.data.files import load_path
from fedsweep.errors import InputError
from fedsweep.sweep.config import DatasetConfig
from fedsweep.sweep.progress import Bars
from fedsweep.sweep.tables import TableOptions, load_table


@dataclass(frozen=True)
class Source:
    """``content`` is None for a built-in dataset, which is fetched only if there is work."""

    name: str
    content: Dataset | None
    fingerprint: str
    shape: tuple[int, ...]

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


def open_source(name: str, config: DatasetConfig, folder: Path) -> Source:
    if config.path is None:
        known = BUILTINS[name]
        source = Source(name, None, f"builtin {name}", known.shape)
        rows = known.train_size, known.test_size
    else:
        content = _load(folder / Path(config.path).expanduser(), config)
        source = Source(name, content, content.fingerprint(), content.shape)
        rows = len(content.y_train), len(content.y_test)
    for key, wanted, have in zip(
        ("train_size", "test_size"), (config.train_size, config.test_size), rows, strict=True
    ):
        if wanted and wanted > have:
            raise InputError(f"datasets.{name}: {key} is {wanted:,} but there are {have:,} rows")
    if config.clients > (config.train_size or rows[0]):
        raise InputError(
            f"datasets.{name}: {config.clients} clients cannot share "
            f"{config.train_size or rows[0]} training rows"
        )
    if config.augment and not source.augmentable:
        raise InputError(f"datasets.{name}: augment needs images of bytes, or of floats in [0, 1]")
    return source


def _load(path: Path, config: DatasetConfig) -> Dataset:
    if config.label is None:
        if path.suffix.lower() in (".csv", ".tsv", ".txt", ".data", ".parquet", ".pq", ".xlsx"):
            raise InputError(f"{path} is a table, so the dataset needs `label`, its class column")
        return load_path(path, config.image_size)
    options = config.table or TableOptions()
    dataset, notes = load_table(path, config.label, config.ignore or (), options)
    for note in notes:
        Bars().say(note)
    return dataset
