"""Trace a module's forward pass into a ``torch.fx`` graph, so that it can be split or rewritten."""

import random
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx, nn

from fedsweep.seeds import seeded


class _Tracer(fx.Tracer):
    """Traces into every module but PyTorch's own layers, batch norms and those of ``is_opaque``."""

    proxy_buffer_attributes = True  # Otherwise a buffer's present value would become a constant.

    def __init__(self, is_opaque: Callable[[nn.Module], bool]) -> None:
        """Prepare to trace, and to call the modules for which ``is_opaque`` holds as they are."""
        super().__init__()
        self.is_opaque = is_opaque

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        """Return whether the graph should call a module, in place of listing its operations."""
        is_batch_norm = isinstance(m, nn.modules.batchnorm._BatchNorm)
        return (
            is_batch_norm or self.is_opaque(m) or super().is_leaf_module(m, module_qualified_name)
        )


def traced(
    module: nn.Module, is_opaque: Callable[[nn.Module], bool] = lambda layer: False
) -> fx.GraphModule | None:
    """Return a graph of the module in its present mode, which shares its layers and weights.

    Submodules for which ``is_opaque`` holds are called as they are. The result is None if no one
    graph describes every pass, as when the code branches on a tensor, draws a random number in
    Python, or counts its calls.
    """
    attributes = [(layer, dict(vars(layer))) for layer in module.modules()]
    # Tracing calls a root's forward method directly. Inside a wrapper, its hooks are traced too.
    root = nn.Sequential(module)
    try:
        with seeded(0):
            before = _generators_states()
            graph = _Tracer(is_opaque).trace(root)
            drew_numbers = _generators_states() != before
        keeps_state = any(
            value is not kept.get(name) and not isinstance(value, fx.Proxy)
            for layer, kept in attributes
            for name, value in vars(layer).items()
        )
        return None if drew_numbers or keeps_state else fx.GraphModule(root, graph)
    except Exception:  # Code that cannot be traced fails in many ways, and then runs as it is.
        return None
    finally:
        for layer, kept in attributes:
            vars(layer).clear()
            vars(layer).update(kept)


def _generators_states() -> object:
    """Return a value that changes when a global random generator of the CPU is drawn from."""
    _, keys, position, *_ = np.random.get_state()
    return random.getstate(), bytes(keys), position, bytes(torch.get_rng_state().numpy())  # type: ignore[arg-type]


class WatchedPass(fx.Interpreter):
    """Runs a graph once, and notes what each of its nodes did.

    Attributes:
        tensors: A copy of the result of each node that returned a tensor.
        random: The nodes that drew random numbers.
    """

    def __init__(self, graph: fx.GraphModule, examples: Tensor) -> None:
        """Run the graph on a batch of examples."""
        super().__init__(graph)
        self.tensors: dict[fx.Node, Tensor] = {}
        self.random: set[fx.Node] = set()
        self.device = examples.device
        with seeded(0, self.device), torch.no_grad():
            self.run(examples.clone())

    def run_node(self, n: fx.Node) -> Any:
        """Run one node, note what it did, and return its result."""
        before = self._states()
        result = super().run_node(n)
        if self._states() != before:
            self.random.add(n)
        if isinstance(result, Tensor) and n.op != "get_attr":
            self.tensors[n] = result.clone()  # A later node may change the result in place.
        return result

    def _states(self) -> object:
        """Return a value that changes when a global generator, the GPU's too, is drawn from."""
        on_gpu = (
            torch.cuda.get_rng_state(self.device).tolist() if self.device.type == "cuda" else ()
        )
        return _generators_states(), on_gpu
