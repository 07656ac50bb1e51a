"""The code that runs inside a watched script's own processes.

It never imports JAX, and imports PyTorch only after the script has. `patches` attaches `recording`
to the environments and `torch_hooks` to PyTorch. The checks that those two call vote on the faults
in `faults.yaml`, and `evidence` reports the votes to the doctor.
"""
