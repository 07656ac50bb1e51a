"""Checkpoints. Each is whole in itself, the best parameters so far included, and commits at once.

`docs/run-folder.md` describes the layout.
"""

import dataclasses
import functools
import re
import shutil
import warnings
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from purerl.agents import Agent, TrainState
from purerl.config import yaml_io
from purerl.config.schema import Config, Which
from purerl.errors import InputError
from purerl.loops import LoopState, Trainer
from purerl.loops.state import rollout_shapes
from purerl.store import blocks, policy, trees
from purerl.store.files import FORMAT, Damaged, read_json, sync, to_json, understanding
from purerl.store.folder import RunFolder
from purerl.store.migrations import migrate_loop
from purerl.types import Array, PyTree, Spec

T = TypeVar("T")

_NAME = re.compile(r"\d{10}(-\d{4,})?")  # not a copy that a file manager has made
_KEPT = 2  # the latest, and one to fall back on


class Best(NamedTuple):
    """The train state with the highest mean return in a periodic evaluation."""

    state: TrainState
    score: float


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    path: Path
    meta: dict[str, Any]

    @property
    def spec(self) -> Spec:
        with understanding(self.path / "meta.json"):
            return trees.spec_from_json(self.meta["spec"])

    @property
    def config(self) -> dict[str, Any] | None:
        """The run's config when this was written. The earliest releases did not keep it."""
        with understanding(meta := self.path / "meta.json"):
            text = self.meta.get("config")
            return None if text is None else {**yaml_io.parse_value(text, str(meta))}

    def progress(self, read: Callable[[Any], T]) -> T:
        with understanding(self.path / "meta.json"):
            return read(self.meta["progress"])

    def has(self, part: str) -> bool:
        return part in self.meta["files"]

    def verified(self, part: str) -> Path:
        """A part's folder. Zarr would read a missing file as zeros, so each is checked first."""
        with understanding(self.path / "meta.json"):
            checksums = self.meta["files"][part].items()
        for name, checksum in checksums:
            path = self.path / part / name
            if not path.is_file() or _checksum(path) != checksum:
                problem = "is cut short or has changed" if path.exists() else "is missing"
                raise Damaged(f"The checkpoint {self.path} is damaged: {part}/{name} {problem}.")
        return self.path / part

    def arrays(self, which: Which) -> dict[str, Any]:
        """A train state's arrays by name. With no evaluation yet, the best is the latest."""
        return trees.read(
            self.verified("best" if which == "best" and self.has("best") else "state")
        )

    def train_state(self, which: Which, agent: Agent) -> TrainState:
        return policy.restore(self.arrays(which), agent, self.spec, f"The checkpoint {self.path}")

    def best(self, agent: Agent) -> Best | None:
        score = self.meta["best_score"]
        return None if score is None else Best(self.train_state("best", agent), score)

    def loop_state(self, trainer: Trainer, key: Array, refill: bool = False) -> LoopState:
        """The state to go on from. `key` is the one that the run began with.

        A simulator outside JAX starts new episodes, and a replay that was not saved starts empty.
        With `refill`, so does one that is damaged.
        """
        train = self.train_state("latest", trainer.agent)
        saved = trees.read(self.verified("loop"))
        try:
            replay_folder = self.verified("replay") if self.has("replay") else None
        except Damaged as error:
            if not refill:
                raise Damaged(f"{error} (checkpoint.replay=false would do without it.)") from error
            warnings.warn(f"{error} The replay starts empty.", stacklevel=2)
            replay_folder = None
        fresh = trainer.init(key)  # only now: a damaged checkpoint must not keep a replay alive
        if any(name.startswith("pending-") for name in saved):
            fresh = fresh.replace(pending=rollout_shapes(trainer.agent, fresh))
        wanted = loop_part(fresh, trainer.env.pure)
        state = trees.fill(wanted, migrate_loop(saved, trees.by_name(wanted)), self.path)
        train = train.replace(spec=fresh.train.spec)  # with the environment's goals
        replay, devices = fresh.replay, trainer.devices
        if replay_folder:
            shares = devices.shares(replay).items()
            replay = devices.join({n: blocks.read(replay_folder / n, empty) for n, empty in shares})
        state = devices.place(state.replace(train=train, replay=replay), trainer.env.pure)
        return state if trainer.env.pure else trainer.restart(state)


