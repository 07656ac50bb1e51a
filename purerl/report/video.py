"""MP4 and GIF, through the ffmpeg that imageio-ffmpeg brings. Frames stream, and are not kept."""

import contextlib
import os
import subprocess
import tempfile
from pathlib import Path
from typing import Any, Self

import imageio_ffmpeg
import numpy as np

from purerl.errors import InputError, RunError

_LEAST_HEIGHT = 300


def check_format(path: str | os.PathLike[str]) -> None:
    if Path(path).suffix.lower() not in (".mp4", ".gif"):
        raise InputError(f"{path} should end in .mp4 or .gif.")


def zoom(frame: np.ndarray) -> int:
    """The whole factor that makes a small picture large enough to watch."""
    return -(-_LEAST_HEIGHT // len(frame))


class Encoder:
    """Takes uint8 frames `[H, W, 3]`, and gives an H.264 video that browsers play."""

    def __init__(self, fps: float) -> None:
        self._fps, self._stack = fps, contextlib.ExitStack()
        self._ffmpeg: Any = None

    def __enter__(self) -> Self:
        self._folder = Path(self._stack.enter_context(tempfile.TemporaryDirectory()))
        return self

    def __exit__(self, *exception: object) -> None:
        with contextlib.suppress(BrokenPipeError):
            self._stack.close()

    def add(self, frame: np.ndarray) -> None:
        if self._ffmpeg is None:
            (height, width, _), factor = frame.shape, zoom(frame)
            size = f"scale=iw*{factor}:ih*{factor}:flags=neighbor,pad=ceil(iw/2)*2:ceil(ih/2)*2"
            source = f"-f rawvideo -pix_fmt rgb24 -s {width}x{height} -r {self._fps} -i -"
            codec = "-c:v libx264 -preset veryfast -crf 20 -pix_fmt yuv420p -movflags +faststart"
            self._shape = frame.shape
            self._ffmpeg = self._stack.enter_context(
                _start(f"{source} -vf {size} {codec} video.mp4", self._folder)
            )
        if frame.shape != self._shape:
            raise RunError(f"The pictures changed shape, from {self._shape} to {frame.shape}.")
        with contextlib.suppress(BrokenPipeError):  # `finish` reports the cause
            self._ffmpeg.stdin.write(frame.tobytes())

    def finish(self) -> bytes:
        _wait(self._ffmpeg)
        return (self._folder / "video.mp4").read_bytes()


def to_gif(mp4: bytes, fps: float, most_width: int = 600) -> bytes:
    """The video with a palette of its own, at no more than 25 frames a second."""
    size = f"fps={min(fps, 25)},scale='min(iw,{most_width})':-1:flags=area"
    palette = "split[a][b];[a]palettegen=max_colors=64[p];[b][p]paletteuse=dither=none"
    with tempfile.TemporaryDirectory() as name:
        Path(name, "video.mp4").write_bytes(mp4)
        with _start(f"-i video.mp4 -vf {size},{palette} video.gif", Path(name)) as ffmpeg:
            _wait(ffmpeg)
        return Path(name, "video.gif").read_bytes()


def _start(arguments: str, folder: Path) -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        [imageio_ffmpeg.get_ffmpeg_exe(), "-loglevel", "error", *arguments.split()],
        cwd=folder,
        stdin=subprocess.PIPE,
        stderr=subprocess.PIPE,
        start_new_session=True,  # Ctrl-C is for the run to handle
    )


def _wait(ffmpeg: subprocess.Popen[bytes]) -> None:
    errors = ffmpeg.communicate()[1]
    if ffmpeg.returncode:
        raise RunError(f"ffmpeg could not write the video: {errors.decode(errors='replace')}")
