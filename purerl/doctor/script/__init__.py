"""Runs a training script unedited, and watches it. `watchers` is what runs in its process."""
