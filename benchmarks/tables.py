"""Write the tables and charts of the manual's `PAGES` from `benchmarks/results`.

    python -m benchmarks.tables

Each table replaces the text between `<!-- NAME -->` and `<!-- end -->`, where NAME is a key of
`TABLES`. A table's function yields its header and then its rows.
"""

import re
import statistics
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from benchmarks.common import POLICIES, RESULTS, ROOT, load, read
from benchmarks.scores import auto, dopamine
from benchmarks.scores.defaults import APART, PUBLISHED, Pair
from benchmarks.scores.published import ROWS
from benchmarks.speed.gpu_rows import CHOICES
from purerl.config import list_presets
from purerl.experiments import grid
from purerl.experiments.comparison import interquartile_mean, probability_of_improvement
from purerl.report.plots import new_plot

Result = dict[str, Any]
Rows = Iterator[Iterable[Any]]
DOCS = ROOT / "docs"
PAGES = [
    DOCS / f"{name}.md"
    for name in ("performance", "baselines", "atari", "auto", "importing", "data")
] + [DOCS / f"{name}.md" for name in ("mixed-actions", "sets", "memory", "games", "steering")]
PEERS = {
    "sb3": "Stable-Baselines3",
    "sbx": "SBX",
    "rejax": "Rejax",
    "sb3-gymnasium": "Stable-Baselines3, not on envpool",
    "rltools": "RLtools, on Gymnasium",
    "rltools-cpp": "RLtools, on its C++ Pendulum",
}
_PAIRED = ("compiling", 1), ("return_mean", 0)
REPORTED_SEEDS = "0", "1", "2"
GAMES = "BattleZone", "DoubleDunk", "NameThisGame", "Phoenix", "Qbert", "Breakout"


def mean(runs: list[Result], key: str, digits: int = 1) -> str:
    """Format the mean of `key` over runs, or return an empty cell if the runs lack that key."""
    return f"{statistics.mean(run[key] for run in runs):,.{digits}f}" if key in runs[0] else ""


def format_score(score: float) -> str:
    """Format a score with about three significant digits."""
    return f"{score:,.{0 if abs(score) >= 100 else 1 if abs(score) >= 10 else 2}f}"


def format_scores(scores: Iterable[float]) -> str:
    return "; ".join(map(format_score, scores))


# Speed


def comparisons(steady: bool = False) -> Iterator[tuple[Result, str]]:
    """Yield each workload's result once for each peer that ran it, with the peer's key."""
    results = load("speed/peers")["works"].values()
    for result in sorted(results, key=lambda each: each["work"]["title"]):
        if result["work"].get("steady", False) == steady:
            yield from ((result, side) for side in result["ratios"])


def peers() -> Rows:
    yield "Workload", "Peer", "purerl, s", "Peer, s", "Speed-up", "Returns", "Seeds"
    for result, side in comparisons():
        both = result["runs"]["purerl"], result["runs"][side]
        scores = ", ".join(filter(None, (mean(runs, "return_mean", 0) for runs in both)))
        seconds, ratio = [mean(runs, "seconds") for runs in both], result["ratios"][side]
        title = result["work"]["title"]
        yield title, PEERS[side], *seconds, f"**{ratio:.2f}**", scores, len(both[0])


def steady() -> Rows:
    yield "Workload", "Peer", "purerl, s", "Peer, s", "Speed-up", "Compiling, s", "Returns"
    for result, side in comparisons(steady=True):
        both = result["runs"]["purerl"], result["runs"][side]
        seconds = [mean(runs, "seconds", 2) for runs in both]
        pairs = [", ".join(mean(runs, *key) or "0" for runs in both) for key in _PAIRED]
        yield (
            result["work"]["title"],
            PEERS[side],
            *seconds,
            f"**{result['ratios'][side]:.2f}**",
            *pairs,
        )


def latency() -> Rows:
    result = load("speed/latency")
    ours, theirs = (result["act_microseconds"][side] for side in ("purerl", "sb3"))
    yield "Measure", "Result"
    text = (
        f"{ours} µs, against {theirs} for Stable-Baselines3's `predict`: **{theirs / ours:.1f}×**"
    )
    yield "`run.act` on one observation", text
    for count, shares in result["share_by_processes"].items():
        name = f"The cores' time in a costly simulator, with `processes={count}`"
        yield name, f"{statistics.mean(shares):.0%}"


def throughput() -> Rows:
    yield "Preset", "`num_envs`", "Simulator", "Learner", "Loop", "GFLOPS", "Peak", "Compiling, s"
    for preset, rows in load("speed/throughput")["presets"].items():
        for row in rows:
            rates = [f"{row[part]:,}" for part in ("simulator", "learner", "loop")]
            rest = [row[key] for key in ("learner_gflops", "peak_gflops", "compile_seconds")]
            yield f"`{preset}`", row["num_envs"], *rates, *rest


