"""CartPole, with its observations converted by hand."""

import gymnasium
import numpy as np


class CartPole(gymnasium.ObservationWrapper):
    def __init__(self, fault: str = "") -> None:
        super().__init__(gymnasium.make("CartPole-v1"))
        self.fault = fault

    def observation(self, observation: np.ndarray) -> np.ndarray:
        if self.fault == "observations cast to integers":
            observation = observation.astype(np.int32)
        return observation.astype(np.float32)
