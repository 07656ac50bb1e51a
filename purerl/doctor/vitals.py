"""Judge a run's settings and vital signs by every rule."""

from collections.abc import Iterable

import numpy as np

from purerl.doctor import causes, practice, symptoms
from purerl.doctor.findings import Diagnosis, Finding
from purerl.doctor.signs import Lacks, Signs

_SPECIFIC = ("approx_kl", "std", "saturation", "replay_diversity", "priority_evenness")


def check(subject: str, signs: Signs, more: Iterable[Finding | None] = ()) -> Diagnosis:
    findings, lacking = [*more, *practice.check(signs.facts)], dict[str, list[str]]()
    for name, rule in (causes.RULES | symptoms.RULES).items():
        try:
            with np.errstate(all="ignore"):
                findings.append(rule(signs))
        except Lacks as lack:
            lacking.setdefault(str(lack), []).append(name)
    if signs.has("obs_diversity"):  # this project's agents log all that applies to them
        lacking = {lack: names for lack, names in lacking.items() if lack[3:] not in _SPECIFIC}
    notes = [f"With {lack}: {', '.join(names)}." for lack, names in lacking.items()]
    return Diagnosis(subject, findings, notes)
