"""Wardsum: simulated|deployed masks|paillier. Its sites verify every round, as by default."""

import sys
from unittest.mock import patch

import trial
from network import Network, five_steps

import wardsum as ws
from wardsum.data.public import public_set
from wardsum.researcher.running.watching import Watcher

SCHEMA = public_set("dermatology").schema_file
FILES = [trial.FOLDER.parent / f"site-{site}.csv" for site in range(trial.SITES)]


def train(model, data, round):
    five_steps(model, data.x, data.y)


class Clock(Watcher):
    def progress(self, progress, total):
        if progress.history and (step := progress.history[-1]).kind == "train":
            for site in range(step.sites):
                trial.note(site, step.round)


def simulated(study):
    with patch("wardsum.simulator.simulate.Watcher", Clock):
        return ws.simulate(study, data=FILES, schema=SCHEMA, quiet=True).result


def deployed(study):
    """Each site has a process and a sandbox of its own."""
    from wardsum.data.schema import Schema
    from wardsum.data.table import load_tables
    from wardsum.demo.consortium import Consortium

    with Consortium(trial.FOLDER, trial.SITES) as consortium:
        consortium.start_sites()
        consortium.publish(study.dataset, load_tables(FILES, schema=Schema.load(SCHEMA)))
        consortium.approve(submitted := consortium.submit(study))
        return consortium.researcher.run(submitted, watcher=Clock())


def main(runtime, encryption):
    study = ws.Study(
        name="peers",
        dataset="skin",
        label="disease",
        model=Network,
        train=train,
        rounds=trial.ROUNDS,
        holdout=0,
        strategy=ws.FedAvg(),
        encryption={"masks": ws.Masks, "paillier": ws.Paillier}[encryption](),
    )
    result = {"simulated": simulated, "deployed": deployed}[runtime](study)
    assert result.summary()["parameters"] == sum(p.numel() for p in Network().parameters())


if __name__ == "__main__":
    main(*sys.argv[1:])
