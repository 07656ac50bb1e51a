"""Train one of d3rlpy's offline agents, for `scores.offline`. It runs in d3rlpy's own environment.

    python with_d3rlpy.py ALGORITHM DATA.npz UPDATES SEED WIDTH POLICY.pt

It saves the greedy policy as TorchScript, and prints the updates per second after the first 100.
"""

import os
import sys
import time

import d3rlpy
import numpy as np
import torch


def main() -> None:
    algorithm, file, updates, seed, width, policy = sys.argv[1:]
    torch.set_num_threads(len(os.sched_getaffinity(0)))
    d3rlpy.seed(int(seed))
    keys = "observations", "actions", "rewards", "terminals", "timeouts"
    with np.load(file) as arrays:
        data = d3rlpy.dataset.MDPDataset(*(arrays[key].astype(np.float32) for key in keys))
    scalers, layers = d3rlpy.preprocessing, d3rlpy.models.VectorEncoderFactory
    plain = layers([int(width)] * 2)
    options = {"observation_scaler": scalers.StandardObservationScaler(), "batch_size": 256}
    options |= {"actor_encoder_factory": plain}
    if algorithm == "iql":  # with the paper's scale of rewards and decay of the actor's rate
        decay = d3rlpy.optimizers.CosineAnnealingLRFactory(T_max=int(updates))
        config = d3rlpy.algos.IQLConfig(
            reward_scaler=scalers.ReturnBasedRewardScaler(multiplier=1000.0),
            actor_optim_factory=d3rlpy.optimizers.AdamFactory(lr_scheduler_factory=decay),
            critic_encoder_factory=plain,
            value_encoder_factory=plain,
            **options,
        )
    else:  # with the penalties that purerl's has
        config = d3rlpy.algos.ReBRACConfig(
            critic_encoder_factory=layers([int(width)] * 2, use_layer_norm=True),
            actor_beta=0.001 if "HalfCheetah" in file else 0.1,
            critic_beta=0.01,
            **options,
        )
    agent, times = config.create(device="cpu:0"), []
    agent.fit(
        data,
        n_steps=int(updates),
        n_steps_per_epoch=int(updates),
        show_progress=False,
        logger_adapter=d3rlpy.logging.NoopAdapterFactory(),
        callback=lambda *_: times.append(time.perf_counter()),
    )
    agent.save_policy(policy)
    print((len(times) - 101) / (times[-1] - times[100]))


if __name__ == "__main__":
    main()
