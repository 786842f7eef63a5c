"""A round on a TensorEnv as one compiled call: the rollout, the targets and all of the update."""

from types import MethodType
from typing import Any

import numpy as np
import tensorflow as tf

from parmod.envs.tensor.group import TensorEnvGroup
from parmod.graphs import tracing
from parmod.graphs.compiled import Compiled
from parmod.modules.base import RoundInfo
from parmod.modules.on_policy import OnPolicyAgent
from parmod.runtime.config.resolved import ResolvedJob
from parmod.runtime.workers.compiled_rollout import CompiledRollout
from parmod.runtime.workers.replicas import Replicas
from parmod.system import devices
from parmod.utils.errors import ParmodError
from parmod.utils.nest import Nest, leaves


def may_fuse(resolved: ResolvedJob) -> bool:
    """Whether the job's one worker is to live with the agent's learner, which it could never run beside anyway."""
    if not resolved.spec._is_tensor_env:
        return False
    factory = resolved.modules[resolved.acting_scope].factory
    return not _obstacle_in_settings(resolved) and (not isinstance(factory, type) or issubclass(factory, OnPolicyAgent))


def _obstacle_in_settings(resolved: ResolvedJob) -> str | None:
    config = resolved.config
    if config.mode == "async" or config.lag or config.workers > 1:
        return "the job has several workers, a lag or async mode"
    if config.constraints:
        return "the job has constraints"
    if config.shards > 1:
        return "the job has shards"
    return "precision=bfloat16 must not reach the acting" if config.precision != "float32" else None


def obstacle_to_fusing(resolved: ResolvedJob, replicas: Replicas, learners: Any) -> str | None:
    """As far as it shows before anything is traced. `learners` is the group that the worker lives with, if any."""
    scope, agent = resolved.acting_scope, replicas.agent
    if not isinstance(agent, OnPolicyAgent):
        return f"{type(agent).__name__} is no OnPolicyAgent"
    if learners is None:
        return _obstacle_in_settings(resolved) or "the worker runs apart from the learner"
    if resolved.modules[scope].view or replicas.annotators:
        return "a view or annotate changes the batch"
    if learners.learners[scope].device != devices.CPU:
        return "the agent learns on a GPU"
    return agent._obstacle_to_learning_from_tensors()


class _ConvolutionError(Exception):
    """On a CPU they run many times slower inside an XLA loop."""


class _WithoutConvolutions(Compiled):
    def _traced(self, *arguments: Any, **options: Any) -> Any:
        graph = super()._traced(*arguments, **options)
        if tracing.has_convolutions(set(tracing.operations(graph))):
            raise _ConvolutionError("XLA is slow at convolutions in a loop")
        return graph


class FusedRound(CompiledRollout):
    """It acts with the learner's own module, whose `train` then only reports what this call has learned."""

    needs_replica = False

    def __init__(self, replicas: Replicas, envs: TensorEnvGroup, resolved: ResolvedJob, learners: Any) -> None:
        self._learners, self._scope = learners, resolved.acting_scope
        super().__init__(replicas, envs, resolved, None, learners.learners[self._scope].module)
        self._has_tried = False
        dynamics, info_keys = envs.dynamics, envs.info_keys

        def round(agent: OnPolicyAgent, start: Any, noise: Nest, seeds: tf.Tensor, order: tf.Tensor, lr: Any) -> tuple:
            end, steps = dynamics.unroll(agent._policy_step, start, noise, seeds)
            return end, steps, agent._learn_from_tensors(_as_batch(steps, info_keys), order, lr)

        self._round = _WithoutConvolutions(MethodType(round, self._agent), loop=False, jit=True)

    def _unroll(self, *arguments: Any) -> tuple[dict, dict]:
        if self._not_fused_because:
            return super()._unroll(*arguments)
        if self._has_tried:
            return self._play_and_learn(arguments)
        # The rollout alone changes nothing. It shows what would not fuse, and gives a new job its first statistics.
        self._has_tried, unfused = True, super()._unroll(*arguments)
        if self._call.refusal or self._call.reads_schedules:
            self._not_fused_because = "XLA refuses the rollout" if self._call.refusal else "the policy has a schedule"
            return unfused
        if not _is_finite(unfused[1]["env"]):  # the worker reports it, and would blame the statistics otherwise
            return unfused
        if not self._rounds:
            self._agent._measure_first_rollout(unfused[1]["env"])
        rng_state = self._agent.rng.bit_generator.state
        try:
            return self._play_and_learn(arguments)
        except (ParmodError, MemoryError, tf.errors.ResourceExhaustedError):
            raise
        except Exception as error:  # NumPy fails on a tensor in many ways, and any real fault comes again in train
            self._agent.rng.bit_generator.state = rng_state
            self._not_fused_because = _as_reason(error)
            return unfused

    def _play_and_learn(self, arguments: tuple) -> tuple[dict, dict]:
        agent, shape = self._agent, (self._length, self._envs.count)
        size = shape[0] * shape[1]
        info = RoundInfo(self._env_steps + size, self._rounds + 1, self._rounds)

        def play_and_learn() -> tuple[dict, dict]:
            end, steps, agent._learned = self._round(*arguments, agent._draw_order(*shape), agent.round_lr(info, size))
            return end, steps

        return self._learners.call_one(self._scope, "within_round", info.env_steps, play_and_learn)


def _as_reason(error: Exception) -> str:
    cause = str(error).strip().partition("\n")[0][:200].rstrip(". ")
    if isinstance(error, _ConvolutionError):
        return cause
    return f"learn_from_rollout fails on tensors ({type(error).__name__}{cause and ': '}{cause})"


def _is_finite(outcome: dict[str, Any]) -> bool:
    return all(
        np.isfinite(column).all() for column in leaves([outcome[name] for name in ("obs", "next_obs", "reward")])
    )


def _as_batch(steps: dict[str, Any], info_keys: tuple[str, ...]) -> dict[str, Any]:
    """The columns that a compiled update would get from the worker."""
    outcome = dict(steps["env"])
    info = outcome.pop("info")
    batch = steps["policy"] | outcome | {key: info[key] for key in info_keys}
    return tf.nest.map_structure(lambda part: tf.cast(part, tf.float32) if part.dtype == tf.float64 else part, batch)
