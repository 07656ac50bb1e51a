"""Helpers that run the manual's code blocks, with each training run cut to about one round."""

import importlib
import re
import shlex
import subprocess
from pathlib import Path

import typer
from typer.testing import CliRunner

from purerl.cli import app
from purerl.config import yaml_io
from purerl.config.resolve import resolve
from purerl.experiments import grid
from purerl.store.folder import RunFolder

ROOT = Path(__file__).parent.parent
BRIEF = [
    "steps=1",
    "doctor=false",
    "eval.episodes=1",
    "eval.final_episodes=1",
    "eval.max_episode_steps=20",
]
SHORTER = {
    "train": BRIEF,
    "sweep": [*BRIEF, "seed=0"],
    "tune": [*BRIEF, "--trials", "1", "--seeds", "1", "--confirm", "0"],
    "play": ["--max-steps", "5"],
}
# These need a cluster, GPUs, 7 GB or a trained Atari agent. Other tests run the like of each.
ONLY_PARSED = (
    *("--scheduler", "--coordinator", "devices=", "-gpu"),
    *("runs/dopamine", "runs/breakout", "/policies/"),
)
OTHER_PROGRAMS = "tensorboard --logdir", "python -m venv"


def page(name):
    return (ROOT / name).read_text(encoding="utf-8")


def blocks(name):
    """Yield the heading, language and text of each code block on a page."""
    heading = ""
    for title, language, text in re.findall(r"(?ms)^#+ ([^\n]*)|^```(\w*)\n(.*?)^```", page(name)):
        heading = title or heading
        if language:
            yield heading, language, text


def type_in(line):
    """Run one shell line of the manual, or only check its arguments if it cannot run here."""
    words = shlex.split(line, comments=True)
    while words[0] == "srun" or "=" in words[0]:
        words.pop(0)
    program, *arguments = words
    if program == "purerl" and any(mark in line for mark in ONLY_PARSED):
        parse(*arguments)
    elif program == "purerl":
        run(*arguments)
    elif program == "dask":
        command = importlib.import_module(f"distributed.cli.dask_{arguments[0]}").main
        command.make_context("dask", arguments[1:])
    elif program == "make":
        subprocess.run(["make", "-n", *arguments], cwd=ROOT, check=True, capture_output=True)
    elif script := re.search(r"python (?:-m )?(benchmarks\S+?)(?:\.py)?(?: |$)", line):
        path = script[1].replace(".", "/")
        source = page(f"{path}/__main__.py" if (ROOT / path).is_dir() else f"{path}.py")
        assert all(f'"{word}"' in source for word in arguments if word.startswith("--")), line
    else:
        assert line.startswith(OTHER_PROGRAMS), line


def parse(name, *arguments):
    """Check that a `purerl` command's options and config are valid, without running it."""
    given = typer.main.get_command(app).commands[name].make_context(name, list(arguments)).params
    overrides = given.get("overrides") or []
    if name == "sweep":
        resolve(given["config"], next(iter(grid.points(grid.parse(overrides)).values())))
    elif name == "train":
        resolve(given["config"], yaml_io.parse_overrides(overrides))


def run(name, *arguments):
    """Run a shortened `purerl` command, and check its exit status and the files that it wrote."""
    shorter = SHORTER.get(name, [])
    arguments = [word for word in arguments if not word.startswith("minutes=")]
    if (keys := {word.partition("=")[0] for word in arguments}) & {"data"} and "env" not in keys:
        shorter = shorter[:1]  # there is no evaluation to shorten
    if name == "train" and "doorkey.yaml" in arguments:
        shorter = shorter[:-1]  # its levels set the limit on an episode
    if name == "resume" and arguments[1:]:
        shorter = [f"steps={RunFolder(arguments[0]).read_summary()['steps'] + 1}"]
    arguments = [word for word in arguments if name != "sweep" or not word.startswith("seed=")]
    result = CliRunner().invoke(app, [name, *arguments, *shorter], catch_exceptions=False)
    assert result.exit_code in ((0, 1) if name == "doctor" else (0,)), result.output
    for written in re.findall(r"(?m)^Wrote (\S+)", result.output):
        assert Path(written).stat().st_size
