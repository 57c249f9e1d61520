"""Comparing a saved statement with what its games give. Nothing in its folder is run."""

import json
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, partial
from itertools import islice
from pathlib import Path
from typing import Any

import polars as pl

from fedsweep.errors import InputError
from fedsweep.games.concepts import CONCEPTS, Rule, import_rule
from fedsweep.kinds import METHODS_WITHOUT_GAMES, part_of
from fedsweep.pages.tabular import to_csv
from fedsweep.results.earlier import without_cells
from fedsweep.seeds import digest
from fedsweep.statements.evidence import RULES, Evidence
from fedsweep.statements.page import (
    compose,
    content_checksum,
    derived_tables,
    page_checksum,
    score_sums,
)
from fedsweep.statements.page_check import table_differences, text_differences
from fedsweep.statements.statement import FORMAT, MONEY, Statement, amounts
from fedsweep.statements.terms import Terms

_RANGES = ("low", "high", "replicate_range", "strategy_range")
_MOST_BYTES = {".json": 2**26, ".html": 2**23, ".csv": 2**29}
_MOST_CELLS, _MOST_DIFFERENCES = 60_000_000, 1000
MALFORMED = (LookupError, TypeError, ValueError, ArithmeticError, AttributeError, RecursionError)

SourceCheck = Callable[[dict[str, Any]], Iterator[str]]
"""Takes the content of statement.json, and yields where it differs from what it was made from."""


class Unverifiable(InputError):
    """The statement may or may not hold: it needs a newer fedsweep or a rule, or is too large."""


def differences(
    folder: Path, concept: str | Rule | None, check_source: SourceCheck, notes: list[str]
) -> list[str]:
    """Every figure that is not what the evidence gives, the money first. It adds to ``notes``."""
    found: list[str] = []
    try:
        for difference in islice(_compare(folder, concept, check_source, notes), _MOST_DIFFERENCES):
            found.append(difference)
    except Unverifiable:
        raise
    except (OSError, pl.exceptions.PolarsError, *MALFORMED) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else str(error)
        found.append(f"it cannot be computed again: {cause.strip():.300}")
    return found


def _compare(
    folder: Path, concept: str | Rule | None, check_source: SourceCheck, notes: list[str]
) -> Iterator[str]:
    stated = read_statement(folder)
    if (format := stated.get("format", 1)) > FORMAT or stated.get("rules", 1) > RULES:
        raise Unverifiable(f"{folder} was written by a newer fedsweep; upgrade to verify it")
    read, rule = cache(partial(_read, folder)), _own_rule(stated, folder, concept)
    if format == FORMAT:
        # A program that saved the JSON again may have sorted the parties by name.
        parties = sorted(stated["parties"].items(), key=lambda party: party[1].get("client", 0))
        facts = stated | {"parties": dict(parties)}
        if stated["method"] in METHODS_WITHOUT_GAMES:
            evidence = Evidence(facts, {})
        else:
            evidence = Evidence.read(facts, read("utilities"), rule)
    else:
        if _quotes_cells(stated):
            notes.append(
                "An earlier version wrote it, and it quotes cells or line numbers of your tables. "
                "Pay again to get a statement that you can share."
            )
        earlier_evidence = part_of(stated.get("kind", "horizontal"), "earlier_evidence")
        evidence = earlier_evidence(stated, read, rule, notes)
    yield from check_source(stated)
    right = Statement(evidence, Terms.stated(stated))
    _take_as_given(right, stated, evidence.facts["parties"], _RANGES if format == 1 else ())
    figures = sorted(
        differing_figures(stated, right, ()), key=lambda found: found[0][-1] not in MONEY
    )
    for path, ours, theirs in figures:
        yield f"statement.json: {figure_name(path)} is {theirs}, but the games give {ours}"
    for name, frame in derived_tables(right).items():
        yield from _cells(name, read(name), frame)
    page = _content(folder / "statement.html").decode("utf-8-sig")
    expected = compose(right).html()
    yield from table_differences(page, expected)
    if format == 1:
        named_by_content = re.fullmatch("[0-9a-f]{12}", name := folder.resolve().name)
        if named_by_content and digest(stated)[:12] != name:
            yield "statement.json is not the one that its folder is named after"
        notes.append("Its ranges rest on runs that it does not hold, so they are taken as given.")
        return
    checksums = stated["checksums"]
    for name, total in score_sums(read("utilities")).items() if evidence.games else ():
        if not math.isclose(total, checksums["scores"][name], rel_tol=1e-12, abs_tol=1e-12):
            yield f"tables/utilities.csv: a score in the column {name} was changed"
    changed = {
        "statement.json": content_checksum(stated) != checksums["content"],
        "statement.html": page_checksum(page) != checksums["page"],
    }
    if any(changed.values()):
        yield from text_differences(page, expected)
    yield from (f"{file} was changed after it was written" for file in changed if changed[file])


