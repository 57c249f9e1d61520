"""Where fedsweep keeps things between runs."""

import os
from pathlib import Path


def cache_folder() -> Path:
    """Downloaded datasets."""
    return _folder("FEDSWEEP_DATA", "~/.cache/fedsweep")


def kernel_folder() -> Path:
    """Machine code. It is apart from the datasets, which users may share with each other."""
    return _folder("FEDSWEEP_KERNELS", "~/.cache/fedsweep/kernels")


def state_folder() -> Path:
    """What fedsweep remembers of its user's choices."""
    return _folder("XDG_STATE_HOME", "~/.local/state") / "fedsweep"


def _folder(variable: str, default: str) -> Path:
    return Path(os.environ.get(variable) or default).expanduser().absolute()
