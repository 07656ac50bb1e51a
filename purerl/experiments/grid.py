"""Expands `key=a,b,c` arguments into the runs of a grid, without importing JAX.

`atari.csv` defines the Atari suites: the 57 games of DeepMind's DQN Zoo, the 49 of Mnih et al.
(2015), and the five of Aitchison et al. (2023). It also has DQN Zoo's returns of a random policy
and of a professional tester, from up to 30 no-ops and in games of at most 30 minutes, and
the weights of the Atari-5 estimate.
"""

import collections
import csv
import functools
import itertools
import json
import math
import re
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from purerl.config import yaml_io
from purerl.errors import InputError, printable

MAX_RUNS = 10_000

Grid = dict[str, list[Any]]

_RANGE = re.compile(r"(-?\d[\d_]{0,30})\.\.(-?\d[\d_]{0,30})")
_MAX_NAME_BYTES = 120


def parse_grid(*arguments: str) -> dict[str, dict[str, Any]]:
    """Expand `key=a,b` arguments into every combination: each run's overrides, by folder name.

    Examples:
        >>> purerl.parse_grid("seed=0..1", "steps=1000")
        {'seed=0': {'steps': 1000, 'seed': 0}, 'seed=1': {'steps': 1000, 'seed': 1}}
    """
    return points(parse(arguments))


def parse(arguments: Sequence[str]) -> Grid:
    """Return the list of values for each key in `key=a,b` arguments.

    A value is YAML, an inclusive range such as `0..9`, or for `env` the name of an Atari suite.
    Repeated values are dropped. A repeated key, an empty one or over 10,000 runs raises.
    """
    keys = collections.Counter(argument.partition("=")[0].strip() for argument in arguments)
    if twice := [key for key, count in keys.items() if count > 1]:
        raise InputError(f"{twice[0]} is given twice. Put its values together, as in key=a,b.")
    spans = {
        key: [_expand(key, value) for value in yaml_io.parse_value(f"[{text}]", f"'{key}={text}'")]
        for key, text in yaml_io.split_overrides(arguments).items()
    }
    sizes = {key: sum(map(_size, parts)) for key, parts in spans.items()}
    if (size := math.prod(sizes.values())) > MAX_RUNS:
        factors = " × ".join(f"{n:,} of {key}" for key, n in sizes.items() if n > 1)
        raise InputError(f"This grid has {size:,} runs ({factors}). The limit is {MAX_RUNS:,}.")
    if empty := [key for key, n in sizes.items() if not n]:
        raise InputError(f"{empty[0]} has no values.")
    return {
        key: list({repr(value): value for part in parts for value in part}.values())
        for key, parts in spans.items()
    }


def points(grid: Grid) -> dict[str, dict[str, Any]]:
    """Return the overrides of each combination in `grid`, by folder name, the seed fastest.

    A name lists the seed and the keys that vary. One that is too long or clashes gets a hash.
    """
    keys = sorted(grid, key=lambda key: (key == "seed", key))
    runs = [dict(zip(keys, row, strict=True)) for row in itertools.product(*map(grid.get, keys))]  # type: ignore[arg-type]
    named = [key for key in keys if len(grid[key]) > 1 or key == "seed"]
    labels = [label({key: run[key] for key in named}, ",") or "run" for run in runs]
    names = [re.sub(r"[^\w.,=+-]+", "-", text).strip("-.") for text in labels]
    counts = collections.Counter(name.casefold() for name in names)

    def unique(name: str, text: str) -> str:
        if counts[name.casefold()] == 1 and len(name.encode()) <= _MAX_NAME_BYTES:
            return name
        short = name.encode()[:_MAX_NAME_BYTES].decode(errors="ignore")
        return f"{short}-{zlib.crc32(text.encode(errors='replace')):08x}"

    return dict(zip(map(unique, names, labels), runs, strict=True))


def label(settings: Mapping[str, Any], separator: str = " ") -> str:
    """Format settings as the `key=value` text that a user would type."""

    def as_typed(value: Any) -> str:
        return value if isinstance(value, str) else json.dumps(value, default=str).replace('"', "")

    return printable(separator.join(f"{key}={as_typed(value)}" for key, value in settings.items()))


def _expand(key: str, value: Any) -> Sequence[Any]:
    """Return the values that one grid entry stands for: a range, an Atari suite, or itself."""
    if not isinstance(value, str):
        return [value]
    if match := _RANGE.fullmatch(value):
        first, last = (int(end.replace("_", "")) for end in match.groups())
        if last < first:
            raise InputError(f"{key}: the range {value} runs backwards.")
        return range(first, last + 1)
    if re.fullmatch(r"[\d.e_+-]+\.\.[\d.e_+-]+", value):
        raise InputError(f"{key}: a range has whole numbers in digits, as in 0..9, not {value}.")
    return (atari_suite(value) if key == "env" else []) or [value]


def _size(values: Sequence[Any]) -> int:
    return values.stop - values.start if isinstance(values, range) else len(values)  # len overflows


@functools.cache
def _atari_games() -> list[dict[str, str]]:
    with Path(__file__).with_name("atari.csv").open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def atari_suite(name: str) -> list[str]:
    """Return the environment ids of an Atari suite, or an empty list for an unknown name."""
    return [row["game"] for row in _atari_games() if name.lower() in row["suites"].split()]


class AtariGame(NamedTuple):
    """A game's `random` and `human` scores, and its weight in Atari-5, which is 0 outside it."""

    name: str
    random: float
    human: float
    atari_5: float

    def normalize(self, score: float) -> float:
        """Rescale a score so that a random policy has 0 and a human has 1."""
        return (score - self.random) / (self.human - self.random)


def atari_reference(env: str) -> AtariGame | None:
    """Return the reference figures of the Atari game with this id, or None if it has none."""
    if not any(row["game"].removesuffix("-v5") in env for row in _atari_games()):
        return None
    from purerl.envs.atari.games import find_game

    game = find_game(env)
    row = next((row for row in _atari_games() if game and row["game"] == game.task), None)
    if row is None:
        return None
    figures = (float(row[key] or 0) for key in ("random", "human", "atari_5"))
    return AtariGame(row["game"].removesuffix("-v5"), *figures)


def atari_5(scores: Mapping[str, float]) -> float | None:
    """Estimate the median human-normalised score of the 57 games, in per cent, from five of them.

    `scores` are raw, by environment id. The estimate is the log-linear one of Aitchison et al.
    (2023). It is None unless each of the five games is there exactly once.
    """
    games = [
        (game, x) for env, x in scores.items() if (game := atari_reference(env)) and game.atari_5
    ]
    if sorted(f"{game.name}-v5" for game, _ in games) != sorted(atari_suite("atari-5")):
        return None
    return math.prod((1 + 100 * max(game.normalize(x), 0)) ** game.atari_5 for game, x in games) - 1
