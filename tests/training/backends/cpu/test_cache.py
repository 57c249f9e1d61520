"""The cache of machine code, and the checks in front of a kernel."""

import os
import subprocess
import sys

import numpy as np
import pytest

from fedsweep.cache import cached
from fedsweep.data.partition import Client
from fedsweep.training.algorithm import Algorithm
from fedsweep.training.backends.cpu import optimisers
from fedsweep.training.jobs import Job
from tests.support import FRESH_PYTHON, engine

STEP = """
import numpy as np
from fedsweep.training.backends.cpu import compiler, optimisers
compile_it = compiler._compile
compiler._compile = lambda *args: print("compiled") or compile_it(*args)
weights, gradient, state = np.ones((3, 16), np.float32)
optimisers.sgd(16).on(np.array([0.25, 0.5]), weights, gradient, state)()
assert (weights == 1 - 0.25 * 1.5).all()
"""


def compilations(cache, processes=1, **variables):
    """How many of these processes, started together, compile a kernel before they use it."""
    env = os.environ | {"FEDSWEEP_KERNELS": str(cache), **variables}
    python = FRESH_PYTHON if variables else sys.executable
    started = [
        subprocess.Popen([python, "-c", STEP], env=env, stdout=subprocess.PIPE, text=True)
        for _ in range(processes)
    ]
    printed = [process.communicate(timeout=300)[0] for process in started]
    assert [process.returncode for process in started] == [0] * processes
    return "".join(printed).count("compiled")


@pytest.mark.slow
def test_each_kind_of_cpu_compiles_once(tmp_path):
    assert compilations(tmp_path / "new", processes=3) == 1
    assert compilations(tmp_path / "new", NUMBA_CPU_NAME="generic") == 1
    assert compilations(tmp_path / "new") == 0
    assert len(list(tmp_path.glob("new/*.o"))) == 2


def test_a_cache_that_cannot_be_written_only_costs_time(tmp_path):
    (tmp_path / "file").touch()
    assert compilations(tmp_path / "file" / "kernels") == 1


@pytest.mark.parametrize(
    "damage",
    [lambda c: b"", lambda c: c[:-1], lambda c: c[:32], lambda c: c[:-1] + b"X", lambda c: c * 2],
)
def test_a_damaged_entry_is_made_again(tmp_path, damage):
    entry = tmp_path / "kernel.o"
    assert cached(entry, lambda: b"first") == b"first"
    assert cached(entry, lambda: b"unused") == b"first"
    entry.write_bytes(damage(entry.read_bytes()))
    assert cached(entry, lambda: b"second") == b"second"
    assert cached(entry, lambda: b"unused") == b"second"
    assert cached(entry.rename(tmp_path / "other.o"), lambda: b"own") == b"own"


@pytest.mark.parametrize(
    "weights", [np.ones(31, np.float32), np.ones(32), np.ones(64, np.float32)[::2]]
)
def test_a_kernel_takes_only_the_arrays_it_was_compiled_for(weights):
    with pytest.raises(ValueError, match="needs 32 contiguous float32 as weights"):
        optimisers.sgd(32).on(np.ones(2), weights, *np.ones((2, 32), np.float32))


def test_rows_and_models_are_checked():
    stack = engine().backend
    model = stack.network.initial(0)
    for row in (-1, 150):
        job = Job(model, Client(np.array([0, row]), np.array([0, 1])), 1, 0)
        with pytest.raises(IndexError, match="outside the 150"):
            stack.train([job], Algorithm())
    with pytest.raises(ValueError, match="has 4,420 weights"):
        stack.score(model[None, 1:])
