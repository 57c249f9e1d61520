"""Builds commands' options from the models that validate them, so that each is listed once."""

import inspect
import pkgutil
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import click
from typer.core import TyperCommand, TyperOption

TABLES_PANEL = "Reading tables"


class Command(TyperCommand):
    """A command with extra options, which its function gets as keywords only if they were given.

    The extra options are built when the command is used, so ``fedsweep --help`` imports none of the
    models that define them.
    """

    @staticmethod
    def build_extra_options() -> Iterable[TyperOption]:
        """Return command-line options to add to those that Typer makes from a function's signature.

        This base class returns none. The decorator ``with_options`` makes subclasses that override
        it.
        """
        return ()

    def make_context(self, *args: Any, **settings: Any) -> click.Context:
        """Parse a command's arguments into a Click context, after adding its extra options.

        The extra options are those from ``build_extra_options``, which the signature of the
        command's function does not list. They are built only now, so that their imports do not slow
        other commands. All arguments go to Click's own method.
        """
        self.extra_options = list(type(self).build_extra_options())
        self.params = [*self.extra_options, *self.params]
        return super().make_context(*args, **settings)

    def format_help(self, context: click.Context, formatter: click.HelpFormatter) -> None:
        """Print the help, with its paragraphs wrapped to the terminal's width."""
        # Typer would keep the docstring's line breaks. Click's \b marks those that matter.
        self.help = "\n\n".join(
            paragraph if paragraph.startswith("\b") else paragraph.replace("\n", " ")
            for paragraph in (self.help or "").split("\n\n")
        )
        super().format_help(context, formatter)

    def parse_args(self, context: click.Context, args: list[str]) -> list[str]:
        """Parse the arguments, and refuse an option that takes one value but is given twice."""
        # Click by itself would silently keep the last value.
        _, _, given = self.make_parser(context).parse_args(list(args))
        for parameter, count in Counter(given).items():
            if not isinstance(parameter, click.Option) or parameter.multiple or parameter.is_flag:
                continue
            if count > 1:
                context.fail(f"{parameter.opts[0]} is given {count} times, and it takes one value.")
        return super().parse_args(context, args)

    def invoke(self, context: click.Context) -> Any:
        """Call the command's function with the options in ``context``, and return its result.

        Options from ``build_extra_options``, which reach the function as ``**options``, are left
        out if the user did not give them.
        """
        for extra in self.extra_options:
            if context.params[extra.name] in (None, ()):
                del context.params[extra.name]
        return super().invoke(context)


def with_options(build_options: Callable[[], Iterable[TyperOption]]) -> Callable[[Any], Any]:
    """Return a decorator that gives a command the extra options that ``build_options`` returns.

    The command's function must end in ``**options``, where it receives those that were given.
    """

    def decorate(function: Any) -> Any:
        """Hide ``**options`` from Typer, and attach a class of command that adds the options."""
        *named_parameters, _ = inspect.signature(function).parameters.values()
        function.__signature__ = inspect.Signature(named_parameters)
        function.command = type("Command", (Command,), {"build_extra_options": build_options})
        return function

    return decorate


def keyword_option(
    name: str, metavar: str | None, help: str, negatable: bool = False, **settings: Any
) -> TyperOption:
    """Return the option ``--some-name`` for the keyword ``some_name``, with a default of None.

    Without a ``metavar`` it is a switch, and a ``negatable`` switch also has ``--no-some-name``.
    """
    flag = name.replace("_", "-")
    flags = f"--{flag}/--no-{flag}" if negatable else f"--{flag}"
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
    """Yield an option for each field of a pydantic model that has a description.

    ``path`` names the model within fedsweep, as in "vertical.config:PayoutConfig". ``panel`` is the
    heading under which --help lists the options, and ``without`` names fields to leave out.
    """
    from fedsweep.yamlfile import annotation_leaves

    model = pkgutil.resolve_name(f"fedsweep.{path}")
    for name, field in model.model_fields.items():
        if not field.description or name in without:
            continue
        metavar = field.json_schema_extra["metavar"]
        description = field.description
        if type(field.default) in (int, float, str):
            description += f" Default: {field.default}."
        yield keyword_option(
            name,
            metavar,
            description,
            negatable=not metavar and field.default is None,
            type=_number_type(set(annotation_leaves(field.annotation))),
            multiple=field.json_schema_extra["repeats"],
            rich_help_panel=panel,
        )


def _number_type(allowed: set[Any]) -> type | None:
    """Return the type that a command-line option's text should be parsed to: int, float or None.

    ``allowed`` is the set of types in the annotation of the option's config field. The result is
    None, which keeps the text as it is, if they include str or no type of number. Otherwise int is
    preferred to float.
    """
    if str in allowed:
        return None
    if int in allowed:
        return int
    return float if float in allowed else None
