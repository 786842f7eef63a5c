"""Stable-Baselines3's side. It runs in that library's own environment, so it imports nothing of parmod."""

from collections.abc import Callable
from typing import Any

from gymnasium.wrappers import FlattenObservation

from benchmarks.untuned.task import Task


def train(task: type[Task], agent: str, steps: int, seed: int, *, normalized: bool) -> Callable[[Any], Any]:
    """Observations are flattened, since its image network takes no small boards."""
    import sb3_contrib
    import stable_baselines3 as sb3
    import torch
    from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

    torch.set_num_threads(1)
    flat = FlattenObservation(task())
    envs: Any = DummyVecEnv([lambda: flat])
    envs = VecNormalize(envs) if normalized else envs
    kinds = {"ppo": sb3.PPO, "dqn": sb3.DQN, "sac": sb3.SAC, "td3": sb3.TD3}
    kinds |= {"tqc": sb3_contrib.TQC, "crossq": sb3_contrib.CrossQ}
    model = kinds[agent]("MlpPolicy", envs, seed=seed, device="cpu").learn(steps)

    def policy(obs: Any) -> Any:
        obs = flat.observation(obs)
        return model.predict(envs.normalize_obs(obs) if normalized else obs, deterministic=True)[0]

    return policy
