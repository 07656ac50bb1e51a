import subprocess
import sys
from pathlib import Path

import flax.linen as nn
import gymnasium
import jax
import numpy as np
import onnxruntime
import pytest
from gymnasium import spaces

import purerl
from purerl import InputError
from tests.helpers import invoke, tiny
from tests.manual import ROOT
from tests.tasks import Jobs

pytestmark = pytest.mark.long

RANDOM = np.random.default_rng(0)


def exported(env, agent, **keys):
    """An untrained run with all its numbers moved, as training would, and its model."""
    run = purerl.Run(agent, env, progress=False, num_envs=8, **keys)
    run.close()

    def moved(x):
        return x + RANDOM.uniform(0, 0.3, x.shape) * RANDOM.choice([-1, 1], x.shape) / 3

    fields = {k: getattr(run.state, k, None) for k in ("params",)}
    run._state = run.state.replace(**{k: jax.tree.map(moved, v) for k, v in fields.items() if v})
    return run, onnxruntime.InferenceSession(run.export("policy.onnx"))


@pytest.mark.parametrize(
    ("env", "agent"),
    [
        ("Acrobot-v1", purerl.DQN(dueling=True, capacity=99, layer_norm=True, normalize_obs=True)),
        (
            "purerl/Catch-v0",
            purerl.IQN(torso="btr", widths=[8], noisy=True, dueling=True, capacity=99),
        ),
        ("Pendulum-v1", purerl.TD3(capacity=99, torso="simba", widths=[8])),
        ("Pendulum-v1", purerl.TQC(capacity=99)),
        ("Pendulum-v1", purerl.CrossQ(capacity=99, critic_widths=[8])),
        ("Acrobot-v1", purerl.Rainbow(capacity=99)),
        ("purerl/Catch-v0", purerl.PQN(torso="impala")),
        ("Acrobot-v1", purerl.A3C(normalize_obs=True)),
        ("Pendulum-v1", purerl.A2C(torso=nn.remat(purerl.networks.MLP)())),
        ("Pendulum-v1", purerl.A2C()),
        ("Pendulum-v1", purerl.PPO(normalize_obs=True)),
        ("Pendulum-v1", purerl.SAC(capacity=99, normalize_obs=True)),
    ],
    ids=lambda value: type(value).__name__,
)
def test_every_agent_gives_the_actions_of_act_in_a_batch_of_any_size(env, agent):
    run, model = exported(env, agent)
    spec = run.state.spec
    for size in (1, 37):
        obs = RANDOM.uniform(0, 255, (size, *spec.obs_shape)) if spec.has_images else None
        obs = RANDOM.normal(0, 3, (size, *spec.obs_shape)) if obs is None else obs
        action, *rest = model.run(None, {"obs": (obs := obs.astype(spec.obs_dtype))})
        np.testing.assert_allclose(action, run.act(obs), atol=1e-4)
        assert (action.dtype, len(rest)) == (spec.action_dtype, spec.discrete)
        if hasattr(agent, "epsilon"):
            np.testing.assert_allclose(rest[0], run.values(obs), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(("env", "cell"), [("Acrobot-v1", "gru"), ("Pendulum-v1", "lstm")])
def test_a_recurrent_policy_takes_and_returns_its_memory(env, cell):
    run, model = exported(env, purerl.RecurrentPPO(cell=cell, memory_size=5))
    names = [each.name for each in model.get_inputs()[1:]]
    theirs, ours = [np.zeros((3, 5), np.float32) for _ in names], None
    for obs in RANDOM.normal(size=(4, 3, *run.state.spec.obs_shape)).astype(np.float32):
        action, *rest = model.run(None, {"obs": obs, **dict(zip(names, theirs, strict=True))})
        (wanted, ours), theirs = run.act_with_memory(obs, ours), rest[-len(names) :]
        np.testing.assert_allclose(action, wanted, atol=1e-4)
        np.testing.assert_allclose(theirs, jax.tree.leaves(ours), atol=1e-4)


@pytest.mark.parametrize(("source", "agent"), [("info", purerl.DQN()), ("obs", purerl.PPO())])
def test_a_mask_is_an_input(source, agent):
    _, model = exported(Jobs, agent, action_mask=True, env_options={"source": source})
    obs, mask = np.ones((4, 2, 2), np.float32), np.eye(4, dtype=bool)
    inputs = {"obs.lengths": obs, "obs.action_mask": mask.astype(np.float32)}
    action, scores = model.run(
        None, inputs if source == "obs" else {"obs": obs, "action_mask": mask}
    )
    assert action.tolist() == [0, 1, 2, 3]
    assert (np.isneginf(scores) == ~mask).all()


def test_a_mask_that_only_the_critic_sees_is_an_input_and_values_need_it():
    keys = {"env_options": {"source": "obs"}, "critic_only": "action_mask"}
    run, model = exported(Jobs, purerl.PPO(), action_mask=True, **keys)
    obs, mask = {"lengths": np.ones((4, 2, 2), np.float32)}, np.eye(4, dtype=bool)
    (action,) = model.run(["action"], {"obs.lengths": obs["lengths"], "action_mask": mask})
    assert action.tolist() == run.act(obs, mask=mask).tolist() == [0, 1, 2, 3]
    assert run.values(obs | {"action_mask": mask}).shape == (4,)
    with pytest.raises(InputError, match=r"needs obs\['action_mask'\] or mask="):
        run.act(obs)
    with pytest.raises(InputError, match="obs has no 'action_mask'"):
        run.values(obs)


class Mixed(gymnasium.Env):
    observation_space = spaces.Dict(
        image=spaces.Box(0, 255, (8, 8, 3), np.uint8),
        rest=spaces.Tuple([spaces.Discrete(3, start=2), spaces.MultiDiscrete([2, 4])]),
    )
    action_space = spaces.MultiDiscrete([2, 3], start=[5, -1])

    def reset(self, *, seed=None, options=None):
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), 0.0, True, False, {}


