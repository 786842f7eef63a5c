"""imports_1.txt has each module of the first release, and the names that its docs, jobs, tests and benchmarks used."""

import importlib
import pkgutil
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import pytest

import parmod as pm
from parmod._released.names import MOVED, RENAMED
from parmod.agents import SAC

RELEASED = [line.split() for line in Path(__file__).with_name("imports_1.txt").read_text().splitlines()]


def test_every_released_module_and_name_imports():
    missing = [
        f"{path}.{name}"
        for path, *names in RELEASED
        for module in [importlib.import_module(path)]
        for name in names
        if not hasattr(module, name)
    ]
    assert not missing


def test_an_old_path_gives_the_very_same_module():
    for old, new in MOVED.items():
        assert importlib.import_module(f"parmod.{old}") is importlib.import_module(f"parmod.{new}")
    with pytest.raises(ModuleNotFoundError, match=r"parmod\.runtime\.nothing"):
        importlib.import_module("parmod.runtime.nothing")


def test_every_old_name_leads_somewhere():
    for path, names in RENAMED.items():
        assert all(pkgutil.resolve_name(f"parmod.{path}:{name}") is not None for name in names)


def test_a_subclass_of_the_base_that_sac_had_builds_its_own_critics():
    from parmod.modules.soft import SoftAgent

    spec = pm.Spec.from_env(gym.make("Pendulum-v1"))
    assert hasattr(SAC("agent", spec, SAC.Config(buffer_size=10)), "critic")
    agent = SoftAgent("agent", spec, SoftAgent.Config(buffer_size=10))
    assert {key.partition("/")[0] for key in agent.get_params()[1]} >= {"actor", "log_temperature"}
    assert not hasattr(agent, "critic")


def test_old_paths_work_as_a_programs_first_import_and_as_attributes():
    code = (
        "import parmod.runtime.jobdir, parmod.runtime.tune.space, sys\n"
        "from parmod.runtime.config import JobConfig\n"
        "print(parmod.runtime.jobdir.JobFolder.__name__, parmod.runtime.tune.space.Range.__name__, JobConfig().seed)\n"
        "print('tensorflow' in sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)
    assert done.stdout.split() == ["JobFolder", "Range", "0", "False"], done.stderr
