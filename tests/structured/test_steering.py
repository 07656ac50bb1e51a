import collections

import gymnasium
import jax.numpy as jnp
import numpy as np
import pytest

import purerl
from purerl import InputError
from purerl.run import steering
from tests.helpers import KEY, invoke, logs, tiny


class Paid(purerl.envs.Task):
    """Pays `wage` in each of three steps."""

    spec, max_episode_steps = purerl.Spec.with_choices(2, obs_shape=(1,)), 3
    wage, width, unread = 0, 1, 0

    def start(self, key):
        return jnp.zeros(self.width)

    def observe(self, state):
        return state

    def advance(self, state, action, key):
        return state, self.wage, False


class PaidInPython(gymnasium.Env):
    observation_space, action_space = gymnasium.spaces.Box(0, 1, (1,)), gymnasium.spaces.Discrete(2)
    wage = 0

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.time += 1
        return np.zeros(1, np.float32), self.wage, False, self.time == 3, {}


gymnasium.register("PaidInPython-v0", PaidInPython)
each_kind = pytest.mark.parametrize("env", [Paid(), PaidInPython], ids=["jax", "gymnasium"])
LEVELS = {"levels": [{"wage": 1}, {"wage": 2}, {"wage": 5}], "at_least": 3}


@pytest.mark.parametrize(("env", "processes"), [(Paid(), 0), (PaidInPython, 0), (PaidInPython, 1)])
def test_a_parameter_changes_between_episodes_without_compiling(env, processes, compilations):
    made = purerl.envs.make(env, 2, parameters={"wage": 1}, processes=processes)
    trainer = purerl.Trainer(purerl.A2C(widths=[2], n_step=5), made)
    state, _ = trainer.step(trainer.init(KEY))
    compilations.clear()
    state, _ = trainer.step(trainer.set_env_parameters(state, wage=2), rounds=2)
    assert compilations == []
    assert trainer.episodes(state).returns.tolist() == [3] * 4 + [6] * 4
    with pytest.raises(InputError, match="Did you mean 'wage'"):
        trainer.set_env_parameters(state, wages=2)


@pytest.mark.long
def test_envpools_options_and_gymnaxs_params_are_parameters():
    made = purerl.envs.make("MiniGrid-DoorKey-5x5-v0", 2, parameters={"max_episode_steps": 3})
    trainer = purerl.Trainer(purerl.A2C(torso="mlp", widths=[2], n_step=8), made)
    state, _ = trainer.step(trainer.init(KEY))
    state, _ = trainer.step(trainer.set_env_parameters(state, max_episode_steps=6))
    assert trainer.episodes(state).lengths.tolist() == [3] * 4 + [6] * 2
    for name in ("gymnax/CartPole-v1", "CartPole-v1"):  # envpool's has no such option
        env = purerl.envs.make(name, 1, parameters={"force_mag": 100.0})
        assert env.step(env.reset(KEY)[0], np.ones(1, int))[1].obs[0, 1] > 1.5


@pytest.mark.parametrize(
    ("env", "parameters", "message"),
    [
        (Paid(), {"wages": 1}, "Did you mean 'wage'"),
        (PaidInPython, {"wages": 1}, "Did you mean 'wage'"),
        (Paid(), {"unread": 1}, "reads unread"),
        (Paid(), {"width": 2}, "cannot set a shape"),
        (Paid(), {"wage": "high"}, "should be a number"),
    ],
)
def test_a_parameter_that_could_not_take_effect_is_refused(env, parameters, message):
    with pytest.raises(InputError, match=message):
        purerl.envs.make(env, parameters=parameters)


@each_kind
@pytest.mark.long
def test_a_callback_logs_steers_and_keeps_its_state_through_a_resume(env):
    def steer(metrics, controls):
        controls.state["calls"] = controls.state.get("calls", 0) + 1
        controls.log(calls=np.int64(controls.state["calls"]))
        if controls.state["calls"] == 2:
            controls.set_env(wage=controls.env["wage"] + 3)
            controls.set_agent(learning_rate=0.0)

    run = tiny(env, steps=60, log_every=20, env_parameters={"wage": 1}, callbacks=steer)
    run = purerl.resume(run.path, env=env, steps=100, progress=False, callbacks=steer)
    history = run.history
    assert history["calls"].tolist() == [1, 2, 3, 4, 5]
    assert history["env_wage"].tolist() == [1, 1, 4, 4, 4]
    assert (history["update_norm"] > 0).tolist() == [True] * 2 + [False] * 3
    assert run.config["env_parameters"] == {"wage": 1}  # so the file repeats the run
    for policy in (purerl.load(run.path, env=env), purerl.load(run.export("a.npz"), env=env), run):
        assert [policy.evaluate(1)[key] for key in ("return_mean", "env_wage")] == [12, 4]
    assert run.evaluate(1, env_parameters={"wage": 7})["return_mean"] == 21


