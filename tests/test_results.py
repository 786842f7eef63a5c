"""The results page and its bars. tests/long/test_results_suite.py trains, stops and records real studies."""

import re
from pathlib import Path

import pandas as pd
import pytest

from benchmarks.results import bars, page, records, training
from benchmarks.results.suite import OFF_POLICY, SUITE

DOCS = Path(__file__).parent.parent / "docs"
CASES = {case.name: case for case in SUITE}


def test_the_page_shows_the_scores_that_are_recorded():
    text, scores = (DOCS / "results.md").read_text(), records.read(DOCS / "results/scores.csv")
    assert page.with_scores(text, scores) == text, "run python -m benchmarks.results --no-training"
    assert len(re.findall(r"^\| \S+-v\d \|", text, re.M)) == len(scores.groupby(["agent", "env"]))


def test_a_recorded_study_has_every_seed_at_its_full_length():
    scores = records.read(DOCS / "results/scores.csv")
    studies = [(case, rows) for case in SUITE if len(rows := records.rows_of(case, scores))]
    assert sum(len(rows) for _, rows in studies) == len(scores) > 0
    for case, rows in studies:
        assert rows.seed.tolist() == list(range(case.method.seeds))
        assert rows.env_steps.between(case.method.steps, case.method.steps * 1.01).all()
        assert not rows.commit.str.contains("edited").any()
        assert all(f"steps={case.method.steps}" in settings.split() for settings in rows.settings)


def test_a_row_has_the_mean_and_the_sample_deviation():
    scores = pd.DataFrame({"eval_return": [1000, 2000, 3000], "episode_return": [10, 20, 60], "wall_s": [60, 120, 360]})
    rows = page.scores_table(OFF_POLICY, scores.assign(agent="sac", env="Hopper-v4")).splitlines()
    assert rows[2:] == [
        "| Hopper-v4 | SAC | **2,000 ± 1,000** | 1,103 ± 388 | 1,000 / 2,000 / 3,000 | 30.0 ± 26.5 | 3 |"
    ]


@pytest.mark.parametrize(
    ("name", "column", "enough", "too_little"),
    [
        ("ppo-Hopper-v4", "episode_return", [2000, 2766], [2000, 2764]),
        ("sac-Hopper-v4", "eval_return", [700, 730], [700, 728]),
        ("dqn-MinAtar-Breakout-v1", "eval_return", [10, 10], [9.9, 50]),
        ("dqn-MinAtar-Breakout-v1", "wall_s", [1800, 1800], [60, 1801]),
        ("ppo-ALE-Pong-v5", "episode_return", [-18, -18], [-18.1, -18.1]),
    ],
)
def test_bars(name, column, enough, too_little):
    scores = pd.DataFrame({"episode_return": [0, 0], "eval_return": [20, 20], "wall_s": [1, 1]})
    curves = pd.DataFrame({"env_steps": [1, 2, 10**7], "return": [-21, -19, 0]})
    assert bars.shortfall(CASES[name], scores.assign(**{column: enough}), curves) is None
    assert bars.shortfall(CASES[name], scores.assign(**{column: too_little}), curves)


def test_a_study_lists_the_commits_whose_code_it_ran(monkeypatch):
    monkeypatch.setattr(training, "ROOT", Path.cwd())
    case, out = CASES["sac-Hopper-v4"], Path("runs")

    def commit(name):
        Path(name).write_text("")
        training.git("add", name)
        training.git("-c", "user.name=test", "-c", "user.email=test@localhost", "commit", "-qm", name)
        return training.git("rev-parse", "HEAD")[:7]

    def noted():
        training.note_commit(case, out)
        return training.commits_file(case, out).read_text().split()

    training.git("init", "-q")
    Path("parmod").mkdir()
    first = commit("parmod/a.py")
    assert noted() == [first]
    record = training.folders(case, out)[0] / "job.json"
    record.parent.mkdir(parents=True)
    record.write_text("{}")
    commit("notes.md")
    assert noted() == [first]
    second = commit("parmod/b.py")
    assert noted() == [first, second]
    record.unlink()
    Path("parmod/b.py").write_text("edit")
    assert noted() == [f"{second}-edited"]


def test_hashes_that_look_like_numbers_stay_text():
    Path("scores.csv").write_text("commit,digest\n12e4567,0012\n")
    assert records.read(Path("scores.csv")).iloc[0].tolist() == ["12e4567", "0012"]
