"""Reads other libraries' logs as metric series, and diagnoses them. It imports no JAX.

It knows the files and tags of Stable-Baselines3, CleanRL, RLlib and Spinning Up.
"""

import dataclasses
import json
import re
import warnings
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from purerl.data import tables
from purerl.errors import InputError
from purerl.health import hyperparameters, rules
from purerl.health.findings import Diagnosis
from purerl.health.rules import RunMetrics, Series
from purerl.system.text import data_lines, read_text

# The first of these that a log has is its step axis.
_STEP_TAGS = (
    *("total_timesteps", "global_step", "num_env_steps_sampled_lifetime", "timesteps_total"),
    *("totalenvinteracts", "steps", "step", "_step", "timesteps"),
)
# Other libraries' names for each of purerl's metrics, as `_base_name` gives them.
_METRIC_ALIASES = {
    "return_mean": (
        *("ep_rew_mean", "episode_reward_mean", "episode_return_mean", "averageepret"),
        "eprewmean",
    ),
    "eval_return_mean": ("mean_reward", "averagetestepret"),
    "episode_return": ("episodic_return", "r"),
    "loss": ("td_loss",),
    "value_loss": ("qf1_loss", "critic_loss", "vf_loss", "qf_loss", "lossv", "lossq"),
    "policy_loss": ("policy_gradient_loss", "losspi"),
    "value_mean": (
        *("q_values", "qf1_values", "mean_q", "qf_mean"),
        *("averagevvals", "averageqvals", "averageq1vals"),
    ),
    "clip_fraction": ("clipfrac",),
    "updates": ("n_updates",),
    "learning_rate": ("cur_lr", "default_optimizer_learning_rate"),
}
_UNALIASED_METRICS = (
    *("entropy", "entropy_loss", "approx_kl", "std", "grad_norm", "param_norm", "update_norm"),
    *("value_spread", "action_spread", "saturation", "dead_units", "obs_diversity"),
    *("replay_diversity", "priority_evenness", "reward_min", "reward_max"),
)
_METRIC_BY_NAME = {name: own for own, names in _METRIC_ALIASES.items() for name in (own, *names)}
_METRIC_BY_NAME |= {name: name for name in _UNALIASED_METRICS}
_CURVE_NAMES = sorted(_METRIC_BY_NAME.keys() - {"r"}, key=len, reverse=True)

_EVALUATION = re.compile(r"(^|/)(eval|evaluation)/")
_NOT_A_METRIC = re.compile(r"(^|/)(config|hist_stats|custom_metrics)/")
_LIKE_A_RETURN = re.compile(r"rew|return|epret|score", re.IGNORECASE)
_MAX_BYTES = 500e6
_ATARI = re.compile(r"NoFrameskip|^ALE/")
# Where two kinds of file have the same curve, the earlier one counts.
_FILE_PATTERNS = (
    *("*tfevents*", "progress.csv", "progress.json", "result.json", "progress.txt", "*.jsonl"),
    *("*monitor.csv", "evaluations.npz"),
)
_MULTI_FILE_PATTERNS = ("*tfevents*", "*monitor.csv")  # one run may have several
_MAX_DEPTH = 4
_EVALUATION_PATH = re.compile(r"eval|test")


def _base_name(tag: str) -> str:
    """Return the part of a tag after its last slash, in lower case and with underscores."""
    return "_".join(tag.rpartition("/")[2].lower().split())


def _metric_name(tag: str) -> str | None:
    """Return purerl's name for a logged tag, or None if no rule reads that metric."""
    if _NOT_A_METRIC.search(tag):
        return None
    if tag == "KL":  # Spinning Up's. RLlib's kl is 0 wherever it has no penalty on it.
        return "approx_kl"
    name = _METRIC_BY_NAME.get(_base_name(tag))
    if _EVALUATION.search(tag):
        return "eval_return_mean" if name in ("return_mean", "eval_return_mean") else None
    return name


