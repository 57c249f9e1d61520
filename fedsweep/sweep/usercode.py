"""A user's own code: finding its source, to fingerprint it and send it to workers."""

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
from fedsweep.seeds import digest


class UserFunction(NamedTuple):
    """A function by its ``name``, with the arguments that a config gives it."""

    name: str
    args: dict[str, Any]

    @classmethod
    def of(cls, given: str | dict[str, Any]) -> "UserFunction":
        """A config has the name alone, or the name and the arguments as keys."""
        args = dict(given) if isinstance(given, dict) else {"name": given}
        if not isinstance(name := args.pop("name", None), str):
            raise InputError("give my_module:function, or {name: my_module:function, ARGUMENT: …}")
        try:
            digest(args)
        except TypeError as error:
            raise InputError(f"arguments must be numbers, text, lists or keys: {error}") from error
        return cls(name, args)


@dataclass(frozen=True)
class UserCode:
    """``shipped`` are the modules and packages that workers lack; ``home`` is their folder."""

    fingerprint: str
    shipped: tuple[Path, ...] = ()
    home: Path | None = None
    files: tuple[Path, ...] = ()

    def make_importable(self) -> None:
        if self.home is not None and str(self.home) not in sys.path:
            sys.path.insert(0, str(self.home))
            importlib.invalidate_caches()

    @contextlib.contextmanager
    def fresh(self) -> Iterator[None]:
        """Import these modules anew inside the block. A notebook may hold an earlier version."""

        def taken_out() -> dict[str, Any]:
            names = [name for name in sys.modules if name.partition(".")[0] in tops]
            return {name: sys.modules.pop(name) for name in names}

        tops, path = {module.stem for module in self.shipped}, list(sys.path)
        before = taken_out()
        sys.path[:0] = [str(self.home)] if self.home else []
        importlib.invalidate_caches()
        try:
            yield
        finally:
            taken_out()
            sys.modules.update(before)
            sys.path[:] = path


def locate(path: str, folder: Path) -> UserCode:
    """Find ``module:name`` beside the config, in the current folder, or on Python's path.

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
        return _beside(module, home.absolute())
    try:
        spec = importlib.util.find_spec(module)
    except ImportError:
        spec = None
    if spec is None or spec.origin is None:
        raise InputError(f"cannot find the module {module!r} of {path}, in {folder} or installed")
    origin = Path(spec.origin)
    files = sorted(origin.parent.glob("*.py")) if spec.submodule_search_locations else [origin]
    return UserCode(_fingerprint([file for file in files if file.is_file()]))


def _beside(module: str, home: Path) -> UserCode:
    files: set[Path] = set()
    tops = {module.partition(".")[0]}
    pending = list(tops)
    while pending:
        top = pending.pop()
        own = [home / f"{top}.py"] if (home / f"{top}.py").is_file() else (home / top).rglob("*.py")
        for file in own:
            files.add(file)
            new = {name for name in _imports(file) if _lives_in(name, home)} - tops
            tops |= new
            pending += new
    shipped = (home / f"{top}.py" if (home / f"{top}.py").is_file() else home / top for top in tops)
    return UserCode(_fingerprint(sorted(files)), tuple(sorted(shipped)), home, tuple(sorted(files)))


def _lives_in(name: str, home: Path) -> bool:
    """fedsweep itself is on every node, even where the config sits in its checkout."""
    there = (home / f"{name}.py").is_file() or (home / name / "__init__.py").is_file()
    return there and name != "fedsweep"


def _imports(file: Path) -> set[str]:
    try:
        tree = ast.parse(file.read_bytes(), file)
    except (SyntaxError, ValueError) as error:
        raise InputError(f"cannot read {file}: {error}") from error
    names = [a.name for node in ast.walk(tree) if isinstance(node, ast.Import) for a in node.names]
    names += [
        node.module
        for node in ast.walk(tree)
        if isinstance(node, ast.ImportFrom) and node.module and not node.level
    ]
    return {name.partition(".")[0] for name in names}


def _fingerprint(files: list[Path]) -> str:
    """Line endings do not count, so a checkout on Windows names its runs the same."""
    content = hashlib.sha256()
    for file in files:
        content.update(hashlib.sha256(file.read_bytes().replace(b"\r\n", b"\n")).digest())
    return content.hexdigest()[:16]
