"""Load and test OpenGL, which envpool's MuJoCo tasks need in order to render.

Without a working OpenGL, MuJoCo ends the whole process, so a subprocess tries it first. This file
is that subprocess's script too, and imports nothing of the package.
"""

import ctypes
import functools
import glob
import subprocess
import sys
import tempfile

import envpool


def load() -> None:
    """Load envpool's bundled EGL library into the global symbols, where MuJoCo looks for it."""
    for library in glob.glob(glob.escape(f"{envpool.__path__[0]}.libs") + "/libEGL*"):  # noqa: PTH207
        ctypes.CDLL(library, ctypes.RTLD_GLOBAL)


@functools.cache
def works() -> bool:
    """Return whether MuJoCo can render on this machine, by trying it in a subprocess."""
    with tempfile.TemporaryDirectory() as folder:  # MuJoCo leaves a log where it fails
        trial = subprocess.run([sys.executable, "-P", __file__], capture_output=True, cwd=folder)
    return trial.returncode == 0


if __name__ == "__main__":
    load()
    pool = envpool.make_gymnasium(
        "InvertedPendulum-v4", render_mode="rgb_array", render_width=16, render_height=16
    )
    pool.reset()
    pool.render()
