"""Import RL Zoo's trained agents, and compare their actions and scores with the originals'.

    git clone https://github.com/DLR-RM/rl-trained-agents
    git clone https://github.com/DLR-RM/rl-baselines3-zoo
    python -m benchmarks.scores.imports --agents rl-trained-agents --zoo rl-baselines3-zoo

The reference is Stable-Baselines3's own policy class with the saved weights. Loading those
unpickles the files, so run this only on a repository that you trust. It goes on where it stopped.
"""

import argparse
import json
import tempfile
import warnings
import zipfile
from pathlib import Path
from typing import Any

import gymnasium
import jax
import numpy as np
import sb3_contrib
import stable_baselines3 as sb3
import torch
from stable_baselines3.common.save_util import json_to_data

import purerl
from benchmarks.common import RESULTS, add_result, read
from purerl.envs.spaces import unpack
from purerl.sb3.model import find_normalization, read_model, read_normalization

ALGORITHMS = "a2c", "ddpg", "dqn", "ppo", "sac", "td3", "tqc"
GONE = ("PandaReach-v1",)
OBSERVATIONS, EPISODES = 200, 20


def published_scores(zoo: Path) -> dict[str, tuple[float, float]]:
    """Return the mean and std in RL Zoo's table of results, by `algorithm/task`."""
    rows = (line.split("|") for line in (zoo / "benchmark.md").read_text().splitlines())
    rows = ([cell.strip() for cell in row[1:]] for row in rows if len(row) > 6)
    return {f"{r[0]}/{r[1]}": (float(r[2]), float(r[3])) for r in rows if r[0] in ALGORITHMS}


def their_actions(path: Path, algorithm: str, obs: Any) -> np.ndarray:
    """Return `predict`'s actions. Gym's pickled spaces cannot be loaded, so they are given."""
    model, package = read_model(path), sb3_contrib if algorithm == "tqc" else sb3
    with zipfile.ZipFile(path) as archive:
        data = json.loads(archive.read("data"))
        weights = torch.load(archive.open("policy.pth"), "cpu")
    options = json_to_data(json.dumps({"policy_kwargs": data["policy_kwargs"]}))["policy_kwargs"]
    options.pop("device", None)
    if algorithm in ("ppo", "a2c"):
        options["use_sde"] = data["use_sde"]
    kind = getattr(package, algorithm.upper()).policy_aliases[
        "MultiInputPolicy" if isinstance(obs, dict) else "MlpPolicy"
    ]
    policy = kind(model.observation_space, model.action_space, lambda _: 0.0, **options)
    missing = policy.load_state_dict(weights, strict=False).missing_keys
    assert not [name for name in missing if not name.startswith("critic")], missing
    if file := find_normalization(path):
        for key, (mean, var, _) in read_normalization(file).obs.items():
            part = np.clip(((obs[key] if key else obs) - mean) / np.sqrt(var), -10, 10)
            obs = obs | {key: part} if key else part
    return policy.predict(obs, deterministic=True)[0]


def check(path: Path, algorithm: str) -> dict[str, Any]:
    """Import one agent, and return its score and its actions' largest difference, or its error."""
    env = f"pybullet_envs_gymnasium:{path.stem}" if "Bullet" in path.stem else path.stem
    keys = {"eval": {"every": 0, "final_episodes": EPISODES}, "num_envs": 1, "progress": False}
    with tempfile.TemporaryDirectory() as folder:
        try:
            run = purerl.import_sb3(path, env, out=Path(folder, "run"), **keys)
        except purerl.InputError as error:
            return {"refused": str(error).replace(str(path.parent), "")}
        seen = run.play(max_steps=OBSERVATIONS - 1, episodes=5, render=False).obs
        obs = unpack(run.state.spec, np.stack(list(seen.values())))
        difference = np.abs(run.act(obs) - their_actions(path, algorithm, obs)).max()
        return {"difference": float(difference), "score": round(run.summary["return_mean"], 2)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--agents", type=Path, required=True, help="a clone of rl-trained-agents")
    parser.add_argument("--zoo", type=Path, required=True, help="a clone of rl-baselines3-zoo")
    parser.add_argument("--results", type=Path, default=RESULTS / "scores/imports.json")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    gymnasium.logger.min_level = gymnasium.logger.ERROR
    published = published_scores(options.zoo)
    for algorithm in ALGORITHMS:
        for path in sorted((options.agents / algorithm).glob("*/*-v*.zip")):
            name, done = f"{algorithm}/{path.stem}", read(options.results).get("agents", {})
            if name not in done and path.stem not in GONE and path.stat().st_size < 4 * 2**20:
                result = check(path, algorithm) | {"published": published.get(name)}
                add_result(options.results, "imports.py", "agents", name, result)
                print(name, result, flush=True)
                jax.clear_caches()


if __name__ == "__main__":
    main()
