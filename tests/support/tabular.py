"""Small tasks in which every policy's value is known exactly, and their logs as tables."""

import numpy as np
import pandas as pd


class TabularTask:
    """`transitions` and `rewards` are `[state, action, next state]`, and a policy is `[state, action]`."""

    episodes, share, temperature = 2_000, 0.3, 1.0
    features, reward_noise = None, 0.0

    def __init__(self, transitions, rewards, start, logging, *, horizon, ends=()):
        self.transitions, self.rewards, self.start, self.logging = transitions, rewards, start, logging
        self.horizon, self.goes_on = horizon, ~np.isin(np.arange(len(start)), ends)
        self.mean_rewards = (transitions * rewards).sum(-1)

    def _q_values(self, values_of):
        values = np.zeros(len(self.start))
        for _ in range(self.horizon):
            q = self.mean_rewards + self.transitions @ (values * self.goes_on)
            values, before = values_of(q), values
            if np.abs(values - before).max() < 1e-10:
                break
        return q

    def value(self, policy):
        return float(self.start @ (policy * self._q_values(lambda q: (policy * q).sum(1))).sum(1))

    def tilted(self, temperature):
        """The logging policy, leaning to the actions of high value, or with a negative temperature to the others."""
        scores = self._q_values(lambda q: (self.logging * q).sum(1)) / temperature
        policy = self.logging * np.exp(scores - scores.max(1, keepdims=True))
        return policy / policy.sum(1, keepdims=True)

    def mixed_with_extreme(self, sign):
        """In `share` of the steps it takes the action that is best at the start, or with -1 the worst."""
        q = sign * self._q_values(lambda q: sign * (sign * q).max(1))
        return (1 - self.share) * self.logging + self.share * np.eye(q.shape[1])[q.argmax(1)]

    def log(self, seed, episodes=None):
        """A DataFrame whose episodes are interleaved, and its `columns`."""
        rng, episode = np.random.default_rng(seed), np.arange(episodes or self.episodes)

        def drawn(probabilities):
            sums = probabilities.cumsum(-1)
            return (rng.random((len(episode), 1)) * sums[..., -1:] > sums).sum(1)

        state, parts = drawn(self.start), []
        while len(episode) and len(parts) < self.horizon:
            action = drawn(self.logging[state])
            following = drawn(self.transitions[state, action])
            reward = self.rewards[state, action, following] + self.reward_noise * rng.standard_normal(len(state))
            row = {"id": episode, "step": len(parts), "state": state, "action": action, "reward": reward}
            parts.append(pd.DataFrame(row | {"p": self.logging[state, action]}))
            episode, state = episode[self.goes_on[following]], following[self.goes_on[following]]
        log = pd.concat(parts, ignore_index=True)
        columns = {"action": "action", "reward": "reward", "episode": "id", "order": "step", "probability": "p"}
        if self.features is None:
            return log, columns | {"obs": "state", "categories": "state"}
        return log.join(pd.DataFrame(self.features[log["state"]]).add_prefix("x")), columns | {"obs": "state,x*"}

    @staticmethod
    def as_function(policy):
        return lambda row: policy[int(row["state"])]


def offers():
    """A bandit: one of four offers for each of five kinds of customer, whose rare purchases differ in size."""
    rng = np.random.default_rng(0)
    chances = rng.uniform(0.02, 0.3, (7, 4))
    transitions, rewards = np.zeros((2, 7, 4, 7))
    transitions[..., 5], transitions[..., 6], rewards[..., 5] = chances, 1 - chances, [10, 20, 15, 40]
    logging = 0.2 / 4 + 0.8 * rng.dirichlet(np.ones(4), 7)
    task = TabularTask(transitions, rewards, np.array([0.2] * 5 + [0, 0]), logging, horizon=1, ends=(5, 6))
    task.share, task.temperature = 1.0, 2.0
    return task


def machine():
    """For 8 days, run a machine that wears out, or repair it. The log repairs too late."""
    wear = np.arange(4)
    transitions, rewards = np.zeros((2, 4, 2, 4))
    np.add.at(transitions[:, 0], (wear, wear), 0.5)
    np.add.at(transitions[:, 0], (wear, np.minimum(wear + 1, 3)), 0.5)
    transitions[:, 1, 0], rewards[:, 0], rewards[:, 1] = 1, np.array([[100], [70], [20], [-40]]), -20
    repairs = np.array([0.15, 0.25, 0.35, 0.6])
    task = TabularTask(transitions, rewards, np.array([0.6, 0.4, 0, 0]), np.stack([1 - repairs, repairs], 1), horizon=8)
    task.share, task.temperature, task.reward_noise = 0.6, 100.0, 20.0
    return task
