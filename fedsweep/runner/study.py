"""The interface that a kind of study implements, and the config keys that all kinds share.

A ``Study`` lists its runs and an ``Executor`` computes them. The runner divides the runs into
shards and schedules those on Ray. A kind is registered in ``fedsweep/kinds.py``, and importing one
should load neither PyTorch, MLflow nor seaborn.
"""

import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

import polars as pl
from pydantic import AfterValidator, BeforeValidator, Field

from fedsweep.errors import InputError
from fedsweep.tracking.address import checked_address
from fedsweep.yamlfile import Name, Section

MAX_RUNS = 200_000


def _expand_seed_count(seeds: Any) -> Any:
    """Turn a count of seeds, such as 3, into the list [0, 1, 2]. Return anything else as it is."""
    if isinstance(seeds, str) and seeds.isdecimal():
        seeds = int(seeds)
    if type(seeds) is not int:
        return seeds
    if not 1 <= seeds <= MAX_RUNS:
        raise InputError(f"a count of seeds is from 1 to the limit of {MAX_RUNS:,}, not {seeds}")
    return list(range(seeds))


Seeds = Annotated[
    list[Annotated[int, Field(ge=0, lt=2**63)]],
    BeforeValidator(_expand_seed_count),
    Field(min_length=1),
]
"""A config's seeds, which the user gives as a list or as a count."""


def check_axes(axes: dict[str, list[Any]]) -> None:
    """Refuse a grid that has too many runs, or that lists a value twice.

    ``axes`` gives the values under each config key, and the grid is all their combinations.
    """
    runs = math.prod(map(len, axes.values()))
    if runs > MAX_RUNS:
        raise InputError(f"the grid has {runs:,} runs; the limit is {MAX_RUNS:,}")
    for key, values in axes.items():
        repeated = [value for value, count in Counter(values).items() if count > 1]
        if repeated:
            hint = "; give each a label of its own" if key == "strategies" else ""
            raise InputError(f"{key} lists {repeated[0]!r} twice{hint}")


class Resources(Section):
    """The config's section on where and how shards run. None of it changes a run's id."""

    gpus_per_task: float | None = Field(default=None, ge=0, le=1)
    """The part of a GPU for each shard. Default: 0.25 if there are GPUs, or else 0."""
    accelerator: str | None = Field(default=None, pattern=r"^[\w.-]+$")
    """Ray's name for the kind of card to use, such as V100. Default: any."""
    cpus_per_task: float = Field(default=1, gt=0)
    """The cores for each shard, which computes on one thread."""
    runs_per_shard: int | None = Field(default=None, ge=1, le=4096)
    """The runs in one Ray task. Default: up to 256 on GPUs and 128 on CPUs."""
    retries: int = Field(default=3, ge=0, le=100)
    """How often a shard resumes after its worker has died or hung."""
    timeout_s: float = Field(default=7200, gt=0)
    """The seconds without a finished round after which a shard counts as hung."""
    checkpoint_s: float = Field(default=180, ge=0)
    """The least number of seconds between two checkpoints of a shard."""
    backend: Literal["auto", "kernels", "plain"] = "auto"
    """Fused kernels where they are faster, wherever they apply, or nowhere."""


class Tracking(Section):
    """The config's section that names an MLflow store, in place of the folder's own mlflow.db."""

    uri: Annotated[str, AfterValidator(checked_address)] | None = None
    """An MLflow server or database. Default: SQLite in the sweep's folder."""


class SweepConfig(Section):
    """The base class for a study's config, with the keys that every kind of study has.

    A config's ``model_dump`` must be a valid config too, because ``fedsweep rerun`` parses it.
    """

    name: Name
    """The title of the report and the MLflow experiment. Default: the file's name."""
    resources: Resources = Resources()
    """What a shard asks of Ray."""
    tracking: Tracking = Tracking()
    """Where MLflow keeps the runs."""


@dataclass(frozen=True, slots=True)
class Run:
    """One planned run.

    Attributes:
        axes: Its row of the plan, by column.
        spec: The settings that its executor needs.
        group: A shard holds only runs that have the same group, and so the same data.
        trial: Runs that have the same trial share work, so they are kept in one shard if possible.
        steps: How many times it must be advanced, such as once per training round.
        run_id: A hash of its settings and data. It is empty until the data has been read.
        stored: Roughly how many values its result holds.
        most_in_shard: The most such runs that a shard may hold, if their memory sets a limit.
        pickles_code: Whether resuming it from a checkpoint can run code that the checkpoint holds.
    """

    axes: dict[str, Any]
    spec: Any
    group: Hashable
    trial: Hashable
    steps: int = 1
    run_id: str = ""
    stored: int = 1
    most_in_shard: int | None = None
    pickles_code: bool = False


