"""The interface to a sweep's MLflow experiment, and its implementation on MLflow's client."""

import contextlib
import re
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from fedsweep.signals import wait_until
from fedsweep.tracking.entry import LONGEST_NAME, MlflowRun, mlflow_key

if TYPE_CHECKING:
    from mlflow import MlflowClient

EXPERIMENT_TAGS = {"mlflow.experimentKind": "custom_model_development"}
_PAGE = 1000
"""The number of runs that one call to MLflow's search asks for."""
_SERVER_THREADS = 8
_PATIENCE_SECONDS = 600
"""How long one call is retried while a server refuses it as one request too many."""
_RATE_LIMIT_ERROR = re.compile("too many 429|error code 429|REQUEST_LIMIT_EXCEEDED")


class LoggedRun(NamedTuple):
    """A run that is already in MLflow. Its ``tags`` include at least those that fedsweep set."""

    mlflow_id: str
    status: str
    tags: Mapping[str, str]


class Experiment(ABC):
    """An MLflow experiment. Opening one creates it if it is missing, or restores it if deleted."""

    id: str

    @abstractmethod
    def runs(self, marked: str | None = None) -> list[LoggedRun]:
        """Return the MLflow id, status and tags of this experiment's undeleted runs, latest first.

        If ``marked`` is given, it is a tag's name, and only runs with that tag set to "true" are
        returned.
        """

    @abstractmethod
    def add(self, entries: Sequence[MlflowRun]) -> list[str]:
        """Create a run in this MLflow experiment for each entry, and return their MLflow ids.

        Ending a run is the last step, so a run that is later found with the status "RUNNING" was
        interrupted while it was training or being logged.
        """

    @abstractmethod
    def update(self, entries: Mapping[str, MlflowRun]) -> None:
        """Add metrics and files to open runs, which are keyed by MLflow id, and set their tags.

        A run ends unless its entry's status is "RUNNING".
        """

    @abstractmethod
    def tags_of(self, mlflow_id: str) -> dict[str, str]:
        """Return all the tags of the run that has this MLflow id, its description among them."""

    @abstractmethod
    def delete(self, mlflow_id: str) -> None:
        """Mark the run that has this MLflow id as deleted."""

    @abstractmethod
    def tag(self, key: str) -> str | None:
        """Return the value of one of the experiment's tags, or None if it is not set."""

    @abstractmethod
    def set_tag(self, key: str, value: str) -> None:
        """Set one of the experiment's tags."""


def start_and_end(entry: MlflowRun) -> tuple[int, int]:
    """Return the start and end times to log for a run, in milliseconds since the epoch.

    The run ends now, and starts so that the duration MLflow shows is the time it took to compute.
    """
    end = round(1000 * time.time())
    return end - round(1000 * (entry.seconds or 0)), end


