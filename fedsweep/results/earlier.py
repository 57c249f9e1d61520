"""Reading what folders of formats 1 and 2 stored as format 3 would store it."""

import contextlib
import json
import re
from pathlib import Path
from typing import Any

import polars as pl

_QUOTATION = re.compile(
    r"""(?sx) (?: ,?\ such\ as\ ["'] | ,\ the\ first\ (?:on\ line|in\ row)\  | ,\ read\ ["']
    | (?<=:\ skipped)\ ["'] | (?<=\ has\ amounts)\ from\  | \ of\ the\ class\ ["']
    | (?<=\ classes):\ (?=[^"']|.*(?:×\ 1\b(?!,\d)|…))
    | (?<=\ has)\ ["'](?=.*(?:no\ value\ in\ common|where\ all\ others))
    | (?<=the\ label)\ ["'](?=.*occurs\ once) | (?<=\ is)\ (?=.*but\ elsewhere\ mostly) ).*"""
)
"""From the place where a note on a table began to quote cells or lines, to its end."""


def without_cells(notes: list[str]) -> list[str]:
    """Stored notes on reading a table, cut short where they quote a cell."""
    return [_QUOTATION.sub(" […]", note) for note in notes]


def upgraded_manifest(manifest: dict[str, Any], folder: Path) -> dict[str, Any]:
    for read in manifest.get("read", {}).values():
        read.update({key: without_cells(notes) for key, notes in read.items()})
    partners = manifest.get("config", {}).get("datasets", {}).get("partners")
    if partners and (names := _marked_by_value(folder)):
        partners["random_labels"] = names
    return manifest


def _marked_by_value(folder: Path) -> list[str]:
    """The partners whose labels look random, which ``value`` kept only in its statements."""
    for path in sorted(folder.glob("payouts/*/statement.json")):
        with contextlib.suppress(OSError, ValueError, LookupError, pl.exceptions.PolarsError):
            statement = json.loads(path.read_bytes())
            marked = [client["name"] for client in statement["clients"] if client.get("like_noise")]
            planned = pl.read_parquet((folder / "plan.parquet").read_bytes())["run_id"]
            if marked and statement["runs"][0]["run_id"] in planned:
                return marked
    return []


def upgraded_plan(plan: pl.DataFrame) -> pl.DataFrame:
    """A horizontal plan with the ``origin`` of its clients, which used to be implied."""
    if "origin" in plan.columns or "copy_of" not in plan.columns:
        return plan
    real = pl.when(shard="recording").then(pl.lit("recorded")).otherwise(pl.lit("named"))
    origin = pl.when(pl.col("alpha").is_null()).then(real).otherwise(pl.lit("dealt"))
    return plan.insert_column(plan.get_column_index("copy_of") + 1, origin.alias("origin"))
