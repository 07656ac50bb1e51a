"""Flags hyperparameters that are far from published values.

Settings go by the names that purerl's agents use, and `ALIASES` translates other libraries' names.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from purerl.health.findings import Finding

Facts = Mapping[str, Any]

# Stable-Baselines3's and CleanRL's names for the settings.
ALIASES = {
    "buffer_size": "capacity",
    "clip_coef": "clip_range",
    "end_e": "final_epsilon",
    "ent_coef": "entropy_weight",
    "exploration_final_eps": "final_epsilon",
    "learning_starts": "warmup",
    "lr": "learning_rate",
    "target_network_frequency": "target_period",
    "target_update_interval": "target_period",
    "total_timesteps": "steps",
}


class _Convention(NamedTuple):
    setting: str
    unusual: Callable[[float, Facts], bool]
    practice: str


def _has_adaptive_optimizer(facts: Facts) -> bool:
    return str(facts.get("optimizer")).startswith(("adam", "muon", "radam", "rmsprop"))


_CONVENTIONS = (
    _Convention(
        "warmup",
        lambda value, facts: facts.get("images", False) and value < 1_000,
        "from pixels, learning starts after 1,600 to 80,000 steps (50,000 in Nature's DQN)",
    ),
    _Convention(
        "warmup",
        lambda value, facts: value >= facts.get("steps", float("inf")),
        "the run ends before learning starts",
    ),
    _Convention(
        "capacity",
        lambda value, facts: value < (10_000 if facts.get("images") else 500),
        "replay buffers hold 10,000 steps or more, and from pixels 100,000 to 1,000,000",
    ),
    _Convention(
        "learning_rate",
        lambda value, facts: not 1e-6 <= value <= (0.02 if _has_adaptive_optimizer(facts) else 1),
        "Adam and RMSProp are run at 1e-5 to 5e-3",
    ),
    _Convention(
        "gamma", lambda value, _: value < 0.5, "γ is 0.9 to 0.999, for a horizon of 1 / (1 − γ)"
    ),
    _Convention(
        "target_period",
        lambda value, facts: 3 * value > facts.get("steps", float("inf")),
        "each target sync propagates rewards only a few steps, and this run has under three syncs",
    ),
    _Convention("final_epsilon", lambda value, _: value > 0.5, "exploration ends at 0.01 to 0.1"),
    _Convention("clip_range", lambda value, _: value >= 1, "PPO clips at 0.1 to 0.4"),
    _Convention(
        "entropy_weight", lambda value, _: not 0 <= value <= 0.3, "published values are 0 to 0.1"
    ),
    _Convention("batch_size", lambda value, _: value < 4, "batches have 32 rows or more"),
)
SETTINGS = {rule.setting for rule in _CONVENTIONS} | {"steps", "images", "momentum", "optimizer"}


def check_hyperparameters(facts: Facts) -> Iterator[Finding]:
    """Yield findings for unusual settings, momentum on RMSProp, and tiny advantage batches."""
    unusual = [
        rule
        for rule in _CONVENTIONS
        if isinstance(value := facts.get(rule.setting), int | float) and rule.unusual(value, facts)
    ]
    if unusual:
        named = " and ".join(dict.fromkeys(rule.setting for rule in unusual))
        yield Finding(
            "unusual-settings",
            f"The setting of {named} is far from published practice.",
            "\n".join(f"{n.setting} is {facts[n.setting]:,g}: {n.practice}." for n in unusual),
            "The value may be left over from a quick test, or be in another unit.",
            "Start from the published values, and change one at a time.",
        )
    momentum, rate = facts.get("momentum", 0), facts.get("learning_rate", 0)
    if facts.get("optimizer") == "rmsprop" and momentum >= 0.5 and rate / (1 - momentum) > 2e-3:
        yield Finding(
            "momentum-on-rmsprop",
            f"Momentum makes RMSProp's steps up to {1 / (1 - momentum):.0f} times too large.",
            f"With momentum {momentum:g}, a learning rate of {rate:g} moves a parameter by up to "
            f"{rate / (1 - momentum):.2g} an update.",
            'The "gradient momentum" of Nature\'s DQN is the decay of the centring term.',
            "Use centred RMSProp with no momentum: in PyTorch, alpha=0.95 and centered=True.",
        )
    if 1 < facts.get("advantage_rows", 0) <= 8:
        yield tiny_groups_finding(facts["advantage_rows"])


def tiny_groups_finding(size: int) -> Finding:
    """Return the finding that advantages are normalised over only `size` samples."""
    return Finding(
        "advantages-normalized-in-tiny-groups",
        f"Advantages are normalised over only {size} samples.",
        f"Each group of {size} has mean 0, so about half of its actions are discouraged, however "
        "good they all were.",
        "The normalisation sits inside one worker's short rollout.",
        "Normalise over a few hundred samples, or not at all.",
    )
