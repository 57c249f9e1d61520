"""The back end that runs on the fused CPU kernels.

It allocates a network's buffers once, and builds the lists of kernel calls that train and score it.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence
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
from fedsweep.training.backends.cpu.convolution_backward import backward, live_list_size
from fedsweep.training.backends.cpu.layout import LANES, Convolution, Dense, Plane, lay_out
from fedsweep.training.backends.cpu.matrices import scatter, to_lanes, to_rows
from fedsweep.training.backends.cpu.program import Block, Program, allocate
from fedsweep.training.backends.tracing import Layer
from fedsweep.training.hardware import Hardware
from fedsweep.training.jobs import Job
from fedsweep.training.losses import Loss
from fedsweep.training.network import Network


class _Activation:
    """The buffers for a layer's input or output and for its gradient, for a block of 16 examples.

    Each is there in lanes, (size, 16), and in rows, (16, size). A buffer that is never used takes
    up no memory.
    """

    def __init__(self, plane: Plane) -> None:
        """Allocate buffers for a layer's input or output and for its gradient, for 16 examples.

        ``plane`` is the memory layout of one example, and gives its size. The values and the
        gradient each get two buffers, one of shape (size, 16) and one of (16, size).
        """
        self.size = plane.size
        self.lanes = allocate(plane.size * LANES)
        self.rows = allocate(plane.size * LANES)
        self.gradient_lanes = allocate(plane.size * LANES)
        self.gradient_rows = allocate(plane.size * LANES)


@dataclass
class _LayerPasses:
    """One layer's buffers, from which the kernel calls of its two passes are built.

    ``x`` is the layer's input and ``y`` its output. ``weights`` and ``gradient`` are views of this
    layer's part of the whole model's arrays.
    """

    x: _Activation
    y: _Activation
    weights: np.ndarray
    gradient: np.ndarray

    def prepare(self) -> list[KernelCall]:
        """Return the kernel calls that this layer needs between a weight update and its next use.

        By default there are none. A convolution overrides this to transform its filters.
        """
        return []


@dataclass
class _DensePasses(_LayerPasses):
    """The buffers and kernel calls of a dense layer."""

    layer: Dense

    def forward(self, training: bool) -> KernelCall:
        """Return the call that computes the layer's output. It is the same in training or not."""
        return dense.forward(self.layer).on(self.weights, self.x.lanes, self.y.lanes)

    def backward(self, block: Block, previous: _LayerPasses | None) -> list[KernelCall]:
        """Return the kernel calls that backpropagate through this layer, without running them.

        They add to the gradient of its weights, and compute that of its input for the layer
        ``previous``, which is None for the first layer. ``block`` describes the 16 examples in
        hand.
        """
        x = self.x
        dy = self.y.gradient_lanes
        calls = [dense.weight_gradient(self.layer).on(x.rows, self.y.lanes, dy, self.gradient)]
        if previous is not None:
            calls.append(dense.input_gradient(self.layer).on(self.weights, dy, x.gradient_lanes))
        if isinstance(previous, _ConvolutionPasses):  # A convolution reads its gradient in rows.
            calls.append(to_rows(x.size).on(x.gradient_lanes, x.gradient_rows))
        return calls


@dataclass
class _ConvolutionPasses(_LayerPasses):
    """The buffers and kernel calls of a convolution."""

    layer: Convolution

    def __post_init__(self) -> None:
        """Allocate a convolution's buffers for transformed filters, scratch and pooling choices."""
        self.mixed_filters = allocate(convolution.mixed_filters_size(self.layer))
        self.scratch = allocate(convolution.scratch_size(self.layer))
        self.winners = allocate(convolution.winners_size(self.layer), np.int8)

    def prepare(self) -> list[KernelCall]:
        """Return the kernel call that transforms the filters for Winograd's fast convolution.

        The call is in a list of one, and is not run yet. It must run before the forward pass
        whenever the weights have changed.
        """
        return [convolution.mix_filters(self.layer).on(self.weights, self.mixed_filters)]

    def forward(self, training: bool) -> KernelCall:
        """Return the kernel call that computes the convolution's output, without running it.

        With ``training``, the call also records which pixel of each max-pool was the largest.
        """
        return convolution.forward(self.layer, training).on(
            self.weights, self.mixed_filters, self.x.lanes, self.y.lanes, self.winners, self.scratch
        )

    def backward(self, block: Block, previous: _LayerPasses | None) -> list[KernelCall]:
        """Return the kernel calls that backpropagate through this layer, without running them.

        They add to the gradient of its weights, and compute that of its input for the layer
        ``previous``, which is None for the first layer. ``block`` describes the 16 examples in
        hand.
        """
        live_values = allocate(live_list_size(self.layer), np.float32)
        live_offsets = allocate(live_list_size(self.layer), np.int32)
        call = backward(self.layer, previous is None).on(
            block.count,
            self.weights,
            self.x.rows,
            self.winners,
            self.y.gradient_rows,
            self.gradient,
            self.x.gradient_rows,
            live_values,
            live_offsets,
        )
        return [call]


