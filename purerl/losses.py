"""Temporal-difference errors, and the losses of value-based and actor-critic agents.

Shapes must match exactly: `[B, 1]` in place of `[B]` is an error, never a broadcast. No gradient
flows into a target, a weight, an advantage or an old policy's output. `valid` masks rows out, and
means divide by the valid count.
"""

import chex
import jax
import jax.numpy as jnp
import optax
from jax.lax import stop_gradient

from purerl.jax_utils import masked_mean, pick, pick_vector
from purerl.types import Array

__all__ = [
    "action_gap_penalty",
    "categorical_projection",
    "categorical_q_learning_error",
    "clipped_surrogate_loss",
    "double_q_learning_error",
    "entropy_loss",
    "huber_loss",
    "munchausen_bonus",
    "policy_gradient_loss",
    "q_learning_error",
    "quantile_huber_error",
    "soft_quantiles",
    "squared_loss",
    "value_loss",
    "weighted_mean",
]


def q_learning_error(
    q: Array, action: Array, reward: Array, discount: Array, next_q: Array
) -> Array:
    """Return the TD error `reward + discount * max(next_q) − q[action]`, `[...]` (Watkins, 1989).

    Args:
        q: `[..., A]`, the values of the observation acted on.
        action: `[...]`, integers.
        reward: `[...]`, one reward or a discounted sum of n.
        discount: `[...]`, including γ (or γⁿ); 0 at a termination.
        next_q: `[..., A]`, the target network's values of the next observation.

    Examples:
        >>> q, next_q = np.array([1.0, 2.0]), np.array([4.0, 6.0])
        >>> float(purerl.losses.q_learning_error(q, np.array(0), 1.0, 0.5, next_q))  # 1 + 3 − 1
        3.0
    """
    return double_q_learning_error(q, action, reward, discount, next_q, next_q)


def double_q_learning_error(
    q: Array, action: Array, reward: Array, discount: Array, next_q: Array, next_q_online: Array
) -> Array:
    """Return the double Q-learning TD error `[...]` (van Hasselt et al., 2016).

    `next_q_online [..., A]` picks the next action, and `next_q [..., A]` gives its value. The other
    arguments are as in `q_learning_error`.

    Examples:
        >>> q, next_q, online = np.array([[1.0, 2.0], [4.0, 6.0], [9.0, 0.0]])
        >>> float(purerl.losses.double_q_learning_error(q, np.array(0), 1.0, 0.5, next_q, online))
        2.0
    """
    chex.assert_equal_shape([q, next_q, next_q_online])
    chex.assert_shape([reward, discount], q.shape[:-1])
    chex.assert_shape(action, q.shape[:-1])
    chex.assert_type(action, int)
    target = reward + discount * _of_action(next_q, jnp.argmax(next_q_online, axis=-1))
    return stop_gradient(target) - _of_action(q, action)


@jax.custom_jvp
def _of_action(q: Array, action: Array) -> Array:
    """Return `q [..., A]` at `action [...]` by a gather, with a gradient that needs no scatter."""
    return jnp.take_along_axis(q, action[..., None], axis=-1)[..., 0]


_of_action.defjvps(lambda change, _, q, action: pick(change, action), None)


def categorical_projection(returns: Array, probabilities: Array, support: Array) -> Array:
    """Project a distribution onto an evenly spaced `support [N]` (Bellemare et al., 2017, eq. 7).

    Each of `returns [..., M]` shares its probability `[..., M]` between the two nearest atoms, so
    that the mean is kept; beyond an end, it goes to that end. Returns probabilities `[..., N]`.

    Examples:
        >>> returns, support = np.array([0.25]), np.array([0.0, 1.0, 2.0])
        >>> purerl.losses.categorical_projection(returns, np.ones(1), support).tolist()
        [0.75, 0.25, 0.0]
    """
    chex.assert_equal_shape([returns, probabilities])
    chex.assert_rank(support, 1)
    atoms = len(support)
    position = jnp.clip((returns - support[0]) / (support[-1] - support[0]), 0, 1) * (atoms - 1)
    share = jnp.maximum(1 - jnp.abs(position[..., None] - jnp.arange(atoms)), 0)
    return jnp.einsum("...mn,...m->...n", share, probabilities, precision="highest")


def categorical_q_learning_error(
    logits: Array,
    action: Array,
    reward: Array,
    discount: Array,
    next_logits: Array,
    next_q: Array,
    support: Array,
) -> Array:
    """Return C51's loss `[...]`: KL(projected target ‖ the action's return distribution).

    Args:
        logits: `[..., A, N]`, over `support [N]`, for the observation acted on.
        next_logits: `[..., A, N]`, the target network's logits for the next observation.
        next_q: `[..., A]`, the values that pick the next action.

    Examples:
        >>> logits, support = np.zeros((1, 1, 2)), np.array([0.0, 1.0])  # returns 0 or 1, equally
        >>> step = np.array([0]), np.ones(1), np.zeros(1)  # action 0 pays 1 and terminates
        >>> error = purerl.losses.categorical_q_learning_error
        >>> round(error(logits, *step, logits, np.zeros((1, 1)), support).item(), 3)  # log 2
        0.693
    """
    chex.assert_equal_shape([logits, next_logits])
    chex.assert_shape(next_q, logits.shape[:-1])
    chex.assert_shape([reward, discount], logits.shape[:-2])
    following = jax.nn.softmax(pick_vector(next_logits, jnp.argmax(next_q, axis=-1)))
    returns = reward[..., None] + discount[..., None] * support
    target = stop_gradient(categorical_projection(returns, following, support))
    return optax.kl_divergence(jax.nn.log_softmax(pick_vector(logits, action)), target)


