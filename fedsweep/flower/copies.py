"""Makes copies of a strategy that cannot disturb the original, wherever it keeps its state.

A deep copy leaves out what lives in a class attribute, a global, a closure or a default argument.
So while a copy works, each such place that the strategy's code names holds the copy's own value.
"""

import contextlib
import dis
import inspect
import io
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from copy import deepcopy
from functools import partial
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

_METHODS = ("configure_train", "aggregate_train", "configure_fit", "aggregate_fit")
_UNSET = ...


class Place(NamedTuple):
    """A variable outside a strategy object, such as a global, that can be read and written."""

    read: Callable[[], Any]
    write: Callable[[Any], None]


def strategy_layers(strategy: Any) -> list[Any]:
    """Return a strategy, followed by any that it wraps, as Flower's privacy wrappers wrap one."""
    inner = vars(strategy).get("strategy")
    if hasattr(inner, "__dict__"):
        return [strategy, *strategy_layers(inner)]
    return [strategy]


def outside_places(strategy: Any) -> list[Place]:
    """Find the state that a Flower strategy's training code keeps outside the object.

    That is the globals, class attributes, closure variables and default arguments that the code can
    reach by name, which a deep copy would miss. Each is returned as a pair of functions that read
    and write it.
    """
    return _PlaceSearch(strategy).run()


class _PlaceSearch:
    """Follows the names in a strategy's code to the classes, modules and functions they lead to."""

    def __init__(self, strategy: Any) -> None:
        """Prepare to search a Flower strategy's code for state outside the object, as in globals.

        The search starts from the classes of the strategy and of any that it wraps, and from the
        names of Flower's training methods, such as ``aggregate_fit``.
        """
        self.layers = strategy_layers(strategy)
        classes = [base for layer in self.layers for base in type(layer).__mro__]
        self.packages = {base.__module__.partition(".")[0] for base in classes}
        self.packages -= {"flwr", "abc", "builtins"}
        self.owners: dict[int, Any] = {id(base): base for base in classes}
        """The classes, modules and functions that have been reached, by their ids."""
        self.names = set(_METHODS)
        """The attributes and globals that the code reached so far names."""
        self.assigned: set[str] = set()
        """Those of the names that the code assigns to."""
        self.places: dict[object, Place] = {}

    def run(self) -> list[Place]:
        """Find the globals and other outside variables that a Flower strategy's code can reach.

        Each is returned as a pair of functions that read and write it. The search follows the names
        in the training methods' bytecode, and repeats until a pass finds no new name, class, module
        or function.
        """
        while True:
            before = len(self.names), len(self.owners)
            for layer in self.layers:
                for name in self.names & vars(layer).keys():
                    self._visit(vars(layer)[name])
            for owner in list(self.owners.values()):
                if self._is_users_code(owner):
                    self._search(owner)
            if (len(self.names), len(self.owners)) == before:
                return list(self.places.values())

    def _search(self, owner: Any) -> None:
        """Note the variables that hold data in ``owner``, a class, a module or a function.

        They are added to ``places``. For a function, the attributes and globals that its code names
        are also added to the names to search for.
        """
        if isinstance(owner, FunctionType):
            for instruction in _naming_instructions(owner.__code__):
                self.names.add(instruction.argval)
                if instruction.opname.startswith("STORE"):
                    self.assigned.add(instruction.argval)
        for key, place in _places_of(owner, self.names, self.assigned):
            if self._visit(place.read()):
                self.places[key] = place

    def _visit(self, value: Any) -> bool:
        """Return whether ``value`` is data, as opposed to a class, module, function or property.

        This is a step in searching a strategy's code for state that it keeps in globals and the
        like. It also queues code to be searched next: the value itself if it is code, and otherwise
        its class.
        """
        # A method or a property stands for its function.
        value = getattr(value, "__func__", getattr(value, "fget", value))
        owner = value if isinstance(value, type | ModuleType | FunctionType) else type(value)
        self.owners.setdefault(id(owner), owner)
        return not (owner is value or inspect.isroutine(value) or inspect.isdatadescriptor(value))

    def _is_users_code(self, owner: Any) -> bool:
        """Return whether ``owner``, a class, module or function, is the user's and no library's.

        It is the user's if it is in the same package as the Flower strategy being examined, or if
        its file lies outside the Python installation and outside fedsweep.
        """
        name = owner.__name__ if isinstance(owner, ModuleType) else owner.__module__ or ""
        file = getattr(sys.modules.get(name), "__file__", None) or sys.prefix
        installed = file.startswith((sys.prefix, sys.base_prefix)) or name.startswith("fedsweep.")
        return name.partition(".")[0] in self.packages or not installed


