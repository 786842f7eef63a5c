"""The built-in agents' settings for the envs on which they have been tuned, by env name pattern.

Every pattern that matches applies, in order, so "*" holds for all envs.
"""

from typing import Any

__all__ = ["CROSSQ", "DQN", "LEAN_CROSSQ", "MUZERO", "OFFLINE", "PPO", "PQN", "SAC", "TD3", "TDMPC2", "TQC"]

Presets = dict[str, dict[str, Any]]

ATARI = {
    "env_kwargs": {"frameskip": 1},
    "preprocessors": ["atari"],
    "clip_reward": True,
    "hidden": [],
    "steps": 10_000_000,
    "eval_every": 250_000,
    "eval_episodes": 5,
}
MINATAR = {"preprocessors": ["minatar"], "model": "grid", "hidden": [128], "eval_every": 100_000}


def for_each(patterns: str, settings: dict[str, Any]) -> Presets:
    return dict.fromkeys(patterns.split(), settings)


def lasting(steps: int) -> dict[str, Any]:
    return {"steps": steps, "beta_steps": steps}


MUJOCO = "Hopper-v* HalfCheetah-v* Walker2d-v* Ant-v* Humanoid-v* Swimmer-v*"

# The settings that the algorithms are usually run with. A preset that was tuned from them starts with them.
RAW = {"normalize_obs": False, "normalize_reward": False}
_USUAL_PPO = {"lr": 3e-4, "anneal_steps": 0, "epochs": 4, "gae_lambda": 0.95, "entropy_weight": 0.0, "kl_weight": 0.0}
_USUAL_DQN = RAW | {"anneal_steps": 0, "layer_norm": False, "huber": True}
_USUAL_REPLAY = RAW | {"anneal_steps": 0, "hidden": [256, 256], "batch_size": 256}
_USUAL_SOFT = _USUAL_REPLAY | {"temperature": 1.0, "target_entropy": -1.0}

GOALS = {"hindsight": "future", "gamma": 0.95}
SHORT = lasting(20_000) | {"eval_every": 2_000}
_SMALL_PENDULUM = SHORT | {"lr": 2e-3, "hidden": [64, 64], "gamma": 0.98, "layer_norm": False}
_BLIND_PENDULUM = _SMALL_PENDULUM | {"tau": 0.02, "batch_size": 128, "updates_per_step": 0.5, "anneal_steps": 20_000}
PROBE = {"lr": 2e-3, "gamma": 0.9}
CONTINUOUS: Presets = {
    "*": {"rollout_steps": 16, "updates_per_step": 1},
    "Pendulum-v*": SHORT,
    **for_each(MUJOCO, lasting(1_000_000)),
    "ProbeEnv": PROBE | {"tau": 0.1},
    **for_each("*Maze_* Fetch*", GOALS),
}

