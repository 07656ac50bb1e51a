"""A matrix product of any size, cut into blocks for the cache. One kernel serves every shape.

After a ReLU most activations are 0, and so are their gradients. The kernel looks at a sample of
each operand, and skips the zeros of the sparser one if that pays.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from llvmlite import ir

from purerl.hardware import usable_cores
from purerl.kernels import handlers, sparse, tiles
from purerl.kernels.geometry import BLOCK, PANEL, Plan
from purerl.kernels.loops import BYTE, FLOAT, INT, POINTER, Builder, Int, Tile
from purerl.kernels.tiles import View, call
from purerl.types import Array

NAME = "purerl_matmul"
_SAMPLES = 128
_NARROW = Tile(8, 8)
_FEW = 4  # rows or columns; a dense tile would mostly compute repeats or padding of so few
_LEAST_SHARE = 1_500_000  # multiply-adds for which it pays to wake a thread
_STRIDE = BLOCK + 16  # rows a power of two apart would share few of the cache's sets
_SCRATCH_BYTES = 4 * (2 * BLOCK * PANEL + max(BLOCK * _STRIDE, sparse.LISTS_SIZE))
# A sparse row reads B's panel in no order, so so many of its rows stay in the first-level cache.
_SPARSE_DEPTH = 96


def register() -> None:
    handlers.register(NAME, 4, 2, _write_part)


def multiply(
    a: Array, b: Array, transposed: tuple[bool, bool], bias: Array | None = None, relu: bool = False
) -> Array:
    """`[..., M, K] @ [..., K, N]`, where an operand lies `transposed` if so marked.

    With a `bias [..., N]`, that is added, and then perhaps a ReLU applied.
    """
    register()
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
    """How few of an operand's samples have to be non-zero for the sparse loop to be the quicker.

    Costs are for each entry of that operand, in the dense loop's time for one entry and panel.
    """
    if columns < PANEL or depth < PANEL:
        return 0
    panels = -(-columns // PANEL)
    listing = 0.15 + 0.3 * turning + swapped * 0.3 * columns * (1 / depth + 1 / rows)
    return max(int(_SAMPLES * (0.9 * columns / PANEL - listing) / (1.4 * panels)), 0)


def _write_part(code: Builder, buffers: list[ir.Value], part: ir.Value, *rows: ir.Value) -> None:
    """A part takes some groups, or a piece of one. No sum depends on where the cuts fall."""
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
                call(code, tiles.copy, b, turned, plan.depth, width, 0)
                call(code, tiles.dots, a, turned, c, height, width, plan.depth)
            with by_blocks:
                # C's transpose is B's times A's, which puts B's zeros on the left.
                pairs = (b.transposed, a), (a.transposed, b), (c.transposed, c)
                views = [code.either(swap, *pair) for pair in pairs]
                sizes = code.either(swap, width, height), code.either(swap, height, width)
                how = deep, code.either(skip, 1, 0), scratch
                call(code, _product, *views, *sizes, plan.depth, *how)
        with code.if_then(plan.finish > 0):
            bias = code.at(buffers[2], group * plan.columns + left)
            call(code, tiles.finish, c, bias, height, width, plan.finish - 1)
    code.call_named("free", ir.VoidType(), memory)


def _nonzeros(code: Builder, array: ir.Value, size: Int, limit: Int) -> Int:
    """Among entries spread by the golden ratio. With a `limit` of 0 there is no need to look."""
    count = code.variable(INT(0))
    with code.steps(0, code.either(limit > 0, _SAMPLES, 0)) as i:
        value = code.load(code.at(array, i * 40_503 % 2**16 * size // 2**16), typ=FLOAT)
        found = code.zext(code.fcmp_unordered("!=", value, FLOAT(0)), INT)
        code.store(code.add(code.load(count), found), count)
    return Int(code, code.load(count))


def _product(
    code: Builder, a: View, b: View, c: View, rows: Int, columns: Int, depth: Int, *how: Any
) -> None:
    """`c = a @ b`, by blocks of a. `how` is their depth, whether to skip zeros, and scratch."""
    deepest, skip, scratch = how
    own = code.at(scratch, 2 * BLOCK * PANEL)  # for a's lists, or its transpose
    turned = View(own, _STRIDE, 1)
    with code.steps(0, rows, BLOCK) as top, code.steps(0, depth, deepest) as k:
        height, deep = (rows - top).at_most(BLOCK), (depth - k).at_most(deepest)
        block = a.at(code, top, k)
        turn = code.and_(a.across > 1, code.and_(skip < 1, columns > PANEL))
        with code.if_then(turn):
            call(code, tiles.copy, block, turned, height, deep, 0)
        block = code.either(turn, turned, block)
        with code.if_then(skip > 0):
            call(code, sparse.list_nonzeros, block, own, height, deep)
        with code.steps(0, columns, PANEL) as left:
            sizes = height, (columns - left).at_most(PANEL), deep
            views = block, b.at(code, k, left), c.at(code, top, left)
            call(code, _panel, *views, *sizes, k.at_most(1), skip, scratch, own)


def _panel(
    code: Builder, a: View, b: View, c: View, rows: Int, columns: Int, depth: Int, *how: Any
) -> None:
    """`c = a @ b`, or `+=`, for one panel's columns. Each goes through scratch if it has to."""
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
        call(code, tiles.copy, b, packed, depth, columns, 0)
    b = code.either(b_fits, b, packed)
    sums = code.either(c_fits, c, packed._replace(start=code.at(scratch, BLOCK * PANEL)))
    widest = handlers.tile_for(PANEL)
    with code.if_then(skip > 0):
        chains = 2 if widest.columns == PANEL else 1
        call(code, sparse.panel, lists, b, sums, rows, code.either(c_fits, add, 0), chains=chains)
    for size, tile in ((8, _NARROW), (32, handlers.tile_for(32)), (PANEL, widest)):
        with code.if_then(code.and_(skip < 1, step.equals(size))):
            call(code, tiles.dense, a, b, sums, rows, depth, columns, tile=tile)
    with code.if_then(code.not_(c_fits)):
        call(code, tiles.copy, sums, c, rows, columns, add)