def _counts_steps(tag: str) -> bool:
    """Return whether a tag is a training step count, or a monitor file's episode length `l`."""
    return _base_name(tag) in (*_STEP_TAGS, "l") and not (
        _NOT_A_METRIC.search(tag) or _EVALUATION.search(tag)
    )


def _looks_like_return(tag: str) -> bool:
    return bool(_LIKE_A_RETURN.search(_base_name(tag))) and not _NOT_A_METRIC.search(tag)


@dataclasses.dataclass
class _LogFile:
    """The contents of one log file.

    Attributes:
        curves: The known metrics by tag, each indexed by steps.
        episodes: For a monitor file, each episode's return `r`, length `l` and time `t`.
        tags: Every tag in the file, known or not.
        notes: Sentences on what was left out, or may have been misread.
    """

    curves: dict[str, pd.Series] = dataclasses.field(default_factory=dict)
    episodes: pd.DataFrame | None = None
    tags: list[str] = dataclasses.field(default_factory=list)
    facts: dict[str, Any] = dataclasses.field(default_factory=dict)
    notes: list[str] = dataclasses.field(default_factory=list)


def _read_file(file: Path) -> _LogFile:
    try:
        if file.stat().st_size > _MAX_BYTES:
            raise InputError(f"{file} is over {_MAX_BYTES / 1e6:.0f} MB, the limit for a log.")
        if "tfevents" in file.name:
            return _read_tensorboard(file)
        return _read_evaluations(file) if file.suffix == ".npz" else _read_table(file)
    except OSError as error:
        raise InputError(f"{file} cannot be read: {error.strerror}.") from error


def _read_table(file: Path) -> _LogFile:
    cells = _split_cells(text := read_text(file), file)
    log = _LogFile(tags=list(cells.columns))
    counts = [tag for tag in log.tags if _counts_steps(tag)]
    if not counts:
        if all(re.fullmatch(r"[-+\d.,e]+", tag) for tag in log.tags):
            raise InputError(f"{file} has no header. Name its columns in a first row, as in r,l,t.")
        raise InputError(f"{file} has no column of steps, such as total_timesteps or global_step.")
    axis = min(counts, key=lambda tag: ((*_STEP_TAGS, "l").index(_base_name(tag)), len(tag)))
    monitor = _base_name(axis) == "l"
    times = [tag for tag in log.tags if monitor and _base_name(tag) == "t"]
    known = [tag for tag in log.tags if _metric_name(tag)]
    columns, unread = tables.parse_numbers(cells, [axis, *known, *times], [axis], file)
    log.notes += [f"{unread} Those are left out."] if unread else []
    steps = columns[axis][columns[axis].between(0, 1e15)]
    rows = pd.Index(sorted({row for tag in known for row in columns[tag].index}))
    if len(lost := rows.difference(steps.index)):
        log.notes.append(f"In {file}, {_rows_have(lost)} no usable {axis}. Those are left out.")
    returns = [tag for tag in known if _metric_name(tag) == "episode_return"]
    if monitor and returns:
        if len(blank := steps.index.difference(cells.columns[returns[0]].index)):
            log.notes.append(f"In {file}, {_rows_have(blank)} no return. Those are left out.")
        start = re.search(r't_start"*: *(\d+\.?\d*)', text[:1000])
        time = columns[times[0]] + float(start[1] if start else 0) if times else np.nan
        log.episodes = pd.DataFrame({"r": columns[returns[0]], "l": steps, "t": time}, steps.index)
        log.episodes["read"] = steps.index.isin(columns[returns[0]].index)
        known.remove(returns[0])
    steps = steps.cumsum() if monitor else steps
    if (
        0 < len(back := steps.index[steps.diff() < 0]) < len(steps) / 2
    ):  # not merely sorted by another column
        log.notes.append(
            f"In {file}, the steps go back at row {back[0]}, so it may hold several runs. They "
            "are read as one."
        )
    for tag in known:
        values = columns[tag][columns[tag].index.isin(steps.index)]
        log.curves[tag] = values.set_axis(steps[values.index].to_numpy())
    return log


