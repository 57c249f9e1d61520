"""Checking a saved statement."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from fedsweep.api.types import Verification, Verified
from fedsweep.errors import InputError
from fedsweep.games.concepts import Rule
from fedsweep.pages.result import shown
from fedsweep.partners.summaries.receiving import read_summaries
from fedsweep.partners.verification import compare_with_summaries, is_for_period
from fedsweep.statements.verify import differences


def verify(
    folder: str | Path, *, concept: str | Rule | None = None, summaries: Sequence[str | Path] = ()
) -> Verification:
    """Compute a statement again from its games, and name every figure that differs.

    ``folder`` is a statement's, a file in it, or a folder that holds statements. One that a rule of
    somebody's own has solved needs that ``concept`` named again: no code is imported otherwise.
    Each of the ``summaries`` must be one that the statement was made from, and with all partners'
    its values are computed again too. Of several statements, only those of their period are
    compared with them.
    """
    given = Path(folder).expanduser().absolute()
    root = given.parent if given.is_file() else given
    patterns = ("statement.*", "*/statement.*", "payouts/*/statement.*")
    found = next(filter(None, (sorted({p.parent for p in root.glob(at)}) for at in patterns)), None)
    if found is None:
        raise InputError(
            f"{folder} holds no statement; `fedsweep payout` prints where one is saved"
        )
    statements: list[Verified] = []
    sent = read_summaries([Path(path).expanduser() for path in summaries]) if summaries else []
    of_period = [each for each in found if sent and is_for_period(each, sent[0].period)] or found
    for each in found:
        notes: list[str] = []
        own = sent if each in of_period else []
        changed = differences(
            each, concept, partial(compare_with_summaries, own, each, notes), notes
        )
        statements.append({"folder": str(each), "differences": changed, "notes": notes})
    holds = not any(each["differences"] for each in statements)
    return shown(Verification(holds=holds, statements=statements))
