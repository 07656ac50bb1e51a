"""A matrix product of any size, cut into blocks for the cache. One kernel serves every shape.

After a ReLU most activations are 0, and so are their gradients. The kernel looks at a sample of
each operand, and skips the zeros of the sparser one if that pays.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from llvmlite import ir

from purerl.hardware import usable_cores
from purerl.kernels import handlers, tiles
from purerl.kernels.geometry import BLOCK, PANEL, Plan
from purerl.kernels.loops import BYTE, FLOAT, INT, POINTER, Builder, Int, Tile
from purerl.kernels.tiles import LIST, View, call
from purerl.types import Array

NAME = "purerl_matmul"
_SAMPLES = 128
_NARROW = Tile(8, 8)
_FEW_ROWS = 3  # a dense tile would mostly compute repeats of so few
_LEAST_SHARE = 1_500_000  # multiply-adds for which it pays to wake a thread
_STRIDE = BLOCK + 16  # rows a power of two apart would share few of the cache's sets
_SCRATCH_BYTES = 4 * (2 * BLOCK * PANEL + BLOCK * _STRIDE) + 2 * BLOCK * LIST


def register() -> None:
    handlers.register(NAME, 3, 2, _write_part)


def multiply(a: Array, b: Array, transposed: tuple[bool, bool]) -> Array:
    """`[G, M, K] @ [G, K, N]`, where an operand lies `transposed` if so marked."""
    register()
    rows, depth = a.shape[:0:-1] if transposed[0] else a.shape[1:]
    groups, columns = len(b), b.shape[1 if transposed[1] else 2]
    work = groups * rows * depth * columns
    threads = max(min(len(usable_cores()), work // _LEAST_SHARE), 1)
    pieces = min(-(-threads // groups), -(-max(rows, columns) // PANEL))
    size = PANEL * -(-max(rows, columns) // (PANEL * pieces))
    strides = [
        (1, x.shape[2]) if flip else (x.shape[2], 1)
        for x, flip in zip((a, b), transposed, strict=True)
    ]
    limits = _sparse_below(columns, depth, transposed[0]), _sparse_below(rows, depth, True)
    swap = transposed[0] and columns < PANEL <= rows
    piece = (size, 0) if rows >= columns else (0, size)
    parts = min(threads, groups * pieces)
    sizes = groups, rows, columns, depth
    plan = Plan(*sizes, *strides[0], *strides[1], *limits, swap, parts, pieces, *piece)
    results = (
        jax.ShapeDtypeStruct((groups, rows, columns), jnp.float32),
        jax.ShapeDtypeStruct((parts,), jnp.int8),
    )
    return jax.ffi.ffi_call(NAME, results)(a, b, np.array(plan, np.int32))[0]


def _sparse_below(columns: int, depth: int, transposing: bool) -> int:
    """How few of an operand's samples have to be non-zero for the sparse loop to be the quicker.

    The costs are cycles for each row and panel, as measured with AVX2.
    """
    if columns < PANEL or depth < PANEL:
        return 0
    depth, dense = min(depth, BLOCK), 36 / handlers.tile_for(PANEL).columns
    listing = (1.5 if transposing else 0.5) * depth * PANEL / columns
    return max(int(_SAMPLES * (dense * depth - 20 - listing) / (3.1 * depth)), 0)


def _write_part(code: Builder, buffers: list[ir.Value], part: ir.Value, *rows: ir.Value) -> None:
    """A part takes some groups, or a piece of one. No sum depends on where the cuts fall."""
    plan = Plan(*(Int(code, code.look_up(buffers[2], INT(i))) for i in range(len(Plan._fields))))
    memory = code.call_named("malloc", POINTER, INT(_SCRATCH_BYTES + 64))
    scratch = code.at(memory, Int(code, 64) - Int(code, code.ptrtoint(memory, INT)) % 64, BYTE)
    first, last = (plan.groups * plan.pieces * (Int(code, part) + i) // plan.parts for i in (0, 1))
    with code.steps(first, last) as task:
        group, piece = task // plan.pieces, task % plan.pieces
        a = View(code.at(buffers[0], group * plan.rows * plan.depth), plan.a_down, plan.a_across)
        b = View(code.at(buffers[1], group * plan.depth * plan.columns), plan.b_down, plan.b_across)
        c = View(code.at(buffers[3], group * plan.rows * plan.columns), plan.columns, 1)
        a_gain = plan.a_limit - _nonzeros(code, a.start, plan.rows * plan.depth, plan.a_limit)
        b_gain = plan.b_limit - _nonzeros(code, b.start, plan.columns * plan.depth, plan.b_limit)
        swap = code.or_(plan.swap > 0, code.and_(b_gain > 0, b_gain > a_gain))
        few = code.either(swap, plan.columns, plan.rows) < _FEW_ROWS + 1
        skip = code.or_(few, code.either(swap, b_gain, a_gain) > 0)

        top, left = piece * plan.piece_rows, piece * plan.piece_columns
        height = code.either(plan.piece_rows > 0, plan.piece_rows, plan.rows)
        width = code.either(plan.piece_columns > 0, plan.piece_columns, plan.columns)
        height, width = height.at_most(plan.rows - top), width.at_most(plan.columns - left)
        a, b, c = a.at(code, top, 0), b.at(code, 0, left), c.at(code, top, left)
        # C's transpose is B's times A's, which puts B's zeros on the left.
        pairs = (b.transposed, a), (a.transposed, b), (c.transposed, c)
        sizes = code.either(swap, width, height), code.either(swap, height, width), plan.depth
        views = [code.either(swap, *pair) for pair in pairs]
        call(code, _product, *views, *sizes, code.either(skip, 1, 0), scratch)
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
    """`c = a @ b`, one square block of a at a time. `how` is whether to skip zeros, and scratch."""
    skip, scratch = how
    turned = View(code.at(scratch, 2 * BLOCK * PANEL), _STRIDE, 1)
    lists = code.at(turned.start, BLOCK * _STRIDE)
    with code.steps(0, rows, BLOCK) as top, code.steps(0, depth, BLOCK) as k:
        height, deep = (rows - top).at_most(BLOCK), (depth - k).at_most(BLOCK)
        block = a.at(code, top, k)
        turn = code.and_(a.across > 1, code.or_(skip > 0, columns > 3 * PANEL))
        with code.if_then(turn):
            call(code, tiles.copy, block, turned, height, deep, 0)
        block = code.either(turn, turned, block)
        with code.if_then(skip > 0):
            call(code, tiles.list_nonzeros, block, lists, height, deep)
        with code.steps(0, columns, PANEL) as left:
            sizes = height, (columns - left).at_most(PANEL), deep
            views = block, b.at(code, k, left), c.at(code, top, left)
            call(code, _panel, *views, *sizes, k.at_most(1), skip, scratch, lists)


def _panel(
    code: Builder, a: View, b: View, c: View, rows: Int, columns: Int, depth: Int, *how: Any
) -> None:
    """`c = a @ b`, or `+=`, for one panel's columns. Each goes through scratch if it has to."""
    add, skip, scratch, lists = how
    whole = columns.equals(PANEL)
    narrow = code.and_(columns < _NARROW.columns + 1, skip < 1)
    packed = View(scratch, code.either(narrow, _NARROW.columns, PANEL), 1)
    # Rows that lie far apart would evict one another from the cache.
    near = code.or_(b.down < 2 * PANEL + 1, rows < 17)
    b_fits, c_fits = (
        functools.reduce(code.and_, (whole, view.across.equals(1), also))
        for view, also in ((b, near), (c, add < 1))
    )
    with code.if_then(code.not_(whole)):
        code.fill_with_zeros(scratch, depth * packed.down)
    with code.if_then(code.not_(b_fits)):
        call(code, tiles.copy, b, packed, depth, columns, 0)
    b = code.either(b_fits, b, packed)
    sums = code.either(c_fits, c, packed._replace(start=code.at(scratch, BLOCK * PANEL)))
    with code.if_else(skip > 0) as (skipping, otherwise):
        with skipping:
            call(code, tiles.sparse, a, lists, b, sums, rows)
        with otherwise, code.if_else(narrow) as branches:
            for branch, tile in zip(branches, (_NARROW, handlers.tile_for(PANEL)), strict=True):
                with branch:
                    call(code, tiles.dense, a, b, sums, rows, depth, columns, tile=tile)
    with code.if_then(code.not_(c_fits)):
        call(code, tiles.copy, sums, c, rows, columns, add)
