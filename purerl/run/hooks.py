"""Hooks that report on a run as it trains: progress, loggers, videos, the curve and findings."""

import contextlib
import math
import warnings
from collections.abc import Mapping

import jax
import numpy as np

from purerl.config.devices import device_note
from purerl.envs.info import format_info_metrics, format_task
from purerl.envs.spaces import describe
from purerl.errors import InputError, return_text
from purerl.health.runs import diagnose_rows, facts_from_config, facts_from_summary
from purerl.jax_utils import current_device
from purerl.networks.views import ByName
from purerl.report import playback
from purerl.report.loggers import Loggers
from purerl.report.progress import Display, NotebookOutput, in_notebook
from purerl.run import seeds
from purerl.run.progress import Pacer
from purerl.run.session import Session
from purerl.store.archives import export_policy
from purerl.store.files import write_bytes
from purerl.store.folder import RunFolder
from purerl.types import TimeStep

_SECONDS_TO_FORECAST = 5.0


class Hook:
    """The base of a session's observers, which are told of each event and never change training."""

    most_seconds = math.inf  # the longest acceptable time between `after_rounds` calls

    def after_rounds(self) -> None: ...

    def before_evaluation(self) -> None: ...

    def in_evaluation(self, timestep: TimeStep) -> None: ...

    def after_evaluation(self) -> None: ...

    def after_row(self, row: Mapping[str, float]) -> None: ...

    def before_checkpoint(self) -> None: ...

    def after_summary(self) -> None: ...


def open_hooks(
    session: Session, end: contextlib.ExitStack, visible: bool, alone: bool
) -> list[Hook]:
    """Create the hooks that the session's config asks for, and register their cleanup on `end`.

    Unless `visible`, nothing is printed. `alone` is false for a run in a batch.
    """
    line = ProgressLine(session, end, visible)
    hooks = [line, LoggersAndVideos(session, end), LearningCurve(session, visible, alone)]
    if session.config.doctor and visible:
        hooks.append(Doctor(session, line.display))
    if session.config.render:
        hooks.append(Window(session, end))
    return hooks


class ProgressLine(Hook):
    """Prints a run's opening lines, its live progress and its result."""

    def __init__(self, session: Session, end: contextlib.ExitStack, visible: bool) -> None:
        config, env, steps = session.config, session.envs.train, session.progress.steps
        self._session, self._has_forecast, self._level = session, False, session.progress.level
        self._learning_since: tuple[int, float] | None = None  # steps, and seconds of training
        self.display = Display(None if config.steps == config.most_steps else config.steps, visible)
        end.callback(self._close)
        end.enter_context(self.display)
        devices = f"{config.devices} devices," if config.devices > 1 else "device"
        sources = [f"{config.num_envs} environments on {env.simulator}"] * (
            not config.agent.offline
        )
        sources += [repr(session.trainer.data)[1:-1]] * bool(config.data)
        self.display.say(
            f"{config.title}: {devices} {current_device().device_kind}, "
            f"{session.trainer.loop} loop, {' and '.join(sources)}"
            + (f", from step {steps:,}" if steps else "")
        )
        if visible:
            self.display.say(_describe_setup(session))
        if visible and config.device == "auto" and (note := device_note(current_device())):
            self.display.say(note)

    def after_rounds(self) -> None:
        """Show the progress. Soon after the warm-up, also say how long the run will take.

        A warm-up has no updates, so its speed can be many times that of the rest.
        """
        now = self._session.progress
        if now.level != self._level:
            self._level, values = now.level, self._session.config.curriculum.levels[now.level]
            self.display.say(f"{now.logged_at:,} steps: level {now.level}, with {values}")
        shown = "loss" if self._session.config.agent.offline else "return_mean"
        metric = shown.removesuffix("_mean"), now.latest[shown]
        if self._learning_since is None:
            self.display.update(now.steps, now.steps_per_second, metric, False)
            if now.steps > getattr(self._session.trainer.agent, "warmup", 0):
                self._learning_since = now.steps, now.training_seconds
            return
        steps, seconds = np.subtract((now.steps, now.training_seconds), self._learning_since)
        if seconds >= _SECONDS_TO_FORECAST and not self._has_forecast:
            self._has_forecast = True
            self.display.forecast(now.steps, steps / seconds)
        self.display.update(now.steps, steps / seconds, metric)

    def before_evaluation(self) -> None:
        self.display.begin_evaluation()

    def in_evaluation(self, timestep: TimeStep) -> None:
        self.display.count_evaluation(self._session.envs.eval.spec.by_game(timestep).last)

    def before_checkpoint(self) -> None:
        self.display.begin("saving")

    def after_row(self, row: Mapping[str, float]) -> None:
        if "eval_return_mean" in row:
            scores = row["eval_return_mean"], row["eval_return_std"]
            self.display.evaluation(int(row["steps"]), *scores)

    def _close(self) -> None:
        if self._session.folder.summary.exists() and not self._session.error:
            self.display.say(result_text(self._session.folder))


