"""Kills each job 40 times, at random moments and inside saves, and compares it with an unbroken run."""

import pytest

from tests.support.chaos import normalised_pendulum, run_chaos
from tests.support.datasets import DATASET_JOBS, dataset_jobs
from tests.support.envs import TOLL_LIMITS, SteeredTolls, Tolls
from tests.support.hierarchies import small_cwyc_job
from tests.support.jobs import small_job
from tests.support.modules import Messy
from tests.support.readers import mbpo_job
from tests.support.streams import COMBINATIONS, job_with
from tests.support.teams import mixed_job, self_play_job
from tests.support.trained import SMALL_PLANNER

pytestmark = pytest.mark.long
KILLS = 40
ON_POLICY = {"envs_per_worker": 2, "rollout_steps": 50, "batch_size": 50, "epochs": 2, "eval_every": 0}
REPLAY = {"rollout_steps": 20, "updates_per_round": 4, "hidden": [32, 32], "warmup_steps": 200, "buffer_size": 3000}
REPLAY |= {"eval_every": 0}
PLANNING = {"envs_per_worker": 2, "batch_size": 16, "unroll": 2, "updates_per_round": 2}
TWO_LEARNERS = {"shards": 4, "learners": 2, "placement": "process"}
# name: (job, steps between checkpoints)
CASES = {
    "ppo CartPole-v1": (small_job("CartPole-v1", "ppo", **ON_POLICY | {"eval_every": 2000, "eval_episodes": 2}), 500),
    "dqn CartPole-v1": (small_job("CartPole-v1", "dqn", prioritized=True, **REPLAY), 200),
    "sac Pendulum-v1": (small_job("Pendulum-v1", "sac", **REPLAY), 200),
    "sac CartPole-v1": (small_job("CartPole-v1", "sac", **REPLAY), 200),
    "tqc Pendulum-v1": (small_job("Pendulum-v1", "tqc", **REPLAY), 200),
    "pqn CartPole-v1": (small_job("CartPole-v1", "pqn", **ON_POLICY), 500),
    "td3 Pendulum-v1": (small_job("Pendulum-v1", "td3", **REPLAY), 200),
    "crossq Pendulum-v1": (small_job("Pendulum-v1", "crossq", renorm_after=200, **REPLAY), 200),
    "lean_crossq Pendulum-v1": (small_job("Pendulum-v1", "lean_crossq", renorm_after=200, **REPLAY), 240),
    "sac Pendulum-v1 in bfloat16": (small_job("Pendulum-v1", "sac", precision="bfloat16", **REPLAY), 200),
    "ppo with memory": (
        small_job("parmod/CartPoleNoVelocity", "ppo", memory="lstm", previous_reward=True, **ON_POLICY),
        500,
    ),
    "ppo parmod/TensorCartPole": (small_job("parmod/TensorCartPole", "ppo", memory="gru", **ON_POLICY), 500),
    "sac parmod/TensorPendulum": (small_job("parmod/TensorPendulum", "sac", **REPLAY), 200),
    "dqn with memory": (small_job("parmod/CartPoleNoVelocity", "dqn", memory="gru", prioritized=True, **REPLAY), 240),
    "sac with memory": (
        small_job("parmod/PendulumNoVelocity", "sac", memory="gru", previous_reward=True, **REPLAY),
        140,
    ),
    "td3 with memory": (small_job("parmod/PendulumNoVelocity", "td3", memory="lstm", **REPLAY), 140),
    "ppo with constraints": (small_job(Tolls, "ppo", **ON_POLICY | TOLL_LIMITS | {"eval_every": 2000}), 500),
    "dqn with constraints": (small_job(Tolls, "dqn", **REPLAY | TOLL_LIMITS), 200),
    "sac with constraints": (small_job(SteeredTolls, "sac", **REPLAY | TOLL_LIMITS), 200),
    "muzero CartPole-v1": (small_job("CartPole-v1", "muzero", **REPLAY | PLANNING), 200),
    "tdmpc2 dmc/finger-spin": (small_job("dmc/finger-spin", "tdmpc2", **REPLAY | SMALL_PLANNER), 200),
    "mbpo Pendulum-v1": (mbpo_job(**REPLAY), 200),
    "ppo Hopper-v5": (small_job("Hopper-v5", "ppo", **ON_POLICY), 500),
    "dqn LunarLander-v3": (small_job("LunarLander-v3", "dqn", **REPLAY), 200),
    "dqn ALE/Pong-v5": (
        small_job("ALE/Pong-v5", "dqn", **REPLAY | {"buffer_size": 1000, "updates_per_round": 1, "batch_size": 32}),
        60,
    ),
    "ppo ALE/Pong-v5 in bfloat16": (small_job("ALE/Pong-v5", "ppo", precision="bfloat16", **ON_POLICY), 100),
    "ppo under NormalizeObservation and NormalizeReward": (small_job(normalised_pendulum, "ppo", **ON_POLICY), 500),
    "cwyc": (small_cwyc_job().with_settings(placement="inline"), 400),
    "self-play": (self_play_job(), 280),
    "two policies": (mixed_job(), 280),
    "crossq on 2 learners": (small_job("Pendulum-v1", "crossq", prioritized=True, **REPLAY | TWO_LEARNERS), 200),
    "ppo on 2 learners": (small_job("CartPole-v1", "ppo", **ON_POLICY | TWO_LEARNERS | {"batch_size": 20}), 500),
    "a user's module": (small_job(agent=Messy), 100),
}


@pytest.mark.parametrize("name", [*CASES, *DATASET_JOBS, *COMBINATIONS])
def test_kills_change_nothing(name, tmp_path):
    if name in COMBINATIONS:
        job, interval = job_with(COMBINATIONS[name], tensorboard=True), 96
    else:
        job, interval = CASES.get(name) or (dataset_jobs(tmp_path)[name], 100)
    assert run_chaos(job, "chaos", KILLS, interval), "no kill landed inside a save"
