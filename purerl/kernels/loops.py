"""Loops over memory, written out as LLVM IR. Offsets and counts are in elements, not bytes."""

import contextlib
import math
from collections.abc import Iterator
from typing import NamedTuple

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


class Builder(ir.IRBuilder):
    """Appends instructions to one function."""

    def at(self, array: ir.Value, offset: ir.Value | int, kind: ir.Type = FLOAT) -> ir.Value:
        """The address of an element."""
        index = INT(int(offset)) if isinstance(offset, int | np.integer) else offset
        return self.gep(array, [index], inbounds=True, source_etype=kind)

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
    def loop(self, start: ir.Value | int, stop: ir.Value | int) -> Iterator[ir.Value]:
        """`for index in range(start, stop)`."""
        start, stop = (INT(end) if isinstance(end, int) else end for end in (start, stop))
        counter = self.variable(start)
        test, body, after = (self.append_basic_block() for _ in range(3))
        self.branch(test)
        self.position_at_end(test)
        index = self.load(counter)
        self.cbranch(self.icmp_signed("<", index, stop), body, after)
        self.position_at_end(body)
        yield index
        self.store(self.add(index, INT(1), flags=["nsw"]), counter)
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

    def fill_with_zeros(self, array: ir.Value, count: int) -> None:
        size, volatile = INT(4 * count), ir.IntType(1)(0)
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
        width = product.tile.columns
        vector = ir.VectorType(FLOAT, width)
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
                    lanes = self.insert_element(vector(None), value, INT32(0))
                    lanes = self.shuffle_vector(lanes, lanes, ir.VectorType(INT32, width)(None))
                    name = f"llvm.fmuladd.v{width}f32"
                    self.store(self.call_named(name, vector, lanes, b_row, self.load(total)), total)
        return [self.load(total) for total in sums]


def _run_length(offsets: np.ndarray) -> int:
    """How far to unroll: the longest short pattern that the `offsets` repeat throughout."""
    for length in (4, 3, 2):
        if len(offsets) % length == 0:
            runs = offsets.reshape(-1, length)
            if (runs - runs[:, :1] == runs[0] - runs[0, 0]).all():
                return length
    return 1
