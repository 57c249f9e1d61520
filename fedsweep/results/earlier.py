"""Upgrading what a sweep folder of an earlier format holds, as it is read."""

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
"""Matches an old note about a table, from where it starts to quote cells or lines to its end."""


def without_cells(notes: list[str]) -> list[str]:
    """Return messages about a user's data table, with any values quoted from it cut off.

    ``notes`` are the messages that an older fedsweep stored when it read the table. Each is cut
    where it starts to quote a cell or a line, and then ends in "[…]".
    """
    return [_QUOTATION.sub(" […]", note) for note in notes]


def upgraded_manifest(manifest: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Upgrade the content of an older folder's sweep.json in place, and return it.

    ``manifest`` is that content, which describes the sweep in ``folder``. Before format 3, the
    stored messages about reading the user's tables could quote values, which are cut off. The
    partners whose labels were then found to look random are added to the config.

    Before format 4, the setting ``within`` had no effect on data with more than two classes. It is
    removed there, so that the config still describes the stored runs.
    """
    datasets = manifest.get("config", {}).get("datasets", {})
    if manifest["format"] < 3:
        for messages in manifest.get("read", {}).values():
            messages.update({key: without_cells(notes) for key, notes in messages.items()})
        if datasets.get("partners"):
            names = _partners_with_random_labels(folder)
            if names:
                datasets["partners"]["random_labels"] = names
    for name, dataset in datasets.items():
        if "within" in dataset and _stored_classes(folder, name) > 2:
            del dataset["within"]
    return manifest


def _stored_classes(folder: Path, dataset: str) -> int:
    """Return the number of classes in a dataset's stored runs, or 0 if none can be read."""
    for path in folder.glob("shards/*.parquet"):
        with contextlib.suppress(OSError, pl.exceptions.PolarsError):
            runs = pl.read_parquet(path.read_bytes(), columns=["run_id", "classes"])
            plan = pl.read_parquet((folder / "plan.parquet").read_bytes())
            classes = runs.join(plan.filter(dataset=dataset), "run_id")["classes"].drop_nulls()
            if len(classes):
                return int(classes[0])
    return 0


def _partners_with_random_labels(folder: Path) -> list[str]:
    """Return the names of the data partners whose labels were earlier found to look random.

    They are read from a statement (a saved payout document) for this folder's runs, because before
    version 3 of the folder's format, ``fedsweep value`` stored that finding nowhere else. The list
    is empty if no statement names any.
    """
    for path in sorted(folder.glob("payouts/*/statement.json")):
        with contextlib.suppress(OSError, ValueError, LookupError, pl.exceptions.PolarsError):
            statement = json.loads(path.read_bytes())
            marked = [client["name"] for client in statement["clients"] if client.get("like_noise")]
            planned_ids = pl.read_parquet((folder / "plan.parquet").read_bytes())["run_id"]
            if marked and statement["runs"][0]["run_id"] in planned_ids:
                return marked
    return []


def upgraded_plan(plan: pl.DataFrame) -> pl.DataFrame:
    """Return a horizontal sweep's table of runs in the present format, and any other as it is.

    Before format 4, ``planted`` held one client's number and not a list. Before format 3 there was
    no ``origin``, which is "dealt" for a partition of one dataset, "named" for clients with their
    own data, or "recorded" for a real Flower app.
    """
    if "copy_of" not in plan.columns:
        return plan
    if plan["planted"].dtype == pl.Int64:
        planted = pl.col("planted")
        plan = plan.with_columns(pl.when(planted.is_not_null()).then(pl.concat_list(planted)))
    if "origin" in plan.columns:
        return plan
    unpartitioned = pl.when(shard="recording").then(pl.lit("recorded")).otherwise(pl.lit("named"))
    origin = pl.when(pl.col("alpha").is_null()).then(unpartitioned).otherwise(pl.lit("dealt"))
    return plan.insert_column(plan.get_column_index("copy_of") + 1, origin.alias("origin"))
