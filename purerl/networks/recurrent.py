"""Recurrent cells, and how they are unrolled over the steps of several episodes."""

from typing import Any, Literal

import flax.linen as nn
import jax
import jax.numpy as jnp

from purerl.jax_utils import typed_like
from purerl.networks.layers import dense, orthogonal
from purerl.networks.nnx import Container
from purerl.types import Array, PyTree, where_rows

Cell = Literal["gru", "lstm"]


def build_cell(name: Cell | None, size: int) -> nn.RNNCellBase:
    """Build a GRU (Cho et al., 2014) or an LSTM (Hochreiter and Schmidhuber, 1997)."""
    kind = nn.GRUCell if name == "gru" else nn.OptimizedLSTMCell
    return kind(size, recurrent_kernel_init=orthogonal())


def blank_state(cell: nn.RNNCellBase, num_envs: int) -> PyTree:
    """Return the cell's all-zero recurrent state `[B, ...]`, with which an episode starts."""
    return cell.initialize_carry(jax.random.key(0), (num_envs, 1))


def unroll(
    cell: nn.RNNCellBase, carry: PyTree, inputs: Array, valid: Array | None
) -> tuple[Array, PyTree]:
    """Return a cell's outputs `[T * B, H]` for `inputs [T * B, F]` in time order, and its state.

    That starts as `carry [B, ...]`, and is reset after any row that is not `valid [T * B]`.
    """
    envs = len(jax.tree.leaves(carry)[0])
    keep = (jnp.ones(len(inputs), bool) if valid is None else valid).reshape(-1, envs)
    scan = nn.scan(_step, variable_broadcast="params", split_rngs={"params": False})
    carry, outputs = scan(cell, carry, (inputs.reshape(*keep.shape, -1), keep))
    return outputs.reshape(len(inputs), -1), carry


def _step(cell: nn.RNNCellBase, carry: PyTree, row: Any) -> tuple[PyTree, Array]:
    features, keep = row
    later, output = cell(carry, features)
    carry = typed_like(later, carry)
    return where_rows(keep, carry, jax.tree.map(jnp.zeros_like, carry)), output


class RecurrentEncoder(Container):
    """Maps observations `[T * B, ...]` to features `[T * B, 2 * size]` that have a memory.

    Half of them embed the present observation, so that a network needs nothing of the cell to learn
    what it could without one. `memory` and `valid` are as in `unroll`.
    """

    torso: nn.Module
    cell: nn.RNNCellBase
    size: int

    @nn.compact
    def __call__(
        self, obs: Array, memory: PyTree, valid: Array | None = None
    ) -> tuple[Array, PyTree]:
        present = nn.relu(dense(self.size, orthogonal(2**0.5))(self.torso(obs)))
        past, memory = unroll(self.cell, memory, present, valid)
        return jnp.concatenate([present, past], axis=-1), memory
