"""Run JaxMARL's own MAPPO script on simple spread, for `scores.structured`.

    python with_jaxmarl.py CLONE STEPS SEED

It needs distrax and hydra-core. It prints, as JSON, the seconds that compiling and training took,
and the mean training return of one agent over the last 5% of the run.
"""

import json
import runpy
import sys
import time
from pathlib import Path

import jax
import numpy as np
import wandb
from omegaconf import OmegaConf

_AGENTS = 3  # its log multiplies each agent's return by this


def main() -> None:
    folder, steps, seed = Path(sys.argv[1], "baselines/MAPPO"), *map(int, sys.argv[2:])
    config = OmegaConf.to_container(OmegaConf.load(folder / "config/mappo_homogenous_rnn_mpe.yaml"))
    returns: list[float] = []
    wandb.log = lambda row: returns.append(float(row["returns"]))
    make_train = runpy.run_path(str(folder / "mappo_rnn_mpe.py"))["make_train"]
    start = time.perf_counter()
    train = jax.jit(make_train(config | {"TOTAL_TIMESTEPS": steps}))
    jax.block_until_ready(train(jax.random.PRNGKey(seed)))
    seconds, score = time.perf_counter() - start, np.mean(returns[-len(returns) // 20 :]) / _AGENTS
    print(json.dumps({"seconds": round(seconds, 1), "training_return": round(score, 2)}))


if __name__ == "__main__":
    main()
