"""Flower's federated XGBoost in its simulation runtime: FOLDER SITES ROUNDS SETTINGS."""

import json
import os
import secrets
import socket
import sys
from pathlib import Path

# Flower and Ray read these as they are imported.
os.environ |= {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_HOME": sys.argv[1],
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_AUTH_TOKEN": secrets.token_hex(),
    "RAY_TMPDIR": sys.argv[1],
}

import numpy as np
import ray
import xgboost
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedXgbBagging
from flwr.simulation import run_simulation
from ray.cluster_utils import Cluster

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


def main() -> None:
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        sys.exit("Run this in a network namespace that has only loopback.")
    # That server asks cloud metadata addresses even with dashboard and statistics off.
    ray._private.node.Node.start_api_server = lambda *_, **__: None
    nodes = Cluster()
    try:
        nodes.add_node(
            node_ip_address="127.0.0.1",
            num_cpus=os.cpu_count(),
            resources={"TPU": 0},  # Finding one would also ask a metadata address.
            include_log_monitor=False,
            no_monitor=True,
        )
        ray.init(nodes.address)
        backend = {"client_resources": {"num_cpus": 1, "num_gpus": 0}}
        run_simulation(server, site, SITES, backend_config=backend)
    finally:
        nodes.shutdown()


if __name__ == "__main__":
    main()