@pytest.mark.long
def test_a_run_ends_on_the_task_that_it_was_trained_on_and_goes_on_with_what_was_set():
    def steer(metrics, controls):
        assert controls.state.setdefault("best", -np.inf) == -np.inf
        if 40 <= metrics["steps"] < 60:
            controls.set_env(wage=2)
            controls.set_agent(learning_rate=0.0)
            return True

    run = tiny(Paid(), steps=80, log_every=20, env_parameters={"wage": 1}, callbacks=steer)
    assert [run.summary[key] for key in ("stopped_by", "env_wage", "return_mean")] == [
        "callback",
        1,
        3,
    ]
    keys = {"steps": 100, "agent.learning_rate": 0.01, "callbacks": steer, "progress": False}
    run = purerl.resume(run.path, env=Paid(), **keys)
    assert [run.summary[key] for key in ("env_wage", "return_mean")] == [2, 6]
    assert run.history["update_norm"].min() > 0


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda controls: controls.log(steps=1), "itself"),
        (lambda controls: controls.log(note="high"), "should be a number"),
        (lambda controls: controls.set_agent(n_step=7), "shapes the train state"),
        (lambda controls: controls.set_agent(gamma=2), "gamma"),
        (lambda controls: controls.set_agent(bound_weight=1), "no effect"),
        (lambda controls: controls.set_env(width=1), "env_parameters.width"),
        (lambda controls: controls.set_env(wage=1.5), "decimal point"),
        (lambda controls: controls.set_env(wage=np.inf), "cannot take"),
        (lambda controls: controls.state.update(f=print), "can save numbers"),
        (lambda controls: controls.state.update(visits={0: 1}), "key 0 would come back as text"),
    ],
)
def test_a_change_that_cannot_be_made_is_refused_and_the_run_can_go_on(change, message):
    with pytest.raises(InputError, match=message):
        tiny(Paid(), out="run", env_parameters={"wage": 1}, callbacks=lambda _, x: change(x))
    assert purerl.resume("run", env=Paid(), progress=False).summary["return_mean"] == 3


@pytest.mark.long
def test_a_curriculum_advances_on_each_levels_own_episodes_and_survives_a_kill(capsys):
    keys = {"curriculum": LEVELS, "steps": 2_000, "log_every": 100, "stop": {"return_mean": 3}}
    whole = tiny(Paid(), **keys)
    levels = whole.history["level"].tolist()
    assert levels[:10] == [0] * 4 + [1] * 5 + [2]  # 25 episodes a row, and 2 were under way
    assert [whole.summary[key] for key in ("stopped_by", "level")] == ["return_mean", 2]
    marks = [(text.get_text(), text.xy[0]) for text in whole.plot().axes[0].texts]
    assert marks == [("level 1", whole.history["steps"][3]), ("level 2", whole.history["steps"][8])]

    def kill(metrics):
        if metrics["level"] == 1:
            raise KeyboardInterrupt

    keys |= {"env": f"{__name__}:PaidInPython-v0", "stop": {}}
    with pytest.raises(KeyboardInterrupt):
        tiny(out="run", callbacks=kill, **keys)
    assert "level 1; env_wage 2" in invoke("eval", "run")
    assert "Evaluated with level 2, wage 5" in invoke("resume", "run")
    assert (np.diff([row["level"] for row in logs(purerl.load("run"))]) >= 0).all()


@pytest.mark.long
def test_episodes_that_began_on_a_level_do_not_count_for_the_next():
    levels = {"levels": [{"wage": 9}, {"wage": 1}, {"wage": 0}], "at_least": 6}
    keys = {"num_envs": 200, "log_every": 200, "steps": 4_000, "agent": {"n_step": 1}}
    assert tiny(Paid(), curriculum=levels, **keys, stop={"return_mean": 6}).summary["level"] == 1
    levels["levels"].pop()
    run = tiny(Paid(), curriculum=levels, **keys, stop={"return_mean": 6})
    assert run.summary["stopped_by"] == "steps"


