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
scipy.stats sklearn.datasets sklearn.linear_model seaborn matplotlib.backends.backend_pdf
fontTools.subset flwr.serverapp.strategy flwr.server.strategy flwr.cli.app flwr.supernode.cli
flwr.superlink.cli flwr.supercore.cli ray ray.tune
ray.dashboard.agent ray.dashboard.head ray._private.runtime_env.agent.runtime_env_agent
ray.scripts.scripts aiohttp.web mlflow.store.tracking.sqlalchemy_store mlflow.cli alembic.command
uvicorn fastapi fedsweep.cli fedsweep.api.run fedsweep.api.value fedsweep.sweep.report.page
fedsweep.runner.scheduler fedsweep.sweep.study fedsweep.sweep.executor
fedsweep.training.backends.cpu.backend fedsweep.flower.rule
"""
_COMMANDS = "fedsweep", "ray", "flwr*", "flower-*"


@contextlib.contextmanager
def serving():
    """Yields the path of the executable. Beside it are such forms of the ``_COMMANDS``."""
    import subprocess
    import tempfile
    from pathlib import Path

    with tempfile.TemporaryDirectory(prefix="warm-") as folder:
        python, address = Path(folder, "python"), f"{folder}/socket"
        scripts = (path for name in _COMMANDS for path in Path(sys.executable).parent.glob(name))
        programs = {"python": [], "python3": []} | {path.name: [str(path)] for path in scripts}
        for name, script in programs.items():
            Path(folder, name).write_text(
                f"#!{os.path.realpath(sys.executable)} -IS\n"
                # A program that limits its own memory must not start with the libraries.
                f"import os, sys; real = {sys.executable!r}\n"
                "if sys.argv[1:2] == ['-P']: os.execv(real, [real, *sys.argv[1:]])\n"
                f"sys.path.append({str(Path(__file__).parent)!r})\n"
                f"import warm; warm.ask({address!r}, {script} + sys.argv[1:])\n"
            )
            Path(folder, name).chmod(0o700)
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(address)
            listener.listen(64)
            command = [sys.executable, __file__, str(listener.fileno()), str(python)]
            server = subprocess.Popen(command, pass_fds=[listener.fileno()], stdin=subprocess.PIPE)
        with server:  # It ends when its input is closed.
            yield str(python)


def ask(address, arguments):
    """Run this command line in a fork of the server, and end as that does."""
    files = []
    for number in map(int, os.listdir("/dev/fd")):  # noqa: PTH208
        with contextlib.suppress(OSError):  # The listing's own is closed again.
            os.fstat(number)
            files.append(number)
    blocked = list(map(int, signal.pthread_sigmask(signal.SIG_BLOCK, [])))
    request = marshal.dumps((arguments, dict(os.environ), os.getcwd(), files, blocked))  # noqa: PTH109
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

    clients, (ended, wake) = {}, socket.socketpair()
    wake.setblocking(False)
    signal.set_wakeup_fd(wake.fileno())
    signal.signal(signal.SIGCHLD, lambda *_: None)
    while sys.stdin not in (
        ready := select.select([sys.stdin, listener, ended, *clients.values()], [], [])[0]
    ):
        if ended in ready:
            ended.recv(4096)
        for child, client in list(clients.items()):
            if not _goes_on(child, client, client in ready):
                clients.pop(child).close()
        if listener in ready:
            client, _ = listener.accept()
            size, received, _, _ = socket.recv_fds(client, 4, 200)
            request = client.recv(int.from_bytes(size), socket.MSG_WAITALL)
            if not (child := os.fork()):
                os.setsid()
                signal.set_wakeup_fd(-1)
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                for each in listener, ended, wake, client, *clients.values():
                    each.close()
                return *marshal.loads(request), received
            clients[child] = client
            for descriptor in received:
                os.close(descriptor)
    for child in clients:
        _kill(child)
    os._exit(0)


def _goes_on(child, client, has_spoken):
    """Pass a signal from the executable to its fork, or the fork's exit status back."""
    done, status = os.waitpid(child, os.WNOHANG)
    with contextlib.suppress(OSError):
        if done:
            client.send(b"%d" % os.waitstatus_to_exitcode(status))
            return False
        if not has_spoken:
            return True
        if number := client.recv(1):
            os.kill(child, number[0])
            return True
    if not done:  # Its executable was killed, perhaps as a group.
        _kill(child)
    return False


def _kill(child):
    for kill in os.killpg, os.kill:  # It may not have a group of its own yet.
        with contextlib.suppress(ProcessLookupError):
            kill(child, signal.SIGKILL)
    os.waitpid(child, 0)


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
