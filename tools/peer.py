"""Prints Stable-Baselines3's steps a second on Pong, for benchmark.py.

    python tools/peer.py A2C DummyVecEnv 30

The network, batch and cadence are those of our classic settings.
"""

import sys
import time
from typing import Any


def main(algorithm: str, vector: str, seconds: str) -> None:
    import stable_baselines3 as sb3
    from stable_baselines3.common import env_util, vec_env

    games = env_util.make_atari_env(
        "ale_py:PongNoFrameskip-v4",
        n_envs=16 if algorithm == "A2C" else 1,
        seed=1,
        vec_env_cls=getattr(vec_env, vector),
    )
    stacked = vec_env.VecFrameStack(games, 4)
    if algorithm == "A2C":
        model = sb3.A2C("CnnPolicy", stacked, ent_coef=0.01, device="cpu")
    else:
        epsilon = {"exploration_initial_eps": 0.1, "exploration_final_eps": 0.1}
        replay = {"buffer_size": 100_000, "learning_starts": 500}
        model = sb3.DQN("CnnPolicy", stacked, **epsilon, **replay, device="cpu")
    model.learn(640)  # past the burn-in and the first slow updates
    start, before = time.monotonic(), model.num_timesteps

    def time_left(*_: Any) -> bool:
        return time.monotonic() - start < float(seconds)

    model.learn(10**9, callback=time_left, reset_num_timesteps=False)
    print((model.num_timesteps - before) / (time.monotonic() - start))
    stacked.close()


if __name__ == "__main__":
    main(*sys.argv[1:])
