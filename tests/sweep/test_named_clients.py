"""Reading real clients' files into one dataset."""

import numpy as np
import polars as pl
import pytest
from PIL import Image

import fedsweep
from fedsweep import InputError
from fedsweep.runner.configs import read_study
from fedsweep.tables.encoding import Column
from tests.support import TINY, mlflow_runs, partners

pytestmark = pytest.mark.shared_ray


def study(folder, clients=("a.csv", "b.csv", "c.csv"), more=None, **keys):
    clients = [str(folder / file) for file in clients] if isinstance(clients, tuple) else clients
    paths = {key: str(folder / keys[key]) for key in ("path", "test") if key in keys}
    dataset = {"clients": clients, "label": "ill", "rounds": 2} | keys | paths
    config = {"datasets": {"d": {k: v for k, v in dataset.items() if v is not None}}}
    return read_study(
        config | {"seeds": 2, "local_epochs": 1, "strategies": "FedAvg"} | (more or {})
    )


def read(folder, *args, **keys):
    found = study(folder, *args, **keys)
    run = found.identified()[0]
    return found.dataset(run), run.run_id, found.sources.logs["d"]


def save(folder, frames):
    for name, frame in frames.items():
        frame.write_csv(folder / f"{name}.csv")
    return folder


@pytest.fixture
def clean(tmp_path):
    (tmp_path / "clean").mkdir()
    return read(save(tmp_path / "clean", partners()))


def test_each_client_keeps_its_rows_and_gives_a_share_to_the_test(clean):
    dataset, _, log = clean
    assert dataset.clients == ("a", "b", "c") and dataset.names == ("no", "yes")
    assert np.abs(np.bincount(dataset.owners) - 240).max() <= 1 and not log.warnings
    assert len(dataset.y_train) + len(dataset.y_test) == 900


@pytest.mark.parametrize(
    "change",
    [
        lambda b: b.select(reversed(b.columns)),
        lambda b: b.rename({"age": "Age ", "blood_level": "Blood level", "ill": "ILL"}),
        lambda b: b.with_columns(pl.col("ill", "ward").str.to_uppercase()),
        lambda b: b.with_columns(ill=(pl.col("ill") == "yes").cast(float)),
        lambda b: b.with_columns(ill=pl.col("ill") == "yes"),
        lambda b: b.with_row_index("Unnamed: 0"),
        lambda b: b.with_columns(age=pl.format("{} years", "age")),
    ],
)
def test_files_written_differently_give_the_same_runs(change, tmp_path, clean):
    frames = partners()
    assert read(save(tmp_path, frames | {"b": change(frames["b"])}))[1] == clean[1]


def test_each_file_has_its_own_format(tmp_path, clean):
    frames = partners()
    save(tmp_path, frames)
    frames["b"].write_csv(tmp_path / "b.csv", separator=";", decimal_comma=True, include_bom=True)
    frames["c"].write_parquet(tmp_path / "c.parquet")
    assert read(tmp_path, ("a.csv", "b.csv", "c.parquet"))[1] == clean[1]


def test_one_file_with_a_site_column_is_the_same(tmp_path, clean):
    rows = [f.with_columns(site=pl.lit(n)).with_row_index("k") for n, f in partners().items()]
    pl.concat(rows[::-1]).sort("k", maintain_order=True).write_csv(tmp_path / "all.csv")
    assert read(tmp_path, {"by": "site"}, path="all.csv")[1] == clean[1]
    assert study(tmp_path, {"by": "site"}, path="all.csv").grid()[0].spec.clients == 3


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda b: b.drop("age"), r"b.csv: it lacks 'age' of a.csv"),
        (lambda b: b.rename({"age": "years"}), r"a.csv: it lacks 'years' of b.csv, and has 'age'"),
        (lambda b: b.drop("ill"), r"b.csv: unknown column 'ill'"),
        (
            lambda b: b.with_columns(age=pl.lit("old")),
            r"b.csv: 'age' holds categories.*a.csv numbers",
        ),
        (
            lambda b: b.with_columns(pl.col("ill").replace({"yes": "sick", "no": "well"})),
            r"'b' has 'sick', 'well' where all others have 'no', 'yes'",
        ),
        (lambda b: b.with_columns(ill=None), r"b.csv: the label 'ill' has no values"),
        (lambda b: b.clear(), r"b.csv: there are no rows"),
    ],
)
def test_a_difference_that_cannot_be_matched_is_named(change, cause, tmp_path):
    frames = partners()
    with pytest.raises(InputError, match=cause):
        read(save(tmp_path, frames | {"b": change(frames["b"])}))


