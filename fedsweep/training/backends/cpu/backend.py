"""A network on the CPU kernels: its buffers, and the calls that train and score it."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from fedsweep.data.augment import DRAWS
from fedsweep.data.resident import ResidentData
from fedsweep.training.algorithm import Algorithm
from fedsweep.training.backends.base import Backend
from fedsweep.training.backends.cpu import convolution, dense, inputs, losses, optimisers
from fedsweep.training.backends.cpu.compiler import KernelCall
from fedsweep.training.backends.cpu.convolution_backward import backward, listing_size
from fedsweep.training.backends.cpu.layout import LANES, Convolution, Dense, Plane, lay_out
from fedsweep.training.backends.cpu.matrices import arrange, to_lanes, to_rows
from fedsweep.training.backends.cpu.program import Block, Program, allocate
from fedsweep.training.backends.tracing import Layer
from fedsweep.training.hardware import Hardware
from fedsweep.training.jobs import Job
from fedsweep.training.losses import Loss
from fedsweep.training.network import Network


class _Activation:
    """A plane's buffers. Memory is taken up only by those that get used."""

    def __init__(self, plane: Plane) -> None:
        self.size = plane.size
        self.lanes, self.rows, self.gradient_lanes, self.gradient_rows = (
            allocate(plane.size * LANES) for _ in range(4)
        )


@dataclass
class _Passes:
    """One layer between its activations, on its part of the weights and their gradient."""

    x: _Activation
    y: _Activation
    weights: np.ndarray
    gradient: np.ndarray

    def prepare(self) -> list[KernelCall]:
        return []


@dataclass
class _DensePasses(_Passes):
    layer: Dense

    def forward(self, training: bool) -> KernelCall:
        return dense.forward(self.layer).on(self.weights, self.x.lanes, self.y.lanes)

    def backward(self, block: Block, previous: _Passes | None) -> list[KernelCall]:
        x, dy = self.x, self.y.gradient_lanes
        calls = [dense.weight_gradient(self.layer).on(x.rows, self.y.lanes, dy, self.gradient)]
        if previous:
            calls.append(dense.input_gradient(self.layer).on(self.weights, dy, x.gradient_lanes))
        if isinstance(previous, _ConvolutionPasses):
            calls.append(to_rows(x.size).on(x.gradient_lanes, x.gradient_rows))
        return calls


@dataclass
class _ConvolutionPasses(_Passes):
    layer: Convolution

    def __post_init__(self) -> None:
        self.mixed = allocate(convolution.mixed_size(self.layer))
        self.scratch = allocate(convolution.scratch_size(self.layer))
        self.winners = allocate(convolution.winners_size(self.layer), np.int8)

    def prepare(self) -> list[KernelCall]:
        return [convolution.mix_kernels(self.layer).on(self.weights, self.mixed)]

    def forward(self, training: bool) -> KernelCall:
        return convolution.forward(self.layer, training).on(
            self.weights, self.mixed, self.x.lanes, self.y.lanes, self.winners, self.scratch
        )

    def backward(self, block: Block, previous: _Passes | None) -> list[KernelCall]:
        listing = (allocate(listing_size(self.layer), kind) for kind in (np.float32, np.int32))
        given = block.count, self.weights, self.x.rows, self.winners, self.y.gradient_rows
        made = self.gradient, self.x.gradient_rows
        return [backward(self.layer, previous is None).on(*given, *made, *listing)]


