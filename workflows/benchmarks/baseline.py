"""A federation the ordinary way, one ``nn.Module`` at a time: what the benchmarks compare with.

It does the engine's work at the engine's precision, on the same batches, with the data already on
the device and nothing read back inside a round.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from fedsweep.federation.engine import Engine
from fedsweep.federation.settings import RunSpec
from fedsweep.federation.strategies import Updates
from fedsweep.games.coalitions import all_coalitions
from fedsweep.training.hardware import activations, arithmetic, captured
from fedsweep.training.jobs import PADDING, Job
from workflows.benchmarks.plain_training import train_plainly


class PlainLoop:
    """Borrows an engine's data, split and initial model. ``graphed`` replays each step as a CUDA
    graph; on a CPU that same fixed-shape step simply runs.
    """

    def __init__(self, engine: Engine, graphed: bool = False) -> None:
        self.engine, self.graphed = engine, graphed
        self.network, self.data = engine.network, engine.data
        self.module = self.network.module().to(self.data.device)
        self._step: Callable[[], None] | None = None

    def run(self, spec: RunSpec) -> np.ndarray:
        """Every round's utilities, (rounds × coalitions × 2)."""
        start, clients = self.engine.start(spec), self.engine.clients(spec)
        model, state, rule = start.model, None, self.engine.rules(spec)
        members, games = all_coalitions(spec.clients)[1:], []
        if spec.valuation.method == "none":
            members = members[-1:]
        before = torch.tensor(start.scores, device=self.data.device)
        dtype = activations(spec.training.precision)
        with arithmetic(spec.training.precision):
            for number in range(1, spec.rounds + 1):
                jobs = [
                    Job(model, client, spec.local_epochs, spec.batch_seed(number, index))
                    for index, client in enumerate(clients)
                ]
                trained = self.train(jobs, spec, dtype)
                order = np.random.default_rng(spec.seed_for("ties", number)).permutation(len(jobs))
                sizes = np.array(start.sizes)
                updates = Updates(model, trained, sizes, number, order, self.network.trainable)
                models = rule(state, updates, members).each()
                games.append(torch.stack([before, *(self.score(one, dtype) for one in models)]))
                model, before = models[-1], games[-1][-1]
                state = rule(state, updates, members[-1:]).state
        return torch.stack(games).cpu().numpy()

    @torch.no_grad()
    def score(self, model: Tensor, dtype: torch.dtype) -> Tensor:
        self.network.load(self.module, model)
        batch = 10_000 if self.data.device.type == "cuda" else 128  # The fastest on each.
        with torch.autocast(self.data.device.type, dtype, enabled=dtype != torch.float32):
            logits = torch.cat([self.module(x) for x in self.data.x_test.split(batch)]).float()
        right = (logits.argmax(1) == self.data.y_test).float().mean()
        return torch.stack([right, functional.cross_entropy(logits, self.data.y_test)])

    def train(self, jobs: list[Job], spec: RunSpec, dtype: torch.dtype) -> Tensor:
        if not self.graphed:
            return train_plainly(self.network, self.data, jobs, spec.algorithm, dtype)
        step = self._step = self._step or self._fixed_step(spec, dtype)
        trained = []
        for job in jobs:
            self.network.load(self.module, job.start)
            for state in self._optimizer.state.values():
                for tensor in state.values():
                    tensor.zero_()
            rows, labels, keys = job.batches(spec.training.batch_size)
            for batch in torch.from_numpy(np.c_[rows, labels, keys]).to(self.data.device):
                self._batch.copy_(batch)
                step()
            trained.append(self.network.flatten(self.module))
        return torch.stack(trained)

    def _fixed_step(self, spec: RunSpec, dtype: torch.dtype) -> Callable[[], None]:
        device, size = self.data.device, spec.training.batch_size
        on_gpu = device.type == "cuda"
        parameters, training = self.module.parameters(), spec.training
        self._optimizer = (
            torch.optim.Adam(parameters, training.lr, fused=True, capturable=on_gpu)
            if training.optimizer == "adam"
            else torch.optim.SGD(parameters, training.lr, training.momentum or 0.0)
        )
        self._batch = torch.zeros(2 * size + 1, dtype=torch.long, device=device)
        rows, labels, key = self._batch.split(size)

        def step() -> None:
            self._optimizer.zero_grad()
            with torch.autocast(device.type, dtype, dtype != torch.float32, cache_enabled=False):
                logits = self.module(self.data.batch(rows[None], key)[0])
                loss = functional.cross_entropy(logits, labels, ignore_index=PADDING)
            loss.backward()
            self._optimizer.step()

        return captured(step, self._optimizer.zero_grad) if on_gpu else step
