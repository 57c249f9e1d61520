"""Reading a YAML config into a typed model, with errors that name the key at fault."""

import re
import typing
from collections.abc import Iterator
from dataclasses import dataclass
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

from fedsweep.errors import InputError, checked_name, unknown_name_error
from fedsweep.limits import read_at_most

MAX_DEPTH = 32
"""The most levels that lists and mappings may be nested to."""
MAX_REPEATED = 1_000_000
"""The most characters that a document's aliases may stand for, all together."""


def as_list(given: Any) -> Any:
    """Wrap a single value in a list, and return a list or a tuple as it is."""
    return given if isinstance(given, list | tuple) else [given]


Names = Annotated[tuple[str, ...], BeforeValidator(as_list)]
"""A list of names. A config may give a single name without the brackets."""


def _scalar_as_text(given: Any) -> Any:
    """Convert a scalar to text, and leave a dict, a list or None for validation to refuse."""
    return given if isinstance(given, dict | list | None) else str(given)


Name = Annotated[str, BeforeValidator(_scalar_as_text), AfterValidator(checked_name)]
"""A name that the user chooses. YAML reads 2024 as a number, which is a fine name too."""


def option(
    default: Any, metavar: str | None, help: str, repeats: bool = False, **limits: Any
) -> Any:
    """Return a pydantic field for a config key that is also an option of the command line.

    Args:
        default: The value when the key is not given.
        metavar: The placeholder for the value in ``--help``, or None for an on/off switch.
        help: The option's description.
        repeats: Whether the option may be given several times.
        **limits: Constraints for ``pydantic.Field``, such as ``ge=0``.
    """
    extra: dict[str, Any] = {"metavar": metavar, "repeats": repeats}
    return Field(default, description=help, json_schema_extra=extra, **limits)


class _AmbiguousNumber(float):
    """A number written like 10.000, which much of the world means as ten thousand."""

    def __str__(self) -> str:
        """Return the number as the user wrote it, with three decimals."""
        return f"{self:.3f}"


class Section(BaseModel):
    """The base class for a frozen part of a config.

    An unknown key is an error that suggests the nearest known key.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, given: Any) -> Any:
        """Return the section's input unchanged, or refuse it if a key is not a field."""
        if isinstance(given, dict) and cls.model_config.get("extra") == "forbid":
            for key in given:
                if key not in cls.model_fields:
                    raise unknown_name_error("key", str(key), cls.model_fields)
        return given

    @field_validator("*", mode="before")
    @classmethod
    def _normalise_value(cls, given: Any, info: Any) -> Any:
        """Return a field's value with any choice in its standard spelling.

        Refuse a value that pydantic would wrongly take for a number: true, false or 10.000.

        ``given`` is the value in the config, and pydantic's ``info`` names the field. A choice is
        one of the field's ``Literal`` strings, in any letter case and with hyphens or underscores.
        10.000 is refused for an integer because it could mean ten or ten thousand.
        """
        allowed = set(annotation_leaves(cls.model_fields[info.field_name].annotation))
        items = given if isinstance(given, list) else [given]
        if bool not in allowed and any(isinstance(item, bool) for item in items):
            hint = "; as text, quote it" if str in allowed else ""
            raise InputError(f"true or false is not a value for this key{hint}")
        if int in allowed and float not in allowed and isinstance(given, _AmbiguousNumber):
            raise InputError(f"{given} could have thousands or decimals; write a whole number")
        choices = {_fold_spelling(word): word for word in allowed if isinstance(word, str)}
        normalised = [
            choices.get(_fold_spelling(item), item) if isinstance(item, str) else item
            for item in items
        ]
        return normalised if isinstance(given, list) else normalised[0]


S = TypeVar("S", bound=Section)


def _fold_spelling(word: str) -> str:
    """Return a word in lower case and with underscores for hyphens, for comparing spellings."""
    return word.lower().replace("-", "_")


def annotation_leaves(annotation: Any) -> Iterator[type | str]:
    """Yield every class and every ``Literal`` string in a type annotation, however nested."""
    if isinstance(annotation, type | str):
        yield annotation
    for argument in typing.get_args(annotation):
        yield from annotation_leaves(argument)