def quantile_huber_error(quantiles: Array, levels: Array, targets: Array) -> Array:
    """Return the quantile Huber loss `[...]` (Dabney et al., 2018, equation 3).

    It is the mean over all pairs of an estimate and a target.

    Args:
        quantiles: `[..., N]`, the estimates.
        levels: The quantile level of each estimate, in (0, 1). It broadcasts to `[..., N]`.
        targets: `[..., M]`, samples of the return.

    Examples:
        >>> estimate, level, target = np.array([0.0]), np.array([0.25]), np.array([1.0])
        >>> float(purerl.losses.quantile_huber_error(estimate, level, target))  # 0.25 × 1² / 2
        0.125
    """
    chex.assert_equal_shape_prefix([quantiles, targets], quantiles.ndim - 1)
    levels = jnp.broadcast_to(levels, quantiles.shape)
    return _quantile_huber(quantiles, *stop_gradient((levels, targets))).mean(axis=-1)


def _huber_and_slope(quantiles: Array, levels: Array, targets: Array) -> tuple[Array, Array]:
    """Return each estimate's quantile Huber loss `[..., N]`, and its derivative by that estimate.

    Both are means over `targets [..., M]`, summed in a loop so that no array holds all pairs.
    """

    def add(sums: tuple[Array, Array], target: Array) -> tuple[tuple[Array, Array], None]:
        error = target[..., None] - quantiles
        clipped = jnp.clip(error, -1, 1)
        pull = jnp.where(error < 0, 1 - levels, levels) * clipped
        return (sums[0] + pull * (error - clipped / 2), sums[1] - pull), None

    zeros = jnp.zeros(quantiles.shape, jnp.result_type(quantiles, levels, targets))
    (loss, slope), _ = jax.lax.scan(add, (zeros, zeros), jnp.moveaxis(targets, -1, 0), unroll=8)
    return loss / targets.shape[-1], slope / targets.shape[-1]


@jax.custom_jvp
def _quantile_huber(quantiles: Array, levels: Array, targets: Array) -> Array:
    return _huber_and_slope(quantiles, levels, targets)[0]


@_quantile_huber.defjvp
def _quantile_huber_jvp(
    primals: tuple[Array, ...], tangents: tuple[Array, ...]
) -> tuple[Array, Array]:
    loss, slope = _huber_and_slope(*primals)
    return loss, slope * tangents[0]


def action_gap_penalty(q: Array, action: Array) -> Array:
    """Return `max(q[action] − max q, −1)`, shaped `[...]`, with no gradient.

    Adding α times this to the reward is advantage learning (Bellemare et al., 2016). It keeps the
    best action's value, and widens its lead over the others up to 1 / (1 − α) times, so that noise
    in the values changes the policy less. A value of −∞ in `q [..., A]` masks an action.

    Examples:
        >>> purerl.losses.action_gap_penalty(np.array([[2.0, 1.75]]), np.array([1])).tolist()
        [-0.25]
    """
    # With every action masked the difference is NaN, which `fmax` ignores.
    return stop_gradient(jnp.fmax(pick(q, action) - q.max(axis=-1), -1))


def munchausen_bonus(q: Array, action: Array, temperature: Array | float) -> Array:
    """Return `max(temperature * log π(action), −1)`, shaped `[...]` (Vieillard et al., 2020).

    π is the softmax of `q [..., A]` at that temperature. A value of −∞ masks an action.

    Examples:
        >>> round(float(purerl.losses.munchausen_bonus(np.zeros(2), np.array(0), 1.0)), 3)  # log ½
        -0.693
    """
    return jnp.maximum(temperature * pick(jax.nn.log_softmax(q / temperature), action), -1)


def soft_quantiles(quantiles: Array, q: Array, temperature: Array | float) -> Array:
    """Return the quantiles `[..., N]` of a state's soft value, `Σ π (z − temperature * log π)`.

    z is `quantiles [..., A, N]`, each action's return, and π is the softmax of the action values
    `q [..., A]` at that temperature.

    Examples:
        >>> quantiles = np.array([[0.0], [2.0]])
        >>> round(purerl.losses.soft_quantiles(quantiles, np.zeros(2), 1.0).item(), 3)  # 1 + log 2
        1.693
    """
    chex.assert_shape(q, quantiles.shape[:-1])
    log_p = jax.nn.log_softmax(q / temperature)[..., None]
    soft_returns = quantiles - temperature * jnp.where(log_p > -jnp.inf, log_p, 0)
    return jnp.sum(jnp.exp(log_p) * soft_returns, axis=-2)


