"""Run the app as a real Flower deployment on this machine: a SuperLink and three SuperNodes.

    python workflows/flower_app/run_locally.py OUT [--rounds N]

Everything listens on loopback, installs nothing, and ends with this script.
"""

import argparse
import contextlib
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import fedsweep
from fedsweep.api.types import Recorded

SITES = 3


def free_ports(count: int) -> list[int]:
    with contextlib.ExitStack() as stack:
        held = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [server.getsockname()[1] for server in held]


@contextlib.contextmanager
def running(*command: object, port: int) -> Iterator[subprocess.Popen[bytes]]:
    local = ["--insecure", "--host", "127.0.0.1", "--port", port]
    words = [str(word) for word in (*command, *local)]
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        process = subprocess.Popen(words, stdout=log, stderr=log)
        try:
            yield process
        finally:
            if process.poll() is not None:  # It ended by itself, so its log says why.
                log.seek(0)
                sys.stderr.write(log.read())
            process.terminate()
            process.wait()


def wait_for(port: int, process: subprocess.Popen[bytes]) -> None:
    while process.poll() is None:
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return
        time.sleep(0.2)
    sys.exit("The SuperLink did not start.")


def recordings(out: Path) -> list[Recorded]:
    return fedsweep.status(out).get("recordings", []) if (out / "sweep.json").exists() else []


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    out = options.out.absolute()
    before = len(recordings(out))
    link, *nodes = free_ports(1 + SITES)
    with contextlib.ExitStack() as stack:
        home = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        (home / "config.toml").write_text(
            f'[superlink.here]\naddress = "127.0.0.1:{link}"\ninsecure = true\n'
        )
        (home / "run.toml").write_text(f"rounds = {options.rounds}\nout = '''{out}'''\n")
        os.environ["FLWR_HOME"] = str(home)
        os.environ["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
        address, server = f"127.0.0.1:{link}", ["--disable-runtime-dependency-installation"]
        wait_for(link, stack.enter_context(running("flower-superlink", *server, port=link)))
        for site, port in enumerate(nodes):
            client = ["--superlink", address, "--node-config", f"partition-id={site}"]
            stack.enter_context(running("flower-supernode", *client, port=port))
        run = ["flwr", "run", Path(__file__).parent, "here", "--stream", "-c", home / "run.toml"]
        subprocess.run(list(map(str, run)), stdout=sys.stderr, check=True)
    if len(found := recordings(out)) == before:
        sys.exit("The run recorded nothing; its log is above.")
    print(f"Recorded {found[-1]['rounds']} rounds in {out}, as replicate {found[-1]['replicate']}")


if __name__ == "__main__":
    main()
