"""Checks each policy of an env with several agents, on the batches that its own agents have filled."""

from collections.abc import Iterator
from typing import Any

from parmod.runtime.loop.trainer import Trainer
from parmod.testing import trial
from parmod.testing.carries import check_actor, check_greedy_step
from parmod.utils import nest
from parmod.utils.findings import Finding


def latest_batches(trainer: Trainer) -> dict[str, dict[str, Any]]:
    """Returns a dict that from now on holds the last batch of each policy, and of each module that one calls."""
    batches: dict[str, dict[str, Any]] = {}

    def watch(scope: str) -> None:
        feed = trainer.hosts.learners[scope].target.learners[scope]._feed  # type: ignore[attr-defined]
        deliver = feed.deliveries

        def noting(*arguments: Any) -> list:
            deliveries = deliver(*arguments)
            if deliveries:
                batches[scope] = deliveries[-1].batch
            return deliveries

        feed.deliveries = noting

    for scope, module in trainer.resolved.modules.items():
        if module.agents or module.callers:
            watch(scope)
    return batches


def check_policy(trainer: Trainer, scope: str, batch: dict[str, Any]) -> Iterator[Finding]:
    (learner, replica), replicas = trial.copies(trainer, scope), trial.replicas_of(trainer)
    obs, mask = nest.map_nest(lambda column: column[-1], batch["obs"]), batch["mask"][-1] if "mask" in batch else None
    replicas.load(trainer.hosts.call_learners("weights"))
    before = trial.digests(replica)

    def acted(copy: Any) -> list[dict[str, Any]]:
        return [trial.act_once(copy, obs, mask, replicas.modules, greedy=greedy) for greedy in (False, True)]

    actions = acted(replica)
    if changed := trial.differing(before, trial.digests(replica)):
        yield trial.changed_by_acting(changed)
    elif not trial.are_close(actions, acted(learner)):
        yield trial.unlike_the_learner(learner, before, "acts")
    else:
        yield from check_actor(replica, batch, replicas.modules)
        yield from check_greedy_step(replica, batch, replicas.modules)
    yield from trial.slow_acting(replica)
