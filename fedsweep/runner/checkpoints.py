"""Unfinished shards on disk. A checkpoint that cannot be believed only costs time."""

import io
import zipfile
from collections.abc import Callable

from fedsweep.results.files import BLANK_CHECKSUM, checksum_holds, with_checksum, write_atomically
from fedsweep.results.record import Record
from fedsweep.runner.shards import Shard
from fedsweep.trust import trusted


class Checkpoints:
    def __init__(self, record: Record, say: Callable[[str], None]) -> None:
        self.record, self.say = record, say
        self._written: set[str] = set()

    def write(self, shard: Shard, states: bytes) -> None:
        write_atomically(self.record.checkpoint(shard.name), with_checksum(states + BLANK_CHECKSUM))
        self._written.add(shard.name)

    def read(self, shard: Shard) -> bytes | None:
        path, folder = self.record.checkpoint(shard.name), self.record.folder
        if not path.exists():
            return None
        ours = shard.name in self._written or trusted(folder)
        if not ours and any(run.pickles_code for run in shard.runs):
            self.say(
                f"Shards with a Flower strategy start afresh: their checkpoints can hold code, and "
                f"{folder} is not known to be yours. If you trust it, use `fedsweep rerun`."
            )
            return None
        content = path.read_bytes()
        holds = checksum_holds(content)
        if holds:
            return content[: -len(BLANK_CHECKSUM)]
        if holds is None and _sound_archive(content):
            return content
        self.say(f"{path} is damaged or has no checksum, so its shard starts afresh.")
        return None


def _sound_archive(content: bytes) -> bool:
    """A checkpoint without our checksum is PyTorch's zip file, whose CRCs PyTorch never checks."""
    try:
        archive = zipfile.ZipFile(io.BytesIO(content))
        # PyTorch would skip an entry that is marked as a folder, and leave its tensor unset.
        return archive.testzip() is None and not any(i.external_attr for i in archive.infolist())
    except Exception:  # A damaged zip file fails in many ways.
        return False
