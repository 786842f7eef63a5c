import time
from pathlib import Path

import pytest

from parmod.utils import limits


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        ("ppo --workers 100000", "workers must be at least 1 and at most 4,096, not 100000"),
        ("ppo --envs-per-worker 1e7", "envs_per_worker must be at least 1 and at most 1,000,000"),
        ("ppo --workers 4000 --envs-per-worker 4000", "workers times envs_per_worker must be at most 1,000,000"),
        ("ppo --rollout-steps 1e9", "rollout_steps must be"),
        ("ppo --envs-per-worker 1e6 --rollout-steps 1e6", "A round of 1,000,000,000,000 steps needs"),
        ("ppo --workers 4000 --placement process", "Running 4,000 workers in processes of their own needs"),
        ("ppo --threads 1e5", "threads must be"),
        ("ppo --set timeout_seconds=1e30", "timeout_seconds must be"),
        ("ppo --set eval_episodes=1e9", "eval_episodes must be"),
        ("ppo --set epochs=1e9", "epochs must be"),
        ("ppo --set hidden=1e6,1e6", "hidden must be at least 1 and at most 65,536"),
        ("dqn --set hidden=8,60000,60000", "Training a layer of 60,000 by 60,000 weights needs"),
        ("dqn --set batch_size=1e9", "batch_size must be"),
        ("dqn --set batch_size=1e6 --set updates_per_round=1e6", "Drawing 1,000,000,000,000 steps a round needs"),
        ("dqn --set updates_per_step=1e6", "A round may have 1,000,000 updates"),
        ("muzero --set simulations=1e9", "simulations must be"),
    ],
)
def test_a_size_that_cannot_work_is_one_line_at_once(cli, tmp_path, monkeypatch, argv, message):
    monkeypatch.setattr("parmod.system.ram.memory_limit", lambda: 16 * 10**9)
    agent, *flags = argv.split()
    began = time.process_time()
    status, _, errors = cli("train", agent, "CartPole-v1", *flags)
    assert status == 2 and message in errors and len(errors.splitlines()) == 1
    assert time.process_time() - began < 10 and not list(tmp_path.iterdir())


def test_the_manual_states_every_limit():
    section = (Path(__file__).parents[3] / "docs/jobs.md").read_text().partition("## Limits")[2].partition("\n## ")[0]
    assert all(f"| {value:,} |" in section for name, value in vars(limits).items() if name.isupper())
