"""Options that commands take from the models that check them, so that each is listed once."""

import inspect
import pkgutil
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import click
from typer.core import TyperCommand, TyperOption

TABLES_PANEL = "Reading tables"


class Command(TyperCommand):
    """A command whose function takes further options as keywords, and only those that were given.

    They are listed when the command is used, so ``fedsweep --help`` imports none of the models.
    """

    @staticmethod
    def more() -> Iterable[TyperOption]:
        return ()

    def make_context(self, *args: Any, **settings: Any) -> click.Context:
        self.further = list(type(self).more())
        self.params = [*self.further, *self.params]
        return super().make_context(*args, **settings)

    def parse_args(self, context: click.Context, args: list[str]) -> list[str]:
        """Click would keep only the last value of an option that is given twice."""
        given = Counter(self.make_parser(context).parse_args(list(args))[2])
        for each, count in given.items():
            if count > 1 and isinstance(each, click.Option) and not (each.multiple or each.is_flag):
                context.fail(f"{each.opts[0]} is given {count} times, and it takes one value.")
        return super().parse_args(context, args)

    def invoke(self, context: click.Context) -> Any:
        for each in self.further:
            if context.params[each.name] in (None, ()):
                del context.params[each.name]
        return super().invoke(context)


def with_options(more: Callable[[], Iterable[TyperOption]]) -> Callable[[Any], Any]:
    """Decorate a function that ends in ``**options``."""

    def decorate(function: Any) -> Any:
        *own, _ = inspect.signature(function).parameters.values()
        function.__signature__ = inspect.Signature(own)
        function.command = type("Command", (Command,), {"more": more})
        return function

    return decorate


def option(name: str, metavar: str | None, help: str, **settings: Any) -> TyperOption:
    """An option for a keyword. Without a ``metavar``, it is a switch."""
    flag = name.replace("_", "-")
    flags = f"--{flag}/--no-{flag}" if settings.pop("negatable", False) else f"--{flag}"
    return TyperOption(
        param_decls=[name, flags],
        metavar=metavar,
        help=help,
        is_flag=None if metavar else True,
        default=None,
        **settings,
    )


def options_of(
    path: str, panel: str | None = None, without: Iterable[str] = ()
) -> Iterator[TyperOption]:
    """The options of the pydantic model at this import path within fedsweep."""
    from fedsweep.yamlfile import leaves

    for name, field in pkgutil.resolve_name(f"fedsweep.{path}").model_fields.items():
        if field.description and name not in without:
            kinds, extra = set(leaves(field.annotation)), field.json_schema_extra
            default = f" Default: {field.default}." * bool(type(field.default) in (int, float, str))
            yield option(
                *(name, extra["metavar"], field.description + default),
                type=None if str in kinds else next((k for k in (int, float) if k in kinds), None),
                multiple=extra["repeats"],
                negatable=not extra["metavar"] and field.default is None,
                rich_help_panel=panel,
            )
