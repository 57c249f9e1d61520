"""A user's strategy that misbehaves in a Ray worker, as the file ``orders`` says."""

import os
import signal
import time
from pathlib import Path

import ray
from flwr.serverapp.strategy import FedAvg


class Trouble(FedAvg):
    def __init__(self, folder):
        super().__init__()
        self.folder = Path(folder)

    def aggregate_train(self, server_round, replies):
        if ray.is_initialized():
            with (self.folder / "rounds").open("a") as log:
                log.write(f"{server_round}\n")
            orders = self.folder / "orders"
            if server_round == 3 and orders.exists():
                self._obey(orders)
        return super().aggregate_train(server_round, replies)

    def _obey(self, orders):
        order = orders.read_text()
        if "once" in order:
            orders.unlink()
        if "raise" in order:
            raise RuntimeError("as ordered")
        if "die" in order:
            os.kill(os.getpid(), signal.SIGKILL)
        (self.folder / "hanging").touch()
        time.sleep(600)
