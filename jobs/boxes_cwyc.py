"""Control What You Can: 29 modules find out which of five things can be moved, and in what order."""

import itertools

import parmod as pm
from parmod.agents import cwyc

TASKS = ["locomotion", "tool", "heavy", "half", "random"]
SAC = {"hidden": (64, 64), "batch_size": 128, "gamma": 0.95, "lr": 2e-3, "tau": 0.02, "temperature": 0.1}
SAC |= {"updates_per_step": 0.5, "buffer_size": 100_000, "target_entropy": -1.0, "anneal_steps": 0}
SAC |= {"layer_norm": False, "normalize_obs": False, "normalize_reward": False}

modules = {"agent": pm.module(cwyc.Coordinator)}
for task in range(len(TASKS)):
    modules[f"policy_{task}"] = pm.module("sac", spec=cwyc.policy_spec, view=cwyc.policy_view, **SAC)
modules["model"] = pm.module(cwyc.Surprise, spec=cwyc.model_spec, view=cwyc.model_view)
modules["selector"] = pm.module(cwyc.Selector)
modules["planner"] = pm.module(cwyc.Planner)
for before, after in itertools.permutations(range(len(TASKS)), 2):
    modules[f"subgoal_{before}_{after}"] = pm.module(cwyc.SubgoalGenerator)

job = pm.Job(
    env="parmod/Boxes",
    modules=modules,
    steps=400_000,
    envs_per_worker=40,
    rollout_steps=50,
    lag=1,
    placement="process",
    threads=1,
    eval_every=20_000,
    eval_episodes=100,
    log_every=10_000,
    log_info=dict.fromkeys(TASKS, "last"),
)

if __name__ == "__main__":
    job.main()
