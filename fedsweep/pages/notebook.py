"""Show the results of fedsweep's public functions as HTML in a notebook. All text is escaped."""

from collections.abc import Iterable, Mapping
from typing import Any

import jinja2

from fedsweep.errors import escape_direction_controls
from fedsweep.pages.tabular import DisplayTable

_FRAGMENT = jinja2.Template(
    """<table><thead>{% for row in table.header %}<tr>{% for cell in table.cells(row) -%}
<th>{{ cell.text }}</th>{% endfor %}</tr>{% endfor %}</thead><tbody>
{% for row in table.rows %}<tr>{% for cell in table.cells(row) -%}
<td{% if loop.index0 < table.labels %} style="text-align: left"{% endif %}>{{ cell.text }}</td>
{%- endfor %}</tr>{% endfor %}</tbody></table>
{% for line in lines %}<p>{{ line }}</p>{% endfor %}
{% if text %}<pre>{{ text }}</pre>{% endif %}""",
    autoescape=True,
    finalize=lambda value: escape_direction_controls(str(value)),
)

_DIVISION_FORMATS = {"claims": ",.6g", "awards": ",.6g", "shares": ".2%", "amounts": ",.2f"}
"""The columns of a division's table, with the format of their numbers."""


def as_html(table: DisplayTable, lines: Iterable[str] = (), text: str = "") -> str:
    """Return an HTML fragment that shows ``table`` in a notebook, with optional text below it.

    Each of ``lines`` becomes a paragraph, and ``text`` comes last as a preformatted block.
    """
    return _FRAGMENT.render(table=table, lines=lines, text=text)


def mapping_as_html(result: Mapping[str, Any]) -> str:
    """Return an HTML table with a row for each key and its value, leaving out empty lists.

    The value of the key ``summary`` comes below the table, as preformatted text.
    """
    rows = [
        [key, _as_text(value)] for key, value in result.items() if key != "summary" and value != []
    ]
    return as_html(DisplayTable(header=[], rows=rows, labels=2), text=result.get("summary", ""))


def _as_text(value: Any) -> str:
    """Return a value as plain text for a table's cell, writing out nested dicts and lists.

    For example, {"a": 1, "b": [2, 3]} gives "a 1, b 2; 3".
    """
    if isinstance(value, Mapping):
        return ", ".join(f"{key} {_as_text(inner)}" for key, inner in value.items())
    if isinstance(value, list):
        return "; ".join(map(_as_text, value))
    return str(value)


def division(result: Mapping[str, Any]) -> str:
    """Return HTML that shows how a bankruptcy rule divided a sum among claimants.

    It has a table with a row for each claimant, and then notes. ``result`` has lists under the keys
    claims, awards, shares, amounts (of money) and notes. An empty list gets no column.
    """
    columns = {}
    for key, number_format in _DIVISION_FORMATS.items():
        if result[key]:
            columns[key] = [format(number, number_format) for number in result[key]]
    rows = list(zip(*columns.values(), strict=True))
    return as_html(DisplayTable(header=[list(columns)], rows=rows, labels=0), result["notes"])
