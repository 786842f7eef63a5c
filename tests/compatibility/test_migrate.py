"""What old data gets for the settings, flags and keys that it lacks."""

import dataclasses
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import parmod as pm
from parmod.agents import DQN, PPO, CrossQ
from parmod.runtime.checkpoints import migrate
from parmod.runtime.checkpoints.folder import JobFolder
from parmod.runtime.checkpoints.format import sealed
from parmod.runtime.config.job_config import JobConfig
from parmod.runtime.config.stored_settings import IMPLIED, completed, flat_settings
from parmod.utils import archive, registry
from parmod.utils.batcher import Batcher
from parmod.utils.settings import fields_of
from tests.compatibility.jobs import UNCHANGED, Normed
from tests.compatibility.jobs_2 import PredictsReward, TwoLevels
from tests.support.envs import images
from tests.support.jobs import small_job
from tests.support.open_agents import RAW, TINY, are_equal, tiny_job, weights
from tests.support.teams import Hands

HERE = Path(__file__).parent
USERS = {cls.__name__: cls for cls in (Normed, PredictsReward, TwoLevels)}


def rewrite(folder, edit):
    """Calls `edit` on the job's record and on each of its manifests."""
    for path in [Path(folder, "job.json"), *Path(folder).glob("checkpoints/*/manifest.json")]:
        edit(content := json.loads(path.read_text()))
        path.write_bytes(sealed(content) if "checksum" in content else json.dumps(content).encode())


def test_no_setting_of_an_old_job_depends_on_todays_default():
    """A new setting fails here until migrate.py says what the jobs without it had."""
    records = [JobFolder(path.parent).require_record() for path in HERE.glob("*/*/job.json")]
    assert len(records) > 25
    for stored in (record["settings"] for record in records):
        assert stored["job"].keys() == fields_of(JobConfig).keys()
        for module in stored["modules"].values():
            name = module["name"]
            config = (USERS.get(name) or registry.lookup("module", name)).Config
            implied = [key for base in config.__mro__ for key in stored[IMPLIED].get(base.__qualname__, ())]
            assert not fields_of(config).keys() - {*module["config"], *implied}, name


def test_a_subclass_inherits_the_old_values_and_another_class_does_not():
    @dataclasses.dataclass(frozen=True)
    class Inheriting(DQN.Config):
        bonus: float = pm.setting(0.5, "added later", was=0.0)

    unrelated = dataclasses.make_dataclass("Config", [("beta_steps", int, 7)])
    classes = {"a": Inheriting, "b": unrelated, "c": CrossQ.Config}
    stored = migrate.settings({"job": {}, "modules": {scope: {"config": {}} for scope in classes}})
    a, b, c = (module["config"] for module in completed(stored, classes)["modules"].values())
    assert Inheriting().beta_steps == 100_000
    assert (a["beta_steps"], a["bonus"], a["beta1"], b["beta_steps"], c["beta1"]) == (0, 0.0, 0.9, 7, 0.5)


@pytest.mark.parametrize(
    ("old", "change"),
    [
        ({"kernels": "plain"}, "may round differently"),
        ({"episode_columns": False}, "the columns first and carry"),
        ({"obs_encoding": "bytes", "action_masks": "info"}, None),
    ],
)
def test_a_job_with_a_setting_that_is_gone_goes_on(old, change, caplog):
    usual = {"kernels": "tuned", "episode_columns": True, "obs_encoding": "bounds", "action_masks": "auto"}

    def as_the_second_release_stored_it(content):
        content.update(format=1, revision=2)
        content["settings"]["job"] |= usual | old
        content.get("given", {}).setdefault("", []).extend(old)
        del content["settings"]["flags"]

    job = tiny_job("pqn", explore_steps=10)
    job.run("job", steps=20)
    rewrite("job", as_the_second_release_stored_it)
    summary = job.run("job", steps=40)
    assert (summary.env_steps, summary.exact) == (40, change is None) and (change or "") in caplog.text
    assert {key: value for key, value in flat_settings(summary.settings).items() if key in usual} == (
        {} if change else old
    )


@pytest.mark.without_xla
def test_an_earlier_job_on_images_resumes_as_inexact(caplog):
    job = small_job(lambda: images((8, 8, 3)), "pqn", envs_per_worker=2, rollout_steps=5, eval_every=0)
    job.run("job", steps=10)
    rewrite("job", lambda content: content.update(format=5))
    assert not job.run("job", steps=20).exact and "large convolutions round differently" in caplog.text


