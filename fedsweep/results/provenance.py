"""What a result was computed with."""

import json
import platform
from functools import cache
from importlib.metadata import version

from fedsweep import __version__

_PACKAGES = ("numpy", "scipy", "scikit-learn", "torch", "torchvision", "ray", "flwr", "polars")


@cache
def provenance(device: str) -> str:
    """This process's versions and device, as JSON."""
    return json.dumps(
        {
            "device": device,
            "machine": platform.machine(),
            "python": platform.python_version(),
            "fedsweep": __version__,
            **{package: version(package) for package in _PACKAGES},
        }
    )
