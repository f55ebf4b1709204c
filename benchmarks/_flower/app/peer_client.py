"""A site in Flower. Three of SecAgg+'s four messages need no torch, so only `fit` imports it."""

import runpy
from typing import Any

import numpy as np
from flwr.app import Context
from flwr.client import Client, NumPyClient
from flwr.client.mod import secaggplus_mod
from flwr.clientapp import ClientApp


class Site(NumPyClient):
    def __init__(self, context: Context) -> None:
        self._settings, self._number = context.run_config, context.node_config["number"]

    def fit(self, parameters: list[Any], config: dict[str, Any]) -> tuple[list[Any], int, Any]:
        import torch

        from wardsum.learning.training import Data, Round

        settings, classes = self._settings, self._settings["classes"]
        study = runpy.run_path(settings["study"])["study"]
        rows = np.load(f"{settings['folder']}/site-{self._number}.npz")
        x, y = torch.from_numpy(rows["x"]), torch.from_numpy(rows["y"])
        model = study.model(x.shape[1], classes)
        weights = [weight.detach().numpy() for weight in model.parameters() if weight.requires_grad]
        for weight, given in zip(weights, parameters, strict=True):
            weight[...] = given
        data = Data(x, y, ("",) * classes, torch.ones(classes), lambda: None)
        study.train(model.train(), data, Round(config["round"], settings["rounds"]))
        return weights, len(y), {}


def site(context: Context) -> Client:
    return Site(context).to_client()


app = ClientApp(site, mods=[secaggplus_mod])
