"""Finds the source of a user's own code, in order to fingerprint it and send it to workers."""

import ast
import contextlib
import hashlib
import importlib
import importlib.machinery
import importlib.util
import re
import sys
import sysconfig
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from fedsweep.errors import InputError
from fedsweep.guest_code import guest_code
from fedsweep.seeds import digest


class UserFunction(NamedTuple):
    """A function's name or import path, with the keyword arguments that a config gives it."""

    name: str
    args: dict[str, Any]

    @classmethod
    def of(cls, given: str | dict[str, Any]) -> "UserFunction":
        """Parse a config's value: a name alone, or a dict of the ``name`` and the arguments."""
        args = dict(given) if isinstance(given, dict) else {"name": given}
        name = args.pop("name", None)
        if not isinstance(name, str):
            raise InputError("give my_module:function, or {name: my_module:function, ARGUMENT: …}")
        try:
            digest(args)
        except TypeError as error:
            raise InputError(f"arguments must be numbers, text, lists or keys: {error}") from error
        return cls(name, args)


@dataclass(frozen=True)
class UserCode:
    """Where the code behind an import path lies, with a fingerprint of its source.

    ``shipped`` are the modules and packages that workers lack, ``home`` is their folder, and
    ``files`` are their source files. Installed code has only the fingerprint.
    """

    fingerprint: str
    shipped: tuple[Path, ...] = ()
    home: Path | None = None
    files: tuple[Path, ...] = ()

    def make_importable(self) -> None:
        """Put the code's folder on Python's path, unless it is there already."""
        if self.home is not None and str(self.home) not in sys.path:
            sys.path.insert(0, str(self.home))
            importlib.invalidate_caches()

    @contextlib.contextmanager
    def fresh(self) -> Iterator[None]:
        """Make the block import these modules anew, as a notebook may hold an older version."""
        top_names = {module.stem for module in self.shipped}

        def unload() -> dict[str, Any]:
            """Remove the user's modules from ``sys.modules``, and return them by name."""
            names = [name for name in sys.modules if name.partition(".")[0] in top_names]
            return {name: sys.modules.pop(name) for name in names}

        path_before = list(sys.path)
        modules_before = unload()
        if self.home:
            sys.path.insert(0, str(self.home))
        importlib.invalidate_caches()
        try:
            yield
        finally:
            unload()
            sys.modules.update(modules_before)
            sys.path[:] = path_before


def locate(path: str, folder: Path) -> UserCode:
    """Find the code of ``module:name`` in ``folder``, in the current folder, or on Python's path.

    A module that is not installed counts together with those beside it that it imports.
    """
    if not re.fullmatch(r"\w+(\.\w+)*:\w+(\.\w+)*", path):
        raise InputError(f"{path!r} is not an import path like my_module:name")
    module = path.partition(":")[0]
    top = module.partition(".")[0]
    for home in (folder, Path.cwd(), *map(Path, sys.path)):
        found = importlib.machinery.PathFinder.find_spec(top, [str(home)])
        source = home.joinpath(*module.split("."))
        if found is None or not (source.with_suffix(".py").is_file() or source.is_dir()):
            continue
        if home == Path(sysconfig.get_path("stdlib")) or home.name.endswith("-packages"):
            break
        return _local_code(module, home.absolute())
    return _installed_code(path, folder)


def _installed_code(path: str, folder: Path) -> UserCode:
    """Fingerprint the installed module of ``module:name``. ``folder`` is named if it is missing."""
    module = path.partition(":")[0]
    spec = None
    # Finding a module imports the packages that hold it.
    with guest_code(f"cannot import {module}"), contextlib.suppress(ImportError):
        spec = importlib.util.find_spec(module)
    if spec is None or spec.origin is None:
        raise InputError(f"cannot find the module {module!r} of {path}, in {folder} or installed")
    origin = Path(spec.origin)
    files = sorted(origin.parent.glob("*.py")) if spec.submodule_search_locations else [origin]
    return UserCode(_fingerprint([file for file in files if file.is_file()]))


def _local_code(module: str, home: Path) -> UserCode:
    """Return the code of a module in the folder ``home``, and of all it imports from there."""
    top = module.partition(".")[0]
    seen = {top}
    pending = [top]
    files: set[Path] = set()
    shipped = []
    while pending:
        top = pending.pop()
        single_file = home / f"{top}.py"
        if single_file.is_file():
            shipped.append(single_file)
            sources = [single_file]
        else:
            shipped.append(home / top)
            sources = list((home / top).rglob("*.py"))
        for file in sources:
            files.add(file)
            new = {name for name in _imported_names(file) if _must_ship(name, home)} - seen
            seen |= new
            pending += new
    return UserCode(_fingerprint(sorted(files)), tuple(sorted(shipped)), home, tuple(sorted(files)))


def _must_ship(name: str, home: Path) -> bool:
    """Return whether a top-level module lies in the folder ``home``, so that workers lack it."""
    in_home = (home / f"{name}.py").is_file() or (home / name / "__init__.py").is_file()
    # fedsweep itself is on every node, even where the config sits in its checkout.
    return in_home and name != "fedsweep"


def _imported_names(file: Path) -> set[str]:
    """Return the top-level names of the modules that a source file imports absolutely."""
    try:
        tree = ast.parse(file.read_bytes(), file)
    except (SyntaxError, ValueError) as error:
        raise InputError(f"cannot read {file}: {error}") from error
    names = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            names.append(node.module)
    return {name.partition(".")[0] for name in names}


def _fingerprint(files: list[Path]) -> str:
    """Return 16 hexadecimal digits of a hash of these files' contents."""
    content = hashlib.sha256()
    for file in files:
        # Line endings do not count, so a checkout on Windows gives its runs the same ids.
        content.update(hashlib.sha256(file.read_bytes().replace(b"\r\n", b"\n")).digest())
    return content.hexdigest()[:16]
