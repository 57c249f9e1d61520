"""Check a sweep folder that fetch.sh has copied.

    python workflows/check_copy.py DIR [--finished]

It exits 0 if the copy is whole; 1 if it must be copied again; and with --finished, 3 if runs are
missing. A damaged file is deleted, since rsync would pass over one of the right size and date.
"""

import sqlite3
import sys
from pathlib import Path

import fedsweep
from fedsweep.tracking.database import transaction


def sound(database: Path) -> bool:
    try:
        with transaction(database) as connection:
            return bool(connection.execute("PRAGMA quick_check").fetchone() == ("ok",))
    except sqlite3.DatabaseError:
        return False


def check(folder: Path, finished: bool) -> int:
    try:
        state = fedsweep.status(folder)
    except fedsweep.InputError as error:
        print(error, file=sys.stderr)
        return 1
    for path in state["damaged"]:
        print(f"{path} fails its checksum.", file=sys.stderr)
        Path(path).unlink()
    if state["damaged"]:
        return 1
    if (database := folder / "mlflow.db").exists() and not sound(database):
        database.replace(aside := database.with_name("mlflow.torn.db"))
        print(
            f"mlflow.db changed as it was copied, and is now {aside}. `fedsweep ui` makes it anew."
        )
    runs = state["runs"]
    if runs["done"] == runs["total"]:
        print(f"The copy is whole: all {runs['total']:,} runs pass their checksums.")
        return 0
    print(
        f"The copy has {runs['done']:,} of {runs['total']:,} runs, which pass their checksums; "
        f"{runs['failed']:,} failed and {runs['pending']:,} are pending. The sweep is not finished."
    )
    return 3 if finished else 0


if __name__ == "__main__":
    sys.exit(check(Path(sys.argv[1]), "--finished" in sys.argv[2:]))
