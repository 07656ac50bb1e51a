import functools
import subprocess
import sys
from pathlib import Path
from typing import ClassVar

import jax
import numpy as np
import onnxruntime
import pettingzoo
import pytest
from gymnasium import spaces

import purerl
from benchmarks.scores.structured_tasks import perfect
from purerl import InputError, RunError
from tests.helpers import KEY, play, tiny

TICTACTOE, SPREAD = "pettingzoo/classic/tictactoe-v3", "jaxmarl/MPE_simple_spread_v3"
BRIEF = {"widths": [4], "rollout_length": 8, "epochs": 1}


class Relay(pettingzoo.ParallelEnv):
    """A runner fails at step 2, a judge stays to the limit at 4, and a runner joins at step 3."""

    metadata: ClassVar = {}
    possible_agents = ("runner_0", "runner_1", "judge")

    def observation_space(self, agent):
        return spaces.Box(0, 9, (2 if agent == "judge" else 1,))

    def action_space(self, agent):
        return spaces.Discrete(3 if agent == "judge" else 2)

    def observed(self, agents):
        return {name: np.full(self.observation_space(name).shape, self.time) for name in agents}

    def reset(self, seed=None, options=None):
        self.time, self.agents = 0, ["runner_0", "judge"]
        return self.observed(self.agents), {}

    def step(self, actions):
        assert [*actions] == self.agents
        assert all(action in self.action_space(name) for name, action in actions.items())
        self.time += 1
        present = self.agents + ["runner_1"] * (self.time == 3)
        rewards = {name: 3.0 if name == "judge" else 1.0 for name in actions}
        ended = {name: name == "runner_0" and self.time == 2 for name in present}
        cut = dict.fromkeys(present, self.time == 4)
        self.agents = [name for name in present if not (ended[name] or cut[name])]
        return self.observed(present), rewards, ended, cut, {}


def test_agents_leave_and_join_without_ending_the_game():
    env = purerl.envs.make(Relay, 1)
    steps = play(env, 5, lambda _: np.zeros(3, int))
    assert steps.last.T.tolist() == [[0, 0, 1, 1, 1, 0], [1, 1, 1, 0, 1, 1], [0, 0, 0, 0, 1, 0]]
    assert steps.reward.T.tolist() == [[0, 1, 1, 0, 0, 0], [0, 0, 0, 0, 1, 0], [0, 3, 3, 3, 3, 0]]
    assert np.argwhere(steps.discount == 0).tolist() == [[2, 0]]  # a time limit is no real end
    obs, legal = purerl.masks.split(env.spec, steps.obs[1])
    assert obs[[0, 2]].tolist() == [[1, 0, 1, 0, 0], [1, 1, 0, 0, 1]]
    assert legal[[0, 2]].tolist() == [[1, 1, 0], [1, 1, 1]]


REPLAY = {"widths": [4], "warmup": 12, "batch_size": 4, "capacity": 600}


@pytest.mark.parametrize(
    ("algorithm", "agent"),
    [("ppo", BRIEF), ("ppo", BRIEF | {"cell": "gru"}), ("dqn", REPLAY), ("sac", REPLAY)],
)
@pytest.mark.long
def test_a_game_is_one_episode_whose_score_is_the_mean_over_agents(algorithm, agent):
    run = tiny(Relay, algorithm=algorithm, agent=agent | {"per_group": True}, steps=96)
    found = [run.summary[key] for key in ("return_mean", "info_return_judge", "info_return_runner")]
    assert found == pytest.approx([(2 + 1 + 12) / 3, 12, (2 + 1) / 2])
    episodes = run.history.episodes
    assert (set(episodes["return"].round(4)), set(episodes["length"])) == ({5}, {4})
    policy = purerl.load(run.export("policy.npz"), env=Relay)
    assert policy.act_with_memory(np.ones((5, 1)), agent="runner_1")[0].max() < 2
    assert run.play(render=False).returns == pytest.approx([5])
    with pytest.raises(InputError, match="runner_0, runner_1, judge"):
        run.act(np.ones((5, 1)))
    for obs, agent in ((np.ones((5, 1)), "judge"), (np.ones(2), "judge"), ([[1, 1]], "runner_0")):
        with pytest.raises(InputError, match=rf"{agent}'s observations should have shape \[B, "):
            run.act(obs, agent=agent)


