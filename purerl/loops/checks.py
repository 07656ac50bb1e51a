"""What a `Trainer` refuses before it compiles anything, and what it finds in a state."""

import jax
import jax.numpy as jnp
import numpy as np

from purerl import masks
from purerl.agents.base import Agent
from purerl.envs.base import Env
from purerl.envs.host import HostEnv
from purerl.errors import InputError, NotFiniteError, RunError
from purerl.loops.devices import DeviceMesh
from purerl.loops.state import FAULTS, NEVER, LoopState
from purerl.types import PyTree

_HUGE = 1e6


def mesh_for(count: int, env: Env, loop: str) -> DeviceMesh:
    """So many devices, if they can share `env`."""
    if not isinstance(count, int) or count < 1:
        raise InputError(f"devices should be an integer of at least 1, not {count!r}.")
    if env.num_envs % count:
        raise InputError(f"num_envs should be a multiple of devices, {count}, not {env.num_envs}.")
    if loop not in ("auto", needed := "fused" if env.pure else "pipelined"):
        raise InputError(f"loop: on several devices, {env.name} needs the {needed} loop.")
    devices = DeviceMesh(count)
    if isinstance(env.core, HostEnv):
        env.core.rows = devices.own_rows(env.num_envs)
    return devices


def check_agent(agent: Agent, env: Env, devices: int) -> None:
    agent.check(env.spec, env.num_envs)
    low, high = env.spec.action_bounds
    if (~env.spec.bounded & ((low >= 1) | (high <= -1))).any():
        raise InputError(
            f"An action of {env.name} has only one bound, which leaves out all from −1 to 1. Such "
            "an action is not rescaled, so a new policy's would all be clipped. Give it both."
        )
    if isinstance(devices, int) and devices > 1 and env.num_envs % devices == 0:
        try:
            agent.check(env.spec, env.num_envs // devices)
        except InputError as error:
            raise InputError(f"On each of the {devices} devices, {error}") from error
    count = jax.ShapeDtypeStruct((), jnp.int32)
    for name, schedule in agent.schedules().items():
        try:
            jax.eval_shape(lambda count, schedule=schedule: schedule(count, count), count)
        except jax.errors.JAXTypeError as error:
            raise InputError(
                f"agent.{name}: the function is traced, so it cannot branch on the step or pass "
                "it to Python's math. Use jax.numpy, such as jnp.where in place of if."
            ) from error


def check_unspent(state: LoopState) -> None:
    if _spent(state.replay):
        raise InputError(
            "This state has been stepped already, which updated its replay in place. Go on from "
            "the state that step returned: state, metrics = trainer.step(state). To keep one, "
            "step a copy: state.replace(replay=jax.tree.map(jnp.copy, state.replay))."
        )


def is_sound(replay: PyTree) -> bool:
    """Whether it is there, whole and finite."""
    return replay is not None and not _spent(replay) and bool(_finite(replay))


def check_faults(state: LoopState, env_name: str) -> None:
    steps = np.asarray(state.faults).reshape(-1, len(FAULTS)).min(axis=0)
    if (step := steps.min()) == NEVER:
        return
    what = FAULTS[steps.argmin()]
    if what == "overflow":
        raise RunError(f"The step counter overflowed: a run can have {NEVER - 1:,} steps.")
    if what == "mask":
        raise RunError(masks.no_legal_action(env_name, f" at step {step:,}"))
    if what == "action":
        raise RunError(
            f"The agent took a masked action at step {step:,}. An act of your own has to choose "
            "among the legal ones, as with purerl.masks.rule_out."
        )
    if what != "parameter":
        raise NotFiniteError(f"{env_name} gave a NaN or infinite {what} at step {step:,}.")
    advice = "Try a lower agent.learning_rate, or set agent.max_grad_norm."
    for name, values in (
        ("observations", state.actor.timestep.obs),
        ("rewards", state.actor.rewards),
    ):
        if _HUGE < (largest := float(jnp.abs(values).max())) < np.inf:
            advice = f"The {name} of {env_name} reach {largest:.3g}. Scale them to about 1."
    raise NotFiniteError(f"A parameter became NaN or infinite at step {step:,}. {advice}")


def _spent(replay: PyTree) -> bool:
    leaves = (leaf for leaf in jax.tree.leaves(replay) if not isinstance(leaf, jax.core.Tracer))
    return any(isinstance(leaf, jax.Array) and leaf.is_deleted() for leaf in leaves)


@jax.jit
def _finite(tree: PyTree) -> jax.Array:
    floats = (leaf for leaf in jax.tree.leaves(tree) if jnp.issubdtype(leaf.dtype, jnp.floating))
    return jnp.array([True, *(jnp.isfinite(leaf).all() for leaf in floats)]).all()
