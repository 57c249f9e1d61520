"""A Python that starts with the large libraries imported, for the processes that tests start.

Importing PyTorch, Ray and MLflow is most of what a small command, a Ray worker or an MLflow server
costs. So a server imports them once. The executable from ``serving`` asks it to fork, and hands
over its arguments, environment and files. The fork gets the executable's signals, and dies with it.

A test of what is imported, of the process tree, or of variables that a library reads on import
needs ``tests.support.FRESH_PYTHON`` instead.
"""

import contextlib
import marshal
import os
import signal
import socket
import sys

_FORWARDED = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_LIBRARIES = """
fedsweep torch torch._dynamo numba polars pydantic typer rich.progress jinja2 scipy.optimize
scipy.stats sklearn.datasets seaborn matplotlib.backends.backend_pdf flwr.serverapp.strategy
flwr.server.strategy ray ray.tune ray.dashboard.agent mlflow.store.tracking.sqlalchemy_store
mlflow.cli alembic.command uvicorn fastapi
"""


@contextlib.contextmanager
def serving():
    """Yields the path of the executable."""
    import subprocess
    import tempfile
    from pathlib import Path

    with tempfile.TemporaryDirectory(prefix="warm-") as folder:
        python, address = Path(folder, "python"), f"{folder}/socket"
        python.write_text(
            f"#!{os.path.realpath(sys.executable)} -IS\n"
            # A program that limits its own memory must not start with the libraries.
            f"import os, sys; real = {sys.executable!r}\n"
            "if sys.argv[1:2] == ['-P']: os.execv(real, [real, *sys.argv[1:]])\n"
            f"sys.path.append({str(Path(__file__).parent)!r})\n"
            f"import warm; warm.ask({address!r})\n"
        )
        python.chmod(0o700)
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(address)
            listener.listen(64)
            command = [sys.executable, __file__, str(listener.fileno()), str(python)]
            server = subprocess.Popen(command, pass_fds=[listener.fileno()], stdin=subprocess.PIPE)
        with server:  # It ends when its input is closed.
            yield str(python)


def ask(address):
    """Run this command line in a fork of the server, and end as that does."""
    files = []
    for number in map(int, os.listdir("/dev/fd")):  # noqa: PTH208
        with contextlib.suppress(OSError):  # The listing's own is closed again.
            os.fstat(number)
            files.append(number)
    blocked = list(map(int, signal.pthread_sigmask(signal.SIG_BLOCK, [])))
    request = marshal.dumps((sys.argv[1:], dict(os.environ), os.getcwd(), files, blocked))  # noqa: PTH109
    with socket.socket(socket.AF_UNIX) as server:
        server.connect(address)
        socket.send_fds(server, [len(request).to_bytes(4)], files)
        server.sendall(request)
        for each in _FORWARDED:
            signal.signal(each, lambda number, _: server.send(bytes([number])))
        status = int(server.recv(16) or 1)
    if status < 0:
        with contextlib.suppress(OSError):
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    os._exit(status)


def _serve(listener):
    """Returns only in a fork that is to run a command, with the request for it."""
    import select

    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
        client, _ = listener.accept()
        if os.fork():
            client.close()
            continue
        listener.close()
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        size, received, _, _ = socket.recv_fds(client, 4, 200)
        request = marshal.loads(client.recv(int.from_bytes(size), socket.MSG_WAITALL))
        os.setsid()
        if not (child := os.fork()):
            client.close()
            os.setsid()
            return *request, received
        for descriptor in received:
            os.close(descriptor)
        _watch(child, client)
    os._exit(0)


def _watch(child, client):
    import threading

    def forward():
        with contextlib.suppress(OSError):
            while number := client.recv(1):
                os.kill(child, number[0])
        with contextlib.suppress(OSError):
            os.kill(child, 0)  # Unless it has ended, its executable was killed, perhaps as a group.
            os.killpg(child, signal.SIGKILL)

    threading.Thread(target=forward, daemon=True).start()
    with contextlib.suppress(OSError):
        client.send(b"%d" % os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    os._exit(0)


def _run(arguments, environment, folder, numbers, blocked, received):
    """Do what ``python ARGUMENTS`` would."""
    import fcntl
    import runpy
    import tempfile

    moved = [fcntl.fcntl(descriptor, fcntl.F_DUPFD, 500) for descriptor in received]
    for descriptor in received:
        os.close(descriptor)
    for descriptor, number in zip(moved, numbers, strict=True):
        os.dup2(descriptor, number)
        os.close(descriptor)
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(folder)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.pthread_sigmask(signal.SIG_SETMASK, blocked)
    tempfile.tempdir = None
    sys.modules["numpy.random"].seed()
    sys.path[:0] = filter(None, environment.get("PYTHONPATH", "").split(os.pathsep))
    first, *rest = arguments[arguments[0] == "-u" :]
    if first == "-m":
        sys.argv, sys.path[:0] = rest, [folder]
        runpy.run_module(rest[0], run_name="__main__", alter_sys=True)
    elif first == "-c":
        sys.argv, sys.path[:0] = [first, *rest[1:]], [""]
        exec(rest[0], {"__name__": "__main__"})
    else:
        sys.argv, sys.path[:0] = [first, *rest], [os.path.dirname(first)]  # noqa: PTH120
        runpy.run_path(first, run_name="__main__")


def _exit_status(request):
    try:
        _run(*request)
    except SystemExit as stop:
        if not isinstance(stop.code, int | None):
            print(stop.code, file=sys.stderr)
            return 1
        return stop.code or 0
    except BaseException:
        sys.excepthook(*sys.exc_info())
        return 1
    return 0


def main():
    import atexit
    import gc
    import importlib
    import select
    import threading

    listener, sys.executable = socket.socket(fileno=int(sys.argv[1])), sys.argv[2]
    if sys.stdin in select.select([listener, sys.stdin], [], [])[0]:
        return  # No test needed it.
    del sys.path[0]
    gc.disable()
    for name in _LIBRARIES.split():
        importlib.import_module(name)
    gc.freeze()
    gc.set_threshold(100_000)
    gc.enable()
    status = _exit_status(_serve(listener))
    # All of Python's shutdown but the freeing of those libraries, which takes most of a second.
    threading._shutdown()
    atexit._run_exitfuncs()
    for stream in sys.stdout, sys.stderr:
        stream.flush()
    os._exit(status)


if __name__ == "__main__":
    main()