@pytest.mark.long
def test_each_groups_rows_train_only_its_own_networks():
    trainer = purerl.Trainer(purerl.PPO(**BRIEF, per_group=True), purerl.envs.make(Relay, 1))
    state, rollout = trainer.collect(trainer.init(KEY))
    batch = trainer.agent.batch(state.train, rollout)
    judges = batch._replace(valid=batch.valid & (np.arange(len(batch.valid)) % 3 == 2))
    grads = trainer.agent.gradient(state.train.params, state.train, judges)[0]["params"]
    moved = [any(map(np.any, jax.tree.leaves(grads[f"groups_{n}"]))) for n in (0, 1)]
    assert moved == [False, True]


@pytest.mark.long
def test_jaxmarls_steps_are_its_own_and_its_time_limit_is_no_termination():
    env = purerl.envs.make(SPREAD, 1, critic_only="state")
    state, step = env.reset(KEY)
    theirs, inner = env.core.task._env, jax.tree.map(lambda x: x[0], state.task[1][0])
    for _ in range(26):
        assert not step.last.any()
        state, step = env.step(state, np.array([1, 2, 4]))
        actions = dict(zip(theirs.agents, (1, 2, 4), strict=True))
        obs, inner, rewards, done, _ = theirs.step_env(jax.random.PRNGKey(0), inner, actions)
    assert done["__all__"] & step.last.all() & step.discount.all()
    assert np.allclose(step.obs[:, :18], np.stack([*obs.values()]), atol=1e-5)
    assert np.allclose(step.obs[:, 21:], step.obs[:, :18].ravel())
    assert np.allclose(step.reward, [*rewards.values()], atol=1e-5)
    agent = purerl.PPO(widths=[4])

    def score(key):
        return purerl.evaluate(agent, agent.init(key, env.spec), env, key, 2).returns

    assert np.allclose(jax.jit(score)(KEY), score(KEY), atol=1e-3)


@pytest.mark.parametrize(
    ("name", "options", "length", "masked"),
    [
        ("coin_game", {"num_inner_steps": 2, "num_outer_steps": 3}, 6, False),
        ("switch_riddle", {}, 6, False),
        ("overcooked", {"max_steps": 3}, 3, False),
        ("HeuristicEnemySMAX", {"max_steps": 3, "num_allies": 1, "num_enemies": 1}, 4, True),
        ("jaxnav", {"max_steps": 3, "num_agents": 1, "act_type": "Discrete"}, 3, False),
    ],
)
@pytest.mark.long
def test_jaxmarls_time_limits_are_known_and_no_terminations(name, options, length, masked):
    env = purerl.envs.make(f"jaxmarl/{name}", 1, options=options)
    assert (env.time_limit, bool(env.spec.unmasked)) == (length, masked)
    env.core._limit += 1  # so that it is the game that ends the episode
    steps = play(env, length, lambda _: np.zeros(env.num_envs, int))
    assert steps.last.all(axis=1).tolist() == [False] * length + [True]
    assert steps.discount.all()


@pytest.mark.long
def test_mabrax_tells_a_fall_from_its_time_limit_and_keeps_the_final_observation():
    def end(**options):
        env = purerl.envs.make("jaxmarl/hopper_3x1", 1, options={"episode_length": 3, **options})
        steps = play(env, 3, lambda _: np.ones((3, 1), np.float32))
        last = steps.last[:, 0].argmax()
        assert not np.allclose(steps.obs[last], steps.obs[0])
        return env.time_limit, last, steps.discount[last].tolist()

    assert end() == (3, 3, [1, 1, 1])
    assert end(healthy_z_range=(9, 10)) == (3, 1, [0, 0, 0])


@pytest.mark.long
def test_hanabis_legal_moves_are_its_mask():
    env = purerl.envs.make("jaxmarl/hanabi", 1)
    (state, step), theirs = env.reset(KEY), env.core.task._env
    for _ in range(3):
        moves = theirs.get_legal_moves(jax.tree.map(lambda x: x[0], state.task[1][0]))
        legal = purerl.masks.split(env.spec, step.obs)[1]
        assert np.array_equal(legal, [moves[agent] for agent in theirs.agents])
        state, step = env.step(state, np.argmax(legal, axis=1))


