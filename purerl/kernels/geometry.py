"""The shapes that the kernels work on: a convolution's arrays and patches, and a product's plan."""

from typing import Any, NamedTuple

import numpy as np

ROLES = ("images", "kernel", "outputs")


class Geometry(NamedTuple):
    """Of one image and its convolution. Images `in_bytes` are uint8, and lie as `[C, H, W]`."""

    height: int
    width: int
    channels: int
    size: int
    stride: int
    features: int
    in_bytes: bool

    def shape(self, role: str, batch: int) -> tuple[int, ...]:
        if role == "kernel":
            return self.size, self.size, self.channels, self.features
        if role == "images":
            return batch, self.height, self.width, self.channels
        sides = ((side - self.size) // self.stride + 1 for side in (self.height, self.width))
        return batch, *sides, self.features

    def offsets(self) -> tuple[np.ndarray, np.ndarray]:
        """Where each patch starts in an image, and where each of its values lies from there."""
        index: np.ndarray = np.arange(self.height * self.width * self.channels)
        if self.in_bytes:
            index = index.reshape(self.channels, self.height, self.width).transpose(1, 2, 0)
        index = index.reshape(self.height, self.width, self.channels)
        _, rows, columns, _ = self.shape("outputs", 1)
        starts = index[:: self.stride, :: self.stride, 0][:rows, :columns]
        return starts.reshape(-1), index[: self.size, : self.size].reshape(-1)


BLOCK, PANEL = 256, 64  # a matrix product takes A in square blocks, and B in panels of columns


class Plan(NamedTuple):
    """The integers that tell the kernel of `[G, M, K] @ [G, K, N]` what to do.

    Attributes:
        a_down: With `a_across`, the strides of A. B has its own.
        a_limit: A's zeros are skipped if fewer of its samples than this are non-zero.
        finish: 1 to add a bias, 2 to apply a ReLU as well, or 0.
        swap: Whether to compute the transpose, whatever the zeros.
        pieces: Into which each group's result is cut, by `piece_rows` or else by `piece_columns`.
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
