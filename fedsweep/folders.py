"""The folders in which fedsweep keeps downloads, compiled kernels and the user's choices."""

import os
from pathlib import Path


def cache_folder() -> Path:
    """Return the folder for downloaded datasets, which ``FEDSWEEP_DATA`` can set."""
    return _folder_from_environment("FEDSWEEP_DATA", "~/.cache/fedsweep")


def kernel_folder() -> Path:
    """Return the folder for compiled kernels, which ``FEDSWEEP_KERNELS`` can set."""
    # Machine code has a folder apart from the datasets, because users may share their datasets.
    return _folder_from_environment("FEDSWEEP_KERNELS", "~/.cache/fedsweep/kernels")


def cache_variables() -> dict[str, str]:
    """Return the environment variables that keep the caches in place when ``HOME`` is changed."""
    return {
        "FEDSWEEP_DATA": str(cache_folder()),
        "FEDSWEEP_KERNELS": str(kernel_folder()),
        # PyTorch and Hugging Face keep the models that they download under this folder.
        "XDG_CACHE_HOME": str(_folder_from_environment("XDG_CACHE_HOME", "~/.cache")),
    }


def state_folder() -> Path:
    """Return the folder where fedsweep remembers its user's choices, under ``XDG_STATE_HOME``."""
    return _folder_from_environment("XDG_STATE_HOME", "~/.local/state") / "fedsweep"


def _folder_from_environment(variable: str, default: str) -> Path:
    """Return the absolute path in an environment variable, or ``default`` if it has none."""
    return Path(os.environ.get(variable) or default).expanduser().absolute()
