"""Deep reinforcement learning as pure, jitted JAX functions."""

import importlib
from typing import TYPE_CHECKING, Any

from purerl.version import __version__ as __version__

if TYPE_CHECKING:
    from purerl import (
        check,
        config,
        distributions,
        envs,
        losses,
        masks,
        networks,
        normalizers,
        optimizers,
        replay,
        returns,
        schedules,
        settings,
    )
    from purerl.agents import (
        A2C,
        A3C,
        DQN,
        IQN,
        PPO,
        PQN,
        SAC,
        TD3,
        TQC,
        Agent,
        CrossQ,
        Rainbow,
        RecurrentPPO,
        TrainState,
    )
    from purerl.errors import InputError, RunError
    from purerl.experiments.functions import compare, parse_grid, sweep, tune
    from purerl.loops import Trainer, evaluate
    from purerl.pictures import play_random, plot, write_report
    from purerl.run import Run, load, resume, train
    from purerl.run.multihost import connect_hosts
    from purerl.store.snapshots import load_snapshot
    from purerl.types import Batch, PolicyBatch, Rollout, Spec, TimeStep

__all__ = [
    "A2C",
    "A3C",
    "DQN",
    "IQN",
    "PPO",
    "PQN",
    "SAC",
    "TD3",
    "TQC",
    "Agent",
    "Batch",
    "CrossQ",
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
    "compare",
    "config",
    "connect_hosts",
    "distributions",
    "envs",
    "evaluate",
    "load",
    "load_snapshot",
    "losses",
    "masks",
    "networks",
    "normalizers",
    "optimizers",
    "parse_grid",
    "play_random",
    "plot",
    "replay",
    "resume",
    "returns",
    "schedules",
    "settings",
    "sweep",
    "train",
    "tune",
    "write_report",
]

# Names load on first use, so that `purerl --help` does not wait for JAX. The rest are modules.
_HOMES = {
    "agents": "A2C A3C DQN IQN PPO PQN SAC TD3 TQC Agent CrossQ Rainbow RecurrentPPO TrainState",
    "errors": "InputError RunError",
    "experiments.functions": "compare parse_grid sweep tune",
    "loops": "Trainer evaluate",
    "pictures": "play_random plot write_report",
    "run": "Run load resume train",
    "run.multihost": "connect_hosts",
    "store.snapshots": "load_snapshot",
    "types": "Batch PolicyBatch Rollout Spec TimeStep",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'purerl' has no attribute {name!r}")
    for home, names in _HOMES.items():
        if name in names.split():
            return getattr(importlib.import_module(f"purerl.{home}"), name)
    return importlib.import_module(f"purerl.{name}")


def __dir__() -> list[str]:
    return __all__
