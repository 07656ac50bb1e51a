"""Configs as plain data: YAML files, presets and `key=value` overrides. JAX is not imported."""

import io
import itertools
import json
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, MappingNode, Node, ScalarNode, SequenceNode
from ruamel.yaml.composer import MaxDepthExceededError
from ruamel.yaml.constructor import SafeConstructor
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.representer import SafeRepresenter
from ruamel.yaml.resolver import VersionedResolver
from ruamel.yaml.tag import Tag

from purerl.errors import InputError, Unsaved, printable, suggest

MAX_BYTES = 100_000
MAX_DEPTH = 20
MAX_VALUES = 20_000  # with aliases expanded
_TOO_DEEP = f"it is nested more than {MAX_DEPTH} deep"

# Plain scalars whose type differs from the one that ruamel.yaml gives them.
_SCALAR_TYPES = {
    "bool": re.compile("yes|Yes|YES|no|No|NO|on|On|ON|off|Off|OFF"),  # the string "no" is true
    "float": re.compile(r"[-+]?\.\d+[eE]\d+"),
    "str": re.compile(r"[-+.]_.*"),
}
_BEFORE_VALUE = re.compile(r"^\s*([\w.]+:\s*)?")
_SURROGATE = re.compile("[\ud800-\udfff]")
_PACKAGE = Path(__file__).parent.parent
# A wheel has the presets inside the package, and a checkout beside it.
_PRESETS = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"
_AGENT_NAMES = (
    "A2C A3C BC CrossQ DQN IQL IQN PPO PQN QRDQN Rainbow ReBRAC RecurrentPPO SAC SimbaV2 TD3 TQC"
)


class _Resolver(VersionedResolver):
    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        """Return the tag of a node, by `_SCALAR_TYPES` or else by YAML 1.2's rules."""
        for name, pattern in _SCALAR_TYPES.items():
            if kind is ScalarNode and implicit[0] and pattern.fullmatch(value):
                return Tag(suffix=f"tag:yaml.org,2002:{name}")
        return super().resolve(kind, value, implicit)


class _Constructor(SafeConstructor):
    def construct_document(self, node: Node) -> Any:
        _check_node(node)
        return super().construct_document(node)


class _Representer(SafeRepresenter):
    def represent_list(self, data: Any) -> SequenceNode:
        return self.represent_sequence("tag:yaml.org,2002:seq", data, flow_style=True)

    def represent_str(self, data: Any) -> ScalarNode:
        """Return a string's YAML node, double-quoted if ruamel.yaml would otherwise misread it."""
        style = '"' if data.startswith(("?", ":")) or "\x85" in data else None
        return self.represent_scalar("tag:yaml.org,2002:str", data, style)

    def represent_float(self, data: Any) -> ScalarNode:
        """Write 1e-05 as 1.0e-05, which YAML 1.1 readers such as PyYAML also take as a number."""
        node = super().represent_float(data)
        node.value = node.value if "." in node.value else node.value.replace("e", ".0e")
        return node


_Constructor.add_constructor("tag:yaml.org,2002:timestamp", _Constructor.construct_yaml_str)
_Representer.add_representer(list, _Representer.represent_list)
_Representer.add_representer(str, _Representer.represent_str)
_Representer.add_representer(float, _Representer.represent_float)


def _yaml() -> YAML:
    """Return a new YAML reader and writer. An instance cannot be shared between threads."""
    yaml = YAML(typ="safe", pure=True)
    yaml.Resolver, yaml.Constructor, yaml.Representer = _Resolver, _Constructor, _Representer
    yaml.max_depth, yaml.width, yaml.default_flow_style = MAX_DEPTH, sys.maxsize, False
    yaml.sort_base_mapping_type_on_output = False  # type: ignore[assignment]
    yaml.brace_single_entry_mapping_in_flow_sequence = True
    return yaml


def _check_node(node: Node, parents: tuple[Node, ...] = ()) -> int:
    """Return the number of values in `node` with aliases expanded, or raise if it is invalid.

    A few lines of aliases can expand to billions of values, so counting stops at the limit. Invalid
    means cyclic, too deep or too large, or having a repeated key or bad Unicode.
    """
    if node in parents:
        raise _error("an alias refers to a value that contains it", node)
    if len(parents) >= MAX_DEPTH:
        raise _error(_TOO_DEEP, node)
    if isinstance(node, ScalarNode):
        if _SURROGATE.search(node.value):
            raise _error("a character here is not valid Unicode", node)
        return 1
    count = 1
    for child in itertools.chain(*node.value) if isinstance(node, MappingNode) else node.value:
        count += _check_node(child, (*parents, node))
        if count > MAX_VALUES:
            raise _error(f"it expands to over {MAX_VALUES:,} values", node)
    seen = set()
    for name, key in _dotted_keys(node):  # so that `a.b: 1` repeats `a: {b: 2}`
        if name in seen:
            raise _error(f"the key '{name}' appears twice", key)
        seen.add(name)
    return count


def _dotted_keys(node: Node, prefix: str = "") -> Iterator[tuple[str, Node]]:
    """Yield the dotted name and the node of every key in nested YAML mappings."""
    for key, value in node.value if isinstance(node, MappingNode) else ():
        if isinstance(key, ScalarNode):
            yield f"{prefix}{key.value}", key
            yield from _dotted_keys(value, f"{prefix}{key.value}.")


