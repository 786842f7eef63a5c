"""Reading and writing settings files."""

import json
import tomllib
from pathlib import Path

import pytest

import parmod as pm
from parmod.runtime.config.job_config import JobConfig
from parmod.runtime.config.resolved import resolve
from parmod.runtime.config.settings_files import read_settings, write_settings
from parmod.runtime.config.summaries import given_settings
from parmod.utils import settings
from tests.support.envs import Walk

FILES = {
    "a.toml": 'steps = 100k # note\nseed = "7"  \ncheckpoint_minutes = 1e-4\nlog_every = 1e6\neval_every = 100_000\n'
    '[env_kwargs]\n\tname = "é 1k"\n\tg = 1e-2\n',
    "a.yaml": "steps: 100k # note\nseed: '7'  \ncheckpoint_minutes: 1e-4\nlog_every: 1e6\neval_every: 100_000\n"
    "env_kwargs:\n\tname: é 1k\n\tg: 1e-2\n",
    "a.JSON": '{"steps": 100k, "seed": "7", "checkpoint_minutes": 1e-4, "log_every": 1e6,\n\t"eval_every": 100_000,'
    '"env_kwargs": {"name": "é 1k", "g": 1e-2}}',
}


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_files_however_they_were_saved(tmp_path, name, encoding):
    (tmp_path / name).write_bytes(FILES[name].replace("\n", "\r\n").encode(encoding))
    assert settings.build(JobConfig, read_settings(tmp_path / name)) == JobConfig(
        steps=100_000,
        seed=7,
        checkpoint_minutes=1e-4,
        log_every=1_000_000,
        eval_every=100_000,
        env_kwargs={"name": "é 1k", "g": 0.01},
    )


LAUGHS = f"a0: &a0 [{'x' * 500}, x]\n" + "".join(
    f"a{i}: &a{i} [*a{i - 1}, *a{i - 1}, *a{i - 1}]\n" for i in range(1, 30)
)


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.toml", b"seed = 1\nsteps = = 2", "line 2"),
        ("a.yaml", b"seed: 1\nseed: 2", "line 2: 'seed' is set twice"),
        ("a.yaml", b"seed: 1\n  steps: 2", "line 2"),
        ("a.json", b'{"seed": 1,\n}', "line 2"),
        ("a.toml", b"seed = 1\n# caf\xe9", "line 2 is not UTF-8"),
        ("a.yaml", b"seed: !!python/name:os.getcwd", "not allowed"),
        ("a.yaml", b"seed: !!int x", "line 1: 'x' is no int"),
        ("a.yaml", b"a: &a [*a]", "nested too deeply"),
        pytest.param("a.yaml", LAUGHS.encode(), "expand to over 1 MB", id="aliases"),
        pytest.param("a.toml", b"#" * 1_000_001, "over 1 MB", id="large"),
        ("a.json", b"[1]", "table"),
        ("a.ini", b"", "must end in"),
    ],
)
def test_bad_files(tmp_path, name, data, message):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(pm.UsageError, match=message):
        read_settings(tmp_path / name)


@pytest.mark.parametrize(
    "given",
    [
        {"env_kwargs": {"sizes": {"a b": 1, "deep": {"rows": [{"x": 0.5}, {"x": 2}]}}, "g": 1e-9}},
        {"env_kwargs": {"nothing": None, "text": "none", "digits": "1k", "inside": [None, "5"]}},
        {"env_kwargs": {"prices": {1: "a", 2.5: "b"}, "name": 'é "\\ \n\U0001f600\x7f', "limit": float("inf")}},
        {"hindsight": "off", "hidden": [], "updates_per_step": 0.25, "steps": "1.5k", "ray_address": None},
        {"model.lr": 0.5, "agent.model": "auto", "lr": 0.25, "cpus.agent": 2},
    ],
    ids=["tables", "none and text", "odd keys and values", "typed values", "two modules"],
)
def test_written_settings_are_toml_and_give_the_same_job(given):
    job = pm.Job(lambda **arguments: Walk(), {"agent": "dqn", "model": "forward_model"})
    write_settings(Path("best.toml"), given_settings(job.with_settings(**given), given))
    assert tomllib.loads(Path("best.toml").read_text())
    expected, actual, plain = (
        json.dumps(resolve(job.with_settings(**table)).stored(), sort_keys=True)
        for table in (given, read_settings(Path("best.toml")), {})
    )
    assert actual == expected != plain
