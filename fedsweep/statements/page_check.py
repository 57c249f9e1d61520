"""Comparing a statement's page with the one that its evidence gives.

The page may be anyone's, so all of this takes time in proportion to its length.
"""

import html
import re
from collections.abc import Iterator
from itertools import zip_longest

from fedsweep.errors import in_written_order

_TAG = re.compile(r"<(/?)([a-z0-9]*+)[^<>]*+>")


def _texts(page: str, names: tuple[str, ...]) -> Iterator[tuple[str, str]]:
    """Each element of these names, with the text that it shows up to the next such tag."""
    name, parts, place = None, list[str](), 0
    for tag in _TAG.finditer(page):
        parts.append(page[place : tag.start()])
        place = tag.end()
        if tag[2] in names:
            if name:
                yield name, in_written_order(" ".join(html.unescape("".join(parts)).split()))
            name, parts = None if tag[1] else tag[2], []


def _first_table(page: str) -> list[dict[str, str]]:
    rows: list[list[str]] = [[]]
    for name, text in _texts(page.partition("</table>")[0], ("tr", "th", "td")):
        if name == "tr":
            rows.append([])
        else:
            rows[-1].append(text)
    header, *body = rows[1:]
    return [dict(zip(header, row, strict=True)) for row in body]


def table_differences(page: str, expected: str) -> Iterator[str]:
    theirs, ours = _first_table(page), _first_table(expected)
    if len(theirs) != len(ours):
        yield f"statement.html lists {len(theirs):,} rows, but there are {len(ours):,}"
    for given, right in zip(theirs, ours, strict=False):
        for heading in (h for h in right if given.get(h, right[h]) != right[h]):
            yield (
                f"statement.html: under {heading}, {next(iter(right.values()))!r} has "
                f"{given[heading]:.300}, but should have {right[heading]}"
            )


def text_differences(page: str, expected: str) -> Iterator[str]:
    theirs, ours = (
        dict.fromkeys(text for _, text in _texts(each, ("p", "li", "h1")))
        for each in (page, expected)
    )
    added, lost = (
        [text for text in a if text not in b] for a, b in ((theirs, ours), (ours, theirs))
    )
    for given, right in zip_longest(added, lost, fillvalue=""):
        yield f"statement.html says {given[:300]!r}, but should say {right[:300]!r}"