@pytest.mark.parametrize("value", [{1: 2}, (1, 2), np.ones(2), collections.Counter(), {1}])
def test_a_value_that_would_come_back_as_another_is_refused(value):
    assert steering.as_json("it", [np.int8(1), {"a": jnp.ones(())}]) == '[1, {"a": 1.0}]'
    with pytest.raises(InputError, match="it cannot take"):
        steering.as_json("it", {"deep": [value]})


@pytest.mark.long
def test_a_run_acts_with_the_settings_that_a_callback_gave():
    def explore(_, controls):
        controls.set_agent(eval_epsilon=1.0)

    agent = {"widths": [4], "warmup": 16, "batch_size": 8, "capacity": 64, "eval_epsilon": 0.0}
    run = tiny("purerl/CartPole-v1", algorithm="dqn", agent=agent, callbacks=explore)
    for policy in (run, purerl.load(run.path), purerl.load(run.export("a.npz"))):
        assert policy.agent.eval_epsilon == 1
        assert set(policy.act(np.zeros((99, 4)), mode="eval")) == {0, 1}
    plays = (each.play(episodes=3, render=False).returns for each in (run, policy))
    assert np.array_equal(*plays)


@pytest.mark.parametrize(
    ("env", "levels", "message"),
    [
        (Paid(), [{"wage": 1}, {"wage": 2}, {"wage": 2.5}], "decimal point"),
        (PaidInPython, [{"wage": 1}, {"wage": 2}, {"wage": "high"}], "reward"),
        (PaidInPython, [{"wage": 1}, {"wage": 2}, {"wage": (1, 2)}], "no tuple"),
        ("MiniGrid-DoorKey-5x5-v0", [{"size": 5}, {"size": 6}, {"size": "eight"}], "refused"),
    ],
)
def test_a_bad_level_is_refused_at_the_start(env, levels, message):
    with pytest.raises(InputError, match=f"curriculum.levels: level 2.*{message}"):
        tiny(env, purerl.Run, curriculum={"levels": levels, "at_least": 3})


@pytest.mark.long
def test_a_resume_may_change_only_the_levels_that_are_still_to_come():
    def resume(*wages):
        levels = {"levels": [{"wage": wage} for wage in wages]}
        return purerl.resume("run", env=Paid(), steps=80, curriculum=levels, progress=False)

    plan = LEVELS | {"metric": "steps", "at_least": 1}
    assert tiny(Paid(), out="run", curriculum=plan, log_every=20).summary["level"] == 1
    for wages in ((9, 2, 5), (1, 9, 5), (1,), (1, 2, 0.5)):
        with pytest.raises(InputError, match=r"curriculum\.levels"):
            resume(*wages)
    assert [resume(1, 2, 7).summary[key] for key in ("level", "return_mean")] == [2, 21]
    assert purerl.load("run", env=Paid()).evaluate(1)["env_wage"] == 7


def test_two_limits_on_an_episode_are_refused():
    keys = {"env_parameters": {"max_episode_steps": 5}, "max_episode_steps": 9}
    with pytest.raises(InputError, match="a parameter of that name sets the limit"):
        tiny("MiniGrid-DoorKey-5x5-v0", **keys)


@pytest.mark.long
def test_a_trial_that_stays_on_an_easier_level_has_no_score(capsys):
    config = {"algorithm": "a2c", "env": f"{__name__}:PaidInPython-v0", "steps": 1_000}
    config |= {"curriculum": LEVELS | {"at_least": 99}, "search": {"agent.gamma": [0.9]}}
    with pytest.raises(purerl.RunError, match="No trial finished"):
        purerl.tune(config, out="search", trials=1, seeds=1)
    assert "ended on level 0, before the curriculum's last" in capsys.readouterr().out


def test_runs_that_ended_on_other_levels_get_no_verdict():
    for name, threshold in (("easy", 3), ("hard", 99)):
        tiny(Paid(), out=name, curriculum=LEVELS | {"at_least": threshold}, steps=600)
    assert "they differ in env_wage" in purerl.compare("easy", "hard")


def test_the_policy_of_each_evaluation_can_be_kept():
    scoring = {"every": 20, "episodes": 1, "final_episodes": 1}
    run = tiny("purerl/CartPole-v1", eval=scoring, checkpoint={"keep": True})
    kept = sorted((run.path / "policies").iterdir())
    assert [int(purerl.load(path).state.steps) for path in kept] == [32, 48]  # in rounds of 16