def kernels() -> Rows:
    yield "Function", "purerl, µs", "Best peer", "Peer, µs", "Speed-up"
    for name, result in load("speed/kernels")["kernels"].items():
        times = dict(result["microseconds"])
        ours, peer = times.pop("purerl"), min(times, key=times.__getitem__)
        yield name, f"{ours:,.1f}", peer, f"{times[peer]:,.1f}", f"{result['ratio']:.2f}"


def convolutions() -> Rows:
    batches = load("speed/convolutions")["batches"]
    sides = next(iter(batches.values()))["microseconds_a_sample"]
    yield "Batch", *(f"{side}, µs" for side in sides), "Speed-up"
    for batch, result in batches.items():
        yield batch, *result["microseconds_a_sample"].values(), f"**{result['ratio']:.2f}**"


def startup() -> Rows:
    result = load("speed/startup")
    yield "`purerl …`", "First run, s", "Repeated, s", "Share compiling", "Peak memory, MB"
    yield "`--help`", "", result["help"], "", ""
    for preset, run in result["runs"].items():
        times = run["first"], run["repeated"], f"{run['share']:.0%}"
        yield f"`train {preset}`", *times, run["peak_megabytes"]


def fast_paths() -> Rows:
    yield "Fast path", "Timed", "`purerl train …`", "Time without it", "Quartiles"
    for name, row in load("speed/fast-paths")["paths"].items():
        spread = "{:.2f} to {:.2f}".format(*row["quartiles"])
        yield (
            f"`{name}`",
            row["timed"].capitalize(),
            f"`{row['work']}`",
            f"{row['ratio']:.2f}×",
            spread,
        )


def batch() -> Rows:
    result = load("speed/batch")
    yield "Method", "Seconds", "Share", "Mean score"
    for side, name in (("commands", "16 `purerl train` commands"), ("sweep", "One `purerl sweep`")):
        seconds, score = result[side]["seconds"], statistics.mean(result[side]["scores"])
        yield name, seconds, f"{seconds / result['commands']['seconds']:.0%}", f"{score:.1f}"


def masks() -> Rows:
    yield "Environment", "PPO", "DQN"
    for name, row in load("speed/masks")["cost"].items():
        yield name, *(f"{ratio:.0%}" for ratio in row.values())


# The GPU


def _agreement(result: Result) -> str:
    return ", ".join(f"{name.upper()} {gap:.2%}" for name, gap in result["differences"].items())


def _throughput(result: Result) -> str:
    offered = [name for name in result["chosen"] if any(name in each for each in CHOICES.values())]
    share, choices = result["loop"] / result["simulator"], ", ".join(offered)
    rate = f"{result['loop']:,} steps/s, {share:.0%} of the simulator alone"
    return f"{rate}, with {choices or 'the defaults'}"


def _beside(own: str, peer: str, result: Result) -> str:
    return f"{own}; " + (
        f"{result['ratio']}× {peer}" if "ratio" in result else f"{peer} is not installed"
    )


def _score(result: Result) -> str:
    run = result["summary"]
    score = f"{run['return_mean']:.1f} ± {run['return_std']:.1f} over {run['episodes']} games"
    return f"{score}, after {run['steps']:,} steps and {run['seconds']:,.0f} s (1 seed)"


def _atari_5(result: Result) -> str:
    runs = {env.removesuffix("-v5"): run for env, run in result["games"].items()}
    scores = ", ".join(f"{name} {format_score(run['return_mean'])}" for name, run in runs.items())
    return f"{result['atari_5']:.0f}, with {scores} (1 seed)"


# For each row of `gpu.py`: its title, and the function that formats its result.
GPU_ROWS: dict[str, tuple[str, Callable[[Result], str]]] = {
    "agreement": ("Agreement with the CPU", _agreement),
    "dqn-throughput": ("DQN's throughput on Breakout", _throughput),
    "ppo-throughput": ("PPO's throughput on Breakout", _throughput),
    "priorities": (
        "Prioritised sample and update, a million rows",
        lambda result: _beside(f"{result['microseconds']['purerl']:.0f} µs", "Flashbax", result),
    ),
    "in-jax": (
        "In-JAX PPO on CartPole, 1,024 seeds",
        lambda result: _beside(f"{result['steps_per_second']:,} steps/s", "Rejax", result),
    ),
    "pong": ("`pong-gpu`", _score),
    "breakout": ("`breakout-gpu`", _score),
    "atari-5": ("`atari-gpu` on Atari-5", _atari_5),
    "nature": ("`dqn-breakout-nature`, 10 million steps", _score),
}


def gpu(folder: Path = RESULTS / "gpu") -> Rows:
    """Yield the table of `gpu.py`'s results in `folder`. A dry run counts as not measured."""
    yield "Benchmark", "Result"
    for name, (title, describe) in GPU_ROWS.items():
        result = read(folder / f"{name}.json")
        status = None if result.get("rehearsal", True) else result["status"]
        if status == "done":
            yield title, describe(result) + "; {device}, {cores} cores".format(**result["machine"])
        else:
            yield title, "**failed**" if status == "failed" else "not measured"


