"""Checks that a training batch has the right observations, actions and transitions."""

import collections
from collections.abc import Mapping
from typing import Any

import numpy as np

from purerl.doctor.script.watchers import acting, graph, parameters, recording
from purerl.doctor.script.watchers.evidence import Place, evidence, judge, vote
from purerl.doctor.script.watchers.graph import Node
from purerl.doctor.script.watchers.recording import IMAGE_SIZE, Timestep

_MIN_PAIRS = 48

_pairs: dict[str, list[tuple[Any, Any, bool]]] = collections.defaultdict(list)
_shifted: dict[str, list[bool]] = collections.defaultdict(list)
_replay: dict[str, Any] = {"drawn": set(), "newest": 0, "in_order": []}
stored_actions: dict[str, float] = {}  # `gain`: the environment's action divided by the stored one


def check_discrete_actions(
    timesteps: graph.Timesteps,
    columns: Mapping[int, int],
    place: Place,
    kind: str,
    greedy: bool = False,
) -> None:
    """Vote on whether the discrete actions in a loss are the ones that the environment got.

    `columns` maps a batch row to its action in the loss, `kind` is "q" or "policy", and `greedy`
    says that those are the argmax. Rows are pooled over calls to 48. Any fixed mapping to the
    environment's actions is correct, and over 8% of exceptions are a fault.
    """
    pairs = _pairs[kind]
    for element, column in columns.items():
        if (
            (timestep := timesteps[element])
            and timestep.action is not None
            and timestep.action.size == 1
        ):
            pairs.append((int(column), timestep.action.item(), greedy))
            if timestep.previous:
                _shifted[kind].append(column == timestep.previous.action.item())
    if len(pairs) < _MIN_PAIRS:
        return
    counts = collections.Counter(pair[:2] for pair in _pairs.pop(kind))
    commonest: dict[int, int] = {}
    for (column, _), count in counts.items():
        commonest[column] = max(commonest.get(column, 0), count)
    wrong = 1 - sum(commonest.values()) / len(pairs)
    detail = (
        f"In {wrong:.0%} of {len(pairs)} rows or more, it is not the action that the environment "
        "got."
    )
    shifted = np.mean(_shifted.pop(kind, [0])) > 0.97
    if wrong > 0.08 and shifted:
        vote("action-of-step-before", True, place, "In every row, it is that of the step before.")
    elif kind == "q" and all(pair[2] for pair in pairs) and wrong > 0.1:
        vote("q-of-best-action", True, place, f"The prediction is the largest Q. {detail}")
    elif len({taken for _, taken in counts}) > 1:
        vote(f"{kind}-of-other-action", wrong > 0.08, place, detail)


def check_continuous_actions(
    timesteps: graph.Timesteps, actions: np.ndarray, place: Place, kind: str
) -> float | None:
    """Vote on whether the continuous `actions [N, D]` in a loss are the ones that were taken.

    Rows are pooled over calls for each `kind` of loss until there are 48. The first components'
    ranks have to correlate by 0.98, and whole numbers count as truncated. Return the slope of the
    taken actions on the loss's if that is linear, or else None.
    """
    pairs = _pairs[kind]
    for timestep, action in zip(timesteps, actions, strict=True):
        if timestep and timestep.action is not None and timestep.action.size == action.size:
            pairs.append((action[0], timestep.action.ravel()[0], False))
    if len(pairs) < _MIN_PAIRS:
        return None
    learnt, taken = np.array(_pairs.pop(kind), float).T[:2]
    free = (taken > taken.min()) & (taken < taken.max())  # not clipped
    if free.sum() < _MIN_PAIRS // 2 or len(set(taken)) < _MIN_PAIRS // 3:
        return None
    learnt, taken = learnt[free], taken[free]
    whole = (learnt == learnt.round()).all()
    detail = (
        f"The batch has {learnt[:3].round(3).tolist()} where the environment got "
        f"{taken[:3].round(3).tolist()}."
    )
    order = graph.correlation(learnt.argsort().argsort(), taken.argsort().argsort())
    if not vote("actions-truncated", whole, place, detail):
        vote(f"{kind}-of-other-action", order < 0.98, place, detail)
    return (
        float(np.polyfit(learnt, taken, 1)[0])
        if graph.correlation(learnt, taken) > 0.9999
        else None
    )


def _action_input(head: Node) -> Node | None:
    """Return the input of a critic's head that holds actions and not observations, or None."""
    timestep = next((ts for ts in graph.head_timesteps(head) if ts and ts.action is not None), None)
    if timestep is None:
        return None
    fits = (r for r in head.roots if r.value.numel() == head.count * timestep.action.size)
    return next((root for root in fits if root is not graph.observation_input(head)), None)


def actor_outputs(head: Node) -> list[Node]:
    """Return the layer outputs behind a critic that are D or 2D wide, for D continuous actions."""
    timestep = next((ts for ts in graph.head_timesteps(head) if ts and ts.action is not None), None)
    if timestep is None or not hasattr(timestep.history.action_space, "low"):
        return []
    inner = graph.ancestors(head.parents, lambda node: node.last_layers, 400)
    return [
        n
        for n in inner
        if n.layer is not None and n.width in (timestep.action.size, 2 * timestep.action.size)
    ]


def takes_actions(head: Node) -> bool:
    """Return whether a head is an action-value critic, whose inputs include actions."""
    return bool(_action_input(head) or actor_outputs(head))


