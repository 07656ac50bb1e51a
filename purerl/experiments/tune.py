"""`purerl tune`: an Optuna search over the ranges in a config's `search` section."""

import math
import os
import statistics
import threading
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from purerl.config import yaml_io
from purerl.config.resolve import Source, merge, nest, read_source, resolve
from purerl.config.yaml_io import flatten, title
from purerl.errors import InputError, RunError, import_extra, return_text, suggest
from purerl.experiments import comparison, grid
from purerl.experiments.compare import as_text
from purerl.experiments.jobs import Machine
from purerl.experiments.sweep import (
    Runs,
    create_folders,
    finish_runs,
    local_machine,
    plan_jobs,
    plan_runs,
)
from purerl.health.data import dataset_for
from purerl.run.metrics import logged
from purerl.settings import Real, SettingError, Settings
from purerl.store import provenance
from purerl.store.checkpoints import saved_config
from purerl.store.files import output, refuse_links
from purerl.system.streams import outliving_the_terminal

_BOUNDS = {"low", "high", "log"}


_TRIALS_BEFORE_PRUNING = 5
_FRACTION_BEFORE_PRUNING = 0.25  # of a run: early scores say little


def tune(
    config: Any,
    overrides: Mapping[str, Any] | None = None,
    /,
    *,
    out: str | os.PathLike[str],
    trials: int = 30,
    seeds: int = 3,
    confirm: int = 10,
    storage: str | None = None,
    cpus: int | None = None,
    gpus: float | None = None,
    by: str = "return_mean",
) -> Path:
    """Search the ranges in a config's `search` section, and return the best config's YAML file.

    That is `best.yaml` in `out`. It then trains the best and the original config on `confirm` fresh
    seeds, and prints their comparison.

    Args:
        trials: The total number of trials, including those of earlier calls.
        seeds: The number of runs in each trial.
        confirm: The number of fresh seeds on which the best config is compared with the original.
        storage: The URL of an Optuna storage to use in place of `study.db` in `out`.
        by: The logged metric to maximise, or with a `-` in front, to minimise.

    Examples:
        >>> best = purerl.tune("cartpole.yaml", trials=30, out="runs/search")  # doctest: +SKIP
    """
    if min(trials, seeds, confirm + 1) < 1:
        raise InputError("trials and seeds should be at least 1, and confirm at least 0.")
    search = Search(config, overrides or {}, Path(out).expanduser(), seeds, by)
    with outliving_the_terminal(), search.machine(trials, cpus, gpus) as machine:
        best = search.best(trials, machine, storage)
        print(f"Wrote {(preset := search.write_preset(best))}", flush=True)
        if confirm:
            search.confirm(best, confirm, machine)
    return preset


class Range(Settings):
    """A range to search, from `low` to `high` inclusive."""

    low: Real
    high: Real
    log: bool = False

    def validate(self) -> None:
        if self.low >= self.high:
            raise SettingError("high", f"should be above low, {self.low:g}, not {self.high:g}.")
        if self.log and self.low <= 0:
            raise SettingError("low", f"should be above 0 on a log scale, not {self.low:g}.")


class SearchSpace:
    """A config's `search` section: a `Range` or a list of choices for each dotted key.

    Attributes:
        integer_keys: The keys that take only whole numbers.
    """

    def __init__(self, section: Any) -> None:
        if not (isinstance(section, Mapping) and section):
            raise InputError(
                "There is nothing to tune. Give the config a section such as "
                "search: {agent.learning_rate: {low: 1e-4, high: 1e-2, log: true}}"
            )
        self._options: dict[str, Range | dict[str, Any]] = {}
        self.integer_keys: set[str] = set()
        self._add(section, "")

    def boundary_values(self) -> list[dict[str, Any]]:
        """Return one override for each choice and for each end of a range."""
        return [
            {key: value}
            for key, options in self._options.items()
            for value in (
                (options.low, options.high) if isinstance(options, Range) else options.values()
            )
        ]

    def suggest(self, trial: Any) -> dict[str, Any]:
        """Return the overrides that an Optuna trial suggests or had, with floats to 4 digits."""

        def value(key: str, options: Range | dict[str, Any]) -> Any:
            if not isinstance(options, Range):  # by name: Optuna stores only plain values
                return options[trial.suggest_categorical(key, list(options))]
            if key in self.integer_keys:
                return trial.suggest_int(key, int(options.low), int(options.high), log=options.log)
            drawn = trial.suggest_float(key, options.low, options.high, log=options.log)
            return min(max(float(f"{drawn:.4g}"), options.low), options.high)

        return {key: value(key, options) for key, options in self._options.items()}

    def _add(self, section: Mapping[str, Any], parents: str) -> None:
        for name, value in section.items():
            key = f"{parents}{name}"
            try:
                if key in ("seed", "env"):
                    raise SettingError("", "is not a setting to tune.")
                if isinstance(value, list) and value:
                    self._options[key] = {grid.label({"": each})[1:]: each for each in value}
                elif not (isinstance(value, Mapping) and value):
                    raise SettingError("", "should be a list of choices, or have low and high.")
                elif _BOUNDS & set(value):
                    self._options[key] = Range.from_config(value)
                else:
                    self._add(value, f"{key}.")
            except SettingError as error:
                if error.key.startswith("search."):
                    raise
                raise error.under(f"search.{key}") from None


