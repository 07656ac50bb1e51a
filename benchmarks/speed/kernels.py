"""Time the pure functions against rlax's and Flashbax's, on JAX's default device.

    .venv-peers/bin/python -m benchmarks.speed.kernels --json result.json

Every function runs many times within one compiled loop, as in training, so dispatch is not timed.
The libraries are timed alternately, and the median is reported. Results must agree with rlax's.
"""

import argparse
import functools
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.common import write
from purerl import losses, returns
from purerl.replay import Priorities

CALLS, TURNS = 64, 15
LENGTH, ENVS, ROWS, ACTIONS, BATCH = 128, 64, 512, 18, 32
Sides = dict[str, Callable[..., Any]]


def race(sides: dict[str, tuple[Callable[[], Any], int]]) -> dict[str, Any]:
    """Return each library's median microseconds per call, and the best peer's time over purerl's.

    `sides` maps a library to a function and the number of calls that the function makes.
    """
    times: dict[str, list[float]] = {name: [] for name in sides}
    for _ in range(TURNS + 1):
        for name, (function, calls) in sides.items():
            start = time.perf_counter()
            jax.block_until_ready(function())
            times[name].append((time.perf_counter() - start) / calls * 1e6)
    medians = {name: round(statistics.median(turns[1:]), 2) for name, turns in times.items()}
    peers = [value for name, value in medians.items() if name != "purerl"]
    ratio = {"ratio": round(min(peers) / medians["purerl"], 2)} if peers else {}
    return {"microseconds": medians, **ratio}


def array_kernels() -> Iterator[tuple[str, Sides, list[Any]]]:
    """Yield the name, the purerl and rlax versions, and the arguments of each function to time."""
    import rlax

    random = np.random.default_rng(0)

    def normal(*shape: int) -> Any:
        return jnp.asarray(random.normal(size=(CALLS, *shape)), jnp.float32)

    def by_env(function: Callable[..., Any]) -> Callable[..., Any]:
        return jax.vmap(function, 1, 1)

    # rlax has no flag for a time limit, so every episode here ends by termination.
    discounts = 0.99 * (normal(LENGTH, ENVS) < 2)
    steps = [normal(LENGTH, ENVS), discounts, normal(LENGTH + 1, ENVS)]
    gae = {
        "purerl": lambda r, d, v: returns.gae(r, d, v[:-1], v[1:], d == 0, 0.95),
        "rlax": by_env(
            lambda r, d, v: rlax.truncated_generalized_advantage_estimation(r, d, 0.95, v)
        ),
    }
    yield f"GAE, {LENGTH} × {ENVS}", gae, steps
    n_step = {
        "purerl": lambda r, d, v: returns.n_step_returns(r, d, v[1:], d == 0, 5),
        "rlax": by_env(lambda r, d, v: rlax.n_step_bootstrapped_returns(r, d, v[1:], 5)),
    }
    yield f"5-step targets, {LENGTH} × {ENVS}", n_step, steps

    action = jnp.asarray(random.integers(ACTIONS, size=(CALLS, ROWS)), jnp.int32)
    q, next_q, online = (normal(ROWS, ACTIONS) for _ in range(3))
    double_q = {
        "purerl": jax.grad(lambda *x: losses.huber_loss(losses.double_q_learning_error(*x))),
        "rlax": jax.grad(lambda *x: rlax.huber_loss(jax.vmap(rlax.double_q_learning)(*x)).mean()),
    }
    arguments = [q, action, normal(ROWS), jnp.full((CALLS, ROWS), 0.99), next_q, online]
    yield f"Double Q loss and gradient, {ROWS} × {ACTIONS}", double_q, arguments
    clipped = {
        "purerl": jax.grad(lambda new, old, a: losses.clipped_surrogate_loss(new, old, a, 0.2)),
        "rlax": jax.grad(
            lambda new, old, a: rlax.clipped_surrogate_pg_loss(jnp.exp(new - old), a, 0.2)
        ),
    }
    yield f"PPO loss and gradient, {ROWS}", clipped, [normal(ROWS) / 5 for _ in range(3)]


def race_arrays(sides: Sides, arguments: list[Any]) -> dict[str, Any]:
    """Check that the purerl and rlax versions of a function agree, and then time both."""
    loops = {
        name: functools.partial(jax.jit(lambda x, f=f: jax.lax.map(lambda x: f(*x), x)), arguments)
        for name, f in sides.items()
    }
    np.testing.assert_allclose(loops["purerl"](), loops["rlax"](), rtol=1e-4, atol=1e-4)
    return race({name: (loop, CALLS) for name, loop in loops.items()})


def race_priorities(rows: int, alone: bool = False) -> dict[str, Any]:
    """Time sampling 32 of `rows` priorities and updating them, against Flashbax unless `alone`.

    The new priorities depend on the sample, as in training. Otherwise Flashbax's tree would be
    copied in each call.
    """

    def ours(state: Priorities, key: jax.Array, new: jax.Array) -> tuple[Any, Any]:
        index, probability = state.sample(key, BATCH)
        return state.update(index, new + probability), probability

    def theirs(set_batch: Any, state: Any, key: jax.Array, new: jax.Array) -> tuple[Any, Any]:
        index = sum_tree.stratified_sample(state, BATCH, key)
        probability = sum_tree.get_batch(state, index) / state.nodes[0]
        return set_batch(state, index, (new + probability) ** 0.6), probability

    def looped(step: Any, state: Any, calls: int) -> tuple[Callable[[], Any], int]:
        inputs = jax.random.split(jax.random.key(1), calls), priorities[: calls * BATCH]
        inputs = inputs[0], inputs[1].reshape(calls, BATCH)

        @functools.partial(jax.jit, donate_argnums=0)
        def loop(state: Any, inputs: Any) -> Any:
            return jax.lax.scan(lambda state, x: step(state, *x), state, inputs)

        def call() -> Any:
            nonlocal state
            state, probabilities = loop(state, inputs)
            return probabilities

        return call, calls

    priorities = jax.random.uniform(jax.random.key(0), (rows,), minval=0.01)
    own = {"purerl": looped(ours, jax.jit(Priorities.create)(priorities, 0.6), CALLS)}
    if alone:
        return race(own)
    from flashbax.buffers import sum_tree

    full = jax.jit(lambda p: sum_tree.set_batch_bincount(sum_tree.init(rows), jnp.arange(rows), p))
    few = max(1, min(CALLS, 10**6 // rows))  # this mode passes over the whole tree
    return race(
        {
            **own,
            "Flashbax, scan": looped(
                functools.partial(theirs, sum_tree.set_batch_scan), full(priorities**0.6), CALLS
            ),
            "Flashbax, bincount": looped(
                functools.partial(theirs, sum_tree.set_batch_bincount), full(priorities**0.6), few
            ),
        }
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--json", type=Path, help="where to write the results")
    options = parser.parse_args()
    races = {name: functools.partial(race_arrays, *rest) for name, *rest in array_kernels()}
    for rows in (10**4, 10**5, 10**6, 10**7):
        name = f"Prioritised sample and update of {BATCH}, {rows:,} rows"
        races[name] = functools.partial(race_priorities, rows)
    results = {}
    for name, run in races.items():
        results[name] = run()
        print(name, results[name], flush=True)
    if options.json:
        write(options.json, "kernels.py", {"kernels": results})


if __name__ == "__main__":
    main()
