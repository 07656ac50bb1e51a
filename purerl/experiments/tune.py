"""`purerl tune`: Optuna's search over a config's ranges, and a check of what it finds."""

import math
import statistics
import threading
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from purerl.config import yaml_io
from purerl.config.layers import merge, nest
from purerl.config.plain import flatten, title
from purerl.config.resolve import Source, read, resolve
from purerl.errors import InputError, RunError, import_extra, suggest
from purerl.experiments import comparison, grid, planning, sweep, tables
from purerl.experiments.local import Machine
from purerl.experiments.planning import Runs
from purerl.experiments.search import Space
from purerl.run import metrics as figures
from purerl.store import provenance
from purerl.store.files import output, refuse_links
from purerl.store.saved import saved_config

_TRIALS_BEFORE_PRUNING = 5
_SHARE_BEFORE_PRUNING = 0.25  # of a run: early scores say little


class Search:
    """A trial is one set of values, trained on `seeds` seeds and scored by their mean result."""

    def __init__(
        self,
        source: Source,
        overrides: Mapping[str, Any],
        out: Path,
        seeds: int,
        by: str = comparison.RETURN,
    ) -> None:
        self._base = merge(nest(read(source)), nest(overrides))
        self._section = self._base.pop("search", None)
        self._space, self._out = Space(self._section), out
        self._optuna = import_extra("optuna", "tune", "purerl tune")
        self._config = resolve(self._base, {}, saved_config)
        self._by, self._unit, self._source = by, comparison.unit_of(by), self._curve_of(by)
        for edge in self._space.edges():
            try:
                settings = flatten(resolve(self._base, edge, saved_config).to_config())
            except InputError as error:
                raise InputError(f"search reaches {grid.label(edge)}, but {error}") from error
            self._space.whole |= {key for key in edge if isinstance(settings.get(key), int)}
        self._seeds = range(self._config.seed, self._config.seed + seeds)

    def _curve_of(self, by: str) -> str:
        """The logged name of the figure by which trials are pruned: in evaluation, if it is one."""
        evaluated, trained = comparison.sources(by)
        if trained == comparison.RETURN:
            return evaluated
        with self._config.make_env() as env:
            known = figures.logged(self._config, env)
        if (name := trained.removeprefix("-")) not in known | {"return_std"}:
            raise InputError(f"by: '{name}' is not logged in these runs.{suggest(name, known)}")
        return evaluated if f"eval_{name}" in known else trained

    def machine(self, trials: int, cpus: int | None, gpus: float | None) -> Machine:
        return Machine(trials, self._runs({}, self._seeds[:1], "trials/start"), cpus, gpus)

    def best(self, trials: int, machine: Machine, storage: str | None) -> dict[str, Any]:
        """Search until the study has so many trials, and return the best one's values."""
        states, study = self._optuna.trial.TrialState, self._open(storage)
        # An interrupt has left these. In a shared study, they may be another machine's.
        left = [] if storage else study.get_trials(states=[states.RUNNING])
        print(
            f"{max(trials - len(study.trials), 0) + len(left)} trials to go, {machine}", flush=True
        )
        asking = threading.Lock()

        def work() -> None:
            while not machine.stopping.is_set():
                with asking:
                    if not left and len(study.get_trials(deepcopy=False)) >= trials:
                        return
                    trial = left.pop() if left else study.ask()
                self._try(study, trial, machine)

        for future in [machine.threads.submit(work) for _ in range(machine.capacity)]:
            future.result()
        if not (finished := study.get_trials(states=[states.COMPLETE])):
            raise RunError(f"No trial finished. See {self._out / 'logs'}")
        best = self._shown(study.best_value)
        ties = sum(trial.value == study.best_value for trial in finished) - 1
        tied = f". It is tied with {ties} more, so try fewer steps" if ties else ""
        print(f"The best is trial {study.best_trial.number}, with {best}{tied}")
        return self._space.suggest(study.best_trial)

    def write_preset(self, values: Mapping[str, Any]) -> Path:
        heading = f"# {title(self._config.to_config())}, with {', '.join(values)} tuned\n"
        with output(path := self._out / "best.yaml") as draft:
            draft.write_text(heading + yaml_io.dump(merge(self._base, nest(values))), "utf-8")
        return path

    def confirm(self, values: Mapping[str, Any], count: int, machine: Machine) -> None:
        """The best of many scores is too high, so the winner meets the start on unused seeds."""
        seeds = range(self._seeds.stop, self._seeds.stop + count)
        name = f"tuned-{zlib.crc32(repr(values).encode()):08x}"  # more trials may find another
        sides = {"start": self._runs({}, seeds, "confirm/start")}
        sides["tuned"] = self._runs(values, seeds, f"confirm/{name}")
        print(f"Confirming on seeds {seeds[0]} to {seeds[-1]}, which played no part in the search")
        left = {
            f: config for runs in sides.values() for f, config in runs.items() if not f.finished
        }
        if left:
            sweep.finish(left, machine, self._out / "logs")
        how: Any = "final", self._source, self._by
        groups = {
            side: [comparison.result_of(f, *how) for f in runs] for side, runs in sides.items()
        }
        print(f"\n{tables.as_text(comparison.compare(groups, unit=self._unit))}")

    def _shown(self, score: float) -> str:
        return f"{score:,.1f}" if self._unit == "return" else f"{score:.4g}"

    def _open(self, storage: str | None) -> Any:
        optuna, made_for = self._optuna, repr((self._base, self._section, self._seeds))
        made_for += "" if self._unit == "return" else f" by {self._unit}"
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        warmup = math.ceil(
            _SHARE_BEFORE_PRUNING * self._config.steps / (self._config.eval.every or 1)
        )
        refuse_links(self._out, "study.db", "trials", "confirm")
        try:
            self._out.mkdir(parents=True, exist_ok=True)
            study = optuna.create_study(
                storage=storage or _sqlite(self._out / "study.db"),
                study_name=self._out.absolute().name if storage else "purerl",
                direction="maximize",
                pruner=optuna.pruners.MedianPruner(_TRIALS_BEFORE_PRUNING, warmup),
                load_if_exists=True,
            )
        except Exception as error:
            raise InputError(f"The study cannot be opened: {error}") from error
        # Seeded anew for each sitting, which would otherwise repeat the first one's draws.
        seed = None if storage else self._config.seed + len(study.trials)
        study.sampler = optuna.samplers.TPESampler(seed=seed, constant_liar=True)
        if study.user_attrs.get("made_for", made_for) != made_for:
            raise InputError(f"{self._out} holds a search with other settings. Use another --out.")
        code = provenance.of(self._config)
        if other := provenance.difference(study.user_attrs.get("code", code), code):
            raise InputError(f"The search in {self._out} was run with {other}. Use another --out.")
        study.set_user_attr("made_for", made_for)
        study.set_user_attr("code", code)
        return study

    def _try(self, study: Any, trial: Any, machine: Machine) -> None:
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
            outcome = "pruned" if score is None else f"{self._unit} {self._shown(score)}"
            study.tell(trial.number, score, states.PRUNED if score is None else states.COMPLETE)
        print(f"Trial {trial.number} ({grid.label(values)}): {outcome}", flush=True)

    def _train(self, runs: Runs, trial: Any, machine: Machine) -> float | None:
        """The mean result, or None if the first job's evaluations got the trial pruned."""
        planning.create(runs)
        jobs = planning.jobs(runs, self._out / "logs")
        watched = [folder for folder in runs if str(folder.root) in jobs[0].folders]
        reported: set[int] = set()
        pruned, every = False, next(iter(runs.values())).eval.every or 1

        def poor() -> bool:
            nonlocal pruned
            curves = [comparison.evaluations(folder, self._source) for folder in watched]
            for steps in sorted(set(curves[0]).intersection(*curves) - reported):
                reported.add(steps)
                if steps // every not in {earlier // every for earlier in reported - {steps}}:
                    trial.report(statistics.fmean(c[steps] for c in curves), steps // every)
                pruned = pruned or trial.should_prune()
            return pruned

        for job in jobs:
            failures = machine.finish(job, poor)
            if failures:
                raise RunError(next(iter(failures.values())))
            if not all(folder.finished for folder in runs) and poor():
                return None
        poor()  # later trials are judged against all of this one's evaluations
        if not all(folder.finished for folder in runs):
            raise RunError("It was interrupted.")
        return statistics.fmean(comparison.final_score(folder, self._by) for folder in runs)

    def _runs(self, values: Mapping[str, Any], seeds: range, name: str) -> Runs:
        points = {f"{name},seed={seed}": {**values, "seed": seed} for seed in seeds}
        return planning.configs(self._base, points, self._out)


def _sqlite(path: Path) -> str:
    """SQLAlchemy spells the URL, whatever characters the path has."""
    url = import_extra("sqlalchemy", "tune", "purerl tune").URL
    return url.create("sqlite", database=str(path.absolute())).render_as_string()
