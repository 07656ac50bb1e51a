"""What a run shows and logs while it trains."""

import contextlib
import math
from collections.abc import Mapping
from typing import Any, Self

from purerl.agents import TrainState
from purerl.doctor.findings import Finding
from purerl.loops.evaluation import Watch
from purerl.report import playback, screens, video
from purerl.report.notebook import Slot, in_notebook
from purerl.report.progress import Display
from purerl.store.config import title
from purerl.store.files import write_bytes
from purerl.store.folder import RunFolder
from purerl.store.loggers import Clip, Loggers
from purerl.training import seeds
from purerl.training.attending import Attending
from purerl.training.live import LiveRun
from purerl.training.process import Pacer

_GIF_WIDTH = 320


class Outputs:
    """The progress line, the loggers, findings, the live curve, videos and the window.

    Attributes:
        seconds_per_frame: How often the window needs a new picture.
    """

    def __init__(self, live: LiveRun, folder: RunFolder, visible: bool) -> None:
        self._live, self._folder, config = live, folder, live.config
        self.display = Display(None if config.steps == config.most_steps else config.steps, visible)
        self._cell = Slot() if visible and in_notebook() else None
        # Someone is looking at a notebook, so its curve is worth more of the time.
        self._drawing = Pacer(1, 0.05) if self._cell else Pacer(10, 0.003)
        self._doctor = Attending(live, folder) if config.doctor and visible else None
        self._screen: screens.Screen | None = None
        self.seconds_per_frame = math.inf

    def __enter__(self) -> Self:
        config, trainer, steps = self._live.config, self._live.trainer, self._live.ledger.steps
        with contextlib.ExitStack() as stack:
            stack.enter_context(self.display)
            self._loggers = Loggers(self._folder, config, steps)
            stack.callback(self._loggers.close)
            if config.render:
                self._screen = screens.open_screen(title(config.to_config()))
                self.seconds_per_frame = 1 / trainer.env.fps
                stack.callback(self._screen.close)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._stack.close()

    def log(self, row: Mapping[str, float]) -> None:
        self._loggers.row(row)
        if "eval_return_mean" in row:
            scores = row["eval_return_mean"], row["eval_return_std"]
            self.display.evaluation(int(row["steps"]), *scores)
        if self._doctor:
            self._report(self._doctor.add(row))

    def consult_doctor(
        self, finished: bool = False, result: Mapping[str, Any] | None = None
    ) -> None:
        if self._doctor:
            self._report(self._doctor.look(finished, result))

    def flush(self) -> None:
        self._loggers.flush()

    def show_progress(self) -> None:
        live, ledger = self._live, self._live.ledger
        self.display.update(ledger.steps, ledger.steps_per_second, ledger.latest["return_mean"])
        env = live.trainer.env
        if self._screen and not self._screen.show(env.render(live.first_share().actor.env)):
            self._screen, self.seconds_per_frame = None, math.inf
        if self._drawing.due and not live.batched:
            self.draw_curve()

    def draw_curve(self) -> None:
        from purerl.report.curves import learning_curves  # slow, and no part of a drawing's cost

        with self._drawing.timing():
            png = learning_curves([self._folder]).png()
            write_bytes(self._folder.curve, png)
            if self._cell:
                self._cell.show("image/png", png)

    def record_video(self, train: TrainState, watch: Watch) -> None:
        """If evaluations have one: an episode's video, and beside it the values along it."""
        config, env, steps = self._live.config, self._live.video_env, int(train.steps)
        if env is None:
            return
        key = seeds.key_for(config.seed, seeds.PLAY, steps)
        episode = playback.record(
            config.agent, train, env, key, max_steps=config.eval.video_steps, watch=watch
        )
        path = self._folder.videos / f"{steps:010d}.mp4"
        write_bytes(path, episode.mp4)
        write_bytes(path.with_suffix(".png"), episode.plot_values().png())
        self._loggers.video(
            steps, Clip(path, lambda: video.to_gif(episode.mp4, env.fps, _GIF_WIDTH))
        )

    def _report(self, findings: list[Finding]) -> None:
        for finding in findings:
            self.display.say(f"purerl doctor: {finding}")
