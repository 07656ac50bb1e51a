"""Four virtual CPU devices, in one process and in two that meet on loopback."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import purerl
from purerl import A3C, PPO, InputError, Trainer, envs
from purerl.store.folder import RunFolder
from tests.helpers import command_line, free_port


def on_hosts(hosts, line, devices=4):
    """The first host's output."""
    variables = os.environ | {"JAX_NUM_CPU_DEVICES": str(devices // hosts), "JAX_PLATFORMS": "cpu"}
    meeting = ["--coordinator", f"127.0.0.1:{free_port()}", "--hosts", str(hosts), "--host"]
    lines = [line] if hosts == 1 else [[*line, *meeting, str(host)] for host in range(hosts)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    processes = [subprocess.Popen(each, env=variables, **pipes) for each in lines]
    try:
        outputs = [process.communicate(timeout=300)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0] * hosts, outputs
    return outputs[0]


@pytest.mark.parametrize("hosts", [1, 2])
def test_an_update_is_that_of_one_device_and_each_computes_its_share(hosts):
    output = on_hosts(hosts, [sys.executable, Path(__file__).with_name("same_update.py")])
    found = json.loads(next(line for line in output.splitlines() if line.startswith("{")))
    for result in found.values():
        assert result["gap"] < 1e-5 < 1e-3 < result["moved"]
    assert len(set(found["ppo"]["valid"])) > 1
    assert found["ppo"]["rows"] == [64, 256]
    assert found["ppo"]["work"] < 0.3


@pytest.mark.parametrize(("hosts", "env"), [(1, "CartPole-v1"), (2, "purerl/CartPole-v1")])
def test_ppo_learns_cartpole(hosts, env):
    devices = 4 // hosts
    settings = [f"env={env}", f"devices={devices}", "steps=24000", "eval.every=0", "doctor=false"]
    on_hosts(hosts, command_line("train", "ppo-cartpole", *settings, "--out", "run"), devices)
    summary = RunFolder("run").read_summary()
    assert summary["return_mean"] > 200  # chance is 22
    assert summary["updates"] == 24 * 8 * 4  # as on one device


@pytest.mark.parametrize(("hosts", "env"), [(1, "purerl/CartPole-v1"), (2, "CartPole-v1")])
def test_prioritised_dqn_learns_cartpole_across_a_checkpoint(hosts, env):
    devices = 4 // hosts
    settings = [f"env={env}", f"devices={devices}", "steps=12000", "stop.episodes=150"]
    settings += ["eval.every=3000", "eval.final_episodes=20", "max_episode_steps=200"]
    on_hosts(hosts, command_line("train", "dqn-cartpole-per", *settings, "--out", "run"), devices)
    assert RunFolder("run").read_summary()["stopped_by"] == "episodes"
    on_hosts(hosts, command_line("resume", "run", "stop.episodes=null"), devices)
    run = purerl.load("run")  # on one device
    # Had a device's replay been lost, there would have been a second warm-up.
    assert run.summary["updates"] == (run.summary["steps"] - 1000) // 4
    assert run.evaluate()["return_mean"] == run.summary["return_mean"] > 120


@pytest.mark.parametrize(
    ("agent", "num_envs", "settings", "message"),
    [
        (PPO(), 6, {"devices": 4}, "multiple of devices, 4, not 6"),
        (PPO(), 8, {"devices": 4}, "finds 1. JAX_NUM_CPU_DEVICES=4"),
        (PPO(), 8, {"devices": 2, "loop": "pipelined"}, "needs the fused loop"),
        (A3C(workers=8), 8, {"devices": 2}, "each of the 2 devices.*agent.workers"),
    ],
)
def test_what_cannot_be_shared_is_refused(agent, num_envs, settings, message):
    with pytest.raises(InputError, match=message):
        Trainer(agent, envs.make("purerl/CartPole-v1", num_envs), **settings)