def _error(problem: str, node: Node) -> MarkedYAMLError:
    return MarkedYAMLError(problem=problem, problem_mark=node.start_mark)


def read(path: Path) -> dict[str, Any]:
    """Return the mapping in a UTF-8 or UTF-16 YAML file of up to 100 kB, or raise `InputError`."""
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
        if len(raw) > MAX_BYTES:
            raise InputError(f"{path} is over {MAX_BYTES // 1000} kB, the limit for a config.")
        text = raw.decode(json.detect_encoding(raw))
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: this is not UTF-8. Save it as UTF-8.") from error
    data = parse_value("\n".join(map(_clean_line, text.splitlines())), str(path))
    if not isinstance(data, dict):
        found = {type(None): "is empty", list: "holds a list"}.get(type(data), "is one value")
        raise InputError(f"{path} {found}, where lines of 'key: value' are expected.")
    return data


def _clean_line(line: str) -> str:
    """Strip trailing whitespace, and replace no-break spaces that come before a line's value.

    YAML that is copied from a web page often has them as its indentation.
    """
    return _BEFORE_VALUE.sub(lambda start: start[0].replace("\xa0", " "), line.rstrip())


def dump(data: Mapping[str, Any]) -> str:
    """Return `data` as YAML text, with keys in their order and each list on one line."""
    _yaml().dump(data, text := io.StringIO())
    return text.getvalue()


def parse_overrides(arguments: Iterable[str]) -> dict[str, Any]:
    """Parse `key=value` arguments, whose values are YAML, as the commands do.

    Examples:
        >>> purerl.config.parse_overrides(["agent.n_step=3", "agent.widths=[64, 64]"])
        {'agent.n_step': 3, 'agent.widths': [64, 64]}
    """
    texts = split_overrides(arguments).items()
    return {key: parse_value(text, f"'{key}={text}'") for key, text in texts}


def split_overrides(arguments: Iterable[str]) -> dict[str, str]:
    """Split `key=value` arguments into each key's unparsed text. Raise for any other form."""
    overrides = {}
    for argument in arguments:
        key, equals, value = argument.partition("=")
        if not (key and equals and value) or _SURROGATE.search(key):
            raise InputError(f"'{argument}' should look like key=value, as in agent.gamma=0.98.")
        overrides[key.strip()] = value
    return overrides


def parse_value(text: str, source: str) -> Any:
    """Parse YAML text, or raise an `InputError` that names `source` and the line."""
    try:
        return _yaml().load(text)
    except MarkedYAMLError as error:
        line = f", line {mark.line + 1}" if (mark := error.problem_mark) else ""
        problem = _TOO_DEEP if isinstance(error, MaxDepthExceededError) else error.problem
        if mark and text.startswith("\t", mark.index):
            problem = "YAML allows no tab here. Use spaces"
        raise InputError(f"{source}{line}: {problem}.") from error
    # ruamel.yaml lets these through, for a tag such as !!int on other text or an unknown version.
    except (YAMLError, ValueError, LookupError, TypeError, AssertionError) as error:
        raise InputError(f"{source} is not valid YAML: {' '.join(str(error).split())}") from error


def list_presets() -> dict[str, Path]:
    """Return the path of each preset that ships with purerl, by the preset's name.

    Examples:
        >>> purerl.config.list_presets()["dqn-cartpole"].name
        'dqn-cartpole.yaml'
    """
    return dict(sorted((path.stem, path) for path in _PRESETS.glob("*.yaml")))


def read_preset(name: str) -> str:
    """Return the YAML text of a preset. Its first line is a comment that describes it.

    Examples:
        >>> "algorithm: dqn" in purerl.config.read_preset("dqn-cartpole")
        True
    """
    if name not in (files := list_presets()):
        raise InputError(f"There is no preset '{name}'.{suggest(name, files)}")
    return files[name].read_text(encoding="utf-8")


def flatten(data: Mapping[str, Any], parents: str = "") -> dict[str, Any]:
    """Return a nested mapping as a flat dict with dotted keys."""
    flat: dict[str, Any] = {}
    for key, value in data.items():
        nested = isinstance(value, Mapping)
        flat |= flatten(value, f"{parents}{key}.") if nested else {f"{parents}{key}": value}
    return flat


def env_name(config: Mapping[str, Any]) -> str:
    """Return a printable name for a config's environment, or for its data if it has none."""
    if config.get("env") is None and config.get("data"):
        return printable(Path(str(config["data"])).name)
    env = Unsaved.read(config.get("env"))
    return printable(env.name.rpartition("<locals>.")[2] if isinstance(env, Unsaved) else env)


def is_offline(agent: Mapping[str, Any]) -> bool:
    """Return whether these stored settings are an offline agent's, without its class."""
    return "updates_per_round" in agent


def title(config: Mapping[str, Any]) -> str:
    """Return a title such as "DQN on CartPole-v1" for a config given as plain data."""
    name, shown = (
        str(config.get("algorithm")),
        {each.lower(): each for each in _AGENT_NAMES.split()},
    )
    if name not in shown:
        from purerl.agents import Agent

        shown = {key: kind.__name__ for key, kind in Agent.kinds().items()}
    return f"{shown.get(name) or printable(name)} on {env_name(config)}"
