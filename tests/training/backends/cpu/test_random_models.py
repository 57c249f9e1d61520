"""The CPU kernels against autograd and torch.optim, on seeded random models."""

import ctypes
import mmap
import os
import platform
import subprocess
import sys
from functools import partial
from itertools import product

import numpy as np
import pytest
from llvmlite import binding as llvm

from fedsweep.training.backends.choice import choose_backend
from fedsweep.training.backends.cpu import backend, program
from tests.support import CPU, FRESH_PYTHON, ROOT
from tests.training.reference import CHECKS, SEEDS, drawn


def kernels(seed):
    return choose_backend(*drawn(seed, CPU.device), CPU)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("check", CHECKS)
def test_like_pytorch(check, seed):
    check(kernels(seed), seed)


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="lowers an x86 target")
@pytest.mark.parametrize(
    ("cpu", "needs", "name"),
    [
        ("x86-64-v4", "avx512vl", "AVX-512"),
        ("x86-64-v3", "avx2", "AVX2"),
        ("x86-64", "sse2", "x86-64"),
    ],
)
def test_each_instruction_set(cpu, needs, name):
    """They share a cache, as CPUs with one home folder do. No kernel may leave its buffers."""
    if not llvm.get_host_cpu_features().get(needs):
        pytest.skip(f"this CPU lacks {name}")
    target = {"NUMBA_CPU_NAME": cpu, "NUMBA_CPU_FEATURES": f"+{needs}", "PYTHONPATH": str(ROOT)}
    result = subprocess.run(
        [FRESH_PYTHON, __file__, "3"], env=os.environ | target, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    assert f"({name})" in result.stdout


def fenced(size, dtype=np.float32, *, before):
    """Zeros beside a page that ends the process at any touch."""
    length, page = size * np.dtype(dtype).itemsize, mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, (length // page + 3) * page), np.uint8)
    for fence in (memory[:page], memory[-page:]):
        assert not ctypes.CDLL(None).mprotect(ctypes.c_void_p(fence.ctypes.data), page, 0)
    return (memory[page:][:length] if before else memory[:-page][-length:]).view(dtype)


if __name__ == "__main__":
    for before in (True, False):
        backend.allocate = program.allocate = partial(fenced, before=before)
        for seed, each in product(map(int, sys.argv[1:]), CHECKS):
            each(kernels(seed), seed)
    print(kernels(1))