def test_units_must_agree(tmp_path):
    frames = partners()
    for name, unit in ("a", "kg"), ("b", "lb"):
        frames[name] = frames[name].with_columns(age=pl.format("{} " + unit, "age"))
    with pytest.raises(InputError, match=r"numbers in lb.*a.csv numbers in kg"):
        read(save(tmp_path, frames))


def test_a_column_that_only_some_have_can_be_ignored(tmp_path, clean):
    frames = partners()
    frames["c"] = frames["c"].with_columns(remark=pl.lit("seen"))
    assert read(save(tmp_path, frames), ignore="remark")[1] == clean[1]


def test_a_client_may_lack_a_class(tmp_path):
    frames = partners()
    dataset, *_ = read(save(tmp_path, frames | {"b": frames["b"].filter(ill="no")}))
    assert not dataset.y_train[dataset.owners == 1].any()


def test_nothing_of_a_test_file_reaches_training(tmp_path):
    frames, test = partners(), partners(seed=9)["a"]
    wild = test.with_columns(pl.col("age") * 1000, ward=pl.lit("new"), blood_level=None)
    save(tmp_path, frames | {"test": test, "wild": wild.filter(pl.col("age") % 7 > 0)})
    usual, other = (
        read(tmp_path, test=name, table={"keep_columns": "age"})[0]
        for name in ("test.csv", "wild.csv")
    )
    assert len(usual.y_train) == 900 and len(usual.y_test) == 300
    assert np.array_equal(usual.x_train, other.x_train)
    assert np.array_equal(usual.y_train, other.y_train)


def test_nothing_of_drawn_test_rows_reaches_training(tmp_path):
    found = study(save(tmp_path, partners()))
    sites = found.data_for(found.identified()[0].group)
    train, test = sites._split(0.2, 0)
    before = sites.dataset(0)
    ages = sites.examples[0].values.copy()
    ages[test] += 500
    sites.examples[0] = Column("age", ages)
    assert np.array_equal(sites.dataset(0).x_train, before.x_train)
    assert not np.array_equal(sites._split(0.2, 1)[0], train)


