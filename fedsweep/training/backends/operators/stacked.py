"""Train many models at once, stacked into one batched computation.

A *lane* is the place of one model in the stack. A training step has fixed shapes and finds its
batch through a counter on the device, so it never waits for the host, and a GPU can replay it as
one CUDA graph.
"""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from fedsweep.data.resident import ResidentData
from fedsweep.training.algorithm import ADAM_BETAS, ADAM_EPSILON, Algorithm
from fedsweep.training.backends.operators.schedule import Schedule
from fedsweep.training.hardware import MIN_STEPS_FOR_GRAPH, captured
from fedsweep.training.jobs import PADDING, Job
from fedsweep.training.losses import Loss
from fedsweep.training.network import Network

_BETA_1, _BETA_2 = ADAM_BETAS


def train_stacked(
    network: Network,
    data: ResidentData,
    jobs: Sequence[Job],
    algorithm: Algorithm,
    dtype: torch.dtype,
    max_lanes: int,
) -> Tensor:
    """Run the jobs (each one client's local training), up to ``max_lanes`` of them at once.

    Returns the trained models, (jobs, parameters). ``dtype`` is the type of the activations.
    """
    schedule = Schedule(jobs, algorithm.batch_size, max_lanes)
    has_corrections = any(job.correction is not None for job in jobs)
    stack = _ModelStack(network, data, schedule, algorithm, dtype, has_corrections)
    trained = torch.empty(len(jobs), network.size, device=data.device)
    take_step: Callable[[], None] = stack.step
    if data.device.type == "cuda" and network.capturable and schedule.steps >= MIN_STEPS_FOR_GRAPH:
        take_step = captured(stack.step, stack.rewind)
    for step in range(schedule.steps):
        for lane, job in schedule.starts.get(step, ()):
            stack.start_job(lane, jobs[job])
        take_step()
        for lane, job in schedule.ends.get(step, ()):
            trained[job] = stack.weights[lane, : network.size]
    return trained


