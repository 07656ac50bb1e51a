"""Fake run folders with chosen scores."""

from purerl.config import yaml_io
from purerl.store.folder import RunFolder


def finish(folder, score):
    folder.append_metrics({"steps": 1000, "eval_return_mean": score})
    folder.write_summary({"return_mean": score, "stopped_by": "steps"})


def runs(name, scores, env="CartPole-v1", **config):
    """Write one run folder for each score. A score of None leaves its run unfinished."""
    for seed, score in enumerate(scores):
        folder = RunFolder(f"out/{name}-{env.replace('/', '-')}-{seed}")
        folder.root.mkdir(parents=True)
        data = {"algorithm": "dqn", "env": env, "steps": 1000, "seed": seed} | config
        folder.config.write_text(yaml_io.dump(data))
        folder.append_metrics({"steps": 250, "eval_return_mean": 0.0})
        if score is not None:
            finish(folder, float(score))
