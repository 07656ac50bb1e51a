"""Checks value losses: which value is predicted for each transition, and what its target is."""

import collections
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from purerl.doctor.script.watchers import (
    acting,
    batches,
    graph,
    parameters,
    policy_losses,
    recording,
    returns,
)
from purerl.doctor.script.watchers.evidence import Place, evidence, vote
from purerl.doctor.script.watchers.graph import (
    RESHAPES,
    Linear,
    Node,
    ancestors,
    fresh_leaf,
    is_linear,
    is_square,
    linearize,
    recompute,
    source,
    weighted_gradients,
)
from purerl.doctor.script.watchers.recording import Timestep

_LOSSES = {"mse_loss", "smooth_l1_loss", "huber_loss", "l1_loss"}
_BOUNDED = {"softmax", "log_softmax", "sigmoid", "tanh", "relu", "softplus"}
_MAX_REGRESSIONS = 300
_MAX_SPAN = 12  # steps that one target may span
_MIN_ROWS = 64
_spans = collections.Counter[int]()


class _TargetRow(NamedTuple):
    """One row of a bootstrapped target, with the discount and reward that the script used.

    Attributes:
        shown: The timestep whose value the target bootstraps from, if known.
        span: The number of steps to that timestep, if known.
    """

    timestep: Timestep
    discount: float
    reward: float
    shown: Timestep | None
    span: int | None
    batch: int


class Regression(NamedTuple):
    node: Node
    prediction: Node
    target: Node


def check_value_losses(
    nodes: list[Node], loss: torch.Tensor
) -> tuple[set[Node], dict[Timestep, float]]:
    """Vote on the predictions, targets and sign of each regression in the graph `nodes` of `loss`.

    Return the regressed heads, and each timestep's state-value target. It also registers the
    critics, and passes those targets on to the check of returns.
    """
    found = list(_find_regressions(nodes))[:_MAX_REGRESSIONS]
    regressed, targets = set[Node](), dict[Timestep, float]()
    by_layer: dict[int, dict[Timestep, float]] = collections.defaultdict(dict)
    for regression, slope in zip(
        found, graph.loss_gradients(loss, [r.node for r in found]), strict=True
    ):
        if slope is None or not (predicted := linearize(regression.prediction, 20_000)):
            continue
        if (
            _check_output_activation(regression, predicted)
            or not predicted.terms
            or predicted.others
        ):
            continue
        heads = [term.head for term in predicted.terms]
        regressed.update(heads)
        parameters.note_critic(regression.prediction)
        batches.check_inputs(heads[0])
        if parameters.minimizes_loss():
            detail = "The loss falls as this error grows."
            vote("value-loss-maximized", slope.sum() < 0, regression.node.place, detail)
        if pairs := _check_regression(regression, predicted):
            by_layer[id(heads[0].layer)].update(pairs)
            targets |= pairs
            place = regression.target.place or regression.node.place
    for layer, pairs in by_layer.items():
        returns.collect_value_targets(layer, pairs, place)
    return regressed, targets


def _find_regressions(nodes: list[Node]) -> Iterator[Regression]:
    """Yield each squared, absolute or Huber error of an unclipped prediction, with its target."""
    seen = set()
    for node in nodes:
        if node.internal or not node.last_layers:
            continue
        pair = node if node.op in _LOSSES else None
        if node.op == "abs" or (is_square(node) and not policy_losses.gaussian_actions(node)):
            pair = source(node.parents[0], RESHAPES | {"neg"})
            pair = pair if pair.op in ("sub", "subtract") else None
        if pair is None or len(pair.parents) != 2 or pair in seen:
            continue
        seen.add(pair)
        # Where both sides have a gradient, the target is the one with more arithmetic in it.
        prediction, target = sorted(
            pair.parents, key=lambda n: (not n.value.requires_grad, _count_arithmetic(n))
        )
        clipped = any(
            n.op in ("clamp", "clip") for n in ancestors([prediction], graph.is_not_layer, 8)
        )
        if prediction.value.requires_grad and prediction.last_layers and not clipped:
            yield Regression(node, prediction, target)


def _count_arithmetic(node: Node) -> int:
    near = ancestors([node], graph.is_not_layer, 200)
    return sum(each.op in ("add", "radd", "mul", "rmul", "setitem") for each in near)


