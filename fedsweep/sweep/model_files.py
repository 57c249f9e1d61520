"""The files that a user's model reads: they are part of a run's name, and travel to the workers."""

import contextlib
import hashlib
import os
import secrets
import site
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from fedsweep.data.dataset import Dataset, fingerprint
from fedsweep.errors import InputError
from fedsweep.federation.settings import Training
from fedsweep.folders import caches
from fedsweep.results.files import write_atomically
from fedsweep.seeds import digest
from fedsweep.sweep.usercode import UserCode

if TYPE_CHECKING:
    from fedsweep.training.network import Network

MAX_BYTES = 2**31
_SYSTEM = ("/proc", "/sys", "/dev", "/etc", "/usr/lib", "/usr/share", "/usr/local/lib")
_PYTHON_SUFFIXES = (".py", ".pyc", ".egg-info", ".dist-info")
_watchers: list[list[Path]] = []


def network_of(training: Training, dataset: Dataset, standardize: bool) -> "Network":
    from fedsweep.training.models import build_network

    integers = dataset.integers and not standardize
    return build_network(
        training.model, dataset.shape, dataset.classes, training.model_args, integers
    )


@dataclass
class ModelFiles:
    """What the driver found by building each model. A worker lays the ``contents`` out as they
    lie on the driver, under a folder of its own, so that relative paths lead to them.
    """

    folder: Path
    contents: dict[Path, bytes] = field(default_factory=dict)
    imported_from: set[Path] = field(default_factory=set)
    starts: dict[str, Path] = field(default_factory=dict)
    """By model, the folder at which its relative paths start, if that is not ``folder``."""
    sums: dict[str, list[float]] = field(default_factory=dict)
    """By ``Training.source``, the sum of the absolute values of each parameter that is loaded."""
    home: Path = field(default_factory=Path.home)
    token: str = field(default_factory=lambda: secrets.token_hex(8))
    """Keeps this sweep's files apart from those of others on the same cluster."""

    def add(self, paths: Iterable[Path]) -> list[tuple[str, str]]:
        """Send these files, and those in these folders. Returns their names and hashes."""
        found = set()
        for path in (Path(os.path.abspath(path)) for path in paths):  # noqa: PTH100
            if not path.exists():
                raise InputError(f"training.files names {path}, which does not exist")
            for file in filter(Path.is_file, (path, *path.rglob("*"))):
                if file not in self.contents:
                    if sum(map(len, self.contents.values())) + file.stat().st_size > MAX_BYTES:
                        raise InputError(
                            f"with {file}, the models' files pass the limit of "
                            f"{MAX_BYTES // 2**30} GiB that is sent to the workers"
                        )
                    self.contents[file] = file.read_bytes()
                found.add((file.name, hashlib.sha256(self.contents[file]).hexdigest()))
        return sorted(found)

    def add_code(self, code: UserCode) -> None:
        """A module may look for a file beside itself, so it must lie among the files."""
        self.add(code.files)
        self.imported_from.update(filter(None, [code.home]))

    def source_of(
        self,
        training: Training,
        code: UserCode | None,
        named: list[Path],
        dataset: Dataset,
        standardize: bool,
    ) -> str | None:
        """A fingerprint of a model's code, of its files, and of the weights that it loads.

        Those weights count in themselves, since compiled code and caches open files unseen.
        """
        if code is None:
            return digest(self.add(named))[:16] if named else None
        opened, loaded = self._build(training, code, dataset, standardize)
        files, source = self.add([*named, *opened]), code.fingerprint
        if files or loaded:
            source = digest(source, files, fingerprint(loaded))[:16]
            self.sums[source] = _sums(loaded)
        return source

    def _build(
        self, training: Training, code: UserCode, dataset: Dataset, standardize: bool
    ) -> tuple[list[Path], list[np.ndarray]]:
        """A file is looked for beside the config, and then in the current folder."""
        start = self.starts.get(training.model, self.folder)
        try:
            with code.fresh(), contextlib.chdir(start), opened_files() as opened:
                loaded = network_of(training, dataset, standardize).loaded_parameters()
        except InputError as error:
            if not isinstance(error.__cause__, FileNotFoundError) or start == Path.cwd():
                raise
            self.starts[training.model] = Path.cwd()
            return self._build(training, code, dataset, standardize)
        return opened, loaded

    def start_of(self, model: str) -> Path:
        return self.starts.get(model, self.folder)

    def install(self, model: str) -> None:
        """In a Ray worker: write the files, and go where the model's relative paths start."""
        if not self.contents:
            return
        from fedsweep.runner.task import node_folder

        def moved(path: Path) -> Path:
            return root / path.relative_to(path.anchor)

        root = node_folder() / f"fedsweep-{self.token}"
        for path, content in self.contents.items():
            if not moved(path).exists():
                write_atomically(moved(path), content)
        sys.path[:0] = {str(moved(home)) for home in self.imported_from} - set(sys.path)
        os.environ.update(caches(), HOME=str(moved(self.home)))
        (start := moved(self.start_of(model))).mkdir(parents=True, exist_ok=True)
        os.chdir(start)

    def check(self, training: Training, network: "Network") -> None:
        """An absolute path or a cache leads a worker to its own node's copy, which may differ."""
        if wanted := self.sums.get(training.source or ""):
            found = _sums(network.loaded_parameters())
            if len(found) != len(wanted) or not np.allclose(found, wanted, rtol=1e-4):
                raise InputError(
                    f"the model {training.model} loads other weights on a worker than it did on "
                    "the driver. Keep its file beside the config, open it by a relative path, and "
                    "name it in training.files"
                )


def _sums(parameters: list[np.ndarray]) -> list[float]:
    return [float(np.abs(each).sum(dtype=float)) for each in parameters]


@contextlib.contextmanager
def opened_files() -> Iterator[list[Path]]:
    """After the block, the list has the files of the user's that Python read inside it."""
    _watch_opening()
    _watchers.append(opened := list[Path]())
    try:
        yield opened
    finally:
        _watchers.pop()
    opened[:] = filter(_is_the_users, dict.fromkeys(opened))


@cache
def _watch_opening() -> None:
    def hook(event: str, args: tuple[Any, ...]) -> None:
        reads = _watchers and event == "open" and not args[2] & (os.O_WRONLY | os.O_RDWR)
        if reads and not isinstance(args[0], int):
            for opened in _watchers:
                opened.append(Path(os.path.abspath(os.fsdecode(args[0]))))  # noqa: PTH100

    sys.addaudithook(hook)


def _is_the_users(path: Path) -> bool:
    """Libraries also read their own files, the system's and their caches."""
    libraries = (*site.getsitepackages(), site.getusersitepackages(), Path(os.__file__).parent)
    others = (*_SYSTEM, *libraries, *caches().values(), Path(__file__).parents[1])
    python = any(part.endswith(_PYTHON_SUFFIXES) for part in path.parts)
    return path.is_file() and not python and not any(path.is_relative_to(str(o)) for o in others)