def _rows_have(rows: pd.Index) -> str:
    """Return the start of a sentence about these rows, such as "row 3 has"."""
    return f"row {rows[0]} has" if len(rows) == 1 else f"{len(rows):,} rows from {rows[0]} on have"


def _split_cells(text: str, file: Path) -> tables.Cells:
    if "\0" in text:
        raise InputError(f"{file} is not text. Save it as CSV or JSON Lines.")
    if not (rows := data_lines(text)):
        raise InputError(f"{file} is empty.")
    first = next(iter(rows.values())).lstrip()
    if first.startswith("["):
        raise InputError(f"{file} is one JSON array. Save it with one object on each line.")
    if first.startswith("{"):
        return _json_cells(rows, file)
    cells = tables.read_cells(text, file, _counts_steps)
    if list(cells.columns) == ["Wall time", "Step", "Value"]:  # TensorBoard's download of a curve
        name = next((name for name in _CURVE_NAMES if file.stem.lower().endswith(name)), "Value")
        cells.columns[name] = cells.columns.pop("Value")
    return cells


def _json_cells(rows: Mapping[int, str], file: Path) -> tables.Cells:
    columns: dict[str, dict[int, str]] = {}
    for place, (number, line) in enumerate(rows.items(), 1):
        try:
            row = json.loads(line.rstrip(", \t"), parse_int=str, parse_float=_unambiguous_float)
            for tag, value in _flatten_row(dict(row)):
                columns.setdefault(tag, {})[number] = str(value)
        except (ValueError, TypeError, RecursionError) as error:
            if not (1 < place == len(rows) and line.count("{") > line.count("}")):  # a cut-off end
                raise InputError(f"{file}, row {number}, is not a JSON object: {error}.") from error
    return tables.Cells({tag: pd.Series(column, dtype=str) for tag, column in columns.items()})


def _unambiguous_float(number: str) -> str:
    """Append "e0" to a JSON number such as 1.500, so that it cannot be read as 1,500."""
    return f"{number}e0" if number[-4:-3] == "." and number[-3:].isdigit() else number