def host_time() -> Rows:
    yield "ms per round of DQN", "84 × 84 frames", "4 × 4", "84 × 84, one round per call"
    for name, times in load("speed/overlap")["host_milliseconds"].items():
        yield name, *(f"{times[case]:.2f}" for case in ("atari", "small", "single"))


def overlap() -> Rows:
    yield "Learner time / simulator time", "½", "1", "2"
    for name, shares in load("speed/overlap")["shares"].items():
        yield name, *(f"{share:.0%}" for share in shares.values())


# Scores


def preset_runs() -> dict[str, list[Result]]:
    """Return the runs that `learning.py` recorded, keyed by the arguments of `purerl train`."""
    folder = RESULTS / "scores/presets"
    names = [*list_presets(), *sorted(path.stem for path in folder.glob("defaults-*.json"))]
    results = filter(None, (read(folder / f"{name}.json") for name in names))
    return {re.search(r"\.py (.*?) --", each["command"])[1]: each["runs"] for each in results}


def scores() -> Rows:
    yield "`purerl train …`", "Seeds", "Episodes", "Mean score", "Worst", "Seconds"
    for name, runs in preset_runs().items():
        times = sorted(run["command_seconds"] for run in runs if "command_seconds" in run)
        seconds = f"{times[0]:.0f}–{times[-1]:.0f}" if times else ""
        score, worst = mean(runs, "return_mean"), min(run["return_mean"] for run in runs)
        yield f"`{name}`", len(runs), runs[0]["episodes"], score, f"{worst:,.1f}", seconds


def own_tasks() -> Rows:
    yield "Agent", "Environment", "Steps", "Random", "Seeds", "Returns", "Success rates"
    for name, row in load("scores/own-tasks")["learning"].items():
        cells = (
            ", ".join(f"{run[key]:g}" for run in row["runs"] if key in run)
            for key in ("return_mean", "success_rate")
        )
        task = name.partition(" on ")[0], f"`{row['env']}`", f"{row['steps']:,}"
        yield *task, f"{row['random']:g}", len(row["runs"]), *cells


def lag() -> Rows:
    yield "Preset", "Steps", "`lag`", "Seeds", "Final evaluation", "Mean training return"
    for row in load("scores/lag")["rows"]:
        columns = ([run[key] for run in row["runs"]] for key in ("final", "curve"))
        cells = (
            f"{statistics.mean(each):.0f} ± {statistics.stdev(each) / len(each) ** 0.5:.0f}"
            for each in columns
        )
        yield f"`{row['preset']}`", f"{row['steps']:,}", row["lag"], len(row["runs"]), *cells


def atari_results(folder: Path = POLICIES) -> dict[str, Result]:
    """Return what `atari.py` recorded in a folder of policies, keyed by the policy's name."""
    return {path.stem: read(path) for path in sorted(folder.glob("*.json"))}


def _spread(result: Result, way: str) -> str:
    score = result["scores"].get(way)
    digits = int(abs(score["return_mean"]) < 1000) if score else 0
    return " ± ".join(f"{x:,.{digits}f}" for x in score.values()) if score else ""


def _training_seconds(run: Result) -> float:
    """Return the time until a run's last step, without its final evaluation."""
    return run["curve"]["seconds"][-1]


def _minutes(result: Result) -> str:
    minutes = ", ".join(f"{_training_seconds(run) / 60:.0f}" for run in result["runs"])
    cores = f"{result['cores']} core{'s' * (result['cores'] > 1)}"
    return "not timed" if result.get("untimed") else f"{minutes} on {cores}"


def atari_beside_published() -> Rows:
    """Yield the published agents' scores with sticky actions and `atari-cpu`'s, the best first."""

    def row(name: str, steps: int, hours: str, scores: Any) -> tuple[float, list[str]]:
        estimate = grid.atari_5({f"{game}-v5": scores[game] for game in GAMES if game in scores})
        cells = [format_score(scores[game]) if game in scores else "not measured" for game in GAMES]
        cells.insert(5, "not measured" if estimate is None else f"**{estimate:.0f}**")
        return estimate or 0, [name, f"{steps / 1e6:.1f}", hours, *cells]

    yield "Agent", "Million steps", "Hours", *GAMES[:5], "Atari-5", GAMES[5]
    published = pd.read_csv(ROOT / "benchmarks/scores/atari_published.csv", dtype={"hours": str})
    rows = [row(x.agent, x.steps, x.hours, x) for _, x in published.fillna("").iterrows()]
    kept = {game: x for game, x in atari_results(POLICIES / "sticky").items() if game in GAMES}
    scores = {game: x["scores"]["purerl"]["return_mean"] for game, x in kept.items()}
    runs = [x["runs"][0] for x in kept.values() if x["cores"] == 2 and not x["untimed"]]
    hours = max(map(_training_seconds, runs)) / 3600
    rows.append(row("**`atari-cpu`**", runs[0]["steps"], f"{hours:.1f}", scores))
    yield from (cells for _, cells in sorted(rows, reverse=True))