def _check_output_activation(regression: Regression, predicted: Linear) -> bool:
    """Return whether an activation bounds the prediction, and vote if targets lie beyond it.

    `predicted` is the prediction as a linear function of the heads. A softmax, or a ReLU that gives
    only 0, is always a fault. A continuous actor's output gives True with no vote.
    """
    squashed = [
        node
        for node in predicted.others
        if node.op in _BOUNDED and source(node.parents[0]).layer is not None
    ]
    if not squashed or predicted.terms or not any(graph.head_timesteps(squashed[0].last_layers[0])):
        if predicted.terms:
            vote("value-squashed", False, None, "")
        return False
    op, target = squashed[0].op, regression.target.array
    if squashed[0].width > 1 and op not in ("softmax", "log_softmax") and not acting.is_discrete():
        return True  # an actor, which may be regressed on actions
    low, high = {"tanh": (-1, 1), "relu": (0, np.inf), "softplus": (0, np.inf)}.get(op, (0, 1))
    dead = op == "relu" and (predicted.values == 0).all()
    outside = op == "log_softmax" or target.min() < low - 1e-3 or target.max() > high + 1e-3
    detail = (
        f"The prediction passes through {op}, and its targets run from {target.min():.3g} to "
        f"{target.max():.3g}."
    )
    evidence.kinds.update(["q"] if squashed[0].width > 1 else [])
    vote("value-squashed", outside or dead or op == "softmax", squashed[0].place, detail)
    return True


def _check_regression(regression: Regression, predicted: Linear) -> dict[Timestep, float]:
    """Vote on a value regression's rows, actions, detached target, TD target and replay batches.

    `predicted` is the prediction as a linear function of the heads. Return each timestep's target
    for a state value, and {} for action values or a regression that cannot be read by row.
    """
    wide = max(predicted.terms, key=lambda term: term.head.width)
    count, place = len(predicted.values), regression.node.place
    if regression.target.value.numel() != count:
        return {}
    if not predicted.separable:
        _check_whole_rows(regression, predicted, wide.head)
        return {}
    timesteps: graph.Timesteps = [None] * count
    for term in predicted.terms:
        shown = graph.head_timesteps(term.head)
        for row, element in zip(term.rows, term.elements, strict=True):
            timesteps[element] = timesteps[element] or shown[row]
    if wide.head.count >= 8 and count == wide.head.count and len(predicted.terms) == 1:
        detail = f"Of {count} rows, only {len(wide.rows)} are in the prediction."
        vote("rows-mixed", len(wide.rows) < count / 2, regression.prediction.place, detail)
    for timestep in filter(None, timesteps):
        timestep.history.trained = True
    of_actions = wide.head.width > 1 or batches.takes_actions(wide.head)
    if wide.head.width > 1:
        evidence.kinds.add("q")
        columns = dict(zip(wide.elements, wide.slopes.argmax(-1), strict=True))
        best = wide.head.array.reshape(wide.head.count, -1).argmax(-1)[wide.rows]
        greedy = bool((best == wide.slopes.argmax(-1)).all())
        batches.check_discrete_actions(timesteps, columns, regression.prediction.place, "q", greedy)
    elif of_actions:
        batches.check_critic_actions(wide.head)
    scale, target = predicted.scale, linearize(regression.target, 400)
    _check_target_detached(regression, predicted)
    if target and not target.terms and wide.head.width > 1:
        index = [n for n in target.path if n.last_layers and n.op in ("max", "argmax")]
        index = [node for node in index if not node.value.is_floating_point()]
        detail = "The target is computed from an action's index, and from no Q-value."
        vote("index-for-value", index, index[0].place if index else None, detail)
    if target and target.terms and not (scale == 0).any():
        known = any(term.head.count == count for term in target.terms)
        if count >= 8 and known and np.ptp(scale) > 1e-3:
            same = np.ptp((target.scale / scale)[target.scale != 0]) < 1e-3
            detail = (
                f"The predictions are multiplied by {scale.min():.2f} to {scale.max():.2f}, and "
                "their targets are not."
            )
            if vote("weights-inside-loss", not same, regression.prediction.place, detail):
                return {}
        one_step = _check_td_target(
            timesteps, scale, target, regression.target.place or place, wide.head
        )
        if one_step and of_actions:
            batches.check_replay(timesteps, place)
    pairs = zip(timesteps, regression.target.array.ravel(), strict=True)
    return {} if of_actions else {timestep: float(value) for timestep, value in pairs if timestep}


