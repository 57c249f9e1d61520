"""The description, stored with each result, of the hardware and software that computed it."""

import contextlib
import json
import platform
from functools import cache
from importlib.metadata import PackageNotFoundError, version

from fedsweep import __version__

_PACKAGES = ("numpy", "scipy", "scikit-learn", "torch", "torchvision", "ray", "flwr", "polars")


@cache
def provenance(device: str, backend: str | None = None, cuda_trial: str | None = None) -> str:
    """Return JSON that names the device, the machine's architecture and the software's versions.

    Args:
        device: The name of the CPU or GPU that trained.
        backend: The name of the training back end, if there was a choice.
        cuda_trial: The outcome of trying the CUDA kernels on this GPU, if they were tried.
    """
    facts = {"device": device}
    if backend:
        facts["backend"] = backend
    if cuda_trial:
        facts["cuda_trial"] = cuda_trial
    facts["machine"] = platform.machine()
    facts["python"] = platform.python_version()
    facts["fedsweep"] = __version__
    for package in _PACKAGES:
        with contextlib.suppress(PackageNotFoundError):  # A light install lacks most of them.
            facts[package] = version(package)
    if backend == "kernels":
        facts["numba"] = version("numba")
    return json.dumps(facts)
