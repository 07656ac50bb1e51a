"""CPU kernels, which llvmlite compiles for the processor at hand when a program first needs one."""
