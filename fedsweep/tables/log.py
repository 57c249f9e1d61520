"""What was assumed, doubted and dropped in reading, for the user to see."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field

from fedsweep.tables.layout import TableFormat

Wording = Callable[[str], str]

_SWITCHES = "header|no-header|keep-spelling|keep-duplicates"
_OPTION = re.compile(rf"(?<= )--(?:({_SWITCHES})\b|([a-z-]+) ('[^']*'|\"[^\"]*\"|[\w-]+))")


@dataclass(frozen=True)
class Dropped:
    file: str
    reason: str
    lines: list[int]
    """Lines of a text file, or rows of another."""


@dataclass
class Log:
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    dropped: list[Dropped] = field(default_factory=list)
    changes: list[str] = field(default_factory=list)
    """Why the table may read otherwise than it did for runs stored in format 1."""

    def lines(self) -> list[str]:
        return [*self.notes, *(f"Warning: {warning}" for warning in self.warnings)]


def config_keys(format: str, others: str, **special: str) -> Wording:
    """Advice names options of the command line. This words it as keys under these prefixes."""

    def key(option: re.Match[str]) -> str:
        name = (option[1] or option[2]).removeprefix("no-").replace("-", "_")
        value = option[3] or ("false" if option[1].startswith("no-") else "true")
        if name in special:
            return special[name].format(value)
        return f"{format if name in TableFormat.model_fields else others}{name}: {value}"

    return lambda message: _OPTION.sub(key, message)
