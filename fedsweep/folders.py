"""Where fedsweep keeps things between runs."""

import os
from pathlib import Path


def cache_folder() -> Path:
    """Downloaded datasets."""
    return _folder("FEDSWEEP_DATA", "~/.cache/fedsweep")


def kernel_folder() -> Path:
    """Machine code. It is apart from the datasets, which users may share with each other."""
    return _folder("FEDSWEEP_KERNELS", "~/.cache/fedsweep/kernels")


def caches() -> dict[str, str]:
    """The variables that keep a process's caches where they are, whatever its HOME becomes.

    PyTorch and Hugging Face keep the models that they download under the last.
    """
    return {
        "FEDSWEEP_DATA": str(cache_folder()),
        "FEDSWEEP_KERNELS": str(kernel_folder()),
        "XDG_CACHE_HOME": str(_folder("XDG_CACHE_HOME", "~/.cache")),
    }


def state_folder() -> Path:
    """What fedsweep remembers of its user's choices."""
    return _folder("XDG_STATE_HOME", "~/.local/state") / "fedsweep"


def _folder(variable: str, default: str) -> Path:
    return Path(os.environ.get(variable) or default).expanduser().absolute()
