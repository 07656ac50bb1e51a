"""Reads a saved model of Stable-Baselines3, and the files that lie beside it, as plain data."""

import base64
import contextlib
import json
import math
import pickle
import re
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from purerl.config import yaml_io
from purerl.errors import InputError
from purerl.sb3 import pickles
from purerl.sb3.pickles import Pickled, name_of
from purerl.store.archives import is_sb3_model
from purerl.store.files import DamagedError
from purerl.system.text import read_text

_POLICIES = {
    "stable_baselines3.common.policies": "ppo",
    "stable_baselines3.dqn.policies": "dqn",
    "stable_baselines3.sac.policies": "sac",
    "stable_baselines3.td3.policies": "td3",
    "sb3_contrib.qrdqn.policies": "qrdqn",
    "sb3_contrib.tqc.policies": "tqc",
}
# A setting that shows an algorithm which shares its policy with one that can be imported.
_OTHERS = {"cg_damping": "TRPO", "model_class": "the class HER of Stable-Baselines3 1.0"}
_SCHEDULES = ("learning_rate", "clip_range", "clip_range_vf")
_OBJECTS = (
    *("policy_class", "policy_kwargs", "observation_space", "action_space", "action_noise"),
    *("train_freq", "target_entropy", "replay_buffer_class", "replay_buffer_kwargs"),
    *("ep_info_buffer", "_last_obs", "_last_original_obs"),
)


class Model(NamedTuple):
    """A saved model.

    Attributes:
        values: Its attributes by name. A class is its name, and a schedule is written as in RL Zoo.
        weights: Its policy's tensors by name, and any `log_ent_coef`.
        training_return: The mean return of its last training episodes, or NaN.
    """

    path: Path
    algorithm: str
    values: dict[str, Any]
    weights: dict[str, np.ndarray]
    observation_space: Any
    action_space: Any
    training_return: float


class Statistics(NamedTuple):
    """The mean, variance and count that `VecNormalize` keeps."""

    mean: np.ndarray
    var: np.ndarray
    rows: float


class Normalization(NamedTuple):
    """What a `VecNormalize` standardises: observations by key (None for a `Box`), and returns."""

    obs: dict[str | None, Statistics]
    returns: Statistics | None


def read_model(path: Path) -> Model:
    """Read a model's `.zip`. An algorithm or a policy with no counterpart is refused by name."""
    if not path.is_file():
        raise InputError(f"There is no file {path}.")
    if not is_sb3_model(path):
        raise InputError(f"{path} is no model of Stable-Baselines3: a .zip with a policy.pth.")
    with _errors_as_damaged(path), zipfile.ZipFile(path) as archive:
        data = json.loads(archive.read("data"))
        algorithm = _algorithm(data, path)
        values = {name: _value(name, value) for name, value in data.items()}
        weights = pickles.load_tensors(archive.read("policy.pth"))
        for name in {"pytorch_variables.pth", "tensors.pth"} & set(archive.namelist()):
            weights |= pickles.load_tensors(archive.read(name))
        observation, action = (_space(values[f"{k}_space"]) for k in ("observation", "action"))
        return Model(path, algorithm, values, weights, observation, action, _mean_return(values))


def _algorithm(data: Mapping[str, Any], path: Path) -> str:
    module = data["policy_class"].get("__module__")
    if module not in _POLICIES:
        raise InputError(
            f"{path} has a policy from {module}, which has no counterpart here. Those of PPO, A2C, "
            "DQN, QR-DQN, SAC, TD3, DDPG and TQC have one."
        )
    for key in _OTHERS.keys() & data.keys():
        raise InputError(f"{path} was trained with {_OTHERS[key]}, which has no counterpart here.")
    return "a2c" if _POLICIES[module] == "ppo" and "clip_range" not in data else _POLICIES[module]


def _value(name: str, value: Any) -> Any:
    """Return an attribute as plain data, or None for a pickle that the import does not need."""
    if not (isinstance(value, Mapping) and ":serialized:" in value):
        return value
    data = base64.b64decode(value[":serialized:"])
    if re.match(r"<class 'numpy\.(u?int|float|bool)", value[":type:"]):  # which JSON cannot hold
        return pickles.loads(data)
    if name in _SCHEDULES:
        return _schedule(data)
    if name not in _OBJECTS:
        return None
    if name != "policy_kwargs":
        found = pickles.loads(data)
        return name_of(found) if isinstance(found, type) else found
    # A class of the user's is pickled whole, and only the readable copy beside it has its name.
    shown = {k: re.fullmatch(r"<class '(.*)'>", str(text)) for k, text in value.items()}
    return {k: m[1] if (m := shown.get(k)) else x for k, x in pickles.loads(data).items()}


