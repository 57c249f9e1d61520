"""Writes the parts of the manual that come from the code: commands, keys, columns and limits.

    python -m workflows.manual

Each part lies between the comments ``<!-- generated: NAME -->`` and ``<!-- end -->`` in a page
under docs/reference. A test fails while a page is out of date.
"""

import ast
import inspect
import json
import pkgutil
import re
import textwrap
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import click
import typer
from pydantic import BaseModel

import fedsweep
from fedsweep.cli import app
from fedsweep.cli.options import options_of
from fedsweep.errors import byte_size

ROOT = Path(__file__).parents[1]
_GENERATED = re.compile(r"(<!-- generated: (.+?) -->\n).*?(<!-- end -->)", re.DOTALL)
_SIZE_LIMITS = {
    "Runs in a sweep": "runner.study:MAX_RUNS",
    "Combinations of the values in `grid`": "sweep.config:MAX_POINTS",
    "Rounds in a run": "sweep.config:MAX_ROUNDS",
    "Clients in a federation, or partners": "clients.config:MAX_CLIENTS",
    "Coalitions in a round": "games.estimators:MAX_BUDGET",
    "Coalitions in a run": "sweep.config:MAX_UTILITIES",
    "Players in a game that is solved exactly": "games.coalitions:MAX_PLAYERS",
    "Classes in a sweep": "data.dataset:MAX_CLASSES",
    "Training rows in a regression": "data.dataset:MAX_REGRESSION_ROWS",
    "Metrics of a Flower recording": "flower.scores:MOST_METRICS",
    "Cells in a table": "tables.body:MAX_CELLS",
    "Cells once a table's categories are indicators": "tables.columns:MAX_ENCODED_CELLS",
    "Features in valuing by rows": "clients.by_rows:MAX_FEATURES",
    "Classes in valuing by rows": "clients.sums:MAX_CLASSES",
    "Partners × (features + classes)² in valuing by rows": "clients.by_rows:MAX_PRODUCTS",
    "Passive parties in a vertical payout": "vertical.config:MAX_PARTIES",
    "Passive parties with `--retrain`": "vertical.config:MAX_RETRAINED_PARTIES",
    "Passive parties in a vertical study": "vertical.study.config:MAX_PARTIES",
    "Classes in a vertical payout": "vertical.parties:MAX_CLASSES",
    "A budget": "games.money:MAX_BUDGET",
    "Levels of nesting in a YAML file": "yamlfile:MAX_DEPTH",
    "Characters that a YAML file's aliases repeat": "yamlfile:MAX_REPEATED",
}
_BYTE_LIMITS = {
    "A table's file": "tables.reader:MAX_BYTES",
    "An image folder's pixels, after scaling": "data.folders:MAX_BYTES",
    "The files that your own model loads": "sweep.model_files:MAX_BYTES",
    "A data dictionary": "partners.summaries.dictionary:MAX_BYTES",
    "A partner's summary": "partners.summaries.receiving:MAX_BYTES",
}
_BOUNDS = {
    "exclusiveMinimum": ">",
    "gt": ">",
    "minimum": "≥",
    "exclusiveMaximum": "<",
    "maximum": "≤",
    "le": "≤",
}
_TYPE_NAMES = {"string": "text", "boolean": "true or false", "object": "mapping"}


def _import_from_fedsweep(name: str) -> Any:
    """Return the object at an import path within the package, such as "games.money:MAX_BUDGET"."""
    return pkgutil.resolve_name(f"fedsweep.{name}")


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Return a table in Markdown."""
    lines = [header, ["---"] * len(header), *rows]
    escaped = [[re.sub(r"(\||<(?=\w))", r"\\\1", cell) for cell in line] for line in lines]
    return "".join(f"| {' | '.join(line)} |\n" for line in escaped)


def commands() -> str:
    """Return a section for each command, with its description and options."""
    group: Any = typer.main.get_command(app)
    sections = []
    table_options = {each.name: each for each in options_of("tables.options:TableFormat")}
    for name, command in group.commands.items():
        context = click.Context(command)
        parameters = [*command.params, *type(command).build_extra_options()]
        arguments = [each for each in parameters if isinstance(each, click.Argument)]
        options = [each for each in parameters if isinstance(each, click.Option)]
        usage = " ".join([name, *(each.make_metavar(context) for each in arguments)])
        text = inspect.cleandoc(command.help).replace("``", "`").replace("\b\n", "")
        description, _, example = text.partition("Example:")
        section = f"### {name}\n\n`fedsweep {usage}`\n\n{description.strip()}\n"
        if example:
            section += f"\n```sh\n{textwrap.dedent(example).strip()}\n```\n"
        reads_tables = table_options.keys() <= {each.name for each in options}
        own = [each for each in options if not (reads_tables and each.name in table_options)]
        if own:
            section += "\n" + table(["Option", "Meaning"], map(_option_row, own))
        if reads_tables:
            section += "\nIt also takes the [options for tables](#options-for-tables).\n"
        sections.append(section)
    rows = map(_option_row, table_options.values())
    sections.append("### Options for tables\n\n" + table(["Option", "Meaning"], rows))
    return "\n".join(sections)


def _option_row(option: click.Option) -> list[str]:
    """Return an option's flags with any placeholder, and its description."""
    flags = " / ".join([*option.opts, *option.secondary_opts])
    placeholder = "" if option.is_flag else f" {option.metavar or option.type.name.upper()}"
    required = " Required." if option.required else ""
    return [f"`{flags}{placeholder}`", f"{option.help or ''}{required}".strip()]


