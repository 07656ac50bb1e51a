"""One custom call that forwards to any simulator's step, so that no program contains an address.

A program holds only a slot number, which this process maps to a handler. So another process that
compiles the same program finds it in the compilation cache.
"""

import ctypes
import functools
import math
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from llvmlite import binding, ir

from purerl._accel.cpu import ffi
from purerl._accel.cpu.builder import BYTE, INT, POINTER, Builder, Int
from purerl._accel.cpu.ffi import OFFSETS

NAME = "purerl_simulator"

_Handler = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)
_slots = np.zeros((1 << 16, 2), np.uint64)  # a handler's address, and the value of its attribute
binding.add_symbol("purerl_slots", _slots.ctypes.data)
_claiming, _thread = threading.Lock(), threading.local()


class Slot:
    """Reserves a slot for an XLA FFI handler, and keeps `owner` alive, while this object lives."""

    def __init__(self, owner: Any, address: int, attribute: int = 0) -> None:
        self._owner = owner
        with _claiming:
            self.number = int(np.flatnonzero(_slots[:, 0] == 0)[0])
            _slots[self.number] = address, attribute
        weakref.finalize(self, _slots[self.number].fill, 0).atexit = False

    def __call__(self, results: Any, *operands: Any) -> Any:
        """Call the slot's handler from traced code. The first result aliases the first operand."""
        ffi.register_variadic(NAME, _write)
        call = jax.ffi.ffi_call(NAME, results, has_side_effect=True, input_output_aliases={0: 0})
        return call(*operands, handle=np.int64(self.number))


def for_capsule(owner: Any, capsule: Any, attribute: int) -> Slot:
    """Return a slot for a native handler, whose integer attribute `handle` is `attribute`."""
    kind = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    return Slot(owner, kind(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, None), attribute)


def for_function(function: Callable[..., None], operands: Sequence[Any], results: Any) -> Slot:
    """Return a slot that calls the Python `function(operands, results)`, which must not raise.

    The function gets NumPy views of XLA's buffers, with the shapes and dtypes given here.
    """

    given = _viewer(OFFSETS["CallFrame.args.args"], operands)
    wanted = _viewer(OFFSETS["CallFrame.rets.rets"], results)

    @_Handler
    def handler(frame: int) -> None:
        if not vars(_thread):
            # Keep the thread state, which Python would otherwise allocate in every call.
            _thread.state = ctypes.pythonapi.PyGILState_Ensure()
        function(given(frame), wanted(frame))

    return Slot(handler, ctypes.cast(handler, ctypes.c_void_p).value or 0)


def self_test() -> tuple[Any, Any]:
    """Return the result of calling a Python function through the relay, and the expected result."""
    shape = jax.ShapeDtypeStruct((2,), np.int32)

    def double(operands: list[np.ndarray], results: list[np.ndarray]) -> None:
        results[0][...] = 2 * operands[0]

    slot = for_function(double, [shape], [shape])
    return np.asarray(jax.jit(lambda x: slot([shape], x)[0])(np.array([1, 2], np.int32))), [2, 4]


def _viewer(offset: int, shapes: Sequence[Any]) -> Callable[[int], list[np.ndarray]]:
    """Return a function from a call frame's address to views of the buffers listed at `offset`."""
    pointer, pointers = ctypes.c_size_t.from_address, (ctypes.c_size_t * len(shapes)).from_address
    data = OFFSETS["Buffer.data"]

    def view(shape: Any, address: int) -> np.ndarray:
        memory = ctypes.c_char * (math.prod(shape.shape) * shape.dtype.itemsize)
        return np.ndarray(shape.shape, shape.dtype, memory.from_address(address or 1))

    @functools.lru_cache(maxsize=1)  # a loop's steps all have the same buffers
    def views(*addresses: int) -> list[np.ndarray]:
        return list(map(view, shapes, addresses))

    def of_frame(frame: int) -> list[np.ndarray]:
        buffers = pointers(pointer(frame + offset).value)
        return views(*[pointer(buffer + data).value for buffer in buffers])

    return of_frame


def _write(code: Builder, frame: ffi.Frame) -> None:
    """Emit the relay, which looks up the slot that a call names and forwards to its handler.

    The handler gets a copy of the call frame, with the slot's attribute in place of its number.
    """

    def copy_with(structure: ir.Value, size: int, offset: int, value: ir.Value) -> ir.Value:
        words = code.load(structure, typ=ir.ArrayType(INT, size // 8))
        return code.variable(code.insert_value(words, code.ptrtoint(value, INT), offset // 8))

    attributes, value = OFFSETS["CallFrame.attrs.attrs"], OFFSETS["Scalar.value"]
    scalar = code.load(
        code.load(code.at(frame.address, attributes, BYTE), typ=POINTER), typ=POINTER
    )
    number = code.load(code.load(code.at(scalar, value, BYTE), typ=POINTER), typ=INT)
    slots = ir.GlobalVariable(code.module, INT, "purerl_slots")
    slot = code.at(slots, Int(code, number) * 2, INT)
    scalars = code.variable(copy_with(scalar, value + 8, value, code.at(slot, 1, INT)))
    own = copy_with(frame.address, OFFSETS["CallFrame.future"] + 8, attributes, scalars)
    handler = code.load(slot, typ=ir.FunctionType(POINTER, [own.type]).as_pointer())
    code.ret(code.call(handler, [own]))
