"""The doctor beside a run under way."""

from collections.abc import Mapping
from typing import Any

from purerl.doctor import runs
from purerl.doctor.findings import Finding
from purerl.store.folder import RunFolder
from purerl.training.live import LiveRun
from purerl.training.process import Pacer


class Attending:
    """Gives each finding once in a run's life, however often the run is resumed."""

    def __init__(self, live: LiveRun, folder: RunFolder) -> None:
        self._told, self._rows = live.ledger.findings, folder.read_metrics()
        self._facts = runs.facts_of(live.config.to_config(), live.trainer.env.spec.has_images)
        self._pacer = Pacer(1, 0.002)

    def add(self, row: Mapping[str, float]) -> list[Finding]:
        self._rows.append(dict(row))
        return self.look() if self._pacer.due else []

    def look(
        self, finished: bool = False, result: Mapping[str, Any] | None = None
    ) -> list[Finding]:
        with self._pacer.timing():
            facts = self._facts | runs.facts_of_result(result or {}) | {"finished": finished}
            diagnosis = runs.diagnose("", self._rows, facts)
        new = [finding for finding in diagnosis.findings if finding.id not in self._told]
        self._told += [finding.id for finding in new]
        return new
