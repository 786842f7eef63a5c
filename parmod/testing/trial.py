"""Runs a job inline, and looks at the copies of its modules."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from parmod.envs.restore.attributes import Doubt
from parmod.graphs.fast import Fast
from parmod.modules.agent import Agent
from parmod.modules.context import Context
from parmod.runtime.config.spec import JobSpec
from parmod.runtime.loop.session import Session, StartOptions
from parmod.runtime.loop.trainer import Trainer
from parmod.runtime.workers.module_view import View
from parmod.state.leaves import Kind, VariableLeaf
from parmod.state.walker import StateTree, transient_names
from parmod.utils import archive, nest
from parmod.utils.findings import Finding
from parmod.utils.seeding import GlobalStream, reseed

ROUNDS = 4


@contextlib.contextmanager
def running(job: JobSpec, folder: Path) -> Iterator[Trainer]:
    session = Session(
        job._with_job_settings(jobdir=folder, steps=10**12, placement="inline", mode="lockstep"), StartOptions()
    )
    try:
        session.open()
        assert session.trainer is not None
        yield session.trainer
    finally:
        session.close()


def advance(trainer: Trainer, rounds: int = ROUNDS) -> Any:
    return [trainer.advance() for _ in range(rounds)][-1]


def learner_of(trainer: Trainer, scope: str) -> Any:
    return trainer.hosts.learners[scope].target.learners[scope].module  # type: ignore[attr-defined]


def worker_of(trainer: Trainer) -> Any:
    host: Any = trainer.hosts.workers[0]
    return host.host.target.worker if hasattr(host, "host") else host.target


def replicas_of(trainer: Trainer) -> Any:
    return worker_of(trainer)._replicas


def copies(trainer: Trainer, scope: str) -> tuple[Any, Any]:
    return learner_of(trainer, scope), replicas_of(trainer).modules[scope]


def digests(subject: Any) -> dict[str, str]:
    return {path: archive.digest(leaf.get()) for path, leaf in StateTree(subject).leaves.items()}


def differing(first: dict[str, str], second: dict[str, str]) -> str:
    names = dict.fromkeys(path.partition("/")[0] for path in first | second if first.get(path) != second.get(path))
    return ", ".join(names)


def declared_transient(module: Any) -> list[str]:
    """Returns the attributes that its class marks as transient, without those that every agent has."""
    return sorted(transient_names(type(module)) - transient_names(Agent))


def trace_counts(trainer: Trainer, scope: str) -> dict[str, int]:
    counts: dict[str, int] = {}
    for copy in copies(trainer, scope):
        for traced in StateTree(copy).traced:
            counts[traced.name] = counts.get(traced.name, 0) + traced.trace_count()
    return counts


def retracing(trainer: Trainer, scope: str, earlier: dict[str, int]) -> Iterator[Finding]:
    for name, count in trace_counts(trainer, scope).items():
        if count > earlier.get(name, 0) + 1:  # one more may be a first call that came late
            advice = "Keep its arguments' shapes fixed. Pass numbers to a tf.function as tensors, or use @pm.compiled."
            yield Finding("retracing", f"{name} was traced {count} times in {2 * ROUNDS} rounds. {advice}")


def unrestored_env(trainer: Trainer) -> Finding:
    advice = "Draw all its randomness from self.np_random, or give it get_state() and set_state(state)."
    reason = trainer.env_failures[0]
    if isinstance(reason, Doubt):
        reason, advice = f"it did not get back {reason}", "Save that in get_state(), or name it in `transient`."
    return Finding("env", f"{trainer.resolved.env_name} cannot be restored: {reason}. {advice}")


def act_once(agent: Any, obs: nest.Nest, mask: Any, others: Any, *, greedy: bool) -> dict[str, Any]:
    count = len(nest.leaves(obs)[0])
    ctx = Context(np.random.default_rng(0), greedy, 10**9, np.ones(count, bool), mask, others)
    agent._begin_episodes(ctx)
    with GlobalStream(0):
        return nest.map_nest(np.array, agent.act(obs, ctx))


def _act_on_zeros(called: Any, others: Any) -> list[dict[str, Any]]:
    return [act_once(called, called.spec.zero_obs(2), None, others, greedy=greedy) for greedy in (False, True)]


def _annotations(annotator: Any, batch: dict[str, Any]) -> Any:
    if not annotator._overrides("annotate"):
        return {}
    state = annotator.rng.bit_generator.state
    reseed(annotator.rng, 0)
    with GlobalStream(0):
        columns = nest.map_nest(np.array, dict(annotator.annotate(nest.read_only(batch)) or {}))
    annotator.rng.bit_generator.state = state
    return columns


def are_close(first: nest.Nest, second: nest.Nest) -> bool:
    pairs = zip(nest.leaves(first), nest.leaves(second), strict=True)
    return all(np.allclose(*pair, atol=1e-5, equal_nan=True) for pair in pairs)


def check_acting(trainer: Trainer, scope: str, batch: dict[str, Any]) -> Iterator[Finding]:
    replicas, learner = replicas_of(trainer), learner_of(trainer, scope)
    replica, obs = replicas.modules[scope], nest.map_nest(lambda column: column[-1], batch["obs"])
    mask, others = batch["mask"][-1] if "mask" in batch else None, replicas.new_context(None, greedy=False).modules
    replicas.load(trainer.hosts.call_learners("weights"))
    before = digests(replica)
    if trainer.resolved.modules[scope].is_called:
        _act_on_zeros(replica, others)
    acted = [act_once(replicas.agent, obs, mask, others, greedy=greedy) for greedy in (False, True)]
    rng_state = replica.rng.bit_generator.state  # the hooks may draw from it
    replicas.annotate(batch)
    replicas._reset_options(replicas.new_context(np.random.default_rng(0), greedy=False))
    replica.rng.bit_generator.state = rng_state
    if changed := differing(before, digests(replica)):
        yield changed_by_acting(changed)
    else:
        is_agent = replica is replicas.agent
        acts_alike = not is_agent or are_close(
            acted, [act_once(learner, obs, mask, others, greedy=g) for g in (False, True)]
        )
        if replica is not replicas.agent and trainer.resolved.modules[scope].is_called:
            acts_alike = are_close(*(_act_on_zeros(copy, others) for copy in (replica, learner)))
        view = View.of_batches(trainer.resolved, scope)
        seen = view.of(batch) if view and replica._overrides("annotate") else batch
        if not (acts_alike and are_close(_annotations(replica, seen), _annotations(learner, seen))):
            yield unlike_the_learner(learner, before, "annotates" if acts_alike else "acts")
    if replica is replicas.agent:
        yield from slow_acting(replica)


def changed_by_acting(changed: str) -> Finding:
    advice = "Acting must leave the module unchanged: draw noise from ctx.rng, and keep per-env state in ctx.carry."
    return Finding("act", f"act() or a hook changes {changed}. {advice}")


def unlike_the_learner(learner: Any, of_replica: dict[str, str], verb: str) -> Finding:
    held = digests(learner) | {"rng": of_replica["rng"]}  # each replica has its own, and act() did not draw
    missing = differing(of_replica, held) or "nothing that the walker finds"
    hidden = ", ".join(declared_transient(learner)) or "nothing"
    advice = f"It does not receive {missing} (see replica_scopes), and {hidden} is marked transient."
    return Finding("replica", f"A worker's replica {verb} unlike the learner. {advice}")


def slow_acting(replica: Any) -> Iterator[Finding]:
    tree = StateTree(replica)
    fast = [traced for traced in tree.traced if isinstance(traced, Fast) or traced.trace_count()]
    has_variables = any(isinstance(leaf, VariableLeaf) for leaf in tree.select(Kind.WEIGHT).values())
    if has_variables and not fast:
        yield Finding(
            "speed", "act() calls no method marked @pm.fast, so its networks run many times slower than they could."
        )
