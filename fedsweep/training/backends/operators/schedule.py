"""Plan which batch each of several stacked models trains on at each step.

Stacked training steps many models at once, and a *lane* is the place of one model in that stack.
Clients differ in size, so a lane takes one job after another, and the jobs are packed to keep every
lane busy until the end.
"""

import heapq
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from fedsweep.training.jobs import PADDING, Job


class Schedule:
    """An assignment of training jobs to parallel lanes, with the batch for every step and lane.

    Attributes:
        lanes: How many models train at once.
        steps: How many steps it takes to finish all jobs.
        rows: The indices of each batch's training examples, (steps, lanes, batch size).
        labels: Their labels, in the same shape. A slot without an example holds ``PADDING``.
        keys: Each batch's random key for augmentation, (steps, lanes).
        step_numbers: Which step of its job each batch is, counted from 1, (steps, lanes).
        starts: For each step, the (lane, job index) pairs whose first step it is.
        ends: For each step, the (lane, job index) pairs whose last step it is.
    """

    def __init__(self, jobs: Sequence[Job], batch_size: int, max_lanes: int) -> None:
        """Plan which client's job trains where in each step, and draw the jobs' batches.

        Up to ``max_lanes`` models train side by side. A lane is one such place, and runs its jobs
        one after another.
        """
        lengths = [job.steps(batch_size) for job in jobs]
        # More lanes than this would only wait for the longest job.
        self.lanes = max(1, min(max_lanes, round(sum(lengths) / max(lengths))))
        placements, self.steps = _pack_longest_first(lengths, self.lanes)

        shape = (self.steps, self.lanes)
        self.rows = np.zeros((*shape, batch_size), dtype=np.int32)
        self.labels = np.full((*shape, batch_size), PADDING, dtype=np.int32)
        self.keys = np.zeros(shape, dtype=np.int64)
        self.step_numbers = np.ones(shape, dtype=np.int64)
        self.starts: dict[int, list[tuple[int, int]]] = defaultdict(list)
        self.ends: dict[int, list[tuple[int, int]]] = defaultdict(list)
        for job, lane, first_step in placements:
            span = (slice(first_step, first_step + lengths[job]), lane)
            self.rows[span], self.labels[span], self.keys[span] = jobs[job].batches(batch_size)
            self.step_numbers[span] = np.arange(1, lengths[job] + 1)
            self.starts[first_step].append((lane, job))
            self.ends[first_step + lengths[job] - 1].append((lane, job))


def _pack_longest_first(lengths: list[int], lanes: int) -> tuple[list[tuple[int, int, int]], int]:
    """Give each job, longest first, to the lane that is free soonest.

    ``lengths`` are the jobs' numbers of steps. Returns (job index, lane, first step) for every job,
    and the number of steps until the last job ends.
    """
    free_at = [(0, lane) for lane in range(lanes)]  # A heap of (first free step, lane).
    placements = []
    for job in sorted(range(len(lengths)), key=lambda job: -lengths[job]):
        step, lane = free_at[0]
        heapq.heapreplace(free_at, (step + lengths[job], lane))
        placements.append((job, lane, step))
    return placements, max(step for step, _ in free_at)
