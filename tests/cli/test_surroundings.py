"""Pipes, locales and systems that the command line meets."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.jobs import small_job

ASCII = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
SCRIPT = """
from tests.support.envs import Walk
from tests.support.jobs import small_job

class Talking(Walk):
    def step(self, action):
        print("é" * 5000)
        return super().step(action)

small_job(Talking, steps=40).main()
"""


def python(*argv, env=None, **streams):
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | streams
    command, env = [sys.executable, *argv], os.environ | (env or {})
    return subprocess.run(command, env=env, encoding="utf-8", timeout=300, check=False, **streams)


@pytest.fixture
def unread_pipe():
    """As `head` leaves it."""
    reader, writer = os.pipe()
    os.close(reader)
    yield writer
    os.close(writer)


@pytest.mark.parametrize("argv", [["-m", "parmod", "--help"], ["-u", "-m", "parmod", "list", "job"]])
def test_output_that_nobody_reads_is_dropped(argv, unread_pipe):
    done = python(*argv, stdout=unread_pipe)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.slow
def test_a_script_trains_in_an_ascii_locale_while_nobody_reads(unread_pipe):
    Path("mine.py").write_text(SCRIPT, "utf-8")
    argv = "mine.py", "--jobdir", "café", "--placement", "process"
    assert python(*argv, env=ASCII, stdout=unread_pipe, stderr=unread_pipe).returncode == 0
    assert json.loads(Path("café/job.json").read_bytes())["status"] == "finished"


def test_the_command_reads_and_writes_utf8_in_an_ascii_locale():
    small_job().run("étude/un", steps=20)
    done = python("-m", "parmod", "inspect", "étude/un", "--json", env=ASCII)
    assert Path(json.loads(done.stdout)["jobdir"]) == Path("étude/un").absolute()
    Path("a.toml").write_text('"größe" = 1', "utf-8")
    done = python("-m", "parmod", "train", "ppo", "Crème", "--config", "a.toml", "--set", "é", env=ASCII)
    assert done.returncode == 2 and done.stderr.endswith("not 'é'.\n") and done.stderr.count("\n") == 1


@pytest.mark.parametrize(
    "code",
    [
        "import runpy; sys.argv[1:] = ['list']; runpy.run_module('parmod')",
        "import parmod as pm\ntry: pm.Job\nexcept pm.UsageError as error: sys.exit(f'error: {error}')",
    ],
)
def test_windows_is_told_what_is_supported(code):
    windows = "import os, signal, sys; sys.modules['fcntl'] = None; del signal.SIGUSR1, os.fork, os.register_at_fork\n"
    done = python("-c", windows + code)
    assert done.returncode and done.stderr.count("\n") == 1
    assert done.stderr.startswith("error: parmod needs Linux") and "WSL 2" in done.stderr


DEEP = ".".join(["env_kwargs", *"a" * 3000])


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.toml", f"{DEEP} = 1"),
        ("a.toml", f"[{DEEP}]"),
        ("a.toml", f'"{DEEP}" = 1'),
        ("a.toml", "a." * 400_000 + "a = 1"),
        ("a.yaml", f"? {DEEP}\n: 1"),
        ("a.yaml", "env_kwargs: " + "{a: " * 100 + "1" + "}" * 100),
        ("a.json", json.dumps({"env_kwargs": {DEEP: 1}})),
        ("a.json", '{"env_kwargs": ' * 600 + "1" + "}" * 600),
        ("--set", f"{DEEP}=1"),
        ("--set", "env_kwargs.a=" + "[" * 3000),
        ("--set", "env_kwargs.a=" + "[" * 600 + "]" * 600),
    ],
    ids=lambda value: value[:16],
)
def test_a_setting_that_is_nested_too_deeply_is_one_line(cli, name, text):
    if name != "--set":
        Path(name).write_text(text)
    status, _, errors = cli(*((name, text) if name == "--set" else ("--config", name)), job=small_job(jobdir="job"))
    assert status == 2 and "nested too deeply" in errors and errors.count("\n") == 1 and len(errors) < 200
