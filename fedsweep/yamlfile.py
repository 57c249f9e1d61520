"""Reading a YAML config into a typed model, with errors that name the key at fault."""

import re
import typing
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, TypeVar

import yaml
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    field_validator,
    model_validator,
)

from fedsweep.errors import InputError, as_name, unknown
from fedsweep.limits import read_at_most

MAX_DEPTH, MAX_REPEATED = 32, 1_000_000


def listed(given: Any) -> Any:
    """Let a list of one be written as that one."""
    return given if isinstance(given, list | tuple) else [given]


Names = Annotated[tuple[str, ...], BeforeValidator(listed)]


Name = Annotated[
    str,
    BeforeValidator(lambda given: given if isinstance(given, dict | list | None) else str(given)),
    AfterValidator(as_name),
]
"""A user's label. YAML reads 2024 as a number, which is a fine name too."""


def option(
    default: Any, metavar: str | None, help: str, repeats: bool = False, **limits: Any
) -> Any:
    """A key of a config that is also an option of the command line. A switch has no ``metavar``."""
    extra: dict[str, Any] = {"metavar": metavar, "repeats": repeats}
    return Field(default, description=help, json_schema_extra=extra, **limits)


class _Grouped(float):
    """A number written like 10.000, which much of the world means as ten thousand."""

    def __str__(self) -> str:
        return f"{self:.3f}"


class Section(BaseModel):
    """A frozen part of a config, in which an unknown key is an error that suggests the nearest."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, given: Any) -> Any:
        if isinstance(given, dict) and cls.model_config.get("extra") == "forbid":
            for key in given:
                if key not in cls.model_fields:
                    raise unknown("key", str(key), cls.model_fields)
        return given

    @field_validator("*", mode="before")
    @classmethod
    def _as_meant(cls, given: Any, info: Any) -> Any:
        """Take a choice in any letter case, and refuse what only passes for a number."""
        kinds = set(leaves(cls.model_fields[info.field_name].annotation))
        items = given if isinstance(given, list) else [given]
        if bool not in kinds and any(isinstance(item, bool) for item in items):
            hint = "; as text, quote it" * (str in kinds)
            raise InputError(f"true or false is not a value for this key{hint}")
        if int in kinds and float not in kinds and isinstance(given, _Grouped):
            raise InputError(f"{given} could have thousands or decimals; write a whole number")
        choices = {_choice(leaf): leaf for leaf in kinds if isinstance(leaf, str)}
        meant = [choices.get(_choice(i), i) if isinstance(i, str) else i for i in items]
        return meant if isinstance(given, list) else meant[0]


S = TypeVar("S", bound=Section)


def _choice(word: str) -> str:
    return word.lower().replace("-", "_")


def leaves(annotation: Any) -> Iterator[type | str]:
    """The types and the literal words in an annotation."""
    if isinstance(annotation, type | str):
        yield annotation
    for argument in typing.get_args(annotation):
        yield from leaves(argument)


class _Loader(yaml.SafeLoader):
    """Refuses a repeated key, where YAML would silently keep the last."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value if isinstance(node, yaml.MappingNode) else ():
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    line = key.start_mark.line + 1
                    raise InputError(f"the key {key.value!r} is given twice (line {line})")
                seen.add(key.value)
        return super().construct_mapping(node, deep)

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        """Name the line of a value that does not fit its tag, such as ``!!bool maybe``."""
        try:
            return super().construct_object(node, deep)
        except InputError:
            raise
        except (LookupError, AttributeError, TypeError, ValueError, OverflowError) as error:
            kind, line = node.tag.rpartition(":")[2], node.start_mark.line + 1
            raise InputError(f"the value on line {line} is not a valid {kind}") from error


def _float(loader: yaml.SafeLoader, node: yaml.ScalarNode) -> float:
    number = loader.construct_yaml_float(node)
    return _Grouped(number) if re.fullmatch(r"[1-9]\d?\d?\.\d\d0", node.value) else number


_Loader.add_constructor("tag:yaml.org,2002:float", _float)
# YAML 1.1 reads 1e-3 as text, because it has no decimal point.
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"^[-+]?[\d.]*\d\.?[eE][-+]?\d+$"), list("-+.0123456789")
)


