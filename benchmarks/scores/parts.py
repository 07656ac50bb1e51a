"""The command line of a benchmark whose parts each give named results, one run at a time."""

import argparse
import functools
import warnings
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import purerl
from benchmarks.common import RESULTS, add_result, read, seed_range

# Each result's name, with the function that measures it.
Cases = Iterator[tuple[str, Callable[[], Any]]]


def named(measure: Callable[..., Any], cases: Iterable[tuple[Any, ...]]) -> Cases:
    """Yield `measure` with each case as its arguments, named by those."""
    return (("/".join(map(str, case)), functools.partial(measure, *case)) for case in cases)


def trained(config: Any, out: Path, **keys: Any) -> purerl.Run:
    """Return the run in `out`, and train it first if it is not there."""
    if (out / "summary.json").exists():
        return purerl.load(out, env=None if isinstance(env := keys.get("env"), str) else env)
    return purerl.train(config, out=out, progress=False, **keys)


def main(name: str, parser: argparse.ArgumentParser, *functions: Callable[[Any], Cases]) -> None:
    """Measure the parts that the command line names, and skip each result that is there already."""
    parts = {function.__name__: function for function in functions}
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--seeds", type=seed_range, default="0-2", help="FIRST-LAST")
    parser.add_argument("--folder", type=Path, default=Path("runs", name))
    parser.add_argument("--results", type=Path, default=RESULTS / f"scores/{name}.json")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    for part in options.parts:
        for key, measure in parts[part](options):
            if key not in read(options.results).get(part, {}):
                add_result(options.results, f"{name}.py", part, key, result := measure())
                print(part, key, result, flush=True)
