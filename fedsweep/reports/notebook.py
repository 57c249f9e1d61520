"""The public functions' results as HTML, for a notebook. All text is escaped."""

from collections.abc import Iterable, Mapping
from typing import Any

import jinja2

from fedsweep.reports.tabular import Table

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
)


def _html(table: Table, lines: Iterable[str] = (), text: str = "") -> str:
    return _FRAGMENT.render(table=table, lines=lines, text=text)


def _warnings(result: Result) -> list[str]:
    return [f"Warning: {warning}" for warning in result["warnings"]]


def facts(result: Result) -> str:
    """Any result, a key to a row."""

    def text(value: Any) -> str:
        if isinstance(value, Mapping):
            return ", ".join(f"{key} {text(inner)}" for key, inner in value.items())
        return "; ".join(map(text, value)) if isinstance(value, list) else str(value)

    rows = [[key, text(value)] for key, value in result.items() if key != "summary" and value != []]
    return _html(Table([], rows, labels=2), text=result.get("summary", ""))


def payout(result: Result) -> str:
    from fedsweep.reports.statement import amounts_table

    table = amounts_table(result["clients"], result["conventions"]["utility"], result["budget"])
    return _html(table, [*_warnings(result), *result["notes"]])


def value(result: Result) -> str:
    from fedsweep.reports.statement import amounts_table

    clients = [{"name": name, **party} for name, party in result["parties"].items()]
    return _html(amounts_table(clients, result["metric"], result["budget"]), _warnings(result))


def vertical(result: Result) -> str:
    from fedsweep.reports.vertical.statement import amounts_table

    return _html(amounts_table(result), _warnings(result))


def division(result: Result) -> str:
    specs = {"claims": ",.6g", "awards": ",.6g", "shares": ".2%", "amounts": ",.2f"}
    columns = {
        key: [format(x, spec) for x in result[key]] for key, spec in specs.items() if result[key]
    }
    return _html(
        Table([list(columns)], list(zip(*columns.values(), strict=True)), 0), result["notes"]
    )
