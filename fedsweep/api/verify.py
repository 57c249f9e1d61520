"""Checks a saved statement by computing it again from its evidence."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from fedsweep.api.types import Verification, Verified
from fedsweep.errors import InputError
from fedsweep.games.concepts import Rule
from fedsweep.pages.result import with_notebook_display
from fedsweep.partners.summaries.receiving import read_summaries
from fedsweep.partners.summaries.summary import Summary
from fedsweep.partners.verification import compare_with_summaries, is_for_period
from fedsweep.statements.verify import differences, read_statement


def verify(
    folder: str | Path, *, concept: str | Rule | None = None, summaries: Sequence[str | Path] = ()
) -> Verification:
    """Compute saved payout statements again, and name every figure that differs.

    A statement is the document that gives each party's share and payment. It is computed from its
    evidence, which is the measurements saved with it, such as coalitions' scores.

    ``folder`` is a statement's, a file in it, or a folder that holds statements. A statement whose
    shares came from a user's own function, in place of the Shapley value for example, needs that
    ``concept`` named again, because no code is imported otherwise.

    ``summaries`` are the files of sums that partners sent in place of their rows. Each must be one
    that the statement was made from. Given all partners' summaries, the values are computed again
    too. Of several statements, only those of the summaries' period are compared with them.

    Returns whether everything ``holds``, and the id, differences and notes of the ``statements``.
    """
    folders = _find_statements(folder)
    received = read_summaries([Path(path).expanduser() for path in summaries]) if summaries else []
    same_period = []
    if received:
        same_period = [path for path in folders if is_for_period(path, received[0].period)]
    compared = same_period or folders
    statements = [
        _verify_statement(path, concept, received if path in compared else []) for path in folders
    ]
    holds = not any(statement["differences"] for statement in statements)
    return with_notebook_display(Verification(holds=holds, statements=statements))


def _find_statements(folder: str | Path) -> list[Path]:
    """Return the folders of the saved payout statements at or below a path, in sorted order.

    Such a folder has a file ``statement.*``. The path may be that folder, a file in it, its parent,
    or a sweep's folder with payouts/. ``InputError`` is raised if there is none.
    """
    given = Path(folder).expanduser().absolute()
    root = given.parent if given.is_file() else given
    for pattern in ("statement.*", "*/statement.*", "payouts/*/statement.*"):
        folders = sorted({path.parent for path in root.glob(pattern)})
        if folders:
            return folders
    raise InputError(f"{folder} holds no statement; name the folder that has statement.json")


def _verify_statement(
    folder: Path, concept: str | Rule | None, summaries: list[Summary]
) -> Verified:
    """Recompute the payout statement in ``folder`` from the measurements that were saved with it.

    ``concept`` is the user's own rule for computing shares, if the statement used one. The
    statement is also compared with any ``summaries``, which are the sums that partners sent in
    place of their rows.

    Return a dict of the ``folder``, the ``id``, the ``differences`` found, and ``notes``.
    """
    notes: list[str] = []
    check_source = partial(compare_with_summaries, summaries, folder, notes)
    wrong = differences(folder, concept, check_source, notes)
    checked_id = None if wrong else read_statement(folder).get("id")
    return {"folder": str(folder), "id": checked_id, "differences": wrong, "notes": notes}
