"""Sends a run's metrics and videos to TensorBoard and Weights & Biases."""

import contextlib
import os
import textwrap
import time
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from purerl.config import yaml_io
from purerl.config.schema import Config
from purerl.errors import import_extra
from purerl.report.playback import to_gif
from purerl.store.folder import RunFolder

_GIF_WIDTH = 320


class TensorBoard:
    """Writes a run's config, metrics and videos as TensorBoard events in its folder."""

    def __init__(self, folder: RunFolder, config: Config, steps: int) -> None:
        from tensorboard.compat.proto import event_pb2, summary_pb2
        from tensorboard.plugins.text.summary_v2 import text_pb
        from tensorboard.summary.writer.event_file_writer import EventFileWriter

        self._event, self._summary = event_pb2.Event, summary_pb2.Summary
        self._writer = EventFileWriter(str(folder.root / "tensorboard"), flush_secs=5)
        # Tells readers to forget what a killed run logged after its checkpoint.
        self._add(steps + 1, session_log=event_pb2.SessionLog(status=event_pb2.SessionLog.START))
        as_code = textwrap.indent(yaml_io.dump(config.to_config()), "    ")  # text is Markdown
        self._add(steps + 1, summary=text_pb("config", as_code))

    def scalars(self, steps: int, values: Mapping[str, float]) -> None:
        entries = [{"tag": name, "simple_value": value} for name, value in values.items()]
        self._add(steps, summary=self._summary(value=entries))

    def video(self, steps: int, mp4: Path, fps: float) -> None:
        gif = to_gif(mp4.read_bytes(), fps, _GIF_WIDTH)
        entry = {"tag": "video", "image": {"encoded_image_string": gif, "colorspace": 3}}
        self._add(steps, summary=self._summary(value=[entry]))

    def flush(self) -> None:
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()

    def _add(self, steps: int, **content: Any) -> None:
        self._writer.add_event(self._event(wall_time=time.time(), step=steps, **content))


class WandB:
    """Logs a run to Weights & Biases, whose environment variables set the project and account."""

    def __init__(self, folder: RunFolder, config: Config, steps: int) -> None:
        self._wandb = import_extra("wandb", "wandb", "The wandb logger")
        self._run = self._wandb.init(
            project=os.environ.get("WANDB_PROJECT", "purerl"),
            name=os.environ.get("WANDB_NAME", folder.root.name),
            id=folder.id,
            resume="allow" if steps else None,
            reinit="create_new",
            dir=folder.root,
            config=config.to_config(),
            settings=self._wandb.Settings(console="off", quiet=True),
        )
        # W&B's own step never goes back, so it would drop the rows that a resume logs again.
        self._run.define_metric("*", step_metric="steps")

    def scalars(self, steps: int, values: Mapping[str, float]) -> None:
        self._run.log({"steps": steps, **values})

    def video(self, steps: int, mp4: Path, fps: float) -> None:
        self._run.log({"video": self._wandb.Video(str(mp4), format="mp4"), "steps": steps})

    def flush(self) -> None:
        """Do nothing, because W&B's own process has already received everything."""

    def close(self) -> None:
        self._run.finish()


_KINDS = {"tensorboard": TensorBoard, "wandb": WandB}


class Loggers:
    """The loggers that a config names, opened at `steps`. One that fails warns and is dropped."""

    def __init__(self, folder: RunFolder, config: Config, steps: int) -> None:
        self._open: dict[str, Any] = dict.fromkeys(config.loggers)
        for name in list(self._open):
            with self._dropped_on_error(name):
                self._open[name] = _KINDS[name](folder, config, steps)

    def send(self, method: str, *arguments: Any) -> None:
        """Call `method` with `arguments` on every logger. One that raises warns and is dropped."""
        for name, logger in list(self._open.items()):
            with self._dropped_on_error(name):
                getattr(logger, method)(*arguments)

    @contextlib.contextmanager
    def _dropped_on_error(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            del self._open[name]
            problem = f"The logger {name} failed, and the run continues without it."
            warnings.warn(f"{problem} {type(error).__name__}: {error}", stacklevel=3)
