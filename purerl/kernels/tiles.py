"""The inner loops of a matrix product, for sizes that are known only as the code runs."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir

from purerl.kernels.geometry import BLOCK, PANEL
from purerl.kernels.loops import FLOAT, INT, INT32, POINTER, Builder, Int, Tile, new_function, raw

SHORT = ir.IntType(16)
LIST = BLOCK + 16  # a row's count, its columns, and room for the vector that is written past them
_EIGHT = ir.VectorType(FLOAT, 8)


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
            write(read(_EIGHT, row, column), row, column)
        with transposing, code.steps(0, wide, 8) as column, code.steps(0, tall, 8) as row:
            square = _transpose(code, [read(_EIGHT, row, column + i) for i in range(8)])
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


def list_nonzeros(code: Builder, a: View, lists: ir.Value, rows: Int, depth: Int) -> None:
    """For each of a's contiguous rows: how many of its entries are not 0, and then which."""
    lanes = ir.VectorType(SHORT, 8)
    bits = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little")
    set_first = code.table(np.argsort(1 - bits, kind="stable").astype(np.int16).view(np.int32))
    with code.steps(0, rows) as row:
        start, own = code.at(a.start, row * a.down), code.at(lists, row * LIST, SHORT)
        count, wide = code.variable(INT(0)), depth // 8 * 8

        def append(columns: ir.Value, found: ir.Value) -> None:
            before = Int(code, code.load(count))
            code.store(columns, code.at(own, before + 1, SHORT), align=2)
            code.store(raw(before + found), count)

        with code.steps(0, wide, 8) as k:
            values = code.load(code.at(start, k), typ=_EIGHT, align=4)
            flags = code.fcmp_unordered("!=", values, _EIGHT(None))  # NaN is kept
            mask = code.zext(code.bitcast(flags, ir.IntType(8)), INT)
            places = code.load(code.at(set_first, mask, lanes), typ=lanes, align=2)
            append(code.add(places, code.spread(code.trunc(raw(k), SHORT), 8)), code.ctpop(mask))
        with code.steps(wide, depth) as k:
            append(code.trunc(raw(k), SHORT), INT(1))
        code.store(code.trunc(code.load(count), SHORT), own)


def sparse(code: Builder, a: View, lists: ir.Value, b: View, c: View, rows: Int) -> None:
    """A panel of `c = a @ b`, from the listed entries of a. The rows of all are contiguous."""
    vector = ir.VectorType(FLOAT, PANEL)
    with code.steps(0, rows) as row:
        start, own = code.at(a.start, row * a.down), code.at(lists, row * LIST, SHORT)
        sums = [code.variable(vector(None)) for _ in range(2)]  # one would wait on itself

        def listed(place: Any) -> Int:
            return Int(code, code.zext(code.load(code.at(own, place, SHORT), typ=SHORT), INT))

        def entry(place: Any) -> tuple[ir.Value, ir.Value]:
            k = listed(place)
            b_row = code.load(code.at(b.start, k * b.down), typ=vector, align=4)
            return code.load(code.at(start, k), typ=FLOAT), b_row

        count = listed(0)
        value, b_row = entry(1)  # a column of the row even if none is listed
        code.add_product(sums[0], code.select(count % 2 > 0, value, FLOAT(0)), b_row)
        with code.steps(count % 2 + 1, count + 1, 2) as place:
            for i, total in enumerate(sums):
                code.add_product(total, *entry(place + i))
        code.store(code.fadd(*map(code.load, sums)), code.at(c.start, row * c.down), align=4)
