"""Shares recorded episodes out among a job's modules, by playing them to its replicas as a worker's envs would."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from typing import Any, NamedTuple

import numpy as np

from parmod.datasets.dataset import StepFile
from parmod.datasets.lanes import Lanes, Passes, Recorded, read_steps
from parmod.envs.multi_agent.team_group import LIVE, side_by_side, with_state_apart
from parmod.modules.base import Batch
from parmod.modules.calls import Steps
from parmod.runtime.config.resolved import ResolvedJob
from parmod.runtime.workers.module_view import annotated_alone
from parmod.runtime.workers.replicas import Replicas, Weights
from parmod.runtime.workers.streams import stream_of
from parmod.runtime.workers.team_replicas import TeamReplicas
from parmod.utils import nest
from parmod.utils.context import job_context
from parmod.utils.errors import UsageError
from parmod.utils.seeding import GlobalStream, derive_seed

_MOST_LANES, _BATCHES_AT_ONCE = 256, 16


class Share(NamedTuple):
    """The episodes that the modules `scopes` learn from, in batches of `width` lanes.

    `owner` is the policy or called module whose own steps they are, or None if they are the job's.
    """

    steps: StepFile
    episodes: np.ndarray
    scopes: list[str]
    width: int
    has_memory: bool
    owner: str | None = None

    def lanes(self, width: int | None = None) -> Lanes:
        return Lanes(self.steps, self.episodes, width or self.width, with_previous=self.has_memory)

    def passes(self, seed: int) -> Passes:
        return Passes(self.steps, self.episodes, self.width, seed, with_previous=self.has_memory)


class _RecordedEnvs:
    """Stands in for a group of envs, and takes the steps of a batch whatever the actions are."""

    first_row, info_keys = 0, ()

    def __init__(self, batch: Batch, roster: Any) -> None:
        self._steps = (nest.rows_at(batch, time) for time in range(len(batch["reward"])))
        self.count, self.roster = batch["reward"].shape[1], roster
        self.versions = np.full((self.count, len(roster.agents) if roster else 0), LIVE)

    def begin_step(self) -> None:
        self._step = step = next(self._steps)
        self.obs, self.mask, self.ended = step["obs"], step.get("mask"), step["first"]

    def reset_ended(self, _choose_options: Any) -> None:
        pass

    def random_actions_of(self, agent: str, _rng: Any) -> nest.Nest:
        return self._step["action"][agent]

    def step(self, _action: nest.Nest) -> Batch:
        return {"reward": self._step["reward"]}


class RecordedStreams:
    """`annotators` are the scopes that may annotate. `adapt` makes a dataset's batch like the job's."""

    def __init__(
        self, resolved: ResolvedJob, scopes: list[str], annotators: list[str], adapt: Callable[[Batch], Batch] = dict
    ) -> None:
        self._resolved, self._scopes, self._annotators, self._adapt = resolved, scopes, annotators, adapt
        self._routed = [scope for scope in scopes if resolved.modules[scope].is_called]
        self._stream, self._files = GlobalStream(0), ExitStack()
        self._replicas: Any = None
        if annotators or self._routed:
            team = resolved.team
            self._replicas = (
                TeamReplicas(resolved, self._stream, for_training=False) if team else Replicas(resolved, self._stream)
            )

    def load(self, weights: Weights, rounds: int) -> None:
        if self._replicas:
            self._replicas.load(weights)
            self._replicas.seed(self._resolved.config.seed, "annotating", rounds)
            self._stream.seed(derive_seed(self._resolved.config.seed, "annotating", rounds))

    def shares(self, dataset: StepFile, episodes: np.ndarray) -> list[Share]:
        """The job's, and then one for each policy or called module that has steps in these episodes."""
        resolved, files = self._resolved, dict[str, StepFile]()
        for scope, rows in self.rows(dataset, episodes):
            if scope not in files:
                files[scope] = self._files.enter_context(closing(StepFile(f"{scope}'s share of {dataset.name}")))
            files[scope].append(rows)
        plain = [scope for scope in self._scopes if scope not in self._routed]
        has_memory = any(resolved.modules[scope].has_memory for scope in plain)
        shares = [Share(dataset, episodes, plain, resolved.spec.num_envs, has_memory)]
        for scope in filter(files.__contains__, self._routed):
            file, module = files[scope], resolved.modules[scope]
            file.finish()
            width = (module.spec or resolved.spec).num_envs
            shares.append(Share(file, np.arange(len(file.ends)), [scope], width, module.has_memory, scope))
        return shares

    def prepared(self, share: Share, recorded: Recorded) -> Recorded:
        """A batch of the share, as its modules' learners take it."""
        if share.owner is None:
            return recorded._replace(batch=self._as_the_jobs(recorded.batch))
        if share.owner not in self._annotators:
            return recorded
        with self._stream, job_context(self._resolved.jobdir):
            module = self._replicas.modules[share.owner]
            return recorded._replace(batch=annotated_alone(self._resolved, share.owner, module, recorded.batch))

    def _as_the_jobs(self, batch: Batch) -> Batch:
        batch = self._adapt(with_state_apart(batch) if self._resolved.team else batch)
        if not self._annotators:
            return batch
        with self._stream, job_context(self._resolved.jobdir):
            return self._replicas.annotate(batch)

    def rows(self, dataset: StepFile, episodes: np.ndarray) -> Iterator[tuple[str, Batch]]:
        """Whole episodes of the policies and the called modules, in blocks of `[steps, ...]`."""
        if not self._routed:
            return
        for block in _blocks(dataset, episodes):
            times, lengths = np.arange(dataset.lengths[block].max())[:, None], dataset.lengths[block]
            offsets = np.minimum(times, lengths - 1)  # a shorter episode repeats its last step
            batch = read_steps(dataset, np.broadcast_to(block, offsets.shape), offsets).batch
            batch = self._as_the_jobs(batch | {"env_reward": batch["reward"]} if self._wants_env_reward else batch)
            with self._stream, job_context(self._resolved.jobdir):
                acted, calls = self._played(batch, times < lengths)
                by_scope = {scope: self._rows_of(scope, acted, batch, calls) for scope in self._routed}
            yield from ((scope, rows) for scope, rows in by_scope.items() if rows)

    @property
    def _wants_env_reward(self) -> bool:
        return not self._resolved.team and any(module.wants_env_reward for module in self._resolved.modules.values())

    def _played(self, batch: Batch, is_real: np.ndarray) -> tuple[Batch, dict[str, Steps]]:
        """What the acting module returns for the batch's observations, and the calls that it makes."""
        envs, steps = _RecordedEnvs(batch, self._resolved.spec._roster), []
        ctx = self._replicas.new_context(np.random.default_rng(0), greedy=True)
        ctx._calls.start_recording()
        for _ in is_real:
            envs.begin_step()
            steps.append(self._replicas.step(envs, ctx))
        calls = ctx._calls.take_recorded()
        calls = {key: nest.rows_at(made, is_real[made["time"], made["env"]]) for key, made in calls.items()}
        return nest.stack(steps), {key: made for key, made in calls.items() if len(made["time"])}

    def _rows_of(self, scope: str, acted: Batch, batch: Batch, calls: dict[str, Steps]) -> Batch | None:
        """Of its own acting, a module keeps only the observations. Its actions are the recorded ones."""
        resolved, as_recorded = self._resolved, {}
        for key, made in calls.items():
            is_own, columns = key.rpartition("/")[2] == scope, made["columns"]
            kept = {name: columns[name] for name in ("obs", "first")} if is_own else dict(columns)
            sent, recorded = (self._actions_at(key, made, source["action"]) for source in (acted, batch))
            has_own_actions = is_own and (resolved.modules[scope].spec or resolved.spec)._has_own_actions
            is_passed_on = not has_own_actions and _are_close(sent, columns["action"])
            as_recorded[key] = made | {"columns": kept | ({"action": recorded} if is_passed_on else {})}
        stream = stream_of(resolved, scope, batch["reward"].shape[1])
        assert stream
        lanes, rows, _ = stream.rows(acted | batch, as_recorded)
        if len(lanes) and "action" not in rows:
            raise UsageError(
                f"The actions of {scope} are not sent to the env as they are, so the dataset does not hold them. Give "
                "it a view that works out an 'action' from what happened."
            )
        return {name: column for name, column in rows.items() if name != "first"} if len(lanes) else None

    def _actions_at(self, key: str, steps: Steps, action: nest.Nest) -> nest.Nest:
        if agents := self._resolved.modules[key.partition("/")[0]].agents:
            return nest.rows_at(
                side_by_side(action, agents, 1), (steps["time"], steps["env"] * len(agents) + steps["agent"])
            )
        return nest.rows_at(action, (steps["time"], steps["env"]))

    def close(self) -> None:
        self._files.close()


def _are_close(first: nest.Nest, second: nest.Nest) -> bool:
    ones, others = dict(nest.named_leaves(first)), dict(nest.named_leaves(second))
    return ones.keys() == others.keys() and all(
        one.shape == others[name].shape and np.allclose(one, others[name]) for name, one in ones.items()
    )


def _blocks(dataset: StepFile, episodes: np.ndarray) -> Iterator[np.ndarray]:
    """As many episodes at a time as fit in RAM side by side, and at least one."""
    while len(episodes):
        longest = np.maximum.accumulate(dataset.lengths[episodes[:_MOST_LANES]])
        fits = longest * np.arange(1, len(longest) + 1) <= _BATCHES_AT_ONCE * dataset.steps_in_a_batch
        block, episodes = np.split(episodes, [max(fits.sum(), 1)])
        yield block
