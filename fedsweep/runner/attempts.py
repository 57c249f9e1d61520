"""One try at a shard, and what is tried next when it goes wrong."""

import re
from dataclasses import dataclass

from fedsweep.runner.shards import Shard

MOST_LOSSES = 5
"""Nodes that a shard may lose between two checkpoints. Past that, it is taken to kill them."""
_SUSPECT_LOSSES = 3


@dataclass(frozen=True)
class Attempt:
    """``losses`` counts nodes lost since its last checkpoint. Only a ``whole`` shard has those."""

    shard: Shard
    retries: int
    whole: bool = True
    losses: int = 0

    @property
    def suspect(self) -> bool:
        """Suspects run one at a time, so that a shard does not share its neighbour's blame."""
        return self.losses >= _SUSPECT_LOSSES

    def after_failure(self) -> list["Attempt"]:
        if self.retries:
            return [Attempt(self.shard, self.retries - 1, self.whole, self.losses)]
        return self._parts(self.losses)

    def after_loss(self) -> list["Attempt"]:
        if self.losses + 1 < MOST_LOSSES:
            return [Attempt(self.shard, self.retries, self.whole, self.losses + 1)]
        return self._parts(_SUSPECT_LOSSES)

    def _parts(self, losses: int) -> list["Attempt"]:
        """An attempt for each run, so that a run which kills its worker fails without the rest."""
        runs = self.shard.runs
        if not self.whole or len(runs) == 1:
            return []
        # A trial's runs differ by strategy, the likeliest thing to set a bad run apart.
        width = sum(run.trial == runs[0].trial for run in runs)
        width = width if width > 1 else min(len(runs), 8)
        parts = (Shard(self.shard.name, runs[start::width]) for start in range(width))
        return [Attempt(part, 0, False, losses) for part in parts]


def advised(cause: str) -> str:
    """A failure's cause, whose first line ends with what to change if memory ran out."""
    first, newline, rest = cause.partition("\n")
    smaller = "or lower training.batch_size or the dataset's train_size"
    fewer = f"raise resources.cpus_per_task so that a node runs fewer shards at once, {smaller}"
    if re.search(r"(CUDA|HIP|GPU).*(out of memory|ALLOC_FAILED)", first):
        advice = f"The GPU's memory ran out: raise resources.gpus_per_task (up to 1), {smaller}"
    elif re.search(r"MemoryError|out of memory|allocate memory", first):
        advice = f"Memory ran out: {fewer}"
    elif first.startswith("WorkerCrashedError"):
        advice = f"If memory ran out, {fewer}"
    else:
        return cause
    return f"{first.rstrip('. ')}. {advice}.{newline}{rest}"
