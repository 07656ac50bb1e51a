"""Another library's log, or the folder in which it has left several, as signs."""

import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from purerl.doctor.findings import Diagnosis
from purerl.doctor.logs import files, names
from purerl.doctor.run import rules
from purerl.doctor.run.signs import Series, Signs
from purerl.errors import InputError

# Where two kinds of file have the same curve, the earlier one counts.
_KINDS = (
    *("*tfevents*", "progress.csv", "progress.json", "result.json", "progress.txt", "*.jsonl"),
    *("*monitor.csv", "evaluations.npz"),
)
_IN_PARTS = ("*tfevents*", "*monitor.csv")  # one run may have several
_DEPTH = 4
_OF_EVALUATION = re.compile(r"eval|test")


def read(path: Path) -> Signs:
    """A log file, or a folder that has one run's. Each of the signs' `notes` is a warning too."""
    notes: list[str] = []
    sources = list(_sources(path, notes)) if path.is_dir() else [[path]]
    curves: dict[str, pd.Series] = {}
    facts: dict[str, Any] = {"finished": True}
    tags, failures = list[str](), []
    for parts in sources:
        try:
            logs = [files.read(file) for file in parts]
        except InputError as error:
            failures.append(error)
            continue
        if _start_over(logs):
            some = ", ".join(file.name for file in parts[:3])
            raise InputError(f"{path} has the logs of several runs ({some}). Name one.")
        curves = _curves(logs, notes) | curves
        for log in logs:
            facts, tags, notes = facts | log.facts, tags + log.tags, notes + log.notes
    if not curves:
        found = (
            f"It has {', '.join(list(dict.fromkeys(tags))[:12])}." if tags else "It has no rows."
        )
        problem = f"{path} has no numbers that the doctor knows, such as a loss. {found}"
        raise failures[0] if failures else InputError(" ".join([problem, *notes]))
    notes += [f"{error} It is left out." for error in failures]
    series = _derived({k: Series(v.index.to_numpy(float), v.to_numpy()) for k, v in curves.items()})
    if "return_mean" not in series and (unread := [*filter(names.like_a_return, tags)]):
        notes.append(
            f"The returns of {path} were not read. If '{unread[0]}' holds them, name it "
            "return_mean, or episode_return if each row is one episode."
        )
    if any(tag.startswith(("train/", "losses/")) for tag in tags):  # both libraries' default
        facts["optimizer"] = "adam"
    if "learning_rate" in curves:
        facts.setdefault("learning_rate", float(curves["learning_rate"].max()))
    for note in notes:
        warnings.warn(note, stacklevel=3)
    return Signs(series, facts, notes)


def _sources(folder: Path, notes: list[str]) -> Iterator[list[Path]]:
    """The files of each kind. They are one run's, so their folders lie within one another."""
    found = [each for kind in _KINDS if (each := _find(folder, kind))]
    if not (found := found or [each for each in [_find(folder, "*.csv")] if each]):
        raise InputError(f"{folder} is no run folder, and has no TensorBoard, CSV or JSON log.")
    lone = [parts for parts in found if _of_one_run(parts)]
    if found[0] not in lone and not any(parts[0].parent == folder for parts in lone):
        some = ", ".join(str(file.relative_to(folder)) for file in found[0][:3])
        raise InputError(f"{folder} has the logs of several runs ({some}). Name one.")
    for parts in found:
        here, home = parts[0].parent, lone[0][0].parent
        if parts in lone and (here.is_relative_to(home) or home.is_relative_to(here)):
            yield parts
        else:
            notes.append(f"{parts[0]} may be another run's, and is left out. Name it to read it.")


def _find(folder: Path, pattern: str) -> list[Path]:
    """The files that lie least deep. An evaluation's monitor gives way to that of training."""
    levels = (sorted(folder.glob("*/" * depth + pattern)) for depth in range(_DEPTH))
    levels = ([file for file in level if not file.name.startswith(".")] for level in levels)
    found = next(filter(None, levels), [])
    training = [file for file in found if not _OF_EVALUATION.search(str(file.relative_to(folder)))]
    return training or found if "monitor" in pattern else found


def _of_one_run(found: list[Path]) -> bool:
    in_parts = any(found[0].match(pattern) for pattern in _IN_PARTS)
    return len(found) == 1 or (in_parts and len({file.parent for file in found}) == 1)


def _start_over(logs: list[files.Log]) -> bool:
    """Whether two event files have one curve from its beginning, as a resumed run's do not."""
    for tag in {tag for log in logs for tag in log.curves}:
        parts = [log.curves[tag].index for log in logs if len(log.curves.get(tag, ()))]
        parts.sort(key=min)
        early = np.sort(parts[0])[: max(len(parts[0]) // 20, 2)] if parts else ()
        if len(parts) > 1 and len(parts[0]) > 2 and parts[1].min() <= max(early):
            return True
    return False


def _curves(logs: list[files.Log], notes: list[str]) -> dict[str, pd.Series]:
    """The parts of one log as one curve for each sign, in order of steps."""
    curves, chosen = {}, dict[str, str]()
    for tag in sorted({tag for log in logs for tag in log.curves}, key=lambda t: (t.count("/"), t)):
        curve = pd.concat([log.curves[tag] for log in logs if tag in log.curves])
        if not len(curve) or not (name := names.sign(tag)):
            continue
        if (first := chosen.setdefault(name, tag)) == tag:
            once = curve if name == "episode_return" else curve[~curve.index.duplicated("last")]
            curves[name] = once.sort_index(kind="stable")
        elif names.plain(first) == names.plain(tag) and first.count("/") == tag.count("/"):
            notes.append(f"Both {first} and {tag} are logged, and only the first is judged.")
    if monitors := [log.episodes for log in logs if log.episodes is not None]:
        episodes = pd.concat(monitors)
        if len(monitors) > 1 or episodes["t"].notna().all():
            episodes = episodes.assign(t=episodes["t"].ffill()).sort_values("t", kind="stable")
        returns = episodes["r"].set_axis(episodes["l"].cumsum())[episodes["read"].to_numpy()]
        curves |= {"episode_return": returns} if len(returns) else {}
    return curves


def _derived(series: dict[str, Series]) -> dict[str, Series]:
    if "entropy_loss" in series:
        series["entropy"] = series["entropy_loss"]._replace(values=-series["entropy_loss"].values)
    if episodes := series.get("episode_return"):
        blocks = np.array_split(np.array(episodes).T, np.clip(len(episodes.steps) // 10, 1, 100))
        means = np.array([(block[-1, 0], block[:, 1].mean()) for block in blocks])
        series.setdefault("return_mean", Series(*means.T))
    if "eval_return_mean" in series:
        series.setdefault("return_mean", series["eval_return_mean"])
    return series


def diagnose(path: Path) -> Diagnosis:
    """Of another library's log, or of its folder."""
    return rules.check(str(path), read(path))
