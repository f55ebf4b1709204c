"""Flower's FedAvg with no protection, as its PyTorch quick start has it."""

import os
import time
from functools import partial

import trial
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg
from network import Network

site = ClientApp()
server = ServerApp()


@site.train()
def train(message, context):
    model = Network()
    model.load_state_dict(message.content["arrays"].to_torch_state_dict())
    number, round = context.node_config["partition-id"], message.content["config"]["server-round"]
    metrics = MetricRecord({"num-examples": trial.train(model, number, round)})
    reply = RecordDict({"arrays": ArrayRecord(model.state_dict()), "metrics": metrics})
    return Message(reply, reply_to=message)


def promptly(grid, messages, timeout):
    """When deployed, Flower's own `send_and_receive` looks for replies only every three seconds."""
    awaited, replies = set(grid.push_messages(messages)), []
    while awaited:
        time.sleep(0.2)
        replies += grid.pull_messages(awaited)
        awaited -= {reply.metadata.reply_to_message_id for reply in replies}
    return replies


@server.main()
def average(grid, context):
    if "TRIAL_PROMPTLY" in os.environ:
        grid.send_and_receive = partial(promptly, grid)
    least = {"min_train_nodes": trial.SITES, "min_available_nodes": trial.SITES}
    strategy = FedAvg(fraction_evaluate=0, **least)
    strategy.start(grid, ArrayRecord(Network().state_dict()), trial.ROUNDS)
    (trial.FOLDER / "finished").touch()
