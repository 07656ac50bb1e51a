"""The machine and the process: hardware, output streams, the cache folder and imports."""
