"""The host's launches and waits, from the list of thunks that XLA dumps for a GPU's program.

A command buffer is one CUDA graph, whatever it holds. Outside one, each turn of a loop launches its
body anew, and the host waits for the device to learn which branch to take, or whether a loop of
unknown length goes on.
"""

import collections
import re
from typing import NamedTuple

Counts = collections.Counter[str]


class Thunk(NamedTuple):
    """`parts` has the thunks of a loop's `condition` and `body`, or of each branch."""

    number: int
    kind: str
    parts: dict[str, list["Thunk"]]


def parse(listing: str) -> list[Thunk]:
    """XLA's listing as a tree, by its indentation. A label names the lines that follow it."""
    top: dict[str, list[Thunk]] = {}
    stack, label = [(-1, top)], ""
    for line in listing.splitlines():
        if found := re.fullmatch(r"\s*(\w+):\s*", line):
            label = found[1]
        elif found := re.match(r"( *)(\d+): k(\w+)", line):
            depth, thunk = len(found[1]), Thunk(int(found[2]), found[3], {})
            while stack[-1][0] >= depth:
                stack.pop()
            parts = stack[-1][1]
            parts.setdefault(label or next(reversed(parts), ""), []).append(thunk)
            stack.append((depth, thunk.parts))
            label = ""
    return top[""]


def known_turns(metadata: str, program: str) -> dict[int, int]:
    """The length of each loop whose length the compiler knows, by the number of its thunk."""
    turns = dict(re.findall(r'%(\S+) = .* while\(.*"known_trip_count":\{"n":"(\d+)"', program))
    names = re.findall(r'profile_annotation: "(.*)"\s+thunk_id: (\d+)', metadata)
    return {int(number): int(turns[name]) for name, number in names if name in turns}


def count(thunks: list[Thunk], turns: dict[int, int]) -> Counts:
    """`launches` and `waits`. A loop of unknown length counts as one turn."""
    total = Counts()
    for thunk in thunks:
        parts = {name: count(part, turns) for name, part in thunk.parts.items()}
        if thunk.kind == "While" and thunk.number in turns:
            total += times(turns[thunk.number], parts["body"])
        elif thunk.kind == "While":
            total += parts["body"] + times(2, parts["condition"] + Counts(waits=1))
        elif thunk.kind == "Conditional":
            total += max(parts.values(), key=Counts.total) + Counts(waits=1)
        elif thunk.kind == "CommandBuffer" or not parts:
            total["launches"] += 1
        else:
            total += sum(parts.values(), Counts())
    return total


def times(factor: int, counts: Counts) -> Counts:
    return Counts({name: factor * value for name, value in counts.items()})
