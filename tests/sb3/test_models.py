"""Models that Stable-Baselines3 trains and saves here, and its own `predict` as the reference."""

import base64
import json
import pickle
import subprocess
import sys
import zipfile
from pathlib import Path

import gymnasium
import jax
import numpy as np
import pytest
import sb3_contrib
import stable_baselines3 as sb3
import torch
from gymnasium import spaces
from sb3_contrib.common.wrappers import TimeFeatureWrapper
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.torch_layers import FlattenExtractor
from stable_baselines3.common.vec_env import VecNormalize

import purerl
from purerl import InputError
from purerl.sb3 import pickles
from purerl.sb3.model import read_model
from tests.helpers import invoke

VECTOR, PIXELS = spaces.Box(-50, 50, (3,)), spaces.Box(0, 255, (44, 36, 3), np.uint8)
LOPSIDED = spaces.Box(np.float32([0, -3]), np.float32([4, -1]))
PARTS = [("speed", VECTOR), ("camera", PIXELS), ("room", spaces.Discrete(4))]
BRIEF = {"eval": {"final_episodes": 2, "episodes": 1}, "progress": False}


class Noise(gymnasium.Env):
    def __init__(self, observations, actions):
        self.observation_space, self.action_space = observations, actions

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        self.steps = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        self.steps += 1
        return self.observation_space.sample(), float(np.sum(action)), False, self.steps == 5, {}


def trained(kind, env, policy="MlpPolicy", normalize=None, shaken=True, **settings):
    """Train a model briefly, and save it as `model.zip`."""
    vector = make_vec_env(env, seed=0)
    vector = vector if normalize is None else VecNormalize(vector, **normalize)
    on_policy = issubclass(kind, sb3.common.on_policy_algorithm.OnPolicyAlgorithm)
    usual = {"n_steps": 8} if on_policy else {"learning_starts": 8, "buffer_size": 50}
    usual |= {} if kind is sb3.A2C else {"batch_size": 4}
    model = kind(policy, vector, seed=0, **usual | settings).learn(16)
    for parameter in model.policy.parameters() if shaken else ():  # so that actions vary
        parameter.data += torch.randn_like(parameter) / parameter[0].numel() ** 0.5
    if shaken and kind in (sb3.PPO, sb3.DQN):
        center(model, model.policy.action_net if on_policy else model.q_net.q_net[-1])
    if shaken:
        model.ep_info_buffer.clear()  # those were the returns of other weights
    model.save("model")
    if normalize is not None:
        vector.save("vecnormalize.pkl")
    return model, vector


def center(model, layer):
    """Give a layer's outputs a mean of 0. Pixels of noise would else all get one action."""
    outputs = []
    hook = layer.register_forward_hook(lambda _, __, output: outputs.append(output))
    model.predict(observations(model.observation_space), deterministic=True)
    hook.remove()
    layer.bias.data -= outputs[0].mean(0)


def observations(space, count=64):
    space.seed(1)
    return jax.tree.map(
        lambda *rows: np.stack(rows),
        *(dict(x) if isinstance(x, dict) else x for x in (space.sample() for _ in range(count))),
    )


def their_values(model, obs, action):
    with torch.no_grad():
        obs, policy = model.policy.obs_to_tensor(obs)[0], model.policy
        if hasattr(policy, "predict_values"):
            return policy.predict_values(obs)[:, 0].numpy()
        if hasattr(policy, "q_net"):
            return policy.q_net(obs).numpy()
        if hasattr(policy, "quantile_net"):
            return policy.quantile_net(obs).mean(1).numpy()
        q = policy.critic(obs, torch.tensor(policy.scale_action(action), dtype=torch.float32))
        return (q.mean((1, 2)) if torch.is_tensor(q) else torch.cat(q, 1).min(1)[0]).numpy()


def layers(**more):
    return {"policy_kwargs": more}


