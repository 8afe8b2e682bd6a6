"""Stable-Baselines3, for benchmark.py: its steps a second on Pong, or its run to a score.

    python benchmarks/peer.py A2C DummyVecEnv 30
    python benchmarks/peer.py DQN CartPole-v1 60 475 1
    python benchmarks/peer.py RecurrentPPO popgym:popgym-RepeatFirstEasy-v0 80 1

On Pong the network, batch and cadence are those of our classic settings. The second form gives the
seconds allowed, the score and the seed, and uses the settings of rl-baselines3-zoo. The third
trains sb3-contrib's RecurrentPPO for so many seconds with a seed, and prints its evaluation.
"""

import sys
import time
from typing import Any

ZOO: dict[tuple[str, str], tuple[int, dict[str, Any]]] = {  # the steps of a run, and its settings
    ("A2C", "CartPole-v1"): (500_000, {"ent_coef": 0.0}),
    ("A2C", "LunarLander-v3"): (
        200_000,
        {"gamma": 0.995, "ent_coef": 1e-5, "learning_rate": lambda left: 8.3e-4 * left},
    ),
    ("DQN", "CartPole-v1"): (
        50_000,
        {
            "learning_rate": 2.3e-3,
            "batch_size": 64,
            "buffer_size": 100_000,
            "learning_starts": 1_000,
            "target_update_interval": 10,
            "train_freq": 256,
            "gradient_steps": 128,
            "exploration_fraction": 0.16,
            "exploration_final_eps": 0.04,
            "policy_kwargs": {"net_arch": [256, 256]},
        },
    ),
    ("DQN", "LunarLander-v3"): (
        100_000,
        {
            "learning_rate": 6.3e-4,
            "batch_size": 128,
            "buffer_size": 50_000,
            "learning_starts": 0,
            "target_update_interval": 250,
            "train_freq": 4,
            "gradient_steps": -1,
            "exploration_fraction": 0.12,
            "exploration_final_eps": 0.1,
            "policy_kwargs": {"net_arch": [256, 256]},
        },
    ),
}


def run_to_score(algorithm: str, env_id: str, seconds: str, score: str, seed: str) -> None:
    """Prints "reached" if the last 20 training episodes came to average the score in time."""
    start = time.monotonic()
    import stable_baselines3 as sb3
    from stable_baselines3.common import env_util

    steps, settings = ZOO[algorithm, env_id]
    envs = env_util.make_vec_env(env_id, n_envs=8 if algorithm == "A2C" else 1, seed=int(seed))
    model = getattr(sb3, algorithm)(
        "MlpPolicy", envs, seed=int(seed), device="cpu", stats_window_size=20, **settings
    )

    def reached() -> bool:
        returns = [episode["r"] for episode in model.ep_info_buffer]
        return len(returns) == 20 and sum(returns) / 20 >= float(score)

    model.learn(steps, lambda *_: not reached() and time.monotonic() - start < float(seconds))
    print("reached" if reached() else "stopped")


def recurrent_ppo(_algorithm: str, env_id: str, seconds: str, seed: str) -> None:
    start = time.monotonic()
    import sb3_contrib
    import torch
    from gymnasium.wrappers import FlattenObservation  # its LSTM fails on a MultiDiscrete
    from stable_baselines3.common import env_util, evaluation, vec_env

    torch.set_num_threads(1)
    envs = env_util.make_vec_env(env_id, n_envs=8, seed=int(seed), wrapper_class=FlattenObservation)
    model = sb3_contrib.RecurrentPPO(
        "MlpLstmPolicy",
        vec_env.VecNormalize(envs, norm_obs=False),
        learning_rate=2e-3,
        batch_size=256,
        n_epochs=4,
        gae_lambda=0.8,
        policy_kwargs={"lstm_hidden_size": 64},
        seed=int(seed),
        device="cpu",
    )
    model.learn(10**9, lambda *_: time.monotonic() - start < float(seconds))
    score, _ = evaluation.evaluate_policy(model, envs, n_eval_episodes=100)
    print(f"{score:.3g} after {model.num_timesteps:,} steps")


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
    forms: dict[int, Any] = {4: main, 5: recurrent_ppo, 6: run_to_score}
    forms[len(sys.argv)](*sys.argv[1:])
