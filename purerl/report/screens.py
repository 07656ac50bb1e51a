"""Where frames are shown live: a window, or a notebook's cell."""

import io
import os
import sys
from typing import Any, Protocol

import numpy as np
from PIL import Image

from purerl.errors import InputError
from purerl.report.notebook import Slot, in_notebook
from purerl.report.video import zoom


class Screen(Protocol):
    def show(self, frame: np.ndarray) -> bool:
        """Draw uint8 `[H, W, 3]`, and return whether anyone is still watching."""

    def close(self) -> None: ...


def has_screen() -> bool:
    names = ("DISPLAY", "WAYLAND_DISPLAY", "SDL_VIDEODRIVER")
    return sys.platform != "linux" or any(map(os.environ.get, names))


def check_can_watch() -> None:
    if not (in_notebook() or has_screen()):
        raise InputError(
            "render: there is no screen to open a window on. Record videos with eval.video=true."
        )


def open_screen(title: str) -> Screen:
    """The running cell in a notebook, and elsewhere a window."""
    return Inline() if in_notebook() else Window(title)


class Window:
    """Closing it, or Esc or Q, ends the show. With `fps`, `show` waits to keep that pace."""

    def __init__(self, title: str, fps: float = 0) -> None:
        os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
        os.environ.setdefault("SDL_NO_SIGNAL_HANDLERS", "1")
        import pygame

        self._pygame, self._title, self._fps = pygame, title, fps
        self._clock = pygame.time.Clock()
        self._surface: Any = None
        try:
            pygame.display.init()
        except pygame.error as error:
            raise InputError(f"A window cannot be opened: {error}.") from error

    def show(self, frame: np.ndarray) -> bool:
        pygame = self._pygame
        if not pygame.display.get_init():
            return False
        if self._surface is None:
            size = frame.shape[1] * zoom(frame), frame.shape[0] * zoom(frame)
            self._surface = pygame.display.set_mode(size)
            pygame.display.set_caption(self._title)
        picture = pygame.surfarray.make_surface(frame.swapaxes(0, 1))
        self._surface.blit(pygame.transform.scale(picture, self._surface.get_size()), (0, 0))
        pygame.display.flip()
        self._clock.tick(self._fps)
        for event in pygame.event.get():
            pressed = event.type == pygame.KEYDOWN and event.key in (pygame.K_ESCAPE, pygame.K_q)
            if pressed or event.type == pygame.QUIT:
                self.close()
                return False
        return True

    def close(self) -> None:
        self._pygame.display.quit()


class Inline:
    def __init__(self) -> None:
        self._slot = Slot()

    def show(self, frame: np.ndarray) -> bool:
        Image.fromarray(frame).save(buffer := io.BytesIO(), "jpeg", quality=85)
        self._slot.show("image/jpeg", buffer.getvalue())
        return True

    def close(self) -> None:
        """The last frame stays."""
