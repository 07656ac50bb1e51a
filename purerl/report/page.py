"""The HTML report: one page that needs no other file and runs no script."""

import base64
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import jinja2

from purerl.config.plain import title
from purerl.doctor.run import own_runs
from purerl.report.curves import learning_curves, metric_curves
from purerl.report.playback import Playback
from purerl.store.files import output
from purerl.store.folder import RunFolder
from purerl.store.lines import read_text


class Subject(NamedTuple):
    """A run, with an episode of its agent or the reason why there is none."""

    folder: RunFolder
    episode: Playback | str


def write(path: str | os.PathLike[str], subjects: Sequence[Subject]) -> None:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("purerl.report", "."),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters["number"] = _number
    folders = [subject.folder for subject in subjects]
    page = templates.get_template("page.html").render(
        runs=[_describe(*subject) for subject in subjects],
        curves=_embed("image/png", learning_curves(folders).png()),
        metrics=_embed("image/png", metric_curves(folders).png()),
    )
    with output(path) as draft:
        draft.write_text(page, encoding="utf-8")


def _describe(folder: RunFolder, episode: Playback | str) -> dict[str, Any]:
    facts = {
        "name": str(folder.path),
        "title": title(folder.read_config()),
        "summary": folder.read_summary(),
        "findings": own_runs.check(folder).findings,
        "config": read_text(folder.config),
    }
    if isinstance(episode, str):
        return facts | {"lack": episode}
    return facts | {
        "episode": episode,
        "video": episode.mp4 and _embed("video/mp4", episode.mp4),
        "trace": _embed("image/png", episode.plot_values().png()),
        "sight": _embed("image/png", episode.plot_observations().png()),
    }


def _embed(mime_type: str, data: bytes) -> str:
    return f"data:{mime_type};base64,{base64.b64encode(data).decode()}"


def _number(value: Any, digits: int = 0) -> str:
    return f"{value:,.{digits}f}" if isinstance(value, int | float) else "–"
