"""Through the command line: writes that fail, kills, and files that claim more than they hold."""

import errno
import io
import itertools
import json
import os
import resource
import signal
import threading
import zipfile
from pathlib import Path

import h5py
import minari
import numpy as np
import pytest

import parmod as pm
from parmod.datasets import deferring_file, minari_writer
from tests.support.datasets import Slide, numbered, random_episodes, read, write_flat, write_minari
from tests.support.envs import Walk
from tests.support.forking import forked_parmod, wait_until
from tests.support.jobs import small_job
from tests.support.modules import Linear


@pytest.fixture
def job():
    pm.register_module("linear", Linear)
    return small_job("Pendulum-v1", "linear", steps=1, eval_every=0).run("job")


def collecting(episodes):
    Path("mine.py").write_text("import parmod, tests.support.modules as m\nparmod.register_module('linear', m.Linear)")
    return "collect", "job", "--import", "mine", "--episodes", str(episodes), "--out", "out/a-v0"


@pytest.mark.slow
def test_a_write_past_the_limit_of_a_files_size_is_one_line(job):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000))

    ended = forked_parmod(*collecting(30), preexec_fn=limit)
    assert ended.stderr.endswith(f"error: Could not write {Path.cwd()}/out/a-v0: File too large\n")
    assert ended.returncode == 1 and "Traceback" not in ended.stderr
    assert not any(Path("out").iterdir())


def test_a_disk_that_fills_at_any_write_leaves_nothing(job, cli, monkeypatch):
    monkeypatch.setattr(minari_writer, "_EPISODES_AT_ONCE", 2)
    write = os.pwrite
    for good_writes in itertools.count(step=13):
        calls = itertools.count()

        def filling(*arguments, calls=calls, good_writes=good_writes):
            if next(calls) >= good_writes:
                raise OSError(errno.ENOSPC, "No space left on device")
            return write(*arguments)

        monkeypatch.setattr(deferring_file.os, "pwrite", filling)
        status, _, errors = cli("collect", "job", "--episodes", 3, "--set", "eval_max_steps=3", "--out", "out/a-v0")
        if not status:
            break
        assert errors == f"error: Could not write {Path.cwd()}/out/a-v0: No space left on device\n"
        assert not any(Path("out").iterdir())
    assert good_writes > 26 and len(read("out/a-v0")[0]["reward"]) == 9


def test_a_write_has_no_time_limit_and_its_failure_ends_the_episodes(monkeypatch):
    open_envs, handlers = set(), []

    class Closing(Walk):
        def reset(self, **arguments):
            open_envs.add(id(self))
            return super().reset(**arguments)

        def close(self):
            open_envs.discard(id(self))

    def failing(*_):
        handlers.append(signal.getsignal(signal.SIGALRM))
        raise ZeroDivisionError

    small_job(Closing, steps=5, eval_every=0).run("job")
    monkeypatch.setattr(minari_writer, "_as_minari", failing)
    global_rng = np.random.get_bit_generator()
    with pytest.raises(ZeroDivisionError) as kept:  # whose traceback keeps the generators alive
        pm.collect("job", "out", 5)
    assert kept.tb and handlers == [signal.SIG_DFL] == [signal.getsignal(signal.SIGALRM)]
    assert not open_envs and np.random.get_bit_generator() is global_rng


@pytest.mark.slow
@pytest.mark.parametrize("kill", [signal.SIGKILL, signal.SIGINT])
def test_a_kill_leaves_no_dataset_and_the_next_collect_tidies_up(job, cli, monkeypatch, kill):
    def kill_while_writing():
        wait_until(lambda: any(path.stat().st_size for path in Path().glob("out/.*/data/*.hdf5")))
        os.kill(os.getpid(), kill)

    def prepare():
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a background shell ignores it
        threading.Thread(target=kill_while_writing, daemon=True).start()

    ended = forked_parmod(*collecting(100_000), "--set", "eval_max_steps=2", preexec_fn=prepare)
    assert "Traceback" not in ended.stderr and ended.returncode not in (0, -signal.SIGSEGV)
    monkeypatch.setenv("MINARI_DATASETS_PATH", "out")
    assert not minari.list_local_datasets()
    assert cli("collect", "job", "--episodes", 1, "--out", "out/a-v0")[0] == 0
    assert [path.name for path in Path("out").iterdir()] == ["a-v0"]


