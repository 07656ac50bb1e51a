"""Puts a policy that was learnt offline into the network of another algorithm."""

import math
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from purerl.agents import TrainState
from purerl.config.inheritance import FIRST_STD
from purerl.errors import InputError
from purerl.networks.heads import spread_for
from purerl.store.trees import by_name, fill

_OF_THE_POLICY = re.compile(r"obs_moments-.*|params-(torso|head-(mean|logits))-.*")
_SETTLED = 1e15  # rows, beside which no new one moves a normaliser, and so the policy behind it


def adopt_policy(state: TrainState, arrays: Mapping[str, Any], source: object) -> TrainState:
    """Return `state` with the policy and the normaliser in an offline run's `arrays`.

    Value functions stay fresh, and the normaliser stays as it is from then on. It raises
    unless the two policies have the same layers.
    """
    theirs = {k.removeprefix("params-"): x for k, x in arrays.items() if k.startswith("params-")}
    ours = by_name(state.params)
    their_names = {name: _name_when_offline(name) for name in ours}
    taken = {name: each for name, each in their_names.items() if _OF_THE_POLICY.fullmatch(each)}
    if unused := set(filter(_OF_THE_POLICY.fullmatch, theirs)) - set(taken.values()):
        raise InputError(
            f"{source} does not fit this agent, which has no {min(unused)}. A policy that was "
            "learnt offline can go to PPO, A2C, SAC, TQC, TD3 and the offline agents."
        )
    found = {name: theirs.get(each) for name, each in taken.items()}
    for name, array in ours.items():
        if name.endswith("head-spread-bias"):
            found[name] = np.full(array.shape, spread_for(math.log(FIRST_STD)))
        elif name.endswith("obs_moments-rows") and found[name]:
            found[name] = _SETTLED
    return state.with_params(fill(state.params, ours | found, source))


def _name_when_offline(name: str) -> str:
    """Return the name in an `OfflineNetwork` of a parameter of PPO's, SAC's or TD3's network."""
    name = name.removeprefix("network-").replace("params-policy-", "params-head-")
    return re.sub(r"^params-head-(kernel|bias)$", r"params-head-mean-\1", name)
