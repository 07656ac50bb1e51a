"""The inner loops of a matrix product that skips the zeros of its left operand."""

from typing import NamedTuple

import numpy as np
from llvmlite import ir

from purerl.kernels import tiles
from purerl.kernels.geometry import BLOCK, PANEL
from purerl.kernels.loops import BYTE, FLOAT, INT, INT32, Builder, Int, raw
from purerl.kernels.tiles import EIGHT, View, call

_STRIP = 16  # rows that are transposed at a time: one cache line of each column
_ENTRIES = BLOCK * (BLOCK + 2) + 8  # with each row's padding, and the vector written past the end
LISTS_SIZE = 2 * _ENTRIES + BLOCK + _STRIP * BLOCK


class _Lists(NamedTuple):
    """The non-zero entries of a block, row after row. Each row is padded to an even number."""

    values: ir.Value
    columns: ir.Value
    ends: ir.Value
    strip: ir.Value

    @classmethod
    def within(cls, code: Builder, memory: ir.Value) -> "_Lists":
        starts = 0, _ENTRIES, 2 * _ENTRIES + _STRIP * BLOCK, 2 * _ENTRIES
        return cls(*(code.at(memory, start) for start in starts))


def list_nonzeros(code: Builder, a: View, memory: ir.Value, rows: Int, depth: Int) -> None:
    """Write the lists of a block of at most `BLOCK` by `BLOCK`, which may lie transposed."""
    lists, count, wide = _Lists.within(code, memory), code.variable(INT(0)), depth // 8 * 8
    bits = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little")
    set_first = code.table(np.argsort(1 - bits, kind="stable").astype(np.int8).view(np.int32))

    def append(values: ir.Value, columns: ir.Value, found: ir.Value | Int) -> None:
        before = Int(code, code.load(count))
        code.store(values, code.at(lists.values, before), align=4)
        code.store(columns, code.at(lists.columns, before, INT32), align=4)
        code.store(raw(before + found), count)

    def append_eight(values: ir.Value, first: Int) -> None:
        flags = code.fcmp_unordered("!=", values, EIGHT(None))  # NaN is kept
        mask = code.zext(code.bitcast(flags, BYTE), INT)
        places = code.load(code.at(set_first, mask, INT), typ=ir.VectorType(BYTE, 8), align=1)
        places, kept = code.zext(places, ir.VectorType(INT32, 8)), EIGHT(None)
        for lane in map(INT32, range(8)):  # LLVM makes one permutation of it
            value = code.extract_element(values, code.extract_element(places, lane))
            kept = code.insert_element(kept, value, lane)
        columns = code.add(places, code.spread(code.trunc(raw(first), INT32), 8))
        append(kept, columns, code.ctpop(mask))

    with code.steps(0, rows, _STRIP) as top:
        height, strip = (rows - top).at_most(_STRIP), a.at(code, top, 0)
        turned = View(lists.strip, BLOCK, 1)
        with code.if_then(a.across > 1):
            call(code, tiles.copy, strip, turned, height, depth, 0)
        strip = code.either(a.across > 1, turned, strip)
        with code.steps(0, height) as row:
            start = code.at(strip.start, row * strip.down)
            with code.steps(0, wide, 8) as k:
                code.prefetch(start, strip.down * 4 + k)
                append_eight(code.load(code.at(start, k), typ=EIGHT, align=4), k)
            with code.steps(wide, depth) as k:
                append(code.load(code.at(start, k), typ=FLOAT), code.trunc(raw(k), INT32), INT(1))
            append(FLOAT(0), INT32(0), Int(code, code.load(count)) % 2)
            code.store(code.trunc(code.load(count), INT32), code.at(lists.ends, top + row, INT32))


def panel(
    code: Builder, memory: ir.Value, b: View, c: View, rows: Int, add: Int, chains: int
) -> None:
    """A panel of `c = a @ b`, or `+=`, from a's lists. The rows of b and c are contiguous.

    Two `chains` of sums do not wait on each other, and take twice the registers.
    """
    lists, vector = _Lists.within(code, memory), ir.VectorType(FLOAT, PANEL)
    done = code.variable(INT(0))
    with code.steps(0, rows) as row:
        target, end = code.at(c.start, row * c.down), code.look_up(lists.ends, raw(row))
        for line in range(0, PANEL, 16):
            code.prefetch(target, c.down * 2 + line)
        sums = [code.variable(vector(None)) for _ in range(chains)]
        with code.if_then(add > 0):
            code.store(code.load(target, typ=vector, align=4), sums[0])
        with code.steps(code.load(done), end, 2) as place:
            for i in range(2):
                k = Int(code, code.look_up(lists.columns, raw(place + i)))
                value = code.load(code.at(lists.values, place + i), typ=FLOAT)
                b_row = code.load(code.at(b.start, k * b.down), typ=vector, align=4)
                code.add_product(sums[i % chains], value, b_row)
        code.store(end, done)
        totals = [code.load(total) for total in sums]
        code.store(code.fadd(*totals) if chains > 1 else totals[0], target, align=4)
