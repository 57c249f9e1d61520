"""An ordinary Flower server, but for the import and the call of ``record``."""

from flwr.app import ArrayRecord, Context, MetricRecord
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg

from fedsweep.flower import record

from .task import SITES, initial, load, score

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    test_set = load(None)

    def evaluate(server_round: int, arrays: ArrayRecord) -> MetricRecord:
        accuracy, loss = score(arrays.to_numpy_ndarrays()[0], *test_set)
        return MetricRecord({"accuracy": accuracy, "loss": loss, "num-examples": len(test_set[1])})

    strategy = FedAvg(fraction_evaluate=0.0, min_train_nodes=len(SITES))
    strategy = record(strategy, str(context.run_config["out"]), evaluate, append=True)
    rounds = int(context.run_config["rounds"])
    strategy.start(grid, ArrayRecord([initial()]), num_rounds=rounds, evaluate_fn=evaluate)
