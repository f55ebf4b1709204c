"""What a script is asked to run, and where it notes each round's end."""

import os
import time
from pathlib import Path

FOLDER = Path(os.environ["TRIAL_FOLDER"])
SITES, ROUNDS = int(os.environ["TRIAL_SITES"]), int(os.environ["TRIAL_ROUNDS"])


def note(site, round):
    with (FOLDER / "ends").open("a") as ends:
        ends.write(f"{round} {site} {time.time()}\n")


def train(model, site, round):
    """A peer's site. It returns its number of rows."""
    import numpy as np
    import torch
    from network import five_steps

    with np.load(FOLDER.parent / f"site-{site}.npz") as rows:
        x, y = torch.from_numpy(rows["x"]), torch.from_numpy(rows["y"])
    five_steps(model, x, y)
    note(site, round)
    return len(y)
