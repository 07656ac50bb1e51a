"""The shared workloads, and one module for each library that trains them."""
