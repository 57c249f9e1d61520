"""This module compares a saved statement with what its evidence gives when it is solved again.

The statement's folder may come from anyone, so no code in it is run and its files have size limits.
"""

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
from fedsweep.kinds import DEFAULT_KIND, METHODS_WITHOUT_GAMES, part_of
from fedsweep.pages.tabular import to_csv
from fedsweep.results.earlier import without_cells
from fedsweep.seeds import digest
from fedsweep.statements.evidence import RULES, Evidence
from fedsweep.statements.page import (
    ID_LENGTH,
    compose,
    content_checksum,
    derived_tables,
    identity_text,
    page_checksum,
    score_sums,
)
from fedsweep.statements.page_check import table_differences, text_differences
from fedsweep.statements.statement import FORMAT, MONEY_KEYS, Statement, amounts
from fedsweep.statements.terms import Terms

_RANGE_KEYS = ("low", "high", "replicate_range", "strategy_range")
_MOST_BYTES = {".json": 2**26, ".html": 2**23, ".csv": 2**29}
_MOST_CELLS = 60_000_000
_MOST_DIFFERENCES = 1000
MALFORMED = (LookupError, TypeError, ValueError, ArithmeticError, AttributeError, RecursionError)
"""The errors that computing with a damaged or edited statement can raise."""

SourceCheck = Callable[[dict[str, Any]], Iterator[str]]
"""Takes the content of statement.json, and yields where it differs from what it was made from."""


class Unverifiable(InputError):
    """A statement cannot be checked: it needs a newer fedsweep or a custom rule, or is too large.

    The statement may still be correct.
    """


def differences(
    folder: Path, concept: str | Rule | None, check_source: SourceCheck, notes: list[str]
) -> list[str]:
    """Return a message for each figure of a saved statement that its evidence does not give.

    Sums of money come before other figures. An empty list means that the statement is correct.

    Args:
        folder: The statement's folder.
        concept: The custom solution concept that solved the statement, if there was one.
        check_source: Compares the statement with the files that it was made from.
        notes: A list to which remarks on the limits of the check are appended.
    """
    messages: list[str] = []
    try:
        # Append one at a time, so as to keep the messages that come before an error.
        for message in islice(_compare(folder, concept, check_source, notes), _MOST_DIFFERENCES):
            messages.append(message)
    except Unverifiable:
        raise
    except (OSError, pl.exceptions.PolarsError, *MALFORMED) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else str(error)
        messages.append(f"it cannot be computed again: {cause.strip():.300}")
    return messages


def _compare(
    folder: Path, concept: str | Rule | None, check_source: SourceCheck, notes: list[str]
) -> Iterator[str]:
    """Solve a saved statement again, and yield each difference in its JSON, tables and page.

    A statement is the report of who is paid what, saved in ``folder`` with the measurements behind
    it. ``concept`` is the user's own function for dividing the gain, if one was used.
    ``check_source`` compares the statement with the files that it was made from. Remarks on the
    limits of the check are appended to ``notes``.
    """
    stated = read_statement(folder)
    version = stated.get("format", 1)
    if version > FORMAT or stated.get("rules", 1) > RULES:
        raise Unverifiable(f"{folder} was written by a newer fedsweep; upgrade to verify it")
    read_table = cache(partial(_read_table, folder))
    rule = _custom_rule(stated, folder, concept)
    if version == FORMAT:
        evidence = _read_evidence(stated, read_table, rule)
    else:
        evidence = _read_earlier_evidence(stated, read_table, rule, notes)
    yield from check_source(stated)

    recomputed = Statement(evidence, Terms.stated(stated))
    unchecked_keys = _RANGE_KEYS if version == 1 else ()
    _take_as_given(recomputed, stated, evidence.facts["parties"], unchecked_keys)
    yield from _json_differences(stated, recomputed)
    for name, table in derived_tables(recomputed).items():
        yield from _csv_differences(name, read_table(name), table)
    page = _read_file(folder / "statement.html").decode("utf-8-sig")
    expected_page = compose(recomputed).html()
    yield from table_differences(page, expected_page)

    if version == 1:  # It has no checksums, but its folder's name is a hash.
        yield from _folder_name_differences(folder, stated)
        notes.append("Its ranges rest on runs that it does not hold, so they are taken as given.")
        return
    checksums = stated["checksums"]
    if evidence.games:
        yield from _changed_scores(read_table("utilities"), checksums)
    yield from _changed_files(stated, page, expected_page)
    if "id" in stated:
        yield from _identity_differences(stated, page)


