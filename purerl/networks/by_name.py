"""From a torso's name and an environment's observations to a module."""

from typing import Any, Literal

import flax.linen as nn
import jax.numpy as jnp

from purerl.networks.initializers import FAN_IN_UNIFORM
from purerl.networks.simba import Simba
from purerl.networks.torsos import (
    CNN,
    MLP,
    CompactCNN,
    ImpalaCNN,
    NatureCNN,
    SmallCNN,
    SpectralImpalaCNN,
)
from purerl.parts import NO_IMAGE, Part
from purerl.types import Array, Spec

Activation = Literal["relu", "tanh", "elu", "gelu", "silu"]
TorsoName = Literal["auto", "mlp", "small", "compact", "nature", "impala", "btr", "simba"]


class Mixed(MLP):
    """For an observation packed from `parts`: convolutions on each image, and then dense layers on
    those features and the other parts together.
    """

    parts: tuple[Part, ...] = ()
    images: TorsoName = "auto"

    @nn.compact
    def __call__(self, obs: Array) -> Array:
        obs, features, start = self.standardize(obs), [], 0
        for part in self.parts:
            x, start = obs[:, start : start + part.size], start + part.size
            if part.is_image:
                kind = _kind(self.images, part)
                x = self.like(kind, (), **_fields(kind, part, 1))(x.reshape(len(obs), *part.shape))
            features.append(x)
        return self.like(MLP, self.widths)(jnp.concatenate(features, axis=-1))


_KINDS = {
    "mlp": MLP,
    "small": SmallCNN,
    "compact": CompactCNN,
    "nature": NatureCNN,
    "impala": ImpalaCNN,
    "btr": SpectralImpalaCNN,
    "simba": Simba,
}


def build_torso(
    name: TorsoName,
    spec: Spec,
    widths: tuple[int, ...] | None,
    activation: Activation | None,
    kernel_init: nn.initializers.Initializer = FAN_IN_UNIFORM,
    usual: Activation = "relu",
    layer_norm: bool = False,
    dtype: Any = None,
    normalize_obs: bool = False,
) -> nn.Module:
    """The torso of that name. `"auto"` is the larger of Nature's and the small one that fits an
    image, and otherwise an MLP. With no `activation`, an MLP has the `usual` one and others ReLU.
    """
    fields: dict[str, Any] = {"normalize_obs": normalize_obs}
    fields |= {} if widths is None else {"widths": widths}
    if name not in ("mlp", "simba") and spec.parts and spec.has_images:
        kind: type[MLP] = Mixed
        fields = {"widths": (256,), "parts": spec.parts, "images": name} | fields
    else:
        part = Part((), spec.obs_shape) if spec.parts else spec.layout[0]
        kind = _kind(name, part)
        fields |= _fields(kind, part, spec.frames)
    function = getattr(nn, activation or (usual if kind is MLP else "relu"))
    return kind(
        activation=function, kernel_init=kernel_init, layer_norm=layer_norm, dtype=dtype, **fields
    )


def split_torso(torso: nn.Module, layers: int | None = None) -> tuple[nn.Module, MLP]:
    """A torso without its last dense `layers` (by default all), and those, for a head to take
    over. A module of the user's own stays whole, and the head gets one layer of 256. So does Simba,
    where the head would make plain `layers` of its blocks.
    """
    if not isinstance(torso, MLP):
        return torso, MLP((256,))
    if layers and isinstance(torso, Simba):
        return torso, MLP((256,), dtype=torso.dtype)
    kept = torso.widths[:-layers] if layers else ()
    return torso.clone(widths=kept), torso.dense(torso.widths[len(kept) :])


def _kind(name: TorsoName, part: Part) -> type[MLP]:
    if name != "auto":
        return _KINDS[name]
    return NatureCNN if part.side >= NatureCNN.smallest_side else SmallCNN if part.is_image else MLP


def _fields(kind: type[MLP], part: Part, frames: int) -> dict[str, Any]:
    """What a kind of torso has to know of its images."""
    fields: dict[str, Any] = {"motion": frames > 1} if kind is CompactCNN else {}
    if issubclass(kind, CNN) and part.image_axis != NO_IMAGE:
        fields["height_axis"] = part.image_axis
    return fields
