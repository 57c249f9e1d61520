"""Find the layers of a PyTorch module by watching its forward pass run.

Watching the torch functions that it calls finds the same layers however the module is written, with
``nn`` layers or with functional calls. The fused kernels are compiled from the result.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

MAX_KERNEL_HEIGHT = 7
"""The CPU kernels convolve by Winograd's method, which loses precision for taller kernels."""

_NO_PADDING = (0, 0, 0, 0)
_METADATA_QUERIES = {"size", "dim", "numel", "__len__", "__get__"}
"""Torch functions that can read a tensor's shape or other attributes without computing anything."""


class Unsupported(Exception):
    """Raised when the fused kernels cannot run a model. The message gives the reason."""


@dataclass(frozen=True)
class Layer:
    """A convolution or a dense layer, together with any ReLU and pooling that follow it.

    Attributes:
        weight: The name of the weight parameter in the module.
        bias: The name of the bias parameter, or None if the layer has no bias.
        shape: The shape of one example's output, after any pooling.
        kernel: A convolution's kernel height and width, or None for a dense layer.
        padding: The zeros around the input: left, right, top and bottom.
        relu: Whether ReLU follows.
        pool: Whether 2×2 max-pooling follows.
    """

    weight: str
    bias: str | None
    shape: tuple[int, ...]
    kernel: tuple[int, int] | None = None
    padding: tuple[int, ...] = _NO_PADDING
    relu: bool = False
    pool: bool = False


def trace(module: nn.Module, shape: tuple[int, ...]) -> tuple[Layer, ...]:
    """Return the module's layers in the order in which they run on examples of this shape.

    Raises:
        Unsupported: If the module computes anything that these layers do not describe.
    """
    if next(module.buffers(), None) is not None:
        raise Unsupported("it has buffers, as batch normalisation does")
    layers = _trace_one_pass(module, shape, training=True, batch_size=2)
    if layers != _trace_one_pass(module, shape, training=False, batch_size=3):
        raise Unsupported("it computes other things in training than in scoring")
    used = [name for layer in layers for name in (layer.weight, layer.bias) if name]
    trainable = [
        name
        for name, parameter in module.named_parameters()
        if parameter.requires_grad and not parameter._backward_hooks
    ]
    if sorted(used) != sorted(trainable):
        raise Unsupported("it has parameters that are frozen, shared, hooked or unused")
    return layers


def _trace_one_pass(
    module: nn.Module, shape: tuple[int, ...], training: bool, batch_size: int
) -> tuple[Layer, ...]:
    """Run the module on a batch of zeros, in training or evaluation mode, and return its layers."""
    module.train(training)
    with torch.enable_grad(), _Tracer(module, torch.zeros(batch_size, *shape)) as tracer:
        output = module(tracer.latest)
    ends_in_dense = tracer.layers and not tracer.layers[-1].kernel and tracer.padding == _NO_PADDING
    if output is not tracer.latest or not ends_in_dense:
        raise Unsupported("it does not end in a dense layer")
    return tuple(tracer.layers)


