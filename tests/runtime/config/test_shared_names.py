"""A setting whose name the job and a module both have."""

import dataclasses
import json
from pathlib import Path

import pytest

import parmod as pm
from parmod.agents import PPO
from parmod.runtime.config.resolved import resolve
from parmod.runtime.config.summaries import given_settings
from tests.support.envs import Ledger
from tests.support.jobs import small_job
from tests.support.modules import Linear


class Namesakes(Linear):
    @dataclasses.dataclass(frozen=True)
    class Config(Linear.Config):
        seed: int = 7
        log_info: bool = False
        vector: int = 3


@pytest.mark.parametrize("name", ["seed", "log_info"])
def test_a_bare_key_is_refused_with_both_spellings(name):
    with pytest.raises(pm.UsageError, match=rf"Write job\.{name} for the job's, or agent\.{name} for the module's"):
        resolve(small_job(agent=Namesakes, **{name: 1}))


@pytest.mark.parametrize("given", [{"job.seed": 1, "agent.seed": 2}, {"job": {"seed": 1}, "agent": {"seed": 2}}])
def test_each_spelling_reaches_its_owner(given):
    job = small_job(agent=Namesakes).with_settings(**given)
    resolved = resolve(job)
    assert (resolved.config.seed, resolved.modules["agent"].config.seed) == (1, 2) and job.folder.name.endswith("seed1")
    assert given_settings(job, *job._layers) == {"job.seed": 1, "agent.seed": 2}


def test_flags_and_the_verbs_mean_the_jobs(cli):
    job = small_job(Ledger, Namesakes, jobdir="job", **{"job.log_info": "paid", "agent.log_info": True})
    assert cli("--seed", 4, "--steps", 20, job=job)[0] == cli("resume", "--steps", 40, job=job)[0] == 0
    stored = json.loads(Path("job/job.json").read_text())["settings"]
    assert (stored["job"]["seed"], stored["modules"]["agent"]["config"]["seed"]) == (4, 7)
    assert list(pm.evaluate("job", Ledger(), episodes=1, job=job)["info"]) == ["paid"]


def test_an_inherited_preset_means_the_jobs():
    class Counting(PPO):
        @dataclasses.dataclass(frozen=True)
        class Config(PPO.Config):
            steps: int = 3

    resolved, usual = (resolve(small_job("Pendulum-v1", agent)) for agent in (Counting, PPO))
    assert resolved.config == usual.config and resolved.modules["agent"].config.steps == 3


def test_a_leading_dot_is_refused_with_the_upgrade():
    with pytest.raises(pm.UsageError, match=r"For the job's, write job\.log_info\.cost"):
        resolve(small_job(**{".log_info.cost": "sum"}))
