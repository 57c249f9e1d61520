"""This module compares a saved statement's page with the page that its evidence gives.

The saved page may come from anyone, so every step takes time in proportion to its length.
"""

import html
import re
from collections.abc import Iterator
from itertools import zip_longest

from fedsweep.errors import escape_direction_controls

_TAG = re.compile(r"<(/?)([a-z0-9]*+)[^<>]*+>")
"""An HTML tag. Its groups are the slash of a closing tag, and the tag's name."""


def _element_texts(page: str, tag_names: tuple[str, ...]) -> Iterator[tuple[str, str]]:
    """Yield the tag name and visible text of each HTML element that has one of ``tag_names``.

    An element's text ends at the next opening or closing tag that has one of those names.
    """
    open_tag = None
    pieces: list[str] = []
    position = 0
    for tag in _TAG.finditer(page):
        pieces.append(page[position : tag.start()])
        position = tag.end()
        closing_slash, name = tag.groups()
        if name not in tag_names:
            continue
        if open_tag:
            words = html.unescape("".join(pieces)).split()
            yield open_tag, escape_direction_controls(" ".join(words))
        open_tag = None if closing_slash else name
        pieces = []


def _first_table(page: str) -> list[dict[str, str]]:
    """Return the rows of a page's first HTML table, each as a dict from heading to text."""
    rows: list[list[str]] = [[]]  # The first list takes any cells that come before a row starts.
    for tag_name, text in _element_texts(page.partition("</table>")[0], ("tr", "th", "td")):
        if tag_name == "tr":
            rows.append([])
        else:
            rows[-1].append(text)
    header, *body = rows[1:]
    return [dict(zip(header, row, strict=True)) for row in body]


def table_differences(page: str, expected: str) -> Iterator[str]:
    """Yield a message for each cell of a page's first table that differs in the expected page."""
    stated_rows = _first_table(page)
    expected_rows = _first_table(expected)
    if len(stated_rows) != len(expected_rows):
        yield (
            f"statement.html lists {len(stated_rows):,} rows, but there are {len(expected_rows):,}"
        )
    for stated_row, expected_row in zip(stated_rows, expected_rows, strict=False):
        for heading, expected_text in expected_row.items():
            if heading in stated_row and stated_row[heading] != expected_text:
                party = next(iter(expected_row.values()))
                yield (
                    f"statement.html: under {heading}, {party!r} has "
                    f"{stated_row[heading]:.300}, but should have {expected_text}"
                )


def _passages(page: str) -> dict[str, None]:
    """Return the texts of a page's title, paragraphs and bullets, as the keys of a dict."""
    return dict.fromkeys(text for _, text in _element_texts(page, ("p", "li", "h1")))


def text_differences(page: str, expected: str) -> Iterator[str]:
    """Yield messages on the titles, paragraphs and bullets that only one of two pages has."""
    stated_passages = _passages(page)
    expected_passages = _passages(expected)
    added = [text for text in stated_passages if text not in expected_passages]
    missing = [text for text in expected_passages if text not in stated_passages]
    for stated_text, expected_text in zip_longest(added, missing, fillvalue=""):
        yield f"statement.html says {stated_text[:300]!r}, but should say {expected_text[:300]!r}"
