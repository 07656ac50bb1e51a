"""Where the published scores are from, and what is kept of each."""

import dataclasses
from typing import Any, Literal

import purerl

CLEANRL = "[CleanRL](https://docs.cleanrl.dev/rl-algorithms/overview/)"
ZOO = "[RL Zoo](https://github.com/DLR-RM/rl-baselines3-zoo/blob/master/benchmark.md)"
SIMBA = "[SimbaV2's results](https://github.com/dojeon-ai/SimbaV2/tree/master/results)"
SLM = "[SLM Lab](https://github.com/kengz/SLM-Lab/blob/master/docs/BENCHMARKS.md)"
IQN_REPOSITORY = "[IQN-and-Extensions](https://github.com/BY571/IQN-and-Extensions)"
PGX = "[Pgx](https://github.com/sotetsuk/pgx/tree/main/examples/minatar-ppo)"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Row:
    """Attributes:
    spread: The source's standard deviation, over seeds or for RL Zoo over episodes, if it has one.
    measure: The mean of the last 100 `"training"` episodes, or an `"evaluation"` at the end.
    config: Further keys of the run.
    in_sb3: The source's settings in Stable-Baselines3's own terms, if it was made with that.
    """

    title: str
    source: str
    score: float
    spread: float | None
    measure: Literal["training", "evaluation"]
    agent: purerl.Agent
    env: Any
    steps: int
    num_envs: int = 1
    config: dict[str, Any] = dataclasses.field(default_factory=dict)
    in_sb3: dict[str, Any] | None = None
