"""Layers, and how their weights are initialised."""

import functools
import math
from collections.abc import Callable
from typing import Any, Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_batching import sequential_vmap

from purerl._accel import affine, convolve, fuses_relu, matmul
from purerl.jax_utils import on_cpu
from purerl.types import Array

# Uniform within ±1/√fan_in, as in Torch, in which the DQN papers' networks were built.
FAN_IN_UNIFORM = nn.initializers.variance_scaling(1 / 3, "fan_in", "uniform")


def orthogonal(scale: float = 1.0) -> Any:
    """Return Flax's orthogonal initialiser, in a form that is safe under `vmap`.

    On a CPU, batched QR decompositions can deadlock, so there they run one after another.

    Examples:
        >>> weights = purerl.networks.orthogonal(scale=2.0)(jax.random.key(0), (4, 2))
        >>> np.allclose(weights.T @ weights, 4 * np.eye(2), atol=1e-4)
        True
    """

    def initialize(key: Array, shape: tuple[int, ...], dtype: Any = jnp.float32) -> Array:
        def one(key: Array) -> Array:
            return nn.initializers.orthogonal(scale)(key, shape, dtype)

        return (sequential_vmap(one) if on_cpu() else one)(key)

    return initialize


def with_uniform_biases(weights: dict[str, Any], key: Array) -> dict[str, Any]:
    """Return `weights` with each layer's bias redrawn uniformly in ±1/√fan_in, as in PyTorch."""
    if "kernel" in weights and "bias" in weights:
        bias, bound = weights["bias"], math.prod(weights["kernel"].shape[:-1]) ** -0.5
        return weights | {"bias": jax.random.uniform(key, bias.shape, bias.dtype, -bound, bound)}
    return {
        name: with_uniform_biases(x, jax.random.fold_in(key, i)) if isinstance(x, dict) else x
        for i, (name, x) in enumerate(sorted(weights.items()))
    }


WeightInit = Literal["uniform", "lecun", "glorot", "he", "orthogonal"]
INITIALIZERS = {
    "uniform": FAN_IN_UNIFORM,
    "lecun": nn.initializers.lecun_normal(),
    "glorot": nn.initializers.glorot_uniform(),
    "he": nn.initializers.he_normal(),
    "orthogonal": orthogonal(math.sqrt(2)),
}


class Dense(nn.Dense):
    """A drop-in `linen.Dense` that uses the accelerated matmul.

    With a bias, it calls `watch(outputs, inputs, kernel, bias)` if `watch` is given.
    """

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
    """Build a `Dense` layer, by default with PyTorch's weight initialisation."""
    return Dense(features, kernel_init=kernel_init, **fields)


def dense_relu(inputs: Array, features: int, **fields: Any) -> Array:
    """Add a dense layer with a ReLU to the calling module, and apply it to `inputs [..., K]`.

    Where possible one fused kernel does both, and the compiler drops the unfused outputs. If a Flax
    interceptor has replaced the layer's outputs, the ReLU is applied to the replacement.
    """
    seen: list[Any] = [None]
    outputs = dense(features, watch=lambda *found: seen.append(found), **fields)(inputs)
    own, *operands = seen[-1] or [None]
    if outputs is own and isinstance(outputs, jax.core.Tracer) and fuses_relu(*operands):
        return affine(*operands, relu=True)  # type: ignore[misc]
    return nn.relu(outputs)


class Conv(nn.Module):
    """A convolution with a square kernel and VALID padding, `[B, H, W, C]` to `[B, H', W', F]`.

    The parameters are those of `linen.Conv`. uint8 input is scaled to [0, 1]. With a `dtype`,
    the sums and the result have that type, and the parameters stay float32.

    Examples:
        >>> layer, images = purerl.networks.Conv(16, size=4, stride=2), np.ones((5, 10, 10, 3))
        >>> jax.eval_shape(layer.init_with_output, jax.random.key(0), images)[0].shape
        (5, 4, 4, 16)
    """

    features: int
    size: int
    stride: int = 1
    kernel_init: nn.initializers.Initializer = nn.initializers.lecun_normal()
    dtype: Any = None

    @nn.compact
    def __call__(self, x: Array) -> Array:
        shape = (self.size, self.size, x.shape[-1], self.features)
        kernel = self.param("kernel", self.kernel_init, shape)
        bias = self.param("bias", nn.initializers.zeros, (self.features,))
        kernel = self.effective_kernel(kernel)
        if x.dtype == jnp.uint8:  # bytes convert exactly to any float, so scale the kernel instead
            kernel /= 255
        if self.dtype is not None:
            kernel, bias = kernel.astype(self.dtype), bias.astype(self.dtype)
        return bias + convolve(x, kernel, self.stride)

    @nn.nowrap
    def effective_kernel(self, kernel: Array) -> Array:
        """Return the kernel `[size, size, C, features]` unchanged. Subclasses transform it here."""
        return kernel


