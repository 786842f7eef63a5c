"""Jobs that every placement must run to the same bits."""

import parmod as pm
from parmod.agents.ppo import PPO
from tests.support.envs import TOLL_LIMITS, SteeredTolls, Tolls, images
from tests.support.hierarchies import options_job, small_cwyc_job
from tests.support.jobs import Lengths, small_job
from tests.support.readers import mbpo_job
from tests.support.teams import mixed_job, self_play_job
from tests.support.tensor_envs import Corridor, Homing
from tests.support.trained import SMALL_PLANNER


class FallbackPPO(PPO):
    _policy_columns = pm.fast(PPO._policy_columns.function, onnx=False)


SHAPE = {"workers": 2, "envs_per_worker": 2, "rollout_steps": 10, "steps": 200, "eval_every": 0, "batch_size": 16}
SHAPE |= {"anneal_steps": 200}
REPLAY = SHAPE | {"hidden": [16], "warmup_steps": 80, "updates_per_round": 2, "buffer_size": 150}
SEQUENCES = {"memory": "gru", "memory_size": 8, "sequence_length": 4, "burn_in": 2}
HELPERS = {"model": pm.module("forward_model", bonus=0.1, hidden=[8]), "tasks": pm.module("task_selector", tasks=3)}
JOBS = {
    "ppo": small_job("CartPole-v1", "ppo", **SHAPE),
    "dqn": small_job(
        "CartPole-v1",
        "dqn",
        prioritized=True,
        explore_steps=50,
        schedules={"final_epsilon": "160:0.5"},
        lr=0.2,
        **REPLAY,
    ),
    "sac": small_job("Pendulum-v1", "sac", **REPLAY),
    "ppo with memory": small_job(
        "parmod/CartPoleNoVelocity", "ppo", memory="lstm", previous_reward=True, **SHAPE | {"batch_size": 20}
    ),
    "dqn with memory": small_job(
        "parmod/CartPoleNoVelocity", "dqn", prioritized=True, explore_steps=50, **REPLAY | SEQUENCES
    ),
    "sac with memory": small_job("parmod/PendulumNoVelocity", "sac", previous_reward=True, **REPLAY | SEQUENCES),
    "td3 with memory": small_job("parmod/PendulumNoVelocity", "td3", **REPLAY | SEQUENCES | {"memory": "lstm"}),
    "ppo with constraints": small_job(Tolls, "ppo", **SHAPE | TOLL_LIMITS),
    "dqn with constraints": small_job(Tolls, "dqn", n_step=3, explore_steps=50, **REPLAY | TOLL_LIMITS),
    "sac with constraints": small_job(SteeredTolls, "sac", **REPLAY | TOLL_LIMITS),
    "muzero": small_job("CartPole-v1", "muzero", unroll=2, acting_every=2, target_every=4, **REPLAY),
    "tdmpc2": small_job("Pendulum-v1", "tdmpc2", prioritized=True, **REPLAY | SMALL_PLANNER),
    "mbpo": mbpo_job(**REPLAY),
    "three modules": small_job("ThreeTasks", "ppo", HELPERS, **SHAPE),
    "options": options_job(),
    "cwyc": small_cwyc_job(),
    "self-play": self_play_job(),
    "two policies": mixed_job(),
    "compiled rollouts": small_job(Corridor, "ppo", memory="gru", memory_size=8, **SHAPE | {"batch_size": 20}),
    "fused rounds": small_job(Homing, "ppo", {"model": Lengths}, **SHAPE | {"workers": 1}),
    "large images": small_job(lambda: images((84, 84, 4)), "ppo", threads=2, epochs=1, **SHAPE | {"batch_size": 40}),
    "images": small_job(lambda: images((40, 40, 3)), FallbackPPO, threads=2, epochs=1, **SHAPE),
}
