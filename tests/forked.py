"""The command line in a fork of a process that has the large libraries loaded already.

Importing them is most of what a small command costs. Each command still gets a process of its own.
"""

import multiprocessing
import os
import subprocess
import sys
import tempfile
from pathlib import Path

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    [
        *("fedsweep.cli", "ray", "torch", "seaborn", "scipy.optimize", "jinja2"),
        *("mlflow.store.tracking.sqlalchemy_store", "alembic.command"),
        *("flwr.serverapp.strategy", "flwr.server.strategy"),
    ]
)


def _main(args, env, cwd, printed):
    os.environ.clear()
    os.environ.update(env)
    os.chdir(cwd)
    tempfile.tempdir = None
    for descriptor, path in enumerate(printed, 1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_APPEND), descriptor)
    sys.argv = ["fedsweep", *args]
    from fedsweep.cli import main

    main()


def run_forked(args, env=None, cwd=None):
    with tempfile.NamedTemporaryFile() as out, tempfile.NamedTemporaryFile() as err:
        given = args, dict(env or os.environ), cwd or Path.cwd(), (out.name, err.name)
        process = _CONTEXT.Process(target=_main, args=given)
        process.start()
        process.join(600)
        process.kill()
        process.join()
        printed = (Path(file.name).read_text() for file in (out, err))
        return subprocess.CompletedProcess(args, process.exitcode, *printed)