class MotionConv(Conv):
    """A `Conv` for stacked frames, oldest first, that amplifies the differences between them.

    Its input is the newest frame, and `gain` times each older frame's difference from the newest.
    So motion stands out from the first update on.
    """

    gain: float = 12.0

    @nn.nowrap
    def effective_kernel(self, kernel: Array) -> Array:
        # Differences are linear, so taking them in the kernel saves a pass over the frames.
        older = self.gain * kernel[:, :, :-1]
        return jnp.concatenate([older, kernel[:, :, -1:] - older.sum(2, keepdims=True)], axis=2)


class SpectralConv(Conv):
    """A `Conv` whose kernel, as a matrix, has a largest singular value of 1 (Miyato et al., 2018).

    Each call finds that value from a high power of the Gram matrix, so there is no state.
    """

    @nn.nowrap
    def effective_kernel(self, kernel: Array) -> Array:
        matrix = kernel.reshape(-1, self.features)
        fixed = jax.lax.stop_gradient(matrix)
        power = fixed.T @ fixed
        for _ in range(3):  # the 64th power
            power /= jnp.sqrt(jnp.sum(power**2))
            power = jnp.linalg.matrix_power(power, 4)
        direction = power.sum(axis=1)
        return kernel * jnp.sqrt(jnp.sum(direction**2) / jnp.sum((matrix @ direction) ** 2))


def pool_to(x: Array, side: int) -> Array:
    """Max-pool `x [B, H, W, C]` adaptively, so that its height and width are at most `side`."""
    for axis in (1, 2):
        if (size := x.shape[axis]) > side:
            starts, stops = (
                np.arange(side) * size // side,
                -(-np.arange(1, side + 1) * size // side),
            )
            rows = (np.minimum(starts + i, stops - 1) for i in range(max(stops - starts)))
            taken = (jnp.take(x, each, axis, mode="clip") for each in rows)
            x = functools.reduce(jnp.maximum, taken)
    return x


_MOMENTUM, _EPSILON = 0.99, 1e-3
_MAX_SCALE, _MAX_SHIFT = 3.0, 5.0


class BatchRenorm(nn.Module):
    """Batch renormalisation (Ioffe, 2017) of features `[B, F]`, with a learnt scale and bias.

    Evaluation uses running moments. Training uses the batch's moments, and after `warmup` updates
    corrects them toward the running ones by bounded amounts, through which no gradient flows.

    Examples:
        >>> layer, x = purerl.networks.BatchRenorm(), np.array([[0.0], [100.0]])
        >>> y, _ = layer.init_with_output(jax.random.key(0), x, train=True)
        >>> y.round(2).tolist()
        [[-1.0], [1.0]]
    """

    warmup: int = 100_000

    @nn.compact
    def __call__(self, x: Array, train: bool = False) -> Array:
        shape = x.shape[-1:]
        scale = self.param("scale", nn.initializers.ones, shape)
        bias = self.param("bias", nn.initializers.zeros, shape)
        mean = self.variable("batch_stats", "mean", jnp.zeros, shape, jnp.float32)
        var = self.variable("batch_stats", "var", jnp.ones, shape, jnp.float32)
        updates = self.variable("batch_stats", "updates", jnp.zeros, (), jnp.int32)
        running_std = jnp.sqrt(var.value + _EPSILON)
        if not train:
            return (x - mean.value) * (scale / running_std) + bias

        centered = x - (batch_mean := x.mean(axis=0))
        std = jnp.sqrt((batch_var := jnp.mean(centered**2, axis=0)) + _EPSILON)
        ratio = jnp.clip(std / running_std, 1 / _MAX_SCALE, _MAX_SCALE)
        shift = jnp.clip((batch_mean - mean.value) / running_std, -_MAX_SHIFT, _MAX_SHIFT)
        warm = updates.value >= self.warmup
        ratio, shift = jax.lax.stop_gradient((jnp.where(warm, ratio, 1), jnp.where(warm, shift, 0)))
        mean.value += (1 - _MOMENTUM) * (batch_mean - mean.value)
        var.value += (1 - _MOMENTUM) * (batch_var - var.value)
        updates.value += 1
        return centered * (scale * ratio / std) + (scale * shift + bias)
