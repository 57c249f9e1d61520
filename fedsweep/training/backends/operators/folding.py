"""Speed up scoring by folding BatchNorm, a residual sum and ReLU into the convolution before them.

In evaluation mode BatchNorm only scales and shifts each channel, which the convolution's own weight
and bias can do. On a CPU, oneDNN also adds and rectifies while the results are still in registers.
"""

import operator
from typing import TypeVar

import torch
from torch import Tensor, fx, nn
from torch.nn import functional

from fedsweep.training.backends.operators.graphs import WatchedPass

T = TypeVar("T", bound=nn.Module)


class FoldedConvolution(nn.Module):
    """A convolution with the layers that follow it. Call ``refresh`` after their weights change."""

    def __init__(
        self, convolution: nn.Conv2d, norm: nn.BatchNorm2d | None, relu: bool, one_dnn: bool
    ) -> None:
        """Stand in for these layers. With ``one_dnn``, they run as a single call of oneDNN."""
        super().__init__()
        self.convolution = convolution
        self.norm = norm
        self.relu = relu
        self.one_dnn = one_dnn
        self.refresh()

    @torch.no_grad()
    def refresh(self) -> None:
        """Work out the folded weight and bias from the layers' present weights and statistics."""
        weight = self.convolution.weight.detach()
        bias = None if self.convolution.bias is None else self.convolution.bias.detach()
        norm = self.norm
        if norm is not None:
            assert norm.running_mean is not None and norm.running_var is not None
            weight, bias = nn.utils.fusion.fuse_conv_bn_weights(
                weight, bias, norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias
            )
        self.folded = weight, bias

    def forward(self, images: Tensor, residual: Tensor | None = None) -> Tensor:
        """Convolve and normalise the images, add any ``residual``, and apply any ReLU."""
        layer = self.convolution
        if self.one_dnn:
            convolve = torch.ops.mkldnn._convolution_pointwise
            settings = (*self.folded, layer.padding, layer.stride, layer.dilation, layer.groups)
            if residual is None:
                return convolve(images, *settings, "relu" if self.relu else "none", [], "")
            last = "relu" if self.relu else None
            return convolve.binary(images, residual, *settings, "add", 1.0, last, [], "")
        result = functional.conv2d(
            images, *self.folded, layer.stride, layer.padding, layer.dilation, layer.groups
        )
        if residual is not None:
            result += residual
        return result.relu_() if self.relu else result


def fold(graph: fx.GraphModule, watched: WatchedPass, one_dnn: bool) -> list[FoldedConvolution]:
    """Rewrite a graph in evaluation mode in place, and return the folded convolutions in it.

    ``watched`` is a pass through that graph, which tells the shapes of its results.
    """
    shapes = {node: tensor.shape for node, tensor in watched.tensors.items()}
    folded = []
    for start in graph.graph.find_nodes(op="call_module"):
        convolution = _layer(graph, start, nn.Conv2d)
        if convolution is None or convolution.padding_mode != "zeros":
            continue
        if isinstance(convolution.padding, str) or len(start.args) != 1:
            continue
        chain = [start]
        norm = _layer(graph, _only_user(start), nn.BatchNorm2d)
        if norm is not None and norm.track_running_stats and not norm.training:
            chain += start.users
        else:
            norm = None
        inputs = list(start.args)
        residual = _residual(chain[-1], shapes)
        if residual is not None:
            inputs.append(residual)
            chain += chain[-1].users
        relu = _is_relu(graph, _only_user(chain[-1]))
        if relu:
            chain += chain[-1].users
        if len(chain) == 1:
            continue

        folded.append(FoldedConvolution(convolution, norm, relu, one_dnn))
        name = f"folded_{len(folded)}"
        graph.add_submodule(name, folded[-1])
        with graph.graph.inserting_after(chain[-1]):
            replacement = graph.graph.call_module(name, tuple(inputs))
        shapes[replacement] = shapes[start]
        chain[-1].replace_all_uses_with(replacement)
        for node in reversed(chain):
            graph.graph.erase_node(node)
    graph.recompile()
    return folded


def _only_user(node: fx.Node) -> fx.Node | None:
    """Return the node that uses this one's result, or None unless there is exactly one."""
    return next(iter(node.users)) if len(node.users) == 1 else None


def _layer(graph: fx.GraphModule, node: fx.Node | None, kind: type[T]) -> T | None:
    """Return the layer that a node calls, if it is of exactly this class and has no hooks."""
    if node is None or node.op != "call_module":
        return None
    layer = graph.get_submodule(str(node.target))
    has_hooks = layer._forward_hooks or layer._forward_pre_hooks
    return layer if type(layer) is kind and not has_hooks else None


def _residual(node: fx.Node, shapes: dict[fx.Node, torch.Size]) -> fx.Node | None:
    """Return the node of the same shape that is added to this one's result, if that is its use."""
    user = _only_user(node)
    if user is None or user.target not in (operator.add, torch.add) or user.kwargs:
        return None
    others = [other for other in user.all_input_nodes if other is not node]
    return others[0] if others and shapes.get(others[0]) == shapes[node] else None


def _is_relu(graph: fx.GraphModule, node: fx.Node | None) -> bool:
    """Return whether a node applies ReLU, as a layer, a function or a method."""
    if node is None:
        return False
    if node.op == "call_module":
        return _layer(graph, node, nn.ReLU) is not None
    return node.target in (functional.relu, torch.relu, "relu")
