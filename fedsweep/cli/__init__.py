"""Defines the command line. Each command parses its options, calls one function, and prints.

Commands import what they need when they run, which keeps ``--help`` instant.
"""

import gc
import sys
from typing import Annotated

import typer

from fedsweep import InputError, __version__
from fedsweep.cli import partners, results, sweeps, vertical
from fedsweep.cli.options import Command
from fedsweep.cli.streams import open_streams
from fedsweep.errors import printable_lines
from fedsweep.signals import interruptible

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _print_version(wanted: bool) -> None:
    """Print the version and exit, if ``--version`` was given."""
    if wanted:
        print(f"fedsweep {__version__}")
        raise typer.Exit


@app.callback()
def _global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Who contributed how much to a federation, and does that survive another strategy or seed?

    Start with: fedsweep init && fedsweep run configs/quickstart.yaml

    Or, for real partners: fedsweep value FILE... --label COL
    """


# --help lists the commands in this order.
for _command in (
    sweeps.init,
    sweeps.plan,
    sweeps.check,
    sweeps.run,
    sweeps.status,
    sweeps.rerun,
    sweeps.ui,
    sweeps.sync,
    results.report,
    results.export,
    results.payout,
    sweeps.tune,
    partners.value,
    partners.dictionary,
    partners.summary,
    partners.verify,
    partners.rename,
    vertical.divide,
    vertical.vertical,
):
    app.command(cls=getattr(_command, "command", Command))(_command)


def main() -> None:
    """Run the command line. It exits with 0 when done, 1 if some work failed, 2 on bad input."""
    # Importing Ray and MLflow makes so many objects that scanning them takes a second.
    gc.set_threshold(100_000)
    open_streams()
    try:
        with interruptible():
            app(prog_name="fedsweep")
    except (InputError, OSError) as error:
        print(printable_lines(f"fedsweep: {error}"), file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
    except ModuleNotFoundError as error:
        advice = "If this is a light install, the command needs the whole of fedsweep"
        print(f"fedsweep: {error}. {advice}", file=sys.stderr)
        sys.exit(1)
    finally:
        gc.freeze()
