"""The run folder. `docs/run-folder.md` describes its format."""

import csv
import itertools
import json
import math
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import numpy as np

from purerl.errors import InputError
from purerl.loops.episodes import Episodes
from purerl.store import yaml_io
from purerl.store.config import Config

FORMAT = 1
EPISODE_COLUMNS = ("episode", "steps", "seconds", "return", "length")


class RunFolder:
    """The files of one run. Logs are appended whole lines at a time, and closed in between."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self.config = self.path / "config.yaml"
        self.metrics = self.path / "metrics.jsonl"
        self.episodes = self.path / "episodes.csv"
        self.summary = self.path / "summary.json"
        self.curve = self.path / "curve.png"
        self.checkpoints = self.path / "checkpoints"

    @classmethod
    def unused(cls, name: str) -> Self:
        """A folder under `runs/`, named for the config and the time, that does not exist yet."""
        stem = f"runs/{name}-{time.strftime('%Y%m%d-%H%M%S')}"
        paths = (Path(stem if n == 1 else f"{stem}-{n}") for n in itertools.count(1))
        return cls(next(path for path in paths if not path.exists()))

    def create(self, config: Config) -> None:
        """Start a run here, unless that would overwrite anything."""
        files = self.config, self.metrics, self.episodes, self.summary, self.curve, self.checkpoints
        try:
            if taken := [path.name for path in files if path.exists()]:
                raise InputError(
                    f"{self.path} already holds a run ({taken[0]} is there). Choose another folder."
                )
            self.path.mkdir(parents=True, exist_ok=True)
            with self.config.open("x", encoding="utf-8") as file:
                file.write(yaml_io.dump(config.to_config()))
        except OSError as error:
            raise InputError(
                f"A run cannot be written to {self.path}: {error.strerror}."
            ) from error
        self.metrics.touch()
        self.episodes.write_text(",".join(EPISODE_COLUMNS) + "\n")

    def read_config(self) -> dict[str, Any]:
        if not self.config.is_file():
            raise InputError(f"{self.path} is not a run folder: it has no config.yaml.")
        return yaml_io.read(self.config)

    def append_metrics(self, row: Mapping[str, Any]) -> None:
        with self.metrics.open("a", encoding="utf-8") as file:
            file.write(to_json(row) + "\n")

    def read_metrics(self) -> list[dict[str, Any]]:
        return [json.loads(line) for line in self.metrics.read_text(encoding="utf-8").splitlines()]

    def append_episodes(self, first: int, episodes: Episodes, seconds: float) -> None:
        """Add episodes that are numbered from `first`."""
        rows = zip(itertools.count(first), episodes.steps, episodes.returns, episodes.lengths)
        with self.episodes.open("a", newline="") as file:
            csv.writer(file, lineterminator="\n").writerows(
                (number, steps, f"{seconds:.2f}", f"{score:.7g}", length)
                for number, steps, score, length in rows
            )

    def read_episodes(self) -> dict[str, np.ndarray]:
        """One array for each of `EPISODE_COLUMNS`."""
        with self.episodes.open(newline="") as file:
            rows = np.array(list(csv.reader(file))[1:], float).reshape(-1, len(EPISODE_COLUMNS))
        return dict(zip(EPISODE_COLUMNS, rows.T, strict=True))

    def write_summary(self, summary: Mapping[str, Any]) -> None:
        draft = self.summary.with_suffix(".tmp")
        draft.write_text(to_json({"format": FORMAT, **summary}, indent=2) + "\n", encoding="utf-8")
        draft.replace(self.summary)

    def read_summary(self) -> dict[str, Any]:
        """The summary; empty while the run is under way."""
        return read_json(self.summary) if self.summary.exists() else {}


def to_json(row: Mapping[str, Any], indent: int | None = None) -> str:
    """Strict JSON, in which a number that is not finite is null."""
    finite = {
        k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in row.items()
    }
    return json.dumps(finite, indent=indent)


def read_json(path: Path) -> dict[str, Any]:
    """A JSON file of a run, which names its format."""
    try:
        data = json.loads(path.read_text(encoding="utf-8"))
        newer = data["format"] > FORMAT
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} is damaged: {error}") from error
    if newer:
        raise InputError(
            f"{path} has format {data['format']}, and this version of purerl reads up to "
            f"{FORMAT}. Upgrade purerl."
        )
    return data
