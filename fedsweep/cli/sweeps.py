"""Defines the commands that plan, run and watch sweeps, and options that commands share."""

import contextlib
import json
import shlex
import shutil
import sys
import textwrap
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, cast

import typer

import fedsweep
from fedsweep.errors import byte_size, counted, duration, headline, printable, printable_lines
from fedsweep.signals import wait_until

_MAX_RUNS_LISTED = 8

Config = Annotated[Path, typer.Argument(metavar="CONFIG", help="A sweep's YAML file.")]
Folder = Annotated[Path, typer.Argument(metavar="DIR", help="A sweep's folder.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Address = Annotated[
    str | None,
    typer.Option(metavar="HOST:PORT", help="Join this Ray cluster ('auto' on one of its nodes)."),
]
Settings = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Override a key, as in training.lr=0.01."),
]
TrackingUri = Annotated[
    str | None,
    typer.Option(metavar="URI", help="Log to this MLflow, and remember that you allow it."),
]
NoReport = Annotated[bool, typer.Option("--no-report", help="Do not write the report.")]


def parse_key_values(settings: list[str] | None, option: str) -> dict[str, list[Any]]:
    """Parse command-line KEY=VALUE strings into a list of values for each key.

    Values are read as YAML, so ``["alpha=1", "alpha=10"]`` gives ``{"alpha": [1, 10]}``. ``option``
    is the flag that they came with, such as "--where", for error messages.
    """
    from fedsweep.yamlfile import parse_value

    values_by_key: dict[str, list[Any]] = {}
    for setting in settings or ():
        key, equals, value = setting.partition("=")
        if not equals or not key.strip():
            raise fedsweep.InputError(f"{option} takes KEY=VALUE, not {setting!r}")
        values_by_key.setdefault(key.strip(), []).append(parse_value(value))
    return values_by_key


def parse_assignments(settings: list[str] | None, option: str = "--set") -> dict[str, Any]:
    """Parse command-line KEY=VALUE strings into a dict, and refuse a key that is given twice.

    Values are read as YAML, so ``["training.lr=0.01"]`` gives ``{"training.lr": 0.01}``. ``option``
    is the flag that they came with, for error messages.
    """
    assigned = {}
    for key, values in parse_key_values(settings, option).items():
        if len(values) > 1:
            raise fedsweep.InputError(f"{option} gives {key} twice, and it takes one value")
        assigned[key] = values[0]
    return assigned


def shell_command(*words: object) -> str:
    """Return a fedsweep command to paste into a shell, with the program named as it was called."""
    called = Path(sys.argv[0])
    on_path = called.name != "fedsweep" or shutil.which("fedsweep") == str(called.absolute())
    return shlex.join(["fedsweep" if on_path else sys.argv[0], *map(str, words)])


def relative_to_cwd(path: Path) -> Path:
    """Return a path relative to the current folder if it lies within that, or else unchanged."""
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path


@contextlib.contextmanager
def explain_how_to_resume() -> Iterator[None]:
    """Tell the user how to resume if the ``with`` block is interrupted or raises an OSError."""
    advice = f"Finished shards are saved. To resume: {shell_command(*sys.argv[1:])}"
    try:
        yield
    except KeyboardInterrupt:
        with contextlib.suppress(OSError):  # After SIGHUP there is no terminal.
            print(f"\nInterrupted. {advice}", file=sys.stderr)
        raise typer.Exit(130) from None
    except OSError as error:
        raise OSError(f"{error.strerror or error}. {advice}") from error


def init(folder: Annotated[Path, typer.Argument(metavar="[DIR]")] = Path()) -> None:
    """Copy the example configs and cluster.yaml into a folder, for editing."""
    written = fedsweep.init(folder)
    for path in written:
        print(path)
    if not written:
        print("The examples are there already, and were left as they are.")
    print(f"Next: {shell_command('run', folder / 'configs' / 'quickstart.yaml')}", file=sys.stderr)