class Search:
    """One hyperparameter search. A trial's score is the mean result of `seeds` runs."""

    def __init__(
        self,
        source: Source,
        overrides: Mapping[str, Any],
        out: Path,
        seeds: int,
        by: str = comparison.RETURN,
    ) -> None:
        self._base = merge(nest(read_source(source)), nest(overrides))
        self._section = self._base.pop("search", None)
        self._space, self._out = SearchSpace(self._section), out
        self._optuna = import_extra("optuna", "tune", "purerl tune")
        self._config = resolve(self._base, {}, saved_config)
        self._by, self._unit, self._curve_metric = (
            by,
            comparison.unit_of(by),
            self._pruning_metric(by),
        )
        for edge in self._space.boundary_values():
            try:
                settings = flatten(resolve(self._base, edge, saved_config).to_config())
            except InputError as error:
                raise InputError(f"search reaches {grid.label(edge)}, but {error}") from error
            self._space.integer_keys |= {key for key in edge if isinstance(settings.get(key), int)}
        self._seeds = range(self._config.seed, self._config.seed + seeds)

    def _pruning_metric(self, by: str) -> str:
        """Return `by`'s name in evaluation if it has one, else in training. Raise if unlogged."""
        evaluated, trained = comparison.metric_names(by)
        if trained == comparison.RETURN:
            return evaluated
        with self._config.make_env() as env:
            trainer = self._config.make_trainer(env, dataset_for(self._config, env))
            known = logged(self._config, trainer)
        if (name := trained.removeprefix("-")) not in known | {"return_std"}:
            raise InputError(f"by: '{name}' is not logged in these runs.{suggest(name, known)}")
        return evaluated if f"eval_{name}" in known else trained

    def machine(self, trials: int, cpus: int | None, gpus: float | None) -> Machine:
        return local_machine(self._runs({}, self._seeds[:1], "trials/start"), trials, cpus, gpus)

    def best(self, trials: int, machine: Machine, storage: str | None) -> dict[str, Any]:
        """Run trials until the study has `trials`. Print the best, and return its overrides.

        Interrupted trials are rerun, unless `storage` is given. It raises if none has a score.
        """
        states, study = self._optuna.trial.TrialState, self._open_study(storage)
        # Interrupted trials are rerun, except in a shared study, where they may still be running.
        left = [] if storage else study.get_trials(states=[states.RUNNING])
        print(
            f"{max(trials - len(study.trials), 0) + len(left)} trials to go, {machine}", flush=True
        )
        ask_lock = threading.Lock()

        def work() -> None:
            while not machine.stopping.is_set():
                with ask_lock:
                    if not left and len(study.get_trials(deepcopy=False)) >= trials:
                        return
                    trial = left.pop() if left else study.ask()
                self._run_trial(study, trial, machine)

        for future in [machine.threads.submit(work) for _ in range(machine.capacity)]:
            future.result()
        if not (finished := study.get_trials(states=[states.COMPLETE])):
            raise RunError(f"No trial finished. See {self._out / 'logs'}")
        best = self._format_score(study.best_value)
        ties = sum(trial.value == study.best_value for trial in finished) - 1
        tied = f". It is tied with {ties} more, so try fewer steps" if ties else ""
        print(f"The best is trial {study.best_trial.number}, with {best}{tied}")
        return self._space.suggest(study.best_trial)

    def write_preset(self, values: Mapping[str, Any]) -> Path:
        """Write the config with the tuned `values` to `best.yaml`, and return its path."""
        heading = f"# {title(self._config.to_config())}, with {', '.join(values)} tuned\n"
        with output(path := self._out / "best.yaml") as draft:
            draft.write_text(heading + yaml_io.dump(merge(self._base, nest(values))), "utf-8")
        return path

    def confirm(self, values: Mapping[str, Any], count: int, machine: Machine) -> None:
        """Train the tuned and the original config on `count` new seeds, and print a comparison.

        The best of many noisy scores is biased upward, so the search's own score is not enough.
        """
        seeds = range(self._seeds.stop, self._seeds.stop + count)
        name = f"tuned-{zlib.crc32(repr(values).encode()):08x}"  # more trials may find another
        sides = {"start": self._runs({}, seeds, "confirm/start")}
        sides["tuned"] = self._runs(values, seeds, f"confirm/{name}")
        print(f"Confirming on seeds {seeds[0]} to {seeds[-1]}, which played no part in the search")
        left = {
            f: config for runs in sides.values() for f, config in runs.items() if not f.finished
        }
        if left:
            finish_runs(left, machine, self._out / "logs")
        how: Any = "final", self._curve_metric, self._by
        groups = {
            side: [comparison.result_of(f, *how) for f in runs] for side, runs in sides.items()
        }
        print(f"\n{as_text(comparison.compare_groups(groups, unit=self._unit))}")

    def _format_score(self, score: float) -> str:
        return return_text(score) if self._unit == "return" else f"{score:.4g}"

    def _open_study(self, storage: str | None) -> Any:
        """Create or load the Optuna study, and raise if it was run with other settings or code."""
        optuna, made_for = self._optuna, repr((self._base, self._section, self._seeds))
        made_for += "" if self._unit == "return" else f" by {self._unit}"
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        warmup = math.ceil(
            _FRACTION_BEFORE_PRUNING * self._config.steps / (self._config.eval.every or 1)
        )
        refuse_links(self._out, "study.db", "trials", "confirm")
        try:
            self._out.mkdir(parents=True, exist_ok=True)
            study = optuna.create_study(
                storage=storage or _sqlite_url(self._out / "study.db"),
                study_name=self._out.absolute().name if storage else "purerl",
                direction="maximize",
                pruner=optuna.pruners.MedianPruner(_TRIALS_BEFORE_PRUNING, warmup),
                load_if_exists=True,
            )
        except Exception as error:
            raise InputError(f"The study cannot be opened: {error}") from error
        # Each call gets a new seed, or it would repeat the samples of the first call.
        seed = None if storage else self._config.seed + len(study.trials)
        study.sampler = optuna.samplers.TPESampler(seed=seed, constant_liar=True)
        if study.user_attrs.get("made_for", made_for) != made_for:
            raise InputError(f"{self._out} holds a search with other settings. Use another --out.")
        code = provenance.make_record(self._config)
        if other := provenance.first_difference(study.user_attrs.get("code", code), code):
            raise InputError(f"The search in {self._out} was run with {other}. Use another --out.")
        study.set_user_attr("made_for", made_for)
        study.set_user_attr("code", code)
        return study

    def _run_trial(self, study: Any, trial: Any, machine: Machine) -> None:
        """Train a trial, and print and tell the study its score. A failure counts as pruned."""
        states, values = self._optuna.trial.TrialState, {}
        try:
            values = self._space.suggest(trial)
            runs = self._runs(values, self._seeds, f"trials/{trial.number}")
            score = self._train(runs, trial, machine)
        except (ValueError, RunError) as error:  # also a trial cut off before it had its values
            if machine.stopping.is_set():
                return
            outcome = f"failed. {error}"
            study.tell(trial.number, state=states.PRUNED)  # the sampler would ignore a FAIL
        else:
            outcome = "pruned" if score is None else f"{self._unit} {self._format_score(score)}"
            study.tell(trial.number, score, states.PRUNED if score is None else states.COMPLETE)
        print(f"Trial {trial.number} ({grid.label(values)}): {outcome}", flush=True)

    def _train(self, runs: Runs, trial: Any, machine: Machine) -> float | None:
        """Train a trial's runs and return their mean result, or None if the trial is pruned.

        Pruning goes by the evaluations of the first job. A run that fails or is interrupted raises
        `RunError`.
        """
        create_folders(runs)
        jobs = plan_jobs(runs, self._out / "logs")
        watched = [folder for folder in runs if str(folder.root) in jobs[0].folders]
        reported: set[int] = set()
        levels = len(next(iter(runs.values())).curriculum.levels)
        pruned, every = False, next(iter(runs.values())).eval.every or 1

        def should_prune() -> bool:
            nonlocal pruned
            if levels:  # at the same step, trials are on different tasks
                return False
            curves = [comparison.metric_curve(folder, self._curve_metric) for folder in watched]
            for steps in sorted(set(curves[0]).intersection(*curves) - reported):
                reported.add(steps)
                if steps // every not in {earlier // every for earlier in reported - {steps}}:
                    trial.report(statistics.fmean(c[steps] for c in curves), steps // every)
                pruned = pruned or trial.should_prune()
            return pruned

        for job in jobs:
            failures = machine.finish(job, should_prune)
            if failures:
                raise RunError(next(iter(failures.values())))
            if not all(folder.finished for folder in runs) and should_prune():
                return None
        should_prune()  # later trials are judged against all of this one's evaluations
        if not all(folder.finished for folder in runs):
            raise RunError("It was interrupted.")
        if (level := min(map(comparison.level_of, runs))) + 1 < levels:
            raise RunError(f"A run ended on level {level}, before the curriculum's last.")
        return statistics.fmean(comparison.final_score(folder, self._by) for folder in runs)

    def _runs(self, values: Mapping[str, Any], seeds: range, name: str) -> Runs:
        points = {f"{name},seed={seed}": {**values, "seed": seed} for seed in seeds}
        return plan_runs(self._base, points, self._out)


def _sqlite_url(path: Path) -> str:
    """Return the SQLAlchemy URL of a SQLite file, with special characters escaped."""
    url = import_extra("sqlalchemy", "tune", "purerl tune").URL
    return url.create("sqlite", database=str(path.absolute())).render_as_string()
