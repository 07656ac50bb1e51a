"""A cache-blocked CPU matmul kernel, compiled once for all shapes.

After a ReLU most activations are 0, and so are their gradients. The kernel looks at a sample of
each operand, and skips the zeros of the sparser one if that pays.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from llvmlite import ir

from purerl._accel.cpu import ffi
from purerl._accel.cpu.builder import (
    BYTE,
    FLOAT,
    INT,
    INT32,
    POINTER,
    Builder,
    Int,
    Tile,
    new_function,
    raw,
    sum_of_lanes,
)
from purerl.system.hardware import usable_cores
from purerl.types import Array

NAME = "purerl_matmul"
BLOCK, PANEL = 256, 64  # A is taken in square blocks, and B in panels of columns
_STRIP = 16  # rows that are transposed at a time: one cache line of each column
_ENTRIES = BLOCK * (BLOCK + 2) + 8  # with each row's padding, and the vector written past the end
LISTS_SIZE = 2 * _ENTRIES + BLOCK + _STRIP * BLOCK
_SAMPLES = 128
_NARROW = Tile(8, 8)
_FEW = 4  # rows or columns; a dense tile would mostly compute repeats or padding of so few
_LEAST_SHARE = 1_500_000  # multiply-adds for which it pays to wake a thread
_STRIDE = BLOCK + 16  # rows a power of two apart would share few of the cache's sets
_SCRATCH_BYTES = 4 * (2 * BLOCK * PANEL + max(BLOCK * _STRIDE, LISTS_SIZE))
# A sparse row reads B's panel in random order, so only this many rows fit the first-level cache.
_SPARSE_DEPTH = 96


EIGHT = ir.VectorType(FLOAT, 8)


class View(NamedTuple):
    """A strided matrix whose `[i, j]` is at `start + i * down + j * across`. One stride is 1."""

    start: ir.Value
    down: Any
    across: Any

    def at(self, code: Builder, row: Any, column: Any) -> "View":
        offset = Int(code, row) * self.down + Int(code, column) * self.across
        return self._replace(start=code.at(self.start, offset))

    @property
    def transposed(self) -> "View":
        return View(self.start, self.across, self.down)


class Plan(NamedTuple):
    """The sizes and strategy that are passed to the kernel for `[G, M, K] @ [G, K, N]`.

    Attributes:
        a_down: A's row stride. `a_across` is its column stride, and B has the same two.
        a_limit: A's zeros are skipped if fewer of its samples than this are non-zero.
        finish: 1 to add a bias, 2 to apply a ReLU as well, or 0.
        swap: Whether to compute the transposed result, however sparse the operands are.
        pieces: How many pieces each group's result is cut into, each of `piece_rows` rows or else
            of `piece_columns` columns.
    """

    groups: Any
    rows: Any
    columns: Any
    depth: Any
    a_down: Any
    a_across: Any
    b_down: Any
    b_across: Any
    a_limit: Any
    b_limit: Any
    finish: Any
    swap: Any
    parts: Any
    pieces: Any
    piece_rows: Any
    piece_columns: Any


def self_test() -> tuple[Any, Any]:
    """Return the kernel's result and NumPy's, for a sparse layer that two threads share."""
    random = np.random.default_rng(0)
    a, b, bias = (random.standard_normal(s, np.float32) for s in ((160, 130), (130, 150), (150,)))
    a = np.maximum(a - 1, 0)
    found = jax.jit(lambda a, b, bias: multiply(a, b, (False, False), bias, True))(a, b, bias)
    return found, np.maximum(np.einsum("ik,kj", a, b) + bias, 0)


def multiply(
    a: Array, b: Array, transposed: tuple[bool, bool], bias: Array | None = None, relu: bool = False
) -> Array:
    """Return `a [..., M, K] @ b [..., K, N]`, plus any `bias [..., N]`, then a ReLU if `relu`.

    `transposed` says, for each operand, whether it is stored transposed. `relu` needs a `bias`. A
    multithreaded CPU kernel computes it, and skips an operand's zeros if that pays.
    """
    ffi.register(NAME, 4, 2, _write_part)
    rows, depth = a.shape[:-3:-1] if transposed[0] else a.shape[-2:]
    groups, columns = math.prod(b.shape[:-2]), b.shape[-2 if transposed[1] else -1]
    work = groups * rows * depth * columns
    threads = max(min(len(usable_cores()), work // _LEAST_SHARE), 1)
    size = PANEL * math.ceil(max(rows, columns) / (PANEL * math.ceil(threads / groups)))
    pieces = math.ceil(max(rows, columns) / size)  # so that none begins past the end
    strides = [
        (1, x.shape[-1]) if flip else (x.shape[-1], 1)
        for x, flip in zip((a, b), transposed, strict=True)
    ]
    limits = (
        _sparse_below(rows, columns, depth, transposed[0], False),
        _sparse_below(columns, rows, depth, not transposed[1], True),
    )
    finish = 0 if bias is None else 1 + relu
    swap = transposed[0] and columns < PANEL // 2 <= rows
    piece = (size, 0) if rows >= columns else (0, size)
    parts = min(threads, groups * pieces)
    sizes = groups, rows, columns, depth
    plan = Plan(*sizes, *strides[0], *strides[1], *limits, finish, swap, parts, pieces, *piece)
    results = (
        jax.ShapeDtypeStruct((*b.shape[:-2], rows, columns), jnp.float32),
        jax.ShapeDtypeStruct((parts,), jnp.int8),
    )
    operands = a, b, b if bias is None else bias, np.array(plan, np.int32)
    return jax.ffi.ffi_call(NAME, results)(*operands)[0]


def _sparse_below(rows: int, columns: int, depth: int, turning: bool, swapped: bool) -> int:
    """Return the number of non-zeros in 128 samples below which skipping an operand's zeros pays.

    The cost model charges extra if the operand (`turning`) or the result (`swapped`) has to be
    transposed. It is 0, for never, if `columns` or `depth` is under 64.
    """
    if columns < PANEL or depth < PANEL:
        return 0
    panels = -(-columns // PANEL)
    listing = 0.15 + 0.3 * turning + swapped * 0.3 * columns * (1 / depth + 1 / rows)
    return max(int(_SAMPLES * (0.9 * columns / PANEL - listing) / (1.4 * panels)), 0)


def _write_part(code: Builder, buffers: list[ir.Value], part: ir.Value, *rows: ir.Value) -> None:
    """Emit thread `part`'s share of a batched matmul: whole matrices, or pieces of one.

    For each it chooses dot products, or dense or sparse blocks, and then adds any bias and ReLU.
    """
    plan = Plan(*(Int(code, code.look_up(buffers[3], INT(i))) for i in range(len(Plan._fields))))
    memory = code.call_named("malloc", POINTER, INT(_SCRATCH_BYTES + 64))
    scratch = code.at(memory, Int(code, 64) - Int(code, code.ptrtoint(memory, INT)) % 64, BYTE)
    first, last = (plan.groups * plan.pieces * (Int(code, part) + i) // plan.parts for i in (0, 1))
    with code.steps(first, last) as task:
        group, piece = task // plan.pieces, task % plan.pieces
        a = View(code.at(buffers[0], group * plan.rows * plan.depth), plan.a_down, plan.a_across)
        b = View(code.at(buffers[1], group * plan.depth * plan.columns), plan.b_down, plan.b_across)
        c = View(code.at(buffers[4], group * plan.rows * plan.columns), plan.columns, 1)
        a_found = _nonzeros(code, a.start, plan.rows * plan.depth, plan.a_limit)
        b_found = _nonzeros(code, b.start, plan.columns * plan.depth, plan.b_limit)
        a_gain, b_gain = plan.a_limit - a_found, plan.b_limit - b_found
        swap = code.or_(plan.swap > 0, code.and_(b_gain > 0, b_gain > a_gain))
        few = code.either(swap, plan.columns, plan.rows) < _FEW
        skip = code.or_(few, code.either(swap, b_gain, a_gain) > 0)
        # With few entries to a row, starting each row again costs more than the cache saves.
        shallow = code.and_(skip, code.either(swap, b_found, a_found) > _SAMPLES // 5)
        deepest = code.either(shallow, _SPARSE_DEPTH, BLOCK)
        turns = (plan.depth + deepest - 1) // deepest
        deep = (plan.depth + turns * 8 - 1) // (turns * 8) * 8
        thin = code.and_(plan.columns < _FEW + 1, plan.a_across.equals(1))
        thin = code.and_(thin, code.and_(plan.depth > 31, plan.depth < BLOCK * PANEL // _FEW))

        top, left = piece * plan.piece_rows, piece * plan.piece_columns
        height = code.either(plan.piece_rows > 0, plan.piece_rows, plan.rows)
        width = code.either(plan.piece_columns > 0, plan.piece_columns, plan.columns)
        height, width = height.at_most(plan.rows - top), width.at_most(plan.columns - left)
        a, b, c = a.at(code, top, 0), b.at(code, 0, left), c.at(code, top, left)
        with code.if_else(thin) as (by_dots, by_blocks):
            with by_dots:
                turned = View(scratch, 1, plan.depth)
                call(code, copy, b, turned, plan.depth, width, 0)
                call(code, dots, a, turned, c, height, width, plan.depth)
            with by_blocks:
                # C's transpose is B's times A's, which puts B's zeros on the left.
                pairs = (b.transposed, a), (a.transposed, b), (c.transposed, c)
                views = [code.either(swap, *pair) for pair in pairs]
                sizes = code.either(swap, width, height), code.either(swap, height, width)
                how = deep, code.either(skip, 1, 0), scratch
                call(code, _blocked_matmul, *views, *sizes, plan.depth, *how)
        with code.if_then(plan.finish > 0):
            bias = code.at(buffers[2], group * plan.columns + left)
            call(code, finish, c, bias, height, width, plan.finish - 1)
    code.call_named("free", ir.VoidType(), memory)


def _nonzeros(code: Builder, array: ir.Value, size: Int, limit: Int) -> Int:
    """Emit a count of the non-zeros in 128 spread-out entries of `array`; 0 if `limit` is 0."""
    count = code.variable(INT(0))
    with code.steps(0, code.either(limit > 0, _SAMPLES, 0)) as i:
        value = code.load(code.at(array, i * 40_503 % 2**16 * size // 2**16), typ=FLOAT)
        found = code.zext(code.fcmp_unordered("!=", value, FLOAT(0)), INT)
        code.store(code.add(code.load(count), found), count)
    return Int(code, code.load(count))


def _blocked_matmul(
    code: Builder, a: View, b: View, c: View, rows: Int, columns: Int, depth: Int, *how: Any
) -> None:
    """Emit `c = a @ b` by blocks of a. `how` is (block depth, skip zeros, scratch memory)."""
    deepest, skip, scratch = how
    own = code.at(scratch, 2 * BLOCK * PANEL)  # for a's lists, or its transpose
    turned = View(own, _STRIDE, 1)
    with code.steps(0, rows, BLOCK) as top, code.steps(0, depth, deepest) as k:
        height, deep = (rows - top).at_most(BLOCK), (depth - k).at_most(deepest)
        block = a.at(code, top, k)
        turn = code.and_(a.across > 1, code.and_(skip < 1, columns > PANEL))
        with code.if_then(turn):
            call(code, copy, block, turned, height, deep, 0)
        block = code.either(turn, turned, block)
        with code.if_then(skip > 0):
            call(code, list_nonzeros, block, own, height, deep)
        with code.steps(0, columns, PANEL) as left:
            sizes = height, (columns - left).at_most(PANEL), deep
            views = block, b.at(code, k, left), c.at(code, top, left)
            call(code, _panel, *views, *sizes, k.at_most(1), skip, scratch, own)


def _panel(
    code: Builder, a: View, b: View, c: View, rows: Int, columns: Int, depth: Int, *how: Any
) -> None:
    """Emit `c = a @ b`, or `+=`, for one panel of columns, via scratch memory where needed.

    `how` is (add to c, skip zeros, scratch memory, a's lists of non-zeros). It uses the sparse loop
    to skip zeros, and otherwise dense tiles.
    """
    add, skip, scratch, lists = how
    narrow, half = (code.and_(columns < n + 1, skip < 1) for n in (16, PANEL // 2))
    step = code.either(narrow, _NARROW.columns, code.either(half, PANEL // 2, PANEL))
    width = (columns + step - 1) // step * step
    packed, whole = View(scratch, width, 1), columns.equals(width)
    # Rows that lie far apart would evict one another from the cache.
    near = code.or_(b.down < PANEL + 1, rows < 17)
    b_fits, c_fits = (
        functools.reduce(code.and_, (whole, view.across.equals(1), also))
        for view, also in ((b, near), (c, code.or_(add < 1, skip > 0)))
    )
    with code.if_then(code.not_(whole)):
        code.fill_with_zeros(scratch, depth * width)
    with code.if_then(code.not_(b_fits)):
        call(code, copy, b, packed, depth, columns, 0)
    b = code.either(b_fits, b, packed)
    sums = code.either(c_fits, c, packed._replace(start=code.at(scratch, BLOCK * PANEL)))
    widest = ffi.tile_for(PANEL)
    with code.if_then(skip > 0):
        chains = 2 if widest.columns == PANEL else 1
        call(code, panel, lists, b, sums, rows, code.either(c_fits, add, 0), chains=chains)
    for size, tile in ((8, _NARROW), (32, ffi.tile_for(32)), (PANEL, widest)):
        with code.if_then(code.and_(skip < 1, step.equals(size))):
            call(code, dense, a, b, sums, rows, depth, columns, tile=tile)
    with code.if_then(code.not_(c_fits)):
        call(code, copy, sums, c, rows, columns, add)


def call(code: Builder, write: Callable[..., None], *arguments: Any, **fixed: Any) -> None:
    """Emit a call to the function whose body `write` emits, defining it once in each module."""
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
    """Emit `target = source`, or `target += source` if `add` is 1."""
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
    """Transpose eight vectors of eight, by swapping blocks of 1, 2 and 4 across the diagonal."""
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
    """Emit a dense `c = a @ b`, with `columns` rounded up to tiles. b and c are row-major."""
    vector = ir.VectorType(FLOAT, tile.columns)
    with code.steps(0, columns, tile.columns) as left, code.steps(0, rows, tile.rows) as top:
        own = [(top + i).at_most(rows - 1) for i in range(tile.rows)]  # the last may repeat
        starts = [code.at(a.start, row * a.down) for row in own]
        sums = [code.variable(vector(None)) for _ in own]
        with code.steps(0, depth) as k:
            b_row = code.load(code.at(b.start, k * b.down + left), typ=vector, align=4)
            offset = k * a.across
            for start, total in zip(starts, sums, strict=True):
                code.multiply_add(total, code.load(code.at(start, offset), typ=FLOAT), b_row)
        for row, total in zip(own, sums, strict=True):
            code.store(code.load(total), code.at(c.start, row * c.down + left), align=4)


def dots(code: Builder, a: View, b: View, c: View, rows: Int, columns: Int, depth: Int) -> None:
    """Emit `c = a @ b` as dot products. Rows of a and columns of b are contiguous."""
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


def finish(code: Builder, c: View, bias: ir.Value, rows: Int, columns: Int, relu: Int) -> None:
    """Emit code that adds `bias [columns]` to each row of c, and then a ReLU if `relu` is 1."""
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
    """Emit code that lists the non-zeros of a block of at most `BLOCK` × `BLOCK` in `memory`."""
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
            call(code, copy, strip, turned, height, depth, 0)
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
    """Emit 64 columns of `c = a @ b`, or `+=` if `add`, from a's non-zeros listed in `memory`.

    b and c are row-major. Two `chains` of sums run independently, but take twice the registers.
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
                code.multiply_add(sums[i % chains], value, b_row)
        code.store(end, done)
        totals = [code.load(total) for total in sums]
        code.store(code.fadd(*totals) if chains > 1 else totals[0], target, align=4)
