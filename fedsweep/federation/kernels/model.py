"""A network on the kernels: its buffers, and the calls that train and score it."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from fedsweep.data.augment import DRAWS
from fedsweep.data.resident import ResidentData
from fedsweep.federation.kernels import convolution, dense, inputs, losses, optimisers
from fedsweep.federation.kernels.compiler import Call
from fedsweep.federation.kernels.convolution_backward import backward, listing_size
from fedsweep.federation.kernels.layout import LANES, Convolution, Dense, Plane, lay_out
from fedsweep.federation.kernels.matrices import arrange, to_lanes, to_rows
from fedsweep.federation.kernels.program import Block, Program, allocate
from fedsweep.federation.kernels.tracing import Layer
from fedsweep.federation.network import Network
from fedsweep.federation.schedule import Job
from fedsweep.federation.settings import Training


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

    def prepare(self) -> list[Call]:
        return []


@dataclass
class _DensePasses(_Passes):
    layer: Dense

    def forward(self, training: bool) -> Call:
        return dense.forward(self.layer).on(self.weights, self.x.lanes, self.y.lanes)

    def backward(self, block: Block, previous: _Passes | None) -> list[Call]:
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

    def prepare(self) -> list[Call]:
        return [convolution.mix_kernels(self.layer).on(self.weights, self.mixed)]

    def forward(self, training: bool) -> Call:
        return convolution.forward(self.layer, training).on(
            self.weights, self.mixed, self.x.lanes, self.y.lanes, self.winners, self.scratch
        )

    def backward(self, block: Block, previous: _Passes | None) -> list[Call]:
        listing = (allocate(listing_size(self.layer), kind) for kind in (np.float32, np.int32))
        given = block.count, self.weights, self.x.rows, self.winners, self.y.gradient_rows
        made = self.gradient, self.x.gradient_rows
        return [backward(self.layer, previous is None).on(*given, *made, *listing)]


class FusedModel:
    """Trains and scores one model at a time, so no result depends on what else is computed."""

    def __init__(self, network: Network, layers: Sequence[Layer], data: ResidentData) -> None:
        self.data, self.classes, self.block = data, network.classes, Block()
        laid = lay_out(data.dataset.shape, layers)
        if network.shape != data.dataset.shape or laid[-1].target.channels != data.dataset.classes:
            raise ValueError("the network was built for another dataset")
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

    def train(self, jobs: list[Job], training: Training, mu: float) -> Tensor:
        """Each job's model after local training with a fresh optimiser, as (jobs, P)."""
        state, anchor = allocate(2 * self.size), allocate(self.size)
        if training.optimizer == "adam":
            optimiser, fresh = optimisers.adam, [training.lr, 1.0, 1.0]
        else:
            optimiser, fresh = optimisers.sgd, [training.lr, training.momentum or 0.0]
        settings = np.array(fresh, float)
        step = [optimiser(self.size).on(settings, self.weights, self.gradient, state)]
        if mu:
            pull = np.array([mu], float)
            step[:0] = [
                optimisers.proximal(self.size).on(pull, self.weights, anchor, self.gradient)
            ]
        examples = len(self.data.dataset.x_train)
        program = Program(self.block, examples, self._prepare, self._learn, step)
        trained = np.empty((len(jobs), len(self.places)), np.float32)
        # Paired strategies train on the same batches.
        alike = defaultdict(list)
        for job, model in zip(jobs, trained, strict=True):
            alike[id(job.client), job.epochs, job.seed].append((job, model))
        for group in alike.values():
            learn = program.on(*group[0][0].batches(training.batch_size))
            for job, model in group:
                self._load(job.start.numpy())
                anchor[:], state[:], settings[:] = self.weights, 0, fresh
                learn()
                self.weights.take(self.places, out=model, mode="clip")
        return torch.from_numpy(trained)

    def score(self, models: Tensor) -> Tensor:
        """Test accuracy and mean cross-entropy, (models × 2)."""
        scores, (totals, call) = np.empty((len(models), 2)), self._scoring
        for number, model in enumerate(models.numpy()):
            self._load(model)
            totals.fill(0)
            call()
            scores[number] = totals
        return torch.from_numpy(scores / len(self.data.dataset.y_test))

    def outputs(self, models: Tensor) -> Tensor:
        """The models' outputs on the test set, (models × examples × classes)."""
        kept = np.empty((len(models), len(self.data.dataset.y_test), self.classes), np.float32)
        block, keep = self.block, losses.keep_outputs(self.classes)
        for model, own in zip(models.numpy(), kept, strict=True):
            self._load(model)
            program = self._testing(keep.on(block.count, block.rows, self.output.lanes, own))
            program.on(*self._test_batch)()
        return torch.from_numpy(kept)

    def _load(self, model: np.ndarray) -> None:
        if model.shape != self.places.shape:
            raise ValueError(f"a model has {len(self.places):,} weights, not {model.shape}")
        self._flat[:] = model
        self._arrange()

    @cached_property
    def _prepare(self) -> list[Call]:
        return [call for layer in self.passes for call in layer.prepare()]

    @cached_property
    def _learn(self) -> list[Call]:
        """The calls that add a block's gradient."""
        block, output = self.block, self.output
        calls = self._fetch(self.data.dataset.x_train, self.data.augment)
        for layer in self.passes:
            calls += [to_rows(layer.x.size).on(layer.x.lanes, layer.x.rows), layer.forward(True)]
        loss = losses.cross_entropy_gradient(self.classes)
        calls.append(loss.on(output.lanes, block.labels, block.weights, output.gradient_lanes))
        for layer, previous in reversed([*zip(self.passes, [None, *self.passes], strict=False)]):
            calls += layer.backward(block, previous)
        return calls

    @cached_property
    def _infer(self) -> list[Call]:
        forward = [layer.forward(False) for layer in self.passes]
        return self._fetch(self.data.dataset.x_test, False) + forward

    def _testing(self, last: Call) -> Program:
        examples = len(self.data.dataset.x_test)
        return Program(self.block, examples, self._prepare, [*self._infer, last])

    @cached_property
    def _test_batch(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        labels = self.data.dataset.y_test.astype(np.int16)
        return np.arange(len(labels), dtype=np.int32)[None], labels[None], np.zeros(1, np.int64)

    @cached_property
    def _scoring(self) -> tuple[np.ndarray, Call]:
        block, totals = self.block, np.zeros(2)
        tally = losses.tally(self.classes).on(
            block.count, self.output.lanes, block.labels, allocate(3 * LANES), totals
        )
        return totals, self._testing(tally).on(*self._test_batch)

    def _fetch(self, examples: np.ndarray, augment: bool) -> list[Call]:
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
