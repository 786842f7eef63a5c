"""A job's own settings, as opposed to its modules'."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from parmod.system import devices
from parmod.utils import caller, limits, missing_secrets
from parmod.utils.errors import unknown
from parmod.utils.settings import build, setting

JOB_PREFIX = "job."  # tells a job's setting from a module's of the same name
# The names of an evaluation's scores in the job's metrics, and in what `parmod eval` returns.
EVAL_METRICS = {
    "eval_return": "mean_return",
    "eval_std": "std_return",
    "eval_length": "mean_length",
    "eval_success": "success_rate",
    "eval_cut": "cut_episodes",
}
EVAL_INFO = "eval_info/"
KEEPS_LIMITS, EVAL_COST, EVAL_LIMIT = "eval_keeps_limits", "eval_cost/", "eval_limit/"
HELD_OUT_LOSS, HELD_OUT_ACCURACY, HELD_OUT_RETURN = "heldout_loss", "heldout_accuracy", "heldout_return"
_HELD_OUT_WITHOUT_ENV = 0.1


@dataclass(frozen=True)
class JobConfig:
    steps: int = setting(100_000, "stop at the first round that reaches this many env steps", low=1)
    seed: int = setting(0, "the seed that all others derive from", low=0)
    workers: int = setting(1, "rollout workers", low=1, high=limits.WORKERS)
    envs_per_worker: int = setting(1, "envs that each worker steps as one batch", low=1, high=limits.ENVS)
    rollout_steps: int = setting(64, "steps that each env takes in a round", low=1, high=limits.ROLLOUT)
    threads: int = setting(
        0, "TensorFlow's threads in each process; 0 is one per usable core, up to 8", low=0, high=limits.THREADS
    )
    lag: Literal[0, 1] = setting(0, "1 collects the next round while this one trains")
    mode: Literal["lockstep", "async"] = setting(
        "lockstep", "async lets workers collect without waiting, and is not reproducible"
    )
    env_kwargs: dict[str, Any] = setting({}, "arguments for the env, as in env_kwargs.g=9.81")
    vector: bool = setting(False, "give each worker one native vector env; a factory then takes num_envs")
    preprocessors: tuple[str, ...] = setting((), "registered wrappers to put around the env")
    info_keys: tuple[str, ...] = setting((), "entries of the env's step info to add to batches as columns")
    returns: Literal["task", "wrapped"] = setting(
        "task", "task reports returns before the env's reward wrappers, and wrapped after them"
    )
    precision: Literal["float32", "bfloat16"] = setting(
        "float32", "bfloat16 rounds the operands of large matmuls and convolutions in updates"
    )
    shards: int = setting(
        1, "parts that each minibatch is cut into, so that several learners can share them", low=1, high=limits.SHARDS
    )
    policies: dict[str, Any] = setting(
        {}, "multi-agent: a scope, own or random for each agent or pattern, as in policies.red_*=red"
    )
    teams: dict[str, Any] = setting({}, "multi-agent: the team of each agent or pattern; the default goes by name")
    self_play: float = setting(
        0.0, "multi-agent: share of episodes in which one side meets frozen earlier policies", low=0, high=1
    )
    pool_size: int = setting(10, "frozen versions that self-play keeps of a policy", low=1, high=limits.POOL)
    pool_every: int = setting(10_000, "env steps between two frozen versions", low=1)
    constraints: dict[str, Any] = setting(
        {}, "for keys of log_info, the most that their mean over episodes may be, as in constraints.cost=25"
    )
    probe_every: int | None = setting(
        None, "env steps between the greedy episodes that move the multipliers; none is 1/200 of the job's", low=1
    )
    probe_share: float = setting(0.5, "steps of those episodes, at most, for each step of training", above=0)
    dataset: str | None = setting(
        None, "recorded data to learn from, in place of the env; steps then count gradient updates"
    )
    columns: dict[str, Any] = setting(
        {}, "a table's columns for obs, action, reward, episode, order, terminated, probability and categories"
    )
    holdout: float | None = setting(
        None,
        "share of a dataset's episodes that are kept for scoring; none is 0.1 without an env, and 0 with one",
        low=0,
        high=0.9,
    )

    placement: Literal["inline", "process", "ray"] = setting("inline", "where workers and modules run")
    learners: int = setting(
        1, "processes or Ray actors that share each update; it must divide shards", low=1, high=limits.SHARDS
    )
    module_processes: int = setting(
        0, "most processes or Ray actors that the modules share; 0 is one for each core, and at least 4", low=0
    )
    ray_address: str | None = setting(None, "a Ray cluster to join; none is RAY_ADDRESS, or else a local Ray")
    cpus: dict[str, Any] = setting({}, "Ray CPUs for a module or each worker, as in cpus.agent=4 or cpus.workers=1")
    gpus: dict[str, Any] = setting({}, "Ray GPUs for a module or each worker, as in gpus.agent=0.5")
    devices: dict[str, Any] = setting(
        {}, "where each module learns: auto, cpu, gpu or gpu:N. Set it as device=gpu, or SCOPE.device=cpu"
    )
    timeout_seconds: float = setting(
        600.0,
        "how long a rollout, or an update of several learners, may take before it counts as hung",
        above=0,
        high=limits.SECONDS,
    )
    max_restarts: int = setting(5, "rollbacks allowed per start after a worker or module is lost", low=0)
    store: str | None = setting(None, "a folder, s3:// or redis:// URL that keeps the job's checkpoints and artifacts")
    policy_store: str | None = setting(None, "async: another store for weights and batches")
    lease_seconds: float = setting(20.0, "how long a silent trainer keeps its lease in a store", above=0)
    store_timeout: float = setting(300.0, "seconds that a wait for a store may take while it is down or slow", above=0)
    max_staleness: int = setting(2, "async: rounds that a batch's weights may be behind; 0 is synchronous", low=0)
    local_workers: int | None = setting(
        None, "async: workers that the job starts itself; none means `workers`", low=0, high=limits.WORKERS
    )
    helpers: int = setting(
        0, "async: workers for modules' side tasks; with 0 they run in the learner", low=0, high=limits.WORKERS
    )
    replay_envs: bool = setting(
        True, "restore envs by replaying their episode's actions; turn off if steps have side effects"
    )
    max_replay_steps: int = setting(100_000, "the longest episode that is restored by replaying its actions", low=1)
    checkpoint_every: int = setting(0, "env steps between checkpoints; 0 uses only checkpoint_minutes", low=0)
    checkpoint_minutes: float = setting(5.0, "minutes between checkpoints; 0 uses only checkpoint_every", low=0)
    keep_checkpoints: int = setting(3, "newest checkpoints to keep, besides the best", low=1)
    grace_seconds: float = setting(60.0, "how long a round may take to finish once the job is asked to stop", above=0)
    eval_every: int = setting(10_000, "env steps between evaluations; 0 turns them off", low=0)
    eval_episodes: int = setting(10, "episodes in an evaluation", low=1, high=limits.EPISODES)
    eval_max_steps: int | None = setting(
        None, "steps after which an evaluation episode is cut; none plays it to the env's own end", low=1
    )
    confirm_episodes: int | None = setting(
        None,
        "most episodes that are played to confirm the constraints; none is 30 to 1,000",
        low=2,
        high=limits.EPISODES,
    )
    eval_env: str | None = setting(None, "the env to evaluate on; none is the training env")
    eval_env_kwargs: dict[str, Any] = setting({}, "arguments for the evaluation env, which override env_kwargs")
    eval_policies: dict[str, Any] = setting(
        {}, "multi-agent: who plays some of them in evaluation, as in eval_policies.player_1=random"
    )
    best_by: str = setting("eval_return", "the evaluation metric that picks the best checkpoint")
    best_mode: Literal["max", "min"] = setting("max", "whether the highest or the lowest best_by is best")
    log_info: dict[str, Any] = setting(
        {}, "info keys to log, each by its last, sum, mean, max or min in an episode, as in log_info.cost=sum"
    )
    log_every: int = setting(1_000, "env steps between lines of metrics", low=1)
    tensorboard: bool = setting(True, "also write the metrics for TensorBoard")
    tracker: tuple[Literal["mlflow", "wandb"], ...] = setting((), "also send the metrics to mlflow, wandb or both")
    tracker_timeout: float = setting(
        30.0, "seconds that a job's end waits for a silent tracker", above=0, high=limits.SECONDS
    )

    def __post_init__(self) -> None:
        if (envs := self.workers * self.envs_per_worker) > limits.ENVS:
            raise ValueError(f"workers times envs_per_worker must be at most {limits.ENVS:,}, not {envs:,}.")
        if self.shards % self.learners:
            raise ValueError(
                f"learners={self.learners} must divide shards, which is {self.shards}. Start the job with "
                f"shards={self.learners} or a multiple. That changes its rounding, so a later change is not exact."
            )
        if self.mode == "async" and self.lag:
            raise ValueError("lag is for lockstep mode. In async mode, use max_staleness.")
        if self.mode == "async" and self.local_workers == 0 and not (self.store or self.policy_store):
            raise ValueError(
                f"With local_workers=0, workers join through a store: give {caller.option('store')} a URL."
            )
        may_be_a_policys = "/" in self.best_by and not self.best_by.startswith(EVAL_INFO)
        if self.best_by not in _metrics(self) and not may_be_a_policys:
            raise ValueError(unknown_best_by(self))

    @property
    def steps_per_round(self) -> int:
        return self.workers * self.envs_per_worker * self.rollout_steps

    @property
    def placed_learners(self) -> int:
        """The inline placement runs all shards in turn."""
        return 1 if self.placement == "inline" else self.learners

    @property
    def ray_cluster(self) -> str | None:
        """The address to join. One from the environment holds for this start only, so it is not stored."""
        missing_secrets.require(self.ray_address, "ray_address")
        address = self.ray_address or os.environ.get("RAY_ADDRESS", "").strip()
        return None if address in ("", "local") else address

    def device_of(self, scope: str) -> str:
        return self.devices.get(scope, devices.AUTO)

    def held_out_share(self, *, has_env: bool) -> float:
        return _HELD_OUT_WITHOUT_ENV * (not has_env) if self.holdout is None else self.holdout

    @property
    def all_workers(self) -> int:
        """How many worker hosts the job starts."""
        if self.dataset:
            return 0
        if self.mode == "lockstep":
            return self.workers
        return (self.workers if self.local_workers is None else self.local_workers) + self.helpers


def job_keys(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Settings of the job, by keys that no module takes."""
    return {JOB_PREFIX + name: value for name, value in settings.items()}