def _describe_setup(session: Session) -> str:
    """Return a line that describes the run's observations, actions and network."""
    agent, state = session.config.agent, session.train_state()
    maker = getattr(type(agent), "make_network", None)
    if agent.network is not None:
        name = type(agent.network).__name__
    elif getattr(maker, "__module__", "").startswith("purerl."):
        torso = agent.make_torso(state.spec)
        name = f"{type(torso.torso if isinstance(torso, ByName) else torso).__name__} torso"
    else:
        name = f"{type(agent).__name__}'s own"
    count = sum(np.size(leaf) for leaf in jax.tree.leaves(state.params))
    line = f"{describe(state.spec)}; network: {name}, {count:,} parameters"
    return line[0].upper() + line[1:]


def result_text(folder: RunFolder) -> str:
    """Return the text that reports a finished or interrupted run, from its `summary.json`."""
    summary = folder.read_summary()
    if summary["stopped_by"] == "interrupt":
        steps, saved = summary["steps"], summary.get("checkpoint_steps", summary["steps"])
        fate = "saved" if saved == steps else f"last saved at step {saved:,}"
        return f"Interrupted at step {steps:,}, and {fate}. To go on: {folder.resume_command}"
    held_out = (
        "Loss {held_out_loss:.4g} and action error {held_out_action_error:.3g} on held-out episodes"
    )
    if summary["return_mean"] is None:
        result = (
            "With no simulator there is no return. The policy is that of step {checkpoint_steps:,}"
        )
    else:
        result = f"Return {return_text(summary['return_mean'], summary['return_std'])} over "
        result += "{episodes} fresh episodes, with the parameters of step {checkpoint_steps:,}"
    training = (
        "{steps:,} steps and {updates:,} updates in {seconds:,.1f} s "
        "({compile_seconds:,.1f} s compiling), {steps_per_second:,.0f} steps/s"
    )
    lines = [result.format(**summary), format_info_metrics(summary), format_task(summary)]
    lines += [held_out.format(**summary)] if summary.get("held_out_loss") is not None else []
    if summary["steps_per_second"]:  # none if it was trained elsewhere
        lines += [training.format(**summary), f"Learning curve: {folder.path / folder.curve.name}"]
    return "\n".join(filter(None, lines))


