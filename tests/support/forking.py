"""Runs jobs in processes of their own, forked from a server that has imported TensorFlow but never started it."""

import contextlib
import multiprocessing
import os
import runpy
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from types import ModuleType

import psutil

from parmod.runtime.placements import pickling

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["tests.support.preloaded"])


def _main(payload, folder, logs, environment):
    assert "tests.support.preloaded" in sys.modules, "multiprocessing has hidden an ImportError of that module"
    os.setsid()
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(folder)
    for log, stream in zip(logs, (sys.stdout, sys.stderr), strict=True):
        with Path(log).open("ab") as file:
            os.dup2(file.fileno(), stream.fileno())
    function, *arguments = pickling.loads(payload)
    function(*arguments)


def _fork(call, logs, environment):
    process = _CONTEXT.Process(target=_main, args=(pickling.dumps(call), str(Path.cwd()), logs, environment))
    process.start()
    return process


def _interpret(argv, prepare):
    if prepare:
        prepare()
    sys.path.insert(0, str(Path.cwd() if argv[0] in ("-c", "-m") else Path(argv[0]).absolute().parent))
    sys.argv = argv[1:] if argv[0] in ("-c", "-m") else argv
    if argv[0] == "-m":
        runpy.run_module(argv[1], run_name="__main__", alter_sys=True)
    elif argv[0] == "-c":
        sys.argv[0], sys.modules["__main__"] = "-c", ModuleType("__main__")
        exec(argv[1], vars(sys.modules["__main__"]))
    else:
        runpy.run_path(str(Path(argv[0]).absolute()), run_name="__main__")


def forked_python(*argv, env=None, preexec_fn=None):
    """Like `subprocess.run([sys.executable, *argv], capture_output=True, text=True)`, without the seconds of imports.

    Not for tests of what happens while Python starts, imports parmod or TensorFlow, or exits: no atexit handler runs.
    """
    argv = list(map(str, argv))
    with tempfile.NamedTemporaryFile("r") as output, tempfile.NamedTemporaryFile("r") as errors:
        process = _fork((_interpret, argv, preexec_fn), (output.name, errors.name), dict(env or os.environ))
        return subprocess.CompletedProcess(argv, exit_status(process, 300), output.read(), errors.read())


def forked_parmod(*argv, **options):
    return forked_python("-m", "parmod", *argv, **options)


def start(job, *flags, log="output.txt", cache=None):
    return launch(job, "train", "--threads", 1, *flags, log=log, cache=cache)


def launch(job, *argv, log="output.txt", cache=None, environment=()):
    """Runs `job.main(argv)` as the leader of a new process group."""
    environment = os.environ | dict(environment) | ({"PARMOD_CACHE": str(cache)} if cache else {})
    return _fork((type(job).main, job, list(map(str, argv))), (str(log), str(log)), environment)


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