class _Tracer(TorchFunctionMode):
    """Records layers while a forward pass runs, and refuses all but one chain of known operations.

    A torch function ``f`` is handled by the method ``on_f``, which takes that function's arguments
    after the input tensor.

    Attributes:
        latest: The end of the chain so far, which the next operation must take as its input.
        result: The output of the operation that is being handled.
        padding: The padding that was added since the last layer, for the next convolution.
        layers: The layers found so far.
    """

    def __init__(self, module: nn.Module, examples: Tensor) -> None:
        """Prepare to record the layers of ``module`` while it runs on the batch ``examples``."""
        super().__init__()
        self.latest = examples
        self.padding: tuple[int, ...] = _NO_PADDING
        self.names_by_id = {id(parameter): name for name, parameter in module.named_parameters()}
        self.layers: list[Layer] = []

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        """Run a torch function that the module called, record it, and return its result."""
        kwargs = dict(kwargs or {})
        self.result = function(*args, **kwargs)
        name = function.__name__
        if name in _METADATA_QUERIES and not isinstance(self.result, Tensor):
            return self.result
        handler = getattr(self, f"on_{name.strip('_')}", None)
        if handler is None:
            raise Unsupported(f"it uses {name.strip('_')}")
        source = args[0] if args else kwargs.pop("input", None)
        if source is not self.latest or not torch.is_grad_enabled():
            raise Unsupported("its layers are not one plain chain")
        if self.padding != _NO_PADDING and name not in ("conv2d", "pad"):
            raise Unsupported("it pads something other than a convolution's input")
        handler(*args[1:], **kwargs)
        self.latest = self.result
        return self.result

    def on_linear(self, weight: Tensor, bias: Tensor | None = None) -> None:
        """Record a dense layer."""
        if self.latest.ndim != 2:
            raise Unsupported("a dense layer's input is not flattened")
        self._add_layer(weight, bias)

    def on_conv2d(
        self,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
    ) -> None:
        """Record a convolution, with its own padding and any that came just before it."""
        height, width = weight.shape[2:]
        if {*_as_pair(stride), *_as_pair(dilation), groups} != {1} or self.latest.ndim != 4:
            raise Unsupported("a convolution has strides, dilation or groups")
        if height > MAX_KERNEL_HEIGHT:
            raise Unsupported(f"a convolution's kernel is over {MAX_KERNEL_HEIGHT} high")
        # However the padding is given, the shapes tell how much there is.
        added_rows = self.result.shape[2] + height - 1 - self.latest.shape[2]
        added_columns = self.result.shape[3] + width - 1 - self.latest.shape[3]
        left = added_columns // 2
        top = added_rows // 2
        self.on_pad((left, added_columns - left, top, added_rows - top))
        self._add_layer(weight, bias, kernel=(height, width), padding=self.padding)
        self.padding = _NO_PADDING

    def on_pad(self, pad: Any, mode: str = "constant", value: float | None = None) -> None:
        """Add zero padding (left, right, top, bottom) to the next convolution's input."""
        if mode != "constant" or value or len(pad) != 4 or min(pad) < 0:
            raise Unsupported("it pads other than with zeros around an image")
        self.padding = tuple(old + new for old, new in zip(self.padding, pad, strict=True))

    def on_relu(self, inplace: bool = False) -> None:
        """Record that ReLU follows the last layer."""
        if not self.layers:
            raise Unsupported("it starts with ReLU")
        self.layers[-1] = replace(self.layers[-1], relu=True)

    def on_max_pool2d(
        self,
        kernel_size: Any,
        stride: Any = None,
        padding: Any = 0,
        dilation: Any = 1,
        ceil_mode: bool = False,
        return_indices: bool = False,
    ) -> None:
        """Record that 2×2 max-pooling follows the last layer."""
        is_plain_2x2 = (
            _as_pair(kernel_size) == (2, 2)
            and _as_pair(stride or kernel_size) == (2, 2)
            and _as_pair(padding) == (0, 0)
            and _as_pair(dilation) == (1, 1)
            and not ceil_mode
        )
        follows_unpooled_layer = self.layers and not self.layers[-1].pool
        if not is_plain_2x2 or not follows_unpooled_layer:
            raise Unsupported("it pools other than 2×2, once after a convolution")
        self.layers[-1] = replace(self.layers[-1], pool=True, shape=tuple(self.result.shape[1:]))

    def on_flatten(self, *args: Any, **kwargs: Any) -> None:
        """Refuse a reshape unless it flattens each example or leaves the shape as it was."""
        flat_shape = (len(self.latest), self.latest[0].numel())
        if self.result.shape not in (flat_shape, self.latest.shape):
            raise Unsupported("it reshapes other than to flatten each example")

    on_view = on_reshape = on_contiguous = on_flatten

    def _add_layer(self, weight: Tensor, bias: Tensor | None, **fields: Any) -> None:
        """Append a layer, if its weight and bias are parameters of the module in usual shapes."""
        tensors = [weight] if bias is None else [weight, bias]
        usual_shapes = weight.ndim > 1 and (bias is None or bias.shape == weight.shape[:1])
        if not usual_shapes or any(id(tensor) not in self.names_by_id for tensor in tensors):
            raise Unsupported("a layer's weights are not its own plain parameters")
        layer = Layer(
            weight=self.names_by_id[id(weight)],
            bias=self.names_by_id.get(id(bias)),
            shape=tuple(self.result.shape[1:]),
            **fields,
        )
        self.layers.append(layer)


def _as_pair(size: Any) -> tuple[int, ...]:
    """Return (height, width) from a size given as an integer or as a sequence of one or two."""
    if isinstance(size, int):
        return size, size
    if len(size) == 1:
        return size[0], size[0]
    return tuple(size)[:2]