class CpuKernels(Backend):
    """The back end that trains and scores on one CPU core with fused kernels.

    It works on one model at a time, so no result depends on which other models are computed.

    Attributes:
        weights: The current model, padded and reordered into the kernels' layout.
        gradient: The gradient of those weights, in the same layout.
        size: The length of both arrays.
        offsets: Where each entry of a model's flat parameter vector lies in ``weights``.
        passes: Each layer's buffers and kernel calls.
        output: The buffers of the last layer's output.
    """

    name = "kernels"
    title = "fused kernels"

    def __init__(
        self, network: Network, data: ResidentData, hardware: Hardware, layers: Sequence[Layer]
    ) -> None:
        """Lay out the network's layers in memory, and allocate their buffers."""
        super().__init__(network, data, hardware)
        self.classes = network.classes
        self.block = Block()
        layouts = lay_out(data.dataset.shape, layers)
        self.input_plane = layouts[0].source
        self.size = sum(layout.size for layout in layouts)
        self.weights = allocate(self.size)
        self.gradient = allocate(self.size)
        self.passes = _connect_layers(layouts, self.weights, self.gradient)
        self.output = self.passes[-1].y
        self.offsets = _parameter_offsets(network, layers, layouts)
        if not 0 <= self.offsets.min() <= self.offsets.max() < self.size:
            raise IndexError("a weight's offset is outside the model")
        self._flat_model = np.empty(len(self.offsets), np.float32)
        self._scatter_into_weights = scatter(len(self.offsets), self.size).on(
            self._flat_model, self.offsets, self.weights
        )

    def train(self, jobs: Sequence[Job], algorithm: Algorithm) -> Tensor:
        """Run each job (one client's local training) and return the models, (jobs, parameters)."""
        self.check_jobs(jobs)
        optimiser_state = allocate(2 * self.size)
        anchor = allocate(self.size)  # A job's starting weights, towards which FedProx pulls.
        correction = allocate(self.size)
        has_corrections = any(job.correction is not None for job in jobs)
        if algorithm.optimizer == "sgd":
            optimiser = optimisers.sgd
            initial_settings = [algorithm.lr, algorithm.momentum]
        else:
            optimiser = optimisers.adam
            initial_settings = [algorithm.lr, 1.0, 1.0]  # Each step updates the last two.
        settings = np.array(initial_settings, float)

        step = self._regularisation_calls(algorithm, anchor)
        if has_corrections:
            step.append(optimisers.add_correction(self.size).on(correction, self.gradient))
        step.append(optimiser(self.size).on(settings, self.weights, self.gradient, optimiser_state))
        per_block = [*self._forward_calls, *self._loss_calls(algorithm), *self._backward_calls]
        program = Program(self.block, self._prepare_calls, per_block, step)

        trained = np.empty((len(jobs), len(self.offsets)), np.float32)
        for indices in _group_by_batches(jobs):
            run_all_steps = program.on(*jobs[indices[0]].batches(algorithm.batch_size))
            for index in indices:
                job = jobs[index]
                self._load(job.start.numpy())
                anchor[:] = self.weights
                optimiser_state[:] = 0
                settings[:] = initial_settings
                if has_corrections:
                    values = 0 if job.correction is None else job.correction.numpy()
                    correction[self.offsets] = values
                run_all_steps()
                self.weights.take(self.offsets, out=trained[index], mode="clip")
        return torch.from_numpy(trained)

    def score(self, models: Tensor) -> Tensor:
        """Return each model's test accuracy and mean cross-entropy, (models, 2)."""
        scores = np.empty((len(models), 2))
        totals, add_to_totals = self._totals_and_call
        for index, model in enumerate(models.numpy()):
            self._load(model)
            totals.fill(0)
            add_to_totals()
            scores[index] = totals
        return torch.from_numpy(scores / len(self.data.dataset.y_test))

    def outputs(self, models: Tensor) -> Tensor:
        """Return the models' outputs on the test set, (models, examples, classes)."""
        outputs = np.empty((len(models), len(self.data.dataset.y_test), self.classes), np.float32)
        buffer, fill_buffer = self._outputs_and_call
        for index, model in enumerate(models.numpy()):
            self._load(model)
            fill_buffer()
            outputs[index] = buffer
        return torch.from_numpy(outputs)

    def _load(self, model: np.ndarray) -> None:
        """Copy a flat parameter vector into the weights that the kernels work on."""
        if model.shape != self.offsets.shape:
            raise ValueError(f"a model has {len(self.offsets):,} weights, not {model.shape}")
        self._flat_model[:] = model
        self._scatter_into_weights()

    def _regularisation_calls(self, algorithm: Algorithm, anchor: np.ndarray) -> list[KernelCall]:
        """Return the kernel calls that apply FedProx's term and weight decay in a training step.

        ``algorithm`` gives their strengths, and one of zero gets no call. ``anchor`` is the buffer
        of starting weights towards which FedProx pulls. The calls are not run yet.
        """
        calls = []
        if algorithm.proximal_mu:
            calls.append(self._proximal_call(algorithm.proximal_mu, anchor))
        if algorithm.penalty:
            calls.append(self._proximal_call(algorithm.penalty, allocate(self.size)))
        if algorithm.shrinkage:
            factor = np.array([1 - algorithm.shrinkage])
            calls.append(optimisers.shrink_weights(self.size).on(factor, self.weights))
        return calls

    def _proximal_call(self, strength: float, anchor: np.ndarray) -> KernelCall:
        """Return the call that adds ``strength * (weights - anchor)`` to the gradient."""
        return optimisers.add_proximal_term(self.size).on(
            np.array([strength], float), self.weights, anchor, self.gradient
        )

    def _loss_calls(self, algorithm: Algorithm) -> list[KernelCall]:
        """Return the kernel calls that compute the loss's gradient for the model's outputs.

        They work on 16 examples at a time. ``algorithm`` supplies any class weights.
        """
        outputs = self.output.lanes
        gradient = self.output.gradient_lanes
        labels = self.block.labels
        weights = self.block.weights
        loss = Loss.of(self.data, algorithm)
        calls = []
        if loss.table is not None:
            table = loss.table.numpy()
            if loss.regression:
                squared_error = losses.squared_error_gradient()
                return [squared_error.on(outputs, labels, weights, table, gradient)]
            calls.append(losses.apply_class_weights(self.classes).on(labels, table, weights))
        cross_entropy = losses.cross_entropy_gradient(self.classes)
        calls.append(cross_entropy.on(outputs, labels, weights, gradient))
        return calls

    @cached_property
    def _prepare_calls(self) -> list[KernelCall]:
        """The kernel calls that redo the convolutions' Winograd transforms of their filters.

        They must run before a forward pass whenever the weights have changed.
        """
        return [call for layer in self.passes for call in layer.prepare()]

    @cached_property
    def _forward_calls(self) -> list[KernelCall]:
        """The kernel calls that fetch 16 training examples and run the forward pass on them."""
        calls = self._input_calls(self.data.x_train.numpy(), self.data.augment)
        for layer in self.passes:
            # The backward pass will need each layer's input in rows.
            calls.append(to_rows(layer.x.size).on(layer.x.lanes, layer.x.rows))
            calls.append(layer.forward(training=True))
        return calls

    @cached_property
    def _backward_calls(self) -> list[KernelCall]:
        """The kernel calls that backpropagate 16 examples, from the last layer to the first."""
        calls = []
        for index in reversed(range(len(self.passes))):
            previous = self.passes[index - 1] if index > 0 else None
            calls.extend(self.passes[index].backward(self.block, previous))
        return calls

    @cached_property
    def _inference_calls(self) -> list[KernelCall]:
        """The kernel calls that fetch 16 test examples and run the forward pass on them."""
        forward = [layer.forward(training=False) for layer in self.passes]
        return self._input_calls(self.data.dataset.x_test, augment=False) + forward

    def _test_set_call(self, use_outputs: KernelCall) -> KernelCall:
        """Return a kernel call that runs the loaded model over the whole test set.

        After every 16 examples it makes the call ``use_outputs``, which reads the model's outputs.
        """
        dataset = self.data.dataset
        rows = np.arange(len(dataset.y_test), dtype=np.int32)
        labels = rows if dataset.regression else dataset.y_test.astype(np.int32)
        program = Program(self.block, self._prepare_calls, [*self._inference_calls, use_outputs])
        # The whole test set is one batch.
        return program.on(rows[None], labels[None], np.zeros(1, np.int64))

    @cached_property
    def _outputs_and_call(self) -> tuple[np.ndarray, KernelCall]:
        """A buffer (test examples, classes), and the call that fills it with a model's outputs."""
        buffer = np.empty((len(self.data.dataset.y_test), self.classes), np.float32)
        copy_block = losses.copy_outputs(self.classes).on(
            self.block.count, self.block.rows, self.output.lanes, buffer
        )
        return buffer, self._test_set_call(copy_block)

    @cached_property
    def _totals_and_call(self) -> tuple[np.ndarray, KernelCall]:
        """An array [correct predictions, summed loss], and the kernel call that adds to it.

        The call runs the loaded model over the whole test set.
        """
        totals = np.zeros(2)
        scratch = allocate(3 * LANES)
        add_block = losses.add_correct_and_loss(self.classes).on(
            self.block.count, self.output.lanes, self.block.labels, scratch, totals
        )
        return totals, self._test_set_call(add_block)

    def _input_calls(self, examples: np.ndarray, augment: bool) -> list[KernelCall]:
        """Return the kernel calls that fetch 16 rows of ``examples`` as the first layer's input.

        The calls standardise the rows. With ``augment`` they first crop, flip and jitter them.
        """
        scale = self.data.scale
        examples = np.ascontiguousarray(examples, np.uint8 if scale < 1 else np.float32)
        shape = examples.shape[1:]
        size = inputs.gathered_size(shape)
        in_rows = allocate(LANES * size, examples.dtype)
        in_lanes = allocate(size * LANES)
        shifts = allocate(LANES, np.int32)
        calls = [
            inputs.gather(shape, examples.dtype).on(examples, self.block.rows, shifts, in_rows),
            to_lanes(size, examples.dtype).on(in_rows, in_lanes),
        ]
        if augment:
            draws = allocate(DRAWS * LANES)
            calls = [
                inputs.draw_augmentation(shape[2]).on(self.block.origin, draws, shifts),
                *calls,
                inputs.crop_and_flip(shape).on(draws, in_lanes),
                inputs.jitter(shape, scale).on(draws, in_lanes),
            ]
        mean = self.data.mean.numpy().ravel()
        inverse_deviation = 1 / self.data.deviation.numpy().ravel()
        # Augmented images have already been scaled, by the colour jitter.
        standardise = inputs.standardise(self.input_plane, 1.0 if augment else scale)
        calls.append(standardise.on(in_lanes, mean, inverse_deviation, self.passes[0].x.lanes))
        return calls