class CpuKernels(Backend):
    """Trains and scores one model at a time, so no result depends on what else is computed."""

    name, title = "kernels", "fused kernels"

    def __init__(
        self, network: Network, data: ResidentData, hardware: Hardware, layers: Sequence[Layer]
    ) -> None:
        super().__init__(network, data, hardware)
        self.classes, self.block = network.classes, Block()
        laid = lay_out(data.dataset.shape, layers)
        self.plane, self.size = laid[0].source, sum(layer.size for layer in laid)
        self.weights, self.gradient = allocate(self.size), allocate(self.size)
        self.passes: list[_DensePasses | _ConvolutionPasses] = []
        places, start, x = {}, 0, _Activation(self.plane)
        for named, layer in zip(layers, laid, strict=True):
            own, y = slice(start, start + layer.size), _Activation(layer.target)
            buffers = x, y, self.weights[own], self.gradient[own]
            self.passes.append(
                _DensePasses(*buffers, layer)
                if isinstance(layer, Dense)
                else _ConvolutionPasses(*buffers, layer)
            )
            places[named.weight] = start + layer.weight_places().ravel()
            places[named.bias or ""] = start + layer.biases + np.arange(layer.target.channels)
            start, x = own.stop, y
        self.places = np.concatenate([places[name] for name in network.names])
        """Where each entry of the network's flat vector lies among the weights."""
        self.output, self._flat = x, np.empty(len(self.places), np.float32)
        if not 0 <= self.places.min() <= self.places.max() < self.size:
            raise IndexError("a weight's place is outside the model")
        self._arrange = arrange(len(self.places), self.size).on(
            self._flat, self.places, self.weights
        )

    def train(self, jobs: Sequence[Job], algorithm: Algorithm) -> Tensor:
        self.check_jobs(jobs)
        state, anchor, correction = (allocate(times * self.size) for times in (2, 1, 1))
        if algorithm.optimizer == "sgd":
            optimiser, fresh = optimisers.sgd, [algorithm.lr, algorithm.momentum]
        else:
            optimiser, fresh = optimisers.adam, [algorithm.lr, 1.0, 1.0]
        settings, step = np.array(fresh, float), self._regularise(algorithm, anchor)
        if corrected := any(job.correction is not None for job in jobs):
            step.append(optimisers.correct(self.size).on(correction, self.gradient))
        step.append(optimiser(self.size).on(settings, self.weights, self.gradient, state))
        learn_block = [*self._forward, *self._loss(algorithm), *self._backward]
        program = Program(self.block, self._prepare, learn_block, step)
        trained = np.empty((len(jobs), len(self.places)), np.float32)
        alike = defaultdict(list)
        for job, model in zip(jobs, trained, strict=True):
            alike[job.batch_key].append((job, model))
        for group in alike.values():
            learn = program.on(*group[0][0].batches(algorithm.batch_size))
            for job, model in group:
                self._load(job.start.numpy())
                anchor[:], state[:], settings[:] = self.weights, 0, fresh
                if corrected:
                    correction[self.places] = (
                        0 if job.correction is None else job.correction.numpy()
                    )
                learn()
                self.weights.take(self.places, out=model, mode="clip")
        return torch.from_numpy(trained)

    def score(self, models: Tensor) -> Tensor:
        scores, (totals, call) = np.empty((len(models), 2)), self._scoring
        for number, model in enumerate(models.numpy()):
            self._load(model)
            totals.fill(0)
            call()
            scores[number] = totals
        return torch.from_numpy(scores / len(self.data.dataset.y_test))

    def outputs(self, models: Tensor) -> Tensor:
        kept = np.empty((len(models), len(self.data.dataset.y_test), self.classes), np.float32)
        latest, call = self._keeping
        for number, model in enumerate(models.numpy()):
            self._load(model)
            call()
            kept[number] = latest
        return torch.from_numpy(kept)

    def _regularise(self, algorithm: Algorithm, anchor: np.ndarray) -> list[KernelCall]:
        pulls = (algorithm.proximal_mu, anchor), (algorithm.penalty, allocate(self.size))
        calls = [
            optimisers.proximal(self.size).on(
                np.array([pull], float), self.weights, towards, self.gradient
            )
            for pull, towards in pulls
            if pull
        ]
        if algorithm.shrinkage:
            factor = np.array([1 - algorithm.shrinkage])
            calls.append(optimisers.shrink(self.size).on(factor, self.weights))
        return calls

    def _loss(self, algorithm: Algorithm) -> list[KernelCall]:
        """The calls that turn a block's outputs into their gradient."""
        block, gradient, calls = self.block, self.output.gradient_lanes, []
        given = self.output.lanes, block.labels, block.weights
        loss = Loss.of(self.data.dataset, algorithm, self.data.device)
        if loss.table is not None:
            table = loss.table.numpy()
            if loss.regression:
                return [losses.squared_error_gradient().on(*given, table, gradient)]
            calls.append(losses.weigh(self.classes).on(block.labels, table, block.weights))
        return [*calls, losses.cross_entropy_gradient(self.classes).on(*given, gradient)]

    def _load(self, model: np.ndarray) -> None:
        if model.shape != self.places.shape:
            raise ValueError(f"a model has {len(self.places):,} weights, not {model.shape}")
        self._flat[:] = model
        self._arrange()

    @cached_property
    def _prepare(self) -> list[KernelCall]:
        return [call for layer in self.passes for call in layer.prepare()]

    @cached_property
    def _forward(self) -> list[KernelCall]:
        calls = self._fetch(self.data.dataset.x_train, self.data.augment)
        for layer in self.passes:
            calls += [to_rows(layer.x.size).on(layer.x.lanes, layer.x.rows), layer.forward(True)]
        return calls

    @cached_property
    def _backward(self) -> list[KernelCall]:
        pairs = reversed([*zip(self.passes, [None, *self.passes], strict=False)])
        return [call for layer, previous in pairs for call in layer.backward(self.block, previous)]

    @cached_property
    def _infer(self) -> list[KernelCall]:
        forward = [layer.forward(False) for layer in self.passes]
        return self._fetch(self.data.dataset.x_test, False) + forward

    def _testing(self, last: KernelCall) -> KernelCall:
        """The call that runs the test set as one batch."""
        dataset = self.data.dataset
        rows = np.arange(len(dataset.y_test), dtype=np.int32)
        labels = rows if dataset.regression else dataset.y_test.astype(np.int32)
        program = Program(self.block, self._prepare, [*self._infer, last])
        return program.on(rows[None], labels[None], np.zeros(1, np.int64))

    @cached_property
    def _keeping(self) -> tuple[np.ndarray, KernelCall]:
        block, kept = self.block, np.empty((len(self.data.dataset.y_test), self.classes), "float32")
        keep = losses.keep_outputs(self.classes)
        return kept, self._testing(keep.on(block.count, block.rows, self.output.lanes, kept))

    @cached_property
    def _scoring(self) -> tuple[np.ndarray, KernelCall]:
        block, totals = self.block, np.zeros(2)
        tally = losses.tally(self.classes).on(
            block.count, self.output.lanes, block.labels, allocate(3 * LANES), totals
        )
        return totals, self._testing(tally)

    def _fetch(self, examples: np.ndarray, augment: bool) -> list[KernelCall]:
        """The calls that fill the first layer's input."""
        examples = np.ascontiguousarray(examples, np.uint8 if self.data.scale < 1 else np.float32)
        data, block, shape, dtype = self.data, self.block, examples.shape[1:], examples.dtype
        size, scale = inputs.staged_size(shape), data.scale
        staged, raw = allocate(LANES * size, dtype), allocate(size * LANES)
        shifts = allocate(LANES, np.int32)
        calls = [
            inputs.gather(shape, dtype).on(examples, block.rows, shifts, staged),
            to_lanes(size, dtype).on(staged, raw),
        ]
        if augment:
            draws = allocate(DRAWS * LANES)
            calls = [
                inputs.draw(shape[2]).on(block.origin, draws, shifts),
                *calls,
                inputs.crop_and_flip(shape).on(draws, raw),
                inputs.jitter(shape, scale).on(draws, raw),
            ]
        moments = data.mean.numpy().ravel(), 1 / data.deviation.numpy().ravel()
        standardise = inputs.standardise(self.plane, 1.0 if augment else scale)
        return [*calls, standardise.on(raw, *moments, self.passes[0].x.lanes)]
