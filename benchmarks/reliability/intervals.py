"""Simulate how often `purerl compare`'s confidence intervals cover the true value.

python -m benchmarks.reliability.intervals
"""

from typing import Any

import numpy as np
import scipy.stats

from benchmarks.common import RESULTS, write
from purerl.experiments import comparison

SIMULATIONS = 2_000
SHAPES = {
    "normal": lambda random, size: random.normal(size=size),
    "skewed": lambda random, size: random.lognormal(size=size),
    "one run in five fails": lambda random, size: (
        random.normal(size=size) - 10 * (random.random(size) < 0.2)
    ),
}


def intervals() -> dict[str, Any]:
    """Return the coverage and the false-positive rate for each distribution and seed count."""
    random, rows = np.random.default_rng(0), []
    for name, draw in SHAPES.items():
        truth = scipy.stats.trim_mean(draw(random, 4_000_000), 0.25)
        for seeds in (5, 8, 10, 20):
            scores, others = draw(random, (2, SIMULATIONS, seeds))
            iqm = comparison.interquartile_mean([scores])
            chance = comparison.probability_of_improvement([scores], [others])
            covered = (iqm.low <= truth) & (truth <= iqm.high)
            alarms = (chance.low > 0.5) | (chance.high < 0.5)
            rows.append(
                {"scores": name, "seeds": seeds, "covered": covered.mean(), "alarms": alarms.mean()}
            )
    return {"simulations": SIMULATIONS, "rows": rows}


if __name__ == "__main__":
    write(RESULTS / "reliability/intervals.json", "intervals.py", intervals())
