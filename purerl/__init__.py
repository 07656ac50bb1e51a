"""Deep reinforcement learning as pure, jitted JAX functions."""

import importlib
from typing import TYPE_CHECKING, Any

from purerl.version import __version__ as __version__

if TYPE_CHECKING:
    from purerl import (
        check,
        distributions,
        envs,
        losses,
        networks,
        normalizers,
        optimizers,
        replay,
        returns,
        schedules,
        settings,
    )
    from purerl.agents import A2C, A3C, DQN, PPO, PQN, SAC, Agent, Rainbow, RecurrentPPO, TrainState
    from purerl.errors import InputError, RunError
    from purerl.loops import Trainer, evaluate
    from purerl.run import Run, load, resume, train
    from purerl.store.snapshots import load_snapshot
    from purerl.types import Batch, PolicyBatch, Rollout, Spec, TimeStep

__all__ = [
    "A2C",
    "A3C",
    "DQN",
    "PPO",
    "PQN",
    "SAC",
    "Agent",
    "Batch",
    "InputError",
    "PolicyBatch",
    "Rainbow",
    "RecurrentPPO",
    "Rollout",
    "Run",
    "RunError",
    "Spec",
    "TimeStep",
    "TrainState",
    "Trainer",
    "check",
    "distributions",
    "envs",
    "evaluate",
    "load",
    "load_snapshot",
    "losses",
    "networks",
    "normalizers",
    "optimizers",
    "replay",
    "resume",
    "returns",
    "schedules",
    "settings",
    "train",
]

# Names load on first use, so that `purerl --help` does not wait for JAX.
_HOMES = {
    "agents": (
        "A2C",
        "A3C",
        "DQN",
        "PPO",
        "PQN",
        "SAC",
        "Agent",
        "Rainbow",
        "RecurrentPPO",
        "TrainState",
    ),
    "errors": ("InputError", "RunError"),
    "loops": ("Trainer", "evaluate"),
    "run": ("Run", "load", "resume", "train"),
    "store.snapshots": ("load_snapshot",),
    "types": ("Batch", "PolicyBatch", "Rollout", "Spec", "TimeStep"),
}


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"purerl.{module}"), name)
    if name in __all__:
        return importlib.import_module(f"purerl.{name}")
    raise AttributeError(f"module 'purerl' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
