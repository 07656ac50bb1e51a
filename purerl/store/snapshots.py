"""Atari snapshots as files."""

import importlib.metadata
import os
from pathlib import Path
from typing import Any

from purerl.agents import TrainState
from purerl.envs.atari.ale import Snapshot
from purerl.store import files
from purerl.types import PyTree, TimeStep

_ARRAYS = ("obs", "screen", "emulator")


def load_snapshot(path: str | os.PathLike[str]) -> Snapshot:
    """Open an Atari snapshot. `run.values(snapshot.obs[None])` gives its action values."""
    facts, arrays = files.read_archive(Path(path).expanduser(), "snapshot")
    with files.understanding(path):
        named = {name: arrays[name] for name in _ARRAYS}
        return Snapshot(game=str(facts["game"]), score=float(facts["score"]), **named)


class Milestones:
    """Watches games on ale-py, and saves the first whose score passes each multiple of `every`.

    Attributes:
        paths: The files so far, named for the steps of training and the milestone.
    """

    def __init__(self, folder: Path, state: TrainState, every: float | None) -> None:
        self._folder, self._steps, self._every = folder, int(state.steps), every
        self._passed: float | None = None
        self.paths: list[Path] = []

    def __call__(self, env_state: PyTree, timestep: TimeStep, memory: PyTree) -> None:
        if self._every is None:
            return
        for game, last in zip(env_state.simulator.games, timestep.last, strict=True):
            milestone = game.score // self._every * self._every
            if self._passed is None:  # a game that starts from a snapshot has a score already
                self._passed = milestone
            if milestone > self._passed and not last:
                self._passed = milestone
                self._save(game.snapshot(), milestone)

    def _save(self, snapshot: Snapshot, milestone: float) -> None:
        if self._folder.is_absolute():  # a run folder's
            files.refuse_links(self._folder.parent, self._folder.name)
        name = f"{self._steps:010d}-score-{milestone:.12g}"
        path, number = self._folder / f"{name}.npz", 1
        while path.exists():
            path = self._folder / f"{name}-{(number := number + 1)}.npz"
        facts: dict[str, Any] = {"game": snapshot.game, "score": snapshot.score}
        facts["ale_py"] = importlib.metadata.version("ale-py")
        files.write_archive(path, "snapshot", facts, {k: getattr(snapshot, k) for k in _ARRAYS})
        self.paths.append(path)
