import os
import resource
import subprocess
import sys
from pathlib import Path

import pytest

from parmod.runtime.checkpoints.folder import JobFolder
from parmod.system import graph_cache, machine
from parmod.utils import archive
from tests.support.forking import forked_parmod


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
atexit.register(lambda: print("it left", "quickly" if gc.get_freeze_count() else "slowly", file=sys.stderr))
from parmod.cli.main import main
try:
    main(sys.argv[1:])
finally:
    print(json.dumps(os.environ.get("TF_XLA_FLAGS")))
"""
TINY = ["--steps", "16", "--envs-per-worker", "1", "--eval-every", "0", "--rollout-steps", "8", "--threads", "1"]
TRAIN = ["train", "ppo", "CartPole-v1", "--quiet", "--set", "hidden=2", *TINY]


def without_tf2onnx():
    sys.modules["tf2onnx"] = None


@pytest.mark.slow
def test_a_second_process_compiles_and_converts_nothing_and_has_the_same_bits(folder, tmp_path):
    """The first is a new Python, which also shows that the command is quiet and leaves quickly."""
    (scratch := tmp_path / 'a "temporary" folder').mkdir()
    env = {name: value for name, value in os.environ.items() if name != "TF_CPP_MIN_LOG_LEVEL"}
    env |= {"TMPDIR": str(scratch)}

    def entries():
        return {path.name: path.stat().st_ino for path in folder.iterdir()}  # one that is written anew is another file

    def digest_of_a_fork(jobdir):
        done = forked_parmod(*TRAIN, "--jobdir", jobdir, env=env, preexec_fn=without_tf2onnx)
        assert done.returncode == 0, done.stderr
        return JobFolder(jobdir).summary().digest

    command = [sys.executable, "-c", RUN, *TRAIN, "--jobdir", "cold"]
    done = subprocess.run(command, env=env, capture_output=True, text=True, check=False)
    # No log level hides the notice on oneDNN.
    errors = [line for line in done.stderr.splitlines() if "oneDNN" not in line and "InitializeLog" not in line]
    assert (done.returncode, done.stdout, errors) == (0, "null\n", ["it left quickly"])
    digest, cached = JobFolder("cold").summary().digest, entries()
    assert len(cached) == 2 and not list(scratch.iterdir())  # the update, and acting
    assert digest_of_a_fork("warm") == digest and entries() == cached
    for path in folder.iterdir():  # whole by its checksum, but nothing that TensorFlow could load
        if "model" not in (files := archive.from_bytes(path.read_bytes()[32:])):
            data = archive.to_bytes({name: code[: len(code) // 2] for name, code in files.items()})
            path.write_bytes(graph_cache._digest(path, data) + data)
    assert digest_of_a_fork("unloadable") == digest and len(entries()) == 1


@pytest.mark.slow
def test_the_update_is_cached_with_the_default_threads(folder):
    assert forked_parmod(*TRAIN[:-2], "--jobdir", "job").returncode == 0
    assert len(list(folder.iterdir())) == 2


def with_small_files():
    sys.dont_write_bytecode = True
    resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, 30_000))  # a checkpoint's files fit, and XLA's code does not


def test_a_job_goes_on_when_no_compiled_graph_can_be_written(folder):
    done = forked_parmod(*TRAIN, "--jobdir", "job", preexec_fn=with_small_files)
    assert done.returncode == 0 and "(File too large), so each start compiles them again" in done.stderr
    assert JobFolder("job").summary().status == "finished"