class LoggersAndVideos(Hook):
    """Sends metrics to the configured loggers, and keeps what each evaluation asks for."""

    def __init__(self, session: Session, end: contextlib.ExitStack) -> None:
        self._session = session
        self._loggers = Loggers(session.folder, session.config, session.progress.steps)
        end.callback(self._loggers.send, "close")

    def after_evaluation(self) -> None:
        """Keep the policy, and record an episode with its values, as far as the config asks."""
        session, config, steps = self._session, self._session.in_use, self._session.progress.steps
        if config.checkpoint.keep:
            export_policy(
                session.folder.policies / f"{steps:010d}.npz", config, session.train_state()
            )
        if env := session.envs.video:
            key, state = seeds.key_for(config.seed, seeds.PLAY, steps), session.train_state()
            limit, watch = config.eval.video_steps, session.check_signals
            with session.envs.exclusive(env):
                episode = playback.record(config.agent, state, env, key, 1, limit, watch=watch)
            write_bytes(path := session.folder.videos / f"{steps:010d}.mp4", episode.mp4)
            if episode.values is not None:
                write_bytes(path.with_suffix(".png"), episode.plot_values().png())
            self._loggers.send("video", steps, path, env.fps)

    def after_row(self, row: Mapping[str, float]) -> None:
        values = {k: v for k, v in row.items() if k != "steps" and math.isfinite(v)}
        self._loggers.send("scalars", int(row["steps"]), values)

    def before_checkpoint(self) -> None:
        self._loggers.send("flush")


class LearningCurve(Hook):
    """Redraws `curve.png`, and shows it in a notebook. A batched run draws only at its end."""

    def __init__(self, session: Session, visible: bool, alone: bool) -> None:
        self._folder, self._alone = session.folder, alone
        self._cell = NotebookOutput() if visible and in_notebook() else None
        # Someone is looking at a notebook, so its curve is worth more of the time.
        self._pacer = Pacer(1, 0.05) if self._cell else Pacer(10, 0.003)

    def after_rounds(self) -> None:
        if self._alone and self._pacer.due:
            self.after_summary()

    def after_summary(self) -> None:
        from purerl.report import plots  # matplotlib is slow to import

        with self._pacer.timing():
            try:
                png = plots.learning_curves([self._folder]).png()
            except InputError as error:  # someone has edited a file, which must not end the run
                warnings.warn(f"The learning curve cannot be drawn. {error}", stacklevel=1)
                return
            write_bytes(self._folder.curve, png)
            if self._cell:
                self._cell.show("image/png", png)


class Doctor(Hook):
    """Diagnoses the metrics during training, and prints each finding once, even across resumes."""

    def __init__(self, session: Session, display: Display) -> None:
        self._session, self._display, self._pacer = session, display, Pacer(1, 0.002)
        self._rows = session.folder.read_metrics()
        images = session.envs.train.spec.has_images
        self._facts = facts_from_config(session.config.to_config(), images)
        self.diagnose()

    def after_row(self, row: Mapping[str, float]) -> None:
        self._rows.append(dict(row))
        if self._pacer.due:
            self.diagnose()

    def before_checkpoint(self) -> None:
        self.diagnose(finished=bool(self._session.progress.reason_to_stop(self._session.config)))

    def after_summary(self) -> None:
        self.diagnose(**facts_from_summary(self._session.folder.read_summary()))

    def diagnose(self, finished: bool = False, **result: float) -> None:
        facts, told = self._facts | result | {"finished": finished}, self._session.progress.findings
        with self._pacer.timing():
            findings = diagnose_rows("", self._rows, facts).findings
        for finding in [finding for finding in findings if finding.id not in told]:
            told.append(finding.id)
            self._display.say(f"purerl doctor: {finding}")


class Window(Hook):
    """Shows the first training environment live in a window, until the user closes it."""

    def __init__(self, session: Session, end: contextlib.ExitStack) -> None:
        self._session, self._screen = session, playback.open_screen(session.config.title)
        self.most_seconds = 1 / session.envs.train.fps
        end.callback(self._screen.close)

    def after_rounds(self) -> None:
        if self.most_seconds < math.inf and not self._session.envs.train_was_closed:
            state = self._session.trainer.devices.first_share(self._session.state.actor.env)
            if not self._screen.show(self._session.envs.train.render(state)):
                self.most_seconds = math.inf