CASES = {
    "PPO with two widths and VecNormalize": (
        *(sb3.PPO, VECTOR, LOPSIDED, "MlpPolicy"),
        layers(net_arch={"pi": [8], "vf": [6, 5]}) | {"normalize": {}},
    ),
    "PPO with squashed gSDE": (
        *(sb3.PPO, VECTOR, LOPSIDED, "MlpPolicy"),
        layers(squash_output=True, activation_fn=torch.nn.GELU) | {"use_sde": True},
    ),
    "PPO with a CNN": (sb3.PPO, PIXELS, spaces.Discrete(5), "CnnPolicy", {}),
    "PPO on a Dict": (sb3.PPO, spaces.Dict(PARTS), LOPSIDED, "MultiInputPolicy", {}),
    "A2C with several choices": (
        *(sb3.A2C, spaces.Discrete(9), spaces.MultiDiscrete([2, 4, 3]), "MlpPolicy"),
        layers(activation_fn=torch.nn.LeakyReLU),
    ),
    "A2C with switches, on bytes": (
        *(sb3.A2C, spaces.Box(0, 255, (6,), np.uint8), spaces.MultiBinary(3), "MlpPolicy"),
        layers(activation_fn=torch.nn.ReLU),
    ),
    "DQN on flattened pixels": (sb3.DQN, PIXELS, spaces.Discrete(5), "MlpPolicy", {}),
    "DQN with a CNN, channels first": (
        *(sb3.DQN, spaces.Box(0, 255, (2, 36, 44), np.uint8), spaces.Discrete(5), "CnnPolicy"),
        layers(net_arch=[7], activation_fn=torch.nn.Tanh),
    ),
    "QR-DQN": (sb3_contrib.QRDQN, VECTOR, spaces.Discrete(3), "MlpPolicy", layers(n_quantiles=4)),
    "SAC with VecNormalize on a Dict": (
        *(sb3.SAC, spaces.Dict(PARTS[::2]), LOPSIDED, "MultiInputPolicy"),
        {"normalize": {"norm_obs_keys": ["speed"]}, "ent_coef": 0.1},
    ),
    "SAC with gSDE": (sb3.SAC, VECTOR, LOPSIDED, "MlpPolicy", {"use_sde": True}),
    "TD3": (
        *(sb3.TD3, spaces.Box(-1, 1, (3,)), LOPSIDED, "MlpPolicy"),
        layers(net_arch={"pi": [8, 8], "qf": [9]}),
    ),
    "TD3 with a shared CNN": (
        *(sb3.TD3, PIXELS, LOPSIDED, "CnnPolicy"),
        layers(
            net_arch=[8],
            share_features_extractor=True,
            features_extractor_kwargs={"features_dim": 16},
        ),
    ),
    "DDPG": (sb3.DDPG, spaces.Box(-1, 1, (3,)), LOPSIDED, "MlpPolicy", layers(net_arch=[8])),
    "TQC": (sb3_contrib.TQC, spaces.Box(-1, 1, (3,)), LOPSIDED, "MlpPolicy", layers(net_arch=[8])),
}


@pytest.mark.long
@pytest.mark.parametrize("name", CASES)
def test_a_run_has_the_models_actions_and_values(name):
    kind, seen, actions, policy, settings = CASES[name]
    model, vector = trained(kind, lambda: Noise(seen, actions), policy, **settings)
    run = purerl.import_sb3("model.zip", Noise(seen, actions), **BRIEF)
    obs = observations(seen)
    theirs = vector.normalize_obs(obs) if "normalize" in settings else obs
    wanted = model.predict(theirs, deterministic=True)[0]
    assert len(np.unique(wanted, axis=0)) > 1
    np.testing.assert_allclose(run.act(obs), wanted, atol=1e-4)
    unit = vector.ret_rms.var**0.5 if "normalize" in settings else 1
    values = unit * their_values(model, theirs, wanted)
    np.testing.assert_allclose(run.values(obs), values, rtol=1e-3, atol=1e-3)


