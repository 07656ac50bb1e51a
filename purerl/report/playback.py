"""Plays episodes for the user to watch: in a window, in a notebook, or as MP4 and GIF video."""

import base64
import contextlib
import dataclasses
import io
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, Self

import imageio_ffmpeg
import numpy as np
from PIL import Image

from purerl import masks
from purerl.agents import Agent, TrainState
from purerl.envs import Env
from purerl.errors import InputError, RunError, return_text
from purerl.loops import evaluate
from purerl.loops.evaluation import Watch, values_of
from purerl.report.progress import NotebookOutput, in_notebook
from purerl.store.files import output
from purerl.types import Array, PyTree, Spec, TimeStep

if TYPE_CHECKING:
    from purerl.report.plots import Plot

_MAX_IMAGES = 8
_MIN_HEIGHT = 300


@dataclasses.dataclass(kw_only=True, eq=False, repr=False)
class Playback:
    """The episodes that `run.play` recorded. A notebook shows their video.

    Attributes:
        returns: Each episode's unclipped return; the last may have been cut short.
        rewards: The unclipped reward `[T]` that came with each frame.
        starts: The frame on which each episode begins.
        values: `[T, A]` or `[T]`, for each frame. A random or cloned policy has none.
        action_names: The name of each column of action values.
        obs: Observations by frame number. If they are images, only a few are kept.
        shown: Whether the episodes were shown in a window.
        snapshots: The Atari snapshots that were saved.
    """

    spec: Spec
    fps: float
    returns: list[float]
    rewards: np.ndarray
    starts: list[int]
    values: np.ndarray | None
    action_names: tuple[str, ...]
    obs: dict[int, np.ndarray]
    mp4: bytes
    shown: bool = False
    snapshots: list[Path] = dataclasses.field(default_factory=list)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the video as `.mp4` or `.gif`."""
        check_video_format(path)
        if not self.mp4:
            raise InputError("There is no video: it was played with render=False.")
        gif = Path(path).suffix.lower() == ".gif"
        with output(path) as draft:
            draft.write_bytes(to_gif(self.mp4, self.fps) if gif else self.mp4)

    def plot_values(self) -> "Plot":
        """Plot the value of each action, or of the state, along the episodes."""
        from purerl.report.plots import plot_values

        if self.values is None:
            raise InputError("A random or cloned policy has no values.")
        return plot_values(self.values, self.rewards, self.starts, self.action_names)

    def plot_observations(self) -> "Plot":
        """Plot the observations that the network was given."""
        from purerl.report.plots import plot_observations

        return plot_observations(self.obs, self.spec)

    def __repr__(self) -> str:
        returns = ", ".join(map(return_text, self.returns))
        return f"<Playback of {len(self.rewards):,} frames, with return {returns}>"

    def _repr_html_(self) -> str:
        source = f"data:video/mp4;base64,{base64.b64encode(self.mp4).decode()}"
        return f'<video controls loop muted playsinline src="{source}"></video>'


class _StopPlaying(Exception):
    pass


class _Recorder:
    """Collects the rewards, values and observations of the episodes in one environment."""

    def __init__(self, agent: Agent, state: TrainState, env: Env) -> None:
        self._agent, self._state, self._env = agent, state, env
        self._stride, self._ended = 1, True
        self.returns: list[float] = []
        self.rewards: list[float] = []
        self.starts: list[int] = []
        self.values: list[np.ndarray] = []
        self.obs: dict[int, np.ndarray] = {}

    def add(self, timestep: TimeStep, memory: PyTree) -> None:
        if self._ended:
            self.returns.append(0.0)
            self.starts.append(len(self.rewards))
        self._ended = bool(np.asarray(self._env.spec.by_game(timestep).last)[0])
        if len(self.rewards) % self._stride == 0:
            self.obs[len(self.rewards)] = masks.split(self._env.spec, np.array(timestep.obs))[0][0]
        if self._env.spec.has_images and len(self.obs) > _MAX_IMAGES:
            self._stride *= 2
            self.obs = {t: obs for t, obs in self.obs.items() if t % self._stride == 0}
        self.rewards.append(float(np.asarray(timestep.raw_reward)[0]))
        self.returns[-1] += self.rewards[-1]
        if self._state.params is not None and self._agent.learns_from_rewards:
            values = values_of(self._agent, self._state, timestep.obs, memory)
            self.values.append(np.array(values)[0])


def wants_window(file: Any, window: bool | None, render: bool) -> bool:
    """Check the arguments of `Run.play`, and return whether it should open a window.

    If `window` is None, it should when rendering with a screen, no `file` and no notebook.
    """
    if file is not None:
        check_video_format(file)
    if not render and (window or file is not None):
        raise InputError("A video or a window needs render=True.")
    if window is None:
        return render and file is None and has_screen() and not in_notebook()
    return window


def record(
    agent: Agent,
    state: TrainState,
    env: Env,
    key: Array,
    episodes: int = 1,
    max_steps: int | None = None,
    window: str | None = None,
    watch: Watch | None = None,
    draw: bool = True,
) -> Playback:
    """Play `episodes` in one environment, and return their video, rewards and values.

    With `window`, they are also shown in a window of that title. Playing ends early after
    `max_steps`, or when the window is closed. `watch` is called at each step. Without `draw`,
    nothing is rendered.
    """
    recorder = _Recorder(agent, state, env)

    def each_step(env_state: PyTree, timestep: TimeStep, memory: PyTree) -> None:
        recorder.add(timestep, memory)
        if watch:
            watch(env_state, timestep, memory)
        if draw:
            encoder.add(frame := env.render(env_state))
            if screen and not screen.show(frame):
                raise _StopPlaying
        if len(recorder.rewards) - 1 == max_steps:
            raise _StopPlaying

    with contextlib.ExitStack() as stack, VideoEncoder(env.fps) as encoder:
        screen = None
        if window:
            screen = stack.enter_context(contextlib.closing(Window(window, env.fps)))
        with contextlib.suppress(_StopPlaying):
            evaluate(agent, state, env, key, episodes, each_step)
        mp4 = encoder.finish() if draw else b""
    values: Any = np.stack(recorder.values) if recorder.values else None
    return Playback(
        spec=env.spec.seen,
        fps=env.fps,
        returns=recorder.returns,
        rewards=np.array(recorder.rewards),
        starts=recorder.starts,
        values=values,
        action_names=env.action_names() if np.ndim(values) == 2 else (),
        obs=recorder.obs,
        mp4=mp4,
        shown=bool(window),
    )


def check_video_format(path: str | os.PathLike[str]) -> None:
    """Raise unless `path` ends in .mp4 or .gif."""
    if Path(path).suffix.lower() not in (".mp4", ".gif"):
        raise InputError(f"{path} should end in .mp4 or .gif.")


def _zoom_factor(frame: np.ndarray) -> int:
    """Return the least whole factor that makes `frame` at least 300 pixels high."""
    return -(-_MIN_HEIGHT // len(frame))


class VideoEncoder:
    """Streams uint8 frames `[H, W, 3]` to ffmpeg, which makes an H.264 video for browsers."""

    def __init__(self, fps: float) -> None:
        self._fps, self._stack = fps, contextlib.ExitStack()
        self._ffmpeg: Any = None

    def __enter__(self) -> Self:
        self._folder = Path(self._stack.enter_context(tempfile.TemporaryDirectory()))
        return self

    def __exit__(self, *exception: object) -> None:
        with contextlib.suppress(BrokenPipeError):
            self._stack.close()

    def add(self, frame: np.ndarray) -> None:
        if self._ffmpeg is None:
            (height, width, _), factor = frame.shape, _zoom_factor(frame)
            size = f"scale=iw*{factor}:ih*{factor}:flags=neighbor,pad=ceil(iw/2)*2:ceil(ih/2)*2"
            source = f"-f rawvideo -pix_fmt rgb24 -s {width}x{height} -r {self._fps} -i -"
            codec = "-c:v libx264 -preset veryfast -crf 20 -pix_fmt yuv420p -movflags +faststart"
            self._shape = frame.shape
            self._ffmpeg = self._stack.enter_context(
                _start_ffmpeg(f"{source} -vf {size} {codec} video.mp4", self._folder)
            )
        if frame.shape != self._shape:
            raise RunError(f"The frames changed shape, from {self._shape} to {frame.shape}.")
        with contextlib.suppress(BrokenPipeError):  # `finish` reports the cause
            self._ffmpeg.stdin.write(frame.tobytes())

    def finish(self) -> bytes:
        """Wait for ffmpeg to end, and return the bytes of the MP4 file."""
        _wait_for_ffmpeg(self._ffmpeg)
        return (self._folder / "video.mp4").read_bytes()


def to_gif(mp4: bytes, fps: float, max_width: int = 600) -> bytes:
    """Convert an MP4 video to a GIF of at most 25 frames a second and `max_width` pixels."""
    size = f"fps={min(fps, 25)},scale='min(iw,{max_width})':-1:flags=area"
    palette = "split[a][b];[a]palettegen=max_colors=64[p];[b][p]paletteuse=dither=none"
    with tempfile.TemporaryDirectory() as name:
        Path(name, "video.mp4").write_bytes(mp4)
        with _start_ffmpeg(f"-i video.mp4 -vf {size},{palette} video.gif", Path(name)) as ffmpeg:
            _wait_for_ffmpeg(ffmpeg)
        return Path(name, "video.gif").read_bytes()


def _start_ffmpeg(arguments: str, folder: Path) -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        [imageio_ffmpeg.get_ffmpeg_exe(), "-loglevel", "error", *arguments.split()],
        cwd=folder,
        stdin=subprocess.PIPE,
        stderr=subprocess.PIPE,
        start_new_session=True,  # Ctrl-C is for the run to handle
    )


def _wait_for_ffmpeg(ffmpeg: subprocess.Popen[bytes]) -> None:
    errors = ffmpeg.communicate()[1]
    if ffmpeg.returncode:
        raise RunError(f"ffmpeg could not write the video: {errors.decode(errors='replace')}")


class Screen(Protocol):
    def show(self, frame: np.ndarray) -> bool:
        """Draw a uint8 frame `[H, W, 3]`, and return False once the user has closed the screen."""

    def close(self) -> None: ...


def has_screen() -> bool:
    """Return whether a display variable is set on Linux. On other systems, return True."""
    names = ("DISPLAY", "WAYLAND_DISPLAY", "SDL_VIDEODRIVER")
    return sys.platform != "linux" or any(map(os.environ.get, names))


def check_can_watch() -> None:
    """Raise unless frames can be shown live, in a window or in a notebook."""
    if not (in_notebook() or has_screen()):
        raise InputError(
            "render: there is no screen to open a window on. Record videos with eval.video=true."
        )


def open_screen(title: str) -> Screen:
    """Return a screen for live frames: the running cell in a notebook, and otherwise a window."""
    return NotebookScreen() if in_notebook() else Window(title)


class Window:
    """A pygame window that Esc or Q closes. With `fps`, `show` waits to keep that frame rate."""

    def __init__(self, title: str, fps: float = 0) -> None:
        os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
        os.environ.setdefault("SDL_NO_SIGNAL_HANDLERS", "1")
        import pygame

        self._pygame, self._title, self._fps = pygame, title, fps
        self._clock = pygame.time.Clock()
        self._surface: Any = None
        try:
            pygame.display.init()
        except pygame.error as error:
            raise InputError(f"A window cannot be opened: {error}.") from error

    def show(self, frame: np.ndarray) -> bool:
        pygame = self._pygame
        if not pygame.display.get_init():
            return False
        if self._surface is None:
            size = frame.shape[1] * _zoom_factor(frame), frame.shape[0] * _zoom_factor(frame)
            self._surface = pygame.display.set_mode(size)
            pygame.display.set_caption(self._title)
        picture = pygame.surfarray.make_surface(frame.swapaxes(0, 1))
        self._surface.blit(pygame.transform.scale(picture, self._surface.get_size()), (0, 0))
        pygame.display.flip()
        self._clock.tick(self._fps)
        for event in pygame.event.get():
            pressed = event.type == pygame.KEYDOWN and event.key in (pygame.K_ESCAPE, pygame.K_q)
            if pressed or event.type == pygame.QUIT:
                self.close()
                return False
        return True

    def close(self) -> None:
        self._pygame.display.quit()


class NotebookScreen:
    """Shows each frame in the running notebook cell, in place of the previous one."""

    def __init__(self) -> None:
        self._output = NotebookOutput()

    def show(self, frame: np.ndarray) -> bool:
        Image.fromarray(frame).save(buffer := io.BytesIO(), "jpeg", quality=85)
        self._output.show("image/jpeg", buffer.getvalue())
        return True

    def close(self) -> None:
        """Do nothing, so that the last frame stays visible."""
