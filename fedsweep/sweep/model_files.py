"""Finds the files that a user's model reads, hashes them, and ships them to the workers."""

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
from fedsweep.folders import cache_variables
from fedsweep.guest_code import guest_code
from fedsweep.results.files import write_atomically
from fedsweep.seeds import digest
from fedsweep.sweep.usercode import UserCode
from fedsweep.training.builtin_models import ModelSize

if TYPE_CHECKING:
    from fedsweep.training.network import Network

MAX_BYTES = 2**31
_SYSTEM = ("/proc", "/sys", "/dev", "/etc", "/usr/lib", "/usr/share", "/usr/local/lib")
_PYTHON_SUFFIXES = (".py", ".pyc", ".egg-info", ".dist-info")
_watchers: list[list[Path]] = []
"""For each ``opened_files`` block that is running, the files that have been opened in it."""


def network_of(training: Training, dataset: Dataset, standardize: bool) -> "Network":
    """Build the network that a run's training settings name, sized for the dataset.

    ``standardize`` says whether the inputs are standardised. If they are not, integer inputs such
    as token ids reach the network as integers.
    """
    from fedsweep.training.models import build_network

    integers = dataset.integers and not standardize
    network = build_network(
        training.model, dataset.shape, dataset.classes, training.model_args, integers
    )
    if training.source:
        network.identity = (training.model, repr(training.model_args), training.source)
    return network


