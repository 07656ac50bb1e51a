"""Compare PPO's loss and gradient with Stable-Baselines3's, for the same parameters and batch.

    python -m benchmarks.reliability.ppo_agreement --peer-python .venv-peers/bin/python

Stable-Baselines3 collects a rollout, has its parameters perturbed so that some ratios are clipped,
and runs its own `train` for one minibatch. The exit status is 1 if any difference is above 1e-5.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.common import write

TASKS = ("CartPole-v1", "Pendulum-v1")
TOLERANCE = 1e-5
ENTROPY_WEIGHT = 0.01
LAYERS = {
    "mlp_extractor.policy_net.0": ("torso", "Dense_0"),
    "mlp_extractor.policy_net.2": ("torso", "Dense_1"),
    "mlp_extractor.value_net.0": ("value_torso", "Dense_0"),
    "mlp_extractor.value_net.2": ("value_torso", "Dense_1"),
    "value_net": ("value",),
}
FIELDS = ("observations", "actions", "log_probs", "values", "advantages", "returns")


def peer(task: str, file: str) -> None:
    """Save the parameters, batch, loss and gradient of one Stable-Baselines3 update to `file`."""
    import torch
    from stable_baselines3 import PPO
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.vec_env import VecNormalize

    # Rewards are normalised so that the loss is near 1, where 1e-5 is above float32's rounding.
    env = VecNormalize(make_vec_env(task, seed=0), norm_obs=False)
    sizes = {"n_steps": 256, "batch_size": 256, "n_epochs": 1}
    fixed = {"learning_rate": 0.0, "max_grad_norm": 1e9, "ent_coef": ENTROPY_WEIGHT}
    model = PPO("MlpPolicy", env, seed=0, device="cpu", **sizes, **fixed)
    model.learn(2048)
    with torch.no_grad():
        for parameter in model.policy.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
    model.train()
    arrays = {name: getattr(model.rollout_buffer, name) for name in FIELDS}
    for name, parameter in model.policy.named_parameters():
        arrays |= {name: parameter.detach().numpy(), f"grad {name}": parameter.grad.numpy()}
    np.savez(file, loss=model.logger.name_to_value["train/loss"], **arrays)


def compare(task: str, theirs: Any) -> dict[str, float]:
    """Return how far purerl's loss and gradient are from the ones that `peer` saved."""
    import jax
    from flax.traverse_util import flatten_dict, unflatten_dict

    import purerl
    from purerl.distributions import soft_bound
    from purerl.networks.heads import LOG_STD_BOUNDS

    spec = purerl.envs.make(task).spec
    layers = LAYERS | {"action_net": ("policy", "logits" if spec.discrete else "mean")}
    names = {
        ("params", *path, ours): f"{layer}.{name}"
        for layer, path in layers.items()
        for ours, name in (("kernel", "weight"), ("bias", "bias"))
    }
    params = {path: theirs[name].T for path, name in names.items()}
    expected = {path: theirs[f"grad {name}"].T for path, name in names.items()}
    # The std is started at the peer's, where the soft bound has slope 1.
    log_std = 0.0 if spec.discrete else theirs["log_std"].item()
    if not spec.discrete:
        assert abs(jax.grad(soft_bound)(0.0, *LOG_STD_BOUNDS, log_std) - 1) < 1e-6
        params["params", "policy", "spread"] = np.zeros(1, np.float32)
        expected["params", "policy", "spread"] = theirs["grad log_std"]

    agent = purerl.PPO(entropy_weight=ENTROPY_WEIGHT, initial_std=float(np.exp(log_std)))
    agent = agent.without_task_defaults()
    obs, action, *rest = (theirs[name] for name in FIELDS)
    action = action.reshape(-1, *spec.action_shape).astype(spec.action_dtype)
    batch = purerl.PolicyBatch(obs, action, *(column.reshape(-1) for column in rest))
    state = agent.init(jax.random.key(0), spec)
    with jax.default_matmul_precision("highest"):
        grads, metrics = agent.gradient(unflatten_dict(params), state, batch)
    differences = [
        np.abs(grad - expected[path]).max() for path, grad in flatten_dict(grads).items()
    ]
    return {
        "loss": float(metrics["loss"]),
        "clip_fraction": float(metrics["clip_fraction"]),
        "largest_gradient": float(max(np.abs(grad).max() for grad in expected.values())),
        "loss_difference": abs(float(metrics["loss"]) - float(theirs["loss"])),
        "gradient_difference": float(max(differences)),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--peer-python", default=sys.executable, help="has Stable-Baselines3")
    parser.add_argument("--json", type=Path, help="where to write the results")
    parser.add_argument("--as-peer", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.as_peer:
        return peer(*options.as_peer)

    results = {}
    with tempfile.TemporaryDirectory() as scratch:
        for task in TASKS:
            file = Path(scratch, f"{task}.npz")
            subprocess.run(
                [options.peer_python, "-m", __spec__.name, "--as-peer", task, file], check=True
            )
            results[task] = compare(task, np.load(file))
            print(task, results[task])
    if options.json:
        write(options.json, "ppo_agreement.py", results)
    differences = [
        row[f"{part}_difference"] for row in results.values() for part in ("loss", "gradient")
    ]
    sys.exit(not all(difference <= TOLERANCE for difference in differences))


if __name__ == "__main__":
    main()
