"""Switches for the fast paths, so that each can be timed or ruled out as the cause of a fault.

`PURERL_DISABLE=cuda_graphs,packing` in a process's environment gives it their plain forms.
"""

import os
from typing import Literal, get_args

from purerl.errors import InputError, suggest

VARIABLE = "PURERL_DISABLE"
Name = Literal[
    "cpu_kernels",
    "relay",
    "kept_programs",
    "cuda_graphs",
    "static_counts",
    "packing",
    "learner_thread",
    "slices",
]


def enabled(name: Name) -> bool:
    disabled = os.environ.get(VARIABLE, "").replace(",", " ").split()
    for each in disabled:
        if each not in (known := get_args(Name)):
            raise InputError(f"{VARIABLE}: there is no fast path '{each}'.{suggest(each, known)}")
    return name not in disabled
