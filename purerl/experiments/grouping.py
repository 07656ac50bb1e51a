"""Which runs are repeats of one another, and what sets the rest apart."""

import collections
import re
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from purerl.config.plain import env_name, flatten
from purerl.errors import InputError
from purerl.experiments import grid
from purerl.store.folder import RunFolder
from purerl.store.migrations import with_later_defaults

# Keys that are no part of the method.
_INCIDENTAL = (
    *("env", "seed", "device", "processes", "log_every", "loggers", "render", "doctor"),
    *("checkpoint.", "eval.video", "eval.snapshot_every", "planned_steps"),
)
AGENT_CODE, ENV_CODE = "agent_code", "env_code"
_DERIVED = "loop", "lag", AGENT_CODE
# Wrappers that change what an agent sees or learns from, and leave the score as it is.
_SAME_SCORE = re.compile(
    r"gymnasium\.wrappers:(\w+Observation|ClipReward|NormalizeReward|ClipAction|RescaleAction"
    r"|RecordEpisodeStatistics)"
)


def find_runs(paths: Sequence[Path]) -> list[RunFolder]:
    """The runs at these paths, or anywhere below them, each once."""

    def below(path: Path) -> Iterator[Path]:
        if (path / "run.json").is_file() or (path / "metrics.jsonl").is_file():
            yield path
        elif path.is_dir():
            for inner in sorted(path.iterdir()):
                if inner.is_dir() and not inner.is_symlink():
                    yield from below(inner)

    found: dict[Path, Path] = {}
    for path in paths:
        try:
            runs = list(below(path.expanduser()))
        except OSError as error:
            raise InputError(f"{error.filename} cannot be read: {error.strerror}.") from error
        if not runs:
            raise InputError(f"There is no run in {path}.")
        found |= {run.resolve(): run for run in runs}
    return [RunFolder.existing(path) for path in found.values()]


def task_of(folder: RunFolder, config: Mapping[str, Any]) -> frozenset[tuple[str, str]]:
    """What gives a run's score its meaning besides the environment's name, as keys and values."""
    limit = (config.get("eval") or {}).get("max_episode_steps") or config.get("max_episode_steps")
    record = _last_record(folder)
    options = {k: v for k, v in (config.get("env_options") or {}).items() if k != "num_threads"}

    def keeps_the_score(entry: Any) -> bool:
        name = next(iter(entry), "") if isinstance(entry, Mapping) else entry
        return name in record.get("same_score", ()) or bool(_SAME_SCORE.fullmatch(str(name)))

    task = {
        **flatten(options, "env_options."),
        "max_episode_steps": limit,
        "atari": config.get("atari"),
        "wrappers": [each for each in config.get("wrappers") or () if not keeps_the_score(each)],
        **({ENV_CODE: record["task"]} if record.get("task") else {}),
    }
    return frozenset((key, repr(value)) for key, value in task.items())


def _last_record(folder: RunFolder) -> dict[str, Any]:
    return (folder.read_provenance() or [{}])[-1]


def _code(folder: RunFolder) -> dict[str, str]:
    """Short digests of the user's own code, as it was when the run last trained."""
    record = _last_record(folder)
    digests = {AGENT_CODE: record.get("agent"), ENV_CODE: record.get("env")}
    return {k: f"{zlib.crc32(repr(v).encode()):08x}" for k, v in digests.items() if v}


def group(folders: Sequence[RunFolder]) -> tuple[dict[str, list[RunFolder]], list[str]]:
    """The runs of each method, by the fewest settings that tell it apart, and notes on that.

    Only runs on the same environment are held against one another: a method may have other
    settings on each.
    """
    runs: dict[Any, tuple[RunFolder, str, dict[str, str]]] = {}
    notes = []
    configs = [folder.trained_config() for folder in folders]
    if len({frozenset(flatten(config)) for config in configs}) > 1:  # perhaps of two releases
        configs = list(map(with_later_defaults, configs))
    for folder, config in zip(folders, configs, strict=True):
        if config.get("uint8") == "pixels" and not folder.read_provenance():  # format 1's default
            config = config | {"uint8": "auto"}
        settings = {
            key: grid.label({key: value})
            for key, value in (flatten(config) | _code(folder)).items()
            if not any(key == k or (k[-1] == "." and key.startswith(k)) for k in _INCIDENTAL)
        }
        identity = env_name(config), config.get("seed"), frozenset(settings.values())
        if identity in runs:
            notes.append(f"{folder.path} repeats {runs[identity][0].path}, and is left out.")
        else:
            runs[identity] = folder, identity[0], settings

    def kinds(keys: Sequence[str]) -> int:
        return len({(env, *map(settings.get, keys)) for _, env, settings in runs.values()})

    every = list(dict.fromkeys(key for *_, settings in runs.values() for key in settings))
    differing = [key for key in every if kinds([key]) > kinds([])]
    # What every run has comes first, and a number before what was derived from it.
    rarity = collections.Counter(key for *_, settings in runs.values() for key in settings)
    chosen: list[str] = []
    for key in sorted(differing, key=lambda key: (-rarity[key], key in _DERIVED)):
        if kinds([*chosen, key]) > kinds(chosen):
            chosen.append(key)
    if rest := [key for key in differing if key not in chosen]:
        more = f" and {len(rest) - 6} more" if len(rest) > 6 else ""
        notes.append(f"The groups also differ in {', '.join(rest[:6])}{more}.")

    groups: dict[str, list[RunFolder]] = {}
    for folder, _, settings in runs.values():
        name = " ".join(settings[key] for key in chosen or ["algorithm"] if key in settings)
        groups.setdefault(name or "default", []).append(folder)
    return groups, notes
