"""Flax's dense layer, on the quickest product that the device has."""

from typing import Any

import flax.linen as nn

from purerl.kernels.matmul import matmul
from purerl.networks.initializers import FAN_IN_UNIFORM
from purerl.types import Array


def dense(features: int, kernel_init: Any = FAN_IN_UNIFORM, **fields: Any) -> nn.Dense:
    """A `linen.Dense`, with its name and its parameters."""
    return nn.Dense(features, kernel_init=kernel_init, dot_general=_product, **fields)


def _product(x: Array, kernel: Array, *axes: Any, **precision: Any) -> Array:
    return matmul(x, kernel)
