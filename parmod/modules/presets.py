"""Settings by env name pattern. Every pattern that matches applies, in order, so "*" holds an agent's job defaults."""

from typing import Any

Presets = dict[str, dict[str, Any]]

_ATARI = {
    "env_kwargs": {"frameskip": 1},
    "preprocessors": ["atari"],
    "clip_reward": True,
    "hidden": [],
    "steps": 10_000_000,
    "eval_every": 250_000,
    "eval_episodes": 5,
}


def _for_each(patterns: str, settings: dict[str, Any]) -> Presets:
    return dict.fromkeys(patterns.split(), settings)


def _lasting(steps: int) -> dict[str, Any]:
    return {"steps": steps, "beta_steps": steps}


_MUJOCO = "Hopper-v* HalfCheetah-v* Walker2d-v* Ant-v* Humanoid-v* Swimmer-v*"

PPO: Presets = {
    "*": {"envs_per_worker": 8, "rollout_steps": 128, "eval_every": 50_000},
    "CartPole-v*": {
        "rollout_steps": 64,
        "lr": 2e-3,
        "epochs": 8,
        "gamma": 0.98,
        "gae_lambda": 0.8,
        "anneal_steps": 100_000,
        "normalize_obs": False,
        "normalize_reward": False,
    },
    "Acrobot-v*": {"steps": 500_000, "lr": 1e-3, "gae_lambda": 0.94, "anneal_steps": 500_000},
    "Pendulum-v*": {
        "steps": 200_000,
        "lr": 1e-3,
        "epochs": 10,
        "batch_size": 128,
        "gamma": 0.98,
        "gae_lambda": 0.9,
        "anneal_steps": 200_000,
    },
    "LunarLander-v*": {"steps": 1_000_000, "gamma": 0.999, "gae_lambda": 0.98, "entropy_weight": 0.01},
    **_for_each(
        _MUJOCO,
        {
            "steps": 1_000_000,
            "envs_per_worker": 4,
            "rollout_steps": 512,
            "epochs": 10,
            "batch_size": 64,
            "anneal_steps": 1_000_000,
        },
    ),
    "ALE/*": _ATARI
    | {"lr": 2.5e-4, "clip": 0.1, "entropy_weight": 0.01, "normalize_reward": False, "anneal_steps": 10_000_000},
}

_GOALS = {"hindsight": "future", "gamma": 0.95, "lr": 1e-3}

DQN: Presets = {
    "*": {"rollout_steps": 64, "updates_per_step": 0.25, "buffer_size": 200_000},
    "CartPole-v*": {
        "steps": 50_000,
        "eval_every": 2_500,
        "updates_per_step": 0.5,
        "beta_steps": 50_000,
        "lr": 1e-3,
        "hidden": [128, 128],
        "n_step": 3,
        "target_every": 256,
        "explore_steps": 8_000,
        "anneal_steps": 50_000,
    },
    "Acrobot-v*": {
        "eval_every": 5_000,
        "lr": 6e-4,
        "hidden": [128, 128],
        "batch_size": 128,
        "n_step": 3,
        "target_every": 256,
        "explore_steps": 12_000,
        "anneal_steps": 100_000,
    },
    "LunarLander-v*": _lasting(200_000) | {"updates_per_step": 0.5, "lr": 6e-4, "batch_size": 128, "n_step": 3},
    "BitFlip": _GOALS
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
    "ALE/*": _ATARI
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

_PENDULUM = _lasting(20_000) | {"eval_every": 2_000, "lr": 2e-3, "hidden": [64, 64], "gamma": 0.98}
_PROBE = {"lr": 2e-3, "gamma": 0.9}
_CONTINUOUS: Presets = {
    "*": {"rollout_steps": 16, "updates_per_step": 1},
    "Pendulum-v*": _PENDULUM | {"tau": 0.02},
    **_for_each(_MUJOCO, _lasting(1_000_000) | {"warmup_steps": 5_000}),
    "ProbeEnv": _PROBE | {"tau": 0.1},
    **_for_each("*Maze_* Fetch*", _GOALS),
}
SAC: Presets = _CONTINUOUS | {
    "Pendulum-v*": _PENDULUM | {"warmup_steps": 400, "batch_size": 64, "lr": 4e-3, "tau": 0.05, "temperature": 0.3},
    "HalfCheetah-v*": _CONTINUOUS["HalfCheetah-v*"] | {"lr": 7e-4},
}
TD3: Presets = _CONTINUOUS
CROSSQ: Presets = _CONTINUOUS | {
    "Pendulum-v*": _PENDULUM | {"critic_hidden": [64, 64]},
    "ProbeEnv": _PROBE | {"critic_hidden": [32, 32]},
}

MUZERO: Presets = {
    "*": {"envs_per_worker": 16, "rollout_steps": 16, "updates_per_step": 1 / 8},
    "CartPole-v*": {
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
    "ALE/*": _ATARI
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
