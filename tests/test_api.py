"""The public surface, which every later release has to keep.

`python -m tests.test_api` adds what is new to `api.txt`. It removes nothing.
"""

import dataclasses
import inspect
import re
from pathlib import Path

import typer

import purerl
from purerl.cli import app
from purerl.config import list_presets
from purerl.config.schema import Checkpointing, Config, Eval, Stop
from purerl.envs.atari.ale import Snapshot
from purerl.envs.jax.tasks import TASKS
from purerl.health.findings import RANKED
from purerl.loops import Evaluation, LoopState
from purerl.loops.state import Episodes
from purerl.report.playback import Playback
from purerl.settings import Settings, _hints
from purerl.types import Part, Transitions

SNAPSHOT = Path(__file__).with_name("api.txt")
ROOT = Path(__file__).parent.parent
NEVER_BUILT = "Diagnosis", "Env", "Finding", "Priorities", "Replay", "Schedule", "TrainState"
RETURNED = Episodes, Evaluation, LoopState, Part, Playback, Snapshot, Transitions


def documented():
    """The words that the manual's code calls, reads from an object, or names alone."""
    text = "\n".join(
        path.read_text("utf-8") for path in [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    )
    return set(re.findall(r"(?<=[.`])\w+(?=[`(\[.,) \n])", text))


def shown(value):
    if isinstance(value, Settings):
        return str(value.to_config())
    return repr(value) if isinstance(value, bool | int | float | str | tuple | None) else "..."


def parameters(name, function):
    """A line for each, so that a new one leaves the others' lines as they are."""
    given = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    yield f"{name}()"
    for place, each in enumerate(given):
        default = "" if each.default is each.empty else f"={shown(each.default)}"
        position = f" {place}" * (each.kind <= each.POSITIONAL_OR_KEYWORD)
        yield f"{name}({each.name}{default}) {each.kind.description}{position}"


def fields(name, kind):
    for field in dataclasses.fields(kind):
        required = field.default is field.default_factory is dataclasses.MISSING
        choices = re.findall(r"Literal\[(.*?)\]", str(_hints(kind)[field.name]))
        yield f"{name}{field.name}" + f"={shown(field.default)}" * (
            not required and field.name not in ("eval", "stop", "checkpoint")
        )
        yield from (f"{name}{field.name} may be {c}" for c in ", ".join(choices).split(", ") if c)


def members(name, kind, words):
    settings = kind.__dataclass_fields__ if issubclass(kind, Settings) else {}
    attributes = words & inspect.get_annotations(kind).keys() - settings.keys()
    yield from (f"{name}.{member}" for member in attributes if member[0] != "_")
    for member in set(dir(kind)) - settings.keys():
        owner = next(base for base in kind.__mro__ if member in vars(base))
        if member in words and member[0] != "_" and owner.__module__.startswith("purerl"):
            value = getattr(kind, member)
            if not inspect.isroutine(value):
                yield f"{name}.{member}"
            else:
                yield from parameters(f"{name}.{member}", value)


def python(module, words):
    for name in module.__all__:
        value, name = getattr(module, name), f"{module.__name__}.{name}"
        yield name
        if inspect.ismodule(value):
            yield from python(value, words)
        elif inspect.isclass(value):
            if issubclass(value, purerl.Agent):
                yield from fields(f"{name}: ", value)
            elif not (issubclass(value, Exception) or value.__name__ in NEVER_BUILT):
                lines = parameters(name, value)
                yield from (line for line in lines if not re.search(r"\((parent|name)=", line))
            yield from members(name, value, words)
        elif inspect.isfunction(value):
            yield from parameters(name, value)


def commands():
    for name, command in typer.main.get_command(app).commands.items():
        for each in () if command.hidden else command.params:
            default = f" = {each.default}" * (each.default is not None)
            yield f"$ purerl {name} {each.opts[0]}{default}{' (required)' * each.required}"


def surface(words):
    """Of a class's members, only those among `words` count."""
    sections = {"": Config, "eval.": Eval, "stop.": Stop, "checkpoint.": Checkpointing}
    return {
        *python(purerl, words),
        *(line for kind in RETURNED for line in members(kind.__name__, kind, words)),
        *commands(),
        *(line for prefix, kind in sections.items() for line in fields(f"key {prefix}", kind)),
        *(f"preset {name}" for name in list_presets()),
        *(f"env {name}" for name in TASKS),
        *(f"finding {name}" for name in RANKED),
    }


def recorded():
    return set(SNAPSHOT.read_text(encoding="utf-8").splitlines())


def test_nothing_public_is_removed_or_changed():
    assert sorted(recorded() - surface(set(re.findall(r"\w+", " ".join(recorded()))))) == []


def test_everything_public_is_recorded():
    assert sorted(surface(documented()) - recorded()) == [], (
        "If it is meant, run: python -m tests.test_api"
    )


if __name__ == "__main__":
    SNAPSHOT.write_text(
        "\n".join(sorted(recorded() | surface(documented()))) + "\n", encoding="utf-8"
    )
