"""What `parmod tune` keeps, refuses and never loads, through the command line."""

import json
import pickle
import shutil
from pathlib import Path

import pytest

from parmod.runtime.checkpoints.folder import JobFolder
from parmod.tuning.best_folder import place_best
from parmod.tuning.storage import SearchStorage
from tests.support.datasets import numbered, write_flat
from tests.support.envs import Ledger, Walk
from tests.support.forking import exit_status, launch, wait_until
from tests.support.jobs import contents, small_job

KEPT = Path(__file__).parents[1] / "compatibility/format_1"


def trials(folder="runs/s"):
    return [json.loads(path.read_text()) for path in sorted(Path(folder).glob("trials/*/trial.json"))]


def outcome(folder):
    digests = [JobFolder.to_read(Path(folder, "trials", trial["name"])).summary().digest for trial in trials(folder)]
    return digests, [
        {key: trial[key] for key in ("values", "score", "rungs", "exploited_at")} for trial in trials(folder)
    ]


class Marker:
    """Unpickling it makes an empty file."""

    def __reduce__(self):
        return Path("unpickled").absolute().touch, ()


def test_tunes_pickles_are_not_loaded_and_a_torn_checkpoint_is_passed_over(cli, either_ray):
    shutil.copytree(KEPT / "search", "search")
    folder, marker = Path("search/trials"), pickle.dumps(Marker())
    for path in [folder / "tuner.pkl", folder / "trainable.pkl", folder / "38f2e_00001/params.pkl"]:
        path.write_bytes(marker)
    next(folder.glob("basic-variant-state*")).write_bytes(marker)
    fallback = {"_type": "CLOUDPICKLE_FALLBACK", "value": marker.hex()}
    next(folder.glob("experiment_state*")).write_text(json.dumps({"trial_data": [], "runner_data": fallback}))
    torn = shutil.copytree(folder / "38f2e_00001/checkpoint_000000", folder / "38f2e_00001/checkpoint_000001")
    next(torn.rglob("agent.npz")).write_bytes(b"")
    status, _, errors = cli("tune", KEPT / "search.toml", "--jobdir", "search")
    assert status == 0 and not Path("unpickled").exists(), errors
    summaries = [JobFolder.to_read(path).summary() for path in sorted(folder.glob("38f2e_*"))]
    assert [(one.env_steps, one.resumed_from) for one in summaries] == [(120, []), (120, [60]), (120, [])]
    pickle.loads(marker)
    assert Path("unpickled").exists()


def test_a_trial_that_tunes_asha_stopped_stays_stopped_and_ranks_last(cli):
    shutil.copytree(KEPT / "search", "search")
    definition = json.loads(Path("search/search.json").read_text()) | {
        "method": "asha",
        "space": {"lr": [0.001, 0.002]},
    }
    Path("search/search.json").write_text(json.dumps(definition))
    state = next(Path("search/trials").glob("experiment_state*"))
    state.write_text(state.read_text().replace("RUNNING", "TERMINATED").replace("14.666666666666666", "99.0"))
    text = (KEPT / "search.toml").read_text().replace(", 0.003", "")
    Path("s.toml").write_text(f'method = "asha"\n{text}')
    status, output, errors = cli("tune", "s.toml", "--jobdir", "search")
    assert status == 0, errors
    assert [line.split()[1:4] for line in output.splitlines()[1:3]] == [
        ["0.001", "25.0", "120"],
        ["0.002", "99.0", "60"],
    ]


@pytest.mark.slow
def test_a_killed_pbt_search_ends_as_an_unbroken_one(cli, either_ray, tmp_path):
    def wait_in_the_third_generation(line):
        if line["env_steps"] == 50 and (tmp_path / "closed").exists():
            (tmp_path / "waiting").touch()
            wait_until(lambda: not (tmp_path / "closed").exists(), pause=0.05)

    job = small_job(callbacks=[wait_in_the_third_generation])
    Path("s.toml").write_text(
        'method = "pbt"\nsamples = 3\nreport_every = 20\nparallel = 1\n[space]\nlr = {low = 0.01, high = 1}'
    )
    Path("closed").touch()
    process = launch(either_ray(job), "tune", "s.toml")
    wait_until(lambda: Path("waiting").exists() or not process.is_alive(), 300, 0.05)
    status, _, errors = cli("tune", "s.toml", job=job)
    assert status == 2 and "Another job is running" in errors
    process.kill()
    assert exit_status(process) == -9
    Path("closed").unlink()
    assert cli("tune", "s.toml", job=job)[0] == cli("tune", "s.toml", "--jobdir", "unbroken", job=job)[0] == 0
    assert outcome("runs/s") == outcome("unbroken") and max(trial["exploited_at"] for trial in trials()) == 80
    assert not list(Path("runs").rglob("*.pkl"))


