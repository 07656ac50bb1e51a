"""Loads the catalogue of faults in `faults.yaml`, and turns the watchers' votes into findings."""

import functools
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ruamel.yaml import YAML

from purerl.health import hyperparameters
from purerl.health.findings import Finding


class Fault(NamedTuple):
    """A known fault. It is found once `min_votes` votes, and `min_share` of all, are for it.

    Attributes:
        topic: The property that counts as verified if no fault of this topic is found.
        hides: The names or topics of the faults that this one causes, which are then not reported.
    """

    id: str
    topic: str
    message: str
    cause: str
    fix: str
    min_votes: int = 3
    min_share: float = 0.7
    hides: str = ""
    mild: bool = False  # if so, keep watching for a more serious fault


@functools.cache
def _catalogue() -> dict[str, Any]:
    return YAML(typ="safe").load(Path(__file__).with_name("faults.yaml"))


def load_faults() -> dict[str, Fault]:
    """Return the known faults by name, with causes before their effects."""
    return {name: Fault(**fields) for name, fields in _catalogue()["faults"].items()}


class Reports:
    """The votes, counts and settings that all of a script's processes have reported, merged."""

    def __init__(self, reports: Iterable[Mapping[str, Any]]) -> None:
        self.votes: dict[str, list[Any]] = {}
        self.counts: dict[str, int] = {}
        self.settings: dict[str, Any] = {}
        self.kinds: set[str] = set()
        self.failures: list[str] = []
        self._findings: list[Mapping[str, Any]] = []
        for report in reports:
            for name, (found, votes, *first) in report["votes"].items():
                tally = self.votes.setdefault(name, [0, 0, None, ""])
                tally[:] = tally[0] + found, tally[1] + votes, *(tally[2:] if tally[3] else first)
            for name, count in report["counts"].items():
                self.counts[name] = self.counts.get(name, 0) + count
            self.settings |= report["settings"]
            self.kinds.update(report["kinds"])
            self.failures += report["failures"]
            self._findings += report["findings"]

    def found(self) -> list[str]:
        """Return the names of the faults with enough votes, except those that another hides."""
        names, hidden = [], set[str]()
        for name, fault in load_faults().items():
            found, votes, *_ = self.votes.get(name, (0, 0))
            if found >= fault.min_votes and found >= fault.min_share * votes:
                names += [] if {name, fault.topic} & hidden else [name]
                hidden.update(fault.hides.split())
        return names

    def is_settled(self) -> bool:
        """Return whether there is a direct finding or a non-mild fault, so watching can end."""
        return bool(self._findings) or any(not load_faults()[name].mild for name in self.found())

    def needs_more_time(self) -> bool:
        """Return whether a PyTorch script has under 15 losses examined, or an unjudged target."""
        unsynced = "target" in self.kinds and "target-never-synced" not in self.votes
        return bool(self.kinds & {"torch"}) and (unsynced or self.counts.get("examined", 0) < 15)

    def conclude(self, finished: bool) -> None:
        """Vote for `never-updates` if a network with an optimiser has acted, but never learnt.

        That takes over 500 steps if `finished`, and otherwise 200,000 and three times the warm-up.
        """
        steps, idle = self.counts.get("steps", 0), not self.counts.get("backwards")
        late = steps > max(200_000, 3 * self.settings.get("warmup", (0,))[0])
        if (
            {"acts", "optimizer"} <= self.kinds
            and idle
            and not self.counts.get("updates")
            and steps > 500
            and (finished or late)
        ):
            place = self.settings.get("warmup", self.settings.get("optimizer_made", (0, None)))[1]
            self.votes["never-updates"] = [1, 1, place, f"That holds for all {steps:,} steps."]

    def findings(self) -> list[Finding]:
        serious, mild = list[Finding](), list[Finding]()
        for name in self.found():
            fault, (_, _, place, evidence) = load_faults()[name], self.votes[name]
            finding = Finding(
                fault.id, fault.message, evidence, fault.cause, fault.fix, *place or ()
            )
            (mild if fault.mild else serious).append(finding)
        return [
            *(Finding(**each) for each in self._findings),
            *serious,
            *self._hyperparameter_findings(),
            *mild,
        ]

    def topics(self) -> tuple[list[str], list[str]]:
        """Return two lists of topics: those that passed, and relevant ones never checked."""
        judged = {load_faults()[name].topic for name in self.votes}
        failed = {
            load_faults()[name].topic
            for name, votes in self.votes.items()
            if votes[0] > votes[1] / 2
        }
        verified, unchecked = [], []
        for key, topic in _catalogue()["topics"].items():
            if key in judged - failed:
                verified.append(topic["says"])
            elif key not in judged and self.kinds & set(topic.get("of", "").split()):
                unchecked.append(topic["says"])
        return verified, unchecked

    def _hyperparameter_findings(self) -> list[Finding]:
        settings = dict(self.settings)
        if "measured_gamma" in settings:  # the script's variable may not be the one that is used
            measured, place = settings["measured_gamma"]
            named, named_place = settings.get("gamma", (None, None))
            same = named is not None and abs(named - measured) < 0.01
            settings["gamma"] = round(measured, 4), named_place if same else place
        if "q" in self.kinds and "images" in self.kinds and "first_update" in settings:
            settings["warmup"] = settings["first_update"][0], settings.get("warmup", (0, None))[1]
        else:
            settings.pop("warmup", None)
        if not self.kinds & {"q", "actor"}:
            settings.pop("capacity", None)
        facts = {name: value for name, (value, _) in settings.items()}
        found = list(
            hyperparameters.check_hyperparameters(facts | {"images": "images" in self.kinds})
        )
        for index, finding in enumerate(found):
            named = (n for n in (*settings, "momentum") if n in finding.message.lower())
            place = settings.get(next(named, ""), (0, None))[1]
            found[index] = finding.at(*place) if place else finding
        return found