@pytest.mark.long
def test_an_imported_run_is_an_ordinary_one_and_needs_no_pytorch():
    schedule = {"learning_rate": 2e-3, "gae_lambda": 0.8, "policy_kwargs": {"log_std_init": -1}}
    model, vector = trained(sb3.PPO, "Pendulum-v1", normalize={}, shaken=False, **schedule)
    script = """if True:
        import sys
        sys.modules["torch"] = sys.modules["stable_baselines3"] = None
        from purerl.cli import main
        main()
    """
    line = "import model env=Pendulum-v1 eval.final_episodes=2 --out run"
    subprocess.run([sys.executable, "-c", script, *line.split()], check=True)
    run, obs = purerl.load("run"), observations(vector.observation_space)
    agent = run.agent
    assert (agent.learning_rate, agent.lam, agent.rollout_length, agent.epochs) == (
        2e-3,
        0.8,
        8,
        10,
    )
    assert run.summary["steps"] == 16
    assert run.summary["return_mean"] < 0
    std = np.exp(agent.policy(run.state, obs)[0].log_std[0])
    assert 2 * std == pytest.approx(model.policy.log_std.exp().item(), rel=1e-3)  # bounds of ±2
    np.testing.assert_array_equal(purerl.load(run.export("policy.npz")).act(obs), run.act(obs))

    later = purerl.resume("run", steps=48, progress=False)
    assert (later.summary["steps"], later.summary["updates"]) == (48, 4 * 2 * 10)


@pytest.mark.long
def test_the_time_feature_is_that_of_sb3_contrib():
    def wrapped():
        return TimeFeatureWrapper(gymnasium.make("Pendulum-v1"))

    both = wrapped(), purerl.envs.TimeFeature(gymnasium.make("Pendulum-v1"))
    assert both[0].observation_space == both[1].observation_space
    np.testing.assert_array_equal(*(env.reset(seed=0)[0] for env in both))
    np.testing.assert_array_equal(*(env.step([1.0])[0] for env in both))

    trained(sb3.A2C, wrapped)
    with pytest.raises(InputError, match=r"wrappers=purerl\.envs:TimeFeature"):
        purerl.import_sb3("model.zip", "Pendulum-v1", **BRIEF)
    Path("config.yml").write_text(
        "!!python/object/apply:collections.OrderedDict\n"
        "- - - env_wrapper\n    - sb3_contrib.common.wrappers.TimeFeatureWrapper\n"
    )
    run = purerl.import_sb3("model.zip", "Pendulum-v1", **BRIEF)
    assert run.config["wrappers"] == ["purerl.envs:TimeFeature"]


class Payload:
    def __reduce__(self):
        return Path.touch, (Path("ran").absolute(),)


def replace_in_zip(name, change):
    with zipfile.ZipFile("model.zip") as archive:
        entries = {each: archive.read(each) for each in archive.namelist()}
    with zipfile.ZipFile("model.zip", "w") as archive:
        for each, data in entries.items():
            archive.writestr(each, change(data) if each == name else data)


def test_no_code_in_the_files_is_run():
    trained(sb3.A2C, "CartPole-v1", normalize={})
    sound = {name: Path(name).read_bytes() for name in ("model.zip", "vecnormalize.pkl")}
    payload = pickle.dumps(Payload())
    entry = {":serialized:": base64.b64encode(payload).decode()}
    for place in ("observation_space", "policy_kwargs", "policy.pth", "vecnormalize.pkl"):
        for name, data in sound.items():
            Path(name).write_bytes(payload if name == place else data)
        if place == "policy.pth":
            replace_in_zip(place, lambda _: 5 * payload)
        elif "." not in place:
            replace_in_zip(
                "data", lambda data, key=place: json.dumps(json.loads(data) | {key: entry})
            )
        with pytest.raises(InputError):
            purerl.import_sb3("model.zip", "CartPole-v1", **BRIEF)
    assert not Path("ran").exists()
    assert not Path("runs").exists()
    pickle.loads(payload)
    assert Path("ran").exists()


@pytest.mark.parametrize("zipped", [True, False])
def test_both_of_pytorchs_formats_are_read(zipped):
    whole = torch.arange(24.0).reshape(4, 6)
    tensors = {"view": whole[1:, ::2].T, "leaf": torch.nn.Parameter(whole[0].double())}
    torch.save(tensors, "saved.pth", _use_new_zipfile_serialization=zipped)
    found = pickles.load_tensors(Path("saved.pth").read_bytes())
    assert {k: x.tolist() for k, x in found.items()} == {k: x.tolist() for k, x in tensors.items()}