_PARTICLES: dict[str, Any] = _USUAL_PPO | {"envs_per_worker": 64, "rollout_steps": 25, "eval_episodes": 50}
_PARTICLES |= {"lr": 2e-3, "schedules": {"lr": "linear:0"}, "gamma": 0.8, "gae_lambda": 0.4, "epochs": 10}
_PARTICLES |= {"batch_size": 400, "entropy_weight": 0.03, "hidden": [128, 128], "activation": "relu"}
_LOCOMOTION = _USUAL_PPO | {"steps": 1_000_000, "anneal_steps": 1_000_000, "epochs": 10}
_TUNED_LOCOMOTION = _LOCOMOTION | {"rollout_steps": 256, "lr": 6e-4, "log_std": -0.5}
PPO: Presets = {
    "*": {"envs_per_worker": 8, "rollout_steps": 128, "eval_every": 50_000},
    "CartPole-v*": RAW
    | {"rollout_steps": 64, "gamma": 0.98, "gae_lambda": 0.8, "anneal_steps": 100_000}
    | {"lr": 2e-3, "entropy_weight": 0.0, "kl_weight": 0.0},
    "parmod/CartPoleNoVelocity": _USUAL_PPO
    | {"steps": 150_000, "anneal_steps": 150_000, "envs_per_worker": 16, "rollout_steps": 32}
    | {"lr": 1e-3, "epochs": 8, "hidden": [64], "activation": "relu"},
    **for_each("Acrobot-v* Pendulum-v*", {"steps": 200_000}),
    "LunarLander-v*": _USUAL_PPO | {"steps": 1_000_000, "gamma": 0.999, "gae_lambda": 0.98, "entropy_weight": 0.01},
    **for_each(MUJOCO, _LOCOMOTION | {"envs_per_worker": 4, "rollout_steps": 512, "batch_size": 64}),
    # A Walker2d can settle for a dive of 200 steps at gamma=0.99, and a Hopper for standing still at 0.995.
    **for_each("HalfCheetah-v* Walker2d-v*", _TUNED_LOCOMOTION | {"gamma": 0.995}),
    "Hopper-v*": _TUNED_LOCOMOTION,
    "parmod/BatchHalfCheetah": {"envs_per_worker": 32, "rollout_steps": 64, "batch_size": 128},
    "mpe2.simple_spread*": _PARTICLES | {"steps": 600_000},
    "mpe2.simple_speaker_listener*": _PARTICLES | {"steps": 200_000, "central_critic": True},
    "pettingzoo.classic.tictactoe*": _USUAL_PPO
    | RAW
    | {"steps": 400_000, "envs_per_worker": 32, "rollout_steps": 32, "self_play": 0.5}
    | {"lr": 1e-3, "entropy_weight": 0.1}
    | {"hidden": [128, 128], "activation": "relu"},
    # With less entropy, Breakout's policy hardens at a return of 6.
    "MinAtar/*": MINATAR
    | {"steps": 1_000_000, "anneal_steps": 1_000_000, "envs_per_worker": 32, "rollout_steps": 32, "lr": 2e-3}
    | {"epochs": 2, "gae_lambda": 0.8, "entropy_weight": 0.1, "activation": "relu", "normalize_obs": False}
    | {"kl_weight": 0.0},
    "ALE/*": ATARI | _USUAL_PPO | RAW | {"lr": 2.5e-4, "clip": 0.1, "entropy_weight": 0.01, "anneal_steps": 10_000_000},
}
"""The presets of PPO."""

PQN: Presets = {
    "*": {"envs_per_worker": 16, "rollout_steps": 16, "eval_every": 50_000},
    **for_each("CartPole-v* Acrobot-v*", {"steps": 200_000}),
    "MinAtar/*": MINATAR
    | {"steps": 1_000_000, "anneal_steps": 1_000_000, "envs_per_worker": 32, "epochs": 2, "explore_steps": 100_000}
    | RAW
    | {"beta2": 0.999, "rollout_steps": 32, "q_lambda": 0.65, "gap_weight": 0.0, "final_epsilon": 0.05},
    "ProbeEnv": {"lr": 2e-3, "gamma": 0.9},
}
"""The presets of PQN."""

DQN: Presets = {
    "*": {"rollout_steps": 64, "updates_per_step": 0.25, "buffer_size": 200_000},
    "CartPole-v*": lasting(50_000) | {"eval_every": 2_500},
    "parmod/CartPoleNoVelocity": _USUAL_DQN
    | lasting(100_000)
    | {"envs_per_worker": 4, "rollout_steps": 16, "updates_per_step": 0.125, "batch_size": 256, "hidden": [64, 64]}
    | {"lr": 2e-3, "anneal_steps": 100_000, "gamma": 0.98, "n_step": 5, "target_every": 256, "explore_steps": 8_000},
    "LunarLander-v*": lasting(200_000) | {"updates_per_step": 0.5, "n_step": 3},
    "BitFlip": _USUAL_DQN
    | GOALS
    | {
        "envs_per_worker": 16,
        "rollout_steps": 15,
        "updates_per_step": 1 / 6,
        "hidden": [256],
        "batch_size": 128,
        "target_every": 480,
        "final_epsilon": 0.1,
        "explore_steps": 10_000,
    },
    "MinAtar/*": MINATAR
    | RAW
    | lasting(1_000_000)
    | {"envs_per_worker": 32, "rollout_steps": 8, "updates_per_step": 1 / 64, "batch_size": 128, "buffer_size": 50_000}
    | {"anneal_steps": 1_000_000, "double": False, "huber": True, "n_step": 3, "target_every": 1_000}
    | {"warmup_steps": 5_000, "explore_steps": 100_000, "final_epsilon": 0.03},
    "ALE/*": ATARI
    | _USUAL_DQN
    | {
        "rollout_steps": 4,
        "beta_steps": 10_000_000,
        "log_every": 10_000,
        "lr": 1e-4,
        "batch_size": 32,
        "buffer_size": 1_000_000,
        "warmup_steps": 20_000,
        "frame_stack": 4,
        "n_step": 3,
        "target_every": 8_000,
        "final_epsilon": 0.01,
        "eval_epsilon": 0.001,
        "explore_steps": 250_000,
    },
}
"""The presets of DQN."""