def test_asha_ranks_by_best_by_and_no_secret_is_written_down(cli, either_ray):
    Path("s.toml").write_text(
        'method = "asha"\nparallel = 1\ngrace_steps = 50\nreport_every = 100\neval_every = 100\nlog_info = ["paid"]\n'
        'best_by = "eval_info/paid"\nbest_mode = "min"\n'
        '[space]\n"env_kwargs.pay" = [2, 1, 9]\n"env_kwargs.api_key" = ["hunter2-key", "hunter2-old"]'
    )
    job = small_job(lambda pay=1, api_key="hunter2-key": Ledger(pay * (1 if api_key.endswith("key") else 10)))
    status, *printed = cli("tune", "s.toml", job=job)
    assert status == 0 and "eval_info/paid" in printed[0], printed
    ended = {trial["values"]["env_kwargs.pay"]: trial["status"] for trial in trials()[::2]}
    assert ended == {2: "finished", 1: "finished", 9: "pruned"}
    assert JobFolder("runs/s/best").summary().settings["job"]["env_kwargs"]["pay"] == 1
    assert "hunter2" not in repr([printed, contents("runs")])
    assert cli("tune", "s.toml", job=job)[1] == printed[0]
    status, _, errors = cli("--config", "runs/s/best.toml", "--jobdir", "again", job=job)
    assert status == 2 and "api_key" in errors
    trained = cli("resume", "runs/s/best", "--steps", 150, "--set", "env_kwargs.api_key=hunter2-key", job=job)
    assert trained[0] == cli("tune", "s.toml", job=job)[0] == 0 and JobFolder("runs/s/best").summary().env_steps == 150


def test_edits_are_refused_and_an_overwrite_keeps_the_old_search_until_it_has_trained(cli, either_ray, monkeypatch):
    class Broken(Walk):
        def step(self, action):
            raise RuntimeError("broken")

    Path("s.toml").write_text("parallel = 1\nreport_every = 100\n[space]\nlr = [0.1, 0.2]")
    job, edited = small_job(lambda: Ledger(1)), small_job(lambda: Ledger(2))
    assert cli("tune", "s.toml", job=job)[0] == 0
    before, old = contents("runs"), trials()
    for flags, message in [((), "the code or data of lambda"), (["--allow-changes"], "has finished")]:
        status, _, errors = cli("tune", "s.toml", *flags, job=edited)
        assert status == 2 and message in errors
    assert cli("tune", "s.toml", "--overwrite", job=small_job(Broken))[0] == 1 and contents("runs") == before

    with monkeypatch.context() as patch:
        patch.setattr("parmod.system.signals.Stopper.reason", "SIGTERM")
        status, _, errors = cli("tune", "s.toml", "--overwrite", job=edited)
    assert status == 75 and "again without --overwrite" in errors and trials() == old
    assert cli("tune", "s.toml", job=edited)[0] == 0
    assert [trial["score"] for trial in trials()] == [2 * trial["score"] for trial in old]
    assert sorted(path.name for path in Path("runs/s").iterdir()) == ["best", "best.toml", "search.json", "trials"]


@pytest.mark.parametrize("has_origin", [True, False])
def test_a_best_folder_that_was_trained_on_is_never_deleted(has_origin):
    job, storage, best = small_job(steps=10), SearchStorage(".", 60), Path("best").absolute()
    job.run("first"), job.run("second", lr=0.2)
    assert place_best(storage, "first", best)
    if not has_origin:
        (best / ".origin.json").unlink()  # as an earlier release left it
        JobFolder(best).write_record(
            {key: value for key, value in JobFolder(best).read_record().items() if key != "home"}
        )
    trained = job.run(best, steps=20).digest
    assert not place_best(storage, "first", best) and JobFolder(best).summary().digest == trained
    assert place_best(storage, "second", best) and JobFolder("best-1").summary().digest == trained
    assert JobFolder(best).summary().digest == JobFolder("second").summary().digest
    assert place_best(storage, "first", best) and not Path("best-2").exists()


@pytest.mark.parametrize("text", ["", "[1]", '{"format": 3}'])
def test_a_damaged_or_newer_definition_is_one_line(cli, text):
    Path("s.toml").write_text("[space]\nlr = [0.1]")
    Path("s").mkdir(), Path("s/search.json").write_text(text)
    status, _, errors = cli("tune", "s.toml", "--jobdir", "s", job=small_job())
    assert status == 2 and errors.count("\n") == 1 and "search.json" in errors


def test_a_failed_write_ends_the_search_in_one_line_and_fails_no_trial(cli, either_ray, tmp_path):
    def block_the_next_checkpoint(line):
        if line["env_steps"] == 60 and (tmp_path / "armed").exists():
            (tmp_path / "armed").unlink()
            (tmp_path / "runs/s/trials").rename(tmp_path / "kept")
            (tmp_path / "runs/s/trials").touch()

    Path("armed").touch()
    Path("s.toml").write_text("report_every = 50\n[space]\nlr = [0.1]")
    job = small_job(callbacks=[block_the_next_checkpoint])
    status, _, errors = cli("tune", "s.toml", job=job)
    assert status == 1 and "keep what they last saved" in errors.splitlines()[-1] and "Traceback" not in errors, errors
    Path("runs/s/trials").unlink(), Path("kept").rename("runs/s/trials")
    assert [(trial["status"], trial["env_steps"]) for trial in trials()] == [("unfinished", 50)]


@pytest.mark.slow
@pytest.mark.without_xla
def test_a_search_keeps_the_metric_that_was_the_default_when_it_began(cli, either_ray):
    write_flat("a.npz", numbered())
    text = 'agent = "td3bc"\ndataset = "a.npz"\nsteps = 1\nhidden = [2]\nthreads = 1\n[space]\nlr = [0.001]\n'
    Path("s.toml").write_text('best_by = "heldout_loss"\n' + text)
    assert cli("tune", "s.toml")[0] == 0
    stored = Path("runs/s/search.json")
    stored.write_text(stored.read_text().replace('"columns": {},', ""))  # as before that setting
    Path("s.toml").write_text(text)
    status, output, errors = cli("tune", "s.toml")
    assert status == 0 and "heldout_loss" in output, errors
