"""A site. It does not import fedsweep: it only puts its name in its reply."""

from flwr.app import ArrayRecord, ConfigRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

from .task import SITES, fit, load

app = ClientApp()


@app.train()
def train(message: Message, context: Context) -> Message:
    site = list(SITES)[int(context.node_config["partition-id"])]
    inputs, labels = load(site)
    (weights,) = message.content.array_records["arrays"].to_numpy_ndarrays()
    content = RecordDict(
        {
            "arrays": ArrayRecord([fit(weights, inputs, labels)]),
            "metrics": MetricRecord({"num-examples": len(labels)}),
            "about": ConfigRecord({"client-name": site}),
        }
    )
    return Message(content, reply_to=message)
