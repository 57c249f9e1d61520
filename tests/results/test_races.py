"""Readers beside a live writer, and beside each other."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import fedsweep
from fedsweep.flower.recording import Recording
from fedsweep.results.federations import read_runs
from fedsweep.results.files import write_atomically
from fedsweep.results.record import Record
from tests.support import additive, cli, store

pytestmark = pytest.mark.slow

(GAME,) = additive([[0.3, 0.1]])


@pytest.fixture
def recording(tmp_path):
    settings = {"strategy": {"name": "FedAvg"}, "valuation": {"rule": "own"}}
    recording = Recording(tmp_path, {}, settings)
    recording.enrol({"a": 1, "b": 1})
    recording.add(GAME)
    return recording


def test_a_round_recorded_between_scan_and_read(recording, tmp_path):
    record = Record.open(tmp_path)
    scan = record.scan()
    recording.add(GAME)
    assert [run.rounds for run in read_runs(record, scan.runs)] == [1]


def test_a_round_recorded_while_the_files_are_listed(recording, tmp_path, monkeypatch):
    runs_in = Record._runs_in

    def overtaken(self, *args):
        if len(recording.games) == 1:
            recording.add(GAME)
        return runs_in(self, *args)

    monkeypatch.setattr(Record, "_runs_in", overtaken)
    assert fedsweep.export(tmp_path, "runs")["status", "rounds"].rows() == [("done", 2)]


def test_payouts_during_a_recording(recording, tmp_path):
    with ThreadPoolExecutor() as pool:
        writer = pool.submit(lambda: [recording.add(GAME) for _ in range(150)])
        while True:
            statement = fedsweep.payout(tmp_path, 100)
            assert [client["amount"] for client in statement["clients"]] == [75, 25]
            if writer.done():
                break
    assert len(writer.result()) == 150


def test_of_several_writers_one_wins(tmp_path):
    versions = [bytes([n]) * 100_000 for n in range(4)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write_atomically, [tmp_path / "file"] * 100, versions * 25))
    assert [path.read_bytes() in versions for path in tmp_path.iterdir()] == [True]


def test_reports_at_once(tmp_path):
    store(tmp_path, [{"values": [[0.3, 0.1]], "seed": seed} for seed in range(2)])
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda _: cli("report", tmp_path), range(3)))
    assert [(result.returncode, result.stderr) for result in results] == [(0, "")] * 3
    assert Path(tmp_path, "report", "tables", "contributions.csv").exists()
