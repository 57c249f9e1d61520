"""This module logs what was assumed, dropped or found suspect in a user's data, and words it.

A notice's facts are names of files, columns, classes and clients, and counts. They may be saved and
shared. Cells and line numbers go in its ``example``, which is shown in the terminal only.

There are three kinds of notice. A note says what was inferred. A warning says how far to trust a
result that is right. A data check that failed concerns something that would move money if it were
guessed wrongly, so it stops the command and names the option that settles it.
"""

import string
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fedsweep.errors import InputError, counted, join_at_most

_NOTES = {
    "sheet": "read the sheet {sheet!r}, the only one that holds a table.",
    "no header": "it has no header, so its columns are column_1 to {last}.",
    "titles": "skipped {lines:line} above the table.",
    "units": "skipped a row of units below the header.",
    "further titles": "skipped {lines:line} of titles, footers or further headers.",
    "renamed": "read {pairs:list}.",
    "dropped": "dropped {rows:row} {reason}.",
    "duplicates": "dropped {rows:row} {reason}. If equal rows are different people, pass {remedy}.",
    "copies": "dropped {rows:row} {reason} more often than chance explains. If they are different "
    "people, pass {remedy}.",
    "NA": "among the codes in {column!r}, NA is a value; {remedy} changes that.",
    "respelt": "in {column!r}, read {count:spelling} as another; {remedy} keeps them apart.",
    "read as": "read {column!r} as {kind}.",
    "id": "left out {column!r}, which looks like {kind}; if it is data, pass {remedy}.",
    "unused": "nobody holds {columns:list}.",
    "assumed amounts": "{column!r} is read as numbers, for regression; if it names "
    "classes, pass {remedy}.",
    "assumed classes": "{column!r} is read as classes; for regression, pass {remedy}.",
    "table": "read {rows:row}, and {count:column} to learn from ({text:,} categorical): "
    "{columns:list}. The label {label!r} holds {labels}.",
    "arrays": "Read {rows:example} of shape {shape}, whose labels are {labels}.",
    "own tests": "The clients' own test examples are not used.",
    "test set": "The test set has {rows:row}.",
    "drawn test set": "The test set has {rows:row}: {share:.0%} of each client's rows, drawn anew "
    "for each seed.",
    "equal rows": "kept {rows:row} equal to an earlier one, as different people's.",
    "few rows in common": "{client} and {other} have {rows:row} in common, too few to matter.",
    "repeating id": "{columns:list} repeats, so the {rows:row} are taken as {count:group}, and "
    "each group stays on one side of a split.",
    "own ids": "each client numbers its own {columns:list}, so the {rows:row} are taken as "
    "{count:group}, and each group stays on one side of a split.",
    "zeros": "read {cells:cell} of {column!r} as missing, since its other values lie far above "
    "zero; if they were measured, pass {remedy}.",
    "real zeros": "read the zeros of {column!r} as measured, although its other values lie far "
    "above zero; if they mean unknown, pass {remedy}.",
    "third class": "the label {name!r:.40} is read as a class of its own; if it means unknown, "
    "pass {remedy}.",
    "other classes": "The client {client!r} has classes of its own in place of some that all "
    "others have. They are read as different classes.",
    "too rare": "left {column!r} out of the dictionary, since under {least} people differ in it, "
    "or share a value.",
    "unlisted": "counted {cells:value} of {column!r} as missing, since the dictionary does not "
    "list them.",
    "clipped": "clipped {cells:value} of {column!r} to the dictionary's range.",
    "vouched": "{column!r} failed a data check, and is used as it is because that was asked for.",
    "different": "{column!r} differs much between {client} and the others. It is used as it is, "
    "since correcting it would not clearly improve the fit, or would move little money.",
    "reading options": "The tables were read with the options {options:list}.",
}
_WARNINGS = {
    "override": "The option {option} overrode the data checks, so {effect}.",
    "overridden mistake": "{column!r} failed a data check, and is used as it is. Correcting it "
    "can move {moved:.0%} of the budget.",
    "partner's override": "{partner!r} made its summary with the option --{option}, which "
    "overrode the checks of its table.",
    "many categories": "the column {column!r} is text with {count:,} different values. It is read "
    "as categories, of which at most {most} are used.",
    "empty": "the column {column!r} has no values.",
    "unread": "left out {column!r}, which looks like {kind}; if it is data, write it as numbers.",
    "only ids": "every column looks like an id, and is used for want of another.",
    "party of ids": "{holder} holds nothing but ids, so it is paid nothing.",
    "lone label": "a value of {column!r} occurs once: is it a typo or a total?",
    "possible copies": "kept {rows:row} equal to an earlier one. If both are one person's, remove "
    "one before you send anything, since a person who is listed twice is protected less.",
    "unmatched": "left out {lost:,} of {rows:row} {reason}.",
    "many unmatched": "left out {lost:,} of {rows:row} {reason}. The money rests on the other "
    "{kept:,}, which may not be typical.",
    "few test rows": "The test set is too small: it has only {rows:row}, so chance decides much of "
    "each score.",
    "few of a class": "The test set is too small: it has only {rows:row} of its rarest class, so "
    "chance decides much of each score.",
}
_DOUBTS = {
    "mixed": "the column {column!r} mixes text with numbers or dates. Write them all one way, or "
    "if they are codes pass {codes}.",
    "counter or rank": "{column!r} looks like a row counter, but a party is paid for it. If it is "
    "data, such as a rank, pass {remedy}; otherwise give it to nobody.",
    "id or text": "{column!r} is text that differs in every row, but a party is paid for it. If it "
    "is data, write it as numbers, or to read it as categories pass {remedy}; otherwise give it to "
    "nobody.",
    "code": "{column!r} has what looks like a code for unknown in {cells:cell}. If that is a real "
    "value, pass {remedy}.",
    "leak": "the column {column!r} nearly gives {label!r} away. If it is recorded after the "
    "outcome or computed from it, leave it out; if it is known beforehand, pass {remedy}.",
    "perfect party": "{party!r} predicts {label!r} perfectly. If the label is computed from its "
    "columns, leave those out; if they are known beforehand, vouch for any of them: {remedy}.",
    "grouped": "the rows look grouped: {rows:,} have only {count:,} values of {column!r}, and "
    "those that share one tend to share the label. A model that meets one person in training and "
    "in testing is paid for remembering, so pass {group}; or if they are different people, "
    "{remedy}.",
    "other scale": "{column!r} is on another scale at {client} than at {other}.{evidence} Convert "
    "it to one unit, or if they really differ so, pass {remedy}.",
    "unlike dictionary": "{column!r} is on another scale than the dictionary's. Convert it to the "
    "dictionary's unit, or if your people really differ so, pass {remedy}.",
    "one person as several": "rows that would count as different people share a value of "
    "{column!r}. If that column identifies people, they would not be protected: name it as the "
    "dictionary's `person`, or pass {group}. If it does not, pass {remedy}.",
    "pasted rows": "it has {rows:row} equal to an earlier one, more than chance explains. A "
    "person who is listed twice would be protected less and paid for twice. Remove the copies, or "
    "if they are different people, pass {remedy}.",
    "other coding": "{column!r} has other values at {client} than at {other}.{evidence} Code it "
    "one way, or if they really differ so, pass {remedy}.",
    "swapped codes": "the two values of {column!r} seem to be the other way round at {client}."
    "{evidence} Code it one way, or if it really acts otherwise there, pass {remedy}.",
    "contrary labels": "the labels contradict each other: what predicts {column!r} elsewhere "
    "predicts its opposite at {client}.{evidence} Check whose labels are reversed, or if they "
    "really differ so, pass {remedy}.",
    "rows in common": "{client} and {other} have {rows:row} in common, and nothing says whose they "
    "are. Remove them from one, or if they are different people, pass {remedy}.",
    "people in test set": "{count:,} people are both in the test set and at a client, so models "
    "would be paid for remembering them. Remove them from one, or if the model is meant for people "
    "whom it has met, pass {remedy}.",
    "most unmatched": "only {kept:,} of its {rows:row} have an id that is in every file. Money "
    "would rest on those few, who may not be typical. Check the ids, leave out the party that has "
    "so few, or pass {remedy}.",
}
"""The words for each data check that can fail."""
_READ_OTHERWISE = {
    1: ("further titles", "NA", "respelt", "read as", "id", "unread"),
    2: ("copies", "equal rows", "zeros", "repeating id", "own ids"),
    3: ("real zeros",),
}
"""For each stored format, the notices that mark what later formats read differently."""