_SOFT_LOCOMOTION = _USUAL_SOFT | lasting(1_000_000) | {"warmup_steps": 5_000}
_SLOW_TARGETS = _SOFT_LOCOMOTION | {"tau": 0.005, "layer_norm": False}
_SOFT: Presets = CONTINUOUS | {
    # With SAC's defaults, the cheetah can learn to run on its back.
    "HalfCheetah-v*": _SLOW_TARGETS | {"lr": 7e-4},
    "parmod/PendulumNoVelocity": _USUAL_SOFT | _BLIND_PENDULUM,
}
SAC: Presets = _SOFT | {
    # It solves the task in a fraction of the defaults' time.
    "Pendulum-v*": _USUAL_SOFT
    | _SMALL_PENDULUM
    | {"warmup_steps": 400, "batch_size": 64, "lr": 4e-3, "tau": 0.05, "temperature": 0.3},
    "CartPole-v*": lasting(50_000) | {"eval_every": 2_500, "updates_per_step": 0.5, "n_step": 3},
}
"""The presets of SAC."""

TQC: Presets = _SOFT | {"Hopper-v*": _SLOW_TARGETS | {"lr": 3e-4, "dropped_atoms": 5}}
"""The presets of TQC."""

TD3: Presets = CONTINUOUS | {
    "parmod/PendulumNoVelocity": RAW | _BLIND_PENDULUM | {"action_noise": 0.1, "saturation_weight": 0.0}
}
"""The presets of TD3."""

CROSSQ: Presets = CONTINUOUS | {
    **for_each(MUJOCO, _SOFT_LOCOMOTION | {"lr": 1e-3, "critic_hidden": [256, 256]}),
    "ProbeEnv": PROBE | {"critic_hidden": [32, 32]},
}
"""The presets of CrossQ."""

LEAN_CROSSQ: Presets = {
    "*": {"envs_per_worker": 4, "rollout_steps": 16, "updates_per_step": 0.5, "warmup_steps": 2_000}
    | {"hidden": [64, 64]},
    **for_each(MUJOCO, RAW | lasting(200_000) | {"anneal_steps": 0, "target_entropy": -1.0}),
    "ProbeEnv": PROBE | {"critic_hidden": [32, 32]},
}
"""The presets of LeanCrossQ."""

TDMPC2: Presets = {
    "*": CONTINUOUS["*"] | {"steps": 50_000, "eval_every": 5_000},
    # It solves the task in a few episodes.
    "Pendulum-v*": {"steps": 3_000, "eval_every": 200, "warmup_steps": 200, "updates_per_step": 4, "batch_size": 64}
    | {"hidden": [64, 64], "latent_size": 32, "lr": 2e-3, "gamma": 0.98, "tau": 0.05, "consistency_weight": 5}
    | {"entropy_weight": 0.003, "horizon": 5, "samples": 32, "iterations": 2},
    "ProbeEnv": PROBE | {"tau": 0.1},
    **for_each("*Maze_* Fetch*", GOALS),
}
"""The presets of TD-MPC2."""

MUZERO: Presets = {
    "*": {"envs_per_worker": 16, "rollout_steps": 16, "updates_per_step": 1 / 8},
    "CartPole-v*": RAW
    | {
        "eval_every": 5_000,
        "lr": 2e-3,
        "anneal_steps": 100_000,
        "gamma": 0.99,
        "hidden": [64],
        "latent_size": 32,
        "support": 10,
        "simulations": 8,
        "value_weight": 1.0,
    },
    "ProbeEnv": {"lr": 3e-3, "gamma": 0.9, "support": 3, "simulations": 4, "unroll": 2, "n_step": 2, "value_weight": 1},
    "ALE/*": ATARI
    | RAW
    | {
        "hidden": [256],
        "latent_size": 256,
        "n_step": 5,
        "updates_per_step": 1 / 32,
        "beta_steps": 10_000_000,
        "buffer_size": 500_000,
        "frame_stack": 4,
        "consistency_weight": 2.0,
        "value_prefix": True,
    },
}
"""The presets of MuZero."""

OFFLINE: Presets = {
    "*": {"rollout_steps": 20, "updates_per_step": 1, "warmup_steps": 0},
    # Logs have few columns and noisy rewards, which larger networks learn by heart.
    "a table": {"hidden": [64, 64], "lr": 1e-3, "anneal_steps": None, "weight_decay": 0.1},
}
"""The presets of BC, CQL, IQL and TD3+BC."""
