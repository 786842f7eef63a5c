import pytest

import parmod as pm
from parmod.cli.catalog import describe_settings
from parmod.runtime.config.resolved import resolve
from parmod.utils.schedules import ramp_lengths
from tests.support.envs import Walk


def listed(cli, *argv):
    status, output, errors = cli("list", *argv)
    assert status == 0, errors
    return {line[:22].strip(): line[22:].split(" ")[0] for line in output.splitlines()}


def test_presets_are_in_the_values(cli):
    anywhere = listed(cli, "dqn")
    assert (anywhere["updates_per_round"], anywhere["buffer_size"]) == ("16", "200000")
    assert listed(cli, "SAC")["hidden"] == "128,128" and listed(cli, "SAC", "pendulum-v1")["hidden"] == "64,64"
    assert listed(cli, "sac", "Pendulum-v1")["steps"] == "20000"


@pytest.mark.parametrize("name", ["ppo", "dqn", "sac", "td3", "crossq", "muzero"])
@pytest.mark.parametrize("env", [None, "preset"])
def test_the_values_are_those_that_a_job_gets(cli, name, env):
    env = env and ("Pendulum-v1" if name in ("sac", "td3", "crossq") else "CartPole-v1")
    resolved = resolve(pm.Job(env or Walk, {"agent": name}))
    shown, config = listed(cli, name, *filter(None, [env])), resolved.modules["agent"].config
    own = {name: value for name, value, _ in describe_settings(type(config), vars(config))}
    job = {name: value for name, value, _ in describe_settings(type(resolved.config), vars(resolved.config))}
    ramps = {
        name: str(length) for name, length in ramp_lengths(resolved.config.steps).items() if shown.get(name) == "none"
    }
    assert {name: shown[name] for name in own} | ramps == own
    shown = listed(cli, "job") | shown
    assert {name: shown[name] for name in job} | {"threads": job["threads"]} == job


@pytest.mark.parametrize(
    ("argv", "message"),
    [(["job", "CartPole-v1"], "takes no env"), (["ppo", "CartPol-v1"], "CartPole"), (["pop"], "ppo")],
)
def test_bad_input(cli, argv, message):
    status, output, errors = cli("list", *argv)
    assert (status, output) == (2, "") and message in errors
