"""A trained agent on disk, whether in a run folder or in an exported file."""

import os
from pathlib import Path
from typing import Any, NamedTuple

from purerl.agents import Agent, TrainState
from purerl.config.revise import edits
from purerl.config.schema import Which
from purerl.errors import InputError
from purerl.store import checkpoints, files, policy, trees
from purerl.store.folder import RunFolder
from purerl.store.migrations import migrate
from purerl.types import Spec


class Saved(NamedTuple):
    """Its config as plain data, and its train state's arrays by name. A file has no `folder`."""

    config: dict[str, Any]
    spec: Spec
    arrays: dict[str, Any]
    path: str | os.PathLike[str]
    folder: RunFolder | None = None
    edits: str = ""  # of the folder's config.yaml, which `config` does not follow

    def train_state(self, agent: Agent) -> TrainState:
        return policy.restore(self.arrays, agent, self.spec, self.path, exported=not self.folder)


def open_saved(path: str | os.PathLike[str], which: Which | None = None) -> Saved:
    """`which` is by default the checkpoint behind the run's result."""
    if which not in (None, "best", "latest"):
        raise InputError(f"checkpoint should be 'best' or 'latest', not {which!r}.")
    if (file := Path(path).expanduser()).is_file():
        if which is not None:
            raise InputError(f"{path} is one policy, so there is no checkpoint to choose.")
        facts, arrays = files.read_archive(file, "policy")
        with files.understanding(path):
            config, spec = migrate({**facts["config"]}), trees.spec_from_json(facts["spec"])
        return Saved(config, spec, arrays, path)
    folder = RunFolder.existing(path)
    config = folder.read_config()
    with files.understanding(folder.config):
        chosen = which or (config.get("eval") or {}).get("checkpoint", "best")

    def read(found: checkpoints.Checkpoint) -> Saved:
        trained = migrate(found.config) if found.config else config
        # How a run is evaluated may change. Nothing else of config.yaml reaches its policy.
        kept = trained | {key: config[key] for key in ("eval",) if key in config}
        return Saved(kept, found.spec, found.arrays(chosen), path, folder, edits(trained, config))

    return checkpoints.open_newest(folder, read)


def saved_config(path: str | os.PathLike[str]) -> dict[str, Any]:
    """That of a run folder or an exported policy, as plain data."""
    is_file = Path(path).expanduser().is_file()
    return open_saved(path).config if is_file else RunFolder.existing(path).trained_config()
