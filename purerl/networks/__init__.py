"""Flax modules. Torsos turn a batch of raw observations into features; heads sit on top."""

from purerl.networks.conv import Conv
from purerl.networks.heads import ActorCritic, PolicyHead, QNetwork
from purerl.networks.torsos import MLP, NatureCNN

__all__ = ["MLP", "ActorCritic", "Conv", "NatureCNN", "PolicyHead", "QNetwork"]
