"""Reads pickles and PyTorch's files as plain data, without importing or calling what they name.

Every class or function in a pickle becomes a subclass of `Pickled`, which only records what it is
given. Arrays are then built from those records, with their sizes checked.
"""

import io
import math
import pickle
import pickletools
import re
import zipfile
from collections.abc import Mapping
from typing import Any, BinaryIO, Self

import numpy as np

_STORAGES = {"FloatStorage": "<f4", "DoubleStorage": "<f8", "HalfStorage": "<f2"}
_STORAGES |= {"LongStorage": "<i8", "IntStorage": "<i4", "ByteStorage": "u1", "BoolStorage": "?"}


class Pickled:
    """What a pickle would have built: the arguments of its call, its state and its entries.

    Attributes:
        module: Where the class or function that was named lives. Its name is `type(self).__name__`.
    """

    module = ""
    arguments: tuple[Any, ...]
    state: Any
    entries: dict[Any, Any]

    def __new__(cls, *arguments: Any, **_: Any) -> Self:
        record = super().__new__(cls)
        record.arguments, record.state, record.entries = arguments, None, {}
        return record

    def __call__(self, *arguments: Any) -> "Pickled":
        return Pickled(*arguments)

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.entries[key] = value

    def append(self, value: Any) -> None:
        self.entries[len(self.entries)] = value


class _Reader(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type[Pickled]:
        return type(name, (Pickled,), {"module": module})

    def persistent_load(self, identity: Any) -> Any:
        return identity


def loads(data: bytes) -> Any:
    """Return a pickle's contents, with NumPy's arrays and scalars and ordered dicts rebuilt."""
    return _plain(_Reader(io.BytesIO(data)).load(), {})


def name_of(value: Any) -> str:
    """Return `module.Name` for a class that a pickle names, or for the class of an object in it."""
    kind = value if isinstance(value, type) else type(value)
    return f"{getattr(kind, 'module', kind.__module__)}.{kind.__name__}"


def constants(data: bytes) -> tuple[set[str], list[float]]:
    """Return the strings and the distinct floats in a pickle, such as that of a function."""
    values = [value for _, value, _ in pickletools.genops(data)]
    floats = dict.fromkeys(value for value in values if isinstance(value, float))
    return {value for value in values if isinstance(value, str)}, list(floats)


def _plain(value: Any, done: dict[int, Any]) -> Any:
    """Rebuild the arrays and dicts within `value`. `done` has the records met, which may cycle."""
    if isinstance(value, dict | list | tuple | Pickled) and id(value) not in done:
        done[id(value)] = value, value  # the first keeps the id in use
        done[id(value)] = value, _rebuilt(value, done)
    return done.get(id(value), (value, value))[1]


def _rebuilt(value: Any, done: dict[int, Any]) -> Any:
    if isinstance(value, dict):
        return {key: _plain(item, done) for key, item in value.items()}
    if not isinstance(value, Pickled):
        return type(value)(_plain(item, done) for item in value)
    name, in_numpy = type(value).__name__, value.module.startswith("numpy")
    value.arguments, value.state = _plain(value.arguments, done), _plain(value.state, done)
    value.entries = _plain(value.entries, done)
    if name == "OrderedDict":
        return dict(*value.arguments) | value.entries
    if name == "encode":  # bytes, in protocol 2
        return value.arguments[0].encode("latin-1")
    if in_numpy and name == "_reconstruct":
        _, shape, dtype, fortran, data = value.state
        return _array(data, dtype, shape, "F" if fortran else "C")
    if in_numpy and name == "_frombuffer":
        return _array(*value.arguments)
    if in_numpy and name == "scalar":
        return _array(value.arguments[1], value.arguments[0], (), "C")
    return value


def dtype_of(record: Pickled) -> np.dtype | None:
    """Return the NumPy dtype that a record stands for, or None if it is not one of numbers."""
    code, order = str(record.arguments[0]), record.state[1]
    return np.dtype(order + code) if re.fullmatch(r"[biuf]\d", code) else None


def _array(data: Any, record: Pickled, shape: tuple[int, ...], order: Any, axes: Any = None) -> Any:
    if (dtype := dtype_of(record)) is None:
        return record
    array = np.frombuffer(data, dtype).reshape(shape, order="F" if order == "F" else "C")
    array = array if axes is None else array.transpose(axes)
    return array.item() if shape == () else array


def load_tensors(data: bytes) -> dict[str, np.ndarray]:
    """Return by name the tensors of a dict that `torch.save` wrote, in either of its formats."""
    file = io.BytesIO(data)
    if not zipfile.is_zipfile(file):
        file.seek(0)
        return _load_stream(file)
    with zipfile.ZipFile(file) as archive:
        names = {name.partition("/")[2]: name for name in archive.namelist()}
        tensors = _tensors(loads(archive.read(names["data.pkl"])))
        storages = {s[2]: archive.read(names[f"data/{s[2]}"]) for s, *_ in tensors.values()}
    return {name: _tensor(storages, *layout) for name, layout in tensors.items()}


def _load_stream(file: BinaryIO) -> dict[str, np.ndarray]:
    """Read the format before PyTorch 1.6: five pickles, and then each storage after its length."""
    *_, contents, keys = (_plain(_Reader(file).load(), {}) for _ in range(5))
    tensors, storages = _tensors(contents), {}
    kinds = {storage[2]: _STORAGES[storage[1].__name__] for storage, *_ in tensors.values()}
    for key in keys:
        count = int.from_bytes(file.read(8), "little")
        storages[key] = file.read(count * np.dtype(kinds[key]).itemsize)
    return {name: _tensor(storages, *layout) for name, layout in tensors.items()}


def _tensors(contents: Mapping[str, Any]) -> dict[str, tuple[Any, ...]]:
    """Return the storage, offset, shape and strides of each tensor among the values."""
    found = {}
    for name, value in contents.items():
        value = value.arguments[0] if type(value).__name__ == "_rebuild_parameter" else value
        if type(value).__name__ == "_rebuild_tensor_v2":
            found[name] = value.arguments[:4]
    return found


def _tensor(
    storages: Mapping[str, bytes], storage: Any, offset: int, shape: Any, strides: Any
) -> np.ndarray:
    data, dtype = storages[storage[2]], np.dtype(_STORAGES[storage[1].__name__])
    if math.prod(shape) * dtype.itemsize > len(data):
        raise ValueError("a tensor is larger than its storage")
    steps = [stride * dtype.itemsize for stride in strides]
    return np.ndarray(shape, dtype, data, offset * dtype.itemsize, steps).astype(np.float64)
