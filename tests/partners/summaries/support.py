"""Tables, dictionaries and summaries in the current folder."""

import json
from pathlib import Path

import numpy as np
import polars as pl
import yaml

import fedsweep
from fedsweep.partners.summaries.conforming import read_rows
from fedsweep.partners.summaries.dictionary import read_dictionary
from fedsweep.partners.summaries.options import SummaryReading
from fedsweep.seeds import digest
from fedsweep.tables.notices import Log
from tests.support import partners

KINDS = "two classes", "classes", "amounts", "time"
STUDY = Path("study.yaml")


def drafted(frame, label="ill", **options):
    frame.write_csv("draft.csv")
    fedsweep.dictionary("draft.csv", label, **options)
    return yaml.safe_load(STUDY.read_text())


def edit_dictionary(**keys):
    STUDY.write_text(yaml.safe_dump(yaml.safe_load(STUDY.read_text()) | keys))


def summarised(name, frame, **options):
    frame.write_csv(f"{name}.csv")
    return Path(fedsweep.summary(f"{name}.csv", STUDY, name, **options)["summary"])


def rows_of(path, **options):
    return read_rows(Path(path), read_dictionary(STUDY), SummaryReading(**options), Log())[0]


def shares(statement):
    return np.array([party["share"] for party in statement["parties"].values()])


def tables_with(kind, rows=300, names="abc"):
    """Partners' tables with this kind of label, and the options that describe it."""
    frames, rng = partners(names, rows), np.random.default_rng(1)
    for name, frame in frames.items():
        risk = (frame["age"] / 10 - frame["blood_level"] + rng.normal(size=rows)).round(2)
        outcome = {"classes": pl.Series(np.digitize(risk, [-1, 1])), "amounts": 50 + 4 * risk}
        frames[name] = frame.with_columns(ill=outcome.get(kind, "ill"))
        if kind == "time":
            days = 100 * np.exp(-risk / 3) * rng.exponential(size=rows)
            frames[name] = frames[name].with_columns(days=days.ceil())
    return frames, {"time": "days"} if kind == "time" else {}


def rewritten(path, change):
    """Change a summary's content, and give it a checksum that holds."""
    content = json.loads(path.read_text())
    del content["checksum"]
    change(content)
    path.write_text(json.dumps(content | {"checksum": digest(content)}))
