"""Programs with known faults, and the benchmark that runs the doctor on them."""
