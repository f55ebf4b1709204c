"""Flower's FedAvg under SecAgg+, as its example has it. One site may drop out."""

import torch
import trial
from flwr.client import NumPyClient
from flwr.client.mod import secaggplus_mod
from flwr.clientapp import ClientApp
from flwr.common import ndarrays_to_parameters
from flwr.server import LegacyContext, ServerConfig
from flwr.server.strategy import FedAvg
from flwr.server.workflow import DefaultWorkflow, SecAggPlusWorkflow
from flwr.serverapp import ServerApp
from network import Network


class Site(NumPyClient):
    def __init__(self, number):
        self._number = number

    def fit(self, parameters, config):
        model = Network()
        given = map(torch.from_numpy, parameters)
        model.load_state_dict(dict(zip(model.state_dict(), given, strict=True)))
        rows = trial.train(model, self._number, config["round"])
        return weights_of(model), rows, {}


def weights_of(model):
    return [tensor.numpy() for tensor in model.state_dict().values()]


def client(context):
    return Site(context.node_config["partition-id"]).to_client()


site, server = ClientApp(client, mods=[secaggplus_mod]), ServerApp()


@server.main()
def average(grid, context):
    strategy = FedAvg(
        fraction_evaluate=0,
        min_fit_clients=trial.SITES,
        min_available_clients=trial.SITES,
        initial_parameters=ndarrays_to_parameters(weights_of(Network())),
        on_fit_config_fn=lambda number: {"round": number},
    )
    workflow = DefaultWorkflow(SecAggPlusWorkflow(trial.SITES, trial.SITES - 1))
    workflow(grid, LegacyContext(context, ServerConfig(trial.ROUNDS), strategy))
