import json

import pytest

from parmod.runtime.checkpoints.folder import JobFolder
from tests.support.forking import exit_status, forked_parmod, start
from tests.support.jobs import assert_resumes_exactly, small_job
from tests.support.modules import Linear, Messy, Recurrent


@pytest.mark.parametrize("agent", [Linear, Messy, Recurrent])
def test_users_modules_resume_in_mid_episode(agent):
    assert_resumes_exactly(small_job(agent=agent, envs_per_worker=2), [10, 40], 80)


def test_a_module_with_its_own_format_resumes():
    class Opaque:
        total = 0.0

    class Own(Linear):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            self.opaque = Opaque()

        def get_global_params(self, scope=""):
            return self._scope, [self.opaque.total]

        def set_global_params(self, params, scope=""):
            [self.opaque.total] = params

        def train(self):
            self.opaque.total += self.weights.sum().item()

    assert_resumes_exactly(small_job(agent=Own), [20], 40)


@pytest.mark.slow
def test_ppo_resumes_in_a_new_process(cli, trained):
    run = trained("ppo on CartPole")
    run.copy("resumed", at=20)
    assert forked_parmod("resume", "resumed").returncode == 0
    facts = json.loads(cli("inspect", "resumed", "--json")[1])
    assert (facts["digest"], facts["exact"], facts["resumed_from"]) == (run.digest, True, [20])


def test_a_simulator_resumes_in_a_new_process():
    job = small_job("Hopper-v5", envs_per_worker=2)
    job.run("resumed", steps=50)
    assert exit_status(start(job, "--jobdir", "resumed", "--steps", 100)) == 0
    resumed = JobFolder("resumed").summary()
    assert (resumed.digest, resumed.exact, resumed.resumed_from) == (job.run("unbroken").digest, True, [50])
