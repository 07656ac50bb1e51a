"""Optimiser factories, `learning_rate → optax.GradientTransformation`, that a config can hold.

Agents take a factory because a ready-built optimiser would silently ignore a scheduled or swept
learning rate. Any other factory does too, such as `optax.lion`.
"""

from collections.abc import Callable
from typing import Annotated, Any, ClassVar

import optax
import pydantic

from purerl.settings import Fraction, Positive, SettingError, Settings, Static
from purerl.types import Array

__all__ = ["SGD", "Adam", "RAdam", "RMSProp"]

Decay = Annotated[Fraction, pydantic.Field(lt=1)]


class Optimizer(Settings):
    tagged: ClassVar[bool] = True

    def __call__(self, learning_rate: Array | float) -> optax.GradientTransformation:
        raise NotImplementedError


class Adam(Optimizer):
    """Adam (Kingma and Ba, 2015)."""

    b1: Decay = 0.9
    b2: Decay = 0.999
    eps: Positive = 1e-8

    def __call__(self, learning_rate: Array | float) -> optax.GradientTransformation:
        return optax.adam(learning_rate, self.b1, self.b2, self.eps)


class RAdam(Adam):
    """Adam, held back while its variance is still uncertain (Liu et al., 2020)."""

    def __call__(self, learning_rate: Array | float) -> optax.GradientTransformation:
        return optax.radam(learning_rate, self.b1, self.b2, self.eps)


class RMSProp(Optimizer):
    """RMSProp, with `eps` under the root. `centered` subtracts the squared mean gradient.

    Nature DQN's is `RMSProp(decay=0.95, eps=0.01 / 32**2, centered=True)`: the paper's 0.01 belongs
    to a loss summed over 32 rows, and its "gradient momentum" is the decay of the centring term.
    """

    decay: Decay = 0.99
    eps: Positive = 1e-10
    centered: bool = False

    def __call__(self, learning_rate: Array | float) -> optax.GradientTransformation:
        return optax.rmsprop(learning_rate, self.decay, self.eps, centered=self.centered)


class SGD(Optimizer):
    """Gradient descent with optional heavy-ball momentum."""

    momentum: Static[Decay] = 0.0

    def __call__(self, learning_rate: Array | float) -> optax.GradientTransformation:
        return optax.sgd(learning_rate, self.momentum or None)


def _as_factory(value: Any) -> Any:
    if isinstance(value, optax.GradientTransformation):
        raise SettingError(
            "",
            "should be a function of the learning rate, such as optax.adam or "
            "lambda rate: optax.adamw(rate, weight_decay=1e-4). A ready-built optimiser would "
            "ignore the agent's learning_rate.",
        )
    return value if callable(value) else Optimizer.from_config(value)


OptimizerFactory = Annotated[Callable[..., Any], pydantic.BeforeValidator(_as_factory)]