@pytest.mark.long
def test_jaxnavs_continuous_actions_have_no_mask():
    assert not purerl.envs.make("jaxmarl/jaxnav", 1).spec.unmasked


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        *((name, "no dict by agent") for name in ("storm", "storm_2p", "storm_np")),
        ("JaxRobotarium_rware", "requires the jaxrobotarium package"),
    ],
)
@pytest.mark.long
def test_a_jaxmarl_game_that_cannot_run_is_refused_with_the_cause(name, cause):
    with pytest.raises(InputError, match=cause):
        purerl.envs.make(f"jaxmarl/{name}", 1)


@pytest.mark.parametrize(
    ("game", "own"),
    [
        ("pettingzoo/mpe/simple_spread-v4", 25),
        (functools.partial(pettingzoo.make, "aec", "classic/rps-v2", max_cycles=3), 6),
        pytest.param(SPREAD, 26, marks=pytest.mark.long),
    ],
)
def test_a_games_time_limit_can_be_lowered_but_not_raised(game, own):
    for limit in (None, 4):
        env = purerl.envs.make(game, 1, max_episode_steps=limit)
        steps = play(env, own, lambda step: np.zeros(len(step.last), int))
        assert env.time_limited
        assert env.time_limit == steps.last.all(axis=1).argmax() == (limit or own)
    with pytest.raises(InputError, match=f"after {own} steps, which can be lowered but not raised"):
        purerl.envs.make(game, 1, max_episode_steps=own + 1)


@pytest.mark.long
def test_jaxmarl_leaves_a_notebook_its_streams():
    script = f"""if True:
        import io, sys, purerl
        own = sys.stdout, sys.stderr = io.StringIO(), io.StringIO()
        purerl.envs.make({SPREAD!r}, 1)
        assert (sys.stdout, sys.stderr) == own
    """
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.long
def test_mappo_acts_without_the_state_on_pettingzoos_spread():
    name = "pettingzoo/mpe/simple_spread-v4"
    run = tiny(name, algorithm="ppo", agent=BRIEF, critic_only="state")
    obs = pettingzoo.make("parallel", name.partition("/")[2]).reset(seed=0)[0]["agent_1"][None]
    session = onnxruntime.InferenceSession(run.export("policy.onnx"))
    inputs = {"obs.observation": obs, "obs.agent": np.ones(1, np.int32)}
    assert session.run(["action"], inputs)[0] == run.act(obs, agent="agent_1")
    assert run.play(max_steps=2, window=False).mp4


class Still(pettingzoo.ParallelEnv):
    """Two agents whose observations stay as they are. It asserts that masks are obeyed."""

    metadata: ClassVar = {}
    possible_agents = ("a", "b")

    def __init__(self, sees=None, does=None, masks=(None, None), state=None):
        self.sees, self.does = sees or [spaces.Box(0, 1)] * 2, does or spaces.Discrete(3)
        self.masks, self.state_space = masks, state

    def observation_space(self, agent):
        return self.sees[agent == "b"]

    def action_space(self, agent):
        return self.does

    def state(self):
        return highest(self.state_space)

    def reset(self, seed=None, options=None):
        self.agents = ["a", "b"]
        return self.seen(self.masks[0])

    def seen(self, mask):
        self.mask, obs = mask, {x: highest(self.observation_space(x)) for x in self.agents}
        return obs, {name: {"action_mask": mask} for name in self.agents}

    def step(self, actions):
        if self.mask is not None:  # it leaves one action
            assert all(np.array_equal(x, self.does.sample(self.mask)) for x in actions.values())
        obs, infos = self.seen(self.masks[1])
        return obs, {}, {}, {}, infos


def highest(space):
    if isinstance(space, spaces.Dict):
        return {key: highest(each) for key, each in space.items()}
    return tuple(map(highest, space)) if isinstance(space, spaces.Tuple) else space.high


FIRST, SECOND = np.eye(2, dtype=np.int8)


@pytest.mark.parametrize(
    ("does", "mask", "move"),
    [
        (spaces.Discrete(2, start=4), SECOND, 5),
        (spaces.MultiDiscrete([3, 2], start=[1, 0]), (np.int8([0, 0, 1]), FIRST), [3, 0]),
        (spaces.MultiDiscrete([[2, 2]] * 2), ((FIRST, SECOND), (FIRST, FIRST)), [[0, 1], [0, 0]]),
    ],
)
def test_the_random_opponent_obeys_masks(does, mask, move):
    options = {"does": does, "masks": (mask, mask)}
    env = purerl.envs.make(Still, 1, options=options, opponent="random")
    play(env, 10, lambda _: np.array([move] * 2))