def _check_whole_rows(regression: Regression, predicted: Linear, head: Node) -> None:
    """Check a regression that has all actions' values in it, or that mixes the batch's rows."""
    count, place = len(predicted.values), regression.prediction.place
    if count == head.count and count >= 8:
        mixing = [
            n
            for n in predicted.path
            if n.op in ("mean", "sum", "max") and n.count < count and n.value.numel() < count
        ]
        detail = f"{mixing and mixing[0].op} reduces over the {count} rows of the batch."
        vote("rows-mixed", mixing, mixing[0].place if mixing else place, detail)
    elif (
        count == head.value.numel()
        and head.width > 1
        and regression.target.value.shape == regression.prediction.value.shape
    ):
        evidence.kinds.add("q")
        moved = np.abs(regression.target.array - regression.prediction.array).reshape(
            head.count, -1
        )
        timesteps = graph.head_timesteps(head)
        for timestep in filter(None, timesteps):
            timestep.history.trained = True
        if ((moved > 1e-5).sum(-1) <= 1).all():  # the target differs in one action only
            batches.check_discrete_actions(timesteps, dict(enumerate(moved.argmax(-1))), place, "q")


def _check_target_detached(regression: Regression, predicted: Linear) -> None:
    """Vote on whether a gradient flows through the target into the network being trained."""
    reached = ancestors(
        [regression.target], lambda n: n.value.requires_grad and is_linear(n), 2_000
    )
    trained = {id(term.head.layer) for term in predicted.terms}
    found = [
        n
        for n in reached
        if n.layer is not None and n.value.requires_grad and id(n.layer) in trained
    ]
    detail = "The target has a gradient, which reaches the network that is regressed on it."
    vote("target-not-detached", found, regression.target.place or regression.node.place, detail)


_pending_rows: list[_TargetRow] = []


def _check_td_target(
    timesteps: graph.Timesteps, scale: np.ndarray, target: Linear, place: Place, head: Node
) -> bool:
    """Vote on the next state, discount and reward of a one-step or n-step TD target.

    Return whether the target is of that kind. `scale [N]` multiplies the predictions. Rows are
    pooled over calls until there are 64. It also registers target networks, and votes on mixed
    rows.
    """
    count = len(timesteps)
    if not target.separable:
        if count >= 8 and not graph.are_consecutive(timesteps):
            mixing = [
                n
                for n in target.path
                if n.last_layers and n.layer is None and n.value.numel() < count
            ]
            detail = (
                f"One next state's value enters the targets of other rows, in a batch of {count}."
            )
            vote("rows-mixed", True, mixing[0].place if mixing else place, detail)
        return False
    shown: list[set[Timestep | None]] = [set() for _ in timesteps]
    for term in target.terms:
        its = graph.head_timesteps(term.head)
        for row, element in zip(term.rows, term.elements, strict=True):
            shown[element].add(its[row])
    if any(len(each) > 1 for each in shown):
        return False  # such as a λ-return
    is_state_value = head.width == 1 and not batches.takes_actions(head)
    if is_state_value and any(
        batches.takes_actions(t.head) or t.head.width > 1 for t in target.terms
    ):
        return False  # V is fitted to Q, as in the first SAC
    if (
        head.width == 1
        and any(term.head is head for term in target.terms)
        and graph.are_consecutive(timesteps)
    ):
        return False  # an advantage plus the value itself
    vote("rows-mixed", False, None, "")
    for term in target.terms:
        parameters.note_bootstrap(term.head, head, place)
        for actor in batches.actor_outputs(term.head)[-1:]:
            parameters.note_target_actor(actor, place)
    _check_next_value(target, place)
    used, discounts = _rewards_in_target(target, place) / scale, target.scale / scale
    batch = evidence.counts["backwards"]
    for timestep, discount, reward, later in zip(timesteps, discounts, used, shown, strict=True):
        if timestep and timestep.is_final and not timestep.next:
            detail = (
                "A row's state is an episode's final observation, and its next state is the first "
                "of the next episode."
            )
            vote("reset-step-stored", timestep.following in later, place, detail)
        elif timestep and timestep.next:
            state, ahead = next(iter(later), None), timestep.ahead(_MAX_SPAN)
            span = ahead.index(state) if state in ahead else None
            _pending_rows.append(_TargetRow(timestep, discount, reward, state, span, batch))
            _spans[span or 0] += 1
    if len(_pending_rows) >= _MIN_ROWS:
        found, _pending_rows[:] = list(_pending_rows), []
        if _check_next_states(found, place):
            _check_discounts(found, place)
            _check_rewards(found, _usual_span(), place)
    return True


