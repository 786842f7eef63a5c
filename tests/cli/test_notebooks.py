"""Working from Python: a real kernel, overwrite, and the wording of messages."""

import sys
from pathlib import Path

import nbclient
import nbformat
import pytest

import parmod as pm
from parmod.stores.mirror import Mirror
from tests.support.envs import Ledger
from tests.support.jobs import contents, metrics, small_job

CELLS = [
    """
import gymnasium as gym, numpy as np, parmod as pm

class Corridor(gym.Env):
    observation_space, action_space = gym.spaces.Discrete(5), gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.place = 0
        return 0, {}

    def step(self, action):
        self.place += 1
        return self.place, float(action), self.place == 4, False, {"moves": 1}

job = pm.Job(Corridor, {"agent": "ppo"}, steps=2048, rollout_steps=32, lr=0.01, anneal_steps=0, threads=1)
job = job.with_settings(log_info={"moves": "sum"})
""",
    'summary = job.run("run")',
    'summary.metrics["info/moves"].tolist()',
    """
try:
    job.run("run", lr=0.02)
except pm.UsageError as error:
    print(error)
""",
    'again = job.run("run", lr=0.02, overwrite=True, quiet=True); again.resumed_from, again.digest != summary.digest',
    'pm.evaluate(again, episodes=2)["returns"], int(pm.load(again).predict(3))',
    """
import os, signal
job.callbacks = (lambda line: os.kill(os.getpid(), signal.SIGINT),)
job.run("run", lr=0.02, steps=10**9, quiet=True).status
""",
]


@pytest.mark.slow
def test_the_notebook_flow_in_a_real_kernel():
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, CELLS)))
    nbclient.NotebookClient(notebook, kernel_name="python3", timeout=200).execute()
    shown = [[out.get("text") or out.data["text/plain"] for out in cell.outputs] for cell in notebook.cells]
    [bar] = [out for out in notebook.cells[1].outputs if out.output_type == "display_data"]
    assert bar.data["text/plain"].startswith("2,048/2,048 steps") and "<progress" in bar.data["text/html"]
    assert shown[2] == ["[4.0, 4.0]"] and shown[4:] == [["([], True)"], ["([4.0, 4.0], 1)"], ["'stopped'"]]
    assert "allow_changes=True" in shown[3][0] and "overwrite=True" in shown[3][0] and "--" not in shown[3][0]


def test_progress_goes_to_standard_error_unless_quiet(capsys):
    small_job().run("quiet", quiet=True)
    assert capsys.readouterr() == ("", "")
    small_job().run("job")
    output, errors = capsys.readouterr()
    assert not output and "100/100 steps" in errors


def test_the_command_line_still_hears_of_flags(cli):
    small_job().run("job")
    assert "Add --allow-changes" in cli("--jobdir", "job", "--set", "lr=1", job=small_job())[2]


def test_overwrite_replaces_the_job_and_leaves_other_files(cli):
    small_job(Ledger, seed=3, checkpoint_every=20).run("job")
    Path("job/notes.txt").write_text("mine")
    Path("job/export").mkdir()
    for name in ("policy.json", "serve.py"):
        Path("job/export", name).write_text('{"inputs": {}, "outputs": []}')
    assert small_job(Ledger, seed=3).run("job", overwrite="false").checkpoints == [60, 80, 100]
    assert cli("--jobdir", "job", "--steps", 30, "--overwrite", job=small_job())[0] == 0
    fresh, own = (small_job().run(folder, steps=30) for folder in ("fresh", "job"))
    assert (own.digest, own.checkpoints, own.resumed_from) == (fresh.digest, [0, 30], []) and metrics("job") == metrics(
        "fresh"
    )
    assert {path.name for path in Path("job").iterdir()} == {path.name for path in Path("fresh").iterdir()} | {
        "notes.txt",
        "export",
    }
    assert len(list(Path("job/tensorboard").iterdir())) == 1
    assert [path.name for path in Path("job/export").iterdir()] == ["serve.py"]


@pytest.mark.parametrize("name", ["checkpoints/mine.txt", "job.json", "metrics.jsonl"])
def test_overwrite_deletes_nothing_that_is_no_job(name):
    Path("theirs", name).parent.mkdir(parents=True)
    Path("theirs", name).write_text('{"status": "mine"}')
    before = contents("theirs")
    with pytest.raises(pm.UsageError, match=r"no readable parmod job\. Choose another jobdir"):
        small_job().run("theirs", overwrite=True)
    assert contents("theirs") == before


def test_overwrite_keeps_the_old_job_if_the_new_one_cannot_start():
    def broken(scope):
        raise RuntimeError("a slip")

    small_job(store="store").run("job")
    before = contents("job")
    for job, message in [
        (small_job(lr=-1), "lr must be"),
        (small_job(others={"other": broken}), "a slip"),
        (small_job(store="store"), "holds a job"),
        (small_job(mirror=Mirror("copy")), "the mirror"),
    ]:
        with pytest.raises((pm.UsageError, RuntimeError), match=message):
            job.run("job", overwrite=True)
    assert contents("job") == before


CLASSES = """
from tests.support.envs import Walk
from tests.support.modules import Linear
class Base(Linear):
    pass
class PPO(Base):
    def act(self, obs, ctx):
        self.calls = getattr(self, "calls", 0) + 1
        return super().act(obs, ctx)
class Sound(Base):
    pass
class Stroll(Walk):
    pass
"""


def test_check_finds_the_classes_of_an_imported_file(cli, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("own_classes.py").write_text(CLASSES)
    flags = "--import", "own_classes.py"
    assert cli("check", "Sound", "Stroll", *flags, "--no-probes")[:2] == (0, "Sound passes every check.\n")
    assert cli("check", "PPO", "stroll", *flags, "--no-probes")[1].startswith("PPO, state:")
    output = cli("check", *flags, "--no-probes")[1]
    assert {line.split()[0].strip(",") for line in output.splitlines()} == {"PPO", "Sound"}
    assert "Did you mean 'Sound'" in cli("check", "Sond", *flags)[2] and cli("check")[0] == 2
    assert 'pm.register_env("Stroll", Stroll)' in cli("train", "ppo", "Stroll", *flags)[2]
