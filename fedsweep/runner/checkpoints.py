"""Saving unfinished shards to disk, and reading them back to resume.

A checkpoint that is damaged or untrusted is ignored, which costs only time.
"""

import io
import zipfile
from collections.abc import Callable

from fedsweep.results.files import BLANK_CHECKSUM, checksum_holds, with_checksum, write_atomically
from fedsweep.results.record import Record
from fedsweep.runner.shards import Shard
from fedsweep.trust import trusted


class Checkpoints:
    """The checkpoint files in a sweep's folder. ``say`` tells the user when one is ignored."""

    def __init__(self, record: Record, say: Callable[[str], None]) -> None:
        """Keep checkpoints in the sweep folder ``record``. ``say`` shows a message to the user."""
        self.record = record
        self.say = say
        self._written_here: set[str] = set()

    def write(self, shard: Shard, states: bytes) -> None:
        """Save ``states`` and a checksum as the checkpoint file of a shard (a batch of runs).

        ``states`` is the serialised state of each of those runs.
        """
        write_atomically(self.record.checkpoint(shard.name), with_checksum(states + BLANK_CHECKSUM))
        self._written_here.add(shard.name)

    def read(self, shard: Shard) -> bytes | None:
        """Return the serialised states of a shard's runs, or None if it must start afresh.

        That is so if its checkpoint is missing or damaged, or could run someone else's code.

        A shard is a batch of runs that one Ray task computes. Its checkpoint could run code if it
        holds pickled Flower strategies and is in a folder that the user does not trust.
        """
        path = self.record.checkpoint(shard.name)
        if not path.exists():
            return None
        folder = self.record.folder
        is_trusted = shard.name in self._written_here or trusted(folder)
        if not is_trusted and any(run.pickles_code for run in shard.runs):
            self.say(
                f"Shards with a Flower strategy start afresh: their checkpoints can hold code, and "
                f"{folder} is not known to be yours. If you trust it, use `fedsweep rerun`."
            )
            return None
        content = path.read_bytes()
        is_intact = checksum_holds(content)
        if is_intact:
            return content[: -len(BLANK_CHECKSUM)]
        # A checkpoint without our checksum is a zip file that PyTorch wrote.
        if is_intact is None and _is_intact_zip(content):
            return content
        self.say(f"{path} is damaged or has no checksum, so its shard starts afresh.")
        return None


def _is_intact_zip(content: bytes) -> bool:
    """Return whether the bytes are a zip file, such as a PyTorch checkpoint, with no damage.

    Every entry must pass its CRC check, which PyTorch itself skips when it loads a checkpoint.
    """
    try:
        archive = zipfile.ZipFile(io.BytesIO(content))
        if archive.testzip() is not None:
            return False
        # PyTorch would skip an entry that is marked as a folder, and leave its tensor unset.
        return not any(entry.external_attr for entry in archive.infolist())
    except Exception:  # A damaged zip file fails in many ways.
        return False
