"""Flax modules. Torsos turn a batch of raw observations into features; heads sit on top."""

from purerl.networks.conv import Conv
from purerl.networks.heads import (
    ActionCritic,
    ActorCritic,
    DeterministicActorCritic,
    PolicyHead,
    QNetwork,
    QuantileActorCritic,
    SoftActorCritic,
)
from purerl.networks.initializers import orthogonal
from purerl.networks.modes import apply, init
from purerl.networks.noisy import DistributionalQNetwork, NoisyDense
from purerl.networks.quantiles import QuantileNetwork
from purerl.networks.recurrent import RecurrentActorCritic
from purerl.networks.renorm import BatchRenorm
from purerl.networks.simba import Simba
from purerl.networks.torsos import (
    MLP,
    CompactCNN,
    ImpalaCNN,
    NatureCNN,
    SmallCNN,
    SpectralImpalaCNN,
)

__all__ = [
    "MLP",
    "ActionCritic",
    "ActorCritic",
    "BatchRenorm",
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
