"""How weights start."""

import math
from typing import Any, Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.custom_batching import sequential_vmap

from purerl.programs import current_device
from purerl.types import Array

# Uniform within ±1/√fan_in, as in Torch, in which the DQN papers' networks were built.
FAN_IN_UNIFORM = nn.initializers.variance_scaling(1 / 3, "fan_in", "uniform")


def orthogonal(scale: float = 1.0) -> Any:
    """Flax's initialiser, safe under `vmap`. On a CPU, batched QR decompositions that run at the
    same time can each wait for the others' threads for ever, so there they go one by one.
    """

    def initialize(key: Array, shape: tuple[int, ...], dtype: Any = jnp.float32) -> Array:
        def one(key: Array) -> Array:
            return nn.initializers.orthogonal(scale)(key, shape, dtype)

        return (sequential_vmap(one) if current_device().platform == "cpu" else one)(key)

    return initialize


def with_uniform_biases(weights: dict[str, Any], key: Array) -> dict[str, Any]:
    """A module's weights, with each dense or convolutional layer's bias drawn as in PyTorch."""
    if "kernel" in weights and "bias" in weights:
        bias, bound = weights["bias"], math.prod(weights["kernel"].shape[:-1]) ** -0.5
        return weights | {"bias": jax.random.uniform(key, bias.shape, bias.dtype, -bound, bound)}
    return {
        name: with_uniform_biases(x, jax.random.fold_in(key, i)) if isinstance(x, dict) else x
        for i, (name, x) in enumerate(sorted(weights.items()))
    }


WeightInit = Literal["uniform", "lecun", "he", "orthogonal"]
BY_NAME = {
    "uniform": FAN_IN_UNIFORM,
    "lecun": nn.initializers.lecun_normal(),
    "he": nn.initializers.he_normal(),
    "orthogonal": orthogonal(math.sqrt(2)),
}
