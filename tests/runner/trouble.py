"""A user's strategy that misbehaves in a Ray worker, as the file ``orders`` says."""

import os
import signal
import time
from pathlib import Path

import ray
from flwr.serverapp.strategy import FedAvg

poisoned = []


class Trouble(FedAvg):
    def __init__(self, folder):
        super().__init__()
        self.folder = Path(folder)

    def aggregate_train(self, server_round, replies):
        if ray.is_initialized():
            if poisoned:
                raise RuntimeError("CUDA error: an illegal memory access was encountered")
            with (self.folder / "cards").open("a") as log:
                log.write(f"{os.getpid()} {os.environ.get('CUDA_VISIBLE_DEVICES')}\n")
            with (self.folder / "rounds").open("a") as log:
                log.write(f"{server_round}\n")
            orders = self.folder / "orders"
            order = orders.read_text() if orders.exists() else ""
            if order.startswith("allow"):
                played = len((self.folder / "rounds").read_text().split())
                time.sleep(600 * (played > int(order.split()[1])))
            elif order == "dawdle":
                self._dawdle(server_round)
            elif order and server_round == 3:
                self._obey(orders)
        return super().aggregate_train(server_round, replies)

    def _dawdle(self, server_round):
        """Take three seconds over each round, and wait in the last until the order is withdrawn."""
        time.sleep(1)
        while server_round == 4 and (self.folder / "orders").exists():
            (self.folder / "hanging").touch()
            time.sleep(0.1)

    def _obey(self, orders):
        order = orders.read_text()
        if "once" in order:
            orders.unlink()
        if "raise" in order:
            raise RuntimeError("as ordered")
        if "poison" in order:
            poisoned.append(True)
            raise RuntimeError("CUDA error: device-side assert triggered")
        if "die" in order:
            print("last words")
            (self.folder / "dying").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        (self.folder / "hanging").touch()
        time.sleep(600)
