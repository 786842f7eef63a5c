"""Plays a trained policy and its stand-ins on the same episodes of the job's evaluation env."""

import dataclasses
from typing import NamedTuple

import numpy as np

from parmod.modules.agent import Agent
from parmod.runtime.loop import code_digests
from parmod.runtime.trained.evaluation import Evaluation
from parmod.runtime.trained.trained_job import Trained
from parmod.runtime.workers.limits import Cost
from parmod.utils.errors import UsageError
from parmod.utils.seeding import derive_seed

# So that an env which never ends does not hold up an export. Such a job is likely to have no evaluations.
_CUT, _CUT_IF_EVALUATED = 2_000, 30_000
_MOST_EPISODES = 1_000


class Outcome(NamedTuple):
    returns: np.ndarray  # of each episode
    costs: dict[str, Cost]
    mean_length: float
    cut_episodes: int


class Arena:
    def __init__(self, trained: Trained) -> None:
        self._evaluation = Evaluation(trained, 1, None, {})
        resolved = self._evaluation.resolved
        if resolved.eval_team and not resolved.eval_team.agents_of(trained.resolved.acting_scope):
            resolved = dataclasses.replace(resolved, eval_team=resolved.team)  # eval_policies leaves it nobody to play
        config = resolved.config
        if not (config.eval_max_steps or config.constraints):  # a cut would hide an episode's later costs
            config = dataclasses.replace(config, eval_max_steps=_CUT_IF_EVALUATED if config.eval_every else _CUT)
        self._trained, self._resolved = trained, dataclasses.replace(resolved, config=config)
        self._evaluator = trained.evaluator(self._resolved, 1, "export")

    def episodes_for(self, steps: int, mean_length: float) -> int:
        return max(min(int(steps / mean_length), _MOST_EPISODES), self._resolved.config.eval_episodes)

    def play(self, player: Agent, episodes: int, purpose: str) -> Outcome:
        """Each `purpose` has episodes of its own."""
        trained, scope = self._trained, self._trained.resolved.acting_scope
        self._evaluator.episodes = episodes
        self._evaluator.substitute(scope, player)
        with code_digests.running(self._resolved):
            scores = trained.play(self._evaluator, seed=derive_seed(self._resolved.config.seed, purpose))
        if "cut_episodes" in scores and trained.resolved.config.constraints:
            raise UsageError("Some episodes did not end, so they cannot show the constraints to be kept.")
        returns = scores["returns"]
        if team := self._resolved.eval_team:
            of_agents = np.array([scores["agent_returns"][agent] for agent in team.agents_of(scope)], float)
            returns = np.nan_to_num(of_agents).mean(0)
        costs = self._evaluation.costs(scores, self._evaluator.keys_seen, trained.resolved.config.constraints)
        return Outcome(np.array(returns), costs, scores["mean_length"], scores.get("cut_episodes", 0))
