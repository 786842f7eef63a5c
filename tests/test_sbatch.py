"""deploy/requeue.sbatch, with stand-ins for scontrol and parmod. benchmarks/slurm.py runs it on a real SLURM."""

import contextlib
import os
import signal
import subprocess
from pathlib import Path
from signal import SIGTERM, SIGUSR1

import pytest

SCRIPT = Path(__file__).parent.parent / "deploy" / "requeue.sbatch"
REQUEUED = "scontrol requeue Incomplete 7\n"
IN_ARRAY = {"SLURM_ARRAY_JOB_ID": "7", "SLURM_ARRAY_TASK_ID": "0"}
# Names each signal it gets, and exits with the status that the test writes to its pipe, so no test depends on timing.
STAND_IN = """
trap 'echo USR1' USR1
trap 'echo TERM' TERM
echo ready
until read -r -t 0 -u $1; do sleep 0.005 & wait $!; done
read -r -u $1 status
exit $status
"""


class Batch:
    def __init__(self, folder, command, env):
        (folder / "scontrol").write_text('#!/bin/sh\necho scontrol "$@"\n')
        (folder / "scontrol").chmod(0o755)
        env = {"PATH": f"{folder}:{os.environ['PATH']}", "SLURM_JOB_ID": "7"} | env
        self.pipe = os.pipe()
        command = [str(self.pipe[0]) if word == "PIPE" else word for word in command]
        options = {"stdout": subprocess.PIPE, "text": True, "pass_fds": self.pipe[:1], "start_new_session": True}
        self.shell = subprocess.Popen([SCRIPT, *command], env=env, **options)

    def line(self):
        return self.shell.stdout.readline().strip()

    def signal(self, number):
        self.shell.send_signal(number)
        assert f"SIG{self.line()}" == number.name

    def finish(self, status=0):
        """The script's status, and what was printed since the last `line`."""
        os.write(self.pipe[1], f"{status}\n".encode())
        output = self.shell.stdout.read()
        return self.shell.wait(), output


@pytest.fixture(scope="session")
def _one_thread():
    """Replaces conftest's, which imports TensorFlow."""


@pytest.fixture
def sbatch(tmp_path):
    def start(*command, **env):
        batches.append(Batch(tmp_path, command, env))
        return batches[-1]

    batches = []
    old_handler = signal.signal(signal.SIGALRM, lambda *_: pytest.fail("the script hangs"))
    signal.alarm(30)
    yield start
    signal.alarm(0)
    signal.signal(signal.SIGALRM, old_handler)
    for batch in batches:
        with batch.shell, contextlib.suppress(ProcessLookupError):
            os.killpg(batch.shell.pid, signal.SIGKILL)
        for end in batch.pipe:
            os.close(end)


@pytest.fixture
def running(sbatch):
    batch = sbatch("bash", "-c", STAND_IN, "-", "PIPE")
    assert batch.line() == "ready"
    return batch


def test_it_asks_for_a_warning_to_the_shell_alone_and_keeps_its_log():
    header = SCRIPT.read_text().partition("\n\n")[0].splitlines()  # sbatch reads no further than the first command
    assert all(line.startswith("#") for line in header)
    assert {"#SBATCH --signal=B:USR1@120", "#SBATCH --requeue", "#SBATCH --open-mode=append"} <= set(header)


@pytest.mark.parametrize("status", [0, 1, 2, 75, 127, 138])
def test_only_a_stopped_job_is_requeued(running, status):
    assert running.finish(status) == (status, REQUEUED if status == 75 else "")


@pytest.mark.parametrize("status", [0, 1, 75, 137])
def test_it_passes_warnings_on_and_waits_for_the_status(running, status):
    running.signal(SIGUSR1)
    running.signal(SIGUSR1)
    assert running.finish(status) == (status, REQUEUED if status == 75 else "")


@pytest.mark.parametrize("signals", [[SIGTERM], [SIGUSR1, SIGTERM], [SIGTERM, SIGUSR1]])
def test_a_cancelled_job_gets_to_save_and_is_not_requeued(running, signals):
    for number in signals:
        running.signal(number)
    assert running.finish(75) == (75, "")


@pytest.mark.parametrize(("number", "outcome"), [(SIGUSR1, (75, REQUEUED)), (SIGTERM, (143, ""))])
def test_a_signal_that_comes_before_the_handlers(sbatch, number, outcome):
    batch = sbatch("bash", "-c", "echo importing; exec sleep 60")
    assert batch.line() == "importing"
    batch.shell.send_signal(number)
    assert batch.finish() == outcome


def test_a_simulator_is_not_warned(sbatch):
    simulator = 'echo ready; read -r -u "$1"; echo alive'
    main = f"trap 'echo USR1; wait; exit 75' USR1; ({simulator}) & while sleep 0.005 & do wait $!; done"
    batch = sbatch("bash", "-c", main, "-", "PIPE")
    assert batch.line() == "ready"
    batch.signal(SIGUSR1)
    assert batch.finish() == (75, "alive\n" + REQUEUED)


@pytest.mark.parametrize(("env", "index"), [({}, "%a"), (IN_ARRAY, "0")])
def test_arguments_stay_whole_and_get_the_index_in_an_array(sbatch, env, index):
    batch = sbatch("printf", "<%s>", "a  b", "", "*", "$HOME", "%a", "my runs/%a-%a", **env)
    assert batch.finish() == (0, f"<a  b><><*><$HOME><{index}><my runs/{index}-{index}>")


@pytest.mark.parametrize(("restarts", "middle"), [("0", "<--overwrite>"), ("1", ""), ("12", "")])
def test_only_the_first_start_overwrites(sbatch, restarts, middle):
    batch = sbatch("printf", "<%s>", "a  b", "--overwrite", "", SLURM_RESTART_COUNT=restarts)
    assert batch.finish() == (0, f"<a  b>{middle}<>")


@pytest.mark.parametrize(("flag", "value"), [("--overwrite", "7"), ("--quiet", "")])
def test_a_later_start_knows_that_the_first_was_to_overwrite(sbatch, flag, value):
    batch = sbatch("sh", "-c", 'printf %s "$PARMOD_OVERWRITE_ONCE"', "-", flag, SLURM_RESTART_COUNT="1")
    assert batch.finish() == (0, value)


def test_a_task_requeues_itself_and_not_its_array(sbatch):
    assert sbatch("sh", "-c", "exit 75", **IN_ARRAY).finish() == (75, "scontrol requeue Incomplete 7_0\n")


def test_no_command_is_an_error(sbatch, capfd):
    assert sbatch().finish() == (2, "")
    assert "usage:" in capfd.readouterr().err
