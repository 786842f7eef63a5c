"""Stable-Baselines3, sb3-contrib and SBX, for speed.py. It runs in the peers' venv, and does not import parmod.

peer_side.py serve LIBRARY THREADS: times each "WORKLOAD STEPS" line of its input
peer_side.py solve LIBRARY THREADS AGENT ENV SEED BAR EVERY: exits once an evaluation reaches BAR
"""

import importlib
import os
import sys
import time

import gymnasium as gym

verb, library, threads, *rest = sys.argv[1:]
if library == "sbx":
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: int(threads)])  # XLA sizes its pool by this
peer = importlib.import_module(library)
importlib.import_module("torch").set_num_threads(int(threads))
make_vec_env = importlib.import_module("stable_baselines3.common.env_util").make_vec_env

WIDE = {"policy_kwargs": {"net_arch": [256, 256]}}
DQN = {"batch_size": 64, "train_freq": 256, "gradient_steps": 128, "buffer_size": 100_000} | WIDE
STEADY = {"learning_starts": 256, "target_update_interval": 500, "exploration_fraction": 1e-6}
PPO = {"n_steps": 128, "n_epochs": 4, "batch_size": 256}
LSTM = PPO | {"policy_kwargs": {"lstm_hidden_size": 64}}
# name: (agent, env, envs, settings). PPO's default networks are separate 2x64 ones in both libraries.
WORKLOADS = {
    "ppo": ("PPO", "CartPole-v1", 8, PPO),
    "ppo-lstm": ("RecurrentPPO", "CartPole-v1", 8, LSTM),
    # RecurrentPPO takes PyTorch's fused LSTM only where no episode begins, so this is its best case.
    "ppo-lstm-long": ("RecurrentPPO", lambda: gym.make("MountainCar-v0", max_episode_steps=10**5), 8, LSTM),
    "dqn": ("DQN", "CartPole-v1", 1, DQN | STEADY),
    "dqn-short": ("DQN", "CartPole-v1", 1, DQN | STEADY | {"train_freq": 4, "gradient_steps": 1}),
    "sac": ("SAC", "HalfCheetah-v5", 1, {"batch_size": 256, "learning_starts": 16} | WIDE),
}
WORKLOADS["ppo-pong"] = "PPO", "ALE/Pong-v5", 8, PPO
ATARI_DQN = {"batch_size": 32, "train_freq": 4, "gradient_steps": 1, "buffer_size": 10_000, "max_grad_norm": 10}
WORKLOADS["dqn-pong"] = "DQN", "ALE/Pong-v5", 1, ATARI_DQN | STEADY


def atari_envs(name, count):
    import ale_py  # noqa: F401
    from stable_baselines3.common import env_util, vec_env

    return vec_env.VecFrameStack(env_util.make_atari_env(name, count, env_kwargs={"frameskip": 1}), 4)


def falling(start):
    """RL Zoo's linear schedule over 100k steps. SBX compiles its rates in, so it keeps the first value."""
    return start if library == "sbx" else lambda share_left: start * share_left


# (agent, env): (envs, steps, settings), as tuned in RL Zoo 2.9.2.
ZOO = {
    ("PPO", "CartPole-v1"): (
        8,
        100_000,
        {"n_steps": 32, "batch_size": 256, "gae_lambda": 0.8, "gamma": 0.98, "n_epochs": 20}
        | {"learning_rate": falling(1e-3), "clip_range": falling(0.2)},
    ),
    ("DQN", "CartPole-v1"): (
        1,
        50_000,
        DQN
        | {"learning_rate": 2.3e-3, "learning_starts": 1000, "target_update_interval": 10}
        | {"exploration_fraction": 0.16, "exploration_final_eps": 0.04},
    ),
    ("PPO", "Pendulum-v1"): (
        4,
        100_000,
        {"n_steps": 1024, "gamma": 0.9, "learning_rate": 1e-3}
        | ({} if library == "sbx" else {"use_sde": True, "sde_sample_freq": 4}),
    ),
    ("SAC", "Pendulum-v1"): (1, 20_000, {"learning_rate": 1e-3}),
}
CHEETAH = {"learning_starts": 10_000}
ZOO |= {(agent, "HalfCheetah-v5"): (1, 1_000_000, CHEETAH) for agent in ("SAC", "TQC", "CrossQ")}
# Not Zoo's: SBX's own critics for CrossQ are 1,024 wide, which suits a GPU.
ZOO["CrossQ-256", "HalfCheetah-v5"] = 1, 1_000_000, CHEETAH | WIDE
LEAN = {"learning_starts": 2_000, "learning_rate": 2e-3, "batch_size": 128, "ent_coef": "auto_0.1"}
LEAN |= {"train_freq": 16, "gradient_steps": 32, "policy_kwargs": {"net_arch": {"pi": [64, 64], "qf": [128, 128]}}}
ZOO["CrossQ-lean", "HalfCheetah-v5"] = 4, 1_000_000, LEAN  # the settings of parmod's lean_crossq


def serve():
    models = {}
    for line in sys.stdin:
        name, steps = line.split()
        if name not in models:
            agent, env, count, settings = WORKLOADS[name]
            policy = "MlpLstmPolicy" if agent == "RecurrentPPO" else "MlpPolicy"
            policy, make = ("CnnPolicy", atari_envs) if name.endswith("pong") else (policy, make_vec_env)
            models[name] = getattr(peer, agent)(policy, make(env, count), seed=0, **settings)
        began, before = time.perf_counter(), models[name].num_timesteps
        models[name].learn(int(steps), reset_num_timesteps=False, log_interval=None)
        print("rate", (models[name].num_timesteps - before) / (time.perf_counter() - began), flush=True)


def solve(agent, env, seed, bar, every):
    from stable_baselines3.common import callbacks

    count, steps, settings = ZOO[agent, env]
    build = getattr(peer, agent.partition("-")[0])
    model = build("MlpPolicy", make_vec_env(env, count, int(seed)), seed=int(seed), **settings)
    stop = callbacks.StopTrainingOnRewardThreshold(float(bar))
    evaluation = callbacks.EvalCallback(make_vec_env(env, 10, 1000 + int(seed)), stop, None, 10, int(every) // count)
    model.learn(steps, evaluation)
    sys.exit(int(evaluation.best_mean_reward < float(bar)))


{"serve": serve, "solve": solve}[verb](*rest)
