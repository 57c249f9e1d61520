"""Modules that the manual has taught under another name. Importing that name gives the module."""

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

MOVED = {
    "fedsweep.analysis.canvas": "fedsweep.reports.canvas",
    "fedsweep.analysis.figures": "fedsweep.reports.figures",
    "fedsweep.analysis.tabular": "fedsweep.reports.tabular",
    "fedsweep.vertical.layout": "fedsweep.tables.layout",
    "fedsweep.vertical.tables": "fedsweep.tables.reader",
}


class Finder:
    """An entry of ``sys.meta_path``, and the loader of what it finds."""

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in MOVED else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        """Python's default."""

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(MOVED[module.__name__])
