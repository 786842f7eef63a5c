"""Keys, tokens and passwords reach the env and the model, and nothing that is stored or shown."""

import json
import shutil
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import pytest

import parmod as pm
from parmod.stores.parameters import redact
from parmod.utils import secrets
from tests.support.envs import Walk
from tests.support.jobs import contents, small_job
from tests.support.modules import Linear

KEY, PASSWORD, TOKEN = "k3y-of-the-env", "pa55-w0rd", "t0ken-of-the-model"
ENV = {"api_key": KEY, "database": f"postgresql://me:{PASSWORD}@db/prices"}


class Remote(Walk):
    def __init__(self, api_key, database, fails=False):
        assert api_key.startswith("k3y") and "<" not in database
        self.api_key, self.database, self.fails = api_key, database, fails

    def reward(self, action):
        if self.fails:
            raise ConnectionError(f"{self.database} refused {self.api_key}")
        return 1.0


class Hosted(Linear):
    @dataclass(frozen=True)
    class Config(Linear.Config):
        model_kwargs: dict = field(default_factory=dict)

    def __init__(self, scope, spec, config):
        super().__init__(scope, spec, config)
        self.header = f"token {config.model_kwargs['hub_token']}"

    def train(self):
        assert self.header.startswith("token t0ken")
        self.client = {"header": self.header, "calls": getattr(self, "client", {"calls": 0})["calls"] + 1}
        return super().train()


def remote_job(**settings):
    return small_job(Remote, Hosted, jobdir="job", env_kwargs=ENV, model_kwargs={"hub_token": TOKEN}, **settings)


def leaks(*texts):
    written = b"".join(contents(".").values()) + "".join(texts).encode()
    return [secret for secret in (KEY, PASSWORD, TOKEN) if secret.encode() in written]


@pytest.mark.parametrize(
    ("given", "stored"),
    [
        (
            {"apiKey": "abc", "password": 123456, "openai_key": "a8f3kq"},
            dict.fromkeys(["apiKey", "password", "openai_key"], "*"),
        ),
        (
            {"headers": {"X-Api-Key": "a", "Authorization": "Basic b"}},
            {"headers": {"X-Api-Key": "*", "Authorization": "*"}},
        ),
        ({"credentials": {"id": "me"}, "auth": ("me", "pw")}, {"credentials": {"id": "*"}, "auth": ("*", "*")}),
        ({"url": "redis://:p/w@h:1/0"}, {"url": "redis://:*@h:1/0"}),
        ({"url": "https://t0k@h/a?symbol=A&apikey=b&n=1"}, {"url": "https://*@h/a?symbol=A&apikey=*&n=1"}),
        ({"dsn": "Server=h;Pwd=x;Port=3"}, {"dsn": "Server=h;Pwd=*;Port=3"}),
        ({"command": ["sim", "--token", "abcdef", "--n", "3"]}, {"command": ["sim", "--token", "*", "--n", "3"]}),
        ({"command": "sim --token abcdefg -n 3"}, {"command": "sim --token * -n 3"}),
        (
            {"header": "Authorization: Basic YQ==", "db_password_prod": "a"},
            {"header": "Authorization: Basic *", "db_password_prod": "*"},
        ),
        (
            {"dsn": "me:a@tcp(db)/x", "blob": "AccountKey=/a,b==;N=1"},
            {"dsn": "me:*@tcp(db)/x", "blob": "AccountKey=*;N=1"},
        ),
        ({"client": "sk-" + "a1" * 12}, {"client": "*"}),
    ],
)
def test_what_is_hidden(given, stored):
    assert repr(secrets.hidden(given)) == repr(stored).replace("*", secrets.HIDDEN)


def test_what_only_sounds_like_a_secret_is_stored():
    given = {"obs_key": "camera0", "key": "gold", "has_key": True, "max_tokens": 64, "pad_token": "<pad>", "secret": 7}
    given |= {"url": "http://host:80/a@b?n=1", "map": ["***", "*S*"], "monkey": "x9", "keys": ["a1", "b2"]}
    given |= {"token": "BTC", "price_key": "close_1d", "target_key": "adjClose", "rewards": {"pass": -1.0}, "pw": 0.3}
    given |= {"actions": ["pass", "bet"], "tokens": ["X", "O"], "sig": "tanh", "task": "hf_transformer_baseline_v2"}
    assert secrets.hidden(given) == given


@pytest.mark.parametrize("option", ["account_key", "key", "sas_token", "connection_string", "credential", "sig"])
def test_a_stores_url_loses_its_secret_options(option):
    assert redact(f"az://box/run?{option}=x&anon=false") == "az://box/run?anon=false"


def test_a_job_its_store_and_its_console_hold_no_secret(cli):
    job = remote_job(eval_every=50, store="store")
    said = [text for verb in (["train"], ["eval"], ["inspect", "--json"]) for text in cli(*verb, job=job)[1:]]
    assert "Mean return" in said[2] and "postgresql://me:<secret>@db/prices" in said[4] and leaks(*said) == []


@pytest.mark.parametrize("placement", ["inline", pytest.param("process", marks=pytest.mark.slow)])
def test_an_error_that_repeats_a_secret_is_scrubbed(cli, placement):
    status, *said = cli("--set", "env_kwargs.fails=true", "--placement", placement, job=remote_job())
    assert status == 1 and "refused <secret>" in said[1] and leaks(*said) == []
    assert "refused <secret>" in json.loads(Path("job/job.json").read_text())["error"]


def test_a_partials_arguments_are_secret_too(cli):
    remote = partial(Remote, KEY, ENV["database"])
    job = small_job(remote, jobdir="job", eval_env=partial(remote, fails=True), eval_every=10)
    status, *said = cli(job=job)
    assert status == 1 and "refused <secret>" in said[1] and leaks(*said) == []


def test_an_argument_that_the_env_does_not_take_is_named_without_the_secrets(cli):
    status, *said = cli("--set", "env_kwargs.colour=red", job=remote_job())
    assert status == 2 and "colour" in said[1] and leaks(*said) == []


def test_a_resume_asks_for_each_secret_and_takes_a_new_one(cli, monkeypatch):
    pm.register_env("Remote", Remote), pm.register_module("hosted", Hosted)
    job = remote_job()
    job.run(steps=20)
    status, _, errors = cli("resume", "job", "--steps", 40)
    assert status == 2 and "env_kwargs.api_key is secret" in errors and "$PARMOD_SECRET_API_KEY" in errors
    flags = ["--set", "env_kwargs.api_key=k3y-rotated", "--set", f"env_kwargs.database={ENV['database']}"]
    status, _, errors = cli("resume", "job", "--steps", 40, *flags)
    assert status == 2 and "model_kwargs.hub_token is secret" in errors
    monkeypatch.setenv("PARMOD_SECRET_HUB_TOKEN", "t0ken-rotated")
    assert cli("resume", "job", "--steps", 40, *flags)[0] == 0 and pm.load("job").client == {
        "header": "token t0ken-rotated",
        "calls": 8,
    }
    monkeypatch.delenv("PARMOD_SECRET_HUB_TOKEN")
    assert cli("resume", "--steps", 60, job=job)[0] == 0
    resumed = job.run(steps=80)
    assert resumed.exact and resumed.digest == job.run("unbroken", steps=80).digest
    with pytest.raises(pm.UsageError, match=r"db/prices.*to.*db/other"):
        job.run(steps=90, **{"env_kwargs.database": ENV["database"].replace("prices", "other")})
    with pytest.raises(pm.UsageError, match="hub_token is secret"):
        pm.load(shutil.copytree("job", "copy"))
