"""One env, with enough of a record of its episode to rebuild it in another process."""

import zlib
from typing import Any

import numpy as np

from parmod.envs.restore.attributes import Attributes, Doubt
from parmod.envs.restore.redaction import concealed
from parmod.envs.restore.snapshots import EnvSnapshots
from parmod.envs.validation import EnvReader
from parmod.utils import nest
from parmod.utils.archive import copy_plain, digest
from parmod.utils.nest import Nest
from parmod.utils.spaces import Spec, split_actions

_CHECKED_COLUMNS = ("obs", "next_obs", "reward", "terminated", "truncated")


def extend_checksums(checksums: list[int], columns: Nest) -> list[int]:
    """One running CRC for each array, so that the result does not depend on how the steps were grouped."""
    arrays = nest.leaves(columns)
    running = checksums or [0] * len(arrays)
    return [zlib.crc32(array.tobytes(), crc) for array, crc in zip(arrays, running, strict=True)]


class TrackedEnv:
    """A restore loads the env's snapshot if that is complete, or else replays the episode's actions from its seed.

    `max_log` bounds the actions kept for that; 0 keeps none. `layers` are as for `Attributes`.
    """

    def __init__(self, env: Any, spec: Spec, max_log: int, reader: EnvReader, layers: list[Any] | None = None) -> None:
        self.env = env
        self.snapshots = EnvSnapshots(env)
        self._spec = spec
        self._reader = reader
        self.attributes = Attributes(env, layers)
        self._max_log = max_log
        self.episodes = 0  # begun so far
        self.options: Any = None
        self._start: dict[str, Any] = {}
        self._actions: list[Nest] | None = None
        self._checksums: list[int] = []
        self._recorded = 0

    def reset(self, seed: int, options: Any) -> tuple[Nest, dict[str, Any]]:
        """The observation is a fresh `[1, ...]` batch."""
        # The anchor is the env's state before the reset, on which the episode may depend.
        has_anchor = self._max_log and self.snapshots.saves_itself and self.episodes
        anchor = self.snapshots.core_state() if has_anchor else None
        self._start = {"seed": seed, "statistics": self.snapshots.statistics(), "anchor": anchor}
        self.attributes.note_start()
        self.options = None if options is None else copy_plain(options, "The options for reset")
        self._actions, self._checksums, self._recorded = [] if self._max_log else None, [], 0
        self.episodes += 1
        return self._reset(seed, options)

    def _reset(self, seed: int, options: Any) -> tuple[Nest, dict[str, Any]]:
        try:
            result = self.env.reset(seed=seed, options=options)
        except (Exception, SystemExit) as error:
            self._reader.blame(error, "reset")
        self._reader.check_fields([result], "reset")
        return self._reader.observations(result[:1]), result[1]

    def record(self, batch: dict[str, Any], column: int, length: int) -> None:
        """Logs the current episode's actions and checksums that are new in `batch`. It is now `length` steps long."""
        new, self._recorded = length - self._recorded, length
        if length > self._max_log:
            self._actions = None
        if self._actions is not None:
            new_steps = slice(-new, None), column
            self._actions.append(nest.map_nest(lambda array: array[new_steps].copy(), batch["action"]))
            outcomes = [array[new_steps] for name in _CHECKED_COLUMNS for array in nest.leaves(batch[name])]
            self._checksums = extend_checksums(self._checksums, outcomes)

    def get_state(self) -> dict[str, Any]:
        if self._actions:
            self._actions = [nest.concatenate(self._actions)]
        return {
            "episodes": self.episodes,
            "options": self.options,
            "start": self._start and self._start | {"anchor": concealed(self._start["anchor"])},
            "actions": self._actions[0] if self._actions else None,
            "checksums": self._checksums,
            "recorded": self._recorded,
            "statistics": self.snapshots.statistics(),
            "complete": concealed(self.snapshots.complete()) if self.snapshots.is_complete and self.episodes else None,
            "attributes": self.attributes.get_state(),
        }

    def set_state(self, state: dict[str, Any]) -> str | None:
        """Rebuild the episode. Returns why that failed, if it did, or a Doubt."""
        self.episodes, self.options, self._start = state["episodes"], state["options"], state["start"]
        self._checksums, self._recorded = state["checksums"], state["recorded"]
        self._actions = None if state["actions"] is None else [state["actions"]]
        if not self.episodes:
            self.snapshots.set_statistics(state["statistics"])  # which init_from may have given
            return None
        attributes = self.attributes
        attributes.set_state(state["attributes"])
        complete = state["complete"] if self.snapshots.is_complete else None
        if complete is not None and not self._set_complete(complete):
            complete = None
        if complete is not None:
            if self._is_as_saved(complete) and not attributes.differing():
                attributes.restore()
                return None
        elif attributes.can_rewind and self.episodes > 1:
            self._reset_again()  # lazy setup must have run before its "done" flag is restored
        failure = self._try_replay(state["actions"])
        if failure and complete is not None:
            self._set_complete(complete)
        elif failure and attributes.can_rewind and self.episodes == 1:
            self._reset_again()
        self.snapshots.set_statistics(state["statistics"])
        missed = attributes.restore()
        if failure and complete is None:
            return failure
        if failure and not missed and not self._is_as_saved(complete):
            missed = ["what its get_state() returns"]
        return Doubt(", ".join(missed)) if missed else None

    def adopt(self, attributes: dict[str, Any]) -> None:
        """Takes over another env's attributes, before the first episode."""
        if attributes["latest"]:
            self._reset(0, None)
            self.attributes.set_state(attributes)
            self.attributes.restore()

    def _reset_again(self) -> Nest:
        return self._reset(self._start["seed"], copy_plain(self.options))[0]

    def _set_complete(self, complete: dict[str, Any]) -> bool:
        self._reset_again()
        return self.snapshots.set_complete(complete)

    def _is_as_saved(self, complete: Any) -> bool:
        return digest(concealed(self.snapshots.core_state())) == digest(concealed(complete["own"]))

    def _try_replay(self, actions: Nest) -> str | None:
        """Returns why the episode could not be replayed, or None if it was."""
        if not self._max_log:
            return "replay_envs is off"
        if actions is None:
            return "its actions were not kept (see max_replay_steps)"
        return None if self._replay(actions) else "repeating its episode gave other results"

    def _replay(self, actions: Nest) -> bool:
        """Returns whether the env gave the same results as before."""
        if self._start["anchor"] is not None and self.snapshots.saves_itself:
            self._reset_again()
            self.snapshots.set_core_state(self._start["anchor"])
        self.attributes.rewind()
        self.snapshots.set_statistics(self._start["statistics"])
        obs, checksums = self._reset_again(), list[int]()
        for action in split_actions(self._spec.action, actions):
            try:
                result = self.env.step(action)
            except (Exception, SystemExit) as error:
                self._reader.blame(error, "step")
            next_obs = self._reader.observations(result[:1])
            reward, terminated, truncated = self._reader.outcomes(*([value] for value in result[1:4]), count=1)
            outcomes = obs, next_obs, reward.astype(np.float32), terminated, truncated
            obs, checksums = next_obs, extend_checksums(checksums, outcomes)
            if terminated[0] or truncated[0]:
                break
        return checksums == self._checksums
