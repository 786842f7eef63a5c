"""The built-in agents and helper modules."""

import parmod.modules  # noqa: F401 (first, because it checks Keras's backend before TensorFlow loads)
from parmod.agents.crossq import CrossQ, LeanCrossQ
from parmod.agents.dqn import DQN
from parmod.agents.forward_model import ForwardModel
from parmod.agents.muzero.agent import MuZero
from parmod.agents.offline.bc import BC
from parmod.agents.offline.cql import CQL
from parmod.agents.offline.iql import IQL
from parmod.agents.offline.td3bc import TD3BC
from parmod.agents.ppo import PPO
from parmod.agents.pqn import PQN
from parmod.agents.sac import SAC
from parmod.agents.task_selector import TaskSelector
from parmod.agents.td3 import TD3
from parmod.agents.tdmpc2.agent import TDMPC2
from parmod.agents.tqc import TQC

__all__ = [
    "BC",
    "CQL",
    "DQN",
    "IQL",
    "PPO",
    "PQN",
    "SAC",
    "TD3",
    "TD3BC",
    "TDMPC2",
    "TQC",
    "CrossQ",
    "ForwardModel",
    "LeanCrossQ",
    "MuZero",
    "TaskSelector",
]
