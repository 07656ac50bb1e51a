"""Rearranges a saved model's weights into the parameters of purerl's networks.

PyTorch's linear layers are `[outputs, inputs]`, and it flattens images channels first. Differences
of scale, in observations, actions or rewards, are folded into the first or the last layer.
"""

import math
import re
from typing import Any, NamedTuple

import numpy as np

from purerl.errors import InputError
from purerl.networks.heads import spread_for
from purerl.sb3.inputs import Input, parts_of
from purerl.sb3.model import Model
from purerl.sb3.settings import SDE_STD
from purerl.types import Spec

Tree = dict[str, Any]
_CONVOLUTIONS = ((8, 4), (4, 2), (3, 1))  # the size and the stride of each in NatureCNN


class Layer(NamedTuple):
    """A dense layer's `kernel [inputs, outputs]` and `bias [outputs]`."""

    kernel: np.ndarray
    bias: np.ndarray

    def scaled(self, factor: Any, shift: Any = 0) -> "Layer":
        """Return the layer whose outputs are this one's times `factor`, plus `shift`."""
        return Layer(self.kernel * factor, self.bias * factor + shift)

    def columns(self, order: np.ndarray) -> "Layer":
        """Return the layer whose outputs are this one's in that `order`. An index of −1 gives 0."""
        return Layer(self.kernel[:, order], self.bias[order]).scaled(order >= 0)


