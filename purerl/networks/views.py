"""Modules that decide which parts of an observation a network gets, and in what form."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from purerl.errors import InputError
from purerl.networks import modes
from purerl.networks.nnx import Container, as_linen
from purerl.types import PLAYER, Array, Part, Spec, columns, part_slices, where_rows


class ForPolicy(Container):
    """Gives `torso` a packed observation `[B, D]` without the `parts` that only a critic sees."""

    torso: nn.Module
    parts: tuple[Part, ...]

    def __call__(self, obs: Array) -> Array:
        seen = [obs[:, at] for part, at in part_slices(self.parts) if not part.critic_only]
        return self.torso(jnp.concatenate(seen, axis=-1))


class ByName(Container):
    """Gives `torso` a packed observation's `parts` as a dict of float arrays `[B, *part.shape]`.

    A discrete part stays one-hot, `[B, part.size]`.
    """

    torso: nn.Module
    parts: tuple[Part, ...]

    def __call__(self, obs: Array) -> Array:
        named: dict[Any, Any] = {}
        for part, at in part_slices(self.parts):
            holder = named
            for key in part.path[:-1]:
                holder = holder.setdefault(key, {})
            shape = (part.size,) if part.choices else part.shape
            holder[part.path[-1]] = obs[:, at].reshape(len(obs), *shape)
        return self.torso(named)


def as_it_reads(torso: nn.Module, spec: Spec) -> nn.Module:
    """Return a user's torso so that it gets a `Dict`'s parts by name, if it takes a dict.

    A general module, such as a stack of dense layers, takes only the packed vector. If neither
    form works, an `InputError` gives both causes.
    """
    if not any(isinstance(key, str) for part in spec.parts for key in part.path[:1]):
        return torso
    causes = []
    for module in (ByName(torso, spec.parts), torso):
        try:
            jax.eval_shape(lambda m=module: modes.init(m, jax.random.key(0), spec.blank_obs()))
            return module
        except Exception as error:
            causes.append(f"{type(error).__name__}: {error}".partition("\n")[0])
    raise InputError(
        f"agent.torso fails on a dict of {', '.join(part.name for part in spec.parts)} "
        f"({causes[0]}), and on those as one vector ({causes[1]})."
    )


class PerGroup(Container):
    """Has one copy of a network for each group of agents, and answers each row with its group's.

    Every copy runs on every row, so that no shape depends on the data.

    Attributes:
        player: The first and the last column, exclusive, of the observation's one-hot agent.
        group_of: Each agent's place in `groups`.
    """

    groups: tuple[nn.Module, ...]
    player: tuple[int, int]
    group_of: tuple[int, ...]

    @classmethod
    def of(cls, network: Any, spec: Spec) -> "PerGroup":
        names = list(dict.fromkeys(player.group for player in spec.players))
        if len(names) < 2:
            raise InputError("agent.per_group has no effect, since this task has only one group.")
        copies = tuple(as_linen(network).clone(_deep_clone=True) for _ in names)
        at = columns(spec.layout, PLAYER)
        return cls(copies, (at.start, at.stop), tuple(names.index(p.group) for p in spec.players))

    def __call__(self, obs: Array, *more: Any) -> Any:
        return self._select(obs, [network(obs, *more) for network in self.groups])

    def policy(self, obs: Array) -> Any:
        return self._select(obs, [network.policy(obs) for network in self.groups])

    def q(self, obs: Array, action: Array) -> Array:
        by_row = [network.q(obs, action).swapaxes(0, 1) for network in self.groups]
        return self._select(obs, by_row).swapaxes(0, 1)

    def features(self, obs: Array) -> Array:
        each = [getattr(network, "features", None) or network.torso for network in self.groups]
        return self._select(obs, [torso(obs) for torso in each])

    @nn.nowrap
    def _select(self, obs: Array, outputs: list[Any]) -> Any:
        group = (obs[:, slice(*self.player)] * np.array(self.group_of, np.float32)).sum(axis=-1)

        def select(*arrays: Array) -> Array:
            chosen = arrays[0]
            for number, array in enumerate(arrays[1:], 1):
                # A recurrent state has only the rows of one time step.
                chosen = where_rows(group[: len(array)] == number, array, chosen)
            return chosen

        return jax.tree.map(select, *outputs)
