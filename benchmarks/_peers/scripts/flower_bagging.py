"""Flower's federated XGBoost in its simulation runtime: FOLDER SITES ROUNDS SETTINGS."""

import json
import sys
from pathlib import Path

import numpy as np
import xgboost
from flower_simulation import simulate
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedXgbBagging

FOLDER, SITES, ROUNDS = Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3])
SETTINGS = json.loads(sys.argv[4])

site, server = ClientApp(), ServerApp()


@site.train()
def add_a_tree(message: Message, context: Context) -> Message:
    rows = xgboost.DMatrix(FOLDER / f"site-{context.node_config['partition-id']}.buffer")
    model = bytearray(message.content["arrays"]["0"].numpy())
    booster = xgboost.train(SETTINGS, rows, 1, xgb_model=model or None)
    newest = booster[booster.num_boosted_rounds() - 1 :].save_raw("json")
    reply = {
        "arrays": ArrayRecord([np.frombuffer(newest, np.uint8)]),
        "metrics": MetricRecord({"num-examples": rows.num_row()}),
    }
    return Message(RecordDict(reply), reply_to=message)


@server.main()
def bag(grid: Grid, context: Context) -> None:
    strategy = FedXgbBagging(fraction_evaluate=0, min_train_nodes=SITES, min_available_nodes=SITES)
    result = strategy.start(grid, ArrayRecord([np.zeros(0, np.uint8)]), ROUNDS)
    (FOLDER / "bagged.json").write_bytes(result.arrays["0"].numpy().tobytes())


if __name__ == "__main__":
    simulate(server, site, SITES)
