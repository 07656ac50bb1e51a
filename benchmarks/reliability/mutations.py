"""Inject faults into a copy of the source, one at a time, and check that the tests catch each.

    python -m benchmarks.reliability.mutations [WORD]

A word selects the faults whose names contain it. The exit status is 1 if any fault goes uncaught.
"""

import concurrent.futures
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.common import RESULTS, ROOT, write

# The tests that are run for a fault in each file.
TESTS = {
    "returns.py": "test_returns.py replay/test_ring.py",
    "losses.py": "test_losses.py",
    "replay/ring.py": "replay/test_ring.py",
    "replay/priorities.py": "replay/test_priorities.py",
    "types.py": "envs/test_in_jax.py agents/test_actor_critic.py",
    "envs/envpool/env.py": "envs/test_protocol.py",
    "envs/jax/env.py": "envs/test_protocol.py",
    "envs/gymnasium/worker.py": "envs/test_protocol.py",
    "loops/state.py": "loops/test_trainer.py",
}
# A name, a file, and the text before and after.
FAULTS = [
    (
        "GAE runs through an end",
        "returns.py",
        "jnp.where(ends, 0, discount * lam * later)",
        "discount * lam * later",
    ),
    ("GAE decays by λ alone", "returns.py", "discount * lam * later", "lam * later"),
    ("GAE runs forward", "returns.py", "reverse=True", "reverse=False"),
    ("n-step returns are one short", "returns.py", "fori_loop(1, min", "fori_loop(2, min"),
    ("n-step returns wrap round", "returns.py", "stop = stop.at[-1].set(True)", "pass"),
    (
        "A window discounts once",
        "returns.py",
        "going, discount * next_discount,",
        "going, next_discount,",
    ),
    ("λ-returns lack the value", "returns.py", "last, lam) + values", "last, lam)"),
    ("Double Q picks by the target", "losses.py", "argmax(next_q_online,", "argmax(next_q,"),
    ("A gradient reaches the target", "losses.py", "stop_gradient(target) - _of", "target - _of"),
    ("PPO takes the larger term", "losses.py", "clipped, limit, ratio", "clipped, ratio, limit"),
    ("The value clip takes the better", "losses.py", "jnp.maximum(losses,", "jnp.minimum(losses,"),
    ("Entropy is punished", "losses.py", "weighted_mean(-entropy", "weighted_mean(entropy"),
    ("Atoms are not discounted", "losses.py", "discount[..., None] * support", "support"),
    (
        "Reset steps are drawn",
        "replay/ring.py",
        "[~steps.last[:-1], jnp",
        "[steps.last[:-1] | True, jnp",
    ),
    ("A window passes the newest row", "replay/ring.py", " | (ahead == self.head)", ""),
    ("next_obs is always n on", "replay/ring.py", "(row + length) % rows", "(row + n_step) % rows"),
    (
        "Stacks join two episodes",
        "replay/ring.py",
        "jnp.where(self.last[before, env], stack[0], before)",
        "before",
    ),
    ("Weights have the wrong sign", "replay/priorities.py", "jnp.exp(beta *", "jnp.exp(-beta *"),
    ("An update ignores α", "replay/priorities.py", "_mass(raw[node], self.alpha)", "raw[node]"),
    (
        "Reset steps are learnt from",
        "types.py",
        "valid=~steps.last[:-1]",
        "valid=steps.last[:-1] | True",
    ),
    ("Rewards are a row early", "types.py", "reward=steps.reward[1:]", "reward=steps.reward[:-1]"),
    (
        "A time limit terminates",
        "envs/envpool/env.py",
        "(~terminated).astype",
        "(~(terminated | truncated)).astype",
    ),
    (
        "The time limit is one late",
        "envs/jax/env.py",
        "(elapsed >= self._limit",
        "(elapsed > self._limit",
    ),
    (
        "A time limit does not reset",
        "envs/gymnasium/worker.py",
        "terminated or truncated",
        "terminated",
    ),
    (
        "Scores carry over",
        "loops/state.py",
        "jnp.where(row[0], a + b, 0)",
        "a + b",
    ),
    (
        "Memory outlives an episode",
        "loops/state.py",
        "where_rows(last, agent",
        "where_rows(last & False, agent",
    ),
]


def catcher(fault: tuple[str, str, str, str]) -> str | None:
    """Return the name of the first test that fails with this fault injected, or None."""
    name, file, before, after = fault
    with tempfile.TemporaryDirectory() as copy:
        for part in ("purerl", "tests", "configs"):
            shutil.copytree(ROOT / part, Path(copy, part))
        shutil.copy(ROOT / "pyproject.toml", copy)
        source = (path := Path(copy, "purerl", file)).read_text(encoding="utf-8")
        if source.count(before) != 1:
            raise SystemExit(f"{name}: {file} should have {before!r} once.")
        path.write_text(source.replace(before, after), encoding="utf-8")
        tests = [f"tests/{word}" if word.endswith(".py") else word for word in TESTS[file].split()]
        line = [sys.executable, "-m", "pytest", "-x", "-q", "--tb=no", *tests]
        variables = os.environ | {"PYTHONPATH": copy}
        output = subprocess.run(
            line, cwd=copy, env=variables, capture_output=True, text=True
        ).stdout
    failed = re.search(r"(?m)^FAILED (\S+?::\w+)", output)
    print(f"{name}: {failed[1] if failed else 'NOT CAUGHT'}", flush=True)
    return failed and failed[1]


if __name__ == "__main__":
    chosen = [fault for fault in FAULTS if all(word in fault[0] for word in sys.argv[1:])]
    with concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as threads:
        caught = dict(zip([name for name, *_ in chosen], threads.map(catcher, chosen), strict=True))
    if chosen == FAULTS:
        write(RESULTS / "reliability/mutations.json", "mutations.py", {"caught_by": caught})
    sys.exit(None in caught.values())
