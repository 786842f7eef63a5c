from dataclasses import dataclass
from math import cos, pi
from pathlib import Path

import pytest
import tensorflow as tf

import parmod as pm
from parmod.agents import PPO
from parmod.runtime.config.resolved import resolve
from parmod.runtime.config.settings_files import read_settings
from parmod.utils.schedules import parse_all
from tests.support.envs import Walk
from tests.support.jobs import metrics, small_job
from tests.support.modules import recorder
from tests.support.open_agents import TINY, tiny_job, weights
from tests.support.trained import unbroken_run


def logged(folder, name):
    return [line[f"agent/{name}"] for line in metrics(folder)]


class Dial(PPO):
    """Its term shows the value that the compiled update got."""

    @dataclass(frozen=True)
    class Config(PPO.Config):
        pull: float = 8.0

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.dial = tf.Variable(0.0)

    def extra_loss(self, batch, features):
        return {"seen": self.config.pull + tf.stop_gradient(self.dial) - self.dial}

    def train(self):
        return super().train() | {"traces": len(self._gradient_steps.traces)}


@pytest.mark.slow
def test_the_values_in_force_are_those_worked_out_by_hand():
    schedules = {"entropy_weight": "linear:0", "clip": "cosine:0.1", "pull": "40:4,80:2", "lr": "0:0.01,100:0"}
    job = small_job(Walk, Dial, **TINY | {"steps": 100}, entropy_weight=0.5, clip=0.3, schedules=schedules)
    job.run("job", max_grad_norm=0, epochs=1)
    assert logged("job", "entropy_weight") == pytest.approx([0.4, 0.3, 0.2, 0.1, 0])
    assert logged("job", "clip") == pytest.approx([0.2 + 0.1 * cos(pi * n / 5) for n in range(1, 6)])
    assert logged("job", "lr") == pytest.approx([0.008, 0.006, 0.004, 0.002, 0])
    assert logged("job", "pull") == [6, 4, 3, 2, 2] == pytest.approx(logged("job", "seen"), abs=1e-5)
    assert weights(job, "job")["dial"] == pytest.approx(2 * (0.008 + 0.006 + 0.004 + 0.002), rel=1e-3)
    assert logged("job", "traces") == [1] * 5


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "schedules"),
    [
        ("ppo", [{"entropy_weight": "linear:1"}, {"max_grad_norm": "linear:0.001"}]),
        ("dqn", [{"epsilon": "20:0"}, {"gamma": "linear:0.1"}]),
        ("sac", [{"tau": "linear:1"}]),
    ],
)
@pytest.mark.without_xla
def test_a_schedule_changes_the_weights_and_resumes_exactly(name, schedules):
    runs = []

    def learned(folder, schedule):
        job = tiny_job(name, schedules=schedule, schedule_steps=60 * bool(schedule))
        runs.append(unbroken_run(job, folder))
        return b"".join(value.tobytes() for value in weights(job, folder).values())

    assert len({learned(f"job{index}", own) for index, own in enumerate([{}, *schedules])}) == len(schedules) + 1
    assert len({run.digest for run in runs}) == len(schedules) + 1
    runs[1].assert_resumes_exactly(20)


@pytest.mark.without_xla
def test_replicas_act_with_the_value_in_force():
    seen = []
    settings = {"schedules": {"epsilon": "0:1,20:0"}, "updates_per_round": 1, "lr": 1e-12, "steps": 100}
    settings |= {"normalize_obs": False}
    tiny_job("dqn", others={"recorder": recorder(seen)}, **settings).run("job")
    agent = pm.load("job")
    is_greedy = [(agent.predict(batch["obs"].reshape(-1, 2)) == batch["action"].ravel()).all() for batch, _ in seen]
    assert is_greedy == [False, True, True, True, True]


def test_more_steps_do_not_stretch_a_schedule_and_a_line_has_the_latest_value():
    job = tiny_job("dqn", warmup_steps=1000, schedules={"lr": "linear:0.2"}, lr=1, log_every=40)
    job.run("job", steps=80), job.run("job", steps=160)
    assert logged("job", "lr") == pytest.approx([0.6, 0.2, 0.2, 0.2])


def test_taking_a_schedule_out_is_a_change_that_restores_the_setting():
    job = tiny_job("dqn", warmup_steps=1000, lr=1, steps=20)
    job.run("job", schedules={"lr": "linear:0.2"})
    with pytest.raises(pm.UsageError, match="schedules"):
        job.run("job", steps=40, schedules={"lr": None})
    job.run("job", steps=40, schedules={"lr": "none"}, allow_changes=True)
    assert pm.load("job").config.lr == 1 and "agent/lr" not in metrics("job")[-1]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.toml", 'schedules.clip = "1000:0.5, 2k:0.1"'),
        ("b.toml", "[schedules.clip]\n1000 = 0.5\n2000 = 0.1"),
        ("c.toml", "schedules.clip = [[1000, 0.5], [2000, 0.1]]"),
        ("a.yaml", "schedules:\n  clip: 1000:0.5,2000:0.1"),
        ("b.yaml", "schedules:\n  clip:\n    - 1000:0.5\n    - 2000:0.1"),  # YAML 1.1 reads these in base 60
        ("c.yaml", "schedules:\n  clip: {1000: 0.5, 2e3: 1e-1}"),
    ],
)
def test_points_as_files_hold_them(name, text):
    Path(name).write_text(text)
    config = resolve(small_job(Walk, "ppo").with_settings(**read_settings(Path(name)))).modules["agent"].config
    schedule = parse_all(config.schedules, config, config.schedule_steps, ())["clip"]
    assert [schedule.at(step) for step in (0, 500, 1500, 9000)] == pytest.approx([0.2, 0.35, 0.3, 0.1])


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("clipp=linear:0", "Did you mean 'clip'"),
        ("epochs=linear:1", "epochs is not declared as a float"),
        ("log_std=linear:-1", "used only to build"),
        ("clip=0.1", "must be linear:END"),
        ("clip=linear", "must be linear:END"),
        ("clip=exponential:0.1", "must be linear:END"),
        ("clip=linear:fast", "must be a"),
        ("gamma=linear:2", "Each value of schedules.gamma"),
        ("clip=10:0.1,5:0.2", "must rise"),
        ("clip=0.5:0.1", "Each step of schedules.clip"),
    ],
)
def test_a_wrong_schedule_is_refused(cli, flag, message):
    status, _, errors = cli("--set", f"schedules.{flag}", job=tiny_job("ppo", jobdir="job"))
    assert status == 2 and message in errors


def test_a_setting_that_a_schedule_replaces_is_refused():
    with pytest.raises(pm.UsageError, match="lr has a schedule, so anneal_steps is not used"):
        resolve(tiny_job("ppo", anneal_steps=10, schedules={"lr": "linear:0"}))
    with pytest.raises(pm.UsageError, match="The schedule of clip has a point at step 0"):
        resolve(tiny_job("ppo", clip=0.1, schedules={"clip": "0:0.3,9:0.2"}))
    assert resolve(tiny_job("ppo", lr=0.5, schedules={"lr": "0:0.5,9:0"})).modules["agent"].config.lr == 0.5
