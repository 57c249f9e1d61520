"""Several recordings in one folder, their clients' names, and whether they ended."""

import logging
import shutil

import numpy as np
import pytest

import fedsweep
from fedsweep import InputError
from fedsweep.flower import record
from tests.flower.test_wrapper import (
    SIZES,
    Grid,
    evaluate,
    evaluate_legacy,
    new,
    old,
    run,
    run_legacy,
    task_identity,  # noqa: F401
)
from tests.support import ROOT, cli_in_process, mlflow_runs, store


def by_name(folder, **options):
    paid = fedsweep.payout(folder, 1000, rounds=(1, 3), **options)
    return {client["name"]: client["share"] for client in paid["clients"]}


def ended(folder):
    return [each["ended"] for each in fedsweep.status(folder)["recordings"]]


@pytest.mark.slow
def test_replicates_are_pooled_by_name_in_whatever_order_clients_joined(tmp_path):
    late = {(1, "007"): "absent", (1, "<b>Oslo</b>"): "absent"}
    for folder, events in ("first", {}), ("second", late):
        run(record(new(), tmp_path / folder, evaluate), Grid(events=events))
    run(record(new(), tmp_path / "both", evaluate, append=True))
    with pytest.raises(InputError, match=r"append=True"):
        record(new(), tmp_path / "both", evaluate)
    run(record(new(), tmp_path / "both", evaluate, append=True), Grid(events=late))

    first, second, both = (by_name(tmp_path / name) for name in ("first", "second", "both"))
    assert list(first) != list(second)
    assert both == pytest.approx({name: (first[name] + second[name]) / 2 for name in SIZES})
    assert by_name(tmp_path / "both", replicate=1) == pytest.approx(second)
    assert fedsweep.verify(tmp_path / "both")["holds"]
    moved = sum(abs(first[name] - second[name]) for name in SIZES) / 2
    assert fedsweep.export(tmp_path / "both", "noise")["by_luck"].to_list() == pytest.approx(
        [moved]
    )
    assert (
        f"run again, moves {moved:.1%}"
        in fedsweep.report(tmp_path / "both", out=tmp_path)["summary"]
    )


def test_node_ids_are_named_afterwards(tmp_path):
    def recorded(start):
        grid = Grid({"a": 5, "b": 9})
        grid.names = {start: "a", start + 1: "b"}
        run(
            record(new(), tmp_path, evaluate, names=lambda m: m.metadata.src_node_id, append=True),
            grid,
        )

    recorded(11), recorded(21)
    with pytest.raises(InputError, match=r"names differ.*'11', '12'.*'21', '22'.*fedsweep rename"):
        fedsweep.payout(tmp_path, 100)
    before = by_name(tmp_path, replicate=0)
    assert "noise floor was not measured" in fedsweep.report(tmp_path)["summary"]
    fedsweep.sync(tmp_path)
    for names, cause in (
        ({13: "x"}, "unknown client '13'"),
        ({11: "12"}, "both"),
        ({11: ""}, "a name"),
    ):
        with pytest.raises(InputError, match=cause):
            fedsweep.rename(tmp_path, names)
    for _ in range(2):
        result = cli_in_process("rename", tmp_path, "11=Oslo", "12=Bergen", "21=Oslo", "22=Bergen")
        assert result.stdout == "The clients are now Oslo, Bergen.\n"
    recorded(11)
    assert by_name(tmp_path) == pytest.approx({"Oslo": before["11"], "Bergen": before["12"]})
    fedsweep.rename(tmp_path, {"Oslo": "Bergen", "Bergen": "Oslo"})
    assert by_name(tmp_path) == pytest.approx({"Bergen": before["11"], "Oslo": before["12"]})
    fedsweep.sync(tmp_path)
    logged = mlflow_runs(tmp_path, tmp_path.name)
    assert [r.data.metrics["share/Bergen"] for r in logged] == pytest.approx([before["11"]] * 3)
    (tmp_path / "names.json").write_text(
        (tmp_path / "names.json").read_text().replace("Oslo", "Rome")
    )
    with pytest.raises(InputError, match=r"names\.json is damaged"):
        fedsweep.payout(tmp_path, 100)


