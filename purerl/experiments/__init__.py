"""Commands that work on many runs: sweeps, hyperparameter searches and comparisons."""