def keys(name: str, defaults_name: str = "") -> str:
    """Return the table of a config section's keys, given its class as ``MODULE:CLASS``.

    ``defaults_name`` names an instance that holds the defaults, if the class itself does not.
    """
    model = _import_from_fedsweep(name)
    docstrings = dict(_field_docstrings(model))
    defaults = {}
    if defaults_name:
        defaults = _import_from_fedsweep(defaults_name).model_dump(exclude_none=True)
    schema = model.model_json_schema()
    rows = []
    for key, field in schema["properties"].items():
        meaning = field.get("description") or docstrings[key]
        default = defaults.get(key, field.get("default"))
        is_section = "$ref" in field or isinstance(default, dict)
        if key in schema.get("required", ()) and "Default:" not in meaning:
            meaning += " Required."
        elif default not in (None, []) and not is_section and "Default:" not in meaning:
            meaning += f" Default: {_as_yaml(default)}."
        rows.append([f"`{key}`", _accepted(field), meaning.replace("``", "`")])
    return table(["Key", "Takes", "Meaning"], rows)


def _field_docstrings(model: type[BaseModel]) -> Iterator[tuple[str, str]]:
    """Yield the name and docstring of each field that has one, those of base classes first."""
    for owner in reversed(model.__mro__):
        if owner.__module__.startswith("fedsweep"):
            definition: Any = ast.parse(textwrap.dedent(inspect.getsource(owner))).body[0]
            for field, after in pairwise(definition.body):
                if isinstance(field, ast.AnnAssign) and isinstance(after, ast.Expr):
                    yield ast.unparse(field.target), " ".join(ast.literal_eval(after.value).split())


def _as_yaml(default: Any) -> str:
    """Return a default value as a config would write it."""
    if isinstance(default, list):
        return ", ".join(map(_as_yaml, default))
    if isinstance(default, dict):
        return default["kind"]
    if isinstance(default, str):
        return default
    return f"{default:g}" if isinstance(default, float) else json.dumps(default)


def _accepted(field: dict[str, Any]) -> str:
    """Return a phrase for the values that a field's JSON schema allows, with any bounds."""
    if "$ref" in field:
        return "section"
    if "enum" in field:
        return ", ".join(f"`{choice}`" for choice in field["enum"])
    if "anyOf" in field:
        choices = [_accepted(each) for each in field["anyOf"] if each.get("type") != "null"]
        kind = " or ".join(dict.fromkeys(choices))
    elif field.get("type") == "array":
        kind = f"list: {_accepted(field['items'])}"
    else:
        kind = _TYPE_NAMES.get(field.get("type", "string"), field.get("type", ""))
    limits = {key: field[key] for key in _BOUNDS if key in field and field[key] < 2**31}
    bounds = [f"{_BOUNDS[key]} {limit:,.10g}" for key, limit in limits.items()]
    return " ".join([kind, " and ".join(bounds)]).strip()


def columns(name: str) -> str:
    """Return the columns that an exported table has for the sweep in analysis/paper-fashion."""
    frame = fedsweep.export(ROOT / "analysis" / "paper-fashion", name)
    listed = ", ".join(f"`{column}`" for column in frame.columns)
    return textwrap.fill(f"Columns: {listed}.", 100) + "\n"


def limits() -> str:
    """Return the table of limits on size."""
    counts = [[what, f"{_import_from_fedsweep(name):,}"] for what, name in _SIZE_LIMITS.items()]
    sizes = [[what, byte_size(_import_from_fedsweep(name))] for what, name in _BYTE_LIMITS.items()]
    return table(["What", "At most"], counts + sizes)


def regenerated(page: str) -> str:
    """Return the text of a page, with each generated part written afresh."""
    writers: dict[str, Callable[..., str]] = {
        "commands": commands,
        "keys": keys,
        "columns": columns,
        "limits": limits,
    }

    def rewrite(part: re.Match[str]) -> str:
        kind, *arguments = part[2].split()
        return f"{part[1]}\n{writers[kind](*arguments)}\n{part[3]}"

    return _GENERATED.sub(rewrite, page)


def main() -> None:
    """Bring every page of the reference up to date."""
    for path in (ROOT / "docs" / "reference").glob("*.md"):
        path.write_text(regenerated(path.read_text("utf-8")), "utf-8")


if __name__ == "__main__":
    main()
