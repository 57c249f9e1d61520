"""Who contributed how much to a federation, and whether that survives another strategy or seed.

Every command is one function here. They load on first use, so importing fedsweep is instant.
"""

import importlib
import os
from typing import Any

from fedsweep.errors import InputError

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

_COMMANDS = {
    "init": "fedsweep.sweep.examples",
    "plan": "fedsweep.sweep.planning",
    "check": "fedsweep.sweep.forecast",
    "run": "fedsweep.sweep.driver",
    "rerun": "fedsweep.sweep.driver",
    "status": "fedsweep.results.status",
    "export": "fedsweep.sweep.outputs",
    "report": "fedsweep.sweep.outputs",
    "sync": "fedsweep.sweep.outputs",
    "ui": "fedsweep.sweep.outputs",
    "payout": "fedsweep.analysis.payout",
    "tune": "fedsweep.sweep.tuning",
    "divide": "fedsweep.games.division",
    "vertical_payout": "fedsweep.vertical.payouts",
}

__all__ = ["InputError", "__version__"]
__all__ += list(_COMMANDS)


def __getattr__(name: str) -> Any:
    if name not in _COMMANDS:
        raise AttributeError(f"module 'fedsweep' has no attribute {name!r}")
    return getattr(importlib.import_module(_COMMANDS[name]), name)
