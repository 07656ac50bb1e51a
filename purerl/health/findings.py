"""The results of a check: `Finding`, `Diagnosis` and `CheckFailed`."""

import dataclasses
import textwrap
from collections.abc import Iterable
from typing import Any

import numpy as np

from purerl.errors import printable

# Every id, causes before symptoms. Each has a section in docs/findings.md, and none is renamed.
RANKED = (
    # Formulas
    "wrong-advantages",
    "wrong-returns",
    "wrong-targets",
    "wrong-ppo-loss",
    "wrong-log-prob",
    "wrong-td-loss",
    "wrong-sampling",
    "wrong-gradient",
    "gradient-into-targets",
    # The environment, and the data that a loop takes from it
    "broken-environment",
    "observation-reused",
    "observations-blank",
    "observations-frozen",
    "observations-truncated",
    "frames-do-not-shift",
    "observation-outside-space",
    "actions-have-no-effect",
    "rewards-lost",
    "next-observation-same",
    "stale-observation",
    "time-limit-as-termination",
    "wild-scale",
    "seed-ignored",
    "starts-alike",
    # A dataset
    "data-not-finite",
    "actions-outside-bounds",
    "data-out-of-order",
    "data-ends-missing",
    "data-ends-unclear",
    # Only in a script
    "episode-not-reset",
    "inputs-differ",
    "shapes-broadcast",
    "no-gradient",
    "wrong-network",
    "wrong-action",
    "wrong-rewards",
    "wrong-sign",
    "stale-rollout",
    "no-exploration",
    "fault-in-code",
    "settings-hurt",
    "task-not-learnt",
    # Probe tasks
    "cannot-learn-value",
    "ignores-observation",
    "wrong-discounting",
    "cannot-choose-action",
    "no-bootstrap-at-time-limit",
    # The learner
    "gradients-not-cleared",
    "parameters-frozen",
    "ratio-always-one",
    "softmax-twice",
    "log-prob-of-clipped-action",
    "advantages-misaligned",
    "advantages-normalized-in-tiny-groups",
    "target-syncs-missed",
    "momentum-on-rmsprop",
    "unusual-settings",
    "not-finite",
    "std-stuck",
    "steps-too-large",
    "steps-vanished",
    "priorities-concentrated",
    "no-reward-signal",
    # Symptoms
    "support-too-narrow",
    "values-out-of-bounds",
    "loss-exploding",
    "std-exploding",
    "units-dead",
    "values-collapsed",
    "actions-saturated",
    "policy-collapsed",
    "evaluation-disagrees",
    "not-improving",
)
_WIDTH = 100


@dataclasses.dataclass(frozen=True)
class Finding:
    """One problem that a check found, with its evidence, likely cause and fix.

    Attributes:
        id: A stable name, which is also the heading of its section in `docs/findings.md`.
        message: What is wrong, in one sentence.
        evidence: The numbers that show the problem.
        cause: The most likely cause.
        fix: What to change.
        file: The file of a watched script in which the problem shows; for a notebook, with the
            cell.
        line: The line in that file or cell, counted from 1.

    Examples:
        >>> def targets(rewards, next_q, terminated):  # bootstraps even after a termination
        ...     return rewards + 0.99 * next_q.max(-1)
        >>> finding = purerl.check.td_targets(targets, gamma=0.99, raises=False).findings[0]
        >>> isinstance(finding, purerl.check.Finding), finding.id
        (True, 'wrong-targets')
    """

    id: str
    message: str
    evidence: str
    cause: str
    fix: str
    file: str | None = None
    line: int | None = None

    def at(self, file: str, line: int) -> "Finding":
        """Return a copy of this finding that points to the given file and line."""
        return dataclasses.replace(self, file=file, line=line)

    def __str__(self) -> str:
        lines = [textwrap.fill(f"{self.message} [{self.id}]", _WIDTH, break_on_hyphens=False)]
        lines += [f"  Where:    {self.file}:{self.line}"] if self.file else []
        for label, text in (("Evidence", self.evidence), ("Cause", self.cause), ("Fix", self.fix)):
            indent = f"  {label + ':':<10}"
            for line in text.splitlines():
                hanging = " " * len(indent)
                lines.append(
                    textwrap.fill(line, _WIDTH, initial_indent=indent, subsequent_indent=hanging)
                )
                indent = hanging
        return "\n".join(lines)


