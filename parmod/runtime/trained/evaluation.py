"""Plays a trained agent on its job's evaluation env, or on another, with other settings."""

import dataclasses
import logging
import os
import reprlib
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import gymnasium as gym

from parmod.envs.episode_info import warn_of_missing_key
from parmod.envs.factory import EnvMaker, canonical_env_name
from parmod.envs.normalization import KeepsObservations
from parmod.envs.stored_spaces import store_spaces
from parmod.envs.tensor_env import TensorEnv
from parmod.runtime.checkpoints.folder import JobFolder
from parmod.runtime.config.code_reader import changes_as_state
from parmod.runtime.config.constraints import require_reductions
from parmod.runtime.config.eval_env import probe_eval_env
from parmod.runtime.config.job_config import JobConfig
from parmod.runtime.config.resolved import ResolvedJob, evaluation_env, other_env, resolve
from parmod.runtime.config.setting_layers import JOB, laid_over
from parmod.runtime.config.spec import JobSpec, is_live_env
from parmod.runtime.loop import code_digests
from parmod.runtime.trained.log_evaluation import evaluate_function, evaluate_job
from parmod.runtime.trained.trained_job import HELD_OUT, Missing, Trained, require_as_trained
from parmod.runtime.workers.limits import Cost, costs_in
from parmod.utils import caller, limits, secrets
from parmod.utils.errors import UsageError
from parmod.utils.settings import convert

logger = logging.getLogger(__name__)
_ENV_ARGUMENTS = ("env_kwargs", "eval_env_kwargs")
_SETTINGS = (
    *(*_ENV_ARGUMENTS, "eval_env", "eval_max_steps", "log_info", "constraints", "seed"),
    *("preprocessors", "vector", "returns", "timeout_seconds", "policies", "eval_policies"),
)
_run_here: dict[Path, JobSpec] = {}


def remember(job: JobSpec) -> None:
    """Keeps a job, so that the script or notebook that ran it can evaluate it without registering its env."""
    _run_here[job.folder] = job


def checked_episodes(given: Any) -> int:
    name = caller.option("episodes")
    if not 1 <= (episodes := convert(name, given, int)) <= limits.EPISODES:
        raise UsageError(f"{name} must be at least 1 and at most {limits.EPISODES:,}, not {episodes}.")
    return episodes


class _Borrowed(KeepsObservations, gym.Wrapper):
    def close(self) -> None:
        pass  # it is the caller's


