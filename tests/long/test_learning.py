"""Learning runs of under a minute each: a quicker check than benchmarks/learning.py after a change to an agent."""

import runpy
from pathlib import Path

import pytest

import parmod as pm
from parmod.cli.main import run

pytestmark = pytest.mark.long
JOBS = Path(__file__).parents[2] / "jobs"


@pytest.mark.parametrize(
    ("agent", "env", "steps", "bar"),
    [
        ("dqn", "CartPole-v1", 15_000, 150),
        ("muzero", "CartPole-v1", 15_000, 100),
        ("sac", "Pendulum-v1", 8_000, -400),
        ("td3", "Pendulum-v1", 10_000, -400),
        ("crossq", "Pendulum-v1", 8_000, -400),
    ],
)
def test_an_agent_learns(agent, env, steps, bar, tmp_path):
    summary = pm.Job(env, {"agent": agent}).run(tmp_path, steps=steps, threads=1)
    assert pm.evaluate(summary, best=True)["mean_return"] > bar  # random play: 22 and -1,200


def test_the_manuals_recurrent_agent_learns(tmp_path):
    job = runpy.run_path(str(JOBS / "recurrent_agent.py"))["job"]
    assert job.run(tmp_path, steps=100_000, threads=1).best["mean_return"] > 100  # without a memory, 45 is the most


@pytest.mark.parametrize("recipe", sorted(JOBS.glob("recipe_*.py")), ids=lambda recipe: recipe.stem)
def test_a_recipe_learns_the_probes(recipe):
    assert run(["check"], runpy.run_path(str(recipe))["job"]) == 0
