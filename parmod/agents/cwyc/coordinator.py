"""The acting module. It learns nothing: it follows the planner's chain of tasks, and calls each task's policy."""

import itertools
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from parmod.agents.cwyc.layout import own_position, policy_input, shape_of
from parmod.modules.agent import Agent
from parmod.modules.base import Batch, RoundInfo
from parmod.modules.context import Context
from parmod.utils.errors import UsageError
from parmod.utils.nest import Nest
from parmod.utils.settings import setting
from parmod.utils.spaces import Spec


class Coordinator(Agent):
    """Follows the plan, and calls each task's policy with a sub-goal.

    A plan is stored from its end: `plan[0]` is the env's task, and `stage` counts down to it.
    """

    @dataclass(frozen=True)
    class Config:
        tolerance: float = setting(0.7, "a sub-goal is reached after two observations this near to it", above=0)
        refresh_steps: int = setting(5, "steps between two proposals of a sub-goal", low=1)
        distance_cost: float = setting(0.1, "what a policy pays in each step for each unit of distance", low=0)
        success_reward: float = setting(10.0, "what it gets for reaching its goal", low=0)
        subgoals: Literal["learned", "given"] = setting("learned", "given aims at the next task's thing")

    delegates_to = ("policy_*",)

    def __init__(self, scope: str, spec: Spec, config: Config | None = None) -> None:
        super().__init__(scope, spec, config)
        self.tasks, self.coordinates = shape_of(spec)

    def initial_carry(self) -> Nest:
        return {
            "plan": np.zeros(self.tasks, np.int32),
            "stage": np.int32(0),
            "stage_steps": np.int32(0),
            "steps": np.int32(0),
            "subgoal": np.zeros(self.coordinates, np.float32),
            "was_inside": np.False_,
            "entry": np.zeros((self.tasks, self.coordinates), np.float32),
        }

    def act(self, obs: Nest, ctx: Context) -> dict[str, Any]:
        carry, rows = ctx.carry, np.arange(len(ctx.first))
        if ctx.first.all():
            self._require_modules(set(ctx.modules))
        plan, stage, subgoal = carry["plan"], carry["stage"], carry["subgoal"]
        moves_on = carry["was_inside"] & (stage > 0) & self._is_inside(obs, plan[rows, stage], subgoal)
        stage -= moves_on
        for row in ctx.first.nonzero()[0]:
            chain = ctx.modules["planner"].plan(int(obs["task"][row]), ctx)
            plan[row], stage[row] = chain + chain[-1:] * (self.tasks - len(chain)), len(chain) - 1
        begins, subtask = moves_on | ctx.first, plan[rows, stage]
        carry["stage_steps"][begins], carry["entry"][begins] = 0, obs["positions"][begins]
        subgoal[stage == 0] = obs["goal"][stage == 0]
        for row in ((stage > 0) & (carry["stage_steps"] % self.config.refresh_steps == 0)).nonzero()[0]:
            subgoal[row] = self._subgoal(obs, row, plan[row, stage[row] - 1 :].tolist(), ctx)
        carry["was_inside"] = self._is_inside(obs, subtask, subgoal)
        carry["stage_steps"] += 1
        carry["steps"] += 1

        inputs, space = policy_input(obs, subtask, subgoal), self.spec.action
        action = np.zeros((len(rows), *space.shape), space.dtype)
        for task in set(subtask.tolist()):
            action[subtask == task] = ctx.call(f"policy_{task}", inputs, subtask == task)["action"]
        return {
            "action": action,
            "subtask": subtask,
            "subgoal": subgoal,
            "previous_task": plan[rows, np.minimum(stage + 1, self.tasks - 1)],  # the same one, if there was none
            "last_link": plan[:, min(1, self.tasks - 1)],
            "entry": carry["entry"],
            "episode_steps": carry["steps"],
        }

    def _require_modules(self, scopes: set[str]) -> None:
        pairs = itertools.permutations(range(self.tasks), 2) if self.config.subgoals == "learned" else ()
        needed = {"planner", *(f"policy_{task}" for task in range(self.tasks)), *(f"subgoal_{j}_{i}" for j, i in pairs)}
        if lacking := needed - scopes:
            raise UsageError(f"The env has {self.tasks} tasks, so the job needs the module {min(lacking)} too.")
        if idle := {scope for scope in scopes - needed if scope.startswith("policy_")}:
            raise UsageError(f"The env has {self.tasks} tasks, so {min(idle)} would never be called.")

    def _subgoal(self, obs: Nest, row: int, chain: list[int], ctx: Context) -> np.ndarray:
        """`chain` is the next task, this one and those before it."""
        following, task, *_ = chain
        positions, space = obs["positions"][row], self.spec.obs["goal"]
        if self.config.subgoals == "given":
            return positions[following]
        proposal = ctx.modules[f"subgoal_{task}_{following}"].propose(positions, sorted(set(chain[1:])))
        return obs["goal"][row] if proposal is None else np.clip(proposal, space.low, space.high)

    def _distance(self, obs: Nest, task: np.ndarray, goal: np.ndarray) -> np.ndarray:
        return np.sqrt(np.square(own_position(obs, task) - goal).sum(-1))

    def _is_inside(self, obs: Nest, task: np.ndarray, goal: np.ndarray) -> np.ndarray:
        return self._distance(obs, task, goal) <= self.config.tolerance

    def annotate(self, batch: Batch) -> Batch:
        """For the env's own task, the env says what counts as reached."""
        aim, config = (batch["subtask"], batch["subgoal"]), self.config
        has_stayed = self._is_inside(batch["obs"], *aim) & self._is_inside(batch["next_obs"], *aim)
        achieved = np.where(batch["subtask"] == batch["obs"]["task"], batch["terminated"], has_stayed)
        reward = config.success_reward * achieved - config.distance_cost * self._distance(batch["next_obs"], *aim)
        return {"achieved": achieved, "subreward": reward.astype(np.float32)}

    def store_transitions(self, batch: Batch, info: RoundInfo) -> None:
        pass

    def train(self) -> None:
        pass