def _schedule(data: bytes) -> float | str:
    """Return a constant, `lin_START` for RL Zoo's linear schedule, or else `"function"`."""
    names, numbers = pickles.constants(data)
    text = " ".join(names)
    if len(numbers) == 1 and re.search("linear_schedule|SimpleLinearSchedule", text):
        return f"lin_{numbers[0]}"
    is_constant = len(numbers) == 1 and re.search("constant_fn|ConstantSchedule", text)
    return numbers[0] if is_constant else "function"


def _space(record: Pickled) -> Any:
    """Return the Gymnasium space that a pickled one of Gym or Gymnasium describes."""
    name, state = type(record).__name__, record.state
    if name == "Dict":
        return spaces.Dict([(key, _space(each)) for key, each in state["spaces"].items()])
    if name == "Box":
        dtype: Any = pickles.dtype_of(state["dtype"])
        return spaces.Box(
            np.array(state["low"], dtype), np.array(state["high"], dtype), None, dtype
        )
    if np.any(state.get("start", 0)):  # Stable-Baselines3 itself counts from 0 all the same
        raise InputError(f"A {name} space that does not start at 0 has no counterpart here.")
    if name == "Discrete":
        return spaces.Discrete(int(state["n"]))
    if name == "MultiDiscrete":
        return spaces.MultiDiscrete(np.array(state["nvec"]))
    if name == "MultiBinary":
        return spaces.MultiBinary(state["n"])
    raise InputError(f"The space {name_of(record)} has no counterpart here.")


def _mean_return(values: Mapping[str, Any]) -> float:
    if not isinstance(queue := values.get("ep_info_buffer"), Pickled):
        return math.nan
    returns = [episode["r"] for episode in queue.entries.values()]
    return float(np.mean(returns)) if returns else math.nan


def read_normalization(path: Path) -> Normalization:
    """Read a saved `VecNormalize`. It raises unless that clips observations at ±10, as here."""
    if not path.is_file():
        raise InputError(f"There is no file {path}.")
    with _errors_as_damaged(path):
        record = pickles.loads(path.read_bytes())
        if (name := type(record).__name__) != "VecNormalize":
            raise InputError(f"{path} holds a {name}, where a VecNormalize is needed.")
        state = record.state

        def statistics(moments: Pickled) -> Statistics:
            mean, var = (np.asarray(moments.state[name], float) for name in ("mean", "var"))
            return Statistics(mean, var + state["epsilon"], float(moments.state["count"]))

        obs = state["obs_rms"] if state["norm_obs"] else {}
        if obs and state["clip_obs"] != 10:
            raise InputError(
                f"{path} has clip_obs={state['clip_obs']:g}, which has no counterpart here: "
                "standardised observations are clipped at 10."
            )
        parts = obs if isinstance(obs, dict) else {None: obs}
        returns = statistics(state["ret_rms"]) if state["norm_reward"] else None
        return Normalization({key: statistics(each) for key, each in parts.items()}, returns)


def find_normalization(model: Path) -> Path | None:
    """Return the `VecNormalize` file that RL Zoo, a checkpoint or a user saves beside a model."""
    of_checkpoint = re.sub(r"(_\d+_steps)$", r"_vecnormalize\1", model.stem)
    own = [of_checkpoint, *(f"{model.stem}_{n}" for n in ("vecnormalize", "vec_normalize"))]
    return _beside(model, *(f"{name}.pkl" for name in (*own, "vecnormalize", "vec_normalize")))


def read_zoo_record(model: Path) -> dict[str, Any]:
    """Return the settings and the `env_kwargs` that RL Zoo saved with a model, or else nothing."""
    record: dict[str, Any] = {}
    for name, keys in (("config.yml", None), ("args.yml", ("env_kwargs",))):
        if path := _beside(model, name):
            head, _, body = read_text(path).partition("\n")
            if "OrderedDict" in head:  # as RL Zoo writes them: one list of pairs, in a list
                with _errors_as_damaged(path):
                    (pairs,) = yaml_io.parse_value(re.sub(r"!!python/\S+", "", body), str(path))
                    record |= {key: x for key, x in pairs if keys is None or key in keys}
    return record


def _beside(model: Path, *names: str) -> Path | None:
    """Return the first of the files that is in the model's folder, or in RL Zoo's folder there."""
    zoo = [path.parent for path in model.parent.glob("*/args.yml")]
    folders = model.parent / model.stem, model.parent, *(zoo if len(zoo) == 1 else ())
    paths = (folder / name for name in names for folder in folders)
    return next((path for path in paths if path.is_file()), None)


@contextlib.contextmanager
def _errors_as_damaged(path: Path) -> Iterator[None]:
    parsing = KeyError, IndexError, TypeError, ValueError, AttributeError, OverflowError
    reading = pickle.UnpicklingError, EOFError, zipfile.BadZipFile, zlib.error, RecursionError
    try:
        yield
    except InputError:
        raise
    except (*parsing, *reading, MemoryError, OSError) as error:
        raise DamagedError(f"{path} is damaged: {type(error).__name__}: {error}") from error