def test_one_persons_rows_stay_on_one_side(tmp_path):
    frames = {n: f.with_columns(person=pl.int_range(300) // 3) for n, f in partners().items()}
    found = study(save(tmp_path, frames), table={"group": "person"})
    sites = found.data_for(found.identified()[0].group)
    train, test = sites._split(0.2, 0)
    assert len(test) and not set(sites.groups[train]) & set(sites.groups[test])


def test_a_small_test_set_is_a_warning(tmp_path):
    assert "too small" in read(save(tmp_path, partners(rows=40)))[2].warnings[0]


def test_arrays_are_checked_as_tables_are(tmp_path):
    rng = np.random.default_rng(0)
    x, y = rng.integers(256, size=(3, 40, 6, 6), dtype=np.uint8), rng.integers(2, size=(3, 40))

    def with_rows(*of_b, **keys):
        np.savez(tmp_path / "a.npz", x=x[0], y=y[0])
        np.savez(tmp_path / "b.npz", x=np.concatenate(x[[*of_b]]), y=np.concatenate(y[[*of_b]]))
        return read(tmp_path, ("a.npz", "b.npz"), label=None, **keys)[1]

    assert with_rows(1, 1, 1) == with_rows(1) != with_rows(1, 0, table={"keep_duplicates": True})
    with pytest.raises(InputError, match="'a' and 'b' have 40 rows in common"):
        with_rows(1, 0)


def test_a_folder_stands_for_its_one_table(tmp_path, clean):
    for name, frame in partners().items():
        (tmp_path / name).mkdir()
        frame.write_csv(tmp_path / name / "export 2026.csv")
        (tmp_path / name / "README.txt").write_text("Our patients.")
    assert read(tmp_path, ("a", "b", "c"))[1] == clean[1]
    frame.write_parquet(tmp_path / "c" / "old.parquet")
    with pytest.raises(InputError, match=r"holds 2 tables \(export 2026.csv, old.parquet\)"):
        read(tmp_path, ("a", "b", "c"))


def test_rows_that_are_equal_by_chance_are_no_alarm(tmp_path):
    coarse = {n: f.select("ward", "ill", old=pl.col("age") > 50) for n, f in partners().items()}
    assert not read(save(tmp_path, coarse))[2].warnings


def test_replicates_of_named_clients_have_their_own_initial_models(tmp_path):
    def models(found):
        return [run.spec.model_seed for run in found.identified() if run.spec.seed == 0]

    save(tmp_path, partners())
    varied, shared = (
        models(study(tmp_path, more={"replicates": 3} | keys))
        for keys in ({}, {"vary_model": False})
    )
    assert len(set(varied)) == 3 and shared == [varied[0]] * 3
    dealt = TINY | {"replicates": 2, "seeds": 1, "strategies": "FedAvg"}
    usual, other = (read_study(dealt | keys).identified() for keys in ({}, {"vary_model": True}))
    assert [a.run_id == b.run_id for a, b in zip(usual, other, strict=True)] == [True, False]


def test_arrays_and_image_folders(tmp_path):
    rng = np.random.default_rng(0)
    for name, classes, channels in ("a", ("cat", "dog"), 3), ("b", ("Cat", "DOG"), 1):
        x, y = rng.integers(256, size=(20, 6, 6, channels), dtype=np.uint8), np.repeat(classes, 10)
        np.savez(tmp_path / f"{name}.npz", x=x, y=y)
        for number, (image, label) in enumerate(zip(x, y, strict=True)):
            (tmp_path / name / label).mkdir(parents=True, exist_ok=True)
            Image.fromarray(image.squeeze()).save(tmp_path / name / label / f"{number:02}.png")
    dataset, run_id, _ = read(tmp_path, ("a", "b"), label=None)
    assert (dataset.names, dataset.shape, len(dataset.y_test)) == (("cat", "dog"), (3, 6, 6), 8)
    assert read(tmp_path, ("a.npz", "b.npz"), label=None)[1] == run_id
    np.savez(tmp_path / "all.npz", x=x, y=y, site=np.tile(["p", "q"], 10))
    assert read(tmp_path, {"by": "site"}, path="all.npz", label=None)[0].clients == ("p", "q")
    (tmp_path / "b" / "Cat").rename(tmp_path / "b" / "cats")
    with pytest.raises(InputError, match="'a' has 'cat' where all others have 'cats'"):
        read(tmp_path, ("a", "b"), label=None)
    np.savez(tmp_path / "b.npz", x=x[:, :5], y=y)
    with pytest.raises(InputError, match=r"b.npz have shape \(1, 5, 6\)"):
        read(tmp_path, ("a.npz", "b.npz"), label=None)


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"clients": ("a.csv",)}, "two or more files"),
        ({"clients": ("a.csv", "a.csv")}, "a.csv is given twice"),
        ({"clients": ("a.csv", "z.csv")}, "z.csv does not exist"),
        ({"test": "a.csv"}, "a.csv is given twice"),
        ({"path": "a.csv"}, "or a path and"),
        ({"clients": {"by": "site"}}, "or a path and"),
        ({"clients": {"by": "ill"}, "path": "a.csv"}, "cannot also name the clients"),
        (
            {"clients": {"by": "blood_level"}, "path": "a.csv"},
            "298 clients; a federation has 2 to 200",
        ),
        ({"label": None}, "is a table, so name the column"),
        ({"clients": 3, "path": "a.csv"}, "'alphas' is required"),
        ({"more": {"scenarios": [{"kind": "free_rider", "client": "d"}]}}, "unknown client 'd'"),
        ({"more": {"participation": 4}}, "a count of its 3 clients"),
    ],
)
def test_bad_configs(keys, cause, tmp_path):
    with pytest.raises(InputError, match=cause):
        read(save(tmp_path, partners()), **keys)