@pytest.mark.parametrize(
    ("masks", "message"),
    [((None, [1, 0, 0]), "the first reset gave none"), (([1, 0],) * 2, "3 entries, not 2")],
)
def test_a_mask_that_could_not_be_obeyed_stops_the_run(masks, message):
    with pytest.raises(RunError, match=message):
        play(purerl.envs.make(Still, 1, options={"masks": masks}), 1)


SMALL, LARGE = (spaces.Box(0, 255, (side, side, 3), np.uint8) for side in (2, 3))
MIXED = spaces.Dict(flag=spaces.Box(0, 1, (2,), np.uint8), image=SMALL, speed=spaces.Box(0, 1))


@pytest.mark.parametrize(
    "options",
    [{"sees": [x, x]} for x in (SMALL, MIXED)]
    + [{"state": x} for x in (SMALL, MIXED)]
    + [{"sees": [SMALL, LARGE]}],
)
def test_pixels_and_nothing_else_are_scaled_in_observations_and_the_state(options):
    for uint8, values in (("auto", {1}), ("codes", {1, 255})):
        env = purerl.envs.make(Still, 1, options=options, critic_only="state", uint8=uint8)
        assert set(env.reset(KEY)[1].obs.ravel().tolist()) == {0, *values}


def test_pixels_for_only_some_agents_are_refused():
    with pytest.raises(InputError, match="Only some of its agents observe pixels"):
        purerl.envs.make(Still, 1, options={"sees": [SMALL, spaces.Box(0, 1, SMALL.shape)]})


@pytest.mark.parametrize("kind", [tuple, dict])
@pytest.mark.long
def test_act_takes_any_number_of_rows_of_nested_observations_and_masks(kind):
    def pair(first, second):
        return (first, second) if kind is tuple else {"one": first, "two": second}

    sees = (spaces.Tuple if kind is tuple else spaces.Dict)(pair(*[spaces.Box(0, 1, (2,))] * 2))
    keys = {
        "sees": [sees] * 2,
        "does": spaces.MultiDiscrete([2, 2]),
        "masks": [(SECOND, FIRST)] * 2,
    }
    run = tiny(functools.partial(Still, **keys), algorithm="ppo", agent=BRIEF, max_episode_steps=3)
    for rows in (1, 2, 3):
        obs, mask = pair(*[[[0, 1]] * rows] * 2), ([SECOND] * rows, [FIRST] * rows)
        assert run.act(obs, agent="a", mask=mask).tolist() == [[1, 0]] * rows


def test_in_turns_the_other_player_passes_and_the_loser_learns_of_its_loss():
    env, moves = purerl.envs.make(TICTACTOE, 1), iter([[0, 0], [0, 3], [1, 0], [0, 4], [2, 0]])
    steps = play(env, 5, lambda _: np.array(next(moves)))
    legal = purerl.masks.split(env.spec, steps.obs[:5])[1].sum(axis=-1)
    assert legal.T.tolist() == [[9, 1, 7, 1, 5], [1, 8, 1, 6, 1]]
    assert (steps.reward[5].tolist(), steps.discount[5].tolist()) == ([1, -1], [0, 0])
    assert not steps.reward[:5].any()


@pytest.mark.long
def test_against_an_opponent_the_score_is_the_policys_own_on_both_sides():
    run = tiny(TICTACTOE, algorithm="ppo", agent=BRIEF, opponent="random")
    seen = []

    def watching(obs, random):
        seen.append(obs["action_mask"].sum())
        return perfect(obs, random)

    result = run.evaluate(40, opponent=watching)
    assert result["success_rate"] == 0
    assert result["return_mean"] == -result["info_lost"] < -0.5
    assert seen.count(9) in range(20, 24)  # a few games are begun, and not counted
    assert seen.count(8) in range(20, 24)


