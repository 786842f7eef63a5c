import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

from parmod.system.files import atomic_file
from tests.support.forking import forked_python
from tests.support.jobs import small_job

WRITER = """
import sys
from pathlib import Path
from parmod.system.files import atomic_file
from parmod.system.temporary import process_scratch
Path(process_scratch(), "work").touch()
with atomic_file(Path(sys.argv[1])):
    print(flush=True)
    input()
"""


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    (folder := tmp_path / "scratch").mkdir()
    monkeypatch.setenv("TMPDIR", str(folder))
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    return folder


def in_the_middle_of_writing(path):
    process = subprocess.Popen([sys.executable, "-c", WRITER, path], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    process.stdout.readline()
    return process


def kill(process):
    process.kill()
    process.communicate()


def owners(folder):
    return sorted(int(path.name.split(".")[-1].split("-")[0]) for path in Path(folder).glob("*-*.*-*"))


def test_a_job_removes_what_the_dead_left_and_nothing_of_the_living(scratch):
    small_job().run("job", steps=10)
    dead, living = in_the_middle_of_writing("job/first"), in_the_middle_of_writing("job/second")
    kill(dead)
    (scratch / "parmod-notes").touch()
    assert owners("job") == owners(scratch) == sorted([dead.pid, living.pid])
    small_job().run("job", steps=20)
    assert owners("job") == owners(scratch) == [living.pid]
    living.communicate(b"\n")
    assert living.returncode == 0 and Path("job/second").exists()
    assert list(scratch.iterdir()) == [scratch / "parmod-notes"]


def test_a_write_tidies_its_folder_and_gives_another_machine_a_day(tmp_path):
    kill(in_the_middle_of_writing("out/params"))
    recent, old, foreign = ".tmp-0123456789ab.7-0f-a", ".tmp-0123456789ab-b", ".tmp-mine"
    for name, hours in ((recent, 23), (old, 25), (foreign, 25)):
        Path("out", name).touch()
        os.utime(Path("out", name), (0, time.time() - hours * 3600))
    with atomic_file(tmp_path / "out/params"):
        pass
    assert {path.name for path in Path("out").iterdir()} == {"params", recent, foreign}


def test_a_killed_job_leaves_no_generated_code_behind(scratch):
    Path("mine.py").write_text(
        "import os, tempfile, parmod as pm\n"
        "tempfile.tempdir = None\n"
        "@pm.compiled\n"
        "def magnitude(x):\n"
        "    return x if x > 0 else -x\n"
        "magnitude(1.0)\n"
        "os.kill(os.getpid(), 9)\n"
    )
    assert forked_python("mine.py").returncode == -signal.SIGKILL
    assert list(scratch.rglob("__autograph_generated*"))
    small_job().run("job", steps=10)
    assert not list(scratch.iterdir())
