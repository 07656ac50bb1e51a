"""Keep the C library from handing a training step's working memory back between steps."""

import ctypes
import os
import platform

from purerl.system import fast_paths

_TRIM_THRESHOLD, _TOP_PAD, _MMAP_THRESHOLD = -1, -2, -3  # the options' numbers in malloc.h


def keep_freed_memory() -> None:
    """Tell glibc's malloc to keep up to 256 MB of freed memory, unless the user has tuned it.

    XLA allocates a program's working memory anew for each call. From 32 MB on, which a batch of 128
    Atari observations nears, glibc would map it afresh, and the system would zero every page.
    """
    tuned = any(name.startswith(("MALLOC_", "GLIBC_TUNABLES")) for name in os.environ)
    if platform.libc_ver()[0] == "glibc" and not tuned and fast_paths.enabled("kept_memory"):
        mallopt = ctypes.CDLL(None).mallopt
        if mallopt(_MMAP_THRESHOLD, 64 << 20):  # where this is refused, the others would do harm
            mallopt(_TRIM_THRESHOLD, 256 << 20)
            mallopt(_TOP_PAD, 64 << 20)
