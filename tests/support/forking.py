"""Runs jobs in processes of their own, forked from a server that has imported TensorFlow but never started it."""

import contextlib
import multiprocessing
import os
import sys
import time
from pathlib import Path

import psutil

from parmod.runtime.placements import pickling

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["parmod", "parmod.runtime.loop.trainer", "tf2onnx", "onnxruntime"])


def _main(payload, argv, folder, log, environment):
    os.setsid()
    os.environ.update(environment)
    os.chdir(folder)
    with Path(log).open("ab") as file:
        os.dup2(file.fileno(), sys.stdout.fileno())
        os.dup2(file.fileno(), sys.stderr.fileno())
    pickling.loads(payload).main(argv)


def start(job, *flags, log="output.txt", cache=None):
    return launch(job, "train", "--threads", 1, *flags, log=log, cache=cache)


def launch(job, *argv, log="output.txt", cache=None, environment=()):
    """Runs `job.main(argv)` as the leader of a new process group."""
    argv, environment = list(map(str, argv)), dict(environment) | ({"PARMOD_CACHE": str(cache)} if cache else {})
    process = _CONTEXT.Process(target=_main, args=(pickling.dumps(job), argv, str(Path.cwd()), str(log), environment))
    process.start()
    return process


def wait_until(condition, seconds=120, pause=0.005):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(pause)
    return result


def exit_status(process, seconds=120):
    process.join(seconds)
    if process.exitcode is None:
        process.kill()
        raise AssertionError("the job did not end")
    return process.exitcode


def signal_every_process(process, number):
    """As SLURM and systemd do, whatever their process groups. The job's own comes last, which is the harder order."""
    everyone = [*psutil.Process(process.pid).children(recursive=True), psutil.Process(process.pid)]
    for one in everyone:
        with contextlib.suppress(psutil.NoSuchProcess):
            one.send_signal(number)
    return everyone