def _identity_differences(stated: dict[str, Any], page: str) -> Iterator[str]:
    """Yield a message if a statement's id is not its hash, or its page gives another id or date."""
    if stated["id"] != stated["checksums"]["content"][:ID_LENGTH]:
        yield f"statement.json: the id {stated['id']!r:.40} is not the hash of its content"
    if identity_text(stated) not in " ".join(page.split()):
        yield "statement.html and statement.json differ in the id or in the date of issue"


def _read_evidence(
    stated: dict[str, Any], read_table: Callable[[str], pl.DataFrame], rule: Rule | None
) -> Evidence:
    """Return the measurements from which a saved payout was computed, if it has the present format.

    ``stated`` is the content of its statement.json, and ``read_table`` gives one of its tables by
    name. ``rule`` is the user's own function for dividing the gain, if one was used.
    """
    # A program that saved the JSON again may have sorted the parties by name.
    parties = sorted(stated["parties"].items(), key=lambda party: party[1].get("client", 0))
    facts = stated | {"parties": dict(parties)}
    if stated["method"] in METHODS_WITHOUT_GAMES:
        return Evidence(facts, {})
    return Evidence.read(facts, read_table("utilities"), rule)


def _read_earlier_evidence(
    stated: dict[str, Any],
    read_table: Callable[[str], pl.DataFrame],
    rule: Rule | None,
    notes: list[str],
) -> Evidence:
    """Return the measurements from which a payout was computed, if it was saved in format 1 or 2.

    ``stated`` is the content of its statement.json, and ``read_table`` gives one of its tables by
    name. ``rule`` is the user's own function for dividing the gain, if one was used. Any remarks
    for the user are appended to ``notes``.
    """
    if _quotes_cells(stated):
        notes.append(
            "An earlier version wrote it, and it quotes cells or line numbers of your tables. "
            "Pay again to get a statement that you can share."
        )
    earlier_evidence = part_of(stated.get("kind", DEFAULT_KIND), "earlier_evidence")
    return earlier_evidence(stated, read_table, rule, notes)


def _json_differences(stated: dict[str, Any], recomputed: Statement) -> Iterator[str]:
    """Yield a message for each wrong figure in statement.json, the sums of money first.

    ``stated`` is that file's content, and ``recomputed`` is the same payout, computed again.
    """
    figures = list(differing_figures(stated, recomputed, ()))
    figures.sort(key=lambda figure: figure[0][-1] not in MONEY_KEYS)
    for path, expected_value, stated_value in figures:
        yield (
            f"statement.json: {figure_name(path)} is {stated_value}, but the games give "
            f"{expected_value}"
        )


def _folder_name_differences(folder: Path, stated: dict[str, Any]) -> Iterator[str]:
    """Yield a message if a saved payout's folder name does not match the hash of its content.

    ``stated`` is the content of its statement.json. This applies to payouts in format 1, whose
    folders are named by that hash.
    """
    name = folder.resolve().name
    is_named_by_content = re.fullmatch("[0-9a-f]{12}", name)
    if is_named_by_content and digest(stated)[:12] != name:
        yield "statement.json is not the one that its folder is named after"


