"""Reads hyperparameters from the script's variables, by the names that scripts commonly use."""

import functools
import linecache
import re
import traceback
from collections.abc import Iterator
from types import FrameType
from typing import Any

from purerl.doctor.script.watchers.evidence import Place, evidence, is_user_code, user_frames

_NAMES = {
    "gamma": r"gamma|discount(_factor|_rate)?",
    "capacity": r"(replay_)?(buffer|memory|replay|mem)_(size|capacity|limit|len)|capacity",
    "entropy_weight": r"ent(ropy)?_(coef+(icient)?|weight|beta)",
    "warmup": r"learning_starts?|warm_?up(_steps)?|start_(time)?steps|replay_start_size",
    "target_entropy": r"target_entropy",
    "alpha": r"(per_|prio(rity)?_)?alpha",
    "epsilon": r"eps(ilon)?|eps_threshold|explor(e|ation)_(rate|p|prob)",
    "period": r".*(target|sync|(update|replace|copy)_(freq|every|interval|period|iter|steps)).*",
}

epsilons: list[tuple[int, float]] = []  # each reading of ε, with the step count


def read_settings() -> None:
    """Search the user's stack frames for known hyperparameters, and record them as evidence.

    It also appends ε to `epsilons`, and checks for a stale exponent if α has changed.
    """
    found: dict[str, tuple[float, Place]] = {}
    for frame in user_frames():
        for name, value in _numeric_variables(frame):
            setting = _setting_for(name)
            if setting == "period" and value > found.get(setting, (0,))[0] and value % 1 == 0:
                found.pop(setting, None)
            if setting:
                found.setdefault(setting, (value, _assignment_in(frame.f_code.co_filename, name)))
    for frame, _ in traceback.walk_stack(None):  # a library's agent, such as Stable-Baselines3's
        for name, value in getattr(frame.f_locals.get("self"), "__dict__", {}).items():
            if type(value) is int and _setting_for(name) == "period":
                found["period"] = max(
                    found.get("period", (0, None)), (value, None), key=lambda x: x[0]
                )
    if "epsilon" in found and 0 <= found["epsilon"][0] <= 1:
        epsilons.append((evidence.counts["steps"], found["epsilon"][0]))
    if "alpha" in found and found["alpha"][0] != evidence.settings.get("alpha", found["alpha"])[0]:
        _check_exponent(found["alpha"])
    evidence.settings |= found


def _check_exponent(alpha: tuple[float, Place]) -> None:
    """Vote for `stale-exponent` if each `** alpha` in the user's source is where it is stored."""
    for file in {frame.f_code.co_filename for frame in user_frames()}:
        lines = list(enumerate(linecache.getlines(file), 1))
        uses = [(n, line) for n, line in lines if re.search(r"(?i)\*\*\s*[\w.]*alpha\b", line)]
        stores = [n for n, line in uses if re.search(r"\]\s*=[^=]|\.(append|update|add)\(", line)]
        if uses and len(stores) == len(uses):
            detail = (
                f"α has moved to {alpha[0]:.3g}, and is applied only where a priority is stored."
            )
            evidence.vote("stale-exponent", True, (file, stores[0]), detail)


def target_aliases(parameter: Any) -> tuple[str, str] | None:
    """Return a target-like name and another name, if both refer to the module with `parameter`."""
    for frame in user_frames():
        for scope in _scopes(frame):
            names = [
                name
                for name, value in scope
                if "_parameters" in getattr(value, "__dict__", ())
                and any(each is parameter for each in value.parameters())
            ]
            targets = [name for name in names if re.search("targ|tgt", name.lower())]
            if targets and (others := [name for name in names if name not in targets]):
                return targets[0], others[0]
    return None


def find_assignment(name: str) -> Place:
    """Return the first line that assigns to `name` in the user's files on the stack, or None."""
    files = (frame.f_code.co_filename for frame in user_frames())
    return next(filter(None, (_assignment_in(file, name) for file in files)), None)


def _scopes(frame: FrameType) -> Iterator[list[tuple[str, Any]]]:
    """Yield (name, value) lists: a frame's locals, globals, and their own objects and dicts."""
    for scope in (list(frame.f_locals.items()), list(frame.f_globals.items())):
        yield scope
        for _, value in scope:
            method = getattr(vars(type(value)).get("__init__"), "__code__", None)
            own = method is not None and (
                is_user_code(method.co_filename) or "<" in method.co_filename
            )
            if (own or type(value).__name__.endswith("Namespace")) and hasattr(value, "__dict__"):
                yield list(vars(value).items())
            elif type(value) is dict and len(value) < 100:
                yield [(key, each) for key, each in value.items() if isinstance(key, str)]


def _numeric_variables(frame: FrameType) -> Iterator[tuple[str, float]]:
    for scope in _scopes(frame):
        for name, value in scope:
            if isinstance(value, int | float) and not isinstance(value, bool):
                yield name, float(value)


@functools.cache
def _setting_for(name: str) -> str | None:
    return next((key for key, each in _NAMES.items() if re.fullmatch(each, name.lower())), None)


@functools.cache
def _assignment_in(file: str, name: str) -> Place:
    pattern = re.compile(
        rf"\b{re.escape(name)}\b[\w, ]*(:[^=]*)?=[^=]|--{re.escape(name).replace('_', '[-_]')}\b"
    )
    lines = enumerate(linecache.getlines(file), 1)
    return next(((file, number) for number, line in lines if pattern.search(line)), None)
