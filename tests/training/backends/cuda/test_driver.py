"""What reaches NVIDIA's driver through the real bindings, seen by a stand-in for its library."""

import os
import subprocess

import pytest

from tests.support import FRESH_PYTHON, ROOT
from tests.training.backends.cuda.test_kernels import emulated
from tests.training.backends.cuda.test_resources import NVRTC
from workflows.emulator.card import COMPILER

pytestmark = pytest.mark.slow

DRIVER = r"""
#include <cstdio>
#include <cstring>
extern "C" {
int cuDriverGetVersion(int* version) { return *version = 13000, 0; }
int load(const char** module, char* image) { return printf("%.3s\n", *module = image + 1), 0; }
int get(char** function, void*, const char* name) { return *function = strdup(name), 0; }
int set(char* function, int which, int value) { return printf("set %d %d\n", which, value), 0; }
int launch(char* function, int blocks, int, int, int threads, int, int, int shared, void* stream,
           int** given) {
    printf("%s %d %d %d %p\n", function, blocks, threads, shared, stream);
    if (strcmp(function, "train")) return 700;
    printf("batch %d, rate %g, %d jobs, ", given[0][0], ((float*)given[0])[2], *given[1]);
    return printf("%d rows, no table %d\n", (*(int**)given[2])[1], !*(void**)given[7]), 0;
}
int cuGetProcAddress_v2(const char* name, void** found, int, long, int*) {
#define OFFER(NAME, FUNCTION) !strcmp(name, NAME) ? (void*)FUNCTION:
    *found = OFFER("cuDriverGetVersion", cuDriverGetVersion) OFFER("cuModuleLoadData", load)
        OFFER("cuModuleGetFunction", get) OFFER("cuFuncSetAttribute", set)
        OFFER("cuLaunchKernel", launch) nullptr;
    return 0;
}
}
"""
SCRIPT = """
import types, pytest, torch
from fedsweep.training.algorithm import Algorithm
from fedsweep.training.backends.cuda.card import Card
from tests.training.backends.cuda import test_kernels
from tests.training.reference import job_of

test_kernels.device_of = lambda card: torch.device("cpu")
torch.cuda.synchronize = lambda: None
torch.cuda.current_stream = lambda: types.SimpleNamespace(cuda_stream=0xABC)
backend = test_kernels.built_in(Card("H100", 90, 132, 228 * 1024), "mlp", (5,), 3)
models = backend.train([job_of(backend, 0, 7), job_of(backend, 0, 50)], Algorithm("sgd", 0.25, 16))
with pytest.raises(RuntimeError, match="CUDA error: CUDA_ERROR_ILLEGAL_ADDRESS"):
    backend.outputs(models)
"""


@NVRTC
@emulated
def test_a_launch_has_its_arguments_memory_and_stream(tmp_path):
    build = [COMPILER, "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-x", "c++", "-"]
    subprocess.run([*build, "-o", tmp_path / "libcuda.so.1"], input=DRIVER, text=True, check=True)
    env = os.environ | {"LD_LIBRARY_PATH": str(tmp_path)}
    result = subprocess.run(
        [FRESH_PYTHON, "-c", SCRIPT], cwd=ROOT, env=env, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    loading = ["ELF", "set 8 115712", "set 9 100"]
    assert result.stdout.splitlines() == [
        *loading,
        "train 2 256 115712 0xabc",
        "batch 16, rate 0.25, 2 jobs, 50 rows, no table 1",
        *loading,
        "infer 2 256 115712 0xabc",
    ]