@pytest.mark.long
def test_the_pool_plays_its_seats_and_is_not_learnt_from():
    agent = purerl.PPO(**BRIEF, self_play=True, pool_size=2, pool_period=256, learning_rate=0.01)
    trainer = purerl.Trainer(agent, purerl.envs.make(TICTACTOE, 8))
    state = first = trainer.init(KEY)
    state, _ = trainer.step(state, rounds=2)
    for params, slot in ((first.train.params, 0), (state.train.params, 1)):
        pairs = zip(*map(jax.tree.leaves, (params, state.train.pool)), strict=True)
        assert all((own == pool[slot]).all() for own, pool in pairs)
    state, _ = trainer.step(state)
    state, rollout = trainer.collect(state)
    own = trainer.agent.policy(state.train, rollout.timesteps.obs[0])[1]
    is_other = ~np.isclose(own, rollout.extras["value"][0], atol=1e-6)
    assert np.flatnonzero(is_other).tolist() == [9, 10, 13, 14]  # in both seats
    valid = trainer.agent.batch(state.train, rollout).valid.reshape(8, 16).any(axis=0)
    assert (valid != is_other).all()


@pytest.mark.long
def test_self_play_is_scored_against_a_fixed_opponent_and_resumes():
    agent = BRIEF | {"self_play": True, "pool_size": 1}
    run = tiny(TICTACTOE, algorithm="ppo", agent=agent)
    assert run.config["eval"]["opponent"] == "random"
    assert "info_lost" in purerl.resume(run.path, steps=100, progress=False).summary
    obs = {"observation": np.zeros((1, 3, 3, 2)), "action_mask": np.arange(9)[None] == 7}
    assert purerl.load(run.export("policy.npz")).act(obs, agent="player_2").tolist() == [7]
    with pytest.raises(InputError, match="has action masks"):
        run.act(obs["observation"], agent="player_2")
    with pytest.raises(InputError, match=r"mask should have shape \[B, 9\]"):
        run.act(obs["observation"], agent="player_2", mask=np.ones((1, 7), bool))


@pytest.mark.long
def test_auto_plays_against_a_given_opponent_and_otherwise_against_itself():
    for keys in ({}, {"opponent": "random"}):
        run = purerl.Run("auto", TICTACTOE, steps=1_000, progress=False, **keys)
        assert run.agent.self_play == (not keys)


def test_a_stored_opponent_is_not_imported_unless_trusted(monkeypatch):
    run = tiny(TICTACTOE, algorithm="ppo", agent=BRIEF, opponent="random")
    Path("rival.py").write_text("open('ran', 'w').close()")
    monkeypatch.syspath_prepend(Path.cwd())
    config = run.path / "config.yaml"
    config.write_text(config.read_text().replace("  opponent: null", "  opponent: rival:move"))
    for use in (lambda: purerl.load(run.path).evaluate(1), lambda: purerl.resume(run.path)):
        with pytest.raises(InputError, match="PURERL_TRUST"):
            use()
    config.write_text(f"algorithm: ppo\nenv: {TICTACTOE}\neval.opponent: rival:move")
    with pytest.raises(InputError, match="PURERL_TRUST"):
        purerl.train(config)
    assert not Path("ran").exists()


def test_an_opponent_that_the_caller_names_needs_no_trust(monkeypatch):
    run = tiny(TICTACTOE, algorithm="ppo", agent=BRIEF, opponent="random")
    Path("friend.py").write_text("def move(obs, random): return obs['action_mask'].argmax()")
    monkeypatch.syspath_prepend(Path.cwd())
    assert purerl.load(run.path).evaluate(2, opponent="friend:move")["episodes"] == 2


@pytest.mark.parametrize(
    ("env", "keys", "message"),
    [
        (SPREAD, {"opponent": "random"}, "for PettingZoo's games"),
        (SPREAD, {"agent": {"self_play": True}}, "for PettingZoo's games|two players"),
        (SPREAD, {"agent": {"per_group": True}}, "only one group"),
        (Relay, {"opponent": "random"}, "two players, not 3"),
        (Relay, {"wrappers": ["gymnasium.wrappers:FlattenObservation"]}, "wrappers"),
        (TICTACTOE, {"opponent": "os:system"}, "function of your own"),
        (TICTACTOE, {"agent": {"self_play": True}}, "at least 16"),
        ("pettingzoo/classic/tictactoe", {}, "tictactoe-v3"),
    ],
)
def test_what_a_game_cannot_do_is_refused(env, keys, message):
    with pytest.raises(InputError, match=message):
        tiny(env, algorithm="ppo", **keys)
