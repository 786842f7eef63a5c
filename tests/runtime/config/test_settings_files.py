"""What a file says is what the env and the modules get."""

import datetime
from pathlib import Path

import pytest

import parmod as pm
from parmod.runtime.config.foreign_names import COUNTERPARTS
from parmod.runtime.config.job_config import JobConfig
from parmod.utils import registry, settings
from tests.support.envs import Walk
from tests.support.jobs import small_job
from tests.support.modules import Linear, recorder


@pytest.fixture
def arguments_from(cli):
    """Trains with a file and resumes without it. Gives the reprs of all that the env was built with."""

    def train(name, text, **own):
        seen = []
        job = small_job(lambda **given: seen.append(given) or Walk(), others={"log": recorder([])}, jobdir="job", **own)
        Path(name).write_text(text)
        for argv in (["--config", name, "--steps", 5], ["resume", "--steps", 10], ["--config", name, "--steps", 15]):
            status, _, errors = cli(*argv, job=job)
            assert status == 0, errors
        return set(map(repr, seen))

    return train


@pytest.mark.parametrize(
    ("typed", "value"),
    [
        ("no", False),
        ("On", True),
        ("'no'", "no"),
        ("!!float 1e5", 1e5),
        ("!!str 2024", "2024"),
        ("!!int '7'", 7),
        ("-.inf", float("-inf")),
        ("0x1F", 31),
        ("1e-3", 0.001),
        ("007", "007"),
        ("12:30", "12:30"),
        ("~", None),
        ("{}", {}),
        ("[yes, 2k, b]", [True, 2000, "b"]),
        ("{1: a, 2.5: b}", {1: "a", 2.5: "b"}),
        ("{BRK.B: 0.5, on: 1}", {"BRK.B": 0.5, "on": 1}),
    ],
)
def test_yaml(arguments_from, typed, value):
    assert arguments_from("a.yaml", f"env_kwargs:\n  x: {typed}\n") == {repr({"x": value})}


@pytest.mark.parametrize(
    ("typed", "value"),
    [
        ("1k", 1000),
        ("[1.5M, 2]", [1_500_000, 2]),
        ('"1k"', "1k"),
        ('"a = 1k, b"', "a = 1k, b"),
        ("'''it's\n= 1k\n'''", "it's\n= 1k\n"),
        ("1e5", 1e5),
        ("inf", float("inf")),
        ("2024-01-31", datetime.date(2024, 1, 31)),
    ],
)
def test_toml(arguments_from, typed, value):
    assert arguments_from("a.toml", f"log_every = 1k # it's\nenv_kwargs.x = {typed}\n") == {repr({"x": value})}


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.yaml", "env_kwargs:\n  # y: 1\nagent:\nlog:\ncpus:\ninfo_keys:\n"),
        ("a.toml", "[env_kwargs]\n# y = 1\n[agent]\n[log]\n"),
        ("a.json", '{"env_kwargs": {}, "log": {}}'),
    ],
)
def test_an_empty_table_adds_nothing_and_takes_nothing_away(arguments_from, name, text):
    assert arguments_from(name, text, env_kwargs={"x": 1}) == {"{'x': 1}"}


def test_yamls_types_give_way_to_a_declared_one(cli):
    Path("a.yaml").write_text(
        "hindsight: off\ndueling: no\nbatch_size: 0x10\nsteps: 1\neval_every: 0\nhidden: [8]\nwarmup_steps: 1000"
    )
    assert cli("train", "dqn", "CartPole-v1", "--config", "a.yaml", "--jobdir", "job")[0] == 0
    config = pm.load("job").config
    assert (config.hindsight, config.dueling, config.batch_size) == ("off", False, 16)


@pytest.mark.parametrize(
    ("argv", "text", "hint"),
    [
        ([], "n_steps: 5", "here it is 'rollout_steps'"),
        ([], "agent:\n  learning_rate: 1e-3", "here it is 'lr'"),
        ([], "policy_kwargs:\n  net_arch: [64]", "here it is 'hidden'"),
        ([], "use_sde: true", "parmod has no such setting"),
        ([], "CartPole-v1:\n  n_envs: 8\n  policy: MlpPolicy", "n_envs is 'envs_per_worker'"),
        (["--n-timesteps", 5], "", "here it is 'steps'"),
        (["--set", "ent_coef=0"], "", "here it is 'entropy_weight'"),
        ([], "agent:\n  rollout_steps: 5", "a setting of the job"),
        ([], "env: Acrobot-v1", "names the env 'Acrobot-v1', but this job is ppo on CartPole-v1"),
        ([], "agent: dqn", "names the agent 'dqn'"),
    ],
)
def test_hints(cli, argv, text, hint):
    Path("a.yaml").write_text(text)
    status, _, errors = cli("--config", "a.yaml", *argv, job=small_job("CartPole-v1", "ppo"))
    assert status == 2 and hint in errors


def test_every_hint_leads_to_a_real_setting():
    classes = [JobConfig, *(pm.lookup("module", name).Config for name in registry.names("module"))]
    ours = {name for cls in classes for name in settings.fields_of(cls)}
    assert {name for name, _ in COUNTERPARTS.values()} <= ours | {None} and ours.isdisjoint(COUNTERPARTS)


def test_a_slip_in_a_users_preset_is_refused():
    with pytest.raises(pm.UsageError, match=r"names \['rl'\]"):
        small_job(agent=type("Mine", (Linear,), {"presets": {"*": {"steps": 5, "rl": 0.5}}})).run("job")
