import numpy as np

from parmod.runtime.loop import trainer
from parmod.runtime.loop.collectors import Collector
from parmod.runtime.workers.worker import Rollout
from tests.support.jobs import metrics, small_job
from tests.support.modules import recorder


class Counting(Collector):
    """A collector with no envs and no workers. Every other request comes too early."""

    def __init__(self, resolved, hosts, backups):
        hosts.start(None, 0)
        self.requests = 0

    def next_rollout(self, weights, rounds, env_steps):
        self.requests += 1
        column = np.full((5, 1), self.requests, np.float32)
        batch = {"reward": column, "action": column, "next_obs": column[..., None]}
        return None if self.requests % 2 else Rollout(batch, [], rounds)

    def finish_round(self, averages):
        averages.add("requests", self.requests)

    def get_state(self):
        return {"requests": self.requests}

    def set_state(self, state):
        self.requests = state["requests"]
        return []


def test_the_trainer_needs_nothing_but_the_protocol(monkeypatch):
    monkeypatch.setattr(trainer, "open_collector", Counting)
    job = small_job(others={"log": recorder(seen := [])}, log_every=5)
    job.run("job", steps=10)
    assert job.run("job", steps=20).exact
    assert [(batch["reward"][0, 0], info.env_steps) for batch, info in seen] == [(2, 5), (4, 10), (6, 15), (8, 20)]
    assert [line["requests"] for line in metrics("job")] == [2, 4, 6, 8]
