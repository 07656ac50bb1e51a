"""Configs, overrides and logs as people and accidents leave them."""

import contextlib
import dataclasses
import json
import warnings
from pathlib import Path

import pytest
import yaml
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import purerl
from purerl import InputError
from purerl.agents.base import algorithms
from purerl.config import yaml_io
from purerl.config.resolve import resolve
from purerl.config.schema import Config
from purerl.config.yaml_io import flatten
from purerl.experiments import comparison, grid
from purerl.experiments.tune import SearchSpace
from purerl.store.folder import History, RunFolder

CLEAN = """algorithm: dqn
env: purerl/CartPole-v1
steps: 1000000
seed: 10
agent:
  learning_rate: 0.0001
"""
BOMB = "a0: &a0 [1, 1, 1, 1, 1, 1, 1, 1, 1]\n" + "".join(
    f"a{n + 1}: &a{n + 1} [{', '.join([f'*a{n}'] * 9)}]\n" for n in range(15)
)


def config_of(content, name="my.yaml"):
    (path := Path(name)).parent.mkdir(exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return resolve(name, {})


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "  \t\n"),
        CLEAN.replace("0.0001", "1e-4"),
        CLEAN.replace("1000000", "1e6"),
        CLEAN.replace("1000000", "1_000_000"),
        CLEAN.replace("seed: 10", "seed: 010"),
        CLEAN.replace("agent:\n  ", "agent."),
        CLEAN.replace(" ", "\xa0"),
    ],
    ids=range(10),
)
def test_a_config_as_people_save_it_is_the_clean_one(content):
    assert config_of(content, "mes expériences/a b.yaml") == config_of(CLEAN)


@pytest.mark.parametrize(
    ("text", "value"),
    [
        *(("1e6", 1e6), (".5e3", 500.0), ("1_000", 1000), ("007", 7), ("010", 10)),
        *(("no", False), ("On", True), ("n", "n"), ("'no'", "no"), ("'1e6'", "1e6")),
        *(("1:30", "1:30"), ("2024-01-02", "2024-01-02"), ("[a:B-v0, 1e-4]", ["a:B-v0", 1e-4])),
        *(("['?a', ':b']", ["?a", ":b"]), ("-_", "-_")),
    ],
)
def test_an_override_has_its_usual_meaning_and_reads_back(text, value):
    parsed = yaml_io.parse_overrides([f"key={text}"])
    assert repr(parsed["key"]) == repr(value)
    assert yaml_io.parse_value(yaml_io.dump(parsed), "the dump") == parsed


def test_a_stored_config_has_the_same_numbers_and_words_for_pyyaml():
    data = {"rate": 1e-5, "steps": 1e22, "limit": float("inf"), "mode": "off", "widths": [8, 8]}
    assert yaml.safe_load(yaml_io.dump(data)) == data


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("# nothing\n", " is empty"),
        ("- 1", " holds a list"),
        (CLEAN + "seed: 2", ", line 7: the key 'seed' appears twice"),
        (CLEAN + "agent.learning_rate: 1", ", line 7: the key 'agent.learning_rate' appears twice"),
        (CLEAN + "  gama: 1", ": agent.gama: unknown key. Did you mean 'gamma'"),
        (CLEAN + "\tgamma: 1", ", line 7: YAML allows no tab"),
        (CLEAN.replace("1000000", "1:30"), ": steps: should be a valid integer"),
        ((CLEAN + "# é").encode("latin-1"), ", line 7: this is not UTF-8"),
        ("env: !!python/object/apply:os.getcwd []", ", line 1"),
        ("#" * 200_000, " is over 100 kB"),
        ("a: " + "[" * 50_000, ", line 1: it is nested more than 20 deep"),
        (BOMB, ", line 5: it expands to over 20,000 values"),
        (r'seed: "\ud800"', ", line 1: a character here is not valid Unicode"),
        ("a: &a [*a]", ", line 1: an alias refers to a value that contains it"),
    ],
    ids=range(14),
)
def test_a_bad_config_is_named_with_its_place_and_cause(content, message):
    with pytest.raises(InputError, match=f"^my.yaml{message}"):
        config_of(content)


def test_too_large_a_log_or_network_is_refused():
    with Path("log.csv").open("wb") as file:
        file.truncate(600_000_000)
    with pytest.raises(InputError, match="over 500 MB"):
        purerl.check.run("log.csv")
    with pytest.raises(InputError, match=r"train state needs .* Lower agent\.widths"):
        purerl.train("ppo", env="purerl/CartPole-v1", agent={"widths": [10**6, 10**6]})


