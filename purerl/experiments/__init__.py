"""Many runs: sweeps, searches and comparisons."""
