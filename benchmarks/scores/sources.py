"""Run the sources' own scripts for the published scores that purerl fell short of.

    git clone https://github.com/vwxyzjn/cleanrl && git -C cleanrl checkout fe8d8a03
    .venv-peers/bin/python -m benchmarks.scores.sources pqn-cartpole --checkout cleanrl --seeds 0-9

The RL Zoo rows need no checkout, and run Stable-Baselines3 with the Zoo's settings. The others run
a script unchanged, by `--python`, which needs the libraries that its `Script` names. Each score is
added to the row's file in `benchmarks/results/scores/reproduce`, beside purerl's own.
"""

import argparse
import importlib
import os
import re
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from benchmarks.common import RESULTS, add_result, seed_range
from benchmarks.scores.published import ROWS

EPISODES = 100


class Script(NamedTuple):
    """A file in a checkout and its arguments, and the pattern of the returns that it prints.

    Attributes:
        last: How many of the last printed numbers make up the last 100 episodes.
    """

    path: str
    arguments: str
    pattern: str
    last: int = EPISODES


_CLEANRL = r"episodic_return=\[?([\d.]+)"  # with gymnasium 0.29.1, tyro and tensorboard
SCRIPTS = {
    "dqn-cartpole": Script("cleanrl/dqn.py", "--seed {}", _CLEANRL),
    "pqn-cartpole": Script("cleanrl/pqn.py", "--seed {}", _CLEANRL),
    # BY571/IQN-and-Extensions at c7742d3, with gym 0.23.1, OpenCV and tensorboard. The arguments
    # are the row's settings.
    "iqn-cartpole": Script(
        "run.py",
        "-seed {} -env CartPole-v0 -frames 20000 -bs 8 -lr 5e-4 -t 0.01 -eps_frames 4875 "
        "-min_eps 0.025 -info run -save_model 0",
        r"Average100 Score: ([\d.]+)",
        last=1,
    ),
}


def run_script(script: Script, checkout: Path, python: str, seed: int) -> float:
    """Run one seed of a script in an empty folder, and return its last 100 episodes' mean."""
    line = [python, checkout / script.path, *script.arguments.format(seed).split()]
    paths = os.pathsep.join(filter(None, (str(checkout), os.environ.get("PYTHONPATH"))))
    variables = os.environ | {"PYTHONPATH": paths, "OMP_NUM_THREADS": "1"}
    with tempfile.TemporaryDirectory() as folder:
        printed = subprocess.check_output(line, cwd=folder, env=variables, text=True)
    return statistics.mean(map(float, re.findall(script.pattern, printed)[-script.last :]))


def main() -> None:
    names = [*SCRIPTS, *(name for name, row in ROWS.items() if row.in_sb3)]
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("row", choices=names)
    parser.add_argument("--seeds", type=seed_range, default="0-9", help="FIRST-LAST")
    parser.add_argument("--checkout", type=Path, help="the source's repository")
    parser.add_argument("--python", default=sys.executable, help="what runs its script")
    parser.add_argument("--results", type=Path, default=RESULTS / "scores/reproduce")
    options = parser.parse_args()
    row, script = ROWS[options.row], SCRIPTS.get(options.row)
    if script and not options.checkout:
        parser.error(f"{options.row} needs --checkout")
    for seed in options.seeds:
        if script:
            score = run_script(script, options.checkout.absolute(), options.python, seed)
        else:
            peer = importlib.import_module("benchmarks.libraries.with_sb3")
            task = {"env": row.env, "steps": row.steps, "num_envs": row.num_envs, "seed": seed}
            score = peer.score(**task, **row.in_sb3)
        path = options.results / f"{options.row}.json"
        add_result(path, f"reproduce.py {options.row}", "source", str(seed), round(score, 2))
        print(f"{row.title}, the source's seed {seed}: {score:.1f}", flush=True)


if __name__ == "__main__":
    main()
