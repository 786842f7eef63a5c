import random

import numpy as np
import pytest
from gymnasium import spaces
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import parmod as pm
from tests.support.envs import AnySpaces, ReusedArray, Walk
from tests.support.jobs import metrics, small_job
from tests.support.modules import Linear, Messy, recorder


@pytest.mark.slow
@pytest.mark.without_xla
def test_one_seed_gives_one_digest_whatever_is_logged_or_evaluated():
    job = small_job(agent=Messy, workers=2)
    digest = job.run("a").digest
    random.seed(5), np.random.seed(5)
    assert job.run("b", eval_every=20, log_every=1, checkpoint_every=30).digest == digest
    assert job.run("c", seed=1).digest != digest
    assert np.random.rand() == np.random.RandomState(5).rand()  # jobs leave the caller's RNG alone


def test_an_env_that_reuses_its_array_is_recorded_correctly():
    seen = []
    small_job(ReusedArray, others={"log": recorder(seen)}, steps=5).run("job")
    [(batch, info)] = seen
    assert batch["obs"].ravel().tolist() == [0, 1, 2, 0, 1]
    assert batch["next_obs"].ravel().tolist() == [1, 2, 3, 1, 2]
    assert batch["truncated"].ravel().tolist() == [False, False, True, False, False]
    assert info == pm.RoundInfo(5, 1, 0, (pm.Episode(0, 3.0, 3, False),))
    with pytest.raises(ValueError, match="read-only"):
        batch["reward"][0] = 0


def test_discrete_start_is_added_at_the_boundary_only():
    seen, received = [], []

    def env():
        return AnySpaces(spaces.Discrete(2, start=7), spaces.Discrete(3, start=-1), received)

    small_job(env, others={"log": recorder(seen)}, rollout_steps=100).run("job")
    assert set(received) == {-1, 0, 1}
    assert (seen[0][0]["action"].ravel() - 1).tolist() == received
    assert set(seen[0][0]["obs"].ravel()) == {0, 1}


@pytest.mark.parametrize("start", [0, 2])
def test_an_env_gets_discrete_actions_in_its_spaces_type(start):
    received, actions = [], spaces.Discrete(3, start=start, dtype=np.int16)
    small_job(lambda: AnySpaces(spaces.Discrete(2), actions, received), steps=10).run("job")
    assert {type(action) for action in received} == {np.int16}


def test_workers_are_joined_in_order_and_keep_their_own_seeds():
    one, three = [], []
    small_job(others={"log": recorder(one)}, envs_per_worker=2, steps=1, info_keys=["left"]).run("one")
    small_job(others={"log": recorder(three)}, envs_per_worker=2, workers=3, steps=1).run("three")
    assert three[0][0]["obs"].shape == (5, 6, 2)
    assert (three[0][0]["obs"][:, :2] == one[0][0]["obs"]).all()
    assert len(set(three[0][0]["next_obs"][0, :, 0])) == 6
    assert (one[0][0]["left"] == one[0][0]["next_obs"][..., 1]).all()


def test_hooks_run_in_order_on_current_replicas():
    class Started(Walk):
        def reset(self, *, seed=None, options=None):
            super().reset(seed=seed)
            self.left = options["length"]
            return self.observe(), {}

    class Counter(pm.ParallelModule):
        def __init__(self, scope):
            super().__init__(scope)
            self.rounds = 0

        def reset_options(self, ctx):
            return {"length": 5}

        def annotate(self, batch):
            return {"reward": batch["reward"] * 0 + self.rounds}

        def store_transitions(self, batch, info):
            pass

        def train(self):
            self.rounds += 1

    class Doubler(Counter):
        def annotate(self, batch):
            return {"doubled": batch["reward"] * 2}

    class Peeking(Linear):
        def act(self, obs, ctx):
            return super().act(obs, ctx) | {"peek": np.full(len(obs), ctx.modules["count"].rounds)}

    seen = []
    small_job(Started, Peeking, {"count": Counter, "double": Doubler, "log": recorder(seen)}, steps=15).run("job")
    assert [(batch["doubled"][0, 0], batch["peek"][0, 0]) for batch, _ in seen] == [(0, 0), (2, 1), (4, 2)]
    assert all(info.episodes[0].options == {"length": 5} for _, info in seen)


def test_metrics_reach_the_file_tensorboard_and_callbacks():
    lines = []
    summary = small_job(callbacks=[lines.append], steps=33, log_every=10, eval_every=20).run("job")
    assert summary.env_steps == 35 and summary.status == "finished"
    assert [line["env_steps"] for line in metrics("job")] == [10, 20, 30, 35] == [line["env_steps"] for line in lines]
    assert [line["env_steps"] for line in lines if "eval_return" in line] == [20, 35]
    events = EventAccumulator("job/tensorboard").Reload()
    assert [event.value for event in events.Scalars("agent/loss")] == pytest.approx([x["agent/loss"] for x in lines])
    assert events.Histograms("agent/weights/histogram")[0].histogram_value.num == 2


@pytest.mark.parametrize(("key", "message"), [("reward", "is a column already"), ("left", "act returns too")])
def test_an_info_key_never_replaces_a_column(key, message):
    class Counting(Linear):
        def act(self, obs, ctx):
            return super().act(obs, ctx) | {"left": np.zeros(len(obs))}

    with pytest.raises(pm.UsageError, match=message):
        small_job(agent=Counting, info_keys=[key]).run("job")


def test_unsaveable_state_is_an_error_at_step_0(tmp_path):
    class Leaky(Linear):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            self.source = iter([1])

    with pytest.raises(pm.UsageError, match=r"Leaky\.source is a list_iterator"):
        small_job(agent=Leaky).run("job")
    assert not list(tmp_path.iterdir())
