from pathlib import Path

import gymnasium
import numpy as np
import pygame
import pytest
from PIL import Image

import purerl
from purerl.envs.envpool import opengl
from purerl.report.playback import Window
from tests.helpers import frames, invoke, small


@pytest.mark.parametrize(
    "env",
    [
        "Breakout-v5",
        "LunarLander-v3",
        "Pendulum-v1",
        "InvertedPendulumSwingupBulletEnv-v0",
        "HalfCheetah-v4",
        "purerl/Swingup-v0",
    ],
)
def test_a_random_policy_is_filmed_in_each_family(env):
    if env.startswith("HalfCheetah") and not opengl.works():
        with pytest.raises(purerl.InputError, match="needs an OpenGL driver"):
            invoke("play", env)
        return
    written = invoke("play", env, "--max-steps", 8).splitlines()[-1].removeprefix("Wrote ")
    film = frames(written).astype(int)
    assert len(film) == 9
    assert np.abs(film[-1] - film[0]).max() > 50


def test_a_run_plays_to_mp4_and_gif_with_its_values(run):
    episode = run.play("clip.mp4", episodes=2)
    assert len(frames("clip.mp4")) == len(episode.values) == sum(episode.returns) + 2
    np.testing.assert_allclose(episode.values[3], run.values(episode.obs[3][None])[0], 1e-6)
    assert [text.get_text() for text in episode.plot_values().legends[0].texts] == ["LEFT", "RIGHT"]
    assert "data:video/mp4" in episode._repr_html_()
    invoke("play", run.export("policy.npz"), "--video", "clip.gif", "--values", "values.png")
    assert Image.open("clip.gif").n_frames > 1
    assert Image.open("values.png").format == "PNG"


@pytest.fixture
def shown(monkeypatch):
    """What a real window held after each frame. Its user closes it at the fifth."""
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    pictures, show = [], Window.show

    def watch(window, frame):
        if len(pictures) == 4:
            pygame.event.post(pygame.event.Event(pygame.QUIT))
        if still_open := show(window, frame):
            pictures.append(pygame.surfarray.array3d(pygame.display.get_surface()))
        return still_open

    monkeypatch.setattr(Window, "show", watch)
    return pictures


def test_where_there_is_a_screen_play_opens_a_window_until_it_is_closed(run, shown):
    assert invoke("play", run.path) == "Return 4.00 in 4 steps\n"
    assert (shown[0] != shown[-1]).any()


def test_training_can_be_watched_and_outlives_its_window(shown):
    assert small(steps=512, render=True).summary["steps"] == 512
    assert len(shown) == 4


def test_a_gymnasium_environment_of_ones_own_is_drawn_without_being_asked_how(run):
    episode = run.play("clip.mp4", env=lambda: gymnasium.make("CartPole-v1"), max_steps=3)
    assert frames("clip.mp4").shape == (len(episode.rewards), 400, 600, 3)


@pytest.mark.long
def test_an_atari_run_records_videos_values_and_snapshots_to_go_on_from():
    agent = {"capacity": 100, "torso": "mlp", "widths": [4], "eval_epsilon": 1}
    settings = {"every": 8, "episodes": 1, "final_episodes": 1, "max_episode_steps": 400}
    settings |= {"video": True, "video_steps": 20, "snapshot_every": 1}
    run = small("Breakout-v5", steps=8, num_envs=4, agent=agent, eval=settings, out="run")
    assert len(frames("run/videos/0000000008.mp4")) == 21
    assert Image.open("run/videos/0000000008.png").format == "PNG"

    snapshot = purerl.load_snapshot(path := Path("run/snapshots/0000000008-score-1.npz"))
    episode = run.play(snapshot=path, snapshot_every=1)
    assert (snapshot.score, episode.action_names) == (1, ("NOOP", "FIRE", "RIGHT", "LEFT"))
    np.testing.assert_allclose(episode.values[:1], run.values(snapshot.obs[None]), 1e-5)
    scores = [purerl.load_snapshot(path).score for path in episode.snapshots]
    assert scores == list(range(2, 2 + int(episode.returns[0])))
    assert not {path, *episode.snapshots} & {*run.play(snapshot_every=1).snapshots}
    assert "over 2 episodes" in invoke("eval", "run", "--snapshot", path, "--episodes", 2)
    with pytest.raises(purerl.InputError, match="is a snapshot, not a policy"):
        purerl.load(path)
