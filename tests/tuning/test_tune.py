import json
import os
import signal
from pathlib import Path

import pytest
from ray import tune

import parmod as pm
from parmod.runtime.checkpoints.folder import JobFolder
from parmod.runtime.placements import pickling
from parmod.utils import registry
from tests.support.envs import Endless, Walk
from tests.support.forking import exit_status, launch, signal_every_process, wait_until
from tests.support.jobs import small_job
from tests.support.modules import Linear, MortalEnv, Replaying


class Climber(Linear):
    """It earns more, the higher the sum of the learning rates that it has trained with."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.rates = []
        if self.lr == 13:
            raise RuntimeError("unlucky")

    def act(self, obs, ctx):
        return {"action": (ctx.rng.random(len(obs)) < sum(self.rates)).astype(int)}

    def train(self):
        if self.lr == 17:
            raise ValueError("diverged\nin the critic")
        self.rates.append(self.lr)


def fit(trainable, param_space, **tune_options):
    config = tune.TuneConfig(metric="episode_return", mode="max", reuse_actors=True, **tune_options)
    run = tune.RunConfig(storage_path=str(Path("results").absolute()), verbose=0)
    return tune.Tuner(trainable, param_space=param_space, tune_config=config, run_config=run).fit()


@pytest.mark.slow
def test_a_trial_that_tune_paused_has_the_digest_of_a_plain_run(local_ray):
    class PauseOnce(tune.schedulers.FIFOScheduler):
        def on_trial_result(self, tune_controller, trial, result):
            return self.PAUSE if result["env_steps"] == 60 else self.CONTINUE

    pm.register_module("replaying", Replaying)
    pm.register_env("walk", lambda: Walk())
    job = small_job("walk", "replaying", threads=1)
    [result] = fit(pm.as_trainable(job, report_every=20), {"lr": 0.3}, scheduler=PauseOnce())
    trial = JobFolder.to_read(result.path).summary()
    assert (trial.resumed_from, trial.digest) == ([60], job.run("plain", lr=0.3).digest)


@pytest.mark.long
def test_after_a_pbt_exploit_a_trial_has_the_donors_state_and_the_mutated_rate(local_ray):
    job = small_job(agent=Climber, rollout_steps=50, steps=200, threads=1)
    mutate = {"custom_explore_fn": lambda config: config | {"lr": 0.25}, "quantile_fraction": 0.5}
    pbt = tune.schedulers.PopulationBasedTraining(
        time_attr="env_steps", perturbation_interval=100, synch=True, **mutate
    )
    # If two trials report during one save, synch=True makes Tune write over the donor's checkpoint.
    one_at_a_time = tune.with_resources(
        pm.as_trainable(job, report_every=100), {"cpu": local_ray.cluster_resources()["CPU"]}
    )
    results = fit(one_at_a_time, {"lr": tune.grid_search([1.0, 1e-9])}, scheduler=pbt)
    assert [pm.load(result.path, job=job).rates for result in results] == [[1, 1, 1, 1], [1, 1, 0.25, 0.25]]


def test_a_trainable_that_restores_a_donors_checkpoint_has_its_state_and_the_mutated_rate():
    job = small_job(agent=Climber, rollout_steps=50, steps=200, threads=1)
    donor, trial = (pm.as_trainable(job, report_every=100)({"lr": lr}) for lr in (1.0, 1e-9))
    donor.train(), trial.train()
    assert trial.reset_config({"lr": 0.25})  # as Tune's PBT does when it reuses actors
    trial.restore(donor.save("donor"))
    assert trial.train()["done"]
    trial.save("trial")
    donor.stop(), trial.stop()
    assert pm.load("trial", job=job).rates == [1, 1, 0.25, 0.25]


def test_a_signal_to_every_process_saves_a_trial_between_two_reports(either_ray, tmp_path):
    def note(line):
        (tmp_path / "reached").write_text(str(line["env_steps"]))

    Path("s.toml").write_text("[space]\nlr = [0.1]")
    job = small_job(callbacks=[note], steps=10**9, log_every=1, grace_seconds=600)
    process = launch(either_ray(job), "tune", "s.toml")
    wait_until(Path("reached").exists, 300, 0.05)
    signal_every_process(process, signal.SIGTERM)
    assert exit_status(process, 300) == 75 and not Path("runs/s/best.toml").exists()
    [trial] = Path("runs/s/trials").glob("*_00000")
    assert JobFolder.to_read(trial).summary().env_steps == int(Path("reached").read_text())


@pytest.mark.slow
def test_a_lost_trial_is_retried_with_relative_paths_and_no_gpu(cli, local_ray):
    class Reading(MortalEnv):
        def __init__(self, path):
            Path(f"saw {os.environ.get('CUDA_VISIBLE_DEVICES')!r}").write_text(Path(path).read_text())

    def doom(line):
        if line["env_steps"] == 60:
            Path("kill-worker").touch()

    Path("map.txt").write_text("a map")
    Path("s.toml").write_text("report_every = 50\n[space]\nlr = [0.1]")
    job = small_job(Reading, Replaying, env_kwargs={"path": "map.txt"}, callbacks=[doom])
    status, _, errors = cli("tune", "s.toml", job=job)
    assert status == 0 and "was lost" in errors and Path("saw ''").read_text() == "a map"
    best = JobFolder("runs/s/best").summary()
    assert (best.resumed_from, best.digest) == ([50], job.run("plain").digest)
    status, _, errors = cli("tune", "s.toml", "--jobdir", "other", job=job.with_settings(gpus={"agent": 1000}))
    assert status == 2 and "asks for 1000 GPUs" in errors


def register_both_kinds():
    def function(config):
        return {"episode_return": pm.lookup("preprocessor", "seven")(None)}

    class Own(tune.Trainable):
        def step(self):
            return function({}) | {"done": True}

    pm.register("preprocessor", "seven", lambda env: 7)
    pm.register_trainable("function", function)
    pm.register_trainable("class", Own)


def test_registered_functions_and_classes_bring_the_registry_along(monkeypatch):
    pickled = {}
    monkeypatch.setattr(tune, "register_trainable", lambda name, value: pickled.update({name: pickling.dumps(value)}))
    register_both_kinds()
    for name, first_result in [("function", lambda train: train({})), ("class", lambda cls: cls({}).train())]:
        registry._registered["preprocessor"].clear()
        assert first_result(pickling.loads(pickled[name]))["episode_return"] == 7


@pytest.mark.long
def test_registered_functions_and_classes_know_what_the_driver_registered(local_ray):
    register_both_kinds()
    assert [fit(name, {})[0].metrics["episode_return"] for name in ("function", "class")] == [7, 7]


def test_the_verb_ranks_reports_a_failure_and_writes_the_best_job(cli, either_ray):
    pm.register_module("climber", Climber)
    pm.register_env("walk", Walk)
    Path("s.yaml").write_text(
        "agent: climber\nenv: walk\nsteps: 0.1k\nseeds: 2\nreport_every: 50\nparallel: 1\n"
        "space:\n  lr: [1e-9, 13, 17, 1]"
    )
    status, output, errors = cli("tune", "s.yaml")
    assert status == 0 and "{'lr': 13} failed: RuntimeError: unlucky" in errors
    assert "{'lr': 17} failed: ValueError: diverged\nin the critic\nRaised in module agent." in errors
    rows = [line.split() for line in output.splitlines() if line.split()[:1] in (["1"], ["2"])]
    assert [(row[1], row[3], row[4]) for row in rows] == [("1", "100", "2"), ("1e-09", "100", "2")]
    assert cli("train", "--config", "runs/s/best.toml", "--jobdir", "job")[0] == 0
    assert pm.load("job").rates == [1] * 20
    assert json.loads(cli("eval", f"runs/s/trials/{rows[0][-1]}", "--json")[1])["mean_return"] >= 3
    Path("s.yaml").write_text(Path("s.yaml").read_text().replace("13", "14"))
    status, _, errors = cli("tune", "s.yaml")
    assert status == 2 and "another search, which differs in space" in errors


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[space]\nlrr = [0.1]", "Did you mean 'lr'"),
        ("[space]\ngamma = [0.9, 2]", "gamma must be"),
        ("[space]\nlr = {low = 0.1, high = 1}", "a grid cannot cover"),
        ("[space]\nlr = 0.1", "must be a list"),
        ('method = "ashaa"', "Did you mean 'asha'"),
        ("", "needs a [space]"),
        ('[space]\nbest_mode = ["max", "min"]', "ranked by it"),
        ("seeds = 100000\n[space]\nlr = [0.1, 0.2]", "not 200,000"),
    ],
)
def test_a_bad_search_is_refused_before_any_trial(cli, text, message):
    Path("s.toml").write_text(f'agent = "ppo"\nenv = "CartPole-v1"\n{text}')
    status, _, errors = cli("tune", "s.toml")
    assert status == 2 and message in errors and not Path("runs").exists()


@pytest.mark.parametrize("value", [3, "ppo", Linear])
def test_register_trainable_refuses_other_things(value):
    with pytest.raises(TypeError, match="must be a Job"):
        pm.register_trainable("x", value)


def test_a_result_has_a_return_before_any_episode_has_ended():
    from parmod.runtime.placements.rpc import CodeBundle
    from parmod.tuning.job_trial import JobTrial

    trial = JobTrial()
    trial.bundle, trial.report_every = CodeBundle.pack(lambda config: small_job(Endless, Climber, lr=config["x"])), 10
    trial.setup({"x": 1})
    assert trial.step() == {"episode_return": 5.0, "env_steps": 10, "done": False}
    trial.cleanup()
