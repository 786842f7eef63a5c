"""The defaults that the built-in agents share. They are tuned on the tasks of `benchmarks.untuned`."""

from dataclasses import dataclass

from parmod.modules.normalizer import NormalizationConfig
from parmod.modules.off_policy import OffPolicyAgent
from parmod.modules.on_policy import OnPolicyAgent
from parmod.modules.returns import anneal_steps_setting
from parmod.utils import limits
from parmod.utils.settings import setting


@dataclass(frozen=True)
class ReplayConfig(NormalizationConfig, OffPolicyAgent.Config):
    """Of DQN, SAC, TD3 and their kin."""

    lr: float = setting(1e-3, "Adam's learning rate", above=0)
    anneal_steps: int | None = anneal_steps_setting(None)
    hidden: tuple[int, ...] = setting((128, 128), "layer sizes of each network", low=1, high=limits.WIDTH)
    batch_size: int = setting(128, "transitions in a minibatch", low=1, high=limits.BATCH)


@dataclass(frozen=True)
class RolloutConfig(NormalizationConfig, OnPolicyAgent.Config):
    """Of PPO and PQN."""

    anneal_steps: int | None = anneal_steps_setting(None)


def layer_norm_setting() -> bool:
    """The field `layer_norm` of an agent with critics."""
    return setting(True, "apply layer normalisation before each hidden ReLU of the Q-networks")


def explore_steps_setting() -> int | None:
    """The field `explore_steps` of an epsilon-greedy agent."""
    return setting(None, "env steps over which epsilon decays; none is a tenth of the job's, up to 250k", low=1)
