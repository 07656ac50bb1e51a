"""`import_sb3`: from a saved model of Stable-Baselines3 to an ordinary run."""

import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from purerl.agents import TrainState
from purerl.config.resolve import environment_config, merge, nest
from purerl.errors import InputError, return_text
from purerl.loops.evaluation import evaluate
from purerl.normalizers import LIMIT, Moments
from purerl.run import Run
from purerl.run.run import run_from_state
from purerl.sb3 import inputs, zoo
from purerl.sb3.model import (
    Model,
    Normalization,
    find_normalization,
    read_model,
    read_normalization,
    read_zoo_record,
)
from purerl.sb3.pickles import Pickled
from purerl.sb3.settings import Translation
from purerl.sb3.weights import Weights
from purerl.store import trees
from purerl.types import MAX_STEPS, Spec


def import_sb3(
    path: str | os.PathLike[str],
    /,
    env: Any,
    *,
    out: str | os.PathLike[str] | None = None,
    vecnormalize: str | os.PathLike[str] | Literal[False] | None = None,
    progress: bool = True,
    **overrides: Any,
) -> Run:
    """Make a run of a model that Stable-Baselines3 saved, evaluate it, and return it.

    The run acts as the model's `predict` does with `deterministic=True`. It needs no PyTorch, and
    runs no code from the files.

    Args:
        path: The `.zip` of a PPO, A2C, DQN, QR-DQN, SAC, TD3, DDPG or TQC.
        env: The environment, as for `Run`, but without `VecNormalize`.
        vecnormalize: The saved `VecNormalize`, or False for none; by default one beside the model.
        overrides: Config keys, such as `wrappers`.

    Raises:
        InputError: For anything that has no counterpart, which it names.

    Examples:
        >>> run = purerl.import_sb3("ppo_lander.zip", "LunarLander-v3")  # doctest: +SKIP
        >>> run.fit(steps=100_000)  # doctest: +SKIP
    """
    model = read_model(_with_suffix(Path(path).expanduser()))
    record = read_zoo_record(model.path)
    normalization, source = _normalization(model, vecnormalize, record)
    given = nest({"env": env, **overrides})
    pixels = any(map(inputs.is_image, inputs.parts_of(model).values()))
    own = {"num_envs": model.values["n_envs"], "uint8": "pixels" if pixels else "codes"}
    keys = merge(own, zoo.environment_keys(record, given), given)
    with environment_config(keys).make_env(num_envs=1) as made:
        spec, name = made.spec, made.name

    matched = inputs.match(model, spec, name)
    weights = Weights(model, spec, matched)
    settings = _translate(model, keys["num_envs"], weights, normalization, spec)
    agent = settings.build()
    state = _state(model, agent, spec, weights, normalization)
    if normalization.obs:
        state = state.replace_obs_moments(inputs.moments_of(normalization, matched, spec))
        state = state.with_params(state.params)

    known = not math.isnan(model.training_return)
    if known and vecnormalize is None and not (source or record or settings.on_policy):
        _refuse_if_worse(model, agent, state, keys)

    notes = [f"Imported from {model.path.name}{f', with {source.name}' if source else ''}."]
    if known:
        notes[0] += f" Its last training episodes averaged {return_text(model.training_return)}."
    notes += [f"If you train on: {note}" for note in settings.notes]
    return run_from_state(agent, state, out=out, progress=progress, notes=notes, **keys)


def _with_suffix(path: Path) -> Path:
    """Return `path`, or the `.zip` that Stable-Baselines3 makes when asked to save there."""
    zipped = path.with_name(f"{path.name}.zip")
    return zipped if zipped.is_file() and not path.is_file() else path


def _normalization(
    model: Model, given: Any, record: Mapping[str, Any]
) -> tuple[Normalization, Path | None]:
    """Return the model's normalisation and its file. Raise if it had one that cannot be found."""
    had_one = _had_normalization(model)
    if given is False or (given is None and had_one is False and not record.get("normalize")):
        return Normalization({}, None), None
    path = Path(given).expanduser() if given else find_normalization(model.path)
    if path is None and (had_one or record.get("normalize")):
        raise InputError(
            f"{model.path} was trained with VecNormalize, but there is no vecnormalize.pkl beside "
            "it. Name that file with --vecnormalize. If it scaled only rewards, "
            "vecnormalize=false does without it."
        )
    found = read_normalization(path) if path else Normalization({}, None)
    named_for_it = path and model.path.stem in (path.parent.name, *path.stem.split("_vec")[:1])
    if path and not (given or named_for_it or record.get("normalize") or _fits(model, found)):
        raise InputError(
            f"{path} lies beside {model.path.name}, but may be another model's. If it is this "
            "one's, name it with --vecnormalize. If the model had none, give vecnormalize=false."
        )
    return found, path