@pytest.mark.parametrize("name", ["kernels", "episode_columns", "obs_encoding", "action_masks"])
def test_a_setting_that_is_gone_is_refused_with_the_upgrade(cli, name):
    Path("job.toml").write_text(f"{name} = false")
    status, _, errors = cli("--config", "job.toml", job=small_job())
    assert status == 2 and f"{name} is no longer a setting. Leave it out" in errors


def test_an_old_checkpoint_reaches_a_store_with_its_own_bytes(cli):
    shutil.copytree(HERE / "format_1/dqn", "job")
    assert cli("resume", "job", "--store", "store")[0] == 0
    status, _, errors = cli("resume", "store", "--jobdir", "fetched")
    assert status == 0 and "damaged" not in errors
    [kept], [fetched] = (
        folder.glob("checkpoints/*/manifest.json") for folder in (HERE / "format_1/dqn", Path("fetched"))
    )
    assert fetched.read_bytes() == kept.read_bytes()


def test_a_resumed_job_has_a_format_that_the_releases_refuse():
    """They would take its lack of obs_encoding for their oldest value."""
    shutil.copytree(HERE / "format_1/dqn", "job")
    UNCHANGED["dqn"].run("job")
    assert json.loads(Path("job/job.json").read_text())["format"] == migrate.FORMAT > 1
    assert JobFolder("job").summary().settings["flags"] == {"obs_encoding": "bytes", "action_masks": "info"}


@pytest.mark.parametrize(
    ("stored", "expected"),
    [([1.5, 2.5], [1.5, 2.5, 10, 20, 30, 40]), ([1.5, 2.5, 19], [1.5, 2.5, 10, 19, 30, 40])],
)
def test_an_old_opponent_keeps_its_weights_and_gets_todays_for_what_it_never_read(stored, expected):
    parts = {"actor/kernel": [1, 2], "teacher/kernel": [10], "student/kernel": [20], "critic/kernel": [30, 40]}
    parts = {path: np.float32(values) for path, values in parts.items()}
    version = {"vector": np.float32(stored), "others": {"age": 1}, "env_steps": 7}
    upgraded = migrate.pool_version(
        version, parts | {"added": np.float32([9])}, parts, ["actor/kernel"], {"age": 5, "returns": []}
    )
    assert upgraded["vector"].tolist() == [*expected, 9]
    assert (upgraded["others"], upgraded["env_steps"]) == ({"age": 1, "returns": []}, 7)


@pytest.mark.slow
@pytest.mark.without_xla
def test_self_play_goes_on_exactly_where_the_opponents_were_stored_with_the_actor_alone(monkeypatch):
    class Mine(PPO):
        def act(self, obs, ctx):
            return super().act(obs, ctx)

    job = small_job(Hands, Mine, self_play=0.5, pool_every=20, **TINY | RAW)
    job.run("unbroken", steps=100)
    with monkeypatch.context() as earlier:
        earlier.setattr(pm.Agent, "_replicated", pm.Agent._declared_for_replicas)
        job.run("job", steps=60)
    upgrade = migrate.module_state
    monkeypatch.setattr(migrate, "module_state", lambda saved: upgrade(saved) | {"format": 1})
    job.run("job", steps=100)
    assert are_equal(weights(job, "job"), weights(job, "unbroken"))


def waiting_in(name, scope):
    """A kept module's steps as they were stored, and its batcher and its held actions after the migration."""
    [path] = HERE.glob(f"release_2/{name}/checkpoints/*/{scope}.npz")
    feed = migrate.module_state(archive.read(path))["feed"]
    (batcher := Batcher(len(feed["totals"][0]))).set_state(feed["batcher"])
    return archive.read(path)["router"], batcher, feed["stream"]["held"]


def test_the_moves_that_waited_in_an_old_job_are_all_handed_out():
    router, batcher, held = waiting_in("self_play", "agent")
    parts = [steps for steps, _ in router["lanes"]] + [queue["steps"] for queue in router["queues"]]
    actions = np.concatenate([steps["action"] for steps in parts]).tolist()
    assert (len(actions), held) == (27, None) and batcher.get_state()["rows"]["action"].tolist() == actions
    [batch] = batcher.batches(6, 0, looks_ahead=False)
    assert batch["reward"].shape == (6, 4) and len(batcher.get_state()["rows"]["reward"]) == 3


def test_an_old_jobs_extended_actions_stay_open():
    router, batcher, (lanes, held) = waiting_in("calls", "manager")
    assert (lanes.tolist(), batcher.get_state()["rows"]) == ([0, 1], None)
    assert held["reward"].tolist() == [queue["steps"]["reward"].item() for queue in router["queues"]]