def plan(config: Config, settings: Settings = None, as_json: AsJson = False) -> None:
    """Count the training runs and the work that a sweep's config asks for, without running it.

    It also warns of questions that the sweep's results will not be able to answer.
    """
    with contextlib.redirect_stdout(sys.stderr):  # A user's strategy may print.
        counts = fedsweep.plan(config, parse_assignments(settings))
    if as_json:
        print(json.dumps(counts, indent=2))
        return
    print(counts["name"])
    for key, count in counts.items():
        if key == "saved_model_bytes":
            print(f"  {'disk for models':<18}{byte_size(cast(int, count)):>18}")
        elif isinstance(count, int):
            print(f"  {key.replace('_', ' '):<18}{count:>18,}")
    _print_cautions(counts["cautions"])


def _print_cautions(cautions: list[str]) -> None:
    """Print each warning about a sweep's setup after "Note:", wrapped to 100 columns."""
    for caution in cautions:
        print(textwrap.fill(f"Note: {caution}", 100, subsequent_indent="  "))


def check(
    config: Config, address: Address = None, settings: Settings = None, as_json: AsJson = False
) -> None:
    """Estimate how long `run` will take, by timing short samples of a sweep's training.

    It reads the sweep's data first, and times the samples on each kind of node in the cluster.
    """
    overrides = parse_assignments(settings)
    with contextlib.redirect_stdout(sys.stderr):  # A user's model may print.
        estimate = fedsweep.check(config, address=address, overrides=overrides)
    if as_json:
        print(json.dumps(estimate, indent=2))
    else:
        _print_estimate(estimate)


def _print_estimate(estimate: Mapping[str, Any]) -> None:
    """Print what ``check`` found: the datasets, the nodes, and how long the sweep will take."""
    runs = counted(estimate["runs"], "run")
    shards = counted(estimate["shards"], "shard")
    print(f"{estimate['name']}: {runs} in {shards}")
    for name, facts in estimate["datasets"].items():
        description = ", ".join(_describe_fact(key, fact) for key, fact in facts.items())
        print(f"  {name}: {description}")
    for node in estimate["nodes"]:
        print(
            f"  {counted(node['count'], 'node')} with {node['kind']}. One such node runs "
            f"{counted(node['slots'], 'shard')} at once, and would need "
            f"{duration(node['node_seconds'])} for all rounds, without start-up and logging."
        )
    if estimate["memory_bytes"]:
        print(f"  A worker takes up to about {byte_size(estimate['memory_bytes'])} of memory.")
    parts = ", ".join(
        f"{name} {duration(seconds)}" for name, seconds in estimate["parts"].items() if seconds >= 1
    )
    print(f"About {duration(estimate['seconds'])} on the nodes now running ({parts}).")
    _print_cautions(estimate["cautions"])


def _describe_fact(key: str, fact: object) -> str:
    """Return a phrase for one fact about a dataset, such as "train 60,000" or "shape 1×28×28"."""
    if key == "labels":
        return "numeric labels"
    if isinstance(fact, list):
        return f"{key} {'×'.join(map(str, fact))}"
    return f"{key} {fact:,}" if isinstance(fact, int) else f"{key} {fact}"


def run(
    config: Config,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Default: sweeps/<config's file name>.")
    ] = None,
    address: Address = None,
    settings: Settings = None,
    no_report: NoReport = False,
) -> None:
    """Compute a sweep's missing runs, log them to MLflow, and write the report."""
    overrides = parse_assignments(settings)
    with explain_how_to_resume():
        state = fedsweep.run(
            config, out, address=address, overrides=overrides, report=not no_report
        )
    _print_outcome(state, address)


def rerun(
    folder: Folder,
    shard: Annotated[str | None, typer.Option(metavar="ID", help="Only this shard.")] = None,
    address: Address = None,
    settings: Settings = None,
    no_report: NoReport = False,
    tracking_uri: TrackingUri = None,
) -> None:
    """Compute a sweep's failed and missing runs again, or add runs to the sweep with --set.

    A shard is a batch of runs that one worker computes together. This runs the folder's code, so
    you must trust it.
    """
    overrides = parse_assignments(settings)
    with explain_how_to_resume():
        state = fedsweep.rerun(
            folder,
            shard,
            address=address,
            overrides=overrides,
            report=not no_report,
            tracking_uri=tracking_uri,
        )
    _print_outcome(state, address)


