"""Converts any framework's arrays to NumPy. PyTorch is used only if it is already imported."""

import sys
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np


def torch() -> Any:
    """Return the `torch` module if it has been imported, and otherwise None."""
    return sys.modules.get("torch")


def is_tensor(value: Any) -> bool:
    return torch() is not None and isinstance(value, torch().Tensor)


def to_numpy(value: Any, dtype: Any = np.float64) -> np.ndarray:
    """Copy an array, a tensor or a list of them to a NumPy array of `dtype`. None keeps its own."""
    if is_tensor(value):
        value = value.detach().cpu()
        value = (
            value.float() if value.is_floating_point() and value.itemsize < 4 else value
        ).numpy()
    elif isinstance(value, list | tuple):
        value = [to_numpy(item, dtype) for item in value]
    return np.array(value, dtype)


def leaves(tree: Any) -> Iterator[Any]:
    """Yield a PyTorch module's parameters, or the arrays and scalars of nested containers."""
    if hasattr(tree, "shape") or np.isscalar(tree):
        yield tree
    elif tree is not None:
        children = tree.values() if isinstance(tree, Mapping) else tree
        for child in tree.parameters() if hasattr(tree, "parameters") else children:
            yield from leaves(child)
