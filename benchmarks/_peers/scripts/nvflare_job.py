"""NVFlare's FedAvg recipe with no protection, simulated|deployed. The latter is its POC mode."""

import os
import sys
from pathlib import Path

import trial
from network import Network

os.environ["NVFLARE_POC_WORKSPACE"] = str(trial.FOLDER / "poc")

from nvflare.app_opt.pt.recipes.fedavg import FedAvgRecipe
from nvflare.recipe import PocEnv, SimEnv

if __name__ == "__main__":
    recipe = FedAvgRecipe(
        model=Network(),
        min_clients=trial.SITES,
        num_rounds=trial.ROUNDS,
        train_script=str(Path(__file__).with_name("nvflare_site.py")),
    )
    if sys.argv[1] == "deployed":
        runtime = PocEnv(num_clients=trial.SITES, extra={"login_timeout": 300})
    else:
        runtime = SimEnv(num_clients=trial.SITES, workspace_root=str(trial.FOLDER / "simulation"))
    runtime.get_job_result(recipe.execute(runtime).get_job_id())
