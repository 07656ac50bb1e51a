"""Loops over memory, written out as LLVM IR. Offsets and counts are in elements, not bytes."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir

BYTE, INT32, INT, FLOAT = ir.IntType(8), ir.IntType(32), ir.IntType(64), ir.FloatType()
POINTER = ir.PointerType()


class Tile(NamedTuple):
    """The part of a matrix product whose sums stay in the processor's registers."""

    rows: int
    columns: int


class Product(NamedTuple):
    """A matrix product `C = A @ B`, where A and C are scattered through larger arrays.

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
    """An integer that is known only as the code runs. Its operators append instructions."""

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
    """An `Int` or a Python integer as LLVM's value. Any other is one already."""
    if isinstance(value, int | np.integer):
        return INT(int(value))
    return value.value if isinstance(value, Int) else value


def new_function(module: ir.Module, name: str, result: ir.Type, *arguments: ir.Type) -> "Builder":
    """A builder at the start of a new function, whose first block is kept for variables."""
    function = ir.Function(module, ir.FunctionType(result, arguments), name)
    code = Builder(function.append_basic_block())
    body = function.append_basic_block()
    code.branch(body)
    code.position_at_end(body)
    return code


class Builder(ir.IRBuilder):
    """Appends instructions to one function."""

    def at(self, array: ir.Value, offset: Any, kind: ir.Type = FLOAT) -> ir.Value:
        """The address of an element."""
        return self.gep(array, [raw(offset)], inbounds=True, source_etype=kind)

    def either(self, condition: ir.Value, first: Any, second: Any) -> Any:
        """`first if condition else second`, of integers, addresses, or named tuples of them."""
        if isinstance(first, tuple):
            pairs = zip(first, second, strict=True)
            return type(first)(*(self.either(condition, *pair) for pair in pairs))
        chosen = self.select(condition, raw(first), raw(second))
        return Int(self, chosen) if chosen.type == INT else chosen

    def spread(self, value: ir.Value, width: int) -> ir.Value:
        """A vector with `value` in each lane."""
        lanes = self.insert_element(ir.VectorType(value.type, width)(None), value, INT32(0))
        return self.shuffle_vector(lanes, lanes, ir.VectorType(INT32, width)(None))

    def add_product(self, total: ir.Value, value: ir.Value, vector: ir.Value) -> None:
        """Add `value * vector` to the variable `total`."""
        name, lanes = f"llvm.fmuladd.v{vector.type.count}f32", self.spread(value, vector.type.count)
        self.store(self.call_named(name, vector.type, lanes, vector, self.load(total)), total)

    @contextlib.contextmanager
    def steps(self, start: Any, stop: Any, step: Any = 1) -> Iterator[Int]:
        """`for index in range(start, stop, step)`."""
        with self.loop(start, stop, step) as index:
            yield Int(self, index)

    def call_named(self, name: str, result: ir.Type, *arguments: ir.Value) -> ir.Value:
        """Call an intrinsic of LLVM's, or a function of the C library."""
        kind = ir.FunctionType(result, [argument.type for argument in arguments])
        function = self.module.globals.get(name) or ir.Function(self.module, kind, name)
        return self.call(function, arguments)

    def variable(self, value: ir.Value) -> ir.Value:
        """The address of a new variable, which LLVM will keep in a register."""
        with self.goto_entry_block():
            address = self.alloca(value.type)
        self.store(value, address)
        return address

    @contextlib.contextmanager
    def loop(self, start: Any, stop: Any, step: Any = 1) -> Iterator[ir.Value]:
        """`steps`, with LLVM's own value as the index."""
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
        """The address of constant integers, for `look_up`."""
        data = bytearray(np.asarray(values, np.int32).tobytes())
        kind = ir.ArrayType(BYTE, len(data))
        table = ir.GlobalVariable(self.module, kind, self.module.get_unique_name("table"))
        table.initializer, table.global_constant = kind(data), True
        table.linkage, table.align = "private", 4
        return table

    def look_up(self, table: ir.Value, index: ir.Value) -> ir.Value:
        return self.sext(self.load(self.at(table, index, INT32), typ=INT32), INT)

    def prefetch(self, array: ir.Value, offset: Any) -> None:
        """Start to fetch a float's cache line. It may lie beyond the array.

        The processor foresees a long run of reads, but not short ones that lie a row apart.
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

    def multiply(self, product: Product, a: ir.Value, b: ir.Value, c: ir.Value) -> None:
        """The `product` of the arrays at those addresses, one tile at a time."""
        a_rows, a_columns, b_blocks, c_rows, c_blocks = (
            self.table(getattr(product, name))
            for name in ("a_rows", "a_columns", "b_blocks", "c_rows", "c_blocks")
        )
        # Tiles of nearly equal height: a last one of a single row would wait on its own sums.
        tiles = math.ceil(len(product.a_rows) / product.tile.rows)
        height, taller = divmod(len(product.a_rows), tiles)
        groups = (0, taller, height + 1), (taller * (height + 1), tiles - taller, height)
        with self.loop(0, len(product.b_blocks)) as block:
            b_block = self.at(b, self.look_up(b_blocks, block))
            c_block = self.at(c, self.look_up(c_blocks, block))
            for first, count, rows in (group for group in groups if group[1]):
                with self.loop(0, count) as tile:
                    top = self.mul(tile, INT(rows))
                    indices = [self.add(top, INT(first + row)) for row in range(rows)]
                    starts = [self.at(a, self.look_up(a_rows, index)) for index in indices]
                    sums = self._tile(product, starts, a_columns, b_block)
                    for index, total in zip(indices, sums, strict=True):
                        address = self.at(c_block, self.look_up(c_rows, index))
                        if product.add_to_c:
                            total = self.fadd(total, self.load(address, typ=total.type, align=4))
                        self.store(total, address, align=4)

    def _tile(
        self, product: Product, a_rows: list[ir.Value], a_columns: ir.Value, b: ir.Value
    ) -> list[ir.Value]:
        """For each row of A, the vector of its products with one block of B's columns."""
        vector = ir.VectorType(FLOAT, product.tile.columns)
        sums = [self.variable(vector(None)) for _ in a_rows]
        run = _run_length(product.a_columns)
        with self.loop(0, len(product.a_columns) // run) as index:
            first = self.mul(index, INT(run))
            offset = self.look_up(a_columns, first)
            b_rows = self.at(b, self.mul(first, INT(product.b_stride)))
            for k in range(run):
                b_row = self.load(self.at(b_rows, k * product.b_stride), typ=vector, align=4)
                step = product.a_columns[k] - product.a_columns[0]
                for a_row, total in zip(a_rows, sums, strict=True):
                    value = self.load(self.at(self.at(a_row, offset), step), typ=FLOAT)
                    self.add_product(total, value, b_row)
        return [self.load(total) for total in sums]


def _run_length(offsets: np.ndarray) -> int:
    """How far to unroll: the longest short pattern that the `offsets` repeat throughout."""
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
