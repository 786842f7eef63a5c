"""What an env's NormalizeObservation wrappers did to its observations, repeated from their stored statistics."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np

from parmod.utils.errors import UsageError
from parmod.utils.nest import Nest
from parmod.utils.seeding import GlobalStream
from parmod.utils.spaces import Space
from parmod.utils.wrappers import layers, sub_envs

NORMALIZERS = (gym.wrappers.NormalizeObservation, gym.wrappers.vector.NormalizeObservation)
MEAN, VARIANCE, COUNT = "obs_rms.mean", "obs_rms.var", "obs_rms.count"
_DEFAULT_EPSILON = 1e-8  # Gymnasium's default, for statistics that were stored without theirs


class KeepsObservations:
    """Marks a wrapper of parmod's that passes observations on unchanged."""


_KEEP_OBSERVATIONS = (
    KeepsObservations,
    *(gym.RewardWrapper, gym.ActionWrapper, gym.vector.VectorRewardWrapper, gym.vector.VectorActionWrapper),
    *(gym.wrappers.NormalizeReward, gym.wrappers.TimeLimit, gym.wrappers.RecordEpisodeStatistics),
    *(gym.wrappers.OrderEnforcing, gym.wrappers.PassiveEnvChecker),
    *(gym.wrappers.vector.NormalizeReward, gym.wrappers.vector.RecordEpisodeStatistics),
    *NORMALIZERS,
)
_FAR = 1e6
_PROBE_STEPS = 8


class _NoEnvError(UsageError):
    pass


def placement(layer: Any, outside: Iterable[Any]) -> dict[str, Any]:
    """What is stored beside a wrapper's statistics. `outside` are the layers that its output passes through."""
    if not isinstance(layer, NORMALIZERS):
        return {}
    doubtful = [type(outer).__name__ for outer in outside if may_change_observations(outer)]
    return {"epsilon": float(layer.epsilon), "outer_wrappers": doubtful}


def may_change_observations(layer: Any) -> bool:
    is_wrapper = isinstance(layer, (gym.Wrapper, gym.vector.VectorWrapper))
    return is_wrapper and not isinstance(layer, _KEEP_OBSERVATIONS)


def of_observations(statistics: Iterable[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """The entries of NormalizeObservation among an env's statistics, the outermost first."""
    return [dict(entry) for entry in statistics if MEAN in entry]


@dataclass(frozen=True, eq=False)
class Normalization:
    """`clip((obs - mean) / deviation, low, high)`, where `obs` is what the innermost NormalizeObservation gets."""

    mean: np.ndarray
    deviation: np.ndarray
    low: Any = -np.inf
    high: Any = np.inf

    def __call__(self, obs: Any) -> np.ndarray:
        """Any leading axes are a batch."""
        return np.clip((obs - self.mean) / self.deviation, self.low, self.high).astype(np.float32)

    @classmethod
    def of(
        cls, statistics: Iterable[Mapping[str, Any]], spaces: Nest, make_env: Callable[[], Any] | None = None
    ) -> "Normalization | None":
        """The whole normalisation, or None if the env had none. `spaces` are the policy's.

        Wrappers outside the normaliser may pass its output on or clip it, which a spare env from `make_env` shows.
        """
        if not (stages := of_observations(statistics)):
            return None
        outer = stages[-1].get("outer_wrappers", [])
        culprit = " or ".join(outer) or "A wrapper"
        shapes = {np.shape(stage[MEAN]) for stage in stages}
        if not (isinstance(spaces, Space) and spaces.dtype == np.float32 and shapes == {spaces.shape}):
            raise _changed_by(culprit)
        if outer and len(stages) > 1:
            raise _changed_by(culprit)
        bounds: tuple = ()
        if outer or "outer_wrappers" not in stages[0]:  # older statistics do not say
            try:
                bounds = _clip_bounds(make_env, culprit)
            except _NoEnvError:
                if outer or spaces.is_bounded_box:  # the normaliser's own space has no bounds
                    raise
        mean, deviation = np.zeros(spaces.shape, np.float32), np.ones(spaces.shape, np.float32)
        for stage in reversed(stages):
            mean = mean + stage[MEAN] * deviation
            deviation = deviation * np.sqrt(stage[VARIANCE] + stage.get("epsilon", _DEFAULT_EPSILON))
        return cls(mean, deviation, *bounds)


def _changed_by(culprit: str) -> UsageError:
    return UsageError(
        f"{culprit} changes what NormalizeObservation gives, which parmod cannot repeat outside that env. Make "
        "NormalizeObservation the outermost wrapper that touches observations, or use the agent's normalize_obs."
    )


def _clip_bounds(make_env: Callable[[], Any] | None, culprit: str) -> tuple[np.ndarray, np.ndarray]:
    """Finds the clipping outside the normaliser, by sending probe values through the outer wrappers."""
    reason = f"To see whether {culprit} changes what NormalizeObservation gives, parmod must build the env."
    if make_env is None:
        raise _NoEnvError(f"{reason} Load the policy with pm.load and job=.")
    with GlobalStream(0):
        try:
            env = make_env()
        except (UsageError, ImportError, gym.error.Error) as error:
            raise _NoEnvError(f"{reason} {error}") from None
        with closing(env):
            chain = [*layers(env), *(layer for inner in sub_envs(env)[:1] for layer in layers(inner))]
            normalizer = next((layer for layer in chain if isinstance(layer, NORMALIZERS)), None)
            if normalizer is None:
                raise UsageError("The policy was trained under NormalizeObservation, which its env no longer has.")
            probes = np.random.default_rng(0).normal(size=(_PROBE_STEPS, *normalizer.obs_rms.mean.shape))
            far = np.full_like(probes[0], _FAR)
            probes = np.array([-far, far, *probes, *probes * 20], np.float32)
            outputs = _outputs_for(probes, env, normalizer)
    if not np.array_equal(outputs, np.clip(probes, outputs[0], outputs[1])):
        raise _changed_by(culprit)
    return np.where(outputs[0] > -_FAR, outputs[0], -np.inf), np.where(outputs[1] < _FAR, outputs[1], np.inf)


def _outputs_for(probes: np.ndarray, env: Any, normalizer: Any) -> np.ndarray:
    """What the env returns when its normaliser outputs each of `probes`."""
    env.action_space.seed(0)
    outputs, has_ended = [], True
    for probe in probes:
        normalizer.observation = normalizer.observations = lambda obs, probe=probe: (
            np.zeros_like(obs, np.float32) + probe
        )
        obs, *outcome = env.reset(seed=0) if has_ended else env.step(env.action_space.sample())
        has_ended = bool(np.any(outcome[1:3]))
        outputs.append(np.array(obs, np.float32).reshape(probe.shape))
    return np.array(outputs)


def with_observations(statistics: Mapping[str, Any], batches: Iterable[np.ndarray]) -> dict[str, Any]:
    """One wrapper's statistics, once it has also seen these observations."""
    moments = gym.wrappers.utils.RunningMeanStd()
    moments.mean, moments.var, moments.count = np.float64(statistics[MEAN]), statistics[VARIANCE], statistics[COUNT]
    for batch in batches:
        moments.update(np.float64(batch).reshape(-1, *np.shape(statistics[MEAN])))
    return {**statistics, MEAN: np.float32(moments.mean), VARIANCE: np.float32(moments.var), COUNT: moments.count}
