import json
import shutil
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

import parmod as pm
from parmod.buffers import ReplayBuffer
from parmod.runtime.checkpoints.buffer_files import read_replay
from parmod.runtime.config.resolved import ResolvedJob
from parmod.runtime.trained.trained_job import Trained
from parmod.utils import nest
from tests.support.datasets import Slide, numbered, write_flat
from tests.support.envs import Masked, Walk
from tests.support.jobs import assert_resumes_exactly, contents, metrics, small_job
from tests.support.modules import Linear, recorder

LENGTHS = [3, 2, 4, 5, 1, 6, 2, 3, 4, 2]


@pytest.fixture(autouse=True)
def _data(_own_folder_and_registry):
    write_flat("a.npz", numbered(LENGTHS))


class Drawer(pm.OffPolicyAgent):
    """NumPy only. It doubles the rewards, and counts how often it has drawn each row."""

    presets = {"*": {"rollout_steps": 3, "updates_per_round": 4, "batch_size": 8, "eval_every": 0, "log_every": 4}}

    def __init__(self, scope, spec, config):
        super().__init__(scope, spec, config)
        self.drawn, self.ends = np.zeros(sum(LENGTHS)), set()

    def act(self, obs, ctx):
        return {"action": np.ones((len(obs), *self.spec.action.shape), self.spec.action.dtype)}

    def store_transitions(self, batch, info):
        super().store_transitions(batch | {"reward": 2 * batch["reward"]}, info)

    def update(self, batches, lr):
        rows = (batches["reward"] / 2).astype(int)
        np.add.at(self.drawn, rows.clip(0), 1)
        self.ends = {*self.ends, *rows[batches["discount"] == 0].tolist()}
        return {"updates": np.array([len(rows)]), "errors": rows + 1.0}


def test_each_pass_gives_every_training_step_once_in_a_new_order():
    seen = []
    small_job(Slide, others={"seen": recorder(seen)}, dataset="a.npz", rollout_steps=4, steps=16).run("job")
    batch = nest.concatenate([batch for batch, _ in seen])
    first, second = batch["reward"].reshape(2, 32).tolist()
    assert sorted(first) == sorted(second) == list(range(32)) and first != second
    assert (batch["first"] == (batch["obs"][..., 1] == 0)).all()
    assert [info.env_steps for _, info in seen] == list(range(1, 17))
    assert sorted(own.length for _, info in seen for own in info.episodes) == sorted(LENGTHS * 2)
    assert not [line for line in metrics("job") if "episode_return" in line]


@pytest.mark.parametrize("width", [1, 3])
def test_a_buffer_draws_from_all_training_episodes_from_the_first_update(width):
    job = small_job(None, Drawer, dataset="a.npz", holdout=0.3, batch_size=500, buffer_size=5, envs_per_worker=width)
    job.run("job", steps=4)
    agent, episodes = pm.load("job", job=job), np.repeat(range(10), LENGTHS)
    trained_on = set(episodes[agent.drawn > 0])
    assert len(trained_on) == 7 and (agent.drawn[np.isin(episodes, list(trained_on))] > 0).all()
    assert agent.drawn.sum() == 4 * 500 and agent.ends == {4} and metrics("job")[-1]["env_steps"] == 4


class OwnBuffer(Linear):
    def __init__(self, scope, spec, config):
        super().__init__(scope, spec, config)
        self.memory = ReplayBuffer(10, n_step=2, seed=self.rng.integers(99))
        self.dreams = ReplayBuffer(10, seed=0)

    def store_transitions(self, batch, info):
        self.memory.add(batch)

    def train(self):
        sample = self.memory.sample(2, 1)
        self.dreams.add({name: own for name, own in sample.items() if name not in ("index", "discount")})
        self.weights += np.sin(sample["reward"].sum() + self.dreams.sample(1)["reward"])
        return {"held": len(self.memory)}


@pytest.mark.parametrize(
    ("agent", "settings"), [(Drawer, {"prioritized": True, "envs_per_worker": 2}), (OwnBuffer, {}), (Linear, {})]
)
def test_a_resume_is_exact_and_checkpoints_hold_no_copy(agent, settings):
    assert_resumes_exactly(small_job(None, agent, dataset="a.npz", eval_every=8, **settings), [4, 20], 40)
    assert metrics("resumed")[-1]["heldout_loss"] == metrics("unbroken")[-1]["heldout_loss"]
    assert bool(list(Path("resumed").glob("segments/*"))) == (agent is OwnBuffer)  # whose dreams are its own


