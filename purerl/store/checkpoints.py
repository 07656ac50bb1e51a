"""Saving and opening checkpoints, in the layout that `docs/run-folder.md` describes.

Each checkpoint is self-contained, with the best parameters so far, and appears in one atomic
rename. Orbax only serialises three of its parts. The rename, the checksums and the retention are
done here, because they also cover the replay buffer and `meta.json`, and Orbax's Zarr layout has no
checksums.
"""

import dataclasses
import functools
import os
import re
import shutil
import warnings
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from purerl.agents import Agent, TrainState
from purerl.config import yaml_io
from purerl.config.resolve import describe_edits
from purerl.config.schema import BestOrLatest, Config
from purerl.envs.spaces import describe
from purerl.errors import InputError
from purerl.loops import LoopState, Trainer
from purerl.loops.state import rollout_shapes
from purerl.store import trees
from purerl.store.archives import read_archive
from purerl.store.files import (
    FORMAT,
    DamagedError,
    parse_errors_as_damaged,
    read_json,
    sync,
    to_json,
)
from purerl.store.folder import RunFolder
from purerl.store.migrations import migrate, migrate_loop
from purerl.types import Array, PyTree, Spec

T = TypeVar("T")

_NAME = re.compile(r"\d{10}(-\d{4,})?")  # not a copy that a file manager has made
_KEPT_CHECKPOINTS = 2  # the latest, and one to fall back on


class Best(NamedTuple):
    """The train state with the best value of the metric `eval.best_by` so far, and its score."""

    state: TrainState
    score: float


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """One checkpoint's folder, and the contents of its `meta.json`."""

    path: Path
    meta: dict[str, Any]

    @property
    def spec(self) -> Spec:
        with parse_errors_as_damaged(self.path / "meta.json"):
            return trees.spec_from_json(self.meta["spec"])

    @property
    def config(self) -> dict[str, Any] | None:
        """The run's config when the checkpoint was written, or None if it was not stored."""
        with parse_errors_as_damaged(meta := self.path / "meta.json"):
            text = self.meta.get("config")
            return None if text is None else {**yaml_io.parse_value(text, str(meta))}

    def progress(self, read: Callable[[Any], T]) -> T:
        """Return the stored training progress, as parsed by `read`."""
        with parse_errors_as_damaged(self.path / "meta.json"):
            return read(self.meta["progress"])

    def has(self, part: str) -> bool:
        return part in self.meta["files"]

    def verified_path(self, part: str) -> Path:
        """Return the folder of one part, after checking the checksum of each of its files.

        A missing or changed file raises `DamagedError`. Zarr would read a missing one as zeros.
        """
        with parse_errors_as_damaged(self.path / "meta.json"):
            checksums = self.meta["files"][part].items()
        for name, checksum in checksums:
            path = self.path / part / name
            if not path.is_file() or _checksum(path) != checksum:
                problem = "is cut short or has changed" if path.exists() else "is missing"
                raise DamagedError(
                    f"The checkpoint {self.path} is damaged: {part}/{name} {problem}."
                )
        return self.path / part

    def arrays(self, which: BestOrLatest) -> dict[str, Any]:
        """Return the arrays of the best or the latest train state, by name.

        Before the first evaluation, the best is the latest.
        """
        return trees.read_tree(
            self.verified_path("best" if which == "best" and self.has("best") else "state")
        )

    def train_state(self, which: BestOrLatest, agent: Agent) -> TrainState:
        return trees.restore_train_state(
            self.arrays(which), agent, self.spec, f"The checkpoint {self.path}"
        )

    def best(self, agent: Agent) -> Best | None:
        """Return the best train state with its score, or None before the first evaluation."""
        score = self.meta["best_score"]
        return None if score is None else Best(self.train_state("best", agent), score)

    def loop_state(
        self, trainer: Trainer, key: Array, allow_empty_replay: bool = False
    ) -> LoopState:
        """Return the loop state from which training resumes. `key` is the run's initial key.

        A simulator outside JAX starts new episodes, and a replay buffer that was not saved starts
        empty. With `allow_empty_replay`, a damaged replay buffer starts empty too.
        """
        train = self.train_state("latest", trainer.agent)
        saved = trees.read_tree(self.verified_path("loop"))
        try:
            replay_folder = self.verified_path("replay") if self.has("replay") else None
        except DamagedError as error:
            if not allow_empty_replay:
                raise DamagedError(
                    f"{error} (checkpoint.replay=false would do without it.)"
                ) from error
            warnings.warn(f"{error} The replay buffer starts empty.", stacklevel=2)
            replay_folder = None
        fresh = trainer.init(key)  # allocated after the checks, so that a fallback has the memory
        if any(name.startswith("pending-") for name in saved):
            fresh = fresh.replace(pending=rollout_shapes(trainer.agent, fresh))
        # A run that was saved on a simulator may go on with its twin.
        goes_on = trainer.env.pure and any(name.startswith("actor-env-") for name in saved)
        wanted = loop_part(fresh, goes_on)
        state = trees.fill(wanted, migrate_loop(saved, trees.by_name(wanted)), self.path)
        train = train.replace(spec=fresh.train.spec)  # with the environment's goals
        replay, devices = fresh.replay, trainer.devices
        if replay_folder:
            shares = devices.shares(replay).items()
            replay = devices.join(
                {n: trees.read_replay(replay_folder / n, empty) for n, empty in shares}
            )
        state = devices.place(state.replace(train=train, replay=replay), trainer.env.pure)
        return state if goes_on else trainer.restart(state)


