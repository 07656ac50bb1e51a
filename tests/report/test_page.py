import base64
import shutil
from html.parser import HTMLParser
from pathlib import Path

import pytest

from tests.counters import Counter
from tests.helpers import frames, invoke, small


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(Path(path).read_text())

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.text += data

    def sources(self, name):
        return [attrs["src"] for tag, attrs in self.tags if tag == name]


def test_the_page_is_self_contained_and_users_text_stays_text(run):
    folder = shutil.copytree(run.path, Path(run.path.name))
    note = "# </pre><img src=x onerror=alert(1)>"
    with (folder / "config.yaml").open("a") as config:
        config.write(note)
    invoke("report", folder)
    page = Page(folder / "report.html")
    assert all(text in page.text for text in (folder.name, note, "DQN on CartPole-v1"))
    assert f"{run.summary['return_mean']:.1f}" in page.text
    assert not {"script", "link"} & {tag for tag, _ in page.tags}
    assert [source[:21] for source in page.sources("img")] == ["data:image/png;base64"] * 4
    Path("clip.mp4").write_bytes(base64.b64decode(page.sources("video")[0].partition(",")[2]))
    assert len(frames("clip.mp4")) > 5


@pytest.mark.long
def test_runs_that_cannot_be_played_or_drawn_are_still_reported(run):
    own, plain = small(Counter, steps=64), small("purerl/ProbeValue-v0", steps=64)
    invoke("report", run.path, own.path, plain.path)
    page = Page("report.html")
    assert (len(page.sources("video")), len(page.sources("img"))) == (1, 6)
    assert "was the Python object Counter" in page.text
    assert "cannot be drawn" in page.text
