"""CPU kernels, which llvmlite compiles for the processor at hand when a program first needs one.

Import one only through `switches.load_kernel`, which checks XLA's version and runs its `self_test`.
"""