def read_statement(folder: Path) -> Any:
    """Return the content of a folder's statement.json."""
    return json.loads(_content(folder / "statement.json"))


def _quotes_cells(stated: dict[str, Any]) -> bool:
    notes = [*stated["notes"], *stated.get("warnings", ())]
    return bool(without_cells(notes) != notes or stated.get("dropped") or stated.get("label_range"))


def _content(path: Path) -> bytes:
    """The folder may be anyone's, and a link in it may lead to a device that never ends."""
    most = _MOST_BYTES[path.suffix]
    if path.stat().st_size > most or not path.is_file():
        raise Unverifiable(f"{path} is not a plain file of at most {most >> 20} MiB")
    return path.read_bytes()


def _read(folder: Path, name: str) -> pl.DataFrame:
    content = _content(path := folder / "tables" / f"{name}.csv")
    width = content.count(b",", 0, content.find(b"\n") % (len(content) + 1)) + 1
    if width > 10_000 or width * content.count(b"\n") > _MOST_CELLS:
        raise Unverifiable(f"{path} has more than 10,000 columns or {_MOST_CELLS:,} cells")
    return pl.read_csv(content, infer_schema=False)


def _own_rule(stated: dict[str, Any], folder: Path, concept: str | Rule | None) -> Rule | None:
    """The function of a concept that is not built in. It is imported only if the user names it."""
    if (name := stated.get("conventions", {}).get("concept")) in (None, *CONCEPTS):
        return None
    if concept is None:
        raise Unverifiable(
            f"{folder} was solved by the rule {name!r}, which is code of somebody's own. If you "
            "trust it, name it with --concept"
        )
    try:
        return concept if callable(concept) else import_rule(concept)
    except InputError as error:
        raise Unverifiable(str(error)) from None


def _take_as_given(
    right: Statement, stated: Mapping[str, Any], parties: Mapping[str, Any], keys: Sequence[str]
) -> None:
    """Copy what solving cannot check: the wording of notes, ties, and these keys of each party."""
    right.update({key: stated.get(key, []) for key in ("notes", "warnings")})
    shares, paid = ([party[key] for party in parties.values()] for key in ("share", "amount"))
    # Another machine's rounding must not move a cent between two parties who tie.
    same = all(abs(right["parties"][n]["share"] - p["share"]) < 1e-14 for n, p in parties.items())
    if same and right["retained"] == 0 and amounts(right.terms, shares, 0)[:-1] == paid:
        keys = (*keys, "amount")
    for ours in (*right["parties"].values(), *right.get("clients", ())):
        ours.update({key: parties[ours["name"]][key] for key in keys})


def _same(ours: Any, theirs: Any, key: object) -> bool:
    if type(ours) not in (int, float) or type(theirs) not in (int, float) or key in MONEY:
        return bool(ours == theirs)
    return math.isclose(ours, theirs, rel_tol=1e-7, abs_tol=1e-11)


def differing_figures(
    theirs: Any, ours: Any, path: tuple[Any, ...]
) -> Iterator[tuple[Any, Any, Any]]:
    """The place and both values of everything that differs between two pieces of JSON."""
    if isinstance(ours, dict) and isinstance(theirs, dict):
        for key in (key for key in theirs if key in ours):
            yield from differing_figures(theirs[key], ours[key], (*path, key))
    elif isinstance(ours, list) and isinstance(theirs, list) and len(ours) == len(theirs):
        for place, (one, other) in enumerate(zip(theirs, ours, strict=True)):
            name = one.get("name", one.get("run_id")) if isinstance(one, dict) else place
            yield from differing_figures(one, other, (*path, name))
    elif not _same(ours, theirs, path[-1]):
        yield path, ours, theirs


def figure_name(path: tuple[Any, ...]) -> str:
    """A place in the JSON in words: ("clients", "Oslo", "amount") is the amount of 'Oslo'."""
    within = path[0] in ("clients", "parties", "runs") and len(path) > 2
    whose = f" of {'run ' * (path[0] == 'runs')}{path[1]!r}" if within else ""
    key, *rest = path[2:] if within else path
    return f"the {key}{''.join(f'[{part}]' for part in rest)}{whose}"


def _number(text: str | None) -> Any:
    try:
        return float(text or "")
    except ValueError:
        return text


def _cells(name: str, theirs: pl.DataFrame, frame: pl.DataFrame) -> Iterator[str]:
    ours = pl.read_csv(to_csv(frame).encode(), infer_schema=False)
    if len(ours) != len(theirs):
        yield f"tables/{name}.csv has {len(theirs):,} rows, but the games give {len(ours):,}"
        return
    for column in (column for column in ours.columns if column in theirs.columns):
        for row in ours[column].ne_missing(theirs[column]).arg_true():
            right, given = ours[column][row], theirs[column][row]
            if not _same(_number(right), _number(given), column):
                yield (
                    f"tables/{name}.csv, line {row + 2}: the {column} of {ours['name'][row]!r} is "
                    f"{given}, but the games give {right}"
                )
