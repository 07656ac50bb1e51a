"""Which device a run takes. JAX's answer stands in for a GPU."""

import os
import types

import jax
import pytest

from purerl import InputError
from purerl.config import devices
from purerl.config.resolve import resolve


@pytest.fixture
def _a_gpu(monkeypatch):
    monkeypatch.setattr(
        devices, "choose_device", lambda name: types.SimpleNamespace(platform="gpu")
    )
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")


@pytest.mark.usefixtures("_a_gpu")
@pytest.mark.parametrize(
    ("preset", "overrides", "chosen"),
    [
        ("ppo-cartpole", {}, "cpu"),
        ("ppo-cartpole", {"device": "gpu"}, "gpu"),
        ("ppo-cartpole", {"devices": 2}, "auto"),
        ("ppo-cartpole", {"env": "purerl/CartPole-v1"}, "auto"),
        ("ppo-cartpole", {"agent.widths": [256, 256]}, "auto"),
        ("ppo-pong", {}, "auto"),
    ],
)
def test_only_a_small_network_on_a_host_simulator_stays_on_the_cpu(preset, overrides, chosen):
    assert devices.training_device(resolve(preset, overrides)) == chosen


@pytest.mark.usefixtures("_a_gpu")
def test_a_run_that_stays_on_the_cpu_says_so():
    assert "device=gpu" in devices.device_note(jax.devices("cpu")[0])


@pytest.mark.skipif(jax.default_backend() == "gpu", reason="there is a GPU")
def test_a_missing_gpu_is_an_error_with_the_install_command():
    with pytest.raises(InputError, match=r'pip install "jax\[cuda13\]"'):
        devices.choose_device("gpu")


@pytest.mark.parametrize(
    ("given", "preallocate"),
    [
        ({}, "false"),
        ({"XLA_PYTHON_CLIENT_PREALLOCATE": "true"}, "true"),
        ({"XLA_CLIENT_MEM_FRACTION": "0.2"}, None),
    ],
)
def test_a_run_takes_gpu_memory_as_it_needs_it_unless_told_otherwise(
    given, preallocate, monkeypatch
):
    monkeypatch.setattr(os, "environ", dict(given))
    devices.choose_device("cpu")
    assert os.environ.get("XLA_PYTHON_CLIENT_PREALLOCATE") == preallocate
