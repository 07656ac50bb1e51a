"""Turns Stable-Baselines3's saved models into runs, and RL Zoo's settings into configs."""
