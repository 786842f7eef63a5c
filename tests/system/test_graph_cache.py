import json
import os
import resource
import subprocess
import sys
from pathlib import Path

import pytest

from parmod.system import graph_cache, machine
from parmod.utils import archive
from tests.support.jobs import parmod_process


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("PARMOD_CACHE", str(tmp_path / "my graphs é"))
    return tmp_path / "my graphs é"


def flip_a_bit(path):
    data = path.read_bytes()
    path.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))


def take_anothers_place(path):
    graph_cache.write("other", b"other code")
    next(other for other in path.parent.iterdir() if other != path).replace(path)


@pytest.mark.parametrize(
    "spoil",
    [
        flip_a_bit,
        take_anothers_place,
        lambda path: os.truncate(path, 35),
        lambda path: os.truncate(path, 0),
        lambda path: path.chmod(0o666),
    ],
)
def test_a_spoilt_entry_is_ignored_and_then_replaced(folder, spoil):
    graph_cache.write("key", b"machine code")
    assert graph_cache.read("key") == b"machine code" and folder.stat().st_mode & 0o777 == 0o700
    spoil(*folder.iterdir())
    assert graph_cache.read("key") is None
    graph_cache.write("key", b"new code")
    assert graph_cache.read("key") == b"new code"


@pytest.mark.parametrize(
    ("owner", "name", "value"),
    [(machine, "cpu_features", ["sse2"]), (machine, "_versions", {"tensorflow": "0"}), (os, "geteuid", 12345)],
)
def test_another_machines_or_users_entry_is_ignored(folder, monkeypatch, owner, name, value):
    graph_cache.write("key", b"machine code")
    monkeypatch.setattr(owner, name, lambda: value)
    assert graph_cache.read("key") is None


def test_the_entry_used_longest_ago_makes_room_and_other_files_stay(folder, monkeypatch):
    monkeypatch.setattr(graph_cache, "MAX_BYTES", 300)
    graph_cache.write("a", bytes(100)), graph_cache.write("b", bytes(100))
    (folder / "notes.graph").write_bytes(bytes(1000))
    for path in folder.iterdir():
        os.utime(path, (0, 0))
    graph_cache.read("a"), graph_cache.write("c", bytes(100))
    assert [graph_cache.read(key) is not None for key in "abc"] == [True, False, True] and (
        folder / "notes.graph"
    ).exists()


def test_the_usual_place_and_none(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("PARMOD_CACHE", "Off")
    graph_cache.write("key", b"code")
    assert not list(tmp_path.iterdir())
    monkeypatch.delenv("PARMOD_CACHE")
    graph_cache.write("key", b"code")
    assert len(list(Path("parmod").iterdir())) == 1


@pytest.mark.parametrize(
    ("place", "cause"), [("{}/file/graphs", "Not a directory"), ("graphs", "not an absolute path")]
)
def test_a_place_that_cannot_serve_is_named_once(monkeypatch, tmp_path, caplog, place, cause):
    Path("file").touch()
    monkeypatch.setenv("PARMOD_CACHE", place.format(tmp_path))
    graph_cache.write("key", b"code")
    assert graph_cache.read("key") is None and caplog.text.count(cause) == 1


RUN = """
import atexit, gc, json, os, sys
atexit.register(lambda: print(json.dumps(said) if gc.get_freeze_count() else "it left slowly"))
from tests.support.open_agents import tiny_job
try:
    tiny_job("dqn").main(["--jobdir", sys.argv[1], "--threads", "1", "--quiet"])
finally:
    from parmod.runtime.checkpoints.folder import JobFolder
    said = JobFolder(sys.argv[1]).summary().digest, "tf2onnx" in sys.modules, os.environ.get("TF_XLA_FLAGS")
"""


@pytest.mark.slow
def test_a_second_process_compiles_and_converts_nothing_and_has_the_same_bits(folder, tmp_path):
    (scratch := tmp_path / 'a "temporary" folder').mkdir()

    def run(jobdir):
        argv, env = [sys.executable, "-c", RUN, jobdir], os.environ | {"TMPDIR": str(scratch)}
        said = json.loads(subprocess.run(argv, env=env, stdout=subprocess.PIPE, check=True).stdout)
        return *said, {path.name: path.stat().st_ino for path in folder.iterdir()}

    digest, converted, flags, entries = run("cold")
    assert (converted, flags, len(entries)) == (True, None, 2)  # the update, and acting
    assert run("warm") == (digest, False, None, entries)  # an entry that is written anew is another file
    for path in folder.iterdir():  # whole by its checksum, but nothing that TensorFlow could load
        if "model" not in (files := archive.from_bytes(path.read_bytes()[32:])):
            data = archive.to_bytes({name: code[: len(code) // 2] for name, code in files.items()})
            path.write_bytes(graph_cache._digest(path, data) + data)
    *said, left = run("unloadable")
    assert said == [digest, False, None] and len(left) == 1
    assert not list(scratch.iterdir())


@pytest.mark.slow
def test_a_job_goes_on_when_no_compiled_graph_can_be_written(folder):
    def small_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, 30_000))  # a checkpoint's files fit, and XLA's code does not

    sizes = ["--steps", 16, "--envs-per-worker", 1, "--eval-every", 0, "--set", "rollout_steps=8", "--set", "hidden=2"]
    sizes += ["--set", "threads=1"]
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": "1"}
    done = parmod_process(
        "train", "ppo", "CartPole-v1", "--jobdir", "job", *sizes, preexec_fn=small_files, env=environment
    )
    assert done.returncode == 0 and "(File too large), so each start compiles them again" in done.stderr
    assert json.loads(Path("job/job.json").read_text())["status"] == "finished"
