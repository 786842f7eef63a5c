"""The scripts of docs/recipes.md."""

import re
import runpy
from pathlib import Path

import pytest

import parmod as pm
from tests.support.forking import exit_status, start
from tests.support.open_agents import TINY
from tests.support.trained import unbroken_run

RECIPES = sorted(Path(__file__).parent.parent.glob("jobs/recipe_*.py"))
each_recipe = pytest.mark.parametrize("recipe", RECIPES, ids=lambda recipe: recipe.stem)


@each_recipe
def test_is_short_and_touches_no_private_name(recipe):
    code = recipe.read_text()
    assert len(code.splitlines()) <= 40 and not re.findall(r"\b_[a-zA-Z]\w*", code)
    for module, names in re.findall(r"^from (parmod\S*) import (.*)", code, re.M):
        assert set(names.split(", ")) <= set(__import__(module, fromlist=["__all__"]).__all__)


@pytest.mark.slow
@pytest.mark.without_xla
@each_recipe
def test_passes_the_check(recipe, cli):
    status, output, _ = cli("check", "--no-probes", job=runpy.run_path(str(recipe))["job"].with_settings(hidden=[4]))
    assert status == 0, output


@pytest.mark.slow
@each_recipe
def test_resumes_exactly_in_a_new_process(recipe):
    job = runpy.run_path(str(recipe))["job"]
    small = TINY | ({"warmup_steps": 0, "updates_per_round": 1} if job.env == "Pendulum-v1" else {"epochs": 1})
    small |= {"batch_size": 20}
    options, flags = {}, []
    if "fine_tuning" in recipe.name:
        pm.Job("Pendulum-v1", {"agent": "ppo"}, model="dense", **small).run("source", steps=20)
        options, flags = {"init_from": "source:agent/encoder"}, ["--init-from", "source:agent/encoder"]
    run = unbroken_run(job.with_settings(**small), **options)
    process = start(run.copy("resumed", at=40), "--import", recipe, *flags)
    assert exit_status(process) == 0, Path("output.txt").read_text()
    run.assert_is_matched_by("resumed", 40)
