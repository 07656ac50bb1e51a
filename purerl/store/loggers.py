"""Copies of a run's logs for TensorBoard and Weights & Biases. None can end a run."""

import math
import os
import textwrap
import time
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from purerl.errors import import_extra
from purerl.store import yaml_io
from purerl.store.config import Config
from purerl.store.folder import RunFolder


class Clip(NamedTuple):
    """A video as an MP4 file, and a function that makes a small GIF of it."""

    mp4: Path
    gif: Callable[[], bytes]


class Logger(Protocol):
    def scalars(self, steps: int, values: Mapping[str, float]) -> None: ...

    def video(self, steps: int, clip: Clip) -> None: ...

    def flush(self) -> None: ...

    def close(self) -> None: ...


class TensorBoard:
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

    def video(self, steps: int, clip: Clip) -> None:
        entry = {"tag": "video", "image": {"encoded_image_string": clip.gif(), "colorspace": 3}}
        self._add(steps, summary=self._summary(value=[entry]))

    def flush(self) -> None:
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()

    def _add(self, steps: int, **content: Any) -> None:
        self._writer.add_event(self._event(wall_time=time.time(), step=steps, **content))


class WandB:
    """W&B's own environment variables choose the project, the account and the offline mode."""

    def __init__(self, folder: RunFolder, config: Config, steps: int) -> None:
        self._wandb = import_extra("wandb", "wandb", "It")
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

    def scalars(self, steps: int, values: Mapping[str, float]) -> None:
        self._run.log(dict(values), step=steps)

    def video(self, steps: int, clip: Clip) -> None:
        self._run.log({"video": self._wandb.Video(str(clip.mp4), format="mp4")}, step=steps)

    def flush(self) -> None:
        """W&B's own process has everything already."""

    def close(self) -> None:
        self._run.finish()


KINDS: dict[str, Callable[[RunFolder, Config, int], Logger]] = {
    "tensorboard": TensorBoard,
    "wandb": WandB,
}


class Loggers:
    """The config's loggers, for a run that is at `steps`. One that fails warns and is dropped."""

    def __init__(self, folder: RunFolder, config: Config, steps: int) -> None:
        self._open: dict[str, Logger] = {}
        for name in dict.fromkeys(config.loggers):
            try:
                self._open[name] = KINDS[name](folder, config, steps)
            except Exception as error:
                _warn(name, error)

    def row(self, row: Mapping[str, float]) -> None:
        values = {k: v for k, v in row.items() if k != "steps" and math.isfinite(v)}
        self._each(lambda logger: logger.scalars(int(row["steps"]), values))

    def video(self, steps: int, clip: Clip) -> None:
        self._each(lambda logger: logger.video(steps, clip))

    def flush(self) -> None:
        self._each(lambda logger: logger.flush())

    def close(self) -> None:
        self._each(lambda logger: logger.close())

    def _each(self, action: Callable[[Logger], None]) -> None:
        for name, logger in list(self._open.items()):
            try:
                action(logger)
            except Exception as error:
                del self._open[name]
                _warn(name, error)


def _warn(name: str, error: Exception) -> None:
    cause = f"{type(error).__name__}: {error}"
    warnings.warn(
        f"The logger {name} failed, and the run goes on without it. {cause}", stacklevel=3
    )
