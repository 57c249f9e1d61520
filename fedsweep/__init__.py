"""Who contributed how much to a federation, and whether that survives another strategy or seed.

Every command is one function here. They load on first use, so importing fedsweep is instant.
"""

import importlib
import os
import sys
from typing import TYPE_CHECKING

from fedsweep.errors import InputError
from fedsweep.moved import Finder

__version__ = "0.1.0"

# Each library reads its switch when it is imported, so these come before any of them.
for _name, _value in {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
}.items():
    os.environ.setdefault(_name, _value)

sys.meta_path.append(Finder())

if TYPE_CHECKING:
    from fedsweep.api.check import check
    from fedsweep.api.examples import init
    from fedsweep.api.mirroring import sync, ui
    from fedsweep.api.payout import payout
    from fedsweep.api.plan import plan
    from fedsweep.api.reading import export, status
    from fedsweep.api.rename import rename
    from fedsweep.api.reporting import figures, report
    from fedsweep.api.run import rerun, run
    from fedsweep.api.tune import tune
    from fedsweep.api.value import value
    from fedsweep.api.verify import verify
    from fedsweep.api.vertical import vertical_payout
    from fedsweep.games.division import divide
else:
    _MODULES = {
        **{name: f"api.{name}" for name in ("check", "payout", "plan", "run", "tune")},
        **{name: f"api.{name}" for name in ("rename", "value", "verify")},
        **dict.fromkeys(("sync", "ui"), "api.mirroring"),
        **dict.fromkeys(("export", "status"), "api.reading"),
        "init": "api.examples",
        **dict.fromkeys(("figures", "report"), "api.reporting"),
        "rerun": "api.run",
        "divide": "games.division",
        "vertical_payout": "api.vertical",
    }

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module 'fedsweep' has no attribute {name!r}")
        return getattr(importlib.import_module(f"fedsweep.{_MODULES[name]}"), name)


__all__ = [
    "InputError",
    "__version__",
    "check",
    "divide",
    "export",
    "figures",
    "init",
    "payout",
    "plan",
    "rename",
    "report",
    "rerun",
    "run",
    "status",
    "sync",
    "tune",
    "ui",
    "value",
    "verify",
    "vertical_payout",
]


def __dir__() -> list[str]:
    return list(__all__)
