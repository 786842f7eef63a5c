"""Windows of consecutive steps in a ring, which never cross an episode's end or the write position."""

from collections.abc import Callable
from typing import Any

import numpy as np

from parmod.buffers.ring import Ring
from parmod.utils.nest import Nest


class Windows:
    """`length` steps from each of `ids` on, as `[..., length]`. Where a window stops early, its last step repeats."""

    def __init__(self, ring: Ring, ids: np.ndarray, length: int) -> None:
        self.ring = ring
        self.ids = ids[..., None] + np.arange(length) * ring.envs
        self.valid = np.ones(self.ids.shape, bool)
        if length > 1:
            self.stop_after(ring.is_in_episode(self.ids, ring.episode_of(ids)[..., None]).sum(-1))
        self.reward, self.terminated = ring.read("reward", self.ids), ring.read("terminated", self.ids)
        self.edit_obs: Callable[[Nest], Nest] = lambda obs: obs

    def stop_after(self, counts: np.ndarray) -> None:
        """Shortens each window to its number of steps in `counts`."""
        self.counts = counts
        offsets = np.arange(self.ids.shape[-1])
        self.valid = offsets < counts[..., None]
        self.ids = self.ids[..., :1] + np.minimum(offsets, counts[..., None] - 1) * self.ring.envs

    def read(self, name: str, ids: np.ndarray) -> Nest:
        column = self.ring.read(name, ids)
        return self.edit_obs(column) if name in ("obs", "next_obs") else column

    def other_names(self) -> list[str]:
        """The columns besides `reward` and `terminated`, which hindsight may have relabelled."""
        return [name for name in self.ring.column_names if name not in ("reward", "terminated")]


def as_transitions(windows: Windows, gamma: float) -> dict[str, Any]:
    """Each window as one n-step transition. `truncated` and the columns named next_* come from its last step."""
    first, last = windows.ids[..., 0], windows.ids[..., -1]
    from_last = [name for name in windows.ring.column_names if name.startswith("next_") or name == "truncated"]
    batch = {name: windows.read(name, last if name in from_last else first) for name in windows.other_names()}
    length, dtype = windows.ids.shape[-1], windows.reward.dtype
    if length == 1:
        reward, terminated, discount = windows.reward[..., 0], windows.terminated[..., 0], dtype.type(gamma)
    else:
        powers = (gamma ** np.arange(length + 1.0)).astype(dtype)
        reward = (windows.reward * windows.valid * powers[:-1]).sum(-1)
        terminated, discount = (windows.terminated & windows.valid).any(-1), powers[windows.counts]
    return batch | {"reward": reward, "terminated": terminated, "discount": discount * ~terminated}


def as_sequences(windows: Windows) -> dict[str, Any]:
    """Each window as `length` steps, with the column `valid`."""
    batch = {name: windows.read(name, windows.ids) for name in windows.other_names()}
    offsets = (windows.ids - windows.ids[..., :1]) // windows.ring.envs
    reward, terminated = (np.take_along_axis(column, offsets, -1) for column in (windows.reward, windows.terminated))
    return batch | {"reward": reward, "terminated": terminated, "valid": windows.valid}
