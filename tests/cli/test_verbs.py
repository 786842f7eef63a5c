import json
import subprocess
import sys
from pathlib import Path

import pytest

import parmod as pm
from tests.support.envs import Walk
from tests.support.jobs import contents, small_job
from tests.support.modules import Linear


@pytest.fixture(autouse=True)
def _registered():
    pm.register_module("linear", Linear)
    pm.register_env("walk", Walk)


def test_train_again_resume_eval_inspect(cli):
    assert cli("train", "LINEAR", "walk", "--steps", "0.05k", "--seed", 3, "--eval-every", 20)[0] == 0
    folder = "runs/linear-walk-seed3"
    before = contents(folder)
    assert cli("train", "linear", "walk", "--steps", 50, "--seed", 3)[0] == 0
    assert contents(folder) == before
    assert cli("resume", folder, "--steps", "1e2")[0] == 0
    facts = json.loads(cli("inspect", folder, "--json")[1])
    assert [facts[key] for key in ("env_steps", "status", "exact", "resumed_from")] == [100, "finished", True, [50]]
    scores = json.loads(cli("eval", folder, "--episodes", 13, "--json", "--best")[1])
    assert scores["episodes"] == 13 and scores["env_steps"] == facts["best"]["env_steps"]
    assert 0 <= scores["mean_return"] <= scores["mean_length"] <= 12


def test_precedence_is_defaults_preset_file_flags(cli):
    Path("job.yaml").write_text("env: walk\nagent:\n  name: linear\n  lr: 1e-2\nsteps: 20\nlog_every: 7\n")
    assert cli("train", "--config", "job.yaml", "--set", "lr=0.5", "--steps", 10, "--jobdir", "é b")[0] == 0
    stored = json.loads(Path("é b/job.json").read_text())["settings"]
    assert [stored["job"][key] for key in ("workers", "rollout_steps", "log_every", "steps")] == [1, 5, 7, 10]
    assert stored["modules"]["agent"]["config"] == {"lr": 0.5}


def test_a_retuned_preset_changes_no_running_job(cli, monkeypatch):
    cli("train", "linear", "walk", "--steps", 10, "--jobdir", "job")
    monkeypatch.setattr(Linear, "presets", {"*": {"rollout_steps": 64, "lr": 9}})
    assert cli("train", "linear", "walk", "--steps", 20, "--jobdir", "job")[0] == 0
    assert json.loads(cli("inspect", "job", "--json")[1])["round"] == 4


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        ("train pop CartPole-v1", "Did you mean 'ppo'"),
        ("train ppo CartPol-v1", "Did you mean 'CartPole-v1'"),
        ("train ppo CartPole-v1 --set gama=0.9", "Did you mean 'gamma'"),
        ("train ppo CartPole-v1 --set gamma=1.5", "gamma must be at least 0 and at most 1, not 1.5"),
        ("train ppo CartPole-v1 --set lr=1e999", "lr must be finite"),
        ("train ppo CartPole-v1 --set model=nope", "Choices: auto"),
        ("train ppo CartPole-v1 --set env_kwargs.nope=1", "does not take"),
        ("train ppo CartPole-v1 --set lr", "KEY=VALUE"),
        ("train ppo CartPole-v1 --steps lots", "steps must be a whole number"),
        ("train ppo CartPole-v1 --workers 0", "workers must be at least 1"),
        ("train ppo CartPole-v1 --placement inlin", "Did you mean 'inline'"),
        ("train ppo CartPole-v1 --step 5", "Did you mean '--steps'"),
        ("train ppo CartPole-v1 --config absent.toml", "Cannot read absent.toml"),
        ("train ppo CartPole-v1 --import absent", "no module 'absent'"),
        ("train ppo", "Name an agent and an env"),
        ("trian", "Did you mean 'train'"),
        ("resume nowhere", "no job in"),
        ("eval nowhere", "no job in"),
    ],
)
def test_bad_input(cli, tmp_path, argv, message):
    status, _, errors = cli(*argv.split())
    assert status == 2 and message in errors and len(errors.splitlines()) == 1
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("env", "package", "extra"),
    [("ALE/Pong-v5", "ale_py", "atari"), ("LunarLander-v3", "Box2D", "box2d"), ("Hopper-v5", "mujoco", "mujoco")],
)
def test_missing_extra(cli, tmp_path, monkeypatch, env, package, extra):
    for name in [name for name in sys.modules if name.startswith(f"gymnasium.envs.{extra}")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, package, None)
    status, _, errors = cli("train", "ppo", env)
    assert status == 2 and f'pip install ".[{extra}]"' in errors and not list(tmp_path.iterdir())


@pytest.mark.parametrize("argv", ["ppo walk", "linear CartPole-v1", "linear walk --seed 1"])
def test_folder_of_another_job(cli, argv):
    cli("train", "linear", "walk", "--jobdir", "job")
    before = contents("job")
    status, _, errors = cli("train", *argv.split(), "--jobdir", "job", "--allow-changes")
    assert status == 2 and "belongs to another job" in errors and contents("job") == before


def test_folder_with_someone_elses_checkpoints(cli):
    Path("job/checkpoints").mkdir(parents=True)
    assert cli("train", "linear", "walk", "--jobdir", "job")[0] == 2
    assert [path.name for path in Path("job").iterdir()] == ["checkpoints"]


def test_a_job_with_its_own_classes_opens_through_its_script_or_import(cli, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("my_script.py").write_text(
        "from tests.support.jobs import *\nclass Mine(Linear): pass\njob = small_job(agent=Mine, jobdir='job')"
    )
    assert cli("list", "--import", "my_script.py")[0] == 0
    job = sys.modules.pop("my_script").job
    assert cli("--steps", 10, job=job)[0] == cli("eval", job=job)[0] == 0
    status, _, errors = cli("eval", "job")
    assert status == 2 and "'Mine'" in errors and "--import" in errors
    assert cli("eval", "job", "--import", "my_script")[0] == 0


def test_stored_names_never_cause_an_import(cli):
    small_job("walk", "linear").run("job")
    Path("job/job.json").write_text(Path("job/job.json").read_text().replace('"walk"', '"this:walk"'))
    assert cli("resume", "job")[0] == 2 and "this" not in sys.modules


@pytest.mark.parametrize("argv", [["--help"], ["list"], ["inspect", "job"], ["compare", "job"]])
def test_light_verbs_do_not_import_tensorflow(argv):
    small_job().run("job")
    command = [sys.executable, "-X", "importtime", "-m", "parmod", *argv]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert done.stdout and "parmod.cli" in done.stderr and "tensorflow" not in done.stderr
