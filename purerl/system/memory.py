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
        for option, megabytes in ((_TRIM_THRESHOLD, 256), (_TOP_PAD, 64), (_MMAP_THRESHOLD, 64)):
            ctypes.CDLL(None).mallopt(option, megabytes << 20)