class ClientExperiment(Experiment):
    """An experiment that is read and written through MLflow's client, in any kind of store.

    Args:
        client: A client for the store.
        name: The experiment's name.
        artifacts: The address for a new experiment's artifacts. None means that the store is a
            server, which chooses that place itself and takes several calls at once.
        may_write_to: Takes the address at which the store wants a run's artifacts, and the run's
            MLflow id. Returns whether files may be written there.
    """

    def __init__(
        self,
        client: "MlflowClient",
        name: str,
        artifacts: str | None,
        may_write_to: Callable[[str, str], bool],
    ) -> None:
        """Open the MLflow experiment ``name`` through ``client``, and create it if it is missing.

        ``artifacts`` is the address for a new experiment's files, or None to let a server choose.
        ``may_write_to`` takes a run's artifact address and MLflow id, and returns whether files may
        be written there.
        """
        self.client: Any = _RetryingClient(client)
        self.threads = 1 if artifacts else _SERVER_THREADS
        self.may_write_to = may_write_to
        find = partial(self.client.get_experiment_by_name, name)
        experiment = find()
        if experiment is None:
            with _tolerating_lost_race(find):
                self.client.create_experiment(name, artifacts, EXPERIMENT_TAGS)
            experiment = find()
        self.id = str(experiment.experiment_id)
        if experiment.lifecycle_stage == "deleted":
            with _tolerating_lost_race(lambda: find().lifecycle_stage == "active"):
                self.client.restore_experiment(self.id)

    def runs(self, marked: str | None = None) -> list[LoggedRun]:
        """Return the MLflow id, status and tags of this experiment's undeleted runs, latest first.

        If ``marked`` is given, it is a tag's name, and only runs with that tag set to "true" are
        returned.
        """
        return [
            LoggedRun(run.info.run_id, run.info.status, run.data.tags)
            for run in self._search(f"tags.`{marked}` = 'true'" if marked else "")
        ]

    def _search(self, condition: str) -> Iterator[Any]:
        """Yield the runs that meet a condition in MLflow's search syntax, from every page."""
        search = partial(self.client.search_runs, [self.id], condition, max_results=_PAGE)
        page = search()
        yield from page
        while page.token:
            page = search(page_token=page.token)
            yield from page

    def add(self, entries: Sequence[MlflowRun]) -> list[str]:
        """Create a run in this MLflow experiment for each entry, and return their MLflow ids.

        If MLflow is reached through a server, several runs are logged at once, on threads.
        """
        return self._call_in_threads(self._log_run, entries)

    def update(self, entries: Mapping[str, MlflowRun]) -> None:
        """Add metrics and files to open runs, which are keyed by MLflow id, and set their tags."""
        from mlflow.entities import RunTag

        def update_run(mlflow_id: str) -> None:
            """Log one entry to its open run."""
            entry = entries[mlflow_id]
            tags = [RunTag(key, value) for key, value in entry.tags.items()]
            _, now = start_and_end(entry)
            self.client.log_batch(mlflow_id, metrics=_as_metrics(entry, now), tags=tags)
            if entry.files:
                self._upload(entry, self.client.get_run(mlflow_id).info)
            if entry.status != "RUNNING":
                self.client.set_terminated(mlflow_id, entry.status, now)

        self._call_in_threads(update_run, list(entries))

    def _upload(self, entry: MlflowRun, run: Any) -> None:
        """Upload an entry's files as the artifacts of its run, which is MLflow's ``RunInfo``.

        A ``PermissionError`` is raised if this object's ``may_write_to`` check rejects the run's
        ``artifact_uri``, the place where the files would go.
        """
        if not self.may_write_to(run.artifact_uri, run.run_id):
            raise PermissionError(f"it wants the {entry.name} written to {run.artifact_uri!r}")

        def upload_file(name: str) -> None:
            """Upload one file into the subfolder that its name has."""
            subfolder = name.rpartition("/")[0] or None
            self.client.log_artifact(run.run_id, str(entry.files[name]), subfolder)

        self._call_in_threads(upload_file, list(entry.files))

    def _log_run(self, entry: MlflowRun) -> str:
        """Create an MLflow run with all that ``entry`` has, and return its MLflow id."""
        from mlflow.entities import Param

        start, end = start_and_end(entry)
        name = entry.name[:LONGEST_NAME]
        run = self.client.create_run(self.id, start, dict(entry.tags), name).info
        # Another writer takes an open run for an interrupted one, and replaces it.
        with _tolerating_lost_race(lambda: self._is_deleted(run.run_id)):
            params = [Param(mlflow_key(key), value) for key, value in entry.params.items()]
            self.client.log_batch(run.run_id, metrics=_as_metrics(entry, end), params=params)
            if entry.files:
                self._upload(entry, run)
            if entry.status != "RUNNING":
                self.client.set_terminated(run.run_id, entry.status, end)
        return str(run.run_id)

    def _is_deleted(self, mlflow_id: str) -> bool:
        """Return whether the run that has this MLflow id is marked as deleted."""
        return bool(self.client.get_run(mlflow_id).info.lifecycle_stage == "deleted")

    def _call_in_threads(self, function: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
        """Return a function's result for each item. An error or Ctrl-C cancels the rest."""
        pool = ThreadPoolExecutor(self.threads)
        try:
            futures = [pool.submit(function, item) for item in items]
            for future in futures:
                wait_until(future.done)
                future.result()
            return [future.result() for future in futures]
        finally:
            # Threads that are waiting out a rate limit must give up, or the shutdown would hang.
            self.client.stopped = True
            pool.shutdown(cancel_futures=True)
            self.client.stopped = False

    def tags_of(self, mlflow_id: str) -> dict[str, str]:
        """Return all the tags of the run that has this MLflow id, its description among them."""
        return dict(self.client.get_run(mlflow_id).data.tags)

    def delete(self, mlflow_id: str) -> None:
        """Mark the run that has this MLflow id as deleted."""
        self.client.delete_run(mlflow_id)

    def tag(self, key: str) -> str | None:
        """Return the value of one of the experiment's tags, or None if it is not set."""
        return dict(self.client.get_experiment(self.id).tags).get(key)

    def set_tag(self, key: str, value: str) -> None:
        """Set a tag on this MLflow experiment.

        MLflow's error is ignored if the tag then has a value anyway, as when another process set it
        at the same moment.
        """
        with _tolerating_lost_race(lambda: self.tag(key)):
            self.client.set_experiment_tag(self.id, key, value)


def _as_metrics(entry: MlflowRun, timestamp: int) -> list[Any]:
    """Return an entry's points as MLflow's ``Metric`` objects, with a time in milliseconds."""
    from mlflow.entities import Metric

    return [Metric(mlflow_key(key), value, timestamp, step) for key, value, step in entry.metrics]


@contextlib.contextmanager
def _tolerating_lost_race(done_by_another: Callable[[], object]) -> Iterator[None]:
    """Suppress an MLflow error from the block if ``done_by_another`` then returns a true value.

    Sweeps of one name share an experiment, and MLflow fails the later of two writes that race.
    That failure does no harm if the other sweep has done the work.
    """
    from mlflow import MlflowException

    try:
        yield
    except MlflowException:
        if not done_by_another():
            raise


class _RetryingClient:
    """A wrapper for MLflow's client that retries a call which a server's rate limit refused.

    Setting ``stopped`` makes the calls that are waiting to retry raise their error at once.
    """

    def __init__(self, client: "MlflowClient") -> None:
        """Wrap an MLflow client, so that calls which a server's rate limit refuses are retried."""
        self._client = client
        self.stopped = False

    def __getattr__(self, name: str) -> Callable[..., Any]:
        """Return the wrapped client's method of this name, with retries added."""
        return partial(self._call_with_retries, getattr(self._client, name))

    def _call_with_retries(self, method: Callable[..., Any], *args: Any, **options: Any) -> Any:
        """Return a method's result, trying again after growing pauses while it is rate-limited."""
        deadline = time.monotonic() + _PATIENCE_SECONDS
        pause = 0.5
        while True:
            began = time.monotonic()
            try:
                return method(*args, **options)
            except Exception as error:
                if not _RATE_LIMIT_ERROR.search(str(error)) or time.monotonic() > deadline:
                    raise
                # MLflow's client waits as Retry-After says, but only a few times, and its error
                # lacks that header. So the pause is at least as long as those waits took.
                pause = max(min(2 * pause, 60), time.monotonic() - began)
                self._sleep_unless_stopped(pause)
                if self.stopped:
                    raise

    def _sleep_unless_stopped(self, seconds: float) -> None:
        """Sleep for ``seconds``, or wake early if another thread sets ``self.stopped`` to True."""
        until = time.monotonic() + seconds
        wait_until(lambda: self.stopped or time.monotonic() >= until)
