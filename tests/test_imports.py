"""What a command imports: those that only read logs do not wait for JAX."""

import subprocess
import sys

import pytest

import purerl
from purerl.agents.base import algorithms
from purerl.config.yaml_io import title


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    for seed in (0, 1):
        keys = {"env": "purerl/CartPole-v1", "steps": 500, "seed": seed, "agent.widths": []}
        purerl.train("a2c", out=folder / str(seed), progress=False, **keys)
    rows = "".join(f"{1000 * i},{i}\n" for i in range(99))
    (folder / "log.csv").write_text(f"time/total_timesteps,rollout/ep_rew_mean\n{rows}")
    return folder


@pytest.mark.parametrize("arguments", ["plot 0", "compare 0 1", "doctor log.csv"])
def test_a_command_runs_without_jax(runs, arguments):
    script = """if True:
        import sys
        from purerl.cli import main
        try:
            main()
        finally:
            assert "jax" not in sys.modules
    """
    subprocess.run([sys.executable, "-c", script, *arguments.split()], cwd=runs, check=True)


@pytest.mark.parametrize(("first", "frozen"), [("sys", True), ("jax", False)])
def test_only_a_fresh_command_spares_its_imports_the_garbage_collector(runs, first, frozen):
    script = f"""if True:
        import gc, {first}
        from purerl.cli import main
        try:
            main()
        finally:
            assert gc.isenabled() and (gc.get_freeze_count() > 0) is {frozen}
    """
    subprocess.run([sys.executable, "-c", script, "resume", "0"], cwd=runs, check=True)


def test_a_title_has_each_agents_class_name():
    for name, kind in algorithms().items():
        assert title({"algorithm": name, "env": "X-v0"}) == f"{kind.__name__} on X-v0"
