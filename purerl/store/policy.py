"""Train states from their saved arrays, and the exported policy: only what acting needs."""

import dataclasses
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from purerl.agents import Agent, TrainState
from purerl.config.schema import Config
from purerl.envs.spaces import describe
from purerl.errors import InputError, Unsaved
from purerl.normalizers import Moments, RewardRange
from purerl.optimizers import SGD
from purerl.store import files, trees
from purerl.store.migrations import migrate_arrays
from purerl.types import Spec

_OTHER_FORMATS = (
    *(".pt", ".pth", ".safetensors", ".tflite", ".pb", ".h5", ".hdf5", ".keras", ".pkl"),
    *(".pickle", ".msgpack", ".ckpt", ".npy", ".mlmodel", ".engine", ".json", ".yaml", ".csv"),
)


def export(path: str | os.PathLike[str], config: Config, state: TrainState, half: bool) -> None:
    """Write `state` without its optimiser and copies; with `half`, parameters as float16."""
    if (ending := Path(path).suffix.lower()) in _OTHER_FORMATS:
        raise InputError(
            f"{path}: purerl exports a NumPy archive or ONNX, and cannot write the format that "
            f"{ending} stands for. Name it {Path(path).with_suffix('.npz')} or "
            f"{Path(path).with_suffix('.onnx')}."
        )
    arrays = trees.to_host(_for_acting(state))
    for name, array in arrays.items() if half else ():
        if name.startswith("params-") and "moments-" not in name and array.dtype == np.float32:
            if np.abs(array).max(initial=0) > np.finfo(np.float16).max:
                raise InputError(f"{name} has values too large for half precision.")
            arrays[name] = array.astype(np.float16)
    facts = {"config": config.to_config(), "spec": trees.spec_to_json(state.spec)}
    files.write_archive(path, "policy", facts, arrays)


def restore(
    arrays: Mapping[str, Any], agent: Agent, spec: Spec, source: object, exported: bool = False
) -> TrainState:
    """The train state. Its `opt_state` is None if it was `exported` or cannot be rebuilt."""
    # A user's own optimiser is not needed to act, so its absence costs only its state.
    trainers: list[Any] = [agent, *(agent.param_groups or {}).values()]
    own_optimizer = any(isinstance(each.optimizer, Unsaved) for each in trainers)
    agent = agent.replace(optimizer=SGD(), param_groups=None) if own_optimizer else agent
    arrays = migrate_arrays(arrays)
    shapes = jax.eval_shape(lambda: agent.init(jax.random.key(0), spec))
    if own_optimizer:
        shapes = shapes.replace(opt_state=None)
    if not exported:
        return trees.fill(shapes, arrays, source)
    state = trees.fill(_for_acting(shapes), arrays, source)
    copies = {name: getattr(shapes, name) for name in shapes.copies}
    return state.replace(**copies).with_params(state.params)


def refuse_other_units(trained_on: Spec, spec: Spec, source: object) -> None:
    """Raise if a policy's parameters, though they may fit, would mean something else on `spec`."""

    def units(spec: Spec) -> tuple[Any, ...]:
        bounds = None if spec.discrete else (spec.action_low, spec.action_high)
        parts = [(part.path, part.pixels, part.first) for part in spec.layout]
        return bounds, parts

    lacks_statistics = spec.seen.standardized and not trained_on.seen.standardized
    if lacks_statistics or units(trained_on) != units(spec):
        raise InputError(
            f"{source} does not fit this environment, whose numbers would mean something else to "
            f"its policy. It was trained on {describe(trained_on)}. This has {describe(spec)}."
        )


def adopt(state: TrainState, arrays: Mapping[str, Any], source: object) -> TrainState:
    """`state` with the parameters and normalisers of another's `arrays`, and its own counters."""
    fields = {field.name: getattr(state, field.name) for field in dataclasses.fields(state)}
    normalizers = {
        name: value for name, value in fields.items() if isinstance(value, Moments | RewardRange)
    }
    wanted = {"params": state.params, **normalizers}
    # What the other's network had or saw and this one would lack must not be dropped unnoticed.
    theirs = {name for name in arrays if re.fullmatch(r"params-.*|\w*moments-mean", name)}
    if unused := theirs - trees.by_name(wanted).keys():
        raise InputError(f"{source} does not fit this agent, which has no {min(unused)}.")
    found = trees.fill(wanted, arrays, source)
    return state.with_params(found.pop("params")).replace(**found)


def _for_acting(state: TrainState) -> TrainState:
    return state.replace(**dict.fromkeys(("opt_state", *state.copies)))
