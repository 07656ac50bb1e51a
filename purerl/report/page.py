"""Writes the HTML report, a single page that needs no other file and runs no script."""

import base64
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import jinja2

from purerl.config.yaml_io import title
from purerl.errors import return_text
from purerl.health.runs import diagnose_folder
from purerl.report.playback import Playback
from purerl.report.plots import learning_curves, metric_curves
from purerl.store.files import output
from purerl.store.folder import RunFolder
from purerl.system.text import read_text


class ReportedRun(NamedTuple):
    """A run in the report, with an episode of its agent or the reason why there is none."""

    folder: RunFolder
    episode: Playback | str


def write(path: str | os.PathLike[str], runs: Sequence[ReportedRun]) -> None:
    """Write the HTML report for `runs` to `path`."""
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("purerl.report", "."),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= {"number": _format_number, "return_text": return_text}
    folders = [run.folder for run in runs]
    page = templates.get_template("page.html").render(
        runs=[_template_fields(*run) for run in runs],
        curves=_data_url("image/png", learning_curves(folders).png()),
        metrics=_data_url("image/png", metric_curves(folders).png()),
    )
    with output(path) as draft:
        draft.write_text(page, encoding="utf-8")


def _template_fields(folder: RunFolder, episode: Playback | str) -> dict[str, Any]:
    fields = {
        "name": str(folder.path),
        "title": title(folder.read_config()),
        "summary": folder.read_summary(),
        "findings": diagnose_folder(folder).findings,
        "config": read_text(folder.config),
    }
    if isinstance(episode, str):
        return fields | {"no_episode": episode}
    return fields | {
        "episode": episode,
        "video": episode.mp4 and _data_url("video/mp4", episode.mp4),
        "value_plot": episode.values is not None
        and _data_url("image/png", episode.plot_values().png()),
        "observation_plot": _data_url("image/png", episode.plot_observations().png()),
    }


def _data_url(mime_type: str, data: bytes) -> str:
    return f"data:{mime_type};base64,{base64.b64encode(data).decode()}"


def _format_number(value: Any) -> str:
    return f"{value:,.0f}" if isinstance(value, int | float) else "–"
