"""Configs, presets, the run folder and checkpoints."""