def squared_loss(error: Array, weight: Array | None = None, valid: Array | None = None) -> Array:
    """Return the mean of `weight * error² / 2` over the `valid` rows. All arrays have one shape.

    Examples:
        >>> float(purerl.losses.squared_loss(np.array([1.0, 3.0])))
        2.5
    """
    return weighted_mean(0.5 * jnp.square(error), weight, valid)


def huber_loss(
    error: Array,
    weight: Array | None = None,
    valid: Array | None = None,
    delta: Array | float = 1.0,
) -> Array:
    """Return the weighted mean Huber loss over `valid` rows: `error² / 2` within ±`delta`.

    The loss is linear beyond, so its gradient is the error clipped to ±`delta`, as in Nature DQN.

    Examples:
        >>> float(purerl.losses.huber_loss(np.array([1.0, 3.0])))  # the mean of 0.5 and 2.5
        1.5
    """
    chex.assert_rank(delta, 0)
    return weighted_mean(optax.huber_loss(error, delta=delta), weight, valid)


def policy_gradient_loss(log_prob: Array, advantage: Array, valid: Array | None = None) -> Array:
    """Return the mean of `−log_prob * advantage` over the `valid` rows (Williams, 1992).

    Examples:
        >>> float(purerl.losses.policy_gradient_loss(np.array([-1.0, -2.0]), np.array([3.0, 1.0])))
        2.5
    """
    return weighted_mean(-log_prob, advantage, valid)


def clipped_surrogate_loss(
    log_prob: Array,
    old_log_prob: Array,
    advantage: Array,
    clip_range: Array | float,
    valid: Array | None = None,
) -> Array:
    """Return PPO's clipped objective, negated and averaged over the `valid` rows.

    It is `−min(r * A, clip(r, 1 ± clip_range) * A)` with `r = exp(log_prob − old_log_prob)`
    (Schulman et al., 2017, equation 7). All arrays have one shape.

    Examples:
        >>> new, old = np.log([0.8]), np.log([0.4])  # a ratio of 2, which is clipped to 1.25
        >>> float(purerl.losses.clipped_surrogate_loss(new, old, np.ones(1), clip_range=0.25))
        -1.25
    """
    chex.assert_equal_shape([log_prob, old_log_prob, advantage])
    chex.assert_rank(clip_range, 0)
    ratio, advantage = jnp.exp(log_prob - stop_gradient(old_log_prob)), stop_gradient(advantage)
    # The paper's minimum clips the ratio only on the side that would raise the objective.
    limit = jnp.where(advantage > 0, 1 + clip_range, 1 - clip_range)
    clipped = jnp.where(advantage > 0, ratio > limit, ratio < limit)
    return weighted_mean(-jnp.where(clipped, limit, ratio) * advantage, None, valid)


def value_loss(
    value: Array,
    target: Array,
    old_value: Array | None = None,
    clip_range: Array | float | None = None,
    valid: Array | None = None,
) -> Array:
    """Return the mean of `(value − target)²` over the `valid` rows. All arrays have one shape.

    With `clip_range`, each row takes the larger of that and the loss of the value clipped to within
    ±`clip_range` of `old_value`, so nothing is gained by moving further.

    Examples:
        >>> float(purerl.losses.value_loss(np.array([1.0, 3.0]), target=np.zeros(2)))
        5.0
    """
    chex.assert_equal_shape([value, target])
    target = stop_gradient(target)
    losses = jnp.square(value - target)
    if clip_range is not None:
        if old_value is None:
            raise ValueError("A clipped value loss needs old_value.")
        chex.assert_equal_shape([value, old_value])
        old_value = stop_gradient(old_value)
        clipped = jnp.clip(value, old_value - clip_range, old_value + clip_range)
        losses = jnp.maximum(losses, jnp.square(clipped - target))
    return weighted_mean(losses, None, valid)


def entropy_loss(entropy: Array, valid: Array | None = None) -> Array:
    """Return the mean of `−entropy` over the `valid` rows, which rewards a random policy.

    Examples:
        >>> float(purerl.losses.entropy_loss(np.array([0.5, 1.0])))
        -0.75
    """
    return weighted_mean(-entropy, None, valid)


def weighted_mean(losses: Array, weight: Array | None, valid: Array | None) -> Array:
    """Return the scalar mean of `weight * losses` over the `valid` rows. Shapes are all equal.

    Examples:
        >>> losses, weight = np.array([1.0, 4.0, 99.0]), np.array([1.0, 0.5, 1.0])
        >>> float(purerl.losses.weighted_mean(losses, weight, valid=np.array([True, True, False])))
        1.5
    """
    chex.assert_shape([array for array in (weight, valid) if array is not None], losses.shape)
    return masked_mean(losses if weight is None else stop_gradient(weight) * losses, valid)
