"""Arrays of any framework as NumPy's. PyTorch is used only where the caller has imported it."""

import sys
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np


def torch() -> Any:
    return sys.modules.get("torch")


def is_tensor(value: Any) -> bool:
    return torch() is not None and isinstance(value, torch().Tensor)


def to_numpy(value: Any, dtype: Any = np.float64) -> np.ndarray:
    """A copy, also of a list of tensors. With a `dtype` of None, the value's own is kept."""
    if is_tensor(value):
        value = value.detach().cpu()
        value = (
            value.float() if value.is_floating_point() and value.itemsize < 4 else value
        ).numpy()
    elif isinstance(value, list | tuple):
        value = [to_numpy(item, dtype) for item in value]
    return np.array(value, dtype)


def leaves(tree: Any) -> Iterator[Any]:
    """The arrays in a PyTorch module, or in nested mappings and sequences."""
    if hasattr(tree, "shape") or np.isscalar(tree):
        yield tree
    elif tree is not None:
        children = tree.values() if isinstance(tree, Mapping) else tree
        for child in tree.parameters() if hasattr(tree, "parameters") else children:
            yield from leaves(child)


def show(value: Any) -> str:
    """Numbers as a reader would type them."""
    array = np.asarray(value)
    if array.ndim:
        return f"[{', '.join(map(show, array))}]"
    return f"{float(array) + 0:.5g}"
