"""Small PettingZoo envs whose every reward is known, and jobs on them."""

import dataclasses

import numpy as np
from gymnasium.spaces import Box, Discrete
from pettingzoo import AECEnv, ParallelEnv

import parmod as pm
from tests.support.hierarchies import Keeper

SPREAD, LISTENER = "mpe2.simple_spread_v3:parallel_env", "mpe2.simple_speaker_listener_v4:parallel_env"
TICTACTOE = "pettingzoo.classic.tictactoe_v3:env"


class Shifts(ParallelEnv):
    """An episode has 5 steps. An agent sees [its number, the time], and the step to time t pays it 10 * number + t.

    early_1 leaves at time 2, and comes back at 4. late_2 joins at 1, and leaves at 4. boss_3 stays, and has 3 actions.
    """

    metadata = {"name": "shifts"}
    possible_agents = ["early_1", "late_2", "boss_3"]
    present = {"early_1": (0, 1, 4), "late_2": (1, 2, 3), "boss_3": (0, 1, 2, 3, 4)}

    def observation_space(self, agent):
        return Box(0, 9, (2,))

    def action_space(self, agent):
        return Discrete(3 if agent == "boss_3" else 2)

    def _seen(self, agents):
        return {agent: np.float32([agent[-1], self.time]) for agent in agents}

    def _arrive(self):
        self.agents = [agent for agent in self.possible_agents if self.time in self.present[agent]]

    def reset(self, seed=None, options=None):
        self.time = 0
        self._arrive()
        return self._seen(self.agents), {agent: {} for agent in self.agents}

    def step(self, actions):
        assert actions.keys() == set(self.agents)
        self.time += 1
        self._arrive()
        rewards = {agent: 10 * int(agent[-1]) + self.time for agent in actions}
        terminations = {agent: agent not in self.agents and self.time < 5 for agent in actions}
        infos = {agent: {"load": int(agent[-1])} for agent in actions}
        return (
            self._seen({*actions, *self.agents}),
            rewards,
            terminations,
            dict.fromkeys(actions, self.time == 5),
            infos,
        )


class StatefulShifts(Shifts):
    def state(self):
        return np.float32([100 + self.time])


class Turns(AECEnv):
    """Six moves, in the order below. Move t (from 1) pays each agent in the game `t * its worth`.

    An agent sees [its number, the moves so far]. Its mask allows action 0 and one other. The third move throws b_2 out,
    the fifth ends the game for c_3, and after the sixth a_1 runs out of time.
    """

    metadata = {"name": "turns"}
    possible_agents = ["a_1", "b_2", "c_3"]
    order = ("a_1", "b_2", "a_1", "c_3", "c_3", "a_1")
    worth = {"a_1": 1, "b_2": 10, "c_3": 100}
    spaces = Box(0, 9, (2,)), Discrete(3)

    def observation_space(self, agent):
        return self.spaces[0]

    def action_space(self, agent):
        return self.spaces[1]

    def observe(self, agent):
        return np.float32([agent[-1], self.time])

    def reset(self, seed=None, options=None):
        self.time, self.agents, self.agent_selection = 0, self.possible_agents[:], self.order[0]
        self.rewards, self._cumulative_rewards = dict.fromkeys(self.agents, 0), dict.fromkeys(self.agents, 0)
        self.terminations, self.truncations = dict.fromkeys(self.agents, False), dict.fromkeys(self.agents, False)
        self._inform()

    def _inform(self):
        self.infos = {agent: {"action_mask": np.int8([1, self.time % 2, 1 - self.time % 2])} for agent in self.agents}

    def step(self, action):
        agent = self.agent_selection
        if self.terminations[agent] or self.truncations[agent]:
            return self._was_dead_step(action)
        assert self.infos[agent]["action_mask"][action]
        self.time += 1
        self._cumulative_rewards[agent] = 0
        self.rewards = {own: self.time * self.worth[own] for own in self.agents}
        self._accumulate_rewards()
        self._inform()
        self.terminations |= {3: {"b_2": True}, 5: {"c_3": True}}.get(self.time, {})
        self.truncations["a_1"] = self.time == 6
        self.agent_selection = self.order[min(self.time, 5)]
        self._deads_step_first()


class Hands(ParallelEnv):
    """Two agents, 4 steps, and random observations. Each is paid its own action less the other's."""

    metadata = {"name": "hands"}
    possible_agents = ["player_0", "player_1"]
    spaces = Box(0, 1, (2,)), Discrete(1000)

    def __init__(self, render_mode=None):
        self.render_mode = render_mode

    def observation_space(self, agent):
        return self.spaces[0]

    def action_space(self, agent):
        return self.spaces[1]

    def _seen(self):
        return {agent: self.np_random.random(2, np.float32) for agent in self.possible_agents}

    def reset(self, seed=None, options=None):
        self.np_random, self.time, self.agents = np.random.default_rng(seed), 0, self.possible_agents[:]
        return self._seen(), {agent: {} for agent in self.agents}

    def step(self, actions):
        self.time += 1
        lead = int(actions["player_0"]) - int(actions["player_1"])
        ends = dict.fromkeys(self.agents, self.time == 4)
        self.agents = [] if self.time == 4 else self.agents
        return (
            self._seen(),
            {"player_0": lead, "player_1": -lead},
            ends,
            dict.fromkeys(ends, False),
            {own: {} for own in ends},
        )

    def render(self):
        return np.full((16, 16, 3), 60 * self.time, np.uint8)


class Obedient(Keeper):
    """Takes the last action that is allowed. Its column `step` counts its agent's moves, and `paid` is ctx.reward."""

    def act(self, obs, ctx):
        ctx.carry = ctx.carry + 1
        action = ctx.carry % 2 if ctx.mask is None else (ctx.mask * np.arange(ctx.mask.shape[1])).argmax(1)
        return {"action": action, "step": ctx.carry, "paid": ctx.reward}


class Central(Obedient):
    @dataclasses.dataclass(frozen=True)
    class Config:
        central_critic: bool = True


_SHAPE = {"workers": 2, "envs_per_worker": 2, "rollout_steps": 7, "steps": 280, "eval_every": 0, "batch_size": 14}


def self_play_job(env=TICTACTOE):
    return pm.Job(env, {"agent": "ppo"}, self_play=0.6, pool_size=2, pool_every=50, hidden=[8], epochs=1, **_SHAPE)


def mixed_job(env=LISTENER):
    speaker = pm.module("dqn", warmup_steps=56, updates_per_round=2, buffer_size=150, explore_steps=100, n_step=2)
    listener = pm.module("ppo", central_critic=True, epochs=1, memory="gru", memory_size=8, schedule_steps=280)
    return pm.Job(env, {"speaker": speaker, "listener": listener}, hidden=[8], **_SHAPE)
