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


def unbroken(recipe):
    job, options = runpy.run_path(str(recipe))["job"], {}
    small = TINY | ({"warmup_steps": 0, "updates_per_round": 1} if job.env == "Pendulum-v1" else {"epochs": 1})
    small |= {"batch_size": 20}
    if "fine_tuning" in recipe.name:
        pm.Job("Pendulum-v1", {"agent": "ppo"}, model="dense", **small).run("source", steps=20)
        options = {"init_from": "source:agent/encoder"}
    return unbroken_run(job.with_settings(**small), **options), options


@pytest.mark.without_xla
@pytest.mark.parametrize("recipe", RECIPES[1:], ids=lambda recipe: recipe.stem)
def test_resumes_exactly(recipe):
    run, options = unbroken(recipe)
    run.assert_resumes_exactly(**options)


@pytest.mark.slow
def test_the_first_resumes_exactly_with_xla_and_in_a_new_process():
    run, _ = unbroken(RECIPES[0])
    process = start(run.copy("resumed", at=40), "--import", RECIPES[0])
    assert exit_status(process) == 0, Path("output.txt").read_text()
    run.assert_is_matched_by("resumed", 40)