def _check_next_value(target: Linear, place: Place) -> None:
    """Vote on a target's mean or min Q in place of max, larger twin, or actor on another state."""
    for term in target.terms:
        outputs = term.head.array.reshape(term.head.count, -1)[term.rows]
        if term.head.width > 1 and len(term.rows) >= 8 and not target.others:
            lowest = (term.slopes.argmax(-1) == outputs.argmin(-1)).all()
            taken = [n for n in target.path if n.op in ("min", "amin") and len(n.parents) == 1]
            even = np.ptp(term.slopes, axis=-1).max() < 1e-9
            detail = (
                "Every target has the " + ("mean or sum of the" if even else "lowest") + " next Q."
            )
            vote("target-not-max", even or (lowest and taken), place, detail)
        elif term.head.width == 1 and batches.actor_outputs(term.head):
            roots = [r for r in term.head.roots if any(graph.input_timesteps(r, term.head.count))]
            states = [graph.input_timesteps(root, term.head.count) for root in roots]
            differ = any(each != states[0] for each in states)
            detail = "The critic and the actor within a target are given different states."
            vote("next-action-of-other-state", differ, place, detail)
    twins = [
        n
        for n in target.path
        if n.op in ("max", "maximum", "min", "minimum") and len(n.parents) == 2
    ]
    for node in (node for node in twins if all(parent.last_layers for parent in node.parents)):
        detail = "The target takes the larger of two critics."
        vote("larger-twin", node.op.startswith("max"), node.place, detail)


def _rewards_in_target(target: Linear, place: Place) -> np.ndarray:
    """Return the targets without next values and entropy bonus, and vote on the bonus's sign."""
    others = [node for node in target.others if node.value.is_floating_point()]
    if not others:
        return target.rest
    inputs = {node: fresh_leaf(node) for node in others}
    slopes = weighted_gradients(
        recompute(target.path[-1], inputs, target.path), [*inputs.values()], 1.0
    )
    for node, slope in zip(others, slopes, strict=True):
        if node.role == "log_prob" and slope.any() and parameters.action_critics:
            detail = f"A target rises by {slope.max():.3g} for each unit of log π."
            vote("entropy-sign-in-target", slope.sum() > 0, place, detail)
    zeros = {node: 0 * node.value.detach() for node in (*others, *graph.heads(target.path))}
    return recompute(target.path[-1], zeros, target.path).detach().cpu().double().numpy().ravel()


def _check_next_states(found: list[_TargetRow], place: Place) -> bool:
    """Vote on whether targets bootstrap from the states that followed.

    The faults are the same state, the one before, or another row's. Return False if over 40% of the
    rows share one, and else True, also with under 12 to judge.
    """
    known = [row for row in found if row.shown and not row.timestep.ends]
    if len(known) < 12:
        return True
    shares = {
        "bootstraps-from-same-state": np.mean([row.shown is row.timestep for row in known]),
        "states-swapped": np.mean([row.shown is row.timestep.previous for row in known]),
        "next-state-of-other-row": np.mean([row.span is None for row in known]),
    }
    for fault, share in shares.items():
        detail = f"That holds for {share:.0%} of {len(known)} rows."
        if vote(fault, share > 0.4, place, detail):
            return False
    return True


def _usual_span() -> int:
    return max((span for span in _spans if span), key=_spans.__getitem__, default=1)


def _check_discounts(found: list[_TargetRow], place: Place) -> None:
    """Vote on the discounts that the TD rows `found` used, and record `measured_gamma`.

    They should be 0 to 1, and 0 at terminations but not at ordinary steps or time limits, and never
    reach into the next episode. Under 12 ordinary rows are not judged.
    """
    span = _usual_span()
    ordinary = [row for row in found if not any(ts.ends for ts in row.timestep.ahead(span - 1))]
    inner = np.array([row.discount for row in ordinary])
    ended = [row for row in found if row.timestep.terminated]
    if len(inner) < 12:
        return
    gamma, dropped = float(np.median(inner)), float(np.mean(inner == 0))
    kept = [row for row in ended if row.discount != 0]
    if ended:
        detail = (
            f"The discount is 0 in {dropped:.0%} of ordinary rows, and "
            f"{kept and round(kept[0].discount, 4)} at a termination."
        )
        if vote("mask-inverted", dropped > 0.9 and kept, place, detail):
            return
    detail = f"The discount is 0 in {dropped:.0%} of ordinary rows."
    if vote("no-bootstrap", dropped > 0.9, place, detail):
        return
    detail = f"The next value is multiplied by {gamma:.4g}."
    vote("discount-out-of-range", not 0 <= gamma <= 1.0001, place, detail)
    evidence.settings["measured_gamma"] = abs(gamma) ** (1 / span), place
    if ended:
        detail = (
            "At a termination, the next state's value is multiplied by "
            f"{kept and round(kept[0].discount, 4)}."
        )
        before = [row for row in ordinary if row.discount == 0]
        if before and span == 1:
            detail += f" In {len(before)} rows that do not end an episode, it is 0."
            vote("mask-of-other-row", len(kept) > len(ended) / 2, place, detail)
        else:
            vote("bootstraps-at-termination", len(kept) > len(ended) / 2, place, detail)
    for row in found:
        if row.timestep.truncated and not recording.episode_ends["terminated"]:
            detail = (
                f"Episodes here end only by the time limit, and at step {row.timestep.t + 1} the "
                "discount is 0."
            )
            vote("time-limit-as-termination", row.discount == 0, place, detail)
        if row.timestep.ends and row.discount and row.shown:
            crosses = row.timestep.next is not None and row.shown is row.timestep.next.following
            detail = (
                "At an episode's end, the target has the value of the next episode's first state."
            )
            vote("bootstraps-from-next-episode", crosses, place, detail)


