import sys

import gymnasium
import jax
import numpy as np
import pytest

from purerl import InputError, envs
from purerl.envs.jax.tasks import Swingup
from tests import manual
from tests.envs.test_scoring import paying_seven
from tests.helpers import KEY, command, play

BULLET = "InvertedPendulumSwingupBulletEnv-v0"


@pytest.mark.long
def test_the_twin_matches_pybullet_step_for_step():
    random, held = np.random.default_rng(0), []

    def pushes(
        _,
    ):  # held, so that the pole goes over the top and the cart hits the ends
        fresh = random.uniform(-1, 1, (4, 1)).astype(np.float32)
        held.append(fresh if len(held) % 15 == 0 else held[-1])
        return held[-1]

    with envs.make(BULLET, 4) as real:
        steps, twin = play(real, 1000, pushes), Swingup()
    assert real.spec == twin.spec
    x, speed, cos, sin, spin = steps.obs[:-1].reshape(-1, 5).T
    before = np.stack([x, speed, np.arctan2(sin, cos), spin], axis=1)
    after, reward, ended = jax.vmap(twin.advance, (0, 0, None))(before, np.concatenate(held), KEY)
    errors = np.abs(jax.vmap(twin.observe)(after) - steps.obs[1:].reshape(-1, 5)).max(axis=1)

    inside = np.abs(x) < 1
    assert cos.max() > 0.99
    assert (~inside).sum() > 100
    assert errors[inside].max() < 1e-5
    assert errors[~inside].max() < 1e-3
    np.testing.assert_allclose(reward[inside], steps.reward[1:].reshape(-1)[inside], atol=1e-5)
    assert not ended.any()
    assert (steps.discount == 1).all()
    assert steps.last[:, 0].nonzero()[0].tolist() == [twin.max_episode_steps]


@pytest.mark.long
def test_the_twin_starts_hanging_as_pybullet_does():
    for name in (BULLET, "purerl/Swingup-v0"):
        with envs.make(name, 12) as env:
            x, speed, cos, sin, spin = np.asarray(env.reset(KEY)[1].obs).T
        assert not np.any([x, speed, spin])
        assert 0.05 < np.abs(np.arctan2(sin, -cos)).max() <= 0.1001


@pytest.mark.long
def test_a_policy_from_the_twin_is_evaluated_on_the_real_task_without_chatter():
    manual.run("train", "ppo-swingup", "env=purerl/Swingup-v0", "--out", "run")
    result = command("eval", "run", "--env", BULLET, "--json")
    assert (result.returncode, result.stderr) == (0, "")
    assert result.stdout.startswith('{"return_mean"')
    assert len(result.stdout.splitlines()) == 1


@pytest.mark.long
def test_subprocesses_do_not_chatter_either(capfd, monkeypatch):
    # To unpickle this entry, a subprocess imports ALE, which registers ids that it is also sent.
    own = gymnasium.envs.registration.EnvSpec("Own-v0", paying_seven)
    monkeypatch.setitem(gymnasium.registry, own.id, own)
    with envs.make(BULLET, 4, processes=2) as env:
        assert play(env, 3).reward[1:].max() < -0.9
    assert capfd.readouterr() == ("", "")


def test_without_the_extra_the_message_says_how_to_get_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "pybullet_envs_gymnasium", None)
    with pytest.raises(InputError, match=r"pip install '\.\[bullet\]'"):
        envs.make(BULLET)
