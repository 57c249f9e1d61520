"""Commands that plan, run and watch sweeps."""

import contextlib
import json
import shlex
import shutil
import sys
import textwrap
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

import fedsweep
from fedsweep.errors import counted, duration, headline, printable, printable_lines
from fedsweep.signals import wait_until

_MOST_TITLES = 8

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


def pairs(settings: list[str] | None, option: str) -> dict[str, list[Any]]:
    """Each key's values, from options of the form KEY=VALUE."""
    from fedsweep.yamlfile import parse_value

    found: dict[str, list[Any]] = {}
    for setting in settings or ():
        key, equals, value = setting.partition("=")
        if not equals or not key.strip():
            raise fedsweep.InputError(f"{option} takes KEY=VALUE, not {setting!r}")
        found.setdefault(key.strip(), []).append(parse_value(value))
    return found


def assignments(settings: list[str] | None, option: str = "--set") -> dict[str, Any]:
    found = pairs(settings, option)
    for key in (key for key, values in found.items() if len(values) > 1):
        raise fedsweep.InputError(f"{option} gives {key} twice, and it takes one value")
    return {key: value for key, (value,) in found.items()}


def command(*words: object) -> str:
    """A command to paste, spelt the way this one was called."""
    called = Path(sys.argv[0])
    on_path = called.name != "fedsweep" or shutil.which("fedsweep") == str(called.absolute())
    return shlex.join(["fedsweep" if on_path else sys.argv[0], *map(str, words)])


def nearby(path: Path) -> Path:
    """The path from the current folder, if it lies within that."""
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path


@contextlib.contextmanager
def resumable() -> Iterator[None]:
    """On an interrupt or a failed write, say how to go on."""
    again = f"Finished shards are saved. To resume: {command(*sys.argv[1:])}"
    try:
        yield
    except KeyboardInterrupt:
        with contextlib.suppress(OSError):  # After SIGHUP there is no terminal.
            print(f"\nInterrupted. {again}", file=sys.stderr)
        raise typer.Exit(130) from None
    except OSError as error:
        raise OSError(f"{error.strerror or error}. {again}") from error


def init(folder: Annotated[Path, typer.Argument(metavar="[DIR]")] = Path()) -> None:
    """Copy the example configs and cluster.yaml out for editing."""
    written = fedsweep.init(folder)
    print(
        "\n".join(map(str, written)) or "The examples are there already, and were left as they are."
    )
    print(f"Next: {command('run', folder / 'configs' / 'quickstart.yaml')}", file=sys.stderr)


def plan(config: Config, settings: Settings = None, as_json: AsJson = False) -> None:
    """Count a config's runs, shards and work, and say what it cannot show."""
    counts = fedsweep.plan(config, assignments(settings))
    if as_json:
        print(json.dumps(counts, indent=2))
        return
    print(counts["name"])
    for key, count in counts.items():
        if isinstance(count, int):
            print(f"  {key.replace('_', ' '):<18}{count:>18,}")
    _print_cautions(counts["cautions"])


def _print_cautions(cautions: list[str]) -> None:
    for caution in cautions:
        print(textwrap.fill(f"Note: {caution}", 100, subsequent_indent="  "))


def check(
    config: Config, address: Address = None, settings: Settings = None, as_json: AsJson = False
) -> None:
    """Read the data, try the work on each kind of node, and say how long `run` will take."""
    overrides = assignments(settings)
    with contextlib.redirect_stdout(sys.stderr):  # A user's model may print.
        found = fedsweep.check(config, address=address, overrides=overrides)
    if as_json:
        print(json.dumps(found, indent=2))
        return
    runs, shards = counted(found["runs"], "run"), counted(found["shards"], "shard")
    print(f"{found['name']}: {runs} in {shards}")
    for name, facts in found["datasets"].items():
        print(f"  {name}: {', '.join(f'{key} {_shown(value)}' for key, value in facts.items())}")
    for node in found["nodes"]:
        print(
            f"  {node['count']} × {node['kind']}: {counted(node['slots'], 'shard')} at once; "
            f"one such node trains it all in {duration(node['node_seconds'])}"
        )
    parts = ", ".join(f"{name} {duration(s)}" for name, s in found["parts"].items() if s >= 1)
    print(f"About {duration(found['seconds'])} on the nodes now running ({parts}).")
    _print_cautions(found["cautions"])


def _shown(fact: object) -> str:
    if isinstance(fact, list):
        return "×".join(map(str, fact))
    return f"{fact:,}" if isinstance(fact, int) else str(fact)


def run(
    config: Config,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Default: sweeps/<config's file name>.")
    ] = None,
    address: Address = None,
    settings: Settings = None,
    no_report: NoReport = False,
) -> None:
    """Run what is missing, log it to MLflow, write the report."""
    overrides = assignments(settings)
    with resumable():
        state = fedsweep.run(
            config, out, address=address, overrides=overrides, report=not no_report
        )
    _conclude(state, address)


def rerun(
    folder: Folder,
    shard: Annotated[str | None, typer.Option(metavar="ID", help="Only this shard.")] = None,
    address: Address = None,
    settings: Settings = None,
    no_report: NoReport = False,
    tracking_uri: TrackingUri = None,
) -> None:
    """Run failed and missing shards again, or widen the sweep with --set.

    This runs the folder's code, so you must trust it.
    """
    options: dict[str, Any] = {"overrides": assignments(settings), "report": not no_report}
    with resumable():
        state = fedsweep.rerun(folder, shard, address=address, tracking_uri=tracking_uri, **options)
    _conclude(state, address)


def _conclude(state: Mapping[str, Any], address: str | None) -> None:
    folder = nearby(Path(state["folder"]))
    if "summary" in state:
        print(state["summary"], end="\n\n")
    _print_status(state)
    if "report" in state:
        print(f"Report:  {Path(state['report']).as_uri()}")
    print(f"MLflow:  {command('ui', folder)}")
    if state["runs"]["failed"]:
        print(f"Retry:   {command('rerun', folder, *(['--address', address] if address else []))}")
        raise typer.Exit(1)


def _print_status(state: Mapping[str, Any]) -> None:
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
    for each in state.get("recordings", ()):
        print(
            f"replicate {each['replicate']} of {each['strategy']}: "
            f"{counted(each['rounds'], 'round')}, {endings[each['ended']]}"
        )
    if state["superseded"]:
        print(f"{state['superseded']:,} stored runs have other settings: kept, but not reported")
    for path in state["damaged"]:
        print(f"damaged, to be run again: {path}")
    for failure in state["failures"]:
        print(
            f"shard {failure['shard']}, {len(failure['runs'])} failed: "
            f"{printable_lines(headline(failure['error']))}"
        )
        for title in failure["titles"][:_MOST_TITLES]:
            print(f"  run: {printable(title)}")
        if (more := len(failure["titles"]) - _MOST_TITLES) > 0:
            print(f"  and {more:,} more, which --json lists")


def status(folder: Folder, as_json: AsJson = False) -> None:
    """Show progress and each failure's cause. Works during a run."""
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
    """Bring MLflow up to date from the record."""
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
    """Search each strategy's settings with Ray Tune; write a config of the winners."""
    overrides = assignments(settings)
    with resumable():
        result = fedsweep.tune(config, out, address=address, overrides=overrides)
    print(result["summary"])
    print(f"\nMLflow:  {command('ui', result['folder'])}")
    print(f"Next:    {command('run', result['config'])}")
    if result["failed"]:
        raise typer.Exit(1)
