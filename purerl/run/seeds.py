"""Derive independent random streams for training, evaluation and play from a run's one seed."""

import jax
import numpy as np

from purerl.types import Array

TRAINING, PERIODIC_EVALUATION, FINAL_EVALUATION, PLAY, VITALS, ACT, RECORD = range(7)


def key_for(seed: int, purpose: int, steps: int = 0) -> Array:
    """Return the random key for one `purpose` of a run, such as `TRAINING`, at a step count."""
    words = jax.device_put(words_for(seed, purpose, steps))
    return jax.random.wrap_key_data(words, impl="threefry2x32")


def words_for(seed: int, purpose: int, steps: int = 0) -> np.ndarray:
    """Return the data `[2]` of the key that `key_for` gives."""
    return np.random.SeedSequence(seed, spawn_key=(purpose, steps)).generate_state(2)