def _load(text: str) -> Any:
    """Sizes are counted first, since a few lines of aliases can stand for billions of values."""
    anchored: dict[str | None, tuple[int, int]] = {}
    opened: list[list[Any]] = [[None, 0, 0]]  # Each unfinished collection's anchor, size and depth.
    repeated = 0
    for event in yaml.parse(text, _Loader):
        line = event.start_mark.line + 1  # type: ignore[union-attr]
        if isinstance(event, yaml.CollectionStartEvent):
            opened.append([event.anchor, 1, 1])
            anchored[event.anchor] = 0, MAX_DEPTH + 1  # An alias inside it would never end.
            size = depth = 0
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, size, depth = opened.pop()
            anchored[anchor] = size, depth
        elif isinstance(event, yaml.ScalarEvent):
            anchored[event.anchor] = size, depth = 1 + len(event.value), 0
        elif isinstance(event, yaml.AliasEvent):
            size, depth = anchored.get(event.anchor, (0, 0))
            repeated += size
        else:
            continue
        if len(opened) - 1 + depth > MAX_DEPTH:
            raise InputError(
                f"line {line} is nested past the limit of {MAX_DEPTH} levels, or its alias refers "
                "to itself"
            )
        if repeated > MAX_REPEATED:
            raise InputError(
                f"by line {line}, aliases repeat more than the limit of {MAX_REPEATED:,} characters"
            )
        opened[-1][1:] = opened[-1][1] + size, max(opened[-1][2], depth + 1)
    return yaml.load(text, _Loader)


def parse_value(text: str) -> Any:
    """One value as a config would hold it, such as ``1e-3`` or ``[1, 10]``."""
    try:
        return _load(text)
    except (yaml.YAMLError, ValueError) as error:
        raise InputError(f"{text!r:.200} is not a YAML value: {error}") from error


def _as_typed(text: str) -> str:
    """Without what pasting leaves behind: a code fence, no-break spaces, and tabs as indents."""
    text = re.sub(r"(?m)^(?:\ufeff|```\w* *(?=\r?$))", "", text)
    text = re.sub(r"(?m)(?:^|(?<=[:,-]))[ \xa0]+|\xa0+(?=[:#])", lambda at: " " * len(at[0]), text)
    if re.search(r"(?m)^ +[^\s#]", text):  # Beside spaces, a tab could be any number of them.
        return text
    return re.sub(r"(?m)^\t+", lambda tabs: "  " * len(tabs[0]), text)


def read_yaml(path: Path, most_bytes: int | None = None) -> dict[str, Any]:
    """The mapping in a YAML file, which may be UTF-8 or UTF-16 with any line ending."""
    try:
        raw = path.read_bytes() if most_bytes is None else read_at_most(path, most_bytes)
        content = _load(_as_typed(yaml.reader.Reader(raw).prefix(len(raw) + 1).rstrip("\0")))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    except yaml.reader.ReaderError as error:
        raise InputError(f"{path} is not UTF-8 text ({error.reason}); save it as UTF-8") from error
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except (yaml.YAMLError, ValueError) as error:
        tabs = "\nIndent with spaces, not tabs." * ("character '\\t'" in str(error))
        raise InputError(f"{path} is not valid YAML: {error!s:.600}{tabs}") from error
    if not isinstance(content, dict):
        raise InputError(f"{path} must hold keys and values; `fedsweep init` writes examples")
    return content


def set_key(content: dict[str, Any], path: list[str], value: Any) -> None:
    *parents, last = path
    for parent in parents:
        inner = content.get(parent) or {}
        if not isinstance(inner, dict):
            raise InputError(
                f"cannot set {'.'.join(path)}: {parent} holds no keys; set {parent} as a whole"
            )
        # A copy, in case a YAML anchor shares it.
        content[parent] = dict(inner)
        content = content[parent]
    content[last] = value


def validated(model: type[S], content: dict[str, Any], source: object) -> S:
    """Parse ``content``, or raise one error that lists each bad key of ``source``."""
    try:
        return model.model_validate(content)
    except ValidationError as error:
        problems = "; ".join(_describe(problem) for problem in error.errors()[:5])
        raise InputError(f"{source}: {problems}") from None


def _describe(problem: Any) -> str:
    key = ".".join(str(part)[:80] for part in problem["loc"])
    if problem["type"] == "missing":
        return f"the key {key!r} is required"
    if problem["type"] == "value_error":
        message = str(problem["ctx"]["error"])
    else:
        message = f"{problem['msg'].replace('Input should', 'must')}, not {problem['input']!r:.80}"
    return f"{key}: {message}" if key else message
