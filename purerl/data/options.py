"""The config's section `data_options`."""

from typing import Annotated, Any, Literal

import pydantic

from purerl.settings import Count, Fraction, Real, Settings


def _as_list(value: Any) -> Any:
    return value if value is None or isinstance(value, list | tuple) else [value]


Names = Annotated[tuple[str, ...] | None, pydantic.BeforeValidator(_as_list)]
Bounds = Annotated[tuple[Real, ...] | None, pydantic.BeforeValidator(_as_list)]
ROLES = (
    *("obs", "next_obs", "action", "reward"),
    *("terminated", "truncated", "done", "episode", "step"),
)


class DataOptions(Settings):
    """How a dataset is read. The first nine name columns of a table, or keys of an `.npz`.

    Attributes:
        done: Ends of either kind.
        episode: A label that is the same throughout an episode. Rows are grouped by it.
        step: A count or a time that rises evenly within an episode. Rows are sorted by it.
        ends: What an end is that has only `done` or a new `episode`: `"terminated"`, `"truncated"`,
            or a time limit, at which it is truncated. By default that is the environment's limit.
            A time limit that is given here overrules a `terminated` column too.
        action_low: With `action_high`, the bounds of continuous actions if no environment has them.
        clip_actions: Whether actions outside their bounds are clipped, and not refused.
        held_out: The share of episodes that is not trained on; by default 0.1 with no simulator.
    """

    obs: Names = None
    next_obs: Names = None
    action: Names = None
    reward: Names = None
    terminated: Names = None
    truncated: Names = None
    done: Names = None
    episode: Names = None
    step: Names = None
    ends: Literal["terminated", "truncated"] | Count | None = None
    action_low: Bounds = None
    action_high: Bounds = None
    clip_actions: bool = False
    held_out: Annotated[Fraction, pydantic.Field(le=0.5)] | None = None