SECTIONS = flatten(resolve("dqn", {"env": "purerl/CartPole-v1"}).to_config())
KEYS = st.sampled_from(
    sorted(
        {
            *SECTIONS,
            *(field.name for field in dataclasses.fields(Config)),
            "search",
            "env_options.x",
        }
        | {f"agent.{f.name}" for kind in algorithms().values() for f in dataclasses.fields(kind)}
    )
) | st.text("agent.eps ", max_size=8)
NAMES = "type python points over start unit run low high linear piecewise function adam ppo sac"
ODD = "rainbow purerl/Swingup-v0 purerl/Recall-v0 delay a:b ~ . ~nobody"
WORDS = st.sampled_from([*NAMES.split(), *ODD.split()]) | st.text(max_size=5)
SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.just(10**400) | WORDS
VALUES = st.recursive(
    SCALARS,
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(WORDS | st.integers(), inner, max_size=3)
    ),
    max_leaves=6,
)
PIECES = [
    *"{}[]:,-#&*!|>'\"%?<= \n\t\\01e._a",
    "!!int ",
    "!!bool ",
    "!!set ",
    "!!binary ",
    "<<: ",
    "..",
]
TEXTS = st.lists(st.sampled_from(PIECES), max_size=12).map("".join) | VALUES.map(json.dumps)
fuzzed = settings(max_examples=300, suppress_health_check=list(HealthCheck))


@contextlib.contextmanager
def a_result_or_a_message():
    with warnings.catch_warnings(), contextlib.suppress(InputError):
        warnings.simplefilter("ignore")
        yield


@pytest.mark.long
@fuzzed
@given(st.sampled_from(sorted(algorithms())), st.dictionaries(KEYS, TEXTS, min_size=1, max_size=2))
def test_any_override_gives_a_config_that_reads_back_or_a_message(algorithm, overrides):
    arguments, config = [f"{key}={text}" for key, text in overrides.items()], None
    with a_result_or_a_message():
        grid.points(grid.parse(arguments))
    with a_result_or_a_message():
        SearchSpace(yaml_io.parse_overrides(arguments)).boundary_values()
    with a_result_or_a_message():
        parsed = yaml_io.parse_overrides(["env=purerl/CartPole-v1", *arguments])
        config = resolve(algorithm, parsed)
    if config:
        assert config_of(yaml_io.dump(config.to_config())) == config


@fuzzed
@given(st.dictionaries(KEYS | SCALARS, VALUES, max_size=2).map(yaml.dump) | TEXTS | st.binary())
def test_any_file_gives_a_config_or_a_message(tail):
    with a_result_or_a_message():
        config_of(tail if isinstance(tail, bytes) else CLEAN + tail)


LOGGED = "steps step l r loss return_mean eval_return_mean entropy approx_kl updates value_mean"
TAGS = st.sampled_from([*LOGGED.split(), "learning_rate", "grad_norm", "episodic_return"])
ROWS = st.lists(st.dictionaries(TAGS, st.integers(0, 9) | st.floats() | VALUES), max_size=6)


@pytest.mark.long
@fuzzed
@given(ROWS, st.booleans(), st.sampled_from([b"", b"[" * 9999]) | st.binary(max_size=9))
def test_any_log_gives_a_diagnosis_or_a_message(rows, with_steps, tail):
    rows = [row | {"steps": n} for n, row in enumerate(rows, 1)] if with_steps else rows
    names = list(dict.fromkeys(name for row in rows for name in row))
    table = [names, *([json.dumps(row.get(name)) for name in names] for row in rows)]
    folder = RunFolder("run")
    folder.root.mkdir(exist_ok=True)
    folder.marker.write_text('{"format": 1}')
    folder.config.write_text(CLEAN)
    folder.summary.write_text('{"format": 1, "return_mean": 1}')
    folder.metrics.write_bytes(
        "".join(json.dumps(row) + "\n" for row in rows).encode() + tail + b"\n"
    )
    folder.episodes.write_bytes("".join(",".join(row) + "\n" for row in table).encode() + tail)
    for read in (
        lambda: purerl.check.run(folder.metrics, raises=False),
        lambda: purerl.check.run(folder.episodes, raises=False),
        lambda: purerl.check.run(folder.root, raises=False),
        lambda: History.of_rows(folder.read_metrics())._repr_html_(),
        lambda: comparison.compare_folders([folder.root], "curve"),
        folder.read_episodes,
    ):
        with a_result_or_a_message():
            read()