def _fits(model: Model, normalization: Normalization) -> bool:
    """Return whether the statistics turn the model's last raw observation into what it saw.

    It is true for an on-policy model, which does not keep that pair.
    """
    if model.algorithm in ("ppo", "a2c"):
        return True
    pair: list[Any] = [model.values.get(name) for name in ("_last_obs", "_last_original_obs")]
    if any(each is None for each in pair):
        return False
    pair = [dict(each) if isinstance(each, dict) else {None: each} for each in pair]
    seen, raw = pair
    for key, each in normalization.obs.items():
        if np.shape(raw.get(key))[1:] != each.mean.shape:
            return False
        raw[key] = np.clip((raw[key] - each.mean) / np.sqrt(each.var), -LIMIT, LIMIT)
    return all(np.allclose(raw[key], seen[key], atol=0.05) for key in seen)


def _had_normalization(model: Model) -> bool | None:
    """Return whether the last observations that it keeps show a `VecNormalize`; None if unclear."""
    seen, raw = (model.values.get(name) for name in ("_last_obs", "_last_original_obs"))
    if model.algorithm in ("ppo", "a2c"):  # which keep the original only under VecNormalize
        return raw is not None
    pairs = zip(*map(jax.tree.leaves, (seen, raw)), strict=False)
    return any(np.asarray(a).dtype != np.asarray(b).dtype for a, b in pairs) or None


def _translate(
    model: Model, num_envs: int, weights: Weights, normalization: Normalization, spec: Spec
) -> Translation:
    values = dict(model.values)
    if isinstance(frequency := values.get("train_freq"), Pickled):
        values["train_freq"] = frequency.arguments[0], frequency.arguments[1].arguments[-1].lower()
    if isinstance(noise := values.get("action_noise"), Pickled):
        noise = noise.state.get("_base_noise", noise)
        values |= {"noise_std": noise.state.get("_sigma", 0.1), "noise_type": type(noise).__name__}
    values["use_rms_prop"] = False  # by now, policy_kwargs names any optimiser but Adam
    settings = Translation(model.algorithm, values, num_envs)
    settings.set_layers(*weights.widths, weights.image_features)
    agent, options = settings.agent, settings.policy_kwargs
    agent["normalize_obs"] = bool(normalization.obs)
    if settings.on_policy:
        agent["normalize_rewards"] = normalization.returns is not None
        agent["squash_mean"] = bool(options.get("squash_output"))
    else:
        agent["random_warmup"] = False
    if settings.uses_sde and not settings.on_policy:
        agent["mean_limit"] = options.get("clip_mean", 2.0) or None
    if normalization.returns and not settings.on_policy:
        settings.notes.append("Rewards are not scaled here, and the values are converted to match.")
    if agent.get("hindsight") and spec.goals is None:
        agent["hindsight"] = False
        settings.notes.append("Hindsight is off, since this environment cannot compute rewards.")
    return settings


def _state(
    model: Model, agent: Any, spec: Spec, weights: Weights, normalization: Normalization
) -> TrainState:
    """Return a train state with the model's weights, counters and statistics of the returns."""
    agent.check(spec, 1)
    state: Any = agent.init(jax.random.key(0), spec)
    returns = normalization.returns
    unit: Any = math.sqrt(returns.var) if returns else 1.0  # of their values, in rewards
    tree: dict[str, Any]
    if hasattr(state, "return_moments"):
        if returns:
            state = state.replace(return_moments=Moments(*map(jnp.float32, returns)))
            unit /= max(unit, abs(returns.mean) / (LIMIT / 2))
        how = agent.shared_torso, agent.squash_mean, unit
        tree = {"params": weights.actor_critic(*how)}
    elif spec.discrete:
        tree = {"params": weights.q_network()}
        tree["params"]["actions"] = jax.tree.map(lambda x: unit * x, tree["params"]["actions"])
    else:
        tree = {"network": {"params": weights.actor_and_critics(unit)}}
        if "log_temperature" in state.params:
            log = model.weights.get("log_ent_coef", state.params["log_temperature"])
            tree["log_temperature"] = np.reshape(log, ()) + math.log(unit)
    arrays = {k: x for k, x in trees.by_name(state.params).items() if "moments" in k}
    state = state.with_params(trees.fill(state.params, arrays | trees.by_name(tree), model.path))
    steps = jnp.int32(min(model.values["num_timesteps"], MAX_STEPS // 4))
    clock = {"synced_at": steps, "seen_at": steps} if hasattr(state, "synced_at") else {}
    return state.replace(steps=steps, **clock)


def _refuse_if_worse(model: Model, agent: Any, state: TrainState, keys: Mapping[str, Any]) -> None:
    """Raise if a model that leaves no trace of `VecNormalize` scores far below its training."""
    with environment_config(keys).make_eval_env() as env:
        returns = evaluate(agent, state, env, jax.random.key(0), 10).returns
    mean, theirs = returns.mean(), model.training_return
    if mean < theirs - max(2 * returns.std(), abs(theirs) / 2):
        raise InputError(
            f"{model.path} scores {return_text(mean)} here, and {return_text(theirs)} in its "
            "training. If it had VecNormalize, name that file with --vecnormalize, and if it had "
            "wrappers, give those. With vecnormalize=false it is imported as it is."
        )
