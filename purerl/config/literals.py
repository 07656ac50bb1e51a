"""The values of `env_options` and of wrappers' arguments that YAML and JSON have no form for.

Each is stored as a mapping with one of the keys below, and so is the same value after a resume.
"""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

_READERS: dict[str, Callable[[Any], Any]] = {
    "python/tuple": tuple,
    "python/set": set,
    "python/frozenset": frozenset,
    "python/dict": dict,  # as pairs, where a key is not text
    "python/range": lambda parts: range(*parts),
    "python/path": Path,
    "numpy/array": lambda parts: np.array(parts[2], parts[0]).reshape(parts[1]),
    "numpy/scalar": lambda parts: np.dtype(parts[0]).type(parts[1]),
}


def write(value: Any) -> Any:
    """`value` with only lists, mappings and plain values in place of those that `read` restores."""
    if isinstance(value, Mapping):
        if all(isinstance(key, str) for key in value):
            return {key: write(item) for key, item in value.items()}
        return {"python/dict": [[write(key), write(item)] for key, item in value.items()]}
    if isinstance(value, list):
        return list(map(write, value))
    if type(value) in (tuple, set, frozenset):
        items = value if isinstance(value, tuple) else sorted(value, key=repr)
        return {f"python/{type(value).__name__}": list(map(write, items))}
    if isinstance(value, tuple):  # a named one cannot be made again
        return {"python": type(value).__qualname__}
    if isinstance(value, range):
        return {"python/range": [value.start, value.stop, value.step]}
    if isinstance(value, Path):
        return {"python/path": str(value)}
    if isinstance(value, np.generic) and value.dtype.kind in "biuf":
        return {"numpy/scalar": [value.dtype.name, value.item()]}
    if hasattr(value, "__array__") and (array := np.asarray(value)).dtype.kind in "biuf":
        return {"numpy/array": [array.dtype.name, list(array.shape), array.ravel().tolist()]}
    return value


def read(value: Any) -> Any:
    """Undo `write`."""
    if isinstance(value, list):
        return list(map(read, value))
    if type(value) is not dict:
        return value
    if len(value) == 1 and (key := next(iter(value))) in _READERS:
        try:
            return _READERS[key](read(value[key]))
        except (TypeError, LookupError) as error:
            raise ValueError(f"should be a valid {key}") from error
    return {key: read(item) for key, item in value.items()}