def test_the_size_of_a_checkpoint_does_not_follow_the_datas_steps():
    write_flat("large.npz", numbered([1_000] * 30))
    for name in ("a", "large"):
        small_job(Slide, OwnBuffer, dataset=f"{name}.npz", steps=1).run(name)
    assert sum(map(len, contents("large").values())) < 1.05 * sum(map(len, contents("a").values()))


def test_moved_data_resumes_and_changed_data_is_refused(cli, monkeypatch):
    pm.register_module("linear", Linear)
    assert cli("train", "linear", "--dataset", "a.npz", "--steps", 2)[0] == 0
    folder = Path("runs/linear-a.npz-seed0").absolute()
    write_flat("moved.h5", numbered(LENGTHS))
    assert cli("resume", folder, "--dataset", "moved.h5", "--steps", 3)[0] == 0
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    assert cli("resume", folder, "--steps", 4)[0] == 0
    facts, before = json.loads(cli("inspect", folder, "--json")[1]), contents(folder)
    assert facts["exact"] and (facts["dataset"]["episodes"], facts["dataset"]["steps"]) == (10, 32)
    write_flat("../moved.h5", numbered(LENGTHS, terminal=(2,)))
    for flags in (["--steps", 9, "--allow-changes"], []):  # also once it has finished
        status, _, errors = cli("resume", folder, *flags)
        assert status == 2 and "moved.h5 is not the data that this job began with" in errors
    assert contents(folder) == before


class MeanReward(pm.ParallelModule):
    def store_transitions(self, batch, info):
        self.noise = self.rng.random() + np.random.random()

    def train(self):
        return {}

    def held_out_losses(self, batch):
        self.rng.random(), np.random.random()
        return {"loss": batch["reward"].mean(), "steps": batch["reward"].size}


def test_held_out_scores_have_their_known_values():
    job = small_job(None, Drawer, {"mean": MeanReward}, dataset="a.npz", holdout=0.3, steps=8, batch_size=500)
    job = job.with_settings(best_by="heldout_loss")
    summary, columns = job.run("job", eval_every=4), numbered(LENGTHS)
    held, line = pm.load("job", best=True, job=job).drawn == 0, metrics("job")[-1]
    error = (1 - columns["actions"][held]) / (np.ptp(columns["actions"]) / 2)
    assert line["heldout_loss"] == pytest.approx(np.square(error).mean()) == summary.best["value"]
    assert line["mean/heldout_loss"] == pytest.approx(columns["rewards"][held].mean())
    assert job.run("unscored").digest == summary.digest
    small_job(None, MeanReward, dataset="a.npz", holdout=0.3, steps=1, eval_every=1, seed=5).run("alone")
    assert metrics("alone")[-1]["heldout_loss"] == line["mean/heldout_loss"]


class Counter(Linear):
    """It guesses that the action is the number of steps so far."""

    def initial_carry(self):
        return np.zeros((), int)

    def act(self, obs, ctx):
        action, ctx.carry = ctx.carry, ctx.carry + 1
        return {"action": action}


class Sure(Counter):
    def estimate(self, obs, ctx):
        return {"probabilities": np.where(np.arange(4) == ctx.carry[:, None], 0.7, 0.1)}


@pytest.mark.parametrize(("agent", "loss"), [(Counter, 0.25), (Sure, -0.75 * np.log(0.7) - 0.25 * np.log(0.1))])
def test_choices_are_scored_in_turn_for_an_agent_with_a_carry(agent, loss):
    write_flat("a.npz", numbered([4] * 6) | {"actions": np.tile([0, 1, 0, 3], 6)})
    small_job(None, agent, dataset="a.npz", holdout=0.5, steps=1, eval_every=1).run("job")
    assert (metrics("job")[0]["heldout_loss"], metrics("job")[0]["heldout_accuracy"]) == pytest.approx((loss, 0.75))


