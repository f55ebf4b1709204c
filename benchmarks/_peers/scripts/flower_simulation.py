"""Flower's simulation runtime, on Ray with one core for each client. It takes an app's module."""

import importlib
import os
import socket
import sys

import ray
from flwr.simulation import run_simulation
from ray.cluster_utils import Cluster


def simulate(server, site, sites):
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
        run_simulation(server, site, sites, backend_config=backend)
    finally:
        nodes.shutdown()


if __name__ == "__main__":
    app = importlib.import_module(sys.argv[1])
    simulate(app.server, app.site, app.trial.SITES)