def _naming_instructions(code: CodeType) -> Iterator[dis.Instruction]:
    """Yield the bytecode instructions, nested ones too, that name an attribute or a global."""
    for instruction in dis.get_instructions(code):
        if isinstance(instruction.argval, CodeType):
            yield from _naming_instructions(instruction.argval)
        elif instruction.opcode in dis.hasname and not instruction.argval.startswith("__"):
            yield instruction


def _places_of(owner: Any, names: set[str], assigned: set[str]) -> Iterator[tuple[object, Place]]:
    """Yield (key, variable) for each of ``names`` that a function, class or module holds.

    Each variable is a ``Place``, a pair of functions that read and write it. A function also holds
    its closure and its default arguments. Names in ``assigned`` count even if they are not set yet.
    The key is the same however the variable is reached.
    """
    if isinstance(owner, FunctionType):
        holders = [(cell, "cell_contents") for cell in owner.__closure__ or ()]
        for holder, name in (*holders, (owner, "__defaults__"), (owner, "__kwdefaults__")):
            with contextlib.suppress(ValueError):  # A cell that is still empty.
                getattr(holder, name)
                place = Place(partial(getattr, holder, name), partial(setattr, holder, name))
                yield (id(holder), name), place
        instructions = _naming_instructions(owner.__code__)
        names = {
            instruction.argval for instruction in instructions if "GLOBAL" in instruction.opname
        }
    namespace = owner.__globals__ if isinstance(owner, FunctionType) else vars(owner)
    home = owner if isinstance(owner, type) else namespace
    for name in names & (namespace.keys() | assigned):
        yield (
            (id(home), name),
            Place(partial(namespace.get, name, _UNSET), partial(_assign, home, name)),
        )


def _assign(home: type | dict[str, Any], name: str, value: Any) -> None:
    """Set a variable in a class or a namespace, or delete it if ``value`` is ``_UNSET``."""
    with contextlib.suppress(AttributeError, KeyError):  # It was never set.
        if isinstance(home, dict):
            if value is _UNSET:
                del home[name]
            else:
                home[name] = value
        elif value is _UNSET:
            delattr(home, name)
        else:
            setattr(home, name, value)


@contextlib.contextmanager
def isolated_copy(strategy: Any, places: list[Place], shared: Mapping[int, Any]) -> Iterator[Any]:
    """Yield a deep copy of a Flower strategy, whose use cannot disturb the original.

    ``places`` are variables outside the strategy that it uses, such as globals. Each holds a copy
    of its value until the block ends. The copy's open files write nowhere. Objects in ``shared``,
    which is keyed by their ids, are not copied.

    If the strategy itself holds something that cannot be copied, this raises ``Uncopyable``. In one
    of the places, such a thing is a lock or a connection, and is left there.
    """
    values = [place.read() for place in places]
    attributes = [value for layer in strategy_layers(strategy) for value in vars(layer).values()]
    memo = dict(shared)
    with contextlib.ExitStack() as stack:
        for value in values + attributes:
            if isinstance(value, io.IOBase):
                mode = "w+" if isinstance(value, io.TextIOBase) else "w+b"
                memo[id(value)] = stack.enter_context(Path(os.devnull).open(mode))
        try:
            copy = deepcopy(strategy, memo)
        except Exception as error:  # The user's attributes can raise anything.
            raise Uncopyable(str(error)) from error
        for place, value in zip(places, values, strict=True):
            stack.callback(place.write, value)
            with contextlib.suppress(Exception):
                place.write(deepcopy(value, memo))
        yield copy


class Uncopyable(Exception):
    """A strategy holds something that cannot be copied, such as a connection."""