def _print_outcome(state: Mapping[str, Any], address: str | None) -> None:
    """Print a sweep's summary, its status and what to do next. Exit with 1 if any run failed.

    ``state`` is what ``fedsweep.run`` or ``fedsweep.rerun`` returns. ``address`` is that of the Ray
    cluster, if one was given, and is repeated in the suggested command to retry.
    """
    folder = relative_to_cwd(Path(state["folder"]))
    if "summary" in state:
        print(state["summary"], end="\n\n")
    _print_status(state)
    if "report" in state:
        print(f"Report:  {Path(state['report']).as_uri()}")
    print(f"MLflow:  {shell_command('ui', folder)}")
    if state["runs"]["failed"]:
        cluster = ["--address", address] if address else []
        print(f"Retry:   {shell_command('rerun', folder, *cluster)}")
        raise typer.Exit(1)


def _print_status(state: Mapping[str, Any]) -> None:
    """Print how many of a sweep's runs are done, failed and pending, and any problems.

    ``state`` is what ``fedsweep.status`` returns. Any training that was recorded from Flower is
    listed with its rounds, and so are damaged files and the cause of each failure.
    """
    runs = state["runs"]
    diverged = f" ({state['diverged']:,} diverged)" if state["diverged"] else ""
    print(
        f"{state['name']}: {runs['done']:,} of {runs['total']:,} runs done{diverged}, "
        f"{runs['failed']:,} failed, {runs['pending']:,} pending"
    )
    endings = {
        True: "ended",
        False: "not ended, so still running or interrupted",
        None: "not known to have ended",
    }
    for recording in state.get("recordings", ()):
        print(
            f"replicate {recording['replicate']} of {recording['strategy']}: "
            f"{counted(recording['rounds'], 'round')}, {endings[recording['ended']]}"
        )
    if state["superseded"]:
        print(f"{state['superseded']:,} stored runs have other settings: kept, but not reported")
    for path in state["damaged"]:
        print(f"damaged, to be run again: {path}")
    for failure in state["failures"]:
        _print_failure(failure)


def _print_failure(failure: Mapping[str, Any]) -> None:
    """Print the error that stopped a shard, which is a batch of runs computed together.

    ``failure`` has the ``shard``'s id, the ``error``, and the failed ``runs`` with their
    ``titles``, of which the first few are listed.
    """
    print(
        f"shard {failure['shard']}, {len(failure['runs'])} failed: "
        f"{printable_lines(headline(failure['error']))}"
    )
    for title in failure["titles"][:_MAX_RUNS_LISTED]:
        print(f"  run: {printable(title)}")
    unlisted = len(failure["titles"]) - _MAX_RUNS_LISTED
    if unlisted > 0:
        print(f"  and {unlisted:,} more, which --json lists")


def status(folder: Folder, as_json: AsJson = False) -> None:
    """Show a sweep's progress and the cause of each failure, even while it runs."""
    state = fedsweep.status(folder)
    if as_json:
        print(json.dumps(state, indent=2))
    else:
        _print_status(state)


def ui(
    folder: Folder,
    port: Annotated[int | None, typer.Option(help="Default: 5000, or any free port.")] = None,
    tracking_uri: TrackingUri = None,
) -> None:
    """Browse the sweep's runs in MLflow, until Ctrl-C."""
    with (
        contextlib.suppress(KeyboardInterrupt),
        fedsweep.ui(folder, port, tracking_uri=tracking_uri) as link,
    ):
        print(link, flush=True)
        print("Press Ctrl-C to stop.", file=sys.stderr)
        wait_until(lambda: False)


def sync(folder: Folder, tracking_uri: TrackingUri = None) -> None:
    """Bring MLflow up to date with a sweep's stored results."""
    count = fedsweep.sync(folder, tracking_uri=tracking_uri)
    print(f"MLflow holds all {count:,} recorded runs.")


def tune(
    config: Config,
    out: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Default: sweeps/<config's file name>-search."),
    ] = None,
    address: Address = None,
    settings: Settings = None,
) -> None:
    """Search each strategy's settings with Ray Tune, and write a config with the best ones."""
    overrides = parse_assignments(settings)
    with explain_how_to_resume():
        result = fedsweep.tune(config, out, address=address, overrides=overrides)
    print(result["summary"])
    print(f"\nMLflow:  {shell_command('ui', result['folder'])}")
    print(f"Next:    {shell_command('run', result['config'])}")
    if result["failed"]:
        raise typer.Exit(1)