def atari_sticky() -> Rows:
    ways = {
        "purerl": "`purerl eval`",
        "gymnasium": "Plain Gymnasium",
        "without-no-op": "With `noop_max=0`",
    }
    yield "Game", "Minutes", *ways.values(), "The doctor's findings"
    for game, result in atari_results(POLICIES / "sticky").items():
        (run,) = result["runs"]
        findings = ", ".join(run["findings"]) or "none"
        yield game, _minutes(result), *(_spread(result, way) for way in ways), findings


def atari_not_sticky() -> Rows:
    ways = {
        "purerl": "`purerl eval`",
        "gymnasium": "Plain Gymnasium",
        "sticky": "Sticky actions",
        "epsilon": "ε = 0.05",
    }
    yield "Preset", "Policy", "Steps", "Minutes", *ways.values()
    for name, result in atari_results().items():
        run = f"`{result['preset']}`", f"`{name}.npz`", f"{result['runs'][0]['steps']:,}"
        yield *run, _minutes(result), *(_spread(result, way) for way in ways)


def reproduced_runs(name: str) -> list[Result]:
    """Return the reported runs of one of the `ROWS` of published scores."""
    runs = read(RESULTS / f"scores/reproduce/{name}.json").get("seeds", {})
    return [runs[seed] for seed in REPORTED_SEEDS if seed in runs]


def defaults_result(pair: Pair) -> Result:
    """Return what `defaults.py` recorded for an agent and a task."""
    return read(RESULTS / f"scores/defaults/{pair.name}.json")


def reproduced() -> Rows:
    yield "Task", "Steps", "Source", "Measure", "Published", "Each seed", "Mean", "Reached"
    for name, row in ROWS.items():
        published = format_score(row.score) + (f" ± {row.spread:g}" if row.spread else "")
        cells = row.title, f"{row.steps:,}", row.source, row.measure.title(), published
        if not (scores := [run[row.measure] for run in reproduced_runs(name)]):
            yield *cells, "not measured", "", ""
            continue
        mean = statistics.mean(scores)
        reached = (
            "yes" if mean >= row.score - (row.spread or 0) else "[no](#where-a-score-falls-short)"
        )
        reached = reached if len(scores) == len(REPORTED_SEEDS) else "too few seeds"
        yield *cells, format_scores(scores), f"**{format_score(mean)}**", reached


def beside_sources() -> Rows:
    """Yield purerl's scores beside those of the sources' own scripts, as `compare` judges them."""
    yield "Task", "Seeds", "purerl", "The source's script", "P(purerl is better)", "They differ"
    for name, row in ROWS.items():
        result = read(RESULTS / f"scores/reproduce/{name.removesuffix('-limit')}.json")
        if len(theirs := list(result.get("source", {}).values())) < 2:
            continue
        measure = "evaluation" if row.in_sb3 else "training"
        runs = load(f"scores/reproduce/{name}")["seeds"].values()
        both = np.array([run[measure] for run in runs]), np.array(theirs)
        chance, low, high = probability_of_improvement([both[0]], [both[1]])
        means = (f"{format_score(each.mean())} ± {each.std(ddof=1):.0f}" for each in both)
        verdict = "too few seeds" if np.isnan(low) else "no" if low <= 0.5 <= high else "**yes**"
        interval = "" if np.isnan(low) else f" [{low:.2f}, {high:.2f}]"
        yield (
            row.title,
            f"{len(both[0])}, {len(theirs)}",
            *means,
            f"{chance:.2f}{interval}",
            verdict,
        )


def imported_agents() -> Rows:
    """Yield, for each algorithm, how RL Zoo's agents act and score after an import."""
    yield "Algorithm", "Agents", "Imported", "Largest difference in an action", "Within the spread"
    agents = load("scores/imports")["agents"]
    for algorithm in dict.fromkeys(name.partition("/")[0] for name in agents):
        own = [each for name, each in agents.items() if name.startswith(f"{algorithm}/")]
        done = [each for each in own if "score" in each]
        scored = [(each["score"], *each["published"]) for each in done if each["published"]]
        within = sum(abs(score - mean) <= std for score, mean, std in scored)
        largest = max(each["difference"] for each in done)
        yield algorithm.upper(), len(own), len(done), f"{largest:.1e}", f"{within} of {len(scored)}"


