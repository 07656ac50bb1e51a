"""envpool's C++ simulators. Importing envpool is slow, so these modules are imported on demand."""