def test_each_part_of_an_observation_is_an_input():
    run, model = exported(Mixed, purerl.PPO())
    space = gymnasium.vector.utils.batch_space(Mixed.observation_space, 9)
    space.seed(0)
    obs = jax.tree.map(lambda x: x if x.dtype == np.uint8 else x.astype(np.int32), space.sample())
    names = "obs.image", "obs.rest.0", "obs.rest.1"
    action, logits = model.run(None, dict(zip(names, jax.tree.leaves(obs), strict=True)))
    assert (action.tolist(), logits.shape) == (run.act(obs).tolist(), (9, 2, 3))


class Own(nn.Module):
    odd: bool = False

    @nn.compact
    def __call__(self, obs, train=False):
        x = nn.BatchNorm(use_running_average=not train)(nn.Dense(8)(obs.reshape(len(obs), -1)))
        x = nn.Dropout(0.5, deterministic=not train)(nn.gelu(x))
        return jax.pure_callback(np.sin, x, x, vmap_method="expand_dims") if self.odd else x


def test_a_module_of_ones_own_is_written_in_evaluation_mode_or_refused():
    run, model = exported("Acrobot-v1", purerl.DQN(torso=Own(), capacity=99))
    obs = RANDOM.normal(size=(5, 6)).astype(np.float32)
    np.testing.assert_allclose(model.run(["values"], {"obs": obs})[0], run.values(obs), atol=1e-4)
    before = Path("policy.onnx").read_bytes()
    with pytest.raises(InputError, match="cannot be written as ONNX"):
        exported("Acrobot-v1", purerl.DQN(torso=Own(odd=True), capacity=99))
    with pytest.raises(InputError, match="half is for"):
        run.export("policy.onnx", half=True)
    assert Path("policy.onnx").read_bytes() == before


def test_the_kept_pong_policy_plays_without_jax():
    invoke("export", ROOT / "benchmarks/policies/pong.npz", "--out", "pong.onnx")
    code = "import sys; sys.modules['jax'] = None\n"
    code += "from benchmarks.scores.plain_gymnasium import main; main(*sys.argv[1:])"
    line = [sys.executable, "-c", code, Path("pong.onnx").absolute(), "Pong", "1"]
    done = subprocess.run(line, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert float(done.stdout.split()[0]) >= 10


def test_a_missing_converter_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "jax2onnx", None)
    with pytest.raises(InputError, match=r"pip install '\.\[onnx\]'"):
        tiny("purerl/CartPole-v1", purerl.Run).export("policy.onnx")
