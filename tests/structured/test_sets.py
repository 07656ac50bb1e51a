import json

import flax.linen as nn
import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
import pytest
from gymnasium import spaces

import purerl
from benchmarks.scores.structured_tasks import Auction
from purerl import InputError, RunError
from purerl.envs.gymnasium.nested import PadSequences
from purerl.envs.spaces import pack
from purerl.store.trees import spec_from_json, spec_to_json
from tests.helpers import KEY, tiny

THING = spaces.Dict(colour=spaces.Discrete(2), place=spaces.Box(0, 50, (2,)))


class Things(gymnasium.Env):
    action_space = spaces.Box(-1, 1, (1,))

    def __init__(self, most=3, stack=False):
        self.most, things = most, spaces.Sequence(THING, stack=stack)
        own = {key: spaces.Box(0, 1, (2,)) for key in ("own", "secret")}
        self.observation_space = spaces.Dict(**own, things=things)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        count = int(self.np_random.integers(1, self.most + 1))
        masks = {"things": (count, None), "own": None, "secret": None}
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        return self.observation_space.sample(masks), {}

    def step(self, action):
        return self.reset()[0], float(action[0]), True, False, {}


@pytest.mark.long
def test_a_sequence_needs_its_largest_size_and_keeps_to_it():
    with pytest.raises(InputError, match="Set max_set_size"):
        purerl.envs.make(Things)
    with pytest.raises(InputError, match="has no Sequence"):
        purerl.envs.make("CartPole-v1", max_set_size=3)
    with pytest.raises(InputError, match="attention needs a set"):
        tiny("CartPole-v1", agent={"torso": "attention"})
    with pytest.raises(RunError, match="things, but max_set_size is 2"):
        tiny(Things, max_set_size=2)


@pytest.mark.parametrize("stack", [False, True])
def test_things_are_flattened_and_padded(stack):
    env = purerl.envs.make(Things, 8, max_set_size=4, options={"stack": stack})
    rows = env.reset(KEY)[1].obs[:, 4:].reshape(8, 4, 5)
    assert (rows[..., 0] == rows[..., 1:3].sum(axis=-1)).all()  # a thing has one colour
    assert rows[:, 0, 0].all()
    assert not rows[:, 3].any()


PAIR = spaces.Tuple([spaces.Box(0, 1, ()), spaces.Box(0, 255, (), np.uint8)])
CHOICE = spaces.Discrete(3, start=2)
DEEP = spaces.Dict(z=spaces.MultiDiscrete([2, 3]), a=spaces.Tuple([CHOICE, THING]))


@pytest.mark.parametrize("stack", [False, True])
@pytest.mark.parametrize("thing", [THING, PAIR, CHOICE, DEEP])
def test_a_stored_spec_flattens_an_environments_own_things_as_training_does(thing, stack):
    env = Things()
    env.observation_space = space = spaces.Sequence(thing, stack=stack, seed=0)
    env = PadSequences(env, 3)
    spec = purerl.envs.spec_from_spaces("", env.observation_space, env.action_space)
    stored = spec_from_json(json.loads(json.dumps(spec_to_json(spec))))
    assert stored == spec
    rows = [space.sample((count, None)) for count in (2, 3, 1)]
    rows.append(jax.tree.map(lambda x: x[:0], rows[0]) if stack else ())
    trained_on = np.stack([*map(env.observation, rows)])
    for form in (rows, [x[x[:, 0] > 0, 1:].tolist() for x in trained_on], trained_on):
        assert np.array_equal(pack(stored, form), trained_on.reshape(4, -1))


@pytest.mark.parametrize(
    ("thing", "message"),
    [
        ({"colour": 2, "place": [0, 0]}, "outside its space"),
        ({"colour": 1, "place": [0]}, r"\['place'\] has shape \(1,\)"),
        ({"colour": 1}, r"no part obs\['things'\]\['place'\]"),
    ],
)
def test_a_thing_outside_its_space_is_refused(thing, message):
    spec = purerl.envs.make(Things, max_set_size=3).spec
    with pytest.raises(InputError, match=message):
        pack(spec, {"own": [[0, 0]], "secret": [[0, 0]], "things": [[thing]]})


SAC = {"warmup": 8, "batch_size": 4, "capacity": 64}


@pytest.mark.parametrize(("algorithm", "agent"), [("ppo", {}), ("sac", SAC)])
@pytest.mark.long
def test_a_trained_policy_ignores_order_padding_and_the_critics_part(algorithm, agent):
    agent = {"widths": [8], "normalize_obs": True, **agent}
    run = tiny(Things, algorithm=algorithm, agent=agent, max_set_size=5, critic_only="secret")
    things, own = np.array([[1, 0, 5, 9], [0, 1, 30, 2], [1, 0, 7, 40.0]]), np.full((1, 2), 0.5)
    rows = np.full((1, 5, 5), 77, np.float32)
    rows[0, :, 0], rows[0, [4, 0, 2]] = 0, np.column_stack([np.ones(3), things])
    action = run.act({"own": own, "things": [things]})
    given = tuple({"colour": int(x[1]), "place": x[2:]} for x in things)
    for other in ([things[::-1]], rows, [given]):
        assert np.allclose(run.act({"own": own, "things": other, "secret": own}), action, atol=1e-6)
    for other in ([things[:2]], [things[:0]]):
        assert np.abs(run.act({"own": own, "things": other}) - action).max() > 1e-6
    values = [run.values({"own": own, "things": rows, "secret": x}) for x in (own, 0 * own)]
    assert np.abs(values[0] - values[1]) > 1e-5
    session = onnxruntime.InferenceSession(run.export("policy.onnx"))
    (exported,) = session.run(["action"], {"obs.own": np.float32(own), "obs.things": rows})
    assert np.allclose(exported, action, atol=1e-5)
    assert purerl.load(run.path, env=Things).state.spec == run.state.spec


def test_an_agent_that_would_see_the_critics_part_is_refused():
    keys = {"max_set_size": 3, "critic_only": "secret"}
    with pytest.raises(InputError, match="cannot keep a part from its policy"):
        tiny(Things, algorithm="sac", agent={"cell": "gru"}, **keys)
    with pytest.raises(InputError, match="needs two torsos"):
        tiny(Things, agent={"shared_torso": True}, **keys)
    with pytest.raises(InputError, match="Did you mean 'secret'"):
        tiny(Things, **keys | {"critic_only": "secrets"})


class Named(nn.Module):
    key: str = "own"

    @nn.compact
    def __call__(self, obs):
        assert obs["things"].shape[1:] == (3, 5)
        return nn.Dense(4)(jnp.hstack([obs[self.key], obs["things"].sum(axis=1)]))


def test_an_own_torso_gets_parts_by_name_and_a_general_one_the_vector():
    spec = purerl.envs.make(Things, max_set_size=3).spec

    def inputs(torso):
        params = jax.eval_shape(lambda: purerl.PPO(torso=torso).init(KEY, spec)).params
        return jax.tree.leaves(params["params"]["torso"])[1].shape[0]

    assert (inputs(Named()), inputs(nn.Dense(4))) == (2 + 5, 2 + 2 + 15)
    with pytest.raises(InputError, match=r"obs\['own'\].*KeyError: 'mine'"):
        inputs(Named("mine"))


@pytest.mark.long
def test_attention_is_right_on_a_size_that_it_never_saw():
    run = purerl.train("ppo", env=Auction(), steps=50_000, progress=False)
    assert run.evaluate(200, env_parameters={"fewest": 40, "most": 40})["return_mean"] > 0.9
