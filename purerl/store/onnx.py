"""Exports a policy as an ONNX model with jax2onnx, and checks the model with onnxruntime."""

import contextlib
import functools
import logging
import os
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, jaxpr_as_fun
from jax.interpreters.partial_eval import dce_jaxpr

from purerl import masks
from purerl._accel import PLAIN_FORMS
from purerl.agents import Agent, TrainState
from purerl.agents.base import legal_values
from purerl.agents.offline import OfflineAgent
from purerl.agents.on_policy import ActorCriticAgent
from purerl.config.schema import Config
from purerl.envs import spaces
from purerl.envs.info import MASK, mask_in_obs
from purerl.envs.transforms import mask_from_obs
from purerl.errors import InputError, import_extra
from purerl.store.files import output
from purerl.types import Array, Spec
from purerl.version import __version__

_OPSET = 21
_CHECKED_ROWS = 16


def export(path: str | os.PathLike[str], config: Config, state: TrainState, half: bool) -> None:
    """Write the greedy policy as an ONNX model. `docs/own-task.md` lists its inputs and outputs.

    It raises if `half` is set, or if onnxruntime's outputs on sample inputs differ from JAX's.
    """
    if half:
        raise InputError("half is for an .npz file. An ONNX model is written in float32.")
    converter, runtime = (
        import_extra(name, "onnx", "ONNX") for name in ("jax2onnx", "onnxruntime")
    )
    agent = config.agent.replace(compute_dtype="float32")
    inputs = _sample_inputs(agent, state.spec)

    def outputs_of(*arrays: Array) -> dict[str, Array]:
        return _policy_outputs(agent, state, dict(zip(inputs, arrays, strict=True)))

    names: list[str] = []

    def one_row(*row: Array) -> list[Array]:
        outputs = outputs_of(*(array[None] for array in row))
        names[:] = outputs
        return [array[0] for array in outputs.values()]

    # Traced for one row and then mapped, so that a network may ask for its batch's length.
    # What no input reaches, such as the key that a greedy policy ignores, becomes a constant.
    with jax.ensure_compile_time_eval():
        program = jax.make_jaxpr(one_row)(*(rows[0] for rows in inputs.values()))
    program = _convertible(program)
    used = dce_jaxpr(program.jaxpr, [True] * len(names), instantiate=True)[0]
    batched = jax.vmap(jaxpr_as_fun(program.replace(jaxpr=used)))
    shapes = [jax.ShapeDtypeStruct(("B", *x.shape[1:]), x.dtype) for x in inputs.values()]
    with _conversion_errors_as_input_errors(agent):
        model = converter.to_onnx(
            batched, shapes, None, "purerl", _OPSET, input_names=[*inputs], output_names=names
        )
        for key, value in _metadata(config).items():
            model.metadata_props.add(key=key, value=str(value))
        (options := runtime.SessionOptions()).log_severity_level = 3
        session = runtime.InferenceSession(data := model.SerializeToString(), options)
        _check_outputs(names, session.run(None, inputs), jax.jit(outputs_of)(*inputs.values()))
    with output(path) as draft:
        draft.write_bytes(data)


def _convertible(program: Any) -> Any:
    """Return a traced program with each operation that jax2onnx lacks replaced by plain ones."""

    def rewrite(step: Any) -> Any:
        if (plain := _plain_form(step)) is None:
            nested = jax.tree.map(_convertible, step.params, is_leaf=_is_program)
            return step.replace(params=nested)
        operands = [jax.ShapeDtypeStruct(x.aval.shape, x.aval.dtype) for x in step.invars]
        (call,) = jax.make_jaxpr(jax.jit(plain))(*operands).eqns
        return call.replace(invars=step.invars, outvars=step.outvars)

    if isinstance(program, Jaxpr):
        return program.replace(eqns=list(map(rewrite, program.eqns)))
    return program.replace(jaxpr=_convertible(program.jaxpr)) if _is_program(program) else program


def _is_program(node: Any) -> bool:
    return isinstance(node, Jaxpr | ClosedJaxpr)


def _plain_form(step: Any) -> Any:
    """Return a function that replaces the jaxpr equation `step` for ONNX, or None to keep it.

    It replaces purerl's kernels, branches by platform, plain padding and undilated max pooling,
    and all work on empty arrays, since in ONNX's reshapes a length of 0 means "as before".
    """
    name, params = step.primitive.name, step.params
    if len(step.outvars) == 1 and not (empty := step.outvars[0].aval).size:
        return lambda *_: np.zeros(empty.shape, empty.dtype)
    if name == "concatenate" and not all(x.aval.size for x in step.invars):
        return lambda *parts: jnp.concatenate([x for x in parts if x.size], params["dimension"])
    if step.primitive in PLAIN_FORMS:
        return functools.partial(PLAIN_FORMS[step.primitive], **params)
    if name == "cond" and None in (platforms := params.get("branches_platforms") or ()):
        default = jaxpr_as_fun(_convertible(params["branches"][platforms.index(None)]))
        return lambda _, *operands: default(*operands)
    if name == "pad" and all(min(a, b) >= 0 and not gap for a, b, gap in params["padding_config"]):
        return lambda x, value: _padded(x, value, params["padding_config"])
    dilations = *params.get("base_dilation", ()), *params.get("window_dilation", ())
    if name == "reduce_window_max" and set(dilations) == {1}:
        windows = params["window_dimensions"], params["window_strides"], params["padding"]
        return lambda x: _max_pooled(x, *windows)
    return None