@dataclass
class ModelFiles:
    """The files that the driver found by building each of the user's models.

    A worker lays the ``contents`` out as they lie on the driver, under a folder of its own, so that
    relative paths lead to them. ``imported_from`` has the folders of the user's modules.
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
        """Keep these files, and those in these folders, to send to the workers.

        Return each file's name and SHA-256 hash, sorted.
        """
        hashes = set()
        for given in paths:
            path = Path(os.path.abspath(given))  # noqa: PTH100
            if not path.exists():
                raise InputError(f"training.files names {path}, which does not exist")
            for file in filter(Path.is_file, (path, *path.rglob("*"))):
                hashes.add((file.name, hashlib.sha256(self._keep(file)).hexdigest()))
        return sorted(hashes)

    def _keep(self, file: Path) -> bytes:
        """Return a file's bytes, and cache them in ``contents`` to be sent to the Ray workers.

        An ``InputError`` is raised if the cached files would together exceed ``MAX_BYTES``.
        """
        if file not in self.contents:
            if sum(map(len, self.contents.values())) + file.stat().st_size > MAX_BYTES:
                raise InputError(
                    f"with {file}, the models' files pass the limit of "
                    f"{MAX_BYTES // 2**30} GiB that is sent to the workers"
                )
            self.contents[file] = file.read_bytes()
        return self.contents[file]

    def add_code(self, code: UserCode) -> None:
        """Send a user's modules with the files, since a module may open a file beside itself."""
        self.add(code.files)
        if code.home is not None:
            self.imported_from.add(code.home)

    def source_of(
        self,
        training: Training,
        code: UserCode | None,
        named: list[Path],
        dataset: Dataset,
        standardize: bool,
    ) -> tuple[str | None, ModelSize | None]:
        """Return a fingerprint of a model's code, files and loaded weights, and the model's size.

        The files are kept for the workers. ``named`` are those that the config lists. ``code`` is
        None for a built-in model, which has no fingerprint unless files are named, and whose size
        is not measured here.

        The model that ``training`` names is built once for ``dataset``, to see which files it
        opens. ``standardize`` says whether its inputs are standardised.
        """
        if code is None:
            return (digest(self.add(named))[:16] if named else None), None
        opened, loaded, size = self._build_and_watch(training, code, dataset, standardize)
        files = self.add([*named, *opened])
        source = code.fingerprint
        # Loaded weights count in themselves, since compiled code and caches open files unseen.
        if files or loaded:
            source = digest(source, files, fingerprint(loaded))[:16]
            self.sums[source] = _absolute_sums(loaded)
        return source, size

    def _build_and_watch(
        self, training: Training, code: UserCode, dataset: Dataset, standardize: bool
    ) -> tuple[list[Path], list[np.ndarray], ModelSize]:
        """Build a user's model, and return the files it opens, the weights it loads and its size.

        A file is looked for beside the config, and then in the current folder.

        ``training`` names the model, ``code`` locates its source, and ``dataset`` sizes it.
        ``standardize`` says whether its inputs are standardised.
        """
        start = self.starts.get(training.model, self.folder)
        try:
            with code.fresh(), contextlib.chdir(start), opened_files() as opened:
                network = network_of(training, dataset, standardize)
                with guest_code(f"cannot use the model {training.model}"):
                    loaded = network.loaded_parameters()
                    _check_repeatable(network)
        except InputError as error:
            if not isinstance(error.__cause__, FileNotFoundError) or start == Path.cwd():
                raise
            self.starts[training.model] = Path.cwd()
            return self._build_and_watch(training, code, dataset, standardize)
        frozen = max(0, network.all_weights - network.size)
        return opened, loaded, ModelSize(network.size, frozen, network.floats_per_example() // 2)

    def start_of(self, model: str) -> Path:
        """Return the folder against which the relative paths in a user's model are resolved.

        ``model`` is its name in the config. The folder is on the machine that started the sweep.
        """
        return self.starts.get(model, self.folder)

    def install(self, model: str) -> None:
        """Write the files in a Ray worker, and go to the folder where the model's paths start."""
        if not self.contents:
            return
        from fedsweep.runner.task import node_folder

        root = node_folder() / f"fedsweep-{self.token}"

        def on_worker(path: Path) -> Path:
            return root / path.relative_to(path.anchor)

        for path, content in self.contents.items():
            if not on_worker(path).exists():
                write_atomically(on_worker(path), content)
        sys.path[:0] = {str(on_worker(home)) for home in self.imported_from} - set(sys.path)
        os.environ.update(cache_variables(), HOME=str(on_worker(self.home)))
        start = on_worker(self.start_of(model))
        start.mkdir(parents=True, exist_ok=True)
        os.chdir(start)

    def check(self, training: Training, network: "Network") -> None:
        """Refuse a network that has loaded other weights on this worker than it did on the driver.

        An absolute path or a cache leads a worker to its own node's copy of a file, which may
        differ.
        """
        wanted = self.sums.get(training.source or "")
        if wanted:
            actual = _absolute_sums(network.loaded_parameters())
            if len(actual) != len(wanted) or not np.allclose(actual, wanted, rtol=1e-4):
                raise InputError(
                    f"the model {training.model} loads other weights on a worker than it did on "
                    "the driver. Keep its file beside the config, open it by a relative path, and "
                    "name it in training.files"
                )


def _check_repeatable(network: "Network") -> None:
    """Refuse a network whose initial weights do not follow from a run's seed."""
    if not network.is_repeatable():
        raise InputError(
            "it gives other weights each time that it is built, even with the generators of "
            "PyTorch, NumPy and Python seeded, so no run could be repeated. Draw from those, as "
            "with np.random.normal, or give a generator of your own a seed"
        )


def _absolute_sums(parameters: list[np.ndarray]) -> list[float]:
    """Return the sum of the absolute values of each array."""
    return [float(np.abs(parameter).sum(dtype=float)) for parameter in parameters]


@contextlib.contextmanager
def opened_files() -> Iterator[list[Path]]:
    """Yield a list that, after the block, holds the user's files that Python read inside it."""
    _install_audit_hook()
    opened: list[Path] = []
    _watchers.append(opened)
    try:
        yield opened
    finally:
        _watchers.pop()
    opened[:] = filter(_is_users_file, dict.fromkeys(opened))


@cache
def _install_audit_hook() -> None:
    """Make Python report each file that is opened for reading to the lists in ``_watchers``."""

    def hook(event: str, args: tuple[Any, ...]) -> None:
        """Note the path of an audit event that opens a file by name for reading."""
        reads = _watchers and event == "open" and not args[2] & (os.O_WRONLY | os.O_RDWR)
        if reads and not isinstance(args[0], int):
            for opened in _watchers:
                opened.append(Path(os.path.abspath(os.fsdecode(args[0]))))  # noqa: PTH100

    sys.addaudithook(hook)


def _is_users_file(path: Path) -> bool:
    """Return whether a path is a user's data file, and not code, a cache or a system file."""
    libraries = (*site.getsitepackages(), site.getusersitepackages(), Path(os.__file__).parent)
    others = (*_SYSTEM, *libraries, *cache_variables().values(), Path(__file__).parents[1])
    python = any(part.endswith(_PYTHON_SUFFIXES) for part in path.parts)
    return path.is_file() and not python and not any(path.is_relative_to(str(o)) for o in others)
