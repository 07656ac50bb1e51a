"""The inner loops of a matrix product, for sizes that are known only as the code runs."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir

from purerl.kernels.loops import FLOAT, INT, INT32, POINTER, Builder, Int, Tile, new_function, raw

EIGHT = ir.VectorType(FLOAT, 8)


class View(NamedTuple):
    """A matrix whose `[i, j]` lies at `start + i * down + j * across`. One of those two is 1."""

    start: ir.Value
    down: Any
    across: Any

    def at(self, code: Builder, row: Any, column: Any) -> "View":
        offset = Int(code, row) * self.down + Int(code, column) * self.across
        return self._replace(start=code.at(self.start, offset))

    @property
    def transposed(self) -> "View":
        return View(self.start, self.across, self.down)


def call(code: Builder, write: Callable[..., None], *arguments: Any, **fixed: Any) -> None:
    """Call the function that `write(code, *arguments, **fixed)` writes, once for each module."""
    flat = [raw(x) for each in arguments for x in (each if isinstance(each, View) else [each])]
    name = f"{write.__name__}{list(fixed.values())}"
    if name not in code.module.globals:
        kinds = (INT if value.type == INT else POINTER for value in flat)
        inner = new_function(code.module, name, ir.VoidType(), *kinds)
        given = (Int(inner, x) if x.type == INT else x for x in inner.function.args)
        parameters = [
            View(next(given), next(given), next(given)) if isinstance(each, View) else next(given)
            for each in arguments
        ]
        write(inner, *parameters, **fixed)
        inner.ret_void()
    code.call(code.module.globals[name], flat)


def copy(code: Builder, source: View, target: View, rows: Int, columns: Int, add: Int) -> None:
    """`target = source`, or if `add` is 1, `target += source`."""
    flip = target.across > 1
    source, target = (code.either(flip, view.transposed, view) for view in (source, target))
    rows, columns = code.either(flip, columns, rows), code.either(flip, rows, columns)

    def read(kind: ir.Type, row: Int, column: Int) -> ir.Value:
        return code.load(source.at(code, row, column).start, typ=kind, align=4)

    def write(value: ir.Value, row: Int, column: Int) -> None:
        address = code.at(target.start, row * target.down + column)
        total = code.fadd(value, code.load(address, typ=value.type, align=4))
        code.store(code.select(add > 0, total, value), address, align=4)

    straight, wide = source.across.equals(1), columns // 8 * 8
    tall = code.either(straight, rows, rows // 8 * 8)
    with code.if_else(straight) as (as_it_lies, transposing):
        with as_it_lies, code.steps(0, rows) as row, code.steps(0, wide, 8) as column:
            code.prefetch(source.start, (row + 8) * source.down + column)
            write(read(EIGHT, row, column), row, column)
        with transposing, code.steps(0, wide, 8) as column, code.steps(0, tall, 8) as row:
            for i in range(8):
                code.prefetch(source.start, (column + 8 + i) * source.across + row)
            square = _transpose(code, [read(EIGHT, row, column + i) for i in range(8)])
            for i, vector in enumerate(square):
                write(vector, row + i, column)
    with (
        code.steps(code.either(wide < columns, 0, tall), rows) as row,
        code.steps(code.either(row < tall, wide, 0), columns) as column,
    ):
        write(read(FLOAT, row, column), row, column)


def _transpose(code: Builder, square: list[ir.Value]) -> list[ir.Value]:
    """Eight vectors of eight: blocks of 1, 2 and 4 swap across the diagonal in turn."""
    for size in (1, 2, 4):
        low = [8 + lane - size if lane & size else lane for lane in range(8)]
        masks = [ir.VectorType(INT32, 8)([lane + shift for lane in low]) for shift in (0, size)]
        square = [
            code.shuffle_vector(square[i & ~size], square[i | size], masks[bool(i & size)])
            for i in range(8)
        ]
    return square


def dense(
    code: Builder, a: View, b: View, c: View, rows: Int, depth: Int, columns: Int, tile: Tile
) -> None:
    """`c = a @ b`, with `columns` rounded up to the tile's. Rows of b and c are contiguous."""
    vector = ir.VectorType(FLOAT, tile.columns)
    with code.steps(0, columns, tile.columns) as left, code.steps(0, rows, tile.rows) as top:
        own = [(top + i).at_most(rows - 1) for i in range(tile.rows)]  # the last may repeat
        starts = [code.at(a.start, row * a.down) for row in own]
        sums = [code.variable(vector(None)) for _ in own]
        with code.steps(0, depth) as k:
            b_row = code.load(code.at(b.start, k * b.down + left), typ=vector, align=4)
            offset = k * a.across
            for start, total in zip(starts, sums, strict=True):
                code.add_product(total, code.load(code.at(start, offset), typ=FLOAT), b_row)
        for row, total in zip(own, sums, strict=True):
            code.store(code.load(total), code.at(c.start, row * c.down + left), align=4)


def dots(code: Builder, a: View, b: View, c: View, rows: Int, columns: Int, depth: Int) -> None:
    """`c = a @ b`, an entry at a time. Rows of a and columns of b are contiguous."""
    vector, wide = ir.VectorType(FLOAT, 32), depth // 32 * 32
    with code.steps(0, rows) as row, code.steps(0, columns) as column:
        starts = a.at(code, row, 0).start, b.at(code, 0, column).start

        def product(kind: ir.Type, k: Int) -> ir.Value:
            return code.fmul(*(code.load(code.at(x, k), typ=kind, align=4) for x in starts))

        sums = code.variable(vector(None))
        with code.steps(0, wide, 32) as k:
            code.store(code.fadd(code.load(sums), product(vector, k)), sums)
        total = code.variable(sum_of_lanes(code, code.load(sums)))
        with code.steps(wide, depth) as k:
            code.store(code.fadd(code.load(total), product(FLOAT, k)), total)
        code.store(code.load(total), c.at(code, row, column).start)


def sum_of_lanes(code: Builder, vector: ir.Value) -> ir.Value:
    while half := vector.type.count // 2:
        masks = (ir.VectorType(INT32, half)(list(range(i, i + half))) for i in (0, half))
        vector = code.fadd(*(code.shuffle_vector(vector, vector, mask) for mask in masks))
    return code.extract_element(vector, INT32(0))


def finish(code: Builder, c: View, bias: ir.Value, rows: Int, columns: Int, relu: Int) -> None:
    """Add `bias [columns]` to each of c's contiguous rows, and then apply a ReLU if `relu` is 1."""
    wide, floor = columns // 16 * 16, code.select(relu > 0, FLOAT(0), FLOAT(-np.inf))
    parts = (0, wide, 16, code.spread(floor, 16)), (wide, columns, 1, floor)
    with code.steps(0, rows) as row:
        for start, stop, step, least in parts:
            with code.steps(start, stop, step) as column:
                target = code.at(c.start, row * c.down + column)
                terms = (target, code.at(bias, column))
                total = code.fadd(*(code.load(x, typ=least.type, align=4) for x in terms))
                below = code.fcmp_ordered("<", total, least)  # NaN is kept
                code.store(code.select(below, least, total), target, align=4)