def _check_rewards(found: list[_TargetRow], span: int, place: Place) -> None:
    """Compare the rewards in the TD rows `found` with the environment's, and vote on mix-ups.

    Those are a negated, cumulative, truncated, missing or other row's reward. Any other change is
    taken for shaping. If the targets `span` several steps, only the n-step discount is checked.
    """
    used = np.array([row.reward for row in found])
    tolerance = 1e-3 + 1e-4 * np.abs(used)
    true = np.array([row.timestep.reward for row in found])
    example = int(np.abs(used - true).argmax())
    detail = (
        f"A target has the reward {used[example]:.4g} where the environment gave "
        f"{true[example]:.4g}."
    )
    if span > 1:
        return _check_n_step_discount(found, span, place)

    def holds(values: Any) -> bool:
        return bool(np.mean(np.abs(used - np.array(values, float)) < tolerance) > 0.9)

    before = [r.timestep.previous.reward if r.timestep.previous else r.reward for r in found]
    after = [
        r.timestep.next.reward if r.timestep.next and not r.timestep.ends else r.reward
        for r in found
    ]
    by_batch = collections.defaultdict(list)
    for row in found:
        by_batch[row.batch].append(row.reward)
    alike = all(len(each) >= 8 and np.ptp(each) < 2e-3 for each in by_batch.values())
    varied = np.mean(true != np.median(true)) > 0.3
    right = holds(true) or graph.correlation(used, true) > 0.999
    mistakes = {
        "reward-sign": true.any()
        and (holds(-true) or graph.correlation(used, true) < -0.99)
        and np.mean(true != 0) > 0.3,
        "reward-is-running-total": holds([_return_so_far(row.timestep) for row in found])
        or holds([_return_so_far(row.timestep) - row.timestep.reward for row in found]),
        "rewards-truncated": holds(np.trunc(true)) and varied,
        "reward-missing": holds(0 * true) and np.mean(true != 0) > 0.3,
        "reward-of-other-row": varied
        and (holds(before) or holds(after) or (alike and abs(used[0]) != 1)),
    }
    if varied and not right and np.ptp(used) > 0 and len(set(true)) > 20:
        real = np.array(sorted(recording.all_rewards))
        nearest = np.abs(
            real[np.searchsorted(real, used).clip(1, len(real) - 1)[:, None] - [0, 1]]
            - used[:, None]
        ).min(1)
        mistakes["reward-of-other-row"] |= (
            np.median(nearest) < 2e-5
            and abs(graph.correlation(used, true)) < 0.5
            and len(set(used.round(3))) > 20
        )
    mistake = (
        None if right else next((name for name, holds_too in mistakes.items() if holds_too), None)
    )
    for name in mistakes if right or mistake else ():
        vote(name, name == mistake, place, detail)


def _return_so_far(timestep: Timestep | None) -> float:
    total = 0.0
    while timestep:
        total, timestep = total + timestep.reward, timestep.previous
    return total


def _check_n_step_discount(found: list[_TargetRow], span: int, place: Place) -> None:
    """Vote on whether `span`-step targets discount the bootstrap by γ, not γⁿ, given 12 rows."""
    whole = [row for row in found if row.span == span and row.discount]
    if len(whole) < 12:
        return
    rewards = np.array([[ts.reward for ts in row.timestep.ahead(span - 1)] for row in whole])
    used, discount = np.array([row.reward for row in whole]), whole[0].discount

    def fits(gamma: float) -> bool:
        return bool(np.allclose(used, rewards @ gamma ** np.arange(span), 2e-4, 1e-4))

    if rewards.any() and (fits(discount) or fits(discount ** (1 / span))):
        detail = (
            f"The target sums {span} rewards with γ = {discount:.4g}, and then discounts by γ, not "
            f"γ^{span}."
        )
        vote("reward-of-other-row", False, None, "")
        vote("n-step-discount", not fits(discount ** (1 / span)), place, detail)