def cloned() -> Rows:
    """Yield `bc`'s scores on real demonstrations, with its share of the way from random play."""
    yield "Task", "Random", "The demonstrations", "`bc`, each seed", "Share"
    results = load("scores/offline")["demonstrations"]
    for env in (name.removesuffix("/marks") for name in results if name.endswith("/marks")):
        random, theirs = (results[f"{env}/marks"][key] for key in ("random", "theirs"))
        scores = np.array([x for name, x in results.items() if name.startswith(f"{env}/bc/")])
        share = f"**{(scores.mean() - random) / (theirs - random):.2f}**"
        yield env, format_score(random), format_score(theirs), format_scores(scores), share


def by_case(name: str, part: str) -> dict[tuple[str, ...], list[Any]]:
    """Return the results of a benchmark's part for each case, in the order of their seeds."""
    cases: dict[tuple[str, ...], list[Any]] = {}
    for key, result in load(f"scores/{name}")[part].items():
        cases.setdefault(tuple(key.split("/")[:-1]), []).append(result)
    return cases


def each_seed(runs: Iterable[Result], key: str = "score", form: str = ",.2f") -> str:
    return "; ".join(format(run[key], form) for run in runs)


def recorded() -> Rows:
    """Yield the offline agents' mean scores and ranges, beside the data's and d3rlpy's."""

    def cell(scores: Any) -> str:
        return (
            f"{np.mean(scores):,.0f} ({min(scores):,.0f} to {max(scores):,.0f})" if scores else ""
        )

    yield "Data", "Its episodes", "`bc`", "`iql`", "d3rlpy's", "`rebrac`", "d3rlpy's"
    ours, theirs = by_case("offline", "recorded"), by_case("offline", "d3rlpy")
    for env, kind in dict.fromkeys(case[:2] for case in ours if len(case) == 3):
        cells = [format_score(load("scores/offline")["recorded"][f"{env}/{kind}"])]
        for name in ("bc", "iql", "rebrac"):
            cells.append(cell(ours[env, kind, name]))
            cells += [cell(kind == "medium" and theirs[env, name])] if name != "bc" else []
        yield f"{env}, {kind}", *cells


def offline_speed() -> Rows:
    yield "Agent", "Width", "purerl's updates/s", "d3rlpy's", "Speed-up"
    for name, rates in load("scores/offline")["speed"].items():
        (algorithm, width), ours, theirs = name.split("/"), rates["purerl"], rates["d3rlpy"]
        yield f"`{algorithm}`", width, f"{ours:,.0f}", f"{theirs:,.0f}", f"**{ours / theirs:.1f}**"


def sparse() -> Rows:
    yield "The demonstrations", "SAC with them, each seed", "SAC without"
    cases = by_case("offline", "sparse")
    yield tuple(format_scores(cases[case]) for case in ((), ("with",), ("without",)))


def online() -> Rows:
    yield "Task", "Agent", "The clone, each seed", "The lowest evaluation", "The last"
    for (env, algorithm), curves in by_case("offline", "online").items():
        scores = np.array(curves)
        columns = scores[:, 0], scores[:, 1:].min(axis=1), scores[:, -1]
        yield env, f"`{algorithm}`", *map(format_scores, columns)


def size() -> Rows:
    yield "Rows", "Seconds", "Peak memory, GB"
    for rows, cost in load("scores/offline")["size"].items():
        yield f"{int(rows):,}", cost["seconds"], f"{cost['megabytes'] / 1024:.1f}"


def _steps(runs: Any) -> str:
    return f"{round(runs[0]['steps'], -4):,}" if "steps" in runs[0] else ""


def mixed() -> Rows:
    yield "Task", "Agent", "Steps", "Each seed"
    for (task, algorithm), runs in by_case("structured", "mixed").items():
        yield task, f"`{algorithm}`", _steps(runs), each_seed(runs)


def sets() -> Rows:
    yield "Task", "Torso", "Steps", "Each seed", "On 40 bids"
    for (task, torso), runs in by_case("structured", "sets").items():
        name = "The best constant action" if torso == "constant" else f"`{torso}`"
        unseen = each_seed(runs, "unseen") if "unseen" in runs[0] else ""
        yield task.capitalize(), name, _steps(runs), each_seed(runs), unseen


def memory() -> Rows:
    yield "Task", "Agent", "Steps", "With a GRU, each seed", "Without"
    cases = by_case("structured", "memory")
    for name, task, form in (("dqn", "Recall", ".2f"), ("sac", "Pendulum, no velocity", ",.0f")):
        scores = (each_seed(cases[name, cell], form=form) for cell in ("gru", "none"))
        yield task, f"`{name}`", _steps(cases[name, "gru"]), *scores


def spread() -> Rows:
    yield "MAPPO", "Training return, each seed", "Seconds", "A fresh evaluation"
    for (library,), runs in by_case("structured", "spread").items():
        fresh = each_seed(runs, form=".1f") if "score" in runs[0] else ""
        figures = each_seed(runs, "training_return", ".1f"), each_seed(runs, "seconds", ".0f")
        yield library.replace("jaxmarl", "JaxMARL"), *figures, fresh


