"""How episodes end in a case, under each name that people give the flags, and known mistakes."""

from collections.abc import Collection

import numpy as np

from purerl.doctor.functions.compare import Case, Mistake, fields

FLAGS = ("dones", "masks", "terminated", "discounts", "last", "episode_starts")


def _knows_limits(asked: Collection[str]) -> bool:
    ends, terminations = {"dones", "last"}, {"terminated", "discounts"}
    return "truncated" in asked or bool(ends & set(asked) and terminations & set(asked))


def draw(random: np.random.Generator, size: int, asked: Collection[str]) -> Case:
    kind = random.choice(3, size, p=[0.6, 0.2, 0.2] if _knows_limits(asked) else [0.7, 0.3, 0])
    return {
        "rewards": random.integers(1, 10, size) * random.choice([1.0, -1], size, p=[0.8, 0.2]),
        "terminated": kind == 1,
        "truncated": kind == 2,
        "gamma": float(random.choice([0.9, 0.5])),
    }


def last(case: Case) -> np.ndarray:
    return case["terminated"] | case["truncated"]


def starts(case: Case) -> np.ndarray:
    return np.concatenate([[False], last(case)[:-1]])


def discounts(case: Case) -> np.ndarray:
    return case["gamma"] * ~case["terminated"]


VIEWS = fields("rewards", "gamma", "terminated", "truncated") | {
    "dones": lambda case: starts(case) if case.get("dones_are_starts") else last(case),
    "last": last,
    "masks": lambda case: ~last(case),
    "discounts": discounts,
}


def lacks_limits(asked: Collection[str]) -> list[str]:
    note = "Time limits: the function has one flag for both kinds of end. Give it truncated too."
    return [] if _knows_limits(asked) else [note]


MISTAKES = {
    "limit": Mistake(
        "a time limit is treated as termination",
        "Drop the bootstrap only where terminated; at a time limit, keep it.",
    ),
    "no_mask": Mistake(
        "the end of an episode is ignored", "Multiply what lies beyond a termination by 0."
    ),
    "inverted": Mistake(
        "the end flag is used the wrong way round", "Multiply by 1 − done, not by done."
    ),
}


def mistaken(case: Case, made: Collection[str]) -> tuple[np.ndarray, np.ndarray]:
    """Where the future counts for nothing, and where sums stop."""
    flags = np.stack([case["terminated"] | (case["truncated"] & ("limit" in made)), last(case)])
    none = np.zeros((2, 1), bool)
    if "through_limit" in made:
        flags[1] = flags[0]
    if "late" in made:
        flags = np.hstack([none, flags[:, :-1]])
    if "early" in made or "early_but_last" in made:
        flags = np.hstack([flags[:, 1:], none if "early" in made else flags[:, -1:]])
    flags = ~flags if "inverted" in made else flags & ("no_mask" not in made)
    return flags[0] & ("bootstrap_at_end" not in made), flags[1]