def _connect_layers(
    layouts: Sequence[Dense | Convolution], weights: np.ndarray, gradient: np.ndarray
) -> list[_DensePasses | _ConvolutionPasses]:
    """Allocate each layer's buffers, so that one layer's output is the next one's input.

    ``layouts`` has each layer's memory layout. ``weights`` and ``gradient`` are the whole model's
    flat arrays, of which each layer gets a view of its own part. The result has an object for each
    layer, which holds its buffers and builds the kernel calls of its forward and backward passes.
    """
    passes: list[_DensePasses | _ConvolutionPasses] = []
    x = _Activation(layouts[0].source)
    start = 0
    for layout in layouts:
        y = _Activation(layout.target)
        end = start + layout.size
        if isinstance(layout, Dense):
            passes.append(_DensePasses(x, y, weights[start:end], gradient[start:end], layout))
        else:
            passes.append(_ConvolutionPasses(x, y, weights[start:end], gradient[start:end], layout))
        x = y
        start = end
    return passes


def _parameter_offsets(
    network: Network, layers: Sequence[Layer], layouts: Sequence[Dense | Convolution]
) -> np.ndarray:
    """Return the index of each model parameter in the CPU kernels' padded weight array.

    The result is in the order of the flat parameter vector of ``network``. ``layers`` names each
    layer's weight and bias, and ``layouts`` says how the kernels arrange them in memory.
    """
    offsets_by_name = {}
    start = 0
    for layer, layout in zip(layers, layouts, strict=True):
        offsets_by_name[layer.weight] = start + layout.weight_offsets().ravel()
        if layer.bias:
            first_bias = start + layout.bias_offset
            offsets_by_name[layer.bias] = first_bias + np.arange(layout.target.channels)
        start += layout.size
    return np.concatenate([offsets_by_name[name] for name in network.names])


def _group_by_batches(jobs: Sequence[Job]) -> list[list[int]]:
    """Return the jobs' indices in groups, within which all jobs train on the same batches."""
    groups: dict[Hashable, list[int]] = defaultdict(list)
    for index, job in enumerate(jobs):
        groups[job.batch_key].append(index)
    return list(groups.values())
