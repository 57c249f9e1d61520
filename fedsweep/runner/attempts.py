"""Deciding what to try next when a shard fails or loses its node, and what to advise the user."""

import re
from dataclasses import dataclass, replace

from fedsweep.runner.shards import Shard

MOST_LOSSES = 5
"""A shard that loses this many nodes between two checkpoints is taken to be killing them."""
_SUSPECT_LOSSES = 3
_MOST_PARTS_OF_UNRELATED_RUNS = 8


@dataclass(frozen=True)
class Attempt:
    """One try at computing a shard, with the history that decides what follows if it goes wrong.

    Attributes:
        shard: The runs to compute.
        retries: How many more times to try after a failure.
        whole: False if the runs are only part of a shard that was split. A part writes no
            checkpoints, and is not split again.
        losses: The number of nodes that were lost under it since its last checkpoint.
    """

    shard: Shard
    retries: int
    whole: bool = True
    losses: int = 0

    @property
    def suspect(self) -> bool:
        """Whether so many nodes died under this shard (batch of runs) that it may be the cause.

        Such suspects run one at a time, so that a shard is not blamed for what another on its node
        does.
        """
        return self.losses >= _SUSPECT_LOSSES

    def after_failure(self) -> list["Attempt"]:
        """Return the attempts to make next, after this batch of runs has crashed or hung.

        That is one retry if any are left, or else an attempt for each part of the split batch. The
        list is empty if it cannot be split, and its runs have then failed.
        """
        if self.retries:
            return [replace(self, retries=self.retries - 1)]
        return self._split(self.losses)

    def after_loss(self) -> list["Attempt"]:
        """Return the attempts to make next, after the node that ran this batch of runs has died.

        That is one retry until five nodes have died since the last checkpoint, and then an attempt
        for each part of the split batch. The list is empty if it cannot be split, and its runs have
        then failed.
        """
        if self.losses + 1 < MOST_LOSSES:
            return [replace(self, losses=self.losses + 1)]
        return self._split(_SUSPECT_LOSSES)

    def _split(self, losses: int) -> list["Attempt"]:
        """Split this shard (batch of runs) into smaller ones, and return an attempt for each.

        A run that kills its worker then fails only its own part. The list is empty if the shard has
        one run or is already a part. ``losses`` is the count of dead nodes that each part starts
        with.
        """
        runs = self.shard.runs
        if not self.whole or len(runs) == 1:
            return []
        # A trial's runs differ by strategy, the likeliest thing to set a bad run apart. So each
        # part takes one run of every trial.
        runs_per_trial = sum(run.trial == runs[0].trial for run in runs)
        if runs_per_trial > 1:
            parts = runs_per_trial
        else:
            parts = min(len(runs), _MOST_PARTS_OF_UNRELATED_RUNS)
        return [
            Attempt(Shard(self.shard.name, runs[start::parts]), 0, whole=False, losses=losses)
            for start in range(parts)
        ]


def add_memory_advice(cause: str) -> str:
    """Return a failure's text, with advice added to its first line if memory may have run out."""
    first_line, newline, rest = cause.partition("\n")
    use_less = "or lower training.batch_size or the dataset's train_size"
    run_fewer = (
        f"raise resources.cpus_per_task so that a node runs fewer shards at once, {use_less}"
    )
    if re.search(r"(CUDA|HIP|GPU).*(out of memory|ALLOC_FAILED)", first_line):
        advice = f"The GPU's memory ran out: raise resources.gpus_per_task (up to 1), {use_less}"
    elif re.search(r"MemoryError|out of memory|allocate memory", first_line):
        advice = f"Memory ran out: {run_fewer}"
    elif first_line.startswith("WorkerCrashedError"):
        advice = f"If memory ran out, {run_fewer}"
    else:
        return cause
    return f"{first_line.rstrip('. ')}. {advice}.{newline}{rest}"