class Evaluation:
    """Checks its arguments and builds one env at once, so that a mistake shows before any episode."""

    def __init__(self, trained: Trained, episodes: Any, env: Any, settings: Mapping[str, Any]) -> None:
        self._trained, self._episodes = trained, checked_episodes(episodes)
        self._is_live, self._plays_in_turn = is_live_env(env), isinstance(env, gym.Env)
        if not (env is None or isinstance(env, (str, gym.Env, TensorEnv)) or (callable(env) and not self._is_live)):
            raise UsageError(f"env must be a name, a function that builds an env, or one Gymnasium env, not {env!r}.")
        as_trained = trained.resolved
        if not hasattr(trained.agent, "act"):
            raise UsageError(f"{type(trained.agent).__name__} does not act, so it cannot play an env.")
        layers, owners = as_trained.new_layers()
        layers.add(settings, owners)
        given = layers.given(JOB)
        if unused := [name for name in given if name not in _SETTINGS]:
            hint = f" Use {caller.option('episodes')}." if "eval_episodes" in unused else ""
            raise UsageError(f"{unused[0]} has no say in this evaluation.{hint} These have: {', '.join(_SETTINGS)}.")
        if env is not None and "eval_env" in given:
            raise UsageError(f"Give {caller.option('env')} or eval_env, not both.")
        if given.keys() >= {"policies", "eval_policies"}:
            raise UsageError("Give policies or eval_policies, not both.")
        if self._is_live and given.keys() & _ENV_ARGUMENTS:
            raise UsageError("A live env has been built already, so it cannot take env_kwargs. Pass its class.")
        self._module_settings = {scope: list(layers.given(scope)) for scope in as_trained.modules}

        # A given log_info adds to the stored one. best_by is reset, since its key may no longer be in log_info.
        job = trained.job._with_job_settings(log_info=as_trained.config.log_info, best_by="eval_return")
        if as_trained.team:  # the policies are those that were trained, whoever they play now
            settings = {key: value for key, value in settings.items() if _setting_name(key) != "policies"}
        job = job.with_settings(**settings)
        if self._is_live:
            job = job._with_job_settings(vector=False)
        resolved = resolve(job, trained.checkpoint.manifest["settings"], store_spaces(as_trained.spec))
        if "constraints" in given:
            require_reductions(resolved.config)
        if resolved.team and "policies" in given:
            team = resolved.team.replayed_by("policies", convert("policies", given["policies"], dict))
            resolved = dataclasses.replace(resolved, eval_team=team)
        self._seed = resolved.config.seed  # seeds the episodes. The modules are built with the job's seed.
        self.resolved = self._with_env(resolved, job, env, given)

    def _with_env(self, resolved: ResolvedJob, job: JobSpec, env: Any, given: Mapping[str, Any]) -> ResolvedJob:
        config = dataclasses.replace(resolved.config, seed=self._trained.resolved.config.seed)
        name, make = evaluation_env(job, config) if env is None else _given_env(env, job, config)
        is_training_env = not config.eval_env if env is None else env == resolved.env_name
        if is_training_env and not self._trained.allow_changes:
            self._require_trained_env(name, make, given)
        changes = config.eval_env_kwargs if env is None else {}
        for table in _ENV_ARGUMENTS:  # what is given now wins over both stored tables
            changes = laid_over(changes, convert(table, given.get(table), dict))
        self._plays_training_env = is_training_env and not changes
        with changes_as_state([make.source] if callable(make.source) else []):
            eval_env = probe_eval_env(name, make, changes, config, resolved.spec)
        return dataclasses.replace(resolved, config=config, eval_env=eval_env)

    def _require_trained_env(self, name: str, make: EnvMaker, given: Mapping[str, Any]) -> None:
        """Refuses an env whose code differs from training, unless the given settings ask for another env."""
        checkpoint, vector = self._trained.checkpoint, self._trained.resolved.config.vector
        if isinstance(make.source, Missing) or given.keys() & {"preprocessors", "vector"}:
            return
        code = code_digests.digests_of(code_digests.env_parts(name, make, vector=vector))
        trained = checkpoint.manifest["code"]
        if (trained.get("tables") or trained.get("classes")) and "env_kwargs" not in given:
            code |= code_digests.as_built(name, make, vector=vector)
        require_as_trained(checkpoint, code)

    def play(self, watch: Callable[[Any], None] | None = None, **env_kwargs: Any) -> dict[str, Any]:
        evaluator = self._trained.evaluator(self.resolved, self._episodes, **env_kwargs)
        with self._requiring_settings_read(evaluator.modules):
            scores = self._trained.play(evaluator, watch, seed=self._seed, in_turn=self._plays_in_turn)
        for key in sorted(self.resolved.config.log_info.keys() - evaluator.keys_seen):
            warn_of_missing_key(key, self.resolved.for_evaluation()[0].env_name, self._episodes)
        costs = self.costs(scores, evaluator.keys_seen, self.resolved.config.constraints)
        return scores | ({"constraints": {key: cost.described() for key, cost in costs.items()}} if costs else {})

    def costs(self, scores: Mapping[str, Any], keys_seen: set[str], limits: Mapping[str, float]) -> dict[str, Cost]:
        """Leaves out those that no longer mean what their limit does, as they are reduced otherwise or cut short."""
        now, trained = self.resolved.config.log_info, self._trained.resolved.config
        changed = {key for key in trained.constraints if now.get(key) != trained.log_info[key]}
        limits = {key: limit for key, limit in limits.items() if key not in changed}
        given = keys_seen.union(self._trained.job_state["info_seen"] if self._plays_training_env else ())
        return {} if "cut_episodes" in scores else costs_in(scores["info"], limits, given)

    def record(self, noise: float) -> Generator[dict[str, Any], None, None]:
        """Yields each episode's steps. Their seeds differ from any evaluation's, which would else flatter a clone."""
        trained = self._trained
        evaluator = trained.evaluator(self.resolved, self._episodes, "recording")
        arguments = trained.weights_for(evaluator), trained.env_steps, trained.env_statistics, noise
        with self._requiring_settings_read(evaluator.modules):
            yield from evaluator.record(*arguments, seed=self._seed, in_turn=self._plays_in_turn)

    @contextmanager
    def _requiring_settings_read(self, modules: Mapping[str, Any]) -> Iterator[None]:
        """Surrounds playing. Afterwards it refuses any given setting that its module did not read."""
        from parmod.state.live_settings import settings_read_by

        playing = self.resolved.for_evaluation()[0]
        arguments = ", ".join(
            f"{key}={reprlib.repr(value)}" for key, value in secrets.hidden(playing.make_env.kwargs).items()
        )
        if arguments or playing.env_name != self.resolved.env_name:
            logger.info("Playing %s%s.", playing.env_name, arguments and f" with {arguments}")
        with ExitStack() as watching:
            watching.enter_context(code_digests.running(self.resolved))
            changed = [scope for scope, names in self._module_settings.items() if names]
            read = {scope: watching.enter_context(settings_read_by(modules[scope])) for scope in changed}
            yield
        for scope in changed:
            if unused := [name for name in self._module_settings[scope] if name not in read[scope]]:
                raise UsageError(f"{unused[0]} has no say in this evaluation: {scope} does not read it while it acts.")


