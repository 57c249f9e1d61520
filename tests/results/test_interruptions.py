"""Every output is whole or absent, wherever its writer stops."""

import contextlib
import itertools
import os
import shutil
import subprocess
from pathlib import Path

import pytest

import fedsweep
from fedsweep.api.reporting import refresh_report
from fedsweep.pages.page import Page
from fedsweep.results.outputs import write_outputs
from fedsweep.results.record import Record
from fedsweep.results.saved_report import last_report
from fedsweep.sweep.report import sections
from fedsweep.tracking.logger import BackgroundLogger
from fedsweep.tracking.store import Store
from tests.support import FEDSWEEP, FRESH_DRIVER, contents, mlflow_runs, store, write_config

RUNS = [{"values": [[0.3, 0.1], [0.0, 0.1]]}]


def stops(monkeypatch, error, write):
    """Call ``write`` again and again, with an error at one later write or rename each time."""

    def stopping(real):
        def call(*args, **options):
            if next(count) == at:
                raise error
            return real(*args, **options)

        return call

    for at in itertools.count():
        count = itertools.count()
        with monkeypatch.context() as patch, contextlib.suppress(type(error)):
            for name in ("fsync", "replace"):
                patch.setattr(os, name, stopping(getattr(os, name)))
            write()
        if next(count) <= at:
            assert at > 3
            return
        yield


def visible(folder):
    files = contents(folder).items()
    return {path.relative_to(folder): content for path, content in files if path.name[0] != "."}


@pytest.mark.slow
@pytest.mark.parametrize("error", [KeyboardInterrupt(), OSError(28, "No space left on device")])
def test_a_report_is_the_old_one_or_the_new_one(tmp_path, monkeypatch, error):
    monkeypatch.setattr(Page, "figure", lambda *_, **__: None)  # Drawing them would take minutes.
    monkeypatch.setattr(sections, "SECTIONS", sections.SECTIONS[:1])
    record, folder = Record.open(store(tmp_path, RUNS)), tmp_path / "report"
    fedsweep.report(tmp_path, weights="uniform")
    (folder / "tables" / "mine.txt").write_text("mine")
    other = visible(folder)
    refresh_report(record)
    usual = visible(folder)
    for _ in stops(monkeypatch, error, lambda: fedsweep.report(tmp_path, weights="uniform")):
        assert visible(folder) in (usual, other) and not list(folder.glob(".*.staged"))
        refresh_report(record)  # As `run` does, which must not take the other for its own.
        assert visible(folder) == usual != other


def test_a_statement_holds_or_is_absent(tmp_path, monkeypatch):
    store(tmp_path, RUNS)
    for _ in stops(monkeypatch, KeyboardInterrupt(), lambda: fedsweep.payout(tmp_path, 100)):
        assert not contents(tmp_path / "payouts")
    assert fedsweep.verify(tmp_path)["holds"]


def test_a_killed_writer_leaves_no_page_beside_other_tables(tmp_path, monkeypatch):
    """A copy of the folder at each rename is what a kill there would leave."""
    old, new = (
        {"t/a.csv": text, f"t/{text.decode()}.csv": text, "index.html": text}
        for text in (b"old", b"new")
    )
    write_outputs(folder := tmp_path / "report", old)
    replace, left = os.replace, []

    def copying(*args):
        left.append(shutil.copytree(folder, tmp_path / str(len(left))))
        replace(*args)

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", copying)
        write_outputs(folder, new)
    assert len(left) > 5
    for copy in left:
        found = {str(p): c for p, c in visible(copy).items() if not str(p).startswith(".")}
        assert found in (old, new) or "index.html" not in found
        write_outputs(copy, new)
        assert all((copy / name).read_bytes() == content for name, content in new.items())


def test_a_report_without_its_page_is_not_current(tmp_path):
    fedsweep.report(store(tmp_path, RUNS))
    Path(tmp_path, "report", "index.html").unlink()
    assert last_report(Record.open(tmp_path)) is None


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_a_logger_that_dies_is_not_taken_to_have_finished(tmp_path):
    def leave(count):
        raise SystemExit

    record = Record.open(store(tmp_path, RUNS))
    logger = BackgroundLogger(Store(record), leave)
    logger.add(record.scan().runs)
    logger.finish()
    assert logger.error is not None


@pytest.mark.slow
@pytest.mark.parametrize(
    "shell",
    ['"$@" 2>&1 | head -1; exit ${PIPESTATUS[0]}', '"$@" >&-', 'PYTHONIOENCODING=cp1252 "$@"'],
)
def test_a_sweep_ends_whole_whatever_becomes_of_its_output(tmp_path, shell):
    command = [*(FEDSWEEP if "head" in shell else FRESH_DRIVER), "run", write_config(tmp_path)]
    result = subprocess.run(
        ["bash", "-c", shell, "bash", *command], cwd=tmp_path, capture_output=True
    )
    assert result.returncode == 0, result.stderr
    assert len(mlflow_runs(tmp_path / "sweeps" / "sweep")) == 4
    assert (b"\\u03b1 = 1" in result.stdout) == ("cp1252" in shell)
