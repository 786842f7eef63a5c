"""CrossQ with settings for wall time on a CPU: narrow networks, small batches, and an update every second step."""

from parmod.agents.crossq import CrossQ
from parmod.agents.presets import MUJOCO, PROBE, Presets, for_each, lasting

PRESETS: Presets = {
    "*": {"envs_per_worker": 4, "rollout_steps": 16, "updates_per_step": 0.5, "warmup_steps": 2_000}
    | {"hidden": [64, 64], "critic_hidden": [128, 128], "batch_size": 128, "lr": 2e-3, "temperature": 0.1},
    **for_each(MUJOCO, lasting(200_000)),
    "ProbeEnv": PROBE | {"critic_hidden": [32, 32]},
}


class LeanCrossQ(CrossQ):
    """CrossQ tuned to reach a good policy soon on a CPU, and not the best one in the end."""

    presets = PRESETS