class _NoticeFormatter(string.Formatter):
    """A formatter like ``str.format``, which can also count and list.

    ``{n:row}`` gives "1 row" or "2 rows", and ``{names:list}`` gives the names between commas.
    """

    def format_field(self, value: Any, spec: str) -> str:
        """Format one field of a message's template as ``str.format`` does, with two more specs.

        The spec "list" joins the names in ``value`` with commas. A spec that is any other word is a
        noun to count, so 2 with "row" gives "2 rows".
        """
        if spec == "list":
            return join_at_most((name[:90] for name in value), 30)
        return counted(value, spec) if spec.isalpha() else format(value, spec)


def quoted(cells: Iterable[object], most: int = 3) -> str:
    """Quote the first ``most`` cells for a message, each cut to 40 characters, between commas."""
    return join_at_most((f"{cell!r:.40}" for cell in cells), most)


@dataclass(frozen=True)
class Notice:
    """One note, warning or failed data check, whose ``facts`` fill in its ``kind``'s wording."""

    kind: str
    file: str | None
    facts: dict[str, Any]
    warning: bool
    example: str = field(default="", compare=False)

    @property
    def text(self) -> str:
        """This message about how a table was read, as a sentence for the user.

        It is the template for the message's ``kind`` filled in with its ``facts``, after the file's
        name if there is one. It quotes no example cells, so it is safe to save and share.
        """
        words = _NoticeFormatter().format((_NOTES | _WARNINGS | _DOUBTS)[self.kind], **self.facts)
        return f"{self.file}: {words}" if self.file else words

    @property
    def with_example(self) -> str:
        """This message about how a table was read, followed by its example, if it has one.

        The example quotes cells or lines of the file, as in "The first is on line 7.", so this form
        is for the terminal.
        """
        example = self.example[:1].upper() + self.example[1:]
        return f"{self.text} {example}." if example else self.text