def games() -> Rows:
    yield "Game", "Opponent", "Steps", "Seconds", "Won, each seed", "Lost"
    names = {"tictactoe": ("Tic-tac-toe", "Perfect"), "connect_four": ("Connect Four", "Random")}
    for (game,), runs in by_case("structured", "games").items():
        shares = (each_seed(runs, key, ".1%") for key in ("won", "lost"))
        yield *names[game], _steps(runs), each_seed(runs, "seconds", ".0f"), *shares


def curriculum() -> Rows:
    yield "Steps", "With the curriculum, each seed", "On the largest size alone"
    cases = by_case("structured", "curriculum")
    yield _steps(cases["levels",]), *(each_seed(cases[kind,]) for kind in ("levels", "alone"))


def auto_scores(task: auto.Task, algorithm: str = "auto") -> np.ndarray:
    return np.array([run["score"] for run in auto.results_of(task).get(algorithm, {}).values()])


def auto_zoo() -> Rows:
    """Yield `auto`'s scores, each with its share of the way from random play to RL Zoo's best."""
    yield "Task", "Minutes", "Took", "Agent", "Random", "RL Zoo's best", "Each seed", "Share"
    shares = []
    for task in auto.ZOO:
        result, scores = auto.results_of(task), auto_scores(task)
        name = task.name + " (held out)" * (not task.tuned)
        if not len(scores):
            yield name, task.minutes, "", "", "", f"{task.best:,}", "not measured", ""
            continue
        runs, random = result["auto"].values(), result["random"]["0"]
        shares.append((scores.mean() - random) / (task.best - random))
        took = "; ".join(f"{run['seconds'] / 60:.1f}" for run in runs)
        agents = ", ".join(dict.fromkeys(re.split("[,.]| with", r["reasons"][0])[0] for r in runs))
        each = "; ".join(f"{x:.3f}" if abs(x) < 1 else format_score(x) for x in scores)
        cells = took, agents, format_score(random), f"{task.best:,}", each, f"**{shares[-1]:.2f}**"
        yield name, task.minutes, *cells
    if len(shares) == len(auto.ZOO):
        middle = interquartile_mean([np.array(shares)]).value
        yield "Interquartile mean", *[""] * 6, f"**{middle:.2f}**"


def auto_apart() -> Rows:
    """Yield `auto`'s scores beside each default's. One is ahead if its worst beats the best."""
    yield "Task", "Minutes", "Random", "`auto`", "The defaults in the same time", "Ahead"
    for task in auto.APART:
        ours, theirs = auto_scores(task), {n: auto_scores(task, n) for n in task.defaults}
        if not all(map(len, (ours, *theirs.values()))):
            yield task.name, task.minutes, "", "not measured", "", ""
            continue
        best = max(theirs, key=lambda name: theirs[name].mean())
        ahead = "`auto`" if ours.min() > theirs[best].max() else "neither"
        ahead = f"**`{best}`**" if theirs[best].min() > ours.max() else ahead
        others = ", ".join(f"`{name}` {format_scores(each)}" for name, each in theirs.items())
        random = format_score(auto.results_of(task)["random"]["0"])
        name = task.name + " (tuned on)" * task.tuned
        yield name, task.minutes, random, format_scores(ours), others, ahead


def defaults_published() -> Rows:
    """Yield the default agents' scores, normalised so that random is 0% and published is 100%."""
    yield "Agent", "Task", "Steps", "Published", "Score", "Normalised"
    for pair in PUBLISHED:
        notes = [pair.source] * (pair.source != "RL Zoo")
        notes += [f"{pair.its_steps:,} steps"] if pair.its_steps else []
        published = f"{pair.published:,}" + (f" ({', '.join(notes)})" if notes else "")
        cells = f"`{pair.agent}`", pair.env, f"{pair.steps:,}", published
        if not (scores := (result := defaults_result(pair)).get("seeds")):
            yield *cells, "not measured", ""
            continue
        random, score = result["random"]["0"], statistics.mean(scores.values())
        share = (score - random) / (pair.published - random)
        seeds = f" ({len(scores)} seeds)" if len(scores) > 1 else ""
        normalised = f"{share:.0%}" if share >= 0.8 else f"**{share:.0%}, a miss**"
        yield *cells, format_score(score) + seeds, normalised


def defaults_held_out() -> Rows:
    """Yield the held-out scores. The last row pools them, with random as 0 and the best as 1."""
    yield "Agent", "Task", "Steps", "Random", "purerl", "Stable-Baselines3", "Ahead"
    scaled: tuple[list[np.ndarray], ...] = [], []
    for pair in APART:
        result = defaults_result(pair)
        ours, theirs = (np.array(list(result[side].values())) for side in ("seeds", "sb3"))
        random, best = result["random"]["0"], max(*ours, *theirs)
        for pooled, scores in zip(scaled, (ours, theirs), strict=True):
            pooled.append((scores - random) / (best - random))
        ahead = "purerl" if min(ours) > max(theirs) else "neither"
        ahead = "**Stable-Baselines3**" if min(theirs) > max(ours) else ahead
        cells = f"`{pair.agent}`", pair.env, f"{pair.steps:,}", format_score(random)
        yield *cells, format_scores(ours), format_scores(theirs), ahead
    means = (f"**{interquartile_mean(each).value:.2f}**" for each in scaled)
    yield "All", "Interquartile mean", "", "0", *means, ""


