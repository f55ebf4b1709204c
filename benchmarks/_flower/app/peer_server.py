"""The researcher in Flower: weighted FedAvg under SecAgg+, with no evaluation."""

import json
import time
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from flwr.app import Context, Message
from flwr.common import ndarrays_to_parameters
from flwr.server import LegacyContext, ServerConfig
from flwr.server.strategy import FedAvg
from flwr.server.workflow import DefaultWorkflow, SecAggPlusWorkflow
from flwr.serverapp import Grid, ServerApp

app = ServerApp()


def promptly(grid: Grid, messages: Iterable[Message], timeout: float | None) -> list[Message]:
    """Flower's own `send_and_receive` looks for replies only every three seconds."""
    awaited, replies = set(grid.push_messages(messages)), list[Message]()
    while awaited:
        time.sleep(0.2)
        replies += grid.pull_messages(awaited)
        awaited -= {reply.metadata.reply_to_message_id for reply in replies}
    return replies


@app.main()
def main(grid: Grid, context: Context) -> None:
    settings = context.run_config
    folder, sites, rounds = Path(settings["folder"]), settings["sites"], settings["rounds"]
    rounds_done: list[dict[str, float]] = []

    def note_round(results: list[Any]) -> dict[str, Any]:
        rounds_done.append({"sites": len(results), "end": time.time()})
        return {}

    def save_last(number: int, weights: list[Any], _: object) -> None:
        if number == rounds:
            np.savez(folder / "trained.npz", *weights)
            (written := folder / "rounds.partial").write_text(json.dumps(rounds_done))
            written.rename(folder / "rounds.json")

    strategy = FedAvg(
        fraction_evaluate=0,
        min_fit_clients=sites,
        min_available_clients=sites,
        initial_parameters=ndarrays_to_parameters(list(np.load(folder / "start.npz").values())),
        on_fit_config_fn=lambda number: {"round": number},
        fit_metrics_aggregation_fn=note_round,
        evaluate_fn=save_last,
    )
    grid.send_and_receive = partial(promptly, grid)
    secure = SecAggPlusWorkflow(sites, sites - 1, max_weight=settings["most-rows"])
    DefaultWorkflow(secure)(grid, LegacyContext(context, ServerConfig(rounds), strategy))
