"""Pictures of the in-JAX tasks."""

import math

import numpy as np
from PIL import Image, ImageDraw

_WIDTH, _HEIGHT, _SMOOTHING = 480, 320, 2


def cart_and_pole(x: float, angle: float, rail: float, length: float) -> np.ndarray:
    """`[H, W, 3]`: a cart at `x` on a rail to ±`rail`, its pole `angle` radians from upright."""
    image = Image.new("RGB", (_WIDTH * _SMOOTHING, _HEIGHT * _SMOOTHING), "white")
    scale = image.width / (2 * (rail + length))

    def point(across: float, up: float) -> tuple[float, float]:
        return image.width / 2 + scale * across, image.height / 2 - scale * up

    draw, size = ImageDraw.Draw(image), length / 4
    draw.line([point(-rail, 0), point(rail, 0)], "#999999", 2 * _SMOOTHING)
    draw.rectangle([point(x - size, size / 2), point(x + size, -size / 2)], "#1f3b57")
    tip = point(x + length * math.sin(angle), length * math.cos(angle))
    draw.line([point(x, 0), tip], "#d9822b", round(scale * size / 3))
    return np.asarray(image.reduce(_SMOOTHING))