def _flatten_row(row: Mapping[str, Any], parents: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in row.items():
        if isinstance(value, Mapping):
            yield from _flatten_row(value, f"{parents}{key}/")
        elif isinstance(value, str | float):
            yield f"{parents}{key}", value


def _read_evaluations(file: Path) -> _LogFile:
    """Read Stable-Baselines3's `evaluations.npz` as a curve of each evaluation's mean return."""
    try:
        with file.open("rb") as data, np.lib.npyio.NpzFile(data, allow_pickle=False) as archive:
            steps, returns = archive["timesteps"].astype(float), archive["results"].astype(float)
        means = pd.Series(returns.reshape(len(steps), -1).mean(axis=1), steps)
    except (ValueError, KeyError, TypeError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(
            f"{file} is not an evaluations.npz with arrays of numbers named timesteps and results."
        ) from error
    return _LogFile({"mean_reward": means}, tags=["timesteps", "results"])


def _read_tensorboard(file: Path) -> _LogFile:
    from tensorboard.backend.event_processing.event_file_loader import EventFileLoader
    from tensorboard.util.tensor_util import make_ndarray

    log, points = _LogFile(), dict[str, list[tuple[int, float]]]()
    for event in EventFileLoader(str(file)).Load():  # it stops at a record that is cut short
        for entry in event.summary.value:
            value = make_ndarray(entry.tensor)
            if entry.tag.startswith("hyperparameters") and value.size:
                log.facts |= _parse_hyperparameters(bytes(value.flat[0]).decode(errors="replace"))
            elif value.size == 1 and value.dtype.kind in "if" and 0 <= event.step < 1e15:
                points.setdefault(entry.tag, []).append((event.step, value.item()))
    log.tags = list(points)
    for tag in filter(_metric_name, points):
        steps, values = np.array(points[tag], float).T
        log.curves[tag] = pd.Series(values, steps)
    return log


def _parse_hyperparameters(table: str) -> dict[str, Any]:
    """Return the known numeric settings in CleanRL's Markdown table, and `images` for Atari."""
    cells = dict(re.findall(r"^\|(\w+)\|(.*)\|$", table, re.MULTILINE))
    numbers = pd.to_numeric(pd.Series(cells, dtype=str), errors="coerce").dropna()
    facts = {
        hyperparameters.ALIASES.get(name, name): float(value) for name, value in numbers.items()
    }
    facts = {name: value for name, value in facts.items() if name in hyperparameters.SETTINGS}
    return facts | {"images": bool(_ATARI.search(cells.get("env_id", "")))}


def read_log(path: Path) -> RunMetrics:
    """Read another library's log file, or one run's folder, as series under purerl's names.

    The run counts as finished, and its optimiser and learning rate are inferred. What is left out,
    such as one bad file, gives a warning. No known metric, or several runs, raise `InputError`.
    """
    notes: list[str] = []
    sources = list(_log_files(path, notes)) if path.is_dir() else [[path]]
    curves: dict[str, pd.Series] = {}
    facts: dict[str, Any] = {"finished": True}
    tags, failures = list[str](), []
    for parts in sources:
        try:
            logs = [_read_file(file) for file in parts]
        except InputError as error:
            failures.append(error)
            continue
        if _restart_from_zero(logs):
            some = ", ".join(file.name for file in parts[:3])
            raise InputError(f"{path} has the logs of several runs ({some}). Name one.")
        curves = _merge_curves(logs, notes) | curves
        for log in logs:
            facts, tags, notes = facts | log.facts, tags + log.tags, notes + log.notes
    if not curves:
        found = (
            f"It has {', '.join(list(dict.fromkeys(tags))[:12])}." if tags else "It has no rows."
        )
        problem = f"{path} has no metrics that the doctor knows, such as a loss. {found}"
        raise failures[0] if failures else InputError(" ".join([problem, *notes]))
    notes += [f"{error} It is left out." for error in failures]
    series = _add_derived_metrics(
        {k: Series(v.index.to_numpy(float), v.to_numpy()) for k, v in curves.items()}
    )
    if "return_mean" not in series and (unread := [*filter(_looks_like_return, tags)]):
        notes.append(
            f"The returns of {path} were not read. If '{unread[0]}' holds them, name it "
            "return_mean, or episode_return if each row is one episode."
        )
    if any(tag.startswith(("train/", "losses/")) for tag in tags):  # the default of SB3 and CleanRL
        facts["optimizer"] = "adam"
    if "learning_rate" in curves:
        facts.setdefault("learning_rate", float(curves["learning_rate"].max()))
    for note in notes:
        warnings.warn(note, stacklevel=3)
    return RunMetrics(series, facts, notes)


def _log_files(folder: Path, notes: list[str]) -> Iterator[list[Path]]:
    """Yield one run's log files in `folder`, grouped by format. Raise if it has several runs.

    A sentence on files that are left out is added to `notes`.
    """
    found = [each for kind in _FILE_PATTERNS if (each := _shallowest_files(folder, kind))]
    if not (found := found or [each for each in [_shallowest_files(folder, "*.csv")] if each]):
        raise InputError(f"{folder} is not a run folder, and has no TensorBoard, CSV or JSON log.")
    lone = [parts for parts in found if _belong_to_one_run(parts)]
    if found[0] not in lone and not any(parts[0].parent == folder for parts in lone):
        some = ", ".join(str(file.relative_to(folder)) for file in found[0][:3])
        raise InputError(f"{folder} has the logs of several runs ({some}). Name one.")
    for parts in found:
        here, home = parts[0].parent, lone[0][0].parent
        if parts in lone and (here.is_relative_to(home) or home.is_relative_to(here)):
            yield parts
        else:
            notes.append(f"{parts[0]} may be another run's, and is left out. Name it to read it.")


def _shallowest_files(folder: Path, pattern: str) -> list[Path]:
    """Return the least deeply nested visible matches. Training monitors beat evaluation's."""
    levels = (sorted(folder.glob("*/" * depth + pattern)) for depth in range(_MAX_DEPTH))
    levels = ([file for file in level if not file.name.startswith(".")] for level in levels)
    found = next(filter(None, levels), [])
    training = [
        file for file in found if not _EVALUATION_PATH.search(str(file.relative_to(folder)))
    ]
    return training or found if "monitor" in pattern else found


def _belong_to_one_run(found: list[Path]) -> bool:
    in_parts = any(found[0].match(pattern) for pattern in _MULTI_FILE_PATTERNS)
    return len(found) == 1 or (in_parts and len({file.parent for file in found}) == 1)


def _restart_from_zero(logs: list[_LogFile]) -> bool:
    """Return whether two files begin one curve within its first 5%, and so are different runs."""
    for tag in {tag for log in logs for tag in log.curves}:
        parts = [log.curves[tag].index for log in logs if len(log.curves.get(tag, ()))]
        parts.sort(key=min)
        early = np.sort(parts[0])[: max(len(parts[0]) // 20, 2)] if parts else ()
        if len(parts) > 1 and len(parts[0]) > 2 and parts[1].min() <= max(early):
            return True
    return False


def _merge_curves(logs: list[_LogFile], notes: list[str]) -> dict[str, pd.Series]:
    """Merge the files of one log into one curve for each metric, sorted by steps.

    Of several tags for a metric the shallowest wins, and a tie is added to `notes`. A repeated step
    keeps its last value, except in episode returns.
    """
    curves, chosen = {}, dict[str, str]()
    for tag in sorted({tag for log in logs for tag in log.curves}, key=lambda t: (t.count("/"), t)):
        curve = pd.concat([log.curves[tag] for log in logs if tag in log.curves])
        if not len(curve) or not (name := _metric_name(tag)):
            continue
        if (first := chosen.setdefault(name, tag)) == tag:
            once = curve if name == "episode_return" else curve[~curve.index.duplicated("last")]
            curves[name] = once.sort_index(kind="stable")
        elif _base_name(first) == _base_name(tag) and first.count("/") == tag.count("/"):
            notes.append(f"Both {first} and {tag} are logged, and only the first is judged.")
    if monitors := [log.episodes for log in logs if log.episodes is not None]:
        episodes = pd.concat(monitors)
        if len(monitors) > 1 or episodes["t"].notna().all():
            episodes = episodes.assign(t=episodes["t"].ffill()).sort_values("t", kind="stable")
        returns = episodes["r"].set_axis(episodes["l"].cumsum())[episodes["read"].to_numpy()]
        curves |= {"episode_return": returns} if len(returns) else {}
    return curves


def _add_derived_metrics(series: dict[str, Series]) -> dict[str, Series]:
    """Add `entropy` as −`entropy_loss`, and a missing `return_mean`, to `series` in place.

    The latter is the episode returns' means in up to 100 blocks, or else the evaluation returns.
    """
    if "entropy_loss" in series:
        series["entropy"] = series["entropy_loss"]._replace(values=-series["entropy_loss"].values)
    if episodes := series.get("episode_return"):
        blocks = np.array_split(np.array(episodes).T, np.clip(len(episodes.steps) // 10, 1, 100))
        means = np.array([(block[-1, 0], block[:, 1].mean()) for block in blocks])
        series.setdefault("return_mean", Series(*means.T))
    if "eval_return_mean" in series:
        series.setdefault("return_mean", series["eval_return_mean"])
    return series


def diagnose_log(path: Path) -> Diagnosis:
    """Diagnose a run from another library's log file or log folder."""
    return rules.diagnose_metrics(str(path), read_log(path))
