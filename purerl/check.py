"""Checks that find out why an agent does not learn, in any framework. See `docs/doctor.md`.

A check returns a `Diagnosis`, which is true when it is conclusive and has no findings. Otherwise it
raises `CheckFailed`, an `AssertionError`, unless `raises` is false.

A function under check is called with the arguments that its parameters name, as NumPy, PyTorch or
JAX arrays, whichever it accepts. Pass a keyword such as `gamma` if it has that constant built in.

Importing this module registers the probe tasks with Gymnasium.
"""

import os
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any

from purerl.doctor import environment, formulas, functions, probes
from purerl.doctor.monitor import Monitor
from purerl.doctor.script import launch
from purerl.envs.gymnasium.adapters import register_probes
from purerl.errors import InputError
from purerl.health.data import diagnose_data
from purerl.health.findings import CheckFailed, Diagnosis, Finding
from purerl.health.runs import diagnose_folder
from purerl.store.folder import RunFolder

__all__ = [
    "CheckFailed",
    "Diagnosis",
    "Finding",
    "Monitor",
    "agent",
    "data",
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
    """Check that `fn` computes GAE advantages `[T]` for one rollout (Schulman et al., 2016).

    `gamma` and `lam` are for constants that `fn` has built in. Advantages may be standardised, or
    have the values added. Findings raise `CheckFailed` if `raises`.

    Examples:
        >>> def advantages(rewards, values, next_values, terminated, truncated, gamma, lam):
        ...     result = rewards + gamma * (1 - terminated) * next_values - values
        ...     for t in reversed(range(len(result) - 1)):
        ...         result[t] += gamma * lam * (not (terminated[t] or truncated[t])) * result[t + 1]
        ...     return result
        >>> bool(purerl.check.gae(advantages))
        True
    """
    return _raise_or_return(
        functions.check_formula(formulas.GAE, fn, {"gamma": gamma, "lam": lam}), raises
    )


def n_step_returns(
    fn: Function, *, gamma: float | None = None, n: int | None = None, raises: bool = True
) -> Diagnosis:
    """Check that `fn` computes n-step returns `[T]`. Without `n`, they reach the rollout's end.

    Pass `gamma` and `n` if `fn` has them built in. Findings raise `CheckFailed` if `raises`.

    Examples:
        >>> def returns(rewards, next_values, terminated, gamma):
        ...     return rewards + gamma * (1 - terminated) * next_values
        >>> bool(purerl.check.n_step_returns(returns, n=1))
        True
    """
    return _raise_or_return(
        functions.check_formula(formulas.N_STEP, fn, {"gamma": gamma, "n": n}), raises
    )


def td_targets(fn: Function, *, gamma: float | None = None, raises: bool = True) -> Diagnosis:
    """Check that `fn` computes Q-learning targets `[B]`, double Q if it takes `next_q_online`.

    Pass `gamma` if `fn` has it built in. Findings raise `CheckFailed` if `raises`.

    Examples:
        >>> def targets(rewards, next_q, terminated):
        ...     return rewards + 0.99 * (1 - terminated) * next_q.max(-1)
        >>> bool(purerl.check.td_targets(targets, gamma=0.99))
        True
    """
    return _raise_or_return(
        functions.check_formula(formulas.TD_TARGETS, fn, {"gamma": gamma}), raises
    )


def td_loss(fn: Function, *, attached: Collection[str] = (), raises: bool = True) -> Diagnosis:
    """Check that `fn` computes the squared or Huber loss of `q [B]`, `targets` and `weights`.

    Gradients are checked too: `attached` names the arguments that your program does not detach
    before the call. Findings raise `CheckFailed` if `raises`.

    Examples:
        >>> bool(purerl.check.td_loss(lambda q, targets: ((q - targets) ** 2).mean()))
        True
    """
    return _raise_or_return(functions.check_formula(formulas.TD_LOSS, fn, {}, attached), raises)


def ppo_loss(
    fn: Function,
    *,
    clip_range: float | None = None,
    attached: Collection[str] = (),
    raises: bool = True,
) -> Diagnosis:
    """Check that `fn` computes PPO's clipped policy loss (Schulman et al., 2017).

    Pass `clip_range` if `fn` has it built in. Gradients are checked too: `attached` names the
    arguments that your program does not detach. Findings raise `CheckFailed` if `raises`.

    Examples:
        >>> def unclipped(ratio, advantages):
        ...     return -(ratio * advantages).mean()
        >>> purerl.check.ppo_loss(unclipped, clip_range=0.2, raises=False).findings[0].id
        'wrong-ppo-loss'
    """
    return _raise_or_return(
        functions.check_formula(formulas.PPO_LOSS, fn, {"clip_range": clip_range}, attached), raises
    )


def gaussian_log_prob(fn: Function, *, raises: bool = True) -> Diagnosis:
    """Check that `fn` computes a diagonal Gaussian's log-density `[B]` at `actions [B, D]`.

    Gradients are checked too, in PyTorch or JAX. Findings raise `CheckFailed` if `raises`.

    Examples:
        >>> def log_prob(mean, std, actions):
        ...     return jax.scipy.stats.norm.logpdf(actions, mean, std).sum(-1)
        >>> bool(purerl.check.gaussian_log_prob(log_prob))
        True
    """
    return _raise_or_return(functions.check_formula(formulas.GAUSSIAN_LOG_PROB, fn, {}), raises)


def sampler(
    fn: Function, *, alpha: float | None = None, beta: float | None = None, raises: bool = True
) -> Diagnosis:
    """Check that `fn` samples by priority, as prioritised replay does (Schaul et al., 2016).

    It takes `priorities [N]` and `size`, and returns row indices, optionally with their weights.
    Pass `alpha` and `beta` if it has them built in. Findings raise `CheckFailed` if `raises`.

    Examples:
        >>> def sample(priorities, size):
        ...     return np.random.choice(len(priorities), size, p=priorities / priorities.sum())
        >>> bool(purerl.check.sampler(sample, alpha=1.0))
        True
    """
    return _raise_or_return(functions.check_sampler(fn, {"alpha": alpha, "beta": beta}), raises)


def env(env: Any, /, *, raises: bool = True) -> Diagnosis:
    """Check an environment's interface, seeding, observations and rewards with random actions.

    `env` is an id, a Gymnasium environment or a factory. Findings raise `CheckFailed` if `raises`.

    Examples:
        >>> purerl.check.env("CartPole-v1").findings
        []
    """
    return _raise_or_return(environment.check_env(env), raises)


def data(
    path: str | os.PathLike[str], /, env: Any = None, *, raises: bool = True, **options: Any
) -> Diagnosis:
    """Check a dataset for missing ends, rows out of order, NaN, and actions outside their bounds.

    `env` has the spaces and the time limit to hold it to, and `options` are `data_options`.
    Findings raise `CheckFailed` if `raises`.

    Examples:
        >>> np.savez("log.npz", observations=[[0.0], [np.nan]], actions=[0, 1], rewards=[0, 1])
        >>> purerl.check.data("log.npz", raises=False).findings[0].id
        'data-not-finite'
    """
    return _raise_or_return(diagnose_data(path, env, options), raises)


def agent(train_fn: Function, *, continuous: bool = False, raises: bool = True) -> Diagnosis:
    """Run your training code on the probe tasks, and name the first ability that fails.

    Args:
        train_fn: Takes `gamma`, and `env`, `env_id` or `make_env`. Trains a new agent, and returns
            a function from NumPy observations `[B, 1]` to action values `[B, 2]` or state values.
        continuous: Whether the action is one number in [−1, 1], not one of two.

    Examples:
        >>> def train(env, gamma):
        ...     return my_dqn(env, gamma, steps=5_000).q_values
        >>> purerl.check.agent(train)  # doctest: +SKIP
    """
    return _raise_or_return(probes.check_agent(train_fn, continuous), raises)


def run(target: Any, /, *, raises: bool = True) -> Diagnosis:
    """Diagnose a training run from its logged metrics and hyperparameters.

    `target` is a `Run`, a run folder, another library's log file or folder, or a `Monitor`.
    Findings raise `CheckFailed` if `raises`.

    Examples:
        >>> rows = [(step, 0.5 if step < 10 else np.nan) for step in range(20)]
        >>> np.savetxt("progress.csv", rows, "%g", ",", header="step,loss", comments="")
        >>> purerl.check.run("progress.csv", raises=False).findings[0].id
        'not-finite'
    """
    if isinstance(target, Monitor):
        return _raise_or_return(target.diagnose(), raises)
    if not isinstance(path := getattr(target, "path", target), str | os.PathLike):
        raise InputError(f"A run, a path or a monitor is needed, not {target!r}.")
    if not (path := Path(path).expanduser()).exists():
        raise InputError(f"There is no file or folder {path}.")
    if (path / "run.json").is_file():
        return _raise_or_return(diagnose_folder(RunFolder.existing(path)), raises)
    from purerl.doctor import logs  # pandas is slow to import

    return _raise_or_return(logs.diagnose_log(path), raises)


def script(
    path: str | os.PathLike[str],
    /,
    args: Sequence[str] = (),
    *,
    seconds: float | None = None,
    raises: bool = True,
    unprotected: bool = False,
    stdin: bytes = b"",
) -> Diagnosis:
    """Run a training script or notebook, and say why it does not learn. Its writes are discarded.

    Args:
        args: The script's own arguments.
        seconds: The most time to take. The first 30 are for watching, and by default 300 more for
            experiments.
        unprotected: Run it even on a system that cannot keep it from changing your files.
        stdin: What the script reads as its input.

    Raises:
        RunError: If it fails, hangs or asks for input before anything is found.

    Examples:
        >>> purerl.check.script("train.py", ["--seed", "1"], seconds=60)  # doctest: +SKIP
    """
    if isinstance(args, str) or not (seconds is None or seconds > 0):
        raise InputError("args should be a list of arguments, and seconds a positive number.")
    file, arguments = Path(path).expanduser(), list(map(str, args))
    diagnosis = launch.check_script(file, arguments, seconds, unprotected, stdin)
    return _raise_or_return(diagnosis, raises)


def _raise_or_return(diagnosis: Diagnosis, raises: bool) -> Diagnosis:
    if raises and not diagnosis:
        raise CheckFailed(diagnosis)
    return diagnosis