class _Loader(yaml.SafeLoader):
    """A safe YAML loader that refuses repeated keys, and names the line of a bad value."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        """Build a dict, or refuse a repeated key, of which YAML would silently keep the last."""
        if isinstance(node, yaml.MappingNode):
            _refuse_repeated_keys(node)
        return super().construct_mapping(node, deep)

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        """Build a value, or name its line if it does not fit its tag, as in ``!!bool maybe``."""
        try:
            return super().construct_object(node, deep)
        except InputError:
            raise
        except (LookupError, AttributeError, TypeError, ValueError, OverflowError) as error:
            tag = node.tag.rpartition(":")[2]
            line = node.start_mark.line + 1
            raise InputError(f"the value on line {line} is not a valid {tag}") from error


def _refuse_repeated_keys(mapping: yaml.MappingNode) -> None:
    """Refuse a YAML mapping that has the same key twice."""
    seen = set()
    for key, _ in mapping.value:
        if isinstance(key, yaml.ScalarNode):
            if key.value in seen:
                line = key.start_mark.line + 1
                raise InputError(f"the key {key.value!r} is given twice (line {line})")
            seen.add(key.value)


def _construct_float(loader: yaml.SafeLoader, node: yaml.ScalarNode) -> float:
    """Build a float, and mark it as ambiguous if its point could be a thousands separator."""
    number = loader.construct_yaml_float(node)
    return _AmbiguousNumber(number) if re.fullmatch(r"[1-9]\d?\d?\.\d\d0", node.value) else number


_Loader.add_constructor("tag:yaml.org,2002:float", _construct_float)
# YAML 1.1 reads 1e-3 as text, because it has no decimal point.
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"^[-+]?[\d.]*\d\.?[eE][-+]?\d+$"), list("-+.0123456789")
)


@dataclass
class _OpenCollection:
    """A YAML list or mapping whose end is yet to be parsed, with its size and depth so far."""

    anchor: str | None
    size: int
    depth: int


def _check_expanded_size(text: str) -> None:
    """Refuse YAML that is nested too deeply, or whose aliases stand for too many characters."""
    size_and_depth_of: dict[str | None, tuple[int, int]] = {}  # The keys are anchors.
    document = _OpenCollection(anchor=None, size=0, depth=0)
    stack = [document]
    repeated = 0
    for event in yaml.parse(text, _Loader):
        if isinstance(event, yaml.CollectionStartEvent):
            stack.append(_OpenCollection(event.anchor, size=1, depth=1))
            # An alias to a collection from inside it would never end, so it counts as too deep.
            size_and_depth_of[event.anchor] = (0, MAX_DEPTH + 1)
            size = depth = 0
        elif isinstance(event, yaml.CollectionEndEvent):
            closed = stack.pop()
            size, depth = closed.size, closed.depth
            size_and_depth_of[closed.anchor] = (size, depth)
        elif isinstance(event, yaml.ScalarEvent):
            size = 1 + len(event.value)
            depth = 0
            size_and_depth_of[event.anchor] = (size, depth)
        elif isinstance(event, yaml.AliasEvent):
            size, depth = size_and_depth_of.get(event.anchor, (0, 0))
            repeated += size
        else:
            continue
        line = event.start_mark.line + 1  # type: ignore[union-attr]
        _check_limits(line, depth=len(stack) - 1 + depth, repeated=repeated)
        parent = stack[-1]
        parent.size += size
        parent.depth = max(parent.depth, depth + 1)


def _check_limits(line: int, depth: int, repeated: int) -> None:
    """Raise ``InputError`` if YAML is nested too deeply, or its aliases expand to too much text.

    ``line`` is the line number for the message, and ``depth`` is the nesting depth there.
    ``repeated`` is the number of characters that aliases (``*name``) have stood for so far.
    """
    if depth > MAX_DEPTH:
        raise InputError(
            f"line {line} is nested past the limit of {MAX_DEPTH} levels, or its alias refers "
            "to itself"
        )
    if repeated > MAX_REPEATED:
        raise InputError(
            f"by line {line}, aliases repeat more than the limit of {MAX_REPEATED:,} characters"
        )


def _load(text: str) -> Any:
    """Parse YAML text into Python values."""
    # The size is checked first, since a few lines of aliases can stand for billions of values.
    _check_expanded_size(text)
    return yaml.load(text, _Loader)


def parse_value(text: str) -> Any:
    """Parse one YAML value, such as ``1e-3`` or ``[1, 10]``, as it would be read in a config."""
    try:
        return _load(text)
    except (yaml.YAMLError, ValueError) as error:
        raise InputError(f"{text!r:.200} is not a YAML value: {error}") from error


def _clean_pasted_text(text: str) -> str:
    """Return YAML text without what pasting leaves behind.

    Code fences and byte order marks are removed. No-break spaces around keys and values, and tabs
    used as indents, become spaces.
    """
    text = re.sub(r"(?m)^(?:\ufeff|```\w* *(?=\r?$))", "", text)
    spaces_in_syntax = r"(?m)(?:^|(?<=[:,-]))[ \xa0]+|\xa0+(?=[:#])"
    text = re.sub(spaces_in_syntax, lambda spaces: " " * len(spaces[0]), text)
    # If some lines are indented with spaces, a tab could stand for any number of them.
    if re.search(r"(?m)^ +[^\s#]", text):
        return text
    return re.sub(r"(?m)^\t+", lambda tabs: "  " * len(tabs[0]), text)


def read_yaml(path: Path, most_bytes: int | None = None) -> dict[str, Any]:
    """Return the mapping in a YAML file, which may be UTF-8 or UTF-16 with any line ending.

    An ``InputError`` is raised if the file is unreadable, is over ``most_bytes``, is not valid
    YAML or holds no mapping.
    """
    try:
        raw = path.read_bytes() if most_bytes is None else read_at_most(path, most_bytes)
        # YAML's reader detects the encoding, and ends the text with a NUL character.
        text = yaml.reader.Reader(raw).prefix(len(raw) + 1).rstrip("\0")
        content = _load(_clean_pasted_text(text))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    except yaml.reader.ReaderError as error:
        raise InputError(f"{path} is not UTF-8 text ({error.reason}); save it as UTF-8") from error
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except (yaml.YAMLError, ValueError) as error:
        hint = "\nIndent with spaces, not tabs." if "character '\\t'" in str(error) else ""
        raise InputError(f"{path} is not valid YAML: {error!s:.600}{hint}") from error
    if not isinstance(content, dict):
        raise InputError(f"{path} must hold keys and values; `fedsweep init` writes examples")
    return content


def set_key(content: dict[str, Any], path: list[str], value: Any) -> None:
    """Store ``value`` in the nested dict ``content``, under the sequence of keys ``path``.

    For example, ``["training", "lr"]`` sets ``content["training"]["lr"]``. Missing parents are
    created, and an ``InputError`` is raised if a parent holds something other than a dict.
    """
    *parents, last = path
    for parent in parents:
        section = content.get(parent) or {}
        if not isinstance(section, dict):
            raise InputError(
                f"cannot set {'.'.join(path)}: {parent} holds no keys; set {parent} as a whole"
            )
        # The section is copied, in case a YAML anchor shares it with another key.
        content[parent] = dict(section)
        content = content[parent]
    content[last] = value


def validated(model: type[S], content: dict[str, Any], source: object) -> S:
    """Parse ``content`` into a ``model``, or raise one ``InputError`` for up to five bad keys.

    ``source`` says where the content came from, such as a file's name, and starts the message.
    """
    try:
        return model.model_validate(content)
    except ValidationError as error:
        problems = "; ".join(_describe_problem(problem) for problem in error.errors()[:5])
        raise InputError(f"{source}: {problems}") from None


def _describe_problem(problem: Any) -> str:
    """Return one of pydantic's validation errors as a message that names the dotted key."""
    key = ".".join(str(part)[:80] for part in problem["loc"])
    if problem["type"] == "missing":
        return f"the key {key!r} is required"
    if problem["type"] == "value_error":
        message = str(problem["ctx"]["error"])
    else:
        message = f"{problem['msg'].replace('Input should', 'must')}, not {problem['input']!r:.80}"
    return f"{key}: {message}" if key else message
