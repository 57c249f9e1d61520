"""A sweep's MLflow experiment, and writing to it through MLflow's client."""

import contextlib
import re
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from fedsweep.signals import wait_until
from fedsweep.tracking.entry import MlflowRun, mlflow_key

if TYPE_CHECKING:
    from mlflow import MlflowClient

KIND = {"mlflow.experimentKind": "custom_model_development"}
_PAGE, _THREADS = 1000, 8
_PATIENCE_SECONDS = 600
"""How long a server may keep refusing one call as too many."""
_TOO_MANY = re.compile("too many 429|error code 429|REQUEST_LIMIT_EXCEEDED")


class Logged(NamedTuple):
    """A run that is in MLflow, with those of its tags that are fedsweep's."""

    mlflow_id: str
    status: str
    tags: Mapping[str, str]


class Experiment(ABC):
    """It is created, or restored, when it is opened."""

    id: str

    @abstractmethod
    def runs(self, marked: str | None = None) -> list[Logged]:
        """The undeleted runs, the latest first; or only those whose tag ``marked`` is true."""

    @abstractmethod
    def add(self, entries: Sequence[MlflowRun]) -> None:
        """A run is closed last, so one that is still open was interrupted."""

    @abstractmethod
    def add_files(self, entry: MlflowRun, folder: Path, names: Sequence[str]) -> None:
        """Add a run that has these files of a folder as its artifacts."""

    @abstractmethod
    def delete(self, mlflow_id: str) -> None: ...

    @abstractmethod
    def tag(self, key: str) -> str | None: ...

    @abstractmethod
    def set_tag(self, key: str, value: str) -> None: ...


def start_and_end(entry: MlflowRun) -> tuple[int, int]:
    """MLflow shows the time between them, in milliseconds, so that is set to the run's cost."""
    end = round(1000 * time.time())
    return end - round(1000 * (entry.seconds or 0)), end


class ClientExperiment(Experiment):
    """Without ``artifacts`` the store is a server, which takes several calls at once.

    ``may_write_to`` says whether a run's artifacts may go where the store wants them.
    """

    def __init__(
        self,
        client: "MlflowClient",
        name: str,
        artifacts: str | None,
        may_write_to: Callable[[str, str], bool],
    ) -> None:
        self.client: Any = _Patient(client)
        self.threads, self.may_write_to = 1 if artifacts else _THREADS, may_write_to
        find = partial(self.client.get_experiment_by_name, name)
        if (found := find()) is None:
            with _unless_overtaken(find):
                self.client.create_experiment(name, artifacts, KIND)
            found = find()
        self.id = str(found.experiment_id)
        if found.lifecycle_stage == "deleted":
            with _unless_overtaken(lambda: find().lifecycle_stage == "active"):
                self.client.restore_experiment(self.id)

    def runs(self, marked: str | None = None) -> list[Logged]:
        def pages() -> Iterator[Any]:
            condition = f"tags.`{marked}` = 'true'" if marked else ""
            search = partial(self.client.search_runs, [self.id], condition, max_results=_PAGE)
            yield (page := search())
            while page.token:
                yield (page := search(page_token=page.token))

        return [Logged(r.info.run_id, r.info.status, r.data.tags) for page in pages() for r in page]

    def add(self, entries: Sequence[MlflowRun]) -> None:
        self._each(self._add, entries)

    def add_files(self, entry: MlflowRun, folder: Path, names: Sequence[str]) -> None:
        def upload(run: Any) -> None:
            if not self.may_write_to(run.artifact_uri, run.run_id):
                raise PermissionError(f"it wants the report written to {run.artifact_uri!r}")
            log = partial(self.client.log_artifact, run.run_id)
            self._each(lambda name: log(str(folder / name), name.rpartition("/")[0] or None), names)

        self._add(entry, upload)

    def _add(self, entry: MlflowRun, fill: Callable[[Any], None] = lambda run: None) -> None:
        from mlflow.entities import Metric, Param

        start, end = start_and_end(entry)
        run = self.client.create_run(self.id, start, dict(entry.tags), entry.name[:250]).info
        # Another writer takes an open run for an interrupted one, and replaces it.
        with _unless_overtaken(lambda: self._is_deleted(run.run_id)):
            self.client.log_batch(
                run.run_id,
                metrics=[Metric(mlflow_key(key), y, start, x) for key, y, x in entry.metrics],
                params=[Param(mlflow_key(key), value) for key, value in entry.params.items()],
            )
            fill(run)
            self.client.set_terminated(run.run_id, entry.status, end)

    def _is_deleted(self, mlflow_id: str) -> bool:
        return bool(self.client.get_run(mlflow_id).info.lifecycle_stage == "deleted")

    def _each(self, work: Callable[[Any], None], items: Sequence[Any]) -> None:
        pool = ThreadPoolExecutor(self.threads)
        try:
            for future in [pool.submit(work, item) for item in items]:
                wait_until(future.done)
                future.result()
        finally:
            self.client.stopped = True
            pool.shutdown(cancel_futures=True)
            self.client.stopped = False

    def delete(self, mlflow_id: str) -> None:
        self.client.delete_run(mlflow_id)

    def tag(self, key: str) -> str | None:
        return dict(self.client.get_experiment(self.id).tags).get(key)

    def set_tag(self, key: str, value: str) -> None:
        with _unless_overtaken(lambda: self.tag(key)):
            self.client.set_experiment_tag(self.id, key, value)


@contextlib.contextmanager
def _unless_overtaken(overtaken: Callable[[], object]) -> Iterator[None]:
    """Sweeps of one name share an experiment, and MLflow fails the later of two writes that race.

    That failure is no error if ``overtaken`` then finds that the other sweep has done the work.
    """
    from mlflow import MlflowException

    try:
        yield
    except MlflowException:
        if not overtaken():
            raise


class _Patient:
    """A client whose calls outlast a server's rate limit, unless they are ``stopped``.

    MLflow's client waits as ``Retry-After`` says, but only a few times, and its error lacks that
    header. So the pause before a further try is at least as long as those waits took.
    """

    def __init__(self, client: "MlflowClient") -> None:
        self._client, self.stopped = client, False

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return partial(self._call, getattr(self._client, name))

    def _call(self, method: Callable[..., Any], *args: Any, **options: Any) -> Any:
        deadline, pause = time.monotonic() + _PATIENCE_SECONDS, 0.5
        while True:
            began = time.monotonic()
            try:
                return method(*args, **options)
            except Exception as error:
                if not _TOO_MANY.search(str(error)) or time.monotonic() > deadline:
                    raise
                pause = max(min(2 * pause, 60), time.monotonic() - began)
                self._sleep(pause)
                if self.stopped:
                    raise

    def _sleep(self, seconds: float) -> None:
        until = time.monotonic() + seconds
        wait_until(lambda: self.stopped or time.monotonic() >= until)