def save(
    folder: RunFolder,
    state: LoopState,
    pure: bool,
    best: Best | None,
    progress: Mapping[str, Any],
    write_replay: Callable[[Path, PyTree], None] = trees.write_replay,
    config: Config | None = None,
) -> Path:
    """Write a checkpoint atomically, delete all but the newest two, and return its path.

    Args:
        state: If its `replay` is None, no replay buffer is written.
        pure: Whether the environments run in JAX, so that their state can be saved.
        progress: Plain data that a resume needs.
    """
    steps = int(state.train.steps)
    parts: dict[str, tuple[Callable[[Path, PyTree], None], PyTree]] = {
        "state": (trees.write_tree, state.train),
        "loop": (trees.write_tree, loop_part(state, pure)),
    }
    if best is not None and int(best.state.steps) != steps:
        parts["best"] = trees.write_tree, best.state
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
    for old in paths(folder)[_KEPT_CHECKPOINTS:]:
        shutil.rmtree(old.rename(draft))
    return path


def refuse_small_disk(folder: RunFolder, replay_bytes: int) -> None:
    """Raise unless three replay buffers fit on the disk, counting saved ones as free space."""
    place = next(each for each in (folder.root, *folder.root.parents) if each.exists())
    files = (each.stat() for each in folder.checkpoints.glob("*/replay/**/*.npy"))
    held = sum(getattr(stat, "st_blocks", stat.st_size // 512) * 512 for stat in files)
    copies, room = _KEPT_CHECKPOINTS + 1, shutil.disk_usage(place).free + held
    if (needed := copies * replay_bytes) > room:
        raise InputError(
            f"The checkpoints need {needed / 1e9:,.2f} GB for {copies} copies of the replay "
            f"buffer, but the disk of {folder.path} has {room / 1e9:,.2f} GB free. "
            "Lower agent.capacity, set checkpoint.replay=false, or use another disk."
        )


def paths(folder: RunFolder) -> list[Path]:
    """Return the folders of a run's checkpoints, newest first."""
    found = folder.checkpoints.glob("[0-9]" * 10 + "*")
    return sorted((path for path in found if _NAME.fullmatch(path.name)), reverse=True)


def open_newest(folder: RunFolder, use: Callable[[Checkpoint], T]) -> T:
    """Return `use` of the newest checkpoint for which it raises no `DamagedError`.

    It warns if it skips one, and raises if none is left.
    """
    errors: list[DamagedError] = []
    for path in (listed := paths(folder)):
        try:
            result = use(Checkpoint(path, _read_meta(path)))
        except DamagedError as error:
            if paths(folder) != listed:  # a running job replaced the checkpoint meanwhile
                return open_newest(folder, use)
            errors.append(error)
            continue
        if errors:
            warnings.warn(f"{errors[0]} Using the one before, {path.name}.", stacklevel=2)
        return result
    if errors:
        raise DamagedError(f"{errors[0]} No earlier checkpoint is intact.") from errors[0]
    raise InputError(f"{folder.path} has no checkpoint yet.")


def set_aside_newer(folder: RunFolder, kept: Path) -> None:
    """Rename each checkpoint newer than `kept` to `STEP.damaged`. Parts of it may be of use."""
    for path in paths(folder):
        if path > kept:
            shutil.rmtree(aside := path.with_suffix(".damaged"), ignore_errors=True)
            path.rename(aside)


def _next_path(folder: RunFolder, steps: int) -> Path:
    """Return the path for a new checkpoint, with a numbered suffix if that step already has one."""
    name = f"{steps:010d}"
    newest = next((path.name for path in paths(folder)), "")
    count = int(newest[11:] or 1) + 1 if newest.startswith(name) else 0
    return folder.checkpoints / (f"{name}-{count:04d}" if count else name)


def _read_meta(path: Path) -> dict[str, Any]:
    meta = read_json(path / "meta.json")
    if missing := {"steps", "spec", "best_score", "progress", "files"} - meta.keys():
        raise DamagedError(f"The checkpoint {path} is damaged: meta.json lacks '{min(missing)}'.")
    if not (isinstance(meta["files"], dict) and isinstance(meta["best_score"], int | float | None)):
        raise DamagedError(f"The checkpoint {path} has a damaged meta.json.")
    return meta


def loop_part(state: LoopState, pure: bool) -> LoopState:
    """Return `state` without its train state, its replay buffer and any simulator outside JAX."""
    actor = state.actor if pure else state.actor._replace(env=None)
    return state.replace(train=None, replay=None, actor=actor)


def _checksums(part: Path) -> dict[str, str]:
    files = sorted(path for path in part.rglob("*") if path.is_file())
    return {path.relative_to(part).as_posix(): _checksum(path) for path in files}


def _checksum(path: Path) -> str:
    """Return a file's size and CRC-32, as "SIZE:CRC"."""
    value = 0
    with path.open("rb") as file:
        for chunk in iter(functools.partial(file.read, 1 << 20), b""):
            value = zlib.crc32(chunk, value)
        return f"{file.tell()}:{value:08x}"


class Saved(NamedTuple):
    """A trained agent as read from a run folder or an exported policy file.

    Attributes:
        config: The config that it was trained with, as plain data.
        arrays: Its train state's arrays, by name.
        folder: None for a policy file.
        edits: How the folder's `config.yaml` differs from `config`, in words.
        progress: What a run folder's checkpoint recorded of the run's progress.
    """

    config: dict[str, Any]
    spec: Spec
    arrays: dict[str, Any]
    path: str | os.PathLike[str]
    folder: RunFolder | None = None
    edits: str = ""
    progress: Any = None

    def train_state(self, agent: Agent) -> TrainState:
        return trees.restore_train_state(
            self.arrays, agent, self.spec, self.path, exported=not self.folder
        )


def open_saved(path: str | os.PathLike[str], which: BestOrLatest | None = None) -> Saved:
    """Read the trained agent in a run folder or an exported policy file.

    `which` chooses a run's best or latest checkpoint. By default, its `eval.checkpoint` does.
    """
    if which not in (None, "best", "latest"):
        raise InputError(f"checkpoint should be 'best' or 'latest', not {which!r}.")
    if (file := Path(path).expanduser()).is_file():
        if which is not None:
            raise InputError(f"{path} is one policy, so there is no checkpoint to choose.")
        metadata, arrays = read_archive(file, "policy")
        with parse_errors_as_damaged(path):
            config, spec = migrate({**metadata["config"]}), trees.spec_from_json(metadata["spec"])
        return Saved(config, spec, arrays, path)
    folder = RunFolder.existing(path)
    config = folder.read_config()
    with parse_errors_as_damaged(folder.config):
        chosen = which or (config.get("eval") or {}).get("checkpoint", "best")

    def read(found: Checkpoint) -> Saved:
        trained = migrate(found.config) if found.config else config
        # Only the evaluation settings are taken from config.yaml, which the user may have edited.
        kept = trained | {key: config[key] for key in ("eval",) if key in config}
        told = describe_edits(trained, config), found.progress(dict)
        return Saved(kept, found.spec, found.arrays(chosen), path, folder, *told)

    return open_newest(folder, read)


def saved_config(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Return the config that a run folder or an exported policy was trained with, as plain data."""
    is_file = Path(path).expanduser().is_file()
    return open_saved(path).config if is_file else RunFolder.existing(path).trained_config()


def refuse_other_units(trained_on: Spec, spec: Spec, source: object) -> None:
    """Raise if `spec` has other action bounds or observation units than a policy was trained on.

    That includes an observation layout that differs, or standardising that the policy lacked. Its
    parameters might fit such an environment, but would mean something else there.
    """

    def units(spec: Spec) -> tuple[Any, ...]:
        bounds = None if spec.discrete else (spec.action_low, spec.action_high)
        parts = [(part.path, part.pixels, part.first) for part in spec.layout]
        return bounds, parts

    lacks_statistics = spec.seen.standardized and not trained_on.seen.standardized
    if lacks_statistics or units(trained_on) != units(spec):
        raise InputError(
            f"{source} does not fit this environment, whose numbers would mean something else to "
            f"its policy. It was trained on {describe(trained_on)}. This has {describe(spec)}."
        )