def test_it_shows_whether_a_federation_ended(tmp_path):
    class Breaks(Grid):
        def send_and_receive(self, messages, timeout=None):
            if self.round == 3:
                raise ConnectionError
            return super().send_and_receive(messages)

    with pytest.raises(ConnectionError):
        run(record(new(), tmp_path, evaluate), Breaks())
    assert ended(tmp_path) == [False] and fedsweep.status(tmp_path)["runs"]["done"] == 1
    assert "has not ended" in fedsweep.payout(tmp_path, 100)["warnings"][1]
    assert "2 rounds, not ended" in cli_in_process("status", tmp_path).stdout
    run(record(new(), tmp_path, evaluate, append=True))
    run_legacy(record(old(), tmp_path, evaluate_legacy, append=True))
    assert (
        ended(tmp_path)
        == fedsweep.export(tmp_path, "runs")["ended"].to_list()
        == [False, True, None]
    )
    paid = fedsweep.payout(tmp_path, 100, strategy="FedAvg")
    assert len(paid["runs"]) == 2 and "stops at round 2" in paid["warnings"][2]
    assert len(fedsweep.payout(tmp_path, 100, strategy="FedAvg", rounds=(3, 3))["runs"]) == 1
    assert fedsweep.verify(tmp_path)["holds"]


def test_a_relative_folder_is_logged_in_full(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    with caplog.at_level(logging.INFO, "flwr"):
        record(new(), "out", evaluate)
    assert f"recording in {tmp_path / 'out'}" in caplog.text


def test_what_cannot_be_added_to_or_renamed(tmp_path):
    store(tmp_path / "sweep", [{"values": [[0.1, 0.2]]}])
    with pytest.raises(InputError, match="a sweep's results"):
        record(new(), tmp_path / "sweep", evaluate, append=True)
    with pytest.raises(InputError, match="holds no recording"):
        fedsweep.rename(tmp_path / "sweep", {"0": "x"})
    run(record(new(), tmp_path / "real", evaluate))
    with pytest.raises(InputError, match="pay on 'accuracy'"):
        record(new(), tmp_path / "real", evaluate, accuracy_key="auc", append=True)


def test_a_released_recording_takes_names_and_replicates(tmp_path):
    folder = shutil.copytree(ROOT / "tests" / "results" / "cfb244e" / "recorded", tmp_path / "r")
    before = by_name(folder)
    fedsweep.rename(folder, {name: f"site {name}" for name in before})
    run(record(new(), folder, evaluate, append=True), Grid({f"site {name}": 9 for name in before}))
    assert (
        ended(folder) == [None, True]
        and len(fedsweep.payout(folder, 1, rounds=(1, 3))["runs"]) == 2
    )
    first = fedsweep.export(folder, "runs")["run_id"][0]
    assert np.allclose(list(by_name(folder, run=first).values()), list(before.values()))


class Reconnecting(Grid):
    """Node 101 comes back as node 200 in round 2, with more examples."""

    def get_node_ids(self):
        if self.round == 2 and 101 in self.names:
            self.names[200] = self.names.pop(101)
            self.sizes = self.sizes | {"b": 12}
        return super().get_node_ids()


@pytest.mark.parametrize(
    "options", [{}, {"valuation": "own"}, {"valuation": "own", "concept": "prenucleolus"}]
)
def test_a_node_that_reconnects_is_merged_as_if_it_had_kept_its_name(options, tmp_path):
    sizes, by_node = {"a": 5, "b": 9, "c": 7}, lambda reply: reply.metadata.src_node_id
    run(record(new(), tmp_path / "named", evaluate), Reconnecting(sizes))
    run(record(new(), tmp_path / "ids", evaluate, names=by_node), Reconnecting(sizes))
    with pytest.raises(InputError, match="cannot be merged, since both replied in round 2"):
        fedsweep.rename(tmp_path / "ids", {200: "100"})
    renamed = fedsweep.rename(tmp_path / "ids", {100: "a", 101: "b", 200: "b", 102: "c"})
    assert renamed == ["a", "b", "c"]
    merged, named = (fedsweep.payout(tmp_path / name, 100, **options) for name in ("ids", "named"))
    for name, size in {"a": 5, "b": 12, "c": 7}.items():
        assert merged["parties"][name]["size"] == size
        assert merged["parties"][name]["share"] == pytest.approx(named["parties"][name]["share"])
    assert fedsweep.verify(tmp_path / "ids")["holds"]
    assert fedsweep.export(tmp_path / "ids", "runs")["clients"].to_list() == [3]
    assert len(fedsweep.export(tmp_path / "ids", "shares")) == 3


def test_merged_nodes_that_later_reply_together_are_refused(tmp_path):
    def by_node(reply):
        return reply.metadata.src_node_id

    run(record(new(), tmp_path, evaluate, names=by_node), Reconnecting({"a": 5, "b": 9}))
    fedsweep.rename(tmp_path, {101: "b", 200: "b"})
    together = Grid({"a": 5, "b": 9})
    together.names = {101: "a", 200: "b"}
    run(record(new(), tmp_path, evaluate, names=by_node, append=True), together)
    with pytest.raises(InputError, match=r"share the name 'b'.*round 1"):
        fedsweep.payout(tmp_path, 100, replicate=1)