class MyExtractor(FlattenExtractor):
    pass


@pytest.mark.parametrize(
    ("kind", "settings", "named"),
    [
        (sb3.PPO, layers(features_extractor_class=MyExtractor), "MyExtractor"),
        (sb3.PPO, layers(activation_fn=torch.nn.Softsign), "Softsign"),
        (sb3.PPO, {"normalize": {"clip_obs": 5}}, "clip_obs=5"),
        (sb3_contrib.RecurrentPPO, {"policy": "MlpLstmPolicy"}, "recurrent"),
        (sb3_contrib.TRPO, {}, "TRPO"),
    ],
)
def test_what_has_no_counterpart_is_refused_by_name(kind, settings, named):
    trained(kind, "CartPole-v1", **settings)
    with pytest.raises(InputError, match=f"{named}.* no counterpart"):
        purerl.import_sb3("model.zip", "CartPole-v1", **BRIEF)


def test_an_off_policy_model_is_refused_without_its_normalizer():
    trained(sb3.SAC, "InvertedPendulum-v5", normalize={})
    Path("vecnormalize.pkl").unlink()
    with pytest.raises(InputError, match="trained with VecNormalize"):
        purerl.import_sb3("model.zip", "InvertedPendulum-v5", **BRIEF)


@pytest.mark.long
def test_another_models_normalizer_is_not_taken_unasked():
    trained(sb3.SAC, "Pendulum-v1", normalize={})
    Path("model.zip").rename("normalised.zip")
    trained(sb3.SAC, "Pendulum-v1")
    with pytest.raises(InputError, match="may be another model's"):
        purerl.import_sb3("model.zip", "Pendulum-v1", **BRIEF)
    assert purerl.import_sb3("normalised.zip", "Pendulum-v1", **BRIEF).agent.normalize_obs


def test_settings_that_are_numpys_scalars_are_read():
    settings = {"n_steps": np.int64(8), "max_grad_norm": np.float32(0.25)}
    trained(sb3.PPO, "CartPole-v1", **settings, normalize_advantage=np.False_)
    values = read_model(Path("model.zip")).values
    assert [values[key] for key in (*settings, "normalize_advantage")] == [8, 0.25, False]


def test_choices_that_do_not_start_at_zero_are_refused():
    def shifted():
        space = gymnasium.spaces.Discrete(2, start=-1)
        return gymnasium.wrappers.TransformAction(gymnasium.make("CartPole-v1"), abs, space)

    for theirs, message in ((shifted, "does not start at 0"), ("CartPole-v1", "was trained on")):
        trained(sb3.PPO, theirs)
        with pytest.raises(InputError, match=message):
            purerl.import_sb3("model.zip", shifted, **BRIEF)


def test_a_model_that_scores_far_below_its_training_is_refused_unless_asked_for():
    trained(sb3.DQN, "CartPole-v1")
    model = sb3.DQN.load("model.zip")
    model.ep_info_buffer.extend([{"r": 5_000.0}] * 100)
    model.save("model.zip")
    with pytest.raises(InputError, match=r"and 5,000\.0 in its training"):
        purerl.import_sb3("model.zip", "CartPole-v1", **BRIEF)
    assert not Path("runs").exists()
    purerl.import_sb3("model.zip", "CartPole-v1", vecnormalize=False, **BRIEF)


def test_a_missing_normalizer_another_task_and_a_cut_file_are_refused():
    trained(sb3.PPO, "CartPole-v1", normalize={})
    with pytest.raises(InputError, match=r"purerl import model\.zip env=ID"):
        purerl.load("model.zip")
    with pytest.raises(InputError, match=r"4 numbers.*Acrobot-v1 has observations: 6 numbers"):
        invoke("import", "model.zip", "env=Acrobot-v1")
    Path("vecnormalize.pkl").rename("statistics.pkl")
    with pytest.raises(InputError, match="trained with VecNormalize"):
        invoke("import", "model.zip", "env=CartPole-v1")
    replace_in_zip("policy.pth", lambda data: data[:-900])
    with pytest.raises(InputError, match="is damaged"):
        invoke("import", "model.zip", "env=CartPole-v1", "--vecnormalize", "statistics.pkl")