def _padded(x: Array, value: Array, widths: Any) -> Array:
    """Pad `x` with `value` by concatenating, since jax2onnx 0.17 cannot pad a batch of any size."""
    for axis, (before, after, _) in enumerate(widths):
        edge = jnp.zeros_like(jax.lax.slice_in_dim(x, 0, 1, axis=axis)) + value
        x = jnp.concatenate([*[edge] * before, x, *[edge] * after], axis)
    return x


def _max_pooled(x: Array, *windows: Any) -> Array:
    """Max-pool `x` by gathering, since ONNX pools no batch of two axes.

    `windows` are the sizes, strides and paddings by axis. The padding repeats the edge.
    """
    for axis, (size, stride, (before, after)) in enumerate(zip(*windows, strict=True)):
        if (size, stride) != (1, 1):
            starts = np.arange(-before, x.shape[axis] + after - size + 1, stride)
            rows = (np.clip(starts + shift, 0, x.shape[axis] - 1) for shift in range(size))
            x = functools.reduce(jnp.maximum, (jnp.take(x, i, axis, mode="clip") for i in rows))
    return x


def _sample_inputs(agent: Agent, spec: Spec) -> dict[str, np.ndarray]:
    """Return a random batch for each of the ONNX model's inputs, by name."""
    random, samples = np.random.default_rng(0), dict[str, np.ndarray]()
    for part in spec.seen.for_policy.layout:
        name, shape = ".".join(["obs", *map(str, part.path)]), (_CHECKED_ROWS, *part.shape)
        if part.choices:
            draws = random.integers(part.choices, size=(_CHECKED_ROWS, len(part.choices)))
            samples[name] = (draws + part.first).reshape(shape).astype(np.int32)
        elif part.pixels:
            samples[name] = random.integers(256, size=shape, dtype=np.uint8)
        else:
            samples[name] = random.standard_normal(shape, np.float32)
    if spec.unmasked and not mask_in_obs(spec.seen.for_policy):
        legal = random.random((_CHECKED_ROWS, sum(spec.choices))) < 0.5
        samples[MASK] = legal | masks.stuck(spec, legal)[:, None]
    for i, blank in enumerate(jax.tree.leaves(agent.init_memory(spec, _CHECKED_ROWS))):
        samples[f"memory_{i}"] = random.uniform(-1, 1, blank.shape).astype(blank.dtype)
    return samples


def _policy_outputs(agent: Agent, state: Any, inputs: dict[str, Array]) -> dict[str, Array]:
    """Return the greedy `action`, any discrete `logits` or `values`, and each `next_memory_N`."""
    spec, arrays = state.spec, list(inputs.values())
    obs = arrays[0]
    if spec.seen.parts:
        each = map(spaces.pack_part, spec.seen.for_policy.parts, arrays)
        obs = jnp.concatenate(list(each), axis=-1)
        if spec.seen.for_policy is not spec.seen:
            obs = spaces.with_blank_critic_parts(spec.seen, obs)
    if spec.unmasked:
        obs = masks.join(
            spec, obs, inputs[MASK] if MASK in inputs else mask_from_obs(spec.seen, obs)
        )
    structure: Any = jax.tree.structure(agent.init_memory(spec, 1))
    memory = structure.unflatten([x for name, x in inputs.items() if name.startswith("memory_")])
    action, next_memory, _ = agent.act(state, obs, jax.random.key(0), memory, "greedy")
    outputs = {"action": spec.to_env(action)}
    if spec.action_parts:
        parts = jax.tree.leaves_with_path(spaces.unpack_action(spec, outputs["action"]))
        outputs = {
            f"action.{jax.tree_util.keystr(k, simple=True, separator='.')}": x for k, x in parts
        }
    if spec.discrete and isinstance(agent, ActorCriticAgent):
        outputs["logits"] = agent.policy(state, obs, memory)[0].logits  # type: ignore[union-attr]
    elif spec.discrete and isinstance(agent, OfflineAgent):
        outputs["logits"] = agent.policy(state.params, spec, obs).logits  # type: ignore[union-attr]
    elif spec.discrete and (values := legal_values(agent, state, obs, memory)).ndim > 1:
        outputs["values"] = values
    return outputs | {f"next_memory_{i}": x for i, x in enumerate(jax.tree.leaves(next_memory))}


def _metadata(config: Config) -> dict[str, Any]:
    """Return the title, purerl's version, and any `eval_policy` and `eval_epsilon` setting."""
    names = ("eval_policy", "eval_epsilon")
    acting = {name: value for name, value in config.agent.items() if name in names}
    return {"title": config.title, "purerl_version": __version__, **acting}


def _check_outputs(names: list[str], found: list[np.ndarray], wanted: dict[str, Array]) -> None:
    """Raise if the outputs `found` by onnxruntime differ from those that JAX computes.

    The tolerance is 1% of an output's largest magnitude or of 1, and a quarter of integers may
    differ.
    """
    for name, array in zip(names, found, strict=True):
        scale = np.abs(np.asarray(wanted[name])).max(initial=1, where=np.isfinite(wanted[name]))
        # The tolerance allows for a GPU's TF32 matmuls.
        close = np.isclose(array, wanted[name], rtol=0, atol=1e-2 * scale)
        # Two actions may tie to within rounding.
        if close.mean() < (0.75 if array.dtype.kind == "i" else 1):
            raise ValueError(f"the model's output '{name}' differs from JAX's")


@contextlib.contextmanager
def _conversion_errors_as_input_errors(agent: Agent) -> Iterator[None]:
    """Quieten the converter's log, and turn any error in the block into an `InputError`."""
    logger = logging.getLogger("onnx_ir")  # it logs each intermediate shape
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    except Exception as error:
        cause = str(error).partition("\n")[0]
        raise InputError(
            f"This {type(agent).__name__} cannot be written as ONNX: {cause}. Export it as .npz."
        ) from error
    finally:
        logger.setLevel(level)
