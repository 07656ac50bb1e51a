"""The doctor: why an agent does not learn, in any framework. See `docs/doctor.md`.

A check returns a `Diagnosis`, which is true when it has no findings. With findings it raises
`CheckFailed`, an `AssertionError`, unless `raises` is false.

A function under check gets those arguments that its parameters name, as NumPy, PyTorch or JAX
arrays, whichever it runs on. Keywords such as `gamma` give a number that it holds itself.
Importing this module registers the probe tasks with Gymnasium.
"""

import os
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any

from purerl.doctor import probing
from purerl.doctor.environment import checks
from purerl.doctor.findings import CheckFailed, Diagnosis, Finding
from purerl.doctor.functions import compare, losses, returns, targets
from purerl.doctor.functions import sampler as _sampler
from purerl.doctor.monitor.monitor import Monitor
from purerl.doctor.run import own_runs
from purerl.doctor.script import launch
from purerl.envs.gymnasium.adapters import register_probes
from purerl.errors import InputError
from purerl.store.folder import RunFolder

__all__ = [
    "CheckFailed",
    "Diagnosis",
    "Finding",
    "Monitor",
    "agent",
    "env",
    "gae",
    "gaussian_log_prob",
    "n_step_returns",
    "ppo_loss",
    "run",
    "sampler",
    "script",
    "td_loss",
    "td_targets",
]
__tracebackhide__ = True  # pytest shows the findings at the user's own line

Function = Callable[..., Any]

register_probes()


def gae(
    fn: Function, *, gamma: float | None = None, lam: float | None = None, raises: bool = True
) -> Diagnosis:
    """`fn` gives advantages `[T]` for one environment's rollout (Schulman et al., 2016)."""
    return _verdict(compare.check(returns.GAE, fn, {"gamma": gamma, "lam": lam}), raises)


def n_step_returns(
    fn: Function, *, gamma: float | None = None, n: int | None = None, raises: bool = True
) -> Diagnosis:
    """`fn` gives each row's n-step target `[T]`; with no `n`, up to the rollout's end."""
    return _verdict(compare.check(returns.N_STEP, fn, {"gamma": gamma, "n": n}), raises)


def td_targets(fn: Function, *, gamma: float | None = None, raises: bool = True) -> Diagnosis:
    """`fn` gives Q-learning's targets `[B]`; double Q-learning's if it takes `next_q_online`.

    Examples:
        >>> def targets(rewards, next_q, terminated):
        ...     return rewards + 0.99 * (1 - terminated) * next_q.max(-1)
        >>> bool(purerl.check.td_targets(targets, gamma=0.99))
        True
    """
    return _verdict(compare.check(targets.TD_TARGETS, fn, {"gamma": gamma}), raises)


def td_loss(fn: Function, *, attached: Collection[str] = (), raises: bool = True) -> Diagnosis:
    """`fn` gives the squared or Huber loss of `q [B]` against `targets`, under `weights`.

    `attached` names the arguments that your program does not detach before the call.
    """
    return _verdict(compare.check(losses.TD_LOSS, fn, {}, attached), raises)


def ppo_loss(
    fn: Function,
    *,
    clip_range: float | None = None,
    attached: Collection[str] = (),
    raises: bool = True,
) -> Diagnosis:
    """`fn` gives PPO's clipped loss (Schulman et al., 2017). `attached` is as in `td_loss`."""
    return _verdict(
        compare.check(losses.PPO_LOSS, fn, {"clip_range": clip_range}, attached), raises
    )


def gaussian_log_prob(fn: Function, *, raises: bool = True) -> Diagnosis:
    """`fn` gives the log-probabilities `[B]` of `actions [B, D]` under a diagonal Gaussian."""
    return _verdict(compare.check(losses.GAUSSIAN_LOG_PROB, fn, {}), raises)


def sampler(
    fn: Function, *, alpha: float | None = None, beta: float | None = None, raises: bool = True
) -> Diagnosis:
    """`fn` stores `priorities [N]` and draws `size` rows; it returns them, and any weights."""
    return _verdict(_sampler.check(fn, {"alpha": alpha, "beta": beta}), raises)


def env(env: Any, /, *, raises: bool = True) -> Diagnosis:
    """Play an id, a function that makes a Gymnasium environment, or copies of one, at random."""
    return _verdict(checks.check(env), raises)


def agent(train_fn: Function, *, continuous: bool = False, raises: bool = True) -> Diagnosis:
    """Run your training code on the probe tasks, and name the first ability that fails.

    Args:
        train_fn: Takes `gamma`, and `env`, `env_id` or `make_env`. Trains a new agent, and returns
            a function from NumPy observations `[B, 1]` to action values `[B, 2]` or state values.
        continuous: Whether the action is one number in [−1, 1], not one of two.
    """
    return _verdict(probing.check(train_fn, continuous), raises)


def run(target: Any, /, *, raises: bool = True) -> Diagnosis:
    """Read a `Run`, a run folder, another library's log or its folder, or a `Monitor`."""
    if isinstance(target, Monitor):
        return _verdict(target.diagnose(), raises)
    if not isinstance(path := getattr(target, "path", target), str | os.PathLike):
        raise InputError(f"A run, a path or a monitor is needed, not {target!r}.")
    if not (path := Path(path).expanduser()).exists():
        raise InputError(f"There is no file or folder {path}.")
    if (path / "run.json").is_file():
        return _verdict(own_runs.check(RunFolder.existing(path)), raises)
    from purerl.doctor.logs import series  # pandas is slow to import

    return _verdict(series.diagnose(path), raises)


def script(
    path: str | os.PathLike[str],
    /,
    args: Sequence[str] = (),
    *,
    seconds: float | None = None,
    raises: bool = True,
    unprotected: bool = False,
) -> Diagnosis:
    """Run a training script or a notebook, and watch it. Whatever it writes is thrown away.

    Args:
        args: The script's own arguments.
        seconds: How long to watch if nothing is found; by default until that is unlikely.
        unprotected: Run it even on a system that cannot keep it from changing your files.

    Raises:
        RunError: If it fails, hangs or asks for input before anything is found.
    """
    if isinstance(args, str) or not (seconds is None or seconds > 0):
        raise InputError("args should be a list of arguments, and seconds a positive number.")
    file, arguments = Path(path).expanduser(), list(map(str, args))
    return _verdict(launch.check(file, arguments, seconds, unprotected), raises)


def _verdict(diagnosis: Diagnosis, raises: bool) -> Diagnosis:
    if raises and not diagnosis:
        raise CheckFailed(diagnosis)
    return diagnosis