def to_5000() -> Rows:
    yield "`purerl train …`", "Seeds", "Seconds", "Steps", "Score"
    results = {
        path.stem: read(path)["runs"] for path in (RESULTS / "scores/to-5000").glob("*.json")
    }
    for name in sorted(results, key=lambda name: results[name][0]["command_seconds"]):
        columns = ("command_seconds", "steps", "return_mean")
        runs = results[name]
        yield (
            f"`{name}`",
            len(runs),
            *(format_scores(run[each] for run in runs) for each in columns),
        )


# Reliability


def intervals() -> Rows:
    rows = load("reliability/intervals")["rows"]
    yield "Scores", *(f"{seeds} seeds" for seeds in sorted({row["seeds"] for row in rows}))
    for name in dict.fromkeys(row["scores"] for row in rows):
        cells = (f"{r['covered']:.0%}, {r['alarms']:.0%}" for r in rows if r["scores"] == name)
        yield name.capitalize(), *cells


TABLES: dict[str, Callable[[], Rows]] = {
    "peers": peers,
    "steady": steady,
    "latency": latency,
    "throughput": throughput,
    "kernels": kernels,
    "convolutions": convolutions,
    "startup": startup,
    "fast paths": fast_paths,
    "batch": batch,
    "masks": masks,
    "gpu": gpu,
    "host time": host_time,
    "overlap": overlap,
    "scores": scores,
    "own tasks": own_tasks,
    "lag": lag,
    "atari beside published": atari_beside_published,
    "atari sticky": atari_sticky,
    "atari not sticky": atari_not_sticky,
    "auto zoo": auto_zoo,
    "cloned": cloned,
    "recorded": recorded,
    "offline speed": offline_speed,
    "sparse": sparse,
    "online": online,
    "size": size,
    "mixed": mixed,
    "sets": sets,
    "memory": memory,
    "spread": spread,
    "games": games,
    "curriculum": curriculum,
    "imported agents": imported_agents,
    "auto apart": auto_apart,
    "reproduced": reproduced,
    "beside sources": beside_sources,
    "defaults published": defaults_published,
    "defaults held out": defaults_held_out,
    "to 5000": to_5000,
    "intervals": intervals,
}


def with_tables(page: str) -> str:
    """Return a page's text with every marked table rebuilt from the results."""

    def table(match: re.Match[str]) -> str:
        head, *rows = (list(map(str, row)) for row in TABLES[match[1]]())
        lines = ["| " + " | ".join(row) + " |" for row in (head, ["---"] * len(head), *rows)]
        return "\n".join([f"<!-- {match[1]} -->", *lines, "<!-- end -->"])

    return re.sub(r"<!-- ([\w ]+) -->.*?<!-- end -->", table, page, flags=re.DOTALL)


# Charts


def draw_ratios(path: Path) -> None:
    """Save a bar chart of purerl's speed-up over each peer on the same simulator."""
    alike = [(result, side) for result, side in comparisons() if side != "sb3-gymnasium"]
    bars = sorted((result["ratios"][side], result["work"]["title"], side) for result, side in alike)
    with new_plot(8, 0.9 + 0.3 * len(bars)) as plot:
        axes = plot.subplots()
        for number, side in enumerate(list(PEERS)[:3]):
            rows, ratios = zip(
                *((i, b[0]) for i, b in enumerate(bars) if b[2] == side), strict=True
            )
            drawn = axes.barh(rows, ratios, color=f"C{number}", label=PEERS[side])
            clear = {"facecolor": "white", "edgecolor": "none", "pad": 1}  # hides the line at 1
            axes.bar_label(drawn, fmt="{:.2f}×", padding=3, fontsize=9, bbox=clear)
        axes.axvline(1, color="0.2", lw=1, ls="--", zorder=0)
        axes.set_yticks(range(len(bars)), [title for _, title, _ in bars], fontsize=9)
        axes.set_xlabel("purerl's speed-up over each peer, on two CPU cores")
        axes.margins(x=0.1, y=0.02)
        axes.grid(False)
        axes.legend(loc="lower right")
    plot.save(path)