def _changed_scores(utilities: pl.DataFrame, checksums: Mapping[str, Any]) -> Iterator[str]:
    """Yield a message for each column of a saved table of coalitions' scores that was edited.

    ``utilities`` is the table, and ``checksums["scores"]`` has the sum of each column when it was
    written. A column counts as edited if its sum now differs.
    """
    for column, total in score_sums(utilities).items():
        if not math.isclose(total, checksums["scores"][column], rel_tol=1e-12, abs_tol=1e-12):
            yield f"tables/utilities.csv: a score in the column {column} was changed"


def _changed_files(stated: dict[str, Any], page: str, expected_page: str) -> Iterator[str]:
    """Yield a message for statement.json and for statement.html if it fails its saved checksum.

    If either does, first yield messages on the passages in which the saved HTML ``page`` differs
    from the ``expected_page``. ``stated`` is the content of statement.json, with both checksums.
    """
    changed = []
    if content_checksum(stated) != stated["checksums"]["content"]:
        changed.append("statement.json")
    if page_checksum(page) != stated["checksums"]["page"]:
        changed.append("statement.html")
    if changed:
        yield from text_differences(page, expected_page)
    for file in changed:
        yield f"{file} was changed after it was written"


def read_statement(folder: Path) -> Any:
    """Return the content of a folder's statement.json."""
    return json.loads(_read_file(folder / "statement.json"))


def _quotes_cells(stated: dict[str, Any]) -> bool:
    """Return whether a saved payout report quotes cells or line numbers of the user's tables.

    ``stated`` is the content of its statement.json.
    """
    notes = [*stated["notes"], *stated.get("warnings", ())]
    return bool(without_cells(notes) != notes or stated.get("dropped") or stated.get("label_range"))


def _read_file(path: Path) -> bytes:
    """Return a file's bytes, and refuse one that is too large or is not a plain file."""
    limit = _MOST_BYTES[path.suffix]
    # The folder may be anyone's, and a link in it may lead to a device that never ends.
    if path.stat().st_size > limit or not path.is_file():
        raise Unverifiable(f"{path} is not a plain file of at most {limit >> 20} MiB")
    return path.read_bytes()


def _read_table(folder: Path, name: str) -> pl.DataFrame:
    """Read the file tables/NAME.csv in a saved payout's ``folder``, with every cell as text.

    Raise ``Unverifiable`` if the file is too large to be checked.
    """
    path = folder / "tables" / f"{name}.csv"
    content = _read_file(path)
    header_end = content.find(b"\n")
    if header_end == -1:
        header_end = len(content)
    columns = content.count(b",", 0, header_end) + 1
    if columns > 10_000 or columns * content.count(b"\n") > _MOST_CELLS:
        raise Unverifiable(f"{path} has more than 10,000 columns or {_MOST_CELLS:,} cells")
    return pl.read_csv(content, infer_schema=False)


def _custom_rule(stated: dict[str, Any], folder: Path, concept: str | Rule | None) -> Rule | None:
    """Return the user's own function for dividing the gain, if a saved payout was made with one.

    The result is None if it used a built-in rule, such as the Shapley value. ``stated`` is the
    content of the statement.json in ``folder``. ``concept`` is the function, or the name to import
    it by, as given by the user who is checking. The name in the saved file is never imported, so
    ``Unverifiable`` is raised if ``concept`` is needed and is None.
    """
    name = stated.get("conventions", {}).get("concept")
    if name in (None, *CONCEPTS):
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
    recomputed: Statement,
    stated: Mapping[str, Any],
    stated_parties: Mapping[str, Any],
    keys: Sequence[str],
) -> None:
    """Copy from a saved payout report into a recomputed one the parts that cannot be checked.

    These parts then do not show as differences. They are the wording of notes and warnings, who got
    a spare cent in a tie, and each party's figures under ``keys``, such as "low" and "high".
    ``recomputed`` is changed in place. ``stated`` is the saved report's JSON, and
    ``stated_parties`` has its figures by party.
    """
    recomputed.update({key: stated.get(key, []) for key in ("notes", "warnings")})
    shares = [party["share"] for party in stated_parties.values()]
    paid = [party["amount"] for party in stated_parties.values()]
    # Another machine's rounding must not move a cent between two parties who tie.
    shares_agree = all(
        abs(recomputed["parties"][name]["share"] - party["share"]) < 1e-14
        for name, party in stated_parties.items()
    )
    all_is_paid = recomputed["retained"] == 0
    if shares_agree and all_is_paid and amounts(recomputed.terms, shares, 0)[:-1] == paid:
        keys = (*keys, "amount")
    for party in (*recomputed["parties"].values(), *recomputed.get("clients", ())):
        party.update({key: stated_parties[party["name"]][key] for key in keys})