class Weights:
    """A model's weights, for an environment with this `spec` and these matched `inputs`."""

    def __init__(self, model: Model, spec: Spec, inputs: list[Input]) -> None:
        self._model, self._spec, self._inputs = model, spec, inputs
        self._tensors = model.weights
        for each in inputs if self.image_features else ():
            if each.part.is_image != (each.cnn is not None):
                problem = "flattened beside a CNN, which has no counterpart here"
                raise InputError(f"{model.path} has the image {each.part.name} {problem}.")

    @property
    def image_features(self) -> int | None:
        """The width of the layer that ends each `NatureCNN`, or None if there is none."""
        names = (name for name in self._tensors if re.search(r"extractor\..*linear\.0\.bias", name))
        return next((len(self._tensors[name]) for name in names), None)

    @property
    def widths(self) -> tuple[list[int], list[int]]:
        """The widths of the hidden layers of the policy, and of the value function or critics."""
        policy, values = self._stacks()
        return [len(x.bias) for x in policy[:-1]], [len(x.bias) for x in values[:-1]]

    def actor_critic(self, shared: bool, squashed: bool, value_scale: float) -> Tree:
        """Return the parameters of an `ActorCritic`, with its values times `value_scale`."""
        policy, values = self._stacks()
        *torso, head = self._network(policy, "pi_features_extractor.", "features_extractor.")
        *value_torso, value = self._network(values, "vf_features_extractor.", "features_extractor.")
        tree = {"torso": self._torso(*torso), "value": value.scaled(value_scale)._asdict()}
        tree |= {} if shared else {"value_torso": self._torso(*value_torso)}
        if self._spec.discrete:
            return tree | {"policy": {"logits": head.columns(self._logit_order())._asdict()}}
        # Their Gaussian is in the environment's units, unless it is squashed.
        low, high = (np.ravel(x).astype(float) for x in self._spec.action_bounds)
        rescaled = self._spec.bounded.reshape(-1) & (not squashed)
        radius, middle = (
            np.where(rescaled, (high - low) / 2, 1),
            np.where(rescaled, low + high, 0) / 2,
        )
        log_std = self._tensors["log_std"]
        log_std = log_std - np.log(radius) if log_std.ndim == 1 else math.log(SDE_STD) + 0 * radius
        mean = head.scaled(1 / radius, -middle / radius)
        return tree | {"policy": {"mean": mean._asdict(), "spread": spread_for(log_std)}}

    def q_network(self) -> Tree:
        """Return the parameters of a `QNetwork`, or of QR-DQN's network."""
        name = "q_net" if self._model.algorithm == "dqn" else "quantile_net"
        *torso, head = self._network(self._stacks()[0], f"{name}.features_extractor.")
        order = np.arange(len(head.bias)).reshape(-1, self._spec.choices[0]).T  # actions first
        return {"torso": self._torso(*torso), "actions": head.columns(order.reshape(-1))._asdict()}

    def actor_and_critics(self, value_scale: float) -> Tree:
        """Return the parameters of SAC, TQC or TD3, with the critics' values scaled."""
        *torso, head = self._network(self._stacks()[0], "actor.features_extractor.")
        tree = {"torso": self._torso(*torso), "head": head._asdict()}
        if self._model.algorithm != "td3":
            spread = Layer(0 * head.kernel, 0 * head.bias + spread_for(math.log(SDE_STD)))
            if "actor.log_std.weight" in self._tensors:
                spread = self._with_std(self._stack("actor.latent_pi."), "actor.log_std.")
            tree["head"] = {"mean": tree["head"], "spread": spread._asdict()}
        numbers = {found[1] for k in self._tensors if (found := re.match(r"critic\.qf(\d+)\.", k))}
        for number in numbers:
            extractors = "critic.features_extractor.", "actor.features_extractor."
            images, hidden, value = self._network(self._stack(f"critic.qf{number}."), *extractors)
            tree[f"critics_{number}"] = {
                "torso": images,
                "layers": _numbered(hidden),
                "value": value.scaled(value_scale)._asdict(),
            }
        return tree

    def _with_std(self, hidden: list[Layer], name: str) -> Layer:
        """Return the layer for a log std that depends on the state, as near as a linear one gets.

        Their log is clipped, and ours softly bounded. The two agree at 0 and −3.
        """
        layers = self._network([*hidden, self._layer(name)], "actor.features_extractor.")
        return layers[-1].scaled(spread_for(-3.0) / -3)

    def _stacks(self) -> tuple[list[Layer], list[Layer]]:
        """Return the policy's layers and the first value function's, each with its output layer."""
        if self._model.algorithm in ("ppo", "a2c"):
            shared = self._stack("mlp_extractor.shared_net.")
            policy, value = (self._stack(f"mlp_extractor.{x}_net.") for x in ("policy", "value"))
            heads = self._layer("action_net."), self._layer("value_net.")
            return [*shared, *policy, heads[0]], [*shared, *value, heads[1]]
        if q := self._stack("q_net.q_net.") or self._stack("quantile_net.quantile_net."):
            return q, q
        mean = self._stack("actor.mu.") or [self._layer("actor.mu.")]
        return [*self._stack("actor.latent_pi."), *mean], self._stack("critic.qf0.")

    def _layer(self, prefix: str) -> Layer:
        return Layer(self._tensors[f"{prefix}weight"].T, self._tensors[f"{prefix}bias"])

    def _stack(self, prefix: str) -> list[Layer]:
        pattern = re.compile(re.escape(prefix) + r"(\d+)\.weight")
        numbers = sorted(int(found[1]) for k in self._tensors if (found := pattern.fullmatch(k)))
        return [self._layer(f"{prefix}{number}.") for number in numbers]

    def _network(self, layers: list[Layer], *extractors: str) -> tuple[Any, ...]:
        """Return the images' parameters, and the hidden and output layers, for our inputs.

        The images' are from the first of `extractors` that the model has. Rows of the first layer
        beyond the features, which are a critic's actions, stay as they are.
        """
        sizes = {x.key: x.part.size if x.cnn is None else self.image_features for x in self._inputs}
        keys = list(parts_of(self._model))
        starts = dict(zip(keys, np.cumsum([0, *(sizes[key] or 0 for key in keys)]), strict=False))
        kernel, rows, images = layers[0].kernel, [], dict[str, Tree]()
        for each in self._inputs:
            own = kernel[starts[each.key] :][: sizes[each.key]]
            rows.append(own[each.order] * each.scale if each.cnn is None else own)
            if each.cnn is not None:
                prefixes = (extractor + each.cnn for extractor in extractors)
                prefix = next(p for p in prefixes if f"{p}cnn.0.weight" in self._tensors)
                images[f"NatureCNN_{len(images)}"] = self._cnn(prefix, each)
        rows.append(kernel[sum(map(len, rows)) :])
        *hidden, last = Layer(np.concatenate(rows), layers[0].bias), *layers[1:]
        return images, hidden, last

    def _torso(self, images: Tree, hidden: list[Layer]) -> Tree:
        return images | {"MLP_0": _numbered(hidden)} if images else _numbered(hidden)

    def _cnn(self, prefix: str, image: Input) -> Tree:
        tree, sides = {}, np.array(image.space.shape[1:])
        for number, (size, stride) in enumerate(_CONVOLUTIONS):
            kernel, bias = (
                self._tensors[f"{prefix}cnn.{2 * number}.{x}"] for x in ("weight", "bias")
            )
            kernel = kernel.transpose(2, 3, 1, 0) * (1 if number else image.scale)
            tree[f"Conv_{number}"], sides = (
                Layer(kernel, bias)._asdict(),
                (sides - size) // stride + 1,
            )
        kernel, bias = self._layer(f"{prefix}linear.0.")
        kernel = kernel.reshape(-1, *sides, len(bias)).transpose(1, 2, 0, 3).reshape(kernel.shape)
        return tree | {"MLP_0": _numbered([Layer(kernel, bias)])}

    def _logit_order(self) -> np.ndarray:
        """Return which of their logits goes in each place of ours, which are padded with −1."""
        choices = np.array(self._spec.choices)
        if type(self._model.action_space).__name__ == "MultiBinary":  # one logit, for the value 1
            return np.stack([np.full(len(choices), -1), np.arange(len(choices))], -1).reshape(-1)
        starts, values = np.cumsum(choices) - choices, np.arange(choices.max())
        return np.where(values < choices[:, None], starts[:, None] + values, -1).reshape(-1)


def _numbered(layers: list[Layer]) -> Tree:
    return {f"Dense_{number}": layer._asdict() for number, layer in enumerate(layers)}
