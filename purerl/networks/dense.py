"""Flax's dense layer, on the quickest product that the device has."""

from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax

from purerl.kernels.matmul import affine, matmul, suits
from purerl.networks.initializers import FAN_IN_UNIFORM
from purerl.types import Array


class Dense(nn.Dense):
    """A `linen.Dense`, with its name and its parameters. It tells `watch` what it has computed."""

    watch: Callable[..., None] | None = None

    @nn.compact
    def __call__(self, inputs: Array) -> Array:
        shape = inputs.shape[-1], self.features
        operands = [inputs, self.param("kernel", self.kernel_init, shape, self.param_dtype)]
        if self.use_bias:
            operands.append(self.param("bias", self.bias_init, shape[1:], self.param_dtype))
        promoted: Any = self.promote_dtype(*operands, dtype=self.dtype)
        if not self.use_bias:
            return matmul(*promoted)
        outputs = affine(*promoted)
        if self.watch:
            self.watch(outputs, *promoted)
        return outputs


def dense(features: int, kernel_init: Any = FAN_IN_UNIFORM, **fields: Any) -> nn.Dense:
    """A `Dense`, by default with PyTorch's initial weights."""
    return Dense(features, kernel_init=kernel_init, **fields)


def rectified(inputs: Array, features: int, **fields: Any) -> Array:
    """A new `dense` layer of the calling module, and its ReLU: `[..., K]` → `[..., features]`.

    The kernel does both at once, and the compiler drops the layer's own outputs unless something
    has captured them. If an interceptor has replaced them, the ReLU is of those.
    """
    seen: list[Any] = [None]
    outputs = dense(features, watch=lambda *found: seen.append(found), **fields)(inputs)
    own, *operands = seen[-1] or [None]
    if outputs is own and isinstance(outputs, jax.core.Tracer) and suits(*operands):
        return affine(*operands, relu=True)  # type: ignore[misc]
    return nn.relu(outputs)