def test_a_sweep_shows_their_names_everywhere_and_pays_over_its_seeds(tmp_path):
    save(tmp_path, partners())
    names = {"Zürich/1": "a.csv", "<b>Oslo</b>": "b.csv", "=c": "c.csv"}
    config = {
        "name": "sites",
        "datasets": {
            "d": {
                "clients": {n: tmp_path / f for n, f in names.items()},
                "label": "ill",
                "rounds": 4,
            }
        },
        **{"seeds": 4, "local_epochs": 2, "strategies": ["FedAvg", "FedYogi"], "metrics": "auc"},
        "training": {"lr": 0.003},
        "valuation": {"rule": ["own", "retrain"]},
        "resources": {"checkpoint_s": 0},
    }
    state = fedsweep.run(config, out := tmp_path / "out")
    assert state["runs"]["done"] == 16 and "is the ground truth. Paying by size" in state["summary"]
    for table in ("clients", "shapley", "contributions", "shares"):
        assert set(fedsweep.export(out, table)["name"]) == set(names)
    methods = fedsweep.export(out, "methods").filter(method="rows")
    by_rows = fedsweep.value({n: tmp_path / f for n, f in names.items()}, "ill", out=tmp_path / "v")
    truth = fedsweep.export(out, "shares").filter(valuation="retrain")
    apart = sum(abs(by_rows["parties"][n]["share"] - s) for n, s in truth["name", "share"].rows())
    assert methods["distance"].to_list() == pytest.approx([apart / 2], abs=0.02)
    page = (out / "report" / "index.html").read_text()
    assert "&lt;b&gt;Oslo" in page and "<b>Oslo" not in page
    remedies = pl.read_csv(out / "report" / "tables" / "remedies.csv")
    assert remedies.filter(remedy="retraining")["federations"].to_list() == [7]
    logged = mlflow_runs(out, "sites")
    assert all(
        {"share/Zürich_1", "shapley/_c", "seconds"} <= run.data.metrics.keys() for run in logged
    )
    for run in logged:
        shown = (run.info.end_time - run.info.start_time) / 1000
        assert 0 < run.data.metrics["seconds"] == pytest.approx(shown, abs=0.001)

    paid = fedsweep.payout(out, 1000, valuation="retrain")
    assert len(paid["runs"]) == 8 and fedsweep.verify(paid["statement"])["holds"]
    shares = fedsweep.export(out, "shares")
    for rule in ("own", "retrain"):
        wanted = [client["share"] for client in fedsweep.payout(out, 1, valuation=rule)["clients"]]
        assert shares.filter(valuation=rule)["share"].to_list() == pytest.approx(wanted)
    with pytest.raises(InputError, match="no rounds to choose"):
        fedsweep.payout(out, 1000, valuation="retrain", rounds=(1, 2))
    assert fedsweep.rerun(out)["runs"]["done"] == 16


def test_within_applies_to_plain_accuracy_too(tmp_path):
    rng = np.random.default_rng(0)
    site = np.repeat(["a", "b", "c"], 400)
    # Site c always has the label, which its scanner gives away. Nothing predicts it elsewhere.
    ill = (site == "c") | (rng.random(1200) < 0.5)
    table = {"x": rng.normal(size=1200), "scanner": site == "c", "ill": ill, "site": site}
    pl.DataFrame(table).write_csv(path := tmp_path / "sites.csv")
    dataset = {"path": path, "clients": {"by": "site"}, "label": "ill", "rounds": 4}
    config = {"seeds": 4, "local_epochs": 2, "strategies": "FedAvg", "training": {"lr": 0.01}}
    accuracy = {}
    for within in True, False:
        out = tmp_path / str(within)
        fedsweep.run(config | {"datasets": {"d": dataset | {"within": within}}}, out, report=False)
        accuracy[within] = fedsweep.export(out, "runs")["accuracy"].mean()
    assert accuracy == pytest.approx({True: 1 / 2, False: 2 / 3}, abs=0.05)
