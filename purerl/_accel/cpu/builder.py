"""Helpers that emit loops and matmuls as LLVM IR. Offsets and counts are in elements, not bytes."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir

BYTE, INT32, INT, FLOAT = ir.IntType(8), ir.IntType(32), ir.IntType(64), ir.FloatType()
POINTER = ir.PointerType()


class Tile(NamedTuple):
    """The size of the part of a matmul's result whose sums stay in the processor's registers."""

    rows: int
    columns: int


class MatmulLayout(NamedTuple):
    """The memory layout of a matmul `C = A @ B`, where A and C are scattered through larger arrays.

    `A[m, k]` lies at `a_rows[m] + a_columns[k]`, so the patches of an image are read where they
    are and never copied. Columns of B and C come in blocks of `tile.columns`: block n of `B[k]`
    starts at `k * b_stride + b_blocks[n]`, and that of `C[m]` at `c_rows[m] + c_blocks[n]`.
    """

    tile: Tile
    a_rows: np.ndarray
    a_columns: np.ndarray
    b_stride: int
    b_blocks: np.ndarray
    c_rows: np.ndarray
    c_blocks: np.ndarray
    add_to_c: bool


class Int:
    """An integer in the generated code. Its operators emit LLVM instructions."""

    def __init__(self, code: "Builder", value: Any) -> None:
        self.code, self.value = code, raw(value)

    def __add__(self, other: Any) -> "Int":
        return Int(self.code, self.code.add(self.value, raw(other), flags=["nsw"]))

    def __sub__(self, other: Any) -> "Int":
        return Int(self.code, self.code.sub(self.value, raw(other), flags=["nsw"]))

    def __mul__(self, other: Any) -> "Int":
        return Int(self.code, self.code.mul(self.value, raw(other), flags=["nsw"]))

    def __floordiv__(self, other: Any) -> "Int":
        return Int(self.code, self.code.udiv(self.value, raw(other)))

    def __mod__(self, other: Any) -> "Int":
        return Int(self.code, self.code.urem(self.value, raw(other)))

    def __lt__(self, other: Any) -> ir.Value:
        return self.code.icmp_signed("<", self.value, raw(other))

    def __gt__(self, other: Any) -> ir.Value:
        return self.code.icmp_signed(">", self.value, raw(other))

    def equals(self, other: Any) -> ir.Value:
        return self.code.icmp_signed("==", self.value, raw(other))

    def at_most(self, other: Any) -> "Int":
        return Int(self.code, self.code.call_named("llvm.smin.i64", INT, self.value, raw(other)))


def raw(value: Any) -> ir.Value:
    """Convert an `Int` or a Python integer to an LLVM value, and return anything else unchanged."""
    if isinstance(value, int | np.integer):
        return INT(int(value))
    return value.value if isinstance(value, Int) else value


def new_function(module: ir.Module, name: str, result: ir.Type, *arguments: ir.Type) -> "Builder":
    """Add a function to `module` and return its builder. The entry block is kept for variables."""
    function = ir.Function(module, ir.FunctionType(result, arguments), name)
    code = Builder(function.append_basic_block())
    body = function.append_basic_block()
    code.branch(body)
    code.position_at_end(body)
    return code


class Builder(ir.IRBuilder):
    """An LLVM IR builder for one function, with helpers for loops, variables and vectors."""

    def at(self, array: ir.Value, offset: Any, kind: ir.Type = FLOAT) -> ir.Value:
        """Emit and return the address of `array[offset]`, for elements of type `kind`."""
        return self.gep(array, [raw(offset)], inbounds=True, source_etype=kind)

    def either(self, condition: ir.Value, first: Any, second: Any) -> Any:
        """Emit `first if condition else second`, for integers, addresses or named tuples."""
        if isinstance(first, tuple):
            pairs = zip(first, second, strict=True)
            return type(first)(*(self.either(condition, *pair) for pair in pairs))
        chosen = self.select(condition, raw(first), raw(second))
        return Int(self, chosen) if chosen.type == INT else chosen

    def spread(self, value: ir.Value, width: int) -> ir.Value:
        """Broadcast a scalar to a vector of `width` lanes."""
        lanes = self.insert_element(ir.VectorType(value.type, width)(None), value, INT32(0))
        return self.shuffle_vector(lanes, lanes, ir.VectorType(INT32, width)(None))

    def multiply_add(self, total: ir.Value, value: ir.Value, vector: ir.Value) -> None:
        """Emit `total += value * vector`, for a scalar `value` and the vector variable `total`."""
        name, lanes = f"llvm.fmuladd.v{vector.type.count}f32", self.spread(value, vector.type.count)
        self.store(self.call_named(name, vector.type, lanes, vector, self.load(total)), total)

    @contextlib.contextmanager
    def steps(self, start: Any, stop: Any, step: Any = 1) -> Iterator[Int]:
        """Emit `for index in range(start, stop, step)` around the block, and yield the index."""
        with self.loop(start, stop, step) as index:
            yield Int(self, index)

    def call_named(self, name: str, result: ir.Type, *arguments: ir.Value) -> ir.Value:
        """Emit a call to an LLVM intrinsic or C function, declared if new, and return its value."""
        kind = ir.FunctionType(result, [argument.type for argument in arguments])
        function = self.module.globals.get(name) or ir.Function(self.module, kind, name)
        return self.call(function, arguments)

    def variable(self, value: ir.Value) -> ir.Value:
        """Create a local variable that holds `value`, and return its address."""
        with self.goto_entry_block():
            address = self.alloca(value.type)
        self.store(value, address)
        return address

    @contextlib.contextmanager
    def loop(self, start: Any, stop: Any, step: Any = 1) -> Iterator[ir.Value]:
        """Emit `for index in range(start, stop, step)` around the block; yield the LLVM index."""
        start, stop = raw(start), raw(stop)
        counter = self.variable(start)
        test, body, after = (self.append_basic_block() for _ in range(3))
        self.branch(test)
        self.position_at_end(test)
        index = self.load(counter)
        self.cbranch(self.icmp_signed("<", index, stop), body, after)
        self.position_at_end(body)
        yield index
        self.store(self.add(index, raw(step), flags=["nsw"]), counter)
        self.branch(test)
        self.position_at_end(after)

    def table(self, values: np.ndarray) -> ir.Value:
        """Store integers as a constant table for `look_up`, and return the table's address."""
        data = bytearray(np.asarray(values, np.int32).tobytes())
        kind = ir.ArrayType(BYTE, len(data))
        table = ir.GlobalVariable(self.module, kind, self.module.get_unique_name("table"))
        table.initializer, table.global_constant = kind(data), True
        table.linkage, table.align = "private", 4
        return table

    def look_up(self, table: ir.Value, index: ir.Value) -> ir.Value:
        return self.sext(self.load(self.at(table, index, INT32), typ=INT32), INT)

    def prefetch(self, array: ir.Value, offset: Any) -> None:
        """Emit a prefetch of the cache line of `array[offset]`, which may lie beyond the array.

        The hardware prefetcher predicts a long run of reads, but not short runs a row apart.
        """
        address = self.gep(array, [raw(offset)], source_etype=FLOAT)
        self.call_named("llvm.prefetch.p0", ir.VoidType(), address, INT32(0), INT32(3), INT32(1))

    def fill_with_zeros(self, array: ir.Value, count: Any) -> None:
        size, volatile = raw(count * 4), ir.IntType(1)(0)
        self.call_named("llvm.memset.p0.i64", ir.VoidType(), array, BYTE(0), size, volatile)

    def bytes_to_floats(self, source: ir.Value, target: ir.Value, count: int) -> None:
        width = min(count, 16)
        with self.loop(0, math.ceil(count / width)) as index:
            # The last vector overlaps the one before it, so that none is left over.
            start = self.mul(index, INT(width))
            start = self.call_named("llvm.smin.i64", INT, start, INT(count - width))
            values = self.load(
                self.at(source, start, BYTE), typ=ir.VectorType(BYTE, width), align=1
            )
            floats = self.uitofp(values, ir.VectorType(FLOAT, width))
            self.store(floats, self.at(target, start), align=4)

    def multiply(self, layout: MatmulLayout, a: ir.Value, b: ir.Value, c: ir.Value) -> None:
        """Emit the matmul `c = a @ b`, or `+=`, with the given layout, one tile at a time."""
        a_rows, a_columns, b_blocks, c_rows, c_blocks = (
            self.table(getattr(layout, name))
            for name in ("a_rows", "a_columns", "b_blocks", "c_rows", "c_blocks")
        )
        # Tiles have nearly equal heights, since a last tile of one row would stall on its sums.
        tiles = math.ceil(len(layout.a_rows) / layout.tile.rows)
        height, taller = divmod(len(layout.a_rows), tiles)
        groups = (0, taller, height + 1), (taller * (height + 1), tiles - taller, height)
        with self.loop(0, len(layout.b_blocks)) as block:
            b_block = self.at(b, self.look_up(b_blocks, block))
            c_block = self.at(c, self.look_up(c_blocks, block))
            for first, count, rows in (group for group in groups if group[1]):
                with self.loop(0, count) as tile:
                    top = self.mul(tile, INT(rows))
                    indices = [self.add(top, INT(first + row)) for row in range(rows)]
                    starts = [self.at(a, self.look_up(a_rows, index)) for index in indices]
                    sums = self._tile(layout, starts, a_columns, b_block)
                    for index, total in zip(indices, sums, strict=True):
                        address = self.at(c_block, self.look_up(c_rows, index))
                        if layout.add_to_c:
                            total = self.fadd(total, self.load(address, typ=total.type, align=4))
                        self.store(total, address, align=4)

    def _tile(
        self, layout: MatmulLayout, a_rows: list[ir.Value], a_columns: ir.Value, b: ir.Value
    ) -> list[ir.Value]:
        """Emit the dot products of each of A's rows with a block of B; return a vector per row.

        `a_rows` are the rows' addresses, and `a_columns` is the table of offsets within a row.
        """
        vector = ir.VectorType(FLOAT, layout.tile.columns)
        sums = [self.variable(vector(None)) for _ in a_rows]
        run = _run_length(layout.a_columns)
        with self.loop(0, len(layout.a_columns) // run) as index:
            first = self.mul(index, INT(run))
            offset = self.look_up(a_columns, first)
            b_rows = self.at(b, self.mul(first, INT(layout.b_stride)))
            for k in range(run):
                b_row = self.load(self.at(b_rows, k * layout.b_stride), typ=vector, align=4)
                step = layout.a_columns[k] - layout.a_columns[0]
                for a_row, total in zip(a_rows, sums, strict=True):
                    value = self.load(self.at(self.at(a_row, offset), step), typ=FLOAT)
                    self.multiply_add(total, value, b_row)
        return [self.load(total) for total in sums]


def _run_length(offsets: np.ndarray) -> int:
    """Return the unroll factor: the largest of 4, 3 and 2 that cuts `offsets` into alike runs.

    Runs are alike if they differ only by a shift. If no such length fits, it is 1.
    """
    for length in (4, 3, 2):
        if len(offsets) % length == 0:
            runs = offsets.reshape(-1, length)
            if (runs - runs[:, :1] == runs[0] - runs[0, 0]).all():
                return length
    return 1


def sum_of_lanes(code: Builder, vector: ir.Value) -> ir.Value:
    while half := vector.type.count // 2:
        masks = (ir.VectorType(INT32, half)(list(range(i, i + half))) for i in (0, half))
        vector = code.fadd(*(code.shuffle_vector(vector, vector, mask) for mask in masks))
    return code.extract_element(vector, INT32(0))
