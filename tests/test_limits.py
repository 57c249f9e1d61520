"""A small file that stands for a huge one is refused within a cap on memory and processor time."""

import datetime
import gzip
import io
import json
import os
import shutil
import subprocess
import zipfile

import numpy as np
import openpyxl
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import fedsweep
from fedsweep import InputError
from fedsweep.errors import checked_name
from fedsweep.pages.canvas import shorten_label, theme
from fedsweep.runner.allowance import memory_options
from fedsweep.sweep.report.share_figures import share_bars
from fedsweep.tables.reader import read_table
from tests.support import FRESH_FEDSWEEP, cli, cli_in_process, partners, store


def capped(*args):
    """The command's exit status and output. It may have 2 GB and 30 s of processor time."""
    command = [
        "bash",
        "-c",
        'ulimit -d 2000000 -t 30; exec "$@"',
        "bash",
        *FRESH_FEDSWEEP,
        *map(str, args),
    ]
    few = os.environ | {"POLARS_MAX_THREADS": "2"}  # Each thread's stack counts.
    result = subprocess.run(command, capture_output=True, text=True, env=few)
    return result.returncode, result.stdout + result.stderr


def workbook(path, cells):
    book = openpyxl.Workbook()
    for row in [["site", "x", "y"], *(["ab"[k % 2], k * 0.37 % 1, k % 3 % 2] for k in range(100))]:
        book.active.append(row)
    for place, value in cells.items():
        book.active[place] = value
    book.save(path)


def shared_string(path):
    """400,000 cells that all show one text of 32,000 characters."""
    workbook(seed := io.BytesIO(), {})
    with zipfile.ZipFile(seed) as old, zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as new:
        for name in set(old.namelist()) - {"xl/worksheets/sheet1.xml", "xl/sharedStrings.xml"}:
            new.writestr(name, old.read(name))
        rows = ("<row>" + '<c t="s"><v>0</v></c>' * 4 + "</row>") * 100_000
        new.writestr(
            "xl/worksheets/sheet1.xml", f"<worksheet><sheetData>{rows}</sheetData></worksheet>"
        )
        new.writestr("xl/sharedStrings.xml", f"<sst><si><t>{'x' * 32_000}</t></si></sst>")


def dictionary(path, **options):
    text = pa.DictionaryArray.from_arrays(np.zeros(100_000, np.int32), ["x" * 100_000])
    pq.write_table(pa.table({"site": text}), path, **options)


def zeros(path):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        with archive.open("x.npy", "w") as file:
            header = {"descr": "|u1", "fortran_order": False, "shape": (2**19, 2**10)}
            np.lib.format.write_array_header_1_0(file, header)
            for _ in range(2**5):
                file.write(bytes(2**24))
        with archive.open("y.npy", "w") as file:
            np.save(file, np.zeros(3))


def lying_header(path):
    with zipfile.ZipFile(path, "w") as archive:
        for name in ("x.npy", "y.npy"):
            with archive.open(name, "w") as file:
                header = {"descr": "<f8", "fortran_order": False, "shape": (10**9, 1000)}
                np.lib.format.write_array_header_1_0(file, header)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "write", "cause"),
    [
        ("a.xlsx", shared_string, "may expand to 259 MiB"),
        ("a.xlsx", lambda path: workbook(path, {"AU1048576": "x"}), "the cell AU1048576 lies far"),
        (
            "a.xlsx",
            lambda path: workbook(path, {"B9000": 1}),
            "B9000 lies far below the table, which ends in row 101",
        ),
        ("a.parquet", dictionary, "expands to 9,537 MiB"),
        ("a.parquet", lambda path: dictionary(path, store_schema=False), "expands to 9,537 MiB"),
        ("a.npz", zeros, "expands to 512 MiB. If that is right, save it uncompressed"),
        ("a.npz", lying_header, "x has shape (1000000000, 1000), and too few bytes"),
    ],
)
def test_a_file_is_limited_by_its_expanded_size(tmp_path, name, write, cause):
    write(tmp_path / name)
    label = ["--label", "y"] * (name != "a.npz")
    status, printed = capped(
        "value", tmp_path / name, "--by", "site", *label, "--out", tmp_path / "o"
    )
    assert status == 2 and cause in printed, printed


@pytest.mark.slow
def test_a_gzipped_idx_file_is_limited_too(tmp_path):
    (tmp_path / "a").mkdir()
    (tmp_path / "a" / "train-images-idx3-ubyte.gz").write_bytes(gzip.compress(bytes(2**24)) * 200)
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    status, printed = capped("value", tmp_path / "a", tmp_path / "b", "--out", tmp_path / "o")
    assert status == 2 and "unpack train-images-idx3-ubyte.gz" in printed, printed


@pytest.mark.slow
@pytest.mark.parametrize(
    ("file", "change", "status", "cause"),
    [
        ("statement.json", lambda path: os.truncate(path, 2**33), 2, "at most 64 MiB"),
        (
            "tables/utilities.csv",
            lambda p: p.unlink() or p.symlink_to("/dev/zero"),
            2,
            "not a plain file",
        ),
        (
            "tables/amounts.csv",
            lambda p: p.write_text("," * 9000 + "\n" * 10**6),
            2,
            "60,000,000 cells",
        ),
        (
            "statement.html",
            lambda p: p.write_text(p.read_text() + "<p <li<" * 10**6),
            1,
            "was changed",
        ),
        ("statement.html", lambda p: p.write_text("<tr><td" * 10**6 + p.read_text()), 1, ""),
        (
            "statement.html",
            lambda p: p.write_text(p.read_text() + "".join(f"<p>{k}" for k in range(500_000))),
            1,
            "says '0'",
        ),
    ],
)
def test_verify_limits_what_it_reads(tmp_path, file, change, status, cause):
    fedsweep.payout(store(tmp_path, [{"values": [[0.3, 0.1]]}]), 100)
    change(next(tmp_path.glob(f"payouts/*/{file}")))
    found, printed = capped("verify", tmp_path)
    assert found == status and cause in printed and "Traceback" not in printed, printed[-500:]