class Executor(ABC):
    """Computes one shard's runs in a Ray worker, a step at a time."""

    notes: tuple[str, ...] = ()
    """Messages about how the runs are computed, each of which is shown to the user once."""

    @abstractmethod
    def __init__(self, specs: list[Any], data: Any, gpu_fraction: float) -> None:
        """Prepare to compute a batch of runs in a Ray worker.

        ``specs`` holds each run's settings, and ``data`` is their data from ``Study.data_for``.
        ``gpu_fraction`` is the part of a GPU that the task asked for, or 0. An ``InputError`` from
        here stops the whole sweep, since no other batch could do better.
        """

    @abstractmethod
    def start(self, spec: Any) -> Any:
        """Return the state, before its first step, of the run whose settings are ``spec``.

        A step is one unit of a run, such as a training round.
        """

    @abstractmethod
    def advance(self, states: list[Any]) -> Iterable[Any]:
        """Do one more step, such as a training round, of several runs, and return their new states.

        ``states`` has each run's state, from ``start`` or an earlier call, and the result is in the
        same order. The given states must never be changed, even on error, so that the step can be
        retried. If the result is lazy, a run's progress is shown without waiting for the others.
        """

    @abstractmethod
    def remaining(self, state: Any) -> int:
        """Return how many steps, such as training rounds, the run with this ``state`` has left.

        ``state`` comes from ``start`` or ``advance``. The result is 0 once the run has finished.
        """

    @abstractmethod
    def results(self, states: list[Any]) -> pl.DataFrame:
        """Return a frame of results to store, with a row for each finished run's final state.

        The columns include ``run_id``, ``status`` ("done" or "diverged"), ``settings`` (the run's
        settings as JSON) and ``provenance`` (JSON that names the device and software). Each kind of
        study adds its own scores.
        """

    def results_so_far(self, states: list[Any]) -> pl.DataFrame | None:
        """Return a frame like that of ``results`` for runs in any state, to show while they run.

        This base class returns None, and its runs then appear in MLflow only once they have ended.
        """
        return None

    def final_model(self, state: Any) -> bytes | None:
        """Return the file to save of a finished run's model. This base class has none."""
        return None

    def divide(self, runs: list[Run]) -> list[list[Run]]:
        """Divide runs that could advance together into groups that fit in memory.

        This base class keeps them in one group.
        """
        return [runs]

    def expected_memory(self, runs: list[Run]) -> int | None:
        """Return the most bytes that advancing these runs should take, or None if it is unknown."""
        return None

    def stacks_trials(self) -> bool:
        """Return whether ``advance`` should be given all of this worker's runs in a single call.

        If not, it is given one trial at a time. A trial is a set of runs that share work, such as
        those that differ only in strategy.
        """
        return False

    def recover(self, error: Exception) -> bool:
        """Clean up after ``error`` stopped a step of training, and return whether to retry it.

        A subclass may free memory here, for example. This base class does nothing and returns
        False.
        """
        return False

    def needs_new_process(self, error: Exception) -> bool:
        """Return whether an error has left this process unusable, as a CUDA error does."""
        return False

    @abstractmethod
    def dump(self, states: dict[str, Any]) -> bytes:
        """Serialise the runs' states, which are keyed by run id, and return the checkpoint."""

    @abstractmethod
    def load(self, checkpoint: bytes) -> dict[str, Any]:
        """Return the states, by run id, in a checkpoint that ``dump`` made.

        The checkpoint may come from a stranger, so this must run no code from it.
        """