def last_given(name: str, layers: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """A table with the last value that the layers give for this setting of the job, or an empty one."""
    values = [value for layer in layers for key, value in layer.items() if key.removeprefix(JOB_PREFIX) == name]
    return {name: values[-1]} if values else {}


def first_store_timeout(layers: Sequence[Mapping[str, Any]]) -> float:
    """`store_timeout` for the first contact with a store, which comes before the settings are resolved."""
    return build(JobConfig, last_given("store_timeout", layers)).store_timeout


def _metrics(config: JobConfig) -> list[str]:
    held_out = (HELD_OUT_LOSS, HELD_OUT_ACCURACY, HELD_OUT_RETURN) if config.dataset else ()
    return [*EVAL_METRICS, *held_out, *(EVAL_INFO + key for key in config.log_info)]


def unknown_best_by(config: JobConfig, others: Sequence[str] = ()) -> str:
    advice = f" For an entry of the env's info, name it in log_info, and set best_by={EVAL_INFO}KEY."
    return unknown("evaluation metric for best_by:", config.best_by, [*_metrics(config), *others]) + advice


ENV_SETTINGS = ("env_kwargs", "vector", "preprocessors", "info_keys", "returns")
TEAM_SETTINGS = ("policies", "teams", "self_play", "pool_size", "pool_every")
CONSTRAINT_SETTINGS = ("constraints", "probe_every", "probe_share", "confirm_episodes")
# The job settings that change what is learned. All of a module's settings do.
AFFECT_LEARNING = {"seed", "workers", "envs_per_worker", "rollout_steps", "threads", "lag", "mode", *ENV_SETTINGS}
AFFECT_LEARNING |= {"precision", "shards", "columns", "holdout", *TEAM_SETTINGS, *CONSTRAINT_SETTINGS}
# And those that change what an evaluation measures, or which one is the best.
AFFECT_SCORES = {"eval_env", "eval_env_kwargs", "eval_policies", "eval_max_steps", "best_by", "best_mode", "log_info"}
AFFECT_SCORES |= {"constraints"}
