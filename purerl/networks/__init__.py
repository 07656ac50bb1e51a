"""Flax modules. Torsos turn a batch of raw observations into features; heads sit on top."""

from purerl.networks.heads import (
    ActionCritic,
    ActorCritic,
    DeterministicActorCritic,
    DistributionalQNetwork,
    NoisyDense,
    PolicyHead,
    QNetwork,
    QuantileActorCritic,
    QuantileNetwork,
    RecurrentActorCritic,
    SoftActorCritic,
)
from purerl.networks.layers import BatchRenorm, Conv, orthogonal
from purerl.networks.modes import apply, init
from purerl.networks.torsos import (
    MLP,
    CellMLP,
    CompactCNN,
    ImpalaCNN,
    NatureCNN,
    Simba,
    SmallCNN,
    SpectralImpalaCNN,
)

__all__ = [
    "MLP",
    "ActionCritic",
    "ActorCritic",
    "BatchRenorm",
    "CellMLP",
    "CompactCNN",
    "Conv",
    "DeterministicActorCritic",
    "DistributionalQNetwork",
    "ImpalaCNN",
    "NatureCNN",
    "NoisyDense",
    "PolicyHead",
    "QNetwork",
    "QuantileActorCritic",
    "QuantileNetwork",
    "RecurrentActorCritic",
    "Simba",
    "SmallCNN",
    "SoftActorCritic",
    "SpectralImpalaCNN",
    "apply",
    "init",
    "orthogonal",
]