def _setting_name(key: str) -> str:
    """The setting that a key such as `job.policies.left` belongs to."""
    return key.strip().removeprefix("job.").partition(".")[0]


def _given_env(env: Any, job: JobSpec, config: JobConfig) -> tuple[str, EnvMaker]:
    if isinstance(env, gym.Env):
        return type(env.unwrapped).__name__, other_env(lambda: _Borrowed(env), config)[1]
    if isinstance(env, TensorEnv) and is_live_env(env):
        return type(env).__name__, other_env(lambda: env, config)[1]
    source = job.env if isinstance(env, str) and job.env and env == job.env_name else env
    return other_env(canonical_env_name(source) if isinstance(source, str) else source, config)


def _remembered_job(folder: JobFolder, stored: Mapping[str, Any]) -> JobSpec | None:
    job = _run_here.get(folder.path)
    return job if job and job.identity == JobSpec.identity_of(stored) else None


def open_for_evaluation(
    jobdir: str | os.PathLike, *, best: bool, checkpoint: int | None, job: JobSpec | None, allow_changes: bool = False
) -> Trained:
    folder = JobFolder.to_read(jobdir)
    job = job or _remembered_job(folder, folder.require_record()["settings"])
    return Trained.open(
        folder.path, best=best, checkpoint=checkpoint, job=job, needs_env=False, allow_changes=allow_changes
    )


def _opened(
    policy_or_dir: Any, *, best: bool, checkpoint: int | None, job: JobSpec | None, allow_changes: bool
) -> Trained:
    if isinstance(policy_or_dir, (str, os.PathLike)):
        return open_for_evaluation(
            policy_or_dir, best=best, checkpoint=checkpoint, job=job, allow_changes=allow_changes
        )
    if (trained := getattr(policy_or_dir, "_loaded_from", None)) is None:
        raise UsageError(
            f"evaluate takes a job's folder, an agent from pm.load or a function, not a {type(policy_or_dir).__name__}."
        )
    if best or checkpoint is not None:
        raise UsageError("A loaded agent has its weights already. Pass best or checkpoint to pm.load.")
    if allow_changes:
        trained = dataclasses.replace(trained, allow_changes=True)
    if trained.lacks_parts:
        job = job or _remembered_job(JobFolder(trained.job.folder), trained.checkpoint.manifest["settings"])
    return trained.through(job) if job else trained