def test_a_job_without_an_env_is_compared_plotted_and_played_on_one(cli):
    pm.register_module("linear", Linear)
    pm.register_env("Slide", Slide)
    for seed in (0, 1):
        small_job(None, "linear", dataset=Path("a.npz"), steps=4, eval_every=2, seed=seed).run(f"runs/{seed}")
    table = json.loads(cli("compare", "runs", "--json")[1])
    assert (table["metric"], table["better"]) == ("heldout_loss", "min") and cli("plot", "runs")[0] == 0
    assert "has no env. Name one with --env" in cli("eval", "runs/0")[2]
    assert json.loads(cli("eval", "runs/0", "--env", "Slide", "--best", "--json")[1])["mean_length"] == 5
    assert cli("eval", "runs/0", "--env", "CartPole-v1")[0] == 2


def test_runs_are_grouped_by_the_data_and_not_by_its_place(cli):
    for seed, (path, terminal) in enumerate([("a.npz", (1,)), ("b.npz", (1,)), ("b.npz", (2,))]):
        write_flat(path, numbered(LENGTHS, terminal))
        small_job(None, dataset=path, steps=2, eval_every=2, seed=seed).run(f"runs/{seed}")
    groups = json.loads(cli("compare", "runs", "--json")[1])["groups"]
    assert [own["runs"] for own in groups] == [2, 1] and all(own["baseline"] == own["label"] for own in groups)


@pytest.mark.parametrize(
    ("env", "settings", "mode"),
    [
        (None, {}, "min"),
        (None, {"best_by": "heldout_accuracy"}, "max"),
        (None, {"best_mode": "max"}, "max"),
        (Slide, {}, "max"),
        (Slide, {"best_by": "heldout_loss", "holdout": 0.1}, "min"),
    ],
)
def test_the_best_held_out_score_is_the_lowest_loss_or_the_highest_accuracy(env, settings, mode):
    job = small_job(env, dataset="a.npz", steps=1, eval_every=1, **settings)
    job.run("job")
    assert job.run("job", steps=2).settings["job"]["best_mode"] == mode


def test_a_tune_trial_finds_the_data_from_its_own_folder_and_reports_its_score(monkeypatch):
    trainable = pm.as_trainable(job := small_job(None, dataset="a.npz", steps=4, eval_every=4), report_every=4)
    loss = job.run("alone").best["value"]
    monkeypatch.chdir("alone")
    trial = object.__new__(trainable)
    trial.setup({})
    assert trial.step() == {"episode_return": -loss, "env_steps": 4, "done": True}
    trial.cleanup()


@pytest.mark.parametrize("change", [{"terminals": np.arange(32) == 31}, {"rewards": np.arange(32) == 31}])
def test_a_job_goes_on_with_the_reading_that_it_began_with(change, monkeypatch):
    write_flat("a.npz", numbered(LENGTHS) | change | {"next_observations": None})
    job = small_job(Slide, dataset="a.npz", eval_every=0)
    with monkeypatch.context() as earlier:
        earlier.setattr(ResolvedJob, "is_strict", property(lambda _: False, lambda *_: None))
        unbroken = job.run("unbroken", steps=20)
        job.run("resumed", steps=10)
    assert job.run("resumed", steps=20).digest == unbroken.digest


def test_a_holdout_needs_two_episodes():
    write_flat("a.npz", numbered([5]))
    with pytest.raises(pm.UsageError, match="one episode, so none can be held out"):
        small_job(None, dataset="a.npz", holdout=0.5).run("job")


class Relabels(pm.ParallelModule):
    def annotate(self, batch):
        return {"reward": 0 * batch["reward"] + 3}

    def store_transitions(self, batch, info):
        pass

    def train(self):
        pass


def test_annotations_and_views_reach_the_buffer(caplog):
    agent = pm.module(Drawer, view=lambda batch: {"reward": batch["reward"] + 1})
    job = small_job(Slide, agent, {"labels": Relabels}, dataset="a.npz", steps=4)
    job.run("job")
    assert pm.load("job", job=job).drawn.nonzero()[0].tolist() == [4] and "WARNING" not in caplog.text


