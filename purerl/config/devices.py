"""Choose the device that a run trains on."""

import os
from typing import Any

import jax

from purerl.config.schema import Config
from purerl.errors import InputError, suggest
from purerl.system.hardware import nvidia_gpus

_INSTALL = 'pip install "jax[cuda13]"'
_MEMORY_VARIABLES = "XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"
_SMALL_NETWORK = 100_000  # parameters


def choose_device(name: str) -> Any:
    """Return the first `"cpu"` or `"gpu"` device, or for `"auto"` JAX's default device.

    Unless a JAX memory variable is set, it also turns off JAX's preallocation of GPU memory.
    """
    if name not in (names := ("auto", "cpu", "gpu")):
        raise InputError(f"Unknown device '{name}'.{suggest(name, names)}")
    # JAX reads this as it starts. Without it, the first run on a GPU takes 75% of the memory.
    if not any(variable in os.environ for variable in _MEMORY_VARIABLES):
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    try:
        return jax.local_devices(backend=None if name == "auto" else name)[0]
    except RuntimeError as error:
        raise InputError(f"device: JAX finds no GPU. For an NVIDIA one: {_INSTALL}") from error


def training_device(config: Config) -> str:
    """Return `config.device`, but `"cpu"` in place of `"auto"` if a GPU would be slower.

    That is so for a small network whose simulator is on the host, since each step then waits for a
    round trip that takes longer than the network does. A twin in JAX counts as its simulator. Small
    means under 100,000 parameters, with no image observations and on one device.
    """
    on_cpu = choose_device(config.device).platform == "cpu"
    if on_cpu or config.device != "auto" or config.devices > 1:
        return config.device
    with config.make_env(num_envs=1, env_groups=1, processes=0) as env:
        if (env.pure and not env.core.is_twin) or env.spec.has_images:
            return "auto"
        config.agent.check(env.spec, config.num_envs * env.spec.rows_per_game)
        params = jax.eval_shape(lambda: config.agent.init(jax.random.key(0), env.spec)).params
    return "cpu" if sum(leaf.size for leaf in jax.tree.leaves(params)) < _SMALL_NETWORK else "auto"


def device_note(chosen: Any) -> str | None:
    """Return a message on why a run is on the CPU although the machine has a GPU, or None."""
    if chosen.platform != "cpu":
        return None
    if jax.default_backend() != "cpu":
        return (
            "The network is small and the simulator suits the host, so this trains on the CPU. "
            "To use the GPU anyway: device=gpu"
        )
    if jax.config.jax_platforms == "cpu" or not nvidia_gpus():  # type: ignore[attr-defined]
        return None
    return f"This machine has an NVIDIA GPU that JAX cannot use. Try: {_INSTALL}"