def _play_function(
    function: Callable[..., Any], env: Any, episodes: Any, save_to: Any, name: Any, settings: Mapping[str, Any]
) -> dict[str, Any]:
    from parmod.runtime.trained import function_episodes  # it imports TensorFlow

    if env is None:
        raise UsageError('A function has no env of its own. Name one, as in pm.evaluate(policy, "Pendulum-v1").')
    if name is not None and save_to is None:
        raise UsageError("name is for a result that is saved. Add save_to=FOLDER.")
    name = getattr(getattr(function, "func", function), "__name__", type(function).__name__) if name is None else name
    if save_to is not None and (not isinstance(name, str) or name.strip() in ("", "<lambda>")):
        raise UsageError('Tables need a name for this function. Add one, as in name="scripted".')
    if is_live_env(env) and save_to is not None:
        raise UsageError("A saved result must say what was played. Give the env's name or class, and env_kwargs.")
    source = (lambda: _Borrowed(env) if isinstance(env, gym.Env) else env) if is_live_env(env) else env
    resolved = function_episodes.resolved_for(function, source, settings)
    scores = function_episodes.play(resolved, checked_episodes(episodes), HELD_OUT)
    if save_to is not None:
        function_episodes.save(resolved, name, scores, save_to)
    return scores


def evaluate(
    policy_or_dir: Any,
    env: Any = None,
    episodes: int | None = None,
    *,
    dataset: Any = None,
    best: bool = False,
    checkpoint: int | None = None,
    job: JobSpec | None = None,
    allow_changes: bool = False,
    save_to: str | os.PathLike | None = None,
    name: str | None = None,
    **settings: Any,
) -> dict[str, Any]:
    """Play greedy episodes, 10 by default, or estimate their return from a `dataset`, as `parmod eval --json` does.

    It takes a job's folder, its `Summary`, or the agent that `load` gave. `env` is a name, a factory or a live env, in
    place of the job's evaluation env. `settings` are such as `env_kwargs={"demand": 9}`, `log_info` and `seed`. Code of
    the agent or of the job's env that differs from what was trained is refused, unless you `allow_changes`.

    `returns` and `lengths` have a value for each episode, and so has each key under `info`. The means are
    `mean_return`, `mean_length` and `mean_info`. With several agents, `agent_returns` has a list for each, and
    `policy_returns` and `team_returns` have means. Any `constraints` have their `limit`, `mean`, `error` and `verdict`.

    The policy may also be a function from one observation to an action. It needs an `env`, and gets the action mask if
    it has an argument `mask`. `save_to` is a folder in which `compare` and `plot` then find its result as a baseline,
    under its `name`.

    With a `dataset`, a function may also return probabilities by action. The only setting is then `columns`. The
    result has `estimates`, the `logged` return, and a `verdict`.
    """
    options: dict[str, Any] = {"best": best, "checkpoint": checkpoint, "job": job, "allow_changes": allow_changes}
    owner = getattr(policy_or_dir, "__self__", None)
    if getattr(owner, "_loaded_from", None) and policy_or_dir.__name__ == "predict":
        policy_or_dir = owner  # which knows what it was trained on
    is_function = callable(policy_or_dir) and not hasattr(policy_or_dir, "_loaded_from")
    if is_function and (given := [option for option, value in options.items() if value]):
        raise UsageError(f"{given[0]} is for a job, and this policy is a function.")
    if (save_to, name) != (None, None) and not (is_function and dataset is None):
        raise UsageError("save_to and name are for a function that plays an env.")
    if dataset is None:
        episodes = 10 if episodes is None else episodes
        if is_function:
            return _play_function(policy_or_dir, env, episodes, save_to, name, settings)
        return Evaluation(_opened(policy_or_dir, **options), episodes, env, settings).play()
    if env is not None or episodes is not None:
        raise UsageError("An evaluation on a dataset plays nothing, so it takes no env and no episodes.")
    if not is_function:
        return evaluate_job(_opened(policy_or_dir, **options), dataset, settings)
    return evaluate_function(policy_or_dir, dataset, settings)
