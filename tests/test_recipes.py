"""The scripts of docs/recipes.md."""

import re
import runpy
from pathlib import Path

import pytest

import parmod as pm
from tests.support.chaos import logged_steps
from tests.support.forking import exit_status, start, wait_until
from tests.support.jobs import metrics

RECIPES = sorted(Path(__file__).parent.parent.glob("jobs/recipe_*.py"))
each_recipe = pytest.mark.parametrize("recipe", RECIPES, ids=lambda recipe: recipe.stem)


@each_recipe
def test_is_short_and_touches_no_private_name(recipe):
    code = recipe.read_text()
    assert len(code.splitlines()) <= 40 and not re.findall(r"\b_[a-zA-Z]\w*", code)
    for module, names in re.findall(r"^from (parmod\S*) import (.*)", code, re.M):
        assert set(names.split(", ")) <= set(__import__(module, fromlist=["__all__"]).__all__)


@pytest.mark.slow
@each_recipe
def test_passes_the_check_and_resumes_after_a_kill(recipe, cli):
    job = runpy.run_path(str(recipe))["job"]
    status, output, _ = cli("check", "--no-probes", job=job)
    assert status == 0, output

    small = {"envs_per_worker": 2, "rollout_steps": 16, "batch_size": 32, "eval_every": 0, "log_every": 1}
    small |= {"warmup_steps": 64, "updates_per_round": 4} if job.env == "Pendulum-v1" else {}
    small |= {"schedule_steps": 500} if "auxiliary" in recipe.name else {}
    job, source = job.with_settings(**small, steps=10**6, checkpoint_every=128, threads=1), None
    if "fine_tuning" in recipe.name:
        pm.Job("Pendulum-v1", {"agent": "ppo"}, model="dense", **small, steps=32).run("source")
        source = "source:agent/encoder"
    process = start(job, "--import", recipe, "--jobdir", "killed", *(["--init-from", source] if source else []))
    wait_until(lambda: logged_steps("killed") > 200 or not process.is_alive())
    process.kill()
    assert exit_status(process) == -9, Path("output.txt").read_text()
    job = job.with_settings(steps=logged_steps("killed") + 128)
    resumed, unbroken = job.run("killed", init_from=source), job.run("unbroken", init_from=source)
    assert resumed.exact and resumed.resumed_from[0] >= 128 and resumed.digest == unbroken.digest
    assert metrics("killed") == metrics("unbroken")
