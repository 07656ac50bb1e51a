"""Time the gradient of the Nature DQN network on raw frames, against PyTorch.

    python -m benchmarks.speed.convolutions --json result.json

Both libraries get the same weights and uint8 frames `[B, 4, 84, 84]`, use every core, and must give
the same gradient. They are timed alternately, and the median is reported.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
import torch

from benchmarks.common import write
from purerl.networks import CompactCNN, NatureCNN

BATCHES, TURNS, TURN_SECONDS = (32, 256), 9, 0.4
LAYOUTS = {"channels last": torch.channels_last, "channels first": torch.contiguous_format}


def ours(network: Any, frames: np.ndarray) -> tuple[Any, Callable[[], Any]]:
    """Return the network's parameters, and a function that computes its gradient on `frames`."""
    params, on_device = jax.jit(network.init)(jax.random.key(0), frames), jax.device_put(frames)
    gradient = jax.jit(jax.grad(lambda params, obs: (network.apply(params, obs) ** 2).mean()))
    return params["params"], lambda: jax.block_until_ready(gradient(params, on_device))


def pytorchs(params: Any, frames: np.ndarray, layout: torch.memory_format) -> Callable[[], Any]:
    """Return a function that computes the same gradient in PyTorch, in this memory layout."""

    def tensor(array: Any, *axes: int) -> torch.Tensor:
        return torch.tensor(np.ascontiguousarray(np.transpose(array, axes or None)))

    last = layout == torch.channels_last
    convolutions = [params[f"Conv_{i}"] for i in range(3)]
    kernels = [tensor(c["kernel"], 3, 2, 0, 1).to(memory_format=layout) for c in convolutions]
    dense = params["MLP_0"]["Dense_0"]
    # The rows in the order of this layout's features, so that flattening copies nothing.
    rows = dense["kernel"].reshape(7, 7, 64, -1).transpose((0, 1, 2, 3) if last else (2, 0, 1, 3))
    weights = [*kernels, tensor(rows.reshape(7 * 7 * 64, -1))]
    biases = [tensor(layer["bias"]) for layer in (*convolutions, dense)]
    leaves = [each.requires_grad_() for each in (*weights, *biases)]
    obs = torch.from_numpy(frames)

    def gradient() -> Any:
        x = obs.contiguous(memory_format=layout).float().mul_(1 / 255)
        for weight, bias, stride in zip(weights, biases, (4, 2, 1), strict=False):
            x = torch.conv2d(x, weight, bias, stride).relu_()
        x = (x.permute(0, 2, 3, 1) if last else x).flatten(1)
        features = torch.nn.functional.linear(x, weights[-1], biases[-1]).relu_()
        return torch.autograd.grad(features.square().mean(), leaves)

    return gradient


def seconds_a_call(work: Callable[[], Any]) -> float:
    """Return the mean time of a call to `work`, over about `TURN_SECONDS`."""
    time.sleep(0.05)  # the other side's threads spin for a while after their work
    work()
    start, calls = time.perf_counter(), 0
    while time.perf_counter() - start < TURN_SECONDS:
        work()
        calls += 1
    return (time.perf_counter() - start) / calls


def measure(batch: int) -> dict[str, Any]:
    """Return each implementation's microseconds per sample at this batch size."""
    frames = np.random.default_rng(0).integers(256, size=(batch, 4, 84, 84), dtype=np.uint8)
    params, nature = ours(NatureCNN(), frames)
    peers = {f"PyTorch, {name}": pytorchs(params, frames, each) for name, each in LAYOUTS.items()}
    first_kernel = np.transpose(nature()["params"]["Conv_0"]["kernel"], (3, 2, 0, 1))
    for peer in peers.values():
        np.testing.assert_allclose(first_kernel, peer()[0], atol=1e-2 * np.abs(first_kernel).max())
    sides = {"purerl": nature, **peers, "purerl, compact": ours(CompactCNN(), frames)[1]}
    turns = [{name: seconds_a_call(work) for name, work in sides.items()} for _ in range(TURNS)]
    times = {name: statistics.median(t[name] for t in turns) / batch * 1e6 for name in sides}
    return {
        "microseconds_a_sample": {name: round(value) for name, value in times.items()},
        "ratio": round(min(times[name] for name in peers) / times["purerl"], 2),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--json", type=Path, help="where to write the results")
    options = parser.parse_args()
    results = {}
    for batch in BATCHES:
        results[batch] = measure(batch)
        print(batch, results[batch], flush=True)
    if options.json:
        write(options.json, "convolutions.py", {"batches": results})


if __name__ == "__main__":
    main()