class Diagnosis:
    """The result of a check, which is true when it is conclusive and has no findings.

    Attributes:
        subject: What was checked.
        findings: The problems found, with causes before symptoms.
        skipped: A sentence on each check that could not run, and on what it needed.
        verified: For a script, the properties that were checked and hold.
        suspicions: For a script, what is unusual or imperfect, and was not shown to hurt.
        inconclusive: For a script without findings whose main checks could not run, what to try.

    Examples:
        >>> def targets(rewards, next_q, terminated):  # bootstraps even after a termination
        ...     return rewards + 0.99 * next_q.max(-1)
        >>> diagnosis = purerl.check.td_targets(targets, gamma=0.99, raises=False)
        >>> isinstance(diagnosis, purerl.check.Diagnosis), bool(diagnosis), len(diagnosis.findings)
        (True, False, 1)
    """

    def __init__(
        self,
        subject: str,
        findings: Iterable[Finding | None] = (),
        skipped: Iterable[str] = (),
        *,
        verified: Iterable[str] = (),
        suspicions: Iterable[Finding] = (),
        inconclusive: str | None = None,
        in_order: bool = False,
    ) -> None:
        """Drop Nones. Unless `in_order`, also rank the findings and keep the first of each id."""
        findings = list(findings)
        by_id: dict[str, Finding] = {}
        for finding in filter(None, findings):
            by_id.setdefault(finding.id, finding)
        self.subject, self.skipped = subject, list(skipped)
        ranked = [by_id[name] for name in sorted(by_id, key=RANKED.index)]
        self.findings = list(filter(None, findings)) if in_order else ranked
        self.verified, self.suspicions = list(verified), list(suspicions)
        self.inconclusive = inconclusive

    def to_json(self) -> dict[str, Any]:
        """Return a dict of `subject`, `findings` and `skipped`, and of the rest unless empty."""

        def plain(findings: list[Finding]) -> list[dict[str, Any]]:
            fields = (dataclasses.asdict(finding).items() for finding in findings)
            return [{name: value for name, value in each if value is not None} for each in fields]

        data = {"subject": self.subject, "findings": plain(self.findings), "skipped": self.skipped}
        more = {"verified": self.verified, "suspicions": plain(self.suspicions)}
        return data | {k: v for k, v in (more | {"inconclusive": self.inconclusive}).items() if v}

    def __bool__(self) -> bool:
        return not (self.findings or self.inconclusive)

    def __repr__(self) -> str:
        count = len(self.findings)
        verdict = f"{count or 'no'} finding{'s' * (count != 1)}"
        verdict = f"inconclusive. {self.inconclusive}" if self.inconclusive else verdict
        parts = [textwrap.fill(f"{self.subject}: {verdict}", _WIDTH, break_long_words=False)]
        parts += map(str, self.findings)
        parts += (f"Suspicion, not shown to hurt:\n{each}" for each in self.suspicions)
        for heading, notes in (("Verified:", self.verified), ("Not checked:", self.skipped)):
            items = [textwrap.fill(f"  - {n}", _WIDTH, subsequent_indent="    ") for n in notes]
            parts += ["\n".join([heading, *items])] if items else []
        return printable("\n\n".join(parts))


class CheckFailed(AssertionError):
    """Raised when a check has findings, or is inconclusive. Its `diagnosis` attribute holds them.

    Examples:
        >>> try:
        ...     purerl.check.td_targets(lambda rewards, next_q, terminated: rewards, gamma=0.99)
        ... except purerl.check.CheckFailed as failure:
        ...     print(len(failure.diagnosis.findings))
        1
    """

    def __init__(self, diagnosis: Diagnosis) -> None:
        super().__init__(diagnosis)
        self.diagnosis = diagnosis


def format_numbers(value: Any) -> str:
    """Format a number or an array as text, with five significant digits."""
    array = np.asarray(value)
    if array.ndim:
        return f"[{', '.join(map(format_numbers, array))}]"
    return f"{float(array) + 0:.5g}"
