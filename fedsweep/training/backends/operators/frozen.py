"""Split a module into a frozen backbone, which need run only once, and the head that follows it.

The backbone is every operation whose result for an example can never change. It uses only fixed
weights, draws no random numbers, and does not look at the rest of the batch. So dropout ends the
backbone in training, and a BatchNorm that still updates its statistics ends it in scoring too.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

from torch import Tensor, fx, nn

from fedsweep.training.backends.operators.graphs import WatchedPass, traced
from fedsweep.training.backends.operators.probing import is_close


@dataclass(frozen=True)
class FrozenSplit:
    """A module in two parts: ``head(*backbone(examples))`` gives its outputs."""

    backbone: fx.GraphModule
    """Returns a tuple of features, each a tensor with a row for each example."""
    head: fx.GraphModule
    feature_bytes: int
    """The size of one example's features."""
    head_floats: int
    """How many numbers the head's operations return for one example."""


def split_frozen(
    module: nn.Module, varying: Collection[int], examples: Tensor
) -> FrozenSplit | None:
    """Return the module's backbone and head in its present mode, or None if it has no backbone.

    ``varying`` has the ``id`` of each parameter and buffer that training changes. ``examples``
    are at least four different ones, on which the module is watched.
    """

    def is_fixed(layer: nn.Module) -> bool:
        return not any(id(tensor) in varying for tensor in (*layer.parameters(), *layer.buffers()))

    # A backbone from a library may defeat tracing, and can still be cached as a whole.
    graph = traced(module) or traced(module, is_opaque=is_fixed)
    if graph is None:
        return None
    # The two batches have only their first example in common, and differ in size.
    one, other = WatchedPass(graph, examples[:2]), WatchedPass(graph, examples[[0, 2, 3]])
    constant: set[fx.Node] = set()
    by_example: list[fx.Node] = []
    for node in graph.graph.nodes:
        if node.op == "output" or node in one.random | other.random:
            continue
        reads_varying = any(id(tensor) in varying for tensor in _tensors_of(graph, node))
        if reads_varying or not constant.issuperset(node.all_input_nodes):
            continue
        lengths = [run.tensors[node].shape[:1] for run in (one, other) if node in run.tensors]
        if lengths != [(2,), (3,)]:
            constant.add(node)
        elif is_close(one.tensors[node][0], other.tensors[node][0]):
            constant.add(node)
            by_example.append(node)

    features, head_nodes = _inputs_and_nodes_of_head(graph.graph, constant, by_example)
    if any(node.op == "placeholder" for node in head_nodes):
        return None
    if not any(_uses_parameters(graph, node) for node in constant - head_nodes):
        return None
    (start,) = graph.graph.find_nodes(op="placeholder")
    (end,) = graph.graph.find_nodes(op="output")
    return FrozenSplit(
        backbone=_part(graph, [start], constant, tuple(features)),
        head=_part(graph, features, head_nodes, end.args[0]),
        feature_bytes=sum(one.tensors[node][0].nbytes for node in features),
        head_floats=sum(one.tensors[node].numel() // 2 for node in head_nodes & one.tensors.keys()),
    )


def _tensors_of(graph: fx.GraphModule, node: fx.Node) -> list[Tensor]:
    """Return the parameters and buffers that a node reads."""
    if node.op == "call_module":
        layer = graph.get_submodule(str(node.target))
        return [*layer.parameters(), *layer.buffers()]
    if node.op == "get_attr":
        value = attrgetter(str(node.target))(graph)
        return [value] if isinstance(value, Tensor) else []
    return []


def _uses_parameters(graph: fx.GraphModule, node: fx.Node) -> bool:
    """Return whether a node reads any parameter."""
    return any(isinstance(tensor, nn.Parameter) for tensor in _tensors_of(graph, node))


def _inputs_and_nodes_of_head(
    graph: fx.Graph, constant: set[fx.Node], by_example: list[fx.Node]
) -> tuple[list[fx.Node], set[fx.Node]]:
    """Return the nodes whose results the head takes as features, and those that it computes.

    Only the ``constant`` nodes in ``by_example`` have a row for each example, and so can be kept.
    The head works out any others that it needs, such as a batch's size.
    """
    head = set(graph.nodes) - constant
    for node in reversed(graph.nodes):
        if node not in by_example and not head.isdisjoint(node.users):
            head.add(node)
    features = [node for node in by_example if not head.isdisjoint(node.users)]
    return features, {node for node in head if node.op != "output"}


def _part(
    whole: fx.GraphModule, inputs: Sequence[fx.Node], nodes: set[fx.Node], result: Any
) -> fx.GraphModule:
    """Return a module that takes the results of ``inputs``, runs ``nodes`` and gives ``result``."""
    part = fx.Graph()
    copies = {node: part.placeholder(f"input_{place}") for place, node in enumerate(inputs)}
    for node in whole.graph.nodes:
        if node in nodes and node not in copies:
            copies[node] = part.node_copy(node, copies.__getitem__)
    part.output(fx.map_arg(result, copies.__getitem__))
    return fx.GraphModule(whole, part)