def _values_agree(expected: Any, stated: Any, key: object) -> bool:
    """Return whether a recomputed value and a saved one agree.

    Numbers may differ by rounding error. Anything else must be equal, and so must sums of money,
    which are recognised by their field's name ``key``, such as "amount" or "budget".
    """
    both_are_numbers = type(expected) in (int, float) and type(stated) in (int, float)
    if not both_are_numbers or key in MONEY_KEYS:
        return bool(expected == stated)
    return math.isclose(expected, stated, rel_tol=1e-7, abs_tol=1e-11)


def differing_figures(
    stated: Any, expected: Any, path: tuple[Any, ...]
) -> Iterator[tuple[Any, Any, Any]]:
    """Yield (path, expected value, stated value) wherever two pieces of JSON differ.

    A path is the keys that lead to a value, and begins with ``path``. A key that only one side has
    is skipped.
    """
    if isinstance(expected, dict) and isinstance(stated, dict):
        for key in stated:
            if key in expected:
                yield from differing_figures(stated[key], expected[key], (*path, key))
    elif isinstance(expected, list) and isinstance(stated, list) and len(expected) == len(stated):
        for index, (item, expected_item) in enumerate(zip(stated, expected, strict=True)):
            name = item.get("name", item.get("run_id")) if isinstance(item, dict) else index
            yield from differing_figures(item, expected_item, (*path, name))
    elif not _values_agree(expected, stated, path[-1]):
        yield path, expected, stated


def figure_name(path: tuple[Any, ...]) -> str:
    """Describe a path into the JSON: ("clients", "Oslo", "amount") is the amount of 'Oslo'."""
    owner = ""
    if path[0] in ("clients", "parties", "runs") and len(path) > 2:
        owner = f" of run {path[1]!r}" if path[0] == "runs" else f" of {path[1]!r}"
        path = path[2:]
    subscripts = "".join(f"[{part}]" for part in path[1:])
    return f"the {path[0]}{subscripts}{owner}"


def _parse_if_number(text: str | None) -> Any:
    """Return a cell as a float if it is a number, and otherwise unchanged."""
    try:
        return float(text or "")
    except ValueError:
        return text


def _csv_differences(name: str, stated: pl.DataFrame, recomputed: pl.DataFrame) -> Iterator[str]:
    """Yield a message for each cell in which a saved CSV table differs from a recomputed one.

    ``stated`` is the content of a payout's tables/NAME.csv as text, and ``name`` is that NAME.
    Numbers other than money may differ by rounding error. If the numbers of rows differ, the only
    message says so.
    """
    expected = pl.read_csv(to_csv(recomputed).encode(), infer_schema=False)
    if len(expected) != len(stated):
        yield f"tables/{name}.csv has {len(stated):,} rows, but the games give {len(expected):,}"
        return
    for column in expected.columns:
        if column not in stated.columns:
            continue
        for row in expected[column].ne_missing(stated[column]).arg_true():
            expected_cell = expected[column][row]
            stated_cell = stated[column][row]
            if _values_agree(
                _parse_if_number(expected_cell), _parse_if_number(stated_cell), column
            ):
                continue
            yield (
                f"tables/{name}.csv, line {row + 2}: the {column} of {expected['name'][row]!r} is "
                f"{stated_cell}, but the games give {expected_cell}"
            )