def draw_time_to_score(path: Path) -> None:
    """Save a chart of each timed preset's evaluation returns against wall-clock time."""
    timed = {
        name: runs for name, runs in preset_runs().items() if "evaluated_after_seconds" in runs[0]
    }
    columns = min(len(timed), 3)
    rows = -(-len(timed) // columns)
    with new_plot(3.1 * columns, 0.4 + 2.1 * rows) as plot:
        for number, (name, runs) in enumerate(timed.items(), 1):
            axes = plot.add_subplot(rows, columns, number)
            for run in runs:
                axes.plot(run["evaluated_after_seconds"], run["evaluations"], ".-", lw=1)
            axes.set(title=name, xlim=(0, None))
        plot.supxlabel("seconds since the command began; a line for each seed", size=10)
        plot.supylabel("evaluation return", size=10)
    plot.save(path)


def draw_atari(path: Path) -> None:
    """Save a chart of `atari-cpu`'s training returns against steps, for each game."""
    results = atari_results(POLICIES / "sticky")
    columns = min(len(results), 3)
    rows = -(-len(results) // columns)
    with new_plot(0.6 + 2.5 * columns, 0.5 + 2.2 * rows) as plot:
        for number, (game, result) in enumerate(results.items(), 1):
            axes, curve = plot.add_subplot(rows, columns, number), result["runs"][0]["curve"]
            axes.plot(np.divide(curve["steps"], 1e6), curve["return_mean"], lw=1.2)
            axes.set(title=game, xlim=(0, None))
        plot.supxlabel("millions of steps", size=10)
        plot.supylabel("mean of the last 100 games", size=10)
    plot.save(path)


def draw_auto(path: Path) -> None:
    """Save a chart of `auto`'s evaluation returns against the command's time, for each task."""
    measured = [task for task in auto.ZOO if len(auto_scores(task))]
    rows = -(-len(measured) // 4)
    with new_plot(10.4, 0.4 + 1.9 * rows) as plot:
        for number, task in enumerate(measured, 1):
            axes, result = plot.add_subplot(rows, 4, number), auto.results_of(task)
            for run in result["auto"].values():
                seconds, returns = np.transpose(run["curve"])
                axes.plot(seconds / 60, returns, ".-", lw=1)
            axes.axhline(task.best, color="0.2", lw=1, ls="--", zorder=1)
            axes.axhline(result["random"]["0"], color="0.6", lw=1, ls=":", zorder=1)
            axes.set_title(task.name, size=10)
            axes.set(xlim=(0, 1.1 * task.minutes))
        key = "a line for each seed, RL Zoo's best (dashed) and random play (dotted)"
        plot.supxlabel(f"minutes since the command began; {key}", size=10)
        plot.supylabel("evaluation return", size=10)
    plot.save(path)


def draw_dopamine(path: Path) -> None:
    """Save a chart of Nature's DQN on Breakout with sticky actions, beside Dopamine's seeds."""
    millions = np.arange(1, len(dopamine.PUBLISHED[0]) + 1) * dopamine.ITERATION / 1e6
    with new_plot(6, 3.4) as plot:
        axes = plot.subplots()
        theirs = axes.plot(millions, np.transpose(dopamine.PUBLISHED), color="0.6", lw=1)
        scores = [run["scores"] for run in load("scores/dopamine")["runs"]]
        ours = axes.plot(millions, np.transpose(scores), "o-", color="C0", ms=4)
        axes.legend([theirs[0], ours[0]], ["Dopamine's five seeds", "purerl"], loc="upper left")
        axes.set(xlabel="millions of steps", ylabel="mean training return")
        axes.set(
            title="Nature's DQN on Breakout, with sticky actions", xlim=(0, None), ylim=(0, None)
        )
    plot.save(path)


def draw_reproduced(path: Path) -> None:
    """Save a chart of each reproduction's training curves beside the published score."""
    measured = {name: runs for name in ROWS if (runs := reproduced_runs(name))}
    rows = -(-len(measured) // 3)
    with new_plot(9.6, 0.4 + 2.1 * rows) as plot:
        for number, (name, runs) in enumerate(measured.items(), 1):
            row, axes = ROWS[name], plot.add_subplot(rows, 3, number)
            for run in runs:
                steps, returns = np.transpose(run["curve"])
                axes.plot(steps / 1000, returns, lw=1)
            spread = row.spread or 0
            axes.axhspan(row.score - spread, row.score + spread, color="0.85", lw=0, zorder=0)
            axes.axhline(row.score, color="0.2", lw=1, ls="--", zorder=1)
            axes.set(title=name, xlim=(0, None))
        plot.supxlabel("thousands of steps; a line for each seed, and the published score", size=10)
        plot.supylabel("training return", size=10)
    plot.save(path)


if __name__ == "__main__":
    for page in PAGES:
        page.write_text(with_tables(page.read_text(encoding="utf-8")), encoding="utf-8")
    draw_ratios(DOCS / "images/peers.png")
    draw_time_to_score(DOCS / "images/time-to-score.png")
    draw_atari(DOCS / "images/atari.png")
    draw_auto(DOCS / "images/auto.png")
    draw_dopamine(DOCS / "images/dopamine.png")
    draw_reproduced(DOCS / "images/reproduced.png")
