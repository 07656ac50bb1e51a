"""Hooks into PyTorch, and the examination of an update as its `backward` begins."""

import functools
import threading
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from purerl.doctor.script.inside import (
    acting,
    actor,
    graph,
    parameters,
    policy,
    rows,
    spy,
    structure,
    values,
)
from purerl.doctor.script.inside.evidence import evidence
from purerl.doctor.script.inside.graph import ancestors, thread

_FIRST_SECONDS = 1.5  # of examining, before it has to take turns with the script
_SHARE = 0.45
_AFTER_A_ROLLOUT = 48  # updates, so that a whole epoch is seen

_clock: dict[str, Any] = {"began": None, "spent": 0.0, "steps": 0, "owed": 0}


def watch() -> None:
    evidence.kinds.add("torch")
    spy.hooks |= {
        "untraced": torch._C.DisableTorchFunction,
        "act": acting.before_step,
        "reset": acting.after_reset,
    }
    graph.Tracer(_backward).__enter__()
    start = threading.Thread._bootstrap_inner  # type: ignore[attr-defined]

    def traced(self: threading.Thread) -> None:  # a mode is one thread's own
        with graph.Tracer(_backward):
            start(self)

    threading.Thread._bootstrap_inner = traced  # type: ignore[attr-defined]
    register_optimizer_step_pre_hook(functools.partial(_around_step, parameters.before_step, True))
    register_optimizer_step_post_hook(functools.partial(_around_step, parameters.after_step, False))
    create = torch.optim.Optimizer.__init__

    @functools.wraps(create)
    def created(optimizer: Any, *arguments: Any, **keywords: Any) -> None:
        create(optimizer, *arguments, **keywords)
        with evidence.looking():
            parameters.made(optimizer)

    torch.optim.Optimizer.__init__ = created  # type: ignore[method-assign, assignment]
    for kind in vars(torch.distributions).values():
        if isinstance(kind, type) and issubclass(kind, torch.distributions.Distribution):
            for role in {"log_prob", "entropy", "sample", "rsample"} & vars(kind).keys():
                setattr(kind, role, _marking(vars(kind)[role], role))


def _marking(method: Callable[..., Any], role: str) -> Callable[..., Any]:
    @functools.wraps(method)
    def marked(distribution: Any, *arguments: Any, **keywords: Any) -> Any:
        thread.depth += 1
        try:
            result = method(distribution, *arguments, **keywords)
        finally:
            thread.depth -= 1
        if not thread.depth and isinstance(result, torch.Tensor):
            with torch._C.DisableTorchFunction():
                node = graph.node_of(result)
            node.role, node.given = role, (distribution, *arguments, *keywords.values())
        return result

    return marked


def _around_step(note: Callable[[Any], None], pause: bool, optimizer: Any, *_: Any) -> None:
    thread.paused = pause
    with evidence.looking(), torch._C.DisableTorchFunction():
        note(optimizer)


def _backward(backward: Callable[..., Any], arguments: Any, keywords: Any) -> Any:
    counts, start = evidence.counts, time.monotonic()
    with evidence.looking(), np.errstate(all="ignore"):
        counts["backwards"] += 1
        if counts["backwards"] == 1:
            _clock["began"], evidence.settings["first_update"] = start, (counts["steps"], None)
        new_steps, _clock["steps"] = counts["steps"] - _clock["steps"], counts["steps"]
        counts["rounds"] = counts.get("rounds", 0) + (new_steps > 0)
        counts["rollouts"] = counts.get("rollouts", 0) + (new_steps >= 64)
        _clock["owed"] = (
            _AFTER_A_ROLLOUT if new_steps >= 64 else 0 if new_steps else _clock["owed"] - 1
        )
        due = _clock["spent"] < _FIRST_SECONDS + _SHARE * (start - _clock["began"])
        plain = isinstance(arguments[0], torch.Tensor) and keywords.get("gradient") is None
        if plain and (due or _clock["owed"] > 0):
            _examine(arguments[0])
        else:
            parameters.before_backward(None)
    _clock["spent"] += time.monotonic() - start
    thread.recent, thread.scalars = [], []
    result = backward(*arguments, **keywords)
    with evidence.looking():
        parameters.after_backward()
    evidence.report()
    return result


def _examine(loss: torch.Tensor) -> None:
    """Nothing here changes a parameter, a gradient or a random generator."""
    last = graph.node_of(loss)
    live = [node for node in ancestors([last], graph.with_gradient) if graph.with_gradient(node)]
    try:
        for head in graph.heads(thread.scalars if "actor" not in evidence.kinds else ()):
            for moment, value in zip(rows.of(head), head.array.ravel(), strict=True):
                if moment and moment.first_used is None:
                    moment.values.setdefault(id(head.layer), float(value))
        if not structure.check(ancestors([last], most=20_000), loss):
            return
        with evidence.looking():
            regressed, targets = values.check(live, loss)
            if not actor.check(live, loss, regressed):
                policy.check(live, loss, targets)
        evidence.counts["examined"] = evidence.counts.get("examined", 0) + 1
    finally:
        parameters.before_backward(live)
