"""CPU kernels, which llvmlite compiles for this processor when a program first needs one.

Import one only through `loading.load_kernel`, which checks XLA's version and runs its `self_test`.
"""