class Study(ABC):
    """A parsed config, with the methods that list its runs and supply their data.

    Attributes:
        kind: The name under which the class is registered in ``fedsweep/kinds.py``.
        config_type: The model that the config is parsed into.
        uses_gpu: Whether the runs can use a GPU.
        config: The parsed config.
        folder: The folder that the config's relative paths start from.
    """

    kind: ClassVar[str]
    config_type: ClassVar[type[SweepConfig]]
    uses_gpu: ClassVar[bool] = False

    def __init__(self, config: Any, folder: Path) -> None:
        """Keep a parsed ``config``, and the ``folder`` that its relative paths start from."""
        self.config = config
        self.folder = folder

    @property
    @abstractmethod
    def plan_schema(self) -> dict[str, Any]:
        """The polars type of each setting's column in the table of planned runs, by column name.

        Each run's ``axes`` dict has a value for each of these columns.
        """

    @abstractmethod
    def grid(self) -> list[Run]:
        """Return a run for every combination of the config's settings, with its id left empty.

        An id includes a hash of the data, so ``identified`` supplies it.
        """

    @abstractmethod
    def identified(self) -> list[Run]:
        """Return every run that the config asks for, each with its ``run_id`` filled in.

        An id is a hash of the run's settings and data, so this reads the user's data. Bad data
        raises ``InputError``.
        """

    @abstractmethod
    def data_for(self, group: Any) -> Any:
        """Return the data to send to the worker that computes the runs of a ``group``.

        ``group`` is a run's ``Run.group``, a key that is equal for runs which use the same data. If
        the same object is returned each time, Ray sends it to each node only once.
        """

    @classmethod
    @abstractmethod
    def executor(cls) -> type[Executor]:
        """Return the class that computes this study's runs.

        This is called in the worker, so heavy imports belong inside it.
        """

    @abstractmethod
    def datasets(self) -> dict[str, dict[str, Any]]:
        """Return facts about each dataset, such as its size, for ``fedsweep check`` to show."""

    @abstractmethod
    def shrunk(self, run: Run, fraction: float, steps: int) -> tuple[Run, float]:
        """Return a cheaper copy of ``run``, which is timed to estimate how long the real one takes.

        The copy has at most ``steps`` steps, such as training rounds, and each does about
        ``fraction`` of the usual work. The result is a pair of the copy and the fraction that it
        really does, which may differ from the one asked for.
        """

    def reading_changes(self, dataset: str, format: int) -> list[str]:
        """Return notes on why a dataset's file may be read differently now than in the past.

        They are sentences that tell the user why stored results can no longer be reused.
        ``dataset`` is the dataset's name in the config, and ``format`` is the version number of the
        folder format in which those results were stored. This base class returns an empty list.
        """
        return []

    def remarks(self) -> dict[str, Any]:
        """Return the messages from reading each dataset, by its name, to store for payouts to show.

        Each dataset's dict has its ``notes`` and ``warnings``. This base class returns an empty
        dict.
        """
        return {}

    @property
    def saves_models(self) -> bool:
        """Whether each run's ``Executor.final_model`` is kept. In this base class it is not."""
        return False

    def worker_memory(self, runs: list[Run]) -> int:
        """Return the bytes that a CPU's worker needs for these runs, or 0 if that is unknown."""
        return 0

    def cost_key(self, run: Run) -> Hashable:
        """Return a key that is equal for runs which cost about the same, and are timed together."""
        return run.group

    def executor_options(self) -> dict[str, Any]:
        """Return further constructor keywords for the object that computes runs in a worker.

        This base class has none.
        """
        return {}

    def work(self, runs: list[Run]) -> dict[str, int]:
        """Return counts of the work in these runs, for ``fedsweep plan`` to print.

        The keys say what is counted, such as "rounds" or "trainings". This base class counts
        nothing.
        """
        return {}

    def cautions(self, runs: list[Run]) -> list[str]:
        """Return warnings for the user about questions that these planned runs cannot answer.

        ``fedsweep plan`` and ``fedsweep check`` print them before anything is trained. This base
        class returns an empty list.
        """
        return []

    def check(self, runs: list[Run]) -> None:  # noqa: B027
        """Raise ``InputError`` if any of these planned runs could not be computed.

        Subclasses put here the checks that are too slow to make while parsing the config. This is
        called before Ray starts, and only for runs that have yet to be computed. This base class
        checks nothing.
        """

    def paths(self) -> list[str]:
        """Return the files and folders of data that the config names, as it spells them."""
        return [dataset.path for dataset in self.config.datasets.values() if dataset.path]

    def code_files(self) -> dict[Path, Path]:
        """Return the paths of the user's own Python modules and packages that the config names.

        Each key is the path at which the config looks for one, and its value is the path at which
        it was found. This base class has none.
        """
        return {}

    def modules(self) -> list[Path]:
        """Return the user's Python files and packages that workers must be able to import."""
        return []