def test_annotations_that_a_buffer_would_keep_from_before_training_are_refused():
    model = pm.module("forward_model", hidden=[2], updates_per_round=1, bonus=1e-3)
    with pytest.raises(pm.UsageError, match="The reward that model annotates changes as it learns"):
        small_job(Slide, Drawer, {"model": model}, dataset="a.npz", steps=40).run("job")


@pytest.mark.parametrize(
    ("env", "agent", "settings", "cause"),
    [
        (None, Linear, {"dataset": None}, "needs an env, or a dataset"),
        (Slide, Linear, {"dataset": None, "holdout": 0.2}, "holdout is for a job with a dataset"),
        (Slide, "bc", {"dataset": None}, "bc learns from recorded data"),
        (None, Linear, {"env_kwargs": {"g": 1}}, "env_kwargs needs an env"),
        (Slide, Linear, {"lag": 1}, "lag is about collecting"),
        (Slide, Linear, {"best_by": "heldout_loss"}, "needs episodes that are held out"),
        (Slide, Drawer, {"warmup_steps": 5}, "warmup_steps counts random actions"),
        (Slide, Drawer, {"prefill": "a.npz"}, "prefill is for a job that learns from an env"),
        (Walk, Linear, {}, "episode 0, row 1: the column actions"),
        (Slide, Drawer, {"dataset": None, "prefill": "a.npz", "buffer_size": 31}, "must be at least 32"),
        (Slide, Drawer, {"dataset": None, "prefill": "b.npz"}, "no dataset b.npz"),
    ],
)
def test_what_would_be_ignored_is_refused_before_anything_is_written(env, agent, settings, cause):
    with pytest.raises(pm.UsageError, match=cause):
        small_job(env, agent, **{"dataset": "a.npz"} | settings).run("job")
    assert not Path("job/job.json").exists()


def test_an_on_policy_agent_is_told_why_it_cannot_learn():
    with pytest.raises(pm.UsageError, match="PPO learns from the column 'log_prob'"):
        small_job(None, "ppo", dataset="a.npz", hidden=[2]).run("job")


def test_a_job_cannot_change_between_an_env_and_a_dataset():
    small_job(Slide, steps=5).run("online")
    small_job(Slide, steps=5, dataset="a.npz").run("offline")
    for folder, dataset in (("online", "a.npz"), ("offline", None)):
        with pytest.raises(pm.UsageError, match="belongs to another job: it learns from"):
            small_job(Slide, steps=9).run(folder, dataset=dataset, allow_changes=True)


def test_a_modules_own_settings_of_these_names_stay_its_own():
    class Older(Drawer):
        @dataclass(frozen=True)
        class Config(Drawer.Config):
            dataset: str = "mine"

    job = small_job(Slide, Older, steps=3, **{"agent.dataset": "other"})
    stored = job.run().settings
    assert job.folder.name == "Older-Slide-seed0" and stored["job"]["dataset"] is None
    assert stored["modules"]["agent"]["config"]["dataset"] == "other"


@pytest.mark.parametrize("width", [1, 2])
def test_a_prefill_is_drawn_from_at_once_and_saved_with_the_buffer(width):
    settings = {"warmup_steps": 0, "batch_size": 500, "envs_per_worker": width, "steps": 3 * width}
    job = small_job(Slide, Drawer, prefill="a.npz", **settings)
    job.run("resumed")
    assert pm.load("resumed", job=job).drawn.all()
    unbroken = job.run("unbroken", steps=30)
    shutil.move("a.npz", "gone.npz")
    assert job.run("resumed", steps=30).digest == unbroken.digest
    assert pm.collect("resumed", "all", replay=True)["steps"] == 32 + 30


def test_a_prefill_without_masks_allows_every_action():
    columns = numbered() | {"observations": np.ones((9, 4)), "next_observations": np.ones((9, 4))}
    write_flat("a.npz", columns | {"actions": np.zeros(9, int)})
    small_job(Masked, "dqn", prefill="a.npz", steps=1, rollout_steps=1, hidden=[2], eval_every=0).run("job")
    [buffer] = read_replay(Trained.open("job", needs_env=False).checkpoint, "agent")
    assert buffer._ring.read("next_mask", np.arange(10)).sum(1).tolist() == [4] * 9 + [2]