def check_critic_actions(head: Node) -> None:
    """Register an action critic, vote on whether it gets the actions taken, and note the scale."""
    parameters.action_critics.add(id(head.layer))
    if root := _action_input(head):
        actions = graph.as_rows(root, head.count)
        assert actions is not None
        if gain := check_continuous_actions(
            graph.head_timesteps(head), actions, root.place or head.place, "critic"
        ):
            stored_actions["gain"] = gain
    detail = "The critic's prediction is for an action that the actor has just chosen."
    vote("critic-of-fresh-action", root is None, head.place, detail)


def check_replay(timesteps: graph.Timesteps, place: Place) -> None:
    """Vote on whether the replay buffer's batches are stale, in order, or lack episode ends."""
    known = [timestep for timestep in timesteps if timestep]
    if len(known) < max(8, len(timesteps) // 2):
        return
    drawn: set[Timestep] = _replay["drawn"]
    drawn.update(known)
    steps = evidence.counts["steps"]
    _replay["newest"] = max(_replay["newest"], *(timestep.number for timestep in known))
    if _replay.setdefault("began", steps) + 1_500 < steps:
        detail = (
            f"After {steps:,} steps, no batch has had a transition later than step "
            f"{_replay['newest']:,}."
        )
        suspect = _replay["newest"] < steps / 2 and steps - _replay["newest"] > 1_200
        judge("replay-stale", suspect, place, detail)
    oldest = min(timestep.number for timestep in known)
    if steps > 10 * len(timesteps) + 200:
        detail = f"At step {steps:,}, all {len(timesteps)} rows were from step {oldest:,} or later."
        updates = evidence.counts["updates"] * len(timesteps) / steps
        vote("replay-in-order", steps - oldest <= 2 * len(timesteps) and updates > 4, place, detail)
    if len(drawn) > _replay.get("judged", 0) + 100:
        _replay["judged"] = len(drawn)
        _check_episode_ends(drawn, place)


def _check_episode_ends(drawn: set[Timestep], place: Place) -> None:
    """Judge whether terminations are never drawn, though steps 5 to 9 before them often are."""
    left = collections.Counter[int]()
    for timestep in drawn:
        ahead = timestep.ahead(12)
        if ahead[-1].is_final and len(ahead) > 1 and ahead[-2].terminated:
            left[len(ahead) - 2] += 1
    usual = np.mean([left[steps] for steps in range(5, 10)])
    if usual >= 12 and recording.episode_ends["terminated"]:
        missing = next(steps for steps in range(13) if left[steps] or steps == 12)
        detail = (
            f"Of {len(drawn):,} transitions drawn, none was among an episode's last {missing}; "
            f"{usual * missing:.0f} would be usual."
        )
        judge("ends-dropped", missing > 0, place, detail)


def check_inputs(head: Node) -> None:
    """Vote on whether a training batch is scaled and preprocessed as it is for acting.

    It also votes on pixels that are unscaled or scaled twice, and on duplicated rows.
    """
    root = head.roots[0]
    if (batch := graph.as_rows(root, head.count)) is None:
        return
    largest, place = float(np.abs(batch).max()), root.place or head.place
    if batch.shape[1] > IMAGE_SIZE:
        evidence.kinds.update(["images"] if batch.shape[1] > 4_000 else [])
        detail = f"The first layer is given values up to {largest:g}."
        vote("pixels-unscaled", largest > 100, place, detail)
        if largest > 0:
            vote("pixels-scaled-twice", largest < 0.005, place, f"No input passes {largest:.2g}.")
    if len(batch) >= 16 and batch.shape[1] > 1 and evidence.counts["steps"] > 300:
        distinct = set(keys := graph.row_keys(root, head.count)[:64])
        count = sum(len(recording.timesteps_with_key(key)) for key in distinct)  # true duplicates
        detail = f"{len(keys)} rows of a batch hold only {len(distinct)} different observations."
        vote("rows-alike", len(distinct) < len(keys) / 2 and count < len(keys), place, detail)
    if (
        batch.shape[1] != acting.stats.size
        or acting.stats.raw + acting.stats.prepared < 20
        or len(batch) < 8
    ):
        return
    timesteps = graph.input_timesteps(root, head.count)
    known = [timestep for timestep in timesteps if timestep]
    if batch.shape[1] > IMAGE_SIZE:
        ratio = largest / max(acting.stats.largest, 1e-30)
        detail = (
            f"Inputs reach {acting.stats.largest:.3g} in acting, and {largest:.3g} in training."
        )
        vote("inputs-differ", not 1 / 30 < ratio < 30, place, detail)
    elif known and not acting.stats.raw:
        raw = np.mean(
            [
                key == ts.key
                for key, ts in zip(graph.row_keys(root, head.count), timesteps, strict=True)
                if ts
            ]
        )
        detail = "Training uses raw observations, and acting uses preprocessed ones."
        vote("inputs-differ", raw > 0.9, place, detail)
    elif not acting.stats.prepared and not any(
        map(recording.timesteps_with_key, graph.row_keys(root, head.count))
    ):
        real = np.array(
            [obs for obs in recording.some_observations(10**6) if obs.size == batch.shape[1]]
        )
        distance = np.median(
            [np.abs((real - row) / (real.std(0) + 1e-9)).max(1).min() for row in batch[:16]]
        )
        whole = (batch == batch.round()).all() and not (real == real.round()).all()
        detail = (
            f"A row of the batch is {batch[0, :4].round(3).tolist()}, and no observation was near "
            "that."
        )
        vote("inputs-truncated" if whole else "inputs-differ", distance > 0.2, place, detail)
    else:
        vote("inputs-differ", False, None, "")