@dataclass(frozen=True)
class Dropped:
    """The rows of one file that were left out for one reason."""

    file: str
    reason: str
    lines: list[int]
    """Lines of a text file, or rows of another. They are not saved."""


@dataclass
class Log:
    """The notices that were raised, and the rows that were dropped, while reading some files."""

    files: Sequence[Path] = ()
    notices: list[Notice] = field(default_factory=list)
    dropped: list[Dropped] = field(default_factory=list)
    vouched: set[str] = field(default_factory=set)
    """The columns that the user wants used as they are."""
    as_in_paper: bool = False
    """Whether to read tables as the vertical study's paper does. That study pays nobody, so a data
    check that fails is only a warning.
    """

    def name_of(self, path: Path) -> str:
        """Return a short name for the file ``path`` that tells it from the other files being read.

        It is the file's name with as few of its folders as are needed, such as "a/data.csv" if
        there is also a "b/data.csv".
        """
        parts = path.absolute().parts
        others = [file.absolute().parts for file in self.files]
        others = [other for other in others if other != parts]
        depth = 1
        while depth < len(parts) - 1 and any(other[-depth:] == parts[-depth:] for other in others):
            depth += 1
        return "/".join(parts[-depth:])

    def add(
        self,
        what: str,
        file: str | None = None,
        example: str = "",
        warn: bool = False,
        **facts: Any,
    ) -> None:
        """Log a message to the user about how a table was read, unless it is logged already.

        Args:
            what: The name of the message's template, such as "dropped".
            file: The name of the file that it is about, if any.
            example: Cells or line numbers, which are shown in the terminal but never saved.
            warn: Whether to make a warning of what is usually a note.
            facts: The values that fill in the template.
        """
        notice = Notice(what, file, facts, warn or what not in _NOTES, example)
        if notice not in self.notices:
            self.notices.append(notice)

    @property
    def notes(self) -> list[str]:
        """The logged messages that only say what was inferred in reading the tables, as sentences.

        Warnings and failed data checks are left out.
        """
        return [notice.text for notice in self.notices if not notice.warning]

    @property
    def warnings(self) -> list[str]:
        """The text of every warning and of every data check that failed."""
        return [notice.text for notice in self.notices if notice.warning]

    def changes(self, format: int) -> list[str]:
        """Return the logged messages that may explain why a table now gives other data than before.

        ``format`` is the version of the storage format in which earlier training runs were saved.
        The messages are those about any rule for reading tables that fedsweep has changed since
        that version.
        """
        kinds: list[str] = []
        for last_format, changed in _READ_OTHERWISE.items():
            if format <= last_format:
                kinds += changed
        return [notice.with_example for notice in self.notices if notice.kind in kinds]

    def stop_if_in_doubt(self) -> None:
        """Raise one InputError that lists the failed data checks in the log, if there are any.

        Nothing is raised if ``as_in_paper`` is set. That mode reproduces the vertical study's
        paper, and treats a failed check as a warning.
        """
        failures = [notice.with_example for notice in self.notices if notice.kind in _DOUBTS]
        if not failures or self.as_in_paper:
            return
        # They are named together, so that one more try can settle them all.
        lines = failures[:10]
        if len(failures) > 10:
            lines.append("There are more.")
        raise InputError("\n".join(lines))

    def for_terminal(self) -> list[str]:
        """Return the messages that were logged while reading tables, as lines to print.

        The notes come first, and then the warnings, which start with "Warning: ". Each line ends
        with its example from the file, if it has one.
        """
        notes = [notice.with_example for notice in self.notices if not notice.warning]
        warnings = [f"Warning: {notice.with_example}" for notice in self.notices if notice.warning]
        return notes + warnings
