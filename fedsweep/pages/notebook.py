"""The public functions' results as HTML, for a notebook. All text is escaped."""

from collections.abc import Iterable, Mapping
from typing import Any

import jinja2

from fedsweep.errors import in_written_order
from fedsweep.pages.tabular import DisplayTable

Result = Mapping[str, Any]

_FRAGMENT = jinja2.Template(
    """<table><thead>{% for row in table.header %}<tr>{% for cell in table.cells(row) -%}
<th>{{ cell.text }}</th>{% endfor %}</tr>{% endfor %}</thead><tbody>
{% for row in table.rows %}<tr>{% for cell in table.cells(row) -%}
<td{% if loop.index0 < table.labels %} style="text-align: left"{% endif %}>{{ cell.text }}</td>
{%- endfor %}</tr>{% endfor %}</tbody></table>
{% for line in lines %}<p>{{ line }}</p>{% endfor %}
{% if text %}<pre>{{ text }}</pre>{% endif %}""",
    autoescape=True,
    finalize=lambda value: in_written_order(str(value)),
)


def as_html(table: DisplayTable, lines: Iterable[str] = (), text: str = "") -> str:
    return _FRAGMENT.render(table=table, lines=lines, text=text)


def facts(result: Result) -> str:
    """Any result as a table with a row for each key."""

    def text(value: Any) -> str:
        if isinstance(value, Mapping):
            return ", ".join(f"{key} {text(inner)}" for key, inner in value.items())
        return "; ".join(map(text, value)) if isinstance(value, list) else str(value)

    rows = [[key, text(value)] for key, value in result.items() if key != "summary" and value != []]
    return as_html(DisplayTable([], rows, labels=2), text=result.get("summary", ""))


def division(result: Result) -> str:
    specs = {"claims": ",.6g", "awards": ",.6g", "shares": ".2%", "amounts": ",.2f"}
    columns = {
        key: [format(x, spec) for x in result[key]] for key, spec in specs.items() if result[key]
    }
    return as_html(
        DisplayTable([list(columns)], list(zip(*columns.values(), strict=True)), 0), result["notes"]
    )
