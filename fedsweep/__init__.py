"""Measure each client's contribution to federated learning, across strategies and seeds.

Every command of the command line is also a function of this package. ``__init__.pyi`` lists the
functions, and each is imported on first use.
"""

import os

import lazy_loader

__version__ = "0.2.0"

# Turn off the libraries' telemetry, update checks and the like. Each library reads its variable
# when it is imported, so these are set before any of the libraries is.
for _name, _value in {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
}.items():
    os.environ.setdefault(_name, _value)

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
