import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import torch.nn.functional as F

from purerl import InputError, check, losses, returns
from purerl.doctor import functions
from purerl.doctor.arrays import to_numpy
from purerl.doctor.formulas import GAE, GAUSSIAN_LOG_PROB, N_STEP, PPO_LOSS, TD_LOSS, TD_TARGETS
from purerl.replay import Priorities, importance_weights

FORMULAS = [GAE, N_STEP, TD_TARGETS, PPO_LOSS, GAUSSIAN_LOG_PROB, TD_LOSS]


def first(diagnosis):
    return diagnosis.findings[0]


@pytest.mark.parametrize("formula", FORMULAS, ids=lambda formula: formula.id)
def test_each_formula_is_right_without_a_mistake_and_wrong_with_any(formula):
    random = np.random.default_rng(1)
    cases = [formula.draw(random, 7, set(formula.views)) for _ in range(30)]
    for convention in formula.conventions:
        for case in cases[:5]:
            right = formula.reference(case, **convention)
            assert functions.agree(formula.with_mistakes(case, (), **convention), right)
    convention = formula.conventions[0]
    for name in formula.mistakes:
        same = (
            functions.agree(
                formula.with_mistakes(c, [name], **convention),
                formula.with_mistakes(c, (), **convention),
            )
            for c in cases
        )
        assert not all(same), name


@pytest.mark.long
def test_the_projects_own_functions_pass_with_nothing_left_unchecked():
    def sample(priorities, old_alpha, alpha, beta, size):
        tree = Priorities.create(priorities, old_alpha).with_alpha(alpha)
        rows, probability = tree.sample(jax.random.key(0), size)
        return rows, importance_weights(probability, beta)

    diagnoses = [
        check.gae(jax.jit(returns.gae)),
        check.n_step_returns(jax.jit(returns.n_step_returns, static_argnames="n")),
        check.ppo_loss(losses.clipped_surrogate_loss, attached=["advantages", "old_log_probs"]),
        check.sampler(jax.jit(sample, static_argnames="size")),
    ]
    assert [diagnosis.skipped for diagnosis in diagnoses] == [[]] * 4


def looped_gae(rewards, values, dones, next_value, next_done, decay=None):
    """Here dones[t] says that row t starts an episode."""
    values, dones = np.append(values, next_value), np.append(dones, next_done)
    result = np.zeros(len(values))
    for t in reversed(range(len(rewards))):
        going = 1 - dones[t + 1]
        error = rewards[t] + 0.99 * going * values[t + 1] - values[t]
        result[t] = error + (decay or 0.99 * 0.95) * going * result[t + 1]
    return result[:-1], result[:-1] + values[:-1]


def test_done_flags_and_numbers_of_ones_own():
    assert "Time limits" in check.gae(looped_gae, gamma=0.99, lam=0.95).skipped[0]
    with pytest.raises(InputError, match="pass its own value as gamma="):
        check.gae(looped_gae)


def test_lists_and_other_names():
    def with_lists(next_value, rewards, masks, values, gamma, lam):
        values, carried, result = values + [next_value], 0, []  # noqa: RUF005
        for t in reversed(range(len(rewards))):
            future = gamma * masks[t] * (values[t + 1] + lam * carried)
            result.insert(0, carried := rewards[t] + future - values[t])
        return result

    def one_step(reward, value, next_value, done, gamma):
        return [reward + gamma * (1 - done) * next_value - value, value]

    assert check.gae(with_lists)
    assert check.gae(one_step, lam=0)
    assert check.gae(
        lambda rewards, values, episode_starts, last_values, dones: looped_gae(
            rewards, values, episode_starts, last_values, dones
        ),
        gamma=0.99,
        lam=0.95,
    )


def test_a_broadcast_is_named_whichever_way_it_goes():
    def targets(rewards, discounts, next_q):
        return rewards + discounts * next_q.max(1)[0].unsqueeze(1)

    assert "broadcasts to [B, B]" in first(check.td_targets(targets, raises=False)).message


def test_a_failure_is_an_assertion_with_the_smallest_input_and_both_answers():
    def targets(rewards, next_q, terminated, truncated, gamma):
        return rewards + gamma * ~(terminated | truncated) * next_q.max(axis=1)

    with pytest.raises(AssertionError, match="A time limit is treated as termination") as failure:
        check.td_targets(targets, gamma=0.5)
    assert first(failure.value.diagnosis).evidence == (
        "For rewards=[1], next_q=[[1, 1, 1]], terminated=[0], truncated=[1], gamma=0.5\n"
        "your function gives [1], and the right answer is [1.5]."
    )


def test_a_mistake_that_is_not_in_the_catalogue_is_not_given_a_name():
    found = check.td_loss(lambda q, targets: abs(q - targets) ** 3, raises=False)
    assert "none of the known mistakes" in first(found).cause


@pytest.mark.parametrize(
    "loss",
    [
        lambda q, targets: F.mse_loss(q, targets),
        lambda q, targets, weights: weights * F.smooth_l1_loss(q, targets, reduction="none"),
        lambda q, targets, weights: np.sum(weights * (q - targets) ** 2) / 2,
        lambda q, targets: F.mse_loss(q, targets).item(),
        lambda q, targets, weights: (weights * (q - targets) ** 2).sum() / weights.sum(),
        lambda q, targets: F.mse_loss(torch.tensor(q), torch.tensor(targets)),
    ],
)
@pytest.mark.filterwarnings("ignore:To copy construct")
def test_conventions_are_no_findings(loss):
    assert check.td_loss(loss)


def test_pytorch_code_is_not_judged_by_what_it_would_do_to_numpys_arrays():
    assert check.td_targets(
        lambda rewards, discounts, next_q: rewards + discounts * next_q.max(1)[0]
    )


@pytest.mark.parametrize(
    ("xp", "stop"), [(torch, torch.Tensor.detach), (jnp, jax.lax.stop_gradient)]
)
def test_gradients(xp, stop):
    def loss(ratio, advantages):
        return -xp.minimum(ratio * advantages, xp.clip(ratio, 0.8, 1.2) * advantages).mean()

    assert "attached=['advantages']" in check.ppo_loss(loss, clip_range=0.2).skipped[0]
    leak = check.ppo_loss(loss, clip_range=0.2, attached=["advantages"], raises=False)
    assert first(leak).id == "gradient-into-targets"
    cut = check.ppo_loss(
        lambda ratio, advantages: loss(stop(ratio), advantages), clip_range=0.2, raises=False
    )
    assert first(cut).message == "The value is right, but the gradient for ratio is zero."


@pytest.mark.parametrize(
    ("weigh", "words"),
    [
        (lambda p, chance, beta: chance**beta, "exponent +β"),
        (lambda p, chance, beta: p**-beta, "leave out α"),
        (lambda p, chance, beta: (1000 * chance) ** -beta, "scale"),
    ],
)
def test_a_samplers_weights(weigh, words):
    def sample(priorities, alpha, beta, size):
        chance = to_numpy(priorities) ** alpha / (to_numpy(priorities) ** alpha).sum()
        rows = np.random.default_rng(0).choice(len(chance), size, p=chance)
        return rows, weigh(priorities, chance, beta)[rows]

    assert words in first(check.sampler(sample, raises=False)).message


def test_a_function_that_cannot_be_called_is_bad_input_not_a_finding():
    with pytest.raises(InputError, match=r"'rewrds' is none.*Did you mean 'rewards'"):
        check.gae(lambda rewrds: 0)
    with pytest.raises(InputError, match=r"(?s)shapes q \[7\].*numpy: IndexError"):
        check.td_loss(lambda q, targets: q[:, 0])