def test_a_place_that_would_break_minaris_listing_is_refused_with_one_that_works(job, cli, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", "home")
    Path("home").mkdir()
    Path("link").symlink_to("home")
    proper = {
        "home/lr0.001/a-v0": "lr0-001/a-v0",
        "link/lr=1/a-v0": "lr-1/a-v0",
        "home/x/a-v0": "x_/a-v0",
        "home/lab/data/a-v0": "lab/data_/a-v0",
        "job/../home/plain": "plain-v0",
    }
    short = "--episodes", 1, "--set", "eval_max_steps=1"
    for place, name in proper.items():
        status, _, errors = cli("collect", "job", *short, "--out", place)
        assert status == 2 and f"named like {name}." in errors and not Path(place).exists()
        assert cli("collect", "job", *short, "--out", f"home/{name}")[0] == 0
    assert "lists nothing inside" in cli("collect", "job", *short, "--out", "home/plain-v0/inner-v0")[2]
    assert minari.list_local_datasets().keys() == set(proper.values())


def claiming_npz(shape):
    with zipfile.ZipFile("a.npz", "w") as file:
        for name in numbered():
            header = io.BytesIO()
            np.lib.format.write_array_header_1_0(header, {"descr": "<f4", "fortran_order": False, "shape": shape})
            file.writestr(f"{name}.npy", header.getvalue())
    return "a.npz"


def claiming_hdf5(shape):
    with h5py.File("a.h5", "w") as file:
        for name in numbered():
            file.create_dataset(name, shape, "f4", chunks=True if all(shape) else None)
    return "a.h5"


def claiming_minari(shape):
    spaces = Slide.observation_space, Slide.action_space
    folder = write_minari("a-v0", random_episodes(*spaces), *spaces)
    with h5py.File(f"{folder}/data/main_data.hdf5", "a") as file:
        file.create_dataset("episode_1/infos/cost", shape, "f4", chunks=True if all(shape) else None)
    return folder


@pytest.mark.parametrize("shape", [(10**12,), (10**9,), (9, 10**12), (10**12, 0)])
@pytest.mark.parametrize("write", [claiming_npz, claiming_hdf5, claiming_minari])
def test_a_small_file_that_claims_many_rows_is_refused_in_one_line(write, shape, cli):
    pm.register_module("linear", Linear)
    pm.register_env("Slide", Slide)
    path = write(shape)
    for env in ([], ["Slide"]):
        status, _, errors = cli("train", "linear", *env, "--dataset", path, "--jobdir", "job", "--quiet")
        assert status == 2 and errors.count("\n") == 1 and "the column" in errors
        assert not Path("job/job.json").exists()


def test_metadata_that_claims_many_episodes_is_refused_at_the_first_that_is_missing(cli):
    spaces = Slide.observation_space, Slide.action_space
    path = Path(write_minari("a-v0", random_episodes(*spaces), *spaces), "data/metadata.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"total_episodes": 10**12, "total_steps": 10**12}))
    with pytest.raises(pm.UsageError, match="episode 3"):
        read(path.parent)


def test_a_small_file_may_link_to_large_ones():
    rows = 1 << 14
    columns = {name: np.repeat(column[:1], rows, 0) for name, column in numbered().items()}
    columns |= {"observations": np.ones((rows, 1024), np.float32), "next_observations": None}
    with h5py.File(write_flat("large.h5", columns)) as large, h5py.File("small.h5", "w") as small:
        for name, column in large.items():
            layout = h5py.VirtualLayout(column.shape, column.dtype)
            layout[:] = h5py.VirtualSource(column)
            small.create_virtual_dataset(name, layout)
    assert Path("small.h5").stat().st_size < 6_700
    assert len(read("small.h5")[0]["reward"]) == rows - 1
