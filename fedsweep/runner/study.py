"""What a kind of study gives the runner, which shards its runs and schedules them on Ray.

A kind is registered in ``fedsweep/kinds.py``. Importing one should load neither PyTorch, MLflow nor
seaborn.
"""

import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

import polars as pl
from pydantic import AfterValidator, BeforeValidator, Field

from fedsweep.errors import InputError
from fedsweep.tracking.address import checked_address
from fedsweep.yamlfile import Name, Section

MAX_RUNS = 200_000


def _count_or_list(seeds: Any) -> Any:
    seeds = int(seeds) if isinstance(seeds, str) and seeds.isdecimal() else seeds
    if type(seeds) is not int:
        return seeds
    if not 1 <= seeds <= MAX_RUNS:
        raise InputError(f"a count of seeds is from 1 to the limit of {MAX_RUNS:,}, not {seeds}")
    return list(range(seeds))


Seeds = Annotated[
    list[Annotated[int, Field(ge=0, lt=2**63)]],
    BeforeValidator(_count_or_list),
    Field(min_length=1),
]


def check_axes(axes: dict[str, list[Any]]) -> None:
    """Refuse a grid that is too large, or that lists a value twice under one of these keys."""
    if (runs := math.prod(map(len, axes.values()))) > MAX_RUNS:
        raise InputError(f"the grid has {runs:,} runs; the limit is {MAX_RUNS:,}")
    for key, values in axes.items():
        for value in (value for value, count in Counter(values).items() if count > 1):
            hint = "; give each a label of its own" if key == "strategies" else ""
            raise InputError(f"{key} lists {value!r} twice{hint}")


class Resources(Section):
    """Where and how shards run. None of it changes a run's id."""

    gpus_per_task: float | None = Field(default=None, ge=0, le=1)
    accelerator: str | None = Field(default=None, pattern=r"^[\w.-]+$")
    cpus_per_task: float = Field(default=1, gt=0)
    runs_per_shard: int | None = Field(default=None, ge=1, le=4096)
    retries: int = Field(default=3, ge=0, le=100)
    timeout_s: float = Field(default=7200, gt=0)
    checkpoint_s: float = Field(default=180, ge=0)
    backend: Literal["auto", "kernels", "plain"] = "auto"


class Tracking(Section):
    uri: Annotated[str, AfterValidator(checked_address)] | None = None


class SweepConfig(Section):
    """The keys that every kind of sweep has. Its dump must parse again, for ``rerun``."""

    name: Name
    resources: Resources = Resources()
    tracking: Tracking = Tracking()


@dataclass(frozen=True, slots=True)
class Run:
    """One planned run.

    ``axes`` is its row of the plan and ``spec`` what its executor needs. A shard holds runs of one
    ``group``, and keeps those of one ``trial`` together, since they share work. ``steps`` is how
    often it must be advanced. ``run_id`` is empty until the data has been read. ``stored`` is
    about how many values its result holds. With ``pickles_code``, advancing it from a checkpoint
    can run whatever that holds.
    """

    axes: dict[str, Any]
    spec: Any
    group: Hashable
    trial: Hashable
    steps: int = 1
    run_id: str = ""
    stored: int = 1
    pickles_code: bool = False


class Executor(ABC):
    """Computes one shard's runs in a Ray worker, a step at a time."""

    notes: tuple[str, ...] = ()
    """How the runs are computed. The user is told once."""

    @abstractmethod
    def __init__(self, specs: list[Any], data: Any, gpu_fraction: float) -> None:
        """An ``InputError`` from here stops the sweep, since no shard could do better."""

    @abstractmethod
    def start(self, spec: Any) -> Any:
        """A run's state before its first step."""

    @abstractmethod
    def advance(self, states: list[Any]) -> list[Any]:
        """The states one step on. It must leave those it is given unchanged, even if it raises."""

    @abstractmethod
    def remaining(self, state: Any) -> int:
        """How many steps are left; 0 once the run has finished."""

    @abstractmethod
    def results(self, states: list[Any]) -> pl.DataFrame:
        """A row per finished run, with ``run_id``, ``status``, ``settings`` and ``provenance``."""

    def stacks_trials(self) -> bool:
        """Whether to advance the whole shard in one call, rather than a trial at a time."""
        return False

    def recover(self, error: Exception) -> bool:
        """Make room after an error. True if the same step is worth another try."""
        return False

    def needs_new_process(self, error: Exception) -> bool:
        """Whether an error has left this process unusable, as a CUDA error does."""
        return False

    @abstractmethod
    def dump(self, states: dict[str, Any]) -> bytes:
        """A checkpoint of states by run id."""

    @abstractmethod
    def load(self, checkpoint: bytes) -> dict[str, Any]:
        """The checkpoint may be a stranger's, so this must run no code from it."""


class Study(ABC):
    """A parsed config. ``folder`` is where its relative paths start."""

    kind: ClassVar[str]
    config_type: ClassVar[type[SweepConfig]]
    uses_gpu: ClassVar[bool] = False

    def __init__(self, config: Any, folder: Path) -> None:
        self.config, self.folder = config, folder

    @property
    @abstractmethod
    def plan_schema(self) -> dict[str, Any]:
        """The columns of the plan, which each run's ``axes`` fill."""

    @abstractmethod
    def grid(self) -> list[Run]:
        """Every run, without ids. Needs no data."""

    @abstractmethod
    def identified(self) -> list[Run]:
        """Every run with its id. Reads the user's data, and raises ``InputError`` if it is bad."""

    @abstractmethod
    def data_for(self, group: Any) -> Any:
        """What a group's executors need from the driver. Ray sends one object once per node."""

    @classmethod
    @abstractmethod
    def executor(cls) -> type[Executor]:
        """Called in the worker, so heavy imports belong inside."""

    @abstractmethod
    def datasets(self) -> dict[str, dict[str, Any]]:
        """What was read of each dataset, for ``check`` to show."""

    @abstractmethod
    def shrunk(self, run: Run, fraction: float, steps: int) -> tuple[Run, float]:
        """A run cut to at most ``steps``, each about that fraction of the work; and how much."""

    def reading_changes(self, dataset: str, format: int) -> list[str]:
        """Why a dataset's file may read otherwise than it did for runs stored in this format."""
        return []

    def remarks(self) -> dict[str, Any]:
        """By dataset, the ``notes`` and ``warnings`` of reading it that a statement repeats."""
        return {}

    def cost_key(self, run: Run) -> Hashable:
        """Equal for runs that are timed together."""
        return run.group

    def executor_options(self) -> dict[str, Any]:
        """Further keyword arguments for the executor."""
        return {}

    def work(self, runs: list[Run]) -> dict[str, int]:
        """Amounts of work, by name, for ``plan`` to print."""
        return {}

    def cautions(self, runs: list[Run]) -> list[str]:
        """What the results will not be able to show, for ``plan`` and ``check`` to say."""
        return []

    def check(self, runs: list[Run]) -> None:  # noqa: B027
        """Slow checks, made before Ray starts and only when these runs have yet to be done."""

    def paths(self) -> list[str]:
        """The files and folders of data that the config names, as it spells them."""
        return [dataset.path for dataset in self.config.datasets.values() if dataset.path]

    def code_files(self) -> dict[Path, Path]:
        """The user's modules and packages, by the place where the config looks for each."""
        return {}

    def modules(self) -> list[Path]:
        """The user's Python files and packages that workers must be able to import."""
        return []