def test_a_long_cell_is_a_cell(tmp_path):
    note = 'a long, "quoted" note\n' * 10_000
    pl.DataFrame({"x": [1, 2, 3], "note": ["a", note, "b"]}).write_csv(tmp_path / "a.csv")
    assert read_table(tmp_path / "a.csv")["note"].str.len_chars().max() > 200_000


def test_a_zone_that_is_an_offset_reads_as_one_with_a_name(tmp_path):
    start = datetime.datetime(2024, 1, 1, tzinfo=datetime.UTC)
    times = [start + datetime.timedelta(hours=7 * k) for k in range(50)]
    for name, zone in (("a", "+05:30"), ("b", "Asia/Kolkata")):
        table = pa.table({"x": range(50), "seen": pa.array(times, pa.timestamp("us", zone))})
        pq.write_table(table, tmp_path / f"{name}.parquet")
    offset, named = (read_table(tmp_path / f"{name}.parquet") for name in "ab")
    assert offset.equals(named) and offset["seen"].diff()[1] == pytest.approx(7 / 24)


def test_ray_is_held_to_a_jobs_memory(tmp_path, monkeypatch):
    def total():
        return sum(memory_options(2**40, tmp_path).values())

    for name in ("SLURM_MEM_PER_NODE", "SLURM_MEM_PER_CPU"):
        monkeypatch.delenv(name, raising=False)
    assert total() == 0
    monkeypatch.setenv("SLURM_MEM_PER_CPU", "2048")
    monkeypatch.setenv("SLURM_CPUS_ON_NODE", "4")
    assert total() == 2**33
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/self/cgroup").write_text("0::/slurm/job_7/step_0\n")
    (step := tmp_path / "sys/fs/cgroup/slurm/job_7/step_0").mkdir(parents=True)
    (step / "memory.max").write_text("max\n")
    (step.parent / "memory.max").write_text(f"{2**32}\n")
    assert (
        total() == 2**32 and memory_options(2**40, tmp_path)["object_store_memory"] <= 0.3 * 2**32
    )


@pytest.mark.parametrize(
    "name", ["north\u202e", "a\u2067b", "a\x1b[31m", "two\u2028lines", "x" * 121]
)
def test_one_rule_for_names_from_files_and_from_a_column(tmp_path, name):
    tables = partners([name, "b"])
    pl.concat(t.with_columns(site=pl.lit(n)) for n, t in tables.items()).write_csv(
        tmp_path / "all.csv"
    )
    for own, table in tables.items():
        table.write_csv(tmp_path / f"{own}.csv")
    for files, by in (
        ([tmp_path / f"{own}.csv" for own in tables], None),
        (tmp_path / "all.csv", "site"),
    ):
        with pytest.raises(InputError, match="a name is 1 to 120 printable characters"):
            fedsweep.value(files, "ill", by=by, out=tmp_path / "out")
    assert checked_name("مستشفى\u200c الأول\u200f")


def test_a_stored_name_cannot_reverse_a_page(tmp_path):
    paid = fedsweep.payout(
        store(tmp_path, [{"values": [[0.3, 0.1]], "names": ["a\u202e", "b"]}]), 100
    )
    page = next(tmp_path.glob("payouts/*/statement.html")).read_text()
    assert "\u202e" not in page + paid._repr_html_() and "a\\u202e gets 75.00" in page
    assert fedsweep.verify(tmp_path)["holds"]


def test_a_message_shows_a_few_columns_as_text(tmp_path):
    names = ["site", "red\x1b[31m", *(f"c{k}" for k in range(10_000))]
    (tmp_path / "a.csv").write_text("\n".join([",".join(names), *[",".join("1" * len(names))] * 3]))
    result = cli_in_process(
        "value", tmp_path / "a.csv", "--by", "site", "--label", "nope", cwd=tmp_path
    )
    assert result.returncode == 2 and "red\\x1b[31m" in result.stderr and len(result.stderr) < 1000


@pytest.mark.filterwarnings("error:Glyph")
def test_no_name_is_drawn_as_a_box():
    with theme():
        figure = share_bars([("北京医院", 0.6, None), ("a\U0010fff0\U0003134a", 0.4, None)])
        assert shorten_label("北京") in ("北京", "[U+5317][U+4EAC]")
    for kind in ("png", "pdf"):
        figure.savefig(io.BytesIO(), format=kind)


def test_an_export_is_utf_8_in_any_locale(tmp_path):
    store(tmp_path, [{"values": [[0.3, 0.1]], "names": ["北京", "b"]}])
    env = os.environ | {"PYTHONIOENCODING": "cp1252"}
    assert "北京" in cli("export", tmp_path, "clients", fresh=True, env=env).stdout
    assert json.loads(cli("status", tmp_path, "--json", fresh=True, env=env).stdout)["runs"]["done"]
