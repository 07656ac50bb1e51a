"""The Atari suites, and the scores that games are normalised by.

`atari.csv` has the returns of a random policy and of a professional tester, from up to 30 no-ops
and in games of at most 30 minutes, as DeepMind's DQN Zoo lists them. The suites are the 57 games
in that list, the 49 of Mnih et al. (2015), and the five of Aitchison et al. (2023).
"""

import csv
import functools
from pathlib import Path


@functools.cache
def _games() -> list[dict[str, str]]:
    with Path(__file__).with_suffix(".csv").open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def suite(name: str) -> list[str]:
    """The ids of a suite's games; none if there is no such suite."""
    return [row["game"] for row in _games() if name.lower() in row["suites"].split()]


def baselines(env: str) -> tuple[float, float] | None:
    """A random and a human score, if `env` is one of the 57 games, however it is spelt."""
    if not any(row["game"].removesuffix("-v5") in env for row in _games()):
        return None
    from purerl.envs.atari.games import find_game

    game = find_game(env)
    row = next((row for row in _games() if game and row["game"] == game.task), None)
    return (float(row["random"]), float(row["human"])) if row else None
