"""What the built-in agents share, for copies and variants of them."""

from parmod.agents.common.central_critic import StateEncoder
from parmod.agents.common.critics import DiscreteCritic, TwinCritic, critic_loss
from parmod.agents.common.discrete_sac import SoftmaxActions
from parmod.agents.common.layer_norm import NormalisedMLP
from parmod.agents.common.q_learning import epsilon_choices, epsilon_greedy, q_estimates, value_of
from parmod.agents.common.quantiles import huber, quantile_loss

__all__ = [
    "DiscreteCritic",
    "NormalisedMLP",
    "SoftmaxActions",
    "StateEncoder",
    "TwinCritic",
    "critic_loss",
    "epsilon_choices",
    "epsilon_greedy",
    "huber",
    "q_estimates",
    "quantile_loss",
    "value_of",
]