def save(
    folder: RunFolder,
    state: LoopState,
    pure: bool,
    best: Best | None,
    progress: Mapping[str, Any],
    write_replay: Callable[[Path, PyTree], None] = blocks.write,
    config: Config | None = None,
) -> Path:
    """Write a checkpoint, drop those no longer needed, and return its path.

    Args:
        state: A replay of None is left out.
        pure: Whether the environments' state can be saved.
        progress: Plain data that a resume needs.
    """
    steps = int(state.train.steps)
    parts: dict[str, tuple[Callable[[Path, PyTree], None], PyTree]] = {
        "state": (trees.write, state.train),
        "loop": (trees.write, loop_part(state, pure)),
    }
    if best is not None and int(best.state.steps) != steps:
        parts["best"] = trees.write, best.state
    if state.replay is not None:
        parts["replay"] = write_replay, state.replay
    meta = {"format": FORMAT, "steps": steps, "spec": trees.spec_to_json(state.train.spec)}
    meta |= {"best_score": best and best.score, "progress": progress}
    meta["config"] = config and yaml_io.dump(config.to_config())  # JSON has no infinity

    draft, path = folder.draft, _next_path(folder, steps)
    shutil.rmtree(draft, ignore_errors=True)
    try:
        draft.mkdir(parents=True)
        for part, (write, tree) in parts.items():
            write(draft / part, tree)
        meta["files"] = {part: _checksums(draft / part) for part in parts}
        (draft / "meta.json").write_text(to_json(meta), encoding="utf-8")
        for entry in (*draft.rglob("*"), draft):
            sync(entry)
        draft.rename(path)
        sync(folder.checkpoints)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    folder.mark_saved()
    for old in paths(folder)[_KEPT:]:
        shutil.rmtree(old.rename(draft))
    return path


def refuse_small_disk(folder: RunFolder, replay_bytes: int) -> None:
    """Raise unless the disk has room for the checkpoints that are kept, and for the next."""
    place = next(each for each in (folder.root, *folder.root.parents) if each.exists())
    files = (each.stat() for each in folder.checkpoints.glob("*/replay/**/*.npy"))
    held = sum(getattr(facts, "st_blocks", facts.st_size // 512) * 512 for facts in files)
    if (needed := (_KEPT + 1) * replay_bytes) > (room := shutil.disk_usage(place).free + held):
        raise InputError(
            f"The checkpoints need {needed / 1e9:,.2f} GB for {_KEPT + 1} copies of the replay, "
            f"but the disk of {folder.path} has {room / 1e9:,.2f} GB free. Lower agent.capacity, "
            "set checkpoint.replay=false, or use another disk."
        )


def paths(folder: RunFolder) -> list[Path]:
    """The checkpoints' folders, newest first."""
    found = folder.checkpoints.glob("[0-9]" * 10 + "*")
    return sorted((path for path in found if _NAME.fullmatch(path.name)), reverse=True)


def open_newest(folder: RunFolder, use: Callable[[Checkpoint], T]) -> T:
    """`use` of the newest checkpoint that it does not find damaged."""
    failures: list[Damaged] = []
    for path in (listed := paths(folder)):
        try:
            result = use(Checkpoint(path, _read_meta(path)))
        except Damaged as failure:
            if paths(folder) != listed:  # a run under way has moved on
                return open_newest(folder, use)
            failures.append(failure)
            continue
        if failures:
            warnings.warn(f"{failures[0]} Using the one before, {path.name}.", stacklevel=2)
        return result
    if failures:
        raise Damaged(f"{failures[0]} No earlier checkpoint is intact.") from failures[0]
    raise InputError(f"{folder.path} has no checkpoint yet.")


def set_aside_newer(folder: RunFolder, kept: Path) -> None:
    """Rename the damaged checkpoints after `kept`. Parts of them may still be of use."""
    for path in paths(folder):
        if path > kept:
            shutil.rmtree(aside := path.with_suffix(".damaged"), ignore_errors=True)
            path.rename(aside)


def _next_path(folder: RunFolder, steps: int) -> Path:
    """A second checkpoint of one step gets a longer name, so that it never replaces the first."""
    name = f"{steps:010d}"
    newest = next((path.name for path in paths(folder)), "")
    count = int(newest[11:] or 1) + 1 if newest.startswith(name) else 0
    return folder.checkpoints / (f"{name}-{count:04d}" if count else name)


def _read_meta(path: Path) -> dict[str, Any]:
    meta = read_json(path / "meta.json")
    if missing := {"steps", "spec", "best_score", "progress", "files"} - meta.keys():
        raise Damaged(f"The checkpoint {path} is damaged: meta.json lacks '{min(missing)}'.")
    if not (isinstance(meta["files"], dict) and isinstance(meta["best_score"], int | float | None)):
        raise Damaged(f"The checkpoint {path} has a damaged meta.json.")
    return meta


def loop_part(state: LoopState, pure: bool) -> LoopState:
    """All but the train state, the replay and a simulator outside JAX."""
    actor = state.actor if pure else state.actor._replace(env=None)
    return state.replace(train=None, replay=None, actor=actor)


def _checksums(part: Path) -> dict[str, str]:
    files = sorted(path for path in part.rglob("*") if path.is_file())
    return {path.relative_to(part).as_posix(): _checksum(path) for path in files}


def _checksum(path: Path) -> str:
    value = 0
    with path.open("rb") as file:
        for chunk in iter(functools.partial(file.read, 1 << 20), b""):
            value = zlib.crc32(chunk, value)
        return f"{file.tell()}:{value:08x}"