class _ModelStack:
    """The weights and optimiser state of the models that train together, one row for each lane."""

    def __init__(
        self,
        network: Network,
        data: ResidentData,
        schedule: Schedule,
        algorithm: Algorithm,
        dtype: torch.dtype,
        has_corrections: bool,
    ) -> None:
        """Allocate the weights and optimiser state of several models that train side by side.

        ``schedule`` says how many models there are and which batch each takes in every step. Its
        batches are copied to the device. ``dtype`` is the type of the activations.
        ``has_corrections`` makes room for a vector to add to each model's gradients, as in
        SCAFFOLD.
        """
        self.network = network
        self.data = data
        self.algorithm = algorithm
        self.dtype = dtype
        self.loss = Loss.of(data, algorithm)
        adam_factors = _adam_factors(algorithm.lr, schedule.step_numbers)
        self.inputs_by_step = [
            torch.from_numpy(array).to(data.device)
            for array in (schedule.rows, schedule.labels, schedule.keys, adam_factors)
        ]
        self.step_counter = torch.zeros(1, dtype=torch.long, device=data.device)
        # Each lane holds whole SIMD vectors. A scalar tail would round differently, and which
        # weights fell into it would depend on the number of lanes.
        width = -(-network.size // 64) * 64
        self.state = torch.zeros(6, schedule.lanes, width, device=data.device)
        (
            self.weights,
            self.anchor,  # The job's starting weights, towards which FedProx pulls.
            self.first_moment,  # For SGD, this is the momentum buffer.
            self.second_moment,
            self.gradient,
            self.scratch,
        ) = self.state
        self.correction = torch.zeros_like(self.gradient) if has_corrections else None
        # These are views of the flat rows, one for each of the network's tensors.
        self.parameters = [part.detach().requires_grad_() for part in network.split(self.weights)]
        self.parameter_gradients = network.split(self.gradient)

    def rewind(self) -> None:
        """Reset the step counter, so that the next training step takes the first batches again."""
        self.step_counter.zero_()

    def start_job(self, lane: int, job: Job) -> None:
        """Begin one client's local training, ``job``, among the models that train side by side.

        Row ``lane`` of the stacked weights gets the job's starting model and any gradient
        correction, and that row's optimiser state is reset.
        """
        self.state[:2, lane, : len(job.start)] = job.start  # The weights and the anchor.
        self.state[2:4, lane].zero_()  # Both moments.
        if self.correction is not None:
            correction = 0 if job.correction is None else job.correction
            self.correction[lane, : len(job.start)] = correction

    def step(self) -> None:
        """Take one optimiser step for every model in the stack, each on its own next batch."""
        rows, labels, keys, adam_factors = (
            table.index_select(0, self.step_counter)[0] for table in self.inputs_by_step
        )
        self.step_counter += 1
        inputs = self.network.prepare(self.data.batch(rows, keys).to(self.dtype))
        logits = self.network.logits([part.to(self.dtype) for part in self.parameters], inputs)
        is_example = labels != PADDING
        negated_losses = self.loss.negated(logits, (labels * is_example).long())
        # This is the sum of the lanes' mean losses. A NaN in one reaches no other lane's gradient.
        loss = (negated_losses * (is_example / -is_example.sum(1, keepdim=True).clamp_min(1))).sum()
        gradients = torch.autograd.grad(
            loss, self.parameters, allow_unused=True, materialize_grads=True
        )
        for target, gradient in zip(self.parameter_gradients, gradients, strict=True):
            target.copy_(gradient)
        self._regularise()
        self._update_weights(adam_factors)

    def _regularise(self) -> None:
        """Add SCAFFOLD's correction and FedProx's term to the gradient, and apply weight decay.

        Each is skipped if it is not in use.
        """
        algorithm = self.algorithm
        if self.correction is not None:
            self.gradient.add_(self.correction)
        if algorithm.proximal_mu:
            drift = torch.sub(self.weights, self.anchor, out=self.scratch)
            self.gradient.add_(drift, alpha=algorithm.proximal_mu)
        if algorithm.penalty:
            self.gradient.add_(self.weights, alpha=algorithm.penalty)
        if algorithm.shrinkage:
            self.weights.mul_(1 - algorithm.shrinkage)

    def _update_weights(self, adam_factors: Tensor) -> None:
        """Apply a step of SGD or Adam to all models' weights in place, from the stored gradient.

        ``adam_factors``, (models, 2), has each model's negative step size and epsilon. SGD ignores
        it.
        """
        algorithm = self.algorithm
        gradient = self.gradient
        if algorithm.optimizer == "sgd":
            torch.add(gradient, self.first_moment, alpha=algorithm.momentum, out=self.first_moment)
            self.weights.add_(self.first_moment, alpha=-algorithm.lr)
            return
        self.first_moment.lerp_(gradient, 1 - _BETA_1)
        self.second_moment.mul_(_BETA_2).addcmul_(gradient, gradient, value=1 - _BETA_2)
        denominator = torch.sqrt(self.second_moment, out=self.scratch).add_(adam_factors[:, 1:])
        direction = torch.div(self.first_moment, denominator, out=self.scratch)
        self.weights.addcmul_(direction, adam_factors[:, :1])


def _adam_factors(learning_rate: float, step_numbers: np.ndarray) -> np.ndarray:
    """Return Adam's negative step size and its epsilon, with the bias corrections folded in.

    ``step_numbers`` count from 1. The result has their shape, with a last axis of length 2 added.
    """
    steps = np.arange(1, step_numbers.max() + 1)
    root = np.sqrt(1 - _BETA_2**steps)
    negative_step_sizes = -learning_rate * root / (1 - _BETA_1**steps)
    factors = np.stack([negative_step_sizes, ADAM_EPSILON * root], axis=1)
    return factors.astype(np.float32)[step_numbers - 1]
