"""Run one ordinary ``nn.Module`` in the fastest way that is shown to give its own results."""

import contextlib
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, fx

from fedsweep.data.resident import ResidentData
from fedsweep.seeds import seeded
from fedsweep.training.backends.operators.folding import FoldedConvolution, fold
from fedsweep.training.backends.operators.frozen import FrozenSplit, split_frozen
from fedsweep.training.backends.operators.graphs import WatchedPass, traced
from fedsweep.training.backends.operators.memory_format import MemoryFormat
from fedsweep.training.backends.operators.probing import behaves_as, behaviour, unsettle
from fedsweep.training.builtin_models import MOST_FEATURE_BYTES
from fedsweep.training.hardware import Hardware
from fedsweep.training.network import Network

_PROBE_EXAMPLES = 4


class ModuleRunner:
    """Holds a network's one module on the device, and loads each model into it in turn.

    Images are laid out with their channels last. Scoring folds BatchNorm into the convolutions. A
    frozen backbone runs once on the test set, and once on a training set that is not augmented.

    Attributes:
        module: The module, whose weights are those of the model that was loaded last.
        scoring_split: The backbone and head that score, if the backbone's features are kept.
        training_split: The same for training.
    """

    def __init__(
        self, network: Network, data: ResidentData, hardware: Hardware, dtype: torch.dtype
    ) -> None:
        """Build the module, and find which shortcuts suit it. ``dtype`` is the activations'."""
        self.network = network
        self.data = data
        self.hardware = hardware
        self.dtype = dtype
        with seeded(0):
            self.module = network.module().to(data.device)
        network.load(self.module, network.initial(0).to(data.device))
        self._examples = data.unaugmented(
            torch.arange(_PROBE_EXAMPLES, device=data.device) % len(data.x_train)
        )
        unsettle(self.module, self._examples)
        self.format = MemoryFormat(self.module, self._examples)
        self.training_split = None
        if not data.augment:
            self.training_split = self._split(training=True, rows=len(data.x_train))
        self.scoring_split = self._split(training=False, rows=len(data.x_test))
        self._score, self._folded = self._fastest_scoring()
        self._features: dict[bool, list[Tensor]] = {}
        """The backbone's features on the training set (key True) and on the test set."""

    def load(self, model: Tensor, training: bool) -> None:
        """Load a flat model into the module, and put that into training or evaluation mode."""
        self.network.load(self.module, model)
        self.module.train(training)
        split = self.training_split if training else self.scoring_split
        if split is None:
            return
        # The data keeps the features, since a worker's next shard may use the same backbone.
        backbone = self.network.identity, self.network.seed_of(model), self.dtype
        if backbone not in self.data.features:
            self.data.features = {backbone: {}}
        self._features = self.data.features[backbone]
        if training not in self._features:
            self._features[training] = self._run_backbone(split, training)

    def training_outputs(self, rows: Tensor, key: Tensor) -> Tensor:
        """Return the loaded model's outputs on these training rows. ``key`` (1,) augments them."""
        if self.training_split:
            return self._run(
                self.training_split.head, *(kept[rows] for kept in self._features[True])
            )
        return self._run(self.module, self.data.batch(rows[None], key)[0])

    @torch.no_grad()
    def test_outputs(self, model: Tensor) -> Tensor:
        """Return a flat model's outputs on the test set, (examples, classes)."""
        self.load(model, training=False)
        for convolution in self._folded:
            convolution.refresh()
        inputs = self._features[False] if self.scoring_split else [self.data.x_test]
        batches = zip(*(tensor.split(self._scoring_batch) for tensor in inputs), strict=True)
        with seeded(0, self.data.device):  # A model may draw random numbers even in scoring.
            # Each batch is copied, since a layer may change its input in place.
            outputs = [self._run(self._score, *map(torch.clone, batch)) for batch in batches]
        return torch.cat(outputs).float()

    @cached_property
    def _scoring_batch(self) -> int:
        """How many test examples to score in one pass."""
        if self.scoring_split:
            floats = 4 * self.scoring_split.head_floats + self.scoring_split.feature_bytes // 4
        else:
            floats = self.network.floats_per_example()
        return self.hardware.module_batch(floats, self.network.size)

    def _run(self, forward: Callable[..., Any], *inputs: Tensor) -> Any:
        """Call the module, or a part of it, in the chosen memory format and precision."""
        mixed = self.dtype != torch.float32
        # A CUDA graph cannot replay autocast's cache of converted weights.
        with torch.autocast(self.data.device.type, self.dtype, mixed, cache_enabled=False):
            return self.format.run(forward, *inputs)

    @torch.no_grad()
    def _run_backbone(self, split: FrozenSplit, training: bool) -> list[Tensor]:
        """Return the backbone's features for the whole training set or the whole test set."""
        data = self.data
        size = self.hardware.module_batch(self.network.floats_per_example(), self.network.size)
        batches: Iterable[Tensor] = map(torch.clone, data.x_test.split(size))
        if training:
            rows = torch.arange(len(data.x_train), device=data.device)
            batches = map(data.unaugmented, rows.split(size))
        by_batch = [self._run(split.backbone, batch) for batch in batches]
        return [torch.cat(parts) for parts in zip(*by_batch, strict=True)]

    def _split(self, training: bool, rows: int) -> FrozenSplit | None:
        """Return the module's backbone and head, if their features for so many rows can be kept."""
        if not self.network.fixed:
            return None
        module = self.module.train(training)
        tensors = self.network.tensors(module)
        varying = {id(tensors[name]) for name in self.network.names}
        split = None
        with contextlib.suppress(Exception):  # The user's code can fail when it is run as a graph.
            split = self.format.run(
                lambda batch: split_frozen(module, varying, batch), self._examples
            )
        if split is None or rows * split.feature_bytes > MOST_FEATURE_BYTES:
            return None
        return split if self._agrees(lambda batch: split.head(*split.backbone(batch))) else None

    def _fastest_scoring(self) -> tuple[Callable[..., Tensor], list[FoldedConvolution]]:
        """Return the function that scores examples or their features, and what it has folded."""
        self.module.eval()
        split = self.scoring_split
        if split:
            return split.head, []
        graph: fx.GraphModule | None = traced(self.module) if self.format.channels_last else None
        if graph is not None:
            one_dnn = self.data.device.type == "cpu" and self.dtype == torch.float32
            one_dnn = one_dnn and torch.backends.mkldnn.is_available()
            with contextlib.suppress(Exception):
                watched = self.format.run(lambda batch: WatchedPass(graph, batch), self._examples)
                folded = fold(graph, watched, one_dnn)
                if self._agrees(graph):
                    return graph, folded
        return self.module, []

    def _agrees(self, forward: Callable[[Tensor], Tensor]) -> bool:
        """Return whether a rewritten forward pass gives the module's results in this mode."""
        run = self.format.run
        expected = behaviour(self.module, lambda batch: run(self.module, batch), self._examples)
        return behaves_as(expected, self.module, lambda batch: run(forward, batch), self._examples)
