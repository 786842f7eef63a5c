"""What the built-in agents share, for copies and variants of them."""

from parmod.agents.common.central_critic import StateEncoder
from parmod.agents.common.configs import ReplayConfig, RolloutConfig, explore_steps_setting, layer_norm_setting
from parmod.agents.common.critics import DiscreteCritic, TwinCritic, critic_loss
from parmod.agents.common.discrete_sac import SoftmaxActions
from parmod.agents.common.layer_norm import NormalisedMLP, q_head
from parmod.agents.common.q_learning import epsilon_at, epsilon_greedy, epsilon_ranks, q_estimates, value_of
from parmod.agents.common.quantiles import huber, quantile_loss
from parmod.utils.findings import refuse_if_given

__all__ = [
    "DiscreteCritic",
    "NormalisedMLP",
    "ReplayConfig",
    "RolloutConfig",
    "SoftmaxActions",
    "StateEncoder",
    "TwinCritic",
    "critic_loss",
    "epsilon_at",
    "epsilon_greedy",
    "epsilon_ranks",
    "explore_steps_setting",
    "huber",
    "layer_norm_setting",
    "q_estimates",
    "q_head",
    "quantile_loss",
    "refuse_if_given",
    "value_of",
]
